"""The `segmentation` field of COCO records, as compressed run lengths."""

import struct
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import chain, compress
from typing import Any

import msgspec
import numpy as np

from ioukit._backends import masks
from ioukit._utils.typing import Array
from ioukit.evaluation._annotations import Id
from ioukit.evaluation._readers import json_records
from ioukit.evaluation._shapes import Shapes


class _RunLengths(msgspec.Struct, gc=False):
    size: tuple[int, int]
    counts: Any


Segmentation = list[list[float]] | _RunLengths | None
ImageSizes = Mapping[str, Sequence[float]]
"""Each image's (width, height), or NaN, by its id or name as text."""


def parse_segmentation(value: Any, location: str) -> Segmentation:
    """Validate a field that was left unparsed, because boxes usually do not need it."""
    if isinstance(value, msgspec.Raw):
        value = msgspec.json.decode(value) if len(value) else None
    segmentation: Segmentation = json_records.convert_value(value, Segmentation, location)
    return segmentation


def has_mask(value: Any) -> bool:
    """Return whether a field, parsed or not, holds polygons or run lengths."""
    with suppress(ValueError, msgspec.DecodeError):
        segmentation = parse_segmentation(value, "")
        return any(segmentation) if isinstance(segmentation, list) else segmentation is not None
    return False


class MaskColumn:
    """Accumulates segmentations. Polygons are rasterized at the end, all in one call."""

    def __init__(
        self, locate: masks.Locator, get_image_sizes: Callable[[], ImageSizes], has_scores: bool
    ) -> None:
        self._locate, self._get_image_sizes, self._has_scores = locate, get_image_sizes, has_scores
        self._data, self._vertices = bytearray(), bytearray()
        self._lengths, self._sizes = [np.empty(0, np.int64)], [np.empty((0, 2), np.int64)]
        self._polygon_rows: list[int] = []
        self._polygon_counts: list[int] = []
        self._vertex_counts: list[int] = []
        self._polygon_images: list[Id] = []
        self._row_count = 0
        self.counts: Counter[str] = Counter()

    def add_records(self, records: list[Any], segmentations: list[Any]) -> None:
        rows: Sequence[int] = range(self._row_count, self._row_count + len(records))
        self._row_count += len(records)
        if set(map(type, segmentations)) != {_RunLengths}:
            is_encoded = [type(x) is _RunLengths for x in segmentations]
            is_polygon = [not x for x in is_encoded]
            self._add_polygons(
                *(list(compress(x, is_polygon)) for x in (rows, records, segmentations))
            )
            rows, segmentations = (list(compress(x, is_encoded)) for x in (rows, segmentations))
        if segmentations:
            locate = self._make_locator(rows)
            sizes = masks.validate_sizes([x.size for x in segmentations], locate)
            self._add_strings([x.counts for x in segmentations], sizes, locate)

    def build_shapes(self) -> Shapes:
        is_polygon = np.zeros(self._row_count, bool)
        is_polygon[self._polygon_rows] = True
        if self._polygon_rows:
            locate = self._make_locator(self._polygon_rows)
            sizes = self._find_polygon_sizes(locate)
            vertices = np.frombuffer(self._vertices).reshape(-1, 2)
            counts = (np.array(x, np.int64) for x in (self._vertex_counts, self._polygon_counts))
            texts = masks.rasterize(vertices, next(counts), next(counts), sizes, locate)
            self._add_strings(texts, sizes, locate)
        strings = masks.build_compressed(
            self._data, np.concatenate(self._lengths), np.concatenate(self._sizes)
        )
        # The buffer holds the rows with run lengths, and then those with polygons.
        positions = np.empty(self._row_count, np.int64)
        positions[np.argsort(is_polygon, stable=True)] = np.arange(self._row_count)
        return Shapes.from_masks(strings.take(positions), self._locate)

    def _make_locator(self, rows: Sequence[int]) -> Callable[[int], str]:
        return lambda index: self._locate(rows[index])

    def _add_strings(self, counts: list[Any], sizes: Array, locate: masks.Locator) -> None:
        data, lengths = masks.join_counts(counts, sizes, locate)
        self._data += data
        self._lengths.append(lengths)
        self._sizes.append(sizes)

    def _add_polygons(self, rows: list[int], records: list[Any], objects: list[Any]) -> None:
        if None in objects:
            objects = list(map(self._fill_missing, rows, records, objects))
        polygons = list(chain.from_iterable(objects))
        vertex_counts = [len(x) >> 1 for x in polygons]
        if 2 * sum(vertex_counts) != sum(map(len, polygons)):  # pycocotools ignores an odd number
            polygons = [x[: len(x) & ~1] for x in polygons]
        self._vertices += b"".join([struct.pack(f"{len(x)}d", *x) for x in polygons])
        self._vertex_counts += vertex_counts
        self._polygon_counts += map(len, objects)
        self._polygon_rows += rows
        self._polygon_images += [x.image_id for x in records]

    def _fill_missing(self, row: int, record: Any, polygons: Any) -> Any:
        if polygons is not None:
            return polygons
        if not self._has_scores or len(record.bbox) != 4:
            raise ValueError(
                f"{self._locate(row)}: expected polygons or run lengths for `segmentation`; "
                "got none"
            )
        self.counts["detections_as_rectangles"] += 1  # as pycocotools does
        x, y, width, height = record.bbox
        return [[x, y, x, y + height, x + width, y + height, x + width, y]]

    def _find_polygon_sizes(self, locate: masks.Locator) -> Array:
        """Return the height and width of the image of each row that has polygons."""
        known_sizes, images = self._get_image_sizes(), self._polygon_images
        sizes = {key: known_sizes.get(str(key)) for key in dict.fromkeys(images)}
        for key, size in sizes.items():
            if size is None and known_sizes and not self._has_scores:
                sizes[key] = 0, 0  # the objects of an unlisted image are skipped later
            elif size is None or not (size[0] > 0 and size[1] > 0):
                raise ValueError(
                    f"{locate(images.index(key))}: polygons need the `width` and `height` of the "
                    f"image {key!r}, and the ground truth's `images` do not give them"
                )
        return masks.validate_sizes(list(map(sizes.get, images)), locate)[:, ::-1].copy()
