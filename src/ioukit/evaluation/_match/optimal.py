"""Match without scores: as many pairs as possible, and then the highest total overlap."""

import numpy as np

from ioukit._operators.assignment.sparse_solver import match_pairs
from ioukit._utils.typing import Array
from ioukit.evaluation._data.annotations import Instances, take_flags
from ioukit.evaluation._match.greedy import ClassScore, MatchTask
from ioukit.evaluation._match.kernels import group_rows

_MAX_OVERLAP = 1e6
"""Bounds the weights of an unbounded measure, so that the count of pairs still comes first."""


def match_optimally(task: MatchTask) -> list[ClassScore]:
    dataset, thresholds = task.dataset, task.thresholds
    objects, detections = dataset.ground_truth, dataset.detections
    object_rows = np.arange(len(objects), dtype=np.int32)
    detection_rows = task.detection_rows
    if detection_rows is None:
        detection_rows = np.arange(len(detections), dtype=np.int32)
    is_counted = ~take_flags(objects.is_crowd, object_rows)
    is_counted &= ~take_flags(objects.is_ignored, object_rows)
    codes = [dataset.encode_pairs(x.image_indices, x.class_indices) for x in (objects, detections)]
    batches = task.search.find_in_images(
        thresholds.min(initial=1), codes[0], codes[1], (detection_rows, object_rows)
    )
    empty = object_rows[:0], object_rows[:0], np.empty(0)
    rows, columns, overlaps = map(np.concatenate, zip(empty, *batches, strict=True))
    candidates, rows = np.unique(rows, return_inverse=True)
    matches = np.full((len(candidates), thresholds.shape[1]), -1, np.int32)
    for index, (limits, matched) in enumerate(zip(thresholds.T, matches.T, strict=True)):
        is_reached = overlaps >= limits[objects.class_indices[columns]]
        # An ignored object takes any number of detections, each by its highest overlap.
        pairs = np.flatnonzero(is_reached & ~is_counted[columns])
        pairs = pairs[np.argsort(-overlaps[pairs], stable=True)]
        absorbed, first = np.unique(rows[pairs], return_index=True)
        matched[absorbed] = columns[pairs[first]]
        pairs = np.flatnonzero(is_reached & is_counted[columns])
        chosen = _solve_matching(rows[pairs], columns[pairs], overlaps[pairs])
        matched[chosen[:, 0]] = chosen[:, 1]
        task.progress("Matching", index + 1, thresholds.shape[1])

    def split_classes(instances: Instances, rows: Array) -> list[Array]:
        rows, starts = group_rows(instances.class_indices, rows, len(thresholds) + 1)
        return np.split(rows, starts[1:-1])[:-1]  # the last are the skipped detections

    positions, scores = np.full(len(detections), -1), []
    positions[candidates] = np.arange(len(candidates))
    no_values = np.full((1, thresholds.shape[1]), np.nan)
    groups = split_classes(objects, object_rows), split_classes(detections, detection_rows)
    for class_objects, class_detections in zip(*groups, strict=True):
        indices = np.flatnonzero(positions[class_detections] >= 0)
        matched = matches[positions[class_detections[indices]]]
        counted = is_counted[class_objects]
        recall = ((matched >= 0) & is_counted[matched]).sum(axis=0) / (counted.sum() or np.nan)
        matched = np.where(matched < 0, -1, class_objects.searchsorted(matched))
        metrics = no_values, recall[None], no_values[:0], no_values.T[:, :0]
        scores.append(
            ClassScore(class_objects, counted, class_detections, indices, matched, *metrics)
        )
    return scores


def _solve_matching(rows: Array, columns: Array, overlaps: Array) -> Array:
    """Return the matched (row, column) pairs."""
    if not len(rows):
        return np.empty((0, 2), np.int64)
    shape = int(rows.max()) + 1, int(columns.max()) + 1
    overlaps = overlaps.clip(-_MAX_OVERLAP, _MAX_OVERLAP) - overlaps.min()
    # One more pair outweighs all the overlap that an augmenting path can lose. Such a path
    # continues only through rows that have a choice.
    path_length = np.count_nonzero(np.bincount(rows) > 1) + 1
    weights = overlaps + (overlaps.max() * path_length + 1)
    return match_pairs(rows, columns, weights, shape, 0)[0]
