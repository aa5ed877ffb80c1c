"""The loop over all pairs of a row and a column, with per-element terms hoisted into tiles."""

from collections.abc import Sequence

from llvmlite import ir

from ioukit._backends.cpu.abi import BATCH, COLUMNS, ROWS, KernelSpec
from ioukit._backends.cpu.codegen.builder import FLOAT_TYPES, INT64, Index, Value
from ioukit._backends.cpu.codegen.context import KernelContext
from ioukit._backends.cpu.codegen.lowering import Values, emit_nodes
from ioukit._backends.cpu.codegen.operands import BLOCK_SIZE, Operand
from ioukit._backends.cpu.codegen.tables import Tile
from ioukit._backends.cpu.codegen.vectors import Vector, VectorBuilder
from ioukit._graph.passes import find_per_input_terms
from ioukit._graph.program import Program, Record
from ioukit._graph.scalar import Scalar

_TILE_ROWS, _TILE_COLUMNS = 128, 512
"""Both tiles stay in the L1 cache."""


class PairPath:
    """The full or the fast path of a two-input program, with a tile of terms for each input."""

    def __init__(
        self,
        context: KernelContext,
        outputs: Sequence[Record],
        guards: Sequence[Scalar],
        tile_lengths: Sequence[int],
    ) -> None:
        self._context = context
        self._outputs = outputs
        self._guards = guards
        terms = find_per_input_terms(outputs[0], 2)
        self.tiles = [Tile(context.v, *x) for x in zip(terms, tile_lengths, strict=True)]

    def fill_tile(self, side: int, start: Index, fields: Sequence[Vector], passed: Value) -> None:
        """Store one vector of an input's terms. Clears the variable `passed` if a guard fails."""
        context, tile = self._context, self.tiles[side]
        v = context.v
        values = context.parameters | dict(zip(context.graph.inputs[side], fields, strict=True))
        results = emit_nodes(v, [*tile.nodes, *self._guards[side : side + 1]], values)
        if self._guards:
            v.store(v.and_(v.load(passed), v.all_lanes(results.pop())), passed)
        tile.write(start, results)

    def emit_values(self, row_terms: Values, column: Index) -> Vector:
        """Emit the results for one row against one vector of columns."""
        values = row_terms | self.tiles[1].read(column)
        return self._context.emit_outputs(self._outputs, values)[0][0]


def make_pair_paths(context: KernelContext, tile_lengths: Sequence[int]) -> list[PairPath]:
    """Return the paths in the order to try them. The last has no guards."""
    paths, fast_path = [], context.fast_path
    sides = [frozenset([0]), frozenset([1])]
    if fast_path and fast_path.guards.keys() == set(sides):
        guards = [fast_path.guards[side] for side in sides]
        paths.append(PairPath(context, fast_path.outputs, guards, tile_lengths))
    return [*paths, PairPath(context, context.graph.outputs, (), tile_lengths)]


def emit_matrix_loop(v: VectorBuilder, program: Program, spec: KernelSpec) -> None:
    context = KernelContext(v, program, program.field_counts)
    lengths, output = context.lengths, context.operands[2]
    itemsize = spec.result_itemsize or spec.itemsize
    result_type = ir.VectorType(FLOAT_TYPES[itemsize], v.lanes)
    boolean = ir.IntType(1)

    def count_from(operand: Operand, axis: int, index: Index) -> Value:
        """Count the items from `index` to the end of an axis, and of the batch if it adjoins."""
        length, later_batches = lengths[axis], v.sub(v.sub(lengths[BATCH], batch), INT64(1))
        adjoins = v.compare(operand.strides[BATCH], "==", v.mul(length, operand.strides[axis]))
        return v.add(
            v.sub(length, index), v.select(adjoins, v.mul(later_batches, length), INT64(0))
        )

    def fill_tile(path: PairPath, side: int, start: Index, length: Index, passed: Value) -> None:
        operand, axis = context.operands[side], (ROWS, COLUMNS)[side]
        with v.for_blocks(length, BLOCK_SIZE) as (block_start, count):
            index = v.add(start, block_start)
            address = v.offset(operand.get_address([batch]), index, operand.strides[axis])
            address, stride = operand.stage_input(
                address, count, axis, count_from(operand, axis, index)
            )
            with v.for_range(count, step=v.lanes) as i:
                fields = v.load_records(v.offset(address, i, stride), operand.field_count)
                path.fill_tile(side, v.add(block_start, i), fields, passed)

    def emit_rows(path: PairPath) -> None:
        # A whole vector is faster to store, and may overrun into rows that are written later.
        is_contiguous = v.compare(output.strides[ROWS], "==", v.mul(width, INT64(itemsize)))
        with v.for_range(height) as row:
            row_terms = path.tiles[0].read_broadcast(row)
            address = output.get_address([batch, v.add(top, row), left])
            capacity = v.select(
                is_contiguous, v.mul(count_from(output, ROWS, v.add(top, row)), width), width
            )
            last_whole = v.sub(capacity, INT64(v.lanes))
            with v.for_range(width, step=v.lanes) as column:
                values = v.fptrunc(path.emit_values(row_terms, column), result_type)
                target = v.offset(address, column, itemsize)
                with v.if_else(v.compare(column, "<=", last_whole), likely=True) as branches:
                    with branches[0]:
                        v.store_at(target, values)
                    with branches[1]:
                        v.store_first_lanes(target, values, v.sub(width, column))

    paths = make_pair_paths(context, (_TILE_ROWS, _TILE_COLUMNS))
    with (
        v.for_range(lengths[BATCH]) as batch,
        v.for_blocks(lengths[ROWS], _TILE_ROWS) as (top, height),
    ):
        # Each path fills its row tile on first use.
        states = [(v.make_variable(boolean(0)), v.make_variable(boolean(1))) for _ in paths]
        with v.for_blocks(lengths[COLUMNS], _TILE_COLUMNS) as (left, width):
            is_done = v.make_variable(boolean(0))
            for path, (has_rows, rows_passed) in zip(paths, states, strict=True):
                with v.if_then(v.not_(v.load(is_done))):
                    with v.if_then(v.not_(v.load(has_rows))):
                        fill_tile(path, 0, top, height, rows_passed)
                        v.store(boolean(1), has_rows)
                    with v.if_then(v.load(rows_passed)):
                        v.store(boolean(1), is_done)
                        fill_tile(path, 1, left, width, is_done)
                        with v.if_then(v.load(is_done)):
                            emit_rows(path)
