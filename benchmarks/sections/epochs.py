"""A validation epoch through each training interface, and YOLO's text files to AP."""

import contextlib
import copy
import io
import json
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import faster_coco_eval
import hotcoco
import numpy as np
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval as ReferenceEvaluator
from torchmetrics import Metric
from torchmetrics.detection import MeanAveragePrecision as ReferenceMetric

import ioukit as ik
from benchmarks.evaluation import suppress_stdout, write_files
from benchmarks.runner import Options
from benchmarks.sections.diagnosis import compare_calls
from benchmarks.tables import print_header
from ioukit.compat.coco import COCOeval, CocoEvaluator
from ioukit.compat.torchmetrics import MeanAveragePrecision

TITLE = "Validation epochs"

_IMAGE_COUNT = 1000
"""The peers take too long on all of COCO's images."""
_YOLO_IMAGE_COUNT = 2000

Images = list[dict[str, torch.Tensor]]


def _load_scene(directory: Path, image_count: int) -> tuple[dict, list[dict]]:
    truth, results = (json.loads(Path(x).read_bytes()) for x in write_files(directory, image_count))
    return truth, results


def _group_records(records: list[dict], class_count: int = 80, **fields: str) -> Images:
    groups = defaultdict(list)
    for record in records:
        groups[record["image_id"]].append(record)
    fields |= {"boxes": "bbox", "labels": "category_id"}
    images = [
        {key: torch.tensor([x[field] for x in group]) for key, field in fields.items()}
        for group in groups.values()
    ]
    for image in images:
        image["boxes"][:, 2:] += image["boxes"][:, :2]
        image["labels"].clamp_(max=class_count)
    return images


def _run_metric(metric: Metric, preds: Images, target: Images, batch_size: int) -> list[float]:
    metric.reset()
    for start in range(0, len(preds), batch_size):
        metric.update(preds[start : start + batch_size], target[start : start + batch_size])
    return [x.item() for key, x in sorted(metric.compute().items()) if key != "classes"]


def _compare_metrics(truth: dict, results: list[dict], options: Options) -> None:
    reference = ReferenceMetric(backend="faster_coco_eval")
    for batch_size, box_count, class_count in (
        (16, 100, 80),
        (1, 100, 80),
        (64, 5, 80),
        (64, 5, 1),
        (1, 5, 1),
    ):
        kept = [x for i, x in enumerate(results) if i % 100 < box_count]
        preds = _group_records(kept, class_count, scores="score")
        target = _group_records(truth["annotations"], class_count, iscrowd="iscrowd")
        compare_calls(
            f"MeanAveragePrecision, {_IMAGE_COUNT:,} images x {box_count}, "
            f"{class_count} class{'es' * (class_count > 1)}, batches of {batch_size}",
            partial(_run_metric, MeanAveragePrecision(), preds, target, batch_size),
            "torchmetrics with faster-coco-eval",
            partial(_run_metric, reference, preds, target, batch_size),
            options,
        )


def _run_evaluator(dataset: COCO, batches: list[dict]) -> np.ndarray:
    evaluator = CocoEvaluator(dataset, ["bbox"])
    with contextlib.redirect_stdout(io.StringIO()):
        for batch in batches:
            evaluator.update(batch)
        evaluator.synchronize_between_processes()
        evaluator.accumulate()
        evaluator.summarize()
    return evaluator.coco_eval["bbox"].stats


def _list_results(batch: dict) -> Iterator[dict]:
    for image_id, image in batch.items():
        starts, ends = image["boxes"].chunk(2, dim=1)
        columns = torch.cat([starts, ends - starts], dim=1), image["labels"], image["scores"]
        for box, label, score in zip(*(x.tolist() for x in columns), strict=True):
            yield {"image_id": image_id, "category_id": label, "bbox": box, "score": score}


def _run_pycocotools_loop(dataset: COCO, batches: list[dict]) -> np.ndarray:
    """Match each batch as it arrives and accumulate at the end, as DETR's class does."""
    evaluator, matches = ReferenceEvaluator(dataset, iouType="bbox"), []
    params = evaluator.params
    with contextlib.redirect_stdout(io.StringIO()):
        for batch in batches:
            evaluator.cocoDt = dataset.loadRes(list(_list_results(batch)))
            params.imgIds = list(batch)
            evaluator.evaluate()
            matches.append(np.array(evaluator.evalImgs, object).reshape(-1, len(batch)))
        evaluator.evalImgs = list(np.hstack(matches).ravel())
        params.imgIds = [image_id for batch in batches for image_id in batch]
        evaluator._paramsEval = copy.deepcopy(params)
        evaluator.accumulate()
        evaluator.summarize()
    return evaluator.stats


def _run_steps(evaluator_type: type, dataset: object, detections: object) -> np.ndarray:
    with suppress_stdout():
        evaluator = evaluator_type(dataset, detections, "bbox")
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    return evaluator.stats[:12]


def _compare_coco_classes(directory: Path, results: list[dict], options: Options) -> None:
    paths = write_files(directory, _IMAGE_COUNT)
    with suppress_stdout():
        datasets = [x(paths[0]) for x in (COCO, faster_coco_eval.COCO, hotcoco.COCO)]
        inputs = [(x, x.loadRes(paths[1])) for x in datasets]
    preds = list(enumerate(_group_records(results, scores="score"), 1))
    batches = [dict(preds[start : start + 16]) for start in range(0, len(preds), 16)]
    compare_calls(
        f"CocoEvaluator, {_IMAGE_COUNT:,} images x 100",
        partial(_run_evaluator, datasets[0], batches),
        "the same loop over pycocotools",
        partial(_run_pycocotools_loop, datasets[0], batches),
        options,
    )
    peers = {
        "pycocotools": ReferenceEvaluator,
        "faster-coco-eval": faster_coco_eval.COCOeval_faster,
        "hotcoco, on its own COCO objects": hotcoco.COCOeval,
    }
    for (name, peer), peer_inputs in zip(peers.items(), inputs, strict=True):
        compare_calls(
            f"COCOeval, {_IMAGE_COUNT:,} images x 100",
            partial(_run_steps, COCOeval, *inputs[0]),
            name,
            partial(_run_steps, peer, *peer_inputs),
            options,
        )


def _compare_yolo_files(directory: Path, options: Options) -> None:
    work = f"YOLO text files to AP, {_YOLO_IMAGE_COUNT:,} images x 100"
    if not options.pattern.search(work):
        return
    truth, results = _load_scene(directory, _YOLO_IMAGE_COUNT)
    roots = directory / "labels", directory / "predictions"
    for root, records in zip(roots, (truth["annotations"], results), strict=True):
        root.mkdir()
        lines = defaultdict(list)
        for record in records:
            x, y, w, h = record["bbox"]
            x, y = min(x, 640), min(y, 480)
            w, h = min(w, 640 - x), min(h, 480 - y)  # Ultralytics clips to the image
            row = record["category_id"] - 1, (x + w / 2) / 640, (y + h / 2) / 480, w / 640, h / 480
            row += (record["score"],) if "score" in record else ()
            lines[record["image_id"]].append(" ".join(f"{value:g}" for value in row) + "\n")
        for image_id, texts in lines.items():
            (root / f"{image_id}.txt").write_text("".join(texts))
    del truth, results, records  # the garbage collector would scan them during the timings

    def evaluate_files() -> int:
        formats = {"truth_format": "yolo", "detection_format": "yolo"}
        rows = ik.evaluate(*roots, image_sizes=(640, 480), **formats).per_class.values()
        return sum(x["objects"] + x["detections"] for x in rows)

    def load_files() -> int:
        return sum(len(np.loadtxt(path, ndmin=2)) for root in roots for path in root.iterdir())

    compare_calls(work, evaluate_files, "np.loadtxt, with no scoring", load_files, options)


def run_section(options: Options) -> None:
    print_header("Work", "ioukit", "Fastest peer", "Peer", "Ratio")
    with tempfile.TemporaryDirectory() as name:
        _compare_yolo_files(directory := Path(name), options)
        truth, results = _load_scene(directory, _IMAGE_COUNT)
        _compare_metrics(truth, results, options)
        _compare_coco_classes(directory, results, options)
