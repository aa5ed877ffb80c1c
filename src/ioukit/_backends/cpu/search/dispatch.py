"""`Searcher` for NumPy arrays: chooses between an R-tree and blocks of the matrix."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from ioukit._backends.cpu import execution, sorting, thread_pool
from ioukit._backends.cpu.search import indexing, kernels
from ioukit._backends.cpu.search.assignment import hungarian, task_aligned, top_k
from ioukit._backends.cpu.search.indexing import estimate_pair_cost, round_threshold
from ioukit._backends.pairwise import compute_pairwise
from ioukit._backends.protocol import PairBatch, Query, ScatterReduction
from ioukit._graph.program import Program, cache_per_program
from ioukit._utils.typing import Array

xp: Any = np
assign_anchors = task_aligned.assign_anchors
find_top_k = top_k.find_top_k
match_targets = hungarian.match_targets
decay_scores = indexing.run_soft_nms

# The cost of an R-tree, in program steps of a matrix.
_TREE_SETUP_COST, _TREE_COST_PER_SHAPE = 15_000_000, 50_000
_MIN_BLOCK_COST = 1_500_000
"""A smaller block costs less than the Python around it."""
_REDUCTIONS = {"amax": np.maximum, "amin": np.minimum, "prod": np.multiply, "sum": np.add}


def sort_by_score(shapes: Array, scores: Array, min_score: float) -> Array:
    return sorting.argsort_descending(scores, round_threshold(min_score, scores), shapes)


def suppress_greedily(
    query: Query, shapes: Array, order: Array, groups: Any, max_count: int
) -> Array:
    # The result for a prefix of `order` does not depend on the rest, and may be long enough.
    if len(order) > max(8 * max_count, 256):
        kept = suppress_greedily(query, shapes, order[: len(order) // 4], groups, max_count)
        if len(kept) == max_count:
            return kept
    pair_cost = estimate_pair_cost(query, shapes, shapes)
    if len(order) ** 2 * pair_cost >= _TREE_SETUP_COST:
        return indexing.run_greedy_nms(query, shapes, order, groups)[:max_count]
    # Each block is the highest-scoring undecided shapes against all undecided ones.
    order, labels = order.copy(), indexing.encode_groups(groups)
    kept_count, end, pair_count = 0, len(order), _MIN_BLOCK_COST // pair_cost
    while kept_count < end and kept_count < max_count:
        undecided = shapes.take(order[kept_count:end], 0)
        rows = undecided[: max(pair_count // len(undecided), len(undecided) // 4, 1)]
        matrix = compute_pairwise(execution, query.program, rows, undecided, query.parameters, None)
        kept_count, end = kernels.suppress_block(matrix, labels, order, kept_count, query.threshold)
    return order[: min(kept_count, max_count)]


def find_pairs(query: Query, a: Array, b: Array, groups: Sequence[Any] = ()) -> Iterator[PairBatch]:
    if groups or _should_use_tree(query, a, b):
        yield from indexing.join_shapes(query, a, b, groups)
    elif len(b):
        row_count = indexing.BLOCK_SIZE // len(b) + 1
        for start in range(0, len(a), row_count):
            block = a[start : start + row_count]
            values = compute_pairwise(execution, query.program, block, b, query.parameters, None)
            values = values.ravel()
            (flat_indices,) = np.nonzero(values > round_threshold(query.threshold, a))
            rows, columns = np.divmod(flat_indices, len(b))
            yield PairBatch(rows + start, columns, values[flat_indices])


def find_best(query: Query, a: Array, b: Array) -> tuple[Array, Array]:
    if not _should_use_tree(query, a, b):
        return _find_best_exhaustively(query, a, b)
    values, indices = np.full(len(a), -np.inf, a.dtype), np.full(len(a), -1)
    for batch in indexing.join_shapes(query, a, b):
        kernels.update_argmax_sparse(*batch, values, indices)
    # A row that overlaps nothing is compared with every b, or with the first if all of them tie.
    (unmatched_rows,) = np.nonzero(indices < 0)
    candidates = indexing.find_finite_rows(b)[: 1 if query.disjoint_pairs_tie else None]
    values[unmatched_rows], best = _find_best_exhaustively(query, a[unmatched_rows], b[candidates])
    indices[unmatched_rows] = np.append(candidates, -1)[best]
    return values, indices


def scatter_reduce(
    reduction: ScatterReduction, target: Array, indices: Array, values: Array
) -> None:
    _REDUCTIONS[reduction].at(target, indices, values.astype(target.dtype, copy=False))


def _should_use_tree(query: Query, a: Array, b: Array) -> bool:
    tree_cost = 3 * _TREE_SETUP_COST + _TREE_COST_PER_SHAPE * (len(a) + len(b))
    if query.get_bounds is None or len(a) * len(b) * estimate_pair_cost(query, a, b) < tree_cost:
        return False
    # A gathered pair costs as much as many pairs of a matrix, except for polygons.
    max_fraction = 0.5 if query.program.list_inputs else 0.05
    return indexing.estimate_candidate_fraction(query.get_bounds(), a, b) < max_fraction


@cache_per_program
def _swap_inputs(program: Program) -> Program:
    return program.retrace(lambda inputs, parameters: program(inputs[::-1], parameters))


def _find_best_exhaustively(query: Query, a: Array, b: Array) -> tuple[Array, Array]:
    values, indices = np.full(len(a), -np.inf, a.dtype), np.full(len(a), -1)
    program = _swap_inputs(query.program)
    # Each task is short, so that a worker thread stops soon after an interrupt.
    pairs_per_task = max(4 * indexing.WORK_BUDGET // estimate_pair_cost(query, a, b), 16)
    block_size = min(indexing.BLOCK_SIZE, pairs_per_task)
    row_count = max(1, min(len(a), block_size // min(len(b) + 1, 256)))
    column_count, columns_per_task = block_size // row_count, pairs_per_task // row_count

    def update_rows(rows: slice, columns: range) -> None:
        for start in columns[::column_count]:
            block = b[start : min(start + column_count, columns.stop)]
            matrix = compute_pairwise(execution, program, block, a[rows], query.parameters, None)
            kernels.update_argmax(matrix, start, values[rows], indices[rows])

    for left in range(0, len(b), columns_per_task):
        columns = range(left, min(left + columns_per_task, len(b)))
        tops = range(0, len(a), row_count)
        thread_pool.run_parallel(
            [partial(update_rows, slice(top, top + row_count), columns) for top in tops]
        )
    return values, indices
