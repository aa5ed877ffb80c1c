"""Styles that all plots share: each loss's colour and label, axis limits and boxes."""

import zlib
from collections.abc import Iterable
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from numpy.typing import ArrayLike

from ioukit.experiments._losses import LossLike, format_loss_name

# Okabe and Ito's colour-blind-safe palette.
_MAIN_COLOURS = {
    "iou": "#000000",
    "giou": "#E69F00",
    "diou": "#0072B2",
    "ciou": "#CC79A7",
    "l1": "#009E73",
    "l2": "#D55E00",
}
# From Paul Tol's palettes. This many colours are not all distinguishable, so lines are dashed.
_VARIANT_COLOURS = {
    "eiou": "#332288",
    "siou": "#117733",
    "wiou": "#882255",
    "mpdiou": "#44AA99",
    "shape_iou": "#999933",
    "piou": "#88CCEE",
    "piou2": "#AA4499",
    "focal_eiou": "#CC6677",
    "nwd": "#33BBEE",
    "gwd": "#EE3377",
    "kld": "#997700",
    "probiou": "#6699CC",
    "gcd": "#EE7733",
    "safit": "#994455",
    "dice": "#225555",
    "ios": "#777777",
    "iof": "#DDCC77",
}
_FALLBACK_COLOURS = (
    "#4477AA",
    "#228833",
    "#AA3377",
    "#CC3311",
    "#009988",
    "#666633",
    "#663333",
    "#222255",
)
_DASH_PATTERNS = ("--", "-.", ":", (0, (6, 1.5, 1, 1.5, 1, 1.5)), (0, (9, 2)))

TARGET_STYLE: dict[str, Any] = {"facecolor": "0.85", "edgecolor": "0.45"}


def colour(loss: LossLike) -> str:
    """Return the colour that a loss has in every plot. It depends only on the loss's name.

    Args:
        loss: A measure, its name, "l1" or "l2".

    Returns:
        A hexadecimal RGB string.

    Examples:
        >>> colour("giou")
        '#E69F00'
    """
    name = str(loss)
    fallback = _FALLBACK_COLOURS[zlib.crc32(name.encode()) % len(_FALLBACK_COLOURS)]
    return (_MAIN_COLOURS | _VARIANT_COLOURS).get(name, fallback)


def get_line_styles(losses: Iterable[LossLike]) -> list[dict[str, Any]]:
    """Matplotlib keyword arguments for each loss's line or outline."""
    dashes = cycle(_DASH_PATTERNS)
    return [
        {
            "color": colour(loss),
            "linestyle": "-" if str(loss) in _MAIN_COLOURS else next(dashes),
            "label": f"{format_label(loss)} loss",
        }
        for loss in losses
    ]


def format_label(loss: LossLike) -> str:
    """A loss's name, escaped: $ starts mathtext, and legends omit labels that start with _."""
    text = format_loss_name(loss).replace("$", r"\$")
    return f"\N{ZERO WIDTH SPACE}{text}" if text.startswith("_") else text


def get_axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot  # lazily, as it selects a GUI back end

    return pyplot.subplots(layout="constrained")[1]


def set_square_limits(ax: Axes, points: np.ndarray) -> None:
    """Set limits that contain the (N, 2) points, with equal scales in x and y."""
    low, high = points.min(axis=0), points.max(axis=0)
    half_side = 0.55 * (high - low).max() or 1
    xlim, ylim = (low + high)[:, None] / 2 + [-half_side, half_side]
    ax.set(xlim=xlim, ylim=ylim, xlabel="x", ylabel="y", aspect="equal")


def draw_box(ax: Axes, box: ArrayLike, **style: Any) -> None:
    """Draw a `cxcywh` box."""
    x, y, w, h = np.asarray(box)
    ax.add_patch(Rectangle((x - w / 2, y - h / 2), w, h, **style))
