"""Plain text, DOTA labels, and the VOC and DOTA kits' results, with one shape on each line."""

import re
from functools import partial
from pathlib import Path

from ioukit._geometry.formats import FORMATS
from ioukit.evaluation._data.annotations import Annotations, SourceFormat
from ioukit.evaluation._data.shapes import Shapes, describe_length, is_valid_length
from ioukit.evaluation._read.files import Input, strip_image_extension
from ioukit.evaluation._read.rows import (
    NUMBER,
    Row,
    RowTable,
    make_column_error,
    parse_class_numbers,
    parse_coordinates,
    parse_number,
)

PLAIN_TEXT = SourceFormat("text", score_column="second")
DOTA = SourceFormat("dota")
_DOTA_HEADERS = ("imagesource:", "gsd:", "acquisition")
# py-faster-rcnn puts a UUID after "comp4", and SSD implementations omit "comp4".
_FILE_NAME = re.compile(r"(task[12]|(?:comp\d+(?:[_-][^_]+)?_)?det_[^_]+)_(.+)", re.IGNORECASE)
_COLUMNS = {"polygon": "x1 y1 x2 y2 x3 y3 x4 y4", "xyxy": "xmin ymin xmax ymax"}


def read_plain_text(request: Input, fmt: str, is_normalized: bool = False) -> Annotations:
    table = RowTable(request, request.file_list.select_suffix(".txt"))
    table.add_files(partial(_parse_plain_row, fmt, request.has_scores))
    annotations = table.build_annotations(PLAIN_TEXT, Shapes.from_flat(fmt, *table.get_numbers()))
    annotations.is_normalized = is_normalized
    parse_class_numbers(annotations, allow_names=True)
    return annotations


def read_dota(request: Input) -> Annotations:
    if request.has_scores:
        return read_class_results(request)
    table = RowTable(request, request.file_list.select_suffix(".txt"))
    for path in table.iterate_files():
        table.add_lines(path, _parse_dota_row)
    return table.build_annotations(DOTA, Shapes.from_flat("polygon", *table.get_numbers()))


def _parse_plain_row(fmt: str, has_score: bool, fields: list[str]) -> Row:
    is_difficult = not has_score and fields[-1].lower() == "difficult"
    stop = len(fields) - is_difficult
    # A class name may have several words, but a number among them would be an extra column.
    start = 1
    while start < stop and not NUMBER.fullmatch(fields[start]):
        start += 1
    is_valid = is_valid_length(fmt, stop - start - has_score)
    if not is_valid or (start > 1 and NUMBER.fullmatch(fields[0])):
        columns = f"class{' score' * has_score} and {describe_length(fmt)} for {fmt}"
        raise make_column_error(columns, fields)
    score = parse_number(fields[start], "the score") if has_score else 0
    coordinates = parse_coordinates(fields[start + has_score : stop])
    return Row(" ".join(fields[:start]), coordinates, score, is_difficult)


def _parse_dota_row(fields: list[str]) -> Row | None:
    if fields[0].lower().startswith(_DOTA_HEADERS):
        return None
    flag = fields[9] if len(fields) == 10 else "0"
    if len(fields) not in (9, 10) or flag not in ("0", "1", "2"):
        raise make_column_error("x1 y1 x2 y2 x3 y3 x4 y4 class [difficult: 0, 1 or 2]", fields)
    return Row(fields[8], parse_coordinates(fields[:8]), is_difficult=flag != "0")


def read_class_results(request: Input) -> Annotations:
    table = RowTable(request, request.file_list.select_suffix(".txt"))
    fmt = "xyxy"
    paths: dict[str, Path] = {}
    for index, path in enumerate(table.iterate_files(are_images=False)):
        if not (match := _FILE_NAME.fullmatch(path.stem)):
            raise ValueError(
                f"{path}: expected one file for each class, named Task1_CLASS.txt, "
                "Task2_CLASS.txt or comp4_det_test_CLASS.txt"
            )
        prefix, class_name = match.groups()
        file_fmt = "polygon" if prefix.lower() == "task1" else "xyxy"
        if index and file_fmt != fmt:
            raise ValueError(
                f"{request.name} holds both oriented (Task1) and axis-aligned results. Give a "
                "directory with only one of them"
            )
        if (first := paths.setdefault(class_name, path)) != path:
            raise ValueError(f"{first} and {path} are for the same class. Remove one")
        fmt = file_fmt
        table.add_lines(path, partial(_parse_result_row, class_name, _COLUMNS[fmt]))
    source_format = SourceFormat("class results", has_bounding_boxes=FORMATS[fmt].is_axis_aligned)
    return table.build_annotations(source_format, Shapes.from_flat(fmt, *table.get_numbers()))


def _parse_result_row(class_name: str, columns: str, fields: list[str]) -> Row:
    if len(fields) != 3 + columns.count(" "):
        raise make_column_error(f"image score {columns}", fields)
    score, coordinates = parse_number(fields[1], "the score"), parse_coordinates(fields[2:])
    return Row(class_name, coordinates, score, image_name=strip_image_extension(fields[0]))
