"""Gaussian and linear Soft-NMS in Triton. One block runs the whole loop for each group."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ioukit._backends.torch.triton.source import Kernel, KernelBuilder, launch_kernel
from ioukit._graph.program import Program, cache_per_program
from ioukit._utils.switch import choose_size

MAX_LAUNCH_WORK = 2**34
"""Pairs times program steps for one block. Python handles an interrupt between launches."""


def decay_scores(
    program: Program,
    parameters: Sequence[float],
    shapes: Tensor,
    scores: Tensor,
    groups: Tensor | None,
    min_score: float,
    max_count: int,
) -> Tensor:
    """Return each shape's score when it is selected, or -inf if it is not.

    Equal `groups` are adjacent, and equal scores select the earlier shape. `scores` is contiguous
    and is overwritten. At most `max_count` shapes are selected from each group.
    """
    count = len(scores)
    is_boundary = scores.new_zeros(count + 1, dtype=torch.bool)
    is_boundary[::count] = True
    if groups is not None:
        is_boundary[1:-1] = groups[1:] != groups[:-1]
    offsets = is_boundary.nonzero().flatten()
    results, maxima = torch.full_like(scores, -math.inf), scores.new_empty(len(offsets) - 1)
    block_size = 1024 if len(program.steps) < 400 else 256
    kernel = _build_kernel(program, shapes.dtype, block_size)
    # With more threads than columns, two would share a score, and one could decay it twice.
    warp_count = min(8, block_size // (64 if torch.version.hip else 32))
    max_work = choose_size(MAX_LAUNCH_WORK, small=600_000)
    step_limit = max_work // (max(count, 4 * block_size) * len(program.steps)) + 1
    for start in range(0, min(max_count, count), step_limit):
        if start and not (maxima >= min_score).any():
            break
        arguments = shapes, scores, offsets, results, maxima, *shapes.stride()
        step_count = min(step_limit, max_count - start)
        launch_kernel(
            kernel, len(maxima), warp_count, *arguments, step_count, min_score, *parameters
        )
    return results


@cache_per_program
def _build_kernel(program: Program, dtype: torch.dtype, block_size: int) -> Kernel:
    """Each pass over a group decays it by the last selection, and finds the next one."""
    builder, width = KernelBuilder(dtype), program.field_counts[0]
    emit = builder.emit_line
    builder.add_arguments("shapes scores offsets results maxima", "stride field_stride step_count")
    min_score = builder.add_float("min_score", "scores.dtype.element_ty")
    parameters = [builder.add_float(f"parameter{i}") for i in range(program.parameter_count)]
    emit("start = tl.load(offsets + tl.program_id(0)).to(tl.int32)")
    emit("end = tl.load(offsets + tl.program_id(0) + 1).to(tl.int32)")
    emit("selected, step, is_running = start, tl.full([], 0, tl.int32), start < end")
    with builder.emit_block("while is_running"):
        a = builder.emit_record("shapes + selected * stride", "field_stride", width)
        emit(f"best = tl.full([1, {block_size}], float('-inf'), scores.dtype.element_ty)")
        emit(f"argmax, left = tl.full([1, {block_size}], 0, tl.int32) + start, start")
        with builder.emit_block("while left < end"):
            emit(f"column = left + tl.arange(0, {block_size})[None, :]")
            emit("score = tl.load(scores + column, column < end, float('-inf'))")
            address = "shapes + tl.minimum(column, end - 1) * stride"
            b = builder.emit_record(address, "field_stride", width)
            ((factor,),) = builder.emit_program(program, [a, b], parameters)
            emit(f"is_live = (score >= {min_score}) & (column != selected)")
            emit(f"decayed = tl.where(is_live, score * {factor}.to(score.dtype), float('-inf'))")
            emit("score = tl.where(step > 0, decayed, score)")
            emit("tl.store(scores + column, score, column < end)")
            emit("argmax = tl.where(score > best, column, argmax)")
            emit("best = tl.where(score > best, score, best)")
            emit(f"left += {block_size}")
        emit("tl.debug_barrier()")  # the next pass reads these scores
        emit("maximum = tl.max(best)")
        emit("selected = tl.min(tl.where(best == maximum, argmax, end))")
        emit(f"is_running = (maximum >= tl.max({min_score})) & (step < step_count)")
        emit("tl.store(results + selected, maximum, is_running)")
        emit("tl.store(maxima + tl.program_id(0), maximum)")
        emit("step += 1")
    return builder.load_kernel()
