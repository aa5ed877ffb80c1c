"""Each box's best class, read in place from scores in any layout."""

import numpy as np

from ioukit._backends.cpu.numba_internals import jit, jit_inline
from ioukit._utils.typing import Array

_BLOCK_SIZE = 2**16


def find_best_classes(scores: Array) -> tuple[Array, Array]:
    """Implement `Searcher.find_best_classes`."""
    if scores.flags.f_contiguous and not scores.flags.c_contiguous:
        maxima = np.empty(len(scores), scores.dtype)
        classes = np.empty(len(scores), f"i{scores.itemsize}")  # equal widths vectorize best
        _reduce_columns(scores.T, maxima, classes)
        return maxima, classes
    classes = scores.argmax(1) if scores.flags.c_contiguous else _find_strided_argmax(scores)
    return scores[np.arange(len(scores)), classes], classes


def _find_strided_argmax(scores: Array) -> Array:
    """`np.argmax` copies an array that is not contiguous, so it gets blocks that stay in cache."""
    blocks = np.array_split(scores, scores.size // _BLOCK_SIZE + 1)
    return np.concatenate([block.argmax(1) for block in blocks])


@jit
def _reduce_columns(scores: Array, maxima: Array, classes: Array) -> None:
    """Each column's maximum and its first row, in one pass over contiguous (C, N) `scores`."""
    last, index_type = len(scores) - 1, classes.dtype.type
    maxima.fill(-np.inf)
    classes.fill(0)
    # Four rows at a time, for fewer stores. A repeated last row changes nothing.
    for row in range(0, len(scores), 4):
        a, b = scores[row], scores[min(row + 1, last)]
        c, d = scores[min(row + 2, last)], scores[min(row + 3, last)]
        for i in range(len(maxima)):
            maximum, label = _update_maximum(maxima[i], classes[i], a[i], index_type(row))
            maximum, label = _update_maximum(maximum, label, b[i], index_type(row + 1))
            maximum, label = _update_maximum(maximum, label, c[i], index_type(row + 2))
            maxima[i], classes[i] = _update_maximum(maximum, label, d[i], index_type(row + 3))


@jit_inline
def _update_maximum(maximum: float, label: int, score: float, row: int) -> tuple[float, int]:
    is_better = (score > maximum) | (score != score)
    return score if is_better else maximum, row if is_better else label
