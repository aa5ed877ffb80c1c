"""Which calls have an ONNX form, and which operators they export as."""

from types import ModuleType
from typing import Any

from ioukit._backends import get_backend
from ioukit._backends.protocol import ONNX_SUPPORT, BatchOptions
from ioukit._measure import get_formula
from ioukit._operators.convert import convert
from ioukit._operators.nms.detections import Options
from ioukit.measures import iou


def check_not_exporting(boxes: Any, operation: str) -> None:
    if get_backend(boxes).get_onnx_exporter():
        raise NotImplementedError(f"{operation} has no ONNX form. {ONNX_SUPPORT}")


def export_nms(exporter: ModuleType, boxes: Any, scores: Any, groups: Any, options: Options) -> Any:
    if argument := _find_unsupported_argument(boxes, scores, options):
        raise NotImplementedError(f"ik.nms with {argument} has no ONNX form. {ONNX_SUPPORT}")
    limits = options.threshold, options.min_score, options.max_keep
    return exporter.suppress_boxes(_convert_to_corners(boxes, options), scores, groups, *limits)


def export_padded_nms(
    exporter: ModuleType, boxes: Any, scores: Any, options: Options, batch_options: BatchOptions
) -> tuple[Any, ...]:
    use_nms_operator = not _find_unsupported_argument(boxes, scores, options)
    if use_nms_operator:
        boxes = _convert_to_corners(boxes, options)
    query = options.make_query(options.threshold)
    return tuple(exporter.suppress_batch(query, boxes, scores, batch_options, use_nms_operator))


def _find_unsupported_argument(boxes: Any, scores: Any, options: Options) -> str | None:
    """Describe the first argument that ONNX's `NonMaxSuppression` cannot represent."""
    if get_formula(options.measure) is not get_formula(iou):
        return f"measure={options.measure.name}"
    if not options.fmt.is_axis_aligned or options.fmt.dimensions != 2:
        return f"fmt={options.fmt.name!r}"
    if options.threshold < 0:
        return f"threshold={options.threshold}"
    for name, x in ("boxes", boxes), ("scores", scores):
        if x.dtype != get_backend(x).xp.float32:
            return f"float64 or integer {name}"
    return None


def _convert_to_corners(boxes: Any, options: Options) -> Any:
    fmt: Any = options.fmt.name
    return boxes if fmt == options.fmt.bounds_name else convert(boxes, fmt, "xyxy")
