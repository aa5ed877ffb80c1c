"""IoU, the other overlap ratios, GIoU, DIoU and CIoU."""

import math

from ioukit._graph.scalar import atan2_nonnegative
from ioukit._measure import measure
from ioukit.parts import (
    Scalar,
    Shape,
    Value,
    centre_distance_squared,
    enclosure,
    intersection,
    is_zero,
    minimum,
    never_below,
    power,
    ratio,
    stop_gradient,
    union,
    where,
)


@measure(low=0, disjoint_max=0, at_most_iou=True)
def iou(a: Shape, b: Shape) -> Scalar:
    """Intersection over union.

        IoU = I / U

    Other implementations: many libraries add an epsilon to U, and the VOC tools add 1 to each side.

    >>> ik.iou([0, 0, 2, 2], [1, 0, 5, 2])
    np.float64(0.2)
    """
    return ratio(intersection(a, b), union(a, b))


@measure(low=0, disjoint_max=0)
def ios(a: Shape, b: Shape) -> Scalar:
    """Intersection over the smaller shape: 1 when either contains the other.

        IoS = I / min(size of a, size of b)

    >>> ik.ios([0, 0, 8, 5], [2, 1, 4, 4])
    np.float64(1.0)
    """
    return ratio(intersection(a, b), minimum(a.size, b.size))


@measure(low=0, disjoint_max=0)
def iof(a: Shape, b: Shape) -> Scalar:
    """Intersection over the first shape: the fraction of a that b covers.

        IoF = I / size of a

    >>> ik.iof([0, 0, 8, 5], [2, 1, 4, 4])
    np.float64(0.15)
    """
    return ratio(intersection(a, b), a.size)


@measure(low=0, disjoint_max=0)
def dice(a: Shape, b: Shape) -> Scalar:
    """The Dice coefficient: intersection over the mean size. It ranks pairs as IoU does.

        Dice = 2 I / (size of a + size of b) = 2 IoU / (1 + IoU)

    >>> ik.dice([0, 0, 2, 2], [1, 0, 4, 2])
    np.float64(0.4)
    """
    return ratio(intersection(a, b), 0.5 * a.size + 0.5 * b.size)


@measure(low=-1, disjoint_max=0, at_most_iou=True)
def giou(a: Shape, b: Shape) -> Scalar:
    """Generalized IoU: IoU minus the fraction of the enclosure that neither shape covers.

        GIoU = IoU - (C - U) / C

    For concave polygons, U in the penalty is the area of the union of the two polygons' own convex
    hulls, so that every polygon scores 1 with itself.

    Source: the authors' code has the enclosing box as C. For rotated boxes and polygons, C is the
    area of the convex hull.

    References:
        Generalized IoU, arXiv:1902.09630.

    >>> ik.giou([0, 0, 1, 1], [1, 1, 2, 2])
    np.float64(-0.5)
    """
    return iou(a, b) - enclosure_penalty(a, b)


@measure(low=-1, disjoint_max=0, limits="beta > 0", inline=["beta"], at_most_iou=True)
def diou(a: Shape, b: Shape, *, beta: Value = 1.0) -> Scalar:
    """Distance-IoU: IoU minus the squared centre distance over the enclosure's squared diameter.

        DIoU = IoU - (d² / c²)^beta

    Args:
        beta: The penalty's exponent. The authors use 0.6 and 0.9 in DIoU-NMS.

    References:
        Distance-IoU, arXiv:1911.08287.

    >>> ik.diou([0, 0, 1, 1], [1, 1, 2, 2])
    np.float64(-0.25)
    """
    return never_below(iou(a, b) - distance_penalty(a, b, beta), -1)


@measure(low=-1.5, disjoint_max=0, at_most_iou=True)
def ciou(a: Shape, b: Shape, *, gate: Value = -math.inf) -> Scalar:
    """Complete IoU: DIoU minus a penalty for the difference in aspect ratio.

        CIoU = DIoU - sg(v / (1 - IoU + v)) v,  where IoU > gate
        v = (4 / π²) (atan(w' / h') - atan(w / h))²

    Other implementations: torchvision and Ultralytics match the default. MMDetection has the gate,
    and clamps the result to [-1, 1].

    Args:
        gate: The IoU above which the aspect penalty applies. 0.5 gives the journal version.

    References:
        Distance-IoU, arXiv:1911.08287.
        The journal version, arXiv:2005.03572.

    >>> ik.ciou([0, 0, 8, 5], [2, 1, 4, 4]).round(4)
    np.float64(0.133)
    >>> ik.ciou.using(gate=0.5)([0, 0, 8, 5], [2, 1, 4, 4]).round(4)
    np.float64(0.1388)
    """
    return never_below(diou(a, b) - aspect_penalty(a, b, gate), -1.5)


def enclosure_penalty(a: Shape, b: Shape) -> Scalar:
    """Return GIoU's penalty, in [0, 1]."""
    enclosing, covered = enclosure(a, b).size, a.compute_hull_union(b)
    # As (enclosing - covered) / enclosing, distant shapes' gradients would cancel catastrophically.
    return never_below(where(is_zero(enclosing), 0, 1 - ratio(covered, enclosing)), 0)


def distance_penalty(a: Shape, b: Shape, beta: Value = 1.0) -> Scalar:
    """Return DIoU's penalty, in [0, 1]."""
    return power(ratio(centre_distance_squared(a, b), enclosure(a, b).diameter_squared), beta)


def aspect_penalty(a: Shape, b: Shape, gate: Value) -> Scalar:
    """Return CIoU's penalty, with its weight detached."""
    v = _compute_aspect_difference(a, b)
    return stop_gradient(where(iou(a, b) > gate, ratio(v, 1 - iou(a, b) + v), 0)) * v


def _compute_aspect_difference(a: Shape, b: Shape) -> Scalar:
    """Return CIoU's v, in [0, 1]. It is 0 if a box is a point, which has no aspect ratio."""
    (aw, ah), (bw, bh) = a.aspect, b.aspect
    angle = atan2_nonnegative(bw, bh) - atan2_nonnegative(aw, ah)
    has_point = is_zero(aw * aw + ah * ah) | is_zero(bw * bw + bh * bh)
    return where(has_point, 0, 4 / math.pi**2 * angle * angle)
