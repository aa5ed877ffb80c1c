"""The documented edge cases, on every back end."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ioukit as ik
from tests.support.box_oracle import FORMATS, MEASURE_NAMES, encode_boxes, make_random_boxes


def parametrize_sweep(name, values, quick_value):
    """Each case compiles kernels, so all but one are slow."""
    cases = [pytest.param(x, marks=() if x == quick_value else pytest.mark.slow) for x in values]
    return pytest.mark.parametrize(name, cases, ids=str)


each_measure = parametrize_sweep("measure", [getattr(ik, name) for name in MEASURE_NAMES], ik.ciou)
each_format = parametrize_sweep("fmt", FORMATS, "xyxy")
MODES = ["linear", "square", "log"]


@each_measure
@each_format
def test_equal_boxes_score_one(torch_backend, measure, fmt):
    boxes = make_random_boxes(200, 0, fmt) * 10.0 ** np.linspace(-11, 11, 200)[:, None]
    assert_array_equal(torch_backend.run(measure, boxes, boxes, "float32", fmt=fmt), 1)
    assert torch_backend.run(measure.loss, boxes, boxes, "float32", fmt=fmt) == 0
    assert not np.any(
        torch_backend.compute_gradients(measure.loss, boxes, boxes, "float32", fmt=fmt)
    )


@parametrize_sweep("mode", MODES, "log")
def test_equal_boxes_have_no_loss_in_any_mode(backend, mode):
    boxes = make_random_boxes(50, 0)
    assert backend.run(ik.ciou.loss, boxes, boxes, "float32", mode=mode) == 0
    assert not backend.run(ik.ciou.gradient, boxes, boxes, "float32", mode=mode).any()


@each_measure
@each_format
def test_degenerate_boxes_stay_finite(torch_backend, measure, fmt):
    """Points, lines, inverted, touching and underflowing boxes, all against all."""
    boxes = np.array(list(itertools.product([-1, 0, 1e-21, 2], repeat=4)))
    a, b = boxes[:, None], boxes[None]
    assert np.isfinite(torch_backend.run(measure.loss, a, b, "float32", fmt=fmt))
    for gradient in torch_backend.compute_gradients(measure.loss, a, b, "float32", fmt=fmt):
        assert np.isfinite(gradient).all()


@parametrize_sweep("measure", [ik.iou, ik.ios, ik.iof], ik.iou)
def test_zero_size_overlaps_nothing(backend, measure):
    empty = [[1, 1, 1, 1], [1, 0, 1, 2], [0, 1, 2, 1]]
    assert not backend.run(measure.pairwise, empty, [*empty, [0, 0, 2, 2]]).any()


def test_a_point_has_no_aspect_ratio(backend):
    a, b = [[1, 1, 1, 1], [0, 0, 5, 1]], [[0, 0, 5, 1], [1, 1, 1, 1]]
    assert_array_equal(backend.run(ik.ciou, a, b), backend.run(ik.diou, a, b))


@each_format
@parametrize_sweep("measure", [ik.iou, ik.giou, ik.diou, ik.iof], ik.giou)
def test_inverted_axes_collapse_to_their_midpoint(backend, measure, fmt):
    inverted = encode_boxes([[5, 1, 1, 3], [1, 9, 3, 7], [8, 4, 6, 0]], fmt)
    collapsed = encode_boxes([[3, 1, 3, 3], [1, 8, 3, 8], [7, 2, 7, 2]], fmt)
    other = encode_boxes([[0, 0, 4, 4]], fmt)
    expected = backend.run(measure, collapsed, other, fmt=fmt)
    assert_array_equal(backend.run(measure, inverted, other, fmt=fmt), expected)
    # S / (S + G), where the target's sides add up to 8.
    loss = backend.run(measure.loss, inverted, other, fmt=fmt, reduction="none")
    assert_allclose(loss, 1 - expected + [4 / 12, 2 / 10, 6 / 14])


def test_an_inverted_target_adds_no_penalty(backend):
    assert backend.run(ik.iou.loss, [0, 0, 4, 4], [5, 1, 1, 3]) == 1


def test_aspect_uses_absolute_sides(backend):
    a, b = [4, 0, 0, 2], [0, 0, 8, 4]
    assert backend.run(ik.ciou, a, b) == backend.run(ik.diou, a, b)


def test_penalty_gradient_is_nonzero_at_size_zero(backend):
    gradient = backend.run(ik.iou.gradient, [20, 20, 0, 1], [0, 0, 3, 5], fmt="xywh")
    assert_array_equal(gradient, [0, 0, -1 / 8, 0])


def test_gradient_descent_corrects_inverted_boxes():
    pred = np.random.default_rng(0).normal(size=(500, 4))
    target = np.array([[-0.5, -0.5, 0.5, 0.5]])
    assert (pred[:, 2:] < pred[:, :2]).any(1).mean() > 0.5
    for learning_rate in np.geomspace(0.3, 0.001, 1500):
        pred -= learning_rate * ik.diou.gradient(pred, target)
    assert (ik.iou(pred, target) > 0.95).mean() > 0.99


@each_measure
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_boxes_give_nan_only_in_their_own_pairs(backend, measure, value):
    a, b = make_random_boxes(21, 0), make_random_boxes(21, 1)
    expected = backend.run(measure.pairwise, a, b, "float32")
    for field in range(4):
        a[field, field] = b[17 + field, field] = value
    expected[:4] = expected[:, 17:] = np.nan
    assert_array_equal(backend.run(measure.pairwise, a, b, "float32"), expected)
    loss = backend.run(measure.loss, a, b, "float32", reduction="none", mode="log")
    assert_array_equal(np.isnan(loss), np.isnan(expected.diagonal()))


def test_nan_reaches_the_gradients_of_its_pair_alone(torch_backend):
    """A gradient scaler detects overflow by these NaNs."""
    a, b = make_random_boxes(5, 0), make_random_boxes(5, 1)
    expected = np.array(torch_backend.compute_gradients(ik.ciou.loss, a, b))
    a[2, 1], expected[:, 2] = np.inf, np.nan
    assert_array_equal(torch_backend.compute_gradients(ik.ciou.loss, a, b), expected)
    assert_array_equal(np.isnan(torch_backend.run(ik.ciou.gradient, a, b)), np.isnan(expected[0]))


def test_unused_nan_results_do_not_affect_gradients(torch_backend):
    a, b = make_random_boxes(5, 0), make_random_boxes(3, 1)
    upstream = np.ones((5, 3)) * (np.arange(5) != 2)[:, None]
    expected = torch_backend.compute_gradients(ik.giou.pairwise, a, b, upstream=upstream)
    a[2] = np.nan
    actual = torch_backend.compute_gradients(ik.giou.pairwise, a, b, upstream=upstream)
    assert_array_equal(np.vstack(actual), np.vstack(expected))


@each_measure
@pytest.mark.parametrize("padding", [np.nan, np.inf, 3e38, 0])
def test_weight_zero_masks_any_padding(torch_backend, measure, padding):
    a, b, weight = make_random_boxes(4, 0), make_random_boxes(4, 1), [1, 0, 0, 2]
    arguments = measure.loss, a, b, "float32"
    losses = torch_backend.run(*arguments, weight=weight, reduction="none")
    gradients = np.array(torch_backend.compute_gradients(*arguments, weight=weight))
    assert not losses[1:3].any()
    assert not gradients[:, 1:3].any()
    a[1, 2:] = b[2, 2:] = padding
    assert_array_equal(torch_backend.run(*arguments, weight=weight, reduction="none"), losses)
    assert_array_equal(torch_backend.compute_gradients(*arguments, weight=weight), gradients)


def test_empty_inputs(backend):
    empty, boxes = np.zeros((0, 4)), make_random_boxes(3, 0)
    assert backend.run(ik.giou, empty, empty).shape == (0,)
    assert backend.run(ik.giou, empty, boxes[:1]).shape == (0,)
    assert backend.run(ik.giou.pairwise, empty, boxes).shape == (0, 3)
    assert backend.run(ik.giou.pairwise, boxes, []).shape == (3, 0)
    assert backend.run(ik.giou.pairwise, np.zeros((0, 2, 4)), boxes).shape == (0, 2, 3)
    assert backend.run(ik.giou.gradient, empty, empty).shape == (0, 4)
    assert backend.run(ik.giou.loss, empty, empty) == 0
    assert backend.run(ik.giou.loss, [], [], weight=[], reduction="sum") == 0


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_loss_of_empty_inputs_has_a_gradient(torch_backend, reduction):
    empty, single = np.zeros((0, 4)), make_random_boxes(1, 0)
    pred_gradient, target_gradient = torch_backend.compute_gradients(
        ik.ciou.loss, empty, single, reduction=reduction
    )
    assert pred_gradient.shape == (0, 4)
    assert_array_equal(target_gradient, np.zeros((1, 4)))
