"""Counts of confident detections: by pair of classes, and by image."""

from itertools import groupby
from operator import itemgetter
from typing import TypedDict

import numpy as np

from ioukit._backends.host import argsort_descending
from ioukit._utils.typing import Array
from ioukit.evaluation._data.annotations import Id
from ioukit.evaluation._diagnose.outcomes import Outcomes

DEFAULT_MIN_SCORE = 0.25


class ImageCounts(TypedDict):
    """One image's true positives, false positives and false negatives."""

    image: Id
    true: int
    false: int
    missed: int


def count_confusions(outcomes: Outcomes, min_score: float) -> Array:
    objects, detections = outcomes.dataset.ground_truth, outcomes.dataset.detections
    true_rows, false_rows, undetected_rows = outcomes.split_outcomes(min_score)
    false_rows = false_rows[argsort_descending(outcomes.dataset.scores[false_rows])]
    matched_rows, is_matched = outcomes.object_rows.copy(), np.zeros(len(objects), bool)
    batches = outcomes.find_pairs(false_rows, undetected_rows, outcomes.thresholds.min(initial=1))
    for rows, object_rows, overlaps in batches:
        classes = objects.class_indices[object_rows]
        is_confused = (classes != detections.class_indices[rows]) & ~is_matched[object_rows]
        is_confused &= overlaps >= outcomes.thresholds[classes]
        pairs = zip(*(x[is_confused].tolist() for x in (rows, object_rows, overlaps)), strict=True)
        for row, group in groupby(pairs, itemgetter(0)):
            if unmatched := [pair for pair in group if not is_matched[pair[1]]]:
                matched_rows[row] = object_row = max(unmatched, key=itemgetter(2))[1]
                is_matched[object_row] = True

    background = len(outcomes.dataset.classes)
    matrix = np.zeros((background + 1, background + 1), np.int64)
    rows = np.append(true_rows, false_rows)
    object_classes = np.append(objects.class_indices, background)[matched_rows[rows]]
    np.add.at(matrix, (object_classes, detections.class_indices[rows]), 1)
    missed_rows = undetected_rows[~is_matched[undetected_rows]]
    np.add.at(matrix[:, background], objects.class_indices[missed_rows], 1)
    return matrix


def rank_images(outcomes: Outcomes, count: int | None, min_score: float) -> list[ImageCounts]:
    dataset = outcomes.dataset
    inputs = dataset.detections, dataset.detections, dataset.ground_truth
    true, false, missed = (
        np.bincount(instances.image_indices[rows], minlength=len(dataset.images))
        for instances, rows in zip(inputs, outcomes.split_outcomes(min_score), strict=True)
    )
    order = np.lexsort((true, -(false + missed)))[: np.count_nonzero(false + missed)]
    return [
        ImageCounts(
            image=dataset.images[i], true=int(true[i]), false=int(false[i]), missed=int(missed[i])
        )
        for i in order[:count]
    ]
