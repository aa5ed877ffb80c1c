"""The hooks that change the box loss and the assigner of an Ultralytics criterion.

A model rebuilds its criterion, so one hook replaces `init_criterion`. `YOLO.train` rebuilds the
model too, so there a callback modifies the trainer's criteria, which checkpoints omit.
"""

import inspect
from contextvars import ContextVar
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ioukit._measure import uses_feature_map_units
from ioukit._migrations.states import remove_stored_overlap
from ioukit.compat._hook import Hook, ReboundHook, make_unsupported_error
from ioukit.compat._overrides import ReboundMethod, check_attribute_is_used, record_call
from ioukit.compat._pair_loss import PairLoss
from ioukit.compat._ultralytics import OVERLAP_NAMES
from ioukit.compat._ultralytics.assigner import AssignerForward, AssignerOverlap

_ARGUMENTS: ContextVar[dict[str, Any]] = ContextVar("arguments")
"""Those of the running `BboxLoss.forward`."""
TUNING_ERROR = "YOLO.tune drops callbacks in its trials. Call YOLO.train for each instead"


@dataclass(eq=False)
class BoxLossForward(ReboundHook):
    """Replaces `BboxLoss.forward`: runs it with `1 - loss` as its overlap function."""

    stored_name = "ultralytics.box_loss"
    module: Any
    loss: PairLoss

    def __post_init__(self) -> None:
        super().__post_init__()
        module_class = type(self.module)
        if not {"fg_mask", "stride"} <= set(inspect.signature(module_class.forward).parameters):
            raise make_unsupported_error(
                f"{module_class.__name__}.forward has no parameters fg_mask and stride"
            )

    def _bind_code(self) -> Any:
        wrappers = {OVERLAP_NAMES[self.loss.module.fmt]: lambda _: self._compute_overlaps}
        return ReboundMethod(self.module, "forward", wrappers)

    def _run_code(self, *args: Any, **kwargs: Any) -> Any:
        signature = inspect.signature(type(self.module).forward)
        _ARGUMENTS.set(signature.bind(None, *args, **kwargs).arguments)
        return self.bound_code(*args, **kwargs)

    def _compute_overlaps(self, pred: Tensor, target: Tensor, *_: Any, **__: Any) -> Tensor:
        record_call()
        arguments, measure = _ARGUMENTS.get(), self.loss.measure
        if measure is None or not uses_feature_map_units(measure):
            scale = arguments["stride"][arguments["fg_mask"].nonzero()[:, 1]].float()
            if pred.shape[-1] == 5:  # the angle is not scaled
                scale = torch.nn.functional.pad(scale.expand(-1, 4), (0, 1), value=1)
            pred, target = pred * scale, target * scale
        # The weights are (N, 1), and would broadcast a result of (N,) to (N, N).
        return 1 - self.loss(pred, target)[:, None]


def get_head_criteria(criterion: Any) -> list[Any]:
    """Return the criteria that have a box loss. An end-to-end model has two."""
    is_end_to_end = hasattr(criterion, "one2one")
    heads = [criterion.one2many, criterion.one2one] if is_end_to_end else [criterion]
    for head in heads:
        if not (hasattr(head, "bbox_loss") and hasattr(head, "assigner")):
            raise make_unsupported_error(f"{type(head).__name__} has no task-aligned box loss")
    return heads


def adapt_criterion(
    criterion: Any, loss: PairLoss | None = None, assigner: AssignerOverlap | None = None
) -> None:
    """Attach the hooks that are not None to `criterion`. This is idempotent."""
    for head in get_head_criteria(criterion):
        if loss is not None:
            _adapt_box_loss(head, loss)
        if assigner is not None:
            _adapt_assigner(head, assigner)


def _adapt_box_loss(head: Any, loss: PairLoss) -> None:
    if not head.hyp.box:
        raise make_unsupported_error("the setting `box` is 0, so the loss has no weight")
    check_attribute_is_used(head, "bbox_loss")
    head.bbox_loss.forward = BoxLossForward(head.bbox_loss, loss)


def _adapt_assigner(head: Any, overlap: AssignerOverlap) -> None:
    pose_assigner = getattr(import_module("ultralytics.utils.tal"), "PoseTaskAlignedAssigner", ())
    if isinstance(head.assigner, pose_assigner):
        raise make_unsupported_error(
            "this pose model assigns by keypoints (OKS), not by box overlap"
        )
    remove_stored_overlap(head.assigner)
    head.assigner.forward = AssignerForward(head.assigner, overlap)


@dataclass(eq=False, repr=False)
class CriterionFactory(Hook):
    """Replaces `model.init_criterion`."""

    stored_name = "ultralytics.init_criterion"
    model: Any
    loss: PairLoss | None = None
    assigner: AssignerOverlap | None = None

    def __call__(self) -> Any:
        criterion = type(self.model).init_criterion(self.model)
        adapt_criterion(criterion, self.loss, self.assigner)
        return criterion

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # The model is not loaded yet, so its criterion is updated at its first use.
        vars(self.model)["loss"] = CriterionUpdate(self.model)


@dataclass(eq=False, repr=False)
class CriterionUpdate(Hook):
    """Replaces `model.loss` for one call, to update a criterion that another Ultralytics built."""

    stored_name = "ultralytics.criterion_update"
    model: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model, factory = self.model, self.model.init_criterion
        vars(model).pop("loss", None)
        if getattr(model, "criterion", None) is not None and isinstance(factory, CriterionFactory):
            model.criterion = _merge_attributes(model.criterion, factory())
            adapt_criterion(model.criterion, factory.loss, factory.assigner)
        return model.loss(*args, **kwargs)


def _merge_attributes(stored: Any, current: Any) -> Any:
    """Add the attributes that `stored` lacks. It keeps its own, such as a loss schedule."""
    if stored is current or not type(stored).__module__.startswith("ultralytics."):
        return stored
    if type(stored) is not type(current):
        return current
    for name, value in vars(current).items():
        vars(stored)[name] = _merge_attributes(vars(stored).get(name, value), value)
    return stored


@dataclass(eq=False)
class TrainerCallback(Hook):
    """Adapts the criteria of a trainer at the start of each epoch."""

    stored_name = "ultralytics.trainer"
    loss: PairLoss | None = None
    assigner: AssignerOverlap | None = None

    def __call__(self, trainer: Any) -> None:
        models = [import_module("ultralytics.utils.torch_utils").unwrap_model(trainer.model)]
        if trainer.ema:  # its criterion computes the validation loss
            models.append(trainer.ema.ema)
        for model in models:
            if getattr(model, "criterion", None) is None:
                model.criterion = model.init_criterion()
            adapt_criterion(model.criterion, self.loss, self.assigner)
