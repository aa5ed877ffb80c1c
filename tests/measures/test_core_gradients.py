"""Gradients, against finite differences of exact values and against torchvision."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torchvision import ops

import ioukit as ik
from tests.support import box_oracle
from tests.support.box_oracle import FORMATS, MEASURE_NAMES, encode_boxes, make_random_boxes
from tests.support.reference_values import A, B
from tests.support.sweeps import (
    mark_slow,
    mark_slow_except,
    sweep_torch_backends,
    sweep_torch_kernels,
)


def test_reference_gradients(backend):
    expected = [-0.125777364, 0.200915316, -0.192273556, -0.186236416]
    assert_allclose(backend.run(ik.ciou.gradient, A[0], B[0]), expected, atol=1e-9)


@pytest.mark.parametrize("fmt", mark_slow_except(FORMATS, "xyxy"))
@pytest.mark.parametrize("name", MEASURE_NAMES)
@sweep_torch_backends
def test_finite_differences(torch_backend, name, fmt):
    measure = getattr(ik, name)
    a, b = make_random_boxes(19, 3, fmt), make_random_boxes(19, 4, fmt)
    expected = np.stack(
        [box_oracle.compute_finite_differences(name, x, y, fmt) for x, y in zip(a, b, strict=True)],
        1,
    )
    assert_allclose(torch_backend.compute_gradients(measure, a, b, fmt=fmt), expected, atol=1e-8)
    from_loss = torch_backend.compute_gradients(measure.loss, a, b, upstream=-19, fmt=fmt)
    assert_allclose(from_loss, expected, atol=1e-8)
    assert_allclose(torch_backend.run(measure.gradient, a, b, fmt=fmt), -expected[0], atol=1e-8)


@pytest.mark.parametrize("mode", ["linear", "square", "log"])
@pytest.mark.parametrize("reduction", ["mean", *mark_slow(["none"])])
@sweep_torch_kernels
def test_weighted_modes_to_second_order(torch_backend, mode, reduction):
    pred = make_random_boxes((3, 2), 5)
    pred[0, 0] = pred[0, 0, [2, 1, 0, 3]]  # inverted
    inputs = [
        torch_backend.make_array(x).requires_grad_()
        for x in (pred, make_random_boxes((1, 2), 6), [1, 2])
    ]

    def loss(pred, target, weight):
        return ik.diou.loss(pred, target, weight=weight, mode=mode, reduction=reduction)

    assert torch.autograd.gradcheck(loss, inputs, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(loss, inputs, fast_mode=True)


def test_pairwise_gradients_match_torchvision(torch_backend):
    a, b = make_random_boxes(45, 7), make_random_boxes(70, 8)
    upstream = np.random.default_rng(0).normal(size=(45, 70))
    actual = torch_backend.compute_gradients(ik.giou.pairwise, a, b, upstream=upstream)
    expected = torch_backend.compute_gradients(ops.generalized_box_iou, a, b, upstream=upstream)
    for actual_gradient, expected_gradient in zip(actual, expected, strict=True):
        assert_allclose(actual_gradient, expected_gradient, atol=1e-12)


@pytest.mark.parametrize("fmt", mark_slow_except(FORMATS, "xyxy"))
@pytest.mark.parametrize("name", ["iou", "giou", "diou"])
@pytest.mark.parametrize("b", [(0, 1, 6, 5), (4, 1, 7, 5), (1, -1, 4, 2)], ids=str)
@sweep_torch_kernels
def test_ties_halve_the_gradient(torch_backend, name, fmt, b):
    """At a coincident edge, a central difference is the mean of the one-sided derivatives."""
    a, b = encode_boxes((0, 0, 4, 3), fmt), encode_boxes(b, fmt)
    actual = torch_backend.compute_gradients(getattr(ik, name), a, b, fmt=fmt)
    assert_allclose(actual, box_oracle.compute_finite_differences(name, a, b, fmt), atol=1e-6)


@pytest.mark.parametrize("fmt", ["xywh", "cxcywh"])
def test_gradient_is_the_same_where_corners_would_round_together(backend, fmt):
    a, b, far = np.float32([[0, 0, 1, 2], [0, 0, 3, 1], [2**30, 2**30, 0, 0]])
    near = backend.run(ik.ciou.gradient, a, b, "float32", fmt=fmt)
    assert_allclose(backend.run(ik.ciou.gradient, a + far, b + far, "float32", fmt=fmt), near)


def test_gradient_is_for_each_pair_and_outside_autograd(torch_backend):
    pred = torch_backend.make_array(make_random_boxes((3, 1), 0)).requires_grad_()
    target = torch_backend.make_array(make_random_boxes((1, 5), 1)).requires_grad_()
    actual = ik.giou.gradient(pred, target)
    assert actual.shape == (3, 5, 4)
    assert not actual.requires_grad
    ik.giou.loss(pred, target, reduction="sum").backward()
    torch.testing.assert_close(actual.sum(1, keepdim=True), pred.grad)


def test_distant_boxes_keep_their_gradient_in_float32(backend):
    a, b = [0, 0, 1, 1], [1e4, 1e4, 1e4 + 1, 1e4 + 1]
    expected = backend.run(ik.giou.gradient, a, b)
    actual = backend.run(ik.giou.gradient, a, b, "float32")
    assert_allclose(actual, expected, rtol=1e-5)
