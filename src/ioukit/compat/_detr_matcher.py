"""Run the Hungarian matcher of a Hugging Face criterion as `ik.match_hungarian`."""

import inspect
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ioukit._measure import Measure
from ioukit._operators.assignment.hungarian import MatchingCost, match_with_cost
from ioukit.compat._overrides import make_view
from ioukit.compat._rule_check import (
    NotApplicableError,
    RuleCheck,
    describe_arguments,
    make_scene_boxes,
    make_uniform_values,
)
from ioukit.measures import giou

type Indices = list[tuple[Tensor, Tensor]]
"""For each image, its matched predictions in ascending order, and their targets."""
type Rule = tuple[MatchingCost, int]
"""The cost, and the number of query groups. Each group is matched to all targets."""

_FOCAL_EPSILON = 1e-8
"""Transformers adds it to each probability, which changes the cost of very confident logits."""
_PADDING_LABEL = -(2**31)
_SCENE_QUERY_COUNT, _SCENE_TARGET_COUNTS = 50, (40, 0, 60, 9, 45, 30)
"""With so many competing targets, a small change of a cost changes some match."""


class LayerMatcher:
    """Answers the calls of a criterion's matcher during one step."""

    def __init__(self, measure: Measure, check: RuleCheck) -> None:
        self._measure, self._check = measure, check
        self._layers: dict[tuple[int, int], Any] = {}
        self._targets: Any = None
        self._needs_host_indices = False
        self._matches: dict[Any, Indices] = {}

    def record_call(self, criterion: Any, args: Sequence[Any]) -> None:
        """Record the layers that the criterion is about to match."""
        self._layers, self._targets, self._matches = {}, None, {}
        if len(args) >= 2 and isinstance(outputs := args[0], dict):
            layers = [outputs, *(outputs.get("auxiliary_outputs") or ())]
            self._layers, self._targets = {_identify_layer(x): x for x in layers}, args[1]
        # DEIMv2 reads each index with `item`, which would synchronize.
        self._needs_host_indices = getattr(criterion, "use_dense_one_to_one", False)

    def match(self, matcher: Any, args: Any, kwargs: Any) -> Indices | None:
        """Return the matches, or None if the framework's matcher must compute them."""
        settings: Any = type(matcher), describe_arguments(args, vars(matcher) | kwargs)
        run_scene = partial(_run_scene, matcher, args, kwargs)
        rule = self._check.select_copy(
            settings, run_scene, None, _list_rules(matcher, args, kwargs)
        )
        if rule is None:
            return None
        outputs, targets = args[:2]
        key, logits = _identify_layer(outputs), outputs["logits"]
        options = targets, self._measure, rule, self._needs_host_indices
        if not (targets is self._targets and key in self._layers and _prefers_one_call(logits)):
            return _match_layers([outputs], *options)[0]
        if (rule, key) not in self._matches:
            layers = {k: x for k, x in self._layers.items() if x["logits"].shape == logits.shape}
            matches = _match_layers(list(layers.values()), *options)
            self._matches.update(((rule, k), x) for k, x in zip(layers, matches, strict=True))
        return self._matches[rule, key]


def _identify_layer(outputs: Any) -> tuple[int, int]:
    return id(outputs.get("pred_boxes")), id(outputs.get("logits"))


def _prefers_one_call(logits: Tensor) -> bool:
    """A device solves all layers in parallel. On the CPU, stacking them would only add a copy."""
    return not logits.is_cpu


def _get_original_class(matcher: Any) -> Any:
    return type(matcher).__bases__[0]


def _count_groups(matcher: Any, args: Any, kwargs: Any) -> int:
    signature = inspect.signature(_get_original_class(matcher).forward)
    return int(signature.bind(matcher, *args, **kwargs).arguments.get("group_detr", 1))


def _list_rules(matcher: Any, args: Any, kwargs: Any) -> Iterator[Rule]:
    """Yield each rule that the matcher may have. The check selects one."""
    weights = matcher.class_cost, matcher.bbox_cost, matcher.giou_cost
    focal = getattr(matcher, "alpha", 0.25), getattr(matcher, "gamma", 2.0), _FOCAL_EPSILON
    for cost in MatchingCost("focal", *weights, *focal), MatchingCost("softmax", *weights):
        yield cost, _count_groups(matcher, args, kwargs)


class _SceneRecord(dict[str, Any]):
    """It has all the keys of a real record, and detects the use of one that the scene lacks."""

    def __init__(self, real_record: Any, **values: Tensor) -> None:
        super().__init__(dict.fromkeys(real_record, NotImplemented), **values)

    def __getitem__(self, key: str) -> Any:
        if (value := super().__getitem__(key)) is NotImplemented:
            raise NotApplicableError
        return value


def _run_scene(matcher: Any, args: Any, kwargs: Any, rule: Rule | None) -> list[Any]:
    """Match with GIoU by `rule`, or by the framework for None. Equal targets give equal results."""
    real_outputs, real_targets, *other_args = args
    shape = len(_SCENE_TARGET_COUNTS), _SCENE_QUERY_COUNT * _count_groups(matcher, args, kwargs)
    values = make_uniform_values(1, *shape, 4)
    outputs = _SceneRecord(
        real_outputs,
        logits=12 * make_uniform_values(2, *shape, 5) - 7,
        pred_boxes=torch.cat([values[..., :2], 0.01 + 0.5 * values[..., 2:]], -1),
    )
    boxes = make_scene_boxes(shape[0], max(_SCENE_TARGET_COUNTS))
    labels = torch.arange(boxes.shape[1], device="cpu") // 2 % 5
    targets = [
        _SceneRecord(real_targets[0], boxes=x[:count], class_labels=labels[:count])
        for x, count in zip(boxes, _SCENE_TARGET_COUNTS, strict=True)
    ]
    if rule is None:
        cls = _get_original_class(matcher)
        indices = cls.forward(make_view(matcher, cls), outputs, targets, *other_args, **kwargs)
    else:
        (indices,) = _match_layers([outputs], targets, giou, rule)
    images = zip(indices, targets, strict=True)
    return [(rows, target["boxes"][columns]) for (rows, columns), target in images]


def _match_layers(
    layers: Sequence[Any], targets: Any, measure: Measure, rule: Rule, to_host: bool = False
) -> list[Indices]:
    """The lengths of the indices follow from shapes alone, so a device does not synchronize."""
    cost, group_count = rule
    if cost.class_cost == "softmax" and layers[0]["logits"].shape[-1] == 1:
        cost = cost._replace(class_weight=0)  # it is constant
    tensors = ([x[key].detach() for x in layers] for key in ("pred_boxes", "logits"))
    pred, logits = (
        torch.unflatten(torch.stack(x) if len(x) > 1 else x[0][None], 2, (group_count, -1))
        for x in tensors
    )
    dtype, query_count = torch.promote_types(pred.dtype, torch.float32), pred.shape[3]
    boxes = pad_sequence([x["boxes"].reshape(-1, 4).to(dtype) for x in targets], batch_first=True)
    labels = [x["class_labels"].long() for x in targets]
    padded = pad_sequence(labels, batch_first=True, padding_value=_PADDING_LABEL)[:, None]
    valid = padded != _PADDING_LABEL
    matches = match_with_cost(pred, boxes[:, None], logits, padded, valid, measure, "cxcywh", cost)
    matches = matches.cpu() if to_host else matches
    queries, order = matches.where(matches >= 0, query_count).sort()
    queries += query_count * torch.arange(group_count, device=queries.device)[:, None]
    counts = [min(len(x), query_count) for x in labels]
    return [
        [
            (rows[:, :count].flatten(), columns[:, :count].flatten())
            for rows, columns, count in zip(*layer, counts, strict=True)
        ]
        for layer in zip(queries, order, strict=True)
    ]
