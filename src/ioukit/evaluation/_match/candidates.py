"""Find the pairs of a detection and an object whose overlap reaches a threshold."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ioukit._backends.host import jit, rtree
from ioukit._measure import Measure, get_formula
from ioukit._utils.switch import choose_size, choose_spatial_index
from ioukit._utils.typing import Array
from ioukit.evaluation._data.annotations import take_flags
from ioukit.evaluation._data.shapes import Shapes
from ioukit.evaluation._match.geometry import build_geometry
from ioukit.measures import iof

Batches = Iterator[tuple[Array, Array, Array]]
"""Detection indices, object indices and overlaps, by detection and then by object."""

# Pairs in one native call. It bounds memory and the latency of Ctrl-C.
_BATCH_SIZE = 1 << 15
# With more objects than this in one image, a tree is faster than a linear scan.
_MAX_SCANNED_OBJECTS = 256
_NO_BOUNDS = np.empty((0, 4))


class PairSearch:
    def __init__(
        self,
        objects: Shapes,
        detections: Shapes,
        measure: Measure,
        inclusive: bool = False,
        is_crowd: Array | None = None,
    ) -> None:
        self.geometry = build_geometry(objects, detections, measure, inclusive)
        self.measure, self._is_crowd = measure, is_crowd

    def compute_overlaps(self, detection_rows: Array, object_rows: Array) -> Array:
        """Return each pair's measure, or its IoF where the pair's object is a crowd."""
        overlaps = self.geometry.compute_overlaps(self.measure, detection_rows, object_rows)
        if (is_crowd := take_flags(self._is_crowd, object_rows)).any():
            crowd_pairs = detection_rows[is_crowd], object_rows[is_crowd]
            overlaps[is_crowd] = self.geometry.compute_overlaps(iof, *crowd_pairs)
        return overlaps

    def find_in_images(
        self,
        threshold: float,
        object_images: Array,
        detection_images: Array,
        rows: tuple[Array, Array] | None = None,
    ) -> Batches:
        """Yield the pairs within each image as rows: of all, or of some (detections, objects).

        Any integers may stand for the images, such as codes of an image and a class.
        """
        detections, objects = rows or map(np.arange, map(len, (detection_images, object_images)))
        objects = objects[object_images[objects].argsort(stable=True)]
        keys = object_images[objects], detection_images[detections]
        ends = np.searchsorted(*keys, "left"), np.searchsorted(*keys, "right")
        ranges = np.stack(ends, axis=1, dtype=np.int32)
        for i, j, overlaps in self.find_in_ranges(threshold, detections, objects, ranges):
            yield detections.take(i), objects.take(j), overlaps

    def find_in_ranges(
        self, threshold: float, detection_rows: Array, object_rows: Array, ranges: Array
    ) -> Batches:
        """`ranges` (D, 2) has the slice of `object_rows` in each detection's image."""
        geometry, max_length = self.geometry, int((ranges[:, 1] - ranges[:, 0]).max(initial=0))
        disjoint_max = get_formula(self.measure).disjoint_max
        find_pairs: Any = _scan_ranges
        index = _NO_BOUNDS, _NO_BOUNDS
        if max_length and disjoint_max is not None and max(disjoint_max, 0) < threshold:
            index = (
                geometry.detections.bounds.take(detection_rows, axis=0),
                geometry.objects.bounds.take(object_rows, axis=0),
            )
            if choose_spatial_index(max_length > _MAX_SCANNED_OBJECTS):
                find_pairs, index = _query_tree, _build_trees(*index, ranges)
        start, batch_size = 0, choose_size(_BATCH_SIZE, small=7)
        while max_length and start < len(ranges):
            i, j, start = find_pairs(ranges, start, batch_size, max_length, *index)
            if find_pairs is _query_tree:
                i, j = np.divmod(np.sort(i * len(object_rows) + j), len(object_rows))
            rows = detection_rows.take(i), object_rows.take(j)
            overlaps = self.compute_overlaps(*rows)
            is_candidate = overlaps >= threshold
            for extents, x in zip((geometry.detections, geometry.objects), rows, strict=True):
                if len(extents.invalid_rows) and index[0] is _NO_BOUNDS:  # else empty bounds do
                    is_candidate &= ~np.isin(x, extents.invalid_rows)
            kept = np.flatnonzero(is_candidate)
            yield i[kept], j[kept], overlaps[kept]


@jit
def _scan_ranges(
    ranges: Array, start: int, batch_size: int, max_length: int, a: Array, b: Array
) -> tuple[Array, Array, int]:
    """Return a batch of pairs whose bounds intersect, or of all, and the next `start`."""
    detections = np.empty(batch_size + max_length, np.int64)
    objects = np.empty(batch_size + max_length, np.int64)
    takes_all = len(a) == 0
    count, i = 0, start
    while i < len(ranges) and count < batch_size and i - start < 8 * batch_size:
        for j in range(ranges[i, 0], ranges[i, 1]):
            detections[count], objects[count] = i, j
            count += takes_all or (
                (a[i, 0] <= b[j, 2])
                & (a[i, 1] <= b[j, 3])
                & (b[j, 0] <= a[i, 2])
                & (b[j, 1] <= a[i, 3])
            )
        i += 1
    return detections[:count], objects[:count], i


def _build_trees(detection_bounds: Array, object_bounds: Array, ranges: Array) -> Any:
    """Return each detection's slot in a tree of queries, that tree, and the objects' tree."""
    intervals = [x[:, [0, 2, 1, 3]] * [1, -1, 1, -1] for x in (detection_bounds, object_bounds)]
    intervals = list(map(np.ascontiguousarray, intervals))
    layout, edges = rtree.choose_layout(intervals, 2), np.unique(ranges)
    groups = [edges.searchsorted(x, "right") for x in (ranges[:, 0], np.arange(len(object_bounds)))]
    queries, tree = (rtree.build_tree(*x, layout) for x in zip(intervals, groups, strict=True))
    return queries[2].argsort(), queries, tree


@jit
def _query_tree(
    ranges: Array,
    start: int,
    batch_size: int,
    max_length: int,
    slots: Array,
    queries: rtree.Tree,
    tree: rtree.Tree,
) -> tuple[Array, Array, int]:
    """As `_scan_ranges`, but a detection's objects come in any order, and may be disjoint."""
    detections = np.empty(batch_size + max_length, np.int64)
    objects = np.empty(batch_size + max_length, np.int64)
    stack, hits = np.empty(rtree.STACK_SIZE, np.int64), np.empty(len(tree[2]), np.int64)
    count, i = 0, start
    while i < len(ranges) and count < batch_size and i - start < batch_size:
        hit_count, _ = rtree.find_overlapping_slots(tree, queries, slots[i], stack, hits, 0)
        for k in range(hit_count):
            j = tree[2][hits[k]]
            if ranges[i, 0] <= j < ranges[i, 1]:
                detections[count], objects[count] = i, j
                count += 1
        i += 1
    return detections[:count], objects[:count], i
