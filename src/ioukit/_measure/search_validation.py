"""Validation of the array arguments of searches."""

from typing import Any, Literal

import numpy as np

from ioukit._backends import Backend, get_backend
from ioukit._backends.pairwise import PairSource
from ioukit._geometry.formats import Format
from ioukit._measure import validation
from ioukit._measure.masks import pair_masks

type LeadingAxes = Literal["N", "B, N", "..., N"]


def prepare_source(
    a: Any, b: Any, names: tuple[str, str], fmt: Format, axes: LeadingAxes, like: Any = None
) -> PairSource:
    """Validate two arguments, which may be one object. `like` is as for `pair_masks`."""
    if fmt.is_mask:
        from ioukit._backends.masks import MaskSource  # imports Numba, which is slow

        source: PairSource = MaskSource(pair_masks(a, b, names, fmt, like))
    else:
        backend = get_backend(a)
        first = validation.validate_shapes(backend, a, names[0], fmt)
        second = first if b is a else validation.validate_shapes(backend, b, names[1], fmt, first)
        source = PairSource(backend, first, second)
    check_leading_axes(source.a, a, names[0], fmt, axes)
    if b is not a:
        check_leading_axes(source.b, b, names[1], fmt, axes)
    return source


def check_leading_axes(
    elements: Any, argument: Any, name: str, fmt: Format, axes: LeadingAxes = "N"
) -> None:
    """Raise unless `elements`, the validated form of `argument`, has these axes."""
    ndim = elements.ndim - fmt.element_ndim
    if not (ndim >= 1 if axes == "..., N" else ndim == (1 if axes == "N" else 2)):
        expected = f"({axes}) dicts" if fmt.is_run_length else f"({axes}, {fmt.element_axes})"
        hint = ". For one image, pass boxes[None] and scores[None]" if axes == "B, N" else ""
        raise ValueError(
            f"{name} must have shape {expected} for {fmt.name!r}; "
            f"got {tuple(np.shape(argument))}{hint}"
        )


def validate_per_box(backend: Backend, x: Any, name: str, boxes: Any) -> Any:
    """Return `x` as an array with one value for each box."""
    x = backend.as_array(x, name, boxes)
    if x.ndim != 1 or x.shape[0] != boxes.shape[0]:
        raise ValueError(
            f"{name} must have shape ({boxes.shape[0]},), one for each box; got {tuple(x.shape)}"
        )
    return x
