"""`ioukit.compat.torchvision` against torchvision."""

import inspect
import subprocess
import sys

import pytest
import torch
from torchvision import ops
from torchvision.models import detection

import ioukit as ik
from ioukit.compat import torchvision as compat
from tests.support.adapters import (
    assert_pickle_is_public,
    check_migration_table,
    compute_loss_and_gradient,
    compute_relative_errors,
    copy_and_adapt,
    make_boxes,
    make_copies,
    minimize_term,
)

MATRIX_FUNCTIONS = ["box_iou", "generalized_box_iou", "distance_box_iou", "complete_box_iou"]
LOSS_FUNCTIONS = [f"{name}_loss" for name in MATRIX_FUNCTIONS[1:]]


def assert_matches_torchvision(name, *args, **kwargs):
    results = []
    for library in compat, ops:
        inputs = [x.clone().requires_grad_() for x in args]
        value = getattr(library, name)(*inputs, **kwargs)
        results.append([value, *torch.autograd.grad(value.sum(), inputs)])
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", [*MATRIX_FUNCTIONS, *LOSS_FUNCTIONS, "nms", "batched_nms"])
def test_signatures_match(name):
    def get_signature(library):
        parameters = inspect.signature(getattr(library, name)).parameters.values()
        return [(p.name, p.kind, p.default) for p in parameters]

    assert get_signature(compat) == get_signature(ops)


@pytest.mark.parametrize("name", MATRIX_FUNCTIONS)
def test_matrices_and_gradients_match(name):
    for a, b in [((7,), (5,)), ((2, 7), (2, 5)), ((0,), (5,))]:
        assert_matches_torchvision(name, make_boxes(*a), make_boxes(*b, seed=1))


@pytest.mark.parametrize("name", LOSS_FUNCTIONS)
def test_losses_and_gradients_match(name):
    assert_matches_torchvision(name, make_boxes(9), make_boxes(9, seed=1))
    for reduction in "none", "mean", "sum":
        for a, b in [((9,), (9,)), ((9,), ()), ((2, 9), (9,)), ((0,), (0,))]:
            assert_matches_torchvision(
                name, make_boxes(*a), make_boxes(*b, seed=1), reduction=reduction, eps=1e-9
            )
    with pytest.raises(ValueError, match="reduction"):
        getattr(compat, name)(make_boxes(1), make_boxes(1), "average")


@pytest.mark.parametrize("fmt", ["xywh", "cxcywh", "cxcywhr", "xywhr", "xyxyxyxy"])
def test_box_iou_matches_in_every_format(fmt):
    a, b = make_boxes(20), make_boxes(15, seed=1)
    if fmt not in ("xywh", "cxcywh"):
        a, b = (torch.cat([x, torch.linspace(-170, 170, len(x))[:, None]], 1) for x in (a, b))
        a, b = (ops.box_convert(x, "cxcywhr", fmt) for x in (a, b))
    expected = ops.box_iou(a, b, fmt)
    assert (expected > 0.1).sum() > 20
    torch.testing.assert_close(compat.box_iou(a, b, fmt), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16])
def test_xywhr_conversion_upcasts_low_precision_dtypes(dtype):
    a, b = torch.tensor([[[100, 90, 5, 3, 30]], [[101, 90, 7, 3, 50]]])
    expected = ops.box_iou(a.float(), b.float(), "xywhr")
    torch.testing.assert_close(compat.box_iou(a.to(dtype), b.to(dtype), "xywhr"), expected)


def test_invalid_formats_raise():
    with pytest.raises(ValueError, match="Did you mean 'cxcywhr'"):
        compat.box_iou(make_boxes(1), make_boxes(1), "cxcywhrr")
    with pytest.raises(ValueError, match=r"boxes1 must have shape \(..., 8\)"):
        compat.box_iou(make_boxes(1), make_boxes(1), "xyxyxyxy")


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float16, torch.float64])
def test_dtypes_match(dtype):
    a, b = make_boxes(6).round().to(dtype), make_boxes(6, seed=1).round().to(dtype)
    for name in "box_iou", "generalized_box_iou_loss":
        expected = getattr(ops, name)(a, b)
        torch.testing.assert_close(getattr(compat, name)(a, b), expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("count", [0, 300])
def test_nms_matches(count):
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    arguments = make_boxes(count), order / 300
    torch.testing.assert_close(compat.nms(*arguments, 0.4), ops.nms(*arguments, 0.4))
    arguments = *arguments, torch.arange(count) % 3
    torch.testing.assert_close(
        compat.batched_nms(*arguments, 0.4), ops.batched_nms(*arguments, 0.4)
    )


@pytest.mark.parametrize("shape", [(0,), (0, 4), (0, 5), (2, 0, 4)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64])
def test_batched_nms_accepts_any_empty_boxes(shape, dtype):
    for scores, labels in [(torch.tensor([]),) * 2, (torch.empty(0, 1), torch.arange(3))]:
        arguments = torch.empty(shape, dtype=dtype), scores, labels, 0.5
        torch.testing.assert_close(compat.batched_nms(*arguments), ops.batched_nms(*arguments))


def test_migration_table():
    assert check_migration_table("torchvision", vars(ops)) == 12


@pytest.mark.slow
def test_importing_an_adapter_imports_no_framework():
    names = "torchvision", "transformers", "ultralytics"
    code = f"import sys; from ioukit.compat import {', '.join(names)}\n"
    code += f"assert not set({names}) & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


IMAGES = list(torch.rand(3, 3, 64, 64, generator=torch.Generator().manual_seed(0)))
TARGETS = [
    {"boxes": make_boxes(count, seed=count), "labels": torch.ones(count, dtype=torch.int64)}
    for count in (3, 0, 1)
]


def compute_box_loss(model, targets=TARGETS):
    return model(IMAGES, targets)["bbox_regression"]


@pytest.fixture
def retinanet():
    torch.manual_seed(0)
    backbone = torch.nn.Conv2d(3, 16, 8, stride=8)
    backbone.out_channels = 16
    anchors = detection.anchor_utils.AnchorGenerator([(12, 24)], [(0.5, 1, 2)])
    return detection.RetinaNet(backbone, 2, 64, 64, anchor_generator=anchors)


@pytest.mark.parametrize("name", ["giou", "diou", "ciou"])
def test_retinanet_matches_its_built_in_losses(retinanet, name):
    retinanet.head.regression_head._loss_type = name
    assert (
        max(
            compute_relative_errors(
                copy_and_adapt(retinanet, compat.set_loss, name), retinanet, compute_box_loss
            )
        )
        < 1e-5
    )


@pytest.mark.parametrize(
    "loss", ["siou", ik.nn.IoULoss("iou", mode="log"), ik.nn.WiseIoULoss(2)], ids=str
)
def test_retinanet_trains_with_other_losses(retinanet, loss):
    retinanet.head.regression_head._loss_type = "giou"
    model = copy_and_adapt(retinanet, compat.set_loss, loss)
    assert min(compute_relative_errors(model, retinanet, compute_box_loss)) > 1e-2
    assert list(model.state_dict()) == list(retinanet.state_dict())
    first, *_, last = minimize_term(model, compute_box_loss, steps=15, rate=3e-3)
    assert last < 0.95 * first


def test_retinanet_supports_copies_empty_targets_and_autocast(retinanet):
    compat.set_loss(retinanet, "eiou")
    for model_copy in make_copies(retinanet):
        assert max(compute_relative_errors(model_copy, retinanet, compute_box_loss)) < 1e-6
    loss, gradient = compute_loss_and_gradient(
        retinanet, lambda m: compute_box_loss(m, [TARGETS[1]] * 3)
    )
    assert loss == 0
    assert not gradient.any()
    with torch.autocast("cpu"):
        autocast_loss = compute_box_loss(retinanet)
    torch.testing.assert_close(autocast_loss, compute_box_loss(retinanet), atol=0, rtol=1e-3)


def test_pickle_has_public_names_only(retinanet):
    compat.set_loss(retinanet, "eiou")
    assert_pickle_is_public(retinanet)


def test_running_mean_is_shared_and_updated_in_training_only(retinanet):
    wise = ik.nn.WiseIoULoss(fmt="xywh")
    compat.set_loss(retinanet, wise)
    with torch.no_grad():
        compute_box_loss(retinanet)
    assert wise.running_mean == 1
    compute_box_loss(retinanet)
    assert wise.running_mean < 1
    assert (wise.fmt, wise.reduction, wise.training) == ("xywh", "mean", True)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_scripting_raises_instead_of_dropping_the_loss(retinanet):
    compat.set_loss(retinanet, "eiou")
    for model in retinanet, *make_copies(retinanet):
        with pytest.raises(RuntimeError, match="script drops it"):
            torch.jit.script(model)


def test_invalid_arguments_raise(retinanet):
    with pytest.raises(TypeError, match="RetinaNet; got DataParallel"):
        compat.set_loss(torch.nn.DataParallel(retinanet), "giou")
    with pytest.raises(TypeError, match="loss must be a measure"):
        compat.set_loss(retinanet, ik.giou.loss)
    with pytest.raises(ValueError, match="Did you mean"):
        compat.set_loss(retinanet, "gIoU")
    with pytest.raises((TypeError, ValueError), match="image_size"):
        compat.set_loss(retinanet, "mpdiou")
    retinanet.head.regression_head = torch.nn.Identity()
    with pytest.raises(TypeError, match="got Identity"):
        compat.set_loss(retinanet, "giou")
