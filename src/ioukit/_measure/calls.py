"""The steps that calls share: from arguments to operands, and from a program to a reduced loss."""

import math
from collections.abc import Sequence
from typing import Any

from ioukit._backends import Backend, get_backend
from ioukit._backends.protocol import Plan
from ioukit._geometry.formats import Format
from ioukit._graph.program import Program
from ioukit._measure import validation


def prepare_pair(
    a: Any, b: Any, a_name: str, b_name: str, fmt: Format
) -> tuple[Backend, Any, Any, Any]:
    """Return the back end, both arrays in the working dtype, and the result's dtype."""
    backend = get_backend(a)
    a = validation.validate_shapes(backend, a, a_name, fmt)
    a, b, dtype = backend.promote_types(a, validation.validate_shapes(backend, b, b_name, fmt, a))
    return backend, a, b, dtype


def prepare_loss_operands(
    pred: Any, target: Any, weight: Any, fmt: Format
) -> tuple[Backend, list[Any], tuple[int, ...], Any]:
    """Return the back end, a loss program's operands, the losses' shape and the result's dtype."""
    backend, pred, target, dtype = prepare_pair(pred, target, "pred", "target", fmt)
    shape = validation.get_loss_shape(pred, target, fmt.element_ndim)
    operands = [pred, target]
    if weight is not None:
        operands.append(validation.validate_weight(backend, weight, pred, shape))
    return backend, operands, shape, dtype


def compute_reduced_loss(
    backend: Backend,
    program: Program,
    operands: Sequence[Any],
    parameters: tuple[float, ...],
    shape: tuple[int, ...],
    reduction: str,
    normalizer: Any,
) -> Any:
    if reduction == "none":
        return backend.compute_elementwise(program, operands, parameters, shape)
    divisor = math.prod(shape) if reduction == "mean" else 1
    if normalizer is not None:
        divisor = validation.validate_normalizer(backend, normalizer, operands[0])
    return backend.compute_sum(program, operands, parameters, shape, divisor)


def run_loss_plan(
    plan: Plan, pred: Any, target: Any, weight: Any, reduction: str, normalizer: Any
) -> Any:
    """Return the loss, or None if the arguments need the general path."""
    operands = (pred, target) if weight is None else (pred, target, weight)
    if reduction == "none":
        return plan(*operands) if normalizer is None else None
    if normalizer is None:
        return plan(pred.shape[0] if reduction == "mean" else 1, *operands)
    return plan(normalizer, *operands) if type(normalizer) in (int, float) else None
