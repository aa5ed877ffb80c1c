"""Loop rerolling: a long sum of terms with one structure becomes a loop over packed operands.

The steps after tracing, and so the compile time, then barely grow with the number of terms.
"""

from collections.abc import Iterable
from functools import cache

from ioukit._graph.lists import reduce_sum
from ioukit._graph.operations import CONDITIONS, Op
from ioukit._graph.scalar import Scalar, Value, apply, as_number, total

MAX_UNROLLED_TERMS = 32
"""Straight-line code has faster loops and Triton kernels, but takes about 40 ms for each term."""


def reroll_total(terms: Iterable[Value]) -> Scalar:
    """Return `total(terms)`, which kernels compute in a loop if there are many."""

    @cache
    def pack_nodes(*nodes: Scalar) -> Scalar:
        first = nodes[0]
        if all(x is first for x in nodes):
            return first
        if first.args and first.op != Op.REDUCE_SUM and all(x.op == first.op for x in nodes):
            return apply(first.op, *map(pack_nodes, *[x.args for x in nodes]))
        packed = apply(Op.PACK, *nodes)
        return packed > 0 if first.op in CONDITIONS else packed

    numbers = list(map(as_number, terms))
    if len(numbers) > MAX_UNROLLED_TERMS and (items := pack_nodes(*numbers)).outer:
        return reduce_sum(items)
    return total(numbers)
