"""Run fused CPU kernels on tensors, with autograd."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ioukit._backends.cpu import launch, plans
from ioukit._backends.protocol import Parameters, Plan, PlanKind
from ioukit._backends.torch import interpreter
from ioukit._backends.torch.internals import get_raw_apply, is_eager, to_dlpack, view_as_numpy
from ioukit._backends.torch.openmp import run_on_torch_threads
from ioukit._graph.autodiff import get_backward_program
from ioukit._graph.program import Program
from ioukit._utils.switch import SWITCH
from ioukit._utils.typing import Array


def can_run(tensors: Sequence[Tensor]) -> bool:
    return tensors[0].is_cpu and is_eager(tensors) and SWITCH.cpu_tensors == "kernels"


def needs_gradient(operands: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any([x.requires_grad for x in operands])  # noqa: C419


def run_program(
    program: Program,
    operands: Sequence[Tensor],
    parameters: Parameters,
    shape: tuple[int, ...] | None,
    divisor: float | None = None,
) -> Any:
    """Return the outputs, or with a `divisor` their sum divided by it.

    Without `shape`, the operands are not validated yet: the result is None unless a native plan
    accepts them.
    """
    needs_grad = tuple([x.requires_grad for x in operands]) if torch.is_grad_enabled() else ()
    is_tracked, dtype = True in needs_grad, _NUMPY_DTYPES[operands[0].dtype]
    if is_tracked and divisor:  # a sum computes its gradients in the forward kernel
        fused = get_backward_program(program, needs_grad, True)
        seed = np.array(1 / divisor, dtype)
        results = launch_program(fused, operands, seed, parameters, shape, needs_grad, True)
    else:
        results = launch_program(
            program, operands, None, parameters, shape, (), divisor is not None
        )
    if results is None:
        return None
    value = results[-1]
    if divisor is not None:
        value = np.array(float(value) / divisor if divisor else 0, dtype)
    if not is_tracked:
        return torch.from_numpy(value)
    shape = (operands[0].shape[0],) if shape is None else shape
    return _apply_fused([program, parameters, shape, divisor, results[:-1], value], *operands)


_NUMPY_DTYPES: dict[torch.dtype, np.dtype[Any]] = {
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
}


def launch_program(
    program: Program,
    operands: Sequence[Tensor],
    upstream: Array | None,
    parameters: Parameters,
    shape: tuple[int, ...] | None,
    needs_grad: tuple[bool, ...],
    is_summed: bool | None,
) -> Sequence[Array] | None:
    """Return the gradients in `needs_grad`, and then the value unless `is_summed` is None."""
    extra = () if upstream is None else (upstream,)
    if (shape is None or len(shape) == 1) and not program.list_inputs:
        ranks = (1,) * len(operands) + tuple([min(x.ndim, 1) for x in extra])
        summed = (False,) * needs_grad.count(True) + (() if is_summed is None else (is_summed,))
        plan = plans.plan_elementwise(program, operands[0].element_size(), ranks, summed)
        results = plan(parameters, *map(to_dlpack, operands), *extra)
        if results is not None:
            return results if len(summed) > 1 else (results,)
    if shape is None:
        return None
    views = list(map(view_as_numpy, operands))
    shapes = [
        x.shape[: x.ndim - program.element_ndims[i]]
        for i, x in enumerate(views[: len(needs_grad)])
        if needs_grad[i]
    ]
    shapes += [] if is_summed is None else [() if is_summed else shape]
    return launch.run_program(
        program, [*views, *extra], parameters, shape, shapes, run_on_torch_threads
    )


def compute_matrix(
    program: Program, a: Tensor, b: Tensor, parameters: Parameters, result_dtype: torch.dtype
) -> Tensor:
    arrays, dtype = (view_as_numpy(a), view_as_numpy(b)), _NUMPY_DTYPES.get(result_dtype)
    dtype = dtype if dtype == np.float32 else None
    result = launch.compute_matrix(program, *arrays, parameters, dtype, runner=run_on_torch_threads)
    return torch.from_numpy(result)


def compute_row_sums(
    program: Program, operands: Sequence[Tensor], shape: tuple[int, ...]
) -> Tensor:
    views = list(map(view_as_numpy, operands))
    sums = launch.compute_row_sums(program, views, shape, run_on_torch_threads)
    return _apply_fused([program, (), shape, None, None, sums], *operands)


def _can_plan(arguments: Sequence[Any]) -> bool:
    """Subclasses take the general path, as they may declare a box format."""
    for x in arguments:
        if type(x) is not Tensor or not x.is_cpu:
            return False
    return can_run(arguments)


def make_plan(
    kind: PlanKind, program: Program, operands: Sequence[Tensor], parameters: Parameters
) -> Plan | None:
    if not (_can_plan(operands) and plans.is_supported(kind, program, operands)):
        return None

    def compute_elementwise(*tensors: Tensor) -> Any:
        return run_program(program, tensors, parameters, None) if _can_plan(tensors) else None

    dtype, ranks = _NUMPY_DTYPES[operands[0].dtype], (1,) * len(operands) + (0,)

    @cache
    def plan_gradients(*needs_grad: bool) -> plans.NativePlan:
        summed = (False,) * sum(needs_grad) + (True,)
        fused = get_backward_program(program, needs_grad, True)
        return plans.plan_elementwise(fused, dtype.itemsize, ranks, summed)

    def compute_sum(divisor: float, *tensors: Tensor) -> Any:
        if not _can_plan(tensors):
            return None
        needs_grad = [x.requires_grad for x in tensors]
        if not (divisor and True in needs_grad and torch.is_grad_enabled()):
            return run_program(program, tensors, parameters, None, divisor)
        # A training step's loss, which is short enough for each Python call to matter.
        seed = np.array(1 / divisor, dtype)
        results = plan_gradients(*needs_grad)(parameters, *map(to_dlpack, tensors), seed)
        if results is None:
            return None
        value, shape = np.array(float(results[-1]) / divisor, dtype), results[0].shape[:1]
        return _apply_fused([program, parameters, shape, divisor, results[:-1], value], *tensors)

    if kind in ("elementwise", "sum"):
        return compute_sum if kind == "sum" else compute_elementwise
    array_plan = plans.make_plan(kind, program, list(map(view_as_numpy, operands)), parameters)
    assert array_plan is not None

    def compute_pairwise(*tensors: Tensor) -> Tensor | None:
        if not _can_plan(tensors) or needs_gradient(tensors):
            return None
        result = array_plan(*map(to_dlpack, tensors))
        return None if result is None else torch.from_numpy(result)

    def suppress(limits: Parameters, *tensors: Tensor) -> Tensor | None:
        result = array_plan(limits, *map(to_dlpack, tensors)) if _can_plan(tensors) else None
        return None if result is None else torch.from_numpy(result)

    def find_best(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor] | None:
        if not _can_plan((a, b)) or needs_gradient((a, b)):
            return None
        result = array_plan(view_as_numpy(a), to_dlpack(b))
        return result and (torch.from_numpy(result[0]), torch.from_numpy(result[1]))

    return compute_pairwise if kind == "matrix" else find_best if kind == "best" else suppress


class _FusedFunction(torch.autograd.Function):
    """Attaches a computed value to the graph. Backward recomputes any gradients not stored."""

    @staticmethod
    def forward(ctx: Any, call: list[Any], *operands: Tensor) -> Tensor:
        *ctx.call, ctx.gradients, value = call
        ctx.save_for_backward(*operands)
        return torch.from_numpy(value)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        operands, needs_grad = ctx.saved_tensors, ctx.needs_input_grad[1:]
        # Autograd takes ownership of the stored gradients, so a second backward recomputes.
        stored, ctx.gradients = ctx.gradients, None
        can_fuse = not torch.is_grad_enabled() and can_run([upstream])
        if can_fuse and stored and 0 < abs(scale := upstream.item()) < math.inf:
            gradients = list(map(torch.from_numpy, stored))
            if scale != 1:
                gradients = [x.mul_(scale) for x in gradients]
        else:
            program, parameters, shape, divisor = ctx.call
            if divisor is not None:
                upstream = upstream * (1 / divisor if divisor else 0)
            program = get_backward_program(program, needs_grad)
            if can_fuse:
                seed = view_as_numpy(upstream)
                results = launch_program(
                    program, operands, seed, parameters, shape, needs_grad, None
                )
                gradients = list(map(torch.from_numpy, results or ()))
            else:
                gradients = interpreter.run(program, [*operands, upstream], parameters)
        # Autograd itself sums a gradient to its input's shape, and casts it to its dtype.
        remaining = iter(gradients)
        return None, *[next(remaining) if needed else None for needed in needs_grad]


_apply_fused = get_raw_apply(_FusedFunction)
