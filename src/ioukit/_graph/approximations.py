"""Transcendental functions as polynomial approximations, because libm calls are not vectorized."""

import math

from ioukit._graph.operations import Op
from ioukit._graph.scalar import Scalar, apply, constant, divide, maximum, minimum, where

_TAN_PI_8 = math.sqrt(2) - 1
# ln 2 in two parts. The first is short, so that its integer multiples are exact.
_LN_2_HIGH, _LN_2_LOW = 0.693359375, -2.1219444005469058e-4
SMALL_ANGLE = 0.8
"""The limit for `small_cos` and `small_sin`: a little over π/4."""


def _sum_odd_series(t: Scalar, sign: int, bound: float, eps: float) -> Scalar:
    """t + sign t³/3 + t⁵/5 + ..., with enough terms for precision `eps` while |t| <= bound."""
    term_count = 1
    while bound ** (2 * term_count) / (2 * term_count + 1) > eps / 2:
        term_count += 1
    square, result = t * t, constant(0)
    for n in range(term_count - 1, 0, -1):
        result = (result + sign**n / (2 * n + 1)) * square
    return t + t * result


def log(eps: float, x: Scalar) -> Scalar:
    """ln x = e ln 2 + 2 atanh((m - 1)/(m + 1)), for x = m 2^e with m near 1."""
    mantissa, exponent = apply(Op.MANTISSA, x), apply(Op.EXPONENT, x)
    is_high = mantissa > math.sqrt(2)
    mantissa = where(is_high, 0.5 * mantissa, mantissa)
    exponent = where(is_high, exponent + 1, exponent)
    t = divide(mantissa - 1, mantissa + 1)
    return exponent * math.log(2) + 2 * _sum_odd_series(t, 1, _TAN_PI_8**2, eps)


def log1p(eps: float, x: Scalar) -> Scalar:
    """The logarithm of the rounded sum, corrected for its rounding error."""
    rounded = 1 + x
    return log(eps, rounded) + divide(x - (rounded - 1), rounded)


def _split_exp(eps: float, x: Scalar) -> tuple[Scalar, Scalar]:
    """h and t, for e^x = 2h (1 + t). Half the power of two stays in range up to overflow."""
    max_exponent = 128 if eps > 1e-10 else 1024
    min_argument = (3.4 - max_exponent) * math.log(2)
    # Written so that NaN passes through.
    clamped = where(
        x < min_argument, min_argument, where(x > 2 * max_exponent, 2 * max_exponent, x)
    )
    n = minimum(apply(Op.ROUND, clamped * (1 / math.log(2))), max_exponent)
    remainder = (clamped - n * _LN_2_HIGH) - n * _LN_2_LOW
    term_count = 2
    while (math.log(2) / 2) ** term_count / math.factorial(term_count + 1) > eps / 2:
        term_count += 1
    result = constant(0)
    for k in range(term_count, 1, -1):
        result = (result + 1 / math.factorial(k)) * remainder
    return where(x < min_argument, 0, apply(Op.POWER_OF_TWO, n - 1)), remainder + remainder * result


def exp(eps: float, x: Scalar) -> Scalar:
    half, tail = _split_exp(eps, x)
    return half * (2 + 2 * tail)


def expm1(eps: float, x: Scalar) -> Scalar:
    half, tail = _split_exp(eps, x)
    return 2 * (half * tail + (half - 0.5))


def atan2_nonnegative(eps: float, y: Scalar, x: Scalar) -> Scalar:
    """The angle from the nearest of 0, 45 and 90 degrees, which is at most 22.5."""
    smaller, larger = minimum(y, x), maximum(y, x)
    is_near_diagonal = smaller > _TAN_PI_8 * larger
    t = divide(
        where(is_near_diagonal, smaller - larger, smaller),
        where(is_near_diagonal, smaller + larger, larger),
    )
    angle = _sum_odd_series(t, -1, _TAN_PI_8, eps) + where(is_near_diagonal, math.pi / 4, 0)
    return where(y > x, math.pi / 2 - angle, angle)


def _sum_taylor_tail(eps: float, x: Scalar, power: int) -> Scalar:
    """The series of cos x (power 0) or of sin x / x (power 1), minus its leading 1."""
    term_count = 1
    while SMALL_ANGLE ** (2 * term_count) / math.factorial(2 * term_count + power) > eps / 2:
        term_count += 1
    square, result = x * x, constant(0)
    for n in range(term_count - 1, 0, -1):
        result = (result + (-1) ** n / math.factorial(2 * n + power)) * square
    return result


def small_cos(eps: float, x: Scalar) -> Scalar:
    return 1 + _sum_taylor_tail(eps, x, 0)


def small_sin(eps: float, x: Scalar) -> Scalar:
    return x + x * _sum_taylor_tail(eps, x, 1)
