"""Read ground truth and detections from files, directories and arrays."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ioukit._geometry.formats import FORMATS
from ioukit._utils.names import make_choice_error
from ioukit.evaluation._annotations import Annotations, format_option
from ioukit.evaluation._readers import arrays, class_results, coco, files, text, voc, yolo
from ioukit.evaluation._readers.files import FileList, Input
from ioukit.evaluation._readers.metadata import apply_class_names
from ioukit.evaluation._readers.validation import validate_rows
from ioukit.evaluation._readers.yolo_dataset import YoloDataset
from ioukit.evaluation._settings import validate_fmt, validate_iou_type
from ioukit.evaluation._shapes import AXIS_ALIGNED_FORMATS, NORMALIZABLE_FORMATS

__all__ = ["Input", "read_input", "read_inputs"]


class DirectoryReader(NamedTuple):
    suffix: str
    read: Callable[[Input, FileList], Annotations]


def _read_dota(request: Input, file_list: FileList) -> Annotations:
    read = class_results.read_class_results if request.has_scores else text.read_dota_labels
    return read(request, file_list)


JSON_FORMATS = {"coco": coco.COCO, "ultralytics": coco.ULTRALYTICS}
DIRECTORY_READERS = {
    "voc": DirectoryReader(".xml", voc.read_voc),
    "voc-results": DirectoryReader(".txt", class_results.read_class_results),
    "dota": DirectoryReader(".txt", _read_dota),
    **{
        name: DirectoryReader(".txt", partial(yolo.read_yolo, task=task))
        for name, task in yolo.TASKS.items()
    },
    **{
        name: DirectoryReader(".txt", partial(text.read_plain_text, fmt=name))
        for name, shape_format in FORMATS.items()
        if shape_format.supports_operation("evaluate")
    },
    **{
        f"{name}-relative": DirectoryReader(
            ".txt", partial(text.read_plain_text, fmt=name, is_normalized=True)
        )
        for name in NORMALIZABLE_FORMATS
    },
}
FILE_FORMATS = (*JSON_FORMATS, *DIRECTORY_READERS)
_CLIPPING_NOTE = (
    "Ultralytics saves boxes clipped to the image, so this mAP can exceed the one that it reports"
)
_DETECTION_FORMATS = ("ultralytics", "voc-results")


def read_inputs(
    truth_input: Input, detection_input: Input, split: str | None = None
) -> tuple[Annotations, Annotations]:
    for request in truth_input, detection_input:
        _validate_request(request)
    if truth_input.has_suffix(".yaml", ".yml"):
        ground_truth, detections = _read_yolo_dataset(truth_input, detection_input, split)
    else:
        ground_truth = read_input(truth_input)
        if not ground_truth.images:
            raise ValueError(f"{ground_truth.source} has no images")
        detections = read_input(replace(detection_input, ground_truth=ground_truth))
    arrays.pair_images(ground_truth, detections)
    arrays.count_unscored_masks(ground_truth, detections)
    if not len(detections):
        detections.shapes = ground_truth.shapes.take(detections.class_indices)
        return ground_truth, detections
    fmt, formats = truth_input.fmt, (ground_truth.shapes.fmt, detections.shapes.fmt)
    is_ultralytics = detections.source_format is coco.ULTRALYTICS or (
        detections.source_format is yolo.YOLO and truth_input.has_suffix(".yaml", ".yml")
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


def read_input(request: Input) -> Annotations:
    source = request.source
    json_format = JSON_FORMATS.get(request.file_format or "coco", coco.COCO)
    if request.path is not None:
        if _is_json_file(request):
            annotations = coco.read_coco_file(request, json_format)
        else:
            annotations = _read_directory(request, request.path)
    elif _is_loaded_json(source):
        if source and request.file_format not in (None, *JSON_FORMATS):
            raise ValueError(
                f"{request.name} is COCO JSON, so {format_option(f'{request.role}_format')} must "
                f"be 'coco' or, for results, 'ultralytics'; got {request.file_format!r}"
            )
        annotations = coco.read_loaded_coco(request, json_format)
    elif isinstance(source, Sequence):
        fmt = validate_fmt(request.file_format or request.fmt or "xyxy")
        fmt = "mask" if request.iou_type == "segm" else fmt
        images = arrays.copy_images(source, request.name, request.role, fmt)
        annotations = arrays.stack_images(images, request.name, request.role, fmt)
    else:
        raise TypeError(
            f"{request.name} must be a path, COCO JSON, or a list with a dict for each image; "
            f"got {type(source).__name__}"
        )
    validate_rows(annotations)
    return apply_class_names(annotations, request.class_names, request.role)


def _validate_request(request: Input) -> None:
    fmt, file_format = request.fmt, request.file_format
    validate_iou_type(request.iou_type, fmt)
    if request.iou_type == "segm" and request.path is not None and not _is_json_file(request):
        raise ValueError(
            f"{format_option('iou_type')} 'segm' reads masks from COCO JSON or from arrays; "
            f"got {request.name}"
        )
    if fmt in FILE_FORMATS and fmt not in FORMATS:
        raise ValueError(
            f"{fmt!r} is a file format. Give it as {format_option('truth_format')} or "
            f"{format_option('detection_format')}, not as {format_option('fmt')}"
        )
    if fmt is not None:
        validate_fmt(fmt)
    choices = [x for x in FILE_FORMATS if request.has_scores or x not in _DETECTION_FORMATS]
    if file_format is not None and file_format not in choices:
        raise make_choice_error(f"{request.role}_format", file_format, choices)


def _is_json_file(request: Input) -> bool:
    if request.file_format is None:
        return request.has_suffix(".json")
    return request.file_format in JSON_FORMATS


def _is_loaded_json(source: Any) -> bool:
    if isinstance(source, Sequence):
        return not source or (isinstance(source[0], Mapping) and "category_id" in source[0])
    return isinstance(source, Mapping)


def _read_directory(request: Input, path: Path) -> Annotations:
    listing = files.list_files(path, request.class_names)
    file_format, option = request.file_format, format_option(f"{request.role}_format")
    if file_format is None:
        suffixes = listing.find_label_suffixes()
        if len(suffixes) > 1:
            raise ValueError(f"{path} holds both XML and text files. Select one with {option}")
        if suffixes == [".txt"] and request.fmt is None:
            raise ValueError(
                f"{path} holds text, whose columns are never guessed. Give {option}: 'yolo', "
                "'yolo-obb', 'dota', 'voc-results', or for rows of `class [score] coordinates` "
                "their box format, such as 'xyxy', 'xywh' or 'cxcywh-relative'"
            )
        file_format = "voc" if suffixes == [".xml"] else request.fmt or "xyxy"
    reader = DIRECTORY_READERS[file_format]
    return reader.read(request, listing.select_suffix(reader.suffix))


def _read_yolo_dataset(
    truth_input: Input, detection_input: Input, split: str | None
) -> tuple[Annotations, Annotations]:
    """Read a data.yaml. The detections are Ultralytics' output unless declared otherwise."""
    dataset = YoloDataset(truth_input, split or "val")
    is_declared = detection_input.file_format is not None or detection_input.fmt is not None
    if not is_declared:
        file_format = dataset.infer_detection_format(detection_input)
        detection_input = replace(detection_input, file_format=file_format)
    detections = read_input(detection_input)
    is_oriented = detections.shapes.fmt not in AXIS_ALIGNED_FORMATS
    return dataset.read_labels(is_oriented), detections
