"""The Numba loops of the searches. A `pair_kernel` takes shapes by their slots in the R-tree.

Python handles signals only between calls, so each loop over a tree returns once it has spent its
`budget`, and a later call resumes it. Budgets and costs are counted in program steps.
"""

import numpy as np

from ioukit._backends.cpu.bound_kernel import OUTPUT_PADDING, evaluate_pairs
from ioukit._backends.cpu.numba_internals import jit, jit_inline
from ioukit._backends.cpu.search.nodes import NODE_CAPACITY
from ioukit._backends.cpu.search.rtree import (
    STACK_SIZE,
    Tree,
    find_lowest_item,
    find_overlapping_slots,
    is_occupied,
    remove_slot,
)
from ioukit._backends.cpu.sorting import replace_worst
from ioukit._utils.typing import Array

type Workspace = tuple[Array, Array, Array, Array]
"""A traversal stack, the first and second slots of candidate pairs, and their values."""

CHUNK_SIZE = 512
"""How many candidates a join evaluates together, while their shapes are in the cache."""
NODE_COST = 100
_HEAP_COST = 3000
_MIN_PAIR_COUNT = 16
"""A kernel takes as long for one pair as for a full vector."""


def allocate_workspace(pair_count: int) -> Workspace:
    first, second = np.empty(pair_count, np.int64), np.empty(pair_count, np.int64)
    return np.empty(STACK_SIZE, np.int64), first, second, np.empty(pair_count + OUTPUT_PADDING)


@jit_inline
def _evaluate_range(pair_kernel: Array, workspace: Workspace, start: int, stop: int) -> None:
    _, first, second, values = workspace
    evaluate_pairs(pair_kernel, first[start:], second[start:], values[start:], stop - start)


@jit
def advance_greedy_nms(
    pair_kernel: Array,
    tree: Tree,
    threshold: float,
    is_kept: Array,
    path: Array,
    workspace: Workspace,
    state: Array,
    pair_cost: int,
    budget: int,
) -> bool:
    """Set `is_kept` by item, where a lower item has a higher score. Returns whether it is done.

    A shape that no remaining higher-scoring one suppresses is kept, whatever else is undecided. So
    this follows a `path` of suppressors to such shapes, leaf by leaf, which has better cache
    locality than score order. `state` is four integers, initially 0.
    """
    items, (stack, first, second, values) = tree[2], workspace
    leaf, path_length, count, evaluated_count = state[0], state[1], state[2], state[3]
    max_pair_count = max(budget // pair_cost, _MIN_PAIR_COUNT)
    while leaf * NODE_CAPACITY < len(items) and budget > 0:
        budget -= NODE_COST
        if not path_length:
            path[0] = find_lowest_item(tree, leaf)
            path_length, leaf = (0, leaf + 1) if path[0] < 0 else (1, leaf)
            continue
        slot = suppressor = path[path_length - 1]
        if not is_occupied(tree, slot):
            path_length -= 1
            continue
        if evaluated_count == count:  # no candidates are pending from the previous call
            overlap_count, visit_count = find_overlapping_slots(tree, tree, slot, stack, second, 0)
            budget -= visit_count * NODE_COST
            count = evaluated_count = 0
            for k in range(overlap_count):
                other = second[k]
                precedes = items[other] < items[slot]
                first[count], second[count] = (other, slot) if precedes else (slot, other)
                count += other != slot
        start, evaluated_count = evaluated_count, min(count, evaluated_count + max_pair_count)
        _evaluate_range(pair_kernel, workspace, start, evaluated_count)
        budget -= (evaluated_count - start) * pair_cost
        if evaluated_count < count:
            break
        for k in range(count):
            is_better = (values[k] > threshold) & (items[first[k]] < items[suppressor])
            suppressor = first[k] if is_better else suppressor
        if suppressor != slot:
            path[path_length] = suppressor
            path_length += 1
            continue
        is_kept[items[slot]] = True
        remove_slot(tree, slot)
        for k in range(count):
            if values[k] > threshold:
                remove_slot(tree, second[k])
    state[0], state[1], state[2], state[3] = leaf, path_length, count, evaluated_count
    return bool(leaf * NODE_CAPACITY >= len(items))


@jit
def suppress_block(suppresses: Array) -> Array:
    """Return the mask that greedy NMS keeps, given whether each shape suppresses each other."""
    is_kept = np.ones(len(suppresses), np.bool_)
    for i in range(len(is_kept)):
        if is_kept[i]:
            for j in range(i + 1, len(is_kept)):
                is_kept[j] &= not suppresses[i, j]
    return is_kept


@jit
def advance_soft_nms(
    pair_kernel: Array,
    tree: Tree,
    scores: Array,
    min_score: float,
    heap: Array,
    heap_keys: Array,
    kept_slots: Array,
    workspace: Workspace,
    state: Array,
    pair_cost: int,
    budget: int,
) -> bool:
    """Decay `scores` in place, and fill `kept_slots` in order. Returns whether it is done.

    `heap_keys` holds negated scores, and `heap` holds ~(index << 32 | slot), so that the root has
    the highest score and then the lowest index. `state` is four integers, initially 0; the first is
    the number kept.
    """
    stack, first, second, factors = workspace
    kept_count, size, count, evaluated_count = state[0], len(heap) - state[1], state[2], state[3]
    max_pair_count = max(budget // pair_cost, _MIN_PAIR_COUNT)
    while size and kept_count < len(kept_slots) and budget > 0:
        if evaluated_count == count:  # no candidates are pending from the previous call
            budget -= _HEAP_COST
            slot = ~heap[0] & 0xFFFFFFFF
            if min_score <= scores[slot] < -heap_keys[0]:
                # Lazy heap update: reinsert an entry whose score decreased.
                replace_worst(heap_keys, heap, size, -scores[slot], heap[0])
                continue
            size -= 1
            replace_worst(heap_keys, heap, size, heap_keys[size], heap[size])
            if scores[slot] < min_score:
                continue
            remove_slot(tree, slot)
            kept_slots[kept_count] = slot
            kept_count += 1
            count, visit_count = find_overlapping_slots(tree, tree, slot, stack, second, 0)
            budget -= visit_count * NODE_COST
            evaluated_count = 0
            for k in range(count):
                first[k] = slot
        start, evaluated_count = evaluated_count, min(count, evaluated_count + max_pair_count)
        _evaluate_range(pair_kernel, workspace, start, evaluated_count)
        budget -= (evaluated_count - start) * pair_cost
        for k in range(start, evaluated_count):
            scores[second[k]] *= factors[k]
            if scores[second[k]] < min_score or scores[second[k]] == 0:  # 0 cannot decay
                remove_slot(tree, second[k])
    state[0], state[1], state[2], state[3] = kept_count, len(heap) - size, count, evaluated_count
    return bool(not size or kept_count == len(kept_slots))


@jit
def advance_join(
    pair_kernel: Array,
    a_tree: Tree,
    b_tree: Tree,
    slot: int,
    skip_count: int,
    stop: int,
    threshold: float,
    max_count: int,
    workspace: Workspace,
    pair_cost: int,
    budget: int,
) -> tuple[int, int, int]:
    """Query `b_tree` with a's slots from `slot` to `stop`, until `max_count` pairs pass.

    The first `skip_count` candidates of `slot` are already done. Returns `slot` and `skip_count`
    for the next call, and the number of passing pairs, which are at the start of `workspace`.
    """
    stack, first, second, values = workspace
    count, max_pair_count = 0, max(budget // pair_cost, _MIN_PAIR_COUNT)
    while slot < stop and count < max_count and budget > 0:
        start = end = count
        while slot < stop and end < start + CHUNK_SIZE and budget > 0:
            last, visit_count = find_overlapping_slots(b_tree, a_tree, slot, stack, second, end)
            remaining_count = last - end - skip_count
            added_count = min(remaining_count, max_pair_count)
            for k in range(end, end + added_count):
                first[k], second[k] = slot, second[k + skip_count]
            end += added_count
            budget -= added_count * pair_cost + visit_count * NODE_COST
            if added_count == remaining_count:
                slot, skip_count = slot + 1, 0
            else:
                skip_count, budget = skip_count + added_count, 0
        _evaluate_range(pair_kernel, workspace, start, end)
        for k in range(start, end):
            first[count], second[count], values[count] = first[k], second[k], values[k]
            count += values[k] > threshold
    return slot, skip_count, count


@jit
def update_argmax_sparse(
    rows: Array, columns: Array, pair_values: Array, values: Array, indices: Array
) -> None:
    for k, i in enumerate(rows):
        if pair_values[k] > values[i] or (pair_values[k] == values[i] and columns[k] < indices[i]):
            values[i], indices[i] = pair_values[k], columns[k]
