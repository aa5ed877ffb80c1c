"""The private classes that pickles from release 0.2.0 refer to.

Each converts its stored attributes to those of a current hook, and is pickled again as that hook.
"""

from typing import Any

from ioukit.compat import _detr, _pair_loss, _torchvision
from ioukit.compat._hook import UnsupportedCall
from ioukit.compat._ultralytics import assigner, criterion

State = dict[str, Any]


class PairLoss(_pair_loss.PairLoss):
    def __setstate__(self, state: State) -> None:
        self.module = state["module"]


class _LossFunction(_detr.LossFunction):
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
