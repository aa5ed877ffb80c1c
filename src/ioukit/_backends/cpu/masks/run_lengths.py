"""COCO's compressed run lengths: decoding, encoding and intersection.

Runs are column-major and alternate, starting with background. From the fourth on, a count is stored
as its difference from the count two before. Each number is a little-endian two's complement varint
with 5 bits in a character. The character is 48 plus those bits, plus 32 if another one follows.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ioukit._backends.cpu.masks.tasks import run_ranges, split_by_cost, split_evenly
from ioukit._backends.cpu.numba_internals import jit, jit_inline
from ioukit._utils.typing import Array

MAX_PIXELS = 2**31 - 1
"""For one mask. Positions are int32."""
INDEX_SHIFT = 32
"""A boundary's key is (mask index << INDEX_SHIFT) + its column-major position."""
_POSITION_MASK = (1 << INDEX_SHIFT) - 1

type Locator = Callable[[int], str]
"""Returns the name of a record, for an error message."""

_MAX_VARINT_LENGTH = 7
_BYTES_PER_TASK = 1 << 19
_INTERVALS_PER_TASK = 1 << 18
_MALFORMED, _NEGATIVE_RUN, _WRONG_TOTAL = -1, -2, -3
_INVALID_NUMBER = -(1 << 62)
_NO_INTERVALS = np.empty((0, 2), np.int32)
# The columns of a summary, after x1, y1, x2 and y2.
_AREA, _FIRST_INTERVAL, _END_INTERVAL = 4, 5, 6


class IntervalMasks(NamedTuple):
    """N decoded masks."""

    intervals: Array
    """(R, 2) int32: the start and end of each foreground run."""
    summaries: Array
    """(N, 7) int64: each mask's box, its area and its range of `intervals`."""

    @property
    def areas(self) -> Array:
        return self.summaries[:, _AREA].astype(np.float64)

    def intersect(self, other: "IntervalMasks", rows: Array, columns: Array) -> Array:
        """Count the common pixels of each self[rows[k]] and other[columns[k]]."""
        counts = np.empty(len(rows))

        def run_task(part: slice) -> None:
            _intersect_intervals(*self, *other, rows[part], columns[part], counts[part])

        cost = sum(len(x.intervals) // max(len(x.summaries), 1) for x in (self, other))
        run_ranges(run_task, split_evenly(len(rows), cost, _INTERVALS_PER_TASK))
        return counts

    def render(self, height: int, width: int) -> Array:
        """Return (N, height, width) bitmaps, for masks that all have that size."""
        masks = np.zeros((len(self.summaries), height, width), bool)

        def run_task(part: slice) -> None:
            _fill_intervals(self.intervals, self.summaries[part], masks[part])

        run_ranges(run_task, split_evenly(len(masks), height * width, 16 * _BYTES_PER_TASK))
        return masks


class CompressedMasks(NamedTuple):
    """N strings in one buffer, which subsets share."""

    data: Array
    """(B,) uint8."""
    spans: Array
    """(N, 2) int64: each string's range of `data`."""
    sizes: Array
    """(N, 2) int64: the height and width, whose product is at most `MAX_PIXELS`."""

    def take(self, rows: Array) -> "CompressedMasks":
        return CompressedMasks(self.data, self.spans.take(rows, 0), self.sizes.take(rows, 0))

    def intersect(self, other: "CompressedMasks", rows: Array, columns: Array) -> Array:
        """As `IntervalMasks.intersect`, for validated strings that are each in few pairs."""
        counts = np.empty(len(rows))
        a, b = ((x._view_data(), x.spans, x.sizes) for x in (self, other))
        cost = len(self.data) // max(len(self.spans), 1) + len(other.data) // max(
            len(other.spans), 1
        )
        for part in split_evenly(len(rows), cost, 16 * _BYTES_PER_TASK):
            _intersect_strings(a, b, rows[part], columns[part], counts[part])
        return counts

    def summarize(self, locate: Locator = str) -> tuple[Array, Array]:
        """Validate the strings, and return (N, 4) "xyxy" boxes and (N,) areas as float64."""
        table = self._run_decoder(locate, stores_intervals=False).summaries
        return table[:, :_AREA].astype(np.float64), table[:, _AREA].astype(np.float64)

    def decode(self, locate: Locator = str) -> IntervalMasks:
        """Validate and decode the strings. The result takes 4 bytes for each character."""
        return self._run_decoder(locate, stores_intervals=True)

    def _view_data(self) -> Array:
        """Return `data` as read-only, so that one specialization serves every buffer."""
        data = self.data.view()
        data.flags.writeable = False
        return data

    def _run_decoder(self, locate: Locator, stores_intervals: bool) -> IntervalMasks:
        lengths, intervals = self.spans[:, 1] - self.spans[:, 0], _NO_INTERVALS
        summaries = np.zeros((len(lengths), 7), np.int64)
        if stores_intervals:
            # An interval takes two counts, and a count at least one character.
            offsets = np.cumulative_sum(lengths >> 1, include_initial=True)
            summaries[:, _FIRST_INTERVAL] = offsets[:-1]
            intervals = np.empty((offsets[-1], 2), np.int32)
        data = self._view_data()

        def run_task(part: slice) -> None:
            _decode_strings(data, self.spans[part], self.sizes[part], intervals, summaries[part])

        run_ranges(run_task, split_by_cost(lengths, _BYTES_PER_TASK))
        if summaries[:, _AREA].min(initial=0) < 0:
            index = int((summaries[:, _AREA] < 0).argmax())
            raise ValueError(f"{locate(index)}: {self._describe_error(index, summaries[index])}")
        return IntervalMasks(intervals, summaries)

    def _describe_error(self, index: int, summary: Array) -> str:
        if summary[_AREA] == _WRONG_TOTAL:
            return describe_wrong_total(int(summary[0]), *self.sizes[index].tolist())
        start, stop = self.spans[index]
        excerpt = self.data[start : min(stop, start + 40)].tobytes().decode(errors="replace")
        problem = (
            "a negative run length" if summary[_AREA] == _NEGATIVE_RUN else "an invalid number"
        )
        return (
            f"`counts` must be a compressed COCO string; got {problem} at character "
            f"{summary[0] - start} of {excerpt!r}{'...' if stop > start + 40 else ''}"
        )


def describe_wrong_total(total: int, height: int, width: int) -> str:
    return (
        f"the run lengths must add up to {height} x {width} = {height * width}; "
        f"got {'at least ' if total > height * width else ''}{total}"
    )


def encode_boundaries(keys: Array, pixel_counts: Array) -> list[str]:
    """Return each mask's string, given the sorted keys of the positions where its value changes."""
    data = np.empty(_MAX_VARINT_LENGTH * (len(keys) + len(pixel_counts)), np.uint8)
    offsets = np.zeros(len(pixel_counts) + 1, np.int64)
    _encode_strings(keys, pixel_counts, data, offsets)
    text = data[: offsets[-1]].tobytes().decode()
    return [text[start:stop] for start, stop in pairwise(offsets.tolist())]


@jit_inline
def _read_varint(data: Array, cursor: int, stop: int) -> tuple[int, int]:
    """Return the number at cursor < stop, and the next cursor. It may be `_INVALID_NUMBER`."""
    digit = np.int64(data[np.uintp(cursor)]) - 48
    if 0 <= digit < 32:
        return int((digit ^ 16) - 16), cursor + 1
    value = 0
    for k in range(min(stop - cursor, _MAX_VARINT_LENGTH)):
        digit = np.int64(data[np.uintp(cursor + k)]) - 48
        if not 0 <= digit < 64:
            break
        if digit < 32:
            return int(value + (((digit ^ 16) - 16) << 5 * k)), cursor + k + 1
        value += int(digit & 31) << 5 * k
    return _INVALID_NUMBER, cursor


@jit
def _decode_strings(
    data: Array, spans: Array, sizes: Array, intervals: Array, summaries: Array
) -> None:
    """Fill the summaries, which start as zeros, and `intervals` unless it is empty.

    An invalid string gets an error code as its area, and its total or cursor in column 0.
    """
    for i in range(len(spans)):
        cursor, stop, height = spans[i, 0], spans[i, 1], sizes[i, 0]
        pixel_count, slot = height * sizes[i, 1], summaries[i, _FIRST_INTERVAL]
        position = gap = length = column_start = area = bottom = first = last = 0
        top, gap_factor = height, 0
        while cursor < stop and position <= pixel_count:
            difference, next_cursor = _read_varint(data, cursor, stop)
            gap += difference
            if gap < 0:
                break
            position, cursor = position + gap, next_cursor
            gap, gap_factor = gap * gap_factor, 1  # the third count is not a difference
            if cursor == stop:
                break
            difference, next_cursor = _read_varint(data, cursor, stop)
            length += difference
            if length < 0:
                break
            start, position, cursor = position, position + length, next_cursor
            if length == 0 or position > pixel_count:
                continue
            column_start += height if start - column_start >= height else 0
            if start - column_start >= height:
                column_start = start - start % height
            top, bottom = min(top, start - column_start), max(bottom, position - column_start)
            first, last = first if area else start, position
            area += length
            if len(intervals):
                intervals[np.uintp(slot), 0], intervals[np.uintp(slot), 1] = start, position
                slot += 1
        error = 0
        if min(gap, length) < 0:
            error = _MALFORMED if min(gap, length) < _INVALID_NUMBER // 2 else _NEGATIVE_RUN
        if error or position != pixel_count:
            summaries[i, 0] = cursor if error else position
            summaries[i, _AREA] = error if error else _WRONG_TOTAL
            continue
        summaries[i, _AREA], summaries[i, _END_INTERVAL] = area, slot
        if area:
            # A run that continues in the next column covers the first and the last row.
            summaries[i, 0], summaries[i, 1] = first // height, 0 if bottom > height else top
            summaries[i, 2], summaries[i, 3] = (last - 1) // height + 1, min(bottom, height)


@jit
def _encode_strings(keys: Array, pixel_counts: Array, data: Array, offsets: Array) -> None:
    key_index = cursor = 0
    for i in range(len(pixel_counts)):
        position = run_index = previous = second_previous = 0
        while True:
            end = pixel_counts[i]
            if key_index < len(keys) and keys[np.uintp(key_index)] >> INDEX_SHIFT == i:
                end = keys[np.uintp(key_index)] & _POSITION_MASK
                key_index += 1
            elif position == end and run_index:
                break
            length = end - position
            value = length - second_previous if run_index > 2 else length
            while not -16 <= value < 16:
                data[np.uintp(cursor)] = 48 + 32 + (value & 31)
                cursor, value = cursor + 1, value >> 5
            data[np.uintp(cursor)] = 48 + (value & 31)
            cursor, position = cursor + 1, end
            previous, second_previous, run_index = length, previous, run_index + 1
        offsets[i + 1] = cursor


@jit_inline
def _find_first_ending_after(intervals: Array, low: int, high: int, position: int) -> int:
    while low < high:
        middle = (low + high) >> 1
        is_before = intervals[np.uintp(middle), 1] <= position
        low, high = middle + 1 if is_before else low, high if is_before else middle
    return low


@jit_inline
def _merge_step(a: Array, i: int, b: Array, j: int) -> tuple[int, int, int]:
    """Return the overlap of two intervals, and the next indices."""
    a_end, b_end = a[np.uintp(i), 1], b[np.uintp(j), 1]
    overlap = min(a_end, b_end) - max(a[np.uintp(i), 0], b[np.uintp(j), 0])
    return max(overlap, 0), i + (a_end <= b_end), j + (b_end <= a_end)


@jit_inline
def _count_common(a: Array, i: int, a_stop: int, b: Array, j: int, b_stop: int) -> int:
    """Intersect a[i:a_stop] with b[j:b_stop], neither of which is empty."""
    i = _find_first_ending_after(a, i, a_stop, b[j, 0])
    a_stop = min(_find_first_ending_after(a, i, a_stop, b[b_stop - 1, 1]) + 1, a_stop)
    if i == a_stop:
        return 0
    # Each step waits for the loads of the one before, so merge two halves of `a` at once.
    middle = (i + a_stop) >> 1
    j = _find_first_ending_after(b, j, b_stop, a[i, 0])
    upper_i, upper_j, count = middle, _find_first_ending_after(b, j, b_stop, a[middle, 0]), 0
    while i < middle and upper_i < a_stop and max(j, upper_j) < b_stop:
        lower_overlap, i, j = _merge_step(a, i, b, j)
        upper_overlap, upper_i, upper_j = _merge_step(a, upper_i, b, upper_j)
        count += lower_overlap + upper_overlap
    while i < middle and j < b_stop:
        lower_overlap, i, j = _merge_step(a, i, b, j)
        count += lower_overlap
    while upper_i < a_stop and upper_j < b_stop:
        upper_overlap, upper_i, upper_j = _merge_step(a, upper_i, b, upper_j)
        count += upper_overlap
    return count


@jit
def _intersect_intervals(
    a: Array,
    a_summaries: Array,
    b: Array,
    b_summaries: Array,
    rows: Array,
    columns: Array,
    counts: Array,
) -> None:
    for pair in range(len(rows)):
        row, column = np.uintp(rows[pair]), np.uintp(columns[pair])
        counts[pair] = 0
        # An empty mask's box is all zeros, so it fails this test.
        if (
            (a_summaries[row, 0] < b_summaries[column, 2])
            & (b_summaries[column, 0] < a_summaries[row, 2])
            & (a_summaries[row, 1] < b_summaries[column, 3])
            & (b_summaries[column, 1] < a_summaries[row, 3])
        ):
            i, a_stop = a_summaries[row, _FIRST_INTERVAL], a_summaries[row, _END_INTERVAL]
            j, b_stop = b_summaries[column, _FIRST_INTERVAL], b_summaries[column, _END_INTERVAL]
            counts[pair] = _count_common(a, i, a_stop, b, j, b_stop)


@jit
def _intersect_strings(
    a: tuple[Array, Array, Array],
    b: tuple[Array, Array, Array],
    rows: Array,
    columns: Array,
    counts: Array,
) -> None:
    """Decode each pair into scratch arrays, which stay in the CPU cache."""
    (a_data, a_spans, a_sizes), (b_data, b_spans, b_sizes) = a, b
    max_length = 0
    for pair in range(len(rows)):
        i, j = rows[pair], columns[pair]
        max_length = max(max_length, a_spans[i, 1] - a_spans[i, 0], b_spans[j, 1] - b_spans[j, 0])
    runs, summaries = np.empty((2, max_length // 2, 2), np.int32), np.empty((2, 1, 7), np.int64)
    origin = np.empty(1, np.int64)
    origin[0] = 0
    for pair in range(len(rows)):
        i, j = rows[pair], columns[pair]
        for k in range(7):
            summaries[0, 0, k] = summaries[1, 0, k] = 0
        _decode_strings(a_data, a_spans[i : i + 1], a_sizes[i : i + 1], runs[0], summaries[0])
        _decode_strings(b_data, b_spans[j : j + 1], b_sizes[j : j + 1], runs[1], summaries[1])
        _intersect_intervals(
            runs[0], summaries[0], runs[1], summaries[1], origin, origin, counts[pair:]
        )


@jit
def _fill_intervals(intervals: Array, summaries: Array, masks: Array) -> None:
    height = masks.shape[1]
    for i in range(len(masks)):
        for k in range(summaries[i, _FIRST_INTERVAL], summaries[i, _END_INTERVAL]):
            x, y = intervals[k, 0] // height, intervals[k, 0] % height
            for _ in range(intervals[k, 1] - intervals[k, 0]):
                masks[i, y, x] = True
                x, y = (x, y + 1) if y + 1 < height else (x + 1, 0)
