"""Images that a metric accumulates batch by batch."""

import sys
from collections.abc import Mapping, Sequence
from itertools import chain, zip_longest
from typing import Any

from ioukit.evaluation._align import align_inputs
from ioukit.evaluation._align.format_checks import check_mask_sizes
from ioukit.evaluation._data.annotations import Dataset
from ioukit.evaluation._read import arrays, pair_inputs
from ioukit.evaluation._read.batches import copy_batch, split_batch
from ioukit.evaluation._read.validation import validate_rows

Sample = tuple[arrays.ImageArrays, arrays.ImageArrays]
"""One image's detections and ground truth, or from `copy_batches` those of several."""


def copy_samples(
    preds: Sequence[Mapping[str, Any]],
    target: Sequence[Mapping[str, Any]],
    fmt: str,
    extra_columns: arrays.RowShapes,
) -> list[Sample]:
    detections = arrays.copy_regular_images(preds, "preds", "detection", fmt)
    objects = detections and arrays.copy_regular_images(target, "target", "truth", fmt)
    is_valid = bool(objects) and not extra_columns
    if not (detections and objects and is_valid):
        detections = arrays.copy_images(preds, "preds", "detection", fmt, extra_columns)
        objects = arrays.copy_images(target, "target", "truth", fmt, extra_columns)
    if len(detections) != len(objects):
        raise ValueError(
            f"preds and target must have one dict for each image; got {len(detections)} and "
            f"{len(objects)}"
        )
    for index, (image, truth) in enumerate(zip(detections, objects, strict=True)):
        image_id = image.pop("image_id", None)
        if image_id is not None and str(image_id) != str(truth.get("image_id", image_id)):
            raise ValueError(
                f"preds and target are paired by index, so preds[{index}] must have the image_id "
                f"{truth['image_id']!r} of target[{index}]; got {image_id!r}"
            )
    if not is_valid:
        stacked_detections = arrays.stack_images(detections, "preds", "detection", fmt)
        validate_rows(stacked_detections)
        stacked_objects = arrays.stack_images(objects, "target", "truth", fmt)
        validate_rows(stacked_objects)
        check_mask_sizes(stacked_objects, stacked_detections, len(objects))
    return list(zip(detections, objects, strict=True))


def copy_batches(preds: Any, target: Any, fmt: str) -> Sample | None:
    """Return all images as one sample without ids, if `copy_batch` accepts both lists."""
    detections = copy_batch(preds, arrays.COLUMNS["detection"], fmt)
    objects = detections and copy_batch(target, arrays.COLUMNS["truth"], fmt)
    return (detections, objects) if detections and objects and len(preds) == len(target) else None


def split_samples(samples: Sequence[Sample]) -> list[Sample]:
    """Return a sample for each image."""
    return [x for a, b in samples for x in zip(split_batch(a), split_batch(b), strict=True)]


def build_dataset(samples: Sequence[Sample], fmt: str) -> Dataset:
    ground_truth = arrays.stack_images([x for _, x in samples], "target", "truth", fmt)
    detections = arrays.stack_images([x for x, _ in samples], "preds", "detection", fmt)
    pair_inputs(ground_truth, detections)
    return align_inputs(ground_truth, detections, {})


def gather_objects[T](local: T, group: Any = None) -> list[T]:
    """Return the object of each rank of `torch.distributed`, or only this one outside it."""
    distributed = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_available() and distributed.is_initialized()):
        return [local]
    gathered = [local] * int(distributed.get_world_size(group))
    distributed.all_gather_object(gathered, local, group)
    return gathered


def interleave_shards(shards: list[list[Sample]]) -> list[Sample]:
    """Restore the order that breaks ties. `DistributedSampler` assigns indices round-robin."""
    counts = list(map(len, shards))
    is_round_robin = counts == sorted(counts, reverse=True) and counts[0] - counts[-1] <= 1
    return [x for x in chain(*(zip_longest(*shards) if is_round_robin else shards)) if x]
