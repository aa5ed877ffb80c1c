"""Match the detections' images to the ground truth's, by name or by id."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ioukit._utils.typing import Array
from ioukit.evaluation._align import votes
from ioukit.evaluation._data.annotations import Annotations, Id, format_option, format_sample
from ioukit.evaluation._data.names import (
    ABSENT,
    AMBIGUOUS,
    PathIndex,
    find_indices,
    get_stem,
    match_ids,
    normalize_unicode,
)
from ioukit.evaluation._read.files import strip_image_extension


def match_paths(paths: Sequence[str], known_paths: Sequence[str]) -> Array:
    """Return each path's index in `known_paths`. No two paths get the same index."""
    index, has_directories = PathIndex(known_paths), any("/" in path for path in paths)
    indices = np.array([index.find(path, has_directories) for path in paths], np.int32)
    match_counts = np.bincount(indices[indices >= 0], minlength=len(known_paths))
    conflicts = np.flatnonzero(indices >= 0)[match_counts[indices[indices >= 0]] > 1].tolist()
    keys = {i: normalize_unicode(paths[i]) for i in conflicts}
    exact = [i for i in conflicts if keys[i] == normalize_unicode(known_paths[indices[i]])]
    exact_paths = {indices[i]: keys[i] for i in exact}
    for i in conflicts:
        exact_path = exact_paths.get(indices[i])
        if exact_path is None or (
            exact_path != keys[i] and exact_path.casefold() == keys[i].casefold()
        ):
            indices[i] = AMBIGUOUS
        elif exact_path != keys[i]:
            indices[i] = ABSENT  # the same stem in another directory
    if has_directories:
        indices[_find_directory_conflicts(paths, known_paths, indices)] = ABSENT
    return indices


def _find_directory_conflicts(
    paths: Sequence[str], known_paths: Sequence[str], indices: Array
) -> list[int]:
    """Find "night/a" matched to "day/a" by its stem, where other paths are in "day" themselves."""

    def get_parent(path: str) -> str:
        return get_stem(path.rpartition("/")[0]).casefold()

    parents = {
        i: (get_parent(paths[i]), get_parent(known_paths[index]))
        for i, index in enumerate(indices.tolist())
        if index >= 0
    }
    shared = {parent for parent, known in parents.values() if parent and parent == known}
    return [
        i for i, (parent, known) in parents.items() if known in shared and parent not in ("", known)
    ]


def match_ids_to_names(keys: Sequence[Id], known_keys: Sequence[Id]) -> Array:
    """Match where one list has ids: 42 is "000042", and "a.jpg" is "a"."""
    indices = np.full(len(keys), ABSENT, np.int32)
    if texts := [i for i, key in enumerate(keys) if isinstance(key, str)]:
        paths = [strip_image_extension(str(keys[i])) for i in texts]
        indices[texts] = match_paths(paths, [strip_image_extension(str(x)) for x in known_keys])
    if (indices == ABSENT).any():
        stems = list(map(_parse_stem, keys))
        by_number = find_indices(stems, map(_parse_stem, known_keys))
        is_number = [isinstance(stem, int) for stem in stems]
        indices = np.where((indices == ABSENT) & is_number, by_number, indices)
    return indices


def _parse_stem(key: Id) -> Id:
    """Return the id that COCO and Ultralytics give to an image whose stem is digits."""
    if isinstance(key, int):
        return key
    stem = key if key.isdecimal() else get_stem(strip_image_extension(key))
    return int(stem) if stem.isdecimal() and len(stem) < 30 else stem


def _match_names(ground_truth: Annotations, detections: Annotations) -> Array:
    if ground_truth.image_names is None or detections.image_names is None:
        return match_ids_to_names(detections.images, ground_truth.images)
    indices = match_paths(detections.image_names, ground_truth.image_names)
    if ground_truth.image_ids is not None and detections.image_ids is not None:
        # A name may occur twice in a list of images that both inputs share.
        keys = [zip(x.image_ids or [], x.images, strict=True) for x in (detections, ground_truth)]
        by_both = find_indices(*keys)
        indices = np.where(by_both >= 0, by_both, indices)
    return indices


def match_images(ground_truth: Annotations, detections: Annotations, key: str | None) -> Array:
    """Return the ground truth's index for each of the detections' images, ABSENT or AMBIGUOUS."""
    if ground_truth.image_ids is None or detections.image_ids is None:
        if key == "id":
            source = (ground_truth if ground_truth.image_ids is None else detections).source
            raise ValueError(f"{format_option('match_images_by')} is 'id', but {source} has no ids")
        return _match_names(ground_truth, detections)
    is_dataset = detections.image_names is not None and detections.lists_all_images
    if key == "name" or (key is None and is_dataset and ground_truth.image_names is not None):
        return _match_names(ground_truth, detections)
    by_id = match_ids(detections.image_ids, ground_truth.image_ids)
    if key == "id" or ground_truth.image_names is None:
        return by_id
    by_name = _match_names(ground_truth, detections)
    mappings = [("id", by_id), ("name", by_name)]
    if detections.image_names is not None:
        mappings.reverse()
    mappings.sort(key=lambda mapping: -np.count_nonzero(mapping[1] >= 0))
    (current_key, current), (other_key, other) = mappings
    if not detections.source_format.is_array and ((other >= 0) & (other != current)).any():
        _check_image_mapping(ground_truth, detections, {current_key: current, other_key: other})
    return current


def _check_image_mapping(
    ground_truth: Annotations, detections: Annotations, mappings: dict[str, Array]
) -> None:
    """Raise if far more objects overlap a detection under the second mapping than the first."""
    pairs = votes.collect_votes(ground_truth, detections, list(mappings.values()))
    current_count, other_count = (len(object_rows) for object_rows, _ in pairs)
    if votes.is_decisive(other_count, current_count):
        current_key, other_key = mappings
        raise ValueError(
            f"the image ids in {detections.source} could be ids or file names in "
            f"{ground_truth.source}. Matched by {other_key}, {other_count} objects overlap a "
            f"detection, and by {current_key}, {current_count}. Use --match-images-by {other_key} "
            f"(match_images_by={other_key!r}), or --match-images-by {current_key} to override"
        )


def align_images(
    ground_truth: Annotations, detections: Annotations, indices: Array
) -> tuple[Annotations, Annotations, list[Id]]:
    """Renumber both inputs' images into one list, sorted by id or else by name."""
    if len(indices) and (indices == ABSENT).all():
        raise ValueError(
            f"no image is common to {ground_truth.source} ({format_sample(ground_truth.images)}) "
            f"and {detections.source} ({format_sample(detections.images)}). "
            f"{_make_hint(ground_truth, detections)}"
        )
    images, counts = list(ground_truth.images), detections.counts.copy()
    keys, indices = list(ground_truth.image_ids or images), indices.copy()
    if ground_truth.image_names is not None:
        stems = (
            (get_stem(name), get_stem(images[index]))
            for name, index in zip(detections.images, indices.tolist(), strict=True)
            if index >= 0 and isinstance(name, str)
        )
        counts["images_matched_ignoring_case"] = sum(
            a != b and a.casefold() == b.casefold() for a, b in stems
        )
    if (indices < 0).any():
        has_detections = np.bincount(detections.image_indices, minlength=len(indices)) > 0
        for index in np.flatnonzero((indices < 0) & has_detections).tolist():
            if indices[index] == AMBIGUOUS or ground_truth.lists_all_images:
                raise _make_unmatched_error(ground_truth, detections, index, indices[index])
            indices[index] = len(images)
            images.append(detections.images[index])
            keys.append(detections.images[index])
            counts["images_without_labels"] += 1
    order = sorted(range(len(keys)), key=lambda i: (isinstance(keys[i], str), keys[i]))
    # Negative indices select the two extra entries.
    ranks = np.append(np.argsort(order), [ABSENT, ABSENT]).astype(np.int32)
    ground_truth = _renumber_images(ground_truth, ranks[: len(ground_truth.images)], len(images))
    if ground_truth.image_ids is not None:
        ground_truth.image_ids = [keys[i] for i in order]
    detections = _renumber_images(replace(detections, counts=counts), ranks[indices], len(images))
    return ground_truth, detections, [images[i] for i in order]


def _renumber_images(annotations: Annotations, mapping: Array, image_count: int) -> Annotations:
    sizes = np.full((image_count, 2), np.nan)
    if annotations.image_sizes is not None:
        sizes[mapping[mapping >= 0]] = annotations.image_sizes[mapping >= 0]
    image_indices = mapping.take(annotations.image_indices)
    return replace(annotations, image_indices=image_indices, image_sizes=sizes, image_names=None)


def _make_hint(ground_truth: Annotations, detections: Annotations) -> str:
    if ground_truth.is_single_split:
        return f"If the detections are for another split, give {format_option('split')}"
    if (ground_truth.image_names is None) != (detections.image_names is None):
        role = "truth" if ground_truth.image_names is None else "detection"
        option = format_option(f"{role}_names")
        return f"If the ids are those of another COCO file, give it as {option}"
    return "Images are matched by file name without its extension, or by id if there is no name"


def _make_unmatched_error(
    ground_truth: Annotations, detections: Annotations, index: int, status: int
) -> ValueError:
    subject = f"{detections.locate_image(index)}: the image {detections.images[index]!r}"
    if status == AMBIGUOUS:
        return ValueError(
            f"{subject} cannot be matched to {ground_truth.source}, as several images have that "
            "name, apart from directories and letter case. Use the same relative paths in both "
            f"inputs, or select images with {format_option('split')} or {format_option('images')}"
        )
    return ValueError(
        f"{subject} is not in {ground_truth.source}, which must list every image, also those "
        f"without objects. {_make_hint(ground_truth, detections)}"
    )
