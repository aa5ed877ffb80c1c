"""Value range analysis of an expanded graph.

Rounding is monotonic, so bounds computed in a node's own dtype hold exactly.
"""

import operator
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ioukit._graph.operations import Op
from ioukit._graph.scalar import Scalar


class Range(NamedTuple):
    """Finite, inclusive bounds. A value that has a range is never NaN."""

    low: float
    high: float


_BINARY: dict[Op, Callable[[Any, Any], Any]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.DIV: operator.truediv,
}


def _match_extremum(node: Scalar) -> Op | None:
    """Recognize the expansion of a minimum or maximum of `node.args[1:]`."""
    if node.op == Op.WHERE and node.args[0].op == Op.LESS:
        (left, right), (then, otherwise) = node.args[0].args, node.args[1:]
        if then is left and otherwise is right:
            return Op.MINIMUM
        if then is right and otherwise is left:
            return Op.MAXIMUM
    return None


class RangeAnalysis:
    """Derives ranges and orderings from the assumed ranges of some nodes."""

    def __init__(self, dtype: np.dtype[Any], assumptions: Mapping[Scalar, Range]) -> None:
        self._dtype = dtype
        self._assumptions = assumptions
        self._ranges: dict[Scalar, Range | None] = {}
        self._is_at_most = cache(self._prove_at_most)

    def get_range(self, node: Scalar) -> Range | None:
        """Return None if the value may be infinite or NaN."""
        if node not in self._ranges:
            with np.errstate(all="ignore"):
                bounds = self._compute_range(node)
            if bounds and (assumed := self._assumptions.get(node)):
                bounds = Range(max(bounds.low, assumed.low), min(bounds.high, assumed.high))
            self._ranges[node] = bounds or self._assumptions.get(node)
        return self._ranges[node]

    def _compute_range(self, node: Scalar) -> Range | None:
        number = np.float64 if node.is_float64 else self._dtype.type
        if node.op == Op.CONSTANT:
            return self._enclose([number(node.payload[0])])
        operands = node.args[1:] if node.op in (Op.WHERE, Op.ZERO_IF) else node.args
        ranges = [bounds for x in operands if (bounds := self.get_range(x))]
        if not ranges or len(ranges) < len(operands):
            return None
        x, y = ([number(bound) for bound in ranges[i]] for i in (0, -1))
        candidates: list[Any]
        if node.op in _BINARY:
            if node.op == Op.DIV and y[0] <= 0 <= y[1]:
                return None
            candidates = [_BINARY[node.op](p, q) for p in x for q in y]
        elif extremum := _match_extremum(node):
            candidates = list(map(min if extremum == Op.MINIMUM else max, x, y))
        elif node.op in (Op.WHERE, Op.UPCAST, Op.DOWNCAST):
            candidates = x + y
        elif node.op == Op.ZERO_IF:
            candidates = [*x, number(0)]
        elif node.op == Op.NEG:
            candidates = [-p for p in x]
        elif node.op == Op.ABS:
            candidates = [*map(abs, x), max(x[0], -x[1], number(0))]
        else:
            return None
        bounds = self._enclose(candidates)
        return bounds and Range(max(bounds.low, self._get_relational_bound(node)), bounds.high)

    @staticmethod
    def _enclose(candidates: list[Any]) -> Range | None:
        if not np.isfinite(candidates).all():
            return None
        # A processor may flush subnormal results to 0.
        flushed = [0 for x in candidates if abs(x) < np.finfo(x).tiny]
        return Range(float(min(candidates + flushed)), float(max(candidates + flushed)))

    def _get_relational_bound(self, node: Scalar) -> float:
        """Return a lower bound that interval arithmetic misses, as it ignores correlation."""
        if node.op == Op.MUL and node.args[0] is node.args[1]:
            factor = self.get_range(node.args[0])
            return 0 if factor and factor.low < 0 < factor.high else -np.inf
        if node.op != Op.SUB:
            return -np.inf
        minuend, subtrahend = node.args
        # (p + q) - r >= min(p, q) if r <= p and r <= q.
        if minuend.op == Op.ADD and all(self._is_at_most(subtrahend, x) for x in minuend.args):
            return min(map(self._get_lower_bound, minuend.args))
        bounds = [x.low for y, x in self._assumptions.items() if self._is_at_most(y, node, False)]
        return max(bounds, default=-np.inf)

    def _get_lower_bound(self, node: Scalar) -> float:
        return bounds.low if (bounds := self.get_range(node)) else -np.inf

    def _prove_at_most(self, x: Scalar, y: Scalar, use_ranges: bool = True) -> bool:
        """Return whether x <= y follows from the monotonicity of their operations.

        One of the two must have a range, so that no NaN is among the shared terms.
        """

        def is_at_most(p: Scalar, q: Scalar) -> bool:
            return self._is_at_most(p, q, use_ranges)

        if x is y:
            return True
        if x.op == y.op == Op.SUB:
            return is_at_most(x.args[0], y.args[0]) and is_at_most(y.args[1], x.args[1])
        if extremum := _match_extremum(x):
            return (any if extremum == Op.MINIMUM else all)(is_at_most(p, y) for p in x.args[1:])
        if extremum := _match_extremum(y):
            return (all if extremum == Op.MINIMUM else any)(is_at_most(x, q) for q in y.args[1:])
        if not use_ranges:
            return False
        if x.op == y.op == Op.UPCAST:
            return is_at_most(x.args[0], y.args[0])
        if x.op == y.op == Op.MUL and min(map(self._get_lower_bound, x.args)) >= 0:
            return all(map(is_at_most, x.args, y.args))
        return bool((bounds := self.get_range(x)) and bounds.high <= self._get_lower_bound(y))
