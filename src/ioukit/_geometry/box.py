"""Axis-aligned boxes, in any number of dimensions."""

from collections.abc import Sequence
from typing import Self

from ioukit._geometry.interval import Interval, get_enclosing_length, get_overlap_length
from ioukit._geometry.shape import Enclosure, RelativeFrame, Shape
from ioukit._graph.scalar import Scalar, Value, capped, logical_all, product, total, upcast, where


def compute_size(sides: Sequence[Scalar]) -> Scalar:
    # The volumes of boxes and their enclosures can exceed the range of float32.
    return product(sides if len(sides) < 3 else [upcast(capped(side)) for side in sides])


class Box(Shape):
    def __init__(self, intervals: Sequence[Interval]) -> None:
        self.intervals = intervals
        self._collapsed = [interval.collapsed() for interval in intervals]

    @property
    def size(self) -> Scalar:
        return compute_size(self.sides)

    @property
    def sides(self) -> list[Scalar]:
        return [interval.length for interval in self._collapsed]

    @property
    def aspect(self) -> tuple[Scalar, Scalar]:
        if len(self.intervals) != 2:
            return super().aspect
        return abs(self.intervals[0].length), abs(self.intervals[1].length)

    def _get_width_and_height(self) -> list[Scalar]:
        return self.sides if len(self.intervals) == 2 else super()._get_width_and_height()

    @property
    def axes(self) -> list[Interval]:
        return self._collapsed

    def scaled(self, factor: Value) -> Self:
        return type(self)([interval.scaled(factor) for interval in self.intervals])

    def align_with(self, other: Self) -> RelativeFrame:
        offset = self.centre_offset(other)
        return RelativeFrame(self.sides, other.sides, offset, offset, None)

    @property
    def bounds(self) -> list[Interval]:
        return list(self.intervals)

    @property
    def corners(self) -> list[tuple[Scalar, Scalar]]:
        """The corners of a 2-D box. An inverted axis collapses, so that the polygon is empty."""
        (left, right), (top, bottom) = (
            [where(s.length < 0, s.centre.rounded(), edge.rounded()) for edge in (s.start, s.end)]
            for s in self.intervals
        )
        return [(left, top), (right, top), (right, bottom), (left, bottom)]

    def project_on_normals(self, other: Self) -> list[tuple[Interval, Interval]]:
        return list(zip(self._collapsed, other._collapsed, strict=True))

    def contains(self, point: Sequence[Scalar]) -> Scalar:
        return logical_all(axis.contains(x) for axis, x in zip(self._collapsed, point, strict=True))

    def intersection(self, other: Self) -> Scalar:
        return compute_size(list(map(get_overlap_length, self._collapsed, other._collapsed)))

    def enclosure(self, other: Self) -> Enclosure:
        sides = list(map(get_enclosing_length, self._collapsed, other._collapsed))
        return Enclosure(compute_size(sides), total(side * side for side in sides))

    def centre_offset(self, other: Self) -> list[Scalar]:
        return [
            a.centre.minus(b.centre) for a, b in zip(self._collapsed, other._collapsed, strict=True)
        ]
