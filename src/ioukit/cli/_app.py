"""The command's options and subcommands."""

import io
import sys
from typing import Annotated, Any

import typer

import ioukit
from ioukit.cli import _plot_commands
from ioukit.cli._compare import compare_shapes
from ioukit.cli._evaluate import evaluate
from ioukit.cli._simulate import run_simulation

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
# A box such as -1,0,2,2 would otherwise be parsed as an option.
app.command("compare", context_settings={"ignore_unknown_options": True})(compare_shapes)
app.command("eval")(evaluate)
app.command("simulate")(run_simulation)
app.command("trajectories")(_plot_commands.plot_trajectories)
app.command("landscape")(_plot_commands.plot_landscape)
app.command("correlation")(_plot_commands.plot_correlation)
app.command("distances")(_plot_commands.plot_distances)
app.command("scale")(_plot_commands.plot_scale)


def run_app() -> None:
    """Run Typer, but print a usage error as one line instead of a usage text and a panel."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # On Windows, redirected output has the system's code page, which lacks most characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Typer does not export UsageError, and its module differs between versions.
    usage_error: Any = typer.BadParameter.__base__
    try:
        sys.exit(app(prog_name="ioukit", standalone_mode=False))
    except usage_error as error:
        if message := error.format_message():  # with no arguments, the help has been printed
            print(f"Error: {' '.join(message.split())}", file=sys.stderr)
        sys.exit(error.exit_code)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"ioukit {ioukit.__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Evaluate detections (mAP), and compare IoU, GIoU, DIoU, CIoU and their variants."""
