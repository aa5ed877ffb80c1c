"""The building blocks of formulas for `ik.measure`.

They operate on the shapes and traced values inside a formula, not on arrays.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import Annotated

from ioukit._geometry import shape
from ioukit._geometry.angle import RADIANS, Angle
from ioukit._geometry.box import Box
from ioukit._geometry.interval import Interval
from ioukit._geometry.memoization import memoize_per_pair
from ioukit._geometry.pose import get_keypoints, get_object_area
from ioukit._geometry.shape import NoMeaningError, Shape
from ioukit._graph.math import (
    acos,
    asin,
    atan,
    atan2,
    bounded_ratio,
    exp,
    expm1,
    log,
    log1p,
    power,
    sigmoid,
    sqrt,
    tanh,
)
from ioukit._graph.program import Record
from ioukit._graph.rerolling import reroll_total
from ioukit._graph.scalar import (
    Scalar,
    Value,
    as_number,
    capped,
    clamp,
    downcast,
    is_zero,
    maximum,
    minimum,
    never_below,
    ratio,
    sign,
    stop_gradient,
    total,
    where,
)

__all__ = [
    "NoMeaningError",
    "Scalar",
    "Shape",
    "Size",
    "Value",
    "acos",
    "asin",
    "atan",
    "atan2",
    "bounded_ratio",
    "capped",
    "centre_distance_squared",
    "centre_offset",
    "clamp",
    "cos",
    "edge_offsets",
    "enclosure",
    "enclosure_sides",
    "exp",
    "expm1",
    "get_keypoints",
    "get_object_area",
    "intersection",
    "is_zero",
    "log",
    "log1p",
    "make_box",
    "maximum",
    "minimum",
    "never_below",
    "power",
    "ratio",
    "sigmoid",
    "sign",
    "sin",
    "sqrt",
    "stop_gradient",
    "sum_keypoints",
    "tanh",
    "total",
    "union",
    "where",
]

type Size = Annotated[tuple[Scalar, Scalar], "(w, h)"]
"""The annotation for a parameter that is a width and a height."""

centre_distance_squared = memoize_per_pair(shape.centre_distance_squared)
centre_offset = memoize_per_pair(shape.centre_offset)
edge_offsets = memoize_per_pair(shape.edge_offsets)
enclosure = memoize_per_pair(shape.enclosure)
enclosure_sides = memoize_per_pair(shape.enclosure_sides)
intersection = memoize_per_pair(shape.intersection)
union = memoize_per_pair(shape.union)


def make_box(centre: Iterable[Value], sides: Iterable[Value]) -> Shape:
    """Return the axis-aligned shape with this centre and these sides, one item for each axis."""
    return _make_box(tuple(map(as_number, centre)), tuple(map(as_number, sides)))


@lru_cache(maxsize=64)  # a repeated trace gets the same shape, and so its memoized parts
def _make_box(centre: Record, sides: Record) -> Shape:
    if len(centre) != len(sides) or not sides:
        raise ValueError(
            f"centre and sides must have one item for each axis; got {len(centre)} and {len(sides)}"
        )
    return Box(list(map(Interval.from_centre, centre, sides)))


def sum_keypoints(terms: Iterable[Value]) -> Scalar:
    """Return the sum of one term for each keypoint. Unlike `total`, many compile as a loop."""
    return reroll_total(terms)


def cos(x: Value) -> Scalar:
    """Return the cosine of `x`, in radians."""
    return downcast(Angle(as_number(x), RADIANS).compute_cos_sin()[0])


def sin(x: Value) -> Scalar:
    """Return the sine of `x`, in radians."""
    return downcast(Angle(as_number(x), RADIANS).compute_cos_sin()[1])
