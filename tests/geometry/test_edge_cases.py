"""Edge cases of rotated boxes, polygons, intervals and 3-D boxes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ioukit as ik
from ioukit._measure import get_formula
from tests.support.shape_oracle import (
    RAD,
    SHAPE_FORMATS,
    as_polygons,
    get_measure_names,
    make_random_shapes,
    make_star_polygons,
)
from tests.support.sweeps import (
    mark_slow,
    sweep_kernels,
    sweep_torch_kernels,
)

each_shape_class = pytest.mark.parametrize("fmt", SHAPE_FORMATS)


@each_shape_class
@pytest.mark.parametrize("dtype", ["float32", *mark_slow(["float64"])])
@sweep_torch_kernels
def test_equal_shapes_score_one(torch_backend, fmt, dtype):
    a = (
        as_polygons(make_random_shapes(99, 0, RAD))
        if fmt == "polygon"
        else make_random_shapes(99, 0, fmt)
    )
    for name in get_measure_names(fmt):
        measure = getattr(ik, name)
        assert_array_equal(torch_backend.run(measure, a, a, dtype, fmt=fmt), 1, name)
        assert not np.any(torch_backend.compute_gradients(measure, a, a, dtype, fmt=fmt)), name


@sweep_kernels
def test_equal_concave_polygons_have_no_gradient(backend):
    a = make_star_polygons(50, 9, 0)
    assert not backend.run(ik.giou.gradient, a, a, fmt="polygon").any()


def make_degenerate_shapes(fmt):
    """Points, lines, inverted, touching, underflowing and very distant shapes."""
    rng = np.random.default_rng(0)
    shape = make_random_shapes(90, 0, fmt).shape
    fields = rng.choice([-1, 0, 0, 1e-21, 2], shape)
    if fmt == "polygon":
        fields[:10] = fields[:10, :1]
        fields[-4:] += np.reshape([1e38, -1e38, 1e20, 1e10], (4, 1, 1))
    elif "cx" in fmt:
        fields[:, -1] = rng.choice(
            [0, 1e-30, 1e-12, 1, np.pi / 4, np.pi / 2, 1e20, -3e38, 3e38], 90
        )
        fields[-4:, 0] = [1e38, -1e38, 1e20, 1e10]
    return fields


@each_shape_class
@sweep_torch_kernels
def test_degenerate_shapes_stay_finite_and_in_range(torch_backend, fmt):
    a = make_degenerate_shapes(fmt)
    for name in get_measure_names(fmt):
        measure = getattr(ik, name)
        actual = torch_backend.run(measure.pairwise, a, a, "float32", fmt=fmt)
        assert get_formula(measure).low <= actual.min() <= actual.max() <= 1, name
        gradients = torch_backend.compute_gradients(
            measure.loss, a[:, None], a[None], "float32", fmt=fmt
        )
        assert all(np.isfinite(x).all() for x in gradients), name


@pytest.mark.parametrize(
    ("fmt", "empty", "nonempty"),
    [
        (RAD, [[0, 0, 0, 0, 1], [0, 0, 2, 0, 1], [0, 0, -2, -2, 1]], [0, 0, 9, 9, 0]),
        (
            "polygon",
            [[[1, 1]] * 3, [[0.1, 0.3], [0.2, 0.6], [0.7, 2.1]]],
            [[-9, -9], [9, -9], [0, 9]],
        ),
        ("interval", [[1, 1], [2, 1]], [0, 9]),
        ("cxcyczwhd_yaw", [[0, 0, 0, 1, 1, 0, 1], [0, 0, 0, -1, 1, -1, 1]], [0, 0, 0, 9, 9, 9, 0]),
    ],
)
@sweep_kernels
def test_empty_shapes_overlap_nothing(backend, fmt, empty, nonempty):
    for measure in ik.iou, ik.ios, ik.iof:
        assert not backend.run(measure.pairwise, empty, [*empty, nonempty], fmt=fmt).any()


@pytest.mark.parametrize(
    ("fmt", "inverted", "collapsed", "target", "penalty"),
    [
        (RAD, [1, 1, -2, 3, 0.5], [1, 1, 0, 3, 0.5], [0, 0, 4, 2, 1], 2 / 8),
        ("interval", [5, 1], [3, 3], [0, 2], 4 / 6),
        ("xyzxyz", [0, 0, 3, 1, 1, 1], [0, 0, 2, 1, 1, 2], [0, 0, 0, 1, 2, 3], 2 / 8),
        (
            "cxcyczwhd_yaw",
            [0, 0, 3, -1, 1, -1, 1],
            [0, 0, 3, 0, 1, 0, 1],
            [0, 0, 0, 1, 2, 3, 0],
            2 / 8,
        ),
    ],
)
@sweep_kernels
def test_inverted_shapes_collapse_and_are_penalised(
    backend, fmt, inverted, collapsed, target, penalty
):
    expected = backend.run(ik.giou, collapsed, target, fmt=fmt)
    assert backend.run(ik.giou, inverted, target, fmt=fmt) == expected
    assert_allclose(backend.run(ik.giou.loss, inverted, target, fmt=fmt), 1 - expected + penalty)


@each_shape_class
@pytest.mark.parametrize("non_finite", [np.nan, -np.inf])
@sweep_torch_kernels
def test_non_finite_shapes_give_nan_only_in_their_own_pairs(torch_backend, fmt, non_finite):
    a, b = make_random_shapes(21, 0, fmt), make_random_shapes(21, 1, fmt)
    expected = torch_backend.run(ik.iou.pairwise, a, b, "float32", fmt=fmt)
    gradients = torch_backend.compute_gradients(ik.giou, a, b, fmt=fmt)
    a.reshape(21, -1)[3, -1] = b.reshape(21, -1)[17, 0] = non_finite
    expected[3] = expected[:, 17] = np.nan
    assert_array_equal(torch_backend.run(ik.iou.pairwise, a, b, "float32", fmt=fmt), expected)
    for actual, expected_gradient in zip(
        torch_backend.compute_gradients(ik.giou, a, b, fmt=fmt), gradients, strict=True
    ):
        expected_gradient[[3, 17]] = np.nan
        assert_array_equal(actual, expected_gradient)


@each_shape_class
@sweep_torch_kernels
def test_weight_zero_hides_any_padding(torch_backend, fmt):
    a, b, weight = make_random_shapes(4, 0, fmt), make_random_shapes(4, 1, fmt), [1, 0, 0, 2]
    arguments = ik.giou.loss, a, b, "float32"
    loss = torch_backend.run(*arguments, fmt=fmt, weight=weight)
    gradients = torch_backend.compute_gradients(*arguments, fmt=fmt, weight=weight)
    a[1], b[2] = np.nan, np.inf
    assert torch_backend.run(*arguments, fmt=fmt, weight=weight) == loss
    actual = torch_backend.compute_gradients(*arguments, fmt=fmt, weight=weight)
    for x, expected in zip(actual, gradients, strict=True):
        assert_array_equal(x, expected)
        assert not x[1:3].any()


@each_shape_class
@sweep_torch_kernels
def test_empty_arrays(torch_backend, fmt):
    shapes = make_random_shapes(3, 0, fmt)
    assert torch_backend.run(ik.giou.pairwise, shapes, [], fmt=fmt).shape == (3, 0)
    assert (
        torch_backend.run(ik.giou.gradient, shapes[:0], shapes[:0], fmt=fmt).shape
        == shapes[:0].shape
    )
    assert torch_backend.run(ik.giou.loss, [], [], fmt=fmt) == 0
    empty, zeros = torch_backend.compute_gradients(ik.giou.loss, shapes[:0], shapes[:1], fmt=fmt)
    assert empty.shape == shapes[:0].shape
    assert_array_equal(zeros, np.zeros_like(shapes[:1]))


@sweep_kernels
def test_two_representations_of_a_rectangle_are_equal(backend):
    boxes = [[1, 2, *([4, 3] if k % 2 else [3, 4]), 20 + 90 * k] for k in range(-5, 6)]
    for name in get_measure_names(RAD):
        assert_array_equal(backend.run(getattr(ik, name), boxes, boxes[5], fmt="cxcywh_deg_cw"), 1)
