"""The Triton kernel for all pairs, which keeps its columns' terms in registers.

A block takes a strip of columns and a run of rows. It tests the guards of the fast path once, on
its shapes. The fast path also divides without range checks, and tracks the magnitudes of the
operands instead. If a guard fails or an operand was out of range, the block runs the full program.
Both paths round correctly, so they give the same bits as each other and as the CPU.
"""

import torch

from ioukit._backends.torch.triton.loop import Tile
from ioukit._backends.torch.triton.primitives import MAX_DIVISION_MAGNITUDE
from ioukit._backends.torch.triton.source import Kernel, KernelBuilder, Names, get_numpy_dtype
from ioukit._graph.fast_path import MAX_MAGNITUDE, FastPath, specialize
from ioukit._graph.operations import Op
from ioukit._graph.passes import find_per_input_terms, find_sources
from ioukit._graph.program import Graph, Program, cache_per_program
from ioukit._graph.ranges import Range, RangeAnalysis
from ioukit._graph.scalar import Scalar

MAX_TILES_PER_BLOCK = 32
VECTOR_SIZE = 4
_ROWS, _COLUMNS = frozenset([0]), frozenset([1])


@cache_per_program
def build_kernel(program: Program, dtype: torch.dtype, tile: Tile, is_aligned: bool) -> Kernel:
    """Build a kernel of a, b, the result, the lengths, each input's strides, and parameters.

    `is_aligned` states that `column_count` is a multiple of `VECTOR_SIZE`.
    """
    return _MatrixEmitter(program, dtype, tile).emit_kernel(is_aligned)


def _match_extremum(node: Scalar) -> str | None:
    """Return Triton's name for a selection that is the minimum or maximum of `node.args[1:]`."""
    if node.op != Op.WHERE or node.args[0].op != Op.LESS:
        return None
    compared, selected = [*map(id, node.args[0].args)], [*map(id, node.args[1:])]
    return "minimum" if selected == compared else "maximum" if selected == compared[::-1] else None


def _analyze_ranges(graph: Graph, fast_path: FastPath, dtype: torch.dtype) -> RangeAnalysis:
    """Return the ranges that hold where the guards do."""
    fields = [field for record in graph.inputs for field in record]
    assumptions = dict.fromkeys(fields, Range(-MAX_MAGNITUDE, MAX_MAGNITUDE))
    get_range = RangeAnalysis(get_numpy_dtype(dtype), dict(assumptions)).get_range

    def assume_at_least(node: Scalar, low: float) -> None:
        if bounds := get_range(node):
            assumptions[node] = Range(low, bounds.high)
            for arg in node.args[1:] if _match_extremum(node) == "minimum" else ():
                assume_at_least(arg, low)

    for guard in fast_path.guards.values():
        for test in guard.args if guard.op == Op.AND else [guard]:
            if test.op == Op.LESS_EQUAL and test.args[0].op == Op.CONSTANT:
                assume_at_least(test.args[1], test.args[0].payload[0])
    return RangeAnalysis(get_numpy_dtype(dtype), assumptions)


class _MatrixEmitter:
    def __init__(self, program: Program, dtype: torch.dtype, tile: Tile) -> None:
        self._builder = KernelBuilder(dtype)
        self._tile = tile
        self._is_float32 = dtype.itemsize == 4
        self._graph, self._fast_path = specialize(program, get_numpy_dtype(dtype))
        if self._fast_path:
            self._sources = find_sources(self._fast_path.outputs[0])
            self._get_range = _analyze_ranges(self._graph, self._fast_path, dtype).get_range

    def emit_kernel(self, is_aligned: bool) -> Kernel:
        builder, fast_path = self._builder, self._fast_path
        builder.add_arguments("a b")
        builder.add_pointer("result", is_aligned)
        builder.add_arguments(integers="row_count column_count block_rows")
        for x in "ab":
            builder.add_arguments(integers=f"{x}_batch_stride {x}_stride {x}_field_stride")
        names = {x: builder.add_float(f"parameter{x.payload}") for x in self._graph.parameters}
        self._emit_block_origin(VECTOR_SIZE if is_aligned else 1)
        # Lanes past the end repeat the last shape, so that they do not fail the guards.
        names |= self._emit_fields(1, "tl.minimum(lane, width - 1)")
        builder.emit_line("is_done = tl.full([], 0, tl.int1)")
        if fast_path and fast_path.guards.keys() == {_ROWS, _COLUMNS}:
            self._emit_fast_path(fast_path, names)
        with builder.emit_block("if ~is_done"):
            self._emit_rows(self._graph.outputs[0][0], names, is_fast=False)
        return builder.load_kernel()

    def _emit_block_origin(self, alignment: int) -> None:
        """Advance the pointers in 64 bits, so that indices within the block fit in 32."""
        size, emit = self._tile.column_count, self._builder.emit_line
        emit(f"strip_count = ((column_count + {size - 1}) // {size}).to(tl.int32)")
        emit("run_count = ((row_count + block_rows - 1) // block_rows).to(tl.int32)")
        emit("block = tl.program_id(0)")
        emit(f"left = (block % strip_count).to(tl.int64) * {size}")
        emit("top = (block // strip_count % run_count) * block_rows")
        emit("batch = (block // strip_count // run_count).to(tl.int64)")
        emit("height = tl.minimum(row_count - top, block_rows).to(tl.int32)")
        # These products tell Triton the alignment.
        emit(f"row_stride = column_count // {alignment} * {alignment}")
        emit(f"width = tl.minimum(column_count - left, {size}).to(tl.int32)")
        emit(f"lane = tl.arange(0, {size})[None, :]")
        emit(f"is_inside = lane < width // {alignment} * {alignment}")
        emit("a += batch * a_batch_stride + top * a_stride")
        emit("b += batch * b_batch_stride + left * b_stride")
        emit("result += (batch * row_count + top) * row_stride + left")

    def _emit_fields(self, side: int, index: str) -> Names:
        x, fields = "ab"[side], self._graph.inputs[side]
        address = f"{x} + {index} * {x}_stride"
        values = self._builder.emit_record(address, f"{x}_field_stride", len(fields))
        return dict(zip(fields, values, strict=True))

    def _emit_fast_path(self, fast_path: FastPath, names: Names) -> None:
        builder, (row_count, column_count, _) = self._builder, self._tile
        rows = f"tl.minimum(tl.arange(0, {MAX_TILES_PER_BLOCK * row_count})[None, :], height - 1)"
        guards = [fast_path.guards[_ROWS], fast_path.guards[_COLUMNS]]
        guard_names = builder.emit_nodes(guards, names | self._emit_fields(0, rows))
        tests = [f"(tl.min({guard_names[x]}.to(tl.int32)) != 0)" for x in guards]
        with builder.emit_block(f"if {' & '.join(tests)}"):
            for name in "smallest", "largest":
                builder.emit_line(f"{name} = tl.full([{row_count}, {column_count}], 1, tl.float32)")
            self._emit_rows(fast_path.outputs[0][0], names, is_fast=True)
            limit = MAX_DIVISION_MAGNITUDE
            builder.emit_line(f"is_exact = (smallest >= {1 / limit!r}) & (largest <= {limit!r})")
            builder.emit_line("is_done = tl.min(is_exact.to(tl.int32)) != 0")
            builder.emit_line("tl.debug_barrier()")  # orders these stores before the full path's

    def _emit_rows(self, output: Scalar, names: Names, is_fast: bool) -> None:
        builder, row_count = self._builder, self._tile.row_count
        names = builder.emit_nodes(find_per_input_terms([output], 2)[1], names)
        start = builder.emit_value("tl.full([], 0, tl.int32)")
        with builder.emit_block(f"while {start} < height"):
            row, mask = start, "is_inside"
            if row_count > 1:
                row = builder.emit_value(f"{start} + tl.arange(0, {row_count})[:, None]")
                mask = f"is_inside & ({row} < height)"
                row = builder.emit_value(f"tl.minimum({row}, height - 1)")
            lower = self._lower_fast if is_fast and self._is_float32 else None
            value = builder.emit_nodes([output], names | self._emit_fields(0, row), lower)[output]
            if self._fast_path:  # the paths may differ in the sign of a zero
                value += " + 0.0"
            builder.emit_line(f"tl.store(result + {row} * row_stride + lane, {value}, {mask})")
            builder.emit_line(f"{start} += {row_count}")

    def _lower_fast(self, node: Scalar, names: Names) -> str | None:
        if node.is_float64 or len(self._sources[node]) < 2:
            return None
        if node.op == Op.DIV:
            dividend, divisor = node.args
            self._emit_range_checks(dividend, names[dividend], "get_nonzero_magnitude")
            self._emit_range_checks(divisor, names[divisor], "tl.abs")
            return f"divide_unchecked({names[dividend]}, {names[divisor]})"
        if function := _match_extremum(node):
            # This is one instruction. With a NaN, the selection gives `otherwise`.
            then, otherwise = node.args[1:]
            policy = "NONE" if self._get_range(otherwise) else self._get_range(then) and "ALL"
            arguments = f"{names[then]}, {names[otherwise]}, tl.PropagateNan.{policy}"
            return f"tl.{function}({arguments})" if policy else None
        return None

    def _emit_range_checks(self, operand: Scalar, name: str, magnitude_function: str) -> None:
        """Track each limit on a division's operand that the guards do not already imply."""
        bounds, emit = self._get_range(operand), self._builder.emit_line
        if not bounds or bounds.low < 1 / MAX_DIVISION_MAGNITUDE:
            emit(f"smallest = tl.minimum(smallest, {magnitude_function}({name}))")
        if not bounds or max(map(abs, bounds)) > MAX_DIVISION_MAGNITUDE:
            emit(f"largest = tl.maximum(largest, tl.abs({name}))")
