"""Counts of confident detections: by pair of classes, and by image."""

from typing import TypedDict

import numpy as np

from ioukit._backends.host import argsort_descending, jit
from ioukit._utils.typing import Array
from ioukit.evaluation._data.annotations import Id
from ioukit.evaluation._diagnose.outcomes import FALSE, TRUE, Outcomes

DEFAULT_MIN_SCORE = 0.25


class ImageCounts(TypedDict):
    """One image's true positives, false positives and false negatives."""

    image: Id
    true: int
    false: int
    missed: int


def count_confusions(outcomes: Outcomes, min_score: float) -> Array:
    objects, detections = outcomes.dataset.ground_truth, outcomes.dataset.detections
    true_rows, false_rows = (outcomes.select_confident(x, min_score) for x in (TRUE, FALSE))
    false_rows = false_rows[argsort_descending(outcomes.dataset.scores[false_rows])]
    undetected_rows = outcomes.find_undetected(true_rows)

    matched_rows, is_matched = outcomes.object_rows.copy(), np.zeros(len(objects), bool)
    min_overlap = outcomes.thresholds.min(initial=1)
    for rows, object_rows, overlaps in outcomes.find_pairs(
        false_rows, undetected_rows, min_overlap
    ):
        classes = objects.class_indices[object_rows]
        is_confused = classes != detections.class_indices[rows]
        is_confused &= overlaps >= outcomes.thresholds[classes]
        pairs = rows[is_confused], object_rows[is_confused], overlaps[is_confused]
        _match_in_order(*pairs, matched_rows, is_matched)

    background = len(outcomes.dataset.classes)
    matrix = np.zeros((background + 1, background + 1), np.int64)
    rows = np.append(true_rows, false_rows)
    object_classes = np.append(objects.class_indices, background)[matched_rows[rows]]
    np.add.at(matrix, (object_classes, detections.class_indices[rows]), 1)
    missed_rows = undetected_rows[~is_matched[undetected_rows]]
    np.add.at(matrix[:, background], objects.class_indices[missed_rows], 1)
    return matrix


@jit
def _match_in_order(
    detections: Array, objects: Array, overlaps: Array, matched_rows: Array, is_matched: Array
) -> None:
    """Give each detection its best unmatched object. The pairs are grouped by detection."""
    best = -1
    for pair in range(len(detections)):
        if not is_matched[objects[pair]] and (best < 0 or overlaps[pair] > overlaps[best]):
            best = pair
        is_last = pair + 1 == len(detections) or detections[pair + 1] != detections[pair]
        if is_last and best >= 0:
            matched_rows[detections[pair]], is_matched[objects[best]] = objects[best], True
            best = -1


def rank_images(outcomes: Outcomes, count: int | None, min_score: float) -> list[ImageCounts]:
    dataset = outcomes.dataset
    true_rows, false_rows = (outcomes.select_confident(x, min_score) for x in (TRUE, FALSE))
    true, false, missed = (
        np.bincount(instances.image_indices[rows], minlength=len(dataset.images))
        for instances, rows in (
            (dataset.detections, true_rows),
            (dataset.detections, false_rows),
            (dataset.ground_truth, outcomes.find_undetected(true_rows)),
        )
    )
    order = np.lexsort((true, -(false + missed)))[: np.count_nonzero(false + missed)]
    return [
        ImageCounts(
            image=dataset.images[i], true=int(true[i]), false=int(false[i]), missed=int(missed[i])
        )
        for i in order[:count]
    ]
