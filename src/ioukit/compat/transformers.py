"""Any loss, and any matching measure, for Hugging Face's DETR and RT-DETR families."""

from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch

from ioukit._measure import Measure, get_length_parameters
from ioukit.compat._detr import MODEL_FAMILIES, LossFunction
from ioukit.compat._hook import make_unsupported_error
from ioukit.compat._overrides import check_attribute_is_used, rebind_globals
from ioukit.compat._pair_loss import Loss, PairLoss, validate_ranking_measure

if not TYPE_CHECKING:
    from ioukit.compat._migrations import get_removed_object as __getattr__  # noqa: F401

__all__ = ["set_loss", "set_matcher"]


def set_loss(model: torch.nn.Module, loss: Loss) -> None:
    """Replace the GIoU loss in the main, auxiliary and denoising terms of one model.

    The loss keeps GIoU's weight from the config, and the name `loss_giou`. The matcher is
    unchanged.

    Args:
        model: A detector such as `DetrForObjectDetection` or `RTDetrForObjectDetection`. It is
            modified in place.
        loss: A measure, its name, an `ik.nn.IoULoss` or an `ik.nn.WiseIoULoss`. It gets the matched
            predictions and targets, each (N, 4), in normalized coordinates.

    Raises:
        TypeError: If `model` is wrapped, or belongs to another family.
        ValueError: If a parameter of the measure is in pixels.
        RuntimeError: If the loss cannot take effect, as when its weight is 0.
    """
    hook, pair_loss = _get_hook(model), PairLoss(loss, "cxcywh")
    _check_weight(model, hook.family.loss_weight_key)
    if pair_loss.measure is not None:
        _check_normalized_units(pair_loss.measure)
    _install_hook(model, replace(hook, loss=pair_loss))


def set_matcher(model: torch.nn.Module, measure: Measure | str) -> None:
    """Run one model's matcher as `ik.match_hungarian`, with `measure` in place of GIoU.

    All images and decoder layers are matched in one call, with the config's weights and class
    cost. With `"giou"`, the matches are the model's own, ties aside.

    Args:
        model: A detector, as for `set_loss`. It is modified in place.
        measure: A measure that ranks pairs, or its name. It gets the predictions and then the
            targets, in normalized coordinates.

    Raises:
        TypeError: If `model` is wrapped, or belongs to another family.
        ValueError: If `measure` is only a loss, or has a parameter in pixels.
        RuntimeError: If the measure cannot take effect, as when its weight is 0.
    """
    hook, measure = _get_hook(model), validate_ranking_measure(measure, "xyxy", "a matcher")
    _check_weight(model, hook.family.matcher_weight_key)
    _check_normalized_units(measure)
    _install_hook(model, replace(hook, matcher=measure))


def _get_hook(model: Any) -> LossFunction:
    """Return the model's hook, or a new one that changes nothing."""
    if not isinstance(model, import_module("transformers").PreTrainedModel):
        raise TypeError(
            "model must be a Hugging Face detector itself, before any wrapping; "
            f"got {type(model).__name__}"
        )
    function = model.loss_function
    if isinstance(function, LossFunction):
        return function
    name = getattr(function, "__name__", repr(function))
    if name not in MODEL_FAMILIES or not function.__module__.startswith("transformers."):
        raise TypeError(
            "model must have the loss function of DETR, Deformable DETR or RT-DETR; "
            f"got {type(model).__name__}, with {name}"
        )
    return LossFunction(function)


def _install_hook(model: Any, hook: LossFunction) -> None:
    check_attribute_is_used(model, "loss_function")
    # Raises now, instead of at the first training step.
    rebind_globals(hook.original, **{hook.family.criterion_name: None})
    model.loss_function = hook


def _check_weight(model: Any, key: str) -> None:
    if not getattr(model.config, key, 0):
        raise make_unsupported_error(f"config.{key} is 0 or missing, so the term has no weight")


def _check_normalized_units(measure: Measure) -> None:
    """A length in pixels, such as NWD's default constant, would make its term almost constant."""
    for name, value in get_length_parameters(measure).items():
        lengths = value if isinstance(value, tuple) else (value,)
        if any(length is not None and length > 1 for length in lengths):
            raise ValueError(
                f"DETR's boxes are in normalized coordinates, so the length {name} of "
                f"{measure.name} must be at most 1; got {value}. Divide it by the image size"
            )
