"""Variants of IoU published after CIoU."""

import math

from ioukit._geometry.interval import Interval, get_enclosing_length, get_overlap_length
from ioukit._measure import measure
from ioukit.measures._core import diou, iou
from ioukit.parts import (
    Scalar,
    Shape,
    Size,
    Value,
    bounded_ratio,
    capped,
    centre_distance_squared,
    centre_offset,
    edge_offsets,
    enclosure,
    enclosure_sides,
    exp,
    is_zero,
    maximum,
    minimum,
    never_below,
    power,
    ratio,
    stop_gradient,
    total,
    where,
)


@measure(low=-3, disjoint_max=0, at_most_iou=True)
def eiou(a: Shape, b: Shape) -> Scalar:
    """Efficient IoU: DIoU minus the width and height differences, relative to the enclosure.

        EIoU = DIoU - (w - w')² / cw² - (h - h')² / ch²

    Source: the published formula. No code by the authors was found to compare with.

    Other implementations: MMDetection's `EIoULoss` is an unrelated loss, Extended IoU. The Wise-IoU
    repository uses dx and dy instead of the side differences.

    References:
        Focal and Efficient IoU, arXiv:2101.08158.

    >>> ik.eiou([0, 0, 2, 2], [0, 0, 4, 2]).round(4)
    np.float64(0.2)
    """
    differences = a.width - b.width, a.height - b.height
    fractions = map(ratio, differences, enclosure_sides(a, b))
    return never_below(diou(a, b) - total(fraction**2 for fraction in fractions), -3)


@measure(loss_only=True, limits="gamma >= 0", inline=["gamma"])
def focal_eiou(a: Shape, b: Shape, *, gamma: Value = 0.5) -> Scalar:
    """EIoU's loss, weighted toward pairs that already overlap well.

        loss = sg(IoU^gamma) (1 - EIoU)

    Disjoint pairs have no loss and no gradient.

    Source: the published formula. No code by the authors was found to compare with. The weight is
    detached, as in third-party ports, because its derivative is unbounded near an IoU of 0.

    Args:
        gamma: The weight's exponent.

    References:
        Focal and Efficient IoU, arXiv:2101.08158.

    >>> ik.focal_eiou.loss([0, 0, 2, 2], [0, 0, 4, 2]).round(4)
    np.float64(0.5657)
    """
    return 1 - stop_gradient(power(iou(a, b), gamma)) * (1 - eiou(a, b))


@measure(low=-2, disjoint_max=0, at_most_iou=True, limits="theta > 0", inline=["theta"])
def siou(a: Shape, b: Shape, *, theta: Value = 4.0) -> Scalar:
    """IoU minus a distance cost that depends on the offset's direction, and a shape cost.

        SIoU = IoU - (distance + shape) / 2
        distance = 2 - exp(-g dx² / cw²) - exp(-g dy² / ch²),  g = 2 - 2 |dx dy| / d²
        shape = (1 - exp(-|w - w'| / max(w, w')))^theta + the same for h

    Source: agrees with YOLOv6's implementation.

    Other implementations: MMDetection matches only with `neg_gamma=True`. Its default has
    exp(+g ...), which rewards distance.

    Args:
        theta: The shape cost's exponent.

    References:
        SIoU, arXiv:2205.12740.

    >>> ik.siou([0, 0, 2, 2], [0, 0, 4, 2]).round(4)
    np.float64(0.4293)
    """
    shape = _compute_shape_cost(a, b, (1, 1), theta)
    dx, dy = offsets = centre_offset(a, b)
    # |dx dy| / d², from a slope so that nothing overflows.
    slope = ratio(minimum(abs(dx), abs(dy)), maximum(abs(dx), abs(dy)))
    g = 2 - 2 * ratio(slope, 1 + slope**2)
    fractions = map(ratio, offsets, enclosure_sides(a, b))
    distance = total(1 - exp(-g * fraction**2) for fraction in fractions)
    return iou(a, b) - 0.5 * (distance + shape)


@measure(low=1 - math.e, disjoint_max=0, at_most_iou=True)
def wiou(a: Shape, b: Shape) -> Scalar:
    """Wise-IoU v1: IoU's loss, amplified by the distance between the centres.

        loss = exp(d² / sg(c²)) (1 - IoU)

    Versions 2 and 3 keep a running mean, so they are a module: `ik.nn.WiseIoULoss`.

    Source: agrees with the authors' code to 5e-8.

    References:
        Wise-IoU, arXiv:2301.10051.

    >>> ik.wiou.loss([0, 0, 2, 2], [0, 0, 4, 2]).round(4)
    np.float64(0.5256)
    """
    distance = ratio(centre_distance_squared(a, b), stop_gradient(enclosure(a, b).diameter_squared))
    return never_below(1 - exp(distance) * (1 - iou(a, b)), 1 - math.e)


@measure(disjoint_max=0, at_most_iou=True, limits="image_size > 0", lengths=["image_size"])
def mpdiou(a: Shape, b: Shape, *, image_size: Size) -> Scalar:
    """IoU minus the squared distances between matching corners, relative to the image diagonal.

        MPDIoU = IoU - ((l - l')² + (t - t')² + (r - r')² + (b - b')²) / (W² + H²)

    Source: the published formula. No code by the authors was found to compare with.

    Other implementations: ports use the feature map's size, or a constant, as the image size.

    Args:
        image_size: (W, H), in the units of the boxes.

    References:
        MPDIoU, arXiv:2307.07662.

    >>> ik.mpdiou.using(image_size=(10, 10))([0, 0, 2, 2], [0, 0, 4, 2])
    np.float64(0.48)
    """
    a.width  # noqa: B018 (raises for shapes other than axis-aligned 2-D boxes)
    corners = total(offset**2 for pair in edge_offsets(a, b) for offset in pair)
    return iou(a, b) - capped(corners * ratio(1, total(side**2 for side in image_size)))


@measure(low=-2.5, disjoint_max=0, at_most_iou=True, limits="scale >= 0", inline=["scale"])
def shape_iou(a: Shape, b: Shape, *, scale: Value = 0.0) -> Scalar:
    """IoU minus distance and shape costs, weighted toward the target's shorter side.

        Shape-IoU = IoU - (hh dx² + ww dy²) / c² - shape / 2
        shape = (1 - exp(-hh |w - w'| / max(w, w')))⁴ + (1 - exp(-ww |h - h'| / max(h, h')))⁴
        ww = 2 w'^scale / (w'^scale + h'^scale),  hh = 2 - ww

    Source: agrees with the authors' code to 5e-8.

    Args:
        scale: The exponent in the weights. 0 weights both axes equally.

    References:
        Shape-IoU, arXiv:2312.17663.

    >>> ik.shape_iou.using(scale=1)([0, 0, 2, 2], [0, 0, 4, 2]).round(4)
    np.float64(0.4634)
    """
    # Relative to the longer side, so that no power overflows.
    longer = stop_gradient(maximum(b.width, b.height))
    width_term, height_term = (power(ratio(side, longer), scale) for side in (b.width, b.height))
    imbalance = ratio(width_term - height_term, width_term + height_term)
    weights = 1 - imbalance, 1 + imbalance
    offsets = zip(weights, centre_offset(a, b), strict=True)
    weighted_distance = capped(total(weight * capped(offset**2) for weight, offset in offsets))
    distance = ratio(weighted_distance, enclosure(a, b).diameter_squared)
    return iou(a, b) - distance - 0.5 * _compute_shape_cost(a, b, weights, 4)


@measure(low=-1, disjoint_max=0, at_most_iou=True)
def piou(a: Shape, b: Shape) -> Scalar:
    """Powerful-IoU: IoU minus a cost for the edge distances, relative to the target's sides.

        PIoU = IoU - (1 - exp(-P²))
        P = ((|l - l'| + |r - r'|) / w' + (|t - t'| + |b - b'|) / h') / 4

    In other dimensions, P is likewise the mean over all edges.

    Source: agrees with the authors' code to 5e-8.

    Other implementations: Pixels-IoU, a loss for rotated boxes, is also called PIoU.

    References:
        Powerful-IoU, fppccc/Powerful-IoU on GitHub.

    >>> ik.piou([0, 0, 2, 2], [0, 0, 4, 2]).round(4)
    np.float64(0.4845)
    """
    return iou(a, b) - (1 - exp(-(_compute_edge_distance(a, b) ** 2)))


@measure(loss_only=True, limits="focus > 0")
def piou2(a: Shape, b: Shape, *, focus: Value = 1.3) -> Scalar:
    """Powerful-IoU v2: PIoU's loss, weighted toward pairs of medium quality.

        loss = 3 z exp(-z²) (1 - PIoU),  z = focus exp(-P)

    The weight is not detached, so gradient descent can move a prediction away from its target. It
    diverges from boxes that merely touch, not only from distant ones.

    Source: agrees with the authors' code to 5e-8.

    Args:
        focus: The paper's λ.

    References:
        Powerful-IoU, fppccc/Powerful-IoU on GitHub.

    >>> ik.piou2.loss([0, 0, 2, 2], [0, 0, 4, 2]).round(4)
    np.float64(0.4758)
    """
    z = focus * exp(-_compute_edge_distance(a, b))
    return 1 - 3 * z * exp(-(z**2)) * (1 - piou(a, b))


@measure(low=0, disjoint_max=0, at_most_iou=True)
def hmiou(a: Shape, b: Shape) -> Scalar:
    """Height-modulated IoU, for association in trackers: IoU times the vertical extents' IoU.

        HMIoU = IoU (min(b, b') - max(t, t')) / ch

    >>> ik.hmiou([0, 0, 2, 2], [0, 0, 2, 4])
    np.float64(0.25)
    """
    a.height  # noqa: B018 (raises for shapes other than axis-aligned 2-D boxes)
    overlap = get_overlap_length(a.axes[1], b.axes[1])
    return iou(a, b) * ratio(overlap, enclosure_sides(a, b)[1])


@measure(low=-1)
def mgiou(a: Shape, b: Shape) -> Scalar:
    """Marginalized GIoU: the mean 1-D GIoU of the projections on the normals of both boxes.

        MGIoU = mean over the normals of ((length + length') / enclosing length - 1)

    Two rectangles have 4 normals, and two 3-D boxes have 6. Disjoint boxes can score above 0.

    Other implementations: the authors' loss is (1 - MGIoU) / 2, which is half of `mgiou.loss`.
    Their angles are counter-clockwise, so their boxes have the format "cxcywh_rad_ccw".

    References:
        MGIoU, ldtho/MGIoU on GitHub.

    >>> ik.mgiou([0, 0, 4, 2, 0], [0, 0, 4, 2, 90], fmt="cxcywh_deg_cw")
    np.float64(0.5)
    """
    projections = a.project_on_normals(b)
    return total(_compute_interval_giou(*pair) for pair in projections) / len(projections)


def _compute_interval_giou(a: Interval, b: Interval) -> Scalar:
    enclosing = capped(get_enclosing_length(a, b))
    return where(is_zero(enclosing), 0, ratio(a.length + b.length, enclosing) - 1)


def _compute_shape_cost(a: Shape, b: Shape, weights: tuple[Value, Value], theta: Value) -> Scalar:
    sides = (a.width, b.width), (a.height, b.height)
    return total(
        power(1 - exp(-weight * ratio(abs(side - target_side), maximum(side, target_side))), theta)
        for weight, (side, target_side) in zip(weights, sides, strict=True)
    )


def _compute_edge_distance(a: Shape, b: Shape) -> Scalar:
    """Return Powerful-IoU's P."""
    gaps = [abs(start) + abs(end) for start, end in edge_offsets(a, b)]
    return total(map(bounded_ratio, gaps, b.sides)) * (0.5 / len(gaps))
