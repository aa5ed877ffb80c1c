"""`ik.match_hungarian`, against SciPy on costs computed in NumPy."""

import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import linear_sum_assignment
from scipy.special import expit, log_expit, softmax

import ioukit as ik
from ioukit._backends.cpu.search.assignment import solver
from tests.support.assignment import make_shapes, parametrize_backends, run_on_backend


def compute_costs(pred, target, logits, labels, fmt="xyxy", class_cost="focal", l1_weight=5):
    """Return one problem's costs, as (targets, predictions)."""
    costs = -2.0 * ik.giou.pairwise(pred, target, fmt=fmt).astype(float)
    if l1_weight:
        costs += l1_weight * np.abs(pred[:, None].astype(float) - target).sum(-1)
    x = logits.astype(float)
    if class_cost == "softmax":
        return (costs - 2 * softmax(x, -1)[:, labels]).T
    focal = 0.75 * expit(x) ** 2 * log_expit(-x) - 0.25 * expit(-x) ** 2 * log_expit(x)
    return (costs + 2 * focal[:, labels]).T


def solve_with_scipy(costs):
    matches, (rows, columns) = np.full(len(costs), -1), linear_sum_assignment(costs)
    matches[rows] = columns
    return matches


def make_batch(layer_count, query_count, target_counts, fmt="xyxy"):
    rng, shape = np.random.default_rng(0), (len(target_counts), max(target_counts))
    pred = make_shapes((layer_count, shape[0], query_count), 1, fmt) / 100
    target = make_shapes(shape, 2, fmt) / 100
    valid = rng.permuted(np.arange(shape[1]) < np.array(target_counts)[:, None], axis=1)
    target[~valid] = np.nan
    logits = rng.normal(-1, 3, (layer_count, shape[0], query_count, 4)).astype(np.float32)
    return pred, target, logits, np.where(valid, rng.integers(0, 4, shape), 99), valid


def check_batch(backend, batch, **options):
    pred, target, logits, labels, valid = batch
    inputs = {"logits": logits, "labels": labels, "valid": valid}
    actual = run_on_backend(backend, ik.match_hungarian, pred, target, **inputs, **options)
    expected = np.full((len(pred), *valid.shape), -1)
    for layer, image in np.ndindex(pred.shape[:2]):
        mask, item = valid[image], (layer, image)
        problem = pred[item], target[image, mask], logits[item], labels[image, mask]
        expected[layer, image, mask] = solve_with_scipy(compute_costs(*problem, **options))
    assert_array_equal(actual, expected, strict=True)


@parametrize_backends("numpy", "fused", "chunked", "interpreted")
def test_padded_batch_with_few_no_and_excess_targets(backend):
    check_batch(backend, make_batch(2, 5, [3, 0, 7]))


@parametrize_backends("numpy", "fused", "chunked", "interpreted")
@pytest.mark.parametrize("class_cost", ["focal", "softmax", None])
def test_extra_cost_is_added(backend, class_cost):
    pred, target, logits, labels, valid = make_batch(2, 5, [3, 0, 7])
    extra_cost = np.random.default_rng(3).normal(0, 2, (3, 5, 7))  # broadcast over the layers
    extra_cost.transpose(0, 2, 1)[~valid] = np.nan
    options = {"valid": valid, "extra_cost": extra_cost}
    if class_cost:
        options |= {"logits": logits, "labels": labels, "class_cost": class_cost}
    actual = run_on_backend(backend, ik.match_hungarian, pred, target, **options)
    expected = np.full(actual.shape, -1)
    for layer, image in np.ndindex(pred.shape[:2]):
        mask, item = valid[image], (layer, image)
        problem = pred[item], target[image, mask], logits[item] * bool(class_cost)
        costs = compute_costs(*problem, labels[image, mask], class_cost=class_cost)
        expected[layer, image, mask] = solve_with_scipy(costs + extra_cost[image].T[mask])
    assert_array_equal(actual, expected)


def test_extra_cost_alone_adds_batch_axes_and_avoids_infinite_pairs():
    boxes, costs = np.zeros((2, 4)), [[[0, 1], [1, 0]], [[np.inf, 9], [9, 0]]]
    actual = ik.match_hungarian(boxes, boxes, extra_cost=costs, l1_weight=0, measure_weight=0)
    assert actual.tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize(
    ("shape", "message"),
    [((2, 3), r"shape \(\.\.\., 3, 2\).*got \(2, 3\)"), ((5, 3, 2), r"extra_cost \(5, 3, 2\)")],
)
def test_extra_cost_of_another_shape_raises(shape, message):
    with pytest.raises(ValueError, match=message):
        ik.match_hungarian(np.ones((4, 3, 4)), np.ones((2, 4)), extra_cost=np.ones(shape))


@parametrize_backends("numpy")
def test_softmax_class_cost(backend):
    check_batch(backend, make_batch(1, 6, [4, 2]), class_cost="softmax")


@pytest.mark.parametrize(
    "backend", ["numpy", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True
)
def test_large_batch_is_split_into_tasks(backend, force_path):
    force_path(small_blocks=True)
    check_batch(backend, make_batch(3, 300, [90, 0, 1, 320, 40]))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["numpy", "chunked"], indirect=True)
@pytest.mark.parametrize(("fmt", "l1_weight"), [("cxcywh_rad_cw", 1), ("polygon", 0)])
def test_total_cost_is_optimal_in_each_format(backend, fmt, l1_weight):
    check_batch(backend, make_batch(1, 9, [4, 11], fmt), fmt=fmt, l1_weight=l1_weight)


def check_solution(costs, matches):
    """Check that `matches` has the fewest non-finite costs, and then the lowest sum."""
    costs = np.where(np.isfinite(costs), costs, 1e4).astype(float)
    (rows,) = np.nonzero(matches >= 0)
    assert len(set(matches[rows])) == len(rows) == min(costs.shape)
    assert_allclose(costs[rows, matches[rows]].sum(), costs[linear_sum_assignment(costs)].sum())


COSTS = arrays(
    np.float32,
    array_shapes(min_dims=2, max_dims=2, max_side=7),
    elements=st.sampled_from([-9, -2, 0, 0.5, 1, 2, 3, 9, np.nan, np.inf, -np.inf]),
    fill=st.nothing(),
)


@given(COSTS)
def test_solver_is_optimal_with_ties_and_non_finite_costs(costs):
    check_solution(costs, solver.solve_problems(costs, np.array([0, len(costs)])))


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("interpreted", marks=pytest.mark.slow),
        pytest.param("cuda", marks=pytest.mark.cuda),
    ],
    indirect=True,
)
def test_triton_solver_is_optimal_with_ties_and_non_finite_costs(backend):
    from ioukit._backends.torch.triton.assignment import solve_problems

    rng = np.random.default_rng(0)
    shapes = [(6, 8, 5)] if backend.device == "cpu" else [(50, 8, 5), (9, 90, 300), (2, 1100, 900)]
    for shape in shapes:
        costs = rng.choice([-2, 0, 1, 2, 3, 7, np.nan, -np.inf], shape).astype(np.float32)
        valid = rng.uniform(size=shape[:2]) < np.linspace(0.4, 1, shape[0])[:, None]
        actual = run_on_backend(backend, solve_problems, costs, valid)
        assert (actual[~valid] == -1).all()
        for problem, mask, matches in zip(costs, valid, actual, strict=True):
            check_solution(problem[mask], matches[mask])


@parametrize_backends("numpy")
def test_nan_predictions_are_matched_last(backend):
    target = np.array([[0, 0, 1, 1], [2, 2, 3, 3], [4, 4, 5, 5]], np.float32)
    pred = np.array([[np.nan] * 4, [4, 4, 5, 5], [2, 2, 3, 3], [50, 50, 60, 60]], np.float32)
    logits, labels = np.array([[0], [0], [np.nan], [-1e4]], np.float32), np.zeros(3, int)

    def match_first(count):
        inputs = {"logits": logits, "labels": labels[:count]}
        return run_on_backend(backend, ik.match_hungarian, pred, target[::-1][:count], **inputs)

    assert match_first(1).tolist() == [1]
    assert sorted(match_first(2)) == [1, 3]
    assert sorted(match_first(3)) in ([0, 1, 3], [1, 2, 3])


@parametrize_backends("numpy", "fused", "chunked")
def test_empty_inputs(backend):
    boxes = make_shapes((2, 3), 0)
    assert run_on_backend(backend, ik.match_hungarian, boxes, boxes[:, :0]).shape == (2, 0)
    assert run_on_backend(backend, ik.match_hungarian, boxes[:0], boxes[:0]).shape == (0, 3)
    assert run_on_backend(backend, ik.match_hungarian, boxes[0, :0], boxes[0]).tolist() == [-1] * 3


def test_large_problem_is_solved_off_the_main_thread_which_handles_ctrl_c(monkeypatch):
    def raise_memory_error(costs):
        raise MemoryError(threading.current_thread().daemon)

    monkeypatch.setattr("scipy.optimize.linear_sum_assignment", raise_memory_error)
    boxes = make_shapes((700,), 0)
    with pytest.raises(MemoryError, match="True"):
        ik.match_hungarian(boxes, boxes)


def test_equal_costs_give_the_lower_index_and_weights_apply():
    boxes = np.array([[0, 0, 1, 1]] * 3, np.float32)
    assert ik.match_hungarian(boxes, boxes[:2]).tolist() == [0, 1]
    pred = np.array([[0, 0, 1, 9], [1, 1, 2, 2]], np.float32)
    assert ik.match_hungarian(pred, boxes[:1]).tolist() == [1]
    assert ik.match_hungarian(pred, boxes[:1], measure_weight=100).tolist() == [0]


def test_strided_half_precision_tensors_that_require_gradients():
    pred, target, logits, labels, valid = map(torch.tensor, make_batch(2, 12, [3, 5]))
    pred, logits = pred.bfloat16()[:, :, ::2].requires_grad_(), logits.half()[:, :, ::2]
    options = {"labels": labels.to(torch.uint8), "valid": valid}
    actual = ik.match_hungarian(pred, target, logits=logits, **options)
    expected = ik.match_hungarian(pred.float(), target, logits=logits.float(), **options)
    assert torch.equal(actual, expected)


BOXES = np.ones((3, 4), np.float32)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"logits": BOXES}, TypeError, "got logits but no labels"),
        ({"logits": BOXES, "labels": [0, 4, 1]}, ValueError, "from 0 to 3, .*; got 4"),
        ({"logits": BOXES, "labels": [0, -1, 1]}, ValueError, "got -1"),
        ({"logits": BOXES, "labels": [0, 0.5, 1]}, ValueError, "got 0.5"),
        ({"logits": BOXES, "labels": [0, 1]}, ValueError, r"labels must have shape \(..., 3\)"),
        ({"logits": BOXES[:2], "labels": [0] * 3}, ValueError, r"logits must .* got \(2, 4\)"),
        ({"valid": [1, 0, 1]}, TypeError, "valid must be a Boolean mask"),
        ({"pred": [BOXES] * 2, "target": [BOXES] * 3}, ValueError, r"broadcast; .* pred \(2, 3"),
        ({"pred": BOXES[0]}, ValueError, r"pred must have shape \(..., N, 4\)"),
        ({"class_cost": "sigmoid"}, ValueError, "class_cost"),
        ({"l1_weight": -1}, ValueError, "l1_weight must be at least 0"),
        ({"l1_weight": 0, "measure_weight": 0}, ValueError, "all pairs tie"),
        ({"fmt": "polygon"}, ValueError, "with l1_weight does not support"),
        ({"measure": "focal_eiou"}, ValueError, "only a loss"),
    ],
)
def test_invalid_arguments_raise(options, error, message):
    with pytest.raises(error, match=message):
        ik.match_hungarian(**{"pred": BOXES, "target": BOXES} | options)


def test_a_softmax_over_one_class_is_refused():
    boxes = [[0, 0, 1, 1]]
    with pytest.raises(ValueError, match="at least 2 classes"):
        ik.match_hungarian(boxes, boxes, logits=[[3]], labels=[0], class_cost="softmax")
