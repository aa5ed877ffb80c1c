"""Match detections to objects, a batch of classes at a time, and compute precision and recall."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ioukit._backends.host import argsort_descending, run_parallel
from ioukit._utils.switch import choose_size
from ioukit._utils.typing import Array
from ioukit.evaluation._data.annotations import NO_AREA, Dataset, Instances, Progress, take_flags
from ioukit.evaluation._match import kernels
from ioukit.evaluation._match.candidates import PairSearch

CURVE_RECALLS = np.linspace(0, 1, 101)

_MIN_PARALLEL_DETECTIONS = 20_000
_MAX_BATCH_SIZE = 50_000
"""Rows times thresholds. Small classes share a batch, as each batch costs many NumPy calls."""
_CLASS_SIZE = 10
"""A class's own state takes about as much memory as this many rows."""


@dataclass
class ClassScore:
    """One class's matches, and its metrics for A area ranges and T thresholds.

    A metric is NaN without ground truth.
    """

    object_rows: Array
    is_counted: Array
    """For each of `object_rows`: it is not ignored, as a crowd is."""
    detection_rows: Array
    """The detections that were scored, by descending score."""
    candidate_indices: Array
    """The indices into `detection_rows` that reach the lowest threshold with some object."""
    matched_objects: Array
    """(candidates, T): an index into `object_rows`, or -1."""
    ap: Array
    """(A, T)"""
    recall: Array
    """(A, T)"""
    limited_recall: Array
    """(recall limits, T)"""
    curve: Array
    """(T, CURVE_RECALLS)"""

    def get_matches(self, threshold_index: int) -> tuple[Array, Array]:
        """Return the matched detections' rows, and their indices into `object_rows`."""
        objects = self.matched_objects[:, threshold_index]
        return self.detection_rows[self.candidate_indices[objects >= 0]], objects[objects >= 0]


class MatchTask(NamedTuple):
    """What a protocol's matcher takes. The matcher may add to the dataset's counts and notes."""

    dataset: Dataset
    search: PairSearch
    thresholds: Array
    """(C, T): the overlaps that a match must reach."""
    recall_points: tuple[float, ...] | str
    max_detections: int | None
    progress: Progress
    detection_rows: Array | None = None
    """The ascending rows to match, or None for all."""
    use_scores: bool = True


def compute_ap(
    precision: Array,
    starts: Array,
    true_counts: Array,
    object_counts: Array,
    points: tuple[float, ...] | str,
) -> Array:
    """Return AP as (C, A, T). The arrays are those of `interpolate_precision`."""
    recalls = np.array(() if isinstance(points, str) else points, float)
    ap, _ = kernels.interpolate_precision(precision, starts, true_counts, object_counts, recalls)
    return np.asarray(ap)


class _ClassRows(NamedTuple):
    """Rows sorted by class, then by image, then by row: the order that breaks ties."""

    rows: Array
    starts: Array
    """(C + 1,): each class's offset."""

    def select(self, classes: range) -> "_ClassRows":
        starts = self.starts[classes.start : classes.stop + 1]
        return _ClassRows(self.rows[starts[0] : starts[-1]], starts - starts[0])

    def get_classes(self) -> Array:
        return np.repeat(np.arange(len(self.starts) - 1), np.diff(self.starts))


class GreedyMatcher:
    """In each image, the detections choose objects by descending score."""

    def __init__(
        self,
        task: MatchTask,
        area_ranges: Sequence[tuple[float, float]],
        recall_limits: Sequence[int],
        prefers_unmatched: bool,
    ) -> None:
        self._task, self._dataset, self._is_cancelled = task, task.dataset, False
        self._recall_limits, self._prefers_unmatched = recall_limits, prefers_unmatched
        objects, geometry = task.dataset.ground_truth, task.search.geometry
        areas = geometry.objects.areas
        self._area_ranges = np.array(area_ranges if areas is not None else [])
        if areas is not None and objects.areas is not None:
            areas = np.where(objects.areas == NO_AREA, areas, objects.areas)
        self._is_out_of_range = self._find_out_of_range(areas, np.arange(len(objects)))
        areas = task.dataset.detections.areas
        self._detection_areas = geometry.detections.areas if areas is None else areas

    def match_classes(self) -> list[ClassScore]:
        objects = self._group_by_class(self._dataset.ground_truth, None)
        detections = self._group_by_class(self._dataset.detections, self._task.detection_rows)
        scores: dict[int, ClassScore] = {}
        total, completed, lock = len(detections.rows), 0, threading.Lock()

        def run_batch(classes: range) -> None:
            nonlocal completed
            if self._is_cancelled:
                return
            batch, thresholds = detections.select(classes), self._task.thresholds[classes]
            results = self._score_batch(objects.select(classes), batch, thresholds)
            with lock:
                scores.update(zip(classes, results, strict=True))
                completed += len(batch.rows)
                if not self._is_cancelled:
                    self._task.progress("Matching", completed, total)

        tasks = [partial(run_batch, x) for x in self._split_classes(objects, detections)]
        try:
            if total < choose_size(_MIN_PARALLEL_DETECTIONS, small=0):
                for task in tasks:
                    task()
            else:
                run_parallel(tasks)
        finally:
            self._is_cancelled = True  # stops the workers after Ctrl-C
        self._dataset.counts.update(
            detections_over_limit=total - sum(len(x.detection_rows) for x in scores.values()),
            objects_with_invalid_area=int(self._is_out_of_range[0].sum()),
        )
        return [scores[index] for index in range(len(scores))]

    def _group_by_class(self, instances: Instances, rows: Array | None) -> _ClassRows:
        class_count = len(self._dataset.classes)
        rows = np.arange(len(instances), dtype=np.int32) if rows is None else rows
        rows, _ = kernels.group_rows(instances.image_indices, rows, len(self._dataset.images))
        rows, starts = kernels.group_rows(instances.class_indices, rows, class_count + 1)
        return _ClassRows(rows, starts).select(range(class_count))

    def _split_classes(self, objects: _ClassRows, detections: _ClassRows) -> list[range]:
        """Return batches of consecutive classes, with the largest first."""
        ends = objects.starts + detections.starts + _CLASS_SIZE * np.arange(len(objects.starts))
        batch_size = choose_size(_MAX_BATCH_SIZE, small=3000)
        windows = ends[1:] * self._task.thresholds.shape[1] // batch_size
        bounds = [*np.flatnonzero(np.diff(windows, prepend=-1)).tolist(), len(windows)]
        batches = [range(*x) for x in pairwise(bounds)]
        return sorted(batches, key=lambda classes: ends[classes.start] - ends[classes.stop])

    def _find_out_of_range(self, areas: Array | None, rows: Array) -> Array:
        """Return (A, rows). As in pycocotools, a NaN area is outside no range."""
        if areas is None or not len(self._area_ranges):
            return np.zeros((1, len(rows)), bool)
        areas = areas.take(rows)
        is_outside: Array = (areas < self._area_ranges[:, :1]) | (areas > self._area_ranges[:, 1:])
        return is_outside

    def _rank_detections(
        self, objects: _ClassRows, detections: _ClassRows
    ) -> tuple[_ClassRows, Array, Array]:
        """Return the detections within the limit by class and score, their ranks and ranges."""
        dataset, rows, classes = self._dataset, detections.rows, detections.get_classes()
        order = argsort_descending(dataset.scores.take(rows))
        if len(detections.starts) > 2:
            order = order.take(classes.take(order).astype(np.int16).argsort(kind="stable"))
        image_count = len(dataset.images)
        kept, ranks, ranges = kernels.rank_in_images(
            classes * image_count + dataset.detections.image_indices.take(rows),
            order,
            objects.get_classes() * image_count
            + dataset.ground_truth.image_indices.take(objects.rows),
            min(self._task.max_detections or len(rows), len(rows)),
        )
        starts = classes.take(kept).searchsorted(np.arange(len(detections.starts)))
        return _ClassRows(rows.take(kept), starts), ranks, ranges

    def _build_rules(
        self, objects: _ClassRows, detections: _ClassRows, ranks: Array, thresholds: Array
    ) -> kernels.MatchRules:
        ground_truth = self._dataset.ground_truth
        is_crowd = take_flags(ground_truth.is_crowd, objects.rows)
        is_ignored = self._is_out_of_range.take(objects.rows, axis=1) | is_crowd
        is_ignored |= take_flags(ground_truth.is_ignored, objects.rows)
        is_false_if_unmatched = ~self._find_out_of_range(self._detection_areas, detections.rows)
        if (flags := self._dataset.detections.is_ignored_if_unmatched) is not None:
            is_false_if_unmatched &= ~flags[detections.rows]
        max_true_counts = np.minimum(np.diff(objects.starts), np.diff(detections.starts))
        return kernels.MatchRules(
            thresholds,
            self._prefers_unmatched,
            is_crowd,
            is_ignored,
            is_false_if_unmatched,
            _count_cumulatively(is_false_if_unmatched),
            ranks,
            detections.get_classes(),
            np.cumulative_sum(max_true_counts, include_initial=True),
        )

    def _score_batch(
        self, objects: _ClassRows, detections: _ClassRows, thresholds: Array
    ) -> list[ClassScore]:
        detections, ranks, ranges = self._rank_detections(objects, detections)
        rules = self._build_rules(objects, detections, ranks, thresholds)
        class_count, threshold_count = thresholds.shape
        shape = len(rules.is_ignored), threshold_count
        earlier_counts = rules.false_counts.take(detections.starts[:-1], axis=1).T
        rank_count = min(max(self._recall_limits), ranks.max(initial=0) + 1)
        state = kernels.MatchState(
            is_matched=np.zeros((len(objects.rows), *shape), bool),
            true_counts=np.zeros((class_count, *shape), np.int64),
            matched_counts=earlier_counts[..., None].repeat(threshold_count, axis=2),
            precision=np.zeros((*shape, rules.precision_starts[-1])),
            true_counts_by_rank=np.zeros((class_count, rank_count, shape[1]), np.int32),
        )
        matches = [(np.empty(0, np.int32), np.empty((0, threshold_count), np.int32))]
        rows = detections.rows, objects.rows
        for pairs in self._task.search.find_in_ranges(thresholds.min(), *rows, ranges):
            if self._is_cancelled:
                break
            matches.append(kernels.match_pairs(*pairs, rules, state))
        candidates, matched_objects = map(np.concatenate, zip(*matches, strict=True))
        candidate_starts = candidates.searchsorted(detections.starts)
        classes = rules.classes[candidates]
        # From here on, indices count from the start of their class.
        candidates -= detections.starts[classes]
        matched_objects -= (matched_objects >= 0) * objects.starts[classes, None].astype(np.int32)
        columns = [
            (objects.rows, objects.starts),
            (~rules.is_ignored[0], objects.starts),
            detections,
            (candidates, candidate_starts),
            (matched_objects, candidate_starts),
        ]
        parts = [[x[a:b] for a, b in pairwise(starts.tolist())] for x, starts in columns]
        return list(map(ClassScore, *parts, *self._compute_metrics(objects, rules, state)))

    def _compute_metrics(
        self, objects: _ClassRows, rules: kernels.MatchRules, state: kernels.MatchState
    ) -> tuple[Array, Array, Array, Array]:
        """Return the last four fields of a `ClassScore`, each with a leading axis of classes."""
        object_counts = np.diff(_count_cumulatively(~rules.is_ignored).T[objects.starts], axis=0)
        object_counts = np.ascontiguousarray(object_counts, np.int64)
        counts = state.precision, rules.precision_starts, state.true_counts, object_counts
        divisors = np.where(object_counts, object_counts, np.nan)[..., None]
        _, curves = kernels.interpolate_precision(*counts, CURVE_RECALLS)
        ap = compute_ap(*counts, self._task.recall_points)
        by_rank = state.true_counts_by_rank.cumsum(axis=1)
        by_limit = by_rank.take(np.subtract(self._recall_limits, 1), axis=1, mode="clip")
        return ap, state.true_counts / divisors, by_limit / divisors[:, :1], curves


def _count_cumulatively(flags: Array) -> Array:
    """Return the number of true values before each column, and after the last."""
    return np.cumulative_sum(flags, axis=1, dtype=np.int32, include_initial=True)
