"""Surrogates for overlap, which compare boxes as Gaussians.

The papers' matrix formulas are expanded in the boxes' local frames, as sums of terms that are 0
for equal boxes. So there is no cancellation, and no determinant overflows float32.
"""

from functools import partial, reduce

from ioukit._graph.scalar import as_number, logical_any
from ioukit._measure import measure
from ioukit.measures._core import iou
from ioukit.parts import (
    NoMeaningError,
    Scalar,
    Shape,
    Value,
    bounded_ratio,
    capped,
    centre_distance_squared,
    centre_offset,
    exp,
    expm1,
    is_zero,
    log,
    log1p,
    maximum,
    minimum,
    never_below,
    ratio,
    sigmoid,
    sqrt,
    stop_gradient,
    total,
    where,
)


@measure(low=0, limits="constant > 0", lengths=["constant"])
def nwd(a: Shape, b: Shape, *, constant: Value = 12.8) -> Scalar:
    """A surrogate for tiny objects: the normalized Wasserstein distance.

        NWD = exp(-sqrt(W2) / constant)
        W2 = d² + ((w - w')² + (h - h')²) / 4

    For rotated boxes, W2 is that of `gwd`.

    Source: agrees with the authors' code to 5e-8.

    Args:
        constant: The typical side length of an object, in the units of the boxes. The default,
            12.8 pixels, is the authors' value for the AI-TOD data set.

    References:
        NWD, jwwangchn/NWD on GitHub.

    >>> ik.nwd.using(constant=5)([0, 0, 2, 2], [3, 4, 5, 6]).round(4)
    np.float64(0.3679)
    """
    return exp(-(sqrt(_compute_wasserstein_squared(a, b)) * ratio(1, constant)))


@measure(low=0, limits="constant > 0", lengths=["constant"])
def safit(a: Shape, b: Shape, *, constant: Value = 32.0) -> Scalar:
    """Scale-adaptive fitness: IoU for large targets, and the surrogate NWD for small ones.

        SAFit = s IoU + (1 - s) NWD,  s = sigmoid(sqrt(w' h') / constant - 1)

    Other implementations: the authors' code passes top-left corners to NWD. This uses the centres.

    Args:
        constant: The target side length at which both terms have equal weight, in the units of
            the boxes. It is also NWD's constant.

    References:
        SAFit, XinyiYing/RGBT-Tiny on GitHub.

    >>> ik.safit([0, 0, 32, 32], [32, 0, 64, 32]).round(4)
    np.float64(0.1839)
    """
    _check_planar(a)
    weight = sigmoid(bounded_ratio(sqrt(b.size), constant) - 1)
    similarity = nwd.using(constant=constant)(a, b)
    return similarity + weight * (iou(a, b) - similarity)


@measure(low=0)
def gcd(a: Shape, b: Shape) -> Scalar:
    """A scale-invariant surrogate for tiny objects, from the Gaussian combined distance.

        GCD = exp(-sqrt((D + D') / 2))
        D = (dx² + (w - w')² / 4) / w² + (dy² + (h - h')² / 4) / h²

    D' is D with w' and h' as the divisors. GCD is 0 if either box is empty.

    References:
        GCD, MArKkwanGuan/mmdet-GCD on GitHub.

    >>> ik.gcd([0, 0, 2, 2], [2, 0, 4, 2]).round(4)
    np.float64(0.3679)
    """
    axes = (a.width, b.width), (a.height, b.height)
    distance = total(
        bounded_ratio(abs(difference), side) ** 2
        for offset, sides in zip(centre_offset(a, b), axes, strict=True)
        for difference in (offset, 0.5 * (sides[0] - sides[1]))
        for side in sides
    )
    is_empty = logical_any(map(is_zero, (*a.sides, *b.sides)))
    return where(is_empty, 0, exp(-sqrt(0.5 * distance)))


@measure(low=0, limits="tau >= 1", inline=["use_sqrt"])
def gwd(a: Shape, b: Shape, *, tau: Value = 1.0, use_sqrt: Value = False) -> Scalar:
    """A surrogate for rotated IoU, from the Gaussian Wasserstein distance.

        GWD = 1 / (tau + ln(1 + W2))
        W2 = d² + tr S + tr S' - 2 sqrt(tr(S S') + 2 sqrt(det S det S'))

    It depends on the units of the boxes. Equal boxes score 1 / tau.

    Source: the default equals MMRotate's `GDLoss_v1` with `fun="log1p"`. Most of the authors'
    configurations use sqrt(W2), and most use a tau of 2: `gwd.using(use_sqrt=True, tau=2)`.

    Other implementations: `GDLoss_v1` defaults to `fun="sqrt"`. MMRotate's shipped configurations
    use `GDLoss`, whose loss is ln(1 + sqrt(W2) / (w h w' h')^(1/4)).

    Args:
        tau: The offset in the denominator.
        use_sqrt: Whether sqrt(W2) replaces ln(1 + W2).

    References:
        GWD, arXiv:2101.11952; yangxue0827/RotationDetection on GitHub.

    >>> ik.gwd([0, 0, 4, 2, 0], [0, 0, 4, 2, 90], fmt="cxcywh_deg_cw").round(4)
    np.float64(0.4765)
    """
    return _convert_to_similarity(_compute_wasserstein_squared(a, b), tau, use_sqrt)


@measure(low=0, limits="tau >= 1, factor > 0", inline=["factor", "reverse", "use_sqrt"])
def kld(
    a: Shape,
    b: Shape,
    *,
    tau: Value = 1.0,
    factor: Value = 2.0,
    reverse: Value = False,
    use_sqrt: Value = False,
) -> Scalar:
    """A surrogate for rotated IoU, from the Kullback-Leibler divergence of a from b.

        KLD = 1 / (tau + ln(1 + factor KL))
        2 KL = mᵀ S'⁻¹ m + tr(S'⁻¹ S) + ln(det S' / det S) - 2

    It is 0 if either box is empty. Equal boxes score 1 / tau.

    Source: the default equals MMRotate's `GDLoss_v1` with `fun="log1p"`. The authors' code, and
    MMRotate's `GDLoss` as configured, are `kld.using(reverse=True, factor=1)`. 12 of the authors'
    28 configurations also need `use_sqrt=True`.

    Args:
        tau: The offset in the denominator.
        factor: The multiplier of the divergence.
        reverse: Whether to use the divergence of b from a, KL(b || a).
        use_sqrt: Whether sqrt(factor KL) replaces ln(1 + factor KL).

    References:
        KLD, arXiv:2106.01883; yangxue0827/RotationDetection on GitHub.

    >>> ik.kld([0, 0, 4, 2, 0], [0, 0, 4, 2, 90], fmt="cxcywh_deg_cw").round(4)
    np.float64(0.459)
    """
    _check_planar(a)
    pair = a.align_with(b)
    forward = *pair.a_sides, *pair.b_sides, *pair.offset_along_b
    backward = *pair.b_sides, *pair.a_sides, *pair.offset_along_a
    p, q, r, s, u, v = map(partial(where, as_number(reverse) > 0), backward, forward)
    offsets = (u, r), (v, s)
    distance = total(bounded_ratio(2 * abs(offset), side) ** 2 for offset, side in offsets)
    x, y = bounded_ratio(p, r), bounded_ratio(q, s)
    # x² + y² - 2 - 2 ln(x y), without the cancellation that a square root would amplify.
    shape = (x - y) ** 2 + 2 * (x * y - 1 - log(x * y))
    if pair.sin_squared is not None:
        transposed_trace = bounded_ratio(p, s) ** 2 + bounded_ratio(q, r) ** 2
        shape = shape + pair.sin_squared * (transposed_trace - (x**2 + y**2))
    divergence = (0.5 * factor) * (distance + never_below(shape, 0))
    is_empty = logical_any(map(is_zero, (p, q, r, s)))
    return where(is_empty, 0, _convert_to_similarity(divergence, tau, use_sqrt))


@measure(low=0, limits="floor >= 0", feature_map_units=True)
def probiou(a: Shape, b: Shape, *, floor: Value = 0.0) -> Scalar:
    """A surrogate for rotated IoU: 1 minus the Hellinger distance between the boxes' Gaussians.

        ProbIoU = 1 - sqrt(1 - exp(-B))
        B = mᵀ M⁻¹ m / 8 + ln(det M / sqrt(det T det T')) / 2
        T = S / 3 + floor,  M = (T + T') / 2

    Source: agrees with the authors' code, without its epsilon, to 5e-8.

    Other implementations: Ultralytics' loss has `floor=0.01`. It and the authors' code clip B and
    add an epsilon under the root, so that equal boxes score below 1.

    Args:
        floor: A variance added along each axis. With 0, an empty box scores 0.

    References:
        ProbIoU, ProbIOU/probiou-sample on GitHub.

    >>> ik.probiou([0, 0, 4, 2, 0], [0, 0, 4, 2, 90], fmt="cxcywh_deg_cw").round(4)
    np.float64(0.5528)
    """
    _check_planar(a)
    pair = a.align_with(b)
    # Adding variance is equivalent to lengthening a side. The rest is scale-invariant.
    sides = [sqrt(side**2 + 12 * floor) for side in (*pair.a_sides, *pair.b_sides)]
    scale = stop_gradient(ratio(1, reduce(maximum, sides)))
    p, q, r, s = (side * scale for side in sides)
    # det(T + T') is base + excess, and exp(-B) is exp(-distance) shape_factor.
    base = 4 * (p * q) * (r * s)
    excess = (p * q - r * s) ** 2 + (p * s - q * r) ** 2
    if pair.sin_squared is not None:
        excess = excess + pair.sin_squared * _compute_anisotropy(p, q) * _compute_anisotropy(r, s)
    offsets = zip((*pair.offset_along_a, *pair.offset_along_b), (q, p, s, r), strict=True)
    quadratic_form = total(
        (minimum(abs(offset) * scale, _MAX_RELATIVE_OFFSET) * normal_side) ** 2
        for offset, normal_side in offsets
    )
    distance = bounded_ratio(3 * quadratic_form, base + excess)
    shape_factor = sqrt(ratio(base, base + excess))
    hellinger_squared = ratio(excess, (base + excess) * (1 + shape_factor)) - shape_factor * expm1(
        -distance
    )
    return where(is_zero(base), 0, never_below(1 - sqrt(hellinger_squared), 0))


_MAX_RELATIVE_OFFSET = 100
"""At this many times the longest side, exp(-B) is 0 in any type."""


def _check_planar(shape: Shape) -> None:
    if len(shape.signed_sides) != 2:
        raise NoMeaningError("a 2-D box, axis-aligned or rotated")


def _convert_to_similarity(distance: Scalar, tau: Value, use_sqrt: Value) -> Scalar:
    root = sqrt(capped(distance))
    return ratio(1, tau + where(as_number(use_sqrt) > 0, root, log1p(distance)))


def _compute_anisotropy(width: Scalar, height: Scalar) -> Scalar:
    return (width - height) * (width + height)


def _compute_wasserstein_squared(a: Shape, b: Shape) -> Scalar:
    pair = a.align_with(b)
    shape = total((x - y) ** 2 for x, y in zip(pair.a_sides, pair.b_sides, strict=True))
    if pair.sin_squared is not None:
        # The rotation term is linear in each box's size, so normalize each long side to 1.
        a_long, b_long = (stop_gradient(maximum(*x)) for x in (pair.a_sides, pair.b_sides))
        p, q = (ratio(side, a_long) for side in pair.a_sides)
        r, s = (ratio(side, b_long) for side in pair.b_sides)
        aligned = p * r + q * s
        rotated = pair.sin_squared * _compute_anisotropy(p, q) * _compute_anisotropy(r, s)
        rotation_term = 2 * ratio(rotated, aligned + sqrt(aligned**2 - rotated))
        shape = never_below(capped(shape) + a_long * (b_long * rotation_term), 0)
    return capped(centre_distance_squared(a, b) + 0.25 * shape)
