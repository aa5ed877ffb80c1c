"""Bitmaps packed into 64-bit words, and intersected by population count."""

from functools import reduce
from math import prod
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import boolean, int64
from numba.extending import intrinsic

from ioukit._backends.cpu.masks.run_lengths import INDEX_SHIFT
from ioukit._backends.cpu.masks.tasks import run_ranges, split_evenly
from ioukit._backends.cpu.numba_internals import jit, jit_inline, trailing_zeros
from ioukit._utils.typing import Array

_PIXELS_PER_TASK = 1 << 22
_COPIED_PIXELS_PER_TASK = 1 << 19
_WORDS_PER_TASK = 1 << 23
_MAX_SPARSE_WORDS = 16
"""With more common nonzero words than this in a block of 64, a vector loop is faster."""


class PackedMasks(NamedTuple):
    """N masks, each flattened."""

    words: Array
    """(N, 64 * blocks) int64. A block without foreground may be uninitialized."""
    occupancy: Array
    """(N, blocks) int64, with a set bit for each nonzero word."""
    areas: Array

    def intersect(self, other: "PackedMasks", rows: Array, columns: Array) -> Array:
        """Count the common pixels of each self[rows[k]] and other[columns[k]]."""
        counts = np.empty(len(rows))

        def run_task(part: slice) -> None:
            _intersect_words(*self[:2], *other[:2], rows[part], columns[part], counts[part])

        run_ranges(run_task, split_evenly(len(rows), self.words.shape[1], _WORDS_PER_TASK))
        return counts

    def find_boundaries(self, height: int, width: int) -> Array:
        """Return the sorted keys of the column-major positions where a value changes."""
        arguments = self.words, self.occupancy, height, width
        keys = np.empty(_list_column_runs(*arguments, np.empty(0, np.int64)), np.int64)
        _list_column_runs(*arguments, keys)
        keys.sort()
        # A run that continues in the next column ends and starts at the same position.
        repeats = np.flatnonzero(keys[1:] == keys[:-1])
        return np.delete(keys, np.concatenate([repeats, repeats + 1])) if len(repeats) else keys


def pack_masks(masks: Array) -> PackedMasks:
    """Pack Boolean or integer masks of shape (..., H, W), in which nonzero is foreground."""
    batch_shape, pixel_count = masks.shape[:-2], masks.shape[-2] * masks.shape[-1]
    count, block_count = prod(batch_shape), pixel_count // 4096 + 1
    packed = PackedMasks(
        np.empty((count, 64 * block_count), np.int64),
        np.empty((count, block_count), np.int64),
        np.empty(count),
    )
    needs_copy = not masks.flags.c_contiguous or masks.itemsize > 1
    if not needs_copy or not batch_shape:
        masks = masks.reshape(count, *masks.shape[-2:])

    def run_task(part: slice) -> None:
        # A reshape of strided batch axes would copy the whole input.
        indices = part if masks.ndim == 3 else np.unravel_index(range(count)[part], batch_shape)
        chunk = np.not_equal(masks[indices], False, order="C") if needs_copy else masks[indices]
        pixels = chunk.reshape(len(chunk), pixel_count).view(np.uint8)
        pixels.flags.writeable = False  # so that one specialization serves read-only inputs too
        _pack_pixels(pixels, *(x[part] for x in packed))

    budget = _COPIED_PIXELS_PER_TASK if needs_copy else _PIXELS_PER_TASK
    run_ranges(run_task, split_evenly(count, pixel_count, budget))
    return packed


def _type_load_word(context: Any, address: Any) -> Any:
    """One bit for each of the 64 bytes at `address`. On x86 it is a compare and a movemask."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(ir.IntType(8), 64)
        pixels = builder.load(builder.inttoptr(arguments[0], vector.as_pointer()), align=1)
        return builder.bitcast(builder.icmp_unsigned("!=", pixels, vector(None)), ir.IntType(64))

    return int64(int64), emit


def _type_test_block(context: Any, address: Any) -> Any:
    """Whether any of the 4096 bytes at `address` is nonzero."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(ir.IntType(64), 8)
        start = builder.inttoptr(arguments[0], vector.as_pointer())
        loads = (builder.load(builder.gep(start, [ir.IntType(64)(k)]), align=1) for k in range(64))
        union = builder.bitcast(reduce(builder.or_, loads), ir.IntType(512))
        return builder.icmp_unsigned("!=", union, union.type(0))

    return boolean(int64), emit


def _type_count_bits(context: Any, word: Any) -> Any:
    return int64(int64), lambda context, builder, signature, arguments: builder.ctpop(arguments[0])


_load_word, _count_bits = intrinsic(_type_load_word), intrinsic(_type_count_bits)
_test_block = intrinsic(_type_test_block)


@jit
def _pack_pixels(pixels: Array, words: Array, occupancy: Array, areas: Array) -> None:
    pixel_count = pixels.shape[1]
    full_count = pixel_count // 64
    for i in range(len(pixels)):
        address, area = np.int64(pixels.ctypes.data) + i * pixel_count, 0
        for block in range(occupancy.shape[1]):
            occupied, word_count = 0, min(64, full_count - 64 * block)
            if word_count == 64 and not _test_block(address + 4096 * block):
                word_count = 0
            for bit in range(word_count):
                word = _load_word(address + 64 * (64 * block + bit))
                words[i, 64 * block + bit] = word
                area += _count_bits(word)
                occupied |= int(word != 0) << bit
            occupancy[i, block] = occupied
        for k in range(full_count, words.shape[1]):
            words[i, k] = 0
        for bit in range(pixel_count % 64):
            if pixels[i, 64 * full_count + bit]:
                words[i, full_count] |= 1 << bit
                occupancy[i, full_count // 64] |= 1 << (full_count % 64)
                area += 1
        areas[i] = area


@jit
def _intersect_words(
    a_words: Array,
    a_occupancy: Array,
    b_words: Array,
    b_occupancy: Array,
    rows: Array,
    columns: Array,
    counts: Array,
) -> None:
    for pair in range(len(rows)):
        i, j, count = rows[pair], columns[pair], 0
        for block in range(a_occupancy.shape[1]):
            common = a_occupancy[i, block] & b_occupancy[j, block]
            if common == 0:
                continue
            if _count_bits(common) > _MAX_SPARSE_WORDS:
                for bit in range(64):
                    k = np.uintp(64 * block + bit)  # unsigned: no wraparound, so it vectorizes
                    count += _count_bits(a_words[i, k] & b_words[j, k])
                continue
            while common:
                k = np.uintp(64 * block + trailing_zeros(common))
                count += _count_bits(a_words[i, k] & b_words[j, k])
                common &= common - 1
        counts[pair] = count


@jit_inline
def _get_word(words: Array, occupancy: Array, index: int) -> int:
    is_stored = 0 <= index < len(words) and (occupancy[index >> 6] >> (index & 63)) & 1
    return int(words[np.uintp(index)]) if is_stored else 0


@jit_inline
def _find_changes(words: Array, occupancy: Array, index: int, width: int) -> int:
    """The bits of a word that differ from those one row above. Outside the mask, all are 0."""
    above, shift = (64 * index - width) >> 6, -width & 63
    low, high = _get_word(words, occupancy, above), _get_word(words, occupancy, above + 1)
    shifted = np.int64(np.uint64(low) >> np.uint64(shift)) | (high << 1 << (63 - shift))
    return int(_get_word(words, occupancy, index) ^ shifted)


@jit
def _list_column_runs(words: Array, occupancy: Array, height: int, width: int, keys: Array) -> int:
    """Count the starts and ends of the runs in each column, and fill `keys` unless it is empty."""
    count = 0
    for i in range(len(words)):
        mask_words, blocks, start, stop = words[i], occupancy[i], 0, 0
        for block in range(len(blocks)):
            if blocks[block]:
                start, stop = start if stop else 64 * block, 64 * block + 65 + (width >> 6)
        for index in range(start, stop):
            changes = _find_changes(mask_words, blocks, index, width)
            if not len(keys):
                count += _count_bits(changes)
                continue
            while changes:
                position = np.uint64(64 * index + trailing_zeros(changes))
                row, column = divmod(position, np.uint64(width))
                keys[count] = (i << INDEX_SHIFT) + np.int64(column) * height + np.int64(row)
                changes, count = changes & (changes - 1), count + 1
    return count
