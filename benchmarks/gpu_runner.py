"""Check and time calls on a CUDA device. Times include the host's work."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.tables import format_duration, format_ratio, print_row

type Call = Callable[[], Any]

DEVICE = "cuda"
_BATCH_SECONDS = 0.03
_BATCH_COUNT = 5


def move_to_device(*arrays: np.ndarray) -> list[Tensor]:
    return [torch.tensor(x, device=DEVICE) for x in arrays]


def time_calls(*calls: Call) -> list[float]:
    """Return each call's median seconds, over alternating batches that start on an idle device."""

    def time_batch(call: Call, repeat_count: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeat_count):
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / repeat_count

    for call in calls:
        time_batch(call, 2)
    batches = [(call, max(1, round(_BATCH_SECONDS / time_batch(call, 2)))) for call in calls]
    samples = [[time_batch(*batch) for batch in batches] for _ in range(_BATCH_COUNT)]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def measure_peak_bytes(call: Call) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def are_close(actual: Tensor, expected: Tensor) -> bool:
    """One value in 1,000 may differ, as peers round differently next to a kink or a tie."""
    if actual.shape != expected.shape:
        return False
    is_close = (actual - expected).abs() <= 1e-4 * expected.abs().max()
    return bool(is_close.float().mean() >= 0.999)


def keep_same_boxes(actual: Tensor, expected: Tensor) -> bool:
    """One box in 50 may differ: peers offset each class's coordinates, which rounds them."""
    return len(set(actual.tolist()) ^ set(expected.tolist())) <= len(expected) // 50


def compare_calls(
    work: str,
    size: str,
    call: Call,
    peer_name: str,
    peer_call: Call | None,
    are_equal: Callable[[Any, Any], bool] | None = are_close,
) -> None:
    """Print one row. Without `peer_call`, the row says that the peer is not installed."""
    if peer_call is None:
        print_row(work, size, format_duration(*time_calls(call)), peer_name, "not installed", "")
        return
    if are_equal and not are_equal(call(), peer_call()):
        raise AssertionError(f"{work}, {size}: {peer_name} gives other results")
    seconds, peer_seconds = time_calls(call, peer_call)
    durations = format_duration(seconds), peer_name, format_duration(peer_seconds)
    print_row(work, size, *durations, format_ratio(peer_seconds / seconds))
