"""An evaluation under torchmetrics' keys, in which -1 stands for no ground truth."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any, cast

import numpy as np
import torch

from ioukit._utils.typing import Array
from ioukit.compat._coco_arrays import compute_coco_arrays
from ioukit.evaluation._data.annotations import COUNT_DESCRIPTIONS, Dataset
from ioukit.evaluation._diagnose.outcomes import Outcomes
from ioukit.evaluation._result import Evaluation
from ioukit.evaluation._score import Scores, score_dataset
from ioukit.evaluation._score.settings import Settings

_SIZES = ("small", "medium", "large")


def summarize_dataset(
    dataset: Dataset,
    settings: Settings,
    limits: Sequence[int],
    *,
    merges_classes: bool,
    has_class_metrics: bool,
    is_extended: bool,
    warns_of_limit: bool,
) -> dict[str, Any]:
    """`limits` ascend to `settings.max_detections`."""
    settings = replace(settings, protocol=replace(settings.protocol, recall_limits=tuple(limits)))
    options = settings.options | {"class_agnostic": merges_classes}
    scores = score_dataset(dataset, replace(settings, options=options))
    if merges_classes:
        scores.dataset.classes = [0]  # as in the keys of `ious`
    result = Evaluation(scores)
    for key in ("detections_invalid", *["detections_over_limit"] * warns_of_limit):
        if key in result.counts:
            warnings.warn(f"{COUNT_DESCRIPTIONS[key]}: {result.counts[key]:,}", stacklevel=4)
    summary = cast("dict[str, float | None]", result.summary)
    metrics: dict[str, Any] = {
        "map": summary["AP"],
        "map_50": summary["AP50"],
        "map_75": summary["AP75"],
        **{f"map_{size}": summary[f"AP{size[0]}"] for size in _SIZES},
        **{f"mar_{limit}": summary[f"AR{limit}"] for limit in limits},
        **{f"mar_{size}": summary[f"AR{size[0]}"] for size in _SIZES},
    }
    aps = recalls = None
    if has_class_metrics:
        by_class = (score_dataset(dataset, settings) if merges_classes else scores).by_class
        aps, recalls = [x.ap[0].mean() for x in by_class], [x.recall[0].mean() for x in by_class]
    metrics |= {"map_per_class": aps, f"mar_{limits[-1]}_per_class": recalls}
    for key, value in metrics.items():
        metrics[key] = torch.from_numpy(np.array(value, np.float32)).nan_to_num(-1)
    return metrics | (_compute_extended_summary(scores, limits) if is_extended else {})


def _compute_extended_summary(scores: Scores, limits: Sequence[int]) -> dict[str, Any]:
    area_ranges = list(scores.settings.protocol.area_ranges.values())
    arrays = compute_coco_arrays(scores.dataset, scores.settings, area_ranges, limits)
    overlaps = _compute_overlap_matrices(Outcomes(scores, 0))
    return {"ious": overlaps, **{key: torch.from_numpy(x) for key, x in arrays.items()}}


def _compute_overlap_matrices(outcomes: Outcomes) -> dict[tuple[int, Any], Any]:
    """Map (image, class) to its (detections by score, objects) matrix, or to an empty list."""
    dataset = outcomes.dataset
    keys = product(range(len(dataset.images)), dataset.classes)
    matrices: dict[tuple[int, Any], Any] = {key: [] for key in keys}
    for name, score in zip(dataset.classes, outcomes.scores.by_class, strict=True):
        detections = _group_by_image(score.detection_rows, dataset.detections.image_indices)
        objects = _group_by_image(score.object_rows, dataset.ground_truth.image_indices)
        for image in detections.keys() & objects.keys():
            rows, columns = np.meshgrid(detections[image], objects[image], indexing="ij")
            overlaps = outcomes.search.compute_overlaps(rows.ravel(), columns.ravel())
            matrices[image, name] = torch.from_numpy(overlaps.reshape(rows.shape)).float()
    return matrices


def _group_by_image(rows: Array, image_indices: Array) -> dict[int, list[int]]:
    groups = defaultdict(list)
    for row, image in zip(rows.tolist(), image_indices[rows].tolist(), strict=True):
        groups[image].append(row)
    return groups
