"""Lists with a dict of arrays or tensors for each image, as torchmetrics takes them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ioukit._backends import get_backend
from ioukit._backends import numpy as numpy_backend
from ioukit._backends.masks import encode_bitmaps, list_records, parse_records
from ioukit._geometry.formats import FORMATS
from ioukit._measure import validation
from ioukit._measure.masks import validate_bitmaps, validate_records
from ioukit._utils.typing import Array
from ioukit.evaluation._data.annotations import (
    NO_AREA,
    NO_SCORES_HINT,
    Annotations,
    Role,
    SourceFormat,
    check_unmasked,
    format_sample,
)
from ioukit.evaluation._data.shapes import Shapes, resolve_fmt
from ioukit.evaluation._read import keypoints
from ioukit.evaluation._read.batches import copy_batch, split_batch
from ioukit.evaluation._read.files import Input

ImageArrays = dict[str, Any]
"""One image's dict, with its values copied to NumPy arrays.

"masks" is a list of run lengths. If boxes are scored it is empty, and marks that masks were passed.
"keypoints" is (N, K, 3) if keypoints are scored, and otherwise such a marker too.
"""

RowShapes = Mapping[str, tuple[int, ...]]
"""Columns by name, each with the shape of one row."""

KEYPOINT_COLUMNS: RowShapes = {"keypoints": (-1, 3)}
ARRAYS = SourceFormat("dataset", is_array=True)
_REQUIRED_KEYS = {"truth": ("boxes", "labels"), "detection": ("boxes", "labels", "scores")}
COLUMNS = {
    "truth": ("labels", "iscrowd", "difficult", "ignore", "area"),
    "detection": ("labels", "scores"),
}
_OTHER_KEYS = ("boxes", "masks", "keypoints", "image_id", "counts")


def read_arrays(request: Input) -> Annotations:
    if not isinstance(request.source, Sequence):
        raise TypeError(
            f"{request.name} must be a path, COCO JSON, a table, or a list with a dict for each "
            f"image; got {type(request.source).__name__}"
        )
    fmt = resolve_fmt(request.iou_type, request.file_format or request.fmt)
    role: Role = "detection" if request.has_scores else "truth"
    columns = KEYPOINT_COLUMNS if request.iou_type == "keypoints" else request.extra_columns
    images = copy_images(request.source, request.name, role, fmt, columns)
    return stack_images(images, request.name, role, fmt)


def copy_images(
    images: Sequence[Mapping[str, Any]], name: str, role: Role, fmt: str, extra_columns: RowShapes
) -> list[ImageArrays]:
    if not isinstance(images, Sequence):
        raise TypeError(
            f"{name} must be a list with a dict for each image; got {type(images).__name__}"
        )
    if not extra_columns and (copies := copy_regular_images(images, name, role, fmt)):
        return copies
    row_shapes = {**dict.fromkeys(COLUMNS[role], ()), **extra_columns}
    return [_copy_image(x, f"{name}[{i}]", role, fmt, row_shapes) for i, x in enumerate(images)]


def copy_regular_images(images: Any, name: str, role: Role, fmt: str) -> list[ImageArrays] | None:
    """As `copy_images`, if `copy_batch` accepts the images. Their rows are then valid."""
    if (batch := copy_batch(images, COLUMNS[role], fmt)) is None:
        return None
    if "masks" in images[0] or "keypoints" in images[0]:  # they are counted as not scored
        return None
    copies = split_batch(batch)
    for index, image in enumerate(images if "image_id" in images[0] else []):
        copies[index]["image_id"] = _copy_image_id(image["image_id"], f"{name}[{index}]")
    return copies


def convert_to_lists(image: ImageArrays) -> dict[str, Any]:
    return {key: x if key in ("image_id", "masks") else x.tolist() for key, x in image.items()}


def _copy_array(values: Any, name: str) -> Array:
    check_unmasked(values, name)
    return np.array(get_backend(values).to_numpy(values))


def _copy_image(
    image: Mapping[str, Any], name: str, role: Role, fmt: str, row_shapes: RowShapes
) -> ImageArrays:
    keys = ("masks" if fmt == "mask" else "boxes", *_REQUIRED_KEYS[role][1:])
    expected = f"{name} must be a dict with {', '.join(map(repr, keys))}"
    if not isinstance(image, Mapping):
        raise TypeError(f"{expected}; got {type(image).__name__}")
    if any(key not in image for key in keys):
        hint = f". {NO_SCORES_HINT}" if set(keys).difference(image) == {"scores"} else ""
        raise ValueError(f"{expected}; got the keys {format_sample(list(image))}{hint}")
    shapes, argument = image[keys[0]], f"{name}[{keys[0]!r}]"
    copy = _copy_masks(shapes, argument) if fmt == "mask" else _copy_boxes(shapes, argument, fmt)
    boxes = copy["boxes"]
    if image.get("masks") is not None:
        copy.setdefault("masks", [])
    if "keypoints" in row_shapes:
        copy["keypoints"] = keypoints.copy_keypoints(image.get("keypoints"), len(boxes), name)
    elif image.get("keypoints") is not None:
        copy["keypoints"] = np.empty(0)
    for key in (key for key in row_shapes if key in image and key not in copy):
        argument, shape = f"{name}[{key!r}]", (len(boxes), *row_shapes[key])
        column = _copy_array(image[key], argument)
        if column.shape != shape and (len(boxes) or column.shape != (0,)):
            raise ValueError(
                f"{argument} must have shape {shape}, like {keys[0]!r}; got {column.shape}"
            )
        validate_column = _validate_ids if key == "labels" else numpy_backend.as_array
        copy[key] = validate_column(column, argument)
    if "image_id" in image:
        copy["image_id"] = _copy_image_id(image["image_id"], name)
    return copy


def _copy_image_id(value: Any, name: str) -> Any:
    if type(value) in (int, str):
        return value
    argument = f"{name}['image_id']"
    ids = _validate_ids(_copy_array(value, argument), argument)
    if ids.size != 1:
        raise ValueError(f"{argument} must be one id; got shape {ids.shape}")
    return ids.item()


def _copy_boxes(boxes: Any, argument: str, fmt: str) -> ImageArrays:
    check_unmasked(boxes, argument)
    if getattr(boxes, "shape", None) == (1, 0):  # torchmetrics' shape for no boxes
        boxes = []
    boxes = validation.validate_shapes(get_backend(boxes), boxes, argument, FORMATS[fmt])
    if boxes.ndim != FORMATS[fmt].element_ndim + 1:
        raise ValueError(f"{argument} must have one row for each shape; got {tuple(boxes.shape)}")
    return {"boxes": _copy_array(boxes, argument)}


def _copy_masks(masks: Any, argument: str) -> ImageArrays:
    """Return compressed run lengths, and their bounding boxes."""
    if isinstance(masks, list | tuple) and all(isinstance(x, Mapping) for x in masks):
        records = validate_records(masks, argument)
        boxes = Shapes.from_masks(records.masks, records.locate).values
        return {"masks": list_records(records.masks), "boxes": boxes}
    backend = get_backend(masks)
    masks = validate_bitmaps(backend, masks, argument)
    if masks.ndim == 4 and masks.shape[1] == 1:  # torchvision's Mask R-CNN
        masks = masks[:, 0]
    if masks.ndim != 3:
        raise ValueError(f"{argument} must have shape (N, H, W); got {tuple(masks.shape)}")
    return _copy_masks(encode_bitmaps(backend, masks, argument), argument)


def _validate_ids(values: Array, name: str) -> Array:
    if values.dtype.kind in "OT":
        values = np.array(values.tolist())
    if values.dtype.kind == "U":
        return values
    # Detectors often return classes in a float column beside the boxes.
    kind = values.dtype.kind
    if kind in "iub" or (kind == "f" and (np.isfinite(values) & (values == values.round())).all()):
        return values.astype(np.int64)
    raise TypeError(
        f"{name} must hold integers or strings; got {format_sample(values.ravel().tolist())}"
    )


def stack_images(images: list[ImageArrays], name: str, role: Role, fmt: str) -> Annotations:
    """Concatenate the arrays of images, or of batches. Without ids, `image_ids` is a range."""
    ids = [image["image_id"] for image in images if "image_id" in image]
    if ids and len(ids) < len(images):
        raise ValueError(f"either every dict in {name} or none must have an image_id")
    counts = np.array([n for x in images for n in x.get("counts") or [len(x["boxes"])]], np.int64)
    image_indices = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    positions = np.arange(len(image_indices)) - (counts.cumsum() - counts)[image_indices]
    nonempty = [image for image in images if len(image["boxes"])]

    def stack_column(key: str) -> Array:
        if not any(key in x for x in nonempty):
            return np.zeros(len(image_indices))
        parts = [x[key] if key in x else np.zeros(len(x["boxes"])) for x in nonempty]
        return np.concatenate([np.empty(0), *parts])

    labels = [image["labels"] for image in nonempty] or [np.empty(0, np.int64)]
    if len({x.dtype.kind for x in labels}) > 1:
        raise TypeError(f"the labels in {name} must be all numbers or all strings; got both")
    classes, class_indices = np.unique(np.concatenate(labels), return_inverse=True)

    def locate(row: int) -> str:
        return f"{name}[{image_indices[row]}], row {positions[row]}"

    if fmt == "mask":
        records = [record for image in nonempty for record in image["masks"]]
        shapes = Shapes.from_masks(parse_records(records, locate), locate)
    else:
        shapes = Shapes.from_arrays(fmt, [image["boxes"] for image in nonempty])
    annotations = Annotations(
        image_indices,
        class_indices.astype(np.int32),
        shapes,
        positions=positions,
        source=name,
        source_format=ARRAYS,
        locate=locate,
        has_masks=any("masks" in image for image in images),
        image_ids=ids or range(len(counts)),
    )
    for key in set().union(*nonempty).difference(COLUMNS[role], _OTHER_KEYS):
        if any(key not in image for image in nonempty):
            raise ValueError(f"either every dict in {name} or none must have {key!r}")
        annotations.extra_columns[key] = np.concatenate([image[key] for image in nonempty])
    if classes.dtype.kind == "U":
        annotations.class_names = classes.tolist()
    else:
        annotations.class_ids = classes.tolist()
    kind = "detections" if role == "detection" else "objects"
    pose_count = sum(len(image["boxes"]) for image in images if "keypoints" in image)
    if any(image["keypoints"].size for image in nonempty if "keypoints" in image):
        annotations.extra_columns["keypoints"] = keypoints.concatenate_keypoints(images, name)
    else:
        annotations.counts[f"{kind}_with_unscored_keypoints"] = pose_count
    if role == "detection":
        annotations.scores = stack_column("scores")
    else:
        annotations.is_crowd = stack_column("iscrowd") != 0
        annotations.is_difficult = stack_column("difficult") != 0
        annotations.is_ignored = stack_column("ignore") != 0
        areas = stack_column("area")
        annotations.areas = np.where(areas == 0, NO_AREA, areas)  # as in torchmetrics
    return annotations


def pair_images(ground_truth: Annotations, detections: Annotations) -> None:
    """Give each detection dict without an id the image of the ground truth dict at its index."""
    for annotations in ground_truth, detections:
        ids = annotations.image_ids or []
        if annotations.source_format.is_array and len(set(ids)) < len(ids):
            raise ValueError(f"each dict in {annotations.source} must have its own image_id")
    if not isinstance(detections.image_ids, range):
        if isinstance(ground_truth.image_ids, range) and detections.images:
            raise _make_missing_id_error(ground_truth, detections)
        return
    if not ground_truth.source_format.is_array:
        raise _make_missing_id_error(detections, ground_truth)
    if len(detections.images) != len(ground_truth.images):
        raise ValueError(
            f"{ground_truth.source} and {detections.source} must have one dict for each image; "
            f"got {len(ground_truth.images)} and {len(detections.images)}"
        )
    detections.image_ids = ground_truth.image_ids


def _make_missing_id_error(annotations: Annotations, other: Annotations) -> ValueError:
    return ValueError(
        f"each dict in {annotations.source} needs an image_id, to be matched to {other.source}"
    )
