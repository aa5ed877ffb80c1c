"""Modes, weights and reductions."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import ioukit as ik
from tests.support import box_oracle
from tests.support.box_oracle import make_random_boxes

A = [(1, 1, 5, 4), (0, 0, 2, 1), (0, 0, 8, 5)]
B = [(1.5, 0.25, 5.25, 4.25), (3, 2, 6, 6), (2, 1, 4, 4)]
PRED, TARGET = make_random_boxes(37, 0), make_random_boxes(37, 1)
LOSSES = 1 - box_oracle.compute_values("giou", PRED, TARGET)
WEIGHT = np.random.default_rng(2).uniform(0, 2, 37)


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("log", [0.451985124, 13.8155106, 1.89711998]), ("square", [0.595041322, 1, 0.9775])],
)
def test_reference_losses(backend, mode, expected):
    assert_allclose(
        backend.run(ik.iou.loss, A, B, mode=mode, reduction="none"), expected, rtol=1e-8
    )


@pytest.mark.parametrize(
    ("name", "low"),
    [
        ("giou", -1),
        *[
            pytest.param(*x, marks=pytest.mark.slow)
            for x in [("diou", -1), ("ciou", -1.5), ("iof", 0)]
        ],
    ],
)
def test_signed_measures_are_rescaled(backend, name, low):
    scaled = (box_oracle.compute_values(name, PRED, TARGET) - low) / (1 - low)
    for mode, expected in ("square", 1 - scaled**2), ("log", -np.log(scaled.clip(1e-6))):
        actual = backend.run(getattr(ik, name).loss, PRED, TARGET, mode=mode, reduction="none")
        assert_allclose(actual, expected, rtol=0, atol=1e-13)


@pytest.mark.parametrize("mode", ["linear", "square", "log"])
def test_disjoint_boxes_keep_their_gradient(backend, mode):
    assert np.all(backend.run(ik.giou.gradient, A[1], B[1], mode=mode) != 0)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, LOSSES.mean()),
        ({"reduction": "sum"}, LOSSES.sum()),
        ({"reduction": "none"}, LOSSES),
        ({"weight": WEIGHT}, (WEIGHT * LOSSES).mean()),
        ({"weight": WEIGHT, "reduction": "none"}, WEIGHT * LOSSES),
        ({"weight": [3.0], "reduction": "sum"}, 3 * LOSSES.sum()),
        ({"normalizer": 5}, LOSSES.sum() / 5),
        ({"normalizer": 5, "reduction": "sum", "weight": WEIGHT}, (WEIGHT * LOSSES).sum() / 5),
        ({"normalizer": 0}, 0),
    ],
)
def test_reduction_weight_and_normalizer_combine(backend, options, expected):
    actual = backend.run(ik.giou.loss, PRED, TARGET, **options)
    assert actual.shape == np.shape(expected)
    assert_allclose(actual, expected, rtol=1e-12, atol=1e-15)


def test_number_and_mask_weights(backend):
    pred, target = backend.make_array(PRED), backend.make_array(TARGET)
    assert_allclose(backend.to_numpy(ik.giou.loss(pred, target, weight=2)), 2 * LOSSES.mean())
    masked = ik.giou.loss(pred, target, weight=backend.make_array(WEIGHT) > 1, reduction="sum")
    assert_allclose(backend.to_numpy(masked), LOSSES[WEIGHT > 1].sum())


@pytest.mark.parametrize("count", [0, 4])
def test_array_normalizer(backend, count):
    actual = backend.run(ik.giou.loss, PRED, TARGET, normalizer=backend.make_array(count, "int64"))
    assert_allclose(actual, LOSSES.sum() / count if count else 0)


def test_zero_normalizer_gives_zero_gradient(torch_backend):
    assert not np.any(torch_backend.compute_gradients(ik.giou.loss, PRED, TARGET, normalizer=0))


def test_weight_and_normalizer_get_gradients(torch_backend):
    weight = torch_backend.make_array(WEIGHT).requires_grad_()
    pred, target = torch_backend.make_array(PRED), torch_backend.make_array(TARGET)
    ik.giou.loss(pred, target, weight=weight, normalizer=weight.sum()).backward()
    mean = (WEIGHT * LOSSES).sum() / WEIGHT.sum()
    assert_allclose(torch_backend.to_numpy(weight.grad), (LOSSES - mean) / WEIGHT.sum())


def test_all_pairs_loss(backend):
    actual = backend.run(ik.giou.loss, PRED[:, None], TARGET[None, :5], weight=WEIGHT[:5])
    assert_allclose(actual, (WEIGHT[:5] * (1 - ik.giou.pairwise(PRED, TARGET[:5]))).mean())


def test_long_float32_sums_stay_accurate():
    pred, target = (np.broadcast_to(np.float32(x[0]), (5_000_000, 4)) for x in (A, B))
    assert_allclose(ik.iou.loss(pred, target), 4 / 11, rtol=3e-7)


def test_module_equals_the_method():
    pred, target, weight = map(torch.tensor, (PRED, TARGET, WEIGHT))
    gated_ciou = ik.ciou.using(gate=0.5)
    options = {"fmt": "cxcywh", "mode": "log", "reduction": "sum"}
    expected = gated_ciou.loss(pred, target, weight=weight, normalizer=3, **options)
    assert ik.nn.IoULoss(gated_ciou, **options)(pred, target, weight, normalizer=3) == expected
    assert_allclose(ik.nn.IoULoss("giou")(pred, target), LOSSES.mean())
    assert not ik.nn.IoULoss("giou").state_dict()
