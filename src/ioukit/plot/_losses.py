"""The figures of the UnitBox and GIoU papers: how losses respond to position and scale."""

from collections.abc import Iterable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, to_rgb
from matplotlib.ticker import FormatStrFormatter, MaxNLocator
from numpy.typing import ArrayLike

from ioukit._measure import Measure, get_measure
from ioukit.experiments import _samples
from ioukit.experiments._losses import LossLike, get_loss
from ioukit.plot import _style

_ZERO_GRADIENT_TOLERANCE = 1e-12
"""A gradient norm below this fraction of the largest is rounding error."""


def correlation(
    measure: Measure | str = "giou",
    ax: Axes | None = None,
    *,
    pairs: int = _samples.DEFAULT_PAIR_COUNT,
    seed: int = 0,
) -> Axes:
    """Plot a measure against IoU for random pairs of boxes, overlapping and disjoint.

    Args:
        measure: A measure or its name.
        ax: The axes to draw on. By default, those of a new pyplot figure.
        pairs: The number of pairs, up to 1,000,000.
        seed: The random seed.

    Returns:
        The axes.
    """
    measure, boxes = get_measure(measure), _samples.make_random_pairs(pairs, seed)
    iou, values = (1 - get_loss(m).compute_values(*boxes) for m in ("iou", measure))
    ax, name = _style.get_axes(ax), _style.format_label(measure)
    ax.plot([0, 1], [0, 1], color="0.3", linewidth=0.8, label="Equal to IoU")
    for group_name, mask, colour, marker in [
        ("overlapping", iou > 0, _style.colour(measure), "."),
        ("disjoint", iou == 0, "0.5", "_"),
    ]:
        text = f"{mask.sum():,} {group_name}"
        points = iou[mask], values[mask]
        ax.plot(*points, marker, color=colour, markersize=2.5, label=text, rasterized=True)
    ax.set(xlabel="IoU", ylabel=name, title=f"{name} against IoU")
    ax.grid(alpha=0.3)
    ax.legend(loc="lower right", markerscale=4)
    return ax


def same_distance(
    norm: str = "l2",
    ax: Axes | None = None,
    *,
    measures: Iterable[Measure | str] = ("iou", "giou"),
) -> Axes:
    """Plot four boxes at the same distance from their target, labelled with their measures.

    Args:
        norm: "l1" or "l2", in (cx, cy, w, h).
        ax: The axes to draw on. By default, those of a new pyplot figure.
        measures: The measures to print below each pair.

    Returns:
        The axes.
    """
    boxes, target = _samples.make_equidistant_boxes(norm)
    values = [
        [
            f"{_style.format_label(m)} {1 - x:z.2f}"
            for x in get_loss(m).compute_values(boxes, target)
        ]
        for m in map(get_measure, measures)
    ]
    ax, x_offsets = _style.get_axes(ax), 8.0 * np.arange(len(boxes))
    for box, x in zip(boxes, x_offsets, strict=True):
        offset = np.array([x, 0, 0, 0])
        _style.draw_box(ax, target + offset, label="Target", **_style.TARGET_STYLE)
        style = {"fill": False, "color": _style.colour(norm), "linewidth": 2}
        _style.draw_box(ax, box + offset, label="Prediction", **style)
    ax.set_xticks(x_offsets, ["\n".join(column) for column in zip(*values, strict=True)])
    ax.set(xlim=(-4, x_offsets[-1] + 4), ylim=(-2.5, 4), aspect="equal", xlabel="Pair", ylabel="y")
    ax.set_title(
        f"{_style.format_label(norm)} distance {_samples.DISTANCE} in (cx, cy, w, h) for all four"
    )
    ax.legend(handles=ax.patches[:2], loc="upper left", ncols=2, frameon=False)
    return ax


def scale(losses: Iterable[LossLike] = ("l2", "l1", "iou", "giou"), ax: Axes | None = None) -> Axes:
    """Plot each loss of one pair of boxes against the scale of both.

    Args:
        losses: Measures, their names, "l1" or "l2".
        ax: The axes to draw on. By default, those of a new pyplot figure.

    Returns:
        The axes.
    """
    losses, sides = list(losses), np.geomspace(0.25, 16, 49)
    curves = [get_loss(loss).compute_values(*_samples.make_scaled_pairs(sides)) for loss in losses]
    ax = _style.get_axes(ax)
    for curve, style in zip(curves, _style.get_line_styles(losses), strict=True):
        ax.plot(sides, curve, **style)
    ax.set_xscale("log", base=2)
    ax.set(yscale="log", xlabel="Side of the target", ylabel="Loss", title="One pair, enlarged")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(FormatStrFormatter("%g"))
    # Autoscaling would magnify the rounding error of a constant curve.
    low, high = ax.get_ylim()
    ax.set_ylim(min(low, 0.1), max(high, 2))
    ax.margins(x=0)
    ax.grid(alpha=0.3)
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, ncols=1 + len(losses) // 14)
    return ax


def landscape(
    loss: LossLike = "giou",
    ax: Axes | None = None,
    *,
    size: ArrayLike = (2, 2),
    target: ArrayLike = (6, 4),
) -> Axes:
    """Plot a loss against the position of a box, for a target centred on the origin.

    Arrows show the negative gradient with respect to the box's centre. Dots mark a zero gradient.

    Args:
        loss: A measure, its name, "l1" or "l2".
        ax: The axes to draw on. By default, those of a new pyplot figure.
        size: (2,): the box's width and height.
        target: (2,): the target's width and height.

    Returns:
        The axes.
    """
    resolved = get_loss(loss)
    size, target = _validate_size(size, "size"), _validate_size(target, "target")
    half_extent, target_box = 0.9 * (size + target).max(), np.r_[0, 0, target]

    def make_grid(count: int) -> tuple[np.ndarray, ...]:
        x, y = np.meshgrid(*[(np.arange(count) - count // 2) * 2 * half_extent / count] * 2)
        return x, y, np.stack(np.broadcast_arrays(x, y, *size), axis=-1)

    ax = _style.get_axes(ax)
    x, y, boxes = make_grid(201)
    values = resolved.compute_values(boxes, target_box)
    tint = 0.45 + 0.55 * np.array(to_rgb(_style.colour(loss)))  # light enough for black arrows
    colour_map = LinearSegmentedColormap.from_list("loss", ["white", tuple(tint)])
    image = ax.contourf(x, y, values, locator=MaxNLocator(14, steps=[1, 2, 5, 10]), cmap=colour_map)
    ax.figure.colorbar(image, cax=ax.inset_axes((1.03, 0, 0.05, 1)), label="Loss")
    _style.draw_box(ax, target_box, fill=False, color="black", linestyle="--")

    x, y, boxes = make_grid(15)
    gradient = resolved.compute_gradients(boxes, target_box)
    gradient_norm = np.hypot(gradient[..., 0], gradient[..., 1])
    is_nonzero = gradient_norm > _ZERO_GRADIENT_TOLERANCE * gradient_norm.max(
        initial=0, where=np.isfinite(gradient_norm)
    )
    directions = -gradient[is_nonzero, :2] / gradient_norm[is_nonzero, None]
    if is_nonzero.any():
        ax.quiver(
            x[is_nonzero], y[is_nonzero], *directions.T, pivot="middle", scale=22, width=0.005
        )
    ax.plot(x[~is_nonzero], y[~is_nonzero], ".", color="black", markersize=2.5)
    ax.set(xlabel="Box centre x", ylabel="Box centre y", aspect="equal")
    ax.set_title(f"{_style.format_label(loss)} loss")
    return ax


def _validate_size(value: ArrayLike, name: str) -> np.ndarray:
    size = np.asarray(value, np.float64)
    if size.shape != (2,) or not (np.isfinite(size) & (size > 0)).all():
        raise ValueError(f"{name} must be a positive width and height; got {size.tolist()}")
    return size
