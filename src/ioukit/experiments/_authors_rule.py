"""The update rule of the DIoU authors' program (github.com/Zzh-tju/DIoU).

It is not the gradient of their losses, and is used only to reproduce their figures. The numbered
comments mark its deviations from the gradient, as listed in docs/choosing-a-loss.md.
"""

import math
from typing import NamedTuple

from ioukit._graph.program import Record
from ioukit._graph.scalar import Scalar, atan2_nonnegative, maximum, minimum, ratio, sign, where

SUPPORTED_LOSSES = ("iou", "giou", "diou", "ciou")


class _AxisTerms(NamedTuple):
    """A box and its target, projected onto one axis."""

    side: Scalar
    centre_offset: Scalar
    overlap: Scalar
    """Negative if the intervals are disjoint."""
    enclosure: Scalar
    is_inside: tuple[Scalar, Scalar]
    """For the box's start and end: 1 if it is on the inner side of the target's, and else 0."""
    is_outside: tuple[Scalar, Scalar]


def _compute_axis_terms(
    centre: Scalar, side: Scalar, target_centre: Scalar, target_side: Scalar
) -> _AxisTerms:
    # Not an Interval, which would collapse the negative sides that this rule permits.
    start, end = centre - 0.5 * side, centre + 0.5 * side
    target_start, target_end = target_centre - 0.5 * target_side, target_centre + 0.5 * target_side
    return _AxisTerms(
        side,
        centre - target_centre,
        minimum(end, target_end) - maximum(start, target_start),
        maximum(end, target_end) - minimum(start, target_start),
        (where(start > target_start, 1, 0), where(end < target_end, 1, 0)),
        (where(start < target_start, 1, 0), where(end > target_end, 1, 0)),
    )


def compute_update(loss_name: str, box: Record, target: Record) -> tuple[Record, Scalar]:
    """The update direction of a `cxcywh` box, and the IoU as the rule defines it."""
    x, y = (_compute_axis_terms(*box[i::2], *target[i::2]) for i in (0, 1))
    is_overlapping = (x.overlap > 0) & (y.overlap > 0)
    intersection = x.overlap * y.overlap  # 1: nonzero for disjoint boxes
    union = x.side * y.side + target[2] * target[3] - intersection
    enclosure = x.enclosure * y.enclosure
    squared_diagonal = x.enclosure * x.enclosure + y.enclosure * y.enclosure
    squared_distance = x.centre_offset * x.centre_offset + y.centre_offset * y.centre_offset
    diagonal_factor = ratio(2 * squared_distance, squared_diagonal * squared_diagonal)

    def compute_axis_update(axis: _AxisTerms, other: _AxisTerms) -> tuple[Scalar, Scalar]:
        """The components for the centre and the side on one axis."""
        (start_in, end_in), (start_out, end_out) = axis.is_inside, axis.is_outside
        # 2: for the side, these three are twice the derivatives.
        d_intersection = other.overlap * (end_in - start_in), other.overlap * (end_in + start_in)
        d_union = -d_intersection[0], 2 * other.side - d_intersection[1]
        d_enclosure = [other.enclosure * d for d in (end_out - start_out, end_out + start_out)]
        centre, side = (
            where(is_overlapping, ratio(union * di - intersection * du, union * union), 0)
            for di, du in zip(d_intersection, d_union, strict=True)
        )
        if loss_name == "giou":
            centre += ratio(enclosure * d_union[0] - union * d_enclosure[0], enclosure * enclosure)
            side += ratio(enclosure * d_union[1] - union * d_enclosure[1], enclosure * enclosure)
        elif loss_name in ("diou", "ciou"):
            # 3: the last term should be added. 4: neither component should use `other.enclosure`.
            centre -= ratio(2 * axis.centre_offset, squared_diagonal)
            centre -= diagonal_factor * (axis.enclosure + other.enclosure) * (end_out - start_out)
            d_length = 0.5 * (start_out + end_out)
            flipped = where(d_length == 1, -1, d_length)  # 5: the sign should not change
            side += diagonal_factor * (axis.enclosure * flipped + other.enclosure * d_length)
        return centre, side

    (dx, dw), (dy, dh) = compute_axis_update(x, y), compute_axis_update(y, x)
    iou = where(is_overlapping, ratio(intersection, union), 0)
    if loss_name == "ciou":
        angle = _compute_aspect_angle(*target[2:]) - _compute_aspect_angle(*box[2:])
        v = 4 / math.pi**2 * angle * angle
        # 6: the factor 1 / (w² + h²) is missing.
        aspect_factor = 8 / math.pi**2 * angle * ratio(v, 1 - iou + v + 1e-7)
        dw, dh = dw + aspect_factor * y.side, dh - aspect_factor * x.side
    return [dx, dy, dw, dh], iou


def _compute_aspect_angle(width: Scalar, height: Scalar) -> Scalar:
    """atan(width / height), for sides of either sign."""
    return sign(width * height) * atan2_nonnegative(abs(width), abs(height))
