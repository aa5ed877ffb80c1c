"""Checks on the values of each row."""

import numpy as np

from ioukit._geometry.formats import FORMATS
from ioukit._utils.typing import Array
from ioukit.evaluation._data.annotations import NO_AREA, Annotations, take_flags
from ioukit.evaluation._data.kitti import find_dont_care

# Detections exceed the image bounds slightly. A normalized coordinate beyond this is in pixels.
_MAX_NORMALIZED_MAGNITUDE = 3


def validate_rows(annotations: Annotations) -> None:
    """Raise for the first row that cannot be scored. Invalid detections are false positives."""
    shapes, scores, areas = annotations.shapes, annotations.scores, annotations.areas

    def reject_rows(rows: Array, expected: str, column: Array | None = None) -> None:
        if len(rows):
            value = shapes.take_padded(rows[:1])[0] if column is None else column[rows[0]]
            location = annotations.locate(int(rows[0]))
            raise ValueError(f"{location}: expected {expected}; got {value.tolist()}")

    if rule := FORMATS[shapes.fmt].validity_rule:
        is_invalid = np.isnan(shapes.compute_bounding_boxes().values[:, 0])
        reject_rows(np.flatnonzero(is_invalid & np.isfinite(shapes.values).all(axis=1)), rule)
    if scores is not None:
        reject_rows(np.flatnonzero(np.isnan(scores)), "a score that is not NaN", scores)
    elif not annotations.source_format.allows_invalid_objects:
        expected = f"finite {shapes.fmt} coordinates without a negative size"
        rows = shapes.find_invalid_rows()
        is_region = find_dont_care(annotations, annotations.classes)[rows]
        reject_rows(rows[~take_flags(annotations.is_ignored, rows) & ~is_region], expected)
        if areas is not None:
            is_valid = ((areas >= 0) & (areas < np.inf)) | (areas == NO_AREA)
            reject_rows(np.flatnonzero(~is_valid), "a finite area that is not negative", areas)
    if "boxes_2d" in annotations.extra_columns and scores is None:  # KITTI's columns
        for name, column in annotations.extra_columns.items():
            rows = np.nonzero(~np.isfinite(column))[0]
            reject_rows(rows[~take_flags(annotations.is_ignored, rows)], f"finite {name}", column)
    if (keypoints := annotations.extra_columns.get("keypoints")) is not None and scores is None:
        limit = _MAX_NORMALIZED_MAGNITUDE if annotations.is_normalized else np.finfo(float).max
        is_invalid = (keypoints[..., 2] > 0) & ~(abs(keypoints[..., :2]) <= limit).all(axis=2)
        first_invalid = keypoints[np.arange(len(keypoints)), is_invalid.argmax(axis=1)]
        expected = f"{'normalized' if annotations.is_normalized else 'finite'} labelled keypoints"
        reject_rows(np.flatnonzero(is_invalid.any(axis=1)), expected, first_invalid)
    if annotations.is_normalized:
        is_too_large = (abs(shapes.values) > _MAX_NORMALIZED_MAGNITUDE) & np.isfinite(shapes.values)
        reject_rows(shapes.find_rows(is_too_large), "normalized coordinates, from 0 to 1")
