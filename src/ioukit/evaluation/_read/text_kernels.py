"""Split the bytes of many text files into fields at once."""

import numpy as np

from ioukit._backends.host import jit
from ioukit._utils.typing import Array

_SPACE, _TAB, _CR, _LF = b" \t\r\n"


@jit
def split_fields(data: Array, file_ends: Array) -> tuple[Array, Array, Array]:
    """Split concatenated files, each of which ends with a line feed, at spaces and tabs.

    Returns:
        Each field's start and end, and for each line that has fields: its first field, its file,
        its number from 1, and its index among such lines of its file.
    """
    line_count = 0
    for byte in data:
        line_count += (byte == _LF) | (byte == _CR)
    starts, ends = np.empty(len(data) // 2 + 1, np.int64), np.empty(len(data) // 2 + 1, np.int64)
    rows = np.empty((line_count, 4), np.int64)
    i = field = row = 0
    for file in range(len(file_ends)):
        number, first_row, first_field = 1, row, field
        while i < file_ends[file]:
            starts[field], byte = i, data[np.uint64(i)]
            while byte > _SPACE or byte not in (_SPACE, _TAB, _CR, _LF):
                i += 1
                byte = data[np.uint64(i)]
            ends[field] = i
            field += i > starts[field]
            i += 1
            if byte == _LF or (byte == _CR and data[i] != _LF):
                if field > first_field:
                    rows[row, 0], rows[row, 1] = first_field, file
                    rows[row, 2], rows[row, 3] = number, row - first_row
                    row, first_field = row + 1, field
                number += 1
    return starts[:field], ends[:field], rows[:row]
