"""The result of `read_annotations`."""

from collections.abc import Iterator, Mapping
from typing import Any

from ioukit._utils.typing import Array
from ioukit.evaluation._data.annotations import (
    NO_SCORES_HINT,
    Annotations,
    convert_to_detections,
    format_option,
)
from ioukit.evaluation._read.files import Input
from ioukit.evaluation._read.yolo_dataset import YoloDataset

Variants = dict[tuple[str, str], Annotations | str]
"""An input, or why it cannot be read, by iou_type and as "truth", "detection" or "unscored"."""


class AnnotationTable(Mapping[str, Array]):
    """Read-only columns with one row for each shape. Evaluating it equals evaluating its source.

    Attributes:
        fmt: The format of `boxes`. Axis-aligned boxes are "xyxy", whatever the source has.
        is_normalized: Whether `boxes` range from 0 to 1, because the image sizes are unknown.
        images: Every image, also those without a row.
    """

    def __init__(
        self,
        columns: dict[str, Array],
        fmt: str,
        is_normalized: bool,
        variants: Variants,
        request: Input,
        yolo_dataset: YoloDataset | None,
    ) -> None:
        self._columns, self._variants, self._yolo_dataset = columns, variants, yolo_dataset
        self._name, self._split = request.name, request.split
        self.fmt, self.is_normalized = fmt, is_normalized
        self.images = next(list(x.images) for x in variants.values() if not isinstance(x, str))
        for column in columns.values():
            column.flags.writeable = False

    def __getitem__(self, name: str) -> Array:
        return self._columns[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def __repr__(self) -> str:
        sizes = f"{len(self['label']):,} rows, {len(self.images):,} images"
        return f"AnnotationTable({sizes}, fmt={self.fmt!r}, columns={list(self)})"

    def to_dict(self) -> dict[str, list[Any]]:
        """Return the columns as lists, as `pandas.DataFrame` and `polars.DataFrame` take them."""
        return {name: column.tolist() for name, column in self.items()}

    def _select_variant(self, request: Input) -> Annotations:
        """Return a copy that alignment may change."""
        has_other_split = self._yolo_dataset and request.split not in (None, self._split or "val")
        if has_other_split or request.file_format is not None:
            option = format_option("split" if has_other_split else f"{request.role}_format")
            raise ValueError(f"{request.name} is already read. Give {option} to read_annotations")
        is_unscored = request.has_scores and not request.use_scores
        roles = ("detection", "unscored", "truth") if is_unscored else (request.role,)
        iou_type = request.iou_type
        if iou_type in ("3d", "bev", "2d") and (iou_type, request.role) not in self._variants:
            iou_type = "bbox"  # KITTI's rows have the boxes of all its types
        variants = [self._variants.get((iou_type, role)) for role in roles]
        annotations = next((x for x in variants if isinstance(x, Annotations)), None)
        if annotations is None:
            message = next(filter(None, variants), None) or (
                f"{self._name} was not read as {request.role} with iou_type={request.iou_type!r}"
            )
            is_label = request.has_scores and "score" not in self
            raise ValueError(f"{message}. {NO_SCORES_HINT}" if is_label else message)
        return convert_to_detections(annotations.copy()) if is_unscored else annotations.copy()
