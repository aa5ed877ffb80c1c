"""3-D boxes with any rotation."""

from collections.abc import Sequence
from functools import reduce
from itertools import product
from typing import Self

from ioukit._geometry import cuboids
from ioukit._geometry.angle import RADIANS, Angle
from ioukit._geometry.box import Box, compute_size
from ioukit._geometry.interval import Interval, get_enclosing_length
from ioukit._geometry.rotated import YawBox3D, are_distant, get_offset, project_on_axes
from ioukit._geometry.shape import Enclosure, Shape
from ioukit._geometry.vectors import IDENTITY, Axes, Vector, dot, normalize_vector, select_vector
from ioukit._graph.math import atan2
from ioukit._graph.scalar import (
    ZERO,
    Scalar,
    Value,
    downcast,
    logical_all,
    maximum,
    minimum,
    stop_gradient,
    total,
    upcast,
    where,
)

CORNER_SIDES: list[tuple[int, ...]] = [
    (x, y, z) for z in (0, 1) for x, y in ((0, 0), (1, 0), (1, 1), (0, 1))
]
"""For each corner of "corners3d", whether it is at the high end of each of the box's axes."""


class OrientedBox3D(Shape):
    quaternion: Vector | None = None
    """The (w, x, y, z) that it was decoded from, which conversions keep as it is."""

    def __init__(self, centre: Vector, signed_sides: Vector, frame: Axes) -> None:
        self.intervals, self.frame = list(map(Interval.from_centre, centre, signed_sides)), frame
        self._half_sides = [0.5 * upcast(side) for side in self.sides]

    @classmethod
    def from_shape(cls, shape: Shape) -> Self:
        """Return a 3-D box of any class as a freely rotated one."""
        if isinstance(shape, cls):
            return shape
        assert isinstance(shape, Box | YawBox3D)
        frame = IDENTITY
        if isinstance(shape, YawBox3D):
            (cos, sin), zero = shape.angle.compute_cos_sin(), upcast(ZERO)
            frame = [[cos, sin, zero], [0 - sin, cos, zero], IDENTITY[2]]
        return cls(shape.centre, shape.signed_sides, frame)

    @property
    def size(self) -> Scalar:
        return compute_size(self.sides)

    @property
    def bounds(self) -> list[Interval]:
        lengths = [downcast(2 * self._get_radius(x)) for x in zip(*self.frame, strict=True)]
        return list(map(Interval.from_centre, self.centre, lengths))

    @property
    def corners(self) -> list[Vector]:
        """The eight corners, in the order of `CORNER_SIDES`."""
        rows = list(zip(self.centre, zip(*self.frame, strict=True), strict=True))
        local_corners = map(self._get_local_corner, CORNER_SIDES)
        return [[x + dot(row, corner) for x, row in rows] for corner in local_corners]

    def find_min_yaw_box(self) -> YawBox3D:
        """Return the smallest box around this one that rotates only about z.

        One side of its footprint is along a projected edge. At a tie it keeps this box's heading.
        """
        (xx, xy, _), (yx, yy, _), (zx, zy, _) = self.frame
        best: Vector = []
        for cos, sin in map(normalize_vector, [(xx, xy), (yy, 0 - yx), (zx, zy)]):
            components = zip(
                *(project_on_axes(x, y, cos, sin) for x, y, _ in self.frame), strict=True
            )
            candidate = [*(2 * self._get_radius(x) for x in components), cos, sin]
            if best:
                is_smaller = candidate[0] * candidate[1] < (1 - 1e-12) * best[0] * best[1]
                candidate = list(select_vector(is_smaller, candidate, best))
            best = candidate
        footprint = map(Interval.from_centre, self.centre[:2], best[:2])
        return YawBox3D([*footprint, self.bounds[2]], Angle(atan2(best[3], best[2]), RADIANS))

    def scaled(self, factor: Value) -> Self:
        return type(self)(self.centre, [side * factor for side in self.signed_sides], self.frame)

    def project_on_normals(self, other: Self) -> list[tuple[Interval, Interval]]:
        return [*self._project_on_own_axes(other), *other._project_on_own_axes(self)]

    def contains(self, point: Sequence[Scalar]) -> Scalar:
        offsets = zip(self._convert_to_local(point), self._half_sides, strict=True)
        return logical_all(abs(offset) < self.mark_invalid(half) for offset, half in offsets)

    def intersection(self, other: Self) -> Scalar:
        is_larger = self.size > other.size
        small, large = self._select(is_larger, other), other._select(is_larger, self)
        offset = [-x for x in large._convert_to_local(small.centre)]
        axes = small._get_relative_axes(large)
        pair = cuboids.Pair(small._half_sides, large._half_sides, axes, offset)
        fraction = cuboids.compute_covered_fraction(pair, are_distant(self, other))
        return where(is_larger, other.size, self.size) * fraction

    def enclosure(self, other: Self) -> Enclosure:
        """The smaller of the two boxes around both shapes that are aligned with one of them."""
        lengths = [get_enclosing_length(*pair) for pair in self.project_on_normals(other)]
        volume = minimum(compute_size(lengths[:3]), compute_size(lengths[3:]))
        return Enclosure(volume, self._compute_diameter_squared(other))

    def centre_offset(self, other: Self) -> list[Scalar]:
        return [downcast(a - b) for a, b in zip(self.centre, other.centre, strict=True)]

    def _compute_diameter_squared(self, other: Self) -> Scalar:
        """Return the largest squared distance between two of the 16 corners."""
        centre = list(map(downcast, self._convert_to_local(other.centre)))
        half_sides = [list(map(downcast, box._half_sides)) for box in (self, other)]
        edges = [
            [downcast(x) * half for x in axis]
            for axis, half in zip(self._get_relative_axes(other), half_sides[1], strict=True)
        ]
        distances = [4 * dot(x, x) for x in half_sides]
        for signs in product((-1, 1), repeat=3):
            corner = [
                x + total(edge[i] * s for edge, s in zip(edges, signs, strict=True))
                for i, x in enumerate(centre)
            ]
            farthest = [abs(x) + half for x, half in zip(corner, half_sides[0], strict=True)]
            distances.append(dot(farthest, farthest))
        return reduce(maximum, distances)

    def _select(self, condition: Scalar, other: Self) -> Self:
        """Return `other` where the condition holds, and this box elsewhere."""
        vectors = [[box.centre, box.signed_sides, *box.frame] for box in (other, self)]
        centre, sides, *frame = (select_vector(condition, *x) for x in zip(*vectors, strict=True))
        return type(self)(centre, sides, frame)

    def _get_local_corner(self, sides: Sequence[int]) -> Vector:
        return [x if side else -x for x, side in zip(self._half_sides, sides, strict=True)]

    def _get_radius(self, direction: Vector) -> Scalar:
        """Return half of the extent along a unit vector, which is given in this box's frame."""
        return dot(self._half_sides, list(map(abs, direction)))

    def _convert_to_local(self, point: Vector) -> Vector:
        offset = list(map(get_offset, self.centre, point))
        return [dot(offset, axis) for axis in self.frame]

    def _get_relative_axes(self, other: Self) -> Axes:
        """Return the axes of `other` in this frame. Equal frames give exactly the identity."""
        is_same = logical_all(
            x == y for k in (0, 1) for x, y in zip(self.frame[k], other.frame[k], strict=True)
        )
        axes = [[dot(axis, own_axis) for own_axis in self.frame] for axis in other.frame]

        def correct_rounding(x: Scalar, exact: Scalar) -> Scalar:
            return x + stop_gradient(where(is_same, exact - x, 0))

        return [list(map(correct_rounding, *pair)) for pair in zip(axes, IDENTITY, strict=True)]

    def _project_on_own_axes(self, other: Self) -> list[tuple[Interval, Interval]]:
        offsets = map(downcast, self._convert_to_local(other.centre))
        lengths = (downcast(2 * other._get_radius(x)) for x in other._get_relative_axes(self))
        return [
            (Interval.from_centre(ZERO, downcast(side)), Interval.from_centre(offset, length))
            for side, offset, length in zip(self.sides, offsets, lengths, strict=True)
        ]
