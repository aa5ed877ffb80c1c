"""`torchvision.ops`' overlap functions with their signatures, and any loss for RetinaNet.

>>> from ioukit.compat import torchvision as ops
>>> ops.box_iou(torch.tensor([[0.0, 0, 2, 2]]), torch.tensor([[0.0, 0, 4, 2]]))
tensor([[0.5000]])
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from ioukit._geometry.formats import FormatName
from ioukit._measure import Measure, Reduction
from ioukit._operators import nms as suppression
from ioukit._utils.names import make_choice_error
from ioukit.compat._hook import UnsupportedCall
from ioukit.compat._overrides import check_attribute_is_used
from ioukit.compat._pair_loss import Loss, PairLoss
from ioukit.compat._retinanet import SCRIPTING_ERROR, RegressionLoss, upcast_to_float32
from ioukit.measures import ciou, diou, giou, iou

if not TYPE_CHECKING:
    from ioukit.compat._migrations import get_removed_object as __getattr__  # noqa: F401

__all__ = [
    "batched_nms",
    "box_iou",
    "complete_box_iou",
    "complete_box_iou_loss",
    "distance_box_iou",
    "distance_box_iou_loss",
    "generalized_box_iou",
    "generalized_box_iou_loss",
    "nms",
    "set_loss",
]

_FORMATS: dict[str, FormatName] = {
    "xyxy": "xyxy",
    "xywh": "xywh",
    "cxcywh": "cxcywh",
    "cxcywhr": "cxcywh_deg_ccw",
    "xywhr": "cxcywh_deg_ccw",
    "xyxyxyxy": "polygon",
}


def box_iou(boxes1: Tensor, boxes2: Tensor, fmt: str = "xyxy") -> Tensor:
    """Compute the IoU of every pair of boxes, as `ik.iou.pairwise` does.

    Args:
        boxes1: (..., N, K), where K is 4, or 5 or 8 for the rotated formats.
        boxes2: (..., M, K).
        fmt: One of torchvision's formats: `"xyxy"`, `"xywh"`, `"cxcywh"`, `"xywhr"`, `"cxcywhr"` or
            `"xyxyxyxy"`.

    Returns:
        The IoU matrix, (..., N, M).
    """
    if not isinstance(fmt, str) or fmt not in _FORMATS:
        raise make_choice_error("fmt", fmt, _FORMATS)
    a, b = _convert_boxes(boxes1, "boxes1", fmt), _convert_boxes(boxes2, "boxes2", fmt)
    return iou.pairwise(a, b, fmt=_FORMATS[fmt])


def _convert_boxes(boxes: Tensor, argument_name: str, fmt: str) -> Tensor:
    """Convert from torchvision's format `fmt` to `_FORMATS[fmt]`."""
    if fmt not in ("xywhr", "xyxyxyxy"):
        return boxes
    field_count = 5 if fmt == "xywhr" else 8
    if boxes.shape[-1:] != (field_count,):
        raise ValueError(
            f"{argument_name} must have shape (..., {field_count}) for {fmt!r}; "
            f"got {tuple(boxes.shape)}"
        )
    if fmt == "xywhr":  # it rotates about a corner, which no ioukit format does
        box_convert = import_module("torchvision.ops").box_convert
        return cast(Tensor, box_convert(upcast_to_float32(boxes), fmt, "cxcywhr"))
    return torch.unflatten(boxes, -1, (4, 2))


def generalized_box_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Compute the GIoU of every pair of boxes, as `ik.giou.pairwise` does.

    Args:
        boxes1: (..., N, 4), as xyxy.
        boxes2: (..., M, 4), as xyxy.

    Returns:
        The GIoU matrix, (..., N, M).
    """
    return giou.pairwise(boxes1, boxes2)


def distance_box_iou(boxes1: Tensor, boxes2: Tensor, eps: float = 1e-7) -> Tensor:
    """Compute the DIoU of every pair of boxes, as `ik.diou.pairwise` does.

    Args:
        boxes1: (..., N, 4), as xyxy.
        boxes2: (..., M, 4), as xyxy.
        eps: Unused, since the formula needs no epsilon.

    Returns:
        The DIoU matrix, (..., N, M).
    """
    return diou.pairwise(boxes1, boxes2)


def complete_box_iou(boxes1: Tensor, boxes2: Tensor, eps: float = 1e-7) -> Tensor:
    """Compute the CIoU of every pair of boxes, as `ik.ciou.pairwise` does.

    Args:
        boxes1: (..., N, 4), as xyxy.
        boxes2: (..., M, 4), as xyxy.
        eps: Unused, since the formula needs no epsilon.

    Returns:
        The CIoU matrix, (..., N, M).
    """
    return ciou.pairwise(boxes1, boxes2)


def generalized_box_iou_loss(
    boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7
) -> Tensor:
    """Compute 1 - GIoU for corresponding boxes, as `ik.giou.loss` does.

    Args:
        boxes1: The predictions, (..., 4), as xyxy.
        boxes2: The targets, which broadcast against `boxes1`.
        reduction: `"none"`, `"mean"` or `"sum"`.
        eps: Unused, since the formula needs no epsilon.

    Returns:
        The losses, (...), or a scalar if they are reduced.
    """
    return _compute_loss(giou, boxes1, boxes2, reduction)


def distance_box_iou_loss(
    boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7
) -> Tensor:
    """Compute 1 - DIoU for corresponding boxes, as `ik.diou.loss` does.

    Args:
        boxes1: The predictions, (..., 4), as xyxy.
        boxes2: The targets, which broadcast against `boxes1`.
        reduction: `"none"`, `"mean"` or `"sum"`.
        eps: Unused, since the formula needs no epsilon.

    Returns:
        The losses, (...), or a scalar if they are reduced.
    """
    return _compute_loss(diou, boxes1, boxes2, reduction)


def complete_box_iou_loss(
    boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7
) -> Tensor:
    """Compute 1 - CIoU for corresponding boxes, as `ik.ciou.loss` does.

    Args:
        boxes1: The predictions, (..., 4), as xyxy.
        boxes2: The targets, which broadcast against `boxes1`.
        reduction: `"none"`, `"mean"` or `"sum"`.
        eps: Unused, since the formula needs no epsilon.

    Returns:
        The losses, (...), or a scalar if they are reduced.
    """
    return _compute_loss(ciou, boxes1, boxes2, reduction)


def _compute_loss(measure: Measure, pred: Tensor, target: Tensor, reduction: str) -> Tensor:
    if pred.ndim > target.ndim:  # torchvision broadcasts one target over many predictions
        target = target[(None,) * (pred.ndim - target.ndim)]
    return measure.loss(pred, target, reduction=cast(Reduction, reduction))


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Run greedy non-maximum suppression, as `ik.nms` does.

    Args:
        boxes: (N, 4), as xyxy.
        scores: (N,).
        iou_threshold: A box is suppressed if its IoU with a kept box is above this.

    Returns:
        The int64 indices of the kept boxes, (K,), by descending score.
    """
    return suppression.nms(boxes, scores, min(iou_threshold, 1.0))


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """Run greedy non-maximum suppression within each class, as `ik.nms` does with `groups`.

    Args:
        boxes: (N, 4), as xyxy. Without elements, it may have any shape.
        scores: (N,).
        idxs: The class of each box, (N,).
        iou_threshold: A box is suppressed if its IoU with a kept box of its class is above this.

    Returns:
        The int64 indices of the kept boxes, (K,), by descending score.
    """
    # Without boxes, torchvision validates nothing. A traced graph must not depend on their count.
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
    if not is_traced and boxes.numel() == 0:
        return torch.empty(0, dtype=torch.int64, device=boxes.device)
    return suppression.nms(boxes, scores, min(iou_threshold, 1.0), groups=idxs)


def set_loss(model: torch.nn.Module, loss: Loss) -> None:
    """Replace the box regression loss of one torchvision RetinaNet.

    Args:
        model: A `RetinaNet`. It is modified in place.
        loss: A measure, its name, an `ik.nn.IoULoss` or an `ik.nn.WiseIoULoss`. It gets the matched
            predictions and targets, each (N, 4), in pixels of the resized image.

    Raises:
        TypeError: If `model` is not a `RetinaNet` with torchvision's regression head.
    """
    retinanet = import_module("torchvision.models.detection.retinanet")
    if not isinstance(model, retinanet.RetinaNet):
        raise TypeError(f"model must be a torchvision RetinaNet; got {type(model).__name__}")
    head: Any = model.head
    regression_head = getattr(head, "regression_head", None)
    if not isinstance(regression_head, retinanet.RetinaNetRegressionHead):
        raise TypeError(
            "model.head.regression_head must be a RetinaNetRegressionHead; "
            f"got {type(regression_head).__name__}"
        )
    check_attribute_is_used(head, "regression_head")
    regression_head.compute_loss = RegressionLoss(regression_head.box_coder, PairLoss(loss, "xyxy"))
    # TorchScript compiles the class's `compute_loss`, and would train with that instead.
    regression_head.__prepare_scriptable__ = UnsupportedCall(SCRIPTING_ERROR)
