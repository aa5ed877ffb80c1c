"""DataFrames, dicts of columns and CSV files."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ioukit as ik
from ioukit.evaluation._read import text_kernels
from tests.support.annotation_files import (
    CLASS_NAMES,
    DETECTIONS,
    HEIGHT,
    OBJECTS,
    WIDTH,
    make_coco,
)

CORNERS = ["xmin", "ymin", "xmax", "ymax"]


def make_frame(rows_by_image):
    """Return a row for each box, and one without a box for each empty image."""
    rows = [
        [f"{image}.jpg", *([CLASS_NAMES[row[0]], *row[1:]] if row else [])]
        for image, image_rows in rows_by_image.items()
        for row in image_rows or [()]
    ]
    names = ["filename", "class", *CORNERS, "score"]
    return pd.DataFrame([dict(zip(names, row, strict=False)) for row in rows])


TRUTH, RESULTS = make_frame(OBJECTS), make_frame(DETECTIONS)


def convert_to_dict(frame):
    return frame.astype(object).where(frame.notna(), None).to_dict("list")


def convert_to_sizes(frame, names, is_centred=False):
    starts, sides = frame[CORNERS[:2]].values, frame[CORNERS[2:]].values - frame[CORNERS[:2]].values
    values = np.c_[starts + is_centred * sides / 2, sides]
    return frame.drop(columns=CORNERS).assign(**dict(zip(names.split(), values.T, strict=True)))


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x,
        lambda x: x.convert_dtypes(),
        lambda x: x.assign(**{"class": ["ze\u0300bre", *x["class"][1:]]}),
        lambda x: x.astype({"class": "category"}).set_index(x.index[::-1]),
        lambda x: x.rename(columns=str.upper).assign(width=WIDTH, height=HEIGHT, note="x"),
        lambda x: x.set_axis(
            ["Image", "Label", "x1", "y1", "x2", "y2", "Confidence"][: x.shape[1]], axis=1
        ),
        lambda x: convert_to_sizes(x, "left top width height"),
        lambda x: convert_to_sizes(x, "x_center y_center w h", is_centred=True),
        lambda x: pl.DataFrame(convert_to_dict(x)),
        lambda x: convert_to_dict(x),
        lambda x: convert_to_dict(x) | {key: torch.tensor(x[key].tolist()) for key in CORNERS},
    ],
)
def test_tables_equal_arrays(convert, expected):
    result = ik.evaluate(convert(TRUTH), convert(RESULTS))
    assert result.summary == expected
    assert (result.images, result.counts) == (4, {})


def test_tables_pair_with_coco_by_name_or_id(expected):
    coco = make_coco(OBJECTS)
    assert ik.evaluate(coco, RESULTS).summary == expected
    assert ik.evaluate(TRUTH, make_coco(DETECTIONS)).summary == expected
    records = pd.DataFrame(make_coco(DETECTIONS)["annotations"])
    assert ik.evaluate(coco, records, fmt="xywh").summary == expected
    with pytest.raises(ValueError, match=r"\['bbox'\] could hold corners or sizes. Give fmt"):
        ik.evaluate(coco, records)
    named = records.assign(
        class_name=[CLASS_NAMES[x - 1] for x in records.category_id],
        file_name=[sorted(OBJECTS)[x - 1] for x in records.image_id],
    )
    assert ik.evaluate(TRUTH, named, fmt="xywh").summary == expected


@pytest.mark.parametrize(
    ("options", "prefix"),
    [
        ({}, ""),
        ({"sep": ";", "decimal": ",", "lineterminator": "\r\n"}, "\ufeffsep=;\r\n"),
        ({"sep": "\t", "decimal": ",", "lineterminator": "\r"}, "Labels\r\r"),
        ({"quoting": 1}, "\ufeff"),
        ({"float_format": "%.18e", "na_rep": "NA"}, ""),
    ],
)
def test_csv_dialects(tmp_path, options, prefix, expected):
    paths = tmp_path / "truth.CSV", tmp_path / "results.csv"
    for path, frame in zip(paths, (TRUTH, RESULTS), strict=True):
        frame = frame.assign(note='a "b", c;\nd').reindex([*frame.index, 99])
        frame[["filename", "class"]] = frame[["filename", "class"]].fillna("")
        path.write_bytes((prefix + frame.to_csv(**options) + "\n  \n").encode())
    result = ik.evaluate(*paths)
    assert (result.summary, result.images) == (expected, 4)


def test_open_images_has_normalized_corners_and_groups(tmp_path):
    header = "ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax,IsOccluded,IsGroupOf\n"
    rows = "0a,x,/m/1,1,0.1,0.3,0.5,0.9,0,0\n0a,x,/m/1,1,0.5,1,0,1,0,1\n0b,x,/m/1,1,0,0.5,0,1,0,-1"
    (path := tmp_path / "boxes.csv").write_text(header + rows, encoding="utf-8")
    results = {"image": ["0a.jpg"] * 2, "label": ["/m/1"] * 2, "score": [0.5, 0.9]}
    results["boxes"] = [[20, 50, 60, 90], [150, 0, 160, 10]]
    result = ik.evaluate(path, results, image_sizes="200x100")
    assert result.matches(0.95).outcome.tolist() == ["true", "ignored", "missed"]
    with pytest.raises(ValueError, match="Give image_sizes="):
        ik.evaluate(path, results)


def test_relative_coordinates_use_the_table_sizes(expected):
    truth = TRUTH.assign(width=WIDTH, height=HEIGHT)
    truth[CORNERS] /= [WIDTH, HEIGHT] * 2
    assert ik.evaluate(truth, RESULTS, truth_format="xyxy-relative").summary == expected
    with pytest.raises(ValueError, match="lie from 0 to 1"):
        ik.evaluate(truth, RESULTS)


def test_ambiguous_coordinates_need_fmt(expected):
    for fmt in "xywh", "cxcywh":
        results = convert_to_sizes(RESULTS, "x y width height", is_centred=fmt == "cxcywh")
        assert ik.evaluate(TRUTH, results, fmt=fmt).summary == expected
    with pytest.raises(ValueError, match=r"x, y, width, height, so fmt.* 'xywh' or 'cxcywh'"):
        ik.evaluate(TRUTH, results)


def test_oriented_columns():
    keys = {"image": [1], "label": [0], "score": [1]}
    diamond = dict(
        zip(
            [f"{x}{i}" for i in "1234" for x in "xy"],
            np.c_[[9, 0, 18, 9, 9, 18, 0, 9]],
            strict=True,
        )
    )
    square = dict(
        zip(["cx", "cy", "w", "h", "angle"], np.c_[[9, 9, 162**0.5, 162**0.5, 45]], strict=True)
    )
    result = ik.evaluate(keys | diamond, keys | square, fmt="cxcywh_deg_cw")
    assert result.matches().overlap == pytest.approx([1])
    with pytest.raises(ValueError, match="must be 'cxcywh_rad_cw' or"):
        ik.evaluate(keys | diamond, keys | square)
    result = ik.evaluate(keys | diamond, keys | square, fmt="cxcywh")
    assert result.counts == {"detections_with_unused_angle": 1}


def test_unlisted_images_are_empty_unless_the_table_declares_empty_images(expected):
    result = ik.evaluate(TRUTH.dropna(), RESULTS)
    assert (result.summary, result.counts) == (expected, {"images_without_labels": 1})
    with pytest.raises(ValueError, match="row 5: the image 'e' is not in truth"):
        ik.evaluate(TRUTH, RESULTS.replace("d.jpg", "e.jpg"))
    assert ik.evaluate(TRUTH, RESULTS[:0]).summary["AP"] == 0


@pytest.mark.parametrize("column", RESULTS.columns)
def test_missing_values_and_columns_are_named(column):
    results = RESULTS.convert_dtypes()
    results.loc[2, column] = pd.NA
    with pytest.raises(ValueError, match=f"detections, row 2: expected .* '{column}'; got nothing"):
        ik.evaluate(TRUTH, results)
    with pytest.raises(ValueError, match=f"expected a column named {column} or"):
        ik.evaluate(TRUTH, RESULTS.drop(columns=column).assign(width=WIDTH, height=HEIGHT))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (b"b,ant,1,2,x,4", "line 4: expected a number for 'xmax'; got 'x'"),
        (b'b,ant,1,2,"1,234",4', "line 4: expected a number without a thousands separator"),
        (b"b,ant,1,2,3", "line 4: expected a number for 'ymax'; got nothing"),
        (b"b,ant,1,5,2,3,4", "line 4: expected 6 columns; got more"),
        (b'b,"ant,1,2,3,4', "line 4: a quote is not closed"),
        (b"b,z\xe8bre,1,2,3,4", "line 4: expected UTF-8"),
        (b"b,ant,5,2,3,4", "line 4: expected finite xyxy"),
    ],
)
def test_csv_errors_name_the_line(tmp_path, row, message):
    header = b"filename,class,xmin,ymin,xmax,ymax\r\nb,ant,1,2,3,4\r\n\r\n"
    (path := tmp_path / "truth.csv").write_bytes(header + row)
    with pytest.raises(ValueError, match=message):
        ik.evaluate(path, RESULTS)


def test_columns_that_map_indices_to_values_are_read_by_value():
    assert (
        ik.evaluate(TRUTH.to_dict(), RESULTS.to_dict()).summary
        == ik.evaluate(TRUTH, RESULTS).summary
    )
    with pytest.raises(TypeError, match="must be a column"):
        ik.evaluate({name: set(column) for name, column in TRUTH.items()}, RESULTS)


def test_conflicting_columns_are_refused():
    with pytest.raises(ValueError, match="one column for the label; got 'class' and 'label'"):
        ik.evaluate(TRUTH.assign(label=1), RESULTS)
    with pytest.raises(ValueError, match="columns of one length"):
        ik.evaluate(convert_to_dict(TRUTH) | {"xmin": [1]}, RESULTS)


def split_texts(texts):
    offsets = np.cumsum([0, *map(len, texts)], dtype=np.int32)
    return np.frombuffer("".join(texts).encode(), np.uint8), offsets[:-1], offsets[1:]


def test_decimals_round_as_float_does():
    values = np.random.default_rng(0).normal(size=50_000) * 10.0 ** np.arange(-1, 4).repeat(10_000)
    texts = [repr(x) for x in values.tolist() if abs(x) > 0.01] + ["9007199254740993", "1.", ".5"]
    texts += [f"{x:.18g}" for x in values if abs(x) > 0.1]
    numbers = text_kernels.parse_decimals(*split_texts(texts), ord("."))
    assert numbers.tolist() == list(map(float, texts))


@settings(deadline=None, derandomize=True)
@given(st.lists(st.text("019.-e", min_size=1, max_size=24), min_size=1))
def test_cell_kernels_agree_with_python(texts):
    numbers = text_kernels.parse_decimals(*split_texts(texts), ord("."))
    assert all(x == np.inf or x == float(text) for x, text in zip(numbers, texts, strict=True))
    rows, indices = text_kernels.factorize_cells(*split_texts(texts))
    assert rows[indices].tolist() == list(map(texts.index, texts))


LABELME = {"shapes": [{"label": "a", "shape_type": "rectangle"}], "imagePath": "a.png"}
LABEL_STUDIO = [{"data": {}, "annotations": [{"result": [{"from_name": "label"}]}]}]


@pytest.mark.parametrize(
    ("file_name", "text", "tool"),
    [
        ("a.xml", "<annotations>\n<version>1.1</version></annotations>", "CVAT XML"),
        ("a.json", json.dumps(LABELME), "LabelMe JSON"),
        ("a.json", json.dumps(LABEL_STUDIO), "Label Studio JSON"),
        ("a.ndjson", '{"type": "dataset"}\r\n{"type": "image"}', "Ultralytics NDJSON"),
    ],
)
def test_files_of_other_tools_are_named(tmp_path, file_name, text, tool):
    (path := tmp_path / file_name).write_text(text, encoding="utf-8-sig")
    for source in path, tmp_path, *([json.loads(text)] if file_name == "a.json" else []):
        for inputs in (source, RESULTS), (TRUTH, source):
            with pytest.raises(ValueError, match=f"is {tool}, which is not read.*COCO or YOLO"):
                ik.evaluate(*inputs)
