"""Decoding and converting the formats of 3-D boxes with any rotation."""

from itertools import product

import numpy as np
import pytest
import shapely
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation

import ioukit as ik
from tests.support.cuboid_oracle import ORIENTED, XYZW, encode_boxes, make_oriented_boxes
from tests.support.shape_oracle import RAD, make_random_shapes
from tests.support.sweeps import sweep_backends

WXYZ, _, MATRIX, CORNERS = ORIENTED
YAW = "cxcyczwhd_yaw"
BOXES = make_oriented_boxes(24, 0)
BOXES[:4, 6:] = np.eye(4)  # half turns, for which each row of Shepperd's method is needed
BOXES[:, 6:] = Rotation.from_quat(BOXES[:, 6:]).as_quat(canonical=True)
DEFAULT_PAIRS = [(WXYZ, XYZW), (XYZW, CORNERS), (CORNERS, MATRIX), (MATRIX, WXYZ)]


@pytest.mark.parametrize(
    ("source", "target"),
    [
        pytest.param(*pair, marks=() if pair in DEFAULT_PAIRS else pytest.mark.slow)
        for pair in product(ORIENTED, repeat=2)
    ],
)
@pytest.mark.parametrize(
    "backend", ["numpy", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True
)
def test_conversions_match_scipy(backend, source, target):
    boxes = backend.make_array(encode_boxes(BOXES, source))
    for _ in range(2):  # the second call may take a plan
        actual = backend.to_numpy(ik.convert(boxes, source, target))
        assert_allclose(actual, encode_boxes(BOXES, target), atol=1e-14)


def test_reordering_a_quaternion_keeps_its_values():
    actual = ik.convert([1, 2, 3, 4, -5, 6, -7, 8, 9, 0], WXYZ, XYZW)
    assert actual.tolist() == [1, 2, 3, 4, -5, 6, 8, 9, 0, -7]


@pytest.mark.parametrize("source", ["xyzxyz", YAW, "kitti"])
def test_yaw_boxes_convert_without_loss(source):
    boxes = make_random_shapes(20, 0, YAW) * [1, 1, 1, 1, 1, 1, source != "xyzxyz"]
    quaternions = Rotation.from_rotvec(boxes[:, 6:] * [0, 0, 1]).as_quat()
    actual = ik.convert(ik.bounding_box(boxes, YAW, source), source, CORNERS)
    assert_allclose(
        actual, encode_boxes(np.hstack([boxes[:, :6], quaternions]), CORNERS), atol=1e-13
    )


def test_a_matrix_is_orthonormalized_from_its_first_two_columns():
    matrices = np.random.default_rng(0).normal(size=(24, 3, 3))
    q, r = np.linalg.qr(matrices)
    q *= np.sign(np.diagonal(r, axis1=1, axis2=2))[:, None]
    q[..., 2] = np.cross(q[..., 0], q[..., 1])
    matrices[0], q[0] = 0, np.eye(3)
    actual = ik.convert(np.hstack([BOXES[:, :6], matrices.reshape(-1, 9)]), MATRIX, WXYZ)
    assert_allclose(Rotation.from_quat(actual[:, 6:], scalar_first=True).as_matrix(), q, atol=1e-14)


def test_parallel_columns_keep_the_first_axis():
    matrices = np.repeat(np.vstack([np.eye(3), [0.6, 0, -0.8]]), 3, axis=1)
    actual = ik.convert(np.hstack([BOXES[:4, :6], matrices]), MATRIX, WXYZ)
    rotations = Rotation.from_quat(actual[:, 6:], scalar_first=True)
    assert_allclose(rotations.apply([1, 0, 0]), matrices[:, ::3], atol=1e-15)


def test_noisy_corners_give_their_mean_centre_and_edges():
    corners = encode_boxes(BOXES, CORNERS) + np.random.default_rng(0).normal(0, 0.01, (24, 8, 3))
    actual = ik.convert(corners, CORNERS, MATRIX)
    x_edges = (corners[:, [1, 2, 5, 6]] - corners[:, [0, 3, 4, 7]]).mean(1)
    assert_allclose(actual[:, :3], corners.mean(1))
    assert_allclose(actual[:, 6::3] * actual[:, 3:4], x_edges)


def test_mirrored_corners_are_the_same_box():
    mirrored = encode_boxes(BOXES, CORNERS)[:, [4, 5, 6, 7, 0, 1, 2, 3]]
    assert_allclose(ik.convert(mirrored, CORNERS, MATRIX), encode_boxes(BOXES, MATRIX), atol=1e-14)


@pytest.mark.parametrize("short_side", [0, 1e-5])
def test_the_corners_of_flat_boxes_keep_their_position(short_side):
    """Rounding to float32 destroys the direction of a short edge."""
    boxes = np.repeat(BOXES[4:], 8, axis=0)
    boxes[:, 3:6] = np.where(
        np.tile(list(product([0, 1], repeat=3)), (20, 1)), short_side, boxes[:, 3:6]
    )
    corners = encode_boxes(boxes, CORNERS).astype("float32").astype(float)
    fitted = ik.convert(ik.convert(corners, CORNERS, MATRIX), MATRIX, WXYZ)
    actual = ik.convert(ik.convert(fitted, WXYZ, XYZW), XYZW, CORNERS)
    # A flat box has a mirror image with the same corners, so compare their second moments.
    assert_allclose(actual.mT @ actual, corners.mT @ corners, atol=2e-5)


@sweep_backends
def test_corners_in_another_order_give_nan(backend):
    corners = encode_boxes(BOXES[:3], CORNERS)
    corners[1] = corners[1, [0, 1, 3, 2, 4, 5, 7, 6]]
    array = backend.make_array(corners)
    actual = backend.to_numpy(ik.convert(array, CORNERS, MATRIX))
    assert_array_equal(np.isnan(actual).sum(1), [0, 15, 0])
    centres = backend.make_array(corners.mean(1))
    is_inside = backend.to_numpy(ik.contains_points(array, centres, fmt=CORNERS))
    assert is_inside.diagonal().tolist() == [True, False, True]


@sweep_backends
def test_bounding_boxes_are_those_of_the_corners(backend):
    corners = encode_boxes(BOXES, CORNERS)
    actual = backend.to_numpy(ik.bounding_box(backend.make_array(BOXES), XYZW, "xyzxyz"))
    assert_allclose(actual, np.hstack([corners.min(1), corners.max(1)]), atol=1e-14)


def test_the_birds_eye_view_has_the_minimum_area():
    points = shapely.multipoints(encode_boxes(BOXES, CORNERS)[..., :2])
    view = ik.bounding_box(BOXES, XYZW, RAD)
    assert_allclose(view[:, 2] * view[:, 3], shapely.area(shapely.oriented_envelope(points)))
    assert shapely.covers(
        shapely.buffer(shapely.polygons(ik.convert(view, RAD, "polygon")), 1e-9), points
    ).all()


def test_the_yaw_box_around_a_box_with_yaw_only_is_that_box():
    boxes = make_random_shapes(50, 0, YAW) * [1, 1, 1, 1, 1, 1, 0.4]
    assert_allclose(ik.bounding_box(ik.convert(boxes, YAW, XYZW), XYZW, YAW), boxes, atol=1e-14)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "target"), [*DEFAULT_PAIRS, (YAW, XYZW), (XYZW, "xyzxyz"), (CORNERS, "kitti")]
)
@pytest.mark.parametrize(
    "torch_backend",
    ["fused", "operations", pytest.param("cuda", marks=pytest.mark.cuda)],
    indirect=True,
)
def test_conversion_gradients_match_finite_differences(torch_backend, source, target):
    import torch

    boxes = make_random_shapes(2, 0, YAW) if source == YAW else encode_boxes(BOXES[4:6], source)
    function = ik.convert if target in ORIENTED else ik.bounding_box
    inputs = [torch_backend.make_array(boxes).requires_grad_()]
    assert torch.autograd.gradcheck(lambda x: function(x, source, target), inputs, fast_mode=True)


def test_empty_corner_arrays_keep_their_layout():
    assert ik.convert([], XYZW, CORNERS).shape == (0, 8, 3)
    assert ik.convert([], CORNERS, MATRIX).shape == (0, 15)


def test_lossy_conversions_and_other_layouts_are_rejected():
    with pytest.raises(ValueError, match=r"use ik\.bounding_box"):
        ik.convert(BOXES, XYZW, YAW)
    with pytest.raises(ValueError, match=r"\(\.\.\., 8, 3\) for 'corners3d'; got \(2, 3, 8\)"):
        ik.convert(np.ones((2, 3, 8)), CORNERS, XYZW)
