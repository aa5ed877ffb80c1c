"""A sort of keys and indices packed into 64 bits, which beats a stable argsort, and a heap."""

import math

import numpy as np

from ioukit._backends.cpu.numba_internals import jit, jit_inline
from ioukit._utils.typing import Array


@jit_inline
def pack_sort_key(
    bucket: int, bucket_bits: int, x: float, index: int, index_bits: int
) -> np.uint64:
    """A key that sorts by `bucket`, then by as many leading bits of `x` as fit, then by `index`."""
    raw = np.float64(x + 0.0).view(np.int64)
    ordered = np.uint64(raw ^ (raw >> 63 | -(1 << 62) * 2))
    key = ordered >> np.uint64(bucket_bits + index_bits) << np.uint64(index_bits) | np.uint64(index)
    return np.uint64(key | np.uint64(bucket) << np.uint64(63 - bucket_bits) << np.uint64(1))


@jit
def _fill_score_keys(
    scores: Array, min_score: float, index_bits: int, rows: Array, keys: Array
) -> int:
    fields, non_finite_count = rows.reshape(-1), 0
    for k in range(len(fields)):
        non_finite_count += not np.isfinite(fields[k])
    count = 0
    for i, score in enumerate(scores):
        keys[count] = pack_sort_key(0, 0, -score, i, index_bits)
        count += score >= min_score and (not non_finite_count or np.isfinite(rows[i]).all())
    return count


def argsort_descending(
    scores: Array, min_score: float = -math.inf, rows: Array | None = None
) -> Array:
    """Stable argsort of float scores in descending order.

    It omits NaN scores, scores below `min_score`, and indices whose row in `rows` is not finite.
    """
    scores = np.ascontiguousarray(scores)
    rows = np.empty((0, 0), scores.dtype) if rows is None else np.ascontiguousarray(rows)
    index_bits, keys = len(scores).bit_length(), np.empty(len(scores), np.uint64)
    keys = keys[: _fill_score_keys(scores, min_score, index_bits, rows, keys)]
    keys.sort()
    order: Array = keys.view(np.int64) & ((1 << index_bits) - 1)
    if scores.itemsize > 4:  # the keys lack their last bits, so `order` is only nearly sorted
        order = order[np.argsort(-scores[order], kind="stable")]
    return order


@jit_inline
def _is_worse(value: float, index: int, other_value: float, other_index: int) -> bool:
    return value < other_value or (value == other_value and index > other_index)


@jit_inline
def replace_worst(values: Array, indices: Array, size: int, value: float, index: int) -> None:
    """Replace the root of a binary heap. The root has the lowest value, at its highest index."""
    parent, child = 0, 1
    while child < size:
        right = min(child + 1, size - 1)
        if _is_worse(values[right], indices[right], values[child], indices[child]):
            child = right
        if not _is_worse(values[child], indices[child], value, index):
            break
        values[parent], indices[parent] = values[child], indices[child]
        parent, child = child, 2 * child + 1
    values[parent], indices[parent] = value, index
