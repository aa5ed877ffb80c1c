"""Refuse files whose numbers clearly have another format than the declared one.

Read as declared, they would silently give a low AP. No input is ever reinterpreted.
"""

import numpy as np

from ioukit._backends.masks import check_same_size
from ioukit._utils.typing import Array
from ioukit.evaluation._data.annotations import Annotations, Id, format_option
from ioukit.evaluation._data.shapes import MAX_NORMALIZED_COORDINATE, NORMALIZABLE_FORMATS

# Fewer boxes than this could resemble another format by chance.
_MIN_ROW_COUNT = 20
_SAMPLE_SIZE = 1000
# Detections exceed the image bounds seldom, and by a small fraction of its size.
_BOUNDS_TOLERANCE = 0.05
_MAX_VIOLATION_RATE = 0.2
_MIN_MEDIAN_PIXELS = 16


def _get_format_option(annotations: Annotations) -> str:
    return format_option("truth_format" if annotations.scores is None else "detection_format")


def _sample_rows(values: Array) -> Array:
    return values[:: len(values) // _SAMPLE_SIZE + 1]


def _exceeds_bounds(boxes: Array, fmt: str) -> Array:
    """Return whether each normalized box is inverted, or well outside its image."""
    first, second = boxes[:, :2], boxes[:, 2:]
    with np.errstate(all="ignore"):
        start = first - second / 2 if fmt == "cxcywh" else first
        end = second if fmt == "xyxy" else start + second
    is_outside = (start < -_BOUNDS_TOLERANCE) | (end > 1 + _BOUNDS_TOLERANCE) | (end < start)
    return np.asarray(is_outside.any(axis=1))


def _fits_only_alternative(violations: Array, alternative_violations: Array) -> bool:
    is_violated = len(violations) >= _MIN_ROW_COUNT and violations.mean() > _MAX_VIOLATION_RATE
    return bool(is_violated and not alternative_violations.any())


def check_units(annotations: Annotations, other: Annotations) -> None:
    """Detect normalized coordinates that were declared as pixels."""
    if annotations.is_normalized or annotations.shapes.fmt not in NORMALIZABLE_FORMATS:
        return
    for values in _sample_rows(annotations.shapes.values), annotations.shapes.values:
        values = values[np.isfinite(values)]
        if abs(values).max(initial=0) >= MAX_NORMALIZED_COORDINATE:
            return
    if not (values % 1).any():
        return
    problem = f"{annotations.source}: the coordinates lie from 0 to 1"
    if annotations.source_format.score_column is not None:
        raise ValueError(
            f"{problem}, so they are not pixels. Give {_get_format_option(annotations)} as "
            f"'{annotations.shapes.fmt}-relative', or as 'yolo' for YOLO's columns"
        )
    other_values = other.shapes.values[np.isfinite(other.shapes.values)]
    if len(other_values) and (other.is_normalized or np.median(other_values) > _MIN_MEDIAN_PIXELS):
        raise ValueError(
            f"{problem}, but {other.source} is measured in pixels. Multiply them by each image's "
            "width and height"
        )


def check_score_column(detections: Annotations) -> None:
    """Detect a score after the coordinates that was declared before them, or the reverse."""
    scores, shapes = detections.scores, detections.shapes
    column = detections.source_format.score_column
    if column is None or scores is None or not len(detections):
        return
    if detections.is_normalized and shapes.fmt == "cxcywh":
        boxes, is_last = shapes.values, column == "last"
        shifted = np.c_[boxes[:, 1:], scores] if is_last else np.c_[scores, boxes[:, :-1]]
        violations = _exceeds_bounds(boxes, shapes.fmt)
        if _fits_only_alternative(violations, _exceeds_bounds(shifted, shapes.fmt)):
            position, file_format = ("second", "cxcywh-relative") if is_last else ("last", "yolo")
            raise ValueError(
                f"{detections.source}: {violations.mean():.0%} of boxes exceed the image bounds, "
                f"and none would if the score were the {position} column. If it is, give "
                f"{_get_format_option(detections)} as {file_format!r}"
            )
    elif shapes.fmt in NORMALIZABLE_FORMATS and not detections.is_normalized:
        last = shapes.values[slice(None) if shapes.offsets is None else shapes.offsets[1:] - 1, -1]
        if 0 <= last.min() <= last.max() <= 1 and (last % 1).any() and scores.max() > 1:
            raise ValueError(
                f"{detections.locate(int(scores.argmax()))}: expected `class score coordinates`, "
                "but only the last column lies from 0 to 1. Move the score to the second column"
            )


def check_sizes_as_corners(detections: Annotations) -> None:
    """Detect "xywh" text that was declared as "xyxy". Its inverted boxes would be false."""
    shapes = detections.shapes
    if detections.source_format.score_column is None or shapes.fmt != "xyxy":
        return
    is_inverted = (shapes.values[:, 2:] < shapes.values[:, :2]).any(axis=1)
    if 2 * is_inverted.sum() > max(len(shapes), 4) or _fits_only_alternative(
        is_inverted, shapes.values[:, 2:] < 0
    ):
        raise ValueError(
            f"{detections.locate(int(is_inverted.argmax()))}: {is_inverted.mean():.0%} of boxes "
            f"are inverted as 'xyxy'. If they have sizes, give {_get_format_option(detections)} as "
            "'xywh' or 'cxcywh'"
        )


def check_corners_as_sizes(annotations: Annotations, image_sizes: Array) -> None:
    """Detect "xyxy" boxes that were declared as "xywh". Unknown `image_sizes` are NaN."""
    if annotations.shapes.fmt != "xywh" or annotations.source_format.is_array:
        return
    boxes = _sample_rows(annotations.shapes.values)
    sizes = np.tile(image_sizes[_sample_rows(annotations.image_indices)], 2)
    if annotations.is_normalized:
        sizes = np.ones_like(sizes)
    violations, corner_violations = (_exceeds_bounds(boxes / sizes, x) for x in ("xywh", "xyxy"))
    # Some files have the width and the height swapped, and correct boxes.
    swapped_violations = _exceeds_bounds(boxes / sizes[:, ::-1], "xywh")
    if all(_fits_only_alternative(x, corner_violations) for x in (violations, swapped_violations)):
        hint = "A COCO bbox is x, y, width, height: convert with ik.convert(boxes, 'xyxy', 'xywh')"
        if annotations.source_format.score_column is not None:
            file_format = "xyxy-relative" if annotations.is_normalized else "xyxy"
            hint = f"If they are corners, give {_get_format_option(annotations)} as {file_format!r}"
        raise ValueError(
            f"{annotations.source}: {violations.mean():.0%} of boxes exceed the image bounds as "
            f"'xywh', and none as 'xyxy'. {hint}"
        )


def check_mask_sizes(ground_truth: Annotations, detections: Annotations, image_count: int) -> None:
    """Raise for a mask whose size differs from that of the first object in its image."""
    if ground_truth.shapes.masks is None or not len(ground_truth):
        return
    first_rows, reference_sizes = np.full(image_count, -1), ground_truth.shapes.masks.sizes
    images, rows = np.unique(ground_truth.image_indices, return_index=True)
    first_rows[images] = rows

    def check_input(annotations: Annotations) -> None:
        assert annotations.shapes.masks is not None
        sizes, rows = annotations.shapes.masks.sizes, first_rows.take(annotations.image_indices)
        expected = np.where(rows[:, None] < 0, sizes, reference_sizes.take(rows, axis=0))
        check_same_size(sizes, expected, annotations.locate, lambda i: ground_truth.locate(rows[i]))

    check_input(ground_truth)
    check_input(detections)


def check_masks_fit_images(annotations: Annotations, images: list[Id], image_sizes: Array) -> None:
    """Raise for a mask that is used, and whose size is not its image's (width, height) or NaN."""
    masks = annotations.shapes.masks
    sizes = annotations.extra_columns.pop("mask_sizes", None) if masks is None else masks.sizes
    if sizes is None:
        return
    expected = image_sizes[annotations.image_indices, ::-1]
    if (differs := abs(sizes - expected).sum(axis=1) > 0).any():
        row = int(differs.argmax())
        raise ValueError(
            f"{annotations.locate(row)}: the mask must have height {expected[row, 0]:g} and width "
            f"{expected[row, 1]:g}, like its image {images[annotations.image_indices[row]]!r}; got "
            f"height {sizes[row, 0]:g} and width {sizes[row, 1]:g}. `size` is [height, width]"
        )
