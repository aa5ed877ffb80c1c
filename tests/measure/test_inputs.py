"""Dtypes, memory layouts and broadcasting."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import ioukit as ik
from tests.support import box_oracle
from tests.support.box_oracle import make_random_boxes

A, B, IOU = [[10, 10, 110, 110]], [[60, 60, 120, 127]], 2500 / (10000 + 60 * 67 - 2500)


@pytest.mark.parametrize(
    ("first", "second", "result"),
    [
        ("float16", "float16", "float32"),
        ("float16", "float32", "float32"),
        ("float32", "float64", "float64"),
        ("float32", "int16", "float64"),
        (">f4", ">f4", "float32"),
        ("longdouble", "longdouble", "float64"),
        *[(name, name, "float64") for name in ("int8", "uint8", "int32", "int64", "uint64")],
    ],
)
def test_numpy_dtypes(first, second, result):
    actual = ik.iou(np.array(A, first), np.array(B, second))
    assert actual.dtype == result
    assert_allclose(actual, IOU, rtol=np.finfo(result).eps)


@pytest.mark.parametrize(
    ("first", "second", "result"),
    [
        ("float16", "float16", "float32"),
        ("bfloat16", "float32", "float32"),
        ("float32", "float64", "float64"),
        ("float16", "int64", "float32"),
        ("int32", "float64", "float64"),
        *[(name, name, "float32") for name in ("int8", "uint8", "uint16", "int64")],
    ],
)
def test_torch_dtypes(torch_backend, first, second, result):
    a, b = torch_backend.make_array(A, first), torch_backend.make_array(B, second)
    for actual in ik.iou(a, b), ik.iou.pairwise(a, b), 1 - ik.iou.loss(a, b):
        assert actual.dtype == getattr(torch, result)
        assert_allclose(actual.item(), IOU, rtol=4 * np.finfo(result).eps)


def test_integer_tensors_give_the_default_type():
    torch.set_default_dtype(torch.float64)
    try:
        assert ik.iou(torch.tensor(A), torch.tensor(B)).item() == IOU
    finally:
        torch.set_default_dtype(torch.float32)


def test_integers_are_exact_to_2_to_the_53(backend):
    a, b = np.array([[0, 0, 2, 2], [1, 0, 5, 2]]) + (2**53 - 5)
    assert_allclose(backend.run(ik.iou, a, b, "int64"), 0.2)


def test_half_precision_gradients_keep_the_input_type(backend):
    actual = backend.run(ik.giou.gradient, A, B, "float16")
    assert actual.dtype == np.float16
    assert_allclose(actual, ik.giou.gradient(A, B), rtol=1e-3)


def test_lists_give_numpy():
    assert isinstance(ik.iou(A, B), np.ndarray)
    assert isinstance(ik.iou(A[0], tuple(B[0])), np.float64)


def make_unaligned(x):
    records = np.zeros(len(x), [("label", "u1"), ("box", x.dtype, 4)])
    records["box"] = x
    return records["box"]


def make_read_only(x):
    return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)


LAYOUTS = {
    "columns of a wider array": lambda x: np.hstack([x, x])[:, 4:],
    "every other row": lambda x: np.repeat(x, 2, 0)[::2],
    "every other column": lambda x: np.repeat(x, 2, 1)[:, ::2],
    "transposed": np.asfortranarray,
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "expanded": lambda x: np.broadcast_to(x[0], x.shape),
    "read-only": make_read_only,
    "unaligned": make_unaligned,
}


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_numpy_layouts(layout, dtype):
    a, b = (LAYOUTS[layout](make_random_boxes(53, seed).astype(dtype)) for seed in (0, 1))
    contiguous = a.copy(), b.copy()
    for method in ik.ciou, ik.ciou.pairwise, ik.ciou.loss, ik.ciou.gradient:
        assert_array_equal(method(a, b), method(*contiguous))
    assert_array_equal((a, b), contiguous)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, 3:7],
        lambda x: x[::2, ::2],
        lambda x: x.T.contiguous().T[:, :4],
        lambda x: x[:1, :4].expand(21, 4),
        lambda x: torch.complex(x, -x).conj().imag[:, :4],
    ],
)
def test_tensor_layouts(torch_backend, view):
    base = torch_backend.make_array(
        np.random.default_rng(0).uniform(1, 2, (42, 8))
    ).requires_grad_()
    for method in ik.giou, ik.giou.pairwise, ik.giou.loss:
        results = []
        for prepare in (view, lambda x: view(x).clone(memory_format=torch.contiguous_format)):
            result = method(prepare(base), prepare(base.flip(0)), fmt="xywh")
            results.append((result, *torch.autograd.grad(result.sum(), base)))
        torch.testing.assert_close(*results)


def test_input_tensors_can_still_be_resized():
    boxes = torch.tensor(A, dtype=torch.float32)
    ik.iou(boxes, boxes)
    assert boxes.resize_(100, 4).shape == (100, 4)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
def test_every_length_near_the_vector_width(dtype):
    a, b = make_random_boxes(35, 0).astype(dtype), make_random_boxes(35, 1).astype(dtype)
    expected = box_oracle.compute_values("giou", a, b)
    for n in range(1, 36):
        assert_allclose(ik.giou(a[:n], b[:n]), expected[:n], atol=1e-6)
        assert_allclose(ik.giou.loss(a[:n], b[:n]), 1 - expected[:n].mean(), atol=1e-6)
        assert_allclose(ik.giou.pairwise(a[:n], b[:n]).diagonal(), expected[:n], atol=1e-6)


@pytest.mark.parametrize("parallel", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((), ()),
        ((19,), ()),
        ((1,), (19,)),
        ((1, 1), (1,)),
        ((3, 19), (19,)),
        ((3, 19), (3, 19)),
        ((19, 3), (19, 1)),
        ((5, 1), (1, 19)),
        ((1, 19), (5, 1)),
        ((2, 5, 1), (2, 1, 19)),
        ((2, 5, 1), (19,)),
        ((5, 1), (2, 1, 19)),
        ((2, 1, 3, 1, 5), (1, 4, 1, 2, 1)),
    ],
    ids=str,
)
def test_leading_axes_broadcast(first, second, parallel, force_path):
    force_path(small_tasks=parallel)
    a, b = (
        torch.tensor(make_random_boxes(np.prod(shape, dtype=int), seed).reshape(*shape, 4))
        for seed, shape in enumerate([first, second])
    )
    inputs = a.requires_grad_(), b.requires_grad_()
    broadcast = torch.broadcast_tensors(a, b)
    expected = ik.diou(*[x.reshape(-1, 4) for x in broadcast]).reshape(broadcast[0].shape[:-1])
    actual = ik.diou(a, b)
    assert actual.is_contiguous()
    assert torch.equal(actual, expected)
    flat = [x.detach().reshape(-1, 4) for x in broadcast]
    assert_allclose(actual.detach().ravel(), box_oracle.compute_values("diou", *flat), atol=1e-14)
    upstream = torch.rand_like(actual)
    gradients = [torch.autograd.grad(x, inputs, upstream) for x in (actual, expected)]
    torch.testing.assert_close(*gradients)


def test_pairwise_batch_axes_broadcast(backend):
    a, b = make_random_boxes((2, 1, 5), 0), make_random_boxes((3, 7), 1)
    actual = backend.run(ik.giou.pairwise, a, b)
    assert actual.shape == (2, 3, 5, 7)
    for i, j in np.ndindex(2, 3):
        assert_allclose(actual[i, j], ik.giou.pairwise(a[i, 0], b[j]), atol=1e-15)
