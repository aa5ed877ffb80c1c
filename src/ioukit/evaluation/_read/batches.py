"""Copy a regular batch of axis-aligned boxes with one operation for each key, not for each image.

Whatever is not accepted here is copied image by image in `arrays.py`, which also raises the errors.
"""

from collections.abc import Sequence
from itertools import accumulate, compress, pairwise
from typing import Any

import numpy as np

from ioukit._backends import get_backend
from ioukit._backends.host import jit
from ioukit._measure.validation import check_declared_format
from ioukit._utils.typing import Array
from ioukit.evaluation._data.shapes import AXIS_ALIGNED_FORMATS, MAX_COORDINATE

Batch = dict[str, Any]
"""The keys of one image, with the rows of several, and each image's row count in "counts"."""

_DTYPE_CODES = "fdlqi?"


def copy_batch(images: Any, column_keys: Sequence[str], fmt: str) -> Batch | None:
    """Return None unless the images are regular, and every row would pass `validate_rows`."""
    if fmt not in AXIS_ALIGNED_FORMATS or type(images) not in (list, tuple) or not images:
        return None
    try:
        batch = _concatenate_columns(images, column_keys, fmt)
    except (
        KeyError,
        AttributeError,
        TypeError,
        ValueError,
        RuntimeError,
    ):  # such as for mixed devices
        return None
    if batch is None or (labels := batch.get("labels")) is None:
        return None
    if labels.dtype != np.int64:
        if not _are_within(labels, -(2.0**53), 2.0**53) or (labels % 1).any():
            return None
        batch["labels"] = labels.astype(np.int64)
    if "scores" in column_keys:
        is_valid = "scores" in batch and _are_within(batch["scores"], -np.inf, np.inf)
    else:
        is_valid = _are_valid_boxes(batch["boxes"], fmt == "xyxy")
        is_valid &= "area" not in batch or _are_within(batch["area"], 0.0, MAX_COORDINATE)
    return batch if is_valid else None


def split_batch(batch: Batch) -> list[dict[str, Any]]:
    """Return a dict of views for each image. A dict without "counts" is one image."""
    if "counts" not in batch:
        return [batch]
    columns = [item for item in batch.items() if item[0] != "counts"]
    spans = pairwise(accumulate(batch["counts"], initial=0))
    return [{key: x[start:stop] for key, x in columns} for start, stop in spans]


def _concatenate_columns(
    images: Sequence[Any], column_keys: Sequence[str], fmt: str
) -> Batch | None:
    keys, backend = images[0].keys(), get_backend(images[0]["boxes"])
    array_type = np.ndarray if backend.xp is np else backend.xp.Tensor
    counts = []
    for image in images:
        shape = (boxes := image["boxes"]).shape
        if type(boxes) is not array_type:  # torchvision's `BoundingBoxes`, but no masked array
            if array_type is np.ndarray or not isinstance(boxes, array_type):
                return None
            check_declared_format(boxes, "boxes", fmt)
        if image.keys() != keys or (shape[1:] != (4,) and shape != (0,)):
            return None
        counts.append(shape[0])
    batch: Batch = {"counts": counts}
    for key in "boxes", *column_keys:
        if key not in keys:
            continue
        parts = [image[key] for image in images]
        if key != "boxes":
            for part, count in zip(parts, counts, strict=True):
                if type(part) is not array_type or part.shape != (count,):
                    return None
        if 0 in counts:  # an empty array often has another dtype
            parts = list(compress(parts, counts)) or parts[:1]
        if len(parts) == 1:
            column = backend.to_numpy(parts[0]).copy()
        elif len({part.dtype for part in parts}) == 1:
            column = backend.to_numpy(backend.xp.concat(parts))
        else:
            return None
        if column.dtype.char not in _DTYPE_CODES:
            return None
        batch[key] = column
    if not any(counts):
        batch["boxes"] = batch["boxes"].reshape(0, 4)
    return batch


@jit
def _are_within(values: Array, low: float, high: float) -> bool:
    is_valid = True
    for value in values:
        is_valid &= low <= value <= high
    return is_valid


@jit
def _are_valid_boxes(boxes: Array, has_corners: bool) -> bool:
    is_valid = True
    for i in range(len(boxes)):
        for axis in range(2):
            first, second = boxes[i, axis], boxes[i, axis + 2]
            is_valid &= abs(first) <= MAX_COORDINATE
            is_valid &= (first if has_corners else 0.0) <= second <= MAX_COORDINATE
    return is_valid
