"""`.topk`, and `.best` on padded batches, against a stable sort of the whole matrix."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import ioukit as ik
from tests.support.assignment import make_shapes, parametrize_backends, run_on_backend


def check_selection(backend, a, b, k, valid, fmt="xyxy"):
    matrix = np.fmax(ik.iou.pairwise(a, b, fmt=fmt), -np.inf)
    matrix = np.where(valid[..., None, :], matrix, -np.inf)
    matrix = np.concatenate([matrix, np.full((*matrix.shape[:-1], k), -np.inf)], -1)
    order = np.argsort(-matrix, stable=True)[..., :k]
    values = np.take_along_axis(matrix, order, -1)
    indices = np.where(values > -np.inf, order, -1)
    actual = run_on_backend(backend, ik.iou.topk, a, b, k, valid=valid, fmt=fmt)
    assert_allclose(actual[0], values, atol=1e-6)
    assert_array_equal(actual[1], indices, strict=True)
    actual = run_on_backend(backend, ik.iou.best, a, b, valid=valid, fmt=fmt)
    assert_allclose(actual[0], values[..., 0], atol=1e-6)
    assert_array_equal(actual[1], indices[..., 0], strict=True)


@parametrize_backends("numpy", "fused", "chunked", "interpreted")
def test_padding_nan_and_ties(backend):
    a, b = make_shapes((2,), 0), make_shapes((3, 40), 0)
    valid = np.random.default_rng(0).uniform(size=(3, 40)) < [[0.9], [0.1], [0]]
    b[:, 1], b[:, 2:4], b[:, 35] = np.nan, a[0], a[0]
    check_selection(backend, a, b, 7, valid)
    check_selection(backend, a, b[:, :0], 2, valid[:, :0])
    check_selection(backend, a[:0], b, 2, valid)


@pytest.mark.parametrize(
    "backend", ["numpy", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True
)
@pytest.mark.parametrize("settings", [{}, {"small_blocks": True}, {"spatial_index": True}], ids=str)
@pytest.mark.parametrize(
    ("row_count", "column_count", "k"), [(8, 300, 3), (8, 300, 400), (70, 40, 1), (4, 2, 2)]
)
def test_blocks_and_broadcast_batches(backend, settings, row_count, column_count, k, force_path):
    force_path(**settings)
    a, b = make_shapes((3, 1, row_count), 0), make_shapes((3, column_count), 1)
    check_selection(backend, a, b, k, np.arange(column_count) % 5 > 0)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["numpy", "chunked"], indirect=True)
def test_polygons_equal_the_sorted_matrix(backend):
    a, b = make_shapes((2, 2, 9), 0, "polygon")
    check_selection(backend, a, b, 3, np.arange(9) > 1, "polygon")


def test_gradients_flow_through_the_selected_pairs_only():
    a, b = (torch.tensor(make_shapes((2, n), n)) for n in (3, 4))
    valid = torch.tensor([[True, True, False, True], [False, True, False, False]])
    padded = b.where(valid[..., None], torch.nan).requires_grad_()
    values = ik.giou.topk(a.requires_grad_(), padded, 2, valid=valid)[0]
    matrix = ik.giou.pairwise(a, b.requires_grad_()).where(valid[:, None], -torch.inf)
    expected = matrix.topk(2).values
    torch.testing.assert_close(values, expected)
    torch.testing.assert_close(
        torch.autograd.grad(values[values.isfinite()].sum(), (a, padded)),
        torch.autograd.grad(expected[expected.isfinite()].sum(), (a, b)),
    )


def test_invalid_arguments_raise():
    boxes = np.ones((3, 4))
    assert ik.iou.topk(boxes, boxes, 0)[1].shape == (3, 0)
    with pytest.raises(ValueError, match="k must be at least 0"):
        ik.iou.topk(boxes, boxes, -1)
    with pytest.raises(ValueError, match=r"valid must have shape \(..., 3\), .* in b; got \(2,\)"):
        ik.iou.best(boxes, boxes, valid=[True, False])
    with pytest.raises(ValueError, match=r"only a loss: .* as \.topk needs"):
        ik.focal_eiou.topk(boxes, boxes, 1)
