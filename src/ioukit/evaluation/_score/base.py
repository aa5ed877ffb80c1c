"""A protocol: one benchmark's defaults, columns, matcher and metrics."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from ioukit._evaluation_options import ScoringOptions
from ioukit._geometry.formats import FormatName
from ioukit._utils.typing import Array
from ioukit.evaluation._data.annotations import Dataset, Role, format_option, take_flags
from ioukit.evaluation._match.greedy import ClassScore, GreedyMatcher, MatchTask
from ioukit.evaluation._match.optimal import match_optimally

Metrics = dict[str, float | None]
ThresholdLookup = Callable[[float], int | None]
"""Return the index of an overlap threshold, or None if it was not evaluated."""

METRIC_NAMES = ("precision", "recall", "F1")
"""The metrics with use_scores=False."""

_MAX_AREA = np.finfo(float).max
# Both ends are included, as in pycocotools.
_AREA_RANGES = {"": (0, _MAX_AREA), "s": (0, 32**2), "m": (32**2, 96**2), "l": (96**2, _MAX_AREA)}


@dataclass(frozen=True, kw_only=True)
class Protocol:
    name: str
    thresholds: tuple[float, ...] | dict[str, float] = (0.5,)
    recall_points: tuple[float, ...] | Literal["all"]
    """Where AP samples the interpolated precision. "all" integrates over every recall."""
    max_detections: int | None = None
    iou_types: tuple[str, ...] = ("bbox", "segm")
    """The first is what the default, "bbox", stands for."""
    default_fmt: FormatName | None = None
    extra_columns: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The further keys to read from dicts of arrays, each with the shape of one row."""
    area_ranges: Mapping[str, tuple[float, float]] = field(default_factory=_AREA_RANGES.copy)
    """All objects, then each size, by the suffix of its keys."""
    uses_areas: bool = False
    """Otherwise each size's metrics are None."""
    recall_limits: tuple[int, ...] = (1, 10, 100)
    """The detections for each image and class behind AR1, AR10 and so on."""
    table_keys: tuple[str, ...] = ("AP", "AP50", "AP75")
    """The metrics that are printed for each class."""
    prefers_unmatched: bool = False
    """Take the best unmatched object. Otherwise take the best, and fail if it is matched."""
    has_class_rules: bool = False
    """Its rules depend on the class, so classes cannot be merged."""
    ignores_difficult: bool = False
    is_strict: bool = False
    """An overlap must exceed the threshold, not only reach it."""
    is_inclusive: bool = False

    def is_default_for(self, dataset: Dataset) -> bool:
        return False

    def validate_arguments(self, arguments: Mapping[str, Any]) -> None:
        """Raise for a resolved argument that this protocol does not support."""
        if self.has_class_rules and arguments["class_agnostic"]:
            raise ValueError(
                f"{format_option('class_agnostic')} does not apply to protocol={self.name!r}, "
                "which has rules for each class. Give protocol='coco'"
            )

    def check_columns(self, role: Role, names: Container[str]) -> None:
        """Raise if an input lacks one of `extra_columns` that is required."""

    def prepare_dataset(self, dataset: Dataset, options: ScoringOptions) -> None:
        """Replace columns of `dataset`, which is a shallow copy, before anything is measured."""
        objects = dataset.ground_truth
        if not options["use_crowds"]:
            objects.is_crowd = None
        if self.ignores_difficult and (flags := objects.is_difficult) is not None:
            objects.is_ignored = flags if objects.is_ignored is None else flags | objects.is_ignored

    def resolve_max_detections(self, dataset: Dataset) -> int | None:
        """Return the limit that max_detections="auto" stands for."""
        return self.max_detections

    def match(self, task: MatchTask) -> list[ClassScore]:
        if not task.use_scores:
            return match_optimally(task)
        ranges = list(self.area_ranges.values()) if self.uses_areas else []
        matcher = GreedyMatcher(task, ranges, self.recall_limits, self.prefers_unmatched)
        return matcher.match_classes()

    def compute_metrics(self, scores: list[ClassScore], find_threshold: ThresholdLookup) -> Metrics:
        """Return the means over some classes. For one class, this is its row of `per_class`."""
        scores = [x for x in scores if x.is_counted.any()]
        ap, recall = np.array([x.ap for x in scores]), np.array([x.recall for x in scores])
        limited_recall = np.array([x.limited_recall for x in scores])
        sizes = list(enumerate(self.area_ranges))[1:]
        return {
            "AP": compute_mean(ap, 0),
            "AP50": compute_mean(ap, 0, find_threshold(0.5)),
            "AP75": compute_mean(ap, 0, find_threshold(0.75)),
            **{f"AP{size}": compute_mean(ap, row) for row, size in sizes},
            **{f"AR{x}": compute_mean(limited_recall, i) for i, x in enumerate(self.recall_limits)},
            **{f"AR{size}": compute_mean(recall, row) for row, size in sizes},
        }

    def compute_summary(
        self, dataset: Dataset, scores: list[ClassScore], find_threshold: ThresholdLookup
    ) -> Metrics:
        return self.compute_metrics(scores, find_threshold)


def compute_mean(table: Array, row: int, column: int | slice | None = slice(None)) -> float | None:
    """Average a table of (classes, rows, thresholds) over its classes that are not NaN."""
    if not len(table) or row >= table.shape[1] or column is None:
        return None
    values = table[:, row, column]
    values = values[~np.isnan(values)]
    return float(values.mean()) if values.size else None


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
