"""use_scores=False: precision, recall and F1 in place of AP."""

from typing import Any

import numpy as np

from ioukit.evaluation._data.annotations import Dataset, format_option, take_flags
from ioukit.evaluation._match.greedy import ClassScore
from ioukit.evaluation._score.base import Metrics, Protocol

METRIC_NAMES = ("precision", "recall", "F1")


def apply_unscored_defaults(options: Any, protocol: Protocol) -> None:
    """Refuse the options that rank detections, and set the defaults in place."""
    points, limit = options["recall_points"], options["max_detections"]
    is_given = {
        "max_detections": limit is not None and limit != "auto",
        "recall_points": not (points is None or np.array_equal(points, protocol.recall_points)),
        "area_ranges": bool(options["area_ranges"]),
        "protocol": protocol.name == "kitti",  # its matcher samples the scores
    }
    if name := next((name for name, x in is_given.items() if x), None):
        raise ValueError(
            f"{format_option(name)} of {options[name]!r} requires scores, so it does not apply "
            "with use_scores=False (--no-scores)"
        )
    options["max_detections"] = None
    if options["thresholds"] is None:
        options["thresholds"] = 0.5


def compute_f1(dataset: Dataset, scores: list[ClassScore]) -> Metrics:
    """Return the metrics pooled over some classes, and then averaged over the thresholds."""
    true_counts: Any = 0
    kept_counts: Any = 0
    for score in scores:
        may_be_false = ~take_flags(dataset.detections.is_ignored_if_unmatched, score.detection_rows)
        is_matched = score.matched_objects >= 0
        class_counts = (is_matched & score.is_counted[score.matched_objects]).sum(axis=0)
        excluded_counts = (is_matched & may_be_false[score.candidate_indices, None]).sum(axis=0)
        true_counts += class_counts
        kept_counts += class_counts + may_be_false.sum() - excluded_counts
    object_count = sum(int(score.is_counted.sum()) for score in scores)
    metrics: Metrics = {}
    divisors = kept_counts, object_count, (kept_counts + object_count) / 2
    for name, divisor in zip(METRIC_NAMES, divisors, strict=True):
        counts, totals = np.broadcast_arrays(true_counts, divisor)
        ratios = counts[totals > 0] / totals[totals > 0]
        metrics[name] = float(ratios.mean()) if ratios.size else None
    return metrics
