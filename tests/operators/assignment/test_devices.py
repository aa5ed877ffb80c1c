"""Assignment on CUDA without synchronization, and under `torch.compile`."""

import pytest
import torch

import ioukit as ik
from tests.support.assignment import make_shapes


def make_inputs(device):
    generator = torch.Generator().manual_seed(0)
    pred, target = (torch.tensor(make_shapes((2, count), 0)) for count in (200, 6))
    scores, points = (
        torch.rand(2, 200, 3, generator=generator),
        (pred[0, :, :2] + pred[0, :, 2:]) / 2,
    )
    labels = torch.randint(3, (2, 6), generator=generator)
    return [x.to(device) for x in (pred, scores, points, target, labels, labels > 0)]


def assign_anchors(pred, scores, points, target, labels, valid):
    return (
        *ik.assign_task_aligned(pred, scores, points, target, labels, valid=valid),
        *ik.iou.topk(pred, target, 2, valid=valid),
        ik.contains_points(target, points),
    )


def match_queries(pred, scores, points, target, labels, valid):
    return (ik.match_hungarian(pred, target, logits=scores, labels=labels, valid=valid),)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("function", [assign_anchors, match_queries])
def test_cuda_calls_do_not_synchronize(function):
    inputs = make_inputs("cuda")
    function(*inputs)  # compiles
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = function(*inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(actual, function(*make_inputs("cpu")), check_device=False)


def associate_boxes(pred, scores, points, target, labels, valid):
    return ik.match_boxes(pred[0], target[0], 0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "fullgraph"),
    [(assign_anchors, True), (match_queries, False), (associate_boxes, False)],
)
def test_torch_compile(function, fullgraph):
    inputs = make_inputs("cpu")
    compiled = torch.compile(function, backend="eager", fullgraph=fullgraph)
    torch.testing.assert_close(compiled(*inputs), function(*inputs))


@pytest.mark.parametrize("backend", ["chunked"], indirect=True)
def test_labels_out_of_range_are_padding_where_a_check_would_synchronize(backend):
    pred, scores, points, target, labels, valid = make_inputs("cpu")
    inputs = pred, scores, points, target
    torch.testing.assert_close(
        match_queries(*inputs, labels.where(valid, 3), None), match_queries(*inputs, labels, valid)
    )
