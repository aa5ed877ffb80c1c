"""Error types, and the AP that each one costs.

References:
    Bolya et al., "TIDE: A General Toolbox for Identifying Object Detection Errors", 2008.08115.
"""

from typing import NamedTuple, TypedDict

import numpy as np

from ioukit._backends.host import argsort_descending
from ioukit._utils.typing import Array
from ioukit.evaluation._data.annotations import take_flags
from ioukit.evaluation._diagnose.outcomes import FALSE, TRUE, Outcomes
from ioukit.evaluation._match.greedy import compute_ap
from ioukit.evaluation._match.kernels import group_rows

ERROR_NAMES = ("classification", "localization", "both", "duplicate", "background", "missed")
CLASSIFICATION, LOCALIZATION, BOTH, DUPLICATE, BACKGROUND, MISSED = range(len(ERROR_NAMES))
NO_ERROR = -1

_BACKGROUND_THRESHOLD = 0.1


class ErrorMetrics(TypedDict):
    """How often one type of error occurs, and how much AP would rise without it."""

    count: int
    ap_gain: float | None


class Errors(NamedTuple):
    """For D detections and M objects."""

    codes: Array
    """(D,): a false positive's index into `ERROR_NAMES`, and otherwise NO_ERROR."""
    target_rows: Array
    """(D,): the object that a classification or localization error refers to, or -1."""
    nearest_rows: Array
    """(D,): the object that a false positive overlaps most, or -1."""
    nearest_overlaps: Array
    """(D,): its overlap, or NaN."""
    is_missed: Array
    """(M,): the object has no match, and no classification or localization error refers to it."""


def classify_errors(outcomes: Outcomes) -> Errors:
    objects, detections = outcomes.dataset.ground_truth, outcomes.dataset.detections
    rows = np.flatnonzero(outcomes.codes == FALSE)
    object_rows, overlaps = _find_nearest_objects(outcomes, rows)
    other_rows = object_rows[1, rows]
    same_overlaps, other_overlaps = overlaps[:, rows]

    thresholds = outcomes.thresholds[detections.class_indices[rows]]
    background_thresholds = np.minimum(thresholds, _BACKGROUND_THRESHOLD)
    other_thresholds = np.append(outcomes.thresholds[objects.class_indices], np.inf)[other_rows]
    rules = {  # the first that applies
        LOCALIZATION: (same_overlaps >= background_thresholds) & (same_overlaps <= thresholds),
        CLASSIFICATION: other_overlaps >= other_thresholds,
        DUPLICATE: same_overlaps > thresholds,
        BACKGROUND: other_overlaps <= background_thresholds,
    }
    codes = np.full(len(detections), NO_ERROR, np.int8)
    codes[rows] = np.select(list(rules.values()), list(rules), BOTH)

    target_rows = np.select([codes == LOCALIZATION, codes == CLASSIFICATION], object_rows, -1)
    is_missed = outcomes.is_missed.copy()
    is_missed[target_rows[target_rows >= 0]] = False
    nearest_rows = np.where(overlaps[0] >= overlaps[1], *object_rows)
    nearest_overlaps = np.where(nearest_rows >= 0, overlaps.max(axis=0), np.nan)
    return Errors(codes, target_rows, nearest_rows, nearest_overlaps, is_missed)


def _find_nearest_objects(outcomes: Outcomes, detection_rows: Array) -> tuple[Array, Array]:
    """Return object rows and overlaps as (2, D): of the detection's class, then of any other."""
    objects, detections = outcomes.dataset.ground_truth, outcomes.dataset.detections
    nearest_rows = np.full((2, len(detections)), -1)
    max_overlaps = np.full((2, len(detections)), -np.inf)
    # A positive bound lets the search skip disjoint pairs.
    min_overlap = outcomes.thresholds.min(initial=np.finfo(float).tiny)
    pairs = outcomes.find_pairs(detection_rows, np.arange(len(objects)), min_overlap)
    for rows, object_rows, overlaps in pairs:
        is_other = detections.class_indices[rows] != objects.class_indices[object_rows]
        overlaps[is_other & take_flags(objects.is_crowd, object_rows)] = -np.inf
        slots = is_other * len(detections) + rows
        np.maximum.at(max_overlaps.reshape(-1), slots, overlaps)
        best = np.flatnonzero((overlaps == max_overlaps.take(slots)) & (overlaps > -np.inf))
        slots, first = np.unique(slots[best], return_index=True)
        nearest_rows.put(slots, object_rows[best[first]])
    return nearest_rows, max_overlaps


def measure_errors(outcomes: Outcomes) -> dict[str, ErrorMetrics]:
    errors = classify_errors(outcomes)
    counts = np.bincount(errors.codes[errors.codes != NO_ERROR], minlength=len(ERROR_NAMES))
    counts[MISSED] = errors.is_missed.sum()
    gains = _compute_gains(outcomes, errors)
    return {
        name: {"count": int(count), "ap_gain": gain}
        for name, count, gain in zip(ERROR_NAMES, counts, gains, strict=True)
    }


def _compute_gains(outcomes: Outcomes, errors: Errors) -> list[float | None]:
    dataset = outcomes.dataset
    objects, detections = dataset.ground_truth, dataset.detections
    object_counts, missed_counts = (
        np.bincount(objects.class_indices[mask], minlength=len(dataset.classes))
        for mask in (outcomes.is_counted, errors.is_missed)
    )
    scored_classes = np.flatnonzero(object_counts)
    if not len(scored_classes):
        return [None] * len(ERROR_NAMES)
    rows = np.flatnonzero((outcomes.codes == TRUE) | (outcomes.codes == FALSE)).astype(np.int32)
    rows, _ = group_rows(detections.image_indices, rows, len(dataset.images))
    rows = rows[argsort_descending(dataset.scores[rows])]
    codes, classes = errors.codes[rows], detections.class_indices[rows]
    sort_keys = -dataset.scores[rows]

    def compute_map(order: Array, is_true: Array, classes: Array, counts: Array) -> float:
        order, starts = group_rows(classes, order.astype(np.int32), len(dataset.classes))
        indices = np.flatnonzero(is_true[order])
        true_starts, true_classes = indices.searchsorted(starts), classes[order[indices]]
        true_counts = np.arange(1, len(indices) + 1) - true_starts[true_classes]
        precision = true_counts / (indices + 1 - starts[true_classes])
        totals = np.diff(true_starts)[:, None, None], counts.clip(1)[:, None]
        points = outcomes.scores.settings.recall_points
        ap = compute_ap(precision[None, None], true_starts, *totals, points)
        return float(ap[scored_classes].mean())

    # An undetected object goes to the highest-scoring error that refers to it.
    targets = errors.target_rows[rows]
    fixable = np.flatnonzero(np.append(outcomes.is_missed, False)[targets])
    fixable = np.sort(fixable[np.unique(targets[fixable], return_index=True)[1]])
    is_true, all_indices = codes == NO_ERROR, np.arange(len(rows))
    fixed_maps = []
    for code in range(MISSED):
        fixed = fixable[codes[fixable] == code]
        is_fixed_true, fixed_classes = is_true.copy(), classes.copy()
        is_fixed_true[fixed], fixed_classes[fixed] = True, objects.class_indices[targets[fixed]]
        order = np.flatnonzero(codes != code)
        if code == CLASSIFICATION:  # it follows the detections of its new class that tie with it
            indices = np.searchsorted(sort_keys[order], sort_keys[fixed], "right")
        else:
            indices = np.searchsorted(order, fixed)
        order = np.insert(order, indices, fixed)
        fixed_maps.append(compute_map(order, is_fixed_true, fixed_classes, object_counts))
    fixed_maps.append(compute_map(all_indices, is_true, classes, object_counts - missed_counts))
    baseline = compute_map(all_indices, is_true, classes, object_counts)
    return [x - baseline for x in fixed_maps]
