"""The loop that runs a program on every element of arrays that broadcast together."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from ioukit._backends.cpu.abi import BATCH, COLUMNS, ROWS, KernelSpec
from ioukit._backends.cpu.codegen.builder import INT64, Index
from ioukit._backends.cpu.codegen.context import KernelContext
from ioukit._backends.cpu.codegen.lowering import Values, emit_nodes
from ioukit._backends.cpu.codegen.operands import BLOCK_SIZE
from ioukit._backends.cpu.codegen.vectors import VectorBuilder
from ioukit._graph.program import Program, Record
from ioukit._graph.scalar import logical_all


def emit_elementwise_loop(v: VectorBuilder, program: Program, spec: KernelSpec) -> None:
    context = KernelContext(v, program, program.field_counts)
    lengths = context.lengths
    with v.for_range(lengths[BATCH]) as batch, v.for_range(lengths[ROWS]) as row:
        cursor = v.make_variable(0)
        with v.while_below(cursor, lengths[COLUMNS]) as column:
            # A block is either whole vectors, or the partial vector that ends the row.
            remaining = v.sub(lengths[COLUMNS], column)
            whole = v.minimum(v.and_(remaining, INT64(-v.lanes)), BLOCK_SIZE)
            count = v.select(v.compare(whole, "==", 0), remaining, whole)
            _emit_block(context, (batch, row, column), count, spec.summed)
            v.store(v.add(column, count), cursor)


def _emit_block(
    context: KernelContext, indices: Sequence[Index], count: Index, summed: Sequence[bool]
) -> None:
    v, graph, operands = context.v, context.graph, context.operands
    records, input_count = [*graph.inputs, *graph.outputs], len(graph.inputs)
    # The address and the stride of each operand's block.
    blocks = [(x.get_address(indices), x.strides[COLUMNS]) for x in operands]
    with ExitStack() as stack:
        for i, operand in enumerate(operands):
            if records[i][0].outer:
                continue
            if i < input_count:
                blocks[i] = operand.stage_input(blocks[i][0], count, COLUMNS, count)
            else:
                staging = operand.stage_output(blocks[i][0], count, summed[i - input_count])
                blocks[i] = stack.enter_context(staging), operand.record_bytes
        with v.for_blocks(count, v.lanes) as (start, lane_count):
            addresses = [v.offset(address, start, stride) for address, stride in blocks]
            values: Values = {}
            for record, operand, address in zip(graph.inputs, operands, addresses, strict=False):
                if context.scratch and record[0].outer:
                    fields = list(map(context.scratch.get_table, record))
                    operand.read_lists(address, lane_count, fields)
                else:
                    fields = v.load_records(address, len(record))
                values.update(zip(record, fields, strict=True))
            for i, fields in enumerate(_emit_guarded(context, values), input_count):
                if records[i][0].outer:
                    is_summed = summed[i - input_count]
                    operands[i].write_lists(addresses[i], lane_count, fields, is_summed)
                else:
                    v.store_records(addresses[i], fields)


def _emit_guarded(context: KernelContext, values: Values) -> list[list[Any]]:
    """Emit the outputs, by the fast path if its guards hold in every lane."""
    v, outputs, fast_path = context.v, context.graph.outputs, context.fast_path
    if fast_path is None:
        return context.emit_outputs(outputs, values)
    variables = [[v.allocate(v.get_vector_type()) for _ in record] for record in outputs]
    guard = logical_all(fast_path.guards.values())
    (is_ordinary,) = emit_nodes(v, [guard], context.parameters | values)
    paths: tuple[Sequence[Record], ...] = fast_path.outputs, outputs
    with v.if_else(v.all_lanes(is_ordinary)) as branches:
        for branch, path in zip(branches, paths, strict=True):
            with branch:
                for targets, fields in zip(
                    variables, context.emit_outputs(path, values), strict=True
                ):
                    for target, field in zip(targets, fields, strict=True):
                        v.store(field, target)
    return [[v.load(x) for x in record] for record in variables]
