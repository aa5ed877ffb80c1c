"""Run the Hungarian matcher of a Hugging Face criterion as `ik.match_hungarian`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ioukit._measure import Measure
from ioukit._operators.assignment.hungarian import MatchingCost, match_with_cost
from ioukit.compat._hook import make_unsupported_error

type Indices = list[tuple[Tensor, Tensor]]
"""For each image, its matched predictions in ascending order, and their targets."""

_FOCAL_EPSILON = 1e-8
"""Transformers adds it to each probability, which changes the cost of very confident logits."""
_PADDING_LABEL = -(2**31)


def adapt_matcher(criterion: Any, measure: Measure, on_call: Callable[[], None]) -> None:
    """Match all decoder layers in one call, which the criterion's matcher then looks up."""
    cost, compute_losses = _read_cost(criterion.matcher), criterion.forward
    matches_by_boxes: dict[int, Indices] = {}

    def match_and_compute_losses(outputs: Any, targets: Any) -> Any:
        layers = [outputs, *outputs.get("auxiliary_outputs", ())]
        layers = [x for x in layers if x["logits"].shape == outputs["logits"].shape]
        keys = [id(x["pred_boxes"]) for x in layers]
        if len(set(keys)) == len(keys):
            matches = _match_layers(layers, targets, measure, cost)
            matches_by_boxes.update(zip(keys, matches, strict=True))
        return compute_losses(outputs, targets)

    def get_matches(outputs: Any, targets: Any) -> Indices:
        on_call()
        matches = matches_by_boxes.pop(id(outputs["pred_boxes"]), None)
        return matches or _match_layers([outputs], targets, measure, cost)[0]

    criterion.forward, criterion.matcher.forward = match_and_compute_losses, get_matches


def _read_cost(matcher: Any) -> MatchingCost:
    name = type(matcher).__name__
    if name not in ("HungarianMatcher", "DeformableDetrHungarianMatcher", "RTDetrHungarianMatcher"):
        raise make_unsupported_error(f"the cost of {name} is unknown")
    weights = matcher.class_cost, matcher.bbox_cost, matcher.giou_cost
    if name == "DeformableDetrHungarianMatcher":
        return MatchingCost("focal", *weights, focal_epsilon=_FOCAL_EPSILON)
    if name == "RTDetrHungarianMatcher" and matcher.use_focal_loss:
        return MatchingCost("focal", *weights, matcher.alpha, matcher.gamma, _FOCAL_EPSILON)
    return MatchingCost("softmax", *weights)


def _match_layers(
    layers: Sequence[Any], targets: Any, measure: Measure, cost: MatchingCost
) -> list[Indices]:
    """The indices stay on the device, and their lengths follow from shapes alone."""
    pred, logits = (
        torch.stack([x[key].detach() for x in layers]) for key in ("pred_boxes", "logits")
    )
    dtype = torch.promote_types(pred.dtype, torch.float32)
    boxes = pad_sequence([x["boxes"].reshape(-1, 4).to(dtype) for x in targets], batch_first=True)
    labels = [x["class_labels"].long() for x in targets]
    padded = pad_sequence(labels, batch_first=True, padding_value=_PADDING_LABEL)
    valid, query_count = padded != _PADDING_LABEL, pred.shape[2]
    matches = match_with_cost(pred, boxes, logits, padded, valid, measure, "cxcywh", cost)
    queries, order = matches.where(matches >= 0, query_count).sort()
    counts = [min(len(x), query_count) for x in labels]
    return [
        [
            (rows[:count], columns[:count])
            for rows, columns, count in zip(*layer, counts, strict=True)
        ]
        for layer in zip(queries, order, strict=True)
    ]
