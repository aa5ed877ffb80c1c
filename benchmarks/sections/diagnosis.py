"""Diagnosis at COCO's size."""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import hotcoco
import numpy as np

import ioukit as ik
from benchmarks import profiling
from benchmarks.evaluation import write_files
from benchmarks.runner import Options
from benchmarks.tables import format_duration, format_ratio, print_header, print_row

TITLE = "Diagnosis"

_IMAGE_COUNT = 5000


def _time_calls(calls: list[profiling.Call], options: Options) -> np.ndarray:
    """Each call's best time. They take too long for `profiling.time_calls`."""
    rounds = range(1 if options.quick else 3)
    return np.min([[profiling.time_batch(call, 1) for call in calls] for _ in rounds], axis=0)


def compare_calls(
    work: str, call: profiling.Call, peer: str, peer_call: profiling.Call, options: Options
) -> None:
    if not options.pattern.search(work):
        return
    actual, expected = call(), peer_call()
    if not np.allclose(actual, expected, rtol=0, atol=1e-4):
        sys.exit(f"{work}: {peer} gives {expected}, and ioukit {actual}")
    duration, peer_duration = _time_calls([call, peer_call], options)
    ratio = format_ratio(peer_duration / duration)
    print_row(work, format_duration(duration), peer, format_duration(peer_duration), ratio)


def run_section(options: Options) -> None:
    with tempfile.TemporaryDirectory() as directory:
        paths = write_files(Path(directory), _IMAGE_COUNT)
        truth, results = (json.loads(Path(path).read_bytes()) for path in paths)
        result = ik.evaluate(*paths)
        baseline = ik.evaluate(truth, [x for i, x in enumerate(results) if i % 10])
        del truth, results  # the garbage collector would scan them during the timings
        print_header("Work", "ioukit", "Fastest peer", "Peer", "Ratio")

        dataset = hotcoco.COCO(paths[0])
        evaluator = hotcoco.COCOeval(dataset, dataset.load_res(paths[1]), "bbox")
        evaluator.evaluate()
        compare_calls(
            f"Error types, {_IMAGE_COUNT:,} images",
            lambda: sorted(x["count"] for x in result.analyze_errors().values()),
            "hotcoco",
            lambda: sorted(evaluator.tide_errors()["counts"].values()),
            options,
        )

        work = f"compare_results, 1,000 resamples of {_IMAGE_COUNT:,} images"
        if options.pattern.search(work):
            ik.compare_results(baseline, result, resample_count=2)  # compiles the loop
            calls = [partial(ik.compare_results, baseline, result), partial(ik.evaluate, *paths)]
            times = _time_calls(calls, options)
            print()
            print_header("Work", "Time", "One evaluation from files", "Time ratio")
            print_row(work, *map(format_duration, times), format_ratio(times[0] / times[1]))
