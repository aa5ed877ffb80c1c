"""Rasterize polygons by COCO's rule.

COCO rounds the vertices to a grid 5 times as fine as the pixels, and draws each edge on it as a
digital line. A column's value changes where a line steps across the column's centre. Only those
steps are computed here, so time follows the columns that edges cross, not the edges' lengths.
"""

from functools import partial

import numpy as np

from ioukit._backends.cpu.masks.run_lengths import INDEX_SHIFT, Locator, encode_boundaries
from ioukit._backends.cpu.masks.tasks import split_by_cost
from ioukit._backends.cpu.numba_internals import jit, jit_inline
from ioukit._backends.cpu.thread_pool import collect_parallel
from ioukit._utils.typing import Array

MAX_COORDINATE = 1e8
MAX_CROSSINGS = 1 << 24
"""For one mask: the sum, over its edges, of the columns that they cross."""

_SCALE = 5
_POLYGON_BITS = 32
_CROSSINGS_PER_TASK = 1 << 15


def rasterize(
    vertices: Array, vertex_counts: Array, polygon_counts: Array, sizes: Array, locate: Locator
) -> list[str]:
    """Return the compressed run lengths of the union of each mask's polygons.

    Args:
        vertices: (V, 2) float64, of all polygons in order.
        vertex_counts: (P,), for each polygon.
        polygon_counts: (N,), for each mask.
        sizes: (N, 2): each mask's validated height and width.
        locate: Names a mask.
    """
    vertex_offsets = np.cumulative_sum(vertex_counts, include_initial=True)
    polygon_offsets = np.cumulative_sum(polygon_counts, include_initial=True)
    mask_indices = np.repeat(np.arange(len(sizes)), polygon_counts)
    if not abs(vertices).max(initial=0) <= MAX_COORDINATE:
        vertex = (abs(vertices) <= MAX_COORDINATE).all(axis=1).argmin()
        index = int(mask_indices[vertex_offsets.searchsorted(vertex, "right") - 1])
        raise ValueError(
            f"{locate(index)}: polygon coordinates must be from {-MAX_COORDINATE:g} to "
            f"{MAX_COORDINATE:g}; got {vertices[vertex].tolist()}"
        )
    points, polygon_sizes = (_SCALE * vertices + 0.5).astype(np.int64), sizes[mask_indices]
    crossing_counts = np.empty(len(mask_indices), np.int64)
    _find_crossings(points, vertex_offsets, polygon_sizes, crossing_counts, np.empty(0, np.int64))
    costs = np.diff(np.cumulative_sum(crossing_counts, include_initial=True)[polygon_offsets])
    if costs.max(initial=0) > MAX_CROSSINGS:
        raise ValueError(
            f"{locate(int(costs.argmax()))}: the edges of one mask may cross {MAX_CROSSINGS:,} "
            f"pixel columns in total; got {costs.max():,}"
        )

    def encode_masks(masks: slice) -> list[str]:
        start, stop = polygon_offsets[masks.start], polygon_offsets[masks.stop]
        keys = np.empty(costs[masks].sum(), np.int64)
        arguments = vertex_offsets[start : stop + 1], polygon_sizes[start:stop]
        _find_crossings(points, *arguments, crossing_counts[start:stop], keys)
        scratch = np.empty((2, costs[masks].max(initial=0) + 2), np.int64)
        count = _find_boundaries(keys, costs[masks], np.zeros(stop - start, bool), *scratch)
        return encode_boundaries(keys[:count], sizes[masks].prod(axis=1))

    tasks = [partial(encode_masks, x) for x in split_by_cost(costs, _CROSSINGS_PER_TASK)]
    return [text for texts in collect_parallel(tasks) for text in texts]


@jit
def _find_crossings(
    points: Array, offsets: Array, sizes: Array, counts: Array, keys: Array
) -> None:
    """Count each polygon's crossings. Unless `keys` is empty, write them there.

    A crossing is (its column-major position << _POLYGON_BITS) + its polygon's index.
    """
    cursor = 0
    for polygon in range(len(sizes)):
        height, width, first_cursor = sizes[polygon, 0], sizes[polygon, 1], cursor
        for vertex in range(offsets[polygon], offsets[polygon + 1]):
            following = vertex + 1 if vertex + 1 < offsets[polygon + 1] else offsets[polygon]
            x0, y0 = points[vertex, 0], points[vertex, 1]
            x1, y1 = points[following, 0], points[following, 1]
            # A column's centre lies between the grid lines 5 * column + 2 and 5 * column + 3.
            first = max((min(x0, x1) + 2) // _SCALE, 0)
            stop = min((max(x0, x1) + 2) // _SCALE, width)
            if first >= stop or not len(keys):
                cursor += max(stop - first, 0)
                continue
            is_steep = abs(y1 - y0) > abs(x1 - x0)
            if (y0 > y1) if is_steep else (x0 > x1):
                x0, y0, x1, y1 = x1, y1, x0, y0
            slope = (x1 - x0) / (y1 - y0) if is_steep else (y1 - y0) / (x1 - x0)
            for column in range(first, stop):
                x = _SCALE * column + 2
                if is_steep:
                    # The last step on the near side of the centre. The estimate may be off by one.
                    step = max(int((x + 0.5 - x0) / slope) - 1, 0)
                    while (int(x0 + slope * (step + 1) + 0.5) <= x) == (slope > 0):
                        step += 1
                    y = y0 + step
                else:
                    y = int(y0 + slope * (x - x0 + (slope < 0)) + 0.5)
                row = min(max((y + 2) // _SCALE, 0), height)
                keys[np.uintp(cursor)] = ((column * height + row) << _POLYGON_BITS) + polygon
                cursor += 1
        counts[polygon] = cursor - first_cursor


@jit_inline
def _sort_crossings(source: Array, target: Array, bucket_ends: Array) -> None:
    """Bucket sort, and then Shellsort. A bucket is about a column, which has few crossings."""
    low = high = source[0]
    for key in source:
        low, high = min(low, key), max(high, key)
    shift = _POLYGON_BITS
    while (high - low) >> shift > len(source):
        shift += 1
    bucket_count, max_size = ((high - low) >> shift) + 1, 0
    for bucket in range(bucket_count):
        bucket_ends[bucket] = 0
    for key in source:
        bucket_ends[np.uintp((key - low) >> shift)] += 1
    total = 0
    for bucket in range(bucket_count):
        max_size, total = max(max_size, bucket_ends[bucket]), total + bucket_ends[bucket]
        bucket_ends[bucket] = total
    for key in source:
        index = np.uintp((key - low) >> shift)
        bucket_ends[index] -= 1
        target[np.uintp(bucket_ends[index])] = key
    gap = 1
    while 9 * gap < max_size:
        gap = 3 * gap + 1
    while gap:
        for i in range(gap, len(source)):
            key, j = target[np.uintp(i)], i
            while j >= gap and target[np.uintp(j - gap)] > key:
                target[np.uintp(j)] = target[np.uintp(j - gap)]
                j -= gap
            target[np.uintp(j)] = key
        gap //= 3


@jit
def _find_boundaries(
    keys: Array, crossing_counts: Array, is_inside: Array, ordered: Array, bucket_ends: Array
) -> int:
    """Overwrite each mask's crossings with the keys of its boundaries, and return their count.

    A crossing toggles its polygon's `is_inside`, and the mask is set while any polygon's is.
    """
    start = count = 0
    for mask in range(len(crossing_counts)):
        crossing_count, depth = crossing_counts[mask], 0
        if crossing_count:
            _sort_crossings(keys[start : start + crossing_count], ordered, bucket_ends)
        start += crossing_count
        for crossing in ordered[:crossing_count]:
            polygon = np.uintp(crossing & ((1 << _POLYGON_BITS) - 1))
            is_inside[polygon] = is_entering = not is_inside[polygon]
            depth += 1 if is_entering else -1
            if depth == is_entering:
                key = (mask << INDEX_SHIFT) + (crossing >> _POLYGON_BITS)
                if count and keys[np.uintp(count - 1)] == key:  # a run of length 0
                    count -= 1
                else:
                    keys[np.uintp(count)] = key
                    count += 1
    return count
