"""The hook that replaces `model.loss_function` in Hugging Face's DETR and RT-DETR families.

Their loss functions build a new criterion and matcher at each step. The hook runs the original
function, and modifies the criterion that it builds.
"""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ioukit._measure import Measure
from ioukit.compat._detr_matcher import adapt_matcher
from ioukit.compat._hook import Hook, make_unsupported_error
from ioukit.compat._overrides import rebind_globals
from ioukit.compat._pair_loss import PairLoss


class ModelFamily(NamedTuple):
    """The criterion's class name, and the config keys of the two GIoU weights."""

    criterion_name: str
    loss_weight_key: str = "giou_loss_coefficient"
    matcher_weight_key: str = "giou_cost"


MODEL_FAMILIES = {
    "ForObjectDetectionLoss": ModelFamily("ImageLoss"),
    "ForSegmentationLoss": ModelFamily("ImageLoss"),
    "DeformableDetrForObjectDetectionLoss": ModelFamily("DeformableDetrImageLoss"),
    "RTDetrForObjectDetectionLoss": ModelFamily(
        "RTDetrLoss", "weight_loss_giou", "matcher_giou_cost"
    ),
}
"""By the name of the loss function."""


@dataclass(eq=False)
class LossFunction(Hook):
    stored_name = "transformers.loss_function"
    original: Callable[..., Any]
    loss: PairLoss | None = None
    matcher: Measure | None = None

    @property
    def family(self) -> ModelFamily:
        return MODEL_FAMILIES[self.original.__name__]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # torch.compile would confuse a rebound function with its original. The criterion's host
        # synchronizations break the graph anyway.
        return torch.compiler.disable(self._compute_losses)(*args, **kwargs)

    def _compute_losses(self, *args: Any, **kwargs: Any) -> Any:
        unused_hooks = {name for name in ("loss", "matcher") if getattr(self, name) is not None}
        criterion_name = self.family.criterion_name
        criterion_class = inspect.unwrap(self.original).__globals__[criterion_name]

        def compute_box_losses(outputs: Any, targets: Any, indices: Any, num_boxes: Any) -> Any:
            assert compute_pair_losses is not None
            unused_hooks.discard("loss")
            pred, target = _gather_matched_boxes(outputs["pred_boxes"], targets, indices)
            return {
                "loss_bbox": (pred - target).abs().sum() / num_boxes,
                "loss_giou": compute_pair_losses(pred, target).sum() / num_boxes,
            }

        def build_criterion(*args: Any, **kwargs: Any) -> Any:
            criterion = criterion_class(*args, **kwargs)
            if self.loss is not None:
                criterion.loss_boxes = compute_box_losses
            if self.matcher is not None:
                adapt_matcher(criterion, self.matcher, lambda: unused_hooks.discard("matcher"))
            return criterion

        # The number of terms differs between ranks: RT-DETR has no denoising terms for a batch
        # without boxes, and LayerDrop skips auxiliary terms at random.
        with self.loss.join_ranks() if self.loss else nullcontext() as compute_pair_losses:
            loss_function = rebind_globals(self.original, **{criterion_name: build_criterion})
            result = loss_function(*args, **kwargs)
        if unused_hooks:
            raise make_unsupported_error(
                f"{self.original.__name__} ran without calling the adapter's {min(unused_hooks)}"
            )
        return result


def _gather_matched_boxes(boxes: Tensor, targets: Any, indices: Any) -> tuple[Tensor, Tensor]:
    pred = [image[rows] for image, (rows, _) in zip(boxes, indices, strict=True)]
    target = [image["boxes"][rows] for image, (_, rows) in zip(targets, indices, strict=True)]
    return torch.cat(pred), torch.cat(target)
