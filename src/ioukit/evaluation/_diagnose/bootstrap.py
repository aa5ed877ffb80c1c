"""AP under resampled images, from the matches of one evaluation.

Matching is independent between images, so a resample only gives each image an integer weight.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ioukit._backends.host import jit
from ioukit._utils.typing import Array
from ioukit.evaluation._data.annotations import take_flags
from ioukit.evaluation._score import Scores

_UNMATCHED, _TRUE, _IGNORED = range(3)


class ClassRanking(NamedTuple):
    """One class's D detections by descending score, of which K have a match at some threshold."""

    object_images: Array
    """The image of each counted object."""
    images: Array
    """(D,)"""
    is_false_if_unmatched: Array
    """(D,): the detection is a false positive unless it has a match."""
    matched_indices: Array
    """(K,), ascending."""
    outcomes: Array
    """(K, T): _UNMATCHED, _TRUE or _IGNORED."""


def build_rankings(scores: Scores, image_indices: Array) -> list[ClassRanking]:
    """Return the classes with ground truth. `image_indices` is each image's row of the weights."""
    dataset, rankings = scores.dataset, []
    for score in scores.by_class:
        if not score.is_counted.any():
            continue
        has_match = (score.matched_objects >= 0).any(axis=1)
        indices = score.candidate_indices[has_match].astype(np.int64)
        object_outcomes = np.append(np.where(score.is_counted, _TRUE, _IGNORED), _UNMATCHED)
        # Detections after the last match cannot change AP.
        rows = score.detection_rows[: indices.max(initial=-1) + 1]
        object_rows = score.object_rows[score.is_counted]
        ranking = ClassRanking(
            image_indices[dataset.ground_truth.image_indices[object_rows]],
            image_indices[dataset.detections.image_indices[rows]],
            ~take_flags(dataset.detections.is_ignored_if_unmatched, rows),
            indices,
            object_outcomes.astype(np.int8)[score.matched_objects[has_match]],
        )
        rankings.append(ranking)
    return rankings


def compute_weighted_map(
    rankings: Sequence[ClassRanking], weights: Array, recall_points: tuple[float, ...] | str
) -> Array:
    """Return the mAP of each column of `weights` (images, R), or NaN if it has no objects."""
    recalls = np.array(() if isinstance(recall_points, str) else recall_points, float)
    total, class_counts = np.zeros((2, weights.shape[1]))
    for ranking in rankings:
        _add_weighted_ap(*ranking, weights, recalls, total, class_counts)
    return np.asarray(total / np.where(class_counts, class_counts, np.nan))


@jit
def _add_weighted_ap(
    object_images: Array,
    images: Array,
    is_false_if_unmatched: Array,
    matched_indices: Array,
    outcomes: Array,
    weights: Array,
    recalls: Array,
    total: Array,
    class_counts: Array,
) -> None:
    """Add one class's AP to `total`. Without `recalls`, integrate over every recall.

    The inner loops run over resamples, so that they vectorize.
    """
    threshold_count, resample_count = outcomes.shape[1], weights.shape[1]
    object_counts = np.zeros(resample_count, np.int32)
    false_counts = np.zeros(resample_count, np.int32)
    true_counts = np.zeros((threshold_count, resample_count), np.int32)
    matched_counts = np.zeros((threshold_count, resample_count), np.int32)
    max_precision = np.zeros((threshold_count, resample_count))
    unsampled_counts = np.full((threshold_count, resample_count), len(recalls))
    next_recalls = np.full(true_counts.shape, recalls[-1] if len(recalls) else -1.0)
    sums, reached_recalls = np.zeros(resample_count), np.zeros(resample_count)
    for image in object_images:
        for r in range(resample_count):
            object_counts[r] += weights[image, r]

    # The first pass counts. The second removes detections from the lowest score up, so that
    # interpolated precision is a running maximum.
    for sign in (1, -1):
        k = 0 if sign > 0 else len(matched_indices) - 1
        for step in range(len(images)):
            i = step if sign > 0 else len(images) - 1 - step
            image = images[i]
            is_matched = k >= 0 and matched_indices[k] == i
            for t in range(threshold_count if is_matched else 0):
                if outcomes[k, t] == _TRUE and sign < 0:
                    for r in range(resample_count):
                        reached_recalls[r] = true_counts[t, r] / max(object_counts[r], 1)
                    for r in range(resample_count):
                        while next_recalls[t, r] > reached_recalls[r]:
                            sums[r] += max_precision[t, r]
                            count = unsampled_counts[t, r] = unsampled_counts[t, r] - 1
                            next_recalls[t, r] = recalls[count - 1] if count else -1.0
                    for r in range(resample_count):
                        true = true_counts[t, r]
                        kept_count = np.int32(true + false_counts[r] - matched_counts[t, r])
                        max_precision[t, r] = max(max_precision[t, r], true / max(kept_count, 1))
                    for r in range(0 if len(recalls) else resample_count):
                        sums[r] += max_precision[t, r] * weights[image, r]
                if outcomes[k, t] == _TRUE:
                    for r in range(resample_count):
                        true_counts[t, r] += sign * weights[image, r]
                if outcomes[k, t] != _UNMATCHED and is_false_if_unmatched[i]:
                    for r in range(resample_count):
                        matched_counts[t, r] += sign * weights[image, r]
            k += sign * is_matched
            if is_false_if_unmatched[i]:
                for r in range(resample_count):
                    false_counts[r] += sign * weights[image, r]

    for r in range(resample_count):
        if object_counts[r]:
            for t in range(threshold_count):
                sums[r] += unsampled_counts[t, r] * max_precision[t, r]
            point_count = len(recalls) if len(recalls) else object_counts[r]
            total[r] += sums[r] / (point_count * threshold_count)
            class_counts[r] += 1
