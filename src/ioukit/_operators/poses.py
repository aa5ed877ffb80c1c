"""Create poses from keypoints."""

import math
from typing import Any, overload

from ioukit._backends import Backend, get_backend
from ioukit._geometry.formats import get_format
from ioukit._geometry.formats.poses import MAX_KEYPOINTS
from ioukit._measure.validation import broadcast_shapes, validate_shapes
from ioukit._utils.typing import Array, ArrayLike, Tensor, TensorLike

AREA_FRACTION = 0.53
"""The typical fraction of its box that a person covers, as in xtcocotools and Ultralytics."""


@overload
def make_poses(
    keypoints: TensorLike, *, boxes: TensorLike | None = ..., areas: TensorLike | float | None = ...
) -> Tensor: ...
@overload
def make_poses(
    keypoints: ArrayLike, *, boxes: ArrayLike | None = ..., areas: ArrayLike | None = ...
) -> Array: ...
def make_poses(keypoints: Any, *, boxes: Any = None, areas: Any = None) -> Any:
    """Combine keypoints with their objects' boxes and areas, for `fmt="pose"`. Differentiable.

    Args:
        keypoints: (..., K, 3) as x, y and visibility, or (..., K, 2) if all are visible. A keypoint
            is labelled if its visibility is above 0. NaN in any other becomes 0.
        boxes: xyxy boxes, (..., 4). The default is the bounds of the labelled keypoints, or of all
            if none is labelled.
        areas: The objects' areas, (...). The default is 0.53 times the box's area.

    Returns:
        The poses, (..., 5 + 3K): x1, y1, x2, y2, the area, and then each keypoint's three fields.

    >>> ik.make_poses([[0, 0], [10, 20]]).round(2).tolist()
    [0.0, 0.0, 10.0, 20.0, 106.0, 0.0, 0.0, 1.0, 10.0, 20.0, 1.0]
    """
    backend = get_backend(keypoints)
    xp, keypoints = backend.xp, backend.as_array(keypoints, "keypoints")
    shape = tuple(keypoints.shape)
    if len(shape) < 2 or shape[-1] not in (2, 3) or not 1 <= shape[-2] <= MAX_KEYPOINTS:
        raise ValueError(
            f"keypoints must have shape (..., K, 3) or (..., K, 2), with K from 1 to "
            f"{MAX_KEYPOINTS}; got {shape}. Reshape a flat list of x, y, visibility to (..., K, 3)"
        )
    keypoints, _, dtype = backend.promote_types(keypoints, keypoints)
    if shape[-1] == 2:
        keypoints = xp.concat([keypoints, xp.ones_like(keypoints[..., :1])], axis=-1)
    else:
        keypoints = xp.where(xp.isnan(keypoints) & ~(keypoints[..., 2:] > 0), 0, keypoints)
    if boxes is None:
        boxes = _compute_bounds(xp, keypoints)
    else:
        boxes = validate_shapes(backend, boxes, "boxes", get_format("xyxy"), keypoints)
        boxes = _broadcast_field(backend, boxes, "boxes", keypoints, (*shape[:-2], 4))
    if areas is None:
        sides = (boxes[..., 2:] - boxes[..., :2]).clip(0)
        areas = AREA_FRACTION * (sides[..., 0] * sides[..., 1])
    else:
        if backend.is_number(areas):
            areas = backend.make_scalar(areas, keypoints)
        areas = backend.as_array(areas, "areas", keypoints)
        areas = _broadcast_field(backend, areas, "areas", keypoints, shape[:-2])
    fields = keypoints.reshape(*shape[:-2], 3 * shape[-2])
    return backend.cast(xp.concat([boxes, areas[..., None], fields], axis=-1), dtype)


def _compute_bounds(xp: Any, keypoints: Any) -> Any:
    points, is_labelled = keypoints[..., :2], keypoints[..., 2:] > 0
    is_included = is_labelled | ~is_labelled.any(-2)[..., None]
    start = xp.amin(xp.where(is_included, points, math.inf), -2)
    return xp.concat([start, xp.amax(xp.where(is_included, points, -math.inf), -2)], axis=-1)


def _broadcast_field(backend: Backend, x: Any, name: str, like: Any, shape: tuple[int, ...]) -> Any:
    if broadcast_shapes(tuple(x.shape), shape) != shape:
        raise ValueError(
            f"{name} must broadcast to {shape}, for keypoints of shape {tuple(like.shape)}; "
            f"got shape {tuple(x.shape)}"
        )
    return backend.xp.broadcast_to(backend.cast(x, like.dtype), shape)
