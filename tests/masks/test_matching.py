"""`best`, `topk`, `pairs` and `match_boxes` on masks, against the whole matrix."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.optimize import linear_sum_assignment
from scipy.special import softmax

import ioukit as ik
from tests.support.masks import compute_reference_matrix, make_masks

A, B = make_masks(14), make_masks(11, seed=1)
MATRIX = compute_reference_matrix(A, B)


def test_best_and_topk(encoding):
    a, b, valid = encoding.encode(A), encoding.encode(B), np.arange(11) != 2
    values, indices = map(encoding.to_numpy, ik.iou.best(a, b, fmt=encoding.fmt))
    assert indices.tolist() == MATRIX.argmax(1).tolist()
    assert_allclose(values, MATRIX.max(1), 1e-6)
    results = ik.iou.topk(a, b, 12, fmt=encoding.fmt, valid=encoding.make_array(valid))
    values, indices = map(encoding.to_numpy, results)
    expected = np.argsort(np.where(valid, -MATRIX, np.inf), stable=True)[:, :10]
    assert indices[:, :10].tolist() == expected.tolist()
    assert_allclose(values[:, :10], np.take_along_axis(MATRIX, expected, 1), 1e-6)
    assert (indices[:, 10:] == -1).all()
    assert (values[:, 10:] == -np.inf).all()


def test_best_broadcasts_batch_axes_and_valid():
    a, valid = A.reshape(2, 7, 37, 45), np.arange(33).reshape(3, 1, 11) % 2 == 0
    expected = np.where(valid[..., None, :], MATRIX.reshape(2, 7, 11), -1).argmax(-1)
    assert ik.iou.best(a, B, fmt="mask", valid=valid)[1].tolist() == expected.tolist()


def test_best_is_differentiable():
    rng = np.random.default_rng(0)
    a, b = (torch.tensor(rng.random((3, 4, 5)), requires_grad=True) for _ in range(2))
    assert torch.autograd.gradcheck(lambda a, b: ik.dice.best(a, b, fmt="mask")[0], (a, b))
    assert torch.autograd.gradcheck(lambda a, b: ik.dice.pairs(a, b, fmt="mask")[2], (a, b))
    assert ik.dice.best(a, b[:0], fmt="mask")[1].tolist() == [-1] * 3


def test_pairs_equal_the_thresholded_matrix(encoding):
    results = ik.iou.pairs(encoding.encode(A), encoding.encode(B), 0.1234, fmt=encoding.fmt)
    rows, columns, values = map(encoding.to_numpy, results)
    assert np.c_[rows, columns].tolist() == np.argwhere(MATRIX > 0.1234).tolist()
    assert_allclose(values, MATRIX[MATRIX > 0.1234], 1e-6)


@pytest.mark.parametrize("group_count", [1, 2])
def test_match_boxes_is_optimal(encoding, group_count):
    labels = np.arange(14) % group_count, np.arange(11) % group_count
    gains = (MATRIX - 0.1).clip(0) * (labels[0][:, None] == labels[1])
    expected = [[i, j] for i, j in zip(*linear_sum_assignment(-gains), strict=True) if gains[i, j]]
    groups = tuple(map(encoding.make_array, labels)) if group_count > 1 else None
    a, b = encoding.encode(A), encoding.encode(B)
    results = ik.match_boxes(a, b, 0.1, groups=groups, fmt=encoding.fmt)
    matches, unmatched_a, unmatched_b = map(encoding.to_numpy, results)
    assert matches.tolist() == expected
    assert sorted([*matches[:, 0], *unmatched_a]) == list(range(14))
    assert sorted([*matches[:, 1], *unmatched_b]) == list(range(11))


def test_no_masks_give_no_matches(encoding):
    a, none, fmt = encoding.encode(A[:2]), encoding.encode(A[:0]), encoding.fmt
    assert [x.tolist() for x in ik.iou.best(a, none, fmt=fmt)] == [[-np.inf] * 2, [-1] * 2]
    assert [x.tolist() for x in ik.iou.best(none, a, fmt=fmt)] == [[], []]
    assert [x.tolist() for x in ik.iou.pairs(none, a, fmt=fmt)] == [[], [], []]
    assert [x.tolist() for x in ik.match_boxes(a, none, fmt=fmt)] == [[], [0, 1], []]


@pytest.mark.parametrize("has_other_terms", [False, True])
def test_match_hungarian_has_the_lowest_total_cost(encoding, has_other_terms):
    rng, valid = np.random.default_rng(0), np.arange(11) != 4
    costs, arrays = -3 * compute_reference_matrix(A, B, "dice"), {"valid": valid}
    if has_other_terms:
        logits, labels, extra = rng.normal(size=(14, 3)), np.arange(11) % 3, rng.random((14, 11))
        arrays |= {"logits": logits, "labels": labels, "extra_cost": extra}
        costs += extra - 2 * softmax(logits, 1)[:, labels]
    options = {"measure": "dice", "class_cost": "softmax", "l1_weight": 0, "measure_weight": 3}
    options |= {name: encoding.make_array(x) for name, x in arrays.items()}
    a, b = encoding.encode(A), encoding.encode(B)
    rows = encoding.to_numpy(ik.match_hungarian(a, b, fmt=encoding.fmt, **options))
    assert rows[4] == -1
    assert len(set(rows)) == 11
    costs = costs[:, valid]
    assert_allclose(costs[rows[valid], range(10)].sum(), costs[linear_sum_assignment(costs)].sum())


def test_terms_that_need_coordinates_refuse_masks():
    with pytest.raises(ValueError, match=r"does not support fmt='mask'.*Pass l1_weight=0"):
        ik.match_hungarian(A, B, fmt="mask", measure="iou")
    with pytest.raises(ValueError, match="giou does not support fmt='mask'"):
        ik.match_hungarian(A, B, fmt="mask", l1_weight=0)
