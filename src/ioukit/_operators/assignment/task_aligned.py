"""Task-aligned label assignment (TOOD, arXiv:2108.07755), as in YOLOv8 and its successors."""

import math
from functools import partial

import numpy as np

from ioukit._backends.protocol import AlignmentRule, SearchBounds
from ioukit._geometry.formats import FORMATS, Format, FormatName
from ioukit._graph.program import Program, Record
from ioukit._graph.scalar import is_finite, maximum, power, where
from ioukit._measure import Measure, get_formula, get_parameter_values
from ioukit._measure.batches import (
    flatten_batch,
    get_batch_shape,
    get_shape_count,
    validate_padding_mask,
    validate_per_shape,
)
from ioukit._measure.calls import prepare_pair
from ioukit._measure.programs import cache_per_formula, get_pair_program
from ioukit._measure.query import make_query
from ioukit._operators.assignment.containment import is_point_inside
from ioukit._operators.assignment.validation import (
    validate_class_scores,
    validate_labels,
    validate_measure,
    validate_points,
)
from ioukit._utils.typing import ArrayLike, Result, Shapes
from ioukit._utils.validation import validate_integer, validate_number
from ioukit.measures import ciou, iou

_INLINED_EXPONENTS = (0.5, 1, 2, 6)
"""These common exponents get a kernel without exp and log. Others are run-time parameters."""


def assign_task_aligned(
    pred: Shapes[Result],
    scores: ArrayLike,
    points: ArrayLike,
    target: ArrayLike,
    labels: ArrayLike,
    *,
    valid: ArrayLike | None = None,
    measure: Measure | str | None = None,
    fmt: FormatName = "xyxy",
    topk: int = 10,
    alpha: float = 0.5,
    beta: float = 6,
    eps: float = 0,
) -> tuple[Result, Result]:
    """Assign anchors to targets by the task-aligned rule of TOOD and YOLOv8.

    An anchor is a candidate for a target if its point is strictly inside it, and its prediction
    and score are finite. With u = max(measure(pred, target), 0) and s the anchor's score for the
    target's class, each target takes the `topk` candidates with the highest t = s^alpha * u^beta.
    An anchor that several targets took goes to the highest u among all the targets that it is a
    candidate for. Equal values give the lower index.

    Args:
        pred: (B, A, 4), each anchor's predicted box, or shapes in another format.
        scores: (B, A, C) class probabilities. A candidate's negative score is an error on the
            CPU, and on a device gives a NaN soft score.
        points: (A, 2), each anchor's location.
        target: (B, M, 4). The batch axes of all arrays but `points` broadcast, and are optional.
        labels: (B, M) class indices from 0 to C - 1.
        valid: (B, M) Boolean mask, False for padding. Padding may hold any values.
        measure: A measure or its name. The default is CIoU, or OKS for poses.
        fmt: The format of `pred` and `target`.
        topk: The number of candidates that each target takes.
        alpha: The exponent of the score.
        beta: The exponent of the overlap.
        eps: Added to the divisor of the soft scores. Ultralytics uses 1e-9.

    Returns:
        Each anchor's target index, (B, A) int64, and its soft score, (B, A). The score is
        t * max(u) / (max(t) + eps), with both maxima over its target's anchors, and has no
        gradient. The background has index -1 and score 0.

    Examples:
        >>> pred, points = [[0, 0, 4, 4], [0, 0, 4, 2], [4, 4, 8, 8]], [[1, 1], [3, 1], [6, 6]]
        >>> ik.assign_task_aligned(pred, [[0.5]] * 3, points, [[0, 0, 4, 4]], [0], measure="iou")
        (array([ 0,  0, -1]), array([1.      , 0.015625, 0.      ]))
    """
    topk = validate_integer(topk, "topk", minimum=1)
    alpha = validate_number(alpha, "alpha", minimum=0, finite=True)
    beta = validate_number(beta, "beta", minimum=0, finite=True)
    eps = validate_number(eps, "eps", minimum=0, finite=True)
    measure, shape_format = validate_measure("assign_task_aligned", pred, measure, fmt, ciou)
    backend, pred, target, dtype = prepare_pair(pred, target, "pred", "target", shape_format)
    xp, item_ndim = backend.xp, shape_format.element_ndim + 1
    anchor_count = get_shape_count(pred, "pred", shape_format)
    scores = validate_class_scores(backend, scores, "scores", pred, anchor_count)
    points = backend.cast(validate_points(backend, points, pred, shape_format), pred.dtype)
    if tuple(points.shape[:-1]) != (anchor_count,):
        raise ValueError(
            f"points must have shape ({anchor_count}, {shape_format.dimensions}), with one point "
            f"for each shape in pred; got {tuple(points.shape)}"
        )
    valid = validate_padding_mask(backend, valid, target, "target", shape_format)
    labels = validate_per_shape(backend, labels, "labels", target, "target", shape_format)
    batch_shape = get_batch_shape(
        pred=(pred, item_ndim),
        scores=(scores, 2),
        target=(target, item_ndim),
        labels=(labels, 1),
        valid=(valid, 1),
    )
    labels, valid = validate_labels(backend, labels, valid, scores.shape[-1], "scores")
    exponents = [x if x in _INLINED_EXPONENTS else None for x in (alpha, beta)]
    rule = AlignmentRule(
        _get_alignment_program(get_formula(measure).key, shape_format.name, *exponents),
        (*get_parameter_values(measure), alpha, beta),
        partial(_make_target_bounds, shape_format),
        min(topk, anchor_count),
        eps,
    )
    shape = (*batch_shape, anchor_count)
    if 0 in shape or valid.shape[-1] == 0:
        indices = xp.full(shape, -1, dtype=xp.int64, device=pred.device)
        return indices, xp.zeros_like(indices, dtype=dtype)
    points = shape_format.convert_points(xp, points)
    searcher, (points, *operands) = backend.prepare_search(
        points, pred, scores, target, labels, valid
    )
    pred, scores, *targets = (
        flatten_batch(searcher.xp, x, batch_shape, ndim)
        for x, ndim in zip(operands, (item_ndim, 2, item_ndim, 1, 1), strict=True)
    )
    results = searcher.assign_anchors(rule, pred, scores, points, *targets)
    if searcher.xp is np and np.isnan(results[1]).any() and (scores < 0).any():
        raise ValueError(
            f"scores must be probabilities; got {np.nanmin(scores):g}. Apply a sigmoid to logits"
        )
    indices, soft_scores = (backend.wrap_search_result(x.reshape(shape)) for x in results)
    return indices, backend.cast(soft_scores, dtype)


def _make_target_bounds(fmt: Format) -> SearchBounds:
    """Return the bounds of a search for any overlap, which enclose the whole shape."""
    get_bounds = make_query(get_formula(iou), get_parameter_values(iou), fmt, 0.0).get_bounds
    assert get_bounds is not None
    return get_bounds()


@cache_per_formula
def _get_alignment_program(
    key: str, format_name: str, inlined_alpha: float | None, inlined_beta: float | None
) -> Program:
    """Return `AlignmentRule.program`. Its last parameters are alpha and beta."""
    fmt, pair_program = FORMATS[format_name], get_pair_program(key, format_name)

    def compute_metrics(inputs: list[Record], parameters: Record) -> list[Record]:
        pred, target, point, (score,) = inputs
        alpha, beta = parameters[-2:]
        ((value,),) = pair_program([pred, target], parameters[:-2])
        overlap = maximum(value, 0)
        alignment = power(maximum(score, 0), inlined_alpha or alpha)
        alignment = alignment * power(overlap, inlined_beta or beta)
        alignment = where(score < 0, math.inf, alignment)  # selected, with a NaN soft score
        is_candidate = is_point_inside(fmt, target, point) & is_finite(value) & is_finite(score)
        return [[where(is_candidate, x, -math.inf) for x in (alignment, overlap)]]

    return fmt.trace(compute_metrics, 2, [fmt.dimensions, 1], pair_program.parameter_count + 2)
