"""Polygons, convex or concave, in either winding. All arithmetic is in float64."""

from collections.abc import Sequence
from typing import Self

from ioukit._geometry import hull
from ioukit._geometry.angle import RADIANS, Angle
from ioukit._geometry.edges import (
    Edges,
    Points,
    Window,
    compute_intersection_area,
    differentiate_intersection,
    get_rounding_bound,
)
from ioukit._geometry.interval import Interval, get_enclosing_length
from ioukit._geometry.rotated import RotatedBox, project_on_axes
from ioukit._geometry.shape import Enclosure, Shape, union
from ioukit._graph.lists import (
    broadcast_inner,
    materialize,
    reduce_max,
    reduce_min,
    reduce_sum,
    roll_left,
)
from ioukit._graph.math import atan, sqrt
from ioukit._graph.scalar import (
    EPSILON,
    Scalar,
    Value,
    divide,
    logical_any,
    maximum,
    minimum,
    ratio,
    stop_gradient,
    total,
    upcast,
    where,
    zero_if,
)


class Polygon(Shape):
    def __init__(self, x: Scalar, y: Scalar) -> None:
        """Create a polygon from the lists of its vertices' coordinates."""
        self._vertices = x, y = upcast(x), upcast(y)
        successors = roll_left(x), roll_left(y)
        self._min_x, self._max_x = reduce_min(x), reduce_max(x)
        self._min_y, self._max_y = reduce_min(y), reduce_max(y)
        self._box_area = (self._max_x - self._min_x) * (self._max_y - self._min_y)

        # The shoelace formula, in a local frame: far from the origin its products would cancel.
        self._origin = stop_gradient(self._min_x), stop_gradient(self._min_y)
        x0, y0, x1, y1 = (p - o for p, o in zip((x, y, *successors), self._origin * 2, strict=True))
        cross = x0 * y1 - x1 * y0
        double_area = reduce_sum(cross)
        has_area = abs(double_area) > get_rounding_bound(self._box_area)
        self._signed_double_area = where(has_area, double_area, 0)
        self._edges = Edges(self._vertices, successors, winding=where(double_area < 0, -1, 1))
        self._moments = reduce_sum((x0 + x1) * cross), reduce_sum((y0 + y1) * cross)

    @property
    def size(self) -> Scalar:
        return 0.5 * abs(self._signed_double_area)

    @property
    def bounds(self) -> list[Interval]:
        nan_x, nan_y = map(_get_nan_marker, self._vertices)
        return [
            Interval.from_ends(self._min_x + nan_x, self._max_x + nan_x),
            Interval.from_ends(self._min_y + nan_y, self._max_y + nan_y),
        ]

    def find_min_area_box(self) -> RotatedBox:
        """Return the enclosing rotated box of minimum area. It takes quadratic time."""
        return self.fit_box(*hull.find_min_area_edge(self._vertices))

    def fit_box(self, start: Points, end: Points) -> RotatedBox:
        """Return the enclosing box that is parallel to a segment, with its angle in [-π/4, π/4]."""
        slope = hull.get_reduced_slope(start, end)
        slope = slope + total(map(_get_nan_marker, self._vertices))
        cos = divide(1, sqrt(1 + slope * slope))
        sin = slope * cos
        x, y = (p - origin for p, origin in zip(self._vertices, self._origin, strict=True))
        u, v = (
            Interval.from_ends(reduce_min(z), reduce_max(z))
            for z in project_on_axes(x, y, cos, sin)
        )
        centre = project_on_axes(u.centre.rounded(), v.centre.rounded(), cos, -sin)
        intervals = [
            Interval.from_centre(origin + offset, side.length + _get_nan_marker(slope))
            for origin, offset, side in zip(self._origin, centre, (u, v), strict=True)
        ]
        return RotatedBox(intervals, Angle(atan(slope) + _get_nan_marker(slope), RADIANS))

    def scaled(self, factor: Value) -> Self:
        # An empty polygon is not scaled, as rounding could give it an area.
        growth = where(self.size > 0, upcast(factor) - 1, 0)
        axes = zip(self._vertices, self._origin, self._compute_centroid(), strict=True)
        return type(self)(*(x + growth * ((x - origin) - centre) for x, origin, centre in axes))

    def contains(self, point: Sequence[Scalar]) -> Scalar:
        ends = self._edges.start, self._edges.end
        (x0, y0), (x1, y1) = ((x - point[0], y - point[1]) for x, y in ends)
        cross = x0 * y1 - x1 * y0
        is_on_edge = (cross == 0) & (x0 * x1 + y0 * y1 <= 0)
        # The winding number counts the signed crossings of a ray from the point along +x.
        upward, downward = (y0 <= 0) & (y1 > 0) & (cross > 0), (y0 > 0) & (y1 <= 0) & (cross < 0)
        winding_number = reduce_sum(where(upward, upcast(1), where(downward, -1, 0)))
        is_on_boundary = reduce_max(where(is_on_edge, upcast(1), 0)) > 0
        return (winding_number != 0) & ~is_on_boundary & (self.size > 0)

    def intersection(self, other: Self) -> Scalar:
        window, max_area = self._get_window(other), minimum(self.size, other.size)
        area = compute_intersection_area(self._edges, other._edges, window, max_area)
        gradient = _attach_edge_gradient(self._edges, other._edges)
        gradient = gradient + _attach_edge_gradient(other._edges, self._edges)
        return zero_if(window.is_empty, area + gradient)

    def enclosure(self, other: Self) -> Enclosure:
        point_lists = [self._vertices, other._vertices]
        parts = hull.find_hull(point_lists)
        area = total(part.compute_area(self._origin) for part in parts)
        gradient = total(hull.attach_gradient(x.points, x.differentiate_area()) for x in parts)
        min_area = maximum(self.size, other.size)
        area = where(area > min_area + self._get_area_tolerance(other), area, min_area)
        # The hull of tiny, distant polygons is too thin to resolve, but far larger than they are.
        width, height = map(get_enclosing_length, self.bounds, other.bounds)
        area = where(min_area > 0, maximum(area, EPSILON * (width * height)), area)
        return Enclosure(stop_gradient(area) + gradient, hull.compute_diameter_squared(point_lists))

    def compute_hull_union(self, other: Self) -> Scalar:
        # Two empty polygons cover nothing, whatever their hulls: `enclosure` may not resolve them.
        are_empty = maximum(self.size, other.size) == 0
        equals_union = (self._is_convex() & other._is_convex()) | are_empty
        (a,), (b,) = hull.find_hull([self._vertices]), hull.find_hull([other._vertices])
        a_area, b_area = a.compute_area(self._origin), b.compute_area(other._origin)
        window, max_area = self._get_window(other), minimum(a_area, b_area)
        common = compute_intersection_area(a.edges, b.edges, window, max_area)
        area = zero_if(equals_union, a_area + b_area - zero_if(window.is_empty, common))
        # Snap to the enclosure, so that equal polygons have a penalty of exactly 0.
        area, enclosing = maximum(area, union(self, other)), self.enclosure(other).size
        area = where(area > enclosing - self._get_area_tolerance(other), enclosing, area)

        def skip_if_convex(dx: Scalar, dy: Scalar) -> tuple[Scalar, Scalar]:
            return zero_if(equals_union, materialize(dx)), zero_if(equals_union, materialize(dy))

        gradient = total(
            hull.attach_gradient(x.points, skip_if_convex(*x.differentiate_union(y)))
            for x, y in ((a, b), (b, a))
        )
        return where(equals_union, union(self, other), stop_gradient(area) + gradient)

    def centre_offset(self, other: Self) -> list[Scalar]:
        centroids = self._compute_centroid(), other._compute_centroid()
        axes = zip(self._origin, other._origin, *centroids, strict=True)
        return [(a_origin - b_origin) + (a - b) for a_origin, b_origin, a, b in axes]

    def _compute_centroid(self) -> list[Scalar]:
        """Return the centroid in the local frame.

        Zero area or crossing edges can put it outside the bounding box, whose centre replaces it.
        """
        centroid = [ratio(moment, 3 * self._signed_double_area) for moment in self._moments]
        is_outside = logical_any(
            (x <= 0) | (x >= axis.length) for x, axis in zip(centroid, self.bounds, strict=True)
        )
        return [
            where(is_outside, (axis.start.anchor - origin) + 0.5 * axis.length, x)
            for x, axis, origin in zip(centroid, self.bounds, self._origin, strict=True)
        ]

    def _is_convex(self) -> Scalar:
        """Whether no vertex is outside any edge. A test of each corner would miss repeated ones."""
        (x, y), (next_x, next_y), winding, _ = self._edges
        dx, dy = winding * (next_x - x), winding * (next_y - y)
        cross = dx * (broadcast_inner(y) - y) - dy * (broadcast_inner(x) - x)
        return reduce_min(reduce_min(cross)) >= -get_rounding_bound(self._box_area)

    def _get_area_tolerance(self, other: Self) -> Scalar:
        return get_rounding_bound(self._box_area + other._box_area)

    def _get_window(self, other: Self) -> Window:
        return Window(
            maximum(self._min_x, other._min_x),
            maximum(self._min_y, other._min_y),
            minimum(self._max_x, other._max_x),
            minimum(self._max_y, other._max_y),
        )


def _get_nan_marker(values: Scalar) -> Scalar:
    """Return 0, or NaN if a value is not finite. Kernels' minima and maxima skip NaN."""
    return stop_gradient(reduce_sum(0 * values))


def _attach_edge_gradient(edges: Edges, other: Edges) -> Scalar:
    """Return 0, with the intersection's gradient with respect to the vertices of `edges`."""
    as_start, as_end = differentiate_intersection(edges, other)
    return hull.attach_gradient((*edges.start, *edges.end), (*as_start, *as_end))
