"""`convert` and `bounding_box`."""

import itertools

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torchvision import ops

import ioukit as ik
from tests.support.box_oracle import FORMATS, encode_boxes, make_random_boxes
from tests.support.shape_oracle import (
    RAD,
    ROTATED,
    make_random_shapes,
    make_star_polygons,
    split_footprint_and_heights,
)
from tests.support.sweeps import sweep_backends, sweep_torch_backends

BOXES = np.vstack([make_random_boxes(20, 0), [[5, 1, 1, 3]]])  # the last stays inverted
POINTS = np.random.default_rng(1).normal(size=(21, 2))


def get_encoded_boxes(fmt):
    return encode_boxes(BOXES - np.tile(POINTS, 2) * (fmt == "ltrb"), fmt)


@pytest.mark.parametrize(("source", "target"), list(itertools.product(FORMATS, repeat=2)))
@sweep_backends
def test_every_pair_of_formats(backend, source, target):
    points = backend.make_array(POINTS) if "ltrb" in (source, target) else None
    actual = ik.convert(
        backend.make_array(get_encoded_boxes(source)), source, target, points=points
    )
    assert_allclose(backend.to_numpy(actual), get_encoded_boxes(target), atol=1e-14)


def test_points_are_validated_and_broadcast_between_relative_formats():
    assert_array_equal(ik.convert(BOXES[0], "ltrb", "ltrb", points=POINTS[:2]), BOXES[[0, 0]])
    with pytest.raises(ValueError, match=r"points must have shape \(..., 2\)"):
        ik.convert(BOXES, "ltrb", "ltrb", points=BOXES)


def test_unused_points_are_rejected_with_the_callers_formats():
    with pytest.raises(ValueError, match="points apply only to 'ltrb'; got 'mask' to 'xyxy'"):
        ik.bounding_box(np.ones((3, 3), bool), "mask", "xyxy", points=[1, 1])


def test_sizes_survive_far_from_the_origin(backend):
    actual = ik.convert(backend.make_array([1e9, 1e9, 0.25, 3], "float32"), "xywh", "cxcywh")
    assert_array_equal(backend.to_numpy(actual)[2:], [0.25, 3])


def test_integers_keep_their_halves():
    assert_array_equal(ik.convert(np.uint8([250, 0, 255, 1]), "xyxy", "cxcywh"), [252.5, 0.5, 5, 1])


def test_the_result_is_a_new_array():
    assert not np.shares_memory(ik.convert(BOXES, "xyxy", "xyxy"), BOXES)


def test_gradients_in_boxes_and_shared_points(torch_backend):
    inputs = [
        torch_backend.make_array(x).requires_grad_()
        for x in (make_random_boxes((2, 3), 0), POINTS[:3])
    ]
    assert torch.autograd.gradcheck(lambda x, p: ik.convert(x, "ltrb", "cxcywh", points=p), inputs)


def get_corners(shapes, fmt):
    return np.array([split_footprint_and_heights(shape, fmt)[0] for shape in shapes], float)


@pytest.mark.parametrize("source", ROTATED)
@sweep_backends
def test_rotated_boxes_keep_their_corners(backend, source):
    boxes = make_random_shapes(20, 0, source)
    for target in *ROTATED, "polygon":
        actual = backend.to_numpy(ik.convert(backend.make_array(boxes), source, target))
        assert_allclose(get_corners(actual, target), get_corners(boxes, source), atol=1e-13)


def test_clockwise_rotates_x_toward_y():
    along_diagonal = ik.convert([0, 0, 8**0.5, 0, 45], "cxcywh_deg_cw", "polygon")
    assert_allclose(along_diagonal, [[-1, -1], [1, 1], [1, 1], [-1, -1]])


def test_torchvision_has_the_same_corners():
    boxes = torch.tensor(make_random_shapes(20, 0, ROTATED[3]))
    expected = ops.box_convert(boxes, "cxcywhr", "xyxyxyxy").reshape(20, 4, 2)
    assert_allclose(ik.convert(boxes, "cxcywh_deg_ccw", "polygon"), expected, atol=1e-12)


@pytest.mark.parametrize("source", FORMATS)
@pytest.mark.parametrize("target", ["cxcywh_deg_ccw", "polygon"])
@sweep_backends
def test_axis_aligned_boxes_become_more_general_shapes(backend, source, target):
    points = backend.make_array(POINTS) if source == "ltrb" else None
    actual = backend.to_numpy(
        ik.convert(backend.make_array(get_encoded_boxes(source)), source, target, points=points)
    )
    expected = BOXES[:-1, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2)
    assert_allclose(get_corners(actual[:-1], target), expected, atol=1e-14)
    assert ik.iou(actual[-1], actual[-1], fmt=target) == 0  # the inverted one is still empty


def test_3d_boxes_intervals_and_polygons(backend):
    def convert_shape(shape, *formats):
        return backend.to_numpy(ik.convert(backend.make_array(shape), *formats)).tolist()

    assert convert_shape([0, 1, 2, 2, 5, 8], "xyzxyz", "cxcyczwhd") == [1, 3, 5, 2, 4, 6]
    assert convert_shape([1, 3, 5, 2, 4, 6], "cxcyczwhd", "xyzxyz") == [0, 1, 2, 2, 5, 8]
    assert convert_shape([0, 1, 2, 2, 5, 8], "xyzxyz", "cxcyczwhd_yaw") == [1, 3, 5, 2, 4, 6, 0]
    assert convert_shape([3, 4], "interval", "interval") == [3, 4]
    assert (
        convert_shape(make_star_polygons(11, 7, 0), "polygon", "polygon")
        == make_star_polygons(11, 7, 0).tolist()
    )
    assert convert_shape(np.zeros((0, 5)), RAD, "polygon") == []


@pytest.mark.parametrize("fmt", [*ROTATED, "polygon", "cxcyczwhd_yaw"])
@sweep_backends
def test_bounding_box(backend, fmt):
    shapes = make_random_shapes(20, 0, fmt)
    actual = backend.to_numpy(
        ik.bounding_box(backend.make_array(shapes), fmt, "xyzxyz" if "z" in fmt else "xyxy")
    )
    low, high = np.split(actual, 2, axis=1)
    assert_allclose(low[:, :2], get_corners(shapes, fmt).min(1), atol=1e-13)
    assert_allclose(high[:, :2], get_corners(shapes, fmt).max(1), atol=1e-13)
    if "z" in fmt:
        assert_allclose(high[:, 2] - low[:, 2], shapes[:, 5])


def test_a_nan_vertex_propagates_to_its_bounding_box(backend):
    polygons = make_star_polygons(3, 5, 0)
    polygons[1, 2, 0] = np.nan
    actual = backend.to_numpy(ik.bounding_box(backend.make_array(polygons), "polygon", "xyxy"))
    assert np.argwhere(np.isnan(actual)).tolist() == [[1, 0], [1, 2]]


@pytest.mark.parametrize(
    ("function", "source", "target"),
    [
        (ik.convert, ROTATED[3], "polygon"),
        (ik.bounding_box, RAD, "xywh"),
        (ik.bounding_box, "polygon", "cxcywh"),
    ],
)
@sweep_torch_backends
def test_gradients_of_other_shapes(torch_backend, function, source, target):
    shapes = torch_backend.make_array(make_random_shapes(3, 0, source)).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: function(x, source, target), [shapes])


def make_test_polygons():
    rng = np.random.default_rng(0)
    return {
        "concave": make_star_polygons(50, 9, 0),
        "padded": make_star_polygons(50, 5, 1)[:, [0, 0, 1, 2, 2, 2, 3, 4, 0]],
        "triangles": make_star_polygons(50, 3, 2),
        "rectangles": get_corners(make_random_shapes(50, 3, RAD), RAD),
        "grid": rng.integers(0, 4, (200, 4, 2)).astype(float),
        "thin": make_star_polygons(50, 6, 4) @ [[1, 1], [-1e-4, 1e-4]],
        "far": make_star_polygons(50, 6, 5) + 1e5,
        "long": make_star_polygons(9, 90, 6),
        "long grid": rng.integers(0, 40, (9, 90, 2)).astype(float),
        "long padded grid": rng.integers(0, 4, (50, 4, 2)).astype(float).repeat(16, 1),
    }


@pytest.mark.parametrize("name", make_test_polygons())
def test_minimum_area_box_matches_shapely(backend, name):
    import shapely

    polygons = make_test_polygons()[name]
    boxes = backend.to_numpy(ik.bounding_box(backend.make_array(polygons), "polygon", RAD))
    # GEOS loses precision far from the origin.
    points = shapely.multipoints(polygons - polygons[:, :1])
    expected_areas = shapely.area(shapely.oriented_envelope(points))
    assert_allclose(boxes[:, 2] * boxes[:, 3], expected_areas, rtol=1e-8, atol=1e-12)
    assert abs(boxes[:, 4]).max() <= np.pi / 4 + 1e-15
    local = (polygons - boxes[:, None, :2]) @ [1, 1j] * np.exp(-1j * boxes[:, 4:])
    for offsets, side in (local.real, boxes[:, 2]), (local.imag, boxes[:, 3]):
        assert_allclose([-offsets.min(1), offsets.max(1)], [side / 2] * 2, atol=1e-10)


@pytest.mark.parametrize("repeat_count", [1, 16])
def test_minimum_area_box_of_degenerate_polygons(backend, repeat_count):
    polygons = [
        [[1, 2], [1, 8], [5, 2], [5, 8]],  # an axis-aligned box with crossing edges
        [[3, 4]] * 4,
        [[0, 0], [0, 1], [0, 4], [0, 2]],
        [[0, 0], [1, 0], [np.nan, 1], [0, 1]],
        [[0, 0], [1, 0], [1, np.inf], [0, 1]],
    ]
    expected = [[3, 5, 4, 6, 0], [3, 4, 0, 0, 0], [0, 2, 0, 4, 0], [np.nan] * 5, [np.nan] * 5]
    actual = ik.bounding_box(
        backend.make_array(np.repeat(polygons, repeat_count, 1)), "polygon", RAD
    )
    assert_array_equal(backend.to_numpy(actual), expected)


@pytest.mark.parametrize("vertex_count", [9, 70])
def test_minimum_area_box_gradients_match_finite_differences(torch_backend, vertex_count):
    polygons = torch_backend.make_array(make_star_polygons(2, vertex_count, 0)).requires_grad_()
    assert torch.autograd.gradcheck(
        lambda x: ik.bounding_box(x, "polygon", RAD), [polygons], fast_mode=True
    )


@pytest.mark.parametrize(
    ("box", "from_fmt", "to_fmt", "expected"),
    [
        ([0, 1, 2, 3, 5, 8], "xyzxyz", "xyxy", [0, 1, 3, 5]),
        ([1, 2, 3, 4, 5, 6], "cxcyczwhd", RAD, [1, 2, 4, 5, 0]),
        ([1, 2, 3, 4, 6, 8, np.pi / 2], "cxcyczwhd_yaw", "cxcywh_deg_cw", [1, 2, 4, 6, 90]),
        ([1, 2, 3, 4, 6, 8, np.pi / 2], "cxcyczwhd_yaw", "cxcywh", [1, 2, 6, 4]),
    ],
)
def test_birds_eye_view(backend, box, from_fmt, to_fmt, expected):
    assert_allclose(
        backend.to_numpy(ik.bounding_box(backend.make_array(box), from_fmt, to_fmt)), expected
    )


@pytest.mark.parametrize(
    ("function", "shape", "from_fmt", "to_fmt", "message"),
    [
        (ik.convert, [0] * 6, "xyzxyz", "xyxy", "bird's-eye view, use ik.bounding_box"),
        (ik.bounding_box, [0] * 4, "xyxy", "xyzxyz", "'xyxy' has 2 and 'xyzxyz' has 3"),
        (ik.bounding_box, [0] * 4, "xyxy", "polygon", "must be a box format; got 'polygon'"),
    ],
)
def test_incompatible_formats_are_rejected(function, shape, from_fmt, to_fmt, message):
    with pytest.raises(ValueError, match=message):
        function(shape, from_fmt, to_fmt)
