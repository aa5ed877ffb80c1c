"""The building blocks of formulas for `ik.measure`.

They operate on the shapes and traced values inside a formula, not on arrays.
"""

from typing import Annotated

from ioukit._geometry import (
    NoMeaningError,
    Shape,
    centre_distance_squared,
    centre_offset,
    edge_offsets,
    enclosure,
    enclosure_sides,
    intersection,
    union,
)
from ioukit._geometry.angle import RADIANS, Angle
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
    "intersection",
    "is_zero",
    "log",
    "log1p",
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
    "tanh",
    "total",
    "union",
    "where",
]

type Size = Annotated[tuple[Scalar, Scalar], "(w, h)"]
"""The annotation for a parameter that is a width and a height."""


def cos(x: Value) -> Scalar:
    """Return the cosine of `x`, in radians."""
    return downcast(Angle(as_number(x), RADIANS).compute_cos_sin()[0])


def sin(x: Value) -> Scalar:
    """Return the sine of `x`, in radians."""
    return downcast(Angle(as_number(x), RADIANS).compute_cos_sin()[1])
