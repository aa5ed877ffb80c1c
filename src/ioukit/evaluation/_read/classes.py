"""Give each input its final class ids and names."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ioukit.evaluation._data.annotations import Annotations, Id, Role, format_option, format_sample
from ioukit.evaluation._data.classes import COCO_IDS, are_both_named, join_classes
from ioukit.evaluation._data.names import ABSENT
from ioukit.evaluation._read import coco_metadata, files, json_records
from ioukit.evaluation._read.coco import ULTRALYTICS
from ioukit.evaluation._read.metadata import read_yaml
from ioukit.evaluation._read.text import PLAIN_TEXT


def apply_class_names(annotations: Annotations, names: Any, role: Role) -> Annotations:
    """Name numbered classes. Detections get a table, which applies after any offset."""
    if names is None:
        return annotations
    option = format_option(f"{role}_names")
    path = Path(names) if isinstance(names, str | os.PathLike) else None
    if path and path.suffix.lower() == ".json":
        return _apply_coco_metadata(annotations, path)
    table = _build_class_table(_read_class_names(path) if path else names, f"{role}_names")
    if annotations.class_ids is None:
        if not annotations.classes:
            return annotations
        raise ValueError(
            f"{option} names numbered classes, but {annotations.source} has names already "
            f"({format_sample(annotations.classes)})"
        )
    if role == "detection":
        annotations.class_table, annotations.lists_all_classes = table, True
        return annotations
    for index, number in enumerate(annotations.class_ids):
        if str(number) not in table:
            raise make_unnamed_class_error(annotations.locate_class(index), number, role, table)
    used = set(map(str, annotations.class_ids))
    unused = [int(key) if key.isdecimal() else key for key in table if key not in used]
    annotations.class_ids = [*annotations.class_ids, *unused]
    annotations.class_names = [table[str(number)] for number in annotations.class_ids]
    annotations.lists_all_classes = True
    return annotations


def make_unnamed_class_error(
    location: str, number: Id, role: Role, table: Mapping[str, str]
) -> ValueError:
    return ValueError(
        f"{location}: the class {number!r} has no name in {format_option(f'{role}_names')}, which "
        f"has {len(table)}. A list counts from 0"
    )


def _apply_coco_metadata(annotations: Annotations, path: Path) -> Annotations:
    metadata = coco_metadata.convert_metadata(json_records.load_json(path), str(path))
    if not metadata.categories and not metadata.images:
        raise ValueError(f"{path}: expected a COCO data set with `categories` or `images`")
    if annotations.class_ids is None and annotations.image_names is not None and len(annotations):
        raise ValueError(
            f"{path} names numbered classes and images, but {annotations.source} has names already"
        )
    if annotations.image_names is None:
        annotations = coco_metadata.apply_images(annotations, metadata, str(path))
    if annotations.class_ids is not None:
        annotations = coco_metadata.apply_categories(annotations, metadata)
    return annotations


def _build_class_table(names: Any, argument: str) -> dict[str, str]:
    if not isinstance(names, Iterable) or isinstance(names, str | set | frozenset):
        raise TypeError(f"{argument} must be a list, a dict or a path; got {type(names).__name__}")
    items = names.items() if isinstance(names, Mapping) else enumerate(names)
    return {str(number): text for number, name in items if (text := str(name).strip())}


def _read_class_names(path: Path) -> Any:
    if path.suffix.lower() not in (".yaml", ".yml"):
        return [line for line in files.read_lines(path) if line.strip()]
    names = read_yaml(path).get("names")
    texts = names.values() if isinstance(names, dict) else names
    if not isinstance(names, list | dict) or not all(isinstance(x, str) for x in texts or []):
        raise ValueError(f"{path}: expected `names`, as a list of names or a mapping from numbers")
    return names


def resolve_classes(ground_truth: Annotations, detections: Annotations, offset: int | None) -> None:
    """Decide in place what an input cannot show by itself: names or numbers, and their origin."""
    if not detections.classes:
        return
    _interpret_ids_as_names(detections, ground_truth)
    _interpret_digits_as_names(ground_truth, detections)
    if offset is None:
        _interpret_digits_as_names(detections, ground_truth)
    if detections.class_table is None and detections.class_names is not None:
        detections.class_table = {name: name for name in detections.class_names}
    ids = detections.classes
    if detections.class_names is None and all(isinstance(x, int) or x.isdecimal() for x in ids):
        numbers = [int(x) + (offset or 0) for x in ids]
        if detections.source_format is ULTRALYTICS:
            numbers = _decode_ultralytics_ids(numbers, ground_truth, detections)
        detections.class_ids = numbers
    elif offset:
        raise ValueError(
            f"{format_option('class_offset')} applies to class numbers, but "
            f"{detections.source} has names ({format_sample(ids)})"
        )


def _decode_ultralytics_ids(
    numbers: list[int], ground_truth: Annotations, detections: Annotations
) -> list[int]:
    """Return the model's class indices, if the table that they are looked up in counts from 0."""
    mapping = join_classes(ground_truth, detections)
    if are_both_named(ground_truth, detections):
        has_indices = detections.lists_all_classes
    else:
        has_indices = ground_truth.source_format.class_namespace != "dataset"
    # COCO ids count from 1, unless category 0 has objects. Roboflow adds an empty one.
    if not has_indices and mapping.get("0", ABSENT) not in ground_truth.class_indices:
        return numbers
    # For COCO itself, Ultralytics writes COCO's ids.
    if len(mapping) == 80 < max(numbers) and set(numbers) <= set(COCO_IDS):
        return list(map(COCO_IDS.index, numbers))
    return [number - 1 for number in numbers]


def _interpret_ids_as_names(detections: Annotations, ground_truth: Annotations) -> None:
    """Some results have the class name as `category_id`."""
    ids = detections.class_ids or []
    names = [x for x in ids if isinstance(x, str) and not x.isdecimal()]
    is_named = detections.class_table is not None or len(names) < len(ids) or not ids
    if not is_named and set(names).isdisjoint(ground_truth.class_ids or []):
        detections.class_names, detections.class_ids = names, None


def _interpret_digits_as_names(annotations: Annotations, other: Annotations) -> None:
    """Plain text cannot show that 7 is a name, but the other input's names can."""
    is_named = annotations.class_names is not None or annotations.class_table is not None
    # If the other input is numbered text too, these are numbers.
    is_numbered = other.source_format is PLAIN_TEXT and other.class_ids is not None
    if annotations.source_format is PLAIN_TEXT and not (is_named or is_numbered):
        texts = list(map(str, annotations.classes))
        if set(other.class_names or (other.class_table or {}).values()) >= set(texts):
            annotations.class_names = texts
