"""NMS, Soft-NMS and `.pairs` on a device, across the boundaries of rounds and launches."""

from unittest import mock

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import ioukit as ik
from ioukit._backends.torch import backend, device_plans
from ioukit._measure import get_formula
from ioukit._measure.programs import get_pair_program
from tests.support.dependencies import import_triton
from tests.support.triton_marks import needs_cuda, on_triton

import_triton()


def make_detections(count, extent):
    """Boxes, scores with ties, and groups. One box and one score are NaN."""
    rng = np.random.default_rng(count)
    corners = rng.uniform(0, extent, (count, 2))
    boxes = np.hstack([corners, corners + rng.uniform(10, 30, (count, 2))]).astype("f4")
    scores = rng.integers(1, count // 2, count).astype("f4") / count
    boxes[3, 1] = scores[5] = np.nan
    return boxes, scores, rng.integers(0, 3, count)


def move_to(device, *arrays):
    return [torch.tensor(x, device=device) for x in arrays]


@on_triton
@pytest.mark.parametrize("is_planned", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_nms_over_several_rounds(torch_backend, is_planned, force_path):
    force_path(small_blocks=True, call_plans=is_planned)
    boxes, scores, groups = make_detections(150, 25)
    tensors = move_to(torch_backend.device, boxes, scores, groups)
    if is_planned:
        program = get_pair_program(get_formula(ik.iou).key, "xyxy")
        plan = device_plans.make_plan("nms", program, tensors, ())
        actual = plan((0.15, 0.03, 999), *tensors)
    else:
        actual = ik.nms(*tensors[:2], 0.15, groups=tensors[2], min_score=0.03)
    expected = ik.nms(boxes, scores, 0.15, groups=groups, min_score=0.03)
    assert_array_equal(torch_backend.to_numpy(actual), expected)


@on_triton
@pytest.mark.parametrize("max_keep", [pytest.param(None, marks=pytest.mark.slow), 3])
def test_soft_nms_over_several_launches(torch_backend, max_keep, force_path):
    force_path(small_blocks=True)
    boxes, scores, groups = make_detections(16, 15)
    tensors = move_to(torch_backend.device, boxes, scores, groups)
    options = {"decay": "linear", "min_score": 0.1, "max_keep": max_keep}
    actual = ik.soft_nms(*tensors[:2], groups=tensors[2], **options)
    for x, y in zip(actual, ik.soft_nms(boxes, scores, groups=groups, **options), strict=True):
        assert_array_equal(torch_backend.to_numpy(x), y)


@pytest.mark.parametrize(
    "torch_backend", ["chunked", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True
)
@pytest.mark.parametrize(("extent", "is_on_device"), [(5000, False), (50, True)])
def test_only_large_sparse_scenes_are_searched_on_the_host(
    torch_backend, extent, is_on_device, monkeypatch, force_path
):
    force_path(small_blocks=True)
    compute_block = mock.Mock(wraps=backend.SEARCHER.compute_block)
    monkeypatch.setattr(backend.SEARCHER, "compute_block", compute_block)
    boxes = make_detections(300, extent)[0]
    actual = ik.iou.pairs(*move_to(torch_backend.device, boxes, boxes))
    assert compute_block.called == is_on_device
    for x, y in zip(actual, ik.iou.pairs(boxes, boxes), strict=True):
        assert_array_equal(torch_backend.to_numpy(x), y)


@pytest.mark.cuda
@needs_cuda
@pytest.mark.parametrize("count", [1023, 1025, 8000, 40_000])
@pytest.mark.parametrize("has_groups", [False, True])
@pytest.mark.parametrize("max_keep", [None, 100])
def test_large_scenes_match_the_cpu(count, has_groups, max_keep):
    arrays = make_detections(count, 4 * count**0.5)
    boxes, scores, groups = move_to("cuda", *arrays)
    on_device = {"groups": groups if has_groups else None, "max_keep": max_keep}
    on_host = {"groups": arrays[2] if has_groups else None, "max_keep": max_keep}
    for _ in range(3):  # a race would not give the same result each time
        actual = ik.nms(boxes, scores, 0.3, **on_device)
        assert_array_equal(actual.cpu(), ik.nms(*arrays[:2], 0.3, **on_host))
    indices, decayed = ik.soft_nms(boxes, scores, **on_device)
    expected_indices, expected_scores = ik.soft_nms(*arrays[:2], **on_host)
    assert_array_equal(indices.cpu(), expected_indices)
    assert_allclose(decayed.cpu(), expected_scores, rtol=1e-6)
