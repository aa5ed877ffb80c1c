"""The clustering loop of weighted boxes fusion.

A cluster is stored in its first member's slot: the box becomes the running mean, the score becomes
the total, and the bounds grow to enclose every member's. Only those slots are searched.
"""

from typing import Any

import numpy as np

from ioukit._backends.cpu import plans
from ioukit._backends.cpu.abi import Loop
from ioukit._backends.cpu.bound_kernel import bind_kernel, evaluate_pairs
from ioukit._backends.cpu.numba_internals import jit, jit_inline, trailing_zeros
from ioukit._backends.cpu.search import indexing, kernels, rtree
from ioukit._backends.cpu.search.nodes import NODE_CAPACITY, find_overlapping_lanes
from ioukit._backends.cpu.search.rtree import Tree
from ioukit._backends.protocol import Query
from ioukit._utils.switch import choose_spatial_index
from ioukit._utils.typing import Array

_MAX_SCANNED_COUNT = 1000
"""For more boxes, the R-tree is faster than a scan of each label's clusters."""
_MAX_SCANNED_COST = 10**9
"""Boxes squared, times program steps. It bounds a scan's time when nothing can be pruned."""
_NO_BOUNDS = np.empty((0, 0))
_NO_TREE: Tree = np.empty((0, 0, 0), np.float32), np.empty((0, 3), np.int32), np.empty(0, np.int64)
_TOTAL, _MEMBER_COUNT, _BEST_SCORE, _RANK = range(4)


def cluster_boxes(
    query: Query,
    boxes: Array,
    scores: Array,
    unweighted_scores: Array,
    order: Array,
    groups: Any,
    layout: tuple[int, int, bool, int, float],
) -> tuple[Array, Array, Array]:
    """Return each cluster's mean box, statistics and first member's index.

    The statistics are three rows: the total of `scores`, the member count, and the maximum of
    `unweighted_scores`.

    `boxes` is contiguous float64, and is overwritten. Those in `order` are visited, unless they are
    empty. The query's bounds must be convex: a weighted mean's lie within the hull of its members'.
    `layout` is the format's `BoxLayout`.
    """
    labels, count, pair_cost = indexing.encode_groups(groups), len(order), len(query.program.steps)
    is_large = count > _MAX_SCANNED_COUNT or count**2 * pair_cost > _MAX_SCANNED_COST
    if not choose_spatial_index(is_large):
        tree, bounds, indices, slots = _NO_TREE, _compute_bounds(query, boxes), None, order
    else:
        ((tree, boxes),) = indexing.index_shapes(query, [boxes], [order], [labels])
        rtree.remove_all_slots(tree)
        bounds, indices, slots = _NO_BOUNDS, order.take(tree[2]), np.empty_like(order)
        slots[tree[2]] = np.arange(count)
        if len(labels):  # labels are independent, and one at a time fits the cache better
            slots = slots.take(np.sort(labels.take(order) << 32 | np.arange(count)) & (2**32 - 1))
        scores, unweighted_scores = scores.take(indices), unweighted_scores.take(indices)
        labels = labels[:0]
    records, first_slots = np.empty((len(boxes), 4)), np.empty(count, np.int64)
    records[:, _TOTAL], records[:, _BEST_SCORE] = scores, unweighted_scores
    state = np.zeros(2, np.int64)
    arguments: tuple[Any, ...] = (
        bind_kernel(query.program, query.parameters, Loop.INDEXED, (boxes, boxes)),
        tree,
        bounds,
        boxes,
        records,
        labels,
        slots,
        first_slots,
        kernels.allocate_workspace(count + 1),
        state,
        query.threshold,
        *layout,
        pair_cost,
        indexing.get_work_budget(),
    )
    while not _advance_fusion(*arguments):
        pass
    first_slots = first_slots[: state[1]]
    if indices is not None:  # restore the order of descending score across labels
        first_slots = first_slots[tree[2][first_slots].argsort()]
    first_indices = first_slots if indices is None else indices[first_slots]
    return boxes.take(first_slots, 0), records.take(first_slots, 0).T[:_RANK], first_indices


def _compute_bounds(query: Query, boxes: Array) -> Array:
    """Each box's intervals, or equal intervals if no pair can be pruned."""
    if query.get_bounds:
        program, parameters, _ = query.get_bounds()
        bounds: Array | None = plans.plan_elementwise(program, 8, (1,), (False,))(parameters, boxes)
        if bounds is not None:
            return bounds
    return np.zeros((len(boxes), 2))


@jit
def _advance_fusion(
    pair_kernel: Array,
    tree: Tree,
    bounds: Array,
    boxes: Array,
    records: Array,
    labels: Array,
    slots: Array,
    first_slots: Array,
    workspace: kernels.Workspace,
    state: Array,
    threshold: float,
    axis_count: int,
    first_size: int,
    has_ends: bool,
    first_rotated_size: int,
    quarter_turn: float,
    pair_cost: int,
    budget: int,
) -> bool:
    """Visit `slots` in order, and return whether all are done. See `kernels` for `budget`.

    `state` is the number of slots visited and the number of clusters.

    Without a tree, one call visits every slot. Each label's clusters then fill a linked list of
    nodes, from `latest` through `previous`. An entry is a node's index times 16, plus a lane.
    `items` maps entries to slots, and `entries` is its inverse. Entry 0 holds the visited box.
    """
    (stack, first, second, values), has_tree, label_count = workspace, len(tree[0]) > 0, 1
    for label in labels:
        label_count = max(label_count, label + 1)
    max_node_count = 1 + min(label_count + len(bounds) // NODE_CAPACITY, len(bounds))
    nodes = np.empty((max_node_count, bounds.shape[1], NODE_CAPACITY), np.float32)
    latest, previous = np.empty(label_count, np.int64), np.empty(max_node_count, np.int64)
    items = np.empty(max_node_count * NODE_CAPACITY, np.int64)
    entries, node_count = np.empty(len(bounds), np.int64), 1
    latest[0] = -1
    for label in labels:
        latest[label] = -1
    position, cluster_count = state[0], state[1]
    while position < len(slots) and (budget > 0 or not has_tree):
        slot = slots[position]
        position += 1
        if _is_empty(boxes, slot, axis_count, first_size, has_ends):
            continue
        label = labels[slot] if len(labels) else 0
        if has_tree:
            count, visit_count = rtree.find_overlapping_slots(tree, tree, slot, stack, first, 0)
            budget -= visit_count * kernels.NODE_COST + count * pair_cost
        else:
            for k in range(bounds.shape[1]):
                nodes[0, k, 0] = bounds[slot, k]
            count = _scan_clusters(nodes, previous, items, latest[label], first)
        for k in range(count):
            second[k] = slot
        evaluate_pairs(pair_kernel, first, second, values, count)
        target, best_value, best_rank = slot, threshold, -1.0
        for k in range(count):
            rank = records[first[k], _RANK]
            if values[k] > best_value or (values[k] == best_value and rank < best_rank):
                target, best_value, best_rank = first[k], values[k], rank
        if target == slot:
            records[slot, _MEMBER_COUNT], records[slot, _RANK] = 1, position
            first_slots[cluster_count] = slot
            cluster_count += 1
        else:
            if quarter_turn:
                align_rotated_box(boxes[slot], boxes[target, -1], first_rotated_size, quarter_turn)
            _add_member(boxes, records, target, slot)
        if has_tree:
            rtree.occupy_slot(tree, target, slot)
        elif target == slot:
            entry = latest[label] + 1
            if entry % NODE_CAPACITY == 0:
                entry, previous[node_count] = node_count * NODE_CAPACITY, entry - 1
                node_count += 1
            items[entry], entries[slot], latest[label] = slot, entry, entry
            for k in range(bounds.shape[1]):
                nodes[entry >> 4, k, entry & 15] = nodes[0, k, 0]
        else:
            node, lane = entries[target] >> 4, entries[target] & 15
            for k in range(bounds.shape[1]):
                nodes[node, k, lane] = min(nodes[node, k, lane], nodes[0, k, 0])
    state[0], state[1] = position, cluster_count
    return bool(position == len(slots))


@jit_inline
def _scan_clusters(nodes: Array, previous: Array, items: Array, entry: int, output: Array) -> int:
    """List the clusters, from `entry` backwards, whose intervals all overlap those of entry 0."""
    count = 0
    while entry >= 0:
        node = entry >> 4
        lanes = find_overlapping_lanes(nodes, node, nodes, 0) & ((2 << (entry & 15)) - 1)
        while lanes:  # unsigned indices, or Numba tests the sign
            output[np.uint64(count)] = items[np.uint64(16 * node + trailing_zeros(lanes))]
            lanes, count = lanes & (lanes - 1), count + 1
        entry = previous[np.uint64(node)]
    return count


@jit_inline
def _add_member(boxes: Array, records: Array, target: int, slot: int) -> None:
    records[target, _MEMBER_COUNT] += 1
    records[target, _TOTAL] += records[slot, _TOTAL]
    records[target, _BEST_SCORE] = max(records[target, _BEST_SCORE], records[slot, _BEST_SCORE])
    fraction = records[slot, _TOTAL] / records[target, _TOTAL] if records[target, _TOTAL] else 0.0
    for k in range(boxes.shape[1]):
        boxes[target, k] += fraction * (boxes[slot, k] - boxes[target, k])


@jit_inline
def _is_empty(boxes: Array, slot: int, axis_count: int, first_size: int, has_ends: bool) -> bool:
    is_empty = False
    for axis in range(axis_count):
        is_empty |= boxes[slot, first_size + axis] <= (boxes[slot, axis] if has_ends else 0.0)
    return is_empty


@jit_inline
def align_rotated_box(box: Array, angle: float, first_size: int, quarter_turn: float) -> None:
    """Rewrite `box` as the same rectangle, with its last field as near as possible to `angle`."""
    turn_count = np.rint((box[-1] - angle) / quarter_turn)
    box[-1] -= turn_count * quarter_turn
    if turn_count % 2:
        box[first_size], box[first_size + 1] = box[first_size + 1], box[first_size]
