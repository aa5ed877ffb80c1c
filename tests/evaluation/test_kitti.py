"""Thresholds for each class, recall points and the `ignore` key."""

import pickle

import numpy as np
import pytest

import ioukit as ik
from tests.support.coco_scenes import (
    convert_to_arrays,
    generate_coco,
    make_single_image,
    run_pycocotools,
)

BOXES = [[20 * i, 0, 20 * i + 10, 10] for i in range(4)]


def test_each_class_is_scored_at_its_own_threshold():
    preds, target = convert_to_arrays(*generate_coco(2, 40))
    thresholds = {1: 0.3, 5: 0.5, 9: 0.7}
    metric = ik.AveragePrecision(thresholds=thresholds, recall_points=40, fmt="xywh")
    metric.update(preds, target)
    result = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(metric)).compute()))
    for name, threshold in thresholds.items():
        expected = ik.evaluate(target, preds, thresholds=threshold, recall_points=40, fmt="xywh")
        assert result.per_class[name]["AP"] == expected.per_class[name]["AP"] > 0
    assert result.summary["AP50"] is None
    assert result.thresholds == {"1": 0.3, "5": 0.5, "9": 0.7}
    with pytest.raises(ValueError, match="each class has its own"):
        result.matches(0.5)


@pytest.mark.parametrize("points", [40, [0.1, 0.25, 0.3]])
def test_recall_points_equal_pycocotools(points):
    inputs = generate_coco(1, 40)
    recalls = np.arange(1, 41) / 40 if points == 40 else np.array(points)
    expected = run_pycocotools(*inputs, recThrs=recalls).stats[0]
    result = ik.evaluate(*inputs, recall_points=points, class_offset=0)
    assert result.summary["AP"] == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("points", "expected"), [(11, 3 / 11), (40, 10 / 40), (101, 26 / 101), ("all", 1 / 4)]
)
def test_recall_points_at_a_recall_of_one_quarter(points, expected):
    result = ik.evaluate(*make_single_image(BOXES, BOXES[:1]), recall_points=points)
    assert result.summary["AP"] == pytest.approx(expected)


@pytest.mark.parametrize("protocol", ["coco", "voc12"])
def test_an_ignored_object_is_neither_true_nor_missed(protocol):
    detections = [BOXES[1], [40, 0, 42, 2], BOXES[0]]
    inputs = make_single_image(BOXES[:3], detections, ignore=[0, 1, 1])
    result = ik.evaluate(*inputs, protocol=protocol)
    # Unlike a crowd, it does not excuse a small detection inside it.
    assert result.matches().outcome.tolist() == ["ignored", "false", "true"]
    assert result.summary["AP"] == pytest.approx(0.5)
    metric = ik.AveragePrecision(protocol=protocol)
    metric.update(*inputs[::-1])
    metric.load_state_dict(metric.state_dict())
    assert metric.compute().summary == result.summary


def test_kitti_boxes():
    # A shift of d along a length of 4 gives an IoU of (4 - d) / (4 + d): here 0.6.
    objects = np.array([[1.5, 2, 4, x, 1.6, 20, 0.3] for x in (0, 10)])
    detections = objects + np.array([0, 0, 0, np.cos(0.3), 0, -np.sin(0.3), 0])
    labels = ["Car", "Cyclist"]
    result = ik.evaluate(
        [{"boxes": objects, "labels": labels}],
        [{"boxes": detections, "labels": labels, "scores": [0.9, 0.8]}],
        fmt="kitti",
        thresholds={"Car": 0.7, "Cyclist": 0.5},
        recall_points=40,
    )
    assert [x["AP"] for x in result.per_class.values()] == [0, 1]
    assert result.counts == {}
    matches = result.matches()
    assert matches.error.tolist() == ["localization", None, None]
    assert [matches.nearest_overlap[0], matches.overlap[1]] == pytest.approx([0.6, 0.6])


@pytest.mark.slow
def test_birds_eye_view_ignores_height():
    boxes = np.array([[1.5, 2, 4, 0, y, 20, 0.3] for y in (1.6, 3)])
    footprints = ik.bounding_box(boxes, "kitti", "cxcywh_rad_cw")
    for fmt, shapes, expected in ("kitti", boxes, 0), ("cxcywh_rad_cw", footprints, 1):
        result = ik.evaluate(*make_single_image(shapes[:1], shapes[1:]), fmt=fmt)
        assert result.summary["AP"] == expected


def test_an_inverted_kitti_detection_is_counted():
    box = {"boxes": [[1.5, 2, 4, -3, -1, -20, 0]], "labels": [0], "scores": [1]}
    assert ik.evaluate([box], [box], fmt="kitti").summary["AP"] == 1
    result = ik.evaluate([box], [box | {"boxes": [[-1.5, 2, 4, 3, 1, 20, 0]]}], fmt="kitti")
    assert result.counts == {"detections_invalid": 1}


@pytest.mark.slow
@pytest.mark.parametrize("measure", [ik.hmiou, ik.mgiou, ik.gcd, ik.safit], ids=repr)
def test_measures_match_at_their_own_value(measure):
    detection = [1, 1, 10, 12]
    value = float(measure(detection, BOXES[0]))
    inputs = make_single_image(BOXES[:1], [detection])
    result = ik.evaluate(*inputs, measure, thresholds=[value - 1e-6, value + 1e-6])
    assert result.summary["AP"] == 0.5
    assert result.matches(value + 1e-6).nearest_overlap[0] == pytest.approx(value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"thresholds": {"car": 0.5}}, "every class with ground truth; got 'car', without '0'"),
        ({"thresholds": {0: [0.5, 0.7]}}, "each class to one number"),
        ({"thresholds": {}}, "each class to one number"),
        ({"thresholds": {0: 70}}, r"thresholds\[0\] must be finite and at most 1"),
        ({"recall_points": 50}, "must be 11, 40, 101, 'all' or a list"),
        ({"recall_points": [0.5, 0.2]}, "must ascend"),
    ],
)
def test_invalid_options(options, message):
    with pytest.raises(ValueError, match=message):
        ik.evaluate(*make_single_image(BOXES, BOXES), **options)
