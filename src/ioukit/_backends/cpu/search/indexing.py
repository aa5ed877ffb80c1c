"""Build R-trees from arrays of shapes, and run the resumable loops over them."""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from ioukit._backends.cpu import execution, thread_pool
from ioukit._backends.cpu.abi import Loop
from ioukit._backends.cpu.bound_kernel import bind_kernel
from ioukit._backends.cpu.search import kernels, rtree
from ioukit._backends.protocol import PairBatch, Query, SearchBounds
from ioukit._utils.switch import choose_size
from ioukit._utils.typing import Array

BLOCK_SIZE = 2**18
"""The number of pairs in a block, which fits in the processor's cache."""
WORK_BUDGET = 2**28
"""The program steps in one call of a compiled loop: some tens of milliseconds."""
_ROWS_PER_TASK, _MAX_TASKS = 2**13, 16


def get_work_budget() -> int:
    return choose_size(WORK_BUDGET, small=30_000)


def round_threshold(threshold: float, like: Array) -> float:
    """Thresholds are compared in the working dtype."""
    return float(like.dtype.type(threshold)) if abs(threshold) < 1e38 else threshold


def encode_groups(groups: Any) -> Array:
    """Group labels as small integers, which float32 holds exactly."""
    if groups is None:
        return rtree.NO_GROUPS
    if groups.dtype.kind != "f" and len(groups) and groups.min() >= 0 and groups.max() < 2**20:
        return np.ascontiguousarray(groups, np.int64)
    return np.unique(groups, return_inverse=True, equal_nan=False)[1]


def find_finite_rows(shapes: Array) -> Array:
    is_finite = np.isfinite(shapes)
    if is_finite.all():
        return np.arange(len(shapes))
    return np.flatnonzero(is_finite.all((*range(1, shapes.ndim),)))


def estimate_pair_cost(query: Query, a: Array, b: Array) -> int:
    """The program steps for one pair. For polygons it grows with both vertex counts."""
    step_count = len(query.program.steps)
    return step_count * a.shape[1] * b.shape[1] // 2 if query.program.list_inputs else step_count


def _compute_bounds(bounds: SearchBounds | None, shapes: Array) -> Any:
    if bounds is None:
        return np.empty((len(shapes), 0), shapes.dtype)
    program, parameters, _ = bounds
    return execution.compute_elementwise(program, [shapes], parameters, shapes.shape[:1])


def estimate_candidate_fraction(bounds: SearchBounds, a: Array, b: Array) -> float:
    """The fraction of all pairs that an R-tree would fail to prune."""
    first, second = (_compute_bounds(bounds, rtree.sample_rows(x)).T for x in (a, b))
    first, second = first[:, :, None], second[:, None]
    return float(((first[::2] <= -second[1::2]) & (second[::2] <= -first[1::2])).all(0).mean())


def index_shapes(
    query: Query, shapes: Sequence[Array], selections: Sequence[Array], groups: Sequence[Array]
) -> list[tuple[rtree.Tree, Array]]:
    """For each array, a tree whose items index its selection, and the shape in each slot."""
    search_bounds = query.get_bounds() if query.get_bounds else None
    selected = [x.take(indices, 0) for x, indices in zip(shapes, selections, strict=True)]
    bounds = [_compute_bounds(search_bounds, x) for x in selected]
    layout = rtree.choose_layout(bounds, search_bounds.axis_count if search_bounds else 0)

    def build_one(i: int) -> tuple[rtree.Tree, Array]:
        labels = groups[i].take(selections[i]) if len(groups[i]) else groups[i]
        tree = rtree.build_tree(bounds[i], labels, layout)
        return tree, selected[i].take(tree[2], 0)

    if len(shapes) == 1:
        return [build_one(0)]
    return thread_pool.collect_parallel([partial(build_one, i) for i in range(len(shapes))])


def run_greedy_nms(query: Query, shapes: Array, order: Array, groups: Any) -> Array:
    ((tree, shapes),) = index_shapes(query, [shapes], [order], [encode_groups(groups)])
    is_kept = np.zeros(len(order), np.bool_)
    arguments = (
        bind_kernel(query.program, query.parameters, Loop.INDEXED, (shapes, shapes)),
        tree,
        round_threshold(query.threshold, shapes),
        is_kept,
        np.empty(len(order) + 1, np.int64),
        kernels.allocate_workspace(len(order)),
        np.zeros(4, np.int64),
        estimate_pair_cost(query, shapes, shapes),
    )
    while not kernels.advance_greedy_nms(*arguments, get_work_budget()):
        pass
    return order.compress(is_kept)


def run_soft_nms(
    query: Query,
    shapes: Array,
    scores: Array,
    order: Array,
    groups: Any,
    min_score: float,
    max_count: int,
) -> tuple[Array, Array]:
    ((tree, shapes),) = index_shapes(query, [shapes], [order], [encode_groups(groups)])
    indices, heap = order[tree[2]], np.empty_like(order)
    heap[tree[2]] = ~(indices << 32 | np.arange(len(order)))  # score order is a valid heap
    slot_scores, state = scores[indices], np.zeros(4, np.int64)
    kept_slots = np.empty(min(max_count, len(order)), np.int64)
    arguments = (
        bind_kernel(query.program, query.parameters, Loop.INDEXED, (shapes, shapes)),
        tree,
        slot_scores,
        round_threshold(min_score, scores),
        heap,
        -scores[order],
        kept_slots,
        kernels.allocate_workspace(len(order)),
        state,
        estimate_pair_cost(query, shapes, shapes),
    )
    while not kernels.advance_soft_nms(*arguments, get_work_budget()):
        pass
    kept_slots = kept_slots[: state[0]]
    return indices[kept_slots], slot_scores[kept_slots]


def join_shapes(
    query: Query, a: Array, b: Array, groups: Sequence[Any] = ()
) -> Iterator[PairBatch]:
    """A spatial join. `a` gets a tree too, so that consecutive queries visit the same nodes."""
    selections = find_finite_rows(a), find_finite_rows(b)
    if not all(map(len, selections)):
        return
    labels = np.split(encode_groups(np.concatenate(groups) if groups else None), [len(a)])
    (a_tree, a), (b_tree, b) = index_shapes(query, (a, b), selections, labels)
    rows, columns = selections[0].take(a_tree[2]), selections[1].take(b_tree[2])
    threshold, pair_cost = round_threshold(query.threshold, a), estimate_pair_cost(query, a, b)

    def run_task(slot: int, skip_count: int, stop: int) -> tuple[tuple[int, int, int], PairBatch]:
        kernel = bind_kernel(query.program, query.parameters, Loop.INDEXED, (a, b))
        max_count = choose_size(BLOCK_SIZE, small=300)
        workspace = kernels.allocate_workspace(max_count + kernels.CHUNK_SIZE + len(b))
        limits = stop, threshold, max_count, workspace, pair_cost, get_work_budget()
        slot, skip_count, count = kernels.advance_join(
            kernel, a_tree, b_tree, slot, skip_count, *limits
        )
        i, j, values = (x[:count] for x in workspace[1:])
        batch = PairBatch(rows.take(i), columns.take(j), values.astype(a.dtype))
        return (slot, skip_count, stop), batch

    # An unfinished task is queued again, which bounds memory however many pairs pass.
    boundaries = [*range(0, len(a), _ROWS_PER_TASK), len(a)]
    pending = deque((start, 0, stop) for start, stop in pairwise(boundaries))
    while pending:
        task_count = min(len(pending), _MAX_TASKS)
        tasks = [partial(run_task, *pending.popleft()) for _ in range(task_count)]
        for (slot, skip_count, stop), batch in thread_pool.collect_parallel(tasks):
            if slot < stop:
                pending.append((slot, skip_count, stop))
            yield batch
