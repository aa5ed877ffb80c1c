"""Bitmaps in their own framework's operations, on their own device, a chunk at a time."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np

from ioukit._backends.cpu.masks.bitmaps import pack_masks
from ioukit._backends.cpu.masks.run_lengths import INDEX_SHIFT, encode_boundaries
from ioukit._backends.cpu.masks.tasks import split_evenly
from ioukit._backends.cpu.thread_pool import collect_parallel
from ioukit._backends.masks.records import RunLengths, validate_sizes
from ioukit._backends.protocol import Backend
from ioukit._graph.program import Record, trace
from ioukit._graph.scalar import Scalar, where
from ioukit._utils.switch import choose_size
from ioukit._utils.typing import Array

MAX_CHUNK_PIXELS = 1 << 24
"""The pixels that are converted to floating point at once. float32 counts this many exactly."""

_ENCODED_CHUNK_PIXELS = 1 << 22

MIN_PROBABILITY, MAX_PROBABILITY = -0.5, 1.5
"""Values in this range, as bicubic resizing gives, are clamped to 0 to 1. Others are invalid."""


def _clamp_pixel(x: Scalar) -> tuple[Scalar, Scalar]:
    """Return a pixel's term in intersections and in its area, which if invalid are 0 and NaN.

    NaN in an intersection would reach the other mask's gradient, even from padding with weight 0.
    """
    is_valid = (x >= MIN_PROBABILITY) & (x <= MAX_PROBABILITY)
    probability = where(is_valid & (x >= 0), where(x > 1, 1, x), 0)
    return probability, where(is_valid, probability, math.nan)


def _compute_pixel_terms(inputs: list[Record], _: Record) -> list[Record]:
    (a, a_area), (b, b_area) = (_clamp_pixel(x) for (x,) in inputs)
    return [[a_area, b_area, a * b]]


_PIXEL_TERMS = trace(_compute_pixel_terms, (1, 1))
_PROBABILITY = trace(lambda inputs, _: [_clamp_pixel(inputs[0][0])[:1]], (1,))


def count_pixels(backend: Backend, a: Any, b: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    """Return (*shape, 3): both areas and the intersection, of masks that broadcast to `shape`."""
    pixel_dtype = _get_pixel_dtype(backend, a, b)

    def count_window(window: tuple[Any, ...]) -> Any:
        x = _flatten_window(backend, a[window], pixel_dtype)
        y = x if b is a else _flatten_window(backend, b[window], pixel_dtype)
        return backend.compute_row_sums(_PIXEL_TERMS, (x, y), (*shape, x.shape[-1]))[..., 0, :]

    return _add_all(backend, map(count_window, _list_windows(backend, a, b)), dtype)


def intersect_all(backend: Backend, a: Any, b: Any, rows: Any, columns: Any, dtype: Any) -> Any:
    """Return (..., N, M) intersections, for (..., N) and (..., M) flat indices into the batches."""
    xp, pixel_dtype = backend.xp, _get_pixel_dtype(backend, a, b)
    # A float32 product sums with an error of up to 1e-3, and TF32 rounds its operands as much.
    # Both are exact for binary masks.
    is_binary = not (backend.is_float(a) or backend.is_float(b))

    def gather_pixels(window: Any, indices: Any) -> Any:
        window = window.reshape(math.prod(window.shape[:-2]), *window.shape[-2:])
        # Padding has index 0, even if there are no masks.
        window = (window if len(window) else window.sum(0)[None])[indices]
        pixels = _flatten_window(backend, window, pixel_dtype)
        if backend.is_float(window):
            pixels = backend.compute_elementwise(_PROBABILITY, [pixels], (), tuple(pixels.shape))
        return pixels if is_binary else backend.cast(pixels, _get_widest_float(backend, pixels))

    def multiply_window(window: tuple[Any, ...]) -> Any:
        x, y = gather_pixels(a[window], rows), gather_pixels(b[window], columns)
        # Unlike torch's matmul, einsum expands no operand.
        return x @ y.mT if xp is np else xp.einsum("...np,...mp->...nm", x, y)

    windows = _list_windows(backend, a, b, math.prod(rows.shape) + math.prod(columns.shape))
    with _disable_autocast(xp, a):
        return _add_all(backend, map(multiply_window, windows), dtype)


def check_probabilities(backend: Backend, masks: Any, name: str) -> None:
    """Raise for a finite value outside the valid range."""
    values = backend.to_numpy(masks)
    is_invalid = ((values < MIN_PROBABILITY) | (values > MAX_PROBABILITY)) & np.isfinite(values)
    if backend.is_float(masks) and is_invalid.any():
        index = np.unravel_index(is_invalid.argmax(), values.shape)
        raise ValueError(
            f"{name}{list(map(int, index[:-2])) or ''} is floating-point, so it must hold "
            f"probabilities from 0 to 1; got {values[index]:g} at row {index[-2]}, column "
            f"{index[-1]}. Apply a sigmoid to logits, or a threshold, as in masks > 0"
        )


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
    """Encode (N, H, W) masks, on the host by packed words."""
    count, height, width = masks.shape
    validate_sizes([(height, width)], lambda _: name)
    is_on_host = backend.is_on_host([masks]) or not height * width

    def encode_chunk(part: slice) -> list[str]:
        chunk = _binarize(backend, masks[part], name) if backend.is_float(masks) else masks[part]
        if is_on_host:
            keys = pack_masks(backend.to_numpy(chunk)).find_boundaries(height, width)
        else:
            keys = _find_boundaries(backend, _binarize(backend, chunk, name))
        return encode_boundaries(keys, np.full(len(chunk), height * width, np.int64))

    parts = split_evenly(count, height * width, _ENCODED_CHUNK_PIXELS)
    tasks = [partial(encode_chunk, part) for part in parts]
    chunks = collect_parallel(tasks) if is_on_host else [task() for task in tasks]
    return [{"size": [height, width], "counts": text} for texts in chunks for text in texts]


def _find_boundaries(backend: Backend, masks: Any) -> Array:
    """As `PackedMasks.find_boundaries`. Only the positions are copied from the device."""
    previous = backend.xp.roll(masks, 1, 1)
    previous[:, 0, 1:], previous[:, 0, 0] = masks[:, -1, :-1], False
    previous ^= masks
    indices = backend.to_numpy(backend.xp.where(previous.reshape(-1))[0])
    mask, row, column = np.unravel_index(indices, tuple(masks.shape))
    keys: Array = (mask << INDEX_SHIFT) + column * masks.shape[1] + row
    return np.sort(keys)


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


def _list_windows(backend: Backend, a: Any, b: Any, copy_count: int = 0) -> list[tuple[Any, ...]]:
    """Return index tuples that tile the image. Autograd would keep every chunk, so it gets one."""
    if backend.needs_gradient((a, b)):
        return [(..., slice(None), slice(None))]
    height, width = max(a.shape[-2], 1), max(a.shape[-1], 1)
    mask_count = max(math.prod(a.shape[:-2]) + math.prod(b.shape[:-2]), copy_count, 1)
    pixel_count = max(choose_size(MAX_CHUNK_PIXELS, small=10_000) // mask_count, 1)
    row_count = max(pixel_count // width, 1)
    return [
        (..., slice(top, top + row_count), slice(left, left + pixel_count))
        for top in range(0, height, row_count)
        for left in range(0, width, pixel_count)
    ]


def _flatten_window(backend: Backend, window: Any, dtype: Any) -> Any:
    if not backend.is_float(window) and window.dtype != backend.xp.bool:
        window = window != 0
    if window.dtype == backend.xp.bool and backend.is_on_host([window]):
        window = window.view(backend.xp.uint8)  # torch converts it four times as fast
    *batch_shape, height, width = window.shape
    return backend.cast(window, dtype).reshape(*batch_shape, height * width)


def _add_all(backend: Backend, terms: Iterator[Any], dtype: Any) -> Any:
    """The running sum is float64 where that exists, so that its error does not grow."""
    total = next(terms)
    for term in terms:
        total = total + backend.cast(term, _get_widest_float(backend, term))
    return backend.cast(total, dtype)


def _get_widest_float(backend: Backend, x: Any) -> Any:
    return backend.xp.float32 if getattr(x, "is_mps", False) else backend.xp.float64


def _disable_autocast(xp: Any, x: Any) -> AbstractContextManager[Any]:
    """Under autocast, a matrix product would overflow or round in half precision."""
    return nullcontext() if xp is np or x.is_meta else xp.autocast(x.device.type, enabled=False)
