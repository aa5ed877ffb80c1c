"""The searcher for NumPy arrays, which adds the LLVM loop of NMS, an R-tree and threads."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from ioukit._backends.cpu import plans, sorting, thread_pool
from ioukit._backends.cpu.search import class_scores, indexing, kernels
from ioukit._backends.cpu.search.assignment import hungarian, task_aligned, top_k
from ioukit._backends.cpu.search.indexing import estimate_pair_cost, round_threshold
from ioukit._backends.protocol import PairBatch, Query
from ioukit._backends.search import Searcher
from ioukit._utils.switch import SWITCH, choose_spatial_index
from ioukit._utils.typing import Array

# Costs are in program steps of a matrix.
_TREE_SETUP_COST, _TREE_COST_PER_SHAPE = 15_000_000, 50_000
_PREFIX_LENGTH, _MAX_BLOCK_ROWS = 128, 256
_MAX_BLOCK_STEPS = 400
"""For a longer program, the tree is faster than a block of the matrix."""
_MAX_IMAGE_COST = 10**10
"""A longer image takes seconds, and only the main thread stops at a KeyboardInterrupt."""
_MIN_PARALLEL_SCORES = 2**14
"""For a smaller batch, waking a thread costs more than it saves."""


class HostSearcher(Searcher):
    max_block_pairs = indexing.BLOCK_SIZE
    nms_block_size = 32

    assign_anchors = staticmethod(task_aligned.assign_anchors)
    decay_scores = staticmethod(indexing.run_soft_nms)
    find_best_classes = staticmethod(class_scores.find_best_classes)
    suppress_block = staticmethod(kernels.suppress_block)
    match_targets = staticmethod(hungarian.match_targets)

    def sort_by_score(self, shapes: Array, scores: Array, min_score: float) -> Array:
        return sorting.argsort_descending(scores, round_threshold(min_score, scores), shapes)

    def run_nms(
        self, query: Query, shapes: Any, scores: Any, groups: Any, min_score: float, max_count: int
    ) -> Any:
        kept = _run_llvm_loop(query, shapes, scores, groups, min_score, max_count)
        if kept is not None:
            return kept
        return super().run_nms(query, shapes, scores, groups, min_score, max_count)

    def suppress_greedily(
        self, query: Query, shapes: Array, order: Array, groups: Any, max_count: int
    ) -> Any:
        # The result for a prefix of `order` does not depend on the rest. It may be long enough, or
        # so short that the shapes are clustered, and one block then drops most of the rest.
        may_suffice = len(order) > max(8 * max_count, 256)
        is_cheap = query.program.step_count < _MAX_BLOCK_STEPS and not query.program.has_lists
        if may_suffice or (is_cheap and len(order) > 16 * _PREFIX_LENGTH):
            length = len(order) // 4 if may_suffice else _PREFIX_LENGTH
            kept = self.suppress_greedily(query, shapes, order[:length], groups, max_count)
            if len(kept) == max_count:
                return kept
            if is_cheap and len(kept) <= min(length // 2, _MAX_BLOCK_ROWS):
                order = self.drop_suppressed(query, shapes, groups, kept, order[length:])
                rest = self._suppress_all(query, shapes, order, groups, max_count - len(kept))
                return np.concat([kept, rest])
        return self._suppress_all(query, shapes, order, groups, max_count)

    def _suppress_all(
        self, query: Query, shapes: Array, order: Array, groups: Any, max_count: int
    ) -> Any:
        if plans.is_supported("nms", query.program, [order]):
            ranks = np.arange(len(order), 0, -1, dtype=shapes.dtype)
            arrays = shapes.take(order, 0), ranks, None if groups is None else groups[order]
            if (kept := _run_llvm_loop(query, *arrays, -math.inf, max_count)) is not None:
                return order[kept]
        cost = len(order) ** 2 * estimate_pair_cost(query, shapes, shapes)
        if len(order) and choose_spatial_index(cost >= _TREE_SETUP_COST):
            return indexing.run_greedy_nms(query, shapes, order, groups)[:max_count]
        return super().suppress_greedily(query, shapes, order, groups, max_count)

    def run_images(self, tasks: Sequence[Callable[[], None]], *arguments: Any) -> None:
        query, shapes, scores, options = arguments
        if scores.size >= _MIN_PARALLEL_SCORES:
            count = shapes.shape[1]
            pair_count = count * (1 if query.get_bounds else min(options.max_keep, count))
            if pair_count * estimate_pair_cost(query, shapes[0], shapes[0]) <= _MAX_IMAGE_COST:
                return thread_pool.run_parallel(tasks)
        return super().run_images(tasks)

    def find_pairs(
        self, query: Query, a: Array, b: Array, groups: Sequence[Any] = ()
    ) -> Iterator[PairBatch]:
        if groups or _should_use_tree(query, a, b):
            return indexing.join_shapes(query, a, b, groups)
        return super().find_pairs(query, a, b)

    def find_top_k(self, query: Query, a: Array, b: Array, k: int) -> tuple[Array, Array]:
        # Maxima of blocks are cheaper than lists of pairs. Unless disjoint pairs tie, the rows that
        # the tree leaves unmatched need the matrix too.
        min_gain = 2 if query.disjoint_pairs_tie else 8
        is_sparse = partial(_should_use_tree, query, min_gain=min_gain, max_fraction=0.01)
        if not (k == 1 and len(a) and all(map(is_sparse, a, b))):
            return top_k.find_top_k(query, a, b, k)
        values, indices = zip(*map(partial(_find_best_in_tree, query), a, b), strict=True)
        return np.stack(values)[..., None], np.stack(indices)[..., None]


def _run_llvm_loop(
    query: Query, shapes: Array, scores: Array, groups: Any, min_score: float, max_count: int
) -> Any:
    """Return None for too many shapes, for polygons, or for scores of another dtype."""
    if not (SWITCH.call_plans and shapes.dtype == scores.dtype):
        return None
    operands = [shapes, scores]
    if groups is not None:
        operands.append(groups if groups.dtype == np.int64 else indexing.encode_groups(groups))
    plan = plans.make_plan("nms", query.program, operands, query.parameters)
    return plan and plan((query.threshold, min_score, max_count), *operands)


def _should_use_tree(
    query: Query, a: Array, b: Array, min_gain: int = 1, max_fraction: float = 0.05
) -> bool:
    if query.get_bounds is None:
        return False
    tree_cost = 3 * _TREE_SETUP_COST + _TREE_COST_PER_SHAPE * (len(a) + len(b))
    # A gathered pair costs as much as many pairs of a matrix, except for polygons.
    max_fraction = 0.5 if query.program.list_inputs else max_fraction
    return choose_spatial_index(
        len(a) * len(b) * estimate_pair_cost(query, a, b) >= min_gain * tree_cost
        and indexing.estimate_candidate_fraction(query.get_bounds(), a, b) < max_fraction
    )


def _find_best_in_tree(query: Query, a: Array, b: Array) -> tuple[Array, Array]:
    values, indices = np.full(len(a), -np.inf, a.dtype), np.full(len(a), -1)
    for batch in indexing.join_shapes(query, a, b):
        kernels.update_argmax_sparse(*batch, values, indices)
    # A row that overlaps nothing is compared with every b, or with the first if all of them tie.
    (rows,) = np.nonzero(indices < 0)
    candidates = indexing.find_finite_rows(b)[: 1 if query.disjoint_pairs_tie else None]
    maxima, best = top_k.find_top_k(query, a[None, rows], b[None, candidates], 1)
    values[rows], indices[rows] = maxima.ravel(), np.append(candidates, -1)[best.ravel()]
    return values, indices
