"""`make_poses`."""

import numpy as np
import pytest
import torch
from numpy import nan
from numpy.testing import assert_allclose

import ioukit as ik
from tests.support.sweeps import mark_slow, sweep_torch_backends

each_array_type = pytest.mark.parametrize("make_array", [np.array, torch.tensor])


@each_array_type
def test_box_and_area_come_from_the_labelled_keypoints(make_array):
    keypoints = [
        [[1, 2, 2], [nan, nan, 0], [11, 6, 1], [nan, nan, nan]],
        [[1, 2, 0], [3, 1, 0], [2, 6, 0], [2, 2, 0]],
    ]
    original = make_array(keypoints)
    poses = ik.make_poses(original)
    assert_allclose(poses[:, :5], [[1, 2, 11, 6, 0.53 * 40], [1, 1, 3, 6, 0.53 * 10]], 1e-6)
    assert_allclose(poses[:, 5:], np.nan_to_num(keypoints).reshape(2, 12))
    assert_allclose(original, keypoints)


@each_array_type
def test_boxes_and_areas_broadcast_and_integers_become_floats(make_array):
    keypoints, box = make_array([[[1, 2]], [[3, 4]]]), make_array([0, 0, 10, 1])
    assert_allclose(ik.make_poses(keypoints, boxes=box)[1], [0, 0, 10, 1, 5.3, 3, 4, 1], 1e-6)
    assert_allclose(ik.make_poses(keypoints, areas=2.5)[1], [3, 4, 3, 4, 2.5, 3, 4, 1])
    assert ik.make_poses(keypoints[:0]).shape == (0, 8)


def test_nan_in_a_labelled_keypoint_is_kept():
    assert np.isnan(ik.make_poses([[nan, 1, 2]], boxes=[0, 0, 1, 1])[5])


def test_half_precision_areas_do_not_overflow():
    poses = ik.make_poses(torch.tensor([[0, 0], [1000, 1000]]).half())
    assert poses[4].item() == pytest.approx(530_000)


@pytest.mark.parametrize("width", [3, *mark_slow([2])])
@pytest.mark.parametrize("names", [(), *mark_slow([("boxes",), ("areas",), ("boxes", "areas")])])
@sweep_torch_backends
def test_the_kernel_for_training_equals_array_operations(torch_backend, width, names):
    random = np.random.default_rng(0)
    keypoints = random.normal(size=(2, 9, 6, width))
    if width == 3:
        keypoints[0, 0, :, 2], keypoints[0, 1, 0], keypoints[0, 2, 0] = 0, nan, [nan, 1, 0]
    arrays = {"boxes": random.normal(size=(9, 4)), "areas": random.normal(size=(2, 1))}
    options = {name: arrays[name] for name in names}
    tensors = {name: torch_backend.make_array(x) for name, x in options.items()}
    actual = ik.make_poses(torch_backend.make_array(keypoints).requires_grad_(), **tensors)
    assert_allclose(torch_backend.to_numpy(actual), ik.make_poses(keypoints, **options), 1e-15)


@pytest.mark.parametrize("count", [3, 33])
def test_gradients_equal_finite_differences(count):
    points = torch.rand(
        1, count, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0)
    )
    assert torch.autograd.gradcheck(ik.make_poses, points.requires_grad_())


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((2, 51), {}, r"keypoints must have shape \(..., K, 3\).*got \(2, 51\)"),
        ((513, 2), {}, "K from 1 to 512"),
        ((2, 3, 3), {"boxes": np.ones((3, 4))}, r"boxes must broadcast to \(2, 4\)"),
        ((2, 3, 3), {"areas": np.ones((2, 1))}, r"areas must broadcast to \(2,\)"),
    ],
)
def test_invalid_shape_is_named(shape, options, message):
    with pytest.raises(ValueError, match=message):
        ik.make_poses(np.ones(shape), **options)
