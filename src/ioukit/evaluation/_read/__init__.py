"""Read ground truth and detections from files, directories and arrays."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ioukit._geometry.formats import FORMATS
from ioukit._utils.names import make_choice_error
from ioukit.evaluation._data.annotations import (
    NO_SCORES_HINT,
    Annotations,
    Progress,
    Role,
    convert_to_detections,
    format_option,
    ignore_progress,
)
from ioukit.evaluation._data.shapes import AXIS_ALIGNED_FORMATS, NORMALIZABLE_FORMATS, resolve_fmt
from ioukit.evaluation._read import arrays, coco, keypoints, kitti, tables, text, voc, yolo
from ioukit.evaluation._read.annotation_table import AnnotationTable
from ioukit.evaluation._read.classes import apply_class_names, resolve_classes
from ioukit.evaluation._read.files import Input as Input
from ioukit.evaluation._read.foreign import check_foreign_format
from ioukit.evaluation._read.validation import validate_rows
from ioukit.evaluation._read.yolo_dataset import YoloDataset


class Reader(NamedTuple):
    read: Callable[[Input], Annotations]
    recognizes: Callable[[Input], bool] = lambda _: False
    """Whether a path or an object has this format. Unless one is declared, the first applies."""
    reads_truth: bool = True
    reads_masks: bool = False


READERS = {
    "table": Reader(tables.read_table, tables.is_table, reads_masks=True),
    "coco": Reader(coco.read_coco, coco.is_coco, reads_masks=True),
    "ultralytics": Reader(
        partial(coco.read_coco, source_format=coco.ULTRALYTICS),
        coco.is_coco,
        reads_truth=False,
        reads_masks=True,
    ),
    "voc": Reader(voc.read_voc),
    "voc-results": Reader(text.read_class_results, reads_truth=False),
    "dota": Reader(text.read_dota),
    **{
        name: Reader(partial(yolo.read_yolo, file_format=name), reads_masks=name != "yolo-pose")
        for name in yolo.YOLO_FORMATS
    },
    **{
        name: Reader(partial(text.read_plain_text, fmt=name))
        for name, shape_format in FORMATS.items()
        if shape_format.supports_operation("evaluate") and not shape_format.keypoint_count
    },
    "kitti": Reader(kitti.read_kitti),
    **{
        f"{name}-relative": Reader(partial(text.read_plain_text, fmt=name, is_normalized=True))
        for name in NORMALIZABLE_FORMATS
    },
}
"""By the values of `truth_format` and `detection_format`."""

_CLIPPING_NOTE = (
    "Ultralytics saves boxes clipped to the image, so this mAP can exceed the one that it reports"
)


def read_inputs(
    truth: Any,
    results: Any,
    options: Any,
    extra_columns: arrays.RowShapes,
    progress: Progress = ignore_progress,
) -> tuple[Annotations, Annotations]:
    def make_request(role: Role, source: Any) -> Input:
        declarations = options[f"{role}_format"], options[f"{role}_names"], options["fmt"]
        request = Input(role, source, *declarations, progress, options["iou_type"], extra_columns)
        request = replace(request, use_scores=options["use_scores"], split=options["split"])
        validate_request(request)
        return request

    truth_input, detection_input = make_request("truth", truth), make_request("detection", results)
    yolo_dataset = truth._yolo_dataset if isinstance(truth, AnnotationTable) else None
    if truth_input.is_yaml:
        yolo_dataset = YoloDataset(truth_input)
    if yolo_dataset is not None:
        ground_truth, detections = _read_yolo_dataset(yolo_dataset, truth_input, detection_input)
    else:
        ground_truth = read_input(truth_input)
        if not ground_truth.images:
            raise ValueError(f"{ground_truth.source} has no images")
        detections = read_input(replace(detection_input, ground_truth=ground_truth))
    pair_inputs(ground_truth, detections, options["class_offset"])
    if not len(detections):
        detections.shapes = ground_truth.shapes.take(detections.class_indices)
        return ground_truth, detections
    fmt, formats = truth_input.fmt, (ground_truth.shapes.fmt, detections.shapes.fmt)
    is_ultralytics = detections.source_format is coco.ULTRALYTICS or (
        detections.source_format is yolo.YOLO and yolo_dataset is not None
    )
    if is_ultralytics and formats[1] in AXIS_ALIGNED_FORMATS and truth_input.iou_type == "bbox":
        detections.notes += (_CLIPPING_NOTE,)
    is_described = formats == (fmt, fmt) or any(
        x.shapes.fmt == fmt and x.source_format.class_namespace in ("dataset", "text")
        for x in (ground_truth, detections)
    )
    if fmt is not None and not is_described and len(ground_truth):
        raise ValueError(
            f"{format_option('fmt')} is {fmt!r}, but {ground_truth.source} has {formats[0]} and "
            f"{detections.source} has {formats[1]}. It describes only arrays, plain text, and a "
            "COCO bbox that does not have four numbers"
        )
    if ground_truth.counts["polygon_rows"] and formats[1] not in AXIS_ALIGNED_FORMATS:
        raise ValueError(
            f"{detections.source} has oriented shapes, but the polygons in {ground_truth.source} "
            f"were read as their bounding boxes. Set {format_option('truth_format')} to 'yolo-obb'"
        )
    if detections.source_format.has_bounding_boxes and formats[0] not in AXIS_ALIGNED_FORMATS:
        ground_truth.shapes = ground_truth.shapes.compute_bounding_boxes()
        ground_truth.counts["objects_as_bounding_boxes"] = len(ground_truth)
    return ground_truth, detections


def pair_inputs(
    ground_truth: Annotations, detections: Annotations, class_offset: int | None = None
) -> None:
    """Complete in place what each input needs the other for."""
    arrays.pair_images(ground_truth, detections)
    resolve_classes(ground_truth, detections, class_offset)
    if ground_truth.has_masks and detections.has_masks and ground_truth.shapes.masks is None:
        detections.counts["detections_with_unscored_masks"] = len(detections)


def read_input(request: Input, explains_scores: bool = True) -> Annotations:
    if isinstance(request.source, AnnotationTable):
        annotations = request.source._select_variant(request)
        return apply_class_names(annotations, request.class_names, request.role)
    is_unscored = request.has_scores and not request.use_scores
    try:
        annotations = _read_unscored(request) if is_unscored else _read_source(request)
    except ValueError as error:
        check_foreign_format(request)
        is_scored = request.has_scores and request.use_scores
        if explains_scores and is_scored and _lacks_only_scores(request, str(error)):
            raise ValueError(f"{error}. {NO_SCORES_HINT}") from None
        raise
    lacks_keypoints = len(annotations) and "keypoints" not in annotations.extra_columns
    if request.iou_type == "keypoints" and lacks_keypoints:
        raise keypoints.make_missing_error(request)
    validate_rows(annotations)
    return apply_class_names(annotations, request.class_names, request.role)


def _lacks_only_scores(request: Input, message: str) -> bool:
    is_plausible = "score" in message or request.file_format == "dota"
    if (is_plausible or request.is_yaml) and NO_SCORES_HINT not in message:
        with suppress(ValueError):
            _read_unscored(replace(request, use_scores=False, progress=ignore_progress))
            return True
    return False


def _read_unscored(request: Input) -> Annotations:
    """Return detections with equal scores. Text may have the columns of either input."""
    is_table, errors = tables.is_table(request), []
    attempts = [replace(request, omits_scores=is_table or not coco.is_coco(request))]
    if request.path and not (is_table or request.has_suffix(".json") or request.is_yaml):
        attempts.append(request)
    for attempt in attempts:
        try:
            return convert_to_detections(_read_source(attempt))
        except ValueError as error:
            errors.append(str(error))
    raise ValueError(". Read with scores: ".join(dict.fromkeys(errors)))


def _read_source(request: Input) -> Annotations:
    if request.is_yaml and not request.has_scores:
        return YoloDataset(request).read_labels()
    name = _find_format(request)
    if request.path is not None or (name is not None and READERS[name].recognizes(request)):
        return READERS[name or _infer_directory_format(request)].read(request)
    if not coco.is_coco(request):
        return arrays.read_arrays(request)
    if request.source:
        raise ValueError(
            f"{request.name} is COCO JSON, so {format_option(f'{request.role}_format')} must "
            f"be 'coco' or, for results, 'ultralytics'; got {request.file_format!r}"
        )
    return coco.read_coco(request)


def _find_format(request: Input) -> str | None:
    if tables.is_table(request):
        return "table"  # a declared format describes its coordinates
    recognized = (name for name, reader in READERS.items() if reader.recognizes(request))
    return request.file_format or next(recognized, None)


def validate_request(request: Input) -> None:
    fmt, file_format = request.fmt, request.file_format
    if isinstance(fmt, str) and fmt in READERS and fmt not in FORMATS:
        raise ValueError(
            f"{fmt!r} is a file format. Give it as {format_option('truth_format')} or "
            f"{format_option('detection_format')}, not as {format_option('fmt')}"
        )
    resolve_fmt(request.iou_type, fmt)
    choices = [name for name, x in READERS.items() if request.has_scores or x.reads_truth]
    if file_format is not None and file_format not in choices:
        raise make_choice_error(f"{request.role}_format", file_format, choices)
    reads_masks = ((name := _find_format(request)) and READERS[name].reads_masks) or request.is_yaml
    is_inferred = name is None and request.has_scores and request.fmt is None  # as YOLO's
    if request.iou_type == "segm" and request.path and not (reads_masks or is_inferred):
        check_foreign_format(request)
        raise _make_mask_error(request)


def _make_mask_error(request: Input) -> ValueError:
    return ValueError(
        f"{format_option('iou_type')} 'segm' reads masks from COCO JSON or from arrays, and "
        f"polygons from a data.yaml or from text in the format 'yolo-seg'; got {request.name}"
    )


def _infer_directory_format(request: Input) -> str:
    if request.iou_type == "segm":
        if request.file_list.files:
            raise _make_mask_error(request)
        return "yolo-seg"
    suffixes = request.file_list.find_label_suffixes()
    option = format_option(f"{request.role}_format")
    if len(suffixes) > 1:
        raise ValueError(f"{request.name} holds both XML and text files. Select one with {option}")
    if suffixes == [".txt"] and request.fmt is None:
        raise ValueError(
            f"{request.name} holds text, whose columns are never guessed. Give {option}: 'yolo', "
            "'yolo-obb', 'dota', 'kitti', 'voc-results', or for rows of "
            "`class [score] coordinates` their box format, such as 'xyxy', 'xywh' or "
            "'cxcywh-relative'"
        )
    return "voc" if suffixes == [".xml"] else request.fmt or "xyxy"


def _read_yolo_dataset(
    dataset: YoloDataset, truth_input: Input, detection_input: Input
) -> tuple[Annotations, Annotations]:
    """Read a data.yaml. The detections are Ultralytics' output unless declared otherwise."""
    is_declared = detection_input.file_format is not None or detection_input.fmt is not None
    if not is_declared:
        file_format = dataset.infer_detection_format(detection_input)
        detection_input = replace(detection_input, file_format=file_format)
    if truth_input.iou_type in ("segm", "keypoints") or truth_input.path is None:
        ground_truth = dataset.read_labels() if truth_input.path else read_input(truth_input)
        return ground_truth, read_input(replace(detection_input, ground_truth=ground_truth))
    detections = read_input(detection_input)
    is_oriented = detections.shapes.fmt not in AXIS_ALIGNED_FORMATS
    return dataset.read_labels(is_oriented), detections
