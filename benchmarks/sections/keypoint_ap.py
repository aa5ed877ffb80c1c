"""From two COCO keypoint files to the ten metrics."""

import json
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import hotcoco
import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import ioukit as ik
from benchmarks.evaluation import suppress_stdout
from benchmarks.runner import Case, Options, Peer, Workload, run_cases

TITLE = "Keypoint AP"


def write_files(directory: Path, image_count: int, detection_count: int) -> list[str]:
    """Write a set shaped like COCO's people: 2.2 for each image, of which 40% are unlabelled."""
    random = np.random.default_rng(0)
    images = np.sort(random.integers(image_count, size=int(2.2 * image_count))) + 1
    sides = np.exp(random.normal(4.5, 0.6, (len(images), 1, 2))).clip(10, 400)
    starts = random.random(sides.shape) * ([640, 480] - sides)
    points = (starts + sides * random.random((len(images), 17, 2))).round()
    flags = random.integers(3, size=(len(images), 17, 1)) * (
        random.random((len(images), 1, 1)) < 0.6
    )
    labels = np.dstack([points * (flags > 0), flags]).astype(int)
    objects = [
        {"id": i + 1, "image_id": int(images[i]), "category_id": 1, "iscrowd": int(i % 50 == 0)}
        | {"bbox": np.append(starts[i], sides[i]).round(2).tolist(), "area": 0.5 * sides[i].prod()}
        | {"keypoints": labels[i].ravel().tolist(), "num_keypoints": int((flags[i] > 0).sum())}
        | {
            "segmentation": [
                (starts[i] + sides[i] * random.random((24, 2))).round(2).ravel().tolist()
            ]
        }
        for i in range(len(images))
    ]
    targets = np.sort(random.integers(len(images), size=detection_count))
    errors = random.exponential(0.1, (detection_count, 1, 1))
    predicted = points[targets] + errors * sides[targets] * random.normal(
        size=(len(targets), 17, 2)
    )
    keypoints = np.float32(np.dstack([predicted, random.random((len(targets), 17, 1))]))
    scores = np.float32(np.exp(-10 * errors.ravel()) * random.random(len(targets)))
    results = [
        {"image_id": image, "category_id": 1, "keypoints": x.ravel().tolist(), "score": score}
        for image, x, score in zip(
            images[targets].tolist(), keypoints, scores.tolist(), strict=True
        )
    ]
    truth = {
        "info": {},
        "images": [{"id": i + 1, "width": 640, "height": 480} for i in range(image_count)],
        "categories": [{"id": 1, "name": "person"}],
        "annotations": objects,
    }
    paths = [directory / f"{name}.json" for name in ("truth", "results")]
    for path, content in zip(paths, (truth, results), strict=True):
        path.write_text(json.dumps(content))
    return list(map(str, paths))


def _run_ioukit(paths: list[str]) -> np.ndarray:
    return np.array(list(ik.evaluate(*paths, iou_type="keypoints").summary.values()))


def _run_peer(dataset_type: Any, evaluator_type: Any, paths: list[str]) -> np.ndarray:
    with suppress_stdout():
        truth = dataset_type(paths[0])
        evaluator = evaluator_type(truth, truth.loadRes(paths[1]), "keypoints")
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    return np.array(evaluator.stats)


def _make_workload(directory: Path, peer: str, *counts: int) -> Workload:
    paths = write_files(directory, *counts)
    types = (hotcoco.COCO, hotcoco.COCOeval) if peer == "hotcoco" else (COCO, COCOeval)
    return Workload(
        partial(_run_ioukit, paths),
        {peer: Peer(partial(_run_peer, *types, paths))},
        lambda expected, actual: np.mean(abs(expected - actual) > 1e-9),
    )


def generate_cases(directory: Path) -> Iterator[Case]:
    """The sizes are images and detections."""
    for counts in (500, 5000), (5000, 50_000):
        yield Case("files to keypoint AP", counts, _make_workload, directory, "hotcoco", *counts)
    work, counts = "files to keypoint AP, pycocotools", (500, 5000)
    yield Case(work, counts, _make_workload, directory, "pycocotools", *counts)


def run_section(options: Options) -> None:
    with tempfile.TemporaryDirectory() as directory:
        run_cases(generate_cases(Path(directory)), options)
