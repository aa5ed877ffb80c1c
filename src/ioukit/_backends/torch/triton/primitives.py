"""Functions that generated kernels call. Unlike Triton's defaults, they round as the CPU does."""

import torch
import triton
import triton.language as tl

_HAS_PTX = tl.constexpr(torch.version.hip is None and not triton.knobs.runtime.interpret)
MAX_DIVISION_MAGNITUDE = 2.0**60
"""Operands between this and its reciprocal give a normal quotient and an exact remainder."""


@triton.jit
def divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    x, y = tl.broadcast(x, y)
    # IEEE division calls a slow subroutine for a dividend of 0, and most intersections are 0.
    # The substitute's quotient is finite for every y but 0, so x times it is x / y.
    substitute: tl.constexpr = 2.0**-60 if x.dtype == tl.float64 else 2.0**-30
    dividend = tl.where(x == 0, substitute, x)
    quotient = dividend / y if x.dtype == tl.float64 else tl.div_rn(dividend, y)
    return tl.where(x == 0, x * quotient, quotient)


@triton.jit
def divide_unchecked(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """The correctly rounded float32 x / y, if x is 0 or within `MAX_DIVISION_MAGNITUDE`, as y is.

    This is the Newton-Raphson sequence of `div.rn.f32`, without its range check and branch.
    """
    x, y = tl.broadcast(x, y)
    if _HAS_PTX:
        estimate = tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=f,f", [y], tl.float32, is_pure=True, pack=1
        )
        negated = y * -1.0
        reciprocal = tl.fma(estimate, tl.fma(negated, estimate, 1.0), estimate)
        quotient = x * reciprocal
        quotient = tl.fma(reciprocal, tl.fma(negated, quotient, x), quotient)
    else:
        quotient = tl.div_rn(x, y)
    return quotient


@triton.jit
def get_nonzero_magnitude(x: tl.tensor) -> tl.tensor:
    """The float32 just below |x|. For x = 0 it is NaN, which `tl.minimum` skips."""
    return tl.abs((x.to(tl.int32, bitcast=True) - 1).to(tl.float32, bitcast=True))


@triton.jit
def sqrt(x: tl.tensor) -> tl.tensor:
    return tl.sqrt(x) if x.dtype == tl.float64 else tl.sqrt_rn(x)


@triton.jit
def round_to_even(x: tl.tensor) -> tl.tensor:
    """Round to the nearest integer, with ties to even."""
    floor = tl.floor(x)
    fraction, is_odd = x - floor, floor != 2 * tl.floor(0.5 * floor)
    return tl.where((fraction > 0.5) | ((fraction == 0.5) & is_odd), floor + 1, floor)


@triton.jit
def _get_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int64, bitcast=True) if x.dtype == tl.float64 else x.to(tl.int32, bitcast=True)


@triton.jit
def get_mantissa(x: tl.tensor) -> tl.tensor:
    """m in [1, 2), for a positive normal x = m 2^e."""
    mantissa_width: tl.constexpr = x.dtype.fp_mantissa_width
    bits = (_get_bits(x) & ((1 << mantissa_width) - 1)) | (x.dtype.exponent_bias << mantissa_width)
    return bits.to(x.dtype, bitcast=True)


@triton.jit
def get_exponent(x: tl.tensor) -> tl.tensor:
    """e, for a positive normal x = m 2^e."""
    return ((_get_bits(x) >> x.dtype.fp_mantissa_width) - x.dtype.exponent_bias).to(x.dtype)


@triton.jit
def make_power_of_two(n: tl.tensor) -> tl.tensor:
    """2^n, for an integer n in the range of normal exponents."""
    biased = (n + n.dtype.exponent_bias).to(_get_bits(n).dtype)
    return (biased << n.dtype.fp_mantissa_width).to(n.dtype, bitcast=True)
