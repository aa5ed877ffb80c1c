"""What KITTI's protocol scores: its classes, difficulty levels, regions and shapes."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ioukit._evaluation_options import ScoringOptions
from ioukit._geometry.formats import FORMATS
from ioukit._utils.typing import Array
from ioukit.evaluation._data.annotations import (
    Dataset,
    Id,
    Instances,
    format_option,
    format_sample,
    take_flags,
)
from ioukit.evaluation._data.kitti import (
    DONT_CARE,
    REGIONS_KEY,
    THRESHOLDS,
    TYPES,
    find_dont_care,
    fold_names,
)
from ioukit.evaluation._data.names import find_indices
from ioukit.evaluation._data.shapes import Shapes
from ioukit.evaluation._match.candidates import PairSearch
from ioukit.evaluation._match.kitti import RECALL_STEP_COUNT
from ioukit.measures import iof

DIFFICULTIES = {"moderate": (25, 1, 0.3), "easy": (40, 0, 0.15), "hard": (25, 2, 0.5)}
"""Minimum height, maximum occlusion and maximum truncation. The first level is the primary one."""

_SIMILAR_CLASSES = {"van": "car", "person_sitting": "pedestrian"}
NO_ALPHA = -10.0


def prepare_dataset(
    dataset: Dataset, options: ScoringOptions, row_shapes: Mapping[str, tuple[int, ...]]
) -> None:
    source = dataset.before_selection or dataset
    objects, detections = (
        _fill_columns(x, row_shapes) for x in (source.ground_truth, source.detections)
    )
    is_region = find_dont_care(objects, source.classes)
    detections.extra_columns["region_overlap"] = _measure_regions(
        source, objects.take(np.flatnonzero(is_region)), detections
    )
    objects = objects.take(np.flatnonzero(~is_region))
    dataset.counts = +source.counts
    dataset.counts["dont_care_rows"] += int(is_region.sum())
    selected = dataset.classes if dataset.before_selection else _choose_classes(dataset, options)
    _select_classes(dataset, objects, detections, source.classes, selected)
    _apply_difficulties(dataset, options["use_crowds"])
    dataset.metadata = {"iou_type": options["iou_type"]}
    for instances in dataset.ground_truth, dataset.detections:
        instances.shapes = get_shapes(instances, options["iou_type"])
    _add_notes(dataset)


def get_shapes(instances: Instances, iou_type: str) -> Shapes:
    """Return the shapes that an `iou_type` measures."""
    shapes = instances.shapes
    if iou_type == "2d":
        return Shapes("xyxy", instances.extra_columns["boxes_2d"])
    if FORMATS[shapes.fmt].dimensions != 3:
        raise ValueError(f"iou_type={iou_type!r} requires 3-D boxes; got the format {shapes.fmt!r}")
    if iou_type == "3d":
        return shapes
    return shapes.compute_bounding_boxes("cxcywh_rad_cw")


def _fill_columns(instances: Instances, row_shapes: Mapping[str, tuple[int, ...]]) -> Instances:
    """Return a copy with all columns. Only alpha can be absent, unless there are no rows."""
    columns = {
        name: np.full((len(instances), *shape), NO_ALPHA) for name, shape in row_shapes.items()
    }
    for name in columns.keys() & instances.extra_columns:
        columns[name][:] = instances.extra_columns[name]
    return replace(instances, extra_columns=columns)


def _measure_regions(dataset: Dataset, rows: Instances, detections: Instances) -> Array:
    """Return each detection's largest IoF with a DontCare region, in `metadata` or in `rows`."""
    by_image = [dataset.metadata.get(REGIONS_KEY, {}).get(image, ()) for image in dataset.images]
    boxes = np.reshape([box for regions in by_image for box in regions], (-1, 4))
    images = np.repeat(np.arange(len(by_image)), list(map(len, by_image)))
    regions = Shapes("xyxy", np.concatenate([boxes, rows.extra_columns["boxes_2d"]]))
    search = PairSearch(regions, get_shapes(detections, "2d"), iof)
    overlaps, images = np.full(len(detections), -np.inf), np.append(images, rows.image_indices)
    for i, _, x in search.find_in_images(np.finfo(float).tiny, images, detections.image_indices):
        np.maximum.at(overlaps, i, x)
    return overlaps


def _choose_classes(dataset: Dataset, options: ScoringOptions) -> list[Id]:
    """Return the classes to score if the `classes` option is not given."""
    names, thresholds = fold_names(dataset.classes), options["thresholds"]
    annotated = {names[index] for index in np.unique(dataset.ground_truth.class_indices)}
    has_kitti_types = annotated <= set(fold_names(TYPES))
    if not (thresholds is None or isinstance(thresholds, Mapping) or has_kitti_types):
        return dataset.classes
    keys = list(thresholds if isinstance(thresholds, Mapping) else THRESHOLDS)
    is_default = has_kitti_types and keys == list(THRESHOLDS)
    if annotated and annotated.isdisjoint(fold_names(keys)) and not is_default:
        raise ValueError(
            f"protocol='kitti' scores the classes {format_sample(keys)}; got "
            f"{format_sample(dataset.classes)}. Give {format_option('thresholds')} for these"
        )
    return [dataset.classes[names.index(key)] for key in fold_names(keys) if key in names]


def _select_classes(
    dataset: Dataset, objects: Instances, detections: Instances, names: list[Id], selected: list[Id]
) -> None:
    """Keep the selected classes, each with the objects of its similar class as ignored rows."""
    keys = fold_names(names)
    by_key = {key: names[keys.index(key)] for key in fold_names(selected)}
    by_key.pop(DONT_CARE.casefold(), None)
    own, similar = (
        find_indices(x, by_key) for x in (keys, [_SIMILAR_CLASSES.get(key) for key in keys])
    )
    class_indices = np.c_[own, similar][objects.class_indices]
    rows, is_similar = np.nonzero(class_indices >= 0)
    dataset.ground_truth = kept = objects.take(rows)
    kept.class_indices = class_indices[rows, is_similar]
    kept.is_ignored = take_flags(objects.is_ignored, rows) | (is_similar > 0)
    dataset.counts["objects_not_selected"] += int((class_indices < 0).all(axis=1).sum())
    is_skipped = np.append(own < 0, False)[detections.class_indices]
    dataset.counts["detections_not_selected"] += int(is_skipped.sum())
    mapping = np.append(np.where(own < 0, len(by_key), own), len(by_key)).astype(np.int32)
    dataset.detections = replace(detections, class_indices=mapping[detections.class_indices])
    dataset.classes, dataset.class_ids = list(by_key.values()), ()


def _apply_difficulties(dataset: Dataset, use_crowds: bool) -> None:
    """Add the columns `is_counted` and `is_low`, each as (N, DIFFICULTIES)."""
    objects, detections = dataset.ground_truth, dataset.detections
    rows, columns = np.arange(len(objects)), objects.extra_columns
    is_ignored = take_flags(objects.is_ignored, rows)
    is_ignored |= take_flags(objects.is_crowd, rows) & use_crowds
    min_heights, max_occlusions, max_truncations = np.array(list(DIFFICULTIES.values())).T
    with np.errstate(invalid="ignore"):
        heights = [np.diff(x.extra_columns["boxes_2d"][:, 1::2]) for x in (objects, detections)]
    columns["is_counted"] = (
        (heights[0] > min_heights)
        & (columns["occlusion"][:, None] <= max_occlusions)
        & (columns["truncation"][:, None] <= max_truncations)
        & ~is_ignored[:, None]
    )
    is_low = detections.extra_columns["is_low"] = abs(heights[1]) < min_heights
    is_selected = detections.class_indices < len(dataset.classes)
    dataset.counts["detections_too_low"] = int((is_low.all(axis=1) & is_selected).sum())
    objects.is_crowd, objects.is_ignored = None, ~columns["is_counted"].any(axis=1)


def _add_notes(dataset: Dataset) -> None:
    objects = dataset.ground_truth
    counts = np.zeros((len(dataset.classes), len(DIFFICULTIES)), np.int64)
    np.add.at(counts, objects.class_indices, objects.extra_columns["is_counted"])
    small_levels = [
        f"{name} {level} ({count})"
        for name, row in zip(dataset.classes, counts, strict=True)
        for level, count in zip(DIFFICULTIES, row, strict=True)
        if 0 < count <= RECALL_STEP_COUNT
    ]
    if small_levels:
        dataset.notes += (
            f"With {RECALL_STEP_COUNT} objects or fewer, KITTI's kit cannot reach an AP of 1: "
            + ", ".join(small_levels),
        )
    images = np.unique(objects.image_indices)
    empty_count = len(np.setdiff1d(images, dataset.detections.image_indices))
    if 4 * empty_count > len(images):
        dataset.notes += (
            f"{empty_count:,} images have objects and no detections. If the results are for one "
            "split, give its list of images, as in --images ImageSets/val.txt",
        )
