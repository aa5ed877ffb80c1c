"""The losses that experiments compare: any measure's, and the L1 and L2 baselines."""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ioukit._backends import numpy as numpy_backend
from ioukit._graph.autodiff import differentiate
from ioukit._graph.program import Program, Record, trace
from ioukit._graph.scalar import ONE, total
from ioukit._measure import Measure, get_formula, get_measure, get_parameter_values
from ioukit._measure.programs import get_gradient_program, get_pair_program
from ioukit._utils.names import get_display_name
from ioukit._utils.typing import Array

BASELINES = {"l1": abs, "l2": lambda difference: difference * difference}
"""Each is summed over the differences in (cx, cy, w, h)."""

type LossLike = Measure | str
"""A measure, its name, "l1" or "l2"."""


class Loss(NamedTuple):
    """A loss of two `cxcywh` boxes. Both programs take (box, target)."""

    name: str
    value_program: Program
    gradient_program: Program
    """The gradient with respect to the box."""
    parameters: tuple[float, ...]

    def compute_values(self, boxes: ArrayLike, targets: ArrayLike) -> Array:
        return self._run_program(self.value_program, boxes, targets)

    def compute_gradients(self, boxes: ArrayLike, targets: ArrayLike) -> Array:
        return self._run_program(self.gradient_program, boxes, targets)

    def _run_program(self, program: Program, boxes: ArrayLike, targets: ArrayLike) -> Array:
        operands = [np.asarray(x, np.float64) for x in (boxes, targets)]
        shape = np.broadcast_shapes(*(x.shape[:-1] for x in operands))
        result: Array = numpy_backend.compute_elementwise(program, operands, self.parameters, shape)
        return result


def get_loss(loss: LossLike) -> Loss:
    """Resolve a loss. Raises ValueError if it is unknown or does not support `cxcywh`."""
    if isinstance(loss, str) and loss in BASELINES:
        return Loss(loss, *_get_baseline_programs(loss), ())
    measure = get_measure(loss)
    key = get_formula(measure).key
    return Loss(
        repr(measure),
        get_pair_program(key, "cxcywh", "linear"),
        get_gradient_program(key, "cxcywh", "linear"),
        get_parameter_values(measure),
    )


def format_loss_name(loss: LossLike) -> str:
    """A loss's name for tables and plots: "ciou.using(gate=0.5)" is "CIoU (gate=0.5)"."""
    name, _, parameters = str(loss).partition(".using")
    if "(" in name:  # a modifier's call
        return str(loss)
    display_name = name.upper() if name in BASELINES else get_display_name(name)
    return f"{display_name} {parameters}" if parameters else display_name


@cache
def _get_baseline_programs(name: str) -> tuple[Program, Program]:
    def trace_value(inputs: list[Record], _: Record) -> list[Record]:
        return [[total(BASELINES[name](x - y) for x, y in zip(*inputs, strict=True))]]

    def trace_gradient(inputs: list[Record], parameters: Record) -> list[Record]:
        return [differentiate(trace_value(inputs, parameters)[0], [ONE], inputs[0])]

    return trace(trace_value, (4, 4)), trace(trace_gradient, (4, 4))
