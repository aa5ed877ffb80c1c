"""COCO's protocol for iou_type="keypoints"."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ioukit._evaluation_options import ScoringOptions
from ioukit._measure import Measure, get_formula, get_measure
from ioukit._measure.programs import get_pair_program
from ioukit._operators.poses import AREA_FRACTION, make_poses
from ioukit._utils.typing import Array
from ioukit.evaluation._data.annotations import NO_AREA, Dataset, format_option, take_flags
from ioukit.evaluation._data.shapes import MAX_NORMALIZED_COORDINATE, Shapes
from ioukit.evaluation._match.geometry import build_geometry
from ioukit.evaluation._match.greedy import ClassScore
from ioukit.evaluation._read.arrays import KEYPOINT_COLUMNS
from ioukit.evaluation._score.base import Metrics, Protocol, ThresholdLookup, compute_mean
from ioukit.evaluation._score.protocols import COCO
from ioukit.measures import iou
from ioukit.measures._keypoints import COCO_SIGMAS, oks

_MIN_PIXEL_AREA = 16
"""Boxes whose median area exceeds this are not normalized."""
_SAMPLE_SIZE = 1000


class KeypointProtocol(Protocol):
    def validate_arguments(self, arguments: Mapping[str, Any]) -> None:
        if arguments["measure"] is oks:
            return  # a failed trace is not cached
        try:
            get_pair_program(get_formula(arguments["measure"]).key, "xyxy")
        except ValueError:
            return
        raise ValueError(
            f"{format_option('iou_type')} 'keypoints' requires a measure that reads keypoints, "
            f"such as oks; got {arguments['measure'].name}. For the boxes, give iou_type='bbox'"
        )

    def prepare_dataset(self, dataset: Dataset, options: ScoringOptions) -> None:
        """Combine each box, area and row of keypoints into a pose."""
        super().prepare_dataset(dataset, options)
        objects, detections = dataset.ground_truth, dataset.detections
        boxes = build_geometry(objects.shapes, detections.shapes, iou)
        assert boxes.objects.areas is not None
        assert boxes.detections.areas is not None
        if not (count := get_keypoint_count(dataset)):
            return  # neither input has a row
        rows = np.arange(len(objects))
        declared_areas = np.full(len(objects), NO_AREA) if objects.areas is None else objects.areas
        has_no_area = declared_areas == NO_AREA
        objects.areas = np.where(has_no_area, AREA_FRACTION * boxes.objects.areas, declared_areas)
        if detections.areas is None:
            detections.areas = boxes.detections.areas
        declared_counts = objects.extra_columns.get("num_keypoints", np.zeros(len(objects)))
        for kind, instances, areas in (
            ("objects", objects, objects.areas),
            ("detections", detections, AREA_FRACTION * boxes.detections.areas),
        ):
            columns, extents = dict(instances.extra_columns), getattr(boxes, kind)
            keypoints = columns.pop("keypoints", np.empty(0)).reshape(len(instances), 3 * count)
            poses = np.column_stack([extents.bounds[:, :4], areas, keypoints])
            if np.isnan(poses).any():  # clear NaN in unlabelled keypoints
                poses = make_poses(keypoints.reshape(-1, count, 3), boxes=poses[:, :4], areas=areas)
            instances.shapes, instances.extra_columns = Shapes(f"pose{count}", poses), columns
            _check_units(kind, poses, extents.areas)

        # As in pycocotools, a `num_keypoints` field overrides the visibility flags.
        is_unlabelled = ~(objects.shapes.values[:, 7::3] > 0).any(axis=1) & ~(declared_counts > 0)
        objects.is_ignored = take_flags(objects.is_ignored, rows) | is_unlabelled
        unlabelled_count = int((is_unlabelled & ~take_flags(objects.is_crowd, rows)).sum())
        dataset.counts.update(
            objects_with_derived_area=int(has_no_area.sum()),
            objects_without_keypoints=unlabelled_count,
            objects_ignored=-unlabelled_count,  # all ignored objects are added to this later
        )

    def compute_metrics(self, scores: list[ClassScore], find_threshold: ThresholdLookup) -> Metrics:
        scores, metrics = [x for x in scores if x.is_counted.any()], {}
        for name, rows in ("AP", [x.ap for x in scores]), ("AR", [x.recall for x in scores]):
            table, sizes = np.array(rows), list(enumerate(self.area_ranges))[1:]
            metrics[name] = compute_mean(table, 0)
            metrics[f"{name}50"] = compute_mean(table, 0, find_threshold(0.5))
            metrics[f"{name}75"] = compute_mean(table, 0, find_threshold(0.75))
            metrics |= {f"{name}{size}": compute_mean(table, row) for row, size in sizes}
        return metrics


COCO_KEYPOINTS = replace(
    KeypointProtocol(**vars(COCO)),
    max_detections=20,
    extra_columns=KEYPOINT_COLUMNS,
    area_ranges={size: x for size, x in COCO.area_ranges.items() if size != "s"},
)


def get_keypoint_count(dataset: Dataset) -> int:
    inputs = dataset.ground_truth, dataset.detections
    counts = [x.extra_columns["keypoints"].shape[1] for x in inputs if len(x)]
    if len(set(counts)) > 1:
        raise ValueError(
            f"the detections must have {counts[0]} keypoints, as the ground truth has; "
            f"got {counts[1]}"
        )
    return int(counts[0]) if counts else 0


def apply_reader_sigmas(measure: Measure | str | None, dataset: Dataset) -> Measure:
    """Return the measure, with the reader's sigmas unless it has its own, and note their source."""
    source, sigmas = dataset.metadata.get("sigmas", ("COCO's", COCO_SIGMAS))
    selected = None if measure is None else get_measure(measure)
    if selected is not None and (selected is not oks or len(sigmas) == len(COCO_SIGMAS)):
        return selected
    dataset.notes += (f"OKS sigmas: {source}. To set others, give a measure (--measure)",)
    return oks if sigmas == COCO_SIGMAS else oks.using(sigmas=sigmas)


def _check_units(kind: str, poses: Array, box_areas: Array) -> None:
    sample = poses[:: len(poses) // _SAMPLE_SIZE + 1]
    extent = max(sample[:, 5::3].max(initial=0), sample[:, 6::3].max(initial=0))
    if 0 < extent < MAX_NORMALIZED_COORDINATE and np.median(box_areas) > _MIN_PIXEL_AREA:
        raise ValueError(
            f"the keypoints of the {kind} lie from 0 to 1, but their boxes are in pixels. "
            "Multiply them by each image's width and height"
        )
