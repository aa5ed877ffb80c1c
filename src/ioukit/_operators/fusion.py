"""Greedy merging and weighted boxes fusion, which combine boxes instead of dropping them.

Both run on the CPU, whatever the device of their inputs.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ioukit._backends import Backend, get_backend
from ioukit._backends import numpy as numpy_backend
from ioukit._backends.protocol import Query, SearchBounds
from ioukit._geometry.formats import Format, FormatName, get_format
from ioukit._graph.program import Program, Record, cache_trace
from ioukit._graph.scalar import EPSILON, Scalar, is_finite, total, where
from ioukit._measure import Measure, validation
from ioukit._measure.groups import encode_strings
from ioukit._measure.search_validation import check_leading_axes, validate_per_box
from ioukit._operators.convert import convert
from ioukit._operators.nms.detections import (
    MAX_BOXES,
    Options,
    find_lower_scoring_overlaps,
    validate_detections,
    validate_options,
)
from ioukit._operators.nms.export import check_not_exporting
from ioukit._utils.typing import Array, ArrayLike, Result, Shapes
from ioukit._utils.validation import validate_number
from ioukit.measures import ios, iou
from ioukit.parts import sqrt

_FOOTPRINT_COLUMNS = {2: [0, 1, 2, 3, 4], 3: [0, 1, 3, 4, 6]}


def merge_boxes(
    boxes: Shapes[Result],
    scores: ArrayLike,
    threshold: float = 0.5,
    *,
    groups: ArrayLike | None = None,
    measure: Measure | str = ios,
    fmt: FormatName = "xyxy",
) -> tuple[Result, Result, Result]:
    """Greedy non-maximum merging (NMM), which joins the parts of objects that tiles have cut.

    Each box that `nms` drops joins the highest-scoring kept box that suppresses it. A cluster
    becomes the smallest box of its format that encloses its members, with the best score.

    Args:
        boxes: (N, 4), or N intervals, rotated boxes or 3-D boxes.
        scores: (N,).
        threshold: The highest value of `measure` that does not merge.
        groups: (N,) numbers or strings. Only boxes with equal labels merge.
        measure: A measure or its name. The default, `ik.ios`, is high for a part of a box.
        fmt: The format of `boxes`.

    Returns:
        The (K, 4) boxes and (K,) scores by descending score, and for each input the int64 index of
        its output box, (N,). That index is -1 for a non-finite box or a NaN score.

    Examples:
        >>> ik.merge_boxes([[0, 0, 6, 4], [3, 0, 8, 4], [9, 9, 10, 10]], [0.8, 0.9, 0.7])
        (array([[ 0.,  0.,  8.,  4.],
               [ 9.,  9., 10., 10.]]), array([0.9, 0.7]), array([0, 0, 1]))
    """
    check_not_exporting(boxes, "merge_boxes")
    options = validate_options("merge_boxes", boxes, measure, fmt, threshold)
    detections = validate_detections(boxes, scores, groups, options.fmt)
    backend, like = detections.source.backend, detections.source.a
    device_searcher, arrays = detections.prepare_search()
    searcher, (boxes, scores, groups) = numpy_backend.prepare_search(
        *[None if x is None else device_searcher.backend.to_numpy(x) for x in arrays]
    )
    order = searcher.sort_by_score(boxes, scores, -math.inf)
    boxes, groups = boxes.take(order, 0), None if groups is None else groups[order]
    query, positions = options.make_query(options.threshold), np.arange(len(order))
    kept = searcher.suppress_greedily(query, boxes, positions, groups, len(order))
    for rows, columns, _ in find_lower_scoring_overlaps(searcher, query, boxes, groups, kept):
        numpy_backend.scatter_reduce("amin", positions, columns, rows)
    ranks, output_indices = np.empty_like(order), np.full(len(scores), -1, np.int64)
    ranks[kept] = np.arange(len(kept))
    output_indices[order] = clusters = ranks[positions]
    merged = _enclose_clusters(boxes, kept, clusters, options.fmt)
    return (
        _wrap_result(backend, merged, like, detections.source.result_dtype),
        _wrap_result(backend, scores[order[kept]], like, detections.result_score_dtype),
        _wrap_result(backend, output_indices, like, backend.xp.int64),
    )


def _enclose_clusters(boxes: Array, kept: Array, clusters: Array, shape_format: Format) -> Array:
    """The smallest box around each cluster. `kept` indexes each cluster's best member."""
    fmt: Any = shape_format.name
    working_fmt: Any = shape_format.canonical_name
    result, is_rotated = boxes.take(kept, 0), not shape_format.is_axis_aligned
    if is_rotated or fmt != working_fmt:
        boxes = convert(boxes.astype(np.float64), fmt, working_fmt)
    merged = boxes.take(kept, 0)
    if not is_rotated:
        for column, values in enumerate(boxes.T):
            (np.minimum if column < shape_format.dimensions else np.maximum).at(
                merged[:, column], clusters, values
            )
    elif len(kept):
        _enclose_rotated_clusters(boxes, clusters, merged)
    if fmt != working_fmt:
        merged = convert(merged, working_fmt, fmt)
    # A box that merged with no other keeps its exact coordinates.
    has_members = np.bincount(clusters, minlength=len(kept)) > 1
    np.copyto(result, merged, where=has_members[:, None])
    return result


def _enclose_rotated_clusters(boxes: Array, clusters: Array, merged: Array) -> None:
    """Update `merged` in place. It starts as each cluster's best member, whose heading it keeps."""
    from ioukit._backends.host import find_min_area_boxes  # imports Numba

    axis_count = boxes.shape[1] // 2
    columns = _FOOTPRINT_COLUMNS[axis_count]
    corners = convert(boxes[:, columns], "cxcywh_rad_cw", "polygon").reshape(-1, 2)
    merged[:, columns] = find_min_area_boxes(corners, clusters.repeat(4), merged[:, -1])
    if axis_count == 3:
        bottoms, tops = merged[:, 2].copy(), merged[:, 2].copy()
        np.minimum.at(bottoms, clusters, boxes[:, 2] - boxes[:, 5] / 2)
        np.maximum.at(tops, clusters, boxes[:, 2] + boxes[:, 5] / 2)
        merged[:, 2], merged[:, 5] = (bottoms + tops) / 2, tops - bottoms


def fuse_boxes(
    boxes: Sequence[Shapes[Result]],
    scores: Sequence[ArrayLike],
    threshold: float = 0.55,
    *,
    groups: Sequence[ArrayLike] | None = None,
    weights: Sequence[float] | None = None,
    measure: Measure | str = iou,
    fmt: FormatName = "xyxy",
) -> tuple[Result, Result, Result]:
    """Weighted boxes fusion (WBF, arXiv:1910.13302) of several models' detections in one image.

    Scores are multiplied by their model's weight, and boxes are visited by descending score. Each
    joins the fused box that it overlaps most, or starts one. A fused box is the score-weighted mean
    of its members, and its score is their mean score times min(members, models) / sum(weights),
    but at most its best member's own score. Empty, inverted and non-finite boxes are dropped, and
    so are boxes with NaN scores.

    Args:
        boxes: A list with each model's (N, 4) boxes, intervals, rotated boxes or 3-D boxes, in any
            units. N may differ between models.
        scores: A list with each model's (N,) scores. They must not be negative or infinite.
        threshold: The highest value of `measure(fused, box)` at which a box does not join.
        groups: A list with each model's (N,) labels. Only boxes with equal labels are fused.
        weights: A number for each model. The default is 1. A model with weight 0 is omitted.
        measure: A measure or its name.
        fmt: The format of `boxes`.

    Returns:
        The (K, 4) boxes, (K,) scores and (K,) labels, by descending score. Without `groups`, the
        labels are 0. String labels are a NumPy array.

    Examples:
        >>> ik.fuse_boxes([[[0, 0, 10, 10]], [[0, 0, 10, 14]]], [[0.75], [0.25]])
        (array([[ 0.,  0., 10., 11.]]), array([0.5]), array([0]))
    """
    from ioukit._backends import host  # imports Numba

    _check_model_count(boxes, "boxes", None)
    backend, model_count = get_backend(boxes[0]), len(boxes)
    check_not_exporting(boxes[0], "fuse_boxes")
    options = validate_options("fuse_boxes", boxes[0], measure, fmt, threshold)
    like, (boxes, scores, groups, strings), counts = _concatenate_models(
        backend, boxes, scores, groups, options.fmt
    )
    boxes, _, box_dtype = backend.promote_types(boxes, boxes)
    scores, _, score_dtype = backend.promote_types(scores, scores)
    host_boxes = np.ascontiguousarray(backend.to_numpy(boxes), float)
    host_scores = backend.to_numpy(scores)
    _check_scores(host_scores, counts)
    weighted_scores, total_weight = host_scores, float(model_count)
    if weights is not None:
        weights = _validate_weights(weights, model_count)
        # The sort omits NaN scores, which removes the boxes of a model with weight 0.
        weighted_scores = host_scores * np.array([x or math.nan for x in weights]).repeat(counts)
        model_count, total_weight = sum(map(bool, weights)), sum(weights)
    labels = None if groups is None else backend.to_numpy(groups)
    assert options.fmt.box_layout is not None
    means, (totals, sizes, best_scores), indices = host.cluster_boxes(
        _make_fusion_query(options),
        host_boxes,
        weighted_scores,
        host_scores,
        host.argsort_descending(weighted_scores, rows=host_boxes),
        labels,
        options.fmt.box_layout,
    )
    fused_scores = totals / np.maximum(sizes, model_count) * (model_count / total_weight)
    fused_scores = np.minimum(fused_scores, best_scores)
    order = (-fused_scores).argsort(kind="stable")
    codes = np.zeros(len(order), np.int64) if labels is None else labels[indices[order]]
    labels = _wrap_result(
        backend, codes, like, backend.xp.int64 if groups is None else groups.dtype
    )
    return (
        _wrap_result(backend, means.take(order, 0), like, box_dtype),
        _wrap_result(backend, fused_scores[order], like, score_dtype),
        labels if strings is None else np.array(strings, str)[codes],
    )


def _check_model_count(x: Any, name: str, expected: int | None) -> None:
    if not isinstance(x, list | tuple) and not getattr(x, "ndim", 0):
        raise TypeError(
            f"{name} must be a list with one entry for each model; got {type(x).__name__}"
        )
    if expected is None and not len(x):
        raise ValueError(f"{name} must have an entry for at least one model; got none")
    if expected is not None and len(x) != expected:
        raise ValueError(f"{name} must have {expected} entries, one for each model; got {len(x)}")


def _concatenate_models(
    backend: Backend, boxes: Any, scores: Any, groups: Any, fmt: Format
) -> tuple[Any, list[Any], list[int]]:
    """Return one model's boxes, the joined arrays with any string labels, and the box counts."""
    like, model_boxes = None, []
    for i, x in enumerate(boxes):
        like = validation.validate_shapes(backend, x, f"boxes[{i}]", fmt, like)
        check_leading_axes(like, like, f"boxes[{i}]", fmt)
        model_boxes.append(like)
    counts = list(map(len, model_boxes))
    if sum(counts) > MAX_BOXES:
        raise ValueError(f"boxes must hold at most {MAX_BOXES:,} in all; got {sum(counts):,}")
    scores = _concatenate_per_box(backend, scores, "scores", model_boxes)
    strings = None
    if groups is not None:
        _check_model_count(groups, "groups", len(model_boxes))
        entries = {f"groups[{i}]": x for i, x in enumerate(groups)}
        groups, strings = encode_strings(backend, entries, like)
        groups = _concatenate_per_box(backend, groups, "groups", model_boxes)
    return like, [_concatenate_nonempty(backend, model_boxes), scores, groups, strings], counts


def _concatenate_per_box(backend: Backend, entries: Any, name: str, model_boxes: list[Any]) -> Any:
    _check_model_count(entries, name, len(model_boxes))
    arrays = [
        validate_per_box(backend, x, f"{name}[{i}]", model_boxes[i]) for i, x in enumerate(entries)
    ]
    return _concatenate_nonempty(backend, arrays)


def _concatenate_nonempty(backend: Backend, arrays: list[Any]) -> Any:
    """An empty list is float64, which must not decide the dtype of the result."""
    arrays = [x for x in arrays if len(x)] or arrays
    if len({x.dtype for x in arrays}) > 1:  # torch would round integers to half precision
        arrays = [backend.promote_types(x, x)[0] if backend.is_float(x) else x for x in arrays]
    return backend.xp.concat(arrays)


def _check_scores(scores: Array, counts: list[int]) -> None:
    # On a short array, argmin costs a quarter of min. A NaN score takes the slow path.
    if not len(scores) or (scores[scores.argmin()] >= 0 and scores[scores.argmax()] < math.inf):
        return
    if (is_invalid := (scores < 0) | (scores == math.inf)).any():
        position = int(is_invalid.argmax())
        model = int(np.searchsorted(np.cumsum(counts), position, "right"))
        raise ValueError(
            "fuse_boxes weights boxes by their scores, which must not be negative or infinite; got "
            f"{scores[position]:g} at scores[{model}][{position - sum(counts[:model])}]. "
            "Convert logits with a sigmoid"
        )


def _validate_weights(weights: Any, model_count: int) -> list[float]:
    """Return the weights, scaled by a power of 2 so that their sum cannot overflow or underflow."""
    _check_model_count(weights, "weights", model_count)
    values = [
        validate_number(x, f"weights[{i}]", minimum=0, finite=True) for i, x in enumerate(weights)
    ]
    if not any(values):
        raise ValueError(f"weights must not all be 0; got {values}")
    exponent = math.frexp(max(values))[1]
    return [math.ldexp(x, -exponent) for x in values]


def _wrap_result(backend: Backend, x: Array, like: Any, dtype: Any) -> Any:
    return backend.xp.asarray(x, dtype=dtype, device=like.device)


def _make_fusion_query(options: Options) -> Query:
    """NMS's query, with bounds that still hold as a cluster's mean moves."""
    query, fmt = options.make_query(options.threshold), options.fmt
    get_bounds = query.get_bounds
    if get_bounds is None:
        return query

    def get_convex_bounds() -> SearchBounds:
        parameters = get_bounds().parameters[:2]
        return SearchBounds(_get_convex_bounds_program(fmt.name), parameters, fmt.dimensions)

    return query._replace(get_bounds=get_convex_bounds)


@cache_trace
def _get_convex_bounds_program(format_name: str) -> Program:
    """Intervals around a box, whose hull over a cluster contains any weighted mean of it.

    A mean of rotated boxes can leave their bounding box, but not that of their circumcircles. Area
    is not linear either, so the size interval bounds an axis-aligned box's sum of sides instead.
    """
    fmt = get_format(format_name)
    assert fmt.box_layout is not None
    *_, first_rotated_size, quarter_turn = fmt.box_layout

    def compute_bounds(inputs: list[Record], parameters: Record) -> list[Record]:
        bounds: list[Scalar] = []
        intervals, (half_scale, min_iou) = fmt.decode_shape(inputs[0]).bounds, parameters
        for axis, interval in enumerate(intervals):
            centre, length = interval.centre.rounded(), abs(interval.length)
            if quarter_turn and axis < 2:
                width, height = inputs[0][first_rotated_size : first_rotated_size + 2]
                length = sqrt(width * width + height * height)
            radius = half_scale * length + (16 * EPSILON) * (abs(centre) + length)
            bounds += [where(is_finite(radius), x - radius, -math.inf) for x in (centre, -centre)]
        if not quarter_turn:
            size = total(abs(interval.length) for interval in intervals)
            bounds += [where(is_finite(size), min_iou * size, 0), -size * (1 + 16 * EPSILON)]
        return [bounds]

    return fmt.trace(compute_bounds, 1, parameter_count=2)
