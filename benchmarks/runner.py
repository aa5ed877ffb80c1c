"""Describe a benchmark case, check its results, time it and print its row."""

import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from benchmarks import profiling
from benchmarks.profiling import Call
from benchmarks.tables import format_duration, format_ratio, print_header, print_row

_RELATIVE_TOLERANCE = 1e-4
_SCREENING_FACTOR = 3
"""A peer that is this many times slower than the fastest in a short trial is not timed again."""


class Options(NamedTuple):
    pattern: re.Pattern[str]
    every_peer: bool
    quick: bool
    no_compile: bool

    @property
    def round_count(self) -> int:
        return 1 if self.quick else profiling.ROUND_COUNT


@dataclass(frozen=True)
class Peer:
    """Another library's call for the same work."""

    call: Call
    postprocess: Callable[[np.ndarray], np.ndarray] | None = np.asarray
    """Converts its result to ioukit's, untimed. None if it computes a different quantity."""
    is_compiled: bool = False
    has_known_error: bool = False
    """Its results may be wrong. It is timed anyway, and labelled."""


def compute_value_mismatch(expected: np.ndarray, actual: np.ndarray) -> float:
    """The fraction of elements that differ by more than rounding error."""
    if expected.shape != actual.shape:
        return 1
    tolerance = _RELATIVE_TOLERANCE * np.abs(expected).max()
    return np.mean(~(np.abs(actual - expected) <= tolerance))


def compute_index_mismatch(expected: np.ndarray, actual: np.ndarray) -> float:
    """The size of two index sets' symmetric difference, relative to `expected`."""
    return len(np.setxor1d(expected, actual.astype(int))) / len(expected)


@dataclass
class Workload:
    """ioukit's call and the peers' calls, on inputs that are already allocated."""

    call: Call
    peers: dict[str, Peer] = field(default_factory=dict)
    compute_mismatch: Callable[[np.ndarray, np.ndarray], float] = compute_value_mismatch
    max_mismatch: float = 0
    """Rounding can put a rare pair on the other side of a threshold or a non-smooth point."""
    setup: Call | None = None
    """Runs before every timed call."""


class Case:
    """One row of a table. `make_workload(*args, **kwargs)` is called only if the row runs."""

    def __init__(
        self,
        work: str,
        size: int | tuple[int, ...],
        make_workload: Callable[..., Workload],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self.work = work
        self.size = " x ".join(f"{length:,}" for length in np.atleast_1d(size))
        self.make_workload = lambda: make_workload(*args, **kwargs)

    def __str__(self) -> str:
        return f"{self.work} {self.size}"


def run_cases(cases: Iterable[Case], options: Options) -> None:
    """Print a table with a row for each selected case. Ratio is the peer's time over ioukit's."""
    print_header("Work", "Size", "ioukit", "Fastest peer", "Peer", "Ratio", "Peak MB, ours / peer")
    for case in cases:
        if options.pattern.search(str(case)):
            _run_case(case, options)


def _run_case(case: Case, options: Options) -> None:
    workload = case.make_workload()
    peers = {k: x for k, x in workload.peers.items() if not (options.no_compile and x.is_compiled)}
    incorrect = _check_results(case, workload, peers)
    calls = {name: peer.call for name, peer in peers.items()}
    if not options.every_peer:
        calls = _screen_peers(calls)
    times = profiling.time_calls(
        {"ioukit": workload.call, **calls}, setup=workload.setup, round_count=options.round_count
    )
    ioukit_time = times.pop("ioukit")
    for name in sorted(times, key=times.__getitem__)[: None if options.every_peer else 1]:
        peaks = [profiling.measure_peak_memory(call) for call in (workload.call, calls[name])]
        print_row(
            case.work,
            case.size,
            format_duration(ioukit_time),
            f"{name} (wrong values)" if name in incorrect else name,
            format_duration(times[name]),
            format_ratio(times[name] / ioukit_time),
            " / ".join(f"{peak / 1e6:.1f}" for peak in peaks),
        )


def _check_results(case: Case, workload: Workload, peers: dict[str, Peer]) -> set[str]:
    """The peers whose known error occurred. Any other mismatch ends the process."""
    expected, incorrect = np.asarray(workload.call()), set()
    for name, peer in peers.items():
        actual = np.asarray(peer.call())  # also compiles it, before any timing
        if peer.postprocess is None:
            continue
        mismatch = workload.compute_mismatch(expected, peer.postprocess(actual))
        if mismatch > workload.max_mismatch:
            if not peer.has_known_error:
                sys.exit(f"{case}: {name} differs from ioukit in {mismatch:.2%} of results")
            incorrect.add(name)
    return incorrect


def _screen_peers(calls: dict[str, Call]) -> dict[str, Call]:
    """Drop the peers that cannot be the fastest, which would take most of the run time."""
    if len(calls) == 1:
        return calls
    times = {}
    for name, call in calls.items():
        samples = [profiling.time_batch(call, 1)]
        while len(samples) < 20 and sum(samples) < 0.1:
            samples.append(profiling.time_batch(call, 1))
        times[name] = min(samples)
    limit = _SCREENING_FACTOR * min(times.values())
    return {name: call for name, call in calls.items() if times[name] <= limit}
