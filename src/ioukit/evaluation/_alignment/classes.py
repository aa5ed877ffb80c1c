"""Match the detections' classes to the ground truth's, by name or by number."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ioukit._utils.typing import Array
from ioukit.evaluation._alignment import votes
from ioukit.evaluation._annotations import Annotations, Dataset, Id, format_option, format_sample
from ioukit.evaluation._names import ABSENT, AMBIGUOUS, find_indices, normalize_unicode
from ioukit.evaluation._readers.metadata import make_unnamed_class_error

# COCO's 80 classes have these of the ids from 1 to 91.
_COCO_IDS = sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})


def align_classes(
    ground_truth: Annotations, detections: Annotations, offset: int | None, may_skip_all: bool
) -> tuple[list[Id], Array]:
    """Return all classes, the ground truth's first, and the index of each detection class.

    A class whose detections are skipped has the index len(classes).
    """
    if not detections.classes:
        return _disambiguate(ground_truth.classes, ground_truth.class_ids), np.empty(0, np.int32)
    detections = _interpret_ids_as_names(detections, ground_truth)
    ground_truth = _interpret_digits_as_names(ground_truth, detections)
    if offset is None:
        detections = _interpret_digits_as_names(detections, ground_truth)
    mapper = _ClassMapper(ground_truth, detections, is_declared=offset is not None)
    ids = mapper.decode_ids(offset or 0)
    indices = mapper.map_ids(ids)
    if offset is None and mapper.has_numbers and not detections.source_format.is_array:
        _check_mapping(ground_truth, detections, mapper, ids)

    names = mapper.get_names(ids)
    if (indices == AMBIGUOUS).any():
        index = int(indices.argmin())
        raise ValueError(
            f"{detections.locate_class(index)}: the class {names[index]!r} cannot be matched to "
            f"{ground_truth.source}, as the two inputs have different numbers of classes with "
            "that name. Give each class its own name"
        )
    if None in names and detections.is_class_table_indexed:
        location, number = detections.locate_class(names.index(None)), ids[names.index(None)]
        raise make_unnamed_class_error(location, number, "detection", detections.class_table or {})
    are_arrays = ground_truth.source_format.is_array and detections.source_format.is_array
    if ground_truth.classes and not (are_arrays or may_skip_all or mapper.has_common_class(ids)):
        raise ValueError(
            f"no class is common to {ground_truth.source} ({format_sample(ground_truth.classes)}) "
            f"and {detections.source} ({format_sample([x for x in names if x is not None] or ids)}"
            f"). Name them with {format_option('truth_names')} or "
            f"{format_option('detection_names')}, or give {format_option('class_offset')}"
        )

    # A class without ground truth is reported, unless a list of all classes excludes its number.
    is_excluded = ground_truth.lists_all_classes and not mapper.uses_names
    extra = [i for i, x in enumerate(names) if indices[i] < 0 and x is not None and not is_excluded]
    extra_names: list[Any] = [names[i] for i in extra]
    classes = _disambiguate(
        [*ground_truth.classes, *extra_names],
        [*(ground_truth.class_ids or range(len(ground_truth.classes))), *(ids[i] for i in extra)],
    )
    indices[extra] = np.arange(len(ground_truth.classes), len(classes))
    return classes, np.where(indices < 0, len(classes), indices).astype(np.int32)


class _ClassMapper:
    """Maps any numbering of the detections' classes to the ground truth's class indices."""

    def __init__(self, ground_truth: Annotations, detections: Annotations, is_declared: bool):
        self._ground_truth, self._detections = ground_truth, detections
        self._table = detections.class_table
        if self._table is None and detections.class_names is not None:
            self._table = {name: name for name in detections.class_names}
        self._ids: list[Any] = list(detections.classes)
        self.has_numbers = detections.class_names is None and all(
            isinstance(x, int) or x.isdecimal() for x in self._ids
        )
        self.uses_names = self._table is not None and ground_truth.class_names is not None
        if self.uses_names:
            self._indices = _match_names(self._table or {}, ground_truth, detections)
        else:
            if ground_truth.classes:
                _check_namespaces(ground_truth, detections, is_declared)
            keys = list(map(str, ground_truth.class_ids or []))
            self._indices = dict(zip(keys, find_indices(keys, keys).tolist(), strict=True))

    def decode_ids(self, offset: int) -> list[Any]:
        """Return the detections' class ids in the numbering that they are looked up in."""
        if not self.has_numbers:
            if offset:
                raise ValueError(
                    f"{format_option('class_offset')} applies to class numbers, but "
                    f"{self._detections.source} has names ({format_sample(self._ids)})"
                )
            return self._ids
        numbers = [int(x) + offset for x in self._ids]
        if not self._detections.source_format.is_one_based or not self._expects_indices():
            return numbers
        # For COCO itself, Ultralytics writes COCO's ids.
        if len(self._indices) == 80 < max(numbers) and set(numbers) <= set(_COCO_IDS):
            return list(map(_COCO_IDS.index, numbers))
        return [number - 1 for number in numbers]

    def _expects_indices(self) -> bool:
        """Whether the numbers to look up count from 0."""
        ground_truth = self._ground_truth
        if self.uses_names and self._detections.is_class_table_indexed:
            return True
        if not self.uses_names and ground_truth.source_format.class_namespace != "dataset":
            return True
        # COCO ids count from 1, unless category 0 has objects. Roboflow adds an empty one.
        index = self._indices.get("0", ABSENT)
        return index >= 0 and bool((ground_truth.class_indices == index).any())

    def map_ids(self, ids: Iterable[Any]) -> Array:
        return np.array([self._indices.get(str(key), ABSENT) for key in ids], np.int32)

    def lists_all(self, ids: Iterable[Any]) -> bool:
        """Whether every id is a class of the ground truth, or has a name of its own."""
        return all(str(key) in self._indices for key in ids)

    def get_names(self, ids: Sequence[Id]) -> list[Id | None]:
        return [key if self._table is None else self._table.get(str(key)) for key in ids]

    def has_common_class(self, ids: Sequence[Id]) -> bool:
        if self.uses_names and any(name is not None for name in self.get_names(ids)):
            return any(index >= 0 for index in self._indices.values())
        return bool((self.map_ids(ids) >= 0).any())


def _match_names(
    table: dict[str, str], ground_truth: Annotations, detections: Annotations
) -> dict[str, int]:
    """Return the ground truth's index for each key. Equal names pair up in the order of ids."""
    keys_by_name, indices_by_name = defaultdict(list), defaultdict(list)
    for key in sorted(table, key=_make_sort_key):
        keys_by_name[normalize_unicode(table[key])].append(key)
    ids = ground_truth.class_ids or range(len(ground_truth.classes))
    for index in sorted(range(len(ids)), key=lambda i: _make_sort_key(str(ids[i]))):
        indices_by_name[normalize_unicode(ground_truth.classes[index])].append(index)
    # Tools rewrite names: "Small vehicle" is "small-vehicle" in a file name.
    unclaimed = defaultdict(list)
    for name in indices_by_name.keys() - keys_by_name.keys():
        unclaimed[_simplify_name(name)].extend(indices_by_name[name])
    # Ids tell equal names apart only if both inputs number all of their classes alike.
    namespaces = {x.source_format.class_namespace for x in (ground_truth, detections)}
    has_same_ids = len(namespaces) == 1 and all(
        _simplify_name(table.get(str(key), str(name))) == _simplify_name(str(name))
        for key, name in zip(ids, ground_truth.classes, strict=True)
    )
    used_keys = set(map(str, detections.classes))
    mapping: dict[str, int] = {}
    for name, keys in keys_by_name.items():
        indices = indices_by_name.get(name) or unclaimed.get(_simplify_name(name), [])
        # Roboflow adds an unused category 0, often with the name of a real class.
        if len(indices) == len(keys) + 1 and str(ids[indices[0]]) == "0":
            indices = indices if indices[0] in ground_truth.class_indices else indices[1:]
        elif len(keys) == len(indices) + 1 and keys[0] == "0" and "0" not in used_keys:
            indices = indices[:1] + indices
        if len(indices) != len(keys):
            by_id = {str(ids[index]): index for index in indices if has_same_ids}
            is_subset = len(by_id) == len(indices) and by_id.keys() <= set(keys)
            indices = [by_id.get(key, ABSENT if is_subset else AMBIGUOUS) for key in keys]
        mapping.update(zip(keys, indices, strict=True))
    return mapping


def _make_sort_key(key: str) -> tuple[int, str]:
    return len(key), key  # numeric order for digits


def _simplify_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name)).casefold()


def _interpret_ids_as_names(detections: Annotations, ground_truth: Annotations) -> Annotations:
    """Some results have the class name as `category_id`."""
    ids = detections.class_ids or []
    names = [x for x in ids if isinstance(x, str) and not x.isdecimal()]
    is_named = detections.class_table is not None or len(names) < len(ids) or not ids
    if is_named or not set(names).isdisjoint(ground_truth.class_ids or []):
        return detections
    return replace(detections, class_names=names, class_ids=None)


def _interpret_digits_as_names(annotations: Annotations, other: Annotations) -> Annotations:
    """Plain text cannot show that 7 is a name, but the other input's names can."""
    is_named = annotations.class_names is not None or annotations.class_table is not None
    if is_named or not annotations.source_format.has_untyped_classes:
        return annotations
    # If the other input is numbered text too, these are numbers.
    if other.source_format.has_untyped_classes and other.class_ids is not None:
        return annotations
    texts = list(map(str, annotations.classes))
    names = set(other.class_names or (other.class_table or {}).values())
    return replace(annotations, class_names=texts) if names >= set(texts) else annotations


def _check_namespaces(
    ground_truth: Annotations, detections: Annotations, is_declared: bool
) -> None:
    inputs = {"truth": ground_truth, "detection": detections}
    namespaces = {x.source_format.class_namespace for x in inputs.values()}
    is_comparable = len(namespaces) == 1 or is_declared or detections.source_format.is_one_based
    if is_comparable and all(x.class_ids is not None for x in inputs.values()):
        return
    unnamed = {
        f"{x.source} ({format_sample(x.classes)})": format_option(f"{role}_names")
        for role, x in inputs.items()
        if x.class_names is None and x.class_table is None
    }
    raise ValueError(
        "classes in different formats are matched by name, but there are only numbers in "
        f"{' and '.join(unnamed)}. Give the names with {' and '.join(unnamed.values())}"
    )


def _check_mapping(
    ground_truth: Annotations, detections: Annotations, mapper: _ClassMapper, ids: list[int]
) -> None:
    """Raise if the geometry supports another plausible numbering far better than `ids`."""
    alternatives = [x for x in _list_alternatives(ids) if x[1] != ids]
    if mapper.lists_all(ids):
        alternatives = [x for x in alternatives if mapper.lists_all(x[1])]
    if not alternatives:
        return
    for sample in votes.list_image_samples(detections):
        object_rows, detection_rows = votes.collect_votes(ground_truth, detections, sample)
        if len(object_rows) >= votes.SUFFICIENT_VOTE_COUNT:
            break
    expected = ground_truth.class_indices[object_rows]
    predicted = detections.class_indices[detection_rows]

    def count_votes(numbers: Iterable[int | None]) -> int:
        return int((mapper.map_ids(numbers)[predicted] == expected).sum())

    if set(ground_truth.class_ids or []) == set(_COCO_IDS):
        alternatives.reverse()  # a tie then goes to COCO's numbering
    hint, numbers = max(alternatives, key=lambda alternative: count_votes(alternative[1]))
    count, current_count = count_votes(numbers), count_votes(ids)
    if votes.is_decisive(count, current_count) and 2 * count > len(expected):
        raise ValueError(
            f"the class numbers in {detections.source} do not agree with {ground_truth.source}: of "
            f"{len(expected)} objects that a detection overlaps, {current_count} have its class, "
            f"and {count} would {hint}. To keep the numbers, use --class-offset 0"
        )


def _list_alternatives(ids: list[int]) -> list[tuple[str, list[Any]]]:
    """Return other numberings, each with the hint that selects it."""
    alternatives: list[tuple[str, list[Any]]] = [
        (f"with --class-offset {offset} (class_offset={offset})", [x + offset for x in ids])
        for offset in (1, -1)
    ]
    names_hint = f"Give a name for each number with {format_option('detection_names')}"
    for first in 0, 1:
        to_sparse = dict(enumerate(_COCO_IDS, first))
        to_dense = {value: key for key, value in to_sparse.items()}
        alternatives += [
            (f"if they were COCO's ids up to 90. {names_hint}", list(map(to_dense.get, ids))),
            (f"if they counted COCO's 80 classes. {names_hint}", list(map(to_sparse.get, ids))),
        ]
    return alternatives


def _disambiguate(names: Sequence[Id], ids: Sequence[Id] | None) -> list[Id]:
    """Return the names to report classes under. A repeated name gets its id appended."""
    counts = Counter(map(str, names))
    return [
        name if counts[str(name)] == 1 else f"{name} ({ids[index] if ids else index})"
        for index, name in enumerate(names)
    ]


def select_classes(dataset: Dataset, ground_truth: Annotations, keys: Iterable[Any]) -> list[int]:
    """Restrict `dataset` in place to some names or ids, and return their former indices."""
    by_name, by_id = defaultdict(set), defaultdict(set)
    for names in dataset.classes, ground_truth.classes:
        for index, name in enumerate(names):
            by_name[normalize_unicode(name)].add(index)
    for index, class_id in enumerate(ground_truth.class_ids or []):
        by_id[str(class_id)].add(index)
    selected: set[int] = set()
    for key in keys:
        text = normalize_unicode(key.item() if hasattr(key, "item") else key)
        first, second = (by_name, by_id) if isinstance(key, str) else (by_id, by_name)
        if not (indices := first.get(text) or second.get(text)):
            raise ValueError(
                f"{format_option('classes')} must hold names or ids of classes "
                f"({format_sample(dataset.classes)}); got {key!r}"
            )
        selected |= indices
    if not (kept := sorted(selected)):
        raise ValueError(f"{format_option('classes')} must name at least one class; got none")

    mapping = np.full(len(dataset.classes) + 1, len(kept), np.int32)
    mapping[kept] = np.arange(len(kept))
    objects, detections = dataset.ground_truth, dataset.detections
    objects.class_indices = mapping.take(objects.class_indices)
    detections.class_indices = mapping.take(detections.class_indices)
    dataset.ground_truth = objects.take(np.flatnonzero(objects.class_indices < len(kept)))
    dataset.classes = [dataset.classes[index] for index in kept]
    skipped_count = int(np.count_nonzero(detections.class_indices == len(kept)))
    unlisted_count = dataset.counts["detections_of_unlisted_classes"]
    dataset.counts["objects_not_selected"] += len(objects) - len(dataset.ground_truth)
    dataset.counts["detections_not_selected"] += skipped_count - unlisted_count
    return kept
