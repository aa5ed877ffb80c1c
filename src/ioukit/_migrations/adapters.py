"""The adapters' hooks as earlier releases stored them.

Release 0.3.0 stored a name and state version 1. Release 0.2.0 stored the path of a private class.
"""

from typing import Any

from ioukit.compat import _detr, _pair_loss, _torchvision
from ioukit.compat._hook import HOOK_CLASSES, Hook, UnsupportedCall
from ioukit.compat._ultralytics import assigner, criterion, inference  # noqa: F401

State = dict[str, Any]


def create_hook(name: str, version: int) -> Any:
    """This module imports every hook. One without a class for `version` has not changed since."""
    if version > Hook.state_version or (name, Hook.state_version) not in HOOK_CLASSES:
        raise ValueError(
            f"cannot load the adapter hook {name!r} with state version {version}: "
            "a newer release stored it. Upgrade ioukit"
        )
    return object.__new__(HOOK_CLASSES.get((name, version), HOOK_CLASSES[name, Hook.state_version]))


class _LossFunctionVersion1(_detr.LossFunction):
    state_version = 1

    def __setstate__(self, state: State) -> None:
        vars(self).update(state)
        if self.loss is not None:
            self.loss.module.fmt = "xyxy"  # instead of cxcywh


class _AssignerForwardVersion1(assigner.AssignerForward):
    state_version = 1

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The overlap was an attribute of the assigner, which loads after this hook."""
        overlap = vars(self.assigner).pop("iou_calculation")
        self.assigner.forward = assigner.AssignerForward(self.assigner, overlap)
        return self.assigner.forward(*args, **kwargs)


class PairLoss(_pair_loss.PairLoss):
    def __setstate__(self, state: State) -> None:
        self.module = state["module"]


class _LossFunction(_LossFunctionVersion1):
    def __setstate__(self, state: State) -> None:
        super().__setstate__(
            {"original": state["stock"], "loss": state["loss"], "matcher": state["matcher"]}
        )


class _BoxTerms(criterion.BoxLossForward):
    def __setstate__(self, state: State) -> None:
        self.module, self.loss = state["module"], state["loss"]


class _LossChange:
    """Pickles hold its bound method `to_trainer`, which they look up by name."""

    loss: _pair_loss.PairLoss

    @property
    def to_trainer(self) -> criterion.TrainerCallback:
        return criterion.TrainerCallback(loss=self.loss)


class _AssignerChange:
    """Pickles hold its bound methods `overlaps` and `to_trainer`."""

    @property
    def overlaps(self) -> assigner.AssignerOverlap:
        return assigner.AssignerOverlap(**vars(self))

    @property
    def to_trainer(self) -> criterion.TrainerCallback:
        return criterion.TrainerCallback(assigner=self.overlaps)


class _InitCriterion(criterion.CriterionFactory):
    def __setstate__(self, state: State) -> None:
        changes = state["changes"]
        loss = changes[_LossChange].loss if _LossChange in changes else None
        overlap = changes[_AssignerChange].overlaps if _AssignerChange in changes else None
        super().__setstate__({"model": state["model"], "loss": loss, "assigner": overlap})


_REMOVED_OBJECTS = {
    "_AssignerChange": _AssignerChange,
    "_BoxTerms": _BoxTerms,
    "_InitCriterion": _InitCriterion,
    "_LossChange": _LossChange,
    "_LossFunction": _LossFunction,
    "_RegressionLoss": _torchvision.RegressionLoss,
    "_refuse_to_script": UnsupportedCall(_torchvision.SCRIPTING_ERROR),
    "_refuse_to_tune": UnsupportedCall(criterion.TUNING_ERROR),
}


def get_removed_object(name: str) -> Any:
    """The module `__getattr__` of each adapter, whose path such pickles hold."""
    if name not in _REMOVED_OBJECTS:
        raise AttributeError(f"this module of ioukit.compat has no attribute {name!r}")
    return _REMOVED_OBJECTS[name]
