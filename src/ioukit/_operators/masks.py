"""Conversions between bitmaps, run lengths, polygons and boxes."""

import reprlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ioukit._backends import get_backend
from ioukit._geometry.formats import Format
from ioukit._measure.masks import validate_bitmaps, validate_records
from ioukit._utils.typing import Array

MAX_DECODED_PIXELS = 1 << 33
"""For one call. A few bytes of run lengths can describe a bitmap of any size."""


def rasterize_polygons(polygons: Sequence[Any], image_size: Sequence[int]) -> list[dict[str, Any]]:
    """Rasterize COCO polygons into run lengths, pixel for pixel as pycocotools does.

    Args:
        polygons: One item for each of N masks: a polygon as [x1, y1, x2, y2, ...], (K, 2) or
            (K, 1, 2), or a list of polygons, like a COCO `segmentation`, whose union is the mask.
        image_size: The image's (width, height). Polygons are clipped to it.

    Returns:
        N dicts in the format "rle", each with "size" as [height, width] and a string as "counts".

    >>> masks = ik.rasterize_polygons([[1, 0, 3, 0, 3, 2, 1, 2]], (4, 3))
    >>> ik.convert(masks, "rle", "mask").astype(int)
    array([[[0, 1, 1, 0],
            [0, 1, 1, 0],
            [0, 0, 0, 0]]])
    """
    from ioukit._backends.masks import rasterize, validate_sizes

    width, height = validate_sizes([image_size], lambda _: "image_size")[0].tolist()
    objects = [
        _validate_segmentation(x, f"polygons[{index}]")
        for index, x in enumerate(_as_list(polygons, "polygons"))
    ]
    parts = [part for x in objects for part in x]
    vertices = np.concatenate([np.empty((0, 2)), *parts])
    _check_pixel_units(vertices, width, height)
    texts = rasterize(
        vertices,
        np.array(list(map(len, parts)), np.int64),
        np.array(list(map(len, objects)), np.int64),
        np.full((len(objects), 2), (height, width), np.int64),
        lambda index: f"polygons[{index}]",
    )
    return [{"size": [height, width], "counts": text} for text in texts]


def _check_pixel_units(vertices: Array, width: int, height: int) -> None:
    is_in_unit_square = len(vertices) and vertices.min() >= 0 and vertices.max() <= 1
    if is_in_unit_square and min(width, height) > 1 and (vertices % 1).any():
        raise ValueError(
            f"polygons must be in pixels of the {width} x {height} image; got only coordinates "
            "from 0 to 1. Multiply normalized ones by the width and the height"
        )


def _as_list(x: Any, name: str) -> Sequence[Any]:
    items = x.tolist() if hasattr(x, "tolist") else x
    if not isinstance(items, Sequence) or isinstance(items, str | bytes):
        raise TypeError(f"{name} must be a list of polygons; got {type(x).__name__}")
    return items


def _validate_segmentation(segmentation: Any, name: str) -> list[Array]:
    parts = _as_list(segmentation, name)
    if parts and _is_coordinate_or_vertex(parts[0]):
        parts = [parts]
    polygons = [_validate_polygon(part, name) for part in parts]
    if parts and all(len(x) == 2 for x in polygons) and np.ndim(parts[0]) == 1:
        raise ValueError(
            f"{name}: a flat polygon must have at least 6 numbers; got {reprlib.repr(parts[0])}. "
            "For a box, use ik.convert(box, fmt, 'polygon')"
        )
    return polygons


def _is_coordinate_or_vertex(x: Any) -> bool:
    with suppress(ValueError):  # ragged lists
        return tuple(np.shape(x)) in ((), (2,), (1, 2))
    return False


def _validate_polygon(polygon: Any, name: str) -> Array:
    with suppress(ValueError, TypeError):
        values = get_backend(polygon).to_numpy(polygon)
        is_flat = values.ndim == 1 and len(values) >= 4
        has_vertices = values.shape[1:] in ((2,), (1, 2))  # OpenCV's contours are (K, 1, 2)
        if values.dtype.kind in "iuf" and (is_flat or has_vertices):
            return values.astype(np.float64).reshape(-1, 2)
    raise ValueError(
        f"{name}: a polygon must be a flat list [x1, y1, x2, y2, ...] or have shape (K, 2); "
        f"got {reprlib.repr(polygon)}"
    )


def convert_masks(masks: Any, source: Format, target: Format) -> Any:
    """Convert between "mask" and "rle". One mask gives one, and N masks give N."""
    from ioukit._backends.masks import encode_bitmaps, list_records

    if source.name == "mask":
        backend = get_backend(masks)
        masks = validate_bitmaps(backend, masks, "masks")
        if target.name == "mask":
            return masks.copy() if isinstance(masks, np.ndarray) else masks.clone()
        if masks.ndim > 3:
            raise ValueError(
                f"masks must have shape (H, W) or (N, H, W) to become a list of run lengths; got "
                f"{tuple(masks.shape)}"
            )
        encoded = encode_bitmaps(backend, masks if masks.ndim == 3 else masks[None], "masks")
        return encoded if masks.ndim == 3 else encoded[0]
    records = validate_records(masks, "masks")
    compressed = records.masks
    if target.name == "rle":
        compressed.summarize(records.locate)
        encoded = list_records(compressed)
        return encoded if records.shape else encoded[0]
    records.check_size(records)
    count = len(compressed.sizes)
    height, width = compressed.sizes[0].tolist() if count else (0, 0)
    if count * height * width > MAX_DECODED_PIXELS:
        raise ValueError(
            f"masks must decode to at most {MAX_DECODED_PIXELS:,} pixels in one call; got {count} "
            f"masks of {height} x {width}"
        )
    bitmaps = compressed.decode(records.locate).render(height, width)
    return bitmaps if records.shape else bitmaps[0]


def compute_mask_boxes(masks: Any, source: Format) -> Any:
    """Return the (..., 4) "xyxy" box around each mask's pixels."""
    from ioukit._backends.masks import compute_boxes

    if source.name == "rle":
        records = validate_records(masks, "shapes")
        return records.masks.summarize(records.locate)[0].reshape(*records.shape, 4)
    backend = get_backend(masks)
    return compute_boxes(backend, validate_bitmaps(backend, masks, "shapes"), "shapes")
