"""Each row's k highest values, from blocks of the matrix."""

from functools import partial
from itertools import product

import numpy as np

from ioukit._backends.cpu import execution, thread_pool
from ioukit._backends.cpu.numba_internals import jit, jit_inline
from ioukit._backends.cpu.search.indexing import BLOCK_SIZE, WORK_BUDGET, estimate_pair_cost
from ioukit._backends.pairwise import compute_pairwise
from ioukit._backends.protocol import Query
from ioukit._utils.typing import Array


def find_top_k(query: Query, a: Array, b: Array, k: int) -> tuple[Array, Array]:
    (batch_size, row_count), column_count = a.shape[:2], b.shape[1]
    values = np.full((batch_size, row_count, k), -np.inf, a.dtype)
    indices = np.full(values.shape, -1)
    if not (values.size and column_count):
        return values, indices
    block_size = min(BLOCK_SIZE, WORK_BUDGET // estimate_pair_cost(query, a[0], b[0]) + 16)
    column_step = min(column_count, block_size)
    row_step = min(row_count, block_size // column_step)
    batch_step = block_size // (row_step * column_step)

    def select_rows(batch: int, row: int) -> None:
        batches = slice(batch, batch + batch_step)
        rows = batches, slice(row, row + row_step)
        # Views: a block has either one batch item or all rows.
        heaps = values[rows].reshape(-1, k), indices[rows].reshape(-1, k)
        for start in range(0, column_count, column_step):
            first, second = a[rows], b[batches, start : start + column_step]
            shape = *first.shape[:2], second.shape[1]
            block = compute_pairwise(
                execution,
                query.program,
                first,
                second,
                query.parameters,
                None,
                partial(tuple, shape),
            )
            is_last = start + column_step >= column_count
            _update_heaps(block.reshape(-1, shape[2]), start, *heaps, is_last)

    starts = product(range(0, batch_size, batch_step), range(0, row_count, row_step))
    thread_pool.run_parallel([partial(select_rows, *start) for start in starts])
    return values, indices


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


@jit
def _update_heaps(
    block: Array, first_column: int, all_values: Array, all_indices: Array, is_last: bool
) -> None:
    """Add a block's columns to each row's heap. After the last block, sort the heaps."""
    k = all_values.shape[1]
    for i in range(len(block)):
        row, values, indices = block[i], all_values[i], all_indices[i]
        worst = values[0]
        for j in range(len(row)):
            if row[j] > worst:
                replace_worst(values, indices, k, row[j], first_column + j)
                worst = values[0]
        for size in range(k - 1 if is_last else 0, 0, -1):
            value, index = values[size], indices[size]
            values[size], indices[size] = values[0], indices[0]
            replace_worst(values, indices, size, value, index)
