"""Loops over the bytes of text. `csv` and `numpy.loadtxt` take 4 to 8 times pandas' time."""

import numpy as np

from ioukit._backends.host import jit, jit_inline
from ioukit._utils.typing import Array

OPEN_QUOTE, EXTRA_CELL = 1, 2

_SPACE, _QUOTE, _MINUS, _POINT, _ZERO, _TAB, _CR, _LF = b' "-.0\t\r\n'
_MAX_DIGITS = 18
_POWERS_OF_TEN = np.array([float(10**exponent) for exponent in range(_MAX_DIGITS + 3)])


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


@jit
def split_cells(
    data: Array, start: int, delimiter: int, slots: Array, spans: Array, row_starts: Array
) -> tuple[int, int]:
    """Write where the cells of each line that is not empty lie. Return the row count and a status.

    Args:
        data: The bytes, which end with a line break.
        start: The offset of the first row.
        delimiter: The byte between cells.
        slots: For each column, an index into `spans`, or -1 if it is unused.
        spans: (slots, 2, rows), zeros: receives each cell's start and end.
        row_starts: Receives each row's offset, also that of the row at fault.
    """
    row = column = 0
    may_open, is_quoted, row_starts[0] = True, False, start
    for i in range(start, len(data)):
        byte = data[np.uint64(i)]
        if byte > _QUOTE and byte != delimiter:
            may_open = False
        elif byte == _QUOTE and (is_quoted or may_open):
            may_open, is_quoted = True, not is_quoted
        elif (byte == delimiter or byte in (_LF, _CR)) and not is_quoted:
            if column >= len(slots):
                for j in range(start, i):
                    if data[j] not in (_SPACE, _QUOTE):
                        return row, EXTRA_CELL
            elif slots[column] >= 0:
                spans[slots[column], 0, row], spans[slots[column], 1, row] = start, i
            column, start, may_open = column + 1, i + 1, True
            if byte != delimiter:
                row += i > row_starts[row]
                column, row_starts[row] = 0, start
        elif byte != _SPACE:
            may_open = False
    return row, OPEN_QUOTE if is_quoted else 0


@jit_inline
def _compute_product_error(a: float, b: float) -> float:
    """Return a * b minus its rounded value, exactly (Dekker, 1971)."""
    a_scaled, b_scaled = a * (2.0**27 + 1), b * (2.0**27 + 1)
    a_high, b_high = a_scaled - (a_scaled - a), b_scaled - (b_scaled - b)
    a_low, b_low = a - a_high, b - b_high
    return a_high * b_high - a * b + a_high * b_low + a_low * b_high + a_low * b_low


@jit
def parse_decimals(data: Array, starts: Array, ends: Array, separator: int) -> Array:
    """Return plain decimals as `float` rounds them, NaN for an empty cell, and otherwise inf."""
    numbers = np.empty(len(starts))
    for row in range(len(starts)):
        start, end = np.int64(starts[row]), np.int64(ends[row])
        while start < end and data[start] in (_SPACE, _QUOTE):
            start += 1
        while start < end and data[end - 1] in (_SPACE, _QUOTE):
            end -= 1
        if start == end:
            numbers[row] = np.nan
            continue
        is_negative, mantissa, point = data[start] == _MINUS, 0, -1
        start += is_negative
        is_plain = end - start < len(_POWERS_OF_TEN)
        for i in range(start, end):
            byte = np.int64(data[np.uint64(i)])
            if 0 <= byte - _ZERO <= 9 and mantissa < 10 ** (_MAX_DIGITS - 1):
                mantissa = int(10 * mantissa + byte - _ZERO)
            else:
                is_plain &= (point < 0) & ((byte == _POINT) | (byte == separator))
                point = i
        if not is_plain or end - start == (point >= 0):
            numbers[row] = np.inf
            continue
        high, divisor = np.float64(mantissa), _POWERS_OF_TEN[end - 1 - point if point >= 0 else 0]
        value = high / divisor
        if mantissa > 2**53:  # `high` was rounded, so correct the quotient by its remainder
            remainder = high - value * divisor - _compute_product_error(value, divisor)
            value += (remainder + (mantissa - np.int64(high))) / divisor
        numbers[row] = -value if is_negative else value
    return numbers


@jit
def factorize_cells(data: Array, starts: Array, ends: Array) -> tuple[Array, Array]:
    """Return the first row of each distinct cell, and each row's index among them."""
    bits = 1
    while 1 << bits < 2 * len(starts):
        bits += 1
    slots, count = np.zeros(1 << bits, np.int32), 0
    first_rows, indices = np.empty(len(starts), np.int64), np.empty(len(starts), np.int32)
    for row in range(len(starts)):
        start, length, code = starts[row], ends[row] - starts[row], np.uint64(1)
        for i in range(start, start + length):
            code = (code ^ np.uint64(data[np.uint64(i)])) * np.uint64(0x9E3779B97F4A7C15)
        slot = np.int64(code >> np.uint64(64 - bits))
        while slots[slot]:
            other = first_rows[slots[slot] - 1]
            other_start, i = starts[other], 0
            if ends[other] - other_start == length:
                while i < length and data[np.uint64(start + i)] == data[np.uint64(other_start + i)]:
                    i += 1
                if i == length:
                    break
            slot = (slot + 1) & (len(slots) - 1)
        if not slots[slot]:
            first_rows[count], slots[slot], count = row, count + 1, count + 1
        indices[row] = slots[slot] - 1
    return first_rows[:count], indices
