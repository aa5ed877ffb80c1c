"""`set_loss` for FCOS and the R-CNN family, against torchvision's own functions."""

import pytest
import torch
from torchvision import ops
from torchvision.models import detection
from torchvision.models.detection import faster_rcnn, keypoint_rcnn, mask_rcnn

import ioukit as ik
from ioukit.compat.torchvision import set_loss
from tests.support.adapters import (
    assert_pickle_is_public,
    compute_loss_and_gradient,
    compute_relative_errors,
    copy_and_adapt,
    edit_source,
    make_boxes,
    make_copies,
    minimize_term,
)

IMAGES = list(torch.rand(3, 3, 64, 64, generator=torch.Generator().manual_seed(0)))
TARGETS = [
    {
        "boxes": make_boxes(count, seed=count),
        "labels": 1 + torch.arange(count) % 2,
        "masks": torch.ones(count, 64, 64, dtype=torch.uint8),
        "keypoints": torch.full((count, 2, 3), 20.0),
    }
    for count in (3, 0, 1)
]


def build_detector(name):
    torch.manual_seed(0)
    backbone = torch.nn.Conv2d(3, 32, 8, stride=8)
    backbone.out_channels = 32
    make_anchors, sizes = detection.anchor_utils.AnchorGenerator, {"min_size": 64, "max_size": 64}
    if name in ("FCOS", "RetinaNet"):
        anchors = make_anchors([(16,)], [(1,)])
        return getattr(detection, name)(backbone, 3, anchor_generator=anchors, **sizes)
    options = {
        "rpn_anchor_generator": make_anchors([(12, 24)], [(0.5, 1, 2)]),
        "box_head": faster_rcnn.TwoMLPHead(32 * 49, 8),
        "box_predictor": faster_rcnn.FastRCNNPredictor(8, 3),
        "box_batch_size_per_image": 32,
    }
    if name == "MaskRCNN":
        options["mask_head"] = torch.nn.Identity()
        options["mask_predictor"] = mask_rcnn.MaskRCNNPredictor(32, 4, 3)
    elif name == "KeypointRCNN":
        options["keypoint_head"] = torch.nn.Identity()
        options["keypoint_predictor"] = keypoint_rcnn.KeypointRCNNPredictor(32, 2)
    return getattr(detection, name)(backbone, **sizes, **options)


def compute_losses(model, targets=TARGETS):
    torch.manual_seed(1)  # R-CNNs sample proposals
    return model(IMAGES, targets)


def compute_box_loss(model, targets=TARGETS):
    losses = compute_losses(model, targets)
    return losses["loss_box_reg" if "loss_box_reg" in losses else "bbox_regression"]


@pytest.mark.parametrize("is_changed", [False, True])
def test_fcos_with_giou_matches_the_original(is_changed, monkeypatch):
    if is_changed:  # a new argument and another rule
        edit = "boxes_targets[foregroud_mask],\n", "boxes_targets[foregroud_mask] + 1, eps=0,\n"
        edit_source(monkeypatch, detection.fcos.FCOSHead, "compute_loss", edit)
    original = build_detector("FCOS")
    model = copy_and_adapt(original, set_loss, "giou")
    errors = compute_relative_errors(model, original, lambda m: sum(compute_losses(m).values()))
    assert max(errors) < 1e-5


@pytest.mark.parametrize("name", ["FasterRCNN", "MaskRCNN", "KeypointRCNN"])
def test_rcnn_box_loss_is_ten_times_that_of_the_decoded_boxes(name):
    original, calls = build_detector(name), {}
    model, heads = copy_and_adapt(original, set_loss, "diou"), original.roi_heads
    select_samples = heads.select_training_samples
    heads.select_training_samples = lambda *x: calls.setdefault("samples", select_samples(*x))
    heads.box_predictor.register_forward_hook(lambda *x: calls.update(offsets=x[2][1]))

    def compute_reference_loss(detector):
        if detector is model:
            return compute_box_loss(model)
        calls.clear()
        compute_losses(original)
        proposals, _, labels, encoded_targets = calls["samples"]
        labels = torch.cat(labels)
        pred = heads.box_coder.decode(calls["offsets"], proposals)[range(len(labels)), labels]
        target = heads.box_coder.decode(torch.cat(encoded_targets), proposals)[:, 0]
        losses = ops.distance_box_iou_loss(pred[labels > 0], target[labels > 0])
        return 10 * losses.sum() / len(labels)

    assert max(compute_relative_errors(model, original, compute_reference_loss)) < 1e-5
    calls.clear()
    actual, expected = (compute_losses(x) | {"loss_box_reg": 0} for x in (model, original))
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(model.eval()(IMAGES[:1]), original.eval()(IMAGES[:1]))


@pytest.mark.parametrize(
    ("name", "head_name", "method_name"),
    [("FCOS", "head", "compute_loss"), ("FasterRCNN", "roi_heads", "forward")],
)
def test_head_that_bypasses_the_hook_raises(name, head_name, method_name):
    model = build_detector(name)
    head = getattr(model, head_name)
    head.__class__ = type("CustomHead", (type(head),), {method_name: lambda *args: {}})
    set_loss(model, "eiou")
    with pytest.raises(RuntimeError, match=f"CustomHead.{method_name} does not call"):
        compute_losses(model)


@pytest.mark.parametrize(("name", "default"), [("RetinaNet", 1), ("FCOS", 1), ("FasterRCNN", 10)])
def test_weight_scales_the_loss(name, default):
    model = copy_and_adapt(build_detector(name), set_loss, "eiou")
    expected = 3 * compute_box_loss(model) / default
    set_loss(model, "eiou", weight=3)
    assert expected > 0
    torch.testing.assert_close(compute_box_loss(model), expected)
    for weight in 0, -1, float("nan"):
        with pytest.raises(ValueError, match="weight must be"):
            set_loss(model, "eiou", weight=weight)


@pytest.mark.parametrize("name", ["FCOS", "FasterRCNN"])
def test_copies_empty_targets_autocast_and_training(name):
    original = build_detector(name)
    model = copy_and_adapt(original, set_loss, ik.nn.WiseIoULoss(momentum=0.2))
    compute_box_loss(model)
    assert list(model.state_dict()) == list(original.state_dict())
    assert_pickle_is_public(model)
    model_copies, expected = make_copies(model), compute_box_loss(model)
    for model_copy in model_copies:
        torch.testing.assert_close(compute_box_loss(model_copy), expected)
    set_loss(model, "siou")
    assert compute_box_loss(model, [TARGETS[1]] * 3) == 0
    with torch.autocast("cpu"):
        loss, gradient = compute_loss_and_gradient(model, compute_box_loss)
    assert loss.dtype == torch.float32
    assert gradient.isfinite().all()
    first, *_, last = minimize_term(model, compute_box_loss, steps=8)
    assert last < 0.97 * first
