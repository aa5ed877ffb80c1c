"""Run a program as torch operations, one chunk of the job at a time, so that memory is bounded."""

from collections.abc import Sequence
from math import prod

from torch import Tensor

from ioukit._backends.cpu.layout import slice_axis
from ioukit._backends.torch import interpreter
from ioukit._backends.torch.job import Job, Output
from ioukit._graph.operations import Op
from ioukit._graph.passes import expand_selected
from ioukit._graph.program import Program, cache_per_program
from ioukit._utils.switch import choose_size

MAX_ELEMENTS = 2**22
"""The limit for one intermediate tensor. A few dozen are live at once."""


def run_job(job: Job, operands: Sequence[Tensor], outputs: tuple[Output, ...]) -> list[Tensor]:
    program, shapes = _strip_gradient_terms(job.program), [x.shape for x in operands]
    results = [
        operands[0].new_zeros(job.get_output_shape(i, output, shapes))
        for i, output in enumerate(outputs, len(operands))
    ]
    if 0 in job.shape:
        return results
    lengths = [operands[i].shape[-2] for i in program.list_inputs]
    max_elements = choose_size(MAX_ELEMENTS, small=5000)
    if lengths:
        max_chunk_size = max_elements // (max(lengths) * sum(lengths))
    else:  # a pose has live intermediates for each keypoint
        max_chunk_size = max_elements // max(1, max(program.input_field_counts) // 8)

    def accumulate_chunk(arrays: list[Tensor], shape: tuple[int, ...]) -> None:
        if prod(shape) > max(max_chunk_size, 1):
            axis = shape.index(max(shape))
            for start, stop in (0, shape[axis] // 2), (shape[axis] // 2, shape[axis]):
                half = (*shape[:axis], stop - start, *shape[axis + 1 :])
                accumulate_chunk([slice_axis(x, axis, start, stop) for x in arrays], half)
            return
        values = interpreter.run(program, arrays[: len(operands)], job.parameters)
        for result, x in zip(arrays[len(operands) :], values, strict=True):
            result += x.expand(shape + result.shape[len(shape) :]).sum_to_size(result.shape)

    padded = [
        x[(None,) * (len(job.shape) + element_ndim - x.ndim)]
        for x, element_ndim in zip([*operands, *results], program.element_ndims, strict=True)
    ]
    accumulate_chunk(padded, job.shape)
    return results


@cache_per_program
def _strip_gradient_terms(program: Program) -> Program:
    """The program without the terms that only torch's autograd would read."""
    return expand_selected(program, (Op.CUSTOM_GRADIENT, Op.PROPAGATE_NAN), 0)
