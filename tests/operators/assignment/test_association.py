"""`ik.match_boxes`, against SciPy on the dense matrix of gains."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import linear_sum_assignment

import ioukit as ik
from ioukit._operators.assignment import sparse_solver
from tests.support.assignment import make_shapes, parametrize_backends, run_on_backend


def check_matching(result, values, threshold):
    matches, unmatched_a, unmatched_b = result
    gains = np.fmax(values.astype(float) - float(values.dtype.type(threshold)), 0)
    actual = gains[tuple(matches.T)]
    assert (actual > 0).all()
    assert (np.diff(matches[:, 0]) > 0).all()
    assert_allclose(actual.sum(), gains[linear_sum_assignment(-gains)].sum(), rtol=1e-9)
    for axis, unmatched in enumerate([unmatched_a, unmatched_b]):
        expected = np.setdiff1d(np.arange(values.shape[axis]), matches[:, axis])
        assert_array_equal(unmatched, expected, strict=True)
        assert len(matches) + len(unmatched) == values.shape[axis]


@given(
    arrays(
        np.float32,
        array_shapes(min_dims=2, max_dims=2, min_side=0, max_side=8),
        elements=st.sampled_from(np.float32([0, 0.3, 0.35, 0.5, 0.625, 0.75, 1, np.nan])),
        fill=st.nothing(),
    )
)
def test_solver_is_optimal_with_ties(values):
    result = sparse_solver.match_matrix(values, 0.3)
    check_matching(result, values, 0.3)
    rows, columns = (x[::-1] for x in np.nonzero(values > np.float32(0.3)))
    listed = sparse_solver.match_pairs(rows, columns, values[rows, columns], values.shape, 0.3)
    assert_array_equal(listed[0], result[0])


@pytest.mark.parametrize("threshold", [-1, 0.5, 0.9, 0.97])
def test_solver_resumes_on_random_graphs(threshold, force_path):
    force_path(small_blocks=True)
    for seed, shape in enumerate([(60, 60), (90, 40), (40, 90)]):
        values = np.random.default_rng(seed).uniform(size=shape).astype(np.float32)
        check_matching(sparse_solver.match_matrix(values, threshold), values, threshold)


@parametrize_backends("numpy", "fused", "chunked")
@pytest.mark.parametrize("lists_pairs", [False, True])
def test_crowd_with_nan(backend, lists_pairs, force_path):
    force_path(spatial_index=lists_pairs)
    a, b = np.split(make_shapes((110,), 0), [50])
    a[3] = np.nan
    for measure, threshold in (ik.iou, 0.3), (ik.giou, -0.2):
        result = run_on_backend(backend, ik.match_boxes, a, b, threshold, measure=measure)
        check_matching(result, measure.pairwise(a, b), threshold)
    for first, second in (a[:0], b), (a, b[:0]):
        result = run_on_backend(backend, ik.match_boxes, first, second)
        check_matching(result, np.zeros((len(first), len(second))), 0.3)


@parametrize_backends("numpy")
@pytest.mark.parametrize("count", [40, pytest.param(900, marks=pytest.mark.slow)])
def test_groups(backend, count):
    a, b = make_shapes((2, count), 1, extent=300)
    groups = tuple(np.random.default_rng(0).integers(0, 3, (2, count)))
    values = np.where(groups[0][:, None] == groups[1], ik.iou.pairwise(a, b), 0)
    check_matching(run_on_backend(backend, ik.match_boxes, a, b, 0.1, groups=groups), values, 0.1)


@pytest.mark.slow
@pytest.mark.parametrize("fmt", ["cxcywh_rad_cw", "polygon"])
def test_matching_is_optimal_in_each_format(fmt):
    a, b = make_shapes((2, 30), 2, fmt)
    check_matching(ik.match_boxes(a, b, fmt=fmt), ik.iou.pairwise(a, b, fmt=fmt), 0.3)


@pytest.mark.slow
def test_scene_too_large_for_a_matrix():
    corners = np.stack(np.divmod(np.arange(200_000), 500), 1) * 10.0
    a = np.hstack([corners, corners + 16]).astype(np.float32)
    order = np.random.default_rng(0).permutation(len(a))
    assert_array_equal(ik.match_boxes(a[order], a + 1, 0.1)[0][:, 1], order)


def test_value_equal_to_the_threshold_does_not_match():
    a, b = np.array([[[0, 0, 10, 1]], [[0, 0, 3, 1]]], np.float32)
    assert ik.match_boxes(a, b, 0.3)[0].shape == (0, 2)
    assert ik.match_boxes(a, b, 0.29)[0].tolist() == [[0, 0]]


def test_invalid_arguments_raise():
    boxes = np.ones((3, 4))
    with pytest.raises(TypeError, match=r"groups must be a pair .* got list of length 3"):
        ik.match_boxes(boxes, boxes, groups=[0, 1, 2])
    with pytest.raises(ValueError, match=r"groups\[1\] must have shape \(3,\)"):
        ik.match_boxes(boxes, boxes, groups=([0, 1, 2], [0]))
    with pytest.raises(ValueError, match="threshold must be finite"):
        ik.match_boxes(boxes, boxes, -np.inf)
    with pytest.raises(ValueError, match=r"b must have shape \(N, 4\)"):
        ik.match_boxes(boxes, boxes[None])
