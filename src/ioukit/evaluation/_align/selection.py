"""Restrict an evaluation to a split or to a list of images.

Each function takes or returns the result of `match_images` as `indices`.
"""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ioukit._utils.typing import Array
from ioukit.evaluation._align.images import match_ids_to_names, match_images
from ioukit.evaluation._data.annotations import Annotations, Id, format_option, format_sample
from ioukit.evaluation._data.names import ABSENT, AMBIGUOUS, match_ids

Selection = tuple[Annotations, Annotations, Array]

_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(["val", "valid", "validation"], "val")
_YEAR_SUFFIX = re.compile(r"[-_]?20\d\d$")
"""As in COCO's val2017."""


def select_split(
    ground_truth: Annotations, detections: Annotations, split: str, match_by: str | None
) -> Selection:
    """Keep the images under a directory named `split`."""
    key = _SPLITS.get(split.lower(), split.lower())
    is_selected, is_detection_selected = (
        np.array([key in _list_directories(name) for name in x.images], bool)
        for x in (ground_truth, detections)
    )
    if not is_selected.any() and not is_detection_selected.any():
        raise ValueError(
            f"{format_option('split')} is {split!r}, but no image of {ground_truth.source} is in "
            f"a directory of that name ({format_sample(ground_truth.images)})"
        )
    if is_detection_selected.any():
        detections = _take_detection_images(detections, is_detection_selected)
    indices = match_images(ground_truth, detections, match_by)
    if not is_selected.any():
        return ground_truth, detections, indices
    # An image that has no label file belongs to no other split, so it stays.
    return _restrict(ground_truth, detections, indices, is_selected, indices == ABSENT)


def select_images(
    ground_truth: Annotations, detections: Annotations, indices: Array, images: Sequence[Id]
) -> Selection:
    selected = np.full(len(images), ABSENT)
    if ground_truth.image_ids is not None:
        selected = match_ids(images, ground_truth.image_ids)
    if ground_truth.image_names is not None:
        by_name = match_ids_to_names(images, ground_truth.image_names)
        has_names = all(isinstance(key, str) for key in images)
        if (by_name >= 0).sum() + has_names > (selected >= 0).sum():
            selected = by_name
    unknown = [key for key, index in zip(images, selected, strict=True) if index < 0]
    is_fatal = ground_truth.lists_all_images or (selected == AMBIGUOUS).any()
    if unknown and (is_fatal or len(unknown) == len(images)):
        raise ValueError(
            f"{format_option('images')} must name images that occur once in {ground_truth.source} "
            f"({format_sample(ground_truth.images)}); got {format_sample(unknown)}"
        )
    is_selected = np.isin(np.arange(len(ground_truth.images)), selected)
    # These are selected, and have no label file.
    is_unlabeled = (indices == ABSENT) & (match_ids_to_names(detections.images, unknown) != ABSENT)
    ground_truth.counts["images_not_found"] = max(len(unknown) - int(is_unlabeled.sum()), 0)
    return _restrict(ground_truth, detections, indices, is_selected, is_unlabeled)


def skip_rejected_images(
    ground_truth: Annotations, detections: Annotations, indices: Array
) -> Selection:
    if not ground_truth.rejected_images:
        return ground_truth, detections, indices
    is_kept = np.array([name not in ground_truth.rejected_images for name in ground_truth.images])
    return _restrict(ground_truth, detections, indices, is_kept, indices == ABSENT, "rejected")


def check_splits(ground_truth: Annotations, detections: Annotations, indices: Array) -> None:
    """Raise if a directory holds several splits, and the other input covers only some."""
    is_covered = np.isin(np.arange(len(ground_truth.images)), indices)
    for annotations, has_match, other in (
        (ground_truth, is_covered, "detections"),
        (detections, indices != ABSENT, "ground truth"),
    ):
        siblings: dict[str, dict[str, bool]] = defaultdict(lambda: defaultdict(bool))
        for name, is_matched in zip(annotations.images, has_match.tolist(), strict=True):
            parts = str(name).split("/")[:-1] if annotations.is_directory else []
            for depth, part in enumerate(parts):
                if _get_split(part):
                    siblings["/".join(parts[:depth])][part] |= is_matched
        for splits in siblings.values():
            if any(splits.values()) and not all(splits.values()):
                covered = [name for name, is_matched in splits.items() if is_matched]
                raise ValueError(
                    f"{annotations.source} holds the splits {', '.join(splits)}, but there are "
                    f"{other} only for {', '.join(covered)}. Select one with --split {covered[0]} "
                    f"(split={covered[0]!r}), or give {format_option('images')}"
                )


def _get_split(directory_name: str) -> str | None:
    return _SPLITS.get(_YEAR_SUFFIX.sub("", directory_name.lower()))


def _list_directories(name: Id) -> list[str | None]:
    """Return the directories in a path, and the splits that they stand for."""
    parts = str(name).lower().split("/")[:-1]
    return [*parts, *map(_get_split, parts)]


def _take_detection_images(
    detections: Annotations, is_kept: Array, cause: str = "not_selected"
) -> Annotations:
    subset = detections.take_images(np.flatnonzero(is_kept))
    subset.counts[f"detections_{cause}"] += len(detections) - len(subset)
    return subset


def _restrict(
    ground_truth: Annotations,
    detections: Annotations,
    indices: Array,
    is_selected: Array,
    is_unlabeled: Array,
    cause: str = "not_selected",
) -> Selection:
    """Keep the selected images, and the detections' images that `is_unlabeled` marks."""
    if len(indices) and (indices == ABSENT).all():
        return ground_truth, detections, indices  # `align_images` raises the error
    kept = np.flatnonzero(is_selected)
    subset = ground_truth.take_images(kept)
    subset.counts[f"images_{cause}"] += len(is_selected) - len(kept)
    subset.counts[f"objects_{cause}"] += len(ground_truth) - len(subset)
    new_indices = np.where(np.isin(indices, kept), np.searchsorted(kept, indices), ABSENT)
    if (is_ambiguous := indices == AMBIGUOUS).any():  # the selection may leave one candidate
        new_indices[is_ambiguous] = match_images(subset, detections, "name")[is_ambiguous]
    is_kept = (new_indices != ABSENT) | is_unlabeled
    return subset, _take_detection_images(detections, is_kept, cause), new_indices[is_kept]
