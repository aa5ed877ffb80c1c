"""COCO JSON: a data set, with or without scores, or a list of results."""

import math
import struct
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from io import BufferedReader, BytesIO
from itertools import count
from typing import Any

import msgspec
import numpy as np

from ioukit._backends.masks import validate_sizes
from ioukit._geometry.formats import FORMATS
from ioukit._utils.switch import choose_size
from ioukit._utils.typing import Array
from ioukit.evaluation._data.annotations import (
    NO_AREA,
    Annotations,
    Id,
    SourceFormat,
    format_option,
)
from ioukit.evaluation._data.shapes import Shapes, describe_length, is_valid_length
from ioukit.evaluation._read import coco_results, json_records, segmentations
from ioukit.evaluation._read.coco_metadata import (
    DatasetMetadata,
    apply_categories,
    apply_images,
    convert_metadata,
    parse_size,
)
from ioukit.evaluation._read.files import Input, open_input, strip_image_extension
from ioukit.evaluation._read.keypoints import KeypointColumn
from ioukit.evaluation._read.segmentations import MaskColumn

COCO = SourceFormat("dataset", allows_invalid_objects=True)
ULTRALYTICS = SourceFormat("dataset")
"""A class number is the model's class index plus 1."""

_TRUE = 1, "1", "true", "True"
_DECODE_ERRORS = msgspec.MsgspecError, UnicodeDecodeError, RecursionError
_MAX_UNBATCHED_BYTES = 1 << 25
"""Batching a data set's annotations takes a second scan, which only a larger file repays."""


class _Dataset[Records](DatasetMetadata, kw_only=True):
    annotations: Records


class _Record(msgspec.Struct, gc=False, kw_only=True):
    image_id: Id
    category_id: Id
    bbox: tuple[float, ...] = ()


class _Object(_Record, gc=False, kw_only=True):
    area: float | None = None
    iscrowd: bool | float | None = None
    difficult: Any = None
    ignore: Any = None
    attributes: Any = None
    num_keypoints: Any = None


class _Detection(_Record, gc=False, kw_only=True):
    score: float
    # Ultralytics names the image in each result, and writes `poly` for an oriented box.
    file_name: Any = None
    poly: Any = None


def is_coco(request: Input) -> bool:
    if request.path is not None:
        return request.has_suffix(".json")
    if isinstance(source := request.source, Sequence):
        return not source or (isinstance(source[0], Mapping) and "category_id" in source[0])
    return isinstance(getattr(source, "dataset", source), Mapping)


def read_coco(request: Input, source_format: SourceFormat = COCO) -> Annotations:
    if isinstance(dataset := getattr(request.source, "dataset", None), Mapping):
        if not request.has_scores:
            return _convert_loaded(request, source_format, dataset)
        records = dataset.get("annotations", [])  # pycocotools' `COCO()` stands for no results
        annotations = _convert_loaded(request, source_format, {**dataset, "annotations": records})
        with suppress(KeyError):  # `loadRes` has chosen each area, from the box or from the mask
            annotations.areas = np.array([x["area"] for x in records], float)
        return annotations
    if request.path is None:
        return _convert_loaded(request, source_format, request.source)
    if request.has_scores and request.iou_type == "bbox":
        with suppress(*_DECODE_ERRORS), open_input(request.path) as file:
            return coco_results.read_box_results(request, source_format, file)
    with suppress(*_DECODE_ERRORS), open_input(request.path) as file:
        metadata, batches = _decode_file(file, request)
        return _build_annotations(request, source_format, batches, metadata)
    # Anything unusual, or invalid, goes through the slower parser, which locates errors.
    return _convert_loaded(request, source_format, json_records.load_json(request.path))


def _decode_file(
    file: BufferedReader, request: Input
) -> tuple[DatasetMetadata | None, Iterable[json_records.Batch]]:
    record_type = _get_record_type(request, msgspec.Raw)
    if file.peek().lstrip().startswith(b"["):
        return None, json_records.decode_batches(file, record_type)
    content = file.read()
    if request.iou_type == "bbox" and len(content) <= choose_size(_MAX_UNBATCHED_BYTES, small=0):
        dataset_type = _Dataset[list[record_type]]  # type: ignore[valid-type]
        dataset = msgspec.json.decode(content, type=dataset_type, strict=False)
        return dataset, [(dataset.annotations, 1, 1)]
    dataset = msgspec.json.decode(content, type=_Dataset[msgspec.Raw], strict=False)
    return dataset, json_records.decode_batches(BytesIO(dataset.annotations), record_type)


def _get_record_type(request: Input, unparsed_type: Any = Any) -> Any:
    """Boxes need a record's `segmentation` only if it has no `bbox`, so it stays unparsed."""
    mask_type = segmentations.Segmentation if request.iou_type == "segm" else unparsed_type
    fields = [("segmentation", mask_type, None), ("keypoints", unparsed_type, None)]
    if request.has_scores and not request.use_scores:
        fields.append(("score", float | None, None))
    return _define_record(_Detection if request.has_scores else _Object, *fields)


@cache
def _define_record(base: type[_Record], *fields: Any) -> Any:
    return msgspec.defstruct(base.__name__, fields, bases=(base,), kw_only=True, gc=False)


def _format_record_prefix(request: Input, metadata: DatasetMetadata | None) -> str:
    return f"{request.name}, {'record' if metadata is None else 'annotations record'}"


def _convert_loaded(request: Input, source_format: SourceFormat, loaded: Any) -> Annotations:
    metadata, records = None, loaded
    if isinstance(loaded, Mapping):
        metadata, records = convert_metadata(loaded, request.name), loaded.get("annotations")
    if not isinstance(records, Sequence) or isinstance(records, str):
        raise ValueError(
            f"{request.name}: expected a list of results, or a data set with a list of "
            f"`annotations`; got {type(records).__name__}"
        )
    prefix = _format_record_prefix(request, metadata)
    batches = json_records.convert_batches(records, _get_record_type(request), prefix)
    return _build_annotations(request, source_format, batches, metadata)


def _build_annotations(
    request: Input,
    source_format: SourceFormat,
    batches: Iterable[json_records.Batch],
    metadata: DatasetMetadata | None,
) -> Annotations:
    if metadata is None and not request.has_scores:
        raise ValueError(
            f"{request.name}: expected a COCO data set with images, annotations and categories; "
            "got a list, like that of results. The ground truth comes first"
        )
    columns = _Columns(request, metadata)
    for records, completed, total in batches:
        if records:
            columns.add_records(records)
        request.progress(f"Reading {request.name}", completed, total)
    # A data set has its own category ids, whatever program wrote it.
    annotations = columns.build_annotations(source_format if metadata is None else COCO)
    annotations.lists_all_images = metadata is not None
    if metadata is not None:
        annotations = apply_images(annotations, metadata, request.name)
        annotations = apply_categories(annotations, metadata)
    return annotations


class _Columns:
    """Accumulates records as packed columns. `struct` packs lists faster than NumPy."""

    def __init__(self, request: Input, metadata: DatasetMetadata | None) -> None:
        self._request, self._metadata = request, metadata
        self._prefix = _format_record_prefix(request, metadata)
        has_masks, has_keypoints = request.iou_type == "segm", request.iou_type == "keypoints"
        self._masks = MaskColumn(self._locate, request.has_scores) if has_masks else None
        self._keypoints = KeypointColumn(request, self._locate) if has_keypoints else None
        # Each new key gets the next index.
        self._images: dict[Any, int] = defaultdict(count().__next__)
        self._classes: dict[Id, int] = defaultdict(count().__next__)
        self._buffers: dict[str, bytearray] = defaultdict(bytearray)
        self._row_count, self._fmt = 0, "xywh"
        self._has_file_names = self._uses_poly = self._has_masks = False
        self._counts: Counter[str] = Counter()

    def add_records(self, records: list[Any]) -> None:
        if not self._row_count:
            self._inspect_record(records[0])
        images, classes = self._images, self._classes
        if self._has_file_names:
            indices = [images[x.image_id, str(x.file_name or "")] for x in records]
        else:
            indices = [images[x.image_id] for x in records]
        self._append("image", "i", indices)
        self._append("class", "i", [classes[x.category_id] for x in records])
        if self._keypoints is not None:
            self._keypoints.add_records(records)
        if self._masks is None:
            self._append_shapes(records)
        else:
            self._append_masks(self._masks, records)
        if self._request.has_scores:
            scores = [x.score for x in records] if self._request.use_scores else [1] * len(records)
            self._append("score", "d", scores)
        else:
            self._append("area", "d", [NO_AREA if x.area is None else x.area for x in records])
            self._append("crowd", "?", [x.iscrowd for x in records])
            self._append("difficult", "?", [x.difficult in _TRUE for x in records])
        self._count_unused_fields(records)
        self._row_count += len(records)

    def build_annotations(self, source_format: SourceFormat) -> Annotations:
        def get_column(name: str, dtype: type = float) -> Array:
            return np.frombuffer(self._buffers[name], dtype)

        annotations = Annotations(
            get_column("image", np.int32),
            get_column("class", np.int32),
            Shapes.from_flat(self._fmt, get_column("shape"), get_column("length", np.int32)),
            source=self._request.name,
            source_format=source_format,
            locate=self._locate,
            image_ids=list(self._images),
            class_ids=list(self._classes),
            has_masks=self._has_masks,
            counts=self._counts,
        )
        if self._masks is not None:
            self._apply_masks(self._masks, annotations)
        if self._has_file_names:
            annotations.image_ids = [image_id for image_id, _ in self._images]
            annotations.image_names = [strip_image_extension(x or str(i)) for i, x in self._images]
        if self._request.has_scores:
            annotations.scores = get_column("score")
        else:
            annotations.areas, annotations.is_crowd = get_column("area"), get_column("crowd", bool)
            annotations.is_difficult = get_column("difficult", bool)
        if self._keypoints is not None and self._row_count:
            # Ultralytics omits the visibility if its data set does.
            widths = (3, 2) if source_format is ULTRALYTICS else (3,)
            self._keypoints.apply(annotations, self._metadata, widths)
        return annotations

    def _locate(self, row: int) -> str:
        return f"{self._prefix} {row + 1}"

    def _append(self, name: str, type_code: str, values: list[Any]) -> None:
        self._buffers[name] += struct.pack(f"{len(values)}{type_code}", *values)

    def _count_unused_fields(self, records: list[Any]) -> None:
        if not self._has_masks:
            masks = [x.segmentation for x in records if x.segmentation]
            self._has_masks = segmentations.count_nonempty(masks) > 0
        unscored = [] if self._request.iou_type == "keypoints" else records
        pose_count = segmentations.count_nonempty([x.keypoints for x in unscored if x.keypoints])
        self._counts[f"{self._request.row_kind}_with_unscored_keypoints"] += pose_count
        if self._request.has_scores:
            return
        flags = [x.ignore in _TRUE for x in records if x.ignore and not x.iscrowd]
        self._counts["objects_with_unused_ignore"] += sum(flags)
        if self._masks is None:
            angles = [x.attributes.get("rotation") for x in records if type(x.attributes) is dict]
            self._counts["objects_with_unused_rotation"] += sum(map(bool, angles))

    def _inspect_record(self, record: Any) -> None:
        """The first record determines the fields and the format of all."""
        self._has_file_names = bool(getattr(record, "file_name", None))
        self._uses_poly = not record.bbox and getattr(record, "poly", None) is not None
        fmt, length = self._request.fmt, len(record.bbox)
        if self._masks is not None:
            return
        self._has_masks = segmentations.count_nonempty([record.segmentation]) > 0
        if self._has_masks and not length and not self._uses_poly:
            self._masks = MaskColumn(self._locate, self._request.has_scores)
            return
        lacks_box = self._request.has_scores and not length and not self._uses_poly
        if lacks_box and segmentations.count_nonempty([record.keypoints]):
            self._keypoints = KeypointColumn(self._request, self._locate)
        elif self._uses_poly:
            self._fmt = "polygon"
        elif fmt and length != 4 and (FORMATS[fmt].is_list or is_valid_length(fmt, length)):
            self._fmt = fmt

    def _get_image_sizes(self, rows: Array) -> Array:
        """Return the height and width of each row's image."""
        sizes: dict[str, Sequence[float]] = {}
        if (other := self._request.ground_truth) is not None and other.image_sizes is not None:
            for keys in other.image_names, other.image_ids:
                sizes.update(zip(map(str, keys or []), other.image_sizes.tolist(), strict=False))
        for image in (self._metadata and self._metadata.images) or []:
            size = parse_size(image.width), parse_size(image.height)
            if not self._request.has_scores or not math.isnan(sum(size)):
                sizes[str(image.id)] = size
        ids = [key[0] if self._has_file_names else key for key in self._images]
        images = np.frombuffer(self._buffers["image"], np.int32)[rows]
        table = np.array([sizes.get(str(key), (0, 0)) for key in ids], float)
        is_known = (table > 0).all(axis=1)
        if sizes and not self._request.has_scores:  # the objects of unlisted images are skipped
            is_known |= [str(key) not in sizes for key in ids]
        if not is_known[images].all():
            index = is_known[images].argmin()
            raise ValueError(
                f"{self._locate(rows[index])}: polygons need the `width` and `height` of the image "
                f"{ids[images[index]]!r}, and the ground truth's `images` do not give them"
            )
        return validate_sizes(table[images, ::-1].tolist(), lambda i: self._locate(rows[i]))

    def _append_masks(self, column: MaskColumn, records: list[Any]) -> None:
        values = [x.segmentation for x in records]
        if self._request.iou_type != "segm":
            locations = map(self._locate, count(self._row_count))
            values = list(map(segmentations.parse_segmentation, values, locations))
        column.add_segmentations(values)
        pack, missing = struct.Struct("4d").pack, struct.pack("4d", *[math.nan] * 4)
        self._buffers["shape"] += b"".join(
            [pack(*x.bbox) if len(x.bbox) == 4 else missing for x in records]
        )

    def _apply_masks(self, column: MaskColumn, annotations: Annotations) -> None:
        """Replace the shapes, which are the records' own boxes or NaN."""
        boxes = annotations.shapes.values
        shapes = column.build_shapes(boxes, self._get_image_sizes)
        has_box, areas = ~np.isnan(boxes[:, 0]), shapes.mask_areas
        assert areas is not None
        assert shapes.masks is not None
        annotations.counts += column.counts
        if self._request.iou_type != "segm":
            key = f"{self._request.row_kind}_with_empty_masks"
            annotations.counts[key] = int((~has_box & (areas == 0)).sum())
            del annotations.counts["detections_as_rectangles"]
            sizes = np.where(has_box[:, None], np.nan, shapes.masks.sizes)
            annotations.extra_columns["mask_sizes"] = sizes
            shapes = Shapes("xywh", np.where(has_box[:, None], boxes, shapes.values))
        elif not self._request.has_scores and len(areas) and not areas.any():
            raise ValueError(f"{self._request.name}: expected masks; every `segmentation` is empty")
        elif self._metadata is None and has_box[:1].any():
            # pycocotools takes each result's area from its box, if the first result has one.
            areas = np.where(has_box, boxes[:, 2] * boxes[:, 3], areas)
        annotations.shapes, annotations.areas = shapes, areas

    def _append_shapes(self, records: list[Any]) -> None:
        if not FORMATS[self._fmt].is_list:
            pack = struct.Struct(f"{FORMATS[self._fmt].field_count}d").pack
            with suppress(struct.error):  # the loop below locates it
                self._buffers["shape"] += b"".join([pack(*x.bbox) for x in records])
                return
        key = "poly" if self._uses_poly else "bbox"
        for row, record in enumerate(records, self._row_count):
            try:
                numbers = msgspec.convert(getattr(record, key), list[float], strict=False)
            except msgspec.ValidationError:
                numbers = []
            if not is_valid_length(self._fmt, len(numbers)):
                raise ValueError(
                    f"{self._locate(row)}: expected {describe_length(self._fmt)} for `{key}`; "
                    f"got {len(numbers)}. For other shapes, give {format_option('fmt')}"
                )
            self._append("shape", "d", numbers)
            self._append("length", "i", [len(numbers)])
