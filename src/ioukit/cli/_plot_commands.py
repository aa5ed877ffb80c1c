"""The commands that only plot. Each imports Matplotlib lazily, so that --help stays fast."""

from pathlib import Path
from typing import Annotated, cast

import typer

from ioukit.cli import _output
from ioukit.cli._measure_options import LossOption, MeasureOption, parse_losses, parse_measures
from ioukit.cli._shape_arguments import parse_numbers
from ioukit.experiments import _samples, regression
from ioukit.experiments._descent import Rule, has_authors_rule

OutputOption = Annotated[Path, typer.Option(help="The image to write: .png, .svg, .pdf or .jpg.")]


@_output.report_errors
def plot_trajectories(
    loss: LossOption = None,
    steps: Annotated[
        int, typer.Option(help="The number of descent steps.")
    ] = regression.DEFAULT_TRAJECTORY_STEP_COUNT,
    rule: Annotated[
        str | None,
        typer.Option(help="gradient or authors.", show_default="both, if every loss supports both"),
    ] = None,
    out: Annotated[
        Path, typer.Option(help="The image to write. A .gif is animated; others show snapshots.")
    ] = Path("trajectories.png"),
) -> None:
    """Plot box regression from three initial boxes, by default under GIoU and DIoU."""
    _output.validate_output_path(out, (*_output.STATIC_IMAGE_SUFFIXES, ".gif"))
    losses = parse_losses(loss or ("giou", "diou"))
    rules: list[Rule] = ["gradient" if rule is None else cast(Rule, rule)]
    if rule is None and all(map(has_authors_rule, losses)):
        rules.insert(0, "authors")
    from ioukit.plot import figures

    render = figures.animation if out.suffix.lower() == ".gif" else figures.strip
    _output.save_figure(render(losses, rules, steps), out)


@_output.report_errors
def plot_correlation(
    measure: MeasureOption = None,
    pairs: Annotated[int, typer.Option(help="The number of pairs.")] = _samples.DEFAULT_PAIR_COUNT,
    seed: Annotated[int, typer.Option(help="The random seed.")] = 0,
    out: OutputOption = Path("correlation.png"),
) -> None:
    """Plot a measure, by default GIoU, against IoU for random pairs."""
    _output.validate_output_path(out)
    measures = parse_measures(measure or ("giou",))
    from ioukit.plot import figures

    _output.save_figure(figures.correlation(measures, pairs, seed), out)


@_output.report_errors
def plot_distances(
    measure: MeasureOption = None, out: OutputOption = Path("distances.png")
) -> None:
    """Plot pairs with the same L1 or L2 distance but different IoU and GIoU."""
    _output.validate_output_path(out)
    measures = parse_measures(measure or ("iou", "giou"))
    from ioukit.plot import figures

    _output.save_figure(figures.distances(measures), out)


@_output.report_errors
def plot_scale(loss: LossOption = None, out: OutputOption = Path("scale.png")) -> None:
    """Plot losses against the boxes' size: L1 and L2 grow, IoU and GIoU are scale-invariant."""
    _output.validate_output_path(out)
    losses = parse_losses(loss or ("l2", "l1", "iou", "giou"))
    from ioukit.plot import figures

    _output.save_figure(figures.scale(losses), out)


@_output.report_errors
def plot_landscape(
    loss: LossOption = None,
    size: Annotated[str, typer.Option(metavar="W,H", help="The moving box's size.")] = "2,2",
    target: Annotated[str, typer.Option(metavar="W,H", help="The target's size.")] = "6,4",
    out: OutputOption = Path("landscape.png"),
) -> None:
    """Plot a loss and its gradient around a target, by default for IoU, GIoU and DIoU."""
    _output.validate_output_path(out)
    losses = parse_losses(loss or ("iou", "giou", "diou"))
    sizes = parse_numbers(size, "--size"), parse_numbers(target, "--target")
    from ioukit.plot import figures

    _output.save_figure(figures.landscape(losses, *sizes), out)
