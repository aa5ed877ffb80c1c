"""The traced number that formulas compute with, and the functions on it."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Iterable
from functools import reduce
from typing import Any
from weakref import WeakValueDictionary

from ioukit._graph.errors import Traced
from ioukit._graph.operations import CONDITIONS, INNER_REDUCTIONS, REDUCTIONS, Op

type Value = Scalar | float
type Axis = tuple[int, ...]
"""The indices of the list inputs that a value ranges over, concatenated. Empty for one number.

A list that `Op.PACK` creates from n numbers has the axis (-n,).
"""


class Scalar(Traced):
    """A node of the graph, a number or a condition: the operation `op` applied to `args`.

    A leaf has no `args`, and `payload` identifies its input, parameter or constant. `is_float64`
    overrides the working dtype. `lists.py` explains `outer` and `inner`.
    """

    __slots__ = ("__weakref__", "args", "inner", "is_float64", "op", "outer", "payload")

    def __init__(
        self,
        op: Op,
        args: tuple[Scalar, ...] = (),
        payload: Any = None,
        is_float64: bool = False,
        outer: Axis = (),
        inner: Axis = (),
    ) -> None:
        self.op = op
        self.args = args
        self.payload = payload
        self.is_float64 = is_float64
        self.outer = outer
        self.inner = inner

    def __add__(self, other: Value) -> Scalar:
        return apply(Op.ADD, self, other)

    def __radd__(self, other: Value) -> Scalar:
        return apply(Op.ADD, other, self)

    def __sub__(self, other: Value) -> Scalar:
        return apply(Op.SUB, self, other)

    def __rsub__(self, other: Value) -> Scalar:
        return apply(Op.SUB, other, self)

    def __mul__(self, other: Value) -> Scalar:
        return apply(Op.MUL, self, other)

    def __rmul__(self, other: Value) -> Scalar:
        return apply(Op.MUL, other, self)

    def __truediv__(self, other: Value) -> Scalar:
        return ratio(self, other)

    def __rtruediv__(self, other: Value) -> Scalar:
        return ratio(other, self)

    def __pow__(self, other: Value) -> Scalar:
        return power(self, other)

    def __rpow__(self, other: Value) -> Scalar:
        return power(other, self)

    def __neg__(self) -> Scalar:
        return apply(Op.NEG, self)

    def __abs__(self) -> Scalar:
        return apply(Op.ABS, self)

    def __lt__(self, other: Value) -> Scalar:
        return apply(Op.LESS, self, other)

    def __gt__(self, other: Value) -> Scalar:
        return apply(Op.LESS, other, self)

    def __le__(self, other: Value) -> Scalar:
        return apply(Op.LESS_EQUAL, self, other)

    def __ge__(self, other: Value) -> Scalar:
        return apply(Op.LESS_EQUAL, other, self)

    def __eq__(self, other: Value) -> Scalar:  # type: ignore[override]
        return apply(Op.EQUAL, self, other)

    def __ne__(self, other: Value) -> Scalar:  # type: ignore[override]
        return ~(self == other)

    def __and__(self, other: Scalar) -> Scalar:
        return apply(Op.AND, self, other)

    def __or__(self, other: Scalar) -> Scalar:
        return apply(Op.OR, self, other)

    def __invert__(self) -> Scalar:
        return apply(Op.NOT, self)

    __hash__ = object.__hash__


# Common subexpression elimination by hash consing: equal expressions are one node.
_nodes: WeakValueDictionary[tuple[Any, ...], Scalar] = WeakValueDictionary()


def constant(value: float | str, is_float64: bool = False) -> Scalar:
    """Return a literal or a named `finfo` limit. It takes the dtype of the other operands."""
    payload = value if isinstance(value, str) else float(value), is_float64
    return _nodes.setdefault(
        (Op.CONSTANT, str(payload)), Scalar(Op.CONSTANT, (), payload, is_float64)
    )


ZERO, ONE = constant(0), constant(1)
TINY, LARGEST, EPSILON = constant("tiny"), constant("max"), constant("eps")
_MAX_EXPONENT = 64
"""Integer powers up to this are products."""
_IDENTITIES = {Op.ADD: 0, Op.SUB: 0, Op.MUL: 1, Op.DIV: 1}
_CONDITION_COUNTS = {Op.WHERE: 1, Op.ZERO_IF: 1, Op.NOT: 1, Op.AND: 2, Op.OR: 2}


def as_number(x: Value) -> Scalar:
    """Return x as a traced number. A condition becomes 1 or 0."""
    if isinstance(x, Scalar):
        return where(x, 1, 0) if x.op in CONDITIONS else x
    if not isinstance(x, numbers.Real):
        raise TypeError(f"a formula computes with numbers; got {type(x).__name__}")
    return constant(x)


def _as_condition(x: Value) -> Scalar:
    if not isinstance(x, Scalar) or x.op not in CONDITIONS:
        raise TypeError("where, &, | and ~ need a comparison of traced values: write x > 0, not x")
    return x


def apply(op: Op, *values: Value) -> Scalar:
    """Return an operation's node, simplified only in ways that hold for NaN and infinity too."""
    count = _CONDITION_COUNTS.get(op, 0)
    args = (*map(_as_condition, values[:count]), *map(as_number, values[count:]))
    is_float64 = any(x.is_float64 for x in args)
    if is_float64 and op != Op.DOWNCAST:
        args = tuple(x if x.is_float64 or x.op in CONDITIONS else upcast(x) for x in args)
    if (simplified := _simplify(op, args)) is not None:
        return simplified
    is_float64 = op == Op.UPCAST or (is_float64 and op != Op.DOWNCAST and op not in CONDITIONS)
    return _nodes.setdefault(
        (op, *map(id, args)), Scalar(op, args, None, is_float64, *_infer_axes(op, args))
    )


def _is_constant(x: Scalar, number: float) -> bool:
    return x.op == Op.CONSTANT and x.payload[0] == number


def _simplify(op: Op, args: tuple[Scalar, ...]) -> Scalar | None:
    first, last = args[0], args[-1]
    if op in _IDENTITIES:
        if _is_constant(last, _IDENTITIES[op]):
            return first
        if op in (Op.ADD, Op.MUL) and _is_constant(first, _IDENTITIES[op]):
            return last
        if op == Op.SUB and first is last and first.op == Op.CONSTANT:
            return constant(0, first.is_float64)
    elif op in (Op.UPCAST, Op.DOWNCAST):
        if first.is_float64 == (op == Op.UPCAST):
            return first
        if first.op == Op.CONSTANT:
            return constant(first.payload[0], op == Op.UPCAST)
        if first.op == Op.UPCAST:
            return first.args[0]
    elif (op == Op.WHERE and args[1] is last) or (op == Op.REDUCE_SUM and _is_constant(last, 0)):
        return last
    return None


def _infer_axes(op: Op, args: tuple[Scalar, ...]) -> tuple[Axis, Axis]:
    if op == Op.BROADCAST_INNER:
        return (), sum((x.outer for x in args), ())
    if op == Op.PACK:
        return (-len(args),), ()
    if op in REDUCTIONS or op == Op.ITEM:
        return (), ()
    outer, inner = max(x.outer for x in args), max(x.inner for x in args)
    assert all(x.outer in ((), outer) and x.inner in ((), inner) for x in args), "list axes differ"
    return outer, () if op in INNER_REDUCTIONS else inner


def upcast(x: Value) -> Scalar:
    """Convert x to float64. Everything computed from it is float64 too, until `downcast`."""
    return apply(Op.UPCAST, x)


def downcast(x: Scalar) -> Scalar:
    """Round x to the working dtype."""
    return apply(Op.DOWNCAST, x)


def where(condition: Scalar, then: Value, otherwise: Value) -> Scalar:
    return apply(Op.WHERE, condition, then, otherwise)


def minimum(x: Value, y: Value) -> Scalar:
    """Return the smaller value. On a tie, each argument gets half the gradient."""
    return apply(Op.MINIMUM, x, y)


def maximum(x: Value, y: Value) -> Scalar:
    """Return the larger value. On a tie, each argument gets half the gradient."""
    return apply(Op.MAXIMUM, x, y)


def clamp(x: Value, low: Value, high: Value) -> Scalar:
    return minimum(maximum(x, low), high)


def sign(x: Scalar) -> Scalar:
    return where(x > 0, 1, where(x < 0, -1, 0))


def zero_if(condition: Scalar, x: Scalar) -> Scalar:
    """Return where(condition, 0, x). Kernels skip x if the condition holds in all lanes.

    A list x must be materialized.
    """
    return apply(Op.ZERO_IF, condition, x)


def custom_gradient(x: Scalar, derivative: Scalar) -> Scalar:
    """Return 0, with derivative `derivative` with respect to `x`. Add it to a detached value."""
    return apply(Op.CUSTOM_GRADIENT, x, derivative)


def stop_gradient(x: Value) -> Scalar:
    """Return x, detached: the backward pass treats it as a constant."""
    return apply(Op.STOP_GRADIENT, x)


def expect_positive(x: Scalar) -> Scalar:
    """Return x, with the hint that it is usually positive. Kernels get a fast path for that."""
    return apply(Op.EXPECT_POSITIVE, x)


def is_zero(x: Scalar) -> Scalar:
    """Return whether x is 0 or subnormal in the working dtype, where its reciprocal overflows."""
    return abs(x) < stop_gradient(TINY)  # a bare constant would take the dtype of x


def is_finite(x: Scalar) -> Scalar:
    return abs(x) <= LARGEST


def divide(x: Value, y: Value) -> Scalar:
    """IEEE division, with no guard against a zero divisor."""
    return apply(Op.DIV, x, y)


def ratio(x: Value, y: Value) -> Scalar:
    """Return x / y, where x / 0 is 0 and has gradient 0."""
    zero = is_zero(as_number(y))
    return where(zero, 0, divide(x, where(zero, 1, y)))


def capped(x: Scalar) -> Scalar:
    """Return x, or the largest finite number where x has overflowed."""
    return where(x > LARGEST, LARGEST, x)


def never_below(x: Scalar, bound: float) -> Scalar:
    """Clamp a value that only rounding can take below `bound`, and keep its gradient."""
    return apply(Op.NEVER_BELOW, x, bound)


def atan2_nonnegative(y: Scalar, x: Scalar) -> Scalar:
    """Return atan(y / x) for y, x >= 0. It is 0 where both are 0."""
    is_origin = is_zero(y * y + x * x)
    return apply(Op.ATAN2_NONNEGATIVE, where(is_origin, 0, y), where(is_origin, 1, x))


def propagate_nan(x: Scalar, nan_marker: Scalar, sources: Iterable[Scalar]) -> Scalar:
    """Return x + nan_marker, which is 0 or NaN. A NaN reaches the gradients of `sources` too.

    An upstream gradient of 0 stays 0.
    """
    return apply(Op.PROPAGATE_NAN, x, nan_marker, total(sources))


def log(x: Scalar) -> Scalar:
    """Return the natural logarithm of a positive, finite, normal number."""
    return apply(Op.LOG, x)


def is_not_positive(x: Scalar) -> Scalar:
    """As in `is_zero`, subnormal numbers count as 0."""
    return x < stop_gradient(TINY)


def sqrt(x: Value) -> Scalar:
    """Return the square root. At 0 and below it is 0, with gradient 0."""
    is_outside = is_not_positive(as_number(x))
    return where(is_outside, 0, apply(Op.SQRT, where(is_outside, 1, x)))


def power(x: Value, exponent: Value) -> Scalar:
    """Return x ** exponent. 0 ** 0 is 1. Other powers of 0, and roots of negative x, are 0."""
    x, exponent = as_number(x), as_number(exponent)
    literal = exponent.payload[0] if exponent.op == Op.CONSTANT else None
    if literal == 0.5:
        return sqrt(x)
    if isinstance(literal, float) and literal.is_integer() and abs(literal) <= _MAX_EXPONENT:
        return _power_by_squaring(x if literal >= 0 else ratio(1, x), int(abs(literal)))
    is_integral, is_even = (y == apply(Op.ROUND, y) for y in (exponent, 0.5 * exponent))
    factor = where(x < 0, where(is_even, 1, where(is_integral, -1, 0)), 1)
    magnitude = apply(Op.EXP, exponent * log(where(is_zero(x), 1, capped(abs(x)))))
    at_zero = where(exponent == 0, 1, where(exponent == 1, x, 0))
    return where(is_zero(x), at_zero, factor * magnitude)


def _power_by_squaring(x: Scalar, exponent: int) -> Scalar:
    if exponent == 0:
        return ONE
    return (x if exponent % 2 else ONE) * _power_by_squaring(x * x, exponent // 2)


def total(terms: Iterable[Scalar]) -> Scalar:
    return reduce(operator.add, terms, ZERO)


def product(factors: Iterable[Scalar]) -> Scalar:
    return reduce(operator.mul, factors)


def logical_all(conditions: Iterable[Scalar]) -> Scalar:
    return reduce(operator.and_, conditions)


def logical_any(conditions: Iterable[Scalar]) -> Scalar:
    return reduce(operator.or_, conditions)
