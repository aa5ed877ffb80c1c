"""Time COCO evaluation against other fast evaluators, and print Markdown tables."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import hotcoco
import numpy as np

import ioukit as ik
from benchmarks import profiling
from benchmarks.tables import format_ratio, print_header, print_row
from ioukit._evaluation_options import Options, fill_defaults
from ioukit.evaluation import Evaluation
from ioukit.evaluation._align import align_inputs
from ioukit.evaluation._read import read_inputs
from ioukit.evaluation._score import score_dataset
from ioukit.evaluation._score.settings import Settings

_IMAGE_COUNT = 5000
_OBJECTS_PER_IMAGE = 7.3
_DETECTIONS_PER_IMAGE = 100
_CLASSES = 80
_OUTLINE_VERTICES = 24

# Each script reads the two `paths` and sets `metrics`, in this process or in a new one.
_SCRIPTS = {
    "ioukit": """
import ioukit
metrics = list(ioukit.evaluate(*paths).summary.values())
""",
    "hotcoco": """
import hotcoco
truth = hotcoco.COCO(paths[0])
evaluator = hotcoco.COCOeval(truth, truth.load_res(paths[1]), "bbox")
evaluator.run()
metrics = evaluator.stats
""",
    "ultrafast-pycocotools": """
from ultrafast_pycocotools import COCO, COCOeval
truth = COCO(paths[0])
evaluator = COCOeval(truth, truth.loadRes(paths[1]), "bbox")
evaluator.run()
metrics = evaluator.stats
""",
    "vernier": """
import os, pathlib
from vernier.instance import Bbox, Evaluator
contents = [pathlib.Path(path).read_bytes() for path in paths]
evaluator = Evaluator(iou=Bbox(), parity_mode="strict")
metrics = evaluator.evaluate(*contents, num_threads=len(os.sched_getaffinity(0))).stats
""",
}
_PRINT_PEAK_MEMORY = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"

Paths = tuple[str, str]
Cost = tuple[float, int]
"""Seconds, and peak bytes."""


def write_files(directory: Path, image_count: int, is_full: bool = False) -> tuple[str, str]:
    """Write a set shaped like COCO's: one class has a third of the objects, and some are crowds.

    With `is_full`, objects have polygons as in COCO, and results have every digit of a float32.
    """
    rng = np.random.default_rng(0)
    class_weights = 1 / np.arange(1, _CLASSES + 1) ** 1.2

    def sample_boxes(count: int) -> tuple[np.ndarray, np.ndarray]:
        sides = np.exp(rng.normal(4, 0.9, (count, 1)) + rng.normal(0, 0.3, (count, 2))).clip(2, 470)
        boxes = np.hstack([rng.random((count, 2)) * ([640, 480] - sides), sides])
        return boxes, 1 + rng.choice(_CLASSES, count, p=class_weights / class_weights.sum())

    counts = rng.geometric(1 / _OBJECTS_PER_IMAGE, image_count)
    boxes, labels = sample_boxes(counts.sum())
    columns = (
        np.repeat(np.arange(image_count), counts),
        labels,
        boxes.round(2),
        rng.random(len(boxes)),
    )
    objects = [
        {"id": i + 1, "image_id": image + 1, "category_id": label, "bbox": box}
        | {"area": round(0.6 * box[2] * box[3], 3), "iscrowd": int(crowd_draw < 0.012)}
        for i, (image, label, box, crowd_draw) in enumerate(
            zip(*[x.tolist() for x in columns], strict=True)
        )
    ]
    for x in objects if is_full else []:
        points = np.random.default_rng(x["id"]).random((_OUTLINE_VERTICES, 2))
        x["segmentation"] = [(x["bbox"][:2] + points * x["bbox"][2:]).round(2).ravel().tolist()]
    image_records = [
        {"id": i + 1, "file_name": f"{i}.jpg", "width": 640, "height": 480}
        for i in range(image_count)
    ]
    categories = [{"id": i + 1, "name": f"class {i}"} for i in range(_CLASSES)]

    image_indices = np.repeat(np.arange(image_count), _DETECTIONS_PER_IMAGE)
    detections, detection_labels = sample_boxes(len(image_indices))
    target_indices = (counts.cumsum() - counts)[image_indices] + rng.integers(counts[image_indices])
    error = rng.exponential(0.3, len(image_indices))
    jittered = np.abs(
        boxes[target_indices]
        + rng.normal(size=detections.shape)
        * error[:, None]
        * boxes[target_indices][:, [2, 3, 2, 3]]
    )
    is_near = rng.random(len(image_indices)) < np.minimum(0.7, 0.05 * counts[image_indices])
    detections[is_near], detection_labels[is_near] = (
        jittered[is_near],
        labels[target_indices[is_near]],
    )
    scores = rng.random(len(image_indices)) * np.where(is_near, np.exp(-6 * error), 0.2)
    rounded = detections.round(2), scores.round(5)
    columns = (
        image_indices,
        detection_labels,
        *([x.astype(np.float32) for x in (detections, scores)] if is_full else rounded),
    )
    results = [
        {"image_id": image + 1, "category_id": label, "bbox": box, "score": score}
        for image, label, box, score in zip(*[x.tolist() for x in columns], strict=True)
    ]
    paths = (
        directory / f"truth{image_count}-{is_full}.json",
        directory / f"results{image_count}-{is_full}.json",
    )
    paths[0].write_text(
        json.dumps({"images": image_records, "categories": categories, "annotations": objects})
    )
    paths[1].write_text(json.dumps(results))
    return str(paths[0]), str(paths[1])


@contextlib.contextmanager
def suppress_stdout() -> Iterator[None]:
    """Redirect the file descriptor, as native code prints summaries too."""
    sys.stdout.flush()
    saved_descriptor = os.dup(1)
    with Path(os.devnull).open("w") as sink:
        os.dup2(sink.fileno(), 1)
        try:
            yield
        finally:
            sys.stdout.flush()
            os.dup2(saved_descriptor, 1)
            os.close(saved_descriptor)


def _run_script(name: str, paths: Paths) -> list[float]:
    namespace = {"paths": paths}
    with suppress_stdout():
        exec(_SCRIPTS[name], namespace)
    return list(namespace["metrics"])


def _check_agreement(paths: Paths) -> None:
    metrics = {name: _run_script(name, paths) for name in _SCRIPTS}
    if not np.allclose(list(metrics.values()), metrics["ioukit"], rtol=0, atol=1e-9):
        sys.exit(f"The metrics differ: {metrics}")


def _measure_new_process(name: str, paths: Paths) -> Cost:
    """Return the best of five times, imports included, and the process's peak memory."""
    command = [sys.executable, "-c", f"paths = {paths!r}{_SCRIPTS[name]}{_PRINT_PEAK_MEMORY}"]
    times = []
    for _ in range(5):
        start = time.perf_counter()
        output = subprocess.check_output(command)
        times.append(time.perf_counter() - start)
    return min(times), 1024 * int(output.split()[-1])


def _measure_calls(calls: dict[str, profiling.Call]) -> dict[str, Cost]:
    times = profiling.time_calls(calls)
    return {name: (times[name], profiling.measure_peak_memory(x)) for name, x in calls.items()}


def _format_cost(cost: Cost) -> str:
    return f"{cost[0] * 1e3:.0f} ms, {cost[1] / 1e6:.0f} MB"


def _print_comparison(work: str, costs: dict[str, Cost]) -> None:
    cells = [_format_cost(costs[name]) if name in costs else "-" for name in _SCRIPTS]
    peer_time = min(cost[0] for name, cost in costs.items() if name != "ioukit")
    print_row(work, *cells, format_ratio(peer_time / costs["ioukit"][0]))


def _print_change(change: str, calls: dict[str, profiling.Call]) -> None:
    before, after = _measure_calls(calls).values()
    print_row(change, _format_cost(before), _format_cost(after), f"{after[0] / before[0]:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=_IMAGE_COUNT, help="the number of images")
    image_count = parser.parse_args().images
    with tempfile.TemporaryDirectory() as directory:
        paths = write_files(Path(directory), image_count)
        full_paths = write_files(Path(directory), image_count, is_full=True)
        print_header("Work (time, peak memory)", *_SCRIPTS, "Ratio")
        for work, files in ("rounded boxes", paths), ("polygons and all digits", full_paths):
            _check_agreement(files)
            calls = {name: partial(_run_script, name, files) for name in _SCRIPTS}
            _print_comparison(f"Files to AP, {work}", _measure_calls(calls))

        inputs = read_inputs(*paths, fill_defaults(Options, {}), {})
        hotcoco_truth = hotcoco.COCO(paths[0])
        hotcoco_results = hotcoco_truth.load_res(paths[1])

        def score_inputs(measure: str = "iou") -> Evaluation:
            dataset = align_inputs(*inputs, {})
            return Evaluation(score_dataset(dataset, Settings.from_arguments(measure)))

        def score_with_hotcoco() -> None:
            with suppress_stdout():
                hotcoco.COCOeval(hotcoco_truth, hotcoco_results, "bbox").run()

        costs = _measure_calls({"ioukit": score_inputs, "hotcoco": score_with_hotcoco})
        _print_comparison("Evaluation alone", costs)
        costs = {name: _measure_new_process(name, paths) for name in _SCRIPTS}
        _print_comparison("Files to AP in a new process", costs)

        print()
        print_header("Change", "Before", "After", "Time ratio")
        from_files = partial(ik.evaluate, *paths)
        for work, call in ("files to AP", from_files), ("evaluation alone", score_inputs):
            calls = {name: partial(call, name) for name in ("iou", "giou")}
            _print_change(f"GIoU instead of IoU, {work}", calls)
        larger = partial(ik.evaluate, *write_files(Path(directory), 10 * image_count))
        _print_change("Ten times the images", {"before": from_files, "after": larger})
        calls = {str(count): _make_dense_call(count) for count in (4000, 40_000)}
        _print_change("4,000 to 40,000 objects of one class in one image", calls)


def _make_dense_call(object_count: int) -> profiling.Call:
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 20 * object_count**0.5, (object_count, 2))
    truth = {"boxes": np.hstack([corners, corners + 10]), "labels": np.zeros(object_count, int)}
    detections = truth | {"boxes": truth["boxes"] + 1, "scores": rng.random(object_count)}
    return partial(ik.evaluate, [truth], [detections])


if __name__ == "__main__":
    main()
