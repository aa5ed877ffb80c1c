"""Collect the rows of many small files into columns."""

import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ioukit._utils.switch import choose_size
from ioukit._utils.typing import Array
from ioukit.evaluation._data.annotations import Annotations, SourceFormat
from ioukit.evaluation._data.names import normalize_unicode
from ioukit.evaluation._data.shapes import Shapes
from ioukit.evaluation._read.files import FileList, Input, read_bytes, read_lines
from ioukit.evaluation._read.text_kernels import factorize_cells, parse_decimals, split_fields

NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)(e[-+]?\d+)?,?|nan|[-+]?inf", re.IGNORECASE)
_CLASS_NUMBER = re.compile(r"\+?\d{1,18}(\.0*)?|\d\.\d+e\+0\d", re.ASCII)
_CHUNK_BYTES = 1 << 19


class RowError(Exception):
    """States the expected and the actual value. `RowTable` adds the location."""


class Row(NamedTuple):
    class_name: str
    numbers: list[float]
    score: float = 0
    is_difficult: bool = False
    image_name: str | None = None
    """Set where a file has the rows of several images."""


def parse_number(text: str | None, name: str) -> float:
    try:
        return float(text or "")
    except ValueError:
        actual = "nothing" if text is None else repr(text[:40])
        raise RowError(f"expected a number for {name}; got {actual}") from None


def _parse_strictly(text: str) -> float:
    """`float` also takes texts, such as "1_0", that a format may read as a word."""
    return float(text if NUMBER.fullmatch(text) else "")


def parse_coordinates(fields: Sequence[str]) -> list[float]:
    try:
        return list(map(float, fields))
    except ValueError:
        return [parse_number(field, "each coordinate") for field in fields]


def make_column_error(expected: str, fields: Sequence[str], hint: str = "") -> RowError:
    line = " ".join(fields)
    excerpt = line if len(line) <= 80 else f"{line[:80]}..."
    return RowError(
        f"expected `{expected}`, separated by spaces or tabs; got {len(fields)} "
        f"column{'s' * (len(fields) > 1)}: {excerpt!r}{hint}"
    )


class RowTable:
    """A ragged table of rows, which remembers each one's file and line."""

    def __init__(self, request: Input, file_list: FileList, unit: str = "line") -> None:
        self._request, self._file_list, self._unit = request, file_list, unit
        self._images: dict[str, int] = {}
        self._classes: dict[str, int] = {}
        self._file_index = self._position = 0
        self._numbers, self._scores, self._integers = array("d"), array("d"), array("i")

    def iterate_files(self, are_images: bool = True) -> Iterator[Path]:
        """Yield each file, whose rows the caller then adds."""
        entries = self._file_list.files
        for index, (path, name) in enumerate(entries):
            self._file_index, self._position = index, 0
            if are_images:
                self._images[name] = index
            yield path
            self._request.progress(f"Reading {self._request.name}", index + 1, len(entries))

    def add_row[Item](self, number: int, parse: Callable[[Item], Row | None], item: Item) -> None:
        """Parse the line or object with a `number` from 1 in the current file."""
        try:
            row = parse(item)
        except RowError as error:
            location = self._format_location(self._file_index, number)
            raise ValueError(f"{location}: {error}") from None
        if row is None:
            return
        image = self._file_index
        if row.image_name is not None:
            image = self._images.setdefault(row.image_name, len(self._images))
        class_index = self._add_class(row.class_name)
        origin = self._file_index, number, self._position
        self._integers.extend((image, class_index, row.is_difficult, len(row.numbers), *origin))
        self._numbers.extend(row.numbers)
        self._scores.append(row.score)
        self._position += 1

    def add_lines(self, path: Path, parse: Callable[[list[str]], Row | None]) -> None:
        for number, line in enumerate(read_lines(path), 1):
            if fields := line.split():
                self.add_row(number, parse, fields)

    def add_files(self, parse: Callable[[list[str]], Row]) -> None:
        """Add all files, in a format whose rows are a class, perhaps a score, and numbers."""
        contents, size = [], 0
        for path in self.iterate_files():
            contents.append(read_bytes(path) + b"\n")
            size, stop = size + len(contents[-1]), self._file_index + 1
            if size < choose_size(_CHUNK_BYTES, small=100) and stop < len(self._file_list.files):
                continue
            if not self._add_chunk(contents, stop - len(contents), parse):
                for index in range(stop - len(contents), stop):
                    self._file_index, self._position = index, 0
                    self.add_lines(self._file_list.files[index][0], parse)
            contents, size = [], 0

    def _add_chunk(
        self, contents: list[bytes], first_file: int, parse: Callable[[list[str]], Row]
    ) -> bool:
        """Add several files at once, if each line is one word and numbers, and is valid."""
        content, file_ends = b"".join(contents), np.cumsum(list(map(len, contents)))
        data = np.frombuffer(content, np.uint8)
        starts, ends, rows = split_fields(data, file_ends)
        if not len(rows):
            return True
        first_fields, files, line_numbers, positions = rows.T

        def decode_fields(indices: Any) -> list[str]:
            spans = map(slice, starts[indices].tolist(), ends[indices].tolist())
            return [content[span].decode() for span in spans]

        is_number = np.ones(len(starts), bool)
        is_number[first_fields] = False
        numbers = parse_decimals(data, starts, ends, ord("."))
        others = np.flatnonzero((numbers == np.inf) & is_number)
        field_counts = np.diff(first_fields, append=len(starts))
        try:
            numbers[others] = list(map(_parse_strictly, decode_fields(others)))
            # Of such lines, `parse` tells valid from invalid by their length alone.
            for count, row in zip(*np.unique(field_counts, return_index=True), strict=True):
                example = parse(decode_fields(first_fields[row] + np.arange(count)))
                has_score = len(example.numbers) == count - 2
            name_rows, indices = factorize_cells(data, starts[first_fields], ends[first_fields])
            names = decode_fields(first_fields[name_rows])
        except (RowError, ValueError):
            return False
        if b'"' in content or any(name.split() != [name] for name in names):
            return False
        classes = list(map(self._add_class, names))
        is_number[first_fields + has_score] = False
        files = files + first_file
        lengths, flags = field_counts - 1 - has_score, np.zeros_like(files)
        columns = files, np.take(classes, indices), flags, lengths, files, line_numbers, positions
        self._integers.frombytes(np.stack(columns, axis=1, dtype=np.int32).tobytes())
        self._numbers.frombytes(numbers[is_number].tobytes())
        scores = numbers[first_fields + 1] if has_score else np.zeros(len(rows))
        self._scores.frombytes(scores.tobytes())
        return True

    def get_numbers(self) -> tuple[Array, Array]:
        """Return the concatenated numbers of all rows, and each row's length."""
        return np.frombuffer(self._numbers), np.asarray(self._integers)[3::7].astype(np.int64)

    def locate(self, row: int) -> str:
        return self._format_location(self._integers[7 * row + 4], self._integers[7 * row + 5])

    def build_annotations(self, source_format: SourceFormat, shapes: Shapes) -> Annotations:
        columns = np.array(self._integers, np.int32).reshape(-1, 7).T.copy()
        annotations = Annotations(
            image_indices=columns[0],
            class_indices=columns[1],
            shapes=shapes,
            scores=np.array(self._scores) if self._request.has_scores else None,
            is_difficult=columns[2] != 0,
            positions=columns[6],
            source=self._request.name,
            source_format=source_format,
            locate=self.locate,
            image_names=list(self._images),
            is_directory=True,
            class_names=list(self._classes),
        )
        annotations.counts["files_skipped"] = self._file_list.skipped_count
        return annotations

    def _add_class(self, name: str) -> int:
        return self._classes.setdefault(normalize_unicode(name), len(self._classes))

    def _format_location(self, file_index: int, number: int) -> str:
        return f"{self._file_list.files[file_index][0]}, {self._unit} {number}"


def parse_class_numbers(annotations: Annotations, allow_names: bool) -> None:
    """Turn class names into ids, if they are all integers."""
    names = annotations.class_names or []
    if all(map(_is_class_number, names)):
        numbers = [int(name) if name.isdecimal() else int(float(name)) for name in names]
        ids, indices = np.unique(np.array(numbers, np.int64), return_inverse=True)
        annotations.class_ids, annotations.class_names = ids.tolist(), None
        annotations.class_indices = indices.astype(np.int32)[annotations.class_indices]
        return
    for index, name in enumerate(names):
        if not _is_class_number(name) and (not allow_names or NUMBER.fullmatch(name)):
            expected = "a class name or number" if allow_names else "a class number"
            location = annotations.locate_class(index)
            raise ValueError(f"{location}: expected {expected} first; got {name[:40]!r}")


def _is_class_number(name: str) -> bool:
    """NumPy's savetxt writes class 1 as 1.0 or 1.000e+00."""
    return bool(_CLASS_NUMBER.fullmatch(name)) and float(name).is_integer()
