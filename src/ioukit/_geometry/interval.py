"""One axis of a box, represented so that it stays accurate far from the origin."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ioukit._graph.scalar import (
    ZERO,
    Scalar,
    Value,
    expect_positive,
    maximum,
    minimum,
    stop_gradient,
    where,
)


class Position(NamedTuple):
    """The coordinate anchor + offset, with the sum not yet rounded."""

    anchor: Scalar
    offset: Scalar = ZERO

    def minus(self, other: Position) -> Scalar:
        return (self.anchor - other.anchor) + (self.offset - other.offset)

    def rounded(self) -> Scalar:
        return self.anchor + self.offset

    def normalized(self) -> Position:
        """The same coordinate as its rounded value and the rounding error (Knuth's two-sum).

        The distance between two of these is accurate relative to itself, even where the edge of
        a huge box crosses a tiny one.
        """
        if self.offset is ZERO:
            return self
        rounded = self.rounded()
        absorbed = rounded - self.anchor
        error = (self.anchor - (rounded - absorbed)) + (self.offset - absorbed)
        return Position(rounded, stop_gradient(error))


class Interval(NamedTuple):
    """An interval as a format stores it. `length` is negative if it is inverted."""

    start: Position
    end: Position
    centre: Position
    length: Scalar

    @staticmethod
    def from_ends(start: Scalar, end: Scalar) -> Interval:
        length = end - start
        return Interval(Position(start), Position(end), Position(start, 0.5 * length), length)

    @staticmethod
    def from_start(start: Scalar, length: Scalar) -> Interval:
        return Interval(
            Position(start), Position(start, length), Position(start, 0.5 * length), length
        )

    @staticmethod
    def from_centre(centre: Scalar, length: Scalar) -> Interval:
        half = 0.5 * length
        return Interval(Position(centre, -half), Position(centre, half), Position(centre), length)

    def shifted(self, distance: Scalar) -> Interval:
        start, end, centre = (Position(p.anchor + distance, p.offset) for p in self[:3])
        return Interval(start, end, centre, self.length)

    def scaled(self, factor: Value) -> Interval:
        (anchor, offset), length = self.centre, self.length * factor
        start, end = (Position(anchor, offset + side * length) for side in (-0.5, 0.5))
        return Interval(start, end, self.centre, length)

    def collapsed(self) -> Interval:
        """Return this interval with normalized ends, or its midpoint if it is inverted."""
        is_inverted = expect_positive(self.length) < 0

        def collapse_end(position: Position) -> Position:
            anchor = where(is_inverted, self.centre.rounded(), position.anchor)
            return Position(anchor, where(is_inverted, 0, position.offset)).normalized()

        # Computed like an overlap, so that an interval's overlap with itself equals its length.
        start, end = collapse_end(self.start), collapse_end(self.end)
        return Interval(start, end, self.centre, expect_positive(end.minus(start)))

    def contains(self, x: Scalar) -> Scalar:
        """Whether x is strictly between the ends of this collapsed interval."""
        return (self.start.minus(Position(x)) < 0) & (self.end.minus(Position(x)) > 0)


Selector = Callable[[Scalar, Scalar], Scalar]


def _get_length(a: Interval, b: Interval, select_end: Selector, select_start: Selector) -> Scalar:
    """Return select_end(ends) - select_start(starts). One is `minimum`, the other `maximum`."""
    if all(edge.offset is ZERO for edge in (a.start, a.end, b.start, b.end)):
        return select_end(a.end.anchor, b.end.anchor) - select_start(a.start.anchor, b.start.anchor)
    # Edges that round to one number may still differ, so select among their distances.
    from_a = select_end(a.length, a.end.minus(b.start))
    return select_end(from_a, select_end(b.length, b.end.minus(a.start)))


def get_overlap_length(a: Interval, b: Interval) -> Scalar:
    """Return the length of the intersection of two collapsed intervals."""
    return maximum(_get_length(a, b, minimum, maximum), 0)


def get_enclosing_length(a: Interval, b: Interval) -> Scalar:
    """Return the length of the shortest interval that contains two collapsed intervals."""
    return _get_length(a, b, maximum, minimum)
