"""`evaluation.read_annotations`."""

from dataclasses import replace
from typing import Any, get_args

import numpy as np

from ioukit._backends.masks import list_records
from ioukit._evaluation_options import ClassNames, ImageSizes, IouType
from ioukit._geometry.formats import FormatName
from ioukit._utils.names import make_choice_error
from ioukit._utils.typing import Array
from ioukit.evaluation._data.annotations import NO_AREA, Annotations
from ioukit.evaluation._data.shapes import AXIS_ALIGNED_FORMATS
from ioukit.evaluation._evaluate import Source
from ioukit.evaluation._read import Input, read_input, validate_request
from ioukit.evaluation._read.annotation_table import AnnotationTable, Variants
from ioukit.evaluation._read.coco import is_coco
from ioukit.evaluation._read.files import read_bytes
from ioukit.evaluation._read.metadata import fill_image_sizes, read_image_sizes
from ioukit.evaluation._read.segmentations import rasterize_polygons
from ioukit.evaluation._read.yolo_dataset import YoloDataset
from ioukit.evaluation._score.kitti import KITTI

_KEYPOINT_COUNTS = (
    "pose_rows",
    "objects_with_unscored_keypoints",
    "detections_with_unscored_keypoints",
)


def read_annotations(
    source: Source,
    *,
    fmt: FormatName | None = None,
    truth_format: str | None = None,
    detection_format: str | None = None,
    truth_names: ClassNames = None,
    detection_names: ClassNames = None,
    image_sizes: ImageSizes = None,
    split: str | None = None,
    iou_type: IouType | None = None,
) -> AnnotationTable:
    """Read any input of `ik.evaluate` into columns with one row for each shape.

    Args:
        source: The ground truth or the detections.
        fmt: As for `ik.evaluate`.
        truth_format: The format of text without scores.
        detection_format: The format of text with scores.
        truth_names: The names of numbered classes, for a source without scores.
        detection_names: The same, for a source with scores.
        image_sizes: Converts normalized coordinates to pixels.
        split: The split of a data.yaml.
        iou_type: Read only what this type measures. By default, also masks and keypoints.

    Returns:
        A mapping with `image`, `label` and `boxes`, and where present `score`, `masks`,
        `keypoints`, `iscrowd`, `area`, `difficult` and `ignore`.

    >>> table = read_annotations([{"boxes": [[0, 0, 10, 10]], "labels": ["cat"]}])
    >>> table.to_dict()
    {'image': [0], 'label': ['cat'], 'boxes': [[0.0, 0.0, 10.0, 10.0]]}
    """
    if isinstance(source, AnnotationTable):
        raise TypeError("source is already a result of read_annotations")
    if iou_type not in (None, *get_args(IouType)):
        raise make_choice_error("iou_type", iou_type, get_args(IouType))
    options: Any = {"fmt": fmt, "split": split, "iou_type": iou_type or "bbox", "cache": {}}
    if fmt == KITTI.default_fmt:
        options["extra_columns"] = KITTI.extra_columns
    requests = [
        Input("truth", source, truth_format, truth_names, **options),
        Input("detection", source, detection_format, detection_names, **options),
    ]
    declared = [x for x in requests if x.file_format is not None or x.class_names is not None]
    if len(declared) > 1:
        raise ValueError("give the options of either the truth or the detections; got both")
    if split is not None and not requests[0].is_yaml:
        raise ValueError(f"split applies to a data.yaml; got {requests[0].name}")
    requests = declared or requests
    for request in requests:
        validate_request(request)
    variants = _read_variants(requests)
    readable = [x for x in variants.values() if not isinstance(x, str)]
    if not readable:
        is_list = "The ground truth comes first" in str(errors := list(variants.values()))
        raise ValueError(errors[is_list])
    counts, other_types = readable[0].counts, []
    if iou_type is None and (readable[0].has_masks or counts["polygon_rows"]):
        other_types.append("segm")
    if iou_type is None and any(counts[key] for key in _KEYPOINT_COUNTS):
        other_types.append("keypoints")
    for name in other_types:
        variants |= _read_variants([replace(x, iou_type=name) for x in requests])
    get_size = None if image_sizes is None else read_image_sizes(image_sizes)
    for x in variants.values():
        if get_size and isinstance(x, Annotations) and x.is_normalized:
            if x.image_sizes is None:
                x.image_sizes = np.full((len(x.images), 2), np.nan)
            fill_image_sizes(x, x.images, x.image_sizes, get_size)
    dataset = YoloDataset(requests[0]) if requests[0].is_yaml else None
    return AnnotationTable(*_build_columns(variants), variants, requests[0], dataset)


def _read_variants(requests: list[Input]) -> Variants:
    """Read one source in each role, since either may be evaluated."""
    variants: Variants = {}
    for request in requests:
        key, path = (request.iou_type, request.role), request.path
        if request.has_scores and path and is_coco(request) and b'"score"' not in read_bytes(path):
            variants[key] = f"{path} has no `score`"  # parsing would fail late, and slowly
            continue
        try:
            variants[key] = read_input(request, explains_scores=False)
        except ValueError as error:
            variants[key] = str(error)
    is_unread = all(isinstance(x, str) for x in variants.values())
    if request.has_scores and is_coco(request) and is_unread:
        try:
            variants[request.iou_type, "unscored"] = read_input(replace(request, use_scores=False))
        except ValueError as error:
            variants[key] = str(error)
    return variants


def _convert_to_pixels(annotations: Annotations, iou_type: str) -> Annotations:
    sizes = annotations.image_sizes if annotations.is_normalized else None
    if sizes is None or np.isnan(sizes[annotations.image_indices]).any():
        return annotations
    annotations = annotations.convert_to_pixels()
    return rasterize_polygons(annotations) if iou_type == "segm" else annotations


def _build_columns(variants: Variants) -> tuple[dict[str, Array], str, bool]:
    """Return the columns, the format of `boxes`, and whether they are normalized."""
    readable = {key: x for key, x in variants.items() if not isinstance(x, str)}
    (iou_type, _), first = next(iter(readable.items()))
    # A data set skips the rows of unlisted classes as ground truth, but not as detections.
    readable = {
        key: _convert_to_pixels(x, key[0]) for key, x in readable.items() if len(x) == len(first)
    }
    first = next(iter(readable.values()))
    shapes, table = first.shapes.drop_masks(), first.class_table or {}
    if shapes.fmt in AXIS_ALIGNED_FORMATS:
        shapes = shapes.convert("xyxy")
    labels = [table.get(str(key), key) for key in first.classes]
    columns = {
        "image": _make_key_array(first.images)[first.image_indices],
        "label": _make_key_array(labels)[first.class_indices],
        "boxes": shapes.take_padded(np.arange(len(shapes))),
    }
    detections = readable.get((iou_type, "detection"))
    if detections is not None and not detections.counts["detections_without_scores"]:
        columns["score"] = np.array(detections.scores)
    for annotations in readable.values():
        if annotations.shapes.masks is not None and "masks" not in columns:
            columns["masks"] = np.array(list_records(annotations.shapes.masks), object)
        if "keypoints" in annotations.extra_columns and "keypoints" not in columns:
            columns["keypoints"] = annotations.extra_columns["keypoints"].copy()
    if first.areas is not None and (first.areas != NO_AREA).any():
        columns["area"] = np.where(first.areas == NO_AREA, np.nan, first.areas)
    flags = {"iscrowd": first.is_crowd, "difficult": first.is_difficult, "ignore": first.is_ignored}
    columns |= {name: x.copy() for name, x in flags.items() if x is not None and x.any()}
    return columns, shapes.fmt, first.is_normalized


def _make_key_array(keys: Any) -> Array:
    """Fixed-width strings would give every row the length of the longest name."""
    return np.array(
        keys, np.int64 if all(type(x) is int and abs(x) < 2**63 for x in keys) else object
    )
