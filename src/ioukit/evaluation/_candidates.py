"""Find the pairs of a detection and an object whose overlap reaches a threshold."""

from collections.abc import Iterator

import numpy as np

from ioukit._backends.host import jit, jit_inline
from ioukit._measure import Measure, get_formula
from ioukit._utils.typing import Array
from ioukit.evaluation._geometry import EMPTY_BOUNDS, Geometry
from ioukit.measures import iof

# Pairs in one native call. It bounds memory and the latency of Ctrl-C.
_BATCH_SIZE = 1 << 15
# With more objects than this in one image, a tree is faster than a linear scan.
_MAX_SCANNED_OBJECTS = 256
_NO_BOUNDS = np.empty((0, 4))


def compute_match_overlaps(
    geometry: Geometry, measure: Measure, detection_rows: Array, object_rows: Array, is_crowd: Array
) -> Array:
    """Return each pair's measure, or its IoF where the pair's object is a crowd."""
    overlaps = geometry.compute_overlaps(measure, detection_rows, object_rows)
    if is_crowd.any():
        crowd_pairs = detection_rows[is_crowd], object_rows[is_crowd]
        overlaps[is_crowd] = geometry.compute_overlaps(iof, *crowd_pairs)
    return overlaps


def find_image_spans(object_images: Array, detection_images: Array) -> Array:
    """Return the `spans` of `find_candidates`. `object_images` must ascend."""
    return object_images.searchsorted(detection_images[:, None] + [0, 1]).astype(np.int32)


def find_candidates(
    geometry: Geometry,
    measure: Measure,
    threshold: float,
    detection_rows: Array,
    object_rows: Array,
    spans: Array,
    is_crowd: Array,
) -> Iterator[tuple[Array, Array, Array]]:
    """Yield batches of pairs, sorted by detection and then by object.

    Args:
        detection_rows: (D,) rows of the geometry's detections.
        object_rows: (M,) rows of its objects, grouped by image.
        spans: (D, 2): the range of `object_rows` in each detection's image.
        is_crowd: (M,).

    Yields:
        Indices into `detection_rows`, indices into `object_rows`, and the overlaps.
    """
    max_span = int((spans[:, 1] - spans[:, 0]).max(initial=0))
    disjoint_max = get_formula(measure).disjoint_max
    bounds = object_bounds = _NO_BOUNDS
    tree = None
    if max_span and disjoint_max is not None and max(disjoint_max, 0) < threshold:
        bounds = geometry.detections.bounds.take(detection_rows, axis=0)
        object_bounds = geometry.objects.bounds.take(object_rows, axis=0)
        if max_span > _MAX_SCANNED_OBJECTS:
            tree = _build_tree(object_bounds, spans)
    start = 0
    while max_span and start < len(spans):
        arguments = spans, start, _BATCH_SIZE, max_span, bounds
        if tree is None:
            i, j, start = _scan_spans(*arguments, object_bounds)
        else:
            i, j, start = _query_tree(*arguments, *tree)
            i, j = np.divmod(np.sort(i * len(object_rows) + j), len(object_rows))
        rows = detection_rows.take(i), object_rows.take(j)
        overlaps = compute_match_overlaps(geometry, measure, *rows, is_crowd.take(j))
        is_candidate = overlaps >= threshold
        for extents, pair_rows in zip((geometry.detections, geometry.objects), rows, strict=True):
            if len(extents.invalid_rows) and bounds is _NO_BOUNDS:  # empty bounds exclude them
                is_candidate &= ~np.isin(pair_rows, extents.invalid_rows)
        kept = np.flatnonzero(is_candidate)
        yield i[kept], j[kept], overlaps[kept]


@jit_inline
def _intersects(first: Array, i: int, second: Array, j: int) -> bool:
    return bool(
        (first[i, 0] <= second[j, 2])
        & (first[i, 1] <= second[j, 3])
        & (second[j, 0] <= first[i, 2])
        & (second[j, 1] <= first[i, 3])
    )


@jit
def _scan_spans(
    spans: Array, start: int, batch_size: int, max_span: int, bounds: Array, object_bounds: Array
) -> tuple[Array, Array, int]:
    """Return a batch of pairs, and the next `start`. Without bounds, every pair is returned."""
    detections = np.empty(batch_size + max_span, np.int64)
    objects = np.empty(batch_size + max_span, np.int64)
    takes_all = len(bounds) == 0
    count, i = 0, start
    while i < len(spans) and count < batch_size and i - start < 8 * batch_size:
        for j in range(spans[i, 0], spans[i, 1]):
            detections[count], objects[count] = i, j
            count += takes_all or _intersects(bounds, i, object_bounds, j)
        i += 1
    return detections[:count], objects[:count], i


def _build_tree(bounds: Array, spans: Array) -> tuple[Array, Array]:
    """Build a bounding volume hierarchy over the objects, in Morton order within each image.

    Returns:
        The nodes' bounds in binary heap order, and the object at each leaf.
    """
    codes = np.zeros(len(bounds), np.int64)
    for axis in range(2):
        # Ranks, not coordinates, so that an outlier does not put all others in one cell.
        ranks = np.searchsorted(np.sort(bounds[:, axis]), bounds[:, axis])
        for bit in range(len(bounds).bit_length()):
            codes |= (ranks >> bit & 1) << (2 * bit + axis)
    groups = np.searchsorted(np.unique(spans), np.arange(len(bounds)), "right")
    order = np.lexsort((codes, groups))
    size = 1 << (len(bounds) - 1).bit_length()
    nodes = np.tile(EMPTY_BOUNDS, (2 * size, 1))
    nodes[size : size + len(bounds)] = bounds[order, :4]
    while size := size // 2:
        left, right = nodes[2 * size : 4 * size : 2], nodes[2 * size + 1 : 4 * size : 2]
        nodes[size : 2 * size, :2] = np.minimum(left[:, :2], right[:, :2])
        nodes[size : 2 * size, 2:] = np.maximum(left[:, 2:], right[:, 2:])
    return nodes, order


@jit
def _query_tree(
    spans: Array,
    start: int,
    batch_size: int,
    max_span: int,
    bounds: Array,
    nodes: Array,
    leaf_objects: Array,
) -> tuple[Array, Array, int]:
    """As `_scan_spans`, but a detection's objects come in any order."""
    detections = np.empty(batch_size + max_span, np.int64)
    objects = np.empty(batch_size + max_span, np.int64)
    stack, leaf_count = np.empty(128, np.int64), len(nodes) // 2
    count, i = 0, start
    while i < len(spans) and count < batch_size and i - start < batch_size:
        # Start from the subtrees that cover the span exactly, as in a segment tree.
        low, high, depth = spans[i, 0] + leaf_count, spans[i, 1] + leaf_count, 0
        while low < high:
            stack[depth] = low
            depth += low & 1
            stack[depth] = high - 1
            depth += high & 1
            low, high = (low + 1) // 2, high // 2
        while depth:
            depth -= 1
            node = stack[depth]
            if not _intersects(bounds, i, nodes, node):
                continue
            if node >= leaf_count:
                detections[count], objects[count] = i, leaf_objects[node - leaf_count]
                count += 1
            else:
                stack[depth], stack[depth + 1] = 2 * node, 2 * node + 1
                depth += 2
        i += 1
    return detections[:count], objects[:count], i
