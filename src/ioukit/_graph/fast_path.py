"""Derive a guarded fast path from a program.

Much of a program selects values for edge cases. The fast path assumes that the inputs have an
ordinary magnitude and that each `expect_positive` value is well above 0. Range analysis then
decides those selections at compile time. Where the guards hold, both paths give the same bits.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from ioukit._graph.operations import CONDITIONS, Op
from ioukit._graph.passes import expand_operations, find_sources
from ioukit._graph.program import Graph, Program, Record, sort_topologically
from ioukit._graph.ranges import Range, RangeAnalysis
from ioukit._graph.scalar import Scalar, apply, constant, total, where

MAX_MAGNITUDE = 2.0**26
"""Fourth powers of this and of its reciprocal are normal float32 numbers."""
_MAX_PASSES = 4
_MAX_SIZE_RATIO = 0.85
"""A fast path with more than this fraction of the nodes is not worth its compile time."""


class FastPath(NamedTuple):
    """A program's outputs, valid where every guard is true."""

    guards: dict[frozenset[int], Scalar]
    """Conditions, by the indices of the inputs that each depends on."""
    outputs: Sequence[Record]


def specialize(program: Program, dtype: np.dtype[Any]) -> tuple[Graph, FastPath | None]:
    """Return the program in primitive operations, and a fast path over the same leaves.

    The two paths may differ in the sign of a zero, so a kernel that has a fast path must add 0 to
    its outputs.
    """
    graph = expand_operations(program, dtype).graph()
    if program.has_lists or not any(op == Op.EXPECT_POSITIVE for op, _, _ in program.steps):
        return graph, None
    hinted = expand_operations(program, dtype, keep=Op.EXPECT_POSITIVE)
    fields = [field for record in graph.inputs for field in record]
    positives: dict[Scalar, None] = {}
    # Each pass applies the hints that the previous one found, and folding changes those nodes.
    for _ in range(_MAX_PASSES):
        assumed = list(positives)
        assumptions = dict.fromkeys(fields, Range(-MAX_MAGNITUDE, MAX_MAGNITUDE))
        assumptions |= dict.fromkeys(assumed, Range(1 / MAX_MAGNITUDE, 2 * MAX_MAGNITUDE))
        folding = _ConstantFolding(RangeAnalysis(dtype, assumptions))
        outputs = hinted.replay(graph.inputs, graph.parameters, constant, folding.apply)
        if folding.positives.keys() == positives.keys():
            break
        positives = folding.positives
    if _count_nodes(outputs) > _MAX_SIZE_RATIO * _count_nodes(graph.outputs):
        return graph, None
    return graph, FastPath(_build_guards(graph, assumed), outputs)


def _count_nodes(records: Sequence[Record]) -> int:
    return len(sort_topologically(node for record in records for node in record))


def _build_guards(graph: Graph, positives: Record) -> dict[frozenset[int], Scalar]:
    sources = find_sources(positives)
    guards = {}
    for group in dict.fromkeys([*map(frozenset, zip(range(len(graph.inputs)))), *sources.values()]):
        members = [x for x in positives if sources[x] == group]
        terms = [*graph.inputs[min(group)]] if len(group) == 1 else []
        # A sum propagates NaN, unlike a maximum. Differences of two inputs need no upper check.
        terms += [x for x in members if x.op != Op.SUB or any(y.op != Op.INPUT for y in x.args)]
        if terms or members:
            guard = total(map(abs, terms)) <= MAX_MAGNITUDE
            if members:
                guard &= reduce(lambda x, y: where(x < y, x, y), members) >= 1 / MAX_MAGNITUDE
            guards[group] = guard
    return guards


class _ConstantFolding:
    """Rebuilds nodes, with a Python bool for each condition that the analysis decides."""

    def __init__(self, analysis: RangeAnalysis) -> None:
        self._get_range = analysis.get_range
        self.positives: dict[Scalar, None] = {}

    def apply(self, op: Op, *args: Any) -> Any:
        first, last = args[0], args[-1]
        if op == Op.EXPECT_POSITIVE:
            self.positives[first] = None
            return first
        if op == Op.NOT and isinstance(first, bool):
            return not first
        if op in (Op.AND, Op.OR):
            for decided, other in (first, last), (last, first):
                if isinstance(decided, bool):
                    return other if decided == (op == Op.AND) else decided
        elif op == Op.WHERE and isinstance(first, bool):
            return args[1] if first else last
        elif op == Op.ZERO_IF and isinstance(first, bool):
            return constant(0, last.is_float64) if first else last
        node = apply(op, *args)
        if op in CONDITIONS:
            return self._decide(node) if op in (Op.LESS, Op.LESS_EQUAL, Op.EQUAL) else node
        bounds = self._get_range(node)
        if bounds and bounds.low == bounds.high:
            return constant(bounds.low, node.is_float64)
        if op == Op.ABS and (argument := self._get_range(first)) and argument.low >= 0:
            return first
        return node

    def _decide(self, comparison: Scalar) -> Scalar | bool:
        x, y = map(self._get_range, comparison.args)
        if x is None or y is None:
            return comparison
        if x.high < y.low or x.low > y.high:
            return comparison.op != Op.EQUAL and x.high < y.low
        if comparison.op == Op.LESS and x.low == y.high:
            return False
        if comparison.op == Op.LESS_EQUAL and x.high == y.low:
            return True
        return True if x.low == x.high == y.low == y.high else comparison
