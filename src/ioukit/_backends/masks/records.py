"""COCO's run-length dicts as `CompressedMasks`. Every error names its record."""

import reprlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

import numpy as np

from ioukit._backends.cpu.masks.run_lengths import (
    MAX_PIXELS,
    CompressedMasks,
    Locator,
    describe_wrong_total,
    encode_boundaries,
)
from ioukit._utils.typing import Array

type RunLengths = dict[str, Any]
"""{"size": [height, width], "counts": a compressed string}"""


def parse_records(records: Sequence[Any], locate: Locator) -> CompressedMasks:
    """Validate all but the content of the strings, which the decoder checks."""
    try:
        sizes, counts = [x["size"] for x in records], [x["counts"] for x in records]
    except (KeyError, TypeError, IndexError):
        index = next(i for i, x in enumerate(records) if not _is_record(x))
        record = records[index]
        actual = (
            f"the keys {list(record)}" if isinstance(record, Mapping) else type(record).__name__
        )
        raise TypeError(
            f"{locate(index)} must be a dict with 'size' and 'counts'; got {actual}. For bitmaps "
            "use fmt='mask', and for polygons ik.rasterize_polygons"
        ) from None
    size_array = validate_sizes(sizes, locate)
    return build_compressed(*join_counts(counts, size_array, locate), size_array)


def list_records(masks: CompressedMasks) -> list[RunLengths]:
    """Return the dicts of strings that the decoder has validated."""
    text = masks.data.tobytes().decode()
    return [
        {"size": size, "counts": text[start:stop]}
        for size, (start, stop) in zip(masks.sizes.tolist(), masks.spans.tolist(), strict=True)
    ]


def build_compressed(data: bytes | bytearray, lengths: Array, sizes: Array) -> CompressedMasks:
    spans = np.empty((len(lengths), 2), np.int64)
    spans[:, 1] = lengths.cumsum()
    spans[:, 0] = spans[:, 1] - lengths
    return CompressedMasks(np.frombuffer(data, np.uint8), spans, sizes)


def validate_sizes(sizes: list[Any], locate: Locator) -> Array:
    """Return (N, 2) int64 heights and widths. Each distinct size is validated once."""
    indices: dict[Any, int] = defaultdict(count().__next__)  # each new key gets the next index
    with suppress(TypeError):
        rows = np.fromiter(map(indices.__getitem__, map(tuple, sizes)), np.int64, len(sizes))
        if None not in (table := list(map(_parse_size, indices))):
            return np.array(table, np.int64).reshape(-1, 2).take(rows, 0)
    index = next(i for i, size in enumerate(sizes) if _parse_size(size) is None)
    raise ValueError(
        f"{locate(index)}: the size must be two integers that are not negative, with a product of "
        f"at most {MAX_PIXELS:,}; got {reprlib.repr(sizes[index])}"
    )


def _parse_size(size: Any) -> tuple[int, int] | None:
    with suppress(TypeError, ValueError, OverflowError):
        hash(key := tuple(size))
        height, width = map(int, key)
        is_in_range = 0 <= min(height, width) <= max(height, width, height * width) <= MAX_PIXELS
        if is_in_range and (height, width) == key:
            return height, width
    return None


def check_same_size(sizes: Array, expected: Array, locate: Locator, reference: Locator) -> None:
    """Raise for the first of (N, 2) sizes that differs from `expected`, which broadcasts."""
    if (differs := sizes != expected).any():
        index = int(differs.any(axis=1).argmax())
        height, width = np.broadcast_to(expected, sizes.shape)[index]
        raise ValueError(
            f"{locate(index)}: the mask must have height {height} and width {width}, like "
            f"{reference(index)}; got height {sizes[index, 0]} and width {sizes[index, 1]}"
        )


def join_counts(counts: list[Any], sizes: Array, locate: Locator) -> tuple[bytes, Array]:
    """Return all `counts` as one compressed string, and each one's length in it."""
    types = set(map(type, counts))
    if types == {str} and (text := "".join(counts)).isascii():
        data = text.encode()
    else:
        if types != {bytes}:
            counts = [_compress_counts(x, sizes, i, locate) for i, x in enumerate(counts)]
        data = b"".join(counts)
    return data, np.fromiter(map(len, counts), np.int64, len(counts))


def _is_record(record: Any) -> bool:
    return isinstance(record, Mapping) and "size" in record and "counts" in record


def _compress_counts(counts: Any, sizes: Array, index: int, locate: Locator) -> bytes:
    if isinstance(counts, str):
        return counts.encode(errors="surrogatepass")
    if isinstance(counts, bytes | bytearray):
        return bytes(counts)
    runs = np.empty(())
    with suppress(ValueError, TypeError):
        runs = np.asarray(counts)
    if (
        runs.ndim != 1
        or runs.dtype.kind not in "iuf"
        or not ((runs >= 0) & (runs <= MAX_PIXELS) & (runs == runs.round())).all()
    ):
        raise ValueError(
            f"{locate(index)}: `counts` must be a string, or a list of integers from 0 to "
            f"{MAX_PIXELS:,}; got {reprlib.repr(counts)}"
        )
    boundaries, (height, width) = runs.astype(np.int64).cumsum(), sizes[index].tolist()
    if (total := int(boundaries[-1]) if len(runs) else 0) != height * width:
        raise ValueError(f"{locate(index)}: {describe_wrong_total(total, height, width)}")
    return encode_boundaries(boundaries, np.array([total], np.int64))[0].encode()
