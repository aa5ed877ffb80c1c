"""The range of floating-point masks, and the accuracy of their sums."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import ioukit as ik
from tests.support.masks import compute_reference_matrix

CALLS = {
    "call": lambda a, b: ik.iou(a, b, fmt="mask"),
    "pairwise": lambda a, b: ik.iou.pairwise(a, b, fmt="mask"),
    "loss": lambda a, b: ik.dice.loss(a, b, fmt="mask"),
    "best": lambda a, b: ik.iou.best(a, b, fmt="mask"),
    "pairs": lambda a, b: ik.iou.pairs(a, b, fmt="mask"),
    "match_boxes": lambda a, b: ik.match_boxes(a, b, fmt="mask"),
}


def make_masks_with_value(value):
    """One pixel of the second mask has `value`, and both means are between 0 and 1."""
    masks = np.zeros((2, 20, 30), np.float32)
    masks[:, :10], masks[1, 3, 4] = 0.5, value
    return masks


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("value", [255, 1.51, -0.51])
@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
def test_one_value_out_of_range_is_an_error_on_the_host(call, value, convert):
    masks, valid = convert(make_masks_with_value(value)), convert(make_masks_with_value(1))
    message = rf"\[1\] is floating-point.* got {value} at row 3, column 4"
    with pytest.raises(ValueError, match="(a|pred)" + message):
        CALLS[call](masks, valid)
    with pytest.raises(ValueError, match="(b|target)" + message):
        CALLS[call](valid > 0, masks)


def test_nms_refuses_masks_of_0_and_255():
    masks = np.zeros((2, 480, 640), np.float32)
    masks[0, 100:130, 100:130] = masks[1, 102:132, 100:130] = 255
    with pytest.raises(ValueError, match=r"boxes\[0\] is floating-point.* got 255"):
        ik.nms(masks, [0.9, 0.8], fmt="mask")
    assert ik.nms(masks > 0, [0.9, 0.8], fmt="mask").tolist() == [0]


@pytest.mark.parametrize(
    "torch_backend",
    ["operations", "chunked", "interpreted", pytest.param("cuda", marks=pytest.mark.cuda)],
    indirect=True,
)
def test_a_value_out_of_range_gives_nan_on_a_device(torch_backend):
    a, b = make_masks_with_value(255), make_masks_with_value(1)
    values = torch_backend.run(ik.iou, a, b, "float32", fmt="mask")
    assert np.isnan(values).tolist() == [False, True]
    matrix = torch_backend.run(ik.iou.pairwise, a, b, "float32", fmt="mask")
    assert np.isnan(matrix).tolist() == [[False, False], [True, True]]


@pytest.mark.parametrize("is_matrix", [False, True])
def test_overshoot_is_clamped_in_values_and_gradients(torch_backend, is_matrix):
    a, b = np.random.default_rng(0).uniform(-0.5, 1.5, (2, 3, 12, 15))
    a[0, 0, :4], b = [-0.5, 0, 1, 1.5], b if is_matrix else b[:1]
    method = ik.dice.pairwise if is_matrix else ik.dice
    expected = compute_reference_matrix(a.clip(0, 1), b.clip(0, 1), "dice").squeeze()
    assert_allclose(torch_backend.run(method, a, b, fmt="mask"), expected)
    tensors = [torch.tensor(x, requires_grad=True) for x in (a, b)]
    x, y = (p.where((p >= 0) & (p <= 1), p.detach().clamp(0, 1)).flatten(1) for p in tensors)
    (2 * x @ y.T / (x.sum(1)[:, None] + y.sum(1))).sum().backward()
    gradients = torch_backend.compute_gradients(method, a, b, fmt="mask")
    for actual, tensor in zip(gradients, tensors, strict=True):
        assert_allclose(actual, tensor.grad, atol=1e-15)


@pytest.mark.parametrize(
    "backend",
    ["numpy", "fused", "operations", pytest.param("cuda", marks=pytest.mark.cuda)],
    indirect=True,
)
@pytest.mark.parametrize("precision", ["default", "TF32", "autocast"])
def test_float32_sums_of_a_large_image_are_accurate(backend, precision):
    target = (np.hypot(*np.mgrid[-512:512, -512:512]) < 400)[None]
    pred = np.float32(np.where(target, 0.9975274, 6.1e-6)).repeat(2, 0)
    expected = compute_reference_matrix(pred[:1].astype(float), target, "dice").item()
    pred, target = backend.make_array(pred, "float32"), backend.make_array(target, "bool")
    with ExitStack() as stack:
        if precision == "TF32":
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("medium")
        elif precision == "autocast":
            stack.enter_context(torch.autocast(getattr(backend, "device", "cpu"), torch.bfloat16))
        results = [
            1 - ik.dice.loss(pred, target, fmt="mask"),
            ik.dice(pred, target[0], fmt="mask"),
            ik.dice.pairwise(pred, target, fmt="mask"),
        ]
    for result in results:
        assert_allclose(backend.to_numpy(result), expected, rtol=1e-6)
