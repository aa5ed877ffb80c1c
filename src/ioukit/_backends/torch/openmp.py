"""Run CPU kernels on torch's own OpenMP threads.

Those threads spin for some milliseconds after each parallel torch operation, so a second pool
would compete with them for the cores.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from ioukit._backends.cpu import thread_pool
from ioukit._backends.torch.internals import get_extension_path
from ioukit._utils.typing import Array

_PF_FORKNOEXEC = 0x40
"""Linux's flag for a process that was forked and has not called exec."""
_OMP_PAUSE_SOFT = 1
_IMPORT_PROCESS_ID = os.getpid()


@cache
def _find_parallel_function(process_id: int) -> Any:
    """Return GOMP_parallel from the runtime that torch loaded, or None if it is absent or unsafe.

    GNU OpenMP's threads do not survive a fork, so a parallel region in a child never ends. That
    includes torch's own regions, so the threads that a kernel started are released before a fork.
    """
    if sys.platform == "linux" and process_id == _IMPORT_PROCESS_ID:
        with suppress(OSError, AttributeError):
            flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
            if not flags & _PF_FORKNOEXEC:
                pointer, unsigned = ctypes.c_void_p, ctypes.c_uint
                prototype = ctypes.CFUNCTYPE(None, pointer, pointer, unsigned, unsigned)
                library = ctypes.CDLL(get_extension_path())
                release_threads = partial(library.omp_pause_resource_all, _OMP_PAUSE_SOFT)
                run_parallel = prototype(("GOMP_parallel", library))
                os.register_at_fork(before=partial(_call_in_process, process_id, release_threads))
                return run_parallel
    return None


def _call_in_process(process_id: int, function: Callable[[], object]) -> None:
    """A child inherits fork handlers, but not the threads that this one would wait for."""
    if os.getpid() == process_id:
        function()


def run_on_torch_threads(function: Any, argument: Array, max_threads: int, memory: object) -> None:
    """A `NativeRunner`."""
    run_parallel, thread_count = _find_parallel_function(os.getpid()), torch.get_num_threads()
    # A smaller team would make the runtime end some of torch's threads.
    if run_parallel is None or thread_pool.get_thread_limit() < thread_count:
        thread_pool.run_on_pool(function, argument, max_threads, memory)
    else:
        run_parallel(function, argument.ctypes.data, thread_count, 0)
