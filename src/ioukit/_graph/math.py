"""Elementary functions for formulas. Each stays finite at the edge of its domain."""

import math

from ioukit._graph.operations import Op
from ioukit._graph.scalar import (
    LARGEST,
    TINY,
    Scalar,
    Value,
    apply,
    as_number,
    atan2_nonnegative,
    capped,
    divide,
    is_not_positive,
    is_zero,
    ratio,
    stop_gradient,
    where,
)
from ioukit._graph.scalar import power as power
from ioukit._graph.scalar import sqrt as sqrt


def exp(x: Value) -> Scalar:
    """Return e to the power x."""
    return apply(Op.EXP, x)


def expm1(x: Value) -> Scalar:
    """Return exp(x) - 1, accurately near 0."""
    return apply(Op.EXPM1, x)


def log(x: Value) -> Scalar:
    """Return the natural logarithm. At 0 and below it is that of the smallest normal number."""
    x = as_number(x)
    return apply(Op.LOG, where(is_not_positive(x), stop_gradient(TINY), capped(x)))


def log1p(x: Value) -> Scalar:
    """Return log(1 + x), accurately near 0."""
    x = as_number(x)
    is_outside = x <= -1
    return where(is_outside, log(0), apply(Op.LOG1P, where(is_outside, 0, capped(x))))


def bounded_ratio(x: Value, y: Value) -> Scalar:
    """Return `ratio(x, y)` for x, y >= 0, clamped so that a sum of a few squares is finite."""
    x, y, limit = as_number(x), as_number(y), 0.25 * apply(Op.SQRT, LARGEST)
    exceeds_limit = x > limit * y
    return where(exceeds_limit & ~is_zero(y), limit, ratio(where(exceeds_limit, 0, x), y))


def atan2(y: Value, x: Value) -> Scalar:
    """Return the angle of the point (x, y), from -π to π. That of the origin is 0."""
    y, x = as_number(y), as_number(x)
    # Not abs, whose gradient at 0 is 0.
    y_sign, x_sign = where(y < 0, -1, 1), where(x < 0, -1, 1)
    angle = atan2_nonnegative(y_sign * y, x_sign * x)
    return y_sign * where(x < 0, math.pi - angle, angle)


def atan(x: Value) -> Scalar:
    """Return the arctangent."""
    return atan2(x, 1)


def asin(x: Value) -> Scalar:
    """Return the arcsine. It is constant outside [-1, 1]."""
    return atan2(x, sqrt((1 - x) * (1 + x)))


def acos(x: Value) -> Scalar:
    """Return the arccosine. It is constant outside [-1, 1]."""
    return atan2(sqrt((1 - x) * (1 + x)), x)


def tanh(x: Value) -> Scalar:
    """Return the hyperbolic tangent."""
    sign = where(as_number(x) < 0, -1, 1)
    decay = expm1(-2 * sign * x)
    return -sign * divide(decay, 2 + decay)


def sigmoid(x: Value) -> Scalar:
    """Return 1 / (1 + exp(-x))."""
    is_negative = as_number(x) < 0
    decay = exp(where(is_negative, x, -x))
    return divide(where(is_negative, decay, 1), 1 + decay)
