"""Inputs for stored objects, and the functions that reduce each object to plain values.

Stored measures refer to the two formulas here by module and name, so neither may move.
"""

from types import SimpleNamespace

import numpy as np
import torch

import ioukit as ik
from ioukit.parts import intersection

PREDICTIONS = torch.tensor([[1, 1, 5, 4], [0, 0, 2, 1], [0, 0, 8, 5]], dtype=torch.float64)
TARGETS = torch.tensor([[1.5, 0.25, 5.25, 4.25], [3, 2, 6, 6], [2, 1, 4, 4]], dtype=torch.float64)
IMAGES = torch.linspace(0, 1, 3 * 32 * 32).reshape(1, 3, 32, 32)
YOLO_BATCH = {
    "img": IMAGES,
    "batch_idx": torch.zeros(1),
    "cls": torch.ones(1, 1),
    "bboxes": torch.tensor([[0.45, 0.4, 0.6, 0.5]]),
}


@ik.measure(low=0)
def weighted_overlap(a, b, *, scale=1.0):
    return scale * ik.iou(a, b)


def compute_dice(a, b):
    return 2 * intersection(a, b) / (a.size + b.size)


def make_batch():
    """Detections and ground truth. The second image has more than 100 objects of one class."""
    grid = np.array([[10 * i, 0, 10 * i + 8, 8] for i in range(104)])
    ground_truth = [
        {"boxes": [[0, 0, 40, 40], [50, 50, 150, 160]], "labels": [0, 1], "iscrowd": [0, 0]},
        {"boxes": grid, "labels": [0] * len(grid)},
    ]
    detections = [
        {"boxes": [[0, 0, 40, 31], [0, 0, 5, 5]], "labels": [0, 1], "scores": [0.9, 0.4]},
        {"boxes": grid + 0.5, "labels": [0] * len(grid), "scores": np.linspace(0.1, 0.8, 104)},
    ]
    return detections, [x | {"image_id": i} for i, x in enumerate(ground_truth)]


def make_mask_batch():
    masks = np.zeros((3, 12, 16), bool)
    masks[0, 1:7, 1:9] = masks[1, 2:7, 1:9] = masks[2, 8:, 10:] = True
    detections = [{"masks": masks[1:], "labels": [0, 1], "scores": [0.9, 0.4]}]
    return detections, [{"masks": masks[[0, 2]], "labels": [0, 0]}]


def build_yolo():
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.tasks import DetectionModel

    config = {
        "nc": 2,
        "reg_max": 2,
        "backbone": [[-1, 1, "Conv", [8, 3, 2]] for _ in range(3)],
        "head": [[[2], 1, "Detect", ["nc"]]],
    }
    model = DetectionModel(config, verbose=False)
    model.args = get_cfg()
    return model


def probe_measures(measures):
    return {name: [repr(x), x(PREDICTIONS, TARGETS).tolist()] for name, x in measures.items()}


def probe_modules(modules):
    return {name: [repr(x), x(PREDICTIONS, TARGETS).item()] for name, x in modules.items()}


def probe_results(results):
    def probe(result):
        matches = result.matches()
        return {
            "summary": result.summary,
            "per_class": {str(name): x for name, x in result.per_class.items()},
            "settings": [repr(result.measure), result.protocol, result.max_detections],
            "images": [result.images, result.images_with_detections],
            "best_f1": result.best_f1(),
            "curves": [x.sum() for x in result.curves.values()],
            "matches": [matches.object.tolist(), matches.outcome.tolist()],
            "overlap": matches.overlap[matches.outcome == "true"].tolist(),
        }

    return {name: probe(x) for name, x in results.items()}


def probe_metrics(metrics):
    return {name: x.compute().summary for name, x in metrics.items()}


def probe_diagnoses(stored):
    def probe(result):
        return {
            "counts": result.counts,
            "errors": result.analyze_errors(),
            "confusion": result.compute_confusion_matrix().tolist(),
            "worst_images": result.find_worst_images(2),
        }

    matches, comparison = stored["matches"], stored["comparison"]
    return {
        "results": probe_results(stored["results"]),
        "diagnoses": {name: probe(x) for name, x in stored["results"].items()},
        "matches": [matches.error.tolist(), matches.nearest_object.tolist()],
        "comparison": [comparison.difference, *comparison.interval],
    }


def probe_torchmetrics(metric):
    return {name: x.tolist() for name, x in metric.compute().items()}


def probe_program(program):
    boxes = torch.cat([PREDICTIONS, TARGETS]).float()
    return [x.tolist() for x in program.module()(boxes, torch.linspace(0.2, 0.9, len(boxes)))]


def probe_retinanet(model):
    targets = [{"boxes": torch.tensor([[2.0, 3, 20, 18]]), "labels": torch.tensor([1])}]
    return model(list(IMAGES), targets)["bbox_regression"].item()


def probe_transformers_hook(loss_function):
    config = SimpleNamespace(
        class_cost=1,
        bbox_cost=5,
        giou_cost=2,
        num_labels=2,
        eos_coefficient=0.1,
        auxiliary_loss=False,
        bbox_loss_coefficient=5,
        giou_loss_coefficient=2,
    )
    boxes = torch.linspace(0.2, 0.7, 24).reshape(1, 6, 4)
    logits = torch.linspace(-1, 1, 18).reshape(1, 6, 3)
    labels = [{"class_labels": torch.tensor([1, 0]), "boxes": boxes[0, [4, 1]] + 0.03}]
    return loss_function(logits, labels, "cpu", boxes, config)[0].item()


def probe_ultralytics(model):
    stored_criterion = model(YOLO_BATCH)[0].tolist()
    model.criterion = model.init_criterion()
    return [stored_criterion, model(YOLO_BATCH)[0].tolist()]


PROBES = {
    "measures": probe_measures,
    "modules": probe_modules,
    "metrics": probe_metrics,
    "results": probe_results,
    "diagnoses": probe_diagnoses,
    "torchmetrics": probe_torchmetrics,
    "retinanet": probe_retinanet,
    "transformers_hook": probe_transformers_hook,
    "ultralytics": probe_ultralytics,
}
