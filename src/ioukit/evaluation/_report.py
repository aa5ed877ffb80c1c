"""Results as plain text."""

import unicodedata
from collections.abc import Callable, Iterable, Sequence
from itertools import batched
from typing import TYPE_CHECKING, cast

from ioukit._utils.names import escape_controls, get_display_name
from ioukit.evaluation._data.annotations import COUNT_DESCRIPTIONS
from ioukit.evaluation._diagnose.confusion import DEFAULT_MIN_SCORE
from ioukit.evaluation._score.base import METRIC_NAMES

if TYPE_CHECKING:
    from ioukit.evaluation._result import Evaluation

Escape = Callable[[object], str]


def format_condition(result: "Evaluation", threshold: float | None = None) -> str:
    """Return the condition for a match, such as "IoU >= 0.5"."""
    index, thresholds = result.threshold_index(threshold), result.thresholds
    value = "the class's threshold" if isinstance(thresholds, dict) else f"{thresholds[index]:g}"
    relation = ">" if result._settings.protocol.is_strict else ">="
    return f"{get_display_name(result.measure.name)} {relation} {value}"


def format_result(result: "Evaluation", escape: Escape = escape_controls) -> str:
    """Return the table of classes, the settings, the counts and the summary."""
    lines = [*_format_classes(result, escape), "", *_format_settings(result, escape), ""]
    lines += _format_benchmark_table(result, escape)
    metrics = cast("dict[str, float | None]", result.summary)
    row_length = 5 if result.iou_type == "keypoints" else 6
    for keys in batched(metrics if result.use_scores else METRIC_NAMES, row_length):
        names = list(map(escape, keys))
        width = max(7, *(len(name) + 2 for name in names))
        lines += [
            "".join(cell.ljust(width) for cell in row).rstrip()
            for row in (names, [_format_metric(metrics[key]) for key in keys])
        ]
    if result.use_scores and (best := result.best_f1())["score"] is not None:
        lines.append(
            f"\nBest F1 at {escape(format_condition(result))}: {best['f1']:.3f}, "
            f"keeping scores from {best['score']:g}"
        )
    return "\n".join(lines)


def format_diagnosis(result: "Evaluation", escape: Escape) -> str:
    """Return the tables of error types and of the worst images."""
    lines = [escape(f"Errors at {format_condition(result)}")]
    if result.use_scores:
        rows = [
            [name, f"{x['count']:,}", _format_metric(x["ap_gain"])]
            for name, x in result.analyze_errors().items()
        ]
        lines += _format_table(["Error", "Count", "AP gain"], rows)
    if rows := [
        [escape(x["image"]), f"{x['true']:,}", f"{x['false']:,}", f"{x['missed']:,}"]
        for x in result.find_worst_images()
    ]:
        lines.append(
            "\nWorst images" + f", keeping scores from {DEFAULT_MIN_SCORE}" * result.use_scores
        )
        lines += _format_table(["Image", "True", "False", "Missed"], rows)
    return "\n".join(lines)


def _format_classes(result: "Evaluation", escape: Escape) -> list[str]:
    rows, excluded, keys = [], [], result._settings.protocol.table_keys
    keys, best_keys = (keys, ("f1", "score")) if result.use_scores else (METRIC_NAMES, ())
    for name, row in result.per_class.items():
        if row["objects"] or row["detections"]:
            metrics = [*map(row.get, keys), *map(row["best_f1"].get, best_keys)]
            counts = f"{row['objects']:,}", f"{row['detections']:,}"
            rows.append([escape(name), *counts, *map(_format_metric, metrics)])
            if not row["objects"]:
                excluded.append(escape(name))
    headings = "Class", "Objects", "Detections", *keys, *("F1", "At score")[: len(best_keys)]
    lines = _format_table(headings, rows)
    if excluded and result.use_scores:
        names = ", ".join(excluded[:5]) + (", ..." if len(excluded) > 5 else "")
        lines.append(f"Classes without ground truth are excluded from mAP: {names}")
    return lines


def _format_benchmark_table(result: "Evaluation", escape: Escape) -> list[str]:
    """Return KITTI's table, in percent as it is published."""
    rows = [
        [
            escape(name),
            kind.upper(),
            *("-" if x is None else f"{100 * x:.2f}" for x in row.values()),
        ]
        for name, kinds in result._dataset.metadata.get("table", {}).items()
        for kind, row in kinds.items()
    ]
    title = f"AP and AOS in percent, at {len(result.recall_points)} recall points"
    headings = "Class", "Metric", "Easy", "Moderate", "Hard"
    return [title, *_format_table(headings, rows), ""] if rows else []


def _format_settings(result: "Evaluation", escape: Escape) -> list[str]:
    measure, thresholds = get_display_name(result.measure.name), result.thresholds
    if isinstance(thresholds, dict):
        span = ", ".join(f"{value:g} for {name}" for name, value in thresholds.items())
    else:
        span = f"{min(thresholds):g}" + (f" to {max(thresholds):g}" if len(thresholds) > 1 else "")
    measure = f"mask {measure}" if result.iou_type == "segm" else measure
    if result.protocol == "kitti":
        measure = f"{result.iou_type.upper()} {measure}"
    lines = [
        escape(f"{result.protocol.upper()} protocol, matched by {measure} at {span}"),
        f"{result.images:,} images, {result.images_with_detections:,} with detections",
        f"Detection limit (--max-detections): {result.max_detections or 'none'}",
    ]
    if (points := result.recall_points) != result._settings.protocol.recall_points:
        lines.append(f"Recall points: {points if isinstance(points, str) else len(points)}")
    lines += [f"{COUNT_DESCRIPTIONS[key]}: {x:,}" for key, x in result.counts.items()]
    return lines + list(map(escape, result.notes))


def _format_metric(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def _format_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    """Align the first column to the left, and the others to the right."""
    table = [headings, *rows]
    widths = [max(map(_measure_width, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    return [
        "  ".join(
            [name + " " * (widths[0] - _measure_width(name)), *map(str.rjust, cells, widths[1:])]
        )
        for name, *cells in table
    ]


def _measure_width(text: str) -> int:
    """Return the terminal columns that `text` takes."""
    spacing = (x for x in text if not unicodedata.combining(x))
    return sum(1 + (unicodedata.east_asian_width(x) in "WF") for x in spacing)
