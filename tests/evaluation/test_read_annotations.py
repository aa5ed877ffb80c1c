"""`read_annotations`."""

import json
import shutil

import numpy as np
import pandas as pd
import polars as pl
import pytest

import ioukit as ik
from ioukit.evaluation import read_annotations
from tests.support.annotation_files import (
    CLASS_NAMES,
    DETECTIONS,
    OBJECTS,
    format_line,
    format_voc,
    make_arrays,
    make_coco,
)

BOXES = sorted(list(row[1:]) for rows in OBJECTS.values() for row in rows)


def write_source(directory, kind, rows_by_image):
    """Return a source, and the options that read it."""
    directory.mkdir()
    role = "truth" if rows_by_image is OBJECTS else "detection"
    if kind == "arrays":
        return make_arrays(rows_by_image), {}
    if kind == "coco":
        (directory / "a.json").write_text(json.dumps(make_coco(rows_by_image)), encoding="utf-8")
        return directory / "a.json", {}
    for image, rows in rows_by_image.items():
        lines = "\n".join(format_line("yolo", image, *row) for row in rows)
        suffix, text = (".xml", format_voc(rows)) if kind == "voc" else (".txt", lines)
        (directory / f"{image}{suffix}").write_text(text, encoding="utf-8")
    options = {f"{role}_format": "yolo", f"{role}_names": CLASS_NAMES, "image_sizes": "512x256"}
    return directory, {} if kind == "voc" else options


@pytest.mark.parametrize("kind", ["arrays", "coco", "voc", "yolo"])
def test_evaluating_the_table_equals_evaluating_its_source(tmp_path, kind, expected):
    tables = []
    for name, rows_by_image in ("truth", OBJECTS), ("results", DETECTIONS):
        source, options = write_source(tmp_path / name, kind, rows_by_image)
        tables.append(read_annotations(source, **options))
        shutil.rmtree(tmp_path / name)
    truth, results = tables
    assert (sorted(truth["boxes"].tolist()), truth.fmt, len(truth.images)) == (BOXES, "xyxy", 4)
    assert sorted(results["score"]) == [0.001, 0.5, 0.6, 0.7, 0.8, 0.9]
    assert set(truth["label"]) == ({0, 1, 2} if kind == "arrays" else set(CLASS_NAMES))
    for _ in range(2):
        result = ik.evaluate(truth, results)
        assert (result.summary, result.images, result.counts) == (expected, 4, {})
    assert ik.evaluate(truth, truth, use_scores=False).summary["F1"] == 1
    for convert in dict, lambda x: pd.DataFrame(x.to_dict()), lambda x: pl.DataFrame(x.to_dict()):
        assert ik.evaluate(convert(truth), convert(results)).summary == expected


def test_columns_are_read_only_and_keep_crowds_and_masks():
    coco = make_coco(OBJECTS)
    for index, record in enumerate(coco["annotations"]):
        x, y, w, h = record["bbox"]
        record |= {"segmentation": [[x, y, x + w, y, x, y + h]], "iscrowd": index == 1, "area": 7}
    table = read_annotations(coco)
    assert list(table) == ["image", "label", "boxes", "masks", "area", "iscrowd"]
    with pytest.raises(ValueError, match="read-only"):
        table["boxes"][0] = 0
    for iou_type in "bbox", "segm":
        results = [
            ik.evaluate(truth, make_coco(DETECTIONS), iou_type=iou_type).summary
            for truth in (coco, table, *[dict(table)] * (iou_type == "bbox"))
        ]
        assert results[0] == results[1] == pytest.approx(results[-1])
    assert ik.evaluate(dict(table), table, iou_type="segm", use_scores=False).summary["F1"] == 1
    with pytest.raises(ValueError, match="use_scores=False"):
        ik.evaluate(coco, table)


def test_keypoints_are_a_column_that_tables_take(tmp_path):
    inputs, rng = [make_coco(OBJECTS), make_coco(DETECTIONS)], np.random.default_rng(0)
    for record in inputs[0]["annotations"] + inputs[1]["annotations"]:
        x, y, w, h = record["bbox"]
        points = [x, y] + np.linspace(0, 1, 17)[:, None] * [w, h] + rng.normal(size=(17, 2))
        record["keypoints"] = np.c_[points, np.full(17, 2)].ravel().tolist()
    expected = ik.evaluate(*inputs, iou_type="keypoints").summary
    assert 0 < expected["AP"] < 1
    truth, results = map(read_annotations, inputs)
    assert results["keypoints"][0].ravel().tolist() == inputs[1]["annotations"][0]["keypoints"]
    pd.DataFrame(results.to_dict()).to_csv(path := tmp_path / "results.csv")
    for pair in (truth, results), (dict(truth), pl.DataFrame(results.to_dict())), (truth, path):
        assert ik.evaluate(*pair, iou_type="keypoints").summary == pytest.approx(expected)


def test_results_without_scores_and_errors():
    records = make_coco(OBJECTS)["annotations"]
    table = read_annotations(records)
    assert "score" not in table
    assert ik.evaluate(make_coco(OBJECTS), table, use_scores=False).summary["F1"] == 1
    with pytest.raises(ValueError, match="Give detection_format"):
        ik.evaluate(make_coco(OBJECTS), table, detection_format="coco")
    with pytest.raises(ValueError, match="record 1: expected 4 numbers"):
        read_annotations([records[0] | {"bbox": [1]}])
    with pytest.raises(ValueError, match="split applies"):
        read_annotations(records, split="val")
    with pytest.raises(ValueError, match="iou_type must be one of"):
        read_annotations(records, iou_type="mask")
