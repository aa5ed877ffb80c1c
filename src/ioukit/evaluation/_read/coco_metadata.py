"""The `images` and `categories` of a COCO data set."""

import math
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from ioukit._utils.typing import Array
from ioukit.evaluation._data.annotations import Annotations, Id
from ioukit.evaluation._data.names import match_ids
from ioukit.evaluation._read import json_records
from ioukit.evaluation._read.files import strip_image_extension


class _Image(msgspec.Struct, gc=False):
    id: Id
    file_name: Any = None
    width: Any = None
    height: Any = None
    neg_category_ids: list[Id] | None = None
    not_exhaustive_category_ids: list[Id] | None = None


class _Category(msgspec.Struct, gc=False):
    id: Id
    name: Any = None
    frequency: Any = None
    keypoints: Any = None


class DatasetMetadata(msgspec.Struct):
    images: list[_Image] | None = None
    categories: list[_Category] | None = None


def convert_metadata(loaded: Any, source: str) -> DatasetMetadata:
    if isinstance(loaded, Mapping):
        loaded = {key: loaded.get(key) for key in DatasetMetadata.__struct_fields__}
    metadata: DatasetMetadata = json_records.convert_value(loaded, DatasetMetadata, source)
    return metadata


def apply_images(annotations: Annotations, metadata: DatasetMetadata, source: str) -> Annotations:
    """Take the images, with their names and sizes, from a data set's list."""
    is_ground_truth = annotations.scores is None
    if metadata.images is None or not (metadata.images or is_ground_truth):
        return annotations
    images = {image.id: image for image in metadata.images}
    annotations.counts["images_repeated"] += len(metadata.images) - len(images)
    used_ids = annotations.image_ids or []
    indices = match_ids(used_ids, list(images))
    if not is_ground_truth and (indices < 0).any():
        index = int(indices.argmin())
        raise ValueError(
            f"{annotations.locate_image(index)}: the id {used_ids[index]!r} is not among the "
            f"`images` of {source}"
        )
    annotations.image_indices = indices.take(annotations.image_indices)
    annotations.image_ids = list(images)
    names = _fill_names({key: image.file_name for key, image in images.items()})
    annotations.image_names = names and list(map(strip_image_extension, names))
    sizes = [(parse_size(x.width), parse_size(x.height)) for x in images.values()]
    annotations.image_sizes = np.array(sizes).reshape(-1, 2)
    annotations.lists_all_images = True
    if any(image.neg_category_ids is not None for image in images.values()):
        annotations.metadata |= {
            "negative_classes": {i: x.neg_category_ids for i, x in images.items()},
            "non_exhaustive_classes": {i: x.not_exhaustive_category_ids for i, x in images.items()},
            "frequencies": {x.id: str(x.frequency) for x in metadata.categories or []},
        }
    return _skip_objects(annotations, annotations.image_indices < 0, "images", source)


def apply_categories(annotations: Annotations, metadata: DatasetMetadata) -> Annotations:
    """Take the classes from a data set's list."""
    if not metadata.categories:
        return annotations
    categories = {category.id: category.name for category in metadata.categories}
    annotations.counts["classes_repeated"] += len(metadata.categories) - len(categories)
    names = _fill_names(categories)
    if annotations.scores is not None:
        if names:
            annotations.class_table = dict(zip(map(str, categories), names, strict=True))
        return annotations
    indices = match_ids(annotations.class_ids or [], list(categories))[annotations.class_indices]
    annotations.class_indices, annotations.class_ids = indices, list(categories)
    annotations.class_names, annotations.lists_all_classes = names, True
    return _skip_objects(annotations, indices < 0, "classes", annotations.source)


def _skip_objects(annotations: Annotations, mask: Array, kind: str, source: str) -> Annotations:
    """Skip the objects of unlisted images or classes, as pycocotools does."""
    if not mask.any():
        return annotations
    if mask.all():
        raise ValueError(f"{source}: no annotation has the id of one of the listed {kind}")
    annotations.counts[f"objects_of_unlisted_{kind}"] += int(mask.sum())
    return annotations.take(np.flatnonzero(~mask))


def _fill_names(names: dict[Id, Any]) -> list[str] | None:
    """Use the id for a missing name, so that the others are still matched by name."""
    texts = ["" if name is None else str(name).strip() for name in names.values()]
    return [x or str(key) for key, x in zip(names, texts, strict=True)] if any(texts) else None


def parse_size(value: Any) -> float:
    """Return NaN for an invalid value. Alignment raises an error if it needs such a size."""
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan
