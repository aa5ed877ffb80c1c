"""Validation of the shapes and types of arguments. Array values are never read."""

from typing import Any

import numpy as np

from ioukit._backends import Backend
from ioukit._geometry.formats import Format
from ioukit._utils.names import make_choice_error

REDUCTIONS = ("mean", "sum", "none")
_TORCHVISION_FORMATS = {
    "XYXY": "xyxy",
    "XYWH": "xywh",
    "CXCYWH": "cxcywh",
    "CXCYWHR": "cxcywh_deg_ccw",
}


def validate_shapes(backend: Backend, x: Any, name: str, fmt: Format, like: Any = None) -> Any:
    """Return x as an array of shapes in a format."""
    x = backend.as_array(x, name, like)
    check_declared_format(x, name, fmt.name)
    return fmt.validate_layout(x, name)


def check_declared_format(x: Any, name: str, format_name: str) -> None:
    declared = getattr(x, "format", None)  # torchvision's `BoundingBoxes` have one
    if declared and (equivalent := _TORCHVISION_FORMATS.get(declared.name)) != format_name:
        hint = "Convert them to CXCYWHR, and use 'cxcywh_deg_ccw'"
        raise ValueError(
            f"{name} holds boxes in format {declared.name}, but fmt is {format_name!r}. "
            + (f"Use {equivalent!r}" if equivalent else hint)
        )


def broadcast_shapes(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...] | None:
    """Return the shape that two shapes broadcast to, or None if they do not."""
    if len(first) < len(second):
        first, second = second, first
    extra_ndim = len(first) - len(second)
    shape = list(first[:extra_ndim])
    for m, n in zip(first[extra_ndim:], second, strict=True):
        if m != n and m != 1 and n != 1:
            return None
        shape.append(n if m == 1 else m)
    return tuple(shape)


def get_paired_shape(
    a: Any, b: Any, names: str, a_element_ndim: int, b_element_ndim: int, hint: str = ""
) -> tuple[int, ...]:
    """Return the broadcast shape of two arrays, without the trailing axes of each element."""
    first, second = tuple(a.shape)[:-a_element_ndim], tuple(b.shape)[:-b_element_ndim]
    shape = first if first == second else broadcast_shapes(first, second)
    if shape is None:
        element_axes = (
            "last axis" if a_element_ndim == b_element_ndim == 1 else "vertices and coordinates"
        )
        raise ValueError(
            f"{names} must broadcast in all but their {element_axes}; "
            f"got shapes {tuple(a.shape)} and {tuple(b.shape)}{hint}"
        )
    return shape


def get_matrix_shape(a: Any, b: Any, fmt: Format) -> tuple[int, ...]:
    first, second = tuple(a.shape)[: -fmt.element_ndim], tuple(b.shape)[: -fmt.element_ndim]
    batch = broadcast_shapes(first[:-1], second[:-1])
    if batch is None or not first or not second:
        element_axes = fmt.element_axes
        raise ValueError(
            f"a and b must have shapes (..., N, {element_axes}) and (..., M, {element_axes}), with "
            f"leading axes that broadcast; got {tuple(a.shape)} and {tuple(b.shape)}"
        )
    return *batch, first[-1], second[-1]


def get_loss_shape(pred: Any, target: Any, element_ndim: int) -> tuple[int, ...]:
    if pred.ndim != target.ndim:
        element_axes = ", :" * element_ndim
        raise ValueError(
            "pred and target must have the same number of axes; "
            f"got shapes {tuple(pred.shape)} and {tuple(target.shape)}. "
            f"For all pairs, pass pred[..., :, None{element_axes}] "
            f"and target[..., None, :{element_axes}]"
        )
    return get_paired_shape(pred, target, "pred and target", element_ndim, element_ndim)


def validate_weight(backend: Backend, weight: Any, like: Any, shape: tuple[int, ...]) -> Any:
    """Return the weights in the dtype of `like`, if they broadcast to the losses' shape."""
    if backend.is_number(weight):
        return backend.make_scalar(weight, like)
    weight = backend.as_array(weight, "weight", like)
    if broadcast_shapes(tuple(weight.shape), shape) != shape:
        raise ValueError(
            f"weight must broadcast to the losses' shape {shape} without enlarging it; "
            f"got shape {tuple(weight.shape)}"
        )
    return backend.cast(weight, like.dtype)


def check_reduction(reduction: str, normalizer: Any = None) -> None:
    if not isinstance(reduction, str) or reduction not in REDUCTIONS:
        raise make_choice_error("reduction", reduction, REDUCTIONS)
    if normalizer is not None and reduction == "none":
        raise ValueError(
            "normalizer divides a sum, so reduction must be 'mean' or 'sum'; got 'none'"
        )


def validate_normalizer(backend: Backend, normalizer: Any, like: Any) -> Any:
    if backend.is_number(normalizer):
        return normalizer
    expected = "normalizer must be a number or a 0-d tensor"
    if not hasattr(normalizer, "shape"):
        raise TypeError(f"{expected}; got {type(normalizer).__name__}")
    if normalizer.shape:
        raise ValueError(f"{expected}; got shape {tuple(normalizer.shape)}")
    return backend.as_array(normalizer, "normalizer", like)


def check_output(out: Any, like: Any, shape: tuple[int, ...], dtype: Any) -> None:
    if not isinstance(like, np.ndarray):
        raise TypeError(f"out applies only to NumPy inputs; got a {type(like).__name__} as a")
    if not isinstance(out, np.ndarray) or hasattr(out, "mask"):
        raise TypeError(f"out must be a plain NumPy array; got {type(out).__name__}")
    if out.shape != shape or out.dtype != dtype or not out.flags.writeable:
        access = "writable" if out.flags.writeable else "read-only"
        raise ValueError(
            f"out must be a writable {dtype} array of shape {shape}; "
            f"got a {access} {out.dtype} array of shape {out.shape}"
        )
