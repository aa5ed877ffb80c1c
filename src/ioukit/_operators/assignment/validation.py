"""Validation that the assignment operators share."""

from typing import Any

from ioukit._backends import Backend
from ioukit._geometry.formats import Format, get_format
from ioukit._measure import Measure, get_formula
from ioukit.measures import iou
from ioukit.measures._keypoints import select_measure


def validate_measure(
    operation: str, shapes: Any, measure: Measure | str | None, fmt: str, default: Measure = iou
) -> tuple[Measure, Format]:
    """Return the measure and the format, if `operation` can rank pairs with them."""
    shape_format = get_format(fmt, operation, shapes)
    measure = select_measure(measure, shape_format, default)
    get_formula(measure).check_ranks(operation)
    return measure, shape_format


def validate_points(backend: Backend, points: Any, like: Any, fmt: Format) -> Any:
    """Return `points` as an array (..., P, dimensions). An empty list has no points."""
    points = backend.as_array(points, "points", like)
    if tuple(points.shape) == (0,):
        return points.reshape(0, fmt.dimensions)
    if points.ndim < 2 or points.shape[-1] != fmt.dimensions:
        raise ValueError(
            f"points must have shape (..., P, {fmt.dimensions}) for {fmt.name!r}; "
            f"got {tuple(points.shape)}"
        )
    return points


def validate_class_scores(backend: Backend, x: Any, name: str, pred: Any, count: int) -> Any:
    """Return `x` as a detached array (..., count, C) with the dtype of `pred`."""
    x = backend.as_array(x, name, pred)
    if x.ndim < 2 or x.shape[-2] != count or x.shape[-1] == 0:
        raise ValueError(
            f"{name} must have shape (..., {count}, C), with C >= 1 classes for each shape in "
            f"pred; got {tuple(x.shape)}"
        )
    return backend.cast(backend.detach(x), pred.dtype)


def validate_labels(
    backend: Backend, labels: Any, valid: Any, class_count: int, scores_name: str
) -> tuple[Any, Any]:
    """Return int64 labels that are all in range, and the mask of the targets to assign.

    A check of the values would synchronize a device, so there an invalid label marks padding.
    """
    xp, labels = backend.xp, backend.detach(labels)
    if not backend.is_float(labels):
        labels = backend.cast(labels, xp.int64)
    is_usable = valid & (labels >= 0) & (labels < class_count)
    if backend.is_float(labels):
        is_usable = is_usable & (labels == xp.floor(labels))
    if backend.is_on_host([labels]) and (is_usable != valid).any():
        invalid = xp.broadcast_to(labels, is_usable.shape)[is_usable != valid][0].item()
        raise ValueError(
            f"labels must be integers from 0 to {class_count - 1}, since {scores_name} has "
            f"{class_count} classes; got {invalid}. Mark padding with valid"
        )
    return backend.cast(xp.where(is_usable, labels, 0), xp.int64), is_usable
