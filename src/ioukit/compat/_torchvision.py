"""The hooks that replace the box regression loss of torchvision's detectors."""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ioukit.compat._hook import Hook, ReboundHook
from ioukit.compat._overrides import ReboundMethod, record_call
from ioukit.compat._pair_loss import PairLoss

SCRIPTING_ERROR = "torch.jit.script drops it. Load the state_dict into a new model instead"

_SAMPLES: ContextVar[tuple[Any, ...]] = ContextVar("samples")
"""The running `RoIHeads.forward`'s targets, sampled proposals and matched target indices."""


def upcast_to_float32(values: Tensor) -> Tensor:
    """torchvision computes in its input's dtype, where integers and half precision round pixels."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


@dataclass(eq=False)
class RegressionLoss(Hook):
    """RetinaNet's reduction, a mean over images of the mean over matched anchors, in one call."""

    stored_name = "torchvision.regression_loss"
    coder: Any
    loss: PairLoss
    weight: float = 1.0

    def __call__(
        self,
        targets: list[dict[str, Tensor]],
        head_outputs: dict[str, Tensor],
        anchors: list[Tensor],
        matched_idxs: list[Tensor],
    ) -> Tensor:
        target_indices = torch.stack(matched_idxs)
        is_matched = target_indices >= 0
        matched_indices = is_matched.nonzero(as_tuple=True)
        image_indices = matched_indices[0]
        offsets = upcast_to_float32(head_outputs["bbox_regression"][matched_indices])
        pred = self.coder.decode_single(offsets, torch.stack(anchors)[matched_indices])
        ground_truth = torch.nn.utils.rnn.pad_sequence(
            [target["boxes"] for target in targets], batch_first=True
        )
        losses = self.loss(pred, ground_truth[image_indices, target_indices[matched_indices]])
        return (losses / is_matched.sum(1)[image_indices]).sum() * (self.weight / len(targets))


@dataclass(eq=False, repr=False)
class FCOSLoss(ReboundHook):
    """Replaces `FCOSHead.compute_loss`: runs it with the loss in place of GIoU."""

    stored_name = "torchvision.fcos_loss"
    head: Any
    loss: PairLoss
    weight: float

    def _bind_code(self) -> Any:
        wrappers = {"generalized_box_iou_loss": lambda _: self._compute_box_loss}
        return ReboundMethod(self.head, "compute_loss", wrappers)

    def _run_code(self, *args: Any, **kwargs: Any) -> Any:
        targets, outputs, *other_args = args
        outputs = outputs | {"bbox_regression": upcast_to_float32(outputs["bbox_regression"])}
        return self.bound_code(targets, outputs, *other_args, **kwargs)

    def _compute_box_loss(
        self, pred: Tensor, target: Tensor, reduction: str = "none", *_: Any, **__: Any
    ) -> Tensor:
        record_call()
        losses = self.weight * self.loss(pred, target)
        if reduction == "none":
            return losses
        return losses.mean() if reduction == "mean" else losses.sum()


@dataclass(eq=False, repr=False)
class RoIHeadsForward(ReboundHook):
    """Replaces `RoIHeads.forward`: runs it with the loss in place of smooth L1 on the offsets."""

    stored_name = "torchvision.roi_heads_forward"
    heads: Any
    loss: PairLoss
    weight: float

    def _bind_code(self) -> Any:
        def record_samples(
            heads: Any, proposals: Any, targets: Any, *args: Any, **kwargs: Any
        ) -> Any:
            samples = select_samples(heads, proposals, targets, *args, **kwargs)
            _SAMPLES.set((targets, *samples[:2]))
            return samples

        wrappers = {"fastrcnn_loss": lambda original: partial(self._compute_losses, original)}
        method = ReboundMethod(self.heads, "forward", wrappers)
        select_samples = method.cls.select_training_samples
        method.cls.select_training_samples = record_samples
        return method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.heads.training:
            return type(self.heads).forward(self.heads, *args, **kwargs)
        return super().__call__(*args, **kwargs)

    def _compute_losses(
        self,
        original: Any,
        logits: Tensor,
        offsets: Tensor,
        labels: Sequence[Tensor],
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor]:
        """The box loss is a sum over foreground proposals, divided by the number of all samples."""
        record_call()
        class_loss, _ = original(logits, offsets, labels, *args, **kwargs)
        targets, proposals, target_indices = _SAMPLES.get()
        images = zip(targets, target_indices, labels, strict=True)
        target = torch.cat([x["boxes"][indices[classes > 0]] for x, indices, classes in images])
        all_labels = torch.cat(list(labels))
        rows = (all_labels > 0).nonzero()[:, 0]
        own_offsets = upcast_to_float32(
            torch.unflatten(offsets, 1, (-1, 4))[rows, all_labels[rows]]
        )
        pred = self.heads.box_coder.decode_single(own_offsets, torch.cat(proposals)[rows])
        return class_loss, self.loss(pred, target).sum() * (self.weight / len(all_labels))
