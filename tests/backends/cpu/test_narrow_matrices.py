"""Many matrices with few columns, against the elementwise loop, which must give the same bits."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ioukit as ik
from tests.support.box_oracle import make_random_boxes
from tests.support.slow_parameters import mark_slow_except

SIZES = [(1003, 5, 4), (2050, 2, 1), (17, 250, 7), (343, 12, 12), (3, 4099, 3), (4099, 5)]
DEGENERATE_BOXES = [[0, 0, 0, 0], [5, 5, 1, 1], [np.nan, 0, 1, 1], [0, 0, 1e15, 1e15]]


def make_inputs(size, dtype):
    *batch, row_count, column_count = size
    a, b = (make_random_boxes((*batch, n), n).astype(dtype) for n in (row_count, column_count))
    a.reshape(-1, 4)[[0, 100, 2000, -1]] = DEGENERATE_BOXES
    return a, b


def assert_matrix_equals_elementwise(a, b):
    expected = ik.giou(
        np.broadcast_to(a[..., None, :], (*a.shape[:-1], *b.shape[-2:])).copy(), b[..., None, :, :]
    )
    assert_array_equal(ik.giou.pairwise(a, b), expected, strict=True)


@pytest.mark.parametrize("dtype", mark_slow_except(["float32", "float64"], "float32"))
@pytest.mark.parametrize("small_tasks", [False, True])
@pytest.mark.parametrize("size", SIZES, ids=str)
def test_matrices_equal_the_elementwise_values(size, small_tasks, dtype, force_path):
    force_path(call_plans=False, small_tasks=small_tasks)
    a, b = make_inputs(size, dtype)
    assert_matrix_equals_elementwise(a, b)
    b.reshape(-1, 4)[[1, -1]] = DEGENERATE_BOXES[:2]
    assert_matrix_equals_elementwise(a, b)


def test_strided_inputs(force_path):
    force_path(call_plans=False)
    a, b = make_inputs((2100, 5, 4), "float32")
    assert_matrix_equals_elementwise(a[::-2, ::-1], b[::2, 1:])
    assert_matrix_equals_elementwise(a, np.broadcast_to(b[0], b.shape))
    assert_matrix_equals_elementwise(np.asfortranarray(a), b)


@pytest.mark.slow
def test_a_result_narrower_than_the_working_dtype():
    import torch

    a, b = (torch.tensor(make_random_boxes((1003, n), n)).long() for n in (5, 6))
    expected = ik.giou(a[:, :, None].double(), b[:, None].double()).float()
    assert torch.equal(ik.giou.pairwise(a, b), expected)
