"""A repeated call takes a call plan, which must behave as the first call's general path."""

import pickle

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import ioukit as ik
from ioukit._measure import validation
from tests.support.box_oracle import make_random_boxes

A, B = (make_random_boxes(37, seed).astype(np.float32) for seed in range(2))
CALLS = {
    "call": lambda measure, a, b: measure(a, b),
    "pairwise": lambda measure, a, b: measure.pairwise(a, b),
    "batched": lambda measure, a, b: measure.pairwise(a[None], b[None]),
    "gradient": lambda measure, a, b: measure.gradient(a, b),
    "mean": lambda measure, a, b: measure.loss(a, b),
    "normalized": lambda measure, a, b: measure.loss(a, b, weight=b[:, 0], normalizer=2.5),
    "unreduced": lambda measure, a, b: measure.loss(a, b, reduction="none"),
    "nms": lambda measure, a, b: ik.nms(a, b[:, 0], 0.1, measure=measure),
}


def make_measure():
    """A new object has no plans yet."""
    return ik.ciou.using(gate=0.2)


@pytest.mark.parametrize("as_array", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("name", CALLS)
def test_a_repeated_call_skips_validation(name, as_array, monkeypatch):
    call, measure = CALLS[name], make_measure()
    inputs = [
        (as_array(a), as_array(b))
        for a, b in [
            (A, B),
            (A[:0], B[:0]),
            (A[:1], B[:1]),
            (np.asfortranarray(A)[3::2], np.hstack([B, B])[3::2, :4]),
            pickle.loads(pickle.dumps((A, B))),  # has its own dtype objects
        ]
    ]
    expected = [call(make_measure(), *x) for x in inputs]
    call(measure, *inputs[0])
    monkeypatch.delattr(validation, "validate_shapes")
    for arguments, reference in zip(inputs, expected, strict=True):
        actual = call(measure, *arguments)
        assert (type(actual), actual.dtype) == (type(reference), reference.dtype)
        assert_array_equal(actual, reference, strict=True)


@pytest.mark.parametrize("as_array", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("dtype", ["int64", "float16"])
@pytest.mark.parametrize("name", ["call", "pairwise"])
def test_a_repeated_call_with_promoted_dtypes_skips_validation(name, dtype, as_array, monkeypatch):
    call, measure = CALLS[name], make_measure()
    a, b = (as_array(x.astype(dtype)) for x in (A, B))
    expected = call(measure, a, b)
    for other in as_array(B.astype("float64")), b[None]:
        assert_array_equal(call(measure, a, other), call(make_measure(), a, other), strict=True)
    with pytest.raises(ValueError, match="b must have"):
        call(measure, a, b[:, :3])
    monkeypatch.delattr(validation, "validate_shapes")
    actual = call(measure, a, b)
    assert type(actual) is type(expected)
    assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("name", ["call", "mean", "normalized", "unreduced"])
def test_planned_gradients_equal_general_ones(name):
    measure = make_measure()
    a, b = (torch.tensor(x, requires_grad=True) for x in (A, B))
    first, second = (
        torch.autograd.grad(3 * CALLS[name](measure, a, b).sum(), (a, b)) for _ in "12"
    )
    torch.testing.assert_close(second, first, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["call", "pairwise", "mean", "gradient"])
def test_other_arguments_take_the_general_path(name):
    call, measure = CALLS[name], make_measure()
    call(measure, A, B)
    for b in B.astype(np.float64), B.astype(">f4"), B.view(np.int32), B.tolist(), B[:1]:
        assert_array_equal(call(measure, A, b), call(make_measure(), A, b), strict=True)
    for b in B[:, :3], np.ma.masked_array(B, B > 1), torch.tensor(B), None:
        with pytest.raises((TypeError, ValueError), match=r"^(b|target) "):
            call(measure, A, b)
    call(measure, torch.tensor(A), torch.tensor(B))
    for b in torch.tensor(B).to_sparse(), torch.tensor(B, device="meta"), B:
        with pytest.raises((TypeError, ValueError), match=r"^(b|target) "):
            call(measure, torch.tensor(A), b)


def test_a_repeated_gradient_call_stays_outside_autograd():
    with torch.inference_mode():
        target = torch.tensor(B)
    measure, pred = make_measure(), torch.tensor(A, requires_grad=True)
    first, second = (measure.gradient(pred, target) for _ in range(2))
    assert torch.equal(first, second)
    assert not second.requires_grad


def test_convert_plans_only_what_convert_accepts():
    rotated = np.hstack([A, A[:, :1]])
    ik.bounding_box(rotated, "cxcywh_rad_cw", "xyxy")
    with pytest.raises(ValueError, match="cannot hold"):
        ik.convert(rotated, "cxcywh_rad_cw", "xyxy")
    for _ in range(2):
        assert_array_equal(ik.convert(A, "xyxy", "xywh")[:, 2:], A[:, 2:] - A[:, :2])


@settings(max_examples=60)
@given(st.integers(0, 1100), st.integers(0, 2**32), st.sampled_from([1, 3]), st.integers(0, 400))
def test_small_nms_matches_torchvision(count, seed, group_count, max_keep):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 100, (count, 2))
    boxes = torch.tensor(np.hstack([corners, corners + rng.uniform(5, 30, (count, 2))]))
    scores = torch.tensor(rng.integers(-9, 40, count) / 8)  # with many ties
    groups = torch.tensor(rng.integers(group_count, size=count))
    shifted = boxes + 1024 * groups[:, None]
    boxes[::50, 1], scores[7::50] = torch.nan, torch.nan
    valid = (boxes.isfinite().all(1) & (scores >= -1)).nonzero()[:, 0]
    expected = valid[torchvision.ops.nms(shifted[valid], scores[valid], 0.4)][:max_keep]
    actual = ik.nms(boxes, scores, 0.4, groups=groups, min_score=-1, max_keep=max_keep)
    assert actual.tolist() == expected.tolist()


def test_pairwise_writes_into_out():
    expected = ik.giou.pairwise(A, B[:5])
    for out in np.empty((37, 5), np.float32), np.empty((5, 74), np.float32).T[::2]:
        assert ik.giou.pairwise(A, B[:5], out=out) is out
        assert_array_equal(out, expected)
    aliased = A.copy()
    assert_array_equal(ik.giou.pairwise(aliased, B[:4], out=aliased), expected[:, :4])


@pytest.mark.parametrize(
    "out", [np.empty((37, 37)), np.empty((37, 36), "f4"), np.broadcast_to(A[0, 0], (37, 37)), []]
)
def test_pairwise_refuses_a_wrong_out(out):
    with pytest.raises((TypeError, ValueError), match="out must be"):
        ik.giou.pairwise(A, B, out=out)


@pytest.mark.parametrize("column_count", [3, 7])
def test_many_short_rows(column_count):
    """These use narrower vectors."""
    a, b = np.resize(A, (9000, 5, 4)), np.resize(B, (9000, column_count, 4))
    expected = ik.iou(*[x.reshape(-1, 4) for x in np.broadcast_arrays(a[:, :, None], b[:, None])])
    assert_array_equal(ik.iou.pairwise(a, b).ravel(), expected)


@pytest.mark.parametrize("as_array", [np.asarray, torch.from_numpy])
def test_a_planned_best_equals_the_search(as_array, monkeypatch):
    measure, b_with_nan = make_measure(), np.concatenate([B[:1] * np.nan, B])
    for a, b in [(A, B), (A[None], B[None]), (A, b_with_nan), (A, B[:0]), (A, B[[0, 0]])] * 2:
        actual = measure.best(as_array(a), as_array(b))
        for x, expected in zip(actual, measure.topk(a, b, 1), strict=True):
            assert_array_equal(x, expected[..., 0], strict=True)
    monkeypatch.delattr(validation, "validate_shapes")
    assert_array_equal(measure.best(as_array(B), as_array(B))[1], np.arange(len(B)))
