"""The general Triton loop: a program over arrays that broadcast, with one tile per block."""

from typing import NamedTuple

import torch

from ioukit._backends.torch.triton.source import Kernel, KernelBuilder
from ioukit._graph.program import Program, cache_per_program

Axes = tuple[bool, ...]
"""Whether an array varies along each of the loop's axes. The last two are a tile's."""


class Tile(NamedTuple):
    row_count: int
    column_count: int
    warp_count: int


@cache_per_program
def build_kernel(
    program: Program, dtype: torch.dtype, arrays: tuple[Axes, ...], tile: Tile
) -> Kernel:
    """Build a kernel of the inputs and outputs, the axes' lengths, strides, and parameters.

    Outputs are new contiguous tensors, and their strides count elements, not fields.
    Along an axis where an output does not vary, it has one element for each tile's sum. Atomic adds
    would need less memory, but their order, and so the result, changes from run to run.
    """
    builder, axis_count = KernelBuilder(dtype), len(arrays[0])
    first_output, tiled = len(program.input_field_counts), {axis_count - 2: 0, axis_count - 1: 1}
    pointers = [builder.add_pointer(f"array{i}", i >= first_output) for i in range(len(arrays))]
    lengths = [builder.add_integer(f"length{axis}") for axis in range(axis_count)]
    builder.emit_line("block = tl.program_id(0)")
    for axis in reversed(range(axis_count)):
        size = tile[tiled[axis]] if axis in tiled else 1
        tile_count = f"(({lengths[axis]} + {size - 1}) // {size}).to(tl.int32)"
        builder.emit_line(f"tile{axis}, block = block % {tile_count}, block // {tile_count}")
        lanes = "[:, None]" if tiled.get(axis) == 0 else "[None, :]"
        builder.emit_line(
            f"index{axis} = tile{axis}.to(tl.int64) * {size} + tl.arange(0, {size}){lanes}"
        )
        builder.emit_line(f"mask{axis} = index{axis} < {lengths[axis]}")

    def emit_address(i: int) -> tuple[str, str]:
        """The address of an array's first field, and the mask of valid lanes."""
        terms = [pointers[i], "tl.full([1, 1], 0, tl.int64)"]
        for axis, varies in enumerate(arrays[i]):
            stride = builder.add_integer(f"stride{i}_{axis}")
            if i >= first_output:  # constant factors tell Triton the contiguity and alignment
                width = program.field_counts[i]
                stride = str(width) if axis == axis_count - 1 else f"({stride} * {width})"
            if varies or i >= first_output:
                terms.append(f"{'index' if varies else 'tile'}{axis} * {stride}")
        builder.add_integer(f"field_stride{i}")
        mask = " & ".join(f"mask{axis}" for axis in tiled if arrays[i][axis])
        return builder.emit_value(" + ".join(terms)), mask

    accesses = [emit_address(i) for i in range(len(arrays))]
    inputs = [
        builder.emit_record(address, f"field_stride{i}", program.field_counts[i], mask)
        for i, (address, mask) in enumerate(accesses[:first_output])
    ]
    parameters = [builder.add_float(f"parameter{i}") for i in range(program.parameter_count)]
    for i, values in enumerate(builder.emit_program(program, inputs, parameters), first_output):
        address, mask = accesses[i]
        if len(values) in (4, 8) and all(arrays[i]):
            _emit_vector_store(builder, address, values, mask, tile)
            continue
        for field, value in enumerate(values):
            if summed := [block_axis for axis, block_axis in tiled.items() if not arrays[i][axis]]:
                value = f"tl.where(mask{axis_count - 2} & mask{axis_count - 1}, {value}, 0.0)"
            for block_axis in summed:
                value = f"tl.sum({value}, {block_axis}, keep_dims=True)"
            builder.emit_line(f"tl.store({address} + {field}, {value}, {mask or None})")
    return builder.load_kernel()


def _emit_vector_store(
    builder: KernelBuilder, address: str, fields: list[str], mask: str, tile: Tile
) -> None:
    """Store 2^n fields at once. Separate stores would each write only part of every sector."""
    shape, count = f"{tile.row_count}, {tile.column_count}", len(fields)

    def join_fields(fields: list[str]) -> str:
        if len(fields) == 1:
            return f"tl.broadcast_to({fields[0]}, [{shape}])"
        return f"tl.join({join_fields(fields[::2])}, {join_fields(fields[1::2])})"

    records = f"tl.reshape({join_fields(fields)}, [{shape}, {count}])"
    addresses = f"({address})[:, :, None] + tl.arange(0, {count})[None, None, :]"
    builder.emit_line(f"tl.store({addresses}, {records}, ({mask})[:, :, None])")
