"""Edits that an Ultralytics release might make. test_ultralytics.py runs this."""

import pickle

import pytest
import torch
from ultralytics.models.yolo.detect import DetectionPredictor, DetectionValidator
from ultralytics.utils import loss, nms, tal

import ioukit as ik
from ioukit.compat.ultralytics import set_assigner, set_loss, set_metric, set_nms
from tests.support.adapters import copy_and_adapt, edit_source, record_warnings
from tests.support.yolo_models import (
    build_task_model,
    build_with_fixed_output,
    compute_loss_terms,
    make_run_options,
    predict_boxes,
)

ASSIGNER, CRITERION = tal.TaskAlignedAssigner, loss.v8DetectionLoss
# The number of fallback warnings, and then the edits.
TRAINING_CHANGES = {
    "new assigner argument": (
        0,
        (CRITERION, "get_assigned_targets_and_loss", ("**assign_kwargs,\n", "power=2,\n")),
        (
            ASSIGNER,
            "forward",
            ("anc_strides, **extra", "anc_strides, power, **extra"),
            ("self.anc_strides =", "pd_scores = pd_scores**power; self.anc_strides ="),
        ),
    ),
    "new argument of the inner step": (
        1,
        (CRITERION, "get_assigned_targets_and_loss", ("**assign_kwargs,\n", "scale=0.5,\n")),
        (
            ASSIGNER,
            "pair_overlaps",
            ("pd_bboxes):", "pd_bboxes, scale):"),
            ("return self", "return scale * self"),
        ),
    ),
    "new attribute": (
        0,
        (ASSIGNER, "forward", ("self.anc_strides =", "self.margin = 4; self.anc_strides =")),
        (ASSIGNER, "select_candidates_in_gts", ("> eps", "> self.margin")),
    ),
    "changed overlap rule": (0, (ASSIGNER, "iou_calculation", ("clamp_(0)", "clamp_(0).sqrt()"))),
    "changed alignment": (1, (ASSIGNER, "get_box_metrics", ("(self.beta)", "(self.beta - 1)"))),
    "changed top-k": (
        1,
        (
            ASSIGNER,
            "select_topk_candidates",
            ("(metrics, ", "(metrics * torch.arange(80) ** 9.0, "),
        ),
    ),
    "changed conflict rule": (
        1,
        (ASSIGNER, "select_highest_overlaps", ("overlaps.max", "overlaps.cos().mul(mask_pos).max")),
    ),
    "new box loss argument": (
        0,
        (CRITERION, "get_assigned_targets_and_loss", ("imgsz,\n", "imgsz, 3,\n")),
        (
            loss.BboxLoss,
            "forward",
            ("    stride: torch", "    power,\n    stride: torch"),
            ("(1.0 - iou)", "(1.0 - iou) ** power"),
        ),
    ),
}


@pytest.mark.parametrize("change", TRAINING_CHANGES)
def test_training_follows_the_framework(change, monkeypatch):
    expected_warning_count, *edits = TRAINING_CHANGES[change]
    unchanged = compute_loss_terms(build_task_model("axis-aligned end-to-end"))
    for edit in edits:
        edit_source(monkeypatch, *edit)
    original = build_task_model("axis-aligned end-to-end")
    model = copy_and_adapt(copy_and_adapt(original, set_loss, "ciou"), set_assigner, "ciou")
    expected = compute_loss_terms(original)
    actual, messages = record_warnings(lambda: compute_loss_terms(model))
    assert not torch.equal(expected, unchanged)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)
    assert len(messages) == expected_warning_count
    set_assigner(model, "kld")  # the measure applies after a fallback too
    actual, _ = record_warnings(lambda: compute_loss_terms(model))
    assert not torch.allclose(actual, expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("variant", ["axis-aligned", "oriented end-to-end", "segment end-to-end"])
def test_check_passes_and_changes_no_random_state_or_running_mean(variant):
    modules = [ik.nn.WiseIoULoss(momentum=0.5) for _ in range(2)]
    original, model = (copy_and_adapt(build_task_model(variant), set_loss, x) for x in modules)
    set_assigner(model, "probiou" if variant.startswith("oriented") else "ciou")
    random_state = torch.get_rng_state()
    assert record_warnings(lambda: compute_loss_terms(model))[1] == []
    assert torch.equal(torch.get_rng_state(), random_state)
    record_warnings(lambda: compute_loss_terms(original))
    torch.testing.assert_close(modules[1].running_mean, modules[0].running_mean)


def test_stored_criterion_gets_new_attributes_and_keeps_its_schedule(monkeypatch):
    original = build_task_model("axis-aligned end-to-end")
    model = copy_and_adapt(original, set_assigner, "ciou")
    compute_loss_terms(model)
    model.criterion.o2m = 0.3
    stored = pickle.dumps(model)
    edit_source(monkeypatch, CRITERION, "__init__", ("self.hyp =", "self.gain = 3; self.hyp ="))
    edit_source(monkeypatch, CRITERION, "loss", ("loss * batch_size", "loss * self.gain**2"))
    edit_source(monkeypatch, ASSIGNER, "get_box_metrics", ("(self.beta)", "(self.beta - 1)"))
    original.criterion = original.init_criterion()
    original.criterion.o2m = 0.3
    with pytest.warns(UserWarning, match="gives other results"):  # no verdict was stored
        actual = compute_loss_terms(pickle.loads(stored))
    torch.testing.assert_close(actual, compute_loss_terms(original))


NMS_CHANGES = {
    "new argument": (
        (DetectionPredictor, "postprocess", ("host=host", "host=host, shift=3")),
        (
            nms,
            "non_max_suppression",
            ("    host: bool", "    shift=0,\n    host: bool"),
            ("xywh2xyxy(box)", "xywh2xyxy(box) + shift"),
        ),
    ),
    "new attribute": (
        (
            DetectionPredictor,
            "postprocess",
            ("max_det=self", "max_det=nms.HOST_NMS_MAX // 99 or self"),
        ),
    ),
    "changed rule": ((nms, "non_max_suppression", ("amax(1) >", "amin(1) >")),),
}


@pytest.mark.parametrize("change", NMS_CHANGES)
def test_nms_follows_the_framework(change, monkeypatch, tmp_path):
    original, model = (build_with_fixed_output("axis-aligned", tmp_path) for _ in range(2))
    unchanged = predict_boxes(original)
    for edit in NMS_CHANGES[change]:
        edit_source(monkeypatch, *edit)
    set_nms(model, "iou")
    expected = predict_boxes(original)
    assert not torch.equal(expected[0], unchanged[0])
    torch.testing.assert_close(predict_boxes(model), expected)


def test_metric_follows_a_new_argument_and_a_changed_rule(monkeypatch, tmp_path):
    options = make_run_options(tmp_path, "detect", ["0 .3 .3 .3 .3", "1 .35 .3 .3 .3"])
    original, model = (build_with_fixed_output("axis-aligned", tmp_path) for _ in range(2))
    unchanged = original.val(**options).results_dict
    edit = 'preds["bboxes"])', 'preds["bboxes"], eps=1e-9).sqrt()'
    edit_source(monkeypatch, DetectionValidator, "_process_batch", edit)
    set_metric(model, "iou")
    expected = original.val(**options).results_dict
    assert expected != pytest.approx(unchanged)
    assert model.val(**options).results_dict == pytest.approx(expected)
