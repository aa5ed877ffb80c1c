"""Minimum-area rectangles in O(n log n), by the convex hull and rotating calipers.

Points are complex numbers.
"""

import numpy as np

from ioukit._backends.cpu.masks.tasks import run_ranges, split_evenly
from ioukit._backends.cpu.numba_internals import jit, jit_inline
from ioukit._backends.cpu.search.fusion import align_rotated_box
from ioukit._utils.typing import Array

_VERTICES_PER_TASK = 1 << 14


def find_min_area_boxes(points: Array, clusters: Array, angles: Array) -> Array:
    """Return (cx, cy, w, h, radians) for each cluster, with the angle nearest its `angles` entry.

    `points` is (P, 2) float64, and `clusters` (P,) uses each index of `angles` at least once.
    """
    order, stops = np.lexsort((points[:, 0], clusters)), np.bincount(clusters).cumsum()
    boxes, _ = _enclose_clusters(points, order, stops)
    _align_boxes(boxes, angles.copy())
    return boxes


def find_min_area_edges(polygons: Array) -> Array:
    """Return the hull edge that each minimum-area box lies on, for (N, K, 2) polygons.

    The result is (N, 2), and indexes the N * K vertices.
    """
    count, vertex_count, _ = polygons.shape
    edges = np.empty((count, 2), np.int64)

    def run_task(part: slice) -> None:
        starts = np.arange(len(polygons[part])) * vertex_count
        order = (polygons[part, :, 0].argsort() + starts[:, None]).ravel()
        _, edges[part] = _enclose_clusters(polygons[part], order, starts + vertex_count)
        edges[part] += part.start * vertex_count

    run_ranges(run_task, split_evenly(count, vertex_count, _VERTICES_PER_TASK))
    return edges


def _enclose_clusters(points: Array, order: Array, stops: Array) -> tuple[Array, Array]:
    """Return the boxes and their edges. `order` lists each cluster's points by ascending x."""
    points = np.array(points, np.float64, order="C").view(np.complex128).ravel()
    boxes, edges = np.empty((len(stops), 5)), np.empty((len(stops), 2), np.int64)
    hull, sources = np.empty(2 * len(order), np.complex128), np.empty(2 * len(order), np.int64)
    _fit_rectangles(points, order, stops, hull, sources, boxes, edges)
    return boxes, edges


@jit
def _fit_rectangles(
    points: Array,
    order: Array,
    stops: Array,
    hull: Array,
    sources: Array,
    boxes: Array,
    edges: Array,
) -> None:
    for i, stop in enumerate(stops):
        count = _fill_hull(points, order[stops[i - 1] if i else 0 : stop], hull, sources)
        start = _fit_rectangle(hull[:count], boxes[i])
        edges[i, 0], edges[i, 1] = sources[start], sources[(start + 1) % count]


@jit
def _align_boxes(boxes: Array, angles: Array) -> None:
    for i in range(len(boxes)):
        align_rotated_box(boxes[i], angles[i], 2, np.pi / 2)


@jit_inline
def _fill_hull(points: Array, order: Array, hull: Array, sources: Array) -> int:
    """Andrew's monotone chain. Returns the vertex count, and each one's index in `sources`."""
    count = 0
    for sign in 1, -1:  # the lower chain, and then the upper
        start = count
        for k in range(len(order)):
            index = order[np.uintp(k if sign > 0 else len(order) - 1 - k)]
            point, last = points[np.uintp(index)], hull[np.uintp(max(count - 1, 0))]
            if count > start and point.real == last.real:  # only the outer one can be a vertex
                if sign * point.imag >= sign * last.imag:
                    continue
                count -= 1
            while count >= start + 2:
                origin = hull[np.uintp(count - 2)]
                if ((hull[np.uintp(count - 1)] - origin).conjugate() * (point - origin)).imag > 0:
                    break
                count -= 1
            hull[np.uintp(count)], sources[np.uintp(count)] = point, index
            count += 1
    return count


@jit_inline
def _get_vertex(hull: Array, index: int) -> complex:
    """`index` is below twice the vertex count. A remainder would cost more than the rest."""
    return complex(hull[np.uintp(index if index < len(hull) else index - len(hull))])


@jit_inline
def _advance_caliper(hull: Array, index: int, stop: int, direction: complex) -> int:
    """The first vertex from `index` on whose next edge points against `direction`.

    The chains can share their ends, and rounding leaves nearly repeated vertices. Such edges point
    anywhere, so they are passed.
    """
    while index < stop:
        vertex = _get_vertex(hull, index)
        tolerance = 1e-14 * (abs(vertex.real) + abs(vertex.imag))
        if ((_get_vertex(hull, index + 1) - vertex) * direction.conjugate()).real < -tolerance:
            break
        index += 1
    return index


@jit_inline
def _fit_rectangle(hull: Array, box: Array) -> int:
    """Rotating calipers (Toussaint, 1983). Returns the edge that a side of the box lies on."""
    count, min_area, best, right, top, left = len(hull), np.inf, 0, 0, 0, 0
    centre, size, best_axis = hull[0], 0j, 1 + 0j
    for i in range(count):
        origin = hull[i]
        edge = _get_vertex(hull, i + 1) - origin
        length = abs(edge)
        if length <= 1e-13 * max(abs(origin.real), abs(origin.imag)):
            continue
        axis = complex(edge.real / length, edge.imag / length)
        right = _advance_caliper(hull, max(right, i), i + count, axis)
        top = _advance_caliper(hull, max(top, right), i + count, 1j * axis)
        left = _advance_caliper(hull, max(left, top), i + count, -axis)
        start = ((_get_vertex(hull, left) - origin) * axis.conjugate()).real
        end = ((_get_vertex(hull, right) - origin) * axis.conjugate()).real
        height = max(((_get_vertex(hull, top) - origin) * axis.conjugate()).imag, 0.0)
        if (end - start) * height < min_area:
            min_area, best, best_axis = (end - start) * height, i, axis
            centre = origin + axis * 0.5 * complex(start + end, height)
            size = complex(end - start, height)
    box[0], box[1], box[2], box[3] = centre.real, centre.imag, size.real, size.imag
    box[4] = np.arctan2(best_axis.imag, best_axis.real)
    return best
