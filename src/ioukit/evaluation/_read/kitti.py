"""KITTI's label and result files."""

from dataclasses import replace
from functools import partial

import numpy as np

from ioukit.evaluation._data.annotations import Annotations, SourceFormat
from ioukit.evaluation._data.kitti import DONT_CARE, REGIONS_KEY, TYPES
from ioukit.evaluation._data.shapes import Shapes
from ioukit.evaluation._read.files import Input, read_lines
from ioukit.evaluation._read.rows import (
    Row,
    RowTable,
    make_column_error,
    parse_class_numbers,
    parse_coordinates,
    parse_number,
)
from ioukit.evaluation._read.text import read_plain_text

_KITTI = SourceFormat("text")
_COLUMNS = "type truncation occlusion alpha x1 y1 x2 y2 h w l x y z ry"
_COLUMN_COUNT = len(_COLUMNS.split())


def read_kitti(request: Input) -> Annotations:
    """Read KITTI's files, or plain text if the first row is shorter than theirs."""
    file_list = request.file_list.select_suffix(".txt")
    rows = (line.split() for path, _ in file_list.files for line in read_lines(path))
    column_count = len(next(filter(None, rows), ()))
    if column_count < _COLUMN_COUNT:
        return read_plain_text(request, "kitti")
    has_scores, truth = column_count > _COLUMN_COUNT, request.ground_truth
    if not has_scores and truth is not None and truth.counts["objects_with_unused_scores"]:
        raise ValueError(
            f"{request.name} has no scores, and {truth.source} has. Give the ground truth first"
        )
    table = RowTable(request, file_list)
    parse_row = partial(_parse_row, {name.casefold(): name for name in TYPES}, has_scores)
    for path in table.iterate_files():
        table.add_lines(path, parse_row)
    numbers = table.get_numbers()[0].reshape(-1, _COLUMN_COUNT - 1)
    # Labels for 2-D detection have placeholders as their 3-D boxes.
    source_format = replace(_KITTI, allows_invalid_objects=request.iou_type == "2d")
    annotations = table.build_annotations(source_format, Shapes("kitti", numbers[:, 7:]))
    annotations.extra_columns = dict(zip(_COLUMNS.split()[1:4], numbers.T, strict=False))
    annotations.extra_columns["boxes_2d"] = numbers[:, 3:7]
    annotations = _extract_regions(annotations)
    if has_scores != request.has_scores and not request.omits_scores:
        key = "objects_with_unused_scores" if has_scores else "detections_without_scores"
        annotations.counts[key] = len(annotations)
    parse_class_numbers(annotations, allow_names=True)
    return annotations


def _parse_row(spellings: dict[str, str], has_score: bool, fields: list[str]) -> Row:
    name = spellings.setdefault(fields[0].casefold(), fields[0])
    is_region = name == DONT_CARE and len(fields) - _COLUMN_COUNT in (0, 1)
    if len(fields) != _COLUMN_COUNT + has_score and not is_region:
        raise make_column_error(_COLUMNS + " score" * has_score, fields)
    score = parse_number(fields[-1], "the score") if has_score else 1
    return Row(name, parse_coordinates(fields[1:_COLUMN_COUNT]), score)


def _extract_regions(annotations: Annotations) -> Annotations:
    """Move the DontCare rows to `metadata`, as the 2-D boxes of each image."""
    names, indices = list(annotations.class_names or []), annotations.class_indices
    region_index = names.index(DONT_CARE) if DONT_CARE in names else len(names)
    is_region = indices == region_index
    regions: dict[int | str, list[list[float]]] = {}
    boxes = annotations.extra_columns["boxes_2d"][is_region].tolist()
    for image_index, box in zip(annotations.image_indices[is_region], boxes, strict=True):
        regions.setdefault(annotations.images[image_index], []).append(box)
    objects = annotations.take(np.flatnonzero(~is_region))
    objects.class_indices -= objects.class_indices > region_index
    objects.class_names = [name for name in names if name != DONT_CARE]
    objects.metadata, objects.counts["dont_care_rows"] = {REGIONS_KEY: regions}, len(boxes)
    return objects
