"""The variants' losses in eager torch, as peers: no library has most of them."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

import ioukit as ik

_IMAGE_SIZE = (900, 900)


class _Axis:
    """The edges of both boxes along one axis, or along both axes stacked."""

    def __init__(self, a0: Tensor, a1: Tensor, b0: Tensor, b1: Tensor) -> None:
        self.a0, self.a1, self.b0, self.b1 = a0, a1, b0, b1
        self.a, self.b = a1 - a0, b1 - b0

    @cached_property
    def enclosure(self) -> Tensor:
        return torch.maximum(self.a1, self.b1) - torch.minimum(self.a0, self.b0)

    @cached_property
    def offset(self) -> Tensor:
        return (self.a0 + self.a1 - self.b0 - self.b1) / 2

    def compute_overlap(self) -> Tensor:
        return (torch.minimum(self.a1, self.b1) - torch.maximum(self.a0, self.b0)).clamp(min=0)

    def compute_shape_cost(self, weight: Tensor | float = 1) -> Tensor:
        return (
            1 - torch.exp((self.a - self.b).abs() / torch.maximum(self.a, self.b) * -weight)
        ) ** 4

    def shrink(self, fraction: float) -> "_Axis":
        a, b = fraction * self.a, fraction * self.b
        return _Axis(self.a0 + a, self.a1 - a, self.b0 + b, self.b1 - b)


def split_columns(a: Tensor, b: Tensor) -> list[_Axis]:
    """A tensor for each coordinate, as in torchvision."""
    (al, at, ar, ab), (bl, bt, br, bb) = a.unbind(-1), b.unbind(-1)
    return [_Axis(al, ar, bl, br), _Axis(at, ab, bt, bb)]


def stack_axes(a: Tensor, b: Tensor) -> list[_Axis]:
    """x and y in one tensor, which takes fewer operations."""
    return [_Axis(*a.T.contiguous().chunk(2), *b.T.contiguous().chunk(2))]


class Terms:
    """The subexpressions that the formulas share, each computed lazily and once."""

    def __init__(self, axes: list[_Axis]) -> None:
        self._axes = axes

    def map_axes(self, term: Callable[[_Axis], Tensor]) -> Sequence[Tensor]:
        values = [term(axis) for axis in self._axes]
        return values if len(values) == 2 else values[0].unbind()

    def sum(self, term: Callable[[_Axis], Tensor]) -> Tensor:
        return torch.add(*self.map_axes(term))

    def product(self, term: Callable[[_Axis], Tensor]) -> Tensor:
        return torch.mul(*self.map_axes(term))

    def shrink(self, fraction: float) -> "Terms":
        return Terms([axis.shrink(fraction) for axis in self._axes])

    @cached_property
    def iou(self) -> Tensor:
        intersection = self.product(_Axis.compute_overlap)
        return intersection / (
            self.product(lambda x: x.a) + self.product(lambda x: x.b) - intersection
        )

    @cached_property
    def distance(self) -> Tensor:
        return self.sum(lambda x: x.offset.square())

    @cached_property
    def diagonal(self) -> Tensor:
        return self.sum(lambda x: x.enclosure.square())

    @cached_property
    def edge_gap(self) -> Tensor:
        return self.sum(lambda x: ((x.a0 - x.b0).abs() + (x.a1 - x.b1).abs()) / x.b) / 4

    @cached_property
    def aspect(self) -> Tensor:
        a, b = torch.div(*self.map_axes(lambda x: x.a)), torch.div(*self.map_axes(lambda x: x.b))
        v = 4 / math.pi**2 * (b.atan() - a.atan()).square()
        return (v.detach() / (1 - self.iou.detach() + v.detach())) * v


def _compute_eiou_loss(t: Terms) -> Tensor:
    return (
        1 - t.iou + t.distance / t.diagonal + t.sum(lambda x: ((x.a - x.b) / x.enclosure).square())
    )


def _compute_siou_loss(t: Terms) -> Tensor:
    g = 2 * t.product(lambda x: x.offset).abs() / t.distance - 2
    costs = t.sum(
        lambda x: x.compute_shape_cost() - torch.exp(g * (x.offset / x.enclosure).square())
    )
    return 2 - t.iou + costs / 2


def _compute_wiou_loss(t: Terms) -> Tensor:
    return torch.exp(t.distance / t.diagonal.detach()) * (1 - t.iou)


def _compute_mpdiou_loss(t: Terms) -> Tensor:
    corners = t.sum(lambda x: (x.a0 - x.b0).square() + (x.a1 - x.b1).square())
    return 1 - t.iou + corners / (_IMAGE_SIZE[0] ** 2 + _IMAGE_SIZE[1] ** 2)


def _compute_shape_iou_loss(t: Terms) -> Tensor:
    root_sum = t.sum(lambda x: x.b.sqrt())

    def compute_cost(x: _Axis) -> Tensor:
        weight = 2 - 2 * x.b.sqrt() / root_sum
        return weight * x.offset.square() / t.diagonal + x.compute_shape_cost(weight) / 2

    return 1 - t.iou + t.sum(compute_cost)


def _compute_piou_loss(t: Terms) -> Tensor:
    return 2 - t.iou - torch.exp(-t.edge_gap.square())


def _compute_piou2_loss(t: Terms) -> Tensor:
    z = 1.3 * torch.exp(-t.edge_gap)
    return 3 * z * torch.exp(-z.square()) * _compute_piou_loss(t)


def _compute_nwd_loss(t: Terms) -> Tensor:
    squared = t.sum(lambda x: x.offset.square() + (x.a - x.b).square() / 4)
    return 1 - torch.exp(squared.sqrt() / -12.8)


def _compute_inner_ciou_loss(t: Terms) -> Tensor:
    return 1 - t.shrink(0.15).iou + t.distance / t.diagonal + t.aspect


AXIS_ALIGNED_LOSSES: list[tuple[ik.Measure, Callable[[Terms], Tensor]]] = [
    (ik.eiou, _compute_eiou_loss),
    (ik.focal_eiou, lambda t: t.iou.detach().sqrt() * _compute_eiou_loss(t)),
    (ik.siou, _compute_siou_loss),
    (ik.wiou, _compute_wiou_loss),
    (ik.mpdiou.using(image_size=_IMAGE_SIZE), _compute_mpdiou_loss),
    (ik.shape_iou.using(scale=0.5), _compute_shape_iou_loss),
    (ik.piou, _compute_piou_loss),
    (ik.piou2, _compute_piou2_loss),
    (ik.nwd, _compute_nwd_loss),
    (ik.alpha(ik.ciou), lambda t: 1 - t.iou**3 + (t.distance / t.diagonal) ** 3 + t.aspect**3),
    (ik.inner(ik.ciou, ratio=0.7), _compute_inner_ciou_loss),
    (
        ik.focaler(ik.ciou),
        lambda t: 1 - (t.iou / 0.95).clamp(0, 1) + t.distance / t.diagonal + t.aspect,
    ),
]


class _Gaussian:
    """A rotated box's mean, its covariance's three entries, and the root of the determinant."""

    def __init__(self, boxes: Tensor, divisor: int) -> None:
        self.x, self.y, w, h, angle = boxes.unbind(-1)
        width_variance, height_variance = w.square() / divisor, h.square() / divisor
        cos, sin = angle.cos(), angle.sin()
        excess = width_variance - height_variance
        rotated_excess = excess * sin.square()
        self.xx, self.yy = width_variance - rotated_excess, height_variance + rotated_excess
        self.xy = excess * cos * sin
        self.sqrt_determinant = w * h / divisor


def _compute_quadratic_form(
    xx: Tensor, yy: Tensor, xy: Tensor, a: _Gaussian, b: _Gaussian
) -> Tensor:
    """The quadratic form of a matrix's adjugate, at the offset between the means."""
    dx, dy = a.x - b.x, a.y - b.y
    return yy * dx.square() + xx * dy.square() - 2 * xy * dx * dy


def _compute_probiou_loss(pred: Tensor, target: Tensor) -> Tensor:
    a, b = _Gaussian(pred, 12), _Gaussian(target, 12)
    xx, yy, xy = a.xx + b.xx, a.yy + b.yy, a.xy + b.xy
    det = xx * yy - xy.square()
    distance = (
        _compute_quadratic_form(xx, yy, xy, a, b) / det / 4
        + torch.log(det / (4 * a.sqrt_determinant * b.sqrt_determinant)) / 2
    )
    return (1 - torch.exp(-distance)).sqrt()


def _compute_gwd_loss(pred: Tensor, target: Tensor) -> Tensor:
    a, b = _Gaussian(pred, 4), _Gaussian(target, 4)
    coupling = (
        a.xx * b.xx + a.yy * b.yy + 2 * (a.xy * b.xy + a.sqrt_determinant * b.sqrt_determinant)
    ).sqrt()
    distance = (a.x - b.x).square() + (a.y - b.y).square()
    return 1 - 1 / (1 + torch.log1p(distance + a.xx + a.yy + b.xx + b.yy - 2 * coupling))


def _compute_kld_loss(pred: Tensor, target: Tensor) -> Tensor:
    a, b = _Gaussian(pred, 4), _Gaussian(target, 4)
    terms = (
        _compute_quadratic_form(b.xx, b.yy, b.xy, a, b)
        + b.yy * a.xx
        + b.xx * a.yy
        - 2 * a.xy * b.xy
    )
    return 1 - 1 / (
        1
        + torch.log1p(
            terms / b.sqrt_determinant.square()
            + 2 * torch.log(b.sqrt_determinant / a.sqrt_determinant)
            - 2
        )
    )


GAUSSIAN_LOSSES = [
    (ik.probiou, _compute_probiou_loss),
    (ik.gwd, _compute_gwd_loss),
    (ik.kld, _compute_kld_loss),
]


def compute_wise_iou_loss(running_mean: Tensor, t: Terms) -> Tensor:
    detached_loss = 1 - t.iou.detach()
    beta = detached_loss / running_mean.lerp_(detached_loss.mean(), 0.01)
    return beta / (3 * 1.9 ** (beta - 3)) * _compute_wiou_loss(t)
