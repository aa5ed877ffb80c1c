"""`Executor` for tensors: chooses CPU kernels, device kernels or torch operations."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ioukit._backends.protocol import Parameters
from ioukit._backends.torch import cpu_autograd, device_autograd, interpreter
from ioukit._backends.torch.internals import is_plainly_compiled
from ioukit._backends.torch.job import Job
from ioukit._graph.program import Program, trace
from ioukit._graph.scalar import ratio

_MAX_INLINED_STEPS = 400
"""`torch.compile` takes too long over a longer program, and its code is slower than ours."""
_RATIO = trace(lambda inputs, _: [[ratio(inputs[0][0], inputs[1][0])]], (1, 1))


def make_scalar(value: float, like: Tensor) -> Tensor:
    # `torch.full` would make torch.compile recompile for each new value.
    return torch.ones((), dtype=like.dtype, device=like.device) * value


def has_float64(x: Tensor) -> bool:
    """Whether the tensor's device has float64. Apple's GPUs do not."""
    return x.device.type != "mps"


def _needs_host(program: Program, x: Tensor) -> bool:
    """Without its float64 steps, a thin polygon's IoU would be wrong in the second digit."""
    return program.has_upcast and not has_float64(x)


def _needs_operator(program: Program, operands: Sequence[Tensor]) -> bool:
    is_long = program.step_count > _MAX_INLINED_STEPS or program.has_lists
    return is_long and is_plainly_compiled(operands) and (operands[0].is_cpu or operands[0].is_cuda)


def _call_operator(*arguments: Any) -> Tensor:
    from ioukit._backends.torch import program_operator  # registration is slow, so it is lazy

    return program_operator.run_program(*arguments)


def compute_elementwise(
    program: Program, operands: Sequence[Tensor], parameters: Parameters, shape: tuple[int, ...]
) -> Tensor:
    if cpu_autograd.can_run(operands):
        return cast(Tensor, cpu_autograd.run_program(program, operands, parameters, shape))
    if _needs_host(program, operands[0]):
        result = compute_elementwise(program, [x.cpu() for x in operands], parameters, shape)
        return result.to(operands[0].device)
    if device_autograd.can_run(operands):
        return device_autograd.run_job(Job(program, parameters, shape), operands)
    if _needs_operator(program, operands):
        return _call_operator(program, operands, parameters, shape, "elementwise")
    return interpreter.run(program, operands, parameters)[0]


def compute_sum(
    program: Program,
    operands: Sequence[Tensor],
    parameters: Parameters,
    shape: tuple[int, ...],
    divisor: Tensor | float,
) -> Tensor:
    tensors, is_differentiable = operands, False
    if isinstance(divisor, Tensor):
        tensors, is_differentiable = [*operands, divisor], divisor.requires_grad
    if cpu_autograd.can_run(tensors) and not is_differentiable:
        return cast(
            Tensor, cpu_autograd.run_program(program, operands, parameters, shape, float(divisor))
        )
    if isinstance(divisor, Tensor):
        divisor = divisor.to(operands[0].dtype)
    if device_autograd.can_run(tensors) and not _needs_host(program, operands[0]):
        return device_autograd.compute_sum(Job(program, parameters, shape), operands, divisor)
    if _needs_operator(program, operands):
        total = _call_operator(program, operands, parameters, shape, "sum")
    else:
        total = compute_elementwise(program, operands, parameters, shape).sum()
    divisor = divisor if isinstance(divisor, Tensor) else make_scalar(divisor, total)
    return interpreter.run(_RATIO, [total, divisor], ())[0]


def compute_row_sums(
    program: Program, operands: Sequence[Tensor], shape: tuple[int, ...]
) -> Tensor:
    if cpu_autograd.can_run(operands):
        return cpu_autograd.compute_row_sums(program, operands, shape)
    if device_autograd.can_run(operands):
        return device_autograd.compute_row_sums(program, operands, shape)
    (terms,) = interpreter.run(program, operands, ())
    return terms.sum(-2, True, dtype=None if terms.is_mps else torch.float64).to(terms.dtype)


def compute_matrix(
    program: Program, a: Tensor, b: Tensor, parameters: Parameters, result_dtype: torch.dtype
) -> Tensor:
    if cpu_autograd.can_run((a, b)) and not cpu_autograd.needs_gradient((a, b)):
        return cpu_autograd.compute_matrix(program, a, b, parameters, result_dtype)
    operands, shape = (a.unsqueeze(-2), b.unsqueeze(-3)), (*a.shape[:-1], b.shape[-2])
    if device_autograd.can_run(operands) and not _needs_host(program, a):
        job = Job(program, parameters, shape, is_matrix=a.ndim == 2)
        return device_autograd.run_job(job, operands)
    return compute_elementwise(program, operands, parameters, shape)
