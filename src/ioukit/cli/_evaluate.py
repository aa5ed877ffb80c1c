"""`ioukit eval`."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn

import ioukit
from ioukit.cli import _output
from ioukit.cli._measure_options import MEASURE_SYNTAX_HELP, parse_measure
from ioukit.cli._output import escape_unprintable

if TYPE_CHECKING:
    from ioukit.evaluation import Comparison, Evaluation

_DEFAULT_PLOT_PATH = Path("precision_recall.png")
_LOG_INTERVAL_SECONDS = 5
_FORMAT_HELP = (
    "The columns of text files: yolo, yolo-seg, yolo-pose, yolo-obb, dota, or for rows of class, "
    "score and coordinates a box format such as xyxy, xywh or cxcywh-relative."
)
_TRUTH_HELP = "The ground truth: COCO JSON, a YOLO data.yaml, or a directory of VOC XML or text."
_LIMIT_HELP = "The limit for each image and class: a number, none or auto (100 under COCO)."
_NAMES_HELP = "Names of numbered classes: one on each line, a YOLO data.yaml or a COCO file."


def _make_option(text: str, metavar: str) -> Any:
    return typer.Option(help=text, metavar=metavar, show_default=False)


@_output.report_errors
def evaluate(
    truth: Annotated[Path, typer.Argument(help=_TRUTH_HELP, metavar="TRUTH")],
    detections: Annotated[
        Path,
        typer.Argument(
            help="COCO results, or a directory of files with scores.", metavar="DETECTIONS"
        ),
    ],
    measure: Annotated[
        str, typer.Option(help=f"What to match by: a name such as giou, {MEASURE_SYNTAX_HELP}.")
    ] = "iou",
    iou_type: Annotated[
        str, typer.Option(help="bbox for boxes, or segm for COCO masks.", metavar="TYPE")
    ] = "bbox",
    protocol: Annotated[
        str | None,
        _make_option(
            "coco, lvis, voc07, voc12 or dota. By default coco, or lvis for LVIS.", "NAME"
        ),
    ] = None,
    thresholds: Annotated[
        str | None,
        _make_option(
            "Such as 0.5,0.75, or car=0.7,person=0.5. By default, the protocol's.", "LIST"
        ),
    ] = None,
    recall_points: Annotated[
        str | None, _make_option("11, 40, 101 or all. By default, the protocol's.", "N")
    ] = None,
    max_detections: Annotated[str | None, _make_option(_LIMIT_HELP, "N")] = None,
    inclusive: Annotated[
        bool | None,
        typer.Option(help="Add a pixel to each side. By default, VOC does.", show_default=False),
    ] = None,
    use_crowds: Annotated[
        bool, typer.Option("--crowds/--no-crowds", help="--no-crowds scores crowds as objects.")
    ] = True,
    fmt: Annotated[
        str | None, _make_option("The format of plain text, or of a rotated COCO bbox.", "FORMAT")
    ] = None,
    truth_format: Annotated[str | None, _make_option(_FORMAT_HELP, "FORMAT")] = None,
    detection_format: Annotated[
        str | None, _make_option("As --truth-format, or voc-results, or ultralytics.", "FORMAT")
    ] = None,
    truth_names: Annotated[Path | None, _make_option(_NAMES_HELP, "FILE")] = None,
    detection_names: Annotated[Path | None, _make_option("As --truth-names.", "FILE")] = None,
    image_sizes: Annotated[
        str | None,
        _make_option(
            "A directory of images, a CSV of file_name,width,height, or 640x480.", "SIZES"
        ),
    ] = None,
    images: Annotated[
        Path | None, _make_option("Evaluate only the images listed here, one on each line.", "FILE")
    ] = None,
    split: Annotated[
        str | None, _make_option("The split of a data.yaml (val by default) or directory.", "NAME")
    ] = None,
    classes: Annotated[
        str | None, _make_option("Evaluate only these names or ids, such as person,car.", "LIST")
    ] = None,
    class_offset: Annotated[
        int | None, _make_option("Add this to each detection's class number.", "N")
    ] = None,
    match_images_by: Annotated[
        str | None, _make_option("What the detections' image ids are: id or name.", "KEY")
    ] = None,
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
    out: Annotated[
        Path | None, _make_option("Draw the figure in this file instead.", "FILE")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print only JSON.")] = False,
) -> None:
    """Compute mAP against ground truth, by COCO, LVIS, VOC or DOTA rules and any measure."""
    plot_path = out or (_DEFAULT_PLOT_PATH if plot else None)
    if plot_path:
        _output.validate_output_path(plot_path)
    parsed_measure = parse_measure(measure)

    def evaluate_detections(path: Path) -> "Evaluation":
        with _show_progress() as progress:
            return ioukit.evaluate(
                truth,
                path,
                parsed_measure,
                iou_type=cast("Any", iou_type),
                protocol=cast("Any", protocol),
                thresholds=_parse_thresholds(thresholds),
                max_detections=_parse_max_detections(max_detections),
                inclusive=inclusive,
                recall_points=_parse_recall_points(recall_points),
                use_crowds=use_crowds,
                fmt=cast("Any", fmt),
                truth_format=truth_format,
                detection_format=detection_format,
                truth_names=truth_names,
                detection_names=detection_names,
                image_sizes=image_sizes,
                images=images,
                split=split,
                classes=None if classes is None else [x.strip() for x in classes.split(",")],
                class_offset=class_offset,
                match_images_by=cast("Any", match_images_by),
                progress=progress,
            )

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


def _parse_thresholds(text: str | None) -> list[float] | dict[str, float] | None:
    if text is None:
        return None
    try:
        if "=" not in text:
            return list(map(float, text.split(",")))
        items = [item.rsplit("=", 1) for item in text.split(",")]
        thresholds = {name.strip(): float(value) for name, value in items}
    except ValueError:
        raise ValueError(
            f"--thresholds must be like 0.5,0.75 or car=0.7,person=0.5; got {text!r}"
        ) from None
    if len(thresholds) < len(items):
        raise ValueError(f"--thresholds must name each class once; got {text!r}")
    return thresholds


def _parse_recall_points(text: str | None) -> Any:
    return int(text) if text and text.isdecimal() else text and text.lower()


def _parse_max_detections(text: str | None) -> Any:
    if text is None or text.lower() == "auto":
        return "auto"
    if text.lower() == "none":
        return None
    if not text.isdecimal() or not int(text):
        raise ValueError(f"--max-detections must be a positive integer, auto or none; got {text!r}")
    return int(text)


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
        if time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS:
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
        output["errors"] = result.analyze_errors()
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
