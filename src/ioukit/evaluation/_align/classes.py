"""Match the detections' classes to the ground truth's, by name or by number."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np

from ioukit._utils.typing import Array
from ioukit.evaluation._align import votes
from ioukit.evaluation._data.annotations import (
    Annotations,
    Dataset,
    Id,
    format_option,
    format_sample,
)
from ioukit.evaluation._data.classes import COCO_IDS, are_both_named, join_classes
from ioukit.evaluation._data.names import ABSENT, AMBIGUOUS, normalize_unicode
from ioukit.evaluation._read.classes import make_unnamed_class_error
from ioukit.evaluation._read.coco import ULTRALYTICS


def align_classes(
    ground_truth: Annotations, detections: Annotations, is_declared: bool, may_skip_all: bool
) -> tuple[list[Id], Array]:
    """Return all classes, the ground truth's first, and the index of each detection class.

    A class whose detections are skipped has the index len(classes).
    """
    if not (ids := detections.classes):
        return _disambiguate(ground_truth.classes, ground_truth.class_ids), np.empty(0, np.int32)
    uses_names = are_both_named(ground_truth, detections)
    if ground_truth.classes and not uses_names:
        _check_namespaces(ground_truth, detections, is_declared)
    mapping, table = join_classes(ground_truth, detections), detections.class_table
    if not (is_declared or detections.source_format.is_array) and all(type(x) is int for x in ids):
        _check_numbering(ground_truth, detections, mapping)
    indices = _map_ids(mapping, ids)
    names = [key if table is None else table.get(str(key)) for key in ids]
    if (indices == AMBIGUOUS).any():
        index = int(indices.argmin())
        raise ValueError(
            f"{detections.locate_class(index)}: the class {names[index]!r} cannot be matched to "
            f"{ground_truth.source}, as the two inputs have different numbers of classes with "
            "that name. Give each class its own name"
        )
    if None in names and detections.lists_all_classes:
        location, number = detections.locate_class(names.index(None)), ids[names.index(None)]
        raise make_unnamed_class_error(location, number, "detection", table or {})
    has_common = max(mapping.values() if uses_names and any(names) else indices) >= 0
    are_arrays = ground_truth.source_format.is_array and detections.source_format.is_array
    if ground_truth.classes and not (are_arrays or may_skip_all or has_common):
        raise ValueError(
            f"no class is common to {ground_truth.source} ({format_sample(ground_truth.classes)}) "
            f"and {detections.source} ({format_sample([x for x in names if x is not None] or ids)}"
            f"). Name them with {format_option('truth_names')} or "
            f"{format_option('detection_names')}, or give {format_option('class_offset')}"
        )

    # A class without ground truth is reported, unless a list of all classes excludes its number.
    is_excluded = ground_truth.lists_all_classes and not uses_names
    extra = [i for i, x in enumerate(names) if indices[i] < 0 and x is not None and not is_excluded]
    extra_names: list[Any] = [names[i] for i in extra]
    classes = _disambiguate(
        [*ground_truth.classes, *extra_names],
        [*(ground_truth.class_ids or range(len(ground_truth.classes))), *(ids[i] for i in extra)],
    )
    indices[extra] = np.arange(len(ground_truth.classes), len(classes))
    return classes, np.where(indices < 0, len(classes), indices).astype(np.int32)


def _map_ids(mapping: dict[str, int], ids: Iterable[Any]) -> Array:
    return np.array([mapping.get(str(key), ABSENT) for key in ids], np.int32)


def _check_namespaces(
    ground_truth: Annotations, detections: Annotations, is_declared: bool
) -> None:
    inputs = {"truth": ground_truth, "detection": detections}
    namespaces = {x.source_format.class_namespace for x in inputs.values()}
    is_comparable = len(namespaces) == 1 or is_declared or detections.source_format is ULTRALYTICS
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


def _check_numbering(
    ground_truth: Annotations, detections: Annotations, mapping: dict[str, int]
) -> None:
    """Raise if the geometry supports another plausible numbering far better than the given one."""
    ids: list[Any] = list(detections.classes)
    alternatives = [x for x in _list_alternatives(ids) if x[1] != ids]
    if mapping.keys() >= set(map(str, ids)):
        alternatives = [x for x in alternatives if mapping.keys() >= set(map(str, x[1]))]
    if not alternatives:
        return
    ((object_rows, detection_rows),) = votes.collect_votes(ground_truth, detections, [None])
    expected = ground_truth.class_indices[object_rows]
    predicted = detections.class_indices[detection_rows]

    def count_votes(numbers: Iterable[int | None]) -> int:
        return int((_map_ids(mapping, numbers)[predicted] == expected).sum())

    if set(ground_truth.class_ids or []) == set(COCO_IDS):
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
        to_sparse = dict(enumerate(COCO_IDS, first))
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


def select_classes(dataset: Dataset, ground_truth: Annotations, keys: Iterable[Any]) -> None:
    """Restrict `dataset` in place to some names or ids."""
    by_name, by_id, by_folded_name = defaultdict(set), defaultdict(set), defaultdict(set)
    for names in dataset.classes, ground_truth.classes:
        for index, name in enumerate(names):
            by_name[normalize_unicode(name)].add(index)
            by_folded_name[normalize_unicode(name).casefold()].add(index)
    for index, class_id in enumerate(ground_truth.class_ids or []):
        by_id[str(class_id)].add(index)
    selected: set[int] = set()
    for key in keys:
        text = normalize_unicode(key.item() if hasattr(key, "item") else key)
        first, second = (by_name, by_id) if isinstance(key, str) else (by_id, by_name)
        if not (indices := first.get(text) or second.get(text) or by_folded_name[text.casefold()]):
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
    dataset.before_selection = replace(
        dataset, ground_truth=copy(objects), detections=copy(detections), counts=+dataset.counts
    )
    objects.class_indices = mapping.take(objects.class_indices)
    detections.class_indices = mapping.take(detections.class_indices)
    dataset.ground_truth = objects.take(np.flatnonzero(objects.class_indices < len(kept)))
    dataset.classes = [dataset.classes[index] for index in kept]
    dataset.class_ids = [dataset.class_ids[i] for i in kept if i < len(dataset.class_ids)]
    skipped_count = int(np.count_nonzero(detections.class_indices == len(kept)))
    unlisted_count = dataset.counts["detections_of_unlisted_classes"]
    dataset.counts["objects_not_selected"] += len(objects) - len(dataset.ground_truth)
    dataset.counts["detections_not_selected"] += skipped_count - unlisted_count
