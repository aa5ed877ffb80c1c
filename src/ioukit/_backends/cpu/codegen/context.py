"""What every loop generator starts from: the graph, and the decoded frame."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ioukit._backends.cpu import abi
from ioukit._backends.cpu.codegen.builder import FLOAT_TYPES, Index
from ioukit._backends.cpu.codegen.lowering import Values, emit_nodes
from ioukit._backends.cpu.codegen.operands import Operand
from ioukit._backends.cpu.codegen.tables import Scratch
from ioukit._backends.cpu.codegen.vectors import VectorBuilder
from ioukit._graph.fast_path import specialize
from ioukit._graph.lists import materialize
from ioukit._graph.program import Program, Record


class KernelContext:
    """`field_counts` has one item for each operand in the frame, without the scratch operand."""

    def __init__(self, v: VectorBuilder, program: Program, field_counts: Sequence[int]) -> None:
        self.v = v
        self.graph, self.fast_path = specialize(program, np.dtype(f"f{v.itemsize}"))
        self.frame = frame = v.function.args[0]
        self.lengths = [v.load_slot(frame, axis) for axis in range(abi.FIELDS)]
        self.operands = [Operand(v, frame, i, count) for i, count in enumerate(field_counts)]
        self.scratch: Scratch | None = None
        if program.list_inputs:
            memory = Operand(v, frame, len(field_counts), 1)
            lengths = [x.list_length for x in self.operands]
            self.scratch = Scratch(v, memory.data, memory.list_length, lengths)
        self._first_parameter = abi.get_operand_slot(len(field_counts) + bool(self.scratch))
        self.parameters: Values = dict(
            zip(self.graph.parameters, self._load_parameters(program), strict=True)
        )

    def _load_parameters(self, program: Program) -> list[Any]:
        v, count = self.v, program.parameter_count

        def load_vector(index: Index) -> Any:
            return v.splat(v.fptrunc(self.load_parameter(index), v.scalar_type))

        if count <= abi.MAX_UNROLLED_FIELDS:
            return list(map(load_vector, range(count)))
        buffer = v.allocate_vectors(count)
        with v.for_range(count) as i:
            v.store(load_vector(i), v.gep(buffer, [i]))
        return v.load_fields(buffer, count)

    def load_parameter(self, index: Index) -> Any:
        parameters = self.v.offset(self.frame, self._first_parameter, 8)
        return self.v.load_slot(parameters, index, FLOAT_TYPES[8])

    def emit_outputs(self, records: Sequence[Record], values: Values) -> list[list[Any]]:
        """Emit the outputs of either path: vectors, or tables for a list."""
        v = self.v
        roots = [materialize(x) if x.outer else x for record in records for x in record]
        results = emit_nodes(v, roots, self.parameters | values, self.scratch)
        if self.fast_path:  # turns -0 into 0, in which the two paths may differ
            results = [v.fadd(x, v.make_constant(0)) for x in results]
        remaining = iter(results)
        return [[next(remaining) for _ in record] for record in records]
