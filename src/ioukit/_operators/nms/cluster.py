"""Cluster-NMS and its variants."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from ioukit._backends import get_backend
from ioukit._backends.protocol import PairBatch
from ioukit._backends.search import Searcher
from ioukit._geometry.formats import AnyFormatName, Format
from ioukit._measure import Measure
from ioukit._measure.masks import validate_bitmaps
from ioukit._measure.validation import validate_shapes
from ioukit._operators.nms.detections import (
    check_nonnegative_scores,
    enumerate_positions,
    find_lower_scoring_overlaps,
    sort_by_updated_score,
    validate_detections,
    validate_options,
)
from ioukit._operators.nms.export import check_not_exporting
from ioukit._utils.typing import ArrayLike, Result, Shapes
from ioukit._utils.validation import validate_flag
from ioukit.measures import diou, iou

# The authors' constants.
_SIGMA, _BETA, _MIN_PENALIZED_SCORE, _MIN_MERGED_OVERLAP = 0.2, 0.6, 0.01, 0.8


def cluster_nms(
    boxes: Shapes[Result],
    scores: ArrayLike,
    threshold: float = 0.5,
    *,
    score_penalty: bool = False,
    distance: bool = False,
    weighted: bool = False,
    groups: ArrayLike | None = None,
    measure: Measure | str | None = None,
    fmt: AnyFormatName = "xyxy",
    min_score: float | None = None,
    max_keep: int | None = None,
) -> tuple[Result, Result, Result]:
    """Cluster-NMS (arXiv:2005.03572). With no option it keeps what `nms` keeps.

    Below, m is the measure of a box that `nms` keeps and a lower-scoring one, clamped at 0.

    Args:
        boxes: (N, 4), or N shapes in another format, such as (N, H, W) for "mask".
        scores: (N,). With any of the three options, a negative score that `min_score` does not
            drop is an error.
        threshold: The highest value of `measure` that does not suppress.
        score_penalty: Keep every box, with its score multiplied by each exp(-m² / 0.2), while that
            stays above 0.01, or reaches `min_score` if one is given.
        distance: The score penalty, with DIoU's penalty to the power 0.6 added to each factor.
        weighted: Replace each box by the mean of itself and those with m > 0.8, weighted by score
            times m. It needs axis-aligned boxes.
        groups: (N,) numbers or strings. Only boxes with equal labels affect each other.
        measure: The measure of overlap, or its name. The default is IoU, or OKS for poses.
        fmt: The format of `boxes`.
        min_score: Lower scores are dropped, before and after the penalty.
        max_keep: The maximum number of boxes to return.

    Returns:
        The (K,) int64 indices, the (K,) scores and the (K, 4) boxes, by descending score.

    Examples:
        >>> ik.cluster_nms([[0, 0, 10, 10], [0, 0, 10, 9]], [0.9, 0.5], weighted=True)[2].round(2)
        array([[ 0.  ,  0.  , 10.  ,  9.67]])
    """
    check_not_exporting(boxes, "cluster_nms")
    options = validate_options("cluster_nms", boxes, measure, fmt, threshold, min_score, max_keep)
    validate_flag(score_penalty, "score_penalty")
    if validate_flag(weighted, "weighted"):
        options.fmt.check_operation("cluster_nms with weighted=True")
    if validate_flag(distance, "distance"):
        options.fmt.check_operation("cluster_nms with distance=True")
    detections = validate_detections(boxes, scores, groups, options.fmt)
    searcher, (shapes, scores, groups) = detections.prepare_search()
    backend, query = detections.source.backend, options.make_query(options.threshold)
    if score_penalty or distance or weighted:
        order = searcher.sort_by_score(shapes, scores, options.min_score)
        option = "score_penalty" if score_penalty else "distance" if distance else "weighted"
        check_nonnegative_scores(scores, order, f"cluster_nms with {option}=True")
        shapes, scores = shapes[order], scores[order]
        groups, has_penalty = None if groups is None else groups[order], score_penalty or distance
        max_count = len(order) if has_penalty else options.max_keep
        positions = enumerate_positions(searcher, order)
        positions = searcher.suppress_greedily(query, shapes, positions, groups, max_count)
        query = options.make_query(0.0)
        arguments = searcher, query, shapes, groups, positions
        find_overlaps = partial(find_lower_scoring_overlaps, *arguments)
        if has_penalty:
            scores = _penalize_scores(searcher, find_overlaps(), shapes, scores, fmt, distance)
            positions = sort_by_updated_score(searcher, order, scores, options.min_score)
            if min_score is None:
                positions = positions[scores[positions] > _MIN_PENALIZED_SCORE]
            positions = positions[: options.max_keep]
        kept = order[positions]
    else:
        limits = options.min_score, options.max_keep
        kept = positions = searcher.run_nms(query, shapes, scores, groups, *limits)
    if weighted:
        boxes = _average_boxes(searcher, find_overlaps(), shapes, scores)[positions]
        boxes = backend.cast(backend.wrap_search_result(boxes), detections.source.result_dtype)
    else:
        boxes = _take_shapes(boxes, backend.wrap_search_result(kept), options.fmt)
    kept, scores = map(backend.wrap_search_result, (kept, scores[positions]))
    return kept, backend.cast(scores, detections.result_score_dtype), boxes


def _take_shapes(shapes: Any, indices: Any, fmt: Format) -> Any:
    """Return some shapes of a valid argument, with its dtype."""
    if fmt.is_run_length:
        return [shapes[i] for i in indices.tolist()]
    backend = get_backend(shapes)
    if fmt.is_mask:
        return backend.detach(validate_bitmaps(backend, shapes, "boxes"))[indices]
    shapes = backend.detach(validate_shapes(backend, shapes, "boxes", fmt))[indices]
    return fmt.restore_layout(shapes)


def _penalize_scores(
    searcher: Searcher,
    overlaps: Iterable[PairBatch],
    boxes: Any,
    scores: Any,
    fmt: AnyFormatName,
    distance: bool,
) -> Any:
    factors = searcher.xp.ones_like(scores)
    for rows, columns, m in overlaps:
        factor = searcher.xp.exp(-m * m / _SIGMA)
        if distance:
            a, b = boxes[rows], boxes[columns]
            factor = (factor + iou(a, b, fmt=fmt) - diou.using(beta=_BETA)(a, b, fmt=fmt)).clip(
                0, 1
            )
        searcher.backend.scatter_reduce("prod", factors, columns, factor)
    return scores * factors


def _average_boxes(
    searcher: Searcher, overlaps: Iterable[PairBatch], boxes: Any, scores: Any
) -> Any:
    """Sum offsets, not coordinates, to keep their precision far from the origin."""
    offsets, total_weights = searcher.xp.zeros_like(boxes), searcher.xp.asarray(scores, copy=True)
    for rows, columns, m in overlaps:
        weights = scores[columns] * m * (m > _MIN_MERGED_OVERLAP)
        searcher.backend.scatter_reduce("sum", total_weights, rows, weights)
        searcher.backend.scatter_reduce(
            "sum", offsets, rows, weights[:, None] * (boxes[columns] - boxes[rows])
        )
    return boxes + offsets / searcher.xp.where(total_weights > 0, total_weights, 1)[:, None]
