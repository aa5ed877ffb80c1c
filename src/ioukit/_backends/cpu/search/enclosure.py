"""The minimum-area rectangle of each cluster of points, in O(n log n) for clusters of any size.

`Polygon.find_min_area_box` is differentiable, but it is quadratic and needs equal vertex counts.
"""

import numpy as np

from ioukit._backends.cpu.numba_internals import jit, jit_inline
from ioukit._backends.cpu.search.fusion import align_rotated_box
from ioukit._utils.typing import Array


def find_min_area_boxes(points: Array, clusters: Array, angles: Array) -> Array:
    """Return (cx, cy, w, h, radians) for each cluster, with the angle nearest its `angles` entry.

    `points` is (P, 2) float64, and `clusters` (P,) uses each index of `angles` at least once.
    """
    order = np.lexsort((points[:, 1], points[:, 0], clusters))
    stops, boxes = np.bincount(clusters).cumsum(), np.empty((len(angles), 5))
    hull = np.empty(2 * len(points), np.complex128)
    _enclose_clusters(points[order].view(np.complex128).ravel(), stops, angles.copy(), hull, boxes)
    return boxes


@jit
def _enclose_clusters(
    points: Array, stops: Array, angles: Array, hull: Array, boxes: Array
) -> None:
    for i, stop in enumerate(stops):
        vertex_count = _fill_hull(points[stops[i - 1] if i else 0 : stop], hull)
        _fit_rectangle(hull[:vertex_count], boxes[i])
        align_rotated_box(boxes[i], angles[i], 2, np.pi / 2)


@jit_inline
def _fill_hull(points: Array, hull: Array) -> int:
    """Andrew's monotone chain, on points sorted by x and then y. Returns the vertex count."""
    count = 0
    for is_upper in range(2):
        start = count
        for k in range(len(points)):
            point = points[len(points) - 1 - k if is_upper else k]
            while count >= start + 2:
                edge, offset = hull[count - 1] - hull[count - 2], point - hull[count - 2]
                if (edge.conjugate() * offset).imag > 0:
                    break
                count -= 1
            hull[count] = point
            count += 1
        count -= 1
    return max(count, 1)


@jit_inline
def _advance_caliper(hull: Array, index: int, stop: int, direction: complex) -> int:
    """The first vertex from `index` on whose next edge points against `direction`.

    Rounding leaves nearly repeated vertices, whose edges point anywhere, so those are passed.
    """
    while index < stop:
        vertex = hull[index % len(hull)]
        tolerance = 1e-14 * (abs(vertex.real) + abs(vertex.imag))
        if ((hull[(index + 1) % len(hull)] - vertex) * direction.conjugate()).real < -tolerance:
            break
        index += 1
    return index


@jit_inline
def _fit_rectangle(hull: Array, box: Array) -> None:
    """Rotating calipers (Toussaint, 1983): the best rectangle has a side on an edge of the hull."""
    box[0], box[1], box[2], box[3], box[4] = hull[0].real, hull[0].imag, 0.0, 0.0, 0.0
    count, min_area, right, top, left = len(hull), np.inf, 0, 0, 0
    for i in range(count):
        origin = hull[i]
        edge = hull[(i + 1) % count] - origin
        if abs(edge) <= 1e-13 * abs(origin):
            continue
        axis = edge / abs(edge)
        right = _advance_caliper(hull, max(right, i), i + count, axis)
        top = _advance_caliper(hull, max(top, right), i + count, 1j * axis)
        left = _advance_caliper(hull, max(left, top), i + count, -axis)
        start = ((hull[left % count] - origin) * axis.conjugate()).real
        end = ((hull[right % count] - origin) * axis.conjugate()).real
        height = max(((hull[top % count] - origin) * axis.conjugate()).imag, 0.0)
        if (end - start) * height < min_area:
            min_area = (end - start) * height
            centre = origin + axis * 0.5 * complex(start + end, height)
            box[0], box[1], box[2], box[3] = centre.real, centre.imag, end - start, height
            box[4] = np.arctan2(axis.imag, axis.real)
