"""Measure time and memory."""

import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

Call = Callable[[], object]

ROUND_COUNT = 7
_BATCH_SECONDS = 0.03
_SPIN_SECONDS = 0.02
"""Longer than an idle worker thread spins before it sleeps."""


def time_batch(call: Call, repeat_count: int, setup: Call | None = None) -> float:
    """The mean time of `call`, in seconds. `setup` runs before every call, and is not timed."""
    if setup is None:
        start = time.perf_counter()
        for _ in range(repeat_count):
            call()
        return (time.perf_counter() - start) / repeat_count
    elapsed = 0.0
    for _ in range(repeat_count):
        setup()
        start = time.perf_counter()
        call()
        elapsed += time.perf_counter() - start
    return elapsed / repeat_count


def time_calls(
    calls: Mapping[str, Call], *, setup: Call | None = None, round_count: int = ROUND_COUNT
) -> dict[str, float]:
    """Each call's median time, in seconds. Calls are interleaved, so drift affects all equally."""
    repeat_counts = {}
    for name, call in calls.items():
        call()
        repeat_counts[name] = max(1, round(_BATCH_SECONDS / time_batch(call, 2, setup)))
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(round_count):
        for name, call in calls.items():
            time.sleep(_SPIN_SECONDS)
            if repeat_counts[name] > 1:  # a longer call amortizes its own warm-up
                call()
            samples[name].append(time_batch(call, repeat_counts[name], setup))
    return {name: statistics.median(times) for name, times in samples.items()}


def _read_status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def measure_peak_memory(call: Call) -> int:
    """The peak increase in resident bytes during `call`, with its result. Needs Linux and glibc."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    baseline = _read_status_bytes("VmRSS")
    result = call()  # noqa: F841 (kept alive until the peak is read)
    return max(0, _read_status_bytes("VmHWM") - baseline)
