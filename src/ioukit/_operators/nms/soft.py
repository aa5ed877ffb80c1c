"""Soft-NMS and Matrix NMS, which decay scores instead of dropping boxes."""

from typing import Any, Literal, get_args

from ioukit._backends.protocol import Query
from ioukit._backends.search import Searcher
from ioukit._geometry.formats import AnyFormatName
from ioukit._graph.program import Program, Record, cache_per_program, trace
from ioukit._measure import Measure
from ioukit._operators.nms.detections import (
    check_nonnegative_scores,
    enumerate_positions,
    find_lower_scoring_overlaps,
    sort_by_updated_score,
    validate_detections,
    validate_options,
)
from ioukit._operators.nms.export import check_not_exporting
from ioukit._utils.names import make_choice_error
from ioukit._utils.typing import ArrayLike, Result, Shapes
from ioukit._utils.validation import validate_number
from ioukit.parts import exp, maximum, ratio, where

Decay = Literal["gaussian", "linear", "matrix", "matrix_linear"]
_DECAYS = get_args(Decay)


def soft_nms(
    boxes: Shapes[Result],
    scores: ArrayLike,
    threshold: float | None = None,
    *,
    decay: Decay = "gaussian",
    sigma: float | None = None,
    groups: ArrayLike | None = None,
    measure: Measure | str | None = None,
    fmt: AnyFormatName = "xyxy",
    min_score: float | None = 0.001,
    max_keep: int | None = None,
) -> tuple[Result, Result]:
    """Soft-NMS (arXiv:1704.04503) and Matrix NMS (arXiv:2003.10152).

    Below, m is the measure of a higher-scoring box and a lower-scoring one, clamped at 0.

    Args:
        boxes: (N, 4), or N shapes in another format, such as (N, H, W) for "mask".
        scores: (N,). A negative score that `min_score` does not drop is an error.
        threshold: For `decay="linear"` only, the highest m that causes no decay. The default is
            0.3.
        decay: "gaussian" and "linear" repeatedly select the highest remaining score, and multiply
            the others by exp(-m² / sigma), or by 1 - m where m > threshold. "matrix" and
            "matrix_linear" apply, all at once, each box's lowest such factor, divided by that of
            the box that causes it.
        sigma: For "gaussian" and "matrix" only, the divisor. The default is 0.5.
        groups: (N,) numbers or strings. Only boxes with equal labels affect each other.
        measure: The measure of overlap, or its name. The default is IoU, or OKS for poses.
        fmt: The format of `boxes`.
        min_score: Lower scores are dropped, before and after the decay. At least 0, or None.
        max_keep: The maximum number of boxes to return.

    Returns:
        The (K,) int64 indices and the (K,) decayed scores, by descending decayed score.

    Examples:
        >>> ik.soft_nms([[0, 0, 4, 4], [0, 0, 4, 3]], [0.8, 0.9], decay="linear")
        (array([1, 0]), array([0.9, 0.2]))
    """
    if decay not in _DECAYS:
        raise make_choice_error("decay", decay, _DECAYS)
    max_overlap = 0.3 if threshold is None else threshold
    check_not_exporting(boxes, "soft_nms")
    options = validate_options("soft_nms", boxes, measure, fmt, max_overlap, min_score, max_keep)
    if threshold is not None and decay != "linear":
        raise ValueError(f"threshold applies only to decay='linear'; got decay={decay!r}")
    if sigma is not None and decay.endswith("linear"):
        raise ValueError(f"sigma applies only to decay='gaussian' or 'matrix'; got decay={decay!r}")
    min_decayed_score = (
        0.0 if min_score is None else validate_number(min_score, "min_score", minimum=0)
    )
    sigma = validate_number(0.5 if sigma is None else sigma, "sigma", minimum=1e-6)
    detections = validate_detections(boxes, scores, groups, options.fmt)
    query = options.make_query(max(options.threshold, 0.0) if decay == "linear" else 0.0)
    searcher, (boxes, scores, groups) = detections.prepare_search()
    scores = scores.clip(None, searcher.xp.finfo(scores.dtype).max)  # inf times 0 would be NaN
    order = searcher.sort_by_score(boxes, scores, options.min_score)
    if min_score is None:
        check_nonnegative_scores(scores, order, "soft_nms")
    if decay.startswith("matrix"):
        groups, scores = None if groups is None else groups[order], scores[order]
        divisor = sigma if decay == "matrix" else None
        scores *= _compute_matrix_decay(searcher, query, boxes[order], scores, groups, divisor)
        positions = sort_by_updated_score(searcher, order, scores, min_decayed_score)
        positions = positions[: options.max_keep]
        kept, scores = order[positions], scores[positions]
    else:
        query = query._replace(
            program=_get_decay_program(query.program, decay == "linear"),
            parameters=(*query.parameters, query.threshold, sigma),
        )
        kept, scores = searcher.decay_scores(
            query, boxes, scores, order, groups, min_decayed_score, options.max_keep
        )
    backend = detections.source.backend
    kept, scores = map(backend.wrap_search_result, (kept, scores))
    return kept, backend.cast(scores, detections.result_score_dtype)


@cache_per_program
def _get_decay_program(measure: Program, is_linear: bool) -> Program:
    """A pair's decay factor. The last two parameters are the threshold and sigma."""

    def compute_factor(inputs: list[Record], parameters: Record) -> list[Record]:
        ((m,),), (threshold, sigma) = measure(inputs, parameters[:-2]), parameters[-2:]
        factor = maximum(1 - m, 0) if is_linear else exp(-ratio(m * m, sigma))
        return [[where(m > threshold, factor, 1)]]

    return trace(
        compute_factor, measure.input_field_counts, measure.parameter_count + 2, measure.list_inputs
    )


def _compute_matrix_decay(
    searcher: Searcher, query: Query, boxes: Any, scores: Any, groups: Any, sigma: float | None
) -> Any:
    """Matrix NMS's factors, for arrays sorted by score. They are linear if `sigma` is None."""
    xp, all_rows = searcher.xp, enumerate_positions(searcher, scores)
    max_overlaps, factors = xp.zeros_like(scores), xp.ones_like(scores)
    for _, columns, m in find_lower_scoring_overlaps(searcher, query, boxes, groups, all_rows):
        searcher.backend.scatter_reduce("amax", max_overlaps, columns, m)
    for rows, columns, m in find_lower_scoring_overlaps(searcher, query, boxes, groups, all_rows):
        decays = m > max_overlaps[rows]  # no other factor is below 1, and a duplicate's is 0 / 0
        m, row_overlap = m[decays], max_overlaps[rows[decays]]
        if sigma is None:
            factor = (1 - m) / (1 - row_overlap)
        else:
            factor = xp.exp((row_overlap * row_overlap - m * m) / sigma)
        searcher.backend.scatter_reduce("amin", factors, columns[decays], factor)
    return factors
