"""Bitmaps in their own framework's operations, on their own device, a chunk at a time."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from ioukit._backends.cpu.masks.run_lengths import INDEX_SHIFT, encode_boundaries
from ioukit._backends.masks.records import RunLengths, validate_sizes
from ioukit._backends.protocol import Backend

MAX_CHUNK_PIXELS = 1 << 24
"""The pixels that are converted to floating point at once. float32 counts this many exactly."""

_ENCODED_CHUNK_PIXELS = 1 << 22


def sum_pixels(backend: Backend, masks: Any, dtype: Any) -> Any:
    """Return the area of each of (..., H, W) masks."""
    pixel_dtype = _get_pixel_dtype(backend, masks)
    windows = _list_windows(backend, masks, masks, math.prod(masks.shape[:-2]))
    chunks = (_flatten_window(backend, masks[window], pixel_dtype) for window in windows)
    with _keep_precision(backend.xp, masks):
        return _add_all(backend, (chunk.sum(-1) for chunk in chunks), dtype)


def sum_products(
    backend: Backend, a: Any, b: Any, dtype: Any, selection: tuple[Any, Any] | None = None
) -> Any:
    """Return the intersections of masks that broadcast, or the matrix of a selection of each.

    `selection` holds two indices or slices into the last batch axes.
    """
    pixel_dtype, xp = _get_pixel_dtype(backend, a, b), backend.xp
    mask_count = math.prod(a.shape[:-2]) + math.prod(b.shape[:-2])

    def multiply_window(window: tuple[Any, ...]) -> Any:
        x, y = a[window], b[window]
        if selection is not None:
            x, y = x[..., selection[0], :, :], y[..., selection[1], :, :]
        x, y = _flatten_window(backend, x, pixel_dtype), _flatten_window(backend, y, pixel_dtype)
        if xp is np:
            return np.vecdot(x, y) if selection is None else x @ y.mT
        if selection is not None:
            return xp.einsum("...np,...mp->...nm", x, y)  # unlike matmul, it expands no operand
        return (x * y).sum(-1) if x.shape == y.shape else xp.einsum("...p,...p->...", x, y)

    with _keep_precision(xp, a):
        windows = _list_windows(backend, a, b, mask_count)
        return _add_all(backend, map(multiply_window, windows), dtype)


def compute_boxes(backend: Backend, masks: Any, name: str) -> Any:
    """Return the (..., 4) integer "xyxy" box of each mask's pixels. An empty mask gives zeros."""
    xp, starts, ends = backend.xp, [], []
    if backend.is_float(masks):
        masks = _binarize(backend, masks, name)
    if 0 in masks.shape[-2:]:
        return xp.zeros((*masks.shape[:-2], 4), dtype=xp.int64, device=masks.device)
    for axis in -2, -1:
        is_occupied = masks.any(axis) != 0
        length = is_occupied.shape[-1]
        positions = xp.arange(1, length + 1, device=masks.device)
        ends.append(xp.amax(is_occupied * positions, -1))
        starts.append(length - xp.amax(is_occupied * (length + 1 - positions), -1))
    return xp.stack([*starts, *ends], -1) * (ends[0] > 0)[..., None]


def encode_bitmaps(backend: Backend, masks: Any, name: str) -> list[RunLengths]:
    """Encode (N, H, W) masks. Only the positions where a value changes are copied to the host."""
    xp, (count, height, width) = backend.xp, masks.shape
    validate_sizes([(height, width)], lambda _: name)
    step, texts = max(_ENCODED_CHUNK_PIXELS // max(height * width, 1), 1), []
    for start in range(0, count, step):
        chunk = _binarize(backend, masks[start : start + step], name)
        keys = np.empty(0, np.int64)
        if height and width:
            previous = xp.roll(chunk, 1, 1)
            previous[:, 0, 1:], previous[:, 0, 0] = chunk[:, -1, :-1], False
            previous ^= chunk
            indices = backend.to_numpy(xp.where(previous.reshape(-1))[0])
            mask, row, column = np.unravel_index(indices, tuple(chunk.shape))
            keys = np.sort((mask << INDEX_SHIFT) + column * height + row)
        texts += encode_boundaries(keys, np.full(len(chunk), height * width, np.int64))
    return [{"size": [height, width], "counts": text} for text in texts]


def _binarize(backend: Backend, masks: Any, name: str) -> Any:
    if masks.dtype == backend.xp.bool:
        return masks
    is_set = masks != 0
    if backend.is_float(masks) and (is_fractional := is_set & (masks != 1)).any():
        value = float(backend.detach(masks)[is_fractional][0])
        raise ValueError(
            f"{name} must be binary; got the value {value:g}. Apply a threshold first, as in "
            "masks > 0.5"
        )
    return is_set


def _get_pixel_dtype(backend: Backend, *arrays: Any) -> Any:
    xp = backend.xp
    return xp.float64 if any([x.dtype == xp.float64 for x in arrays]) else xp.float32  # noqa: C419


def _list_windows(backend: Backend, a: Any, b: Any, mask_count: int) -> list[tuple[Any, ...]]:
    """Return index tuples that tile the image. Autograd would keep every chunk, so it gets one."""
    if backend.needs_gradient((a, b)):
        return [(..., slice(None), slice(None))]
    height, width = max(a.shape[-2], 1), max(a.shape[-1], 1)
    pixel_count = max(MAX_CHUNK_PIXELS // max(mask_count, 1), 1)
    row_count = max(pixel_count // width, 1)
    return [
        (..., slice(top, top + row_count), slice(left, left + pixel_count))
        for top in range(0, height, row_count)
        for left in range(0, width, pixel_count)
    ]


def _flatten_window(backend: Backend, window: Any, dtype: Any) -> Any:
    if not backend.is_float(window) and window.dtype != backend.xp.bool:
        window = window != 0
    *batch_shape, height, width = window.shape
    return backend.cast(window, dtype).reshape(*batch_shape, height * width)


def _add_all(backend: Backend, terms: Iterator[Any], dtype: Any) -> Any:
    total = backend.cast(next(terms), dtype)
    for term in terms:
        total = total + backend.cast(term, dtype)
    return np.asarray(total) if backend.xp is np else total


def _keep_precision(xp: Any, x: Any) -> AbstractContextManager[Any]:
    """Under autocast, a matrix product would overflow or round in half precision."""
    if xp is np:
        return np.errstate(invalid="ignore")
    return nullcontext() if x.is_meta else xp.autocast(x.device.type, enabled=False)
