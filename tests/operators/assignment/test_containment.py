"""`ik.contains_points`, against comparisons and Shapely."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ioukit as ik
from tests.support.assignment import make_shapes, parametrize_backends, run_on_backend


@parametrize_backends("numpy", "fused", "chunked")
@pytest.mark.parametrize("small_blocks", [True, False])
def test_batched_boxes_with_points_on_boundaries(backend, small_blocks, force_path):
    force_path(small_blocks=small_blocks)
    rng = np.random.default_rng(0)
    boxes = (rng.integers(0, 5, (2, 7, 4)) + np.array([0, 0, 3, 3])).astype(np.float32)
    points = rng.integers(0, 8, (20, 2)).astype(np.float32)
    boxes[0, 0, 0], points[0, 0] = np.nan, np.nan
    expected = ((boxes[..., None, :2] < points) & (points < boxes[..., None, 2:])).all(-1)
    assert_array_equal(
        run_on_backend(backend, ik.contains_points, boxes, points), expected, strict=True
    )
    assert_array_equal(run_on_backend(backend, ik.contains_points, boxes[1], points), expected[1])
    assert run_on_backend(backend, ik.contains_points, boxes, points[:0]).shape == (2, 7, 0)


@pytest.mark.parametrize("fmt", ["cxcywh_rad_cw", "polygon"])
def test_rotated_boxes_and_polygons(fmt):
    import shapely

    shapes = make_shapes((12,), 0, fmt).astype(float)
    points = np.random.default_rng(0).uniform(0, 60, (200, 2))
    polygons = shapely.polygons(ik.convert(shapes, fmt, "polygon"))
    expected = shapely.contains_xy(polygons[:, None], *points.T)
    assert_array_equal(ik.contains_points(shapes, points, fmt=fmt), expected)


def test_intervals_and_kitti_camera_coordinates():
    assert ik.contains_points([[1, 3]], [[1], [2]], fmt="interval").tolist() == [[False, True]]
    car = [[1.5, 2, 4, 10, 1, 30, 0]]  # y points down, so it spans y from -0.5 to 1
    points = [[11.9, 0, 30.9], [10, 1.2, 30], [10, -0.6, 30], [10, 0, 31.1]]
    assert ik.contains_points(car, points, fmt="kitti").tolist() == [[True, False, False, False]]


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match=r"points must have shape \(..., P, 2\) .* got \(2,\)"):
        ik.contains_points([[0, 0, 1, 1]], [0, 0])
    with pytest.raises(ValueError, match="batch axes must broadcast"):
        ik.contains_points(np.ones((2, 1, 4)), np.ones((3, 1, 2)))
