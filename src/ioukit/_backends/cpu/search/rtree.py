"""An R-tree with 16 children to a node, whose items can be removed and restored, but not added.

An item is a row of intervals, each as its start and its negated end: the spatial axes, then
optionally size and group. The tree is bulk-loaded by Sort-Tile-Recursive (Leutenegger, Lopez and
Edgington, 1997) within each group and size class. Tiles are cut by rank, so an outlier or a huge
box does not degrade the rest, as it would a grid's cells.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ioukit._backends.cpu.numba_internals import jit, jit_inline, trailing_zeros
from ioukit._backends.cpu.search.nodes import (
    NODE_CAPACITY,
    find_overlapping_lanes,
    reduce_min_lanes,
)
from ioukit._backends.cpu.sorting import pack_sort_key
from ioukit._utils.typing import Array

type Tree = tuple[Array, Array, Array]
"""Nodes' intervals by lane; their links (occupied lanes, first child, parent's slot); slots' items.

A slot is a node's index times 16, plus a lane. The leaves come first, and the root last.
"""

STACK_SIZE = 8 * NODE_CAPACITY
NO_GROUPS = np.empty(0, np.int64)
_OCCUPIED, _CHILD, _PARENT = range(3)
_SIZE_CLASS_BITS = 7
_MAX_UNSORTED_COUNT = 512
"""Up to this many items, a scan of every leaf is faster than sorting."""
_SAMPLE_SIZE = 64
_RESOLUTION = 2.0**-19
"""The relative precision that float32 nodes and truncated sort keys can be relied on for."""


class TreeLayout(NamedTuple):
    """The coordinate system of a tree. Trees that are joined must share one."""

    origin: Array
    """The median on each spatial axis. Nodes hold float32 offsets from it."""
    x_axis: int
    y_axis: int
    """The two axes to sort by."""


def sample_rows(rows: Array) -> Array:
    return rows[:: len(rows) // _SAMPLE_SIZE + 1]


def choose_layout(bounds: Sequence[Array], axis_count: int) -> TreeLayout:
    """Choose one layout for the trees of these arrays.

    If float32 would merge many items, as in clusters that are far apart, this replaces the
    coordinates in `bounds` by their ranks, which preserves every comparison.
    """
    layout, count = _estimate_layout(bounds[-1], axis_count), sum(map(len, bounds))
    if count <= _MAX_UNSORTED_COUNT:
        return layout
    # Unresolved items cost up to the square of their count, and ranking is about linear.
    if sum(_count_unresolved(rows, layout.origin) for rows in bounds) ** 2 < 64 * count:
        return layout
    for axis in range(axis_count):
        _replace_by_ranks([rows[:, 2 * axis : 2 * axis + 2] for rows in bounds])
    return _estimate_layout(bounds[-1], axis_count)


def _estimate_layout(bounds: Array, axis_count: int) -> TreeLayout:
    sample = sample_rows(bounds)
    starts = np.sort(sample[np.isfinite(sample).all(1), : 2 * axis_count : 2], 0).astype(float)
    if not len(starts):
        return TreeLayout(np.zeros(axis_count), 0, 1)
    x_axis, y_axis = 0, 1
    if axis_count > 2:  # the axes with the largest interquartile ranges
        negated_spread = starts[len(starts) // 4] - starts[len(starts) * 3 // 4]
        x_axis, y_axis = np.argsort(negated_spread)[:2].tolist()
    return TreeLayout(starts[len(starts) // 2], x_axis, y_axis)


@jit
def _count_unresolved(bounds: Array, origin: Array) -> int:
    """Count the finite intervals that are too short for their offset, or out of float32's range."""
    count = 0
    for i in range(len(bounds)):
        for axis in range(len(origin)):
            offset = abs(bounds[i, 2 * axis] - origin[axis])
            length = -bounds[i, 2 * axis + 1] - bounds[i, 2 * axis]
            is_unresolved = (length < offset * _RESOLUTION) | (length < 1e-36) | (offset > 1e37)
            count += is_unresolved & (length > 0)
    return count


def _replace_by_ranks(intervals: Sequence[Array]) -> None:
    """In place, for (N, 2) arrays of starts and negated ends. Infinite values are kept."""
    signs = np.array([1, -1])
    coordinates = np.concatenate(intervals) * signs
    ranks = np.unique(coordinates, return_inverse=True)[1].reshape(-1, 2)
    ranked = np.where(np.isfinite(coordinates), ranks, coordinates) * signs
    for target in intervals:
        target[:], ranked = ranked[: len(target)], ranked[len(target) :]


def build_tree(bounds: Array, groups: Array, layout: TreeLayout) -> Tree:
    """Bulk-load a tree with the rows of `bounds`. `groups` holds small integers, or is empty."""
    count, column_count = len(bounds), bounds.shape[1] + 2 * (len(groups) > 0)
    if count > _MAX_UNSORTED_COUNT and column_count:
        items = _sort_into_tiles(bounds, groups, layout)
    else:
        items = np.arange(count)
    node_count = level_size = max(-(-count // NODE_CAPACITY), 1)
    while level_size > 1:
        level_size = -(-level_size // NODE_CAPACITY)
        node_count += level_size
    # NumPy allocates, because it requests huge pages and Numba does not.
    tree = (
        np.empty((node_count, column_count, NODE_CAPACITY), np.float32),
        np.zeros((node_count, 3), np.int32),
        items,
    )
    _fill_nodes(tree, bounds, groups, layout.origin)
    return tree


def _sort_into_tiles(bounds: Array, groups: Array, layout: TreeLayout) -> Array:
    """The Sort-Tile-Recursive order: by x within each bucket, then by y within each strip."""
    count, keys = len(bounds), np.empty(len(bounds), np.uint64)
    index_bits = count.bit_length()
    bucket_bits = int(groups.max(initial=0)).bit_length() + _SIZE_CLASS_BITS
    _fill_x_keys(keys, bounds, groups, *layout, index_bits, bucket_bits)
    keys.sort()
    if len(layout.origin) > 1:
        # A bucket of m items has at most sqrt(m) / 4 + 2 strips.
        max_strip_count = min(math.isqrt(count << bucket_bits) // 4 + (2 << bucket_bits), count)
        strip_bits = max_strip_count.bit_length()
        _fill_y_keys(
            keys, bounds, layout.origin, layout.y_axis, index_bits, bucket_bits, strip_bits
        )
        keys.sort()
    items = keys.view(np.int64)
    items &= (1 << index_bits) - 1
    return items


@jit_inline
def _get_centre(bounds: Array, i: int, origin: Array, axis: int) -> Any:
    return 0.5 * bounds[i, 2 * axis] - 0.5 * bounds[i, 2 * axis + 1] - origin[axis]


@jit
def _fill_x_keys(
    keys: Array,
    bounds: Array,
    groups: Array,
    origin: Array,
    x_axis: int,
    y_axis: int,
    index_bits: int,
    bucket_bits: int,
) -> None:
    for i in range(len(keys)):
        bucket = groups[i] << _SIZE_CLASS_BITS if len(groups) else 0
        if len(origin) > 1:  # one size class for each factor of 4 in extent
            extent = (bounds[i, 2 * x_axis] + bounds[i, 2 * x_axis + 1]) + (
                bounds[i, 2 * y_axis] + bounds[i, 2 * y_axis + 1]
            )
            bucket |= np.float32(extent).view(np.int32) >> 24 & 127
        centre = _get_centre(bounds, i, origin, x_axis) if len(origin) else 0.0
        keys[i] = pack_sort_key(bucket, bucket_bits, centre, i, index_bits)


@jit
def _fill_y_keys(
    keys: Array,
    bounds: Array,
    origin: Array,
    y_axis: int,
    index_bits: int,
    bucket_bits: int,
    strip_bits: int,
) -> None:
    """Cut each bucket into as many strips as a strip has leaves."""
    shift = np.uint64(64 - bucket_bits)
    start = strip = 0
    while start < len(keys):
        stop = start + 1
        while stop < len(keys) and keys[stop] >> shift == keys[start] >> shift:
            stop += 1
        strip_length = NODE_CAPACITY * int(np.sqrt((stop - start) / NODE_CAPACITY) + 1)
        strip_end = start - start % NODE_CAPACITY + strip_length
        for k in range(start, stop):
            if k == strip_end:
                strip, strip_end = strip + 1, strip_end + strip_length
            i = int(np.int64(keys[k])) & ((1 << index_bits) - 1)
            centre = _get_centre(bounds, i, origin, y_axis)
            keys[k] = pack_sort_key(strip, strip_bits, centre, i, index_bits)
        start, strip = stop, strip + 1


@jit
def _fill_nodes(tree: Tree, bounds: Array, groups: Array, origin: Array) -> None:
    """Rounding to float32 is monotonic, so intervals that overlapped still overlap."""
    nodes, links, items = tree
    leaf_count = max((len(items) + NODE_CAPACITY - 1) // NODE_CAPACITY, 1)
    column_count = bounds.shape[1]
    nodes[leaf_count - 1 :] = np.inf
    shifts = np.zeros(column_count)
    for axis, shift in enumerate(origin):
        shifts[2 * axis], shifts[2 * axis + 1] = shift, -shift
    for slot, i in enumerate(items):
        for k in range(column_count):
            nodes[slot >> 4, k, slot & 15] = bounds[i, k] - shifts[k]
        if len(groups):
            nodes[slot >> 4, column_count, slot & 15] = groups[i]
            nodes[slot >> 4, column_count + 1, slot & 15] = -groups[i]
    for leaf in range(leaf_count):
        links[leaf, _OCCUPIED] = (1 << min(len(items) - leaf * NODE_CAPACITY, NODE_CAPACITY)) - 1
        links[leaf, _CHILD] = -1
    links[-1, _PARENT] = -1
    start, stop = 0, leaf_count
    while stop < len(nodes):
        for child in range(start, stop):
            links[child, _PARENT] = slot = stop * NODE_CAPACITY + child - start
            parent, lane = slot >> 4, slot & 15
            links[parent, _OCCUPIED] |= 1 << lane
            links[parent, _CHILD] = child - lane
            for k in range(nodes.shape[1]):
                nodes[parent, k, lane] = reduce_min_lanes(nodes, child, k)
        start, stop = stop, stop + (stop - start + NODE_CAPACITY - 1) // NODE_CAPACITY


@jit_inline
def is_occupied(tree: Tree, slot: int) -> bool:
    return bool(tree[1][slot >> 4, _OCCUPIED] >> (slot & 15) & 1)


@jit_inline
def find_lowest_item(tree: Tree, leaf: int) -> int:
    """The slot of the lowest item that remains in a leaf, or -1."""
    lanes, lowest = np.int64(tree[1][leaf, _OCCUPIED]), -1
    while lanes:
        slot = leaf * NODE_CAPACITY + trailing_zeros(lanes)
        lanes &= lanes - 1
        lowest = slot if lowest < 0 or tree[2][slot] < tree[2][lowest] else lowest
    return lowest


@jit_inline
def remove_slot(tree: Tree, slot: int) -> None:
    links = tree[1]
    while slot >= 0:
        node = slot >> 4
        links[node, _OCCUPIED] &= ~(1 << (slot & 15))
        slot = -1 if links[node, _OCCUPIED] else links[node, _PARENT]


def remove_all_slots(tree: Tree) -> None:
    tree[1][:, _OCCUPIED] = 0


@jit_inline
def occupy_slot(tree: Tree, slot: int, member: int) -> None:
    """Mark `slot` and its ancestors as occupied, and extend their intervals over `member`'s."""
    nodes, links, _ = tree
    is_changed = True
    while slot >= 0 and is_changed:
        node, lane = slot >> 4, slot & 15
        is_changed = not links[node, _OCCUPIED]
        links[node, _OCCUPIED] |= 1 << lane
        for k in range(nodes.shape[1]):
            bound = nodes[member >> 4, k, member & 15]
            is_changed |= bound < nodes[node, k, lane]
            nodes[node, k, lane] = min(nodes[node, k, lane], bound)
        slot = links[node, _PARENT]


@jit_inline
def find_overlapping_slots(
    tree: Tree, query_tree: Tree, slot: int, stack: Array, output: Array, count: int
) -> tuple[int, int]:
    """Append to `output[:count]` the slots whose intervals all overlap those of `slot`.

    `slot` is in `query_tree`. Returns the new count, and the number of nodes visited.
    """
    nodes, links, _ = tree
    stack[0], depth, visit_count = len(nodes) - 1, 1, 0
    while depth:
        depth -= 1
        visit_count += 1
        node = stack[np.uint64(depth)]  # unsigned, or Numba tests the sign
        lanes, child = np.int64(links[np.uint64(node), _OCCUPIED]), links[np.uint64(node), _CHILD]
        lanes &= find_overlapping_lanes(nodes, node, query_tree[0], slot)
        while lanes and child < 0:
            output[np.uint64(count)] = node * NODE_CAPACITY + trailing_zeros(lanes)
            lanes, count = lanes & (lanes - 1), count + 1
        while lanes:
            stack[np.uint64(depth)] = child + trailing_zeros(lanes)
            lanes, depth = lanes & (lanes - 1), depth + 1
    return count, visit_count
