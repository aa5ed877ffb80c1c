"""The loop over a batch of matrices with few columns. Each lane computes one matrix."""

from collections.abc import Sequence

from llvmlite import ir

from ioukit._backends.cpu.abi import BATCH, COLUMNS, MAX_NARROW_COLUMNS, ROWS, KernelSpec
from ioukit._backends.cpu.codegen.builder import FLOAT_TYPES, INT64, Index, Value
from ioukit._backends.cpu.codegen.context import KernelContext
from ioukit._backends.cpu.codegen.matrix import PairPath, make_pair_paths
from ioukit._backends.cpu.codegen.vectors import VectorBuilder
from ioukit._graph.program import Program

_STORE_WIDTH = 4
"""The number of columns that are transposed, and then stored at once for each lane."""


def emit_narrow_matrix_loop(v: VectorBuilder, program: Program, spec: KernelSpec) -> None:
    """The inputs' fields must be contiguous. The columns may broadcast along the batch."""
    context = KernelContext(v, program, program.field_counts)
    lengths, operands = context.lengths, context.operands
    result_type = ir.VectorType(FLOAT_TYPES[spec.result_itemsize or spec.itemsize], v.lanes)
    results = v.allocate(result_type, MAX_NARROW_COLUMNS)
    true, false = ir.IntType(1)(1), ir.IntType(1)(0)

    def get_addresses(operand: int, row: Index, column: Index) -> Sequence[Value]:
        """Return an element's address in each lane's matrix."""
        first = operands[operand].get_address([start, row, column])
        stride = v.select(has_whole_vector, operands[operand].strides[BATCH], INT64(0))
        return [v.offset(first, lane, stride) for lane in range(v.lanes)]

    def store_columns(row: Index, first: Index, count: int) -> None:
        fields = [v.load(v.gep(results, [v.add(first, INT64(i))])) for i in range(count)]
        for address, record in zip(
            get_addresses(2, row, first), v.join_fields(fields), strict=True
        ):
            v.store_at(address, record)

    def store_row(row: Index) -> None:
        last = v.sub(lengths[COLUMNS], INT64(_STORE_WIDTH))
        with v.if_else(v.compare(last, ">=", 0)) as (if_wide, otherwise):
            with if_wide, v.for_range(lengths[COLUMNS], step=_STORE_WIDTH) as column:
                store_columns(row, v.minimum(column, last), _STORE_WIDTH)
            with otherwise, v.for_range(lengths[COLUMNS]) as column:
                store_columns(row, column, 1)

    def emit_rows(path: PairPath, passed: Value) -> None:
        with v.for_range(lengths[ROWS]) as row:
            fields = operands[0].gather_records(get_addresses(0, row, 0))
            path.fill_tile(0, INT64(0), fields, passed)
            with v.if_then(v.load(passed), likely=True):
                row_terms = path.tiles[0].read(INT64(0))
                with v.for_range(lengths[COLUMNS]) as column:
                    values = path.emit_values(row_terms, v.mul(column, INT64(v.lanes)))
                    v.store(v.fptrunc(values, result_type), v.gep(results, [column]))
                store_row(row)

    paths = make_pair_paths(context, (v.lanes, MAX_NARROW_COLUMNS * v.lanes))
    states = [(v.make_variable(false), v.make_variable(true)) for _ in paths]
    is_broadcast = v.compare(operands[1].strides[BATCH], "==", 0)
    # The last vector overlaps the previous one. With too few matrices, all lanes compute the same.
    has_whole_vector = v.compare(lengths[BATCH], ">=", v.lanes)
    step = v.select(has_whole_vector, INT64(v.lanes), INT64(1))
    cursor = v.make_variable(0)
    with v.while_below(cursor, lengths[BATCH]) as index:
        start = v.minimum(index, v.sub(lengths[BATCH], step))
        v.store(v.add(index, step), cursor)
        is_done = v.make_variable(false)
        for path, (has_columns, columns_passed) in zip(paths, states, strict=True):
            with v.if_then(v.not_(v.load(is_done))):
                with v.if_then(v.not_(v.load(has_columns))):
                    v.store(true, columns_passed)
                    with v.for_range(lengths[COLUMNS]) as column:
                        fields = operands[1].gather_records(get_addresses(1, 0, column))
                        path.fill_tile(1, v.mul(column, INT64(v.lanes)), fields, columns_passed)
                    v.store(is_broadcast, has_columns)
                with v.if_then(v.load(columns_passed)):
                    v.store(true, is_done)
                    emit_rows(path, is_done)
