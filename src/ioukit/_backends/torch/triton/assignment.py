"""The Triton kernels for top-k selection and Hungarian matching. Nothing here synchronizes."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ioukit._backends.protocol import MAX_COST
from ioukit._backends.torch.job import PairGrid
from ioukit._backends.torch.triton.source import KernelBuilder, launch_kernel
from ioukit._graph.program import Program, cache_per_program

NARROW_TILE, WIDE_TILE = 32, 256
"""The columns that a block evaluates at once. Short rows take one warp, and others four."""
MIN_SOLVER_SIZE = 128


class _RowLoop(NamedTuple):
    """All that determines the loop over one row of a `PairGrid`, apart from its program."""

    dtype: torch.dtype
    has_labels: bool
    has_row_mask: bool
    has_column_mask: bool
    field: int
    tile: int


def _round_up_to_power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def compute_rows(grid: PairGrid) -> Tensor:
    """Return the grid's values. Rows outside `row_mask` are neither computed nor initialized."""
    values, loop = grid.operands[0].new_empty(grid.shape), _describe_loop(grid)
    _launch_rows(_build_values_kernel(grid.program, loop), grid, loop, [values])
    return values


def select_top_k(grid: PairGrid, k: int) -> tuple[Tensor, Tensor]:
    values, loop = grid.operands[0].new_empty((*grid.shape[:2], k)), _describe_loop(grid)
    indices = torch.empty_like(values, dtype=torch.int64)
    kernel = _build_top_k_kernel(grid.program, loop, max(_round_up_to_power_of_two(k), 16))
    _launch_rows(kernel, grid, loop, [values, indices, k])
    return values, indices


def _describe_loop(grid: PairGrid) -> _RowLoop:
    return _RowLoop(
        grid.operands[0].dtype,
        grid.labels is not None,
        grid.row_mask is not None,
        grid.column_mask is not None,
        grid.field,
        NARROW_TILE if grid.shape[2] <= 4 * NARROW_TILE else WIDE_TILE,
    )


def _launch_rows(kernel: Any, grid: PairGrid, loop: _RowLoop, outputs: Sequence[Any]) -> None:
    """Launch one block for each row. Every array is passed with four strides."""
    arrays = list(grid.operands)
    if grid.labels is not None:
        arrays.append(grid.labels[..., None])
    if grid.row_mask is not None:
        arrays.append(grid.row_mask.view(torch.uint8)[:, :, None, None])
    if grid.column_mask is not None:
        arrays.append(grid.column_mask.view(torch.uint8)[:, None, :, None])
    arguments = [x for array in arrays for x in (array, *array.expand(*grid.shape, -1).stride())]
    batch_size, row_count, column_count = grid.shape
    warp_count = 1 if loop.tile == NARROW_TILE else 4
    arguments = [*outputs, row_count, column_count, *arguments, *grid.parameters]
    launch_kernel(kernel, batch_size * row_count, warp_count, *arguments)


def _open_row_loop(builder: KernelBuilder, program: Program, loop: _RowLoop) -> str:
    """Open the loop over the tiles of this block's row, and return the name of a tile's values.

    It defines `block`, `column` and the mask `is_active`. The caller decrements `builder.indent`.
    """
    builder.add_arguments(integers="row_count column_count")
    builder.emit_line("block = tl.program_id(0).to(tl.int64)")
    builder.emit_line("batch, row = block // row_count, block % row_count")
    operands = [f"operand{i}" for i in range(len(program.input_field_counts))]
    optional = {
        "labels": loop.has_labels,
        "row_mask": loop.has_row_mask,
        "column_mask": loop.has_column_mask,
    }
    for name in *operands, *filter(optional.get, optional):
        builder.add_pointer(name)
        strides = [builder.add_integer(f"{name}_stride{axis}") for axis in range(4)]
        builder.emit_line(f"{name} += batch * {strides[0]} + row * {strides[1]}")
    parameters = [builder.add_float(f"parameter{i}") for i in range(program.parameter_count)]
    builder.emit_line("start = tl.full([], 0, tl.int64)")
    if loop.has_row_mask:
        builder.emit_line("start = tl.where(tl.load(row_mask) != 0, start, column_count)")
    builder.emit_line("while start < column_count:")
    builder.indent += 1
    builder.emit_line(f"column = start + tl.arange(0, {loop.tile})[None, :]")
    builder.emit_line(f"start += {loop.tile}")
    builder.emit_line("is_active = column < column_count")

    def emit_load(name: str, field: int | str = 0) -> str:
        address = f"{name} + column * {name}_stride2 + {field} * {name}_stride3"
        return builder.emit_value(f"tl.load({address}, is_active, 0)")

    if loop.has_column_mask:
        builder.emit_line(f"is_active &= {emit_load('column_mask')} != 0")
    fields: list[Sequence[int | str]] = [range(width) for width in program.input_field_counts]
    if loop.has_labels:
        fields[-1] = [emit_load("labels")]
    inputs = [[emit_load(name, x) for x in xs] for name, xs in zip(operands, fields, strict=True)]
    return builder.emit_program(program, inputs, parameters)[0][loop.field]


@cache_per_program
def _build_values_kernel(program: Program, loop: _RowLoop) -> Any:
    builder = KernelBuilder(loop.dtype)
    builder.add_pointer("values")
    value = _open_row_loop(builder, program, loop)
    builder.emit_line(f"tl.store(values + block * column_count + column, {value}, is_active)")
    return builder.load_kernel()


@cache_per_program
def _build_top_k_kernel(program: Program, loop: _RowLoop, capacity: int) -> Any:
    """The k best so far are a sorted vector. A tile inserts its maximum while that is better."""
    builder = KernelBuilder(loop.dtype)
    builder.add_arguments("values indices", "k")
    builder.emit_line(f"""
slot = tl.arange(0, {capacity})
top_values = tl.full([{capacity}], float('-inf'), {builder.float_type})
top_indices = tl.full([{capacity}], -1, tl.int64)
worst = tl.max(top_values)
""")
    value = _open_row_loop(builder, program, loop)
    builder.emit_line(f"""
pending = tl.where(is_active & ({value} > worst), {value}, float('-inf'))
best = tl.max(pending)
while best > worst:
    best_column = tl.min(tl.where(pending == best, column, column_count))
    rank = tl.sum((top_values >= best).to(tl.int32))
    source = slot - (slot > rank).to(tl.int32)
    top_values = tl.where(slot == rank, best, tl.gather(top_values, source, 0))
    top_indices = tl.where(slot == rank, best_column, tl.gather(top_indices, source, 0))
    worst = tl.max(tl.where(slot == k - 1, top_values, float('-inf')))
    pending = tl.where(column == best_column, float('-inf'), pending)
    best = tl.max(pending)
""")
    builder.indent -= 1
    builder.emit_line("tl.store(values + block * k + slot, top_values, slot < k)")
    builder.emit_line("tl.store(indices + block * k + slot, top_indices, slot < k)")
    return builder.load_kernel()


def solve_problems(costs: Tensor, valid: Tensor) -> Tensor:
    """Return each row's column or -1, for contiguous (problems, rows, columns) costs."""
    problem_count, height, width = costs.shape
    result = torch.full((problem_count, height), -1, device=costs.device)
    size = max(_round_up_to_power_of_two(max(height, width)), MIN_SOLVER_SIZE)
    # Each step has several reductions, which are cheapest within one warp.
    warp_count = min(max(size // 512, 1), 16)
    arguments = costs, valid.contiguous().view(torch.uint8), result, height, width
    launch_kernel(_build_solver_kernel(size), problem_count, warp_count, *arguments)
    return result


@cache
def _build_solver_kernel(size: int) -> Any:
    """One block solves one problem, by shortest augmenting paths (Jonker-Volgenant).

    A matched row's dual variable is implicit: its cost minus its column's dual.
    """
    builder = KernelBuilder(torch.float64)
    builder.add_arguments("costs valid result", "height width")
    builder.emit_line(_SOLVER_SOURCE.format(size=size, max_cost=MAX_COST))
    return builder.load_kernel()


_SOLVER_SOURCE = """
problem, lane = tl.program_id(0).to(tl.int64), tl.arange(0, {size})
costs += problem * height * width
result += problem * height
is_valid = tl.load(valid + problem * height + lane, lane < height, 0) != 0
valid_count = tl.sum(is_valid.to(tl.int32))
max_cost = tl.full([], {max_cost}, tl.float64)

# The shorter axis provides the rows.
is_transposed = valid_count > width
is_row = tl.where(is_transposed, lane < width, is_valid)
is_column = tl.where(is_transposed, is_valid, lane < width)
row_stride = tl.where(is_transposed, 1, width)
column_offsets = lane * tl.where(is_transposed, width, 1)
first_row = tl.min(tl.where(is_row, lane, {size}))

# The penalty replaces non-finite costs.
magnitudes, new_row = tl.full([{size}], 0, tl.float64), first_row
while new_row < {size}:
    cost = tl.load(costs + new_row * row_stride + column_offsets, is_column, 0).to(tl.float64)
    magnitudes = tl.maximum(magnitudes, tl.where(tl.abs(cost) < max_cost, tl.abs(cost), 0.0))
    new_row = tl.min(tl.where(is_row & (lane > new_row), lane, {size}))
penalty = 2 * (tl.minimum(valid_count, width) + 1).to(tl.float64) * tl.max(magnitudes) + 1

duals, matched_rows = tl.full([{size}], 0, tl.float64), tl.full([{size}], -1, tl.int32)
new_row = first_row
while new_row < {size}:
    # Dijkstra's algorithm, from the new row to a free column.
    distances = tl.full([{size}], float('inf'), tl.float64)
    predecessors, is_open = tl.full([{size}], -1, tl.int32), is_column
    row, column, shortest = new_row, tl.full([], -1, tl.int32), tl.full([], 0, tl.float64)
    while row >= 0:
        cost = tl.load(costs + row * row_stride + column_offsets, is_column, 0).to(tl.float64)
        cost = tl.where(tl.abs(cost) < max_cost, cost, penalty)
        base = shortest - tl.sum(tl.where(lane == column, cost - duals, 0.0))
        is_shorter = is_open & (base + cost - duals < distances)
        distances = tl.where(is_shorter, base + cost - duals, distances)
        predecessors = tl.where(is_shorter, column, predecessors)
        shortest = tl.min(tl.where(is_open, distances, float('inf')))
        # One reduction selects a free column first, then the lowest, and also yields its row.
        key = ((matched_rows >= 0).to(tl.int32) * {size} + lane) * (2 * {size}) + matched_rows + 1
        best_key = tl.min(tl.where(is_open & (distances == shortest), key, 4 * {size} * {size}))
        column, row = best_key // (2 * {size}) % {size}, best_key % (2 * {size}) - 1
        is_open &= lane != column
    duals = tl.where(is_column & ~is_open, duals + (distances - shortest), duals)
    while column >= 0:
        previous = tl.sum(tl.where(lane == column, predecessors, 0))
        previous_row = tl.sum(tl.where(lane == previous, matched_rows, 0))
        path_row = tl.where(previous >= 0, previous_row, new_row)
        matched_rows = tl.where(lane == column, path_row, matched_rows)
        column = previous
    new_row = tl.min(tl.where(is_row & (lane > new_row), lane, {size}))
targets = tl.where(is_transposed, lane, matched_rows)
matches = tl.where(is_transposed, matched_rows, lane)
tl.store(result + targets, matches.to(tl.int64), matched_rows >= 0)
"""
