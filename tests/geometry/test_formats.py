"""The table of formats, and KITTI's 3-D boxes."""

from typing import get_args

import numpy as np
import shapely
import torch
from numpy.testing import assert_allclose

import ioukit as ik
from ioukit._geometry.formats import FORMATS, FormatName, MaskFormatName


def test_format_name_lists_every_format():
    assert get_args(FormatName) + get_args(MaskFormatName) == tuple(FORMATS)


def make_kitti_boxes(seed, count=30):
    rng = np.random.default_rng(seed)
    columns = rng.uniform(1, 5, (count, 3)), rng.uniform(-1.5, 1.5, (count, 3))
    return np.hstack([*columns, rng.uniform(-4, 4, (count, 1))])


def make_kitti_footprint(box):
    """Return the bottom face in the camera's (x, z) plane."""
    _, width, length, x, _, z, rotation_y = box
    cos, sin = np.cos(rotation_y), np.sin(rotation_y)
    along, normal = np.array([cos, -sin]) * length / 2, np.array([sin, cos]) * width / 2
    offsets = [along + normal, along - normal, -along - normal, normal - along]
    return shapely.Polygon(np.add([x, z], offsets))


def compute_kitti_iou(a, b):
    height = max(min(a[4], b[4]) - max(a[4] - a[0], b[4] - b[0]), 0)
    intersection = (make_kitti_footprint(a) & make_kitti_footprint(b)).area * height
    return intersection / (a[:3].prod() + b[:3].prod() - intersection)


def test_kitti_iou_matches_shapely(backend):
    a, b = make_kitti_boxes(0), make_kitti_boxes(1)
    expected = list(map(compute_kitti_iou, a, b))
    assert np.count_nonzero(expected) > 20
    assert_allclose(backend.run(ik.iou, a, b, fmt="kitti"), expected, atol=1e-12)


def test_kitti_gradients_match_finite_differences():
    inputs = [torch.tensor(make_kitti_boxes(seed, 3), requires_grad=True) for seed in (0, 1)]
    assert torch.autograd.gradcheck(lambda a, b: ik.iou(a, b, fmt="kitti"), inputs)


def test_kitti_converts_to_a_frame_with_z_up():
    kitti, yaw = [1.5, 2, 4, 7, 1.75, 30, 0.5], [7, 30, -1, 4, 2, 1.5, -0.5]
    assert ik.convert(kitti, "kitti", "cxcyczwhd_yaw").tolist() == yaw
    assert ik.convert(yaw, "cxcyczwhd_yaw", "kitti").tolist() == kitti
    assert ik.convert(yaw[:6], "cxcyczwhd", "kitti").tolist() == [*kitti[:6], 0]


def test_kitti_birds_eye_view_is_the_bottom_face():
    boxes = make_kitti_boxes(0)
    view = ik.bounding_box(boxes, "kitti", "cxcywh_rad_cw")
    actual = shapely.polygons(ik.convert(view, "cxcywh_rad_cw", "polygon"))
    expected = list(map(make_kitti_footprint, boxes))
    assert shapely.hausdorff_distance(actual, expected).max() < 1e-12
