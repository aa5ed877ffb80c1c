"""YOLO text: a class, a normalized box, polygon or pose, a score, and perhaps a track id."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn

import numpy as np

from ioukit._utils.typing import Array
from ioukit.evaluation._data.annotations import Annotations, SourceFormat, format_option
from ioukit.evaluation._data.shapes import Shapes, take_ranges
from ioukit.evaluation._read import keypoints
from ioukit.evaluation._read.files import FileList, Input
from ioukit.evaluation._read.rows import (
    Row,
    RowTable,
    make_column_error,
    parse_class_numbers,
    parse_coordinates,
)

YOLO = SourceFormat("yolo", score_column="last")
YOLO_FORMATS = ("yolo", "yolo-seg", "yolo-pose", "yolo-obb")
"""They say what rows with more than a box hold. "yolo" infers polygons or poses from all rows."""

_SCORE_HINT = ". Predictions need scores: save them with save_conf=True"


def read_yolo(request: Input, file_format: str) -> Annotations:
    file_list = request.file_list.select_suffix(".txt")
    return YoloRows(request, file_list, file_format).build_annotations({})


def _parse_row(is_oriented: bool, has_score: bool, fields: list[str]) -> Row:
    columns = "x1 y1 x2 y2 x3 y3 x4 y4" if is_oriented else "cx cy w h"
    extra_count = len(fields) - 1 - (8 if is_oriented else 4) - has_score
    if extra_count < 0 or (is_oriented and extra_count > 1):
        hint = _SCORE_HINT if has_score and extra_count == -1 else ""
        if is_oriented and extra_count == -4:
            hint = ". For axis-aligned boxes, the format is 'yolo'"
        raise make_column_error(f"class {columns}{' score' * has_score}", fields, hint)
    return Row(fields[0], parse_coordinates(fields[1:]))


class YoloRows:
    """Removes each row's track id and score, and decodes the shape that remains."""

    def __init__(self, request: Input, file_list: FileList, file_format: str) -> None:
        self._request, self._format, self.table = request, file_format, RowTable(request, file_list)
        self.table.add_files(partial(_parse_row, file_format == "yolo-obb", request.has_scores))
        self._numbers, self._lengths = self.table.get_numbers()
        self._starts = self._lengths.cumsum() - self._lengths
        self._counts: Counter[str] = Counter()

    def build_annotations(self, config: Mapping[str, Any]) -> Annotations:
        """`config` is the content of the data.yaml, if the labels have one."""
        request = self._request
        self._remove_track_ids()
        scores = self._remove_scores() if request.has_scores else None
        annotations = self.table.build_annotations(YOLO, self._decode_shapes())
        if request.iou_type == "keypoints" and len(annotations):
            if not self._counts.pop("pose_rows", 0):
                raise keypoints.make_missing_error(request)
            numbers = take_ranges(self._numbers, self._starts + 4, self._lengths - 4)
            keypoints.add_yolo_keypoints(annotations, numbers, self._lengths - 4, request, config)
        annotations.scores, annotations.is_normalized = scores, True
        annotations.lists_all_images = False  # an image without objects needs no file
        annotations.counts += self._counts
        parse_class_numbers(annotations, allow_names=False)
        return annotations

    def _decode_shapes(self) -> Shapes:
        if self._format == "yolo-obb":
            return self._take_polygons(np.arange(len(self._starts)))
        boxes = self._take_columns(np.arange(len(self._starts)), 4)
        rows = np.flatnonzero(self._lengths > 4)
        has_poses = len(rows) > 0 and self._are_poses(rows)
        if self._request.iou_type == "segm":
            if has_poses or (len(boxes) and not len(rows)):
                actual = "a box with keypoints" if has_poses else "only boxes"
                self._reject_row(0, f"expected polygons for iou_type='segm'; got {actual}")
            return self._decode_outlines(boxes, rows)
        self._counts["pose_rows" if has_poses else "polygon_rows"] = len(rows)
        if len(rows) and not has_poses:
            polygons = self._take_polygons(rows)
            boxes[rows] = polygons.compute_bounding_boxes().convert("cxcywh").values
        return Shapes("cxcywh", boxes)

    def _take_columns(self, rows: Array, count: int) -> Array:
        return np.asarray(self._numbers[self._starts[rows, None] + np.arange(count)])

    def _get_last_column(self) -> Array:
        return np.asarray(self._numbers[self._starts + self._lengths - 1])

    def _reject_row(self, row: int, message: str) -> NoReturn:
        raise ValueError(f"{self.table.locate(row)}: {message}")

    def _remove_track_ids(self) -> None:
        has_scores, last = self._request.has_scores, self._get_last_column()
        extra_counts = self._lengths - (8 if self._format == "yolo-obb" else 4) - has_scores
        is_integer = np.isfinite(last) & (last == last.round())
        if (is_invalid := (extra_counts == 1) & ~is_integer).any():
            row = int(is_invalid.argmax())
            hint = _SCORE_HINT if has_scores else ". If it is a score, the ground truth comes first"
            message = f"expected an integer track id in the last column; got {last[row]:g}"
            self._reject_row(row, message + hint)
        has_id = extra_counts == 1
        # After a polygon or a pose, a last column of 1 is a score unless other rows have ids.
        is_candidate = (extra_counts > 1) & is_integer & has_scores
        if (last[is_candidate] > 1).any():
            has_id |= is_candidate
        self._lengths -= has_id
        self._counts["tracking_rows"] = int(has_id.sum())

    def _remove_scores(self) -> Array:
        scores = self._get_last_column()
        if (is_invalid := ~((scores >= 0) & (scores <= 1))).any():
            row = int(is_invalid.argmax())
            message = f"expected a score from 0 to 1 after the coordinates; got {scores[row]:g}"
            self._reject_row(row, message + _SCORE_HINT)
        self._lengths -= 1
        return scores

    def _decode_outlines(self, boxes: Array, rows: Array) -> Shapes:
        """Return each row's polygon, which alignment rasterizes. A box among them is filled."""
        is_box = self._lengths == 4
        self._counts[f"{self._request.row_kind}_as_rectangles"] = int(is_box.sum())
        lengths = np.where(is_box, 8, self._lengths)
        numbers, is_corner = np.empty(lengths.sum()), is_box.repeat(lengths)
        numbers[~is_corner] = self._take_polygons(rows).values.ravel()
        signs = [[-0.5, -0.5], [-0.5, 0.5], [0.5, 0.5], [0.5, -0.5]]
        numbers[is_corner] = (boxes[is_box, None, :2] + boxes[is_box, None, 2:] * signs).ravel()
        return Shapes.from_flat("polygon", numbers, lengths)

    def _take_polygons(self, rows: Array) -> Shapes:
        lengths = self._lengths[rows]
        if (is_odd := lengths % 2 == 1).any():
            message = f"expected x y pairs for a polygon; got {lengths[is_odd][0]} coordinates"
            self._reject_row(rows[is_odd][0], message + _SCORE_HINT * self._request.has_scores)
        coordinates = take_ranges(self._numbers, self._starts[rows], lengths)
        return Shapes.from_flat("polygon", coordinates, lengths)

    def _are_poses(self, rows: Array) -> bool:
        """Distinguish polygons from poses, whose rows can have the same number of columns."""
        length, has_scores = int(self._lengths[rows[0]]), self._request.has_scores
        if self._format != "yolo" or (self._lengths[rows] != length).any():
            return self._format == "yolo-pose"
        table = self._take_columns(rows, length)
        table = table[np.isfinite(table).all(axis=1)]
        has_triples = (length - 4) % 3 == 0
        if has_triples and np.isin(table[:, 6::3], (0, 1, 2)).all():  # visibility flags
            return True
        # Predicted keypoints often lie outside their box, and labeled ones seldom do.
        min_fraction = 0.5 if has_scores else 0.9
        is_pose = any(
            _compute_pose_fraction(table, size) >= min_fraction
            for size in (2, 3)
            if (length - 4) % size == 0
        )
        is_polygon = length % 2 == 0 and _compute_polygon_fraction(table) >= 0.9
        if is_pose != is_polygon:
            return is_pose
        self._reject_row(
            rows[0],
            f"the {length} coordinates are not clearly a polygon, or a box with keypoints. Set "
            f"{format_option(f'{self._request.role}_format')} to 'yolo-seg', 'yolo-pose' or "
            f"'yolo-obb'{_SCORE_HINT * has_scores}",
        )


def _compute_pose_fraction(table: Array, keypoint_size: int) -> float:
    """Return the fraction of rows whose visible keypoints all lie within their box."""
    keypoints = table[:, 4:].reshape(len(table), -1, keypoint_size)
    is_hidden = (keypoints[..., :2] == 0).all(axis=2) | (keypoints[..., 2:] < 0.5).any(axis=2)
    offsets = abs(keypoints[..., :2] - table[:, None, :2])
    is_inside = (offsets <= table[:, None, 2:4] / 2 + 1e-3).all(axis=2)
    return float(((is_inside | is_hidden).all(axis=1) & ~is_hidden.all(axis=1)).mean())


def _compute_polygon_fraction(table: Array) -> float:
    """Return the fraction of rows whose second point is near the others. A pose has w, h there."""
    points = table.reshape(len(table), -1, 2)
    extents = np.ptp(np.delete(points, 1, axis=1), axis=1).max(axis=1)
    return float((abs(points[:, 1] - points[:, 0]).max(axis=1) <= 2 * extents).mean())
