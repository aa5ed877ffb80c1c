"""Validation of the array arguments of searches."""

from typing import Any

from ioukit._backends import Backend
from ioukit._geometry.formats import Format


def check_unbatched(shapes: Any, name: str, fmt: Format) -> None:
    if shapes.ndim != fmt.element_ndim + 1:
        raise ValueError(
            f"{name} must have shape (N, {fmt.element_axes}) for {fmt.name!r}; "
            f"got {tuple(shapes.shape)}"
        )


def validate_per_box(backend: Backend, x: Any, name: str, boxes: Any) -> Any:
    """Return `x` as an array with one value for each box."""
    x = backend.as_array(x, name, boxes)
    if x.ndim != 1 or x.shape[0] != boxes.shape[0]:
        raise ValueError(
            f"{name} must have shape ({boxes.shape[0]},), one for each box; got {tuple(x.shape)}"
        )
    return x
