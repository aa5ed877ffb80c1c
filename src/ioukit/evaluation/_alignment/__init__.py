"""Give the ground truth and the detections the same images, classes and units."""

import numbers
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ioukit._utils.names import make_choice_error
from ioukit._utils.typing import Array
from ioukit.evaluation._alignment import format_checks
from ioukit.evaluation._alignment.classes import align_classes, select_classes
from ioukit.evaluation._alignment.images import align_images, match_images
from ioukit.evaluation._alignment.selection import (
    check_splits,
    select_images,
    select_split,
    skip_rejected_images,
)
from ioukit.evaluation._annotations import Annotations, Dataset, Id, Instances, format_option
from ioukit.evaluation._names import find_indices


@dataclass(frozen=True)
class AlignmentOptions:
    """`ik.evaluate` documents them."""

    get_image_size: Callable[[str], tuple[float, float] | None] | None = None
    images: Sequence[Id] | None = None
    split: str | None = None
    classes: Iterable[Id] | None = None
    class_offset: int | None = None
    match_images_by: str | None = None

    def __post_init__(self) -> None:
        if self.match_images_by not in (None, "id", "name"):
            raise make_choice_error("match_images_by", self.match_images_by, ("id", "name"))
        offset: object = self.class_offset
        if isinstance(offset, bool) or not isinstance(offset, numbers.Integral | None):
            raise TypeError(f"class_offset must be an integer or None; got {offset!r}")
        if not isinstance(self.split, str | None):
            raise TypeError(f"split must be a name such as 'val'; got {self.split!r}")
        if isinstance(self.classes, str) or not isinstance(self.classes, Iterable | None):
            raise TypeError(f"classes must be a list of names or ids; got {self.classes!r}")


def align_inputs(
    ground_truth: Annotations, detections: Annotations, options: AlignmentOptions
) -> Dataset:
    format_checks.check_units(ground_truth, detections)
    format_checks.check_units(detections, ground_truth)
    format_checks.check_score_column(detections)
    format_checks.check_sizes_as_corners(detections)
    ground_truth, detections, images = _align_images(ground_truth, detections, options)
    notes = ground_truth.notes + detections.notes
    if options.get_image_size and not (ground_truth.is_normalized or detections.is_normalized):
        notes += ("--image-sizes was not used: neither input has normalized coordinates",)
    ground_truth, detections = _convert_to_pixels(ground_truth, detections, images, options)
    format_checks.check_mask_sizes(ground_truth, detections, len(images))

    classes, detection_classes = align_classes(
        ground_truth, detections, options.class_offset, may_skip_all=options.classes is not None
    )
    dataset = Dataset(
        Instances(**ground_truth.get_columns()),
        Instances(**detections.get_columns()),
        images,
        classes,
        ground_truth.counts + detections.counts,
        notes,
    )
    dataset.detections.class_indices = detection_classes.take(detections.class_indices)
    skipped_count = np.count_nonzero(dataset.detections.class_indices == len(classes))
    dataset.counts["detections_of_unlisted_classes"] = int(skipped_count)
    class_ids = list(ground_truth.class_ids or [])
    if options.classes is not None:
        kept = select_classes(dataset, ground_truth, options.classes)
        class_ids = [class_ids[index] for index in kept if index < len(class_ids)]
    _add_federated_labels(dataset, ground_truth, class_ids)
    return dataset


def _align_images(
    ground_truth: Annotations, detections: Annotations, options: AlignmentOptions
) -> tuple[Annotations, Annotations, list[Id]]:
    if options.split is not None and not ground_truth.is_single_split:
        selected = select_split(ground_truth, detections, options.split, options.match_images_by)
    else:
        indices = match_images(ground_truth, detections, options.match_images_by)
        selected = ground_truth, detections, indices
    if options.images is not None:
        selected = select_images(*selected, options.images)
    elif options.split is None:
        check_splits(*selected)
    return align_images(*skip_rejected_images(*selected))


def _convert_to_pixels(
    ground_truth: Annotations, detections: Annotations, images: list[Id], options: AlignmentOptions
) -> tuple[Annotations, Annotations]:
    sizes = np.full((len(images), 2), np.nan)
    for annotations in detections, ground_truth:
        if annotations.image_sizes is not None:
            is_known = (annotations.image_sizes > 0).all(axis=1)
            sizes[is_known] = annotations.image_sizes[is_known]

    def convert_units(annotations: Annotations) -> Annotations:
        format_checks.check_masks_fit_images(annotations, images, sizes)
        format_checks.check_corners_as_sizes(annotations, sizes)
        if not annotations.is_normalized:
            return annotations
        for index in np.unique(annotations.image_indices):
            if size := options.get_image_size and options.get_image_size(str(images[index])):
                sizes[index] = size
            elif np.isnan(sizes[index, 0]):
                raise ValueError(
                    f"{annotations.source} has normalized coordinates, but the size of "
                    f"{images[index]!r} is unknown. Give {format_option('image_sizes')}: the "
                    "directory of images, a CSV file of file_name,width,height, or one size such "
                    "as 640x480"
                )
        shapes = annotations.shapes.scale(sizes[annotations.image_indices])
        return replace(annotations, shapes=shapes, is_normalized=False)

    return convert_units(ground_truth), convert_units(detections)


def _add_federated_labels(dataset: Dataset, ground_truth: Annotations, class_ids: list[Id]) -> None:
    if (labels := ground_truth.federated_labels) is None:
        return

    def encode_table(table: dict[Id, list[Id]]) -> Array:
        rows = [table[image_id] for image_id in ground_truth.image_ids or []]
        image_indices = np.repeat(np.arange(len(rows)), list(map(len, rows)))
        class_indices = find_indices((x for row in rows for x in row), class_ids)
        return dataset.encode_pairs(image_indices, class_indices)[class_indices >= 0]

    dataset.negative_pairs = encode_table(labels.negative_classes)
    dataset.non_exhaustive_pairs = encode_table(labels.non_exhaustive_classes)
    dataset.class_frequencies = [labels.frequencies.get(key, "") for key in class_ids]
