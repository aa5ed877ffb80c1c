"""`set_loss` and `set_assigner` on small models. test_ultralytics.py runs this file."""

import importlib
import zipfile

import pytest
import torch
import ultralytics
from ultralytics.nn import tasks
from ultralytics.utils import tal

import ioukit as ik
from ioukit._utils import switch
from ioukit.compat.ultralytics import set_assigner, set_loss, set_metric, set_nms
from tests.support.adapters import (
    assert_pickle_is_public,
    check_migration_table,
    compute_loss_and_gradient,
    compute_relative_errors,
    copy_and_adapt,
    make_copies,
    minimize_term,
)
from tests.support.yolo_models import (
    build_task_model,
    build_yolo,
    compute_loss_terms,
    make_config,
    make_run_options,
)

VARIANTS = [
    "axis-aligned",
    pytest.param("axis-aligned end-to-end", marks=pytest.mark.slow),
    pytest.param("oriented", marks=pytest.mark.slow),
    "oriented end-to-end",
]


def compute_total_loss(model):
    return compute_loss_terms(model).sum()


def get_heads(criterion):
    return [criterion.one2many, criterion.one2one] if hasattr(criterion, "one2one") else [criterion]


@pytest.mark.parametrize("variant", [*VARIANTS, "segment", "pose"])
def test_default_measures_match_the_original(variant):
    original, model = build_task_model(variant), build_task_model(variant)
    oriented = variant.startswith("oriented")
    set_loss(model, ik.probiou.using(floor=0.01) if oriented else "ciou")
    set_assigner(model, "probiou" if oriented else "ciou")
    assert max(compute_relative_errors(model, original, compute_total_loss)) < 1e-5
    assert max(compute_relative_errors(model, original, lambda m: compute_loss_terms(m)[0])) < 1e-5
    assert list(model.state_dict()) == list(original.state_dict())


@pytest.mark.parametrize("variant", VARIANTS)
def test_loss_changes_only_its_term_and_decreases(variant):
    original = build_task_model(variant)
    before = compute_loss_terms(original).detach()
    model = copy_and_adapt(original, set_loss, "giou")  # it already has a criterion
    after = compute_loss_terms(model).detach()
    assert abs(after[0] / before[0] - 1) > 1e-3
    torch.testing.assert_close(after[1:], before[1:])
    torch.testing.assert_close(compute_loss_terms(original), before)
    # The assigner's weights grow as boxes improve, so fix them at 1.
    for head in get_heads(model.criterion):
        head.assigner.iou_calculation = lambda ground_truth, pred: torch.ones(len(pred))
    first, *_, last = minimize_term(model, lambda m: compute_loss_terms(m)[0], steps=8)
    assert last < 0.97 * first


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_head_gets_pixels_and_the_prediction_first(variant):
    """NWD depends on the units, and KLD on the order."""
    model, oriented = build_task_model(variant), variant.startswith("oriented")
    fmt = "cxcywh_rad_cw" if oriented else "xyxy"
    calls = []
    set_loss(model, "nwd")
    set_assigner(model, "kld")
    model.criterion = model.init_criterion()
    heads = get_heads(model.criterion)
    for head in heads:
        head.bbox_loss.register_forward_hook(lambda _, *call: calls.append(call))
    compute_loss_terms(model)
    assert len(calls) == 1 + variant.endswith("end-to-end")
    for head, (arguments, (actual, _)) in zip(heads, calls, strict=True):
        _, pred, _, ground_truth, scores, normalizer, is_matched, _, stride = arguments
        pred, ground_truth = (
            torch.cat([x[..., :4] * stride, x[..., 4:]], -1) for x in (pred, ground_truth)
        )
        pred, ground_truth, weight = (
            pred[is_matched],
            ground_truth[is_matched],
            scores.sum(-1)[is_matched],
        )
        expected = ik.nwd.loss(pred, ground_truth, fmt=fmt, weight=weight, normalizer=normalizer)
        assert expected > 0
        torch.testing.assert_close(actual, expected)
        overlaps = head.assigner.forward.overlap(ground_truth, pred)
        torch.testing.assert_close(overlaps, ik.kld(pred, ground_truth, fmt=fmt))


def test_the_assigner_takes_effect_and_gets_no_negative_values():
    model = copy_and_adapt(build_task_model("axis-aligned"), set_assigner, "giou")
    assert (
        min(compute_relative_errors(model, build_task_model("axis-aligned"), compute_total_loss))
        > 1e-3
    )
    disjoint_boxes = torch.tensor([[0.0, 0, 1, 1]]), torch.tensor([[5.0, 5, 6, 6]])
    assert model.criterion.assigner.forward.overlap(*disjoint_boxes).tolist() == [0]


@pytest.mark.parametrize("variant", ["axis-aligned end-to-end", "oriented end-to-end"])
def test_sparse_assigner_matches_the_original_on_a_crowd_of_small_boxes(variant):
    oriented, generator = variant.startswith("oriented"), torch.Generator().manual_seed(0)
    model = copy_and_adapt(
        build_task_model(variant), set_assigner, "probiou" if oriented else "ciou"
    )
    points = torch.cartesian_prod(*[torch.arange(4.0, 64, 8)] * 2)
    target = torch.rand(2, 12, 5, generator=generator) * torch.tensor([64, 64, 30, 30, 1.5])
    target[0, 0] = torch.tensor([28, 28, 16, 16, 0])  # anchors lie on its boundary
    pred = torch.rand(2, 64, 5, generator=generator) * 20 + 15
    pred[..., :2] = points
    if not oriented:
        pred, target = (ik.convert(x[..., :4], "cxcywh", "xyxy") for x in (pred, target))
    scores, labels = (
        torch.rand(2, 64, 2, generator=generator),
        torch.arange(24.0).view(2, 12, 1) % 2,
    )
    mask, strides = (torch.arange(24) < 20).float().view(2, 12, 1), torch.full((64,), 8.0)
    pred[:, ::3, :4] += 500  # candidates with alignment 0, which tie with all other anchors
    inputs = scores, pred, points, labels, target, mask, strides
    for head in get_heads(model.init_criterion()):
        assigner = head.assigner
        expected = type(assigner).forward(assigner, *inputs)
        assigner(*inputs)  # checks the rule
        assigner.get_pos_mask = None  # Ultralytics' dense code must not run
        with switch.force_path(small_blocks=True):
            torch.testing.assert_close(assigner(*inputs), expected, rtol=1e-3, atol=1e-6)
        _, _, class_scores, is_foreground, _ = assigner(*inputs[:5], 0 * mask, strides)
        assert not class_scores.any()  # all targets are padding
        assert not is_foreground.any()


def test_keypoint_assigner_is_refused():
    model = copy_and_adapt(build_task_model("pose26 end-to-end"), set_loss, "giou")
    with pytest.raises(RuntimeError, match="assigns by keypoints"):
        set_assigner(model, "giou")


@pytest.mark.parametrize("variant", VARIANTS[:2])
def test_copies_empty_targets_and_autocast(variant):
    model = copy_and_adapt(
        copy_and_adapt(build_task_model(variant), set_loss, ik.nn.WiseIoULoss()),
        set_assigner,
        "kld",
    )
    compute_total_loss(model)
    assert_pickle_is_public(model)
    model_copies, rebuilt_copies, expected = (
        make_copies(model),
        make_copies(model),
        compute_total_loss(model),
    )
    for model_copy in rebuilt_copies:
        model_copy.criterion = None
        assert model_copy.init_criterion.model is model_copy
    for model_copy in *model_copies, *rebuilt_copies:
        torch.testing.assert_close(compute_total_loss(model_copy), expected)
    assert compute_loss_terms(model, box_count=0)[0] == 0
    with torch.autocast("cpu"):
        loss, gradient = compute_loss_and_gradient(model, compute_total_loss)
    torch.testing.assert_close(loss, expected, atol=0, rtol=0.2)
    assert gradient.isfinite().all()


def test_oriented_empty_targets_and_autocast():
    model = copy_and_adapt(
        copy_and_adapt(build_task_model("oriented"), set_loss, "giou"), set_assigner, "kld"
    )
    assert compute_loss_terms(model, box_count=0)[0] == 0
    with torch.autocast("cpu"):
        assert compute_loss_and_gradient(model, compute_total_loss)[1].isfinite().all()
    # A rank with no boxes skips the loss, so a running mean must not be synchronized.
    set_loss(model, ik.nn.WiseIoULoss())
    assert not model.criterion.bbox_loss.forward.loss.module.sync


@pytest.fixture
def train_yolo(tmp_path):
    def train(model, **options):
        options = make_run_options(tmp_path, model.task) | {"epochs": 1, "amp": False} | options
        model.train(**options)
        rows = model.trainer.read_results_csv()
        return torch.tensor([rows["train/box_loss"], rows["val/box_loss"]])

    return train


@pytest.mark.parametrize("variant", ["axis-aligned", "oriented end-to-end"])
@pytest.mark.slow
def test_yolo_train(variant, train_yolo, tmp_path):
    frozen = {"optimizer": "SGD", "lr0": 0.0, "warmup_epochs": 0}  # constant weights
    original = train_yolo(build_yolo(variant, tmp_path), **frozen)
    model = build_yolo(variant, tmp_path)
    set_loss(model, "giou")
    adapted = train_yolo(model, **frozen)
    assert ((adapted / original - 1).abs() > 1e-3).all()
    with zipfile.ZipFile(model.trainer.last) as checkpoint:
        (name,) = (name for name in checkpoint.namelist() if name.endswith("data.pkl"))
        assert b"ioukit.compat" not in checkpoint.read(name)
    model = copy_and_adapt(build_yolo(variant, tmp_path), set_loss, "giou")
    set_assigner(model, "kld")
    assert not torch.allclose(train_yolo(model, **frozen), adapted, rtol=1e-4)


@pytest.mark.slow
def test_yolo_train_from_a_checkpoint_and_on_resuming(train_yolo, tmp_path):
    def interrupt(trainer):
        raise InterruptedError

    model, wise = build_yolo("axis-aligned end-to-end", tmp_path), ik.nn.WiseIoULoss()
    model.add_callback("on_model_save", interrupt)
    with pytest.raises(InterruptedError):
        train_yolo(model, epochs=2)
    model = ultralytics.YOLO(model.trainer.last)
    set_loss(model, wise)
    train_yolo(model, resume=True)
    resumed = float(wise.running_mean)
    assert model.trainer.start_epoch == 1
    assert resumed < 1
    train_yolo(model)  # the YOLO now holds the model that it loaded from the last run
    assert wise.running_mean != resumed


def test_migration_table():
    names = {
        x: importlib.import_module(f"ultralytics.utils.{x}") for x in ("metrics", "nms", "ops")
    }
    assert check_migration_table("Ultralytics", names) == 11


def test_invalid_arguments_raise(tmp_path):
    model = build_yolo("oriented", tmp_path)
    with pytest.raises(RuntimeError, match="pass the YOLO"):
        set_loss(model.model, "giou")
    with pytest.raises(ValueError, match=r"siou .* fmt="):
        set_loss(model, "siou")
    with pytest.raises(ValueError, match="only a loss"):
        set_assigner(model, "focal_eiou")
    with pytest.raises(TypeError, match="got DataParallel"):
        set_loss(torch.nn.DataParallel(build_task_model("axis-aligned")), "giou")
    set_loss(model, "giou")
    with pytest.raises(RuntimeError, match="tune"):
        model.tune(iterations=1)
    model = copy_and_adapt(build_task_model("axis-aligned"), set_loss, "giou")
    model.args.box = 0
    with pytest.raises(RuntimeError, match="no weight"):
        compute_total_loss(model)
    model.init_criterion = lambda: None
    with pytest.raises(RuntimeError, match="already replaced"):
        set_loss(model, "giou")


def test_models_with_another_criterion_are_refused(monkeypatch):
    with pytest.raises(RuntimeError, match="YOLOE"):
        set_loss(tasks.YOLOEModel(make_config("axis-aligned"), verbose=False), "giou")
    decoder = {"head": [[[2, 3], 1, "RTDETRDecoder", ["nc", 32, 10, 2, 2, 1, 32]]]}
    model = tasks.RTDETRDetectionModel(make_config("axis-aligned") | decoder, verbose=False)
    with pytest.raises(RuntimeError, match="RT-DETR"):
        set_loss(model, "giou")
    for method_name in "forward", "_iou_and_dist":
        method = f"ultralytics.utils.loss.BboxLoss.{method_name}"
        monkeypatch.setattr(method, lambda self, fg_mask, stride: None, raising=False)
    with pytest.raises(RuntimeError, match="does not call bbox_iou"):
        set_loss(build_task_model("axis-aligned"), "giou")


def test_box_loss_that_bypasses_the_hook_raises(monkeypatch):
    model = copy_and_adapt(build_task_model("axis-aligned"), set_loss, "giou")
    monkeypatch.setattr(
        "ultralytics.utils.loss.BboxLoss.forward", lambda self, *args, stride=0, fg_mask=0: (0, 0)
    )
    with pytest.raises(RuntimeError, match="not call bbox_iou"):
        compute_total_loss(model)


def test_assigner_that_bypasses_the_hook_raises():
    class CustomAssigner(tal.TaskAlignedAssigner):
        def iou_calculation(self, ground_truth, pred):
            return torch.ones(len(pred))

    model = build_task_model("axis-aligned")
    model.criterion = model.init_criterion()
    model.criterion.assigner.__class__ = CustomAssigner
    set_assigner(model, "kld")
    assert compute_loss_terms(model, box_count=0)[0] == 0
    with pytest.raises(RuntimeError, match=r"CustomAssigner.forward does not call bbox_iou"):
        compute_total_loss(model)


@pytest.mark.parametrize("setter", [set_loss, set_assigner, set_nms, set_metric])
def test_old_ultralytics_is_refused(setter, tmp_path, monkeypatch):
    model = build_yolo("axis-aligned", tmp_path)
    for version in "8.4.153", "8.4.99", "8.3.200":
        monkeypatch.setattr(ultralytics, "__version__", version)
        with pytest.raises(RuntimeError, match=f"8.4.154 or later; got {version}"):
            setter(model, "giou")
    for version in "8.4.154", "8.10.0", "9.0.0rc1":
        monkeypatch.setattr(ultralytics, "__version__", version)
        setter(model, "giou")
    assert_pickle_is_public(model)
