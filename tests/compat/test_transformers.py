"""`ioukit.compat.transformers` on small models built from their configs."""

import pytest
import torch
from scipy import optimize

import ioukit as ik
from ioukit.compat import _detr_matcher
from ioukit.compat.transformers import set_loss, set_matcher
from tests.support.adapters import (
    assert_pickle_is_public,
    compute_loss_and_gradient,
    copy_and_adapt,
    make_copies,
    minimize_term,
)
from tests.support.detr_models import IMAGES, LABELS, build_detr, run_forward

MAIN_MODELS = ["Detr", pytest.param("RTDetr", marks=pytest.mark.slow)]


def compute_total_loss(model):
    return run_forward(model).loss


@pytest.mark.parametrize(("name", "count"), [("Detr", 2), ("RTDetr", 5)])
def test_only_overlap_terms_change(name, count):
    before = run_forward(build_detr(name)).loss_dict
    after = run_forward(copy_and_adapt(build_detr(name), set_loss, "eiou")).loss_dict
    assert list(after) == list(before)
    changed_keys = [key for key in before if not torch.isclose(after[key], before[key])]
    assert changed_keys == [key for key in before if key.startswith("loss_giou")]
    assert len(changed_keys) == count
    torch.testing.assert_close(
        run_forward(build_detr(name)).loss_dict, before
    )  # other models are unchanged


@pytest.mark.parametrize("name", MAIN_MODELS)
def test_the_matcher_and_the_loss_take_the_prediction_first(name):
    model = build_detr(name)
    costs = ["class_cost", "bbox_cost"]
    for cost in costs if name == "Detr" else [f"matcher_{cost}" for cost in costs]:
        setattr(model.config, cost, 0 if name == "Detr" else 0.0)
    model.eval()
    set_loss(model, "piou")
    giou_matched_loss = run_forward(model).loss_dict["loss_giou"]
    set_matcher(model, "piou")
    output, losses = run_forward(model), []
    for pred, label in zip(output.pred_boxes.detach(), LABELS, strict=True):
        cost = 1 - ik.piou.pairwise(pred, label["boxes"], fmt="cxcywh")
        losses.append(cost[optimize.linear_sum_assignment(cost)])
    expected = torch.cat(losses).mean() * getattr(model.config, "weight_loss_giou", 1)
    torch.testing.assert_close(output.loss_dict["loss_giou"], expected)
    assert expected < giou_matched_loss - 1e-4


@pytest.mark.parametrize("name", MAIN_MODELS)
@pytest.mark.slow
def test_training_decreases_the_loss(name):
    model = copy_and_adapt(build_detr(name), set_loss, "eiou")
    for key, parameter in model.named_parameters():  # or else RT-DETR reselects its queries
        parameter.requires_grad_("bbox" in key and "enc" not in key)
    first, *_, last = minimize_term(
        model, lambda m: run_forward(m).loss_dict["loss_giou"], steps=15, rate=1e-2
    )
    assert last < 0.97 * first


@pytest.mark.parametrize("name", MAIN_MODELS)
def test_copies_empty_targets_and_autocast(name):
    model = copy_and_adapt(
        copy_and_adapt(build_detr(name), set_matcher, "piou"), set_loss, ik.nn.WiseIoULoss()
    )
    assert_pickle_is_public(model.loss_function)
    model_copies, expected = make_copies(model), compute_total_loss(model)
    for model_copy in model_copies:
        torch.testing.assert_close(compute_total_loss(model_copy), expected)
    assert run_forward(model, [LABELS[1]] * 3).loss_dict["loss_giou"] == 0
    with torch.autocast("cpu"):
        loss, gradient = compute_loss_and_gradient(model, compute_total_loss)
    assert loss.isfinite()
    assert gradient.isfinite().all()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Detr", {}),
        ("RTDetr", {"matcher_alpha": 0.4, "matcher_gamma": 1.5}),
        pytest.param("RTDetr", {"use_focal_loss": False}, marks=pytest.mark.slow),
        pytest.param("DeformableDetr", {}, marks=pytest.mark.slow),
    ],
)
def test_matcher_handles_excess_targets_in_one_call(name, settings, monkeypatch):
    original, calls = build_detr(name), []
    original.config.update(settings)
    boxes = torch.rand(15, 4, generator=torch.Generator().manual_seed(0)) * 0.6 + 0.1
    labels = [*LABELS[1:], {"class_labels": torch.arange(15) % 3, "boxes": boxes}]
    match = _detr_matcher.match_with_cost
    monkeypatch.setattr(_detr_matcher, "match_with_cost", lambda *x: calls.append(x) or match(*x))
    monkeypatch.setattr(_detr_matcher, "_prefers_one_call", lambda logits: True)  # as on a device
    model = copy_and_adapt(original, set_matcher, "giou")
    run_forward(model, labels)  # checks the rule
    calls.clear()
    actual = run_forward(model, labels).loss_dict
    torch.testing.assert_close(actual, run_forward(original, labels).loss_dict)
    assert len(calls) == 1


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("name", ["Detr", "RTDetr"])
def test_matcher_on_cuda_matches_the_original(name):
    original = build_detr(name).cuda().eval()
    labels = [{key: x.cuda() for key, x in label.items()} for label in LABELS]
    actual, expected = (
        model(pixel_values=IMAGES.cuda(), labels=labels).loss_dict
        for model in (copy_and_adapt(original, set_matcher, "giou"), original)
    )
    torch.testing.assert_close(actual, expected)


def test_invalid_arguments_raise():
    model = build_detr("Detr")
    with pytest.raises(TypeError, match="before any wrapping; got DataParallel"):
        set_loss(torch.nn.DataParallel(model), "giou")
    with pytest.raises(TypeError, match="got DetrModel"):
        set_loss(model.model, "giou")
    with pytest.raises(ValueError, match="only a loss"):
        set_matcher(model, "focal_eiou")
    for setter in set_loss, set_matcher:
        for measure in ik.nwd, ik.mpdiou.using(image_size=(640, 640)):
            with pytest.raises(ValueError, match="normalized coordinates"):
                setter(model, measure)
    set_loss(model, ik.nwd.using(constant=0.02))
    model.config.giou_cost = model.config.giou_loss_coefficient = 0
    for setter in set_loss, set_matcher:
        with pytest.raises(RuntimeError, match="no weight"):
            setter(model, "giou")
    model.loss_function = lambda *args: None
    with pytest.raises(TypeError, match="with <lambda>"):
        set_loss(model, "giou")


def test_criterion_that_bypasses_the_hook_raises(monkeypatch):
    model = copy_and_adapt(build_detr("Detr"), set_loss, "giou")
    criterion = "transformers.loss.loss_for_object_detection.ImageLoss"
    monkeypatch.setattr(f"{criterion}.get_loss", lambda *args: {})
    with pytest.raises(RuntimeError, match="without calling the adapter's loss"):
        run_forward(model)


def test_units_come_from_the_declaration_and_not_the_name():
    @ik.measure
    def scaled_nwd(a, b, *, constant=2.0):
        return ik.iou(a, b) / constant

    @ik.measure(lengths=["radius"])
    def softened_iou(a, b, *, radius=8.0):
        return ik.iou(a, b) * a.size / (a.size + radius**2)

    model = build_detr("Detr")
    set_loss(model, scaled_nwd)
    for measure in softened_iou, ik.inner(softened_iou):
        with pytest.raises(ValueError, match=r"length radius of .* at most 1; got 8"):
            set_loss(model, measure)
    set_loss(model, softened_iou.using(radius=0.01))
