"""CSV files, as programs and spreadsheets write them."""

import csv
import re
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ioukit._utils.typing import Array
from ioukit.evaluation._read import csv_kernels
from ioukit.evaluation._read.files import read_bytes
from ioukit.evaluation._read.table_columns import Table, count_known_names, find_fields, parse_cell

_MAX_TITLE_LINES = 20
_MAX_HEADER_BYTES = 1 << 16
_INTEGER = re.compile(r"(0|-?[1-9]\d{0,17})([.,]0+)?|", re.ASCII)
_GROUPED_DIGITS = re.compile(r"-?[1-9]\d{0,2},\d{3}")


class CsvTable(Table):
    def __init__(self, path: Path) -> None:
        self.name, self._content = str(path), read_bytes(path) + b"\n"
        try:
            self._content.isascii() or self._content.decode()
        except UnicodeDecodeError as error:
            location = self._locate_offset(error.start)
            raise ValueError(f"{location}: expected UTF-8 text. Save as CSV UTF-8") from None
        self.names, self._delimiter, start = self._find_header()
        self.fields = find_fields(self.names, self.name)
        self._data = np.frombuffer(self._content, np.uint8)
        self._offsets, cells, is_open = csv_kernels.split_cells(
            self._data, start, ord(self._delimiter)
        )
        if is_open:
            raise ValueError(f"{self._locate_offset(self._offsets[-1])}: a quote is not closed")
        rows = np.flatnonzero(np.diff(self._offsets[cells]) > 1)
        self._first_cells, self._end_cells = cells[rows], cells[rows + 1]
        counts = self._end_cells - self._first_cells
        for row in np.flatnonzero(counts > len(self.names)).tolist() if self.fields else []:
            span = self._offsets[[self._first_cells[row] + len(self.names), self._end_cells[row]]]
            if self._content[slice(*span)].strip(f'{self._delimiter}" \r\n'.encode()):
                raise ValueError(
                    f"{self.locate(row)}: expected {len(self.names)} columns; got {counts[row]}. "
                    f"Put quotes around a value that contains {self._delimiter!r}"
                )

    def locate(self, row: int) -> str:
        return self._locate_offset(self._offsets[self._first_cells[row]])

    def get_values(self, field: str) -> list[Any]:
        """Return the items of cells such as "[1, 2, 3, 4]"."""
        return [
            re.findall(r"[^][(),\s]+", x) or None for x in self._decode(*self._find_spans(field))
        ]

    def get_numbers(self, field: str) -> Array:
        starts, ends = self._find_spans(field)
        separator = "," if self._delimiter == ";" else "."
        numbers: Array = csv_kernels.parse_decimals(self._data, starts, ends, ord(separator))
        rows = np.flatnonzero(numbers == np.inf)
        for row, text in zip(rows.tolist(), self._decode(starts[rows], ends[rows]), strict=True):
            is_ambiguous = "," in text and separator == "." and _GROUPED_DIGITS.fullmatch(text)
            try:
                numbers[row] = parse_cell(text if is_ambiguous else text.replace(",", "."))
            except ValueError:
                expected = "a number without a thousands separator" if "," in text else "a number"
                raise self.make_cell_error(row, field, expected, text) from None
        return numbers

    def _factorize(self, field: str) -> tuple[list[Any], Array]:
        starts, ends = self._find_spans(field)
        rows, indices = csv_kernels.factorize_cells(self._data, starts, ends)
        texts = self._decode(starts[rows], ends[rows])
        if all(map(_INTEGER.fullmatch, texts)):
            return [int(re.split("[.,]", x)[0]) if x else None for x in texts], indices
        return texts, indices

    def _find_header(self) -> tuple[list[Any], str, int]:
        """Return the names, the delimiter and the end of the line with the most known names."""
        candidates, end = [], 0
        for line in islice(self._content[:_MAX_HEADER_BYTES].splitlines(True), _MAX_TITLE_LINES):
            text, end = line.decode(errors="replace"), end + len(line)
            for delimiter in ",;\t|":
                (names,) = csv.reader([text], delimiter=delimiter, skipinitialspace=True)
                candidates.append((names, delimiter, end))
        return max(candidates, key=lambda candidate: count_known_names(candidate[0]))

    def _find_spans(self, field: str) -> tuple[Array, Array]:
        """Return each cell's start and end. The cells that a short row lacks are empty."""
        cells = self._first_cells + self.fields[field]
        starts = self._offsets.take(cells, mode="clip")
        ends = self._offsets.take(cells + 1, mode="clip") - 1
        return starts, np.where(cells < self._end_cells, ends, starts)

    def _decode(self, starts: Array, ends: Array) -> list[str]:
        cells = map(self._content.__getitem__, map(slice, starts.tolist(), ends.tolist()))
        texts = map(str.strip, map(bytes.decode, cells))
        return [x[1:-1].replace('""', '"').strip() if x[:1] == '"' == x[-1] else x for x in texts]

    def _locate_offset(self, offset: int) -> str:
        return f"{self.name}, line {len(self._content[: offset + 1].splitlines())}"
