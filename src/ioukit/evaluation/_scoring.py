"""Match detections to objects, a batch of classes at a time, and compute precision and recall."""

import threading
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ioukit._backends.host import argsort_descending, run_parallel
from ioukit._utils.typing import Array
from ioukit.evaluation import _matching
from ioukit.evaluation._annotations import (
    NO_AREA,
    Dataset,
    Instances,
    Progress,
    format_option,
    ignore_progress,
)
from ioukit.evaluation._candidates import find_candidates, find_image_spans
from ioukit.evaluation._geometry import build_geometry
from ioukit.evaluation._protocols import CURVE_RECALLS
from ioukit.evaluation._settings import Settings
from ioukit.evaluation._shapes import AXIS_ALIGNED_FORMATS, MAX_NORMALIZED_COORDINATE
from ioukit.measures import iou

RECALL_LIMITS = (1, 10, 100)
"""The detections for each image and class behind AR1, AR10 and AR100."""

_DISJOINT_NOTE = (
    "No detection overlaps an object of any class. Check that both inputs have the same format, "
    "units and image sizes"
)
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
    """(RECALL_LIMITS, T)"""
    curve: Array
    """(T, CURVE_RECALLS)"""

    def get_matches(self, threshold_index: int) -> tuple[Array, Array]:
        """Return the matched detections' rows, and their indices into `object_rows`."""
        objects = self.matched_objects[:, threshold_index]
        return self.detection_rows[self.candidate_indices[objects >= 0]], objects[objects >= 0]


@dataclass
class Scores:
    settings: Settings
    """With max_detections="auto" resolved."""
    by_class: list[ClassScore]
    is_exempt: Array | None
    """For each detection: it is ignored unless it has a match."""
    counts: Counter[str]
    notes: tuple[str, ...] = ()


def score_dataset(
    dataset: Dataset, settings: Settings, progress: Progress = ignore_progress
) -> Scores:
    """With use_crowds=False, this removes the crowd flags from `dataset`."""
    if not settings.use_crowds:
        dataset.ground_truth.is_crowd = None
    limit = settings.max_detections
    if limit == "auto":
        limit = settings.protocol.resolve_max_detections(dataset)
    return _Scorer(dataset, replace(settings, max_detections=limit), limit).score_classes(progress)


def take_flags(flags: Array | None, rows: Array) -> Array:
    return np.zeros(len(rows), bool) if flags is None else flags[rows]


def compute_ap(
    precision: Array,
    starts: Array,
    true_counts: Array,
    object_counts: Array,
    points: tuple[float, ...] | str,
) -> Array:
    """Return AP as (C, A, T). The arrays are those of `interpolate_precision`."""
    recalls = np.array(() if isinstance(points, str) else points, float)
    ap: Array
    ap, _ = _matching.interpolate_precision(precision, starts, true_counts, object_counts, recalls)
    return ap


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


class _Scorer:
    def __init__(self, dataset: Dataset, settings: Settings, limit: int | None) -> None:
        self._dataset, self._settings, self._protocol = dataset, settings, settings.protocol
        shapes = dataset.ground_truth.shapes, dataset.detections.shapes
        are_boxes = all(x.fmt in AXIS_ALIGNED_FORMATS for x in shapes) and shapes[0].masks is None
        if settings.inclusive and are_boxes:
            _check_pixel_units(shapes[0].values)
        elif settings.inclusive and not self._protocol.is_inclusive:
            raise ValueError(
                f"{format_option('inclusive')} applies only to axis-aligned 2-D boxes; got "
                + (f"{shapes[0].fmt} and {shapes[1].fmt}" if shapes[0].masks is None else "masks")
            )
        self._geometry = build_geometry(*shapes, settings.measure, settings.inclusive)
        self._filter = self._protocol.filter_detections(dataset, limit)
        self._is_cancelled = False

        self._thresholds = settings.build_threshold_table(dataset)

        areas, declared_areas = self._geometry.objects.areas, dataset.ground_truth.areas
        self._area_ranges = np.array(self._protocol.area_ranges if areas is not None else [])
        if areas is not None and declared_areas is not None:
            areas = np.where(declared_areas == NO_AREA, areas, declared_areas)
        self._is_out_of_range = self._find_out_of_range(areas, np.arange(len(shapes[0])))
        areas = dataset.detections.areas
        self._detection_areas = self._geometry.detections.areas if areas is None else areas

    def score_classes(self, progress: Progress) -> Scores:
        objects = self._group_by_class(self._dataset.ground_truth, None)
        detections = self._group_by_class(self._dataset.detections, self._filter.rows)
        scores: dict[int, ClassScore] = {}
        total, completed, lock = len(detections.rows), 0, threading.Lock()

        def run_batch(classes: range) -> None:
            nonlocal completed
            if self._is_cancelled:
                return
            batch, thresholds = detections.select(classes), self._thresholds[classes]
            results = self._score_batch(objects.select(classes), batch, thresholds)
            with lock:
                scores.update(zip(classes, results, strict=True))
                completed += len(batch.rows)
                if not self._is_cancelled:
                    progress("Matching", completed, total)

        tasks = [partial(run_batch, x) for x in self._split_classes(objects, detections)]
        try:
            if total < _MIN_PARALLEL_DETECTIONS:
                for task in tasks:
                    task()
            else:
                run_parallel(tasks)
        finally:
            self._is_cancelled = True  # stops the workers after Ctrl-C
        by_class = [scores[index] for index in range(len(scores))]
        counts = self._count_exceptions(total - sum(len(x.detection_rows) for x in by_class))
        notes = self._dataset.notes
        if not any(len(x.candidate_indices) for x in by_class) and self._are_inputs_disjoint():
            notes += (_DISJOINT_NOTE,)
        return Scores(self._settings, by_class, self._filter.is_exempt, counts, notes)

    def _are_inputs_disjoint(self) -> bool:
        """Whether some image has objects and detections, and no such pair intersects."""
        objects, detections = self._dataset.ground_truth, self._dataset.detections
        order = objects.image_indices.argsort()
        spans = find_image_spans(objects.image_indices[order], detections.image_indices)
        search = self._geometry, iou, np.finfo(float).tiny, np.arange(len(spans)), order, spans
        batches = find_candidates(*search, np.zeros(len(order), bool))
        return bool(np.diff(spans).any()) and not any(len(rows) for rows, _, _ in batches)

    def _count_exceptions(self, over_limit_count: int) -> Counter[str]:
        dataset = self._dataset
        shapes = dataset.ground_truth.shapes, dataset.detections.shapes
        counts = Counter(
            objects_invalid=len(self._geometry.objects.invalid_rows),
            objects_with_invalid_area=int(self._is_out_of_range[0].sum()),
            detections_invalid=len(self._geometry.detections.invalid_rows),
            detections_over_limit=over_limit_count,
            quadrilaterals_crossed=sum(x.count_crossed_quadrilaterals() for x in shapes),
        )
        for kind, x in zip(("objects", "detections"), shapes, strict=True):
            if x.mask_areas is not None:
                counts[f"{kind}_with_empty_masks"] = int((x.mask_areas == 0).sum())
        rows = np.arange(len(dataset.ground_truth))
        is_crowd = take_flags(dataset.ground_truth.is_crowd, rows)
        counts["objects_crowd"] = int(is_crowd.sum())
        counts["objects_ignored"] = int((self._find_ignored(rows) & ~is_crowd).sum())
        return counts + dataset.counts + (self._filter.counts or Counter())

    def _group_by_class(self, instances: Instances, rows: Array | None) -> _ClassRows:
        class_count = len(self._dataset.classes)
        rows = np.arange(len(instances), dtype=np.int32) if rows is None else rows
        rows, _ = _matching.group_rows(instances.image_indices, rows, len(self._dataset.images))
        rows, starts = _matching.group_rows(instances.class_indices, rows, class_count + 1)
        return _ClassRows(rows, starts).select(range(class_count))

    def _split_classes(self, objects: _ClassRows, detections: _ClassRows) -> list[range]:
        """Return batches of consecutive classes, with the largest first."""
        ends = objects.starts + detections.starts + _CLASS_SIZE * np.arange(len(objects.starts))
        windows = ends[1:] * self._thresholds.shape[1] // _MAX_BATCH_SIZE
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

    def _find_ignored(self, rows: Array) -> Array:
        objects = self._dataset.ground_truth
        is_difficult = objects.is_difficult if self._protocol.ignores_difficult else None
        return np.asarray(take_flags(objects.is_ignored, rows) | take_flags(is_difficult, rows))

    def _rank_detections(
        self, objects: _ClassRows, detections: _ClassRows
    ) -> tuple[_ClassRows, Array, Array]:
        """Return the detections within the limit by class and score, their ranks and spans."""
        dataset, rows, classes = self._dataset, detections.rows, detections.get_classes()
        assert dataset.detections.scores is not None
        order = argsort_descending(dataset.detections.scores.take(rows))
        if len(detections.starts) > 2:
            order = order.take(classes.take(order).astype(np.int16).argsort(kind="stable"))
        image_count = len(dataset.images)
        kept, ranks, spans = _matching.rank_in_images(
            classes * image_count + dataset.detections.image_indices.take(rows),
            order,
            objects.get_classes() * image_count
            + dataset.ground_truth.image_indices.take(objects.rows),
            min(self._filter.class_limit or len(rows), len(rows)),
        )
        starts = classes.take(kept).searchsorted(np.arange(len(detections.starts)))
        return _ClassRows(rows.take(kept), starts), ranks, spans

    def _build_rules(
        self, objects: _ClassRows, detections: _ClassRows, ranks: Array, thresholds: Array
    ) -> _matching.MatchRules:
        ground_truth = self._dataset.ground_truth
        is_crowd = take_flags(ground_truth.is_crowd, objects.rows)
        is_ignored = self._is_out_of_range.take(objects.rows, axis=1) | is_crowd
        is_ignored |= self._find_ignored(objects.rows)
        is_penalized = ~self._find_out_of_range(self._detection_areas, detections.rows)
        if self._filter.is_exempt is not None:
            is_penalized &= ~self._filter.is_exempt[detections.rows]
        max_true_counts = np.minimum(np.diff(objects.starts), np.diff(detections.starts))
        return _matching.MatchRules(
            thresholds,
            self._protocol.matches_best_unmatched,
            is_crowd,
            is_ignored,
            is_penalized,
            _count_cumulatively(is_penalized),
            ranks,
            detections.get_classes(),
            np.cumulative_sum(max_true_counts, include_initial=True),
        )

    def _score_batch(
        self, objects: _ClassRows, detections: _ClassRows, thresholds: Array
    ) -> list[ClassScore]:
        detections, ranks, spans = self._rank_detections(objects, detections)
        rules = self._build_rules(objects, detections, ranks, thresholds)
        class_count, threshold_count = thresholds.shape
        shape = len(rules.is_ignored), threshold_count
        earlier_counts = rules.penalized_counts.take(detections.starts[:-1], axis=1).T
        state = _matching.MatchState(
            is_matched=np.zeros((len(objects.rows), *shape), bool),
            true_counts=np.zeros((class_count, *shape), np.int64),
            excused_counts=earlier_counts[..., None].repeat(threshold_count, axis=2),
            precision=np.zeros((*shape, rules.precision_starts[-1])),
            true_counts_by_rank=np.zeros((class_count, max(RECALL_LIMITS), shape[1]), np.int32),
        )
        matches = [(np.empty(0, np.int32), np.empty((0, threshold_count), np.int32))]
        search = self._geometry, self._settings.measure, thresholds.min()
        for pairs in find_candidates(*search, detections.rows, objects.rows, spans, rules.is_crowd):
            if self._is_cancelled:
                break
            matches.append(_matching.match_greedily(*pairs, rules, state))
        candidates, matched_objects = map(np.concatenate, zip(*matches, strict=True))
        candidate_starts, classes = (
            candidates.searchsorted(detections.starts),
            rules.classes[candidates],
        )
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
        self, objects: _ClassRows, rules: _matching.MatchRules, state: _matching.MatchState
    ) -> tuple[Array, Array, Array, Array]:
        """Return the last four fields of a `ClassScore`, each with a leading axis of classes."""
        object_counts = np.diff(_count_cumulatively(~rules.is_ignored).T[objects.starts], axis=0)
        object_counts = np.ascontiguousarray(object_counts, np.int64)
        counts = state.precision, rules.precision_starts, state.true_counts, object_counts
        divisors = np.where(object_counts, object_counts, np.nan)[..., None]
        _, curves = _matching.interpolate_precision(*counts, CURVE_RECALLS)
        ap = compute_ap(*counts, self._settings.recall_points)
        by_limit = np.add.reduceat(state.true_counts_by_rank, (0, *RECALL_LIMITS[:-1]), axis=1)
        return ap, state.true_counts / divisors, by_limit.cumsum(axis=1) / divisors[:, :1], curves


def _count_cumulatively(flags: Array) -> Array:
    """Return the number of true values before each column, and after the last."""
    return np.cumulative_sum(flags, axis=1, dtype=np.int32, include_initial=True)


def _check_pixel_units(coordinates: Array) -> None:
    if 0 < coordinates.max(initial=0) < MAX_NORMALIZED_COORDINATE:
        raise ValueError(
            "the ground truth's coordinates lie from 0 to 1, but the VOC protocols add a pixel to "
            f"each side. Give pixels, or set {format_option('inclusive')} to False (--no-inclusive)"
        )
