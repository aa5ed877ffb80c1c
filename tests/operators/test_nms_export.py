"""ONNX export of NMS. Each graph runs in ONNX Runtime, on inputs other than the traced ones."""

import io
import warnings
from functools import partial

import numpy as np
import onnx
import pytest
import torch

import ioukit as ik
from ioukit.compat import torchvision as ops
from tests.support.batches import (
    add_degenerate_values,
    assert_outputs_equal,
    make_batch,
    suppress_directly,
)
from tests.support.dependencies import import_onnxruntime

onnxruntime = import_onnxruntime()

on_both_exporters = pytest.mark.parametrize(
    "dynamo", [pytest.param(True, marks=pytest.mark.slow), False], ids=["dynamo", "torchscript"]
)


class Head(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, boxes, scores):
        return self.function(boxes, scores)


def export(function, example, dynamo):
    """Return the graph's operator types, and a function that runs it. B and N are dynamic."""
    module, example = Head(function).eval(), tuple(map(torch.tensor, example))
    if dynamo:
        sizes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
        program = torch.onnx.export(module, example, dynamic_shapes=(sizes, sizes), verbose=False)
        model = program.model_proto
    else:
        stream, names = io.BytesIO(), ["boxes", "scores"]
        axes = {name: {0: "B", 1: "N"} for name in names}
        with warnings.catch_warnings():  # it is deprecated, and warns about each check of a shape
            warnings.simplefilter("ignore", DeprecationWarning)
            warnings.simplefilter("ignore", torch.jit.TracerWarning)
            torch.onnx.export(
                module, example, stream, dynamo=False, input_names=names, dynamic_axes=axes
            )
        model = onnx.load_from_string(stream.getvalue())
    onnx.checker.check_model(model)
    assert {node.domain for node in model.graph.node} == {""}
    session = onnxruntime.InferenceSession(model.SerializeToString())

    def run_session(boxes, scores):
        return session.run(None, {"boxes": boxes, "scores": scores})

    return {node.op_type for node in model.graph.node}, run_session


def generate_batches():
    boxes, scores = make_batch(3, 60, 5)
    yield add_degenerate_values(boxes, scores)
    yield boxes, scores * np.float32([0, 1, 0])[:, None, None]
    yield boxes[:1], 0 * scores[:1]
    yield boxes[:1, :1], scores[:1, :1]
    yield boxes[:, :0], scores[:, :0]


def run_single_image_calls(boxes, scores):
    boxes, scores, labels = boxes[0], scores[0, :, 0], scores[0, :, 1]
    classes = (labels > 0.5).long() * 2**40 - 1
    return (
        ik.nms(boxes, scores, 0.3),
        ik.nms(boxes, scores, 0.1, groups=labels, min_score=0.5, max_keep=12),
        ik.nms(boxes, scores, 0.7, fmt="cxcywh"),
        ops.nms(boxes, scores, 1.5),
        boxes[ops.batched_nms(boxes, scores, classes, 0.0)],
    )


@on_both_exporters
def test_nms_exports_as_non_max_suppression(dynamo):
    op_types, run_session = export(run_single_image_calls, make_batch(2, 20, 0), dynamo)
    assert "NonMaxSuppression" in op_types
    for batch in generate_batches():
        expected = run_single_image_calls(*map(torch.tensor, batch))
        assert_outputs_equal(run_session(*batch), [x.numpy() for x in expected])


def run_variants(suppress, variants, boxes, scores):
    return tuple(x for options in variants for x in suppress(boxes, scores, **options))


@on_both_exporters
def test_padded_nms_exports_as_non_max_suppression(dynamo):
    variants = [
        {"threshold": 0.3},
        {"min_score": 0.5, "max_keep": 9, "class_agnostic": True},
        {"min_score": 0.5, "max_keep": 50, "multi_label": True},
        {"min_score": 0.25, "multi_label": True, "class_agnostic": True},
    ]
    function = partial(run_variants, ik.padded_nms, variants)
    op_types, run_session = export(function, make_batch(2, 20, 0), dynamo)
    assert "NonMaxSuppression" in op_types
    assert "Loop" not in op_types
    for batch in generate_batches():
        assert_outputs_equal(run_session(*batch), run_variants(suppress_directly, variants, *batch))


@pytest.mark.slow
def test_other_measures_export_as_a_loop():
    variants = [
        {"measure": ik.iof, "max_keep": 40, "class_agnostic": True},
        {"threshold": -0.1, "min_score": 0.5, "max_keep": 9, "multi_label": True},
    ]
    function = partial(run_variants, ik.padded_nms, variants)
    op_types, run_session = export(function, make_batch(2, 20, 0), True)
    assert "Loop" in op_types
    assert "NonMaxSuppression" not in op_types
    for batch in generate_batches():
        assert_outputs_equal(run_session(*batch), run_variants(suppress_directly, variants, *batch))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:overflow encountered in cast")  # a constant of the gradient
def test_float64_limits_are_not_rounded():
    """In float32, 0.7 rounds down and 0.1 rounds up."""
    function = partial(ik.padded_nms, threshold=0.7, min_score=0.1, max_keep=3)
    example = [x.astype(float) for x in make_batch(2, 20, 0, class_count=1)]
    _, run_session = export(function, example, True)
    boxes, scores = np.array([[[0.0, 0, 10, 10], [0, 0, 10, 7]]]), np.array([[[0.9], [0.1]]])
    assert run_session(boxes, scores)[0].tolist() == [[0, 1, -1]]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
def test_a_float64_arctangent_runs():
    options = {"threshold": 0.1, "measure": ik.ciou}
    example, batch = ([x.astype(float) for x in make_batch(2, n, n)] for n in (20, 60))
    _, run_session = export(partial(ik.padded_nms, **options), example, True)
    assert_outputs_equal(run_session(*batch), suppress_directly(*batch, **options))


@pytest.mark.slow
def test_rotated_boxes_export_as_a_loop():
    fmt = "cxcywh_rad_cw"
    options = {"threshold": 0.3, "min_score": 0.5, "fmt": fmt}
    _, run_session = export(partial(ik.padded_nms, **options), make_batch(2, 20, 0, fmt), True)
    boxes, scores = make_batch(3, 80, 7, fmt)
    boxes[0, 0, 4], boxes[1, 1, 2] = np.nan, -5
    assert_outputs_equal(run_session(boxes, scores), suppress_directly(boxes, scores, **options))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (partial(ik.nms, measure=ik.diou), "ik.nms with measure=diou"),
        (partial(ik.nms, threshold=-1), "ik.nms with threshold=-1.0"),
        (lambda b, s: ik.nms(b[:, :2], s, fmt="interval"), "ik.nms with fmt='interval'"),
        (lambda b, s: ik.nms(b.double(), s), "ik.nms with float64 or integer boxes"),
        (lambda b, s: ik.nms(b[:, None] > 9, s, fmt="mask"), "ik.nms on masks"),
        (ik.soft_nms, "soft_nms"),
        (ik.cluster_nms, "cluster_nms"),
        (ik.merge_boxes, "merge_boxes"),
        (lambda b, s: ik.fuse_boxes([b], [s]), "fuse_boxes"),
    ],
)
def test_other_calls_name_what_exports(function, message):
    with pytest.raises(NotImplementedError, match=f"{message} has no ONNX form. ik.padded_nms"):
        export(lambda b, s: function(b[0], s[0, :, 0]), make_batch(2, 20, 0), False)


def test_a_loop_needs_the_dynamo_exporter():
    with pytest.raises(NotImplementedError, match="dynamo=True"):
        export(partial(ik.padded_nms, measure=ik.diou), make_batch(2, 20, 0), False)


@pytest.mark.slow
def test_the_dynamo_exporter_reports_the_same_errors():
    example = make_batch(2, 20, 0)
    with pytest.raises(torch.onnx.OnnxExporterError, match="measure=diou has no ONNX form"):
        export(lambda b, s: ik.nms(b[0], s[0, :, 0], measure="diou"), example, True)
    program = torch.export.export(Head(ik.padded_nms), tuple(map(torch.tensor, example)))
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"pass the nn\.Module itself"):
        torch.onnx.export(program, verbose=False)
