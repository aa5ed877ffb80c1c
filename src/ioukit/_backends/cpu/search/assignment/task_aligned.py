"""Task-aligned assignment, one target at a time, in memory proportional to the anchors."""

from functools import partial

import numpy as np

from ioukit._backends.cpu import execution, thread_pool
from ioukit._backends.cpu.abi import Loop
from ioukit._backends.cpu.bound_kernel import (
    bind_kernel,
    estimate_element_cost,
    flatten_fields,
    run_kernel,
    set_operand,
)
from ioukit._backends.cpu.numba_internals import jit, jit_inline
from ioukit._backends.cpu.search.indexing import get_work_budget
from ioukit._backends.cpu.sorting import replace_worst
from ioukit._backends.protocol import AlignmentRule
from ioukit._utils.typing import Array

_POINTS_PER_BLOCK = 16
"""Consecutive anchors are neighbours, so one test of their bounding box usually rejects all."""
_CHUNK_SIZE = 512
"""How many anchors are gathered for one call of the kernel."""
_BEST, _SELECTED = 0, 1
"""An anchor records the target that it overlaps most, and the one whose top-k contains it."""
_CONFLICT = -2


def assign_anchors(
    rule: AlignmentRule,
    pred: Array,
    scores: Array,
    points: Array,
    target: Array,
    labels: Array,
    valid: Array,
) -> tuple[Array, Array]:
    (batch_size, anchor_count), dtype = pred.shape[:2], pred.dtype
    bounds_program, bounds_parameters, _ = rule.get_bounds()
    bounds = execution.compute_elementwise(bounds_program, [target], bounds_parameters, valid.shape)
    pair_cost = max(estimate_element_cost(rule.program, x) for x in (pred, target))
    target_step = 4 * get_work_budget() // (anchor_count * pair_cost) + 1
    pred, scores, target = (flatten_fields(x, 2) for x in (pred, scores, target))
    points, labels = flatten_fields(points, 1), np.array(labels, order="C")
    block_bounds = _compute_block_bounds(points)
    indices, soft_scores = np.empty(pred.shape[:2], np.int64), np.empty(pred.shape[:2], dtype)

    def assign_image(i: int) -> None:
        chunk = tuple(
            np.empty((_CHUNK_SIZE, width), dtype)
            for width in (pred.shape[2], points.shape[1], 1, 2)
        )
        operands = chunk[0], target[i, :1], *chunk[1:]
        kernel = bind_kernel(rule.program, rule.parameters, Loop.ELEMENTWISE, operands)
        target_indices = np.full((2, anchor_count), -1)
        metrics = np.empty((2, anchor_count, 2), dtype)
        heap = np.empty(rule.top_k, dtype), np.empty(rule.top_k, np.int64)
        candidates = np.empty(anchor_count + 1, np.int64), np.empty(anchor_count, dtype)
        anchor_data = pred[i], scores[i], points, block_bounds
        target_data = target[i], bounds[i], labels[i]
        (targets,) = np.nonzero(valid[i])
        for start in range(0, len(targets), target_step):
            block = targets[start : start + target_step]
            _select_anchors(
                kernel,
                block,
                anchor_data,
                target_data,
                chunk,
                heap,
                candidates,
                target_indices,
                metrics,
            )
        maxima = np.zeros((valid.shape[1], 2))
        _resolve_conflicts(
            target_indices, metrics, maxima, rule.epsilon, indices[i], soft_scores[i]
        )

    thread_pool.run_parallel([partial(assign_image, i) for i in range(batch_size)])
    return indices, soft_scores


def _compute_block_bounds(points: Array) -> Array:
    """Return each block's maximum and negated minimum on each axis, as (2 * axes, blocks)."""
    starts = np.arange(0, len(points), _POINTS_PER_BLOCK)
    return np.stack([np.fmax.reduceat(x, starts) for axis in points.T for x in (axis, -axis)])


@jit_inline
def _find_anchors_in_bounds(
    points: Array, block_bounds: Array, bounds: Array, anchors: Array
) -> int:
    """Fill `anchors` with the points inside `bounds` on the first and last axes, and count them."""
    last, count = np.uint64(points.shape[1] - 1), np.uint64(0)
    limits = bounds[0], bounds[1], bounds[-2], bounds[-1]
    blocks = block_bounds[0], block_bounds[1], block_bounds[-2], block_bounds[-1]
    for block in range(block_bounds.shape[1]):
        if (
            (blocks[0][block] >= limits[0])
            & (blocks[1][block] >= limits[1])
            & (blocks[2][block] >= limits[2])
            & (blocks[3][block] >= limits[3])
        ):
            start = block * _POINTS_PER_BLOCK
            for anchor in range(start, min(start + _POINTS_PER_BLOCK, len(points))):
                x, y = points[np.uint64(anchor), 0], points[np.uint64(anchor), last]
                anchors[count] = anchor
                count += np.uint64(
                    (x >= limits[0]) & (-x >= limits[1]) & (y >= limits[2]) & (-y >= limits[3])
                )
    return int(np.int64(count))


@jit_inline
def _gather_rows(source: Array, rows: Array, out: Array) -> None:
    # Fields are the outer loop, because a short inner loop of unknown length is slow.
    for field in range(source.shape[1]):
        for i in range(len(rows)):
            out[i, field] = source[np.uint64(rows[i]), field]


@jit
def _select_anchors(
    kernel: Array,
    targets: Array,
    anchor_data: tuple[Array, Array, Array, Array],
    target_data: tuple[Array, Array, Array],
    chunk: tuple[Array, ...],
    heap: tuple[Array, Array],
    candidates: tuple[Array, Array],
    target_indices: Array,
    metrics: Array,
) -> None:
    """Update `target_indices`, and their `metrics` (alignment, overlap), with `targets`."""
    pred, scores, points, block_bounds = anchor_data
    shapes, bounds, labels = target_data
    chunk_pred, chunk_points, chunk_scores, outputs = chunk
    (top_alignments, top_slots), (anchors, overlaps) = heap, candidates
    for target in targets:
        count = _find_anchors_in_bounds(points, block_bounds, bounds[target], anchors)
        set_operand(kernel, 1, shapes[target].ctypes.data)
        label = np.uint64(labels[target])
        for i in range(len(top_slots)):
            top_alignments[i], top_slots[i] = -np.inf, -1
        for start in range(0, count, _CHUNK_SIZE):
            rows = anchors[start : min(start + _CHUNK_SIZE, count)]
            for i in range(len(rows)):
                chunk_scores[i, 0] = scores[np.uint64(rows[i]), label]
            _gather_rows(pred, rows, chunk_pred)
            _gather_rows(points, rows, chunk_points)
            run_kernel(kernel, len(rows))
            for i in range(len(rows)):
                anchor, alignment, overlap = np.uint64(rows[i]), outputs[i, 0], outputs[i, 1]
                if overlap > (
                    metrics[_BEST, anchor, 1] if target_indices[_BEST, anchor] >= 0 else -1
                ):
                    target_indices[_BEST, anchor] = target
                    metrics[_BEST, anchor, 0], metrics[_BEST, anchor, 1] = alignment, overlap
                if alignment > top_alignments[0]:
                    overlaps[start + i] = overlap
                    replace_worst(top_alignments, top_slots, len(top_slots), alignment, start + i)
        for i in range(len(top_slots)):
            if top_slots[i] >= 0:
                selected = anchors[top_slots[i]]
                target_indices[_SELECTED, selected] = (
                    target if target_indices[_SELECTED, selected] == -1 else _CONFLICT
                )
                metrics[_SELECTED, selected, 0] = top_alignments[i]
                metrics[_SELECTED, selected, 1] = overlaps[top_slots[i]]


@jit
def _resolve_conflicts(
    target_indices: Array,
    metrics: Array,
    maxima: Array,
    epsilon: float,
    indices: Array,
    soft_scores: Array,
) -> None:
    """Fill `indices` and `soft_scores`. `maxima`, each target's highest metrics, starts at 0."""
    for anchor in range(len(indices)):
        record = _BEST if target_indices[_SELECTED, anchor] == _CONFLICT else _SELECTED
        target = indices[anchor] = target_indices[record, anchor]
        soft_scores[anchor] = 0
        if target >= 0:
            soft_scores[anchor] = metrics[record, anchor, 0]
            for field in range(2):
                maxima[target, field] = max(maxima[target, field], metrics[record, anchor, field])
    for anchor in range(len(indices)):
        target = indices[anchor]
        if soft_scores[anchor] > 0:
            soft_scores[anchor] *= maxima[target, 1] / (maxima[target, 0] + epsilon)
