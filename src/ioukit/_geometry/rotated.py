"""Rotated boxes, and 3-D boxes that rotate about the z axis."""

from collections.abc import Sequence
from typing import Self

from ioukit._geometry import rectangles
from ioukit._geometry.angle import Angle
from ioukit._geometry.interval import Interval, get_enclosing_length, get_overlap_length
from ioukit._geometry.shape import Enclosure, RelativeFrame, Shape
from ioukit._graph.scalar import (
    LARGEST,
    ZERO,
    Scalar,
    Value,
    capped,
    downcast,
    is_zero,
    logical_all,
    logical_any,
    maximum,
    minimum,
    upcast,
    where,
    zero_if,
)


def get_offset(start: Scalar, end: Scalar) -> Scalar:
    """Return end - start in float64, limited so that rotating and downcasting cannot overflow."""
    offset, max_offset = upcast(end) - start, upcast(0.125 * LARGEST)
    return where(abs(offset) > max_offset, max_offset, offset)


def project_on_axes(x: Scalar, y: Scalar, cos: Scalar, sin: Scalar) -> tuple[Scalar, Scalar]:
    """Return the components of the vector (x, y) along axes rotated by an angle."""
    return x * cos + y * sin, y * cos - x * sin


def are_distant(a: Shape, b: Shape) -> Scalar:
    """A cheap test that implies no intersection. Its margin far exceeds rounding errors."""
    axes = zip(a.centre_offset(b), a.bounds, b.bounds, strict=True)
    return logical_any(abs(offset) > 0.501 * p.length + 0.501 * q.length for offset, p, q in axes)


class RotatedBox(Shape):
    def __init__(self, intervals: Sequence[Interval], angle: Angle) -> None:
        """Create the box with these intervals, rotated by `angle` about its centre."""
        self.intervals = intervals
        self.angle = angle
        self._half_sides = [0.5 * side for side in self.sides]
        self._cos, self._sin = angle.compute_cos_sin()

    @property
    def size(self) -> Scalar:
        width, height = self.sides
        return width * height

    @property
    def aspect(self) -> tuple[Scalar, Scalar]:
        """The long side and the short side, so that all representations of a rectangle agree."""
        width, height = map(abs, self.signed_sides)
        return maximum(width, height), minimum(width, height)

    @property
    def bounds(self) -> list[Interval]:
        (width, height), cos, sin = self.sides, abs(downcast(self._cos)), abs(downcast(self._sin))
        lengths = width * cos + height * sin, width * sin + height * cos
        return list(map(Interval.from_centre, self.centre, lengths))

    @property
    def corners(self) -> list[tuple[Scalar, Scalar]]:
        (x, y), (w, h), cos, sin = self.centre, self._half_sides, self._cos, self._sin
        local_corners = (-w, -h), (w, -h), (w, h), (-w, h)
        return [(x + (u * cos - v * sin), y + (u * sin + v * cos)) for u, v in local_corners]

    def intersection(self, other: Self) -> Scalar:
        max_area = minimum(self.size, other.size)
        area = rectangles.compute_intersection_area(self._make_pair(other), max_area)
        return zero_if(are_distant(self, other), area)

    def enclosure(self, other: Self) -> Enclosure:
        pair = self._make_pair(other)
        larger_area = where(self.size > other.size, self.size, other.size)
        area = larger_area + rectangles.compute_hull_excess(pair)
        return Enclosure(area, rectangles.compute_diameter_squared(pair))

    def centre_offset(self, other: Self) -> list[Scalar]:
        return [a - b for a, b in zip(self.centre, other.centre, strict=True)]

    def scaled(self, factor: Value) -> Self:
        return type(self)([interval.scaled(factor) for interval in self.intervals], self.angle)

    def align_with(self, other: Self) -> RelativeFrame:
        dx, dy = map(get_offset, other.centre, self.centre)
        offset_a, offset_b = (
            list(map(downcast, project_on_axes(dx, dy, x._cos, x._sin))) for x in (self, other)
        )
        cos, sin = self._get_relative_rotation(other)
        is_transposed = abs(sin) > abs(cos)

        def permute_axes(pair: list[Scalar]) -> list[Scalar]:
            return [where(is_transposed, pair[1], pair[0]), where(is_transposed, pair[0], pair[1])]

        sin = where(is_transposed, cos, sin)
        return RelativeFrame(
            self.sides, permute_axes(other.sides), offset_a, permute_axes(offset_b), sin * sin
        )

    def project_on_normals(self, other: Self) -> list[tuple[Interval, Interval]]:
        return [*self._project_on_own_axes(other), *other._project_on_own_axes(self)]

    def contains(self, point: Sequence[Scalar]) -> Scalar:
        dx, dy = map(get_offset, self.centre, point)
        offsets = zip(project_on_axes(dx, dy, self._cos, self._sin), self._half_sides, strict=True)
        return logical_all(abs(offset) < half_side for offset, half_side in offsets)

    def _project_on_own_axes(self, other: Self) -> list[tuple[Interval, Interval]]:
        dx, dy = map(get_offset, self.centre, other.centre)
        offsets = map(downcast, project_on_axes(dx, dy, self._cos, self._sin))
        cos, sin = rectangles.get_absolute_cos_sin(*self._get_relative_rotation(other))
        width, height = other.sides
        lengths = width * cos + height * sin, width * sin + height * cos
        return [
            (Interval.from_centre(ZERO, side), Interval.from_centre(offset, length))
            for side, offset, length in zip(self.sides, offsets, lengths, strict=True)
        ]

    def _get_relative_rotation(self, other: Self) -> tuple[Scalar, Scalar]:
        """Return the cosine and sine of the angle of `other` minus this box's."""
        cos, sin = project_on_axes(other._cos, other._sin, self._cos, self._sin)
        return downcast(cos), downcast(sin)

    def _make_pair(self, other: Self) -> rectangles.Pair:
        """Change frames in float64: a thin box's width can be below its length's float32 error."""
        is_larger = self.size > other.size

        def sort_by_area(value: Scalar, other_value: Scalar) -> tuple[Scalar, Scalar]:
            return where(is_larger, other_value, value), where(is_larger, value, other_value)

        # Rectangles are symmetric about their centres, so a swap need not negate this.
        dx, dy = map(get_offset, self.centre, other.centre)
        (half_x, half_u), (half_y, half_v) = map(sort_by_area, self._half_sides, other._half_sides)
        small_frame, large_frame = zip(
            sort_by_area(self._cos, other._cos), sort_by_area(self._sin, other._sin), strict=True
        )
        cos, sin = self._get_relative_rotation(other)
        angle = other.angle.attach_gradient() - self.angle.attach_gradient()
        direction = where(is_larger, -1, 1)
        rotation = direction * angle, cos, direction * sin
        offsets = *project_on_axes(dx, dy, *small_frame), *project_on_axes(dx, dy, *large_frame)
        return rectangles.Pair(half_x, half_y, half_u, half_v, *rotation, *offsets)


def _compute_volume(area: Scalar, height: Scalar) -> Scalar:
    """Return the volume in float64. A subnormal area counts as 0, as its gradient overflows."""
    return upcast(where(is_zero(area) & (area > 0), 0, area)) * height


class YawBox3D(Shape):
    """A rotated box in the xy plane, its footprint, extruded over an interval of z."""

    def __init__(self, intervals: Sequence[Interval], angle: Angle) -> None:
        self.intervals = intervals
        self.angle = angle
        self.footprint = RotatedBox(intervals[:2], angle)
        self._height = intervals[2].collapsed()

    @property
    def size(self) -> Scalar:
        return _compute_volume(self.footprint.size, self._height.length)

    @property
    def sides(self) -> list[Scalar]:
        return [*self.footprint.sides, self._height.length]

    @property
    def bounds(self) -> list[Interval]:
        return [*self.footprint.bounds, self.intervals[2]]

    def scaled(self, factor: Value) -> Self:
        return type(self)([interval.scaled(factor) for interval in self.intervals], self.angle)

    def project_on_normals(self, other: Self) -> list[tuple[Interval, Interval]]:
        # The z axis is a normal of both boxes, so it counts twice.
        heights = self._height, other._height
        return [*self.footprint.project_on_normals(other.footprint), heights, heights]

    def contains(self, point: Sequence[Scalar]) -> Scalar:
        return self.footprint.contains(point[:2]) & self._height.contains(point[2])

    def intersection(self, other: Self) -> Scalar:
        area = self.footprint.intersection(other.footprint)
        return _compute_volume(area, get_overlap_length(self._height, other._height))

    def enclosure(self, other: Self) -> Enclosure:
        footprint = self.footprint.enclosure(other.footprint)
        height = get_enclosing_length(self._height, other._height)
        volume = _compute_volume(capped(footprint.size), capped(height))
        return Enclosure(volume, footprint.diameter_squared + height * height)

    def centre_offset(self, other: Self) -> list[Scalar]:
        dz = self._height.centre.minus(other._height.centre)
        return [*self.footprint.centre_offset(other.footprint), dz]
