"""use_scores=False."""

import json
import pickle
from itertools import permutations

import numpy as np
import pandas as pd
import polars as pl
import pytest
from typer.testing import CliRunner

import ioukit as ik
from ioukit.cli._app import app
from tests.support.annotation_files import DETECTIONS, OBJECTS, format_voc, make_coco


def make_image(*intervals, **columns):
    boxes = [[start, 0, end, 10] for start, end in intervals]
    return [{"boxes": boxes, "labels": [0] * len(boxes)} | columns]


def get_metrics(row):
    return [row[key] for key in ("precision", "recall", "F1")]


def find_best_matching(overlaps, threshold):
    """Return the count and the total overlap, by enumeration."""
    values = (overlaps[range(len(overlaps)), x] for x in permutations(range(len(overlaps))))
    return max(((x >= threshold).sum(), x[x >= threshold].sum()) for x in values)


def test_matching_equals_enumeration():
    rng = np.random.default_rng(0)
    starts = rng.uniform(0, 12, (2, 40, 5, 2))
    boxes = np.concatenate([starts, starts + rng.uniform(10, 20, starts.shape)], axis=-1)
    inputs = [[{"boxes": x, "labels": [0] * 5} for x in side] for side in boxes]
    result = ik.evaluate(*inputs, use_scores=False, thresholds=[0.2, 0.4])
    recalls = []
    for threshold in result.thresholds:
        matches = result.matches(threshold)
        for image, (a, b) in enumerate(zip(*boxes, strict=True)):
            overlaps = matches.overlap[(matches.image == image) & (matches.outcome == "true")]
            expected = find_best_matching(ik.iou(a[:, None], b), threshold)
            assert (len(overlaps), overlaps.sum()) == pytest.approx(expected)
        recalls.append((matches.outcome == "true").sum() / 200)
    assert get_metrics(result.summary) == pytest.approx([np.mean(recalls)] * 3)


def test_a_long_chain_of_weak_pairs_outweighs_one_fewer_exact_pair():
    truth = make_image(*[(3 * i, 3 * i + 10) for i in range(30)])
    other = make_image(*[(3 * i, 3 * i + 10) for i in range(1, 31)])
    assert ik.evaluate(truth, other, use_scores=False).summary["F1"] == 1


def test_crowds_and_ignored_objects_absorb_unmatched_detections():
    truth = make_image(
        (0, 10), (0, 50), (60, 70), (80, 90), iscrowd=[0, 1, 0, 0], ignore=[0, 0, 1, 0]
    )
    other = make_image((0, 9), (0, 10), (20, 30), (60, 70), (61, 70), (100, 110), (120, 130))
    result = ik.evaluate(truth, other, use_scores=False)
    expected = ["ignored", "true", "ignored", "ignored", "ignored", "false", "false", "missed"]
    assert result.matches().outcome.tolist() == expected
    assert get_metrics(result.summary) == pytest.approx([1 / 3, 1 / 2, 2 / 5])


def test_metrics_are_pooled_and_survive_pickling():
    truth = make_image((0, 10), (20, 30), (40, 50), labels=["a", "a", "b"])
    other = make_image((0, 10), (40, 50), labels=["a", "c"], scores=[0.01, 0.01])
    result = pickle.loads(pickle.dumps(ik.evaluate(truth, other, use_scores=False)))
    assert get_metrics(result.summary) == [1 / 2, 1 / 3, 2 / 5]
    rows = list(map(get_metrics, result.per_class.values()))
    assert rows == [[1, 1 / 2, 2 / 3], [None, 0, 0], [0, None, 0]]
    assert (result.summary["AP"], result.max_detections, result.thresholds) == (None, None, (0.5,))
    assert result.find_worst_images() == [{"image": 0, "true": 1, "false": 1, "missed": 2}]
    assert np.isnan(result.matches().score).all()
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["summary"]["F1"] == 0.4
    calls = result.best_f1, result.analyze_errors, lambda: result.curves
    for call in *calls, lambda: ik.compare_results(result, result):
        with pytest.raises(ValueError, match="requires scores"):
            call()


def test_empty_inputs_and_no_limit():
    empty, dense = make_image(), make_image(*[(20 * i, 20 * i + 10) for i in range(150)])
    for truth, other, expected in (
        (empty, empty, [None] * 3),
        (dense, empty, [None, 0, 0]),
        (empty, dense, [0, None, 0]),
        (make_image((2980, 2990)), dense, [1 / 150, 1, 2 / 151]),
    ):
        assert get_metrics(ik.evaluate(truth, other, use_scores=False).summary) == expected


@pytest.mark.parametrize(
    "option", [{"max_detections": 5}, {"recall_points": 11}, {"area_ranges": {"a": (0, 1)}}]
)
def test_options_that_rank_detections_are_refused(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))}.* requires scores"):
        ik.evaluate(make_image(), make_image(), use_scores=False, **option)


def write_inputs(directory, rows_by_image):
    """Yield each kind of input, with its options."""
    coco = make_coco(rows_by_image)
    for name in "voc", "text":
        (directory / name).mkdir(parents=True)
    for image, rows in rows_by_image.items():
        (directory / f"voc/{image}.xml").write_text(format_voc(rows), encoding="utf-8")
        lines = [" ".join(map(str, [row[0] + 1, *row[5:], *row[1:5]])) for row in rows]
        (directory / f"text/{image}.txt").write_text("\n".join(lines), encoding="utf-8")
    (directory / "results.json").write_text(json.dumps(coco["annotations"]), encoding="utf-8")
    yield coco, {}
    yield directory / "results.json", {}
    yield pd.DataFrame(coco["annotations"]), {"fmt": "xywh"}
    yield directory / "voc", {}
    yield directory / "text", {"detection_format": "xyxy", "class_offset": 0}


def test_every_format_is_read_with_or_without_scores(tmp_path):
    truth = make_coco(OBJECTS)
    unscored = {image: [row[:5] for row in rows] for image, rows in DETECTIONS.items()}
    for rows_by_image in DETECTIONS, unscored:
        for source, options in write_inputs(tmp_path / str(id(rows_by_image)), rows_by_image):
            summary = ik.evaluate(truth, source, use_scores=False, **options).summary
            assert get_metrics(summary) == [4 / 6, 4 / 5, 8 / 11]
            if rows_by_image is unscored:
                with pytest.raises(ValueError, match=r"use_scores=False \(--no-scores\)"):
                    ik.evaluate(truth, source, **options)


def test_metric_takes_predictions_without_scores():
    truth, other = make_image((0, 10), (20, 30)), make_image((0, 9))
    metric = ik.AveragePrecision(use_scores=False)
    metric.update(other, truth)
    assert get_metrics(pickle.loads(pickle.dumps(metric)).compute().summary) == [1, 1 / 2, 2 / 3]
    with pytest.raises(ValueError, match="use_scores=False"):
        ik.AveragePrecision().update(other, truth)


def test_command_prints_precision_recall_and_f1(tmp_path):
    for name, rows in ("a", OBJECTS), ("b", DETECTIONS):
        (tmp_path / f"{name}.json").write_text(json.dumps(make_coco(rows)), encoding="utf-8")
    arguments = ["eval", str(tmp_path / "a.json"), str(tmp_path / "b.json"), "--no-scores"]
    output = CliRunner().invoke(app, [*arguments, "--errors"]).output
    assert "precision recall F1 0.667 0.800 0.727" in " ".join(output.split())
    assert "Worst images\n" in output
    assert "AP" not in output
    assert "require scores" in CliRunner().invoke(app, [*arguments, "--plot"]).output


@pytest.mark.parametrize("library", [pd, pl])
def test_matches_make_a_data_frame(library):
    matches = ik.evaluate(make_coco(OBJECTS), make_coco(DETECTIONS)).matches()
    frame = library.DataFrame(matches.to_dict())
    assert (frame.shape, list(frame.columns)) == ((7, 11), list(matches._fields))
    assert (frame["outcome"] == "true").sum() == 4
