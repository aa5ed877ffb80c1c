"""DETR's matcher: the optimal one-to-one assignment of predictions to targets."""

from typing import Any, Literal, NamedTuple

import numpy as np

from ioukit._backends import Backend
from ioukit._geometry.formats import FORMATS, AnyFormatName
from ioukit._graph.math import exp, log, log1p
from ioukit._graph.program import Program, Record, trace
from ioukit._graph.scalar import Scalar, divide, maximum, power, total, where
from ioukit._measure import Measure, get_formula, get_parameter_values
from ioukit._measure.batches import (
    flatten_batch,
    get_batch_shape,
    validate_padding_mask,
    validate_per_shape,
)
from ioukit._measure.programs import cache_per_formula, get_pair_program
from ioukit._measure.query import make_query
from ioukit._measure.search_validation import prepare_source
from ioukit._operators.assignment.validation import (
    validate_class_scores,
    validate_labels,
    validate_measure,
)
from ioukit._utils.names import make_choice_error
from ioukit._utils.typing import ArrayLike, Result, Shapes, ShapesLike
from ioukit._utils.validation import validate_number
from ioukit.measures import giou

ClassCost = Literal["focal", "softmax"]
_CLASS_COSTS = ("focal", "softmax")


class MatchingCost(NamedTuple):
    """The terms of the cost. Only adapters change the focal cost's constants."""

    class_cost: ClassCost
    class_weight: float
    l1_weight: float
    measure_weight: float
    focal_alpha: float = 0.25
    focal_gamma: float = 2.0
    focal_epsilon: float = 0.0
    """Added to each probability inside its logarithm."""


def match_hungarian(
    pred: Shapes[Result],
    target: ShapesLike,
    *,
    logits: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    valid: ArrayLike | None = None,
    extra_cost: ArrayLike | None = None,
    measure: Measure | str | None = None,
    fmt: AnyFormatName = "xyxy",
    class_cost: ClassCost = "focal",
    class_weight: float = 2,
    l1_weight: float = 5,
    measure_weight: float = 2,
) -> Result:
    """Match each target to its own prediction, with the lowest total cost, as DETR does.

    A pair costs `class_weight * class cost + l1_weight * L1 - measure_weight * measure(pred,
    target)`, where L1 is the distance of the stored coordinates. A pair with a non-finite cost is
    matched only when nothing else is left. The default weights suit normalized coordinates.

    Args:
        pred: (..., Q, 4), or Q shapes in another format. Decoder layers can be a leading axis.
        target: (..., M, 4). The batch axes of all arrays broadcast.
        logits: (..., Q, C) class logits. Without them, the cost has no class term.
        labels: (..., M) class indices from 0 to C - 1. Required with `logits`.
        valid: (..., M) Boolean mask, False for padding. Padding may hold any values.
        extra_cost: (..., Q, M), added to the cost, such as a token, mask or keypoint term.
        measure: A measure or its name. The default is GIoU, or OKS for poses.
        fmt: The format of `pred` and `target`. DETR's is "cxcywh".
        class_cost: "focal" for sigmoid classifiers, or "softmax" for minus the probability.
        class_weight: The weight of the class cost.
        l1_weight: The weight of the L1 distance. It must be 0 for polygons and masks.
        measure_weight: The weight of the measure.

    Returns:
        The (..., M) int64 index of each target's prediction. It is -1 for padding, and for the
        targets that are left over when there are more than Q.

    Examples:
        >>> pred = [[0.5, 0.5, 0.9, 0.9], [0.0, 0.0, 0.3, 0.3], [0.1, 0.1, 0.4, 0.4]]
        >>> ik.match_hungarian(pred, [[0.1, 0.1, 0.4, 0.5], [0.6, 0.6, 0.9, 0.9]])
        array([2, 0])
    """
    if not isinstance(class_cost, str) or class_cost not in _CLASS_COSTS:
        raise make_choice_error("class_cost", class_cost, _CLASS_COSTS)
    cost = MatchingCost(
        class_cost,
        validate_number(class_weight, "class_weight", minimum=0, finite=True),
        validate_number(l1_weight, "l1_weight", minimum=0, finite=True),
        validate_number(measure_weight, "measure_weight", minimum=0, finite=True),
    )
    return match_with_cost(pred, target, logits, labels, valid, measure, fmt, cost, extra_cost)


def match_with_cost(
    pred: Any,
    target: Any,
    logits: Any,
    labels: Any,
    valid: Any,
    measure: Measure | str | None,
    fmt: str,
    cost: MatchingCost,
    extra_cost: Any = None,
) -> Any:
    """`match_hungarian`, with every term of the cost adjustable."""
    measure, shape_format = validate_measure("match_hungarian", (pred, target), measure, fmt, giou)
    if cost.l1_weight:
        shape_format.check_operation("match_hungarian with l1_weight")
    if (logits is None) != (labels is None):
        missing, present = ("logits", "labels") if logits is None else ("labels", "logits")
        raise TypeError(
            f"the class cost needs both logits and labels; got {present} but no {missing}"
        )
    source = prepare_source(pred, target, ("pred", "target"), shape_format, "..., N", logits)
    backend, pred, target = source.backend, source.a, source.b
    xp, item_ndim = backend.xp, shape_format.element_ndim + 1
    query_count = pred.shape[-item_ndim]
    valid = validate_padding_mask(backend, valid, target, "target", shape_format)
    arrays = {"pred": (pred, item_ndim), "target": (target, item_ndim), "valid": (valid, 1)}
    if extra_cost is not None:
        extra_cost = _validate_extra_cost(backend, extra_cost, pred, query_count, valid.shape[-1])
        arrays["extra_cost"] = extra_cost, 2
    class_cost = "" if logits is None or not cost.class_weight else cost.class_cost
    if logits is None:
        scores = xp.zeros((query_count, 1), dtype=pred.dtype, device=pred.device)
        labels = xp.zeros_like(valid, dtype=xp.int64)
        batch_shape = get_batch_shape(**arrays)
    else:
        scores = validate_class_scores(backend, logits, "logits", pred, query_count)
        labels = validate_per_shape(backend, labels, "labels", target, "target", shape_format)
        batch_shape = get_batch_shape(**arrays, logits=(scores, 2), labels=(labels, 1))
        labels, valid = validate_labels(backend, labels, valid, scores.shape[-1], "logits")
    focal = cost.focal_alpha, cost.focal_gamma, cost.focal_epsilon
    has_measure = bool(cost.measure_weight)
    if has_measure and shape_format.is_mask:  # no kernel reads pixels, so the source gives the term
        query = make_query(get_formula(measure), get_parameter_values(measure), shape_format, 0)
        searcher, elements = source.prepare_search(pred, target)
        values = backend.wrap_search_result(searcher.compute_block(query, *elements))
        term = -cost.measure_weight * values
        extra_cost, has_measure = term if extra_cost is None else extra_cost + term, False
    terms = class_cost if extra_cost is None else "given", bool(cost.l1_weight), has_measure
    program = _get_cost_program(get_formula(measure).key, shape_format.name, *terms, *focal)
    weights = cost.class_weight, cost.l1_weight, cost.measure_weight
    parameters = (*get_parameter_values(measure), *map(float, weights))
    shape = (*batch_shape, valid.shape[-1])
    if 0 in shape or query_count == 0:
        return xp.full(shape, -1, dtype=xp.int64, device=pred.device)
    if class_cost == "softmax":
        if scores.shape[-1] == 1:
            raise ValueError(
                "class_cost='softmax' requires logits with at least 2 classes, as the softmax of "
                "1 is constant; got 1. Include the background's logit, or use class_cost='focal'"
            )
        scores = _compute_softmax(backend, scores)
    if extra_cost is not None:
        # A back end looks up a prediction's score by the target's label, so each target becomes
        # its own class, whose score is the pair's class cost plus its extra cost.
        if class_cost:
            class_program = _get_class_program(get_formula(measure).key, class_cost, *focal)
            arguments = scores, labels, batch_shape, class_program, float(cost.class_weight)
            extra_cost = extra_cost + _compute_class_costs(backend, *arguments)
        scores, labels = extra_cost, xp.arange(shape[-1], dtype=xp.int64, device=pred.device)
    searcher, operands = backend.prepare_search(pred, scores, target, labels, valid)
    operands = [
        flatten_batch(searcher.xp, x, batch_shape, ndim)
        for x, ndim in zip(operands, (item_ndim, 2, item_ndim, 1, 1), strict=True)
    ]
    matches = searcher.match_targets(program, parameters, *operands)
    return backend.wrap_search_result(matches.reshape(shape))


def _validate_extra_cost(backend: Backend, x: Any, pred: Any, *counts: int) -> Any:
    x = backend.as_array(x, "extra_cost", pred)
    if tuple(x.shape[-2:]) != counts:
        raise ValueError(
            f"extra_cost must have shape (..., {counts[0]}, {counts[1]}), with a row for each "
            f"shape in pred and a column for each in target; got {tuple(x.shape)}"
        )
    return backend.cast(backend.detach(x), pred.dtype)


def _compute_class_costs(
    backend: Backend,
    scores: Any,
    labels: Any,
    batch_shape: tuple[int, ...],
    program: Program,
    weight: float,
) -> Any:
    """Return the weighted class cost of every pair, as (..., Q, M)."""
    xp, shape = backend.xp, (*batch_shape, scores.shape[-2], labels.shape[-1])
    take_along_axis = np.take_along_axis if xp is np else xp.take_along_dim
    scores = xp.broadcast_to(scores, (*shape[:-1], scores.shape[-1]))
    pair_scores = take_along_axis(scores, xp.broadcast_to(labels[..., None, :], shape), -1)
    return backend.compute_elementwise(program, [pair_scores], (weight,), shape)


def _compute_softmax(backend: Backend, logits: Any) -> Any:
    if backend.xp is not np:
        return logits.softmax(-1)
    with np.errstate(all="ignore"):  # non-finite logits give a non-finite cost
        powers = np.exp(logits - logits.max(-1, keepdims=True))
        return powers / powers.sum(-1, keepdims=True)


def _compute_focal_cost(logit: Scalar, alpha: float, gamma: float, epsilon: float) -> Scalar:
    """Return the focal loss of the class being present, minus that of its being absent."""
    odds = exp(-abs(logit))
    larger = divide(1, 1 + odds)
    present, absent = (where(x, larger, odds * larger) for x in (logit >= 0, logit < 0))
    if epsilon:
        losses = -log(present + epsilon), -log(absent + epsilon)
    else:
        losses = maximum(-logit, 0) + log1p(odds), maximum(logit, 0) + log1p(odds)
    cost = (
        alpha * power(absent, gamma) * losses[0] - (1 - alpha) * power(present, gamma) * losses[1]
    )
    return where(logit == logit, cost, logit)  # NaN stays NaN


def _compute_class_cost(score: Scalar, class_cost: str, *focal_constants: float) -> Scalar:
    return _compute_focal_cost(score, *focal_constants) if class_cost == "focal" else -score


@cache_per_formula
def _get_class_program(key: str, class_cost: str, *focal_constants: float) -> Program:
    """Return the class cost of a score. The weight is its parameter."""

    def compute_cost(inputs: list[Record], parameters: Record) -> list[Record]:
        return [[parameters[0] * _compute_class_cost(inputs[0][0], class_cost, *focal_constants)]]

    return trace(compute_cost, (1,), 1)


@cache_per_formula
def _get_cost_program(
    key: str,
    format_name: str,
    class_cost: str,
    has_l1: bool,
    has_measure: bool,
    *focal_constants: float,
) -> Program:
    """Return the cost of (pred, target, score). The three weights are the last parameters.

    The score is the logit of the target's class, for "softmax" its probability, and for "given" a
    cost. A term with weight 0 is omitted, so that it cannot make the cost NaN.
    """
    pair_program = get_pair_program(key, format_name)

    def compute_cost(inputs: list[Record], parameters: Record) -> list[Record]:
        pred, target, (score,) = inputs
        class_weight, l1_weight, measure_weight = parameters[-3:]
        terms = []
        if class_cost == "given":
            terms.append(score)
        elif class_cost:
            terms.append(class_weight * _compute_class_cost(score, class_cost, *focal_constants))
        if has_l1:
            terms.append(l1_weight * total(abs(x - y) for x, y in zip(pred, target, strict=True)))
        if has_measure:
            terms.append(measure_weight * -pair_program([pred, target], parameters[:-3])[0][0])
        if not terms:
            raise ValueError(
                "l1_weight and measure_weight are 0 and there is no class term, so all pairs tie"
            )
        return [[total(terms)]]

    return FORMATS[format_name].trace(compute_cost, 2, [1], pair_program.parameter_count + 3)
