"""ioukit's measures inside other libraries: torchmetrics, torchvision, transformers, Ultralytics.

Import the module that you need. Only `torchmetrics` imports its library before it is given a model.
"""

from importlib import import_module
from typing import Any

_STATE_VERSION = 2

# Pickles hold these keys, so they never change. The classes may move or be renamed.
_HOOK_CLASSES = {
    "pair_loss": "_pair_loss.PairLoss",
    "unsupported_call": "_hook.UnsupportedCall",
    "torchvision.fcos_loss": "_torchvision.FCOSLoss",
    "torchvision.regression_loss": "_torchvision.RegressionLoss",
    "torchvision.roi_heads_forward": "_torchvision.RoIHeadsForward",
    "transformers.loss_function": "_detr.LossFunction",
    "ultralytics.assigner_forward": "_ultralytics.assigner.AssignerForward",
    "ultralytics.assigner_overlap": "_ultralytics.assigner.AssignerOverlap",
    "ultralytics.box_loss": "_ultralytics.criterion.BoxLossForward",
    "ultralytics.criterion_update": "_ultralytics.criterion.CriterionUpdate",
    "ultralytics.init_criterion": "_ultralytics.criterion.CriterionFactory",
    "ultralytics.metric": "_ultralytics.inference.MetricCallback",
    "ultralytics.nms": "_ultralytics.inference.NMSCallback",
    "ultralytics.trainer": "_ultralytics.criterion.TrainerCallback",
}


def restore_hook(name: str, version: int) -> Any:
    """Create an empty adapter hook, whose state `pickle` then sets.

    The pickle of an adapted model refers to this function instead of private classes, so that it
    loads in later releases. There is no need to call it yourself.

    Args:
        name: The hook's stored name, such as `"torchvision.regression_loss"`.
        version: The version of its stored state.

    Returns:
        The uninitialized hook.

    Raises:
        ValueError: If a newer release of ioukit stored the hook.
    """
    if version > _STATE_VERSION or name not in _HOOK_CLASSES:
        raise ValueError(
            f"cannot load the adapter hook {name!r} with state version {version}: "
            "a newer release stored it. Upgrade ioukit"
        )
    module_name, class_name = _HOOK_CLASSES[name].rsplit(".", 1)
    return object.__new__(getattr(import_module(f"{__name__}.{module_name}"), class_name))
