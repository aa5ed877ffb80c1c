"""Give the ground truth and the detections the same images, classes and units."""

import numbers
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from ioukit._evaluation_options import Options
from ioukit._utils.names import make_choice_error
from ioukit.evaluation._align import format_checks
from ioukit.evaluation._align.classes import align_classes, select_classes
from ioukit.evaluation._align.images import align_images, match_images
from ioukit.evaluation._align.selection import (
    check_splits,
    select_images,
    select_split,
    skip_rejected_images,
)
from ioukit.evaluation._data.annotations import Annotations, Dataset, Id, Instances
from ioukit.evaluation._read.metadata import SizeLookup, fill_image_sizes
from ioukit.evaluation._read.segmentations import rasterize_polygons


def validate_options(options: Any) -> None:
    if (key := options["match_images_by"]) not in (None, "id", "name"):
        raise make_choice_error("match_images_by", key, ("id", "name"))
    for name, kind, expected in (
        ("class_offset", numbers.Integral, "an integer or None"),
        ("split", str, "a name such as 'val'"),
        ("classes", Iterable, "a list of names or ids"),
    ):
        value = options[name]
        is_excluded = isinstance(value, bool) or (isinstance(value, str) and kind is not str)
        if is_excluded or not isinstance(value, kind | None):
            raise TypeError(f"{name} must be {expected}; got {value!r}")


def align_inputs(
    ground_truth: Annotations,
    detections: Annotations,
    options: Options,
    get_image_size: SizeLookup | None = None,
) -> Dataset:
    format_checks.check_units(ground_truth, detections)
    format_checks.check_units(detections, ground_truth)
    format_checks.check_score_column(detections)
    format_checks.check_sizes_as_corners(detections)
    ground_truth, detections, images = _align_images(ground_truth, detections, options)
    notes = ground_truth.notes + detections.notes
    if get_image_size and not (ground_truth.is_normalized or detections.is_normalized):
        notes += ("--image-sizes was not used: neither input has normalized coordinates",)
    ground_truth, detections = _convert_to_pixels(ground_truth, detections, images, get_image_size)
    if options.get("iou_type") == "segm":
        ground_truth, detections = map(rasterize_polygons, (ground_truth, detections))
    format_checks.check_mask_sizes(ground_truth, detections, len(images))

    is_declared, selected = options.get("class_offset") is not None, options.get("classes")
    if options.get("class_agnostic") and selected is None:  # the classes need not correspond
        classes = list(ground_truth.classes or detections.classes)
        detection_classes = np.zeros(len(detections.classes), np.int32)
    else:
        classes, detection_classes = align_classes(
            ground_truth, detections, is_declared, selected is not None
        )
    dataset = Dataset(
        Instances(**ground_truth.get_columns()),
        Instances(**detections.get_columns()),
        images,
        classes,
        ground_truth.counts + detections.counts,
        notes,
        ground_truth.image_ids or (),
        ground_truth.class_ids or (),
        ground_truth.metadata,
        image_sizes=ground_truth.image_sizes,
    )
    dataset.detections.class_indices = detection_classes.take(detections.class_indices)
    skipped_count = np.count_nonzero(dataset.detections.class_indices == len(classes))
    dataset.counts["detections_of_unlisted_classes"] = int(skipped_count)
    if selected is not None:
        select_classes(dataset, ground_truth, selected)
    return dataset


def _align_images(
    ground_truth: Annotations, detections: Annotations, options: Any
) -> tuple[Annotations, Annotations, list[Id]]:
    split, images, key = map(options.get, ("split", "images", "match_images_by"))
    if split is not None and not ground_truth.is_single_split:
        selected = select_split(ground_truth, detections, split, key)
    else:
        selected = ground_truth, detections, match_images(ground_truth, detections, key)
    if images is not None:
        selected = select_images(*selected, images)
    elif split is None:
        check_splits(*selected)
    return align_images(*skip_rejected_images(*selected))


def _convert_to_pixels(
    ground_truth: Annotations,
    detections: Annotations,
    images: list[Id],
    get_image_size: SizeLookup | None,
) -> tuple[Annotations, Annotations]:
    sizes = np.full((len(images), 2), np.nan)
    for annotations in detections, ground_truth:
        if annotations.image_sizes is not None:
            is_known = (annotations.image_sizes > 0).all(axis=1)
            sizes[is_known] = annotations.image_sizes[is_known]

    def convert_units(annotations: Annotations) -> Annotations:
        format_checks.check_masks_fit_images(annotations, images, sizes)
        format_checks.check_corners_as_sizes(annotations, sizes)
        annotations = replace(annotations, image_sizes=sizes)
        if not annotations.is_normalized:
            return annotations
        fill_image_sizes(annotations, images, sizes, get_image_size)
        return annotations.convert_to_pixels()

    return convert_units(ground_truth), convert_units(detections)
