"""Generated COCO data, and pycocotools as the reference implementation."""

import contextlib
import copy
import io

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

SUMMARY_KEYS = [
    "AP",
    "AP50",
    "AP75",
    "APs",
    "APm",
    "APl",
    "AR1",
    "AR10",
    "AR100",
    "ARs",
    "ARm",
    "ARl",
]


def generate_coco(seed, images=20, step=None, max_count=14):
    """Tied scores, crowds, empty images, and coarse boxes whose overlaps fall on thresholds."""
    rng = np.random.default_rng(seed)
    step = step or [16, 8.1, 0.01][seed % 3]

    def quantize(box):
        return (np.round(np.asarray(box) / step) * step).round(2).tolist()

    ids = rng.permutation(1000)[:images].tolist()
    objects, results = [], []
    for image in ids:
        boxes = [[*rng.uniform(0, 60, 2), *rng.uniform(0, 130, 2)] for _ in range(rng.integers(7))]
        labels = rng.choice([1, 5, 9], len(boxes)).tolist()
        for box, label in zip(map(quantize, boxes), labels, strict=True):
            area = box[2] * box[3] * float(rng.choice([1, 0.6]))
            record = {"image_id": image, "category_id": label, "bbox": box, "area": area}
            objects.append(record | {"id": len(objects) + 1, "iscrowd": int(rng.random() < 0.15)})
        for _ in range(rng.integers(max_count) * (rng.random() > 0.15)):
            box, label = rng.uniform(0, 100, 4), int(rng.choice([1, 5, 9, 12]))
            if boxes and rng.random() < 0.8:
                i = rng.integers(len(boxes))
                box, label = np.abs(boxes[i] + rng.normal(0, 6, 4)), labels[i]
            record = {"image_id": image, "category_id": label, "bbox": quantize(box)}
            results.append(record | {"score": int(rng.integers(9)) / 8})
    truth = {
        "images": [{"id": i, "file_name": f"{i}.jpg", "width": 200, "height": 250} for i in ids],
        "categories": [{"id": i, "name": f"class {i}"} for i in (9, 1, 12, 5)],
        "annotations": objects,
    }
    return truth, [results[i] for i in rng.permutation(len(results))]


def convert_to_arrays(truth, results, ids=False):
    """torchmetrics' format, in xywh, by ascending id."""
    preds, target = [], []
    for image in sorted(x["id"] for x in truth["images"]):
        for items, records, keys in (
            (preds, results, {"scores": "score"}),
            (target, truth["annotations"], {"area": "area", "iscrowd": "iscrowd"}),
        ):
            selected = [x for x in records if x["image_id"] == image]
            keys |= {"boxes": "bbox", "labels": "category_id"}
            items.append(
                {key: np.array([x[field] for x in selected]) for key, field in keys.items()}
            )
        if ids:
            target[-1]["image_id"] = image
    return preds, target


def run_pycocotools(truth, results, compute_overlap=None, **parameters):
    class Evaluator(COCOeval):
        def computeIoU(self, image, label):
            values = super().computeIoU(image, label)
            detections = sorted(self._dts[image, label], key=lambda x: -x["score"])
            for i in range(len(values) if compute_overlap else 0):
                for j, selected in enumerate(self._gts[image, label]):
                    if not selected["iscrowd"]:
                        values[i, j] = compute_overlap(detections[i]["bbox"], selected["bbox"])
            return values

    with contextlib.redirect_stdout(io.StringIO()):
        dataset = COCO()
        dataset.dataset = copy.deepcopy(truth)
        dataset.createIndex()
        evaluator = Evaluator(dataset, dataset.loadRes(copy.deepcopy(results)), "bbox")
        vars(evaluator.params).update(parameters)
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    return evaluator


def approximate_summary(evaluator):
    values = [None if x == -1 else x for x in evaluator.stats]
    return pytest.approx(dict(zip(SUMMARY_KEYS, values, strict=True)), abs=1e-9)


def make_single_image(objects, detections, scores=None, **columns):
    scores = np.linspace(0.9, 0.1, len(detections)) if scores is None else scores
    truth = [{"boxes": objects, "labels": [0] * len(objects), **columns}]
    return truth, [{"boxes": detections, "labels": [0] * len(detections), "scores": scores}]
