"""The interface between formulas and shape classes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self

from ioukit._geometry.interval import Interval, get_enclosing_length
from ioukit._graph.scalar import Scalar, Value, capped, total, where

_USAGE_HINT = "write a.width, a.height, a.size, a.centre, centre_offset(a, b) or edge_offsets(a, b)"


class NoMeaningError(Exception):
    """A formula requires a property that the shape lacks. The message names the property."""


class Enclosure(NamedTuple):
    """The enclosing box of two axis-aligned boxes, or the convex hull of other shapes."""

    size: Scalar
    diameter_squared: Scalar


class RelativeFrame(NamedTuple):
    """Two boxes in their local frames, with b's axes permuted to be closest to a's."""

    a_sides: list[Scalar]
    b_sides: list[Scalar]
    offset_along_a: list[Scalar]
    """a's centre minus b's, along a's axes."""
    offset_along_b: list[Scalar]
    """The same along b's axes, up to sign."""
    sin_squared: Scalar | None
    """Of the angle between the frames, so at most 1/2. None for axis-aligned boxes."""


class Shape(ABC):
    """One traced shape. Inverted axes are collapsed, so that its size is never negative."""

    intervals: Sequence[Interval] = ()
    """A box's axes as they are stored, before any rotation. Other shapes have none."""
    is_invalid: Scalar | None = None
    """Whether finite fields describe no shape, if that can happen. Results are then NaN."""

    def __init_subclass__(cls) -> None:
        """Memoize `scaled`, so that a repeated trace gets the same shape and its memoized parts."""
        scale_shape = cls.scaled

        def get_scaled_shape(self: Any, factor: Value) -> "Shape":
            shapes: dict[Value, Shape] = vars(self).setdefault("scaled_shapes", {})
            return shapes.get(factor) or shapes.setdefault(factor, scale_shape(self, factor))

        if "scaled" in vars(cls):
            cls.scaled = get_scaled_shape  # type: ignore[assignment, method-assign]

    @property
    @abstractmethod
    def size(self) -> Scalar:
        """The length, area or volume."""

    @property
    def sides(self) -> list[Scalar]:
        """The side lengths, 0 for an inverted axis."""
        if not self.intervals:
            raise NoMeaningError("side lengths, which only boxes and intervals have")
        return [where(side < 0, 0, side) for side in self.signed_sides]

    @property
    def signed_sides(self) -> list[Scalar]:
        """The side lengths as stored, negative for an inverted axis. A polygon has none."""
        return [interval.length for interval in self.intervals]

    @property
    def width(self) -> Scalar:
        return self._get_width_and_height()[0]

    @property
    def height(self) -> Scalar:
        return self._get_width_and_height()[1]

    def _get_width_and_height(self) -> list[Scalar]:
        raise NoMeaningError("a width and a height, which only axis-aligned 2-D boxes have")

    @property
    def centre(self) -> list[Scalar]:
        """The centre's coordinates. Far from the origin, `centre_offset` is more accurate."""
        if not self.intervals:
            raise NoMeaningError("a box's centre; for a polygon, use centre_offset(a, b)")
        return [interval.centre.rounded() for interval in self.intervals]

    @property
    def axes(self) -> list[Interval]:
        """The collapsed intervals of an axis-aligned box."""
        raise NoMeaningError("an axis-aligned box or an interval")

    @abstractmethod
    def scaled(self, factor: Value) -> Self:
        """This shape with each side multiplied by a positive factor, about its own centre."""

    def align_with(self, other: Self) -> RelativeFrame:
        raise NoMeaningError("an axis-aligned box, an interval or a rotated 2-D box")

    def project_on_normals(self, other: Self) -> list[tuple[Interval, Interval]]:
        """Return both shapes' projections on each face normal of either shape."""
        raise NoMeaningError("a box or an interval")

    def mark_invalid(self, x: Scalar) -> Scalar:
        """Return x, or NaN if this shape is invalid."""
        return x if self.is_invalid is None else x + where(self.is_invalid, math.nan, 0)

    def __getitem__(self, _: object) -> NoReturn:
        raise TypeError(f"a formula receives one shape, not an array of numbers: {_USAGE_HINT}")

    if not TYPE_CHECKING:  # or type checkers would allow any attribute

        def __getattr__(self, name):
            raise AttributeError(f"a shape has no .{name}: {_USAGE_HINT}")

    @property
    def aspect(self) -> tuple[Scalar, Scalar]:
        """The two lengths, never negative, whose quotient is the aspect ratio."""
        raise NoMeaningError("an aspect ratio, which only 2-D boxes have")

    @property
    @abstractmethod
    def bounds(self) -> list[Interval]:
        """The smallest axis-aligned box around the shape."""

    @abstractmethod
    def contains(self, point: Sequence[Scalar]) -> Scalar:
        """Whether `point`, with one coordinate for each axis, is strictly inside the shape."""

    @abstractmethod
    def intersection(self, other: Self) -> Scalar:
        """The size of the intersection, which never exceeds either shape's size."""

    def compute_hull_union(self, other: Self) -> Scalar:
        """Return the size of the union of the two shapes' own convex hulls."""
        return union(self, other)

    @abstractmethod
    def enclosure(self, other: Self) -> Enclosure: ...

    @abstractmethod
    def centre_offset(self, other: Self) -> list[Scalar]:
        """This centre minus the other's, along each axis."""


def intersection(a: Shape, b: Shape) -> Scalar:
    """Return the length, area or volume of the intersection of `a` and `b`."""
    return a.intersection(b)


def union(a: Shape, b: Shape) -> Scalar:
    """Return the length, area or volume of the union of `a` and `b`."""
    return a.size + b.size - intersection(a, b)


def centre_offset(a: Shape, b: Shape) -> list[Scalar]:
    """Return the centre of `a` minus that of `b`, with one item for each axis."""
    return a.centre_offset(b)


def edge_offsets(a: Shape, b: Shape) -> list[tuple[Scalar, Scalar]]:
    """Return (a's start - b's start, a's end - b's end) for each axis of axis-aligned boxes."""
    return [
        (p.start.minus(q.start), p.end.minus(q.end)) for p, q in zip(a.axes, b.axes, strict=True)
    ]


# The next three grow with distance. They saturate, so that no ratio of them is inf / inf.


def enclosure(a: Shape, b: Shape) -> Enclosure:
    """Return the enclosing box of axis-aligned boxes, or the convex hull of other shapes."""
    return Enclosure(*map(capped, a.enclosure(b)))


def enclosure_sides(a: Shape, b: Shape) -> list[Scalar]:
    """Return the side lengths of the enclosing box of two axis-aligned boxes."""
    return [capped(side) for side in map(get_enclosing_length, a.axes, b.axes)]


def centre_distance_squared(a: Shape, b: Shape) -> Scalar:
    """Return the squared distance between the centres of `a` and `b`."""
    return capped(total(offset * offset for offset in a.centre_offset(b)))
