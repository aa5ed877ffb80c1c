"""Split a loop into tasks, which bounds its temporary memory and the latency of Ctrl-C."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np

from ioukit._backends.cpu.thread_pool import run_parallel
from ioukit._utils.typing import Array


def split_by_cost(costs: Array, budget: int) -> list[slice]:
    """Return consecutive ranges, each of which exceeds `budget` by at most its first item."""
    totals = costs.cumsum()
    if not len(costs) or totals[-1] <= budget:
        return [slice(0, len(costs))]
    cuts = np.flatnonzero(np.diff(totals // budget)) + 1
    return [slice(*ends) for ends in pairwise([0, *cuts.tolist(), len(costs)])]


def split_evenly(count: int, item_cost: int, budget: int) -> list[slice]:
    step = max(budget // max(item_cost, 1), 1)
    return [slice(start, start + step) for start in range(0, count, step)]


def run_ranges[Range](function: Callable[[Range], None], ranges: list[Range]) -> None:
    if len(ranges) == 1:
        function(ranges[0])
    else:
        run_parallel([partial(function, x) for x in ranges])
