"""NMS on masks, against loops over the whole matrix."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import ioukit as ik
from tests.support.masks import compute_reference_matrix, make_masks

MASKS = make_masks(40)
SCORES = np.random.default_rng(0).random(40).round(1) + 0.05  # with ties
GROUPS = np.arange(40) % 2
ORDER = np.argsort(-SCORES, stable=True)


def get_overlaps(has_groups):
    return compute_reference_matrix(MASKS, MASKS) * (GROUPS[:, None] == GROUPS if has_groups else 1)


def call_nms(function, encoding, has_groups, **options):
    groups = encoding.make_array(GROUPS) if has_groups else None
    arguments = encoding.encode(MASKS), encoding.make_array(SCORES), 0.2
    return function(*arguments, groups=groups, fmt=encoding.fmt, **options)


@pytest.mark.parametrize("has_groups", [False, True])
def test_greedy_nms(encoding, has_groups):
    overlaps, expected = get_overlaps(has_groups), []
    for index in ORDER:
        if not (overlaps[expected, index] > 0.2).any():
            expected.append(index)
    assert 5 < len(expected) < 35
    assert encoding.to_numpy(call_nms(ik.nms, encoding, has_groups)).tolist() == expected
    assert call_nms(ik.nms, encoding, has_groups, max_keep=5).tolist() == expected[:5]


@pytest.mark.parametrize("has_groups", [False, True])
def test_soft_nms(encoding, has_groups):
    factors, pending = np.exp(-(get_overlaps(has_groups) ** 2) / 0.5), dict(enumerate(SCORES))
    expected = {}
    while pending and pending[index := max(pending, key=pending.get)] >= 0.2:
        expected[index] = pending.pop(index)
        pending = {other: score * factors[index, other] for other, score in pending.items()}
    indices, scores = call_nms(ik.soft_nms, encoding, has_groups, min_score=0.2)
    assert encoding.to_numpy(indices).tolist() == list(expected)
    assert_allclose(encoding.to_numpy(scores), list(expected.values()))


@pytest.mark.parametrize("has_groups", [False, True])
def test_matrix_nms(encoding, has_groups):
    overlaps = np.triu(get_overlaps(has_groups)[ORDER][:, ORDER], 1)
    decay = np.exp((overlaps.max(0)[:, None] ** 2 - overlaps**2) / 0.5).min(0)
    expected = (SCORES[ORDER] * decay)[ORDER.argsort()]
    indices, scores = call_nms(ik.soft_nms, encoding, has_groups, decay="matrix")
    assert encoding.to_numpy(indices).tolist() == np.argsort(-expected, stable=True).tolist()
    assert_allclose(encoding.to_numpy(scores), np.sort(expected)[::-1])


def test_no_masks(encoding):
    masks, scores = encoding.encode(MASKS[:0]), encoding.make_array(SCORES[:0])
    assert ik.nms(masks, scores, fmt=encoding.fmt).tolist() == []
    for decay in "linear", "matrix":
        assert ik.soft_nms(masks, scores, decay=decay, fmt=encoding.fmt)[0].tolist() == []


def test_nan_masks_and_scores_are_never_kept():
    masks = np.eye(3)[:, None]
    masks[0, 0, 0] = np.nan
    assert ik.nms(masks, [0.9, np.nan, 0.1], fmt="mask").tolist() == [2]


def test_run_lengths_take_tensor_scores():
    kept = ik.nms(ik.convert(MASKS, "mask", "rle"), torch.tensor(SCORES), fmt="rle")
    assert torch.equal(kept, torch.tensor(ik.nms(MASKS, SCORES, fmt="mask")))


def test_invalid_arguments_are_named():
    with pytest.raises(ValueError, match=r"scores must have shape \(40,\)"):
        ik.nms(MASKS, SCORES[1:], fmt="mask")
    with pytest.raises(ValueError, match=r"boxes must have shape \(N, H, W\)"):
        ik.nms(MASKS[0], SCORES, fmt="mask")
    with pytest.raises(ValueError, match="diou does not support fmt='mask'"):
        ik.nms(MASKS, SCORES, fmt="mask", measure=ik.diou)
