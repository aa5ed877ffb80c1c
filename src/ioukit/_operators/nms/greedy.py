"""Greedy NMS."""

from typing import Any

from ioukit._backends.protocol import OPERATORS
from ioukit._geometry.formats import AnyFormatName
from ioukit._measure import Measure, get_plan_cache
from ioukit._operators.nms.detections import (
    Detections,
    Options,
    deserialize_options,
    validate_detections,
    validate_options,
)
from ioukit._operators.nms.export import check_not_exporting, export_nms
from ioukit._utils.typing import ArrayLike, Result, Shapes


def nms(
    boxes: Shapes[Result],
    scores: ArrayLike,
    threshold: float = 0.5,
    *,
    groups: ArrayLike | None = None,
    measure: Measure | str | None = None,
    fmt: AnyFormatName = "xyxy",
    min_score: float | None = None,
    max_keep: int | None = None,
) -> Result:
    """Greedy non-maximum suppression.

    A box is dropped when `measure(kept, box)` is strictly above `threshold` for a kept box with
    a higher score. Equal scores keep the lower index, and a NaN box or score is never kept.

    Args:
        boxes: (N, 4), or N shapes in another format, such as (N, H, W) for "mask".
        scores: (N,).
        threshold: The highest value of `measure` that does not suppress.
        groups: (N,) numbers or strings. Only boxes with equal labels affect each other.
        measure: A measure or its name. The default is IoU, or OKS for poses.
            `ik.diou` gives DIoU-NMS; `ik.ios` removes nested boxes.
        fmt: The format of `boxes`.
        min_score: Boxes with lower scores are dropped first.
        max_keep: The maximum number of indices to return.

    Returns:
        The (K,) int64 indices of the kept boxes, by descending score.

    Examples:
        >>> ik.nms([[0, 0, 4, 4], [0, 0, 4, 3], [5, 5, 6, 6]], [0.8, 0.9, 0.7], 0.5)
        array([1, 2])
    """
    options = validate_options("nms", boxes, measure, fmt, threshold, min_score, max_keep)
    plans, key = get_plan_cache(options.measure), ("nms", fmt, groups is None)
    limits = options.threshold, options.min_score, options.max_keep
    operands = (boxes, scores) if groups is None else (boxes, scores, groups)
    if (kept := plans.run(key, operands, limits)) is not None:
        return kept
    detections = validate_detections(boxes, scores, groups, options.fmt)
    if options.fmt.is_mask:  # call plans and the operator take coordinates
        check_not_exporting(boxes, "ik.nms on masks")
        return _run_nms(detections, options)
    source, scores, groups, _ = detections
    backend, boxes = source.backend, source.a
    if not backend.is_traced([boxes]):  # the operator's dispatch costs more than a small NMS
        operands = (boxes, scores) if groups is None else (boxes, scores, groups)
        if scores.dtype == boxes.dtype and (groups is None or groups.dtype == backend.xp.int64):
            plan = plans.find(key, boxes)
            if not plan:
                query = options.make_query(options.threshold)
                plan = plans.add(key, "nms", query.program, operands, query.parameters)
            if plan and (kept := plan(limits, *operands)) is not None:
                return kept
        return _run_nms(detections, options)
    boxes, scores = backend.detach(boxes), backend.detach(scores)
    if exporter := backend.get_onnx_exporter():
        return export_nms(exporter, boxes, scores, groups, options)
    return backend.call_operator("nms", boxes, scores, groups, *options.serialize())


def _run_nms(detections: Detections, options: Options) -> Any:
    query, (searcher, arrays) = options.make_query(options.threshold), detections.prepare_search()
    shapes, scores, groups = arrays
    kept = searcher.run_nms(query, shapes, scores, groups, options.min_score, options.max_keep)
    return detections.source.backend.wrap_search_result(kept)


def _run_nms_operator(boxes: Any, scores: Any, groups: Any, *arguments: Any) -> Any:
    options = deserialize_options(*arguments)
    return _run_nms(validate_detections(boxes, scores, groups, options.fmt), options)


OPERATORS["nms"] = _run_nms_operator
