"""The `segmentation` field of COCO records, as compressed run lengths."""

import struct
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain, compress
from typing import Any

import msgspec
import numpy as np

from ioukit._backends import masks
from ioukit._utils.typing import Array
from ioukit.evaluation._data.annotations import Annotations
from ioukit.evaluation._data.shapes import MAX_NORMALIZED_COORDINATE, Shapes
from ioukit.evaluation._read import json_records


class _RunLengths(msgspec.Struct, gc=False):
    size: tuple[int, int]
    counts: Any


Segmentation = list[float | list[float | list[float]]] | _RunLengths | None


def parse_segmentation(value: Any, location: str) -> Segmentation:
    """Validate a field that was left unparsed, because boxes usually do not need it."""
    if isinstance(value, msgspec.Raw):
        value = msgspec.json.decode(value) if len(value) else None
    segmentation: Segmentation = json_records.convert_value(value, Segmentation, location)
    return segmentation


def count_nonempty(values: list[Any]) -> int:
    """Count the lists and dicts, parsed or not, that hold more than empty lists."""
    if values and isinstance(values[0], msgspec.Raw):
        return sum(len(x) > 64 or bool(bytes(x).strip(b"[] \t\r\nnul")) for x in values)
    return sum(bool(x) and x != [[]] for x in values)


def rasterize_polygons(annotations: Annotations) -> Annotations:
    """Replace polygons in pixels by masks of their images' sizes."""
    polygons, locate, image_sizes = annotations.shapes, annotations.locate, annotations.image_sizes
    if polygons.masks is not None or image_sizes is None:
        return annotations
    sizes = masks.validate_sizes(image_sizes[annotations.image_indices, ::-1].tolist(), locate)
    texts = []
    if len(polygons):
        counts = polygons.count_vertices(np.arange(len(polygons)))
        texts = masks.rasterize(polygons.values, counts, np.ones_like(counts), sizes, locate)
    compressed = masks.build_compressed(*masks.join_counts(texts, sizes, locate), sizes)
    return replace(annotations, shapes=Shapes.from_masks(compressed, locate))


def _list_polygons(value: list[Any]) -> list[list[float]]:
    """Return flat polygons from one polygon or several, each of numbers or of [x, y] points."""
    if not value or type(value[0]) is float:
        return [value] if len(value) else []
    parts = [part for item in value for part in _list_polygons(item)]
    if len(parts) >= 3 and all(len(part) == 2 for part in parts):
        return [list(chain.from_iterable(parts))]
    return parts


class MaskColumn:
    """Accumulates segmentations. Polygons are rasterized at the end, all in one call."""

    def __init__(self, locate: masks.Locator, has_scores: bool) -> None:
        self._locate, self._has_scores = locate, has_scores
        self._data, self._vertices = bytearray(), bytearray()
        self._lengths, self._sizes = [np.empty(0, np.int64)], [np.empty((0, 2), np.int64)]
        self._string_rows: list[Array] = []
        self._polygon_rows: list[int] = []
        self._missing_rows: list[int] = []
        self._polygon_counts: list[int] = []
        self._vertex_counts: list[int] = []
        self._row_count = 0
        self.counts: Counter[str] = Counter()

    def add_segmentations(self, segmentations: list[Any]) -> None:
        rows: Sequence[int] = range(self._row_count, self._row_count + len(segmentations))
        self._row_count += len(rows)
        if set(map(type, segmentations)) != {_RunLengths}:
            for row, value in zip(rows, segmentations, strict=True):
                if value is None:
                    self._missing_rows.append(row)
                elif type(value) is list:
                    self._add_polygons(row, value)
            is_encoded = [type(x) is _RunLengths for x in segmentations]
            rows, segmentations = (list(compress(x, is_encoded)) for x in (rows, segmentations))
        if segmentations:
            sizes = masks.validate_sizes([x.size for x in segmentations], self._make_locator(rows))
            self._add_strings(rows, [x.counts for x in segmentations], sizes)

    def build_shapes(self, boxes: Array, get_sizes: Callable[[Array], Array]) -> Shapes:
        """Take each record's "xywh" box or NaN, and a function from rows to (height, width)."""

        def rasterize(rows: Array, vertices: Array, vertex_counts: Array, counts: Array) -> None:
            if 0 < vertices.max(initial=0) < MAX_NORMALIZED_COORDINATE and (vertices % 1).any():
                raise ValueError(
                    f"{self._locate(rows[counts > 0][0])}: the coordinates of every polygon lie "
                    "from 0 to 1, but masks are measured in pixels. Multiply them by each image's "
                    "width and height"
                )
            if len(rows):
                sizes, locate = get_sizes(rows), self._make_locator(rows)
                texts = masks.rasterize(vertices, vertex_counts, counts, sizes, locate)
                self._add_strings(rows, texts, sizes)

        lists = self._missing_rows, self._polygon_rows, self._vertex_counts, self._polygon_counts
        missing_rows, rows, *counts = (np.array(x, np.int64) for x in lists)
        has_box = ~np.isnan(boxes[:, 0]) & self._has_scores
        if len(invalid_rows := missing_rows[~has_box[missing_rows]]):
            raise ValueError(
                f"{self._locate(invalid_rows[0])}: expected polygons or run lengths for "
                "`segmentation`; got none"
            )
        if not self._string_rows and not self._vertices:  # SAHI writes [] beside each box
            missing_rows = np.flatnonzero(has_box)
        rasterize(rows, np.frombuffer(self._vertices).reshape(-1, 2), *counts)

        # A detection without a mask is its filled box, as in pycocotools.
        self.counts["detections_as_rectangles"] = count = len(missing_rows)
        starts, sides = boxes[missing_rows, None, :2], boxes[missing_rows, None, 2:]
        corners = (starts + sides * [[0, 0], [0, 1], [1, 1], [1, 0]]).reshape(-1, 2)
        rasterize(missing_rows, corners, np.full(count, 4), np.full(count, 1))

        strings = masks.build_compressed(
            self._data, np.concatenate(self._lengths), np.concatenate(self._sizes)
        )
        indices, start = np.empty(self._row_count, np.int64), 0
        for rows in self._string_rows:  # a filled box replaces its row's empty mask
            indices[rows] = np.arange(start, start + len(rows))
            start += len(rows)
        return Shapes.from_masks(strings.take(indices), self._locate)

    def _make_locator(self, rows: Sequence[int] | Array) -> masks.Locator:
        return lambda index: self._locate(rows[index])

    def _add_strings(self, rows: Sequence[int] | Array, counts: list[Any], sizes: Array) -> None:
        data, lengths = masks.join_counts(counts, sizes, self._make_locator(rows))
        self._data += data
        self._lengths.append(lengths)
        self._sizes.append(sizes)
        self._string_rows.append(np.asarray(rows))

    def _add_polygons(self, row: int, value: list[Any]) -> None:
        try:
            polygons = _list_polygons(value)
            for polygon in polygons:
                self._vertices += struct.pack(f"{len(polygon)}d", *polygon)
                self._vertex_counts.append(len(polygon) >> 1)
                if len(polygon) & 1:  # as in pycocotools
                    del self._vertices[-8:]
                    self.counts["polygons_truncated"] += 1
        except (TypeError, struct.error):
            raise ValueError(
                f"{self._locate(row)}: a polygon in `segmentation` must be a list of numbers or "
                f"of [x, y] points; got {str(value)[:80]}"
            ) from None
        self._polygon_counts.append(len(polygons))
        self._polygon_rows.append(row)
