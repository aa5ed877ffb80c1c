"""KITTI's files and protocol."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import ioukit as ik
from ioukit.cli._app import app
from ioukit.evaluation import read_annotations
from tests.support.kitti_scenes import (
    LEVELS,
    THRESHOLDS,
    compute_plain_curves,
    convert_to_arrays,
    generate_frames,
    get_table,
    write_frames,
)

FRAMES = generate_frames(0, 60)
CAR = ["Car", 0, 0, 0.1, 100, 120, 200, 180, 1.5, 1.6, 4, 2, 1.6, 20, 0.3]
REGION = ["DontCare", -1, -1, -10, 500, 100, 600, 190, -1, -1, -1, -1000, -1000, -1000, -10]
PORT_TABLES = np.loadtxt(Path(__file__).with_name("kitti_port_tables.txt")).reshape(2, -1)


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    return write_frames(tmp_path_factory.mktemp("kitti"), *FRAMES)


def evaluate_rows(labels, results, **options):
    return ik.evaluate(*map(convert_to_arrays, (labels, results)), protocol="kitti", **options)


@pytest.mark.parametrize(("index", "points"), [(0, None), (1, 11)])
def test_the_table_equals_the_ports(directories, index, points):
    result = ik.evaluate(*directories, fmt="kitti", recall_points=points)
    assert (result.protocol, result.iou_type) == ("kitti", "3d")
    assert_allclose(get_table(result).ravel(), PORT_TABLES[index], rtol=0, atol=1e-9)
    assert result.summary["AP"] == pytest.approx(get_table(result)[:, 3, 1].mean())
    assert list(result.summary) == ["AP", "AP_easy", "AP_moderate", "AP_hard"]


@pytest.mark.parametrize("iou_type", ["2d", "bev", "3d"])
@pytest.mark.parametrize(
    ("seed", "frame_count"), [(1, 12), pytest.param(2, 200, marks=pytest.mark.slow)]
)
def test_metrics_equal_a_plain_loop(seed, frame_count, iou_type):
    frames, thresholds = generate_frames(seed, frame_count), [0.25, 0.5, 0.7]
    result = evaluate_rows(*frames, iou_type=iou_type, thresholds=thresholds)
    assert result.classes == list(THRESHOLDS)
    for name, row in result.per_class.items():
        curves = np.array([compute_plain_curves(*frames, iou_type, name, x) for x in thresholds])
        for key, expected in zip(["AP", "AOS"], curves[..., 1:].mean(axis=(0, 3)).T, strict=True):
            if key == "AP" or iou_type == "2d":
                assert_allclose([row[f"{key}_{x}"] for x in LEVELS], expected, rtol=0, atol=1e-12)
        assert_allclose(result.curves[name][:, ::5], curves[:, 1, 0, ::2])


def test_files_arrays_and_stored_metrics_agree(directories):
    target, preds = map(convert_to_arrays, FRAMES)
    metric, restored = (ik.AveragePrecision(protocol="kitti") for _ in range(2))
    metric.update(preds, target)
    restored.load_state_dict(json.loads(json.dumps(metric.state_dict())))
    expected = ik.evaluate(*directories, protocol="kitti")
    for result in pickle.loads(pickle.dumps(restored)).compute(), evaluate_rows(*FRAMES):
        assert pickle.loads(pickle.dumps(result)).to_dict() == expected.to_dict()
    for image in *target, *preds:
        image["boxes"] = ik.convert(image["boxes"], "kitti", "cxcyczwhd_yaw")
    result = ik.evaluate(target, preds, protocol="kitti", fmt="cxcyczwhd_yaw")
    assert_allclose(get_table(result), get_table(expected))


def test_read_annotations_keeps_the_columns_and_regions(directories):
    expected = ik.evaluate(*directories, fmt="kitti", iou_type="2d").summary
    for sources in directories, map(convert_to_arrays, FRAMES):
        labels, results = (read_annotations(x, fmt="kitti") for x in sources)
        assert ik.evaluate(labels, results, iou_type="2d").summary == expected
    assert "score" not in read_annotations(directories[0], fmt="kitti")


def test_selecting_a_class_keeps_its_neutral_objects_and_detections(directories):
    expected = ik.evaluate(*directories, fmt="kitti", iou_type="2d").per_class["Car"]
    for options in [
        {"classes": ["car"]},
        {"thresholds": {"CAR": 0.7}},
        {"classes": ["Car", "Van"], "thresholds": 0.7},
    ]:
        result = evaluate_rows(*FRAMES, iou_type="2d", **options)
        assert result.per_class["Car"] == expected
        assert len(result.classes) == len(options.get("classes", [0]))
    assert result.per_class["Van"]["objects"] > 0


@pytest.mark.slow
def test_freely_rotated_boxes_have_a_birds_eye_view():
    target, preds = map(convert_to_arrays, FRAMES)
    expected = ik.evaluate(target, preds, protocol="kitti", iou_type="bev").summary
    for image in *target, *preds:
        image["boxes"] = ik.convert(image["boxes"], "kitti", "corners3d")
    result = ik.evaluate(target, preds, protocol="kitti", iou_type="bev", fmt="corners3d")
    assert result.summary == pytest.approx(expected)


def test_comparison_is_refused(directories):
    result = ik.evaluate(*directories, protocol="kitti")
    with pytest.raises(ValueError, match="compare_results does not support protocol='kitti'"):
        ik.compare_results(result, result)


@pytest.mark.slow
def test_other_data_sets_name_their_classes_and_measure():
    labels = [[["Bus", *CAR[1:]]]] * 41
    results = [[["Bus", *CAR[1:11], 2.5, *CAR[12:], 0.9]]] * 41
    overlap = float(ik.diou(results[0][0][8:15], CAR[8:], fmt="kitti"))
    for measure, thresholds, expected in [
        ("iou", {"Bus": overlap + 1e-3}, 1),
        ("diou", overlap + 1e-3, 0),
        ("diou", overlap - 1e-3, 1),
    ]:
        result = evaluate_rows(labels, results, measure=measure, thresholds=thresholds)
        assert (result.summary["AP"], result.notes) == (expected, [])
    with pytest.raises(ValueError, match=r"scores the classes 'Car', .*; got 'Bus'"):
        evaluate_rows(labels, results)


def test_matches_show_the_moderate_level():
    van, hard = (
        ["Van", *CAR[1:4], 0, 0, 90, 90, *CAR[8:]],
        ["Car", 0, 2, 0, 0, 200, 90, 290, *CAR[8:]],
    )
    boxes = [CAR[4:8], van[4:8], [510, 110, 560, 160], [300, 0, 340, 24], [300, 0, 340, 25]]
    results = [[*CAR[:3], -10, *box, *CAR[8:], 0.9] for box in boxes]
    result = evaluate_rows([[REGION, van, hard, CAR]], [results], iou_type="2d")
    assert result.matches().outcome.tolist() == ["true", "ignored", "ignored", "ignored", "false"]
    assert result.matches().object.tolist() == [3, 1, -1, -1, -1]
    assert result.counts == {"dont_care_rows": 1, "objects_ignored": 1, "detections_too_low": 1}
    assert result.summary["AOS_moderate"] is None


def test_precision_is_zero_where_no_detection_is_true_or_false():
    # The van takes the low detection in the first pass, and the car's detection in the second.
    results = [[*CAR, 0.8], [*CAR[:7], 130, *CAR[8:], 0.9]]
    assert evaluate_rows([[["Van", *CAR[1:]], CAR]], [results], recall_points=11).summary["AP"] == 0


def test_the_command_prints_the_whole_table(tmp_path):
    paths = write_frames(tmp_path, [[CAR, REGION]] * 21, [[[*CAR, 0.9]]] * 21)
    output = CliRunner().invoke(app, ["eval", *map(str, paths), "--protocol", "kitti"]).output
    for kind in "2D", "AOS", "BEV", "3D":
        assert f"Car {kind} 50.00 50.00 50.00" in " ".join(output.split())
    assert "cannot reach an AP of 1: Car moderate (21), Car easy (21), Car hard (21)" in output


def test_labels_score_one_against_themselves(tmp_path):
    labels, _ = write_frames(tmp_path, [[CAR, REGION]] * 41, [])
    result = ik.evaluate(labels, labels, protocol="kitti")
    assert (set(result.summary.values()), result.notes) == ({1}, [])
    assert result.counts == {"dont_care_rows": 82, "detections_without_scores": 41}


def test_results_for_only_some_images_are_noted(tmp_path):
    paths = write_frames(tmp_path, [[CAR]] * 82, [[[*CAR, 0.9]]] * 41)
    assert "41 images have objects and no detections" in ik.evaluate(*paths, fmt="kitti").notes[0]
    assert ik.evaluate(*paths, fmt="kitti", images=range(41)).summary["AP"] == 1


@pytest.mark.parametrize(("labels", "expected"), [([CAR], 0), ([REGION], None), ([], None)])
def test_empty_results(tmp_path, labels, expected):
    result = ik.evaluate(*write_frames(tmp_path, [labels], [[]]), protocol="kitti")
    assert result.summary["AP"] == expected
    assert "KITTI protocol" in str(result)


def test_labels_without_3d_boxes_are_scored_in_2d(tmp_path):
    row = [*CAR[:8], *REGION[8:]]
    paths = write_frames(tmp_path, [[row]] * 41, [[[*row, 0.9]]] * 41)
    assert ik.evaluate(*paths, protocol="kitti", iou_type="2d").summary["AP"] == 1
    with pytest.raises(ValueError, match=r"000000.txt, line 1: expected finite kitti coordinates"):
        ik.evaluate(*paths, protocol="kitti")


def test_other_protocols_skip_and_count_dont_care_rows(tmp_path):
    paths = write_frames(tmp_path, [[REGION, CAR]], [[["car", *CAR[1:], 0.9]]])
    result = ik.evaluate(*paths, fmt="kitti", protocol="coco")
    assert (result.summary["AP"], result.classes) == (1, ["Car"])
    assert result.counts == {"dont_care_rows": 1}


def test_short_rows_are_plain_text(tmp_path):
    paths = write_frames(tmp_path, [[["Car", *CAR[8:]]]], [[["Car", 0.9, *CAR[8:]]]])
    result = ik.evaluate(*paths, fmt="kitti")
    assert (result.protocol, result.summary["AP"]) == ("coco", 1)
    with pytest.raises(ValueError, match="requires KITTI's files of 15 or 16 columns"):
        ik.evaluate(*paths, protocol="kitti")


@pytest.mark.parametrize("thresholds", [[0.7], {"Car": 0.7}])
def test_an_ignored_object_may_have_any_coordinates(thresholds):
    boxes = [CAR[8:], REGION[8:], [np.nan] * 7]
    truth = [{"boxes": boxes, "labels": ["Car", "DontCare", "Car"], "ignore": [0, 1, 1]}]
    detections = [{"boxes": boxes[:1], "labels": ["Car"], "scores": [0.9]}]
    assert ik.evaluate(truth, detections, fmt="kitti", thresholds=thresholds).summary["AP"] == 1


@pytest.mark.parametrize(
    ("labels", "results", "message"),
    [
        ([CAR, CAR[:-1]], [], "line 2: expected `type truncation .* ry`.*got 14 columns"),
        ([CAR], [[*CAR, 1], CAR], "line 2: expected `type .* ry score`.*got 15 columns"),
        ([[0, 7, *CAR]], [], "line 1: expected `type .*got 17 columns"),
        ([[*CAR[:2], "no", *CAR[3:]]], [], "line 1: expected a number .*; got 'no'"),
        ([[*CAR[:2], "nan", *CAR[3:]]], [], "000000.txt, line 1: expected finite occlusion"),
        ([[*CAR, 0.9]], [CAR], "Give the ground truth first"),
    ],
)
def test_malformed_files(tmp_path, labels, results, message):
    with pytest.raises(ValueError, match=message):
        ik.evaluate(*write_frames(tmp_path, [labels], [results]), protocol="kitti")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recall_points": 101}, "must be 40, 11 or a list of multiples"),
        ({"recall_points": "all"}, "must be 40, 11 or a list of multiples"),
        ({"max_detections": 5}, "does not support max_detections"),
        ({"inclusive": True}, "does not support inclusive"),
        ({"iou_type": "segm"}, "iou_type"),
    ],
)
def test_unsupported_options(options, message):
    with pytest.raises(ValueError, match=message):
        ik.AveragePrecision(protocol="kitti", **options)


def test_an_invalid_or_missing_column_is_an_error_at_update():
    target, preds = map(convert_to_arrays, ([[CAR]], [[[*CAR, 0.9]]]))
    with pytest.raises(ValueError, match="row 0: expected finite occlusion; got nan"):
        ik.AveragePrecision(protocol="kitti").update(preds, [target[0] | {"occlusion": [np.nan]}])
    del target[0]["occlusion"]
    with pytest.raises(ValueError, match="got no 'occlusion'"):
        ik.AveragePrecision(protocol="kitti").update(preds, target)
