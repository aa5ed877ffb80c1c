"""The adapters under edits that a release of Transformers might make."""

import pytest
import torch
from transformers.loss import loss_for_object_detection as detr
from transformers.loss import loss_rt_detr as rt_detr

import ioukit as ik
from ioukit.compat.transformers import set_loss, set_matcher
from tests.support.adapters import copy_and_adapt, edit_source, record_warnings
from tests.support.detr_models import build_detr, run_forward
from tests.support.slow_parameters import mark_slow_except

MATCHER, CRITERION = rt_detr.RTDetrHungarianMatcher, rt_detr.RTDetrLoss
# The number of fallback warnings, and then the edits.
CHANGES = {
    "new matcher argument": (
        1,
        (CRITERION, "forward", ("aux, targets)", "aux, targets, sign=-1)")),
        (
            MATCHER,
            "forward",
            ("outputs, targets):", "outputs, targets, sign=1):"),
            ("self.bbox_cost *", "sign * self.bbox_cost *"),
        ),
    ),
    "new attribute": (
        1,
        (CRITERION, "forward", ("    losses = {}", "    losses, self.matcher.gain = {}, -1")),
        (MATCHER, "forward", ("self.bbox_cost *", 'vars(self).get("gain", 1) * self.bbox_cost *')),
    ),
    "changed cost": (1, (MATCHER, "forward", ("p=1", "p=0.5"))),
    "renamed weight": (
        1,
        (CRITERION, "forward", ("    losses = {}", "    losses = {}; del self.matcher.class_cost")),
        (MATCHER, "forward", ("self.class_cost *", "-9 *")),
    ),
    "changed L1 term": (0, (CRITERION, "loss_boxes", ("F.l1_loss", "F.smooth_l1_loss"))),
    "use of the full matrix": (
        0,
        (CRITERION, "loss_boxes", ("1 - torch.diag(", "1 - torch.mean(")),
    ),
    "use of the union": (0, (CRITERION, "loss_labels_vfl", ("ious, _ =", "_, ious ="))),
}


def compute_terms(model):
    return torch.stack(list(run_forward(model).loss_dict.values())).detach()


@pytest.mark.parametrize(
    "change",
    mark_slow_except(
        CHANGES, "new matcher argument", "new attribute", "changed cost", "changed L1 term"
    ),
)
def test_criterion_follows_the_framework(change, monkeypatch):
    expected_warning_count, *edits = CHANGES[change]
    original = build_detr("RTDetr")
    unchanged = compute_terms(original)
    for edit in edits:
        edit_source(monkeypatch, *edit)
    expected = compute_terms(original)
    assert not torch.allclose(expected, unchanged)
    model = copy_and_adapt(copy_and_adapt(original, set_loss, "giou"), set_matcher, "giou")
    actual, messages = record_warnings(lambda: compute_terms(model))
    torch.testing.assert_close(actual, expected)
    assert len(messages) == expected_warning_count
    set_matcher(model, ik.measure(lambda a, b: 99 * ik.iof(a, b)))  # also after a fallback
    assert not torch.allclose(record_warnings(lambda: compute_terms(model))[0], expected)


def test_small_change_of_a_cost_is_detected(monkeypatch):
    edit_source(monkeypatch, MATCHER, "forward", ("self.bbox_cost *", "1.03 * self.bbox_cost *"))
    with pytest.warns(UserWarning, match="matcher gives other results"):
        run_forward(copy_and_adapt(build_detr("RTDetr"), set_matcher, "giou"))


def test_changed_iou_feeds_the_class_targets(monkeypatch):
    edit_source(monkeypatch, rt_detr, "box_iou", ("inter / union", "inter / area2"))
    original = build_detr("RTDetr")
    model = copy_and_adapt(original, set_loss, "giou")
    actual, messages = record_warnings(lambda: compute_terms(model))
    torch.testing.assert_close(actual, compute_terms(original))
    assert len(messages) == 1


def test_matcher_adapter_keeps_a_changed_giou_loss(monkeypatch):
    edit_source(monkeypatch, detr, "generalized_box_iou", ("return iou -", "return 0.001 + iou -"))
    original = build_detr("Detr")
    model = copy_and_adapt(original, set_matcher, "giou")
    actual, messages = record_warnings(lambda: compute_terms(model))
    torch.testing.assert_close(actual, compute_terms(original))
    assert len(messages) == 1


def test_loss_applies_inside_a_wrapped_method(monkeypatch):
    expected = run_forward(copy_and_adapt(build_detr("Detr"), set_loss, "eiou")).loss_dict
    compute_box_losses = detr.ImageLoss.loss_boxes

    def compute_doubled_losses(*args):
        return {name: 2 * x for name, x in compute_box_losses(*args).items()}

    monkeypatch.setattr(detr.ImageLoss, "loss_boxes", compute_doubled_losses)
    actual = run_forward(copy_and_adapt(build_detr("Detr"), set_loss, "eiou")).loss_dict
    torch.testing.assert_close(actual["loss_giou"], 2 * expected["loss_giou"])


def test_check_changes_no_random_state_or_running_mean(monkeypatch):
    edit_source(monkeypatch, MATCHER, "forward", ("p=1)", "p=1) + torch.rand(())"))
    results = []
    for has_matcher in False, True:
        loss = ik.nn.WiseIoULoss(momentum=0.5)
        model = copy_and_adapt(build_detr("RTDetr"), set_loss, loss)
        if has_matcher:
            set_matcher(model, "giou")
        run_forward(model)
        results.append(loss.running_mean)
    torch.testing.assert_close(*results)
    first_state = torch.get_rng_state()
    run_forward(model)  # with the same seed, and no check
    assert torch.equal(torch.get_rng_state(), first_state)
