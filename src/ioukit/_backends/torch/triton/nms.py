"""Greedy NMS in Triton, in rounds of `ROUND_SIZE` shapes by descending score.

A round compares its shapes with each other and with those kept so far, and then one block resolves
it. The number kept stays on the device, so rounds are queued without synchronizing. No block waits
for another, and memory is linear in the number of shapes.

A round's workspace has a column for each shape. Bit i of row w tells whether the round's shape
32 w + i would suppress it, and the next row whether a shape from an earlier round does. The last
row is scratch memory.
"""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from ioukit._backends.torch.triton import launch
from ioukit._backends.torch.triton.loop import Tile
from ioukit._backends.torch.triton.source import Kernel, KernelBuilder, launch_kernel
from ioukit._graph.program import Program, cache_per_program
from ioukit._utils.switch import choose_size

ROUND_SIZE = 1024
_WORD_BITS = 32
_MAX_SLICE_COUNT = 512
"""How many blocks share the kept shapes, for each strip of a round's shapes."""


def suppress_greedily(
    program: Program,
    parameters: Sequence[float],
    shapes: Tensor,
    order: Tensor,
    groups: Tensor | None,
    max_count: int,
    sorted_scores: Tensor | None = None,
    min_score: float = 0.0,
) -> Tensor:
    """Return the kept indices. `parameters` ends with the threshold, and `order` is not empty.

    With `sorted_scores`, `order` may include non-finite shapes and scores below `min_score`.
    """
    count, has_groups = order.shape[0], groups is not None
    round_size = choose_size(ROUND_SIZE, small=64)
    kept = order.new_empty(count + 1)  # the last element is the number kept
    workspace = order.new_empty((round_size // _WORD_BITS + 2) * round_size, dtype=torch.int32)
    labels = order if groups is None else groups
    scores = order if sorted_scores is None else sorted_scores
    common = shapes, order, kept, workspace, *shapes.stride(), count
    comparison = labels, labels.stride(0), *parameters
    _, column_count, warp_count = launch.choose_tile(program, False, True)
    tile = Tile(_WORD_BITS, column_count, warp_count)
    compare_round = _build_round_kernel(program, shapes.dtype, has_groups, tile, round_size)
    resolve = _build_resolve_kernel(0 if scores is order else program.field_counts[0], round_size)
    for index, start in enumerate(range(0, count, round_size)):
        size = min(count - start, round_size)
        block_count = -(-size // _WORD_BITS) * -(-size // column_count)
        launch_kernel(compare_round, block_count, warp_count, *common, start, size, *comparison)
        if start:
            tile = launch.choose_matrix_tile(program)
            kernel = _build_kept_kernel(program, shapes.dtype, has_groups, tile, round_size)
            slice_count = min(
                -(-start // (2 * tile.row_count)), choose_size(_MAX_SLICE_COUNT, small=3)
            )
            block_count = slice_count * -(-size // tile.column_count)
            launch_kernel(kernel, block_count, tile.warp_count, *common, start, size, *comparison)
        launch_kernel(resolve, 1, 16, *common, start, size, scores, min_score)
        # Reading the count synchronizes, which also bounds the work queued before an interrupt.
        is_due = index % 32 == 31 or (index in (3, 11) and max_count < count)
        if is_due and int(kept[count]) >= max_count:
            break
    return kept[: min(int(kept[count]), max_count)]


def _make_builder(dtype: torch.dtype) -> KernelBuilder:
    builder = KernelBuilder(dtype)
    builder.add_arguments("shapes order kept workspace", "stride field_stride count start size")
    return builder


class _Comparison:
    """Emits a kernel in which each block tests whether some shapes suppress a strip of a round."""

    def __init__(self, program: Program, dtype: torch.dtype, has_groups: bool, tile: Tile) -> None:
        self.builder = builder = _make_builder(dtype)
        self._program, self._has_groups = program, has_groups
        builder.add_arguments("groups", "group_stride")
        count = program.parameter_count
        *self._parameters, self._threshold = (
            builder.add_float(f"parameter{i}") for i in range(count + 1)
        )
        size = tile.column_count
        builder.emit_line(f"strip_count = ((size + {size - 1}) // {size}).to(tl.int32)")
        builder.emit_line(f"left = tl.program_id(0) % strip_count * {size}")
        builder.emit_line("part = tl.program_id(0) // strip_count")
        builder.emit_line(f"column = left + tl.arange(0, {size})[None, :]")
        self._columns = self._emit_shapes("order + start + tl.minimum(column, size - 1)")

    def _emit_shapes(self, index_address: str) -> tuple[list[str], str]:
        builder, width = self.builder, self._program.field_counts[0]
        index = builder.emit_value(f"tl.load({index_address})")
        group = f"tl.load(groups + {index} * group_stride)" if self._has_groups else "0"
        fields = builder.emit_record(f"shapes + {index} * stride", "field_stride", width)
        return fields, builder.emit_value(group)

    def emit_test(self, index_address: str) -> str:
        """Return whether the shapes with the indices at this address suppress each column."""
        (a, a_group), (b, b_group) = self._emit_shapes(index_address), self._columns
        ((value,),) = self.builder.emit_program(self._program, [a, b], self._parameters)
        same_group = f" & ({a_group} == {b_group})" if self._has_groups else ""
        return self.builder.emit_value(f"({value} > {self._threshold}){same_group}")


@cache_per_program
def _build_round_kernel(
    program: Program, dtype: torch.dtype, has_groups: bool, tile: Tile, round_size: int
) -> Kernel:
    """Each block fills one row of the workspace for a strip."""
    comparison = _Comparison(program, dtype, has_groups, tile)
    builder, emit = comparison.builder, comparison.builder.emit_line
    emit(f"words = tl.full([1, {tile.column_count}], 0, tl.int32)")
    flags = f"workspace + {round_size // _WORD_BITS * round_size} + column"
    emit(f"tl.store({flags}, words, column < tl.where(part == 0, size, 0))")
    with builder.emit_block(f"if part * {_WORD_BITS} < left + {tile.column_count}"):
        emit(f"bit = tl.arange(0, {_WORD_BITS})[:, None]")
        emit(f"row = part * {_WORD_BITS} + bit")
        suppresses = comparison.emit_test("order + start + tl.minimum(row, size - 1)")
        emit(f"bits = ({suppresses} & (row < column)).to(tl.int32) << bit")
        emit("words += tl.sum(bits, 0, keep_dims=True)")
    emit(f"tl.store(workspace + part * {round_size} + column, words, column < size)")
    return builder.load_kernel()


@cache_per_program
def _build_kept_kernel(
    program: Program, dtype: torch.dtype, has_groups: bool, tile: Tile, round_size: int
) -> Kernel:
    """Each block compares a strip with a slice of the kept shapes. All that store write 1."""
    comparison = _Comparison(program, dtype, has_groups, tile)
    builder, emit = comparison.builder, comparison.builder.emit_line
    emit("kept_count = tl.load(kept + count).to(tl.int32)")
    emit(f"is_suppressed = tl.full([{tile.row_count}, {tile.column_count}], 0, tl.int32)")
    emit(f"top = part * {tile.row_count}")
    with builder.emit_block("while top < kept_count"):
        rows = f"tl.minimum(top + tl.arange(0, {tile.row_count})[:, None], kept_count - 1)"
        suppresses = comparison.emit_test("kept + " + (rows if tile.row_count > 1 else "top"))
        emit(f"is_suppressed |= {suppresses}.to(tl.int32)")
        emit(f"top += tl.num_programs(0) // strip_count * {tile.row_count}")
    emit("flags = tl.max(is_suppressed, 0, keep_dims=True)")
    address = f"workspace + {round_size // _WORD_BITS * round_size} + column"
    emit(f"tl.store({address}, flags, (flags != 0) & (column < size))")
    return builder.load_kernel()


@cache
def _build_resolve_kernel(checked_field_count: int, round_size: int) -> Kernel:
    """Cluster-NMS's iteration on the bit matrix, whose fixed point is the greedy result."""
    builder, word_count = _make_builder(torch.float64), round_size // _WORD_BITS
    emit = builder.emit_line
    builder.add_pointer("scores")
    min_score = builder.add_float("min_score")
    emit(f"column, word = tl.arange(0, {round_size})[None, :], tl.arange(0, {word_count})[:, None]")
    emit(f"bit = tl.arange(0, {_WORD_BITS})[None, :]")
    emit("index = tl.load(order + start + column, column < size, 0)")
    emit(f"is_filled = (column < size) & (word * {_WORD_BITS} <= column)")
    emit(f"suppressors = tl.load(workspace + word * {round_size} + column, is_filled, 0)")
    emit(
        f"is_valid = tl.load(workspace + {word_count * round_size} + column, column < size, 1) == 0"
    )
    if checked_field_count:
        emit("score = tl.load(scores + start + column, column < size, 0)")
        emit(f"is_valid &= score >= {min_score}.to(score.dtype)")
        address = "shapes + index * stride"
        for field in builder.emit_record(address, "field_stride", checked_field_count):
            emit(f"is_valid &= tl.abs({field}) < float('inf')")
    emit("is_kept, has_changed = is_valid.to(tl.int32), tl.full([], 1, tl.int32)")
    with builder.emit_block("while has_changed != 0"):
        bits = f"tl.reshape(is_kept, [{word_count}, {_WORD_BITS}]) << bit"
        # Through memory: Triton would otherwise spread each column of the matrix over all warps.
        address = f"workspace + {(word_count + 1) * round_size} + word"
        emit(f"tl.store({address}, tl.sum({bits}, 1, keep_dims=True))")
        emit("tl.debug_barrier()")
        emit(f"conflicts = (suppressors & tl.load({address})) != 0")
        emit("is_free = tl.max(conflicts.to(tl.int32), 0, keep_dims=True) == 0")
        emit("updated = (is_valid & is_free).to(tl.int32)")
        emit("is_kept, has_changed = updated, tl.max(updated ^ is_kept)")
    emit("kept_count = tl.load(kept + count, start > 0, 0)")
    emit("tl.store(kept + kept_count + tl.cumsum(is_kept, 1) - 1, index, is_kept != 0)")
    emit("tl.debug_barrier()")  # every thread reads the count before one replaces it
    emit("tl.store(kept + count, kept_count + tl.sum(is_kept))")
    return builder.load_kernel()
