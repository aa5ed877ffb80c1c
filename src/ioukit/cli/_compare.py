"""`ioukit compare`."""

import json
from pathlib import Path
from typing import Annotated, cast

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ioukit._geometry.formats import FormatName, get_format
from ioukit.cli import _output
from ioukit.cli._measure_options import MeasureOption, parse_measures
from ioukit.cli._shape_arguments import parse_shape
from ioukit.experiments import _comparison
from ioukit.experiments._losses import format_loss_name


@_output.report_errors
def compare_shapes(
    a: Annotated[str, typer.Argument(metavar="A", help="The prediction, such as 0,0,4,3.")],
    b: Annotated[str, typer.Argument(metavar="B", help="The target.")],
    fmt: Annotated[
        str, typer.Option(help="The format of both. A polygon is x,y,x,y and so on.")
    ] = "xyxy",
    measure: MeasureOption = None,
    plot: Annotated[
        Path | None, typer.Option("--plot", "--out", help="Plot the pair to this file.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print only JSON.")] = False,
) -> None:
    """Print every measure of two shapes, and optionally plot them."""
    if plot:
        _output.validate_output_path(plot)
    shape_format = get_format(fmt, "compare", argument="--fmt")
    a_shape, b_shape = parse_shape(a, "A", shape_format), parse_shape(b, "B", shape_format)
    measures = parse_measures(measure, fmt) if measure else _comparison.get_default_measures(fmt)
    results = _comparison.compute_measures(a_shape, b_shape, fmt, measures)
    if as_json:
        values = {x.name: _output.to_json_number(x.value) for x in results if x.value is not None}
        losses = {x.name: _output.to_json_number(x.loss) for x in results}
        print(json.dumps({"values": values, "losses": losses}))
    else:
        number_columns = (Column(heading, justify="right") for heading in ("Value", "Loss"))
        table = Table(Column("Measure", overflow="fold"), *number_columns)
        for result in results:
            table.add_row(Text(format_loss_name(result.name)), *result.format_cells())
        Console().print(table)
        if not measure:
            _print_parameter_hints(fmt)
    if plot:
        from ioukit.plot import figures

        _output.save_figure(
            figures.pair(a_shape, b_shape, cast(FormatName, fmt), measures), plot, quiet=as_json
        )


def _print_parameter_hints(fmt: str) -> None:
    """List the measures that were omitted because they have a required parameter."""
    for measure in _comparison.get_supported_measures(fmt):
        if missing := _comparison.get_missing_parameters(measure):
            arguments = ", ".join(f"{name}=..." for name in missing)
            expression = f"{measure.name}.using({arguments})"
            print(f'For {format_loss_name(measure)}, pass --measure "{expression}"')
