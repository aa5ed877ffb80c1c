"""Create poses from keypoints."""

import math
from functools import reduce
from itertools import batched
from typing import Any

from ioukit._backends import Backend, get_backend
from ioukit._geometry.formats import get_format
from ioukit._geometry.formats.poses import MAX_KEYPOINTS
from ioukit._graph.program import Program, Record, cache_trace, trace
from ioukit._graph.rerolling import MAX_UNROLLED_TERMS
from ioukit._graph.scalar import ONE, logical_any, maximum, minimum, where
from ioukit._measure.validation import broadcast_shapes, validate_shapes
from ioukit._utils.typing import ArrayLike, Result, Shapes

AREA_FRACTION = 0.53
"""The typical fraction of its box that a person covers, as in xtcocotools and Ultralytics."""


def make_poses(
    keypoints: Shapes[Result], *, boxes: ArrayLike | None = None, areas: Any = None
) -> Result:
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
    keypoints = backend.as_array(keypoints, "keypoints")
    shape = tuple(keypoints.shape)
    if len(shape) < 2 or shape[-1] not in (2, 3) or not 1 <= shape[-2] <= MAX_KEYPOINTS:
        raise ValueError(
            f"keypoints must have shape (..., K, 3) or (..., K, 2), with K from 1 to "
            f"{MAX_KEYPOINTS}; got {shape}. Reshape a flat list of x, y, visibility to (..., K, 3)"
        )
    keypoints, _, dtype = backend.promote_types(keypoints, keypoints)
    if boxes is not None:
        boxes = validate_shapes(backend, boxes, "boxes", get_format("xyxy"), keypoints)
        boxes = _broadcast_field(backend, boxes, "boxes", keypoints, (*shape[:-2], 4))
    if areas is not None:
        if backend.is_number(areas):
            areas = backend.make_scalar(areas, keypoints)
        areas = backend.as_array(areas, "areas", keypoints)
        areas = _broadcast_field(backend, areas, "areas", keypoints, shape[:-2])
    # In eager training, one kernel is much faster. Other calls would not repay compiling.
    is_training = backend.needs_gradient([keypoints]) and not backend.is_traced([keypoints])
    if not is_training or shape[-2] > MAX_UNROLLED_TERMS:
        return backend.cast(_concatenate_fields(backend.xp, keypoints, boxes, areas), dtype)
    program = _get_pose_program(shape[-2], shape[-1], boxes is None, areas is None)
    fields = keypoints.reshape(*shape[:-2], shape[-2] * shape[-1])
    operands = [x for x in (fields, boxes, areas) if x is not None]
    return backend.cast(backend.compute_elementwise(program, operands, (), shape[:-2]), dtype)


def _concatenate_fields(xp: Any, keypoints: Any, boxes: Any, areas: Any) -> Any:
    if keypoints.shape[-1] == 2:
        keypoints = xp.concat([keypoints, xp.ones_like(keypoints[..., :1])], axis=-1)
    is_labelled = keypoints[..., 2] > 0
    keypoints = xp.where(xp.isnan(keypoints) & ~is_labelled[..., None], 0, keypoints)
    if boxes is None:
        is_included = is_labelled | ~is_labelled.any(-1)[..., None]
        bounds = [
            reduce_axis(xp.where(is_included, keypoints[..., axis], identity), -1)
            for reduce_axis, identity in ((xp.amin, math.inf), (xp.amax, -math.inf))
            for axis in range(2)
        ]
        boxes = xp.stack(bounds, -1)
    if areas is None:
        sides = (boxes[..., 2:] - boxes[..., :2]).clip(0)
        areas = AREA_FRACTION * (sides[..., 0] * sides[..., 1])
    fields = keypoints.reshape(*keypoints.shape[:-2], 3 * keypoints.shape[-2])
    return xp.concat([boxes, areas[..., None], fields], axis=-1)


@cache_trace
def _get_pose_program(count: int, width: int, derives_box: bool, derives_area: bool) -> Program:
    """`_concatenate_fields` as a program of the flattened keypoints, and the given box and area."""

    def compute_pose(inputs: list[Record], _: Record) -> list[Record]:
        keypoints = [[*x, ONE][:3] for x in batched(inputs[0], width)]
        keypoints = [[where((x == x) | (p[2] > 0), x, 0) for x in p] for p in keypoints]
        has_no_label = ~logical_any(p[2] > 0 for p in keypoints)
        bounds = [
            reduce(select, [where((p[2] > 0) | has_no_label, p[axis], identity) for p in keypoints])
            for select, identity in ((minimum, math.inf), (maximum, -math.inf))
            for axis in range(2)
        ]
        box = bounds if derives_box else inputs[1]
        sides = [where(x < 0, 0, x) for x in (box[2] - box[0], box[3] - box[1])]
        area = AREA_FRACTION * (sides[0] * sides[1]) if derives_area else inputs[-1][0]
        return [[*box, area, *(x for p in keypoints for x in p)]]

    return trace(compute_pose, [count * width] + [4] * (not derives_box) + [1] * (not derives_area))


def _broadcast_field(backend: Backend, x: Any, name: str, like: Any, shape: tuple[int, ...]) -> Any:
    if broadcast_shapes(tuple(x.shape), shape) != shape:
        raise ValueError(
            f"{name} must broadcast to {shape}, for keypoints of shape {tuple(like.shape)}; "
            f"got shape {tuple(x.shape)}"
        )
    return backend.xp.broadcast_to(backend.cast(x, like.dtype), shape)
