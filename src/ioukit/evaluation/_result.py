"""The result of an evaluation."""

from collections.abc import Mapping
from copy import copy, deepcopy
from functools import cached_property
from typing import Any, NamedTuple, NotRequired, TypedDict, cast

import numpy as np

from ioukit._migrations.states import pad_match_columns
from ioukit._utils.typing import Array
from ioukit._utils.validation import validate_integer, validate_number
from ioukit.evaluation._data.annotations import COUNT_DESCRIPTIONS, Id, Instances, take_flags
from ioukit.evaluation._diagnose import errors as _errors
from ioukit.evaluation._diagnose.confusion import (
    DEFAULT_MIN_SCORE,
    ImageCounts,
    count_confusions,
    rank_images,
)
from ioukit.evaluation._diagnose.outcomes import MISSED, OUTCOME_NAMES, Outcomes
from ioukit.evaluation._match.greedy import CURVE_RECALLS, ClassScore
from ioukit.evaluation._report import format_result
from ioukit.evaluation._score import Scores
from ioukit.evaluation._score.base import compute_f1
from ioukit.evaluation._state import decode_result, encode_result


class Summary(TypedDict):
    """Means over classes, from 0 to 1, or None without ground truth. `AP` is mAP.

    `APr`, `APc` and `APf` are present under the LVIS protocol only, and `precision`, `recall` and
    `F1`, which are pooled over classes, with use_scores=False. KITTI's protocol has only `AP` and
    the keys by difficulty.
    For keypoints, `AR`, `AR50` and `AR75` replace `AR1`, `AR10`, `AR100`, `APs` and `ARs`.
    """

    AP: float | None
    AP50: float | None
    AP75: float | None
    APs: float | None
    APm: float | None
    APl: float | None
    AR1: float | None
    AR10: float | None
    AR100: float | None
    ARs: float | None
    ARm: float | None
    ARl: float | None
    AR: NotRequired[float | None]
    AR50: NotRequired[float | None]
    AR75: NotRequired[float | None]
    APr: NotRequired[float | None]
    APc: NotRequired[float | None]
    APf: NotRequired[float | None]
    AP_easy: NotRequired[float | None]
    AP_moderate: NotRequired[float | None]
    AP_hard: NotRequired[float | None]
    AOS_easy: NotRequired[float | None]
    AOS_moderate: NotRequired[float | None]
    AOS_hard: NotRequired[float | None]
    precision: NotRequired[float | None]
    recall: NotRequired[float | None]
    F1: NotRequired[float | None]


class Matches(NamedTuple):
    """Columns with a row for each detection, in input order, and then for each missed object."""

    image: Array
    label: Array
    """The class, or None for a skipped detection."""
    detection: Array
    """The index from 0 within its file, or within its image's arrays; -1 for a missed object."""
    object: Array
    """The index of the matched or missed object, counted in the same way; -1 for none."""
    score: Array
    overlap: Array
    outcome: Array
    """One of "true", "false", "ignored", "capped", "skipped" and "missed"."""
    error: Array = np.empty(0, np.object_)
    """A key of `analyze_errors`, or None."""
    nearest_object: Array = np.empty(0, np.int64)
    """The index of the object, of any class, that a false positive overlaps most; -1 for none."""
    nearest_label: Array = np.empty(0, np.object_)
    """That object's class, or None."""
    nearest_overlap: Array = np.empty(0)
    """The false positive's overlap with that object, or NaN."""

    def to_dict(self) -> dict[str, Any]:
        """Return copies of the columns, as `pandas.DataFrame` and `polars.DataFrame` take them."""
        return {
            name: x.tolist() if x.dtype == np.object_ else x.copy()
            for name, x in self._asdict().items()
        }


class Evaluation:
    """The result of `ik.evaluate` and `AveragePrecision.compute`.

    Metrics range from 0 to 1, and are None without ground truth.

    Attributes:
        summary: The metrics averaged over classes, as a `Summary`.
        average_recall: The recall with every detection up to `max_detections`.
        counts: How many images, objects and detections were skipped, dropped or repaired, by
            cause. A cause that did not occur has no key.
        notes: Sentences on what else can make the metrics misleading.
        measure: The measure that matched detections to objects.
        iou_type: What was measured: "bbox", "segm", "keypoints" or one of KITTI's types.
        protocol: The protocol's name.
        use_scores: If False, AP is None, and the methods that rank detections raise.
        thresholds: The T thresholds, or a dict with one for each class.
        recall_points: The recalls at which AP samples precision, or "all".
        classes: The classes, in the order of `per_class` and of the confusion matrix.
        max_detections: The limit that was applied, or None.
        images: The number of images.
        recalls: (101,): the recalls at which `curves` are sampled.
    """

    def __init__(self, scores: Scores) -> None:
        dataset, protocol = scores.dataset, scores.settings.protocol
        self._dataset, self._scores, self._settings = dataset, scores, scores.settings
        self.measure, self.protocol = self._settings.measure, protocol.name
        self.iou_type = self._settings.options["iou_type"]
        self.thresholds = copy(self._settings.thresholds)
        self.recall_points = self._settings.recall_points
        self.classes = list(dataset.classes)
        self.max_detections = cast("int | None", self._settings.max_detections)
        self.recalls = CURVE_RECALLS.copy()
        self.images = len(dataset.images)
        self.counts = {
            key: dataset.counts[key] for key in COUNT_DESCRIPTIONS if dataset.counts[key]
        }
        self.notes = list(dataset.notes)
        summary = protocol.compute_summary(dataset, scores.by_class, self._settings.find_threshold)
        self.use_scores = self._settings.options["use_scores"]
        self.summary = cast("Summary", self._compute_f1(scores.by_class) | summary)
        recalls = [x.recall[0] for x in _filter_scored(scores.by_class)]
        self.average_recall = float(np.mean(recalls)) if recalls else None

    def __getstate__(self) -> dict[str, Any]:
        return encode_result(self._scores)

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        Evaluation.__init__(self, decode_result(state))

    def __repr__(self) -> str:
        metrics = cast("dict[str, float | None]", self.summary)
        items = (f"{key}={x if x is None else round(x, 4)}" for key, x in metrics.items())
        return f"Evaluation({', '.join(items)})"

    def __str__(self) -> str:
        return format_result(self)

    @property
    def images_with_detections(self) -> int:
        """The number of images that have at least one detection."""
        return int(np.count_nonzero(np.bincount(self._dataset.detections.image_indices)))

    @cached_property
    def per_class(self) -> dict[Id, dict[str, Any]]:
        """Each class's 12 metrics, its counts of `objects` and `detections`, and its `best_f1`."""
        classes = self._dataset.classes
        counts = np.bincount(self._dataset.detections.class_indices, minlength=len(classes))
        return {
            name: {
                **self._settings.protocol.compute_metrics([score], self._settings.find_threshold),
                **self._compute_f1([score]),
                "objects": int(score.is_counted.sum()),
                "detections": int(count),
                "best_f1": self._compute_best_f1([score], self.threshold_index()),
            }
            for name, score, count in zip(classes, self._scores.by_class, counts, strict=False)
        }

    @property
    def curves(self) -> dict[Id, Array]:
        """The interpolated precision of each class that has ground truth, as (T, 101)."""
        self._check_scores("curves")
        scores = zip(self._dataset.classes, self._scores.by_class, strict=True)
        return {name: score.curve for name, score in scores if score.is_counted.any()}

    def threshold_index(self, threshold: float | None = None) -> int:
        """Find a threshold in `thresholds`.

        Args:
            threshold: By default 0.5, or the first threshold if 0.5 is not among them.

        Returns:
            Its index, which selects a row of each of `curves`.
        """
        value = 0.5 if threshold is None else validate_number(threshold, "threshold")
        index = self._settings.find_threshold(value)
        if index is None and threshold is not None:
            if isinstance(self.thresholds, dict):
                raise ValueError(
                    f"threshold must be None, as each class has its own; got {threshold!r}"
                )
            choices = ", ".join(f"{x:g}" for x in self.thresholds)
            raise ValueError(f"threshold must be one of {choices}; got {threshold!r}")
        return index or 0

    def best_f1(self, threshold: float | None = None) -> dict[str, float | None]:
        """Find the score threshold with the best F1, pooled over the classes with ground truth.

        Args:
            threshold: The overlap threshold, as for `threshold_index`.

        Returns:
            The lowest `score` to keep, and the `f1`, `precision` and `recall` at that score.
        """
        self._check_scores("best_f1")
        return self._compute_best_f1(self._scores.by_class, self.threshold_index(threshold))

    def matches(self, threshold: float | None = None) -> Matches:
        """List which detection matched which object, and which objects were missed.

        Args:
            threshold: The overlap threshold, as for `threshold_index`.

        Returns:
            Columns of shape (detections + missed objects,).
        """
        dataset = self._dataset
        objects, detections = dataset.ground_truth, dataset.detections
        outcomes = self._find_outcomes(threshold)
        errors = _errors.classify_errors(outcomes)
        matched = np.flatnonzero(outcomes.object_rows >= 0)
        missed = np.flatnonzero(outcomes.is_missed)
        overlaps = np.full(len(detections), np.nan)
        overlaps[matched] = outcomes.search.compute_overlaps(matched, outcomes.object_rows[matched])

        def pad_column(values: Array, fill: float) -> Array:
            return np.append(values, np.full(len(missed), fill))

        image_indices = np.append(detections.image_indices, objects.image_indices[missed])
        class_indices = np.append(detections.class_indices, objects.class_indices[missed])
        labels = np.array([*dataset.classes, None], object)
        # The index -1 selects each appended last item.
        object_positions = np.append(_get_positions(objects), -1)
        nearest_rows = pad_column(errors.nearest_rows, -1)
        object_errors = np.where(errors.is_missed[missed], _errors.MISSED, _errors.NO_ERROR)
        return Matches(
            image=np.array(dataset.images, object)[image_indices],
            label=labels[class_indices],
            detection=pad_column(_get_positions(detections), -1),
            object=object_positions[np.append(outcomes.object_rows, missed)],
            score=pad_column(np.where(self.use_scores, dataset.scores, np.nan), np.nan),
            overlap=pad_column(overlaps, np.nan),
            outcome=np.array(OUTCOME_NAMES, object)[pad_column(outcomes.codes, MISSED)],
            error=np.array([*_errors.ERROR_NAMES, None], object)[
                np.append(errors.codes, object_errors)
            ],
            nearest_object=object_positions[nearest_rows],
            nearest_label=labels[np.append(objects.class_indices, -1)[nearest_rows]],
            nearest_overlap=pad_column(errors.nearest_overlaps, np.nan),
        )

    def analyze_errors(self, threshold: float | None = None) -> dict[str, _errors.ErrorMetrics]:
        """Sort false positives and misses into TIDE's six error types.

        Args:
            threshold: The overlap threshold, as for `threshold_index`: 0.5 by default.

        Returns:
            For "classification", "localization", "both", "duplicate", "background" and "missed":
            the `count`, and the `ap_gain` at `threshold` from fixing that type alone.

        >>> truth = [{"boxes": [[0, 0, 10, 10]], "labels": [0]}]
        >>> detections = [{"boxes": [[0, 0, 10, 4]], "labels": [0], "scores": [0.9]}]
        >>> ik.evaluate(truth, detections).analyze_errors()["localization"]
        {'count': 1, 'ap_gain': 1.0}
        """
        self._check_scores("analyze_errors")
        return _errors.measure_errors(self._find_outcomes(threshold))

    def compute_confusion_matrix(
        self, threshold: float | None = None, min_score: float = DEFAULT_MIN_SCORE
    ) -> Array:
        """Count the objects of each class by the class that they were detected as.

        The diagonal holds the true positives. Then each false positive, by descending score,
        takes the best undetected object of another class whose threshold it reaches.

        Args:
            threshold: The overlap threshold, as for `threshold_index`: 0.5 by default.
            min_score: Detections with a lower score are omitted.

        Returns:
            Counts of shape (C + 1, C + 1) for the C `classes`, with the ground truth in rows and
            the detections in columns. The last row and column are the background.

        >>> truth = [{"boxes": [[0, 0, 10, 10]], "labels": ["cat"]}]
        >>> detections = [{"boxes": [[0, 0, 10, 9]], "labels": ["dog"], "scores": [0.9]}]
        >>> ik.evaluate(truth, detections).compute_confusion_matrix().tolist()
        [[0, 1, 0], [0, 0, 0], [0, 0, 0]]
        """
        min_score = validate_number(min_score, "min_score")
        return count_confusions(self._find_outcomes(threshold), min_score)

    def find_worst_images(
        self,
        count: int | None = 10,
        *,
        threshold: float | None = None,
        min_score: float = DEFAULT_MIN_SCORE,
    ) -> list[ImageCounts]:
        """List the images with the most false positives and missed objects.

        Args:
            count: The maximum number of images, or None for all that have an error.
            threshold: The overlap threshold, as for `threshold_index`: 0.5 by default.
            min_score: Detections with a lower score are omitted.

        Returns:
            A row for each `image` with its `true`, `false` and `missed` counts, worst first.

        >>> truth = [{"boxes": [[0, 0, 10, 10]], "labels": [0]}]
        >>> detections = [{"boxes": [[0, 0, 10, 4]], "labels": [0], "scores": [0.9]}]
        >>> ik.evaluate(truth, detections).find_worst_images()
        [{'image': 0, 'true': 0, 'false': 1, 'missed': 1}]
        """
        count = None if count is None else validate_integer(count, "count", minimum=0)
        min_score = validate_number(min_score, "min_score")
        return rank_images(self._find_outcomes(threshold), count, min_score)

    def to_dict(self) -> dict[str, Any]:
        """Return the metrics, settings and counts as JSON values, as `ioukit eval --json` does."""
        thresholds, points = self.thresholds, self.recall_points
        table = self._dataset.metadata.get("table")
        return {
            **({} if table is None else {"table": deepcopy(table)}),
            "summary": dict(self.summary),
            "measure": repr(self.measure),
            "iou_type": self.iou_type,
            "protocol": self.protocol,
            "thresholds": dict(thresholds) if isinstance(thresholds, dict) else list(thresholds),
            "recall_points": points if isinstance(points, str) else len(points),
            "max_detections": self.max_detections,
            "images": self.images,
            "counts": dict(self.counts),
            "notes": list(self.notes),
            "average_recall": self.average_recall,
            "best_f1": self._compute_best_f1(self._scores.by_class, self.threshold_index()),
            "per_class": {str(name): dict(metrics) for name, metrics in self.per_class.items()},
        }

    def _check_scores(self, name: str) -> None:
        if not self.use_scores:
            raise ValueError(f"{name} requires scores; got a result with use_scores=False")

    def _compute_f1(self, scores: list[ClassScore]) -> dict[str, float | None]:
        return {} if self.use_scores else compute_f1(self._dataset, scores)

    def _find_outcomes(self, threshold: float | None) -> Outcomes:
        return Outcomes(self._scores, self.threshold_index(threshold))

    def _compute_best_f1(
        self, scores: list[ClassScore], threshold_index: int
    ) -> dict[str, float | None]:
        if not (self.use_scores and (scores := _filter_scored(scores))):
            return dict.fromkeys(["f1", "score", "precision", "recall"])
        confidences, flags = self._dataset.scores, self._dataset.detections.is_ignored_if_unmatched
        true_rows, false_rows = [], []
        for score in scores:
            rows, indices = score.get_matches(threshold_index)
            true_rows.append(rows[score.is_counted[indices]])
            unmatched = np.setdiff1d(score.detection_rows, rows, assume_unique=True)
            false_rows.append(unmatched[~take_flags(flags, unmatched)])
        true_keys, false_keys = (
            np.sort(-confidences[np.concatenate(rows)]) for rows in (true_rows, false_rows)
        )
        if not len(true_keys):
            return {"f1": 0.0, "score": None, "precision": None, "recall": 0.0}
        # F1 peaks at a true positive, and a score threshold there keeps all that tie with it.
        true_counts = np.searchsorted(true_keys, true_keys, "right")
        kept_counts = true_counts + np.searchsorted(false_keys, true_keys, "right")
        object_count = sum(int(score.is_counted.sum()) for score in scores)
        f1 = 2 * true_counts / (kept_counts + object_count)
        best = f1.argmax()
        return {
            "f1": float(f1[best]),
            "score": float(np.nan_to_num(-true_keys[best])),  # JSON has no infinity
            "precision": float(true_counts[best] / kept_counts[best]),
            "recall": float(true_counts[best] / object_count),
        }


# Pickles refer to the public module.
Evaluation.__module__ = Matches.__module__ = "ioukit.evaluation"
pad_match_columns(Matches)


def _filter_scored(scores: list[ClassScore]) -> list[ClassScore]:
    return [score for score in scores if score.is_counted.any()]


def _get_positions(instances: Instances) -> Array:
    return np.arange(len(instances)) if instances.positions is None else instances.positions
