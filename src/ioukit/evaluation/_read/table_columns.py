"""The columns of a DataFrame or a dict, and the usual names of a table's columns."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

import numpy as np

from ioukit._backends import get_backend
from ioukit._utils.typing import Array
from ioukit.evaluation._data.annotations import Id, check_unmasked

KEY_FIELDS = {
    "image": "filename image imagename imagefile imagepath | file filepath path",
    "image_id": "imageid imgid",
    "label": "classname labelname categoryname | class label labels category | name",
    "label_id": "classid categoryid labelid",
}
"""Each field's column names, simplified. A name after "|" applies if those before it are absent."""
NUMBER_FIELDS = {
    "score": "score scores | confidence conf",
    "iscrowd": "iscrowd isgroupof",
    "difficult": "difficult",
    "ignore": "ignore",
    "area": "area",
    "x1": "xmin x1 left xtl",
    "y1": "ymin y1 top ytl",
    "z1": "zmin z1",
    "x2": "xmax x2 right xbr",
    "y2": "ymax y2 bottom ybr",
    "z2": "zmax z2",
    **{name: name for name in ("x3", "y3", "x4", "y4")},
    "cx": "cx xc xcenter centerx",
    "cy": "cy yc ycenter centery",
    "x": "x bboxx",
    "y": "y bboxy",
    "z": "z cz",
    "w": "w bboxwidth bboxw boxwidth",
    "h": "h bboxheight bboxh boxheight",
    "angle": "angle rotation theta",
    "width": "width",
    "height": "height",
    "image_width": "imagewidth imgwidth",
    "image_height": "imageheight imgheight",
}
NESTED_FIELDS = {"boxes": "boxes | box bbox", "masks": "masks", "keypoints": "keypoints"}

_FIELDS = {
    name: (field, priority)
    for field, text in (KEY_FIELDS | NUMBER_FIELDS | NESTED_FIELDS).items()
    for priority, names in enumerate(text.split("|"))
    for name in names.split()
}
_WORDS = {"true": 1.0, "false": 0.0} | dict.fromkeys(["", "na", "<na>", "null", "none"], math.nan)


def simplify_name(name: object) -> str:
    return re.sub(r"[\s_-]", "", str(name)).lower()


def count_known_names(names: Iterable[object]) -> int:
    return sum(simplify_name(name) in _FIELDS for name in names)


def find_fields(names: Sequence[object], source: str) -> dict[str, int]:
    """Return the index of each field's column."""
    candidates = sorted(
        (*_FIELDS[key], index)
        for index, key in enumerate(map(simplify_name, names))
        if key in _FIELDS
    )
    best: dict[str, tuple[int, int]] = {}
    for field, priority, index in candidates:
        first_priority, first_index = best.setdefault(field, (priority, index))
        if first_priority == priority and first_index != index:
            raise ValueError(
                f"{source}: expected one column for the {field}; got {names[first_index]!r} and "
                f"{names[index]!r}. Remove or rename one"
            )
    return {field: index for field, (_, index) in best.items()}


def is_missing(value: Any) -> bool:
    return value is None or type(value).__name__ == "NAType" or value != value


def parse_cell(value: Any) -> float:
    """Return NaN for a missing value, and 1 and 0 for the words true and false."""
    if isinstance(value, str):
        return _WORDS[word] if (word := value.strip().lower()) in _WORDS else float(value)
    return math.nan if is_missing(value) else float(value)


class Table:
    """A DataFrame of pandas or Polars, or a mapping of columns, read by field."""

    def __init__(self, source: Any, name: str) -> None:
        self.name, self.names = name, list(getattr(source, "columns", source))
        self.fields = find_fields(self.names, name)
        self._source, lengths = source, {}
        for field in self.fields:
            column = self._get_column(field)
            if isinstance(column, str | set | frozenset) or not hasattr(column, "__len__"):
                raise TypeError(f"{self.describe(field)} must be a column; got {column!r}")
            lengths[self.get_name(field)] = len(column)
        if len(set(lengths.values())) > 1:
            raise ValueError(f"{name}: expected columns of one length; got {lengths}")

    def get_name(self, field: str) -> str:
        return str(self.names[self.fields[field]])

    def describe(self, field: str) -> str:
        return f"{self.name}[{self.get_name(field)!r}]"

    def locate(self, row: int) -> str:
        return f"{self.name}, row {row}"

    def get_values(self, field: str) -> list[Any]:
        column = self._get_column(field)
        convert = getattr(column, "to_list", None) or getattr(column, "tolist", None)
        return list(convert() if convert else column)

    def get_numbers(self, field: str) -> Array:
        """Return float64 values, with NaN for a missing one."""
        column = self._get_column(field)
        with suppress(TypeError, ValueError):
            if (numbers := np.array(get_backend(column).to_numpy(column), float)).ndim == 1:
                return numbers
        numbers = np.empty(len(column))
        for row, value in enumerate(self.get_values(field)):
            try:
                numbers[row] = parse_cell(value)
            except (TypeError, ValueError):
                raise self.make_cell_error(row, field, "a number", value) from None
        return numbers

    def get_keys(self, field: str) -> tuple[list[Id | None], Array]:
        """Return the distinct names or ids, with None for a missing one, and each row's index."""
        values, indices = self._factorize(field)
        keys: list[Id | None] = []
        for value in values:
            value = value.item() if isinstance(value, np.generic) else value
            if isinstance(value, (str, os.PathLike)):
                keys.append(str(value).strip() or None)
            elif is_missing(value) or (isinstance(value, int | float) and value % 1 == 0):
                keys.append(None if is_missing(value) else int(value))
            else:
                row = int(np.argmax(indices == len(keys)))
                raise self.make_cell_error(row, field, "a name or an integer", value)
        if len(set(keys)) == len(keys):
            return keys, indices
        distinct, mapping = factorize(keys)
        return distinct, mapping[indices]

    def make_column_error(self, expected: str) -> ValueError:
        names = ", ".join(repr(name)[:40] for name in self.names[:20]) or "none"
        return ValueError(f"{self.name}: expected {expected}; got the columns {names}")

    def make_cell_error(self, row: int, field: str, expected: str, value: Any) -> ValueError:
        actual = "nothing" if value is None else repr(value)[:40]
        return ValueError(
            f"{self.locate(row)}: expected {expected} for {self.get_name(field)!r}; got {actual}"
        )

    def _get_column(self, field: str) -> Any:
        column = self._source[self.names[self.fields[field]]]
        if isinstance(column, np.ndarray):
            check_unmasked(column, self.describe(field))
        # pandas' `to_dict` maps each row's index to its value.
        return list(column.values()) if isinstance(column, Mapping) else column

    def _factorize(self, field: str) -> tuple[list[Any], Array]:
        try:
            return factorize(self.get_values(field))
        except TypeError:
            raise TypeError(
                f"{self.describe(field)} must have one name or id in each row"
            ) from None


def factorize(values: Iterable[Any]) -> tuple[list[Any], Array]:
    """Return the distinct values by first occurrence, and each value's index among them."""
    indices: dict[Any, int] = defaultdict(count().__next__)
    rows = np.fromiter(map(indices.__getitem__, values), np.int32)
    return list(indices), rows
