"""A thread pool that is safe under fork and respects the user's thread limits.

Numba's `parallel=True` would kill forked DataLoader workers and change torch's thread count, and
`concurrent.futures` refuses work once the main thread has ended.
"""

# Numba imports SciPy, which imports this module, which fails once the main thread has ended.
import concurrent.futures.thread  # noqa: F401
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

from ioukit._utils.typing import Array

type NativeRunner = Callable[[Any, Array, int, object], None]
"""Calls a ctypes function with an array's address on up to some number of threads at once.

The last argument owns the memory that the function uses.
"""

_LIMIT_VARIABLES = ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS")

_requests: SimpleQueue[Callable[[], None]] = SimpleQueue()
_workers: list[threading.Thread] = []


def _reset_pool() -> None:
    global _requests
    _requests = SimpleQueue()
    _workers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_pool)


def get_thread_limit() -> int:
    """Return the lowest of the current limits, which can change between calls."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    for variable in _LIMIT_VARIABLES:
        outermost = os.environ.get(variable, "").partition(",")[0].strip()
        if outermost.isdecimal():
            limits.append(int(outermost))
    if get_torch_threads := getattr(sys.modules.get("torch"), "get_num_threads", None):
        limits.append(get_torch_threads())
    if numba := sys.modules.get("numba"):
        # get_num_threads would start Numba's pool; threading_layer raises unless it is running.
        with suppress(ValueError, AttributeError):  # AttributeError: another thread is importing it
            numba.threading_layer()
            limits.append(numba.get_num_threads())
    return max(1, min(limits))


def _serve_requests(requests: SimpleQueue[Callable[[], None]]) -> None:
    while True:
        requests.get()()


def run_parallel(tasks: Sequence[Callable[[], None]]) -> None:
    """Run tasks that release the GIL. The caller runs tasks too, so busy workers never block it."""
    pending = deque(tasks)
    outcomes: SimpleQueue[Exception | None] = SimpleQueue()

    def run_pending() -> None:
        with suppress(IndexError):
            while True:
                task = pending.popleft()
                try:
                    task()
                except Exception as error:
                    outcomes.put(error)
                else:
                    outcomes.put(None)

    worker_count = min(get_thread_limit(), len(tasks)) - 1
    with suppress(RuntimeError):  # no new threads at shutdown or at the system's limit
        while len(_workers) < worker_count:
            worker = threading.Thread(
                target=_serve_requests, args=[_requests], name="ioukit", daemon=True
            )
            worker.start()
            _workers.append(worker)
    for _ in _workers[:worker_count]:
        _requests.put(run_pending)
    try:
        run_pending()
    finally:
        pending.clear()  # after a KeyboardInterrupt, workers finish only their current task
    for _ in tasks:
        if error := outcomes.get():
            raise error


def collect_parallel[T](tasks: Sequence[Callable[[], T]]) -> list[T]:
    """Like `run_parallel`, but return the results in order."""
    results: dict[int, T] = {}

    def store_result(i: int) -> None:
        results[i] = tasks[i]()

    run_parallel([partial(store_result, i) for i in range(len(tasks))])
    return [results[i] for i in range(len(tasks))]


def run_on_pool(function: Any, argument: Array, max_threads: int, memory: object) -> None:
    """The default `NativeRunner`."""
    address = argument.ctypes.data

    # A worker can outlast an interrupted caller, so it holds its own references.
    def call(references: object = (argument, memory)) -> None:
        function(address)

    run_parallel([call] * min(max_threads, get_thread_limit()))
