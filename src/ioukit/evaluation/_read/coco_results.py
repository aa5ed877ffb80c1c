"""A fast path for COCO box results that have the four standard fields and integer ids.

Attribute access on each record takes 40% of the general reader's time. With every field a float,
a record has a fixed size in MessagePack, so NumPy can view the columns of a re-encoded batch.
"""

import os
from typing import BinaryIO

import msgspec
import numpy as np

from ioukit._utils.typing import Array
from ioukit.evaluation._data.annotations import Annotations, SourceFormat
from ioukit.evaluation._data.shapes import Shapes
from ioukit.evaluation._read import json_records
from ioukit.evaluation._read.files import Input

_ID_LIMIT = 1 << 24
"""Ids index a lookup table, so larger ones take the general reader."""
_MIN_RECORD_BYTES = len('{"image_id":1,"category_id":1,"score":1,"bbox":[1,1,1,1]}')


class _Result(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    image_id: float
    category_id: float
    score: float
    bbox: tuple[float, float, float, float]


_TEMPLATE = msgspec.msgpack.encode(_Result(1.0, 2.0, 3.0, (4.0, 5.0, 6.0, 7.0)))
_OFFSETS = [_TEMPLATE.index(np.array(value, ">f8").tobytes()) for value in range(1, 8)]


def read_box_results(request: Input, source_format: SourceFormat, file: BinaryIO) -> Annotations:
    """Read a JSON list, or raise `msgspec.MsgspecError` if it needs the general reader."""
    # Rows that are never written take no memory.
    capacity, row_count = os.fstat(file.fileno()).st_size // _MIN_RECORD_BYTES, 0
    ids, scores = np.empty((2, capacity), np.int32), np.empty(capacity)
    boxes, name = np.empty((capacity, 4)), request.name
    for records, completed, total in json_records.decode_batches(file, _Result, strict=True):
        if not records:
            raise msgspec.ValidationError("expected at least one record")
        table, rows = _tabulate_records(records), slice(row_count, row_count + len(records))
        ids[:, rows] = table[:2].clip(0, _ID_LIMIT)
        if (ids[:, rows] != table[:2]).any():
            raise msgspec.ValidationError(f"expected integer ids from 0 to {_ID_LIMIT}")
        scores[rows], boxes[rows], row_count = table[2], table[3:].T, rows.stop
        request.progress(f"Reading {name}", completed, total)
    unique_image_ids, image_indices = _index_ids(ids[0, :row_count])
    unique_class_ids, class_indices = _index_ids(ids[1, :row_count])
    return Annotations(
        image_indices,
        class_indices,
        Shapes("xywh", boxes[:row_count]),
        scores=scores[:row_count],
        source=name,
        source_format=source_format,
        locate=lambda row: f"{name}, record {row + 1}",
        image_ids=unique_image_ids.tolist(),
        class_ids=unique_class_ids.tolist(),
    )


def _tabulate_records(records: list[_Result]) -> Array:
    """Return the seven numbers of each record, as an array of shape (7, len(records))."""
    encoded, stride = msgspec.msgpack.encode(records), len(_TEMPLATE)
    start = len(encoded) - len(records) * stride
    columns = [np.ndarray(len(records), ">f8", encoded, start + x, (stride,)) for x in _OFFSETS]
    return np.array(columns, np.float64)


def _index_ids(ids: Array) -> tuple[Array, Array]:
    """Return the unique ids by first occurrence, as in the general reader, and each row's index."""
    # For each id, the number of rows from its first occurrence to the end, or 0.
    remaining_counts = np.zeros(ids.max() + 1, np.int32)
    np.maximum.at(remaining_counts, ids, np.arange(len(ids), 0, -1, dtype=np.int32))
    unique_ids, indices = np.flatnonzero(remaining_counts > 0), np.empty_like(remaining_counts)
    unique_ids = unique_ids[np.argsort(-remaining_counts[unique_ids])]
    indices[unique_ids] = np.arange(len(unique_ids))
    return unique_ids, indices[ids]
