"""The loop over listed pairs, which Numba's search loops call."""

from ioukit._backends.cpu.abi import COLUMNS, KernelSpec
from ioukit._backends.cpu.codegen.builder import INT64
from ioukit._backends.cpu.codegen.context import KernelContext
from ioukit._backends.cpu.codegen.lowering import Values
from ioukit._backends.cpu.codegen.vectors import VectorBuilder
from ioukit._graph.program import Program


def emit_indexed_loop(v: VectorBuilder, program: Program, spec: KernelSpec) -> None:
    """The arguments are a frame, two index arrays, a float64 output and the number of pairs.

    The output needs capacity for a whole last vector.
    """
    context = KernelContext(v, program, program.input_field_counts)
    graph, (_, *index_arrays, output, count, _) = context.graph, v.function.args
    with v.for_range(count, step=v.lanes) as start:
        last = v.sub(count, INT64(1))
        values: Values = {}
        slots = [v.minimum(v.add(start, INT64(lane)), last) for lane in range(v.lanes)]
        for record, x, indices in zip(graph.inputs, context.operands, index_arrays, strict=True):
            stride = x.strides[COLUMNS] if context.scratch else x.record_bytes
            addresses = [v.offset(x.data, v.load_slot(indices, i), stride) for i in slots]
            if context.scratch:
                fields = list(map(context.scratch.get_table, record))
                x.gather_lists(addresses, fields)
            else:
                fields = x.gather_records(addresses)
            values.update(zip(record, fields, strict=True))
        ((result,),) = context.emit_outputs(graph.outputs, values)
        v.store_at(v.offset(output, start, 8), v.fpext(result, v.get_vector_type(True)))
