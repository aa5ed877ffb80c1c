"""`class_agnostic`, `area_ranges` and COCO objects, against pycocotools."""

import json
import pickle

import numpy as np
import pytest
from pycocotools.coco import COCO
from typer.testing import CliRunner

import ioukit as ik
from ioukit.cli._app import app
from tests.support.coco_scenes import (
    approximate_summary,
    convert_to_arrays,
    generate_coco,
    make_single_image,
    run_pycocotools,
)

RANGES = {"tiny": (0, 900), "other": (900, np.inf), "empty": (1e8, 1e9)}


def relabel(records, label):
    return [x | {"category_id": label} for x in records]


@pytest.mark.parametrize("seed", range(3))
def test_class_agnostic_equals_one_class(seed):
    truth, results = generate_coco(seed)
    merged = truth | {"annotations": relabel(truth["annotations"], 1)}
    expected = approximate_summary(run_pycocotools(merged, relabel(results, 1)))
    for detections in results, relabel(results, 777), relabel(results, "proposal"):
        result = ik.evaluate(truth, detections, class_agnostic=True)
        assert result.summary == expected
    assert list(pickle.loads(pickle.dumps(result)).per_class) == ["all"]
    assert result.analyze_errors()["classification"]["count"] == 0
    metric = ik.AveragePrecision(fmt="xywh", class_agnostic=True)
    metric.update(*convert_to_arrays(truth, results))
    assert metric.compute().summary["AP"] == result.summary["AP"]
    assert metric.compute().classes == ["all"]


def test_classes_are_selected_before_they_are_merged():
    truth, results = generate_coco(2)
    objects, detections = (
        relabel([x for x in records if x["category_id"] in (1, 9)], 1)
        for records in (truth["annotations"], results)
    )
    result = ik.evaluate(truth, results, class_agnostic=True, classes=[1, 9])
    reference = run_pycocotools(truth | {"annotations": objects}, detections)
    assert result.summary == approximate_summary(reference)
    assert (result.matches().outcome == "skipped").sum() == len(results) - len(detections)


def test_class_agnostic_refuses_lvis():
    truth, results = generate_coco(2)
    truth["images"][0]["neg_category_ids"] = []
    with pytest.raises(ValueError, match="does not apply to protocol='lvis'"):
        ik.evaluate(truth, results, class_agnostic=True)


@pytest.mark.parametrize("seed", range(3))
def test_area_ranges_equal_pycocotools(seed):
    truth, results = generate_coco(seed)
    reference = run_pycocotools(truth, results, areaRng=[(0, 1e10), *RANGES.values()])
    result = pickle.loads(pickle.dumps(ik.evaluate(truth, results, area_ranges=RANGES)))
    added = {key: result.summary.pop(key) for key in list(result.summary) if "_" in key}
    assert result.summary == ik.evaluate(truth, results).summary
    keys = [f"{metric}_{name}" for metric in ("AP", "AR") for name in RANGES]
    values = [None if x == -1 else x for x in reference.stats[[3, 4, 5, 9, 10, 11]]]
    assert added == pytest.approx(dict(zip(keys, values, strict=True)), abs=1e-9)


def test_area_ranges_apply_under_voc():
    inputs = make_single_image([[0, 0, 9, 9], [50, 0, 99, 49]], [[0, 0, 9, 9]])
    summary = ik.evaluate(*inputs, protocol="voc12", area_ranges=RANGES).summary
    assert [summary[x] for x in ("AP", "APs", "AP_tiny", "AP_other")] == [0.5, None, 1, 0]


@pytest.mark.parametrize(
    "ranges",
    [
        [(0, 1)],
        {"a": 5},
        {"a": (2, 1)},
        {"a": (0, np.nan)},
        {"a": "01"},
        {1: (0, 1)},
        {"a": {0: 1, 1: 5}},
    ],
)
def test_invalid_area_ranges_are_refused(ranges):
    with pytest.raises((TypeError, ValueError), match="area_ranges must map names"):
        ik.AveragePrecision(area_ranges=ranges)


def test_area_ranges_refuse_shapes_without_area():
    with pytest.raises(ValueError, match="requires two-dimensional shapes"):
        ik.evaluate(*make_single_image([[0, 9]], [[0, 9]]), fmt="interval", area_ranges=RANGES)


def test_the_command_takes_both_options(tmp_path):
    inputs, paths = generate_coco(0), [tmp_path / "truth.json", tmp_path / "results.json"]
    for path, content in zip(paths, inputs, strict=True):
        path.write_text(json.dumps(content), encoding="utf-8")
    options = ["--class-agnostic", "--area-ranges", "tiny=0:900,other=900:inf,empty=1e8:1e9"]
    output = CliRunner().invoke(app, ["eval", *map(str, paths), *options]).stdout
    assert str(ik.evaluate(*inputs, class_agnostic=True, area_ranges=RANGES)) in output
    assert "AP_other" in output.split()


def test_coco_objects_are_read():
    reference = run_pycocotools(*generate_coco(0))
    assert ik.evaluate(reference.cocoGt, reference.cocoDt).summary == approximate_summary(reference)
    assert ik.evaluate(reference.cocoGt, COCO()).summary["AP"] == 0
