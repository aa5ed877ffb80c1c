"""The hook that replaces `model.loss_function` in Hugging Face's detectors.

Every criterion and matcher there calls the globals `generalized_box_iou` and `box_iou`. The hook
runs a copy of the loss function, and of the classes that it builds, with those two replaced.
"""

from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor

from ioukit._measure import Measure
from ioukit._operators.convert import convert
from ioukit.compat._detr_matcher import LayerMatcher
from ioukit.compat._hook import ReboundHook, make_unsupported_error
from ioukit.compat._lazy_matrix import make_lazy_matrix
from ioukit.compat._overrides import rebind_globals
from ioukit.compat._pair_loss import PairLoss
from ioukit.compat._rule_check import RuleCheck, describe_arguments, make_scene_boxes
from ioukit.measures import giou, iou

OVERLAP_NAME = "generalized_box_iou"


@dataclass
class _Step:
    """The state of one call of the loss function."""

    compute_pair_losses: Callable[[Tensor, Tensor], Tensor] | None
    layer_matcher: LayerMatcher | None
    used_hooks: set[str] = field(default_factory=set)
    is_matching: bool = False


_STEP: ContextVar[_Step] = ContextVar("step")
"""It is local to a thread, since the replicas of `DataParallel` share one hook."""


@dataclass(eq=False)
class LossFunction(ReboundHook):
    stored_name = "transformers.loss_function"
    original: Callable[..., Any]
    loss: PairLoss | None = None
    matcher: Measure | None = None

    @cached_property
    def matcher_check(self) -> RuleCheck:
        return RuleCheck("Transformers' matcher")

    @cached_property
    def overlap_check(self) -> RuleCheck:
        return RuleCheck("Transformers' box overlap")

    def _bind_code(self) -> Any:
        wrappers = {
            OVERLAP_NAME: lambda original: partial(self._compute_giou, original),
            "box_iou": lambda original: partial(self._compute_iou, original),
        }
        return rebind_globals(self.original, wrappers, _adapt_class)

    def _run_code(self, *args: Any, **kwargs: Any) -> Any:
        matcher = None if self.matcher is None else LayerMatcher(self.matcher, self.matcher_check)
        # The number of terms differs between ranks: RT-DETR has no denoising terms for a batch
        # without boxes, and LayerDrop skips auxiliary terms at random.
        with self.loss.join_ranks() if self.loss else nullcontext() as compute_pair_losses:
            _STEP.set(step := _Step(compute_pair_losses, matcher))
            result = self.bound_code(*args, **kwargs)
        for name in "loss", "matcher":
            if getattr(self, name) is not None and name not in step.used_hooks:
                raise make_unsupported_error(
                    f"{self.original.__name__} ran without calling the adapter's {name}"
                )
        return result

    def _compute_giou(self, original: Any, a: Tensor, b: Tensor, *args: Any, **kwargs: Any) -> Any:
        step = _STEP.get()
        if step.is_matching:
            if self.matcher is None:
                return original(a, b, *args, **kwargs)
            step.used_hooks.add("matcher")
            return self.matcher.pairwise(a, b)
        if (compute_losses := step.compute_pair_losses) is None:
            measure = self._select_measure(giou, original, args, kwargs)
            return make_lazy_matrix(a, b, measure, partial(original, a, b, *args, **kwargs))
        step.used_hooks.add("loss")

        def compute_overlaps(pred: Tensor, target: Tensor) -> Tensor:
            return 1 - compute_losses(pred, target)

        def compute_matrix() -> Tensor:
            return compute_overlaps(*torch.broadcast_tensors(a.unsqueeze(-2), b.unsqueeze(-3)))

        return make_lazy_matrix(a, b, compute_overlaps, compute_matrix)

    def _compute_iou(self, original: Any, a: Tensor, b: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Return the IoU, which feeds class targets whatever the loss is, and the union."""
        compute_matrices = cache(partial(original, a, b, *args, **kwargs))
        if self._select_measure(iou, original, args, kwargs) is None:
            return compute_matrices()
        return (
            make_lazy_matrix(a, b, iou, lambda: compute_matrices()[0]),
            make_lazy_matrix(a, b, None, lambda: compute_matrices()[1]),
        )

    def _select_measure(self, measure: Measure, original: Any, args: Any, kwargs: Any) -> Any:
        """Return `measure` if it is what the framework's function computes, or else None."""

        def run_scene(rule: Any) -> Any:
            boxes = convert(make_scene_boxes(1, 16)[0], "cxcywh", "xyxy")
            if rule is measure:
                return measure.pairwise(boxes, boxes)
            values = rule(boxes, boxes, *args, **kwargs)
            if measure is iou:
                values, _ = values
            return values

        settings = original, describe_arguments(args, kwargs)
        return self.overlap_check.select_copy(settings, run_scene, original, [measure])


def _adapt_class(cls: type) -> dict[str, Any]:
    if not issubclass(cls, torch.nn.Module):
        return {}
    return {"__call__": _call_matcher if cls.__name__.endswith("Matcher") else _call_criterion}


def _call_criterion(criterion: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    if (layer_matcher := _STEP.get().layer_matcher) is not None:
        layer_matcher.record_call(criterion, args)
    return torch.nn.Module.__call__(criterion, *args, **kwargs)


def _call_matcher(matcher: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    step = _STEP.get()
    was_matching, step.is_matching = step.is_matching, True
    try:
        if step.layer_matcher and (matches := step.layer_matcher.match(matcher, args, kwargs)):
            step.used_hooks.add("matcher")
            return matches
        return torch.nn.Module.__call__(matcher, *args, **kwargs)
    finally:
        step.is_matching = was_matching
