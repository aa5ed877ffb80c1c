"""Any loss, and any matching measure, for Hugging Face's detectors."""

from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch

from ioukit._measure import Measure, get_length_parameters
from ioukit.compat._detr import OVERLAP_NAME, LossFunction
from ioukit.compat._hook import make_unsupported_error
from ioukit.compat._overrides import check_attribute_is_used, refers_to_global
from ioukit.compat._pair_loss import Loss, PairLoss, validate_ranking_measure

if not TYPE_CHECKING:
    from ioukit._migrations.adapters import get_removed_object as __getattr__  # noqa: F401

__all__ = ["set_loss", "set_matcher"]


def set_loss(model: torch.nn.Module, loss: Loss) -> None:
    """Replace the GIoU loss in the main, auxiliary, encoder and denoising terms of one model.

    The loss keeps GIoU's weight from the config, and the name `loss_giou`. The matcher is
    unchanged.

    Args:
        model: A detector such as `DFineForObjectDetection` or `RfDetrForObjectDetection`. It is
            modified in place.
        loss: A measure, its name, an `ik.nn.IoULoss` or an `ik.nn.WiseIoULoss`. It gets the matched
            predictions and targets, each (N, 4), in normalized coordinates.

    Raises:
        TypeError: If `model` is wrapped, or its loss function has no GIoU term.
        ValueError: If a parameter of the measure is in pixels.
        RuntimeError: If the loss cannot take effect, as when its weight is 0.
    """
    hook, pair_loss = _get_hook(model), PairLoss(loss, "xyxy")
    _check_weight(model, is_matcher=False)
    if pair_loss.measure is not None:
        _check_normalized_units(pair_loss.measure)
    _install_hook(model, replace(hook, loss=pair_loss))


def set_matcher(model: torch.nn.Module, measure: Measure | str) -> None:
    """Run one model's matcher as `ik.match_hungarian`, with `measure` in place of GIoU.

    With `"giou"`, the matches are the model's own, ties aside. A matcher with terms or rules of its
    own, such as a token or mask cost, gets only GIoU replaced.

    Args:
        model: A detector, as for `set_loss`. It is modified in place.
        measure: A measure that ranks pairs, or its name. It gets the predictions and then the
            targets, in normalized coordinates.

    Raises:
        TypeError: If `model` is wrapped, or its loss function has no GIoU term.
        ValueError: If `measure` is only a loss, or has a parameter in pixels.
        RuntimeError: If the measure cannot take effect, as when its weight is 0.
    """
    hook, measure = _get_hook(model), validate_ranking_measure(measure, "xyxy", "a matcher")
    _check_weight(model, is_matcher=True)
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
    if not refers_to_global(function, OVERLAP_NAME):
        raise TypeError(
            f"model must have a loss function that calls {OVERLAP_NAME}; "
            f"got {type(model).__name__}, with {getattr(function, '__name__', repr(function))}"
        )
    return LossFunction(function)


def _install_hook(model: Any, hook: LossFunction) -> None:
    check_attribute_is_used(model, "loss_function")
    model.loss_function = hook


def _check_weight(model: Any, *, is_matcher: bool) -> None:
    """The matcher's weight has a name such as `giou_cost`, and the loss's `weight_loss_giou`."""
    for key, value in vars(model.config).items():
        if "giou" in key and ("cost" in key) == is_matcher and value == 0:
            raise make_unsupported_error(f"config.{key} is 0, so the term has no weight")


def _check_normalized_units(measure: Measure) -> None:
    """A length in pixels, such as NWD's default constant, would make its term almost constant."""
    for name, value in get_length_parameters(measure).items():
        lengths = value if isinstance(value, tuple) else (value,)
        if any(length is not None and length > 1 for length in lengths):
            raise ValueError(
                f"DETR's boxes are in normalized coordinates, so the length {name} of "
                f"{measure.name} must be at most 1; got {value}. Divide it by the image size"
            )
