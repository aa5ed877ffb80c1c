"""Join the class tables of two inputs."""

import re
import unicodedata
from collections import defaultdict

from ioukit.evaluation._data.annotations import Annotations
from ioukit.evaluation._data.names import ABSENT, AMBIGUOUS, find_indices, normalize_unicode

COCO_IDS = sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})
"""COCO's 80 classes have these of the ids from 1 to 91."""


def are_both_named(ground_truth: Annotations, detections: Annotations) -> bool:
    return ground_truth.class_names is not None and detections.class_table is not None


def join_classes(ground_truth: Annotations, detections: Annotations) -> dict[str, int]:
    """Map each class id that a detection may have, as text, to the ground truth's index."""
    if are_both_named(ground_truth, detections):
        return _match_names(detections.class_table or {}, ground_truth, detections)
    keys = list(map(str, ground_truth.class_ids or []))
    return dict(zip(keys, find_indices(keys, keys).tolist(), strict=True))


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
    unmatched = defaultdict(list)
    for name in indices_by_name.keys() - keys_by_name.keys():
        unmatched[_simplify_name(name)].extend(indices_by_name[name])
    # Ids tell equal names apart only if both inputs number all of their classes alike.
    namespaces = {x.source_format.class_namespace for x in (ground_truth, detections)}
    has_same_ids = len(namespaces) == 1 and all(
        _simplify_name(table.get(str(key), str(name))) == _simplify_name(str(name))
        for key, name in zip(ids, ground_truth.classes, strict=True)
    )
    used_keys = set(map(str, detections.classes))
    mapping: dict[str, int] = {}
    for name, keys in keys_by_name.items():
        indices = indices_by_name.get(name) or unmatched.get(_simplify_name(name), [])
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
