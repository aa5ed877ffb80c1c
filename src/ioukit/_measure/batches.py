"""Padded batches: validate their axes and masks, and merge their batch axes into one."""

from math import prod
from typing import Any

from ioukit._backends import Backend
from ioukit._geometry.formats import Format
from ioukit._measure.validation import broadcast_shapes


def get_batch_shape(**arrays: tuple[Any, int]) -> tuple[int, ...]:
    """Return the broadcast batch shape. Each argument is an array and its non-batch axis count."""
    batch_shape: tuple[int, ...] = ()
    for x, item_ndim in arrays.values():
        merged = broadcast_shapes(batch_shape, tuple(x.shape)[:-item_ndim])
        if merged is None:
            shapes = ", ".join(f"{name} {tuple(x.shape)}" for name, (x, _) in arrays.items())
            raise ValueError(f"the batch axes must broadcast; got shapes {shapes}")
        batch_shape = merged
    return batch_shape


def get_shape_count(shapes: Any, name: str, fmt: Format) -> int:
    """Return N for an array of shape (..., N, fields)."""
    if shapes.ndim <= fmt.element_ndim:
        raise ValueError(
            f"{name} must have shape (..., N, {fmt.element_axes}) for {fmt.name!r}; "
            f"got {tuple(shapes.shape)}"
        )
    count: int = shapes.shape[-fmt.element_ndim - 1]
    return count


def validate_per_shape(
    backend: Backend, x: Any, name: str, shapes: Any, shapes_name: str, fmt: Format
) -> Any:
    """Return `x` as an array (..., M), with one value for each of the M shapes."""
    x, count = backend.as_array(x, name, shapes), get_shape_count(shapes, shapes_name, fmt)
    if x.ndim == 0 or x.shape[-1] != count:
        raise ValueError(
            f"{name} must have shape (..., {count}), with one value for each shape in "
            f"{shapes_name}; got {tuple(x.shape)}"
        )
    return x


def validate_padding_mask(
    backend: Backend, valid: Any, shapes: Any, shapes_name: str, fmt: Format
) -> Any:
    """Return `valid` as a Boolean array (..., M). None means that all shapes are valid."""
    xp = backend.xp
    if valid is None:
        count = get_shape_count(shapes, shapes_name, fmt)
        return xp.ones(count, dtype=xp.bool, device=shapes.device)
    valid = validate_per_shape(backend, valid, "valid", shapes, shapes_name, fmt)
    if valid.dtype != xp.bool and 0 not in valid.shape:  # an empty list has no dtype of its own
        raise TypeError(f"valid must be a Boolean mask; got dtype {valid.dtype}")
    return backend.cast(valid, xp.bool)


def flatten_batch(xp: Any, x: Any, batch_shape: tuple[int, ...], item_ndim: int) -> Any:
    """Return `x` broadcast to `batch_shape`, with those axes merged into one."""
    item_shape = tuple(x.shape)[-item_ndim:]
    if tuple(x.shape)[:-item_ndim] != batch_shape:
        x = xp.broadcast_to(x, batch_shape + item_shape)
    return x.reshape(prod(batch_shape), *item_shape)
