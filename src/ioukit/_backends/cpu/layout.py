"""View arrays that broadcast together with the four axes that kernels take, without copying."""

from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import Any

from ioukit._utils.typing import Array


def make_kernel_views(
    arrays: Sequence[Array], field_counts: Sequence[int], shape: tuple[int, ...]
) -> Iterable[tuple[Array, ...]]:
    """Return sets of views of shape (batch, rows, columns, fields) that together cover `shape`."""
    if len(shape) <= 1:
        return [tuple([x.reshape(1, 1, -1, field_counts[i]) for i, x in enumerate(arrays)])]
    padded = []
    for x, field_count in zip(arrays, field_counts, strict=True):
        leading = x.shape if field_count == 1 else x.shape[:-1]
        padded.append(x.reshape((1,) * (len(shape) - len(leading)) + leading + (field_count,)))
    groups = find_mergeable_axes(padded, shape)
    ones = [1] * (3 - len(groups))
    return _iterate_extra_axes(
        [x.reshape([*ones, *[prod(x.shape[axes]) for axes in groups], x.shape[-1]]) for x in padded]
    )


def find_mergeable_axes(arrays: Sequence[Any], shape: tuple[int, ...]) -> list[slice]:
    """Return groups of adjacent axes that each array traverses with one stride, or broadcasts."""
    groups: list[slice] = []
    outer_strides: list[int | None] = []
    for axis, length in enumerate(shape):
        if length == 1:
            continue
        strides = [x.strides[axis] if x.shape[axis] > 1 else None for x in arrays]
        if outer_strides == [stride and stride * length for stride in strides]:
            groups[-1] = slice(groups[-1].start, axis + 1)
        else:
            groups.append(slice(axis, axis + 1))
        outer_strides = strides
    return groups


def _iterate_extra_axes(arrays: Sequence[Array]) -> Iterator[tuple[Array, ...]]:
    """Iterate over the shortest outer axes in Python, until three loop axes remain."""
    if arrays[0].ndim == 4:
        yield tuple(arrays)
        return
    lengths = get_loop_lengths(arrays)[:-2]
    axis = lengths.index(min(lengths))
    for i in range(lengths[axis]):
        yield from _iterate_extra_axes(
            [slice_axis(x, axis, i, i + 1).squeeze(axis) for x in arrays]
        )


def get_loop_lengths(arrays: Sequence[Array]) -> list[int]:
    """Return the broadcast lengths of all axes but the last."""
    return list(map(max, zip(*[x.shape[:-1] for x in arrays], strict=True)))


def slice_axis(x: Any, axis: int, start: int, stop: int) -> Any:
    """Return a range of an axis, or the whole array if it broadcasts along that axis."""
    return x if x.shape[axis] == 1 else x[(slice(None),) * axis + (slice(start, stop),)]
