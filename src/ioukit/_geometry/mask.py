"""A mask as a formula sees it: a size, and an intersection with the other mask of its pair."""

from collections.abc import Sequence
from typing import NoReturn, Self

from ioukit._geometry.shape import NoMeaningError, Shape
from ioukit._graph.scalar import Scalar, Value

_LIMITATION = "but masks have only sizes and intersections"


class Mask(Shape):
    """Back ends count the pixels, so both numbers are inputs of the program."""

    def __init__(self, size: Scalar, intersection: Scalar) -> None:
        self._size, self._intersection = size, intersection

    @property
    def size(self) -> Scalar:
        return self._size

    def intersection(self, other: Self) -> Scalar:
        return self._size if other is self else self._intersection

    @property
    def bounds(self) -> NoReturn:
        raise NoMeaningError(f"coordinates, {_LIMITATION}")

    def scaled(self, factor: Value) -> NoReturn:
        raise NoMeaningError(f"a scaled shape, {_LIMITATION}")

    def contains(self, point: Sequence[Scalar]) -> NoReturn:
        raise NoMeaningError(f"coordinates, {_LIMITATION}")

    def enclosure(self, other: Self) -> NoReturn:
        raise NoMeaningError(f"an enclosure, {_LIMITATION}")

    def centre_offset(self, other: Self) -> NoReturn:
        raise NoMeaningError(f"a centre, {_LIMITATION}")
