"""Tables with one row for each shape: DataFrames, dicts of columns and CSV files."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ioukit._backends.masks import parse_records
from ioukit._geometry.formats import FORMATS
from ioukit._utils.typing import Array
from ioukit.evaluation._data.annotations import (
    NO_AREA,
    Annotations,
    SourceFormat,
    convert_to_detections,
    format_option,
    format_sample,
)
from ioukit.evaluation._data.names import normalize_unicode
from ioukit.evaluation._data.shapes import (
    MAX_NORMALIZED_COORDINATE,
    Shapes,
    describe_length,
    is_valid_length,
)
from ioukit.evaluation._read.csv_table import CsvTable
from ioukit.evaluation._read.files import Input, strip_image_extension
from ioukit.evaluation._read.keypoints import stack_keypoints
from ioukit.evaluation._read.table_columns import (
    Table,
    count_known_names,
    is_missing,
    simplify_name,
)

TABLE = SourceFormat("dataset")
_ROTATED_FORMATS = ("cxcywh_rad_cw", "cxcywh_rad_ccw", "cxcywh_deg_cw", "cxcywh_deg_ccw")
_NO_KEY = np.array(None)
_FLAGS = {"iscrowd": "is_crowd", "difficult": "is_difficult", "ignore": "is_ignored"}


class _Layout(NamedTuple):
    fields: str
    formats: tuple[str, ...]
    """With several, `fmt` must select one."""


_LAYOUTS = (
    _Layout("x1 y1 x2 y2 x3 y3 x4 y4", ("polygon",)),
    _Layout("x1 y1 z1 x2 y2 z2", ("xyzxyz",)),
    _Layout("x1 y1 x2 y2", ("xyxy",)),
    _Layout("cx cy w h angle", _ROTATED_FORMATS),
    _Layout("x y w h angle", _ROTATED_FORMATS),
    _Layout("x1 y1 w h", ("xywh",)),
    _Layout("cx cy w h", ("cxcywh",)),
    _Layout("x y w h", ("xywh", "cxcywh")),
)
"""The first whose columns are all present applies."""


def is_table(request: Input) -> bool:
    if request.path is not None:
        return request.has_suffix(".csv", ".tsv")
    if isinstance(source := request.source, Mapping):
        is_json = "annotations" in source or "categories" in source or "shapes" in source
        return not is_json and count_known_names(source) > 0
    return hasattr(source, "columns")


def read_table(request: Input) -> Annotations:
    key = "table", request.iou_type
    if key not in request.cache:
        request.cache[key] = _read_rows(request)
    table, shared, is_shape = request.cache[key]
    annotations: Annotations = shared.copy()
    if request.has_scores:
        annotations = convert_to_detections(annotations)
        annotations.scores, annotations.lists_all_images = _read_scores(table, is_shape), True
    rows = np.flatnonzero(is_shape)
    if request.iou_type == "keypoints" and "keypoints" in table.fields and len(rows):
        annotations.extra_columns["keypoints"] = _read_keypoints(table, request, annotations, rows)
    _read_optional_columns(table, annotations, rows)
    request.progress(f"Reading {request.name}", 1, 1)
    return annotations


def _read_rows(request: Input) -> tuple[Table, Annotations, Array]:
    """Read what objects and detections have in common. Also return which rows have a shape."""
    if request.path is not None and request.path.is_dir():
        raise ValueError(f"{request.name} must be a CSV file; got a directory")
    table = Table(request.source, request.name) if request.path is None else CsvTable(request.path)
    images, image_indices = _read_keys(table, "image", "filename or image")
    classes, class_indices = _read_keys(table, "label", "class or label")
    shapes, is_shape, is_normalized = _read_shapes(table, request)
    rows = np.flatnonzero(is_shape)
    classes, class_indices = _select_keys(table, classes, class_indices, is_shape)
    has_image = ~np.all([keys == _NO_KEY for keys in images.values()], axis=0)
    is_listed = is_shape | has_image[image_indices]
    images, image_indices = _select_keys(table, images, image_indices, is_listed)
    annotations = Annotations(
        image_indices[rows],
        class_indices[rows],
        shapes,
        positions=rows,
        source=request.name,
        source_format=TABLE,
        locate=lambda row: table.locate(rows[row]),
        is_normalized=is_normalized,
        # As TensorFlow's scripts write it, a table omits every image without objects.
        lists_all_images=bool(is_listed.sum() > len(rows)),
    )
    _set_images(annotations, images.get("image"), images.get("image_id"))
    _set_classes(annotations, classes.get("label"), classes.get("label_id"))
    if {"image_width", "image_height"} <= table.fields.keys():
        annotations.image_sizes = np.full((len(annotations.images), 2), np.nan)
        for axis, field in enumerate(["image_width", "image_height"]):
            values = table.get_numbers(field)
            is_known = is_listed & (values > 0)
            annotations.image_sizes[image_indices[is_known], axis] = values[is_known]
    return table, annotations, is_shape


def _read_keys(table: Table, field: str, usual_names: str) -> tuple[dict[str, Array], Array]:
    """Return the distinct names, ids or pairs of both, by field, and each row's index."""
    keys, indices = {}, []
    for name in filter(table.fields.__contains__, (field, f"{field}_id")):
        values, rows = table.get_keys(name)
        keys[name] = np.fromiter(values, object)
        indices.append(rows)
    if not keys:
        raise table.make_column_error(f"a column named {usual_names}")
    if len(keys) == 1:
        return keys, indices[0]
    codes = indices[0].astype(np.int64) << 32 | indices[1]
    _, first_rows, pair_indices = np.unique(codes, return_index=True, return_inverse=True)
    pairs = zip(keys.items(), indices, strict=True)
    return {name: values[rows[first_rows]] for (name, values), rows in pairs}, pair_indices


def _select_keys(
    table: Table, keys: dict[str, Array], indices: Array, is_used: Array
) -> tuple[dict[str, Any], Array]:
    """Keep the keys of the used rows, which must all have one."""
    for field, values in keys.items():
        if (is_absent := (values == _NO_KEY)[indices] & is_used).any():
            raise table.make_cell_error(int(is_absent.argmax()), field, "a name or an id", None)
    is_kept = np.zeros(len(values), bool)
    is_kept[indices[is_used]] = True
    new_indices = is_kept.cumsum(dtype=np.int32) - 1
    return {field: list(x[is_kept]) for field, x in keys.items()}, new_indices[indices]


def _are_integers(keys: Sequence[Any]) -> bool:
    return all(type(key) is int for key in keys)


def _set_images(annotations: Annotations, names: Any, ids: Any) -> None:
    keys = ids if names is None else names
    if (names is not None and ids is not None) or not _are_integers(keys):
        annotations.image_names = [strip_image_extension(str(key)) for key in keys]
    annotations.image_ids = keys if annotations.image_names is None else ids


def _set_classes(annotations: Annotations, names: Any, ids: Any) -> None:
    keys = ids if names is None else names
    if (names is None or ids is None) and _are_integers(keys):
        distinct = annotations.class_ids = sorted(keys)
    elif names is None or ids is None:
        keys = list(map(normalize_unicode, keys))
        distinct = annotations.class_names = sorted(set(keys))
    else:
        keys, names, distinct = ids, list(map(str, names)), ids
        if len(set(ids)) < len(ids):
            repeated = next(x for x in ids if ids.count(x) > 1)
            actual = [name for name, key in zip(names, ids, strict=True) if key == repeated]
            raise ValueError(
                f"{annotations.source}: expected one name for the class {repeated!r}; got "
                f"{format_sample(actual)}"
            )
        annotations.class_ids, annotations.class_names = ids, names
    indices = {key: index for index, key in enumerate(distinct)}
    mapping = np.array([indices[key] for key in keys], np.int32)
    annotations.class_indices = mapping[annotations.class_indices]


def _read_shapes(table: Table, request: Input) -> tuple[Shapes, Array, bool]:
    """Return the shapes, whether each row has one, and whether they are normalized."""
    declared = request.file_format if request.file_format != "table" else None
    fmt = declared.removesuffix("-relative") if declared else request.fmt
    is_normalized = declared is not None and declared != fmt
    if declared and fmt not in FORMATS:
        raise ValueError(
            f"{table.name} is a table, so {format_option(f'{request.role}_format')} must describe "
            f"its coordinates, as 'xywh' or 'xyxy-relative' do; got {declared!r}"
        )
    fields, layout = table.fields, None
    is_mask = request.iou_type == "segm"
    if not is_mask:
        layout = _find_layout(table, fmt)
    # Unless they are the sides of the box, these are the image's.
    for side in {"width", "height"} & fields.keys():
        fields.setdefault(f"image_{side}", fields.pop(side))
    if layout is None:
        return *_read_nested_shapes(table, "masks" if is_mask else "boxes", fmt), is_normalized
    names = layout.fields.split()
    description = ", ".join(map(table.get_name, names))
    if fmt not in layout.formats and (declared or len(layout.formats) > 1):
        option = format_option(f"{request.role}_format" if declared else "fmt")
        raise ValueError(
            f"{table.name} has the columns {description}, so {option} must be "
            f"{' or '.join(map(repr, layout.formats))}; got {fmt!r}"
        )
    fmt = fmt if fmt in layout.formats else layout.formats[0]
    columns = np.array([table.get_numbers(x) for x in names])
    is_absent = np.isnan(columns)
    is_shape = ~is_absent.all(axis=0)
    if (is_absent := is_absent & is_shape).any():
        row, column = np.argwhere(is_absent.T)[0]
        raise table.make_cell_error(row, names[column], "a number", None)
    values = columns.T.take(np.flatnonzero(is_shape), axis=0)
    if {"imageid", "labelname"} <= set(map(simplify_name, table.names)):  # Open Images
        is_normalized |= bool(values.max(initial=0) < MAX_NORMALIZED_COORDINATE)
    shapes = Shapes.from_flat(fmt, values.ravel(), np.full(len(values), len(names)))
    return shapes, is_shape, is_normalized


def _find_layout(table: Table, fmt: str | None) -> _Layout | None:
    """Return None if one column has whole shapes. Give `w` and `h` their columns, in place."""
    fields = table.fields
    present = fields.keys() | {side[0] for side in ("width", "height") if side in fields}
    if fmt is not None and fmt not in _ROTATED_FORMATS:
        present -= {"angle"}  # it is counted as unused
    # Otherwise a table that lacks `ymax` would be read with its images' sides as the boxes'.
    if present & {"x2", "y2"}:
        present -= {"w", "h"}
    layout = next((x for x in _LAYOUTS if present >= set(x.fields.split())), None)
    if layout is None and "boxes" in fields:
        return None
    is_partial = fields.keys() & {"z", "z1", "z2", "x3", "y3", "x4", "y4"}
    if layout is None or is_partial.difference(layout.fields.split()):
        nearest = max(reversed(_LAYOUTS), key=lambda x: len(fields.keys() & x.fields.split()))
        missing = [x for x in nearest.fields.split() if x not in present]
        if missing and nearest.formats == ("xyxy",):
            usual = {"x1": "xmin", "y1": "ymin", "x2": "xmax", "y2": "ymax"}
            raise table.make_column_error(f"a column named {usual[missing[0]]} or {missing[0]}")
        expected = "xmin, ymin, xmax, ymax, or x1 to y4, or x, y, w, h, or a column of `boxes`"
        raise table.make_column_error(f"the coordinates {expected}")
    for side in "width", "height":
        if side[0] in layout.fields.split() and side[0] not in fields:
            fields[side[0]] = fields.pop(side)
    return layout


def _read_nested_shapes(table: Table, field: str, fmt: str | None) -> tuple[Shapes, Array]:
    """Read a column that has all the coordinates of a shape, or its run lengths, in each row."""
    if field not in table.fields:
        raise table.make_column_error(f"a column named {field}")
    cells = table.get_values(field)
    lengths = np.array([len(x) if hasattr(x, "__len__") else not is_missing(x) for x in cells])
    is_shape = lengths > 0
    rows = np.flatnonzero(is_shape).tolist()

    def locate(index: int) -> str:
        return table.locate(rows[index])

    if field == "masks":
        return Shapes.from_masks(parse_records([cells[x] for x in rows], locate), locate), is_shape
    if fmt is None and simplify_name(table.get_name(field)) != "boxes":
        raise ValueError(
            f"{table.describe(field)} could hold corners or sizes. Give {format_option('fmt')}, "
            "such as 'xyxy' or 'xywh'"
        )
    fmt, arrays = fmt or "xyxy", [_flatten_cell(cells[row]) for row in rows]
    for row, values in zip(rows, arrays, strict=True):
        if not is_valid_length(fmt, len(values)) or np.isnan(values).any():
            raise table.make_cell_error(row, field, f"{describe_length(fmt)} ({fmt=})", cells[row])
    lengths = np.array(list(map(len, arrays)), np.int64)
    return Shapes.from_flat(fmt, np.concatenate([np.empty(0), *arrays]), lengths), is_shape


def _flatten_cell(cell: Any) -> Array:
    """Return the numbers in nested lists, or none if there is anything else."""
    try:
        return np.asarray(cell, float).ravel()
    except (TypeError, ValueError):
        return np.empty(0)


def _read_keypoints(table: Table, request: Input, annotations: Annotations, rows: Array) -> Array:
    """Read lists of x, y and visibility, flat or nested, or lists of (x, y)."""
    cells = table.get_values("keypoints")
    arrays = [_flatten_cell(cells[row]) for row in rows]
    lengths = np.array(list(map(len, arrays)))
    width = 2 if lengths[0] and np.shape(cells[rows[0]])[1:] == (2,) else 3
    return stack_keypoints(np.concatenate(arrays), lengths, request, annotations.locate, [width])


def _read_scores(table: Table, is_shape: Array) -> Array:
    if "score" not in table.fields:
        raise table.make_column_error("a column named score or confidence")
    scores = table.get_numbers("score")
    if (is_lost := (scores > 0) & ~is_shape).any():
        raise ValueError(f"{table.locate(int(is_lost.argmax()))}: got a score without coordinates")
    if (is_absent := np.isnan(scores) & is_shape).any():
        raise table.make_cell_error(int(is_absent.argmax()), "score", "a score", None)
    return scores[is_shape]


def _read_optional_columns(table: Table, annotations: Annotations, rows: Array) -> None:
    """A missing flag is false, and a missing area is the shape's."""
    fields, kind = table.fields, "objects" if annotations.scores is None else "detections"
    annotations.has_masks = "masks" in fields
    if "keypoints" in fields and "keypoints" not in annotations.extra_columns:
        annotations.counts[f"{kind}_with_unscored_keypoints"] = len(rows)
    shapes = annotations.shapes
    if "angle" in fields and shapes.offsets is None and shapes.fmt not in _ROTATED_FORMATS:
        is_rotated = abs(table.get_numbers("angle")[rows]) > 0
        annotations.counts[f"{kind}_with_unused_angle"] = int(is_rotated.sum())
    if annotations.scores is not None:
        return
    for field in _FLAGS.keys() & fields.keys():  # Open Images has -1 for an unknown flag
        setattr(annotations, _FLAGS[field], table.get_numbers(field)[rows] > 0)
    if "area" in fields and not annotations.is_normalized:
        areas = table.get_numbers("area")[rows]
        annotations.areas = np.where(np.isnan(areas) | (areas == 0), NO_AREA, areas)
