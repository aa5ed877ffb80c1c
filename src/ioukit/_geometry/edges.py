"""The intersection of two regions, from their directed edges in any order.

A region is the signed sum of the trapezoids under its edges. So the intersection of two regions is
the signed sum, over pairs of edges, of the area under both. No polygon is clipped or built.
"""

from typing import NamedTuple

from ioukit._graph.lists import broadcast_inner, reduce_sum
from ioukit._graph.scalar import (
    EPSILON,
    ONE,
    TINY,
    Scalar,
    clamp,
    divide,
    maximum,
    minimum,
    ratio,
    sign,
    stop_gradient,
    where,
)

Points = tuple[Scalar, Scalar]
"""A list of x coordinates and a list of y coordinates."""


class Edges(NamedTuple):
    """The boundary of a region, as a list of directed edges."""

    start: Points
    end: Points
    winding: Scalar = ONE
    """1 if the boundary runs from +x toward +y, and otherwise -1."""
    weight: Scalar = ONE
    """The multiplicity of each edge: 0 omits it, and n copies of an edge have 1 / n each."""


class Window(NamedTuple):
    """The intersection of two bounding boxes."""

    min_x: Scalar
    min_y: Scalar
    max_x: Scalar
    max_y: Scalar

    @property
    def is_empty(self) -> Scalar:
        return (self.min_x > self.max_x) | (self.min_y > self.max_y)


class _ClippedEdges(NamedTuple):
    """Edges clipped to a window's range of x, with heights measured from its `min_y`."""

    start: Scalar
    end: Scalar
    height: Scalar
    slope: Scalar
    direction: Scalar


def get_rounding_bound(magnitude: Scalar) -> Scalar:
    """Bound the rounding error of a sum whose terms' absolute values add up to `magnitude`."""
    return EPSILON * (32 * magnitude)


def compute_intersection_area(a: Edges, b: Edges, window: Window, max_area: Scalar) -> Scalar:
    """Return the detached area, snapped to 0 or to `max_area` if within rounding error of it."""
    area, magnitude = _sum_trapezoids(_clip_edges(a, window), _clip_edges(b, window))
    area = area * (a.winding * b.winding)
    window_area = (window.max_x - window.min_x) * (window.max_y - window.min_y)
    tolerance = get_rounding_bound(magnitude + window_area)
    is_nested = area > maximum(max_area - tolerance, 0.5 * max_area)
    return stop_gradient(where(is_nested, max_area, where(area > tolerance, area, 0)))


def differentiate_intersection(edges: Edges, other: Edges) -> tuple[Points, Points]:
    """Return the area's derivatives with respect to each edge's start point and end point.

    They are the outward displacement, integrated over the part of the edge inside `other`.
    """
    (start_x, start_y), (end_x, end_y) = edges.start, edges.end
    dx, dy = end_x - start_x, end_y - start_y

    def to_edge_frame(x: Scalar, y: Scalar) -> tuple[Scalar, Scalar]:
        x, y = broadcast_inner(x) - start_x, broadcast_inner(y) - start_y
        return dx * x + dy * y, dx * y - dy * x

    tangent0, normal0 = to_edge_frame(*other.start)
    tangent1, normal1 = to_edge_frame(*other.end)
    # ±2 where an edge of `other` crosses this edge's line, and ±1 where it ends on the line.
    crossing = sign(normal1) - sign(normal0)
    fraction = divide(normal0, where(crossing == 0, 1, normal0 - normal1))
    tangent = tangent0 + (tangent1 - tangent0) * where(crossing == 0, 0, fraction)
    t = clamp(tangent * ratio(1, dx * dx + dy * dy), 0, 1)
    if other.weight is not ONE:
        crossing = crossing * broadcast_inner(other.weight)
    # The point at parameter t moves by t with the end point, and by 1 - t with the start point.
    scale = 0.5 * (edges.winding * other.winding) * edges.weight
    end_weight = 0.5 * scale * reduce_sum(crossing * t * t)
    start_weight = scale * reduce_sum(crossing * t) - end_weight
    return (dy * start_weight, -dx * start_weight), (dy * end_weight, -dx * end_weight)


def _clip_edges(edges: Edges, window: Window) -> _ClippedEdges:
    (x0, y0), (x1, y1) = edges.start, edges.end
    is_vertical = abs(x1 - x0) <= TINY * abs(y1 - y0)
    slope = where(is_vertical, 0, divide(y1 - y0, where(is_vertical, 1, x1 - x0)))
    start, end = maximum(minimum(x0, x1), window.min_x), minimum(maximum(x0, x1), window.max_x)
    # Measure from the left end point, so that an edge has the same heights in either direction.
    x, y = minimum(x0, x1), where(x0 < x1, y0, y1) - window.min_y
    start_height, end_height = y + (start - x) * slope, y + (end - x) * slope
    # An edge entirely below the window adds only rounding errors, which can be large.
    contributes = (start_height >= 0) | (end_height >= 0)
    direction = where(contributes, sign(x0 - x1), 0) * edges.weight
    return _ClippedEdges(start, end, start_height, slope, direction)


def _sum_trapezoids(a: _ClippedEdges, b: _ClippedEdges) -> tuple[Scalar, Scalar]:
    """Return the signed area under both edges of every pair, and the magnitude of its terms."""
    b = _ClippedEdges(*map(broadcast_inner, b))
    start, end = maximum(a.start, b.start), minimum(a.end, b.end)
    a0, a1, b0, b1 = (e.height + (x - e.start) * e.slope for e in (a, b) for x in (start, end))
    gap0, gap1 = a0 - b0, a1 - b1
    # Where the edges cross, the region is a trapezoid plus a triangle of this height.
    peak = where(gap0 * gap1 < 0, divide(-(gap0 * gap1), abs(gap0 - gap1)), 0)
    double_area = (end - start) * (minimum(a0, b0) + minimum(a1, b1) + peak)
    term = where(end > start, double_area * b.direction, 0)
    return (
        0.5 * reduce_sum(a.direction * reduce_sum(term)),
        reduce_sum(abs(a.direction) * reduce_sum(abs(term))),
    )
