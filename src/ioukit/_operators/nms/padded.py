"""Greedy NMS on a whole batch, with results of a fixed size."""

from typing import Any, NamedTuple

from ioukit._backends import get_backend
from ioukit._backends.pairwise import PairSource
from ioukit._backends.protocol import OPERATORS, BatchOptions
from ioukit._geometry.formats import AnyFormatName
from ioukit._measure import Measure
from ioukit._measure.search_validation import prepare_source
from ioukit._operators.nms.detections import (
    MAX_BOXES,
    Options,
    deserialize_options,
    mask_invalid_shapes,
    validate_options,
)
from ioukit._operators.nms.export import check_not_exporting, export_padded_nms
from ioukit._utils.typing import ArrayLike, Result, Shapes
from ioukit._utils.validation import validate_flag, validate_integer


class PaddedDetections[T](NamedTuple):
    """The result of `padded_nms`. Row b holds `counts[b]` detections, best first, then padding.

    Attributes:
        indices: (B, max_keep) int64 indices into the image's N boxes. Padding is -1.
        labels: (B, max_keep) int64 class indices. Padding is -1.
        scores: (B, max_keep). Padding is 0.
        counts: (B,) int64.
    """

    indices: T
    labels: T
    scores: T
    counts: T


PaddedDetections.__module__ = "ioukit"  # pickles hold public names


def padded_nms(
    boxes: Shapes[Result],
    scores: ArrayLike,
    threshold: float = 0.5,
    *,
    max_keep: int = 300,
    min_score: float | None = None,
    multi_label: bool = False,
    class_agnostic: bool = False,
    measure: Measure | str | None = None,
    fmt: AnyFormatName = "xyxy",
) -> PaddedDetections[Result]:
    """Greedy NMS on a batch, from a detector's class scores to results of a fixed size.

    Each image gets the result of `nms` on its candidates. On CUDA this does not synchronize with
    the device, except for polygons, for masks or without Triton. Except on masks, it exports to
    ONNX with any measure.

    Args:
        boxes: (B, N, 4), or (B, N) shapes in another format, such as (B, N, H, W) for "mask".
        scores: (B, N, C), or (B, N) for one class. A transposed slice is read without a copy.
        threshold: The highest value of `measure` that does not suppress.
        max_keep: The maximum number of detections for each image.
        min_score: Candidates with lower scores are dropped first.
        multi_label: Make each box a candidate for every class. By default it is a candidate only
            for its best class, and is dropped if any of its scores is NaN.
        class_agnostic: Let candidates of different classes suppress each other.
        measure: A measure or its name. The default is IoU, or OKS for poses.
        fmt: The format of `boxes`.

    Returns:
        `indices`, `labels` and `scores`, each (B, max_keep) by descending score, and the (B,)
        `counts`. Past an image's count, indices and labels are -1 and scores are 0.

    Examples:
        >>> boxes = [[[0, 0, 4, 4], [0, 0, 4, 3], [5, 5, 6, 6]]]
        >>> scores = [[[0.1, 0.8], [0.2, 0.9], [0.7, 0.1]]]
        >>> result = ik.padded_nms(boxes, scores, max_keep=3)
        >>> result.indices, result.labels, result.counts
        (array([[ 1,  2, -1]]), array([[ 1,  0, -1]]), array([2]))
    """
    max_keep = validate_integer(max_keep, "max_keep", minimum=0, maximum=MAX_BOXES)
    options = validate_options("padded_nms", boxes, measure, fmt, threshold, min_score, max_keep)
    boxes = mask_invalid_shapes(boxes, options.fmt)
    source = prepare_source(boxes, boxes, ("boxes", "boxes"), options.fmt, "B, N", scores)
    backend, boxes = source.backend, source.a
    scores = backend.as_array(scores, "scores", boxes)
    _check_score_shape(scores, *boxes.shape[:2])
    scores, _, score_dtype = backend.promote_types(scores, scores)
    scores = scores[..., None] if scores.ndim == 2 else scores
    flags = (
        validate_flag(multi_label, "multi_label"),
        validate_flag(class_agnostic, "class_agnostic"),
    )
    batch_options = BatchOptions(options.min_score, max_keep, *flags)
    if options.fmt.is_mask:  # the operator takes coordinates
        check_not_exporting(scores, "ik.padded_nms on masks")
    if options.fmt.is_mask or not backend.is_traced([boxes, scores]):
        outputs = _run_padded_nms(source, scores, options, batch_options)
    elif exporter := backend.get_onnx_exporter():
        boxes, scores = backend.detach(boxes), backend.detach(scores)
        outputs = export_padded_nms(exporter, boxes, scores, options, batch_options)
    else:
        arguments = backend.detach(boxes), backend.detach(scores), *options.serialize()
        outputs = backend.call_operator("padded_nms", *arguments, *flags)
    indices, labels, scores, counts = outputs
    return PaddedDetections(indices, labels, backend.cast(scores, score_dtype), counts)


def _check_score_shape(scores: Any, batch_size: int, count: int) -> None:
    if scores.ndim not in (2, 3) or scores.shape[:2] != (batch_size, count):
        is_transposed = scores.ndim == 3 and scores.shape[2] == count
        raise ValueError(
            f"scores must have shape ({batch_size}, {count}) or ({batch_size}, {count}, C), to "
            f"match boxes; got {tuple(scores.shape)}"
            + (". For (B, C, N), pass scores.mT" if is_transposed else "")
        )
    if scores.ndim == 3 and scores.shape[2] == 0:
        raise ValueError(f"scores must have at least one class; got shape {tuple(scores.shape)}")


def _run_padded_nms(
    source: PairSource, scores: Any, options: Options, batch_options: BatchOptions
) -> tuple[Any, ...]:
    if (count := scores.shape[1]) > MAX_BOXES:
        raise ValueError(f"boxes must hold at most {MAX_BOXES:,} for each image; got {count:,}")
    searcher, (shapes, scores) = source.prepare_search(source.a, scores)
    query = options.make_query(options.threshold)
    outputs = searcher.suppress_batch(query, shapes, scores, batch_options)
    return tuple(map(source.backend.wrap_search_result, outputs))


def _run_padded_nms_operator(boxes: Any, scores: Any, *arguments: Any) -> tuple[Any, ...]:
    options, batch_options = deserialize_options(*arguments[:-2]), BatchOptions(*arguments[-4:])
    source = PairSource(get_backend(boxes), boxes, boxes)
    return _run_padded_nms(source, scores, options, batch_options)


OPERATORS["padded_nms"] = _run_padded_nms_operator
