"""The call plan of `.best`. Importing this module imports Numba."""

from typing import Any

import numpy as np

from ioukit._backends.cpu.numba_internals import jit
from ioukit._backends.protocol import Plan
from ioukit._utils.typing import Array

_MAX_PLANNED_ROWS = 2048
"""More rows in a small matrix are short, and the search is then faster than `np.argmax`."""


def find_best_in_matrix(compute_matrix: Plan, a: Array, b: Any) -> tuple[Array, Array] | None:
    """Return each row's maximum and its column, or None if the call needs the search."""
    matrix = compute_matrix(a, b) if a.shape[-2] <= _MAX_PLANNED_ROWS else None
    if matrix is None or not matrix.size:
        return None
    indices = matrix.argmax(-1)
    values = np.empty(indices.shape, matrix.dtype)
    return (values, indices) if _gather_maxima(matrix, indices, values) else None


@jit
def _gather_maxima(matrix: Array, indices: Array, values: Array) -> bool:
    """Fill `values`, and return whether none is NaN or -inf, which a search would skip."""
    is_valid = True
    for i in range(values.size):
        values.flat[i] = matrix.flat[i * matrix.shape[-1] + indices.flat[i]]
        is_valid &= values.flat[i] > -np.inf
    return is_valid
