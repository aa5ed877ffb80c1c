"""The commands' complete figures, composed from the functions in `ioukit.plot`."""

import io
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure, FigureBase
from numpy.typing import ArrayLike
from PIL import Image

from ioukit import plot
from ioukit._geometry.formats import FormatName, get_format
from ioukit._measure import Measure
from ioukit._utils.typing import Array
from ioukit.experiments import regression
from ioukit.experiments._losses import LossLike, format_loss_name, get_loss
from ioukit.experiments.regression import Rule, Simulation
from ioukit.plot._regression import SURFACE_COLOUR_MAP, SURFACE_LABEL, make_log_norm
from ioukit.plot._style import format_label

_RULE_TITLES = {"gradient": "True gradients", "authors": "The DIoU authors' update rule"}
_SNAPSHOT_FRACTIONS = (0.025, 0.1, 0.3, 0.6, 1)
"""Fractions of the step count."""
_FRAME_COUNT = 40


def simulation(results: Mapping[str, Simulation], rule: Rule = "gradient") -> Figure:
    """The figure of `ioukit simulate`: convergence curves, above each loss's final error.

    Args:
        results: Maps each loss's name to its result from `regression.run`.
        rule: The update rule that produced them, for the title.

    Returns:
        A figure whose heat maps share one logarithmic colour scale.
    """
    row_count, column_count = _get_grid_shape(len(results), 4)
    figure = _make_figure(
        max(9.5, _get_panel_width(results, 2.3) * column_count), 3.4 + 2.5 * row_count
    )
    top, bottom = figure.subfigures(2, 1, False, height_ratios=[3.4, 2.5 * row_count]).flat
    ax = plot.convergence({name: x.totals for name, x in results.items()}, top.subplots())
    case_count = len(next(iter(results.values())).final) * regression.CASES_PER_POINT
    ax.set_title(f"{_RULE_TITLES[rule]}: {case_count:,} box regressions")

    errors = np.concatenate([x.final for x in results.values()]) / regression.CASES_PER_POINT
    norm = make_log_norm(errors)
    panels = _add_panels(bottom, len(results), 4)
    for ax, (name, result) in zip(panels, results.items(), strict=True):
        max_error = result.final.max() / regression.CASES_PER_POINT
        plot.surface(result, ax, norm=norm)
        ax.set_title(f"{format_label(name)} loss\nmaximum {max_error:.2g}", size="medium")
    colour_scale = ScalarMappable(norm, SURFACE_COLOUR_MAP)
    bottom.colorbar(colour_scale, ax=panels, label=SURFACE_LABEL, shrink=0.8)
    return figure


def pair(a: ArrayLike, b: ArrayLike, fmt: FormatName, measures: Sequence[Measure]) -> Figure:
    """The figure of `ioukit compare`. The arguments are those of `plot.table`."""
    is_3d = get_format(fmt).dimensions == 3
    table_width = 1.7 + 0.09 * max(10, *(len(format_loss_name(m)) for m in measures))
    figure = _make_figure(7 + table_width, max(6 if is_3d else 4.4, 0.23 * (len(measures) + 2)))
    left, right = figure.subfigures(1, 2, False, width_ratios=[7, table_width]).flat
    if is_3d:
        ground_ax, height_ax = left.subplots(2, 1, height_ratios=[3, 1])
        plot.pair(a, b, ground_ax, fmt=fmt).set_title("From above")
        plot.pair(a, b, height_ax, fmt=fmt, view="height").set_title("Heights")
    else:
        plot.pair(a, b, left.subplots(), fmt=fmt)
    plot.table(a, b, right.subplots(), fmt=fmt, measures=measures)
    return figure


def correlation(measures: Sequence[Measure], pairs: int, seed: int) -> Figure:
    """The figure of `ioukit correlation`: a `plot.correlation` for each measure."""
    row_count, column_count = _get_grid_shape(len(measures), 3)
    figure = _make_figure(_get_panel_width(measures, 4.6) * column_count, 4.2 * row_count)
    for ax, measure in zip(_add_panels(figure, len(measures), 3), measures, strict=True):
        plot.correlation(measure, ax, pairs=pairs, seed=seed)
    return figure


def distances(measures: Sequence[Measure]) -> Figure:
    """The figure of `ioukit distances`: a `plot.same_distance` for each norm."""
    width = 4.3 * _get_panel_width(measures, 1.8)
    figure = _make_figure(width, 0.4 * width + 1.3 + 0.35 * len(measures))
    for ax, norm in zip(figure.subplots(2, 1), ("l2", "l1"), strict=True):
        plot.same_distance(norm, ax, measures=measures)
    return figure


def scale(losses: Sequence[LossLike]) -> Figure:
    """The figure of `ioukit scale`: one `plot.scale`."""
    figure = _make_figure(5.5 + _get_panel_width(losses, 1.5) * (1 + len(losses) // 14), 3.8)
    plot.scale(losses, figure.subplots())
    return figure


def landscape(losses: Sequence[LossLike], size: ArrayLike, target: ArrayLike) -> Figure:
    """The figure of `ioukit landscape`: a `plot.landscape` for each loss."""
    max_columns = 2 if len(losses) == 4 else 3
    row_count, column_count = _get_grid_shape(len(losses), max_columns)
    figure = _make_figure(_get_panel_width(losses, 4.2) * column_count, 3.3 * row_count + 0.4)
    for ax, loss in zip(_add_panels(figure, len(losses), max_columns, 0.06), losses, strict=True):
        plot.landscape(loss, ax, size=size, target=target)
    figure.supxlabel(
        "Dashed: target. Arrows: descent direction. Dots: zero gradient.", size="medium"
    )
    return figure


def strip(losses: Sequence[LossLike], rules: Sequence[Rule], steps: int) -> Figure:
    """The static figure of `ioukit trajectories`.

    Args:
        losses: Measures, their names, "l1" or "l2".
        rules: "gradient", "authors" or both.
        steps: The number of descent steps.

    Returns:
        A figure with a row of snapshots for each rule and initial box.
    """
    paths = _compute_trajectories(losses, rules, steps)
    snapshot_steps = sorted({math.ceil(fraction * steps) for fraction in _SNAPSHOT_FRACTIONS})
    figure = _make_figure(9, 5.6 * len(rules) + 0.3 * _get_grid_shape(len(losses) + 2, 4)[0])
    for subfigure, rule in zip(
        figure.subfigures(len(rules), squeeze=False).flat, rules, strict=True
    ):
        subfigure.suptitle(_RULE_TITLES[rule])
        grid = subfigure.subplots(
            len(regression.STARTS), len(snapshot_steps), sharey="row", squeeze=False
        )
        for row, start in zip(grid, regression.STARTS, strict=True):
            for ax, step in zip(row, snapshot_steps, strict=True):
                plot.trajectories(paths[rule, start], ax, step=step, legend=False)
                ax.set_ylabel(f"{start.capitalize()} start\ny" if ax is row[0] else "")
        for ax, step in zip(grid[0], snapshot_steps, strict=True):
            ax.set_title(f"Step {step}", size="medium")
    _add_bottom_legend(figure, ax)
    return figure


def animation(losses: Sequence[LossLike], rules: Sequence[Rule], steps: int) -> bytes:
    """The animation of `ioukit trajectories`. The arguments are those of `strip`.

    Returns:
        A GIF with a panel for each rule and initial box. Early steps get more frames.
    """
    paths = _compute_trajectories(losses, rules, steps)
    figure = _make_figure(8, 3 * len(rules) + 0.3 + 0.3 * _get_grid_shape(len(losses) + 2, 4)[0])
    canvas: Any = FigureCanvasAgg(figure)
    panels = dict(zip(paths, _add_panels(figure, len(paths), len(regression.STARTS)), strict=True))
    for (rule, start), ax in panels.items():
        plot.trajectories(paths[rule, start], ax, step=0, legend=False)
        ax.set_title(f"{_RULE_TITLES[rule]}\n{start.capitalize()} start", size="medium")
    _add_bottom_legend(figure, ax)
    step_label = figure.suptitle(" ")

    def clear_panels() -> None:
        for ax in panels.values():
            for artist in [*ax.patches, *ax.lines]:
                artist.remove()

    # Blitting: axes and text take most of a frame's time, so they are drawn once.
    clear_panels()
    canvas.draw()
    background = canvas.copy_from_bbox(figure.bbox)
    frames = []
    for step in np.unique(np.round(steps * np.linspace(0, 1, _FRAME_COUNT) ** 2).astype(int)):
        canvas.restore_region(background)
        step_label.set_text(f"Step {step}")
        figure.draw_artist(step_label)
        for key, ax in panels.items():
            plot.trajectories(paths[key], ax, step=step, legend=False)
            for artist in [*ax.patches, *ax.lines]:
                ax.draw_artist(artist)
        frames.append(Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB"))
        clear_panels()

    # With a shared palette, a frame stores only the changed pixels.
    palette = frames[len(frames) // 2].quantize(64, Image.Quantize.MAXCOVERAGE)
    first, *rest = (x.quantize(palette=palette, dither=Image.Dither.NONE) for x in frames)
    gif, durations = io.BytesIO(), [600, *[120] * (len(rest) - 1), 1500]
    first.save(gif, "gif", save_all=True, append_images=rest, duration=durations, loop=0)
    return gif.getvalue()


def _compute_trajectories(
    losses: Sequence[LossLike], rules: Sequence[Rule], steps: int
) -> dict[tuple[Rule, str], dict[str, Array]]:
    return {
        (rule, name): {
            get_loss(loss).name: regression.trajectory(loss, start, steps=steps, rule=rule)
            for loss in losses
        }
        for rule in rules
        for name, start in regression.STARTS.items()
    }


def _make_figure(width: float, height: float) -> Figure:
    return Figure(figsize=(width, height), layout="constrained")


def _get_grid_shape(count: int, max_columns: int) -> tuple[int, int]:
    row_count = math.ceil(count / max_columns)
    return row_count, math.ceil(count / row_count)


def _add_panels(figure: FigureBase, count: int, max_columns: int, gap: float = 0.02) -> list[Axes]:
    grid = figure.add_gridspec(*_get_grid_shape(count, max_columns), wspace=gap)
    return [figure.add_subplot(grid[i]) for i in range(count)]


def _get_panel_width(losses: Collection[LossLike], min_width: float) -> float:
    """A width in inches that fits the longest name."""
    return max(min_width, *(0.9 + 0.09 * len(format_loss_name(loss)) for loss in losses))


def _add_bottom_legend(figure: Figure, ax: Axes) -> None:
    handles, labels = ax.get_legend_handles_labels()
    column_count = 4 if max(map(len, labels)) < 20 else 2
    figure.legend(handles, labels, loc="outside lower center", ncols=column_count, frameon=False)
