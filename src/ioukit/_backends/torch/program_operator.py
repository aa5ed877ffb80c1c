"""A long program as one custom operator, which `torch.compile` calls instead of compiling it.

The operator names its program by a handle that is valid in this process only, so `torch.export`
never sees it. Importing this module registers it.
"""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from ioukit._backends.protocol import Parameters
from ioukit._backends.torch import cpu_autograd, device_autograd, interpreter
from ioukit._backends.torch.internals import view_as_numpy
from ioukit._backends.torch.job import Job, Output
from ioukit._graph.autodiff import get_backward_program
from ioukit._graph.program import Program, get_program
from ioukit._utils.switch import SWITCH


def run_program(
    program: Program,
    operands: Sequence[Tensor],
    parameters: Parameters,
    shape: tuple[int, ...],
    value: Literal["elementwise", "sum"],
) -> Tensor:
    """Return the program's output, or its sum. A sum's kernel also computes its gradients."""
    needs_grad = [value == "sum" and torch.is_grad_enabled() and x.requires_grad for x in operands]
    outputs: list[Tensor] = torch.ops.ioukit.run_program(
        list(operands), program.handle, list(parameters), list(shape), needs_grad, value
    )
    return outputs[-1]


def _make_job(
    handle: str, parameters: list[float], shape: list[int], needs_grad: list[bool], value: str
) -> tuple[Job, tuple[Output, ...]]:
    """The outputs are the gradients in `needs_grad`, and then the value unless it is "none"."""
    program = get_program(handle)
    outputs: list[Any] = [i for i, is_needed in enumerate(needs_grad) if is_needed]
    if outputs:
        program = get_backward_program(program, tuple(needs_grad), value != "none")
    outputs += [] if value == "none" else [value]
    return Job(program, tuple(parameters), tuple(shape)), tuple(outputs)


def _launch_operator(operands: list[Tensor], *arguments: Any) -> list[Tensor]:
    job, outputs = _make_job(*arguments)
    *_, needs_grad, value = arguments
    if value == "sum" and any(needs_grad):
        operands = [*operands, operands[0].new_ones(())]
    if not (operands[0].is_cpu and SWITCH.cpu_tensors == "kernels"):
        return [x.contiguous() for x in device_autograd.launch_job(job, operands, outputs)]
    inputs, is_summed = operands[: len(needs_grad)], None if value == "none" else value == "sum"
    upstream = view_as_numpy(operands[-1]) if any(needs_grad) else None
    arrays = cpu_autograd.launch_program(
        job.program, inputs, upstream, job.parameters, job.shape, tuple(needs_grad), is_summed
    )
    return [torch.from_numpy(x).to(operands[0].dtype) for x in arrays or ()]


def _make_fake_outputs(operands: list[Tensor], *arguments: Any) -> list[Tensor]:
    job, outputs = _make_job(*arguments)
    shapes = [x.shape for x in operands]
    return [
        operands[0].new_empty(job.get_output_shape(i, output, shapes))
        for i, output in enumerate(outputs, len(job.program.input_field_counts))
    ]


def _save_context(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    operands, *ctx.arguments = inputs
    ctx.save_for_backward(*operands, *output[:-1])
    ctx.mark_non_differentiable(*output[:-1])


def _compute_gradients(ctx: Any, upstreams: list[Tensor]) -> tuple[Any, ...]:
    needs_grad, upstream = list(ctx.needs_input_grad[0]), upstreams[-1]
    arguments: list[Any] = [*ctx.arguments[:3], needs_grad, "none"]
    saved = ctx.saved_tensors
    operands, stored = [*saved[: len(needs_grad)], upstream], saved[len(needs_grad) :]
    if torch.is_grad_enabled():
        job, _ = _make_job(*arguments)
        gradients = interpreter.run(job.program, operands, job.parameters)
    elif stored:  # an upstream gradient of 0 also cancels NaN, as it does in a kernel
        gradients = [torch.where(upstream == 0, 0, x * upstream) for x in stored]
    else:
        gradients = torch.ops.ioukit.run_program(operands, *arguments)
    remaining = iter(gradients)
    # torch takes an empty list for a list of tensors, and expects the same structure back.
    unused: list[Any] = [[] if x == [] else None for x in ctx.arguments]
    return [next(remaining) if x else None for x in needs_grad], *unused


_NAME = "ioukit::run_program"
torch.library.define(
    _NAME,
    "(Tensor[] operands, str handle, float[] parameters, SymInt[] shape, bool[] needs_grad, "
    "str value) -> Tensor[]",
)
torch.library.impl(_NAME, ("cpu", "cuda"), _launch_operator)
torch.library.register_fake(_NAME, _make_fake_outputs)
torch.library.register_autograd(_NAME, _compute_gradients, setup_context=_save_context)
