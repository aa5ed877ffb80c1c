"""A column of shapes in one format. Polygons are ragged, so that cost follows vertex counts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from ioukit._backends.masks import CompressedMasks, Locator
from ioukit._geometry.formats import FORMATS, MAX_VERTICES, FormatName, get_format
from ioukit._operators.convert import bounding_box, convert
from ioukit._utils.typing import Array

AXIS_ALIGNED_FORMATS = ("xyxy", "xywh", "cxcywh")
NORMALIZABLE_FORMATS = (*AXIS_ALIGNED_FORMATS, "polygon")
MAX_NORMALIZED_COORDINATE = 1.5
"""Coordinates that are all below this are taken to be normalized, not pixels."""

# Far above any real coordinate, and low enough that areas and their squares stay finite.
MAX_COORDINATE = 1e30


def resolve_fmt(iou_type: str, fmt: str | None) -> str:
    """Validate `fmt`, and return the format of the arrays that `iou_type` measures."""
    if fmt in ("mask", "rle"):
        raise ValueError(f"fmt describes boxes; got {fmt!r}. For masks, give iou_type='segm'")
    shape_format = get_format("xyxy" if fmt is None else fmt, "evaluate")
    if shape_format.keypoint_count:
        raise ValueError(f"fmt describes boxes; got {fmt!r}. For poses, give iou_type='keypoints'")
    if iou_type == "keypoints" and shape_format.name not in AXIS_ALIGNED_FORMATS:
        raise ValueError(f"with keypoints, fmt must be one of {AXIS_ALIGNED_FORMATS}; got {fmt!r}")
    return "mask" if iou_type == "segm" else fmt or shape_format.name


def is_valid_length(fmt: str, count: int) -> bool:
    """Return whether `count` numbers in a file can be one shape."""
    if FORMATS[fmt].is_list:
        return count % 2 == 0 and 3 <= count // 2 <= MAX_VERTICES
    return count == FORMATS[fmt].field_count


def describe_length(fmt: str) -> str:
    if FORMATS[fmt].is_list:
        return f"x, y for each of 3 to {MAX_VERTICES} vertices"
    return f"{FORMATS[fmt].field_count} numbers"


@dataclass(frozen=True)
class Shapes:
    fmt: str
    values: Array
    """(N, field_count), or for polygons all their vertices as (V, 2)."""
    offsets: Array | None = None
    """For polygons, (N + 1,): polygon i is values[offsets[i]:offsets[i + 1]]."""
    masks: CompressedMasks | None = None
    """If set, these are what is measured, and `values` are their "xywh" bounding boxes."""
    mask_areas: Array | None = None

    @staticmethod
    def from_masks(masks: CompressedMasks, locate: Locator) -> "Shapes":
        """Validate run lengths. An error names the row by `locate`."""
        boxes, areas = masks.summarize(locate)
        boxes[:, 2:] -= boxes[:, :2]
        return Shapes("xywh", boxes, None, masks, areas)

    @staticmethod
    def from_flat(fmt: str, numbers: Array, lengths: Array) -> "Shapes":
        """Build from concatenated rows, where row i has lengths[i] numbers."""
        if FORMATS[fmt].is_list:
            return Shapes(fmt, numbers.reshape(-1, 2), _compute_offsets(lengths // 2))
        return Shapes(fmt, numbers.reshape(-1, FORMATS[fmt].field_count))

    @staticmethod
    def from_arrays(fmt: str, arrays: Sequence[Array]) -> "Shapes":
        """Concatenate (N, field_count) arrays, or (N, K, 2) arrays whose K may differ."""
        if not FORMATS[fmt].is_list:
            return Shapes(fmt, np.concatenate([np.empty((0, FORMATS[fmt].field_count)), *arrays]))
        vertices, counts = [np.empty((0, 2))], [np.empty(0, np.int64)]
        for polygons in arrays:
            # Drop the padding: repeats of the last vertex, beyond the first three vertices.
            indices = np.arange(polygons.shape[1])
            differs = (polygons != polygons[:, -1:]).any(axis=2)
            counts.append(np.maximum((differs * indices).max(axis=1) + 2, 3))
            vertices.append(polygons[indices < counts[-1][:, None]])
        return Shapes(fmt, np.concatenate(vertices), _compute_offsets(np.concatenate(counts)))

    def __len__(self) -> int:
        return len(self.values) if self.offsets is None else len(self.offsets) - 1

    def count_vertices(self, rows: Array) -> Array:
        assert self.offsets is not None
        counts: Array = self.offsets[rows + 1] - self.offsets[rows]
        return counts

    def drop_masks(self) -> "Shapes":
        return Shapes(self.fmt, self.values, self.offsets)

    def take(self, rows: Array) -> "Shapes":
        if self.masks is not None and self.mask_areas is not None:
            boxes = self.values.take(rows, axis=0)
            return Shapes(self.fmt, boxes, None, self.masks.take(rows), self.mask_areas.take(rows))
        if self.offsets is None:
            return Shapes(self.fmt, self.values.take(rows, axis=0))
        counts = self.count_vertices(rows)
        vertices = take_ranges(self.values, self.offsets[rows], counts)
        return Shapes(self.fmt, vertices, _compute_offsets(counts))

    def take_padded(self, rows: Array) -> Array:
        """Return rows as one array. Polygons repeat their last vertex up to the largest count."""
        if self.offsets is None:
            return self.values.take(rows, axis=0)
        counts = self.count_vertices(rows)
        indices = np.minimum(np.arange(counts.max(initial=3)), counts[:, None] - 1)
        return np.asarray(self.values.take(self.offsets[rows, None] + indices, axis=0))

    def scale(self, sizes: Array) -> "Shapes":
        """Multiply each shape by its (width, height), given as (N, 2)."""
        if self.offsets is None:
            return replace(self, values=self.values * np.tile(sizes, 2))
        return replace(self, values=self.values * sizes.repeat(np.diff(self.offsets), axis=0))

    def convert(self, fmt: str) -> "Shapes":
        if fmt == self.fmt:
            return self
        formats = cast("tuple[FormatName, FormatName]", (self.fmt, fmt))
        return Shapes.from_arrays(fmt, [np.asarray(convert(self.values, *formats))])

    def compute_bounding_boxes(self, fmt: FormatName | None = None) -> "Shapes":
        """Return the box around each shape: by default, and always for polygons, as corners."""
        fmt = fmt or FORMATS[self.fmt].bounds_name
        if self.offsets is None:
            source_fmt = cast("FormatName", self.fmt)
            return Shapes(fmt, np.asarray(bounding_box(self.values, source_fmt, fmt)))
        corners = [f.reduceat(self.values, self.offsets[:-1]) for f in (np.minimum, np.maximum)]
        return Shapes(fmt, np.hstack(corners))

    def find_rows(self, value_mask: Array) -> Array:
        """Return the rows that have any entry set in a mask over `values`."""
        indices = np.flatnonzero(value_mask.any(axis=1))
        if self.offsets is None:
            return indices
        return np.unique(np.searchsorted(self.offsets, indices, "right") - 1)

    def find_invalid_rows(self) -> Array:
        """Return the rows that are inverted or not finite."""
        values, rows = self.values, np.empty(0, np.int64)
        if not max(-values.min(initial=0), values.max(initial=0)) <= MAX_COORDINATE:
            rows = self.find_rows(~(abs(values) <= MAX_COORDINATE))
        if layout := FORMATS[self.fmt].box_layout:
            rows = np.union1d(rows, np.flatnonzero(layout.is_inverted(values)))
        return rows

    def count_crossed_quadrilaterals(self) -> int:
        if self.offsets is None:
            return 0
        corners = self.take_padded(np.flatnonzero(np.diff(self.offsets) == 4))
        with np.errstate(all="ignore"):
            edges = np.roll(corners, -1, axis=1) - corners
            following = np.roll(edges, -1, axis=1)
            turns = edges[..., 0] * following[..., 1] - edges[..., 1] * following[..., 0]
        # A simple quadrilateral turns the same way at three corners or more.
        return int((((turns > 0).sum(axis=1) == 2) & ((turns < 0).sum(axis=1) == 2)).sum())


def _compute_offsets(counts: Array) -> Array:
    return np.cumulative_sum(counts, dtype=np.int64, include_initial=True)


def take_ranges(values: Array, starts: Array, lengths: Array) -> Array:
    """Concatenate values[start : start + length] for each start and length."""
    offsets = _compute_offsets(lengths)
    indices = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
    return np.asarray(values.take(indices, axis=0))
