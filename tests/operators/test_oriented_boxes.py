"""NMS, matching and evaluation of 3-D boxes with any rotation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import linear_sum_assignment
from scipy.spatial.transform import Rotation

import ioukit as ik
from tests.support.cuboid_oracle import XYZW, encode_boxes, make_oriented_boxes
from tests.support.sweeps import sweep_backends

slow = pytest.mark.slow
on_host_and_cuda = pytest.mark.parametrize(
    "backend", ["numpy", "chunked", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True
)
WRONG_ORDER = [0, 1, 3, 2, 4, 5, 7, 6]


def suppress_directly(boxes, scores, threshold):
    kept = []
    for i in np.argsort(-scores):
        if not (ik.iou(boxes[kept], boxes[i], fmt=XYZW) > threshold).any():
            kept.append(i)
    return kept


@slow
@pytest.mark.parametrize(
    ("backend", "count", "extent"),
    [
        ("numpy", 60, 3),
        ("numpy", 1100, 15),  # enough for the spatial index
        ("chunked", 60, 3),
        pytest.param("cuda", 1100, 15, marks=pytest.mark.cuda),
    ],
    indirect=["backend"],
)
def test_nms_matches_the_definition(backend, count, extent):
    boxes, scores = make_oriented_boxes(count, 0, extent), np.random.default_rng(0).random(count)
    expected = suppress_directly(boxes, scores, 0.1)
    assert count / 10 < len(expected) < 0.9 * count
    boxes, scores = backend.make_array(boxes), backend.make_array(scores)
    assert_array_equal(backend.to_numpy(ik.nms(boxes, scores, 0.1, fmt=XYZW)), expected)
    padded = ik.padded_nms(boxes[None], scores[None], 0.1, max_keep=20, fmt=XYZW)
    assert_array_equal(backend.to_numpy(padded.indices)[0, : len(expected)], expected[:20])


@slow
@on_host_and_cuda
def test_nms_never_keeps_corners_in_another_order(backend):
    corners = encode_boxes(make_oriented_boxes(3, 0, 50), "corners3d")
    corners[1] = corners[1, WRONG_ORDER]
    boxes, scores = backend.make_array(corners), backend.make_array([0.7, 0.9, 0.8])
    kept, _, kept_boxes = ik.cluster_nms(boxes, scores, fmt="corners3d")
    assert_array_equal(backend.to_numpy(kept_boxes), corners[[2, 0]])
    padded = ik.padded_nms(boxes[None], scores[None], max_keep=3, fmt="corners3d")
    assert padded.indices.tolist() == [[2, 0, -1]]
    assert kept.tolist() == ik.nms(boxes, scores, fmt="corners3d").tolist() == [2, 0]


@slow
@on_host_and_cuda
def test_searches_and_matching_agree_with_the_matrix(backend):
    a, b = make_oriented_boxes(70, 0, 4), make_oriented_boxes(50, 1, 4)
    matrix = ik.iou(a[:, None], b, fmt=XYZW)
    a, b = backend.make_array(a), backend.make_array(b)
    assert_allclose(backend.to_numpy(ik.iou.best(a, b, fmt=XYZW)[0]), matrix.max(1), atol=1e-14)
    pairs = ik.iou.pairs(a, b, 0.1, fmt=XYZW)
    assert_array_equal(list(map(backend.to_numpy, pairs[:2])), np.nonzero(matrix > 0.1))
    best_total = matrix[linear_sum_assignment(matrix, maximize=True)].sum()
    rows = backend.to_numpy(ik.match_hungarian(a, b, measure="iou", l1_weight=0, fmt=XYZW))
    assert_allclose(matrix[rows, range(50)].sum(), best_total)
    matches = backend.to_numpy(ik.match_boxes(a, b, 0, fmt=XYZW)[0])
    assert_allclose(matrix[*matches.T].sum(), best_total)


@sweep_backends
def test_containment_matches_local_coordinates(backend):
    boxes, points = make_oriented_boxes(9, 0), np.random.default_rng(0).normal(0, 1, (200, 3))
    local = (points - boxes[:, None, :3]) @ Rotation.from_quat(boxes[:, 6:]).as_matrix()
    actual = ik.contains_points(backend.make_array(boxes), backend.make_array(points), fmt=XYZW)
    assert_array_equal(backend.to_numpy(actual), (abs(local) < boxes[:, None, 3:6] / 2).all(-1))


@slow
def test_ap_is_that_of_the_same_scene_before_a_rotation():
    rng = np.random.default_rng(0)
    truth = rng.uniform([0, 0, 0, 1, 1, 1, -3], [20, 20, 1, 4, 4, 4, 3], (30, 7))
    detections, rotation = truth + rng.normal(0, 0.12, truth.shape), Rotation.from_rotvec([1, 2, 3])
    scores = rng.random(30)

    def compute_ap(transform, fmt):
        images = [
            [{"boxes": transform(x), "labels": [0] * 30, "scores": scores}]
            for x in (truth, detections)
        ]
        return ik.evaluate(*images, fmt=fmt).summary["AP"]

    expected = compute_ap(np.array, "cxcyczwhd_yaw")
    assert 0.1 < expected < 0.9
    actual = compute_ap(
        lambda x: ik.convert(x, "cxcyczwhd_yaw", "corners3d") @ rotation.as_matrix(), "corners3d"
    )
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize("side", [0, 1], ids=["truth", "detections"])
def test_evaluation_names_the_record_with_corners_in_another_order(side):
    corners = [encode_boxes(make_oriented_boxes(3, 0), "corners3d") for _ in range(2)]
    corners[side][2] = corners[side][2, WRONG_ORDER]
    images = [[{"boxes": x, "labels": [0] * 3, "scores": [1] * 3}] for x in corners]
    with pytest.raises(ValueError, match=r"2.*: expected corners that form a box.* 000, 100, 110"):
        ik.evaluate(*images, fmt="corners3d")
