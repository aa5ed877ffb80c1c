"""KITTI's protocol: AP by difficulty for 2-D, bird's-eye-view and 3-D boxes, and AOS.

References:
    Geiger et al., "Are we ready for Autonomous Driving? The KITTI Vision Benchmark Suite", 2012.
"""

from collections.abc import Container, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from ioukit._backends.host import argsort_descending
from ioukit._evaluation_options import ScoringOptions, list_options
from ioukit._utils.typing import Array
from ioukit.evaluation._data.annotations import Dataset, Role, format_option, format_sample
from ioukit.evaluation._data.kitti import REGIONS_KEY, THRESHOLDS
from ioukit.evaluation._match import kitti as passes
from ioukit.evaluation._match.candidates import PairSearch
from ioukit.evaluation._match.greedy import CURVE_RECALLS, ClassScore, MatchTask
from ioukit.evaluation._match.kitti import RECALL_STEP_COUNT, Pairs
from ioukit.evaluation._score import kitti_dataset
from ioukit.evaluation._score.base import Metrics, Protocol, ThresholdLookup, compute_mean
from ioukit.evaluation._score.kitti_dataset import DIFFICULTIES, NO_ALPHA

KITTI_RECALLS = tuple(i / RECALL_STEP_COUNT for i in range(1, RECALL_STEP_COUNT + 1))

_SUPPORTED_OPTIONS = ("iou_type", "protocol", "thresholds", "recall_points", "use_crowds")
_REQUIRED_COLUMNS = {"truth": ("boxes_2d", "truncation", "occlusion"), "detection": ("boxes_2d",)}
_LEVELS = ("easy", "moderate", "hard")


class KittiProtocol(Protocol):
    """The rows of a class's `ap` are AP for each of `DIFFICULTIES`, and in 2-D then AOS."""

    def is_default_for(self, dataset: Dataset) -> bool:
        return REGIONS_KEY in dataset.metadata

    def validate_arguments(self, arguments: Mapping[str, Any]) -> None:
        defaults = {name: x.default for name, x in list_options(ScoringOptions).items()}
        for name, default in (defaults | {"max_detections": None, "inclusive": False}).items():
            if name not in _SUPPORTED_OPTIONS and arguments[name] != default:
                raise ValueError(
                    f"protocol='kitti' does not support {format_option(name)}; "
                    f"got {arguments[name]!r}"
                )
        points = arguments["recall_points"]
        if points == "all" or not np.allclose(_find_steps(points) / RECALL_STEP_COUNT, points):
            raise ValueError(
                "under protocol='kitti', recall_points must be 40, 11 or a list of multiples of "
                f"1/40; got {points if points == 'all' else format_sample(points)}"
            )

    def check_columns(self, role: Role, names: Container[str]) -> None:
        if missing := [name for name in _REQUIRED_COLUMNS[role] if name not in names]:
            raise ValueError(
                f"protocol='kitti' requires KITTI's files of 15 or 16 columns, or {role} arrays "
                f"with {format_sample(_REQUIRED_COLUMNS[role])}; got no {format_sample(missing)}"
            )

    def prepare_dataset(self, dataset: Dataset, options: ScoringOptions) -> None:
        if len(dataset.ground_truth):
            self.check_columns("truth", dataset.ground_truth.extra_columns)
        if len(dataset.detections):
            self.check_columns("detection", dataset.detections.extra_columns)
        kitti_dataset.prepare_dataset(dataset, options, self.extra_columns)

    def match(self, task: MatchTask) -> list[ClassScore]:
        """Under "3d", also score the other types, for the benchmark's table."""
        dataset, table = task.dataset, {}
        iou_type = dataset.metadata["iou_type"]
        scores = {iou_type: _score_classes(task, iou_type)}
        for other in ("bev", "2d") if iou_type == "3d" else ():
            with suppress(ValueError):  # the measure or the format has no such form
                inputs = dataset.ground_truth, dataset.detections
                shapes = [kitti_dataset.get_shapes(x, other) for x in inputs]
                search = PairSearch(shapes[0], shapes[1], task.search.measure)
                scores[other] = _score_classes(task._replace(search=search), other)
        for index, name in enumerate(dataset.classes):
            rows = table[str(name)] = dict[str, Metrics]()
            for kind in reversed(scores):
                ap = scores[kind][index].ap[None]
                rows[kind] = _compute_levels(ap)
                if kind == "2d":
                    rows["aos"] = _compute_levels(ap[:, len(_LEVELS) :])
        dataset.metadata["table"] = table
        columns = dataset.detections.extra_columns
        thresholds = np.append(task.thresholds[:, 0], np.inf)[dataset.detections.class_indices]
        is_in_region = (columns["region_overlap"] >= thresholds) & (iou_type == "2d")
        dataset.detections.is_ignored_if_unmatched = columns["is_low"][:, 0] | is_in_region
        return scores[iou_type]

    def compute_metrics(self, scores: list[ClassScore], find_threshold: ThresholdLookup) -> Metrics:
        ap = np.array([x.ap for x in scores])
        metrics = {"AP": compute_mean(ap, 0)} | _compute_levels(ap, "AP_")
        if len(ap) and ap.shape[1] > len(_LEVELS):
            metrics |= _compute_levels(ap[:, len(_LEVELS) :], "AOS_")
        return metrics


KITTI = KittiProtocol(
    name="kitti",
    thresholds=THRESHOLDS,
    recall_points=KITTI_RECALLS,
    iou_types=("3d", "bev", "2d"),
    default_fmt="kitti",
    has_class_rules=True,
    extra_columns={"boxes_2d": (4,), "alpha": (), "truncation": (), "occlusion": ()},
    table_keys=tuple(f"AP_{level}" for level in _LEVELS),
    is_strict=True,
)


def _compute_levels(ap: Array, prefix: str = "") -> Metrics:
    return {prefix + x: compute_mean(ap, list(DIFFICULTIES).index(x)) for x in _LEVELS}


def _find_steps(recalls: Any) -> Array:
    """Return the first of the kit's 41 recall steps that reaches each recall."""
    return np.asarray(np.ceil(np.multiply(recalls, RECALL_STEP_COUNT) - 1e-9), np.int64)


def _score_classes(task: MatchTask, iou_type: str) -> list[ClassScore]:
    objects, detections = task.dataset.ground_truth, task.dataset.detections
    batches = [(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))]
    images = objects.image_indices, detections.image_indices
    batches += task.search.find_in_images(task.thresholds.min(initial=1), *images)
    pairs = Pairs(*map(np.concatenate, zip(*batches, strict=True)))
    classes, scores = objects.class_indices[pairs.objects], []
    for index, thresholds in enumerate(task.thresholds):
        scores.append(_score_class(task, iou_type, index, pairs.take(classes == index), thresholds))
        task.progress(f"Matching ({iou_type})", index + 1, len(task.thresholds))
    return scores


def _score_class(
    task: MatchTask, iou_type: str, class_index: int, pairs: Pairs, thresholds: Array
) -> ClassScore:
    objects, detections = task.dataset.ground_truth, task.dataset.detections
    scores, alphas = task.dataset.scores, [x.extra_columns["alpha"] for x in (objects, detections)]
    is_of_class = detections.class_indices == class_index
    is_counted = objects.extra_columns["is_counted"].T & (objects.class_indices == class_index)
    is_low = detections.extra_columns["is_low"].T
    region_overlaps = detections.extra_columns["region_overlap"] if iou_type == "2d" else -np.inf
    by_score, by_overlap = map(pairs.sort_descending, (scores[pairs.detections], pairs.overlaps))
    curves = np.zeros((2, len(DIFFICULTIES), len(thresholds), RECALL_STEP_COUNT + 1))
    matched_rows = np.full((len(detections), len(thresholds)), -1)
    for level, t in np.ndindex(curves.shape[1:3]):
        threshold, is_candidate = thresholds[t], is_of_class & ~is_low[level]
        # A detection that is too low is neutral, whatever its class.
        is_usable = (is_of_class | is_low[level])[by_score.detections]
        pairs = by_score.take(is_usable & (by_score.overlaps >= threshold))
        min_scores = passes.find_score_thresholds(pairs, scores, is_candidate, is_counted[level])
        is_usable = is_candidate[by_overlap.detections]
        pairs = by_overlap.take(is_usable & (by_overlap.overlaps >= threshold))
        cosines = np.cos(alphas[0][pairs.objects] - alphas[1][pairs.detections])
        is_false = is_candidate & (region_overlaps < threshold)
        curves[:, level, t], matches = passes.compute_curves(
            pairs, scores, min_scores, is_counted[level], is_false, np.nan_to_num(1 + cosines) / 2
        )
        if level == 0:
            matched_rows[matches.detections, t] = matches.objects
    curves[:, ~is_counted.any(axis=1)] = np.nan
    if any(len(x) and (x == NO_ALPHA).all() for x in alphas):
        curves[1] = np.nan
    ap = curves[: 1 + (iou_type == "2d"), ..., _find_steps(task.recall_points)].mean(axis=-1)

    object_rows, rows = map(np.flatnonzero, (objects.class_indices == class_index, is_of_class))
    rows = rows[argsort_descending(scores[rows])]
    candidates = np.flatnonzero((matched_rows[rows] >= 0).any(axis=1))
    matched_rows = matched_rows[rows[candidates]]
    true_counts = (is_counted[0, matched_rows] & (matched_rows >= 0)).sum(axis=0)
    return ClassScore(
        object_rows=object_rows,
        is_counted=is_counted[0, object_rows],
        detection_rows=rows,
        candidate_indices=candidates,
        matched_objects=np.where(matched_rows >= 0, object_rows.searchsorted(matched_rows), -1),
        ap=np.concatenate(ap),
        recall=true_counts[None] / (is_counted[0].sum() or np.nan),
        limited_recall=np.empty((0, len(thresholds))),
        curve=curves[0, 0][:, _find_steps(CURVE_RECALLS)],
    )
