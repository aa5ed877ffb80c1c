"""The arrays that pycocotools accumulates, in which -1 stands for no ground truth."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ioukit._backends.host import jit
from ioukit._utils.typing import Array
from ioukit.evaluation._data.annotations import Dataset
from ioukit.evaluation._match.geometry import build_geometry
from ioukit.evaluation._score import score_dataset
from ioukit.evaluation._score.settings import Settings
from ioukit.measures import iou

_EPSILON = float(np.spacing(1))


def compute_coco_arrays(
    dataset: Dataset,
    settings: Settings,
    area_ranges: Sequence[Sequence[float]],
    limits: Sequence[int],
) -> dict[str, Array]:
    """Evaluate T thresholds, R recalls, K classes, A area ranges and M ascending limits.

    Returns:
        `precision` and `scores` as (T, R, K, A, M), and `recall` as (T, K, A, M).
    """
    recalls, detections = np.array(settings.recall_points), dataset.detections
    shape = len(dataset.classes), len(area_ranges), len(limits), len(settings.thresholds)
    curves, recall = np.full((*shape, 2, len(recalls)), -1.0), np.full(shape, -1.0)
    areas = detections.areas
    if areas is None and settings.options["iou_type"] == "keypoints":
        areas = build_geometry(detections.shapes, detections.shapes, iou).detections.areas
    elif areas is None:
        areas = settings.build_search(dataset).geometry.detections.areas
    if areas is None:  # the shapes have no metrics by size
        area_ranges, areas = area_ranges[:1], np.zeros(len(detections))
    for a, (low, high) in enumerate(area_ranges):
        # The matches under a lower limit are a subset of these, since matching is greedy.
        protocol = replace(settings.protocol, area_ranges={"": (low, high)})
        scores = score_dataset(dataset, replace(settings, protocol=protocol))
        columns = detections.image_indices, dataset.scores, (areas < low) | (areas > high)
        for k, score in enumerate(scores.by_class):
            if score.is_counted.any():
                images, confidences, is_out_of_range = (x[score.detection_rows] for x in columns)
                _sample_curves(
                    images,
                    confidences,
                    is_out_of_range,
                    score.candidate_indices,
                    score.matched_objects,
                    score.is_counted,
                    np.array(limits, np.int64),
                    recalls,
                    curves[k, a],
                    recall[k, a],
                )
    precision, confidence = curves.transpose(4, 3, 5, 0, 1, 2).copy()
    recall = recall.transpose(3, 0, 1, 2).copy()
    return {"precision": precision, "recall": recall, "scores": confidence}


@jit
def _sample_curves(
    images: Array,
    confidences: Array,
    is_out_of_range: Array,
    candidates: Array,
    matched_objects: Array,
    is_counted: Array,
    limits: Array,
    recalls: Array,
    curves: Array,
    recall: Array,
) -> None:
    """Fill one class's `curves` (M, T, 2, R) and `recall` (M, T), from its detections by score."""
    object_count = image_count = 0
    for flag in is_counted:
        object_count += flag
    for image in images:
        image_count = max(image_count, image + 1)
    image_counts, ranks = np.zeros(image_count, np.int64), np.empty(len(images), np.int64)
    for i in range(len(images)):
        ranks[i] = image_counts[images[i]]
        image_counts[images[i]] += 1
    in_range_counts, points = np.zeros(len(images) + 1, np.int64), np.empty((object_count, 2))
    for m in range(len(limits)):
        for i in range(len(images)):
            is_scored = ranks[i] < limits[m] and not is_out_of_range[i]
            in_range_counts[i + 1] = in_range_counts[i] + is_scored
        for t in range(matched_objects.shape[1]):
            true_count = matched_count = 0
            for n in range(len(candidates)):
                i, j = candidates[n], matched_objects[n, t]
                if j < 0 or ranks[i] >= limits[m]:
                    continue
                matched_count += not is_out_of_range[i]
                if is_counted[j]:
                    true_count += 1
                    total = true_count + in_range_counts[i + 1] - matched_count
                    points[true_count - 1, 0] = true_count / (total + _EPSILON)
                    points[true_count - 1, 1] = confidences[i]
            recall[m, t] = true_count / object_count
            for k in range(true_count - 1, 0, -1):
                points[k - 1, 0] = max(points[k - 1, 0], points[k, 0])
            k = 0
            for r in range(len(recalls)):
                while k < true_count and (k + 1) / object_count < recalls[r]:
                    k += 1
                for column in range(2):
                    curves[m, t, column, r] = points[k, column] if k < true_count else 0.0
                if recalls[r] == 0 and len(images):  # the first detection reaches it, even if false
                    curves[m, t, 1, r] = confidences[0]
