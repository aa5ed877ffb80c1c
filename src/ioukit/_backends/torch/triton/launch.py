"""Run programs on CUDA tensors. Nothing here synchronizes with the device."""

from collections.abc import Sequence
from functools import cache, lru_cache
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from ioukit._backends.cpu.layout import find_mergeable_axes
from ioukit._backends.torch.job import Job, Output
from ioukit._backends.torch.triton import loop, matrix
from ioukit._backends.torch.triton.source import Kernel, KernelBuilder, launch_kernel
from ioukit._graph.program import Program
from ioukit._utils.switch import SWITCH, choose_size

Ints = tuple[int, ...]

_SCALE_SIZE = 4096
_MAX_MATRIX_STEPS = 400
"""A longer program has too many terms to keep several columns in each thread's registers."""
_MIN_BLOCK_COUNT = 8192
"""Enough one-warp blocks to fill a large GPU twice."""


class _Layout(NamedTuple):
    shape: Ints
    strides: Ints


class Launch(NamedTuple):
    """A kernel and its integer arguments, resolved for the operands' shapes and strides."""

    kernel: Kernel
    block_count: int
    warp_count: int
    integers: Ints
    buffers: list[tuple[Ints, Ints, Ints]]
    """For each output: the shape that the kernel fills, the axes to sum, and the result's shape."""

    def run(self, operands: Sequence[Tensor], parameters: Sequence[float]) -> list[Tensor]:
        kernel, block_count, warp_count, integers, buffers = self
        results = [operands[0].new_empty(shape) for shape, _, _ in buffers]
        launch_kernel(kernel, block_count, warp_count, *operands, *results, *integers, *parameters)
        for i, (_, summed, shape) in enumerate(buffers):
            if summed:  # not a view: autograd would forbid changing the result in place
                results[i] = results[i].sum(summed).resize_(shape) if shape else results[i].sum()
        return results


def plan_job(
    job: Job,
    dtype: torch.dtype,
    layouts: tuple[tuple[Ints, Ints], ...],
    outputs: tuple[Output, ...],
) -> Launch:
    """Resolve a launch for operands with these shapes and strides."""
    return _plan_launch(
        job.program, dtype, job.shape, job.is_matrix, layouts, outputs, SWITCH.revision
    )


def run_job(job: Job, operands: Sequence[Tensor], outputs: tuple[Output, ...]) -> list[Tensor]:
    layouts = tuple([(x.shape, x.stride()) for x in operands])
    return plan_job(job, operands[0].dtype, layouts, outputs).run(operands, job.parameters)


def scale_gradient(gradient: Tensor, upstream: Tensor) -> None:
    """Multiply a contiguous tensor by a 0-d one in place, where 0 times anything is 0."""
    count = gradient.numel()
    launch_kernel(_build_scale_kernel(), -(-count // _SCALE_SIZE), 8, gradient, upstream, count)


@cache
def _build_scale_kernel() -> Kernel:
    builder = KernelBuilder(torch.float32)
    builder.add_arguments("gradient upstream", "count")
    builder.emit_line("scale = tl.load(upstream)")
    with builder.emit_block("if scale != 1"):
        builder.emit_line(f"start = tl.program_id(0).to(tl.int64) * {_SCALE_SIZE}")
        builder.emit_line(f"index = start + tl.arange(0, {_SCALE_SIZE})")
        builder.emit_line("x = tl.load(gradient + index, index < count)")
        builder.emit_line("x = tl.where(x == 0, 0.0, tl.where(scale == 0, 0.0, x * scale))")
        builder.emit_line("tl.store(gradient + index, x, index < count)")
    return builder.load_kernel()


def choose_matrix_tile(program: Program) -> loop.Tile:
    """One warp takes one row at a time, with each thread's columns in registers."""
    if SWITCH.large_tiles:
        return choose_tile(program, False, False)
    step_count = len(program.steps)
    return loop.Tile(1, 256 if step_count < _MAX_MATRIX_STEPS else 32, 1)


def choose_tile(program: Program, is_flat: bool, has_sums: bool) -> loop.Tile:
    """Longer programs take fewer elements per thread, to stay within its registers."""
    if SWITCH.large_tiles:
        return loop.Tile(1, 1024, 4) if is_flat else loop.Tile(128, 128, 4)
    step_count = len(program.steps)
    if is_flat:
        return loop.Tile(1, 512 if step_count < 400 else 128, 4)
    if step_count < 300 and not has_sums:
        # A thread has 8 rows by 4 columns, and computes each shape's own terms once.
        return loop.Tile(8, 256, 2)
    return loop.Tile(16, 32, 4) if step_count < 700 else loop.Tile(8, 32, 8)


@lru_cache(maxsize=1024)
def _plan_launch(
    program: Program,
    dtype: torch.dtype,
    shape: Ints,
    is_matrix: bool,
    layouts: tuple[tuple[Ints, Ints], ...],
    outputs: tuple[Output, ...],
    switch_revision: int,
) -> Launch:
    job = Job(program, (), shape)
    inputs = [
        _pad_layout(*x, element_ndim, len(shape))
        for x, element_ndim in zip(layouts, program.element_ndims, strict=False)
    ]
    if outputs == ("elementwise",) and _is_pairwise(program, inputs):
        return _plan_matrix(program, dtype, shape, *inputs)
    axis_groups = [slice(0, 1), slice(1, 2)] if is_matrix else find_mergeable_axes(inputs, shape)
    is_flat = len(axis_groups) < 2
    axis_groups = [slice(0, 0)] * (2 - len(axis_groups)) + axis_groups
    lengths = [prod(shape[axis_group]) for axis_group in axis_groups]
    strides = [[_get_stride(x, axis_group) for axis_group in axis_groups] for x in inputs]
    # The two common loops are selected explicitly, so that a length of 1 gets no kernel of its own.
    axes: list[loop.Axes]
    if is_matrix:
        axes = [(True, False), (False, True), *[(True, True)] * (len(inputs) - 2)]
    else:
        axes = [tuple(is_flat or stride != 0 for stride in row) for row in strides]
    integers = [*lengths]
    for row, x in zip(strides, inputs, strict=True):
        integers += [*row, x.strides[-1]]

    tile = choose_tile(program, is_flat, outputs != ("elementwise",))
    sizes = [1] * (len(axis_groups) - 2) + [tile.row_count, tile.column_count]
    tile_counts = [-(-length // size) for length, size in zip(lengths, sizes, strict=True)]
    buffers = []
    for i, output in enumerate(outputs, len(inputs)):
        if isinstance(output, str):
            varies = (output == "elementwise",) * len(axis_groups)
        elif is_matrix:
            varies = axes[output]
        else:
            varies = tuple(
                prod(inputs[output].shape[axis_group]) == prod(shape[axis_group])
                for axis_group in axis_groups
            )
        axes.append(varies)
        buffer_shape = [
            n if is_varying else t
            for is_varying, n, t in zip(varies, lengths, tile_counts, strict=True)
        ]
        integers += [*[prod(buffer_shape[axis + 1 :]) for axis in range(len(buffer_shape))], 1]
        buffer_shape.append(program.field_counts[i])
        summed = tuple(
            axis
            for axis, is_varying in enumerate(varies)
            if not is_varying and tile_counts[axis] > 1
        )
        result_shape = job.get_output_shape(i, output, [x_shape for x_shape, _ in layouts])
        buffers.append((tuple(buffer_shape) if summed else result_shape, summed, result_shape))
    kernel = loop.build_kernel(program, dtype, tuple(axes), tile)
    return Launch(kernel, prod(tile_counts), tile.warp_count, tuple(integers), buffers)


def _is_pairwise(program: Program, inputs: Sequence[_Layout]) -> bool:
    """Whether the job is one matrix or a batch of them, for a program that suits their kernel."""
    if len(inputs) != 2 or program.field_counts[2] != 1 or len(program.steps) >= _MAX_MATRIX_STEPS:
        return False
    a, b = inputs
    return len(a.shape) in (3, 4) and a.shape[-2] == b.shape[-3] == 1


def _plan_matrix(
    program: Program, dtype: torch.dtype, shape: Ints, a: _Layout, b: _Layout
) -> Launch:
    row_count, column_count = shape[-2:]
    tile, batch_size = choose_matrix_tile(program), prod(shape[:-2])
    strip_count = batch_size * -(-column_count // tile.column_count)
    tile_count = strip_count * -(-row_count // tile.row_count)
    min_block_count = choose_size(_MIN_BLOCK_COUNT, small=6)
    tiles_per_block = max(1, min(tile_count // min_block_count, matrix.MAX_TILES_PER_BLOCK))
    block_rows = tiles_per_block * tile.row_count
    # A small matrix gains nothing from vector stores, so it does not compile a second kernel.
    is_aligned = column_count % matrix.VECTOR_SIZE == 0 and tile_count >= 2 * min_block_count
    integers = [row_count, column_count, block_rows]
    for x, axis in (a, -3), (b, -2):
        integers += [_get_stride(x, slice(0, -3)), x.strides[axis], x.strides[-1]]
    kernel = matrix.build_kernel(program, dtype, tile, is_aligned)
    block_count = strip_count * -(-row_count // block_rows)
    return Launch(kernel, block_count, tile.warp_count, tuple(integers), [(shape, (), shape)])


def _pad_layout(shape: Ints, strides: Ints, element_ndim: int, axis_count: int) -> _Layout:
    """The layout with an axis for each of the job's, and one for the fields."""
    missing, fields = axis_count + element_ndim - len(shape), 1 - element_ndim
    return _Layout(
        (1,) * missing + tuple(shape) + (1,) * fields, (0,) * missing + strides + (0,) * fields
    )


def _get_stride(x: _Layout, axis_group: slice) -> int:
    strides = [
        stride
        for length, stride in zip(x.shape[axis_group], x.strides[axis_group], strict=True)
        if length > 1
    ]
    return strides[-1] if strides else 0
