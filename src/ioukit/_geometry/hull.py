"""The convex hull of lists of points, by comparing every point with every other.

The cost is quadratic, like an intersection's, but unlike a sort it vectorizes over many hulls.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from ioukit._geometry.edges import Edges, Points, differentiate_intersection
from ioukit._geometry.quadrilateral import is_same_point
from ioukit._graph.lists import broadcast_inner, materialize, reduce_max, reduce_min, reduce_sum
from ioukit._graph.scalar import (
    EPSILON,
    LARGEST,
    Scalar,
    custom_gradient,
    divide,
    maximum,
    ratio,
    stop_gradient,
    total,
    upcast,
    where,
)

_ORDER_PERIOD = 2.0**16
"""The period of the cyclic order of hull vertices. It exceeds twice any number of points."""


class HullVertices(NamedTuple):
    """A list of points, with each point's neighbours on a hull that runs from +x toward +y."""

    points: Points
    successors: Points
    predecessors: Points
    weight: Scalar
    """1 / n for each of the n copies of a hull vertex, and 0 for other points."""

    @property
    def edges(self) -> Edges:
        return Edges(self.points, self.successors, weight=self.weight)

    def compute_area(self, origin: Points) -> Scalar:
        """Return these vertices' terms of the shoelace formula, detached."""
        (x, y), (next_x, next_y) = self.points, self.successors
        cross = (x - origin[0]) * (next_y - y) - (y - origin[1]) * (next_x - x)
        return stop_gradient(reduce_sum((0.5 * self.weight) * cross))

    def differentiate_area(self) -> Points:
        """Return the derivatives of the hull's area with respect to each point."""
        (next_x, next_y), (previous_x, previous_y) = self.successors, self.predecessors
        half = 0.5 * self.weight
        return half * (next_y - previous_y), half * (previous_x - next_x)

    def differentiate_union(self, other: "HullVertices") -> Points:
        """Return the derivatives of the area of two hulls' union with respect to each point."""
        (x, y), (next_x, next_y), half = self.points, self.successors, 0.5 * self.weight
        of_area = half * (next_y - y), half * (x - next_x)
        as_start, as_end = differentiate_intersection(self.edges, other.edges)
        # Scatter each edge's derivative with respect to its end point to that point's copies.
        is_incoming = is_same_point(_concatenate_inner([self.successors]), self.points)
        dx, dy = (
            (area - start)
            + self.weight * reduce_sum(where(is_incoming, broadcast_inner(area - end), 0))
            for area, start, end in zip(of_area, as_start, as_end, strict=True)
        )
        return dx, dy


def attach_gradient(coordinates: Sequence[Scalar], derivatives: Sequence[Scalar]) -> Scalar:
    """Return 0, with `derivatives` as its gradient with respect to the lists `coordinates`."""
    return reduce_sum(total(map(custom_gradient, coordinates, derivatives)))


def find_hull(point_lists: Sequence[Points]) -> list[HullVertices]:
    """Return each list's part of the convex hull of all the lists together."""
    all_points = _concatenate_inner(point_lists)
    classified = [_classify_points(points, all_points) for points in point_lists]

    def find_neighbour(order: Scalar, direction: int) -> Points:
        """Return the next hull vertex, or with `direction` -1 the previous one."""
        orders = broadcast_inner(
            *(where(is_vertex, direction * x, 4 * _ORDER_PERIOD) for is_vertex, x, _ in classified)
        )
        steps = orders - direction * order
        steps = where(steps > 0, steps, steps + _ORDER_PERIOD)
        is_nearest = steps == reduce_min(steps)
        x, y = (reduce_max(where(is_nearest, values, -LARGEST)) for values in all_points)
        return x, y

    return [
        HullVertices(
            points,
            find_neighbour(order, 1),
            find_neighbour(order, -1),
            where(is_vertex, divide(1, copy_count), 0),
        )
        for points, (is_vertex, order, copy_count) in zip(point_lists, classified, strict=True)
    ]


def compute_diameter_squared(point_lists: Sequence[Points]) -> Scalar:
    """Return the largest squared distance between two points."""
    all_x, all_y = _concatenate_inner(point_lists)
    offsets = [(x - all_x, y - all_y) for x, y in point_lists]
    squares = [dx * dx + dy * dy for dx, dy in offsets]
    longest = reduce(maximum, (reduce_max(reduce_max(square)) for square in squares))
    # Tied pairs share the gradient. The tolerance is for compilers that round a square two ways.
    ties = [square >= longest - EPSILON * (2 * longest) for square in squares]
    scale = ratio(4, total(reduce_sum(reduce_sum(where(tied, upcast(1), 0))) for tied in ties))
    return stop_gradient(longest) + total(
        reduce_sum(custom_gradient(coordinate, scale * reduce_sum(where(tied, offset, 0))))
        for points, pair, tied in zip(point_lists, offsets, ties, strict=True)
        for coordinate, offset in zip(points, pair, strict=True)
    )


def find_min_area_edge(points: Points) -> tuple[Points, Points]:
    """Return the hull edge that a side of the minimum-area rectangle around `points` lies on."""
    (hull,) = find_hull([points])
    (x, y), slope = points, get_reduced_slope(points, hull.successors)
    dx, dy = broadcast_inner(x) - x, broadcast_inner(y) - y
    width, height = (reduce_max(z) - reduce_min(z) for z in (dx + dy * slope, dy - dx * slope))
    area = materialize(where(hull.weight > 0, divide(width * height, 1 + slope * slope), LARGEST))

    def select_point(candidates: Points, is_selected: Scalar) -> Points:
        return (
            reduce_max(where(is_selected, candidates[0], -LARGEST)),
            reduce_max(where(is_selected, candidates[1], -LARGEST)),
        )

    # Among tied edges, take the one whose start point is lexicographically largest.
    is_best = area == reduce_min(area)
    is_best = is_best & (x == select_point(points, is_best)[0])
    is_start = is_same_point(points, select_point(points, is_best))
    is_end = is_same_point(points, select_point(hull.successors, is_start))
    # Both end points are read from `points`, as `successors` is not differentiable.
    return select_point(points, is_start), select_point(points, is_end)


def get_reduced_slope(start: Points, end: Points) -> Scalar:
    """Return the slope of a segment or of its normal, whichever is in [-1, 1]."""
    dx, dy = end[0] - start[0], end[1] - start[1]
    is_steep = abs(dy) > abs(dx)
    return ratio(where(is_steep, -dx, dy), where(is_steep, dy, dx))


def _concatenate_inner(point_lists: Sequence[Points]) -> Points:
    all_x, all_y = zip(*point_lists, strict=True)
    return broadcast_inner(*all_x), broadcast_inner(*all_y)


def _classify_points(points: Points, all_points: Points) -> tuple[Scalar, Scalar, Scalar]:
    """Return whether each point is a hull vertex, its cyclic order, and its number of copies."""
    dx, dy = (other - coordinate for coordinate, other in zip(points, all_points, strict=True))
    comparison = where(dx == 0, dy, dx)  # lexicographic: by x, and then by y
    is_before, is_after = comparison < 0, comparison > 0
    # A pseudo-angle: it increases with the slope of the line through both points, from -1 to 1.
    angle = divide(dy, where(comparison == 0, 1, abs(dx) + abs(dy)))
    is_lower = reduce_max(where(is_before, -angle, -2)) < reduce_min(where(is_after, angle, 2))
    is_upper = reduce_min(where(is_before, -angle, 2)) > reduce_max(where(is_after, angle, -2))
    rank, copy_count = (reduce_sum(where(x, upcast(1), 0)) for x in (is_before, comparison == 0))
    return is_lower | is_upper, where(is_lower, rank, _ORDER_PERIOD - rank), copy_count
