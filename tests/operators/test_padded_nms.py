import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision import ops

import ioukit as ik
from tests.support.batches import (
    add_degenerate_values,
    assert_outputs_equal,
    make_batch,
    suppress_directly,
)
from tests.support.searches import closeness, on_search_backends


def run_on_backend(backend, shapes, scores, *arguments, **options):
    arrays = [backend.make_array(x, x.dtype.name) for x in (shapes, scores)]
    return list(map(backend.to_numpy, ik.padded_nms(*arrays, *arguments, **options)))


@on_search_backends
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"min_score": 0.5, "max_keep": 7},
        {"class_agnostic": True},
        {"multi_label": True, "min_score": 0.5},
        {"multi_label": True, "class_agnostic": True, "min_score": 0.75},
    ],
    ids=str,
)
def test_matches_the_definition(backend, options):
    boxes, scores = add_degenerate_values(*make_batch(2, 100, 0))
    actual = run_on_backend(backend, boxes, scores, 0.3, **options)
    assert_outputs_equal(actual, suppress_directly(boxes, scores, 0.3, **options))


@pytest.mark.slow
@on_search_backends
@pytest.mark.parametrize(
    ("fmt", "measure", "threshold"),
    [
        ("cxcywh_rad_cw", ik.iou, 0.3),
        ("xyxy", ik.diou.using(beta=0.6), -0.3),
        ("xyxy", ik.iof, 0.5),
        ("xyxy", closeness, 0.1),
        ("polygon", ik.iou, 0.3),
    ],
    ids=["rotated", "parameter", "asymmetric", "custom", "polygon"],
)
def test_other_measures_and_shapes(backend, fmt, measure, threshold):
    shapes, scores = make_batch(1, 70, 1, fmt)
    options = {"measure": measure, "fmt": fmt, "max_keep": 60}
    actual = run_on_backend(backend, shapes, scores, threshold, **options)
    assert_outputs_equal(actual, suppress_directly(shapes, scores, threshold, **options))


@pytest.mark.parametrize(
    "backend", ["fused", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True
)
@pytest.mark.parametrize("max_keep", [20, 3000])
def test_transposed_output_matches_torchvision(backend, max_keep):
    boxes, scores = make_batch(3, 3000, 2)
    scores = np.random.default_rng(0).permutation(scores.size).reshape(scores.shape) / scores.size
    output = backend.make_array(np.concatenate([boxes, scores], 2), "float32").mT.contiguous()
    result = ik.padded_nms(output[:, :4].mT, output[:, 4:].mT, min_score=0.2, max_keep=max_keep)
    for image, rows in enumerate(output.mT.cpu()):
        values, labels = rows[:, 4:].max(1)
        kept = ops.batched_nms(rows[:, :4].double(), values.double(), labels, 0.5)
        kept = kept[values[kept] >= 0.2][:max_keep]
        assert result.counts[image] == len(kept)
        actual = [backend.to_numpy(x[image, : len(kept)]) for x in result[:3]]
        assert_outputs_equal(actual, [x.numpy() for x in (kept, labels[kept], values[kept])])


@pytest.mark.parametrize("class_count", [3, 9])
@pytest.mark.parametrize("layout", ["transposed", "sliced", "reversed"])
def test_any_strides(layout, class_count):
    boxes, scores = add_degenerate_values(*make_batch(2, 100, 0))
    scores = np.concatenate([make_batch(2, 100, 1, class_count=class_count - 3)[1], scores], 2)
    view = {
        "transposed": scores.mT.copy().mT,
        "sliced": np.concatenate([boxes, scores], 2)[..., 4:],
        "reversed": scores[:, ::-1].copy()[:, ::-1],
    }[layout]
    assert_outputs_equal(ik.padded_nms(boxes, view), suppress_directly(boxes, scores))


@settings(max_examples=40)
@given(st.integers(0, 999), st.integers(0, 12), st.integers(0, 9), st.booleans(), st.booleans())
def test_small_batches(seed, box_count, max_keep, multi_label, class_agnostic):
    boxes, scores = make_batch(2, box_count, seed)
    options = {"max_keep": max_keep, "multi_label": multi_label, "class_agnostic": class_agnostic}
    actual = ik.padded_nms(boxes, scores, min_score=0.25, **options)
    assert_outputs_equal(actual, suppress_directly(boxes, scores, min_score=0.25, **options))


@on_search_backends
@pytest.mark.parametrize("shape", [(0, 5), (2, 0)])
def test_empty_batches(backend, shape):
    boxes, scores = np.zeros((*shape, 4), np.float32), np.zeros((*shape, 3), np.float32)
    actual = run_on_backend(backend, boxes, scores, max_keep=2)
    assert_outputs_equal(actual, suppress_directly(boxes, scores, max_keep=2))


@on_search_backends
def test_one_class_with_scores_of_another_dtype(backend):
    boxes, scores = make_batch(2, 20, 3, class_count=1)
    scores = scores + np.linspace(0, 1e-12, 20)[:, None]
    actual = run_on_backend(backend, boxes, scores[..., 0])
    assert_outputs_equal(actual, suppress_directly(boxes, scores))


def test_transposed_scores_are_not_copied():
    output = torch.rand(2, 84, 2000, requires_grad=True)
    arguments = output[:, :4].mT, output[:, 4:].mT
    ik.padded_nms(*arguments, min_score=0.9999)
    tracemalloc.start()
    try:
        result = ik.padded_nms(*arguments, min_score=0.9999)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < arguments[1][0].nbytes / 2
    assert not result.scores.requires_grad


def test_result_pickles_under_its_public_name():
    result = ik.padded_nms(*make_batch(1, 5, 0))
    assert b"_operators" not in pickle.dumps(result)
    assert_outputs_equal(pickle.loads(pickle.dumps(result)), result)


@pytest.mark.parametrize(
    ("box_shape", "score_shape", "options", "error", "message"),
    [
        ((5, 4), (5, 3), {}, ValueError, r"boxes must have shape \(B, N, 4\).*boxes\[None\]"),
        ((2, 5, 4), (2, 3, 5), {}, ValueError, r"\(2, 5, C\).*got \(2, 3, 5\).*scores\.mT"),
        ((2, 5, 4), (2,), {}, ValueError, "scores must have shape"),
        ((2, 5, 4), (2, 5, 0), {}, ValueError, "at least one class"),
        ((2, 5, 4), (2, 5), {"max_keep": None}, TypeError, "max_keep must be an integer"),
        ((2, 5, 4), (2, 5), {"max_keep": -1}, ValueError, "max_keep must be at least 0"),
        ((2, 5, 4), (2, 5), {"fmt": "ltrb"}, ValueError, "ltrb"),
    ],
)
def test_invalid_arguments_raise(box_shape, score_shape, options, error, message):
    with pytest.raises(error, match=message):
        ik.padded_nms(np.zeros(box_shape), np.zeros(score_shape), **options)


@pytest.mark.slow
def test_compiles_and_exports_as_one_operator():
    class Head(torch.nn.Module):
        def forward(self, boxes, scores):
            return ik.padded_nms(boxes, scores, min_score=0.5, max_keep=9, multi_label=True)

    sizes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    example = tuple(map(torch.tensor, make_batch(2, 10, 0)))
    program = torch.export.export(Head(), example, dynamic_shapes=(sizes, sizes))
    compiled = torch.compile(Head(), fullgraph=True, dynamic=True, backend="aot_eager")
    batch = make_batch(3, 40, 4)
    expected = suppress_directly(*batch, min_score=0.5, max_keep=9, multi_label=True)
    for function in program.module(), compiled:
        assert_outputs_equal([x.numpy() for x in function(*map(torch.tensor, batch))], expected)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("fmt", ["xyxy", "cxcywh_rad_cw"])
@pytest.mark.parametrize("multi_label", [False, True])
def test_cuda_graph_replays_on_new_inputs(fmt, multi_label):
    """Capture fails on any synchronization."""
    options = {"fmt": fmt, "multi_label": multi_label, "min_score": 0.75, "max_keep": 100}
    inputs = [torch.tensor(x, device="cuda") for x in make_batch(3, 500, 0, fmt)]
    ik.padded_nms(*inputs, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = ik.padded_nms(*inputs, **options)
    for seed in 10, 20:
        batch = make_batch(3, 500, seed, fmt)
        for target, values in zip(inputs, batch, strict=True):
            target.copy_(torch.tensor(values))
        graph.replay()
        expected = suppress_directly(*batch, **options)
        assert_outputs_equal([x.cpu().numpy() for x in result], expected)
