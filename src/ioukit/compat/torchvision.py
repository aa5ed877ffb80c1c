"""`torchvision.ops`' overlap functions with their signatures, and any loss for its detectors.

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
from ioukit._utils.validation import validate_number
from ioukit.compat._hook import UnsupportedCall
from ioukit.compat._overrides import check_attribute_is_used
from ioukit.compat._pair_loss import Loss, PairLoss
from ioukit.compat._torchvision import (
    SCRIPTING_ERROR,
    FCOSLoss,
    RegressionLoss,
    RoIHeadsForward,
    upcast_to_float32,
)
from ioukit.measures import ciou, diou, giou, iou

if not TYPE_CHECKING:
    from ioukit._migrations.adapters import get_removed_object as __getattr__  # noqa: F401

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

_RCNN_WEIGHT = 10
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


def set_loss(model: torch.nn.Module, loss: Loss, weight: float | None = None) -> None:
    """Replace the box regression loss of one torchvision detector.

    Args:
        model: A `RetinaNet`, an `FCOS`, or a Faster, Mask or Keypoint R-CNN, whose box head gets
            the loss and whose proposal network keeps its own. It is modified in place.
        loss: A measure, its name, an `ik.nn.IoULoss` or an `ik.nn.WiseIoULoss`. It gets the matched
            predictions and targets, each (N, 4), in pixels of the resized image.
        weight: The loss's factor. By default it is 1, or 10 for an R-CNN, as in the GIoU paper.

    Raises:
        TypeError: If `model` is none of those, or has a head of another class.
        ValueError: If `weight` is not positive.
    """
    detection, detector = import_module("torchvision.models.detection"), cast(Any, model)
    is_rcnn = isinstance(model, detection.generalized_rcnn.GeneralizedRCNN)
    if weight is None:
        weight = _RCNN_WEIGHT if is_rcnn else 1
    if (weight := float(validate_number(weight, "weight", finite=True))) <= 0:
        raise ValueError(f"weight must be positive; got {weight}")
    pair_loss = PairLoss(loss, "xyxy")
    if is_rcnn:
        head = _get_head(detector, "roi_heads", detection.roi_heads.RoIHeads)
        head.forward = RoIHeadsForward(head, pair_loss, weight)
    elif isinstance(model, detection.FCOS):
        head = _get_head(detector, "head", detection.fcos.FCOSHead)
        head.compute_loss = FCOSLoss(head, pair_loss, weight)
    elif isinstance(model, detection.RetinaNet):
        head_class = detection.retinanet.RetinaNetRegressionHead
        head = _get_head(detector.head, "regression_head", head_class)
        head.compute_loss = RegressionLoss(head.box_coder, pair_loss, weight)
    else:
        raise TypeError(
            f"model must be a torchvision R-CNN, FCOS or RetinaNet; got {type(model).__name__}"
        )
    # TorchScript compiles the class's methods, and would train with those instead.
    head.__prepare_scriptable__ = UnsupportedCall(SCRIPTING_ERROR)


def _get_head(owner: Any, name: str, expected_class: type) -> Any:
    head = getattr(owner, name, None)
    if not isinstance(head, expected_class):
        raise TypeError(
            f"the model's {name} must be a {expected_class.__name__}; got {type(head).__name__}"
        )
    check_attribute_is_used(owner, name)
    return head
