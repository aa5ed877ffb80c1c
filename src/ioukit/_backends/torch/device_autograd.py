"""Run programs on an accelerator, with autograd, and without synchronizing."""

import os
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from ioukit._backends.torch import chunks, interpreter
from ioukit._backends.torch.cpu_autograd import needs_gradient
from ioukit._backends.torch.internals import get_raw_apply, is_eager
from ioukit._backends.torch.job import Job, Output
from ioukit._backends.torch.unroll import unroll_operands
from ioukit._graph.autodiff import get_backward_program
from ioukit._graph.program import Program, Record, cache_per_program, trace
from ioukit._graph.scalar import ONE, ratio
from ioukit._utils.switch import SWITCH

Runner = Callable[[Job, Sequence[Tensor], tuple[Output, ...]], list[Tensor]]


def can_run(tensors: Sequence[Tensor]) -> bool:
    if tensors[0].is_cpu:
        return SWITCH.cpu_tensors in ("chunks", "triton") and is_eager(tensors)
    return not tensors[0].is_meta and is_eager(tensors)


def has_triton(device: torch.device) -> bool:
    return SWITCH.cpu_tensors == "triton" or _probe_triton(device)


@cache
def _probe_triton(device: torch.device) -> bool:
    """Whether Triton can compile and launch a kernel on the device. If not, warn once."""
    is_disabled = os.environ.get("IOUKIT_DISABLE_TRITON", "") not in ("", "0")
    if is_disabled or device.type != "cuda" or not find_spec("triton"):
        return False
    if torch.cuda.get_device_capability(device) < (7, 0):  # as torch.compile requires
        return False
    values = torch.ones(2, dtype=torch.float32, device=device)
    try:
        _import_launcher().scale_gradient(values[:1], values[1])
    except Exception as error:  # Triton raises many types: for the architecture, or no C compiler
        warnings.warn(
            f"Triton cannot compile for {device}, so ioukit uses torch operations, which are "
            f"slower. Set IOUKIT_DISABLE_TRITON=1 to select them without this warning. "
            f"{type(error).__name__}: {error}",
            RuntimeWarning,
            stacklevel=1,
        )
        return False
    return True


def has_triton_kernels(tensors: Sequence[Tensor]) -> bool:
    return can_run(tensors) and has_triton(tensors[0].device)


@cache
def _import_launcher() -> Any:
    from ioukit._backends.torch.triton import launch

    return launch


def launch_job(job: Job, operands: Sequence[Tensor], outputs: tuple[Output, ...]) -> list[Tensor]:
    if 0 in job.shape or not has_triton(operands[0].device):
        return chunks.run_job(job, operands, outputs)
    run_kernel: Runner = _import_launcher().run_job
    if not job.program.has_lists:
        return run_kernel(job, operands, outputs)
    if not (unrolled := unroll_operands(job.program, operands)):
        return chunks.run_job(job, operands, outputs)
    results = run_kernel(job._replace(program=unrolled[0]), unrolled[1], outputs)
    shapes = [x.shape for x in operands]
    return [
        x.resize_(job.get_output_shape(i, output, shapes))
        for i, (x, output) in enumerate(zip(results, outputs, strict=True), len(operands))
    ]


def run_job(job: Job, operands: Sequence[Tensor], output: Output = "elementwise") -> Tensor:
    if needs_gradient(operands):
        return _apply_fused((job, output), *operands)
    return launch_job(job, operands, (output,))[0]


def compute_sum(job: Job, operands: Sequence[Tensor], divisor: Tensor | float) -> Tensor:
    """The sum of the outputs divided by `divisor`, which the same kernel applies."""
    if isinstance(divisor, Tensor):
        job = job._replace(program=_divide_program(job.program, True))
        operands = [*operands, divisor]
    else:
        job = Job(_divide_program(job.program, False), (*job.parameters, float(divisor)), job.shape)
    return run_job(job, operands, "sum")


def compute_row_sums(
    program: Program, operands: Sequence[Tensor], shape: tuple[int, ...]
) -> Tensor:
    """Kernels sum an output to the shape of an input, so an unused input has the sums' shape."""
    template = operands[0].new_empty((*shape[:-1], 1, program.field_counts[-1]))
    job = Job(_append_unused_input(program), (), shape)
    return run_job(job, [*operands, template], len(operands))


@cache_per_program
def _append_unused_input(program: Program) -> Program:
    return trace(lambda inputs, _: program(inputs[:-1], []), program.field_counts)


@cache_per_program
def _divide_program(program: Program, by_input: bool) -> Program:
    """The program divided by an additional input, or by an additional parameter."""

    def compute_quotient(inputs: list[Record], parameters: Record) -> list[Record]:
        ((value,),) = program(inputs, parameters)
        return [[ratio(value, inputs[-1][0] if by_input else parameters[-1])]]

    field_counts = program.input_field_counts + (1,) * by_input
    return trace(
        compute_quotient,
        field_counts,
        program.parameter_count + (not by_input),
        program.list_inputs,
    )


@cache_per_program
def _get_value_and_gradient_program(program: Program, needs_grad: tuple[bool, ...]) -> Program:
    """The program for the selected gradients and then the value, with an upstream gradient of 1."""
    backward = get_backward_program(program, needs_grad, True)
    return program.retrace(lambda inputs, parameters: backward([*inputs, [ONE]], parameters))


def _get_indices(needs_grad: tuple[bool, ...]) -> list[int]:
    return [i for i, is_needed in enumerate(needs_grad) if is_needed]


class _FusedFunction(torch.autograd.Function):
    """A sum's forward kernel computes its gradients. Otherwise backward recomputes from the inputs.

    Stored gradients need a kernel to scale them, as reading the upstream value would synchronize.
    """

    @staticmethod
    def forward(ctx: Any, call: tuple[Job, Output], *operands: Tensor) -> Tensor:
        (job, output), needs_grad = call, ctx.needs_input_grad[1:]
        ctx.job, outputs = job, [output]
        ctx.save_for_backward(*operands)
        if output == "sum" and 0 not in job.shape and has_triton(operands[0].device):
            job = Job(_get_value_and_gradient_program(job.program, needs_grad), *job[1:])
            outputs = [*_get_indices(needs_grad), output]
        *ctx.gradients, value = launch_job(job, operands, tuple(outputs))
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        needs_grad, operands = ctx.needs_input_grad[1:], [*ctx.saved_tensors, upstream]
        # Autograd takes ownership of the stored gradients, so a second backward recomputes.
        gradients, ctx.gradients = ctx.gradients, None
        can_fuse = not torch.is_grad_enabled() and is_eager([upstream])
        if can_fuse and gradients:
            for gradient in gradients:
                _import_launcher().scale_gradient(gradient, upstream)
        else:
            job = Job(get_backward_program(ctx.job.program, needs_grad), *ctx.job[1:])
            if can_fuse:
                gradients = launch_job(job, operands, tuple(_get_indices(needs_grad)))
            else:
                gradients = interpreter.run(job.program, operands, job.parameters)
        remaining = iter(gradients)
        return None, *[next(remaining) if is_needed else None for is_needed in needs_grad]


_apply_fused = get_raw_apply(_FusedFunction)
