"""Unroll the lists of a program, so that kernels without loops can run it on small polygons."""

import math
from collections.abc import Sequence
from functools import reduce

from torch import Tensor

from ioukit._graph import scalar
from ioukit._graph.operations import INNER_REDUCTIONS, REDUCTIONS, Op
from ioukit._graph.program import Program, Record, cache_per_program, trace
from ioukit._graph.scalar import Scalar
from ioukit._utils.switch import SWITCH

MAX_LIST_LENGTH = 4
MAX_STEP_COUNT = 10_000
"""Triton's compile time grows faster than the number of steps."""

type _Grid = list[list[Scalar]]
"""A value by outer and then inner index. An axis of length 1 broadcasts."""


def unroll_operands(
    program: Program, operands: Sequence[Tensor]
) -> tuple[Program, Sequence[Tensor]] | None:
    """Return an equivalent program without lists and its operands, or None if it is too long.

    Each list, in the inputs and in the outputs, becomes one record of all its items' fields.
    """
    if not program.list_inputs:
        return None if program.has_lists else (program, operands)
    lengths = tuple(
        [x.shape[-2] if i in program.list_inputs else 1 for i, x in enumerate(operands)]
    )
    if max(lengths) > MAX_LIST_LENGTH:
        return None
    unrolled = unroll_lists(program, lengths)
    if len(unrolled.steps) > (3200 if SWITCH.large_tiles else MAX_STEP_COUNT):
        return None
    return unrolled, [
        x.flatten(-2) if i in program.list_inputs else x for i, x in enumerate(operands)
    ]


@cache_per_program
def unroll_lists(program: Program, lengths: tuple[int, ...]) -> Program:
    """`lengths` has each input's item count, and 1 for an input that is not a list."""

    def compute_outputs(inputs: list[Record], parameters: Record) -> list[Record]:
        grids = [
            [[[x] for x in record[field::width]] for field in range(width)]
            for record, width in zip(inputs, program.input_field_counts, strict=True)
        ]
        outputs = program.replay(
            grids, [[[x]] for x in parameters], lambda *x: [[scalar.constant(*x)]], _apply_to_grids
        )
        counts = [1 if x is None else lengths[x] for x in program.lists[len(inputs) :]]
        return [
            [_get_item(field, i, 0) for i in range(count) for field in record]
            for record, count in zip(outputs, counts, strict=True)
        ]

    field_counts = [width * n for width, n in zip(program.input_field_counts, lengths, strict=True)]
    return trace(compute_outputs, field_counts, program.parameter_count)


def _get_item(x: _Grid, i: int, j: int) -> Scalar:
    return x[i % len(x)][j % len(x[0])]


def _reduce_items(op: Op, items: Sequence[Scalar]) -> Scalar:
    """Reduce in the CPU kernels' order. A minimum or maximum skips NaN, as theirs does."""
    identity = {Op.ADD: 0, Op.MINIMUM: math.inf, Op.MAXIMUM: -math.inf}[op]
    return reduce(lambda result, x: scalar.apply(op, x, result), items, scalar.constant(identity))


def _apply_to_grids(op: Op, *args: _Grid) -> _Grid:
    x = args[0]
    if op == Op.MATERIALIZE:
        return x
    if op in (Op.ROLL_LEFT, Op.ROLL_RIGHT):
        shift = 1 if op == Op.ROLL_LEFT else -1
        return x[shift:] + x[:shift]
    if op == Op.BROADCAST_INNER:
        return [[row[0] for grid in args for row in grid]]
    if op == Op.BROADCAST_LIKE:
        return x * len(args[1])
    if op in REDUCTIONS:
        return [[_reduce_items(REDUCTIONS[op], [row[0] for row in x])]]
    if op in INNER_REDUCTIONS:
        return [[_reduce_items(INNER_REDUCTIONS[op], row)] for row in x]
    columns = range(max(len(grid[0]) for grid in args))
    return [
        [scalar.apply(op, *[_get_item(grid, i, j) for grid in args]) for j in columns]
        for i in range(max(map(len, args)))
    ]
