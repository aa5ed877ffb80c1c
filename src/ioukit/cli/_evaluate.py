"""`ioukit eval`."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import Parameter, Signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn

import ioukit
from ioukit._evaluation_options import Options, describe_option, list_options
from ioukit._utils.switch import choose_size
from ioukit.cli import _output
from ioukit.cli._measure_options import MEASURE_SYNTAX_HELP, parse_measure
from ioukit.cli._output import escape_unprintable

if TYPE_CHECKING:
    from ioukit.evaluation import Comparison, Evaluation

_DEFAULT_PLOT_PATH = Path("precision_recall.png")
_DEFAULT_SHEET_PATH = Path("worst_images.png")
_MAX_SHEET_IMAGES = 100
_LOG_INTERVAL_SECONDS = 5
_TRUTH_HELP = "The ground truth: COCO JSON, CSV, a data.yaml, or a directory of VOC XML or text."


def _make_option(text: str, metavar: str) -> Any:
    return typer.Option(help=text, metavar=metavar, show_default=False)


def _add_options(command: Any) -> Any:
    """Insert the options of `ik.evaluate` after the positional parameters, for `**texts`."""
    signature, added = Signature.from_callable(command), []
    for name, (metavar, parse, default) in list_options(Options).items():
        flag = name.removeprefix("use_").replace("_", "-")
        declaration = f"--{name.replace('_', '-')}" if metavar else f"--{flag}/--no-{flag}"
        option = typer.Option(
            default, declaration, help=describe_option(name), metavar=metavar or None
        )
        kind = (int if parse is int else str) if metavar else bool
        added.append(
            Parameter(name, Parameter.KEYWORD_ONLY, default=option, annotation=kind | None)
        )
    *explicit, _ = signature.parameters.values()
    parameters = [*explicit[:3], *added, *explicit[3:]]
    command.__signature__ = signature.replace(parameters=parameters)
    return command


@_output.report_errors
@_add_options
def evaluate(
    truth: Annotated[Path, typer.Argument(help=_TRUTH_HELP, metavar="TRUTH")],
    detections: Annotated[
        Path,
        typer.Argument(
            help="COCO results, CSV, or a directory of files with scores.", metavar="DETECTIONS"
        ),
    ],
    measure: Annotated[
        str | None,
        typer.Option(
            help=f"What to match by: a name such as giou, {MEASURE_SYNTAX_HELP}.",
            show_default="iou, or oks for keypoints",
        ),
    ] = None,
    *,
    errors: Annotated[
        bool, typer.Option("--errors", help="Add the error types and the worst images.")
    ] = False,
    baseline: Annotated[
        Path | None,
        _make_option("Add the gain in AP over these detections, with a 95% interval.", "OTHER"),
    ] = None,
    plot: Annotated[
        bool,
        typer.Option(
            "--plot", help=f"Draw the curves, errors and confusion matrix in {_DEFAULT_PLOT_PATH}."
        ),
    ] = False,
    draw_worst: Annotated[
        int | None,
        _make_option(f"Draw the errors of the N worst images in {_DEFAULT_SHEET_PATH}.", "N"),
    ] = None,
    image_directory: Annotated[
        Path | None,
        _make_option("The images for --draw-worst. By default, the data.yaml's.", "DIRECTORY"),
    ] = None,
    out: Annotated[
        Path | None,
        _make_option("The file for --plot, or for --draw-worst if only that is given.", "FILE"),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print only JSON.")] = False,
    **texts: Any,
) -> None:
    """Compute mAP against ground truth, by COCO, LVIS, VOC, DOTA or KITTI rules."""
    sheet_path = None if draw_worst is None else _DEFAULT_SHEET_PATH
    if sheet_path and out and not plot:
        sheet_path, out = out, None
    if draw_worst is not None and not 1 <= draw_worst <= _MAX_SHEET_IMAGES:
        raise ValueError(f"--draw-worst must be from 1 to {_MAX_SHEET_IMAGES}; got {draw_worst}")
    if image_directory and not sheet_path:
        raise ValueError("--image-directory applies to --draw-worst. For sizes, give --image-sizes")
    if image_directory and not image_directory.is_dir():
        raise ValueError(f"--image-directory must be a directory; got {image_directory}")
    plot_path = out or (_DEFAULT_PLOT_PATH if plot else None)
    if not texts["use_scores"] and (plot_path or baseline):
        raise ValueError("--plot, --out and --baseline require scores. Omit them, or --no-scores")
    for path in filter(None, [sheet_path, plot_path]):
        _output.validate_output_path(path)
    parsed_measure = None if measure is None else parse_measure(measure)
    options: Any = {
        name: list_options(Options)[name].parse(text) if isinstance(text, str) else text
        for name, text in texts.items()
    }

    def evaluate_detections(path: Path) -> "Evaluation":
        with _show_progress() as progress:
            return ioukit.evaluate(truth, path, parsed_measure, progress=progress, **options)

    try:
        result, comparison = evaluate_detections(detections), None
        if baseline is not None:
            comparison = ioukit.compare_results(evaluate_detections(baseline), result)
    except OSError as error:
        cause = f"Cannot read {error.filename}: {error.strerror}" if error.filename else error
        raise ValueError(cause) from None
    except (TypeError, ImportError) as error:
        raise ValueError(error) from None
    print((_format_json if as_json else _format_text)(result, errors, comparison))
    if plot_path:
        from ioukit.evaluation.plot import figure  # Matplotlib is slow to import

        _output.save_figure(figure(result), plot_path, quiet=as_json)
    if sheet_path and draw_worst:
        from ioukit.evaluation.plot import draw_worst_images

        sheet = draw_worst_images(result, draw_worst, image_directory=image_directory)
        _output.save_figure(sheet, sheet_path, quiet=as_json)


@contextmanager
def _show_progress() -> Iterator[Callable[[str, int, int], None]]:
    """Show progress bars on a terminal, and otherwise log a line at intervals."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    tasks: dict[str, TaskID] = {}
    last_log_time = time.monotonic()

    def update_bar(stage: str, completed: int, total: int) -> None:
        if stage not in tasks:
            tasks[stage] = bars.add_task(escape_unprintable(stage))
        bars.update(tasks[stage], completed=completed, total=total)

    def log_progress(stage: str, completed: int, total: int) -> None:
        nonlocal last_log_time
        if time.monotonic() - last_log_time >= choose_size(_LOG_INTERVAL_SECONDS, small=0):
            last_log_time = time.monotonic()
            print(f"{escape_unprintable(stage)}: {completed / max(total, 1):.0%}", file=sys.stderr)

    if console.is_terminal:
        with Progress(*columns, console=console, transient=True) as bars:
            yield update_bar
    else:
        yield log_progress


def _format_json(result: "Evaluation", errors: bool, comparison: "Comparison | None") -> str:
    output = result.to_dict()
    if errors:
        output["errors"] = result.analyze_errors() if result.use_scores else None
        output["worst_images"] = result.find_worst_images()
    if comparison:
        output["comparison"] = comparison._asdict()
    return json.dumps(output)


def _format_text(result: "Evaluation", errors: bool, comparison: "Comparison | None") -> str:
    from ioukit.evaluation import _report  # imports Numba, unlike --help

    sections = [_report.format_result(result, escape_unprintable)]
    if errors:
        sections.append(_report.format_diagnosis(result, escape_unprintable))
    if comparison:
        sections.append(str(comparison))
    return "\n\n".join(sections)
