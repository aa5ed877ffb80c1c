"""Apply a protocol to an aligned data set."""

from copy import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ioukit.evaluation._data.annotations import Dataset, Progress, format_option, ignore_progress
from ioukit.evaluation._data.shapes import AXIS_ALIGNED_FORMATS, MAX_NORMALIZED_COORDINATE
from ioukit.evaluation._match.candidates import PairSearch
from ioukit.evaluation._match.greedy import ClassScore, MatchTask
from ioukit.evaluation._score.settings import Settings
from ioukit.measures import iou

_DISJOINT_NOTE = (
    "No detection overlaps an object of any class. Check that both inputs have the same format, "
    "units and image sizes"
)


class Scores(NamedTuple):
    dataset: Dataset
    """As the protocol prepared it, with all counts and notes."""
    settings: Settings
    """With max_detections="auto" resolved."""
    by_class: list[ClassScore]


def score_dataset(
    dataset: Dataset, settings: Settings, progress: Progress = ignore_progress
) -> Scores:
    protocol, limit = settings.protocol, settings.max_detections
    objects, detections = copy(dataset.ground_truth), copy(dataset.detections)
    dataset = replace(dataset, ground_truth=objects, detections=detections, counts=+dataset.counts)
    if settings.options["class_agnostic"]:
        is_skipped = detections.class_indices == len(dataset.classes)
        objects.class_indices = np.zeros_like(objects.class_indices)
        detections.class_indices = is_skipped.astype(np.int32)
        dataset.classes, dataset.class_ids = ["all"], ()
    protocol.prepare_dataset(dataset, settings.options)
    dataset.before_selection = None
    if limit == "auto":
        limit = protocol.resolve_max_detections(dataset)
    if settings.inclusive:
        _check_inclusive(dataset, is_default=protocol.is_inclusive)
    search, thresholds = settings.build_search(dataset), settings.build_threshold_table(dataset)
    task = MatchTask(dataset, search, thresholds, settings.recall_points, limit, progress)
    if not settings.options["use_scores"]:
        detections.scores = np.full(len(detections), np.inf)  # passes every min_score
        task = task._replace(use_scores=False)
    by_class = protocol.match(task)
    ranges = settings.options["area_ranges"]
    if ranges and any(len(x.ap) <= len(ranges) for x in by_class):
        raise ValueError(
            f"{format_option('area_ranges')} requires two-dimensional shapes; got {dict(ranges)} "
            f"for the format {objects.shapes.fmt!r}"
        )
    _count_unscored_shapes(dataset, search)
    if not any(len(x.candidate_indices) for x in by_class) and _are_disjoint(dataset):
        dataset.notes += (_DISJOINT_NOTE,)
    return Scores(dataset, replace(settings, max_detections=limit), by_class)


def _check_inclusive(dataset: Dataset, is_default: bool) -> None:
    objects, detections = dataset.ground_truth.shapes, dataset.detections.shapes
    if objects.masks is None and {objects.fmt, detections.fmt} <= set(AXIS_ALIGNED_FORMATS):
        if 0 < objects.values.max(initial=0) < MAX_NORMALIZED_COORDINATE:
            raise ValueError(
                "the ground truth's coordinates lie from 0 to 1, but the VOC protocols add a pixel "
                f"to each side. Give pixels, or set {format_option('inclusive')} to False "
                "(--no-inclusive)"
            )
    elif not is_default:
        raise ValueError(
            f"{format_option('inclusive')} applies only to axis-aligned 2-D boxes; got "
            + (f"{objects.fmt} and {detections.fmt}" if objects.masks is None else "masks")
        )


def _count_unscored_shapes(dataset: Dataset, search: PairSearch) -> None:
    objects, counts = dataset.ground_truth, dataset.counts
    for kind, shapes in ("objects", objects.shapes), ("detections", dataset.detections.shapes):
        counts[f"{kind}_invalid"] += len(getattr(search.geometry, kind).invalid_rows)
        counts["quadrilaterals_crossed"] += shapes.count_crossed_quadrilaterals()
        if shapes.mask_areas is not None:
            counts[f"{kind}_with_empty_masks"] += int((shapes.mask_areas == 0).sum())
    is_crowd = np.zeros(len(objects), bool) if objects.is_crowd is None else objects.is_crowd
    counts["objects_crowd"] += int(is_crowd.sum())
    if objects.is_ignored is not None:
        counts["objects_ignored"] += int((objects.is_ignored & ~is_crowd).sum())


def _are_disjoint(dataset: Dataset) -> bool:
    """Whether some image has objects and detections, and no such pair intersects."""
    objects, detections = dataset.ground_truth, dataset.detections
    images = objects.image_indices, detections.image_indices
    search = PairSearch(objects.shapes, detections.shapes, iou)
    batches = search.find_in_images(np.finfo(float).tiny, *images)
    return bool(np.isin(*images).any()) and not any(len(rows) for rows, _, _ in batches)
