"""The figures of the DIoU paper: box regression by gradient descent."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.patches import Circle
from matplotlib.ticker import EngFormatter, MaxNLocator
from matplotlib.tri import Triangulation
from numpy.typing import ArrayLike

from ioukit._utils.typing import Array
from ioukit.experiments.regression import CASES_PER_POINT, CENTRE, RADIUS, TARGET, Simulation
from ioukit.plot import _style

SURFACE_COLOUR_MAP = "viridis"
SURFACE_LABEL = "Mean final error"
_MIN_TRIANGULATION_POINTS = 20
_MAX_COLOUR_RATIO = 1e6


def convergence(errors: Mapping[Any, ArrayLike], ax: Axes | None = None) -> Axes:
    """Plot each loss's total error against the step.

    Args:
        errors: Maps each loss to its (steps,) array from `regression.simulate`.
        ax: The axes to draw on. By default, those of a new pyplot figure.

    Returns:
        The axes.
    """
    ax = _style.get_axes(ax)
    for totals, style in zip(errors.values(), _style.get_line_styles(errors), strict=True):
        curve = np.asarray(totals)
        ax.plot(np.arange(1, len(curve) + 1), curve, marker="o" * (len(curve) == 1), **style)
    ax.set(xlabel="Step", ylabel="Total L1 error in (x, y, w, h)", title="Box regression error")
    ax.margins(x=0)
    ax.update_datalim([(1, 0)])  # makes the top margin a fraction of the full height
    ax.set_ylim(bottom=0)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    ax.yaxis.set_major_formatter(EngFormatter())
    ax.grid(alpha=0.3)
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, ncols=1 + len(errors) // 14)
    return ax


def surface(result: Simulation, ax: Axes | None = None, *, norm: Normalize | None = None) -> Axes:
    """Plot the final error against the initial centre: a heat map, or a surface on 3-D axes.

    Args:
        result: The result of `regression.run`.
        ax: The axes to draw on. By default, those of a new pyplot figure.
        norm: A colour scale to share between plots, which then have no colour bar. By default,
            a heat map has a logarithmic scale.

    Returns:
        The axes.
    """
    ax = _style.get_axes(ax)
    (x, y), error = result.centres.T, result.final / CASES_PER_POINT
    limits = CENTRE - RADIUS, CENTRE + RADIUS
    ax.set(xlabel="Starting x", ylabel="Starting y", xlim=limits, ylim=limits)
    if hasattr(ax, "plot_trisurf"):
        ax.plot_trisurf(Triangulation(x, y), error, cmap=SURFACE_COLOUR_MAP, norm=norm)
        ax.set(zlabel=SURFACE_LABEL)
        return ax
    shading: dict[str, Any] = {"cmap": SURFACE_COLOUR_MAP, "norm": norm or make_log_norm(error)}
    artist: Any
    if len(error) < _MIN_TRIANGULATION_POINTS:
        artist = ax.scatter(x, y, c=error, **shading)
    else:
        artist = ax.tripcolor(Triangulation(x, y), error, rasterized=True, **shading)
    ax.add_patch(Circle((CENTRE, CENTRE), RADIUS, fill=False, color="0.6"))
    ax.set_aspect("equal")
    if norm is None:
        ax.figure.colorbar(artist, ax=ax, label=SURFACE_LABEL)
    return ax


def make_log_norm(errors: Array) -> LogNorm:
    """A logarithmic colour scale over `errors`, which span orders of magnitude between losses.

    It covers one to six decades. Smaller errors, including 0, get its lowest colour.
    """
    finite = errors[np.isfinite(errors)]
    high = finite.max(initial=0) or 1.0
    low = np.clip(finite.min(initial=high), high / _MAX_COLOUR_RATIO, high / 10)
    return LogNorm(low, high, clip=True)


def trajectories(
    paths: Mapping[Any, ArrayLike],
    ax: Axes | None = None,
    *,
    step: int = -1,
    target: ArrayLike = TARGET,
    legend: bool = True,
) -> Axes:
    """Plot each loss's box at one step of its trajectory, with the path of its centre.

    The axis limits contain the complete trajectories, so they are the same for every `step`.

    Args:
        paths: Maps each loss to its (steps + 1, 4) array from `regression.trajectory`.
        ax: The axes to draw on. By default, those of a new pyplot figure.
        step: The index of the step to show.
        target: (4,): the target, as `cxcywh`.
        legend: Whether to add a legend.

    Returns:
        The axes.
    """
    ax = _style.get_axes(ax)
    box_sequences = [np.asarray(path) for path in paths.values()]
    _style.draw_box(ax, target, label="Target", **_style.TARGET_STYLE)
    _style.draw_box(ax, box_sequences[0][0], label="Start", fill=False, color="0.45", linestyle=":")
    for sequence, style in zip(box_sequences, _style.get_line_styles(paths), strict=True):
        _style.draw_box(ax, sequence[step], fill=False, linewidth=1.8, **style)
        ax.plot(*sequence[: step % len(sequence) + 1, :2].T, color=style["color"], linewidth=0.8)

    boxes = np.vstack([*box_sequences, target])
    boxes = boxes[np.isfinite(boxes).all(axis=1)]
    half_sizes = boxes[:, 2:] / 2
    _style.set_square_limits(ax, np.vstack([boxes[:, :2] - half_sizes, boxes[:, :2] + half_sizes]))
    if legend:
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return ax
