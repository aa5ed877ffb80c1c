"""Modifiers, which take a measure and return one."""

from collections.abc import Callable

from ioukit import parts
from ioukit._measure import Measure, get_measure, is_built_in
from ioukit._measure.modifiers import Bounds, Modifier, TracedMeasure
from ioukit._measure.programs import Formula
from ioukit.measures._core import (
    aspect_penalty,
    distance_penalty,
    enclosure_penalty,
    iou,
)
from ioukit.parts import Scalar, Shape


def alpha(measure: Measure | str, power: float = 3.0) -> Measure:
    """Alpha-IoU: IoU and each penalty, raised separately to a power.

        IoU^power - the sum of penalty^power

    It takes `iou`, `giou`, `diou` or `ciou`. CIoU's weight for v comes from the plain IoU.

    Source: agrees with the authors' code to 5e-8.

    Args:
        measure: The base measure, or its name.
        power: The exponent of each term.

    Returns:
        The modified measure.

    References:
        Alpha-IoU, on GitHub at Jacobi93/Alpha-IoU.

    >>> ik.alpha(ik.giou, power=3)([0, 0, 1, 1], [1, 1, 2, 2])
    np.float64(-0.125)
    """
    base = get_measure(measure)
    if base.name not in _PENALTIES or not is_built_in(base):
        raise ValueError(
            "alpha raises each penalty term separately, so measure must be ik.iou, ik.giou, "
            f"ik.diou or ik.ciou; got {base!r}"
        )
    return _ALPHA(base, power=power)


def inner(measure: Measure | str, ratio: float = 1.0) -> Measure:
    """Inner-IoU: any measure, with its IoU taken between boxes scaled about their own centres.

        measure - IoU + the IoU of both boxes scaled by ratio

    Penalties keep the original boxes. A ratio of 1 changes nothing, and 0.5 to 1.5 is usual.
    Above 1, disjoint boxes can score above 0. A polygon is scaled about its centroid.

    Source: agrees with the authors' code to 5e-8, on CIoU and SIoU.

    Args:
        measure: The base measure, or its name.
        ratio: The factor that scales both boxes.

    Returns:
        The modified measure.

    References:
        Inner-IoU, arXiv:2311.02877.

    >>> ik.inner(ik.iou, ratio=1.5)([0, 0, 2, 2], [2, 0, 4, 2])
    np.float64(0.2)
    """
    return _INNER(measure, ratio=ratio)


def focaler(measure: Measure | str, lower: float = 0.0, upper: float = 0.95) -> Measure:
    """Focaler-IoU: any measure, with its IoU rescaled so that `lower` is 0 and `upper` is 1.

        measure - IoU + clamp((IoU - lower) / (upper - lower), 0, 1)

    Source: the published formula.

    Args:
        measure: The base measure, or its name.
        lower: The IoU that maps to 0.
        upper: The IoU that maps to 1.

    Returns:
        The modified measure.

    References:
        Focaler-IoU, arXiv:2401.10525.

    >>> ik.focaler(ik.iou, upper=0.8)([0, 0, 2, 2], [0, 0, 4, 2])
    np.float64(0.625)
    """
    return _FOCALER(measure, lower=lower, upper=upper)


_PENALTIES: dict[str, Callable[..., list[Scalar]]] = {
    "iou": lambda a, b: [],
    "giou": lambda a, b: [enclosure_penalty(a, b)],
    "diou": lambda a, b, beta: [distance_penalty(a, b, beta)],
    "ciou": lambda a, b, gate: [distance_penalty(a, b), aspect_penalty(a, b, gate)],
}


def _apply_alpha(base: TracedMeasure, a: Shape, b: Shape, power: Scalar) -> Scalar:
    penalties = _PENALTIES[base.formula.name](a, b, *base.formula.bind_parameters(base.parameters))
    value = iou(a, b) ** power - parts.total(penalty**power for penalty in penalties)
    return parts.never_below(value, -len(penalties))


def _get_alpha_bounds(base: Formula) -> Bounds:
    # A small enough power takes each penalty to 1.
    return {"iou": 0, "ciou": -2}.get(base.name, -1), 0


def _apply_inner(base: TracedMeasure, a: Shape, b: Shape, ratio: Scalar) -> Scalar:
    return base(a, b) - iou(a, b) + iou(a.scaled(ratio), b.scaled(ratio))


def _apply_focaler(base: TracedMeasure, a: Shape, b: Shape, lower: Scalar, upper: Scalar) -> Scalar:
    rescaled = (iou(a, b) - lower) / (upper - lower)
    # Not a clamp, whose tie at 0 would halve the gradient of touching boxes a second time.
    return base(a, b) - iou(a, b) + parts.where(rescaled < 0, 0, parts.minimum(rescaled, 1))


_ADDITIVE_MEASURES = (
    "iou",
    "ios",
    "iof",
    "giou",
    "diou",
    "ciou",
    "eiou",
    "siou",
    "shape_iou",
    "piou",
)
"""The measures that remain at least `low` when IoU is subtracted."""


def _get_low_without_iou(base: Formula) -> float | None:
    is_additive = base.built_in and base.name in _ADDITIVE_MEASURES
    return base.low if base.low is None or is_additive else base.low - 1


_ALPHA = Modifier(alpha, _apply_alpha, _get_alpha_bounds, "power > 0", inline=["power"])
_INNER = Modifier(inner, _apply_inner, lambda base: (_get_low_without_iou(base), None), "ratio > 0")
_FOCALER = Modifier(
    focaler,
    _apply_focaler,
    lambda base: (_get_low_without_iou(base), base.disjoint_max),
    "0 <= lower < upper <= 1",
)
