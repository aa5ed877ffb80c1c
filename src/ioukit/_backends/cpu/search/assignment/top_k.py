"""Each row's k highest values, from blocks of the matrix."""

from functools import partial
from itertools import product

import numpy as np

from ioukit._backends.cpu import execution
from ioukit._backends.cpu.masks.tasks import run_ranges, split_evenly
from ioukit._backends.cpu.numba_internals import jit, jit_inline
from ioukit._backends.cpu.search.indexing import BLOCK_SIZE, WORK_BUDGET, estimate_pair_cost
from ioukit._backends.cpu.sorting import replace_worst
from ioukit._backends.pairwise import compute_block
from ioukit._backends.protocol import Query
from ioukit._graph.program import Program, cache_per_program
from ioukit._utils.switch import choose_size
from ioukit._utils.typing import Array

_CHUNK_SIZE = 64
"""How many values one vectorized test skips. It would not pay for a shorter row."""


def find_top_k(query: Query, a: Array, b: Array, k: int) -> tuple[Array, Array]:
    """Implement `Searcher.find_top_k`, with a heap for each row and the blocks in parallel."""
    (batch_size, row_count), column_count = a.shape[:2], b.shape[1]
    values = np.full((batch_size, row_count, k), -np.inf, a.dtype)
    indices = np.full(values.shape, -1)
    if not (values.size and column_count):
        return values, indices
    max_pair_count = WORK_BUDGET // estimate_pair_cost(query, a[0], b[0]) + 16
    block_size = choose_size(min(BLOCK_SIZE, max_pair_count), small=250)
    column_step = min(column_count, block_size)
    row_parts = split_evenly(row_count, column_step, block_size)
    batch_parts = split_evenly(batch_size, row_count * column_step, block_size)
    is_transposed = k == 1 and column_count <= _CHUNK_SIZE <= row_count
    if is_transposed:
        query = query._replace(program=_swap_inputs(query.program))

    def select_rows(start: int, rows: tuple[slice, slice]) -> None:
        first, second = a[rows], b[rows[0], start : start + column_step]
        if is_transposed:
            block = compute_block(execution, query, second, first)
            _update_maxima(block, start, values[rows], indices[rows])
            return
        block = compute_block(execution, query, first, second).reshape(-1, second.shape[1])
        # Views: a block has either one batch item or all rows.
        heaps = values[rows].reshape(-1, k), indices[rows].reshape(-1, k)
        _update_heaps(block, start, *heaps, start + column_step >= column_count)

    # Each task is one block, so that a worker thread stops soon after an interrupt.
    for start in range(0, column_count, column_step):
        run_ranges(partial(select_rows, start), list(product(batch_parts, row_parts)))
    return values, indices


@cache_per_program
def _swap_inputs(program: Program) -> Program:
    return program.retrace(lambda inputs, parameters: program(inputs[::-1], parameters))


@jit
def _update_maxima(block: Array, first_column: int, all_values: Array, all_indices: Array) -> None:
    """Update (B, N, 1) maxima with a transposed (B, M, N) block, so that short rows vectorize."""
    for batch in range(len(block)):
        values, indices = all_values[batch].reshape(-1), all_indices[batch].reshape(-1)
        for j in range(block.shape[1]):
            column = block[batch, j]
            for i in range(len(values)):
                is_better = column[i] > values[i]
                values[i] = column[i] if is_better else values[i]
                indices[i] = first_column + j if is_better else indices[i]


@jit_inline
def _skip_chunks(row: Array, start: int, worst: float) -> int:
    """Return the start of the first chunk that is partial or has a value above `worst`."""
    while start + _CHUNK_SIZE <= len(row):
        is_better = False
        for j in range(_CHUNK_SIZE):
            is_better |= row[np.uint64(start + j)] > worst
        if is_better:
            break
        start += _CHUNK_SIZE
    return start


@jit
def _update_heaps(
    block: Array, first_column: int, all_values: Array, all_indices: Array, is_last: bool
) -> None:
    """Add a block's columns to each row's heap. After the last block, sort the heaps."""
    k = all_values.shape[1]
    for i in range(len(block)):
        row, values, indices = block[i], all_values[i], all_indices[i]
        worst, start = values[0], 0
        while start < len(row):
            stop = min(start + _CHUNK_SIZE, len(row))
            for j in range(start, stop):
                value = row[np.uint64(j)]  # unsigned, or Numba tests the sign
                if value > worst:
                    replace_worst(values, indices, k, value, first_column + j)
                    worst = values[0]
            start = _skip_chunks(row, stop, worst)
        for size in range(k - 1 if is_last else 0, 0, -1):
            value, index = values[size], indices[size]
            values[size], indices[size] = values[0], indices[0]
            replace_worst(values, indices, size, value, index)
