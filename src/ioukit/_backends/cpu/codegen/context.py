"""What every loop generator starts from: the graph, and the decoded frame."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ioukit._backends.cpu import abi
from ioukit._backends.cpu.codegen.builder import FLOAT_TYPES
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
        self.parameters: Values = {
            node: v.splat(v.fptrunc(self.load_parameter(i), v.scalar_type))
            for i, node in enumerate(self.graph.parameters)
        }

    def load_parameter(self, index: int) -> Any:
        return self.v.load_slot(self.frame, self._first_parameter + index, FLOAT_TYPES[8])

    def emit_outputs(self, records: Sequence[Record], values: Values) -> list[list[Any]]:
        """Emit the outputs of either path: vectors, or tables for a list."""
        v = self.v
        roots = [materialize(x) if x.outer else x for record in records for x in record]
        results = emit_nodes(v, roots, self.parameters | values, self.scratch)
        if self.fast_path:  # turns -0 into 0, in which the two paths may differ
            results = [v.fadd(x, v.make_constant(0)) for x in results]
        remaining = iter(results)
        return [[next(remaining) for _ in record] for record in records]
