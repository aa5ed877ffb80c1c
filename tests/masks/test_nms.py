"""NMS on masks, against loops over the whole matrix."""

from functools import partial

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


NMS = partial(ik.nms, threshold=0.2)


def call_nms(function, encoding, has_groups, **options):
    groups = encoding.make_array(GROUPS) if has_groups else None
    arguments = encoding.encode(MASKS), encoding.make_array(SCORES)
    return function(*arguments, groups=groups, fmt=encoding.fmt, **options)


@pytest.mark.parametrize("has_groups", [False, True])
def test_greedy_nms(encoding, has_groups):
    overlaps, expected = get_overlaps(has_groups), []
    for index in ORDER:
        if not (overlaps[expected, index] > 0.2).any():
            expected.append(index)
    assert 5 < len(expected) < 35
    assert encoding.to_numpy(call_nms(NMS, encoding, has_groups)).tolist() == expected
    assert call_nms(NMS, encoding, has_groups, max_keep=5).tolist() == expected[:5]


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


@pytest.mark.parametrize("score_penalty", [False, True])
def test_cluster_nms_returns_the_kept_masks(encoding, score_penalty):
    expected, expected_scores = call_nms(NMS, encoding, True).tolist(), SCORES
    if score_penalty:
        overlaps = np.triu(get_overlaps(True)[ORDER][:, ORDER], 1)[np.isin(ORDER, expected)]
        expected_scores = SCORES * np.exp(-(overlaps**2) / 0.2).prod(0)[ORDER.argsort()]
        expected = [
            i for i in np.argsort(-expected_scores, stable=True) if expected_scores[i] > 0.01
        ]
    indices, scores, masks = call_nms(
        ik.cluster_nms, encoding, True, threshold=0.2, score_penalty=score_penalty
    )
    assert encoding.to_numpy(indices).tolist() == expected
    assert_allclose(encoding.to_numpy(scores), expected_scores[expected])
    masks = ik.convert(masks, "rle", "mask") if encoding.fmt == "rle" else encoding.to_numpy(masks)
    assert (masks == MASKS[expected]).all()


@pytest.mark.parametrize("option", ["weighted", "distance"])
def test_cluster_nms_options_that_need_coordinates_are_refused(option):
    with pytest.raises(ValueError, match=f"{option}=True does not support fmt='mask'"):
        ik.cluster_nms(MASKS, SCORES, fmt="mask", **{option: True})


@pytest.mark.parametrize("multi_label", [False, True])
def test_padded_nms_equals_that_of_the_boxes_that_masks_fill(encoding, multi_label):
    rng = np.random.default_rng(0)
    starts = rng.integers(0, 8, (2, 20, 2))
    boxes = np.concatenate([starts, starts + rng.integers(3, 9, starts.shape)], -1)
    is_inside = (boxes[..., :2, None] <= np.arange(16)) & (np.arange(16) < boxes[..., 2:, None])
    masks = is_inside[..., 1, :, None] & is_inside[..., 0, None, :]
    masks = list(map(encoding.encode, masks)) if encoding.fmt == "rle" else encoding.encode(masks)
    scores = rng.random((2, 20, 3))
    options = {"max_keep": 25, "min_score": 0.4, "multi_label": multi_label}
    actual = ik.padded_nms(masks, encoding.make_array(scores), 0.21, fmt=encoding.fmt, **options)
    expected = ik.padded_nms(boxes, scores, 0.21, **options)
    assert 3 < expected.counts.min() < 25
    for x, y in zip(actual, expected, strict=True):
        assert encoding.to_numpy(x).tolist() == y.tolist()


def test_invalid_batches_of_run_lengths_are_named():
    records, scores = ik.convert(MASKS[:2], "mask", "rle"), np.ones((2, 2))
    with pytest.raises(ValueError, match=r"boxes must have shape \(B, N\) dicts for 'rle'"):
        ik.padded_nms(records, scores, fmt="rle")
    with pytest.raises(ValueError, match=r"lists of one length; got the lengths \[1, 2\]"):
        ik.padded_nms([records, records[:1]], scores, fmt="rle")
    with pytest.raises(TypeError, match=r"boxes\[1\]\[0\] must be a dict"):
        ik.padded_nms([records, [None, records[0]]], scores, fmt="rle")
