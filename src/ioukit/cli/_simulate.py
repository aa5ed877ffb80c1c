"""`ioukit simulate`."""

import json
from functools import partial
from pathlib import Path
from typing import Annotated, cast

import typer
from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table
from rich.text import Text

from ioukit.cli import _output
from ioukit.cli._measure_options import LossOption, parse_losses
from ioukit.experiments import regression
from ioukit.experiments._descent import Rule, get_descent_step
from ioukit.experiments._losses import format_loss_name
from ioukit.experiments.regression import Simulation

_DEFAULT_LOSSES = ("iou", "giou", "diou", "ciou")
_DEFAULT_OUTPUT = Path("simulation.png")


@_output.report_errors
def run_simulation(
    loss: LossOption = None,
    points: Annotated[
        int, typer.Option(help="The number of initial centres, each with 343 cases.")
    ] = regression.DEFAULT_POINT_COUNT,
    steps: Annotated[
        int, typer.Option(help="The number of descent steps.")
    ] = regression.DEFAULT_STEP_COUNT,
    seed: Annotated[
        int | None, typer.Option(help="Sample the centres at random, rather than on a spiral.")
    ] = None,
    rule: Annotated[
        str, typer.Option(help="gradient, or authors for the update of the paper's program.")
    ] = "gradient",
    out: Annotated[
        Path | None, typer.Option(help="The image to write.", show_default=str(_DEFAULT_OUTPUT))
    ] = None,
    as_json: Annotated[
        bool,
        typer.Option("--json", help="Print only the errors, as JSON. Plot only with --out."),
    ] = False,
) -> None:
    """Run the DIoU paper's box regression, by default under IoU, GIoU, DIoU and CIoU."""
    path = out or (None if as_json else _DEFAULT_OUTPUT)
    if path:
        _output.validate_output_path(path)
    losses, update_rule = parse_losses(loss or _DEFAULT_LOSSES), cast(Rule, rule)
    # Validate every option before the progress bar starts.
    regression.validate_settings(points, steps, seed)
    for selected_loss in losses:
        get_descent_step(selected_loss, update_rule)

    results = {}
    with Progress(console=Console(stderr=True, quiet=as_json)) as progress:
        task = progress.add_task("Regressing boxes", total=len(losses))
        for selected_loss in losses:
            results[str(selected_loss)] = regression.run(
                selected_loss,
                points,
                partial(progress.advance, task),
                steps=steps,
                seed=seed,
                rule=update_rule,
            )
        progress.update(task, completed=len(losses))

    if as_json:
        errors = {name: list(map(_output.to_json_number, x.totals)) for name, x in results.items()}
        print(json.dumps({"errors": errors}))
    else:
        Console().print(_make_table(results, points * regression.CASES_PER_POINT, steps))
    if path:
        from ioukit.plot import figures

        _output.save_figure(figures.simulation(results, update_rule), path, quiet=as_json)


def _make_table(results: dict[str, Simulation], case_count: int, step_count: int) -> Table:
    unit, unit_text = (1e6, " in millions") if case_count >= 1e6 else (1e3, " in thousands")
    displayed_steps = sorted({1, *(max(1, step_count * quarter // 4) for quarter in range(1, 5))})
    table = Table(
        Column("Loss", overflow="fold"), title=f"Total error{unit_text}, over {case_count:,} cases"
    )
    for step in displayed_steps:
        table.add_column(f"Step {step}", justify="right")
    for name, result in results.items():
        table.add_row(
            Text(format_loss_name(name)),
            *[f"{result.totals[s - 1] / unit:.3f}" for s in displayed_steps],
        )
    return table
