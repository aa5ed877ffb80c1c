"""Prove by interval arithmetic that a formula is at most 0 when either shape has size 0.

Searches can then prune zero padding. `disjoint_max` alone does not allow that: empty shapes can
touch, and a user's formula may score two coincident points highly.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from ioukit._geometry.formats import FORMATS
from ioukit._graph.operations import Op
from ioukit._graph.program import Record, sort_topologically
from ioukit._graph.scalar import Scalar
from ioukit._measure.programs import Formula, get_formula_by_key

type Range = tuple[float, float]
"""The lower and upper bound of a node. A condition is 0 or 1."""

_UNBOUNDED, _NONNEGATIVE = (-math.inf, math.inf), (0.0, math.inf)


def is_nonpositive_for_empty_shapes(
    formula: Formula, format_name: str, parameters: tuple[float, ...]
) -> bool:
    """True if that is proved for these parameter values, and False if it is unknown."""
    return _prove_nonpositive(formula.key, format_name, parameters)


@lru_cache(maxsize=256)
def _prove_nonpositive(key: str, format_name: str, parameter_values: tuple[float, ...]) -> bool:
    fmt, upper_bounds = FORMATS[format_name], []

    def bound_formula(inputs: list[Record], parameters: Record) -> list[Record]:
        a, b = map(fmt.decode_shape, inputs)
        value = get_formula_by_key(key).compute_value(a, b, parameters)
        for empty, other in (a, b), (b, a):
            assumptions = {x: (y, y) for x, y in zip(parameters, parameter_values, strict=True)}
            assumptions[other.size] = _NONNEGATIVE
            for node in empty.size, a.intersection(b), b.intersection(a):
                assumptions[node] = 0.0, 0.0
            upper_bounds.append(_compute_range(value, assumptions)[1])
        return [[value]]

    fmt.trace(bound_formula, 2, parameter_count=len(parameter_values))
    return max(upper_bounds) <= 0


def _compute_range(root: Scalar, ranges: dict[Scalar, Range]) -> Range:
    """Bound `root`, given the `ranges` of some nodes. An operation with no rule is unbounded."""
    for node in sort_topologically([root], lambda node: () if node in ranges else node.args):
        if node in ranges:
            continue
        if node.op == Op.CONSTANT:
            low, high = _get_constant_range(node.payload[0])
        elif node.op in _RULES:
            low, high = _RULES[node.op](*[ranges[arg] for arg in node.args])
        else:
            low, high = _UNBOUNDED
        if node.op == Op.MUL and node.args[0] is node.args[1]:
            low = max(low, 0)
        ranges[node] = (low, high) if low <= high else _UNBOUNDED  # inf - inf is NaN
    return ranges[root]


def _get_constant_range(value: Any) -> Range:
    """A named limit such as "tiny" depends on the working dtype."""
    if isinstance(value, str):
        return _enclose_values([float(getattr(np.finfo(dtype), value)) for dtype in ("f4", "f8")])
    return value, value


def _enclose_values(values: Sequence[float]) -> Range:
    return min(values), max(values)


def _multiply_ranges(x: Range, y: Range) -> Range:
    return _enclose_values([p * q if p and q else 0 for p in x for q in y])


def _divide_ranges(x: Range, y: Range) -> Range:
    if y[0] < 0:
        return _multiply_ranges(x, _UNBOUNDED)
    return _multiply_ranges(x, (1 / y[1] if y[1] else math.inf, 1 / y[0] if y[0] else math.inf))


def _select_range(condition: Range, x: Range, y: Range) -> Range:
    return x if condition == (1, 1) else y if condition == (0, 0) else _enclose_values([*x, *y])


def _take_maximum(x: Range, y: Range) -> Range:
    return max(x[0], y[0]), max(x[1], y[1])


def _take_minimum(x: Range, y: Range) -> Range:
    return min(x[0], y[0]), min(x[1], y[1])


_RULES: dict[Op, Callable[..., Range]] = {
    Op.ADD: lambda x, y: (x[0] + y[0], x[1] + y[1]),
    Op.SUB: lambda x, y: (x[0] - y[1], x[1] - y[0]),
    Op.MUL: _multiply_ranges,
    Op.DIV: _divide_ranges,
    Op.NEG: lambda x: (-x[1], -x[0]),
    Op.ABS: lambda x: (max(x[0], -x[1], 0), max(-x[0], x[1])),
    Op.SQRT: lambda x: (0, math.sqrt(max(x[1], 0))),
    Op.EXP: lambda x: (0, 1) if x[1] <= 0 else _NONNEGATIVE,
    Op.MINIMUM: _take_minimum,
    Op.MAXIMUM: _take_maximum,
    Op.NEVER_BELOW: _take_maximum,
    Op.WHERE: _select_range,
    Op.LESS: lambda x, y: (x[1] < y[0], x[0] < y[1]),
    Op.LESS_EQUAL: lambda x, y: (x[1] <= y[0], x[0] <= y[1]),
    Op.EQUAL: lambda x, y: (x[0] == x[1] == y[0] == y[1], x[0] <= y[1] and y[0] <= x[1]),
    Op.AND: _take_minimum,
    Op.OR: _take_maximum,
    Op.NOT: lambda x: (x[1] <= 0, x[0] < 1),
    Op.CUSTOM_GRADIENT: lambda x, derivative: (0, 0),
    **dict.fromkeys([Op.STOP_GRADIENT, Op.UPCAST, Op.DOWNCAST, Op.MATERIALIZE], lambda x: x),
    **dict.fromkeys([Op.REDUCE_MIN, Op.REDUCE_MAX, Op.INNER_MIN, Op.INNER_MAX], lambda x: x),
    **dict.fromkeys([Op.REDUCE_SUM, Op.INNER_SUM], lambda x: _multiply_ranges(x, (1, math.inf))),
}
