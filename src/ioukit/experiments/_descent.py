"""One step of gradient descent on `cxcywh` boxes, fused into a single kernel."""

from functools import cache
from typing import Literal, NamedTuple, get_args

from ioukit._backends import numpy as numpy_backend
from ioukit._graph.program import Program, Record, cache_per_program, trace
from ioukit._graph.scalar import Scalar
from ioukit._measure import get_formula
from ioukit._measure.programs import get_pair_program
from ioukit._utils.names import make_choice_error
from ioukit._utils.typing import Array
from ioukit.experiments import _authors_rule
from ioukit.experiments._losses import LossLike, get_loss
from ioukit.measures import iou

Rule = Literal["gradient", "authors"]


class DescentStep(NamedTuple):
    program: Program
    """Maps (box, target) to the updated box. Its first parameter is the learning rate."""
    loss_parameters: tuple[float, ...]

    def __call__(self, boxes: Array, target: Array, learning_rate: float) -> Array:
        parameters = (learning_rate, *self.loss_parameters)
        updated: Array = numpy_backend.compute_elementwise(
            self.program, (boxes, target), parameters, boxes.shape[:-1]
        )
        return updated


def get_descent_step(loss: LossLike, rule: Rule) -> DescentStep:
    """Raises ValueError if `rule` is unknown or does not support `loss`."""
    resolved = get_loss(loss)
    if rule not in get_args(Rule):
        raise make_choice_error("rule", rule, get_args(Rule))
    if rule == "gradient":
        return DescentStep(_get_gradient_step(resolved.gradient_program), resolved.parameters)
    if not has_authors_rule(loss):
        supported = ", ".join(_authors_rule.SUPPORTED_LOSSES)
        raise ValueError(f"rule='authors' supports only the built-in {supported}; got {loss}")
    return DescentStep(_get_authors_step(resolved.name), ())


def has_authors_rule(loss: LossLike) -> bool:
    name, program, *_ = get_loss(loss)
    # A user's formula may have the name of a built-in measure.
    return name in _authors_rule.SUPPORTED_LOSSES and program is get_loss(name).value_program


def get_learning_rates(step_count: int) -> list[float]:
    """Step decay: the rate is divided by 10 after 80% of the steps, and again after 90%."""
    return [
        0.1 if step < 0.8 * step_count else 0.01 if step < 0.9 * step_count else 0.001
        for step in range(step_count)
    ]


def _apply_update(box: Record, step_size: Scalar, direction: Record) -> list[Record]:
    return [[x + step_size * component for x, component in zip(box, direction, strict=True)]]


@cache_per_program
def _get_gradient_step(gradient_program: Program) -> Program:
    def compute_step(inputs: list[Record], parameters: Record) -> list[Record]:
        learning_rate, *loss_parameters = parameters
        (gradient,) = gradient_program(inputs, loss_parameters)
        ((overlap,),) = get_pair_program(get_formula(iou).key, "cxcywh")(inputs, ())
        return _apply_update(inputs[0], learning_rate * (overlap - 2), gradient)

    return trace(compute_step, (4, 4), 1 + gradient_program.parameter_count)


@cache
def _get_authors_step(loss_name: str) -> Program:
    def compute_step(inputs: list[Record], parameters: Record) -> list[Record]:
        direction, overlap = _authors_rule.compute_update(loss_name, *inputs)
        return _apply_update(inputs[0], parameters[0] * (2 - overlap), direction)

    return trace(compute_step, (4, 4), 1)
