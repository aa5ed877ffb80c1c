"""The gradient rule of each differentiable operation."""

import math
from collections.abc import Callable

from ioukit._graph.lists import get_item, reduce_sum, roll_left, roll_right
from ioukit._graph.operations import Op
from ioukit._graph.scalar import Scalar, apply, divide, downcast, upcast, where

type Gradients = tuple[Scalar | None, ...]


def _split_ties(grad: Scalar, is_first: Scalar, is_tie: Scalar) -> Gradients:
    first = where(is_first, grad, where(is_tie, 0.5 * grad, 0))
    return first, grad - first


def _differentiate_div(grad: Scalar, quotient: Scalar, x: Scalar, y: Scalar) -> Gradients:
    # The usual form, -x / y², overflows float32 for areas above 1e19.
    scaled = divide(grad, y)
    return scaled, -(scaled * quotient)


def _differentiate_atan2(grad: Scalar, _: Scalar, y: Scalar, x: Scalar) -> Gradients:
    inverse = divide(1, y * y + x * x)
    return grad * (x * inverse), -(grad * (y * inverse))


def _differentiate_extremum(grad: Scalar, extremum: Scalar, x: Scalar) -> Gradients:
    is_tie = x == extremum
    return (where(is_tie, divide(grad, reduce_sum(where(is_tie, 1, 0))), 0),)


DERIVATIVES: dict[Op, Callable[..., Gradients]] = {
    Op.ADD: lambda grad, out, x, y: (grad, grad),
    Op.SUB: lambda grad, out, x, y: (grad, -grad),
    Op.MUL: lambda grad, out, x, y: (grad * y, grad * x),
    Op.DIV: _differentiate_div,
    Op.NEG: lambda grad, out, x: (-grad,),
    Op.ABS: lambda grad, out, x: (where(x > 0, grad, where(x < 0, -grad, 0)),),
    Op.SQRT: lambda grad, out, x: (divide(0.5 * grad, out),),
    Op.WHERE: lambda grad, out, mask, x, y: (None, where(mask, grad, 0), where(mask, 0, grad)),
    Op.ZERO_IF: lambda grad, out, mask, x: (None, where(mask, 0, grad)),
    Op.UPCAST: lambda grad, out, x: (downcast(grad),),
    Op.DOWNCAST: lambda grad, out, x: (upcast(grad),),
    Op.MINIMUM: lambda grad, out, x, y: _split_ties(grad, x < y, x == y),
    Op.MAXIMUM: lambda grad, out, x, y: _split_ties(grad, x > y, x == y),
    Op.NEVER_BELOW: lambda grad, out, x, bound: (grad, None),
    Op.EXPECT_POSITIVE: lambda grad, out, x: (grad,),
    Op.CUSTOM_GRADIENT: lambda grad, out, x, derivative: (grad * derivative, None),
    Op.PROPAGATE_NAN: lambda grad, out, x, nan_marker, sources: (
        grad,
        None,
        where((nan_marker == 0) | (grad == 0), 0, math.nan),
    ),
    Op.EXP: lambda grad, out, x: (grad * out,),
    Op.EXPM1: lambda grad, out, x: (grad * (out + 1),),
    Op.LOG: lambda grad, out, x: (divide(grad, x),),
    Op.LOG1P: lambda grad, out, x: (divide(grad, 1 + x),),
    Op.SMALL_COS: lambda grad, out, x: (-(grad * apply(Op.SMALL_SIN, x)),),
    Op.SMALL_SIN: lambda grad, out, x: (grad * apply(Op.SMALL_COS, x),),
    Op.ATAN2_NONNEGATIVE: _differentiate_atan2,
    Op.PACK: lambda grad, out, *items: tuple(get_item(grad, i) for i in range(len(items))),
    Op.MATERIALIZE: lambda grad, out, x: (grad,),
    Op.BROADCAST_LIKE: lambda grad, out, x, like: (grad, None),
    Op.ROLL_LEFT: lambda grad, out, x: (roll_right(grad),),
    Op.ROLL_RIGHT: lambda grad, out, x: (roll_left(grad),),
    Op.REDUCE_SUM: lambda grad, out, x: (grad,),
    Op.REDUCE_MIN: _differentiate_extremum,
    Op.REDUCE_MAX: _differentiate_extremum,
}
"""(upstream gradient, result, *arguments) -> each argument's gradient, or None if it has none."""
