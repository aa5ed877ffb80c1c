"""Dense linear assignment problems, by SciPy. Computing the costs takes longer than solving."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from itertools import pairwise

import numpy as np

from ioukit._backends.protocol import MAX_COST
from ioukit._utils.switch import choose_size
from ioukit._utils.typing import Array

_MAX_BLOCKING_WORK = 2**28
"""The worst-case steps of a problem that may delay Ctrl-C."""


def solve_problems(costs: Array, offsets: Array) -> Array:
    """Return each row's column, or -1. Problem p is `costs[offsets[p] : offsets[p + 1]]`."""
    # Imported on first use, because that is slow.
    from scipy.optimize import linear_sum_assignment  # type: ignore[import-untyped]

    result = np.full(len(costs), -1)
    is_finite = float(np.abs(costs).max(initial=0)) < MAX_COST
    for start, stop in pairwise(offsets.tolist()):
        matrix = costs[start:stop] if is_finite else _replace_non_finite(costs[start:stop])
        if matrix.size * min(matrix.shape) <= choose_size(_MAX_BLOCKING_WORK, small=10**6):
            rows, columns = linear_sum_assignment(matrix)
        else:
            rows, columns = _call_interruptibly(linear_sum_assignment, matrix)
        result[start + rows] = columns
    return result


def _replace_non_finite(costs: Array) -> Array:
    """Use a cost so high that no saving in the other pairs pays for one more pair with it."""
    costs = costs.astype(np.float64)
    is_finite = np.abs(costs) < MAX_COST
    penalty = 2 * (min(costs.shape) + 1) * np.abs(costs).max(initial=0, where=is_finite) + 1
    return np.where(is_finite, costs, penalty)


def _call_interruptibly[Result](function: Callable[[Array], Result], argument: Array) -> Result:
    """Run a function that releases the GIL on a daemon thread, so that Ctrl-C ends the wait."""
    future: Future[Result] = Future()

    def store_result() -> None:
        try:
            future.set_result(function(argument))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=store_result, daemon=True).start()
    return future.result()
