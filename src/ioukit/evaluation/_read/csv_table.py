"""CSV files, as programs and spreadsheets write them."""

import csv
import re
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ioukit._utils.typing import Array
from ioukit.evaluation._read import text_kernels
from ioukit.evaluation._read.files import decode_text, read_bytes
from ioukit.evaluation._read.table_columns import Table, count_known_names, find_fields, parse_cell

_MAX_TITLE_LINES = 20
_MAX_HEADER_BYTES = 1 << 16
_INTEGER = re.compile(r"(0|-?[1-9]\d{0,17})([.,]0+)?|", re.ASCII)
_GROUPED_DIGITS = re.compile(r"-?[1-9]\d{0,2},\d{3}")


class CsvTable(Table):
    def __init__(self, path: Path) -> None:
        self.name, self._content = str(path), read_bytes(path)
        if not self._content.endswith(b"\n"):
            self._content += b"\n"
        if not self._content.isascii():
            decode_text(self._content, path)
        self.names, self._delimiter, start = self._find_header()
        self.fields = find_fields(self.names, self.name)
        self._data = np.frombuffer(self._content, np.uint8)
        capacity = sum(np.count_nonzero(self._data == byte) for byte in b"\r\n") + 1
        self._slots = np.full(len(self.names), -1)
        self._slots[list(self.fields.values())] = range(len(self.fields))
        dtype = np.int32 if len(self._data) < 2**31 else np.int64
        spans = np.zeros((len(self.fields), 2, capacity), dtype)
        self._row_starts = np.empty(capacity, dtype)
        row_count, status = text_kernels.split_cells(
            self._data, start, ord(self._delimiter), self._slots, spans, self._row_starts
        )
        self._spans = spans[..., :row_count]
        if status == text_kernels.OPEN_QUOTE:
            raise ValueError(f"{self.locate(row_count)}: a quote is not closed")
        if status == text_kernels.EXTRA_CELL and self.fields:
            raise ValueError(
                f"{self.locate(row_count)}: expected {len(self.names)} columns; got more. Put "
                f"quotes around a value that contains {self._delimiter!r}"
            )

    def locate(self, row: int) -> str:
        return f"{self.name}, line {len(self._content[: self._row_starts[row] + 1].splitlines())}"

    def get_values(self, field: str) -> list[Any]:
        """Return the items of cells such as "[1, 2, 3, 4]"."""
        return [
            re.findall(r"[^][(),\s]+", x) or None for x in self._decode(*self._find_spans(field))
        ]

    def get_numbers(self, field: str) -> Array:
        starts, ends = self._find_spans(field)
        separator = "," if self._delimiter == ";" else "."
        numbers: Array = text_kernels.parse_decimals(self._data, starts, ends, ord(separator))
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
        rows, indices = text_kernels.factorize_cells(self._data, starts, ends)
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
        starts, ends = self._spans[self._slots[self.fields[field]]]
        return starts, ends

    def _decode(self, starts: Array, ends: Array) -> list[str]:
        content, spans = self._content, zip(starts.tolist(), ends.tolist(), strict=True)
        texts = [content[start:end].decode().strip() for start, end in spans]
        return [x[1:-1].replace('""', '"').strip() if x[:1] == '"' == x[-1] else x for x in texts]
