"""Precision-recall curves, error types, the confusion matrix, and errors drawn on images."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ioukit.evaluation._diagnose.confusion import DEFAULT_MIN_SCORE
from ioukit.evaluation._plot_images import draw_image, draw_worst_images, format_label
from ioukit.evaluation._report import format_condition
from ioukit.evaluation._result import Evaluation

__all__ = [
    "draw_confusion_matrix",
    "draw_errors",
    "draw_image",
    "draw_worst_images",
    "figure",
    "precision_recall",
]

# The Okabe-Ito palette, which readers with color vision deficiency can distinguish.
_COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00")
_MAX_MATRIX_CLASSES = 20


def figure(result: Evaluation, threshold: float | None = None) -> Figure:
    """Create the figure that `ioukit eval --plot` saves.

    Args:
        result: The evaluation to draw.
        threshold: By default 0.5, or the first threshold if 0.5 is not among them.

    Returns:
        A figure with `precision_recall`, `draw_errors` and `draw_confusion_matrix`.
    """
    canvas = Figure(figsize=(15, 8), layout="constrained")
    grid = canvas.add_gridspec(2, 2, width_ratios=[7, 8], height_ratios=[5, 3])
    upper, lower, right = (canvas.add_subfigure(x) for x in (grid[0, 0], grid[1, 0], grid[:, 1]))
    precision_recall(result, upper.subplots(), threshold)
    draw_errors(result, lower.subplots(), threshold)
    draw_confusion_matrix(result, right.subplots(), threshold)
    return canvas


def precision_recall(result: Evaluation, ax: Axes, threshold: float | None = None) -> Axes:
    """Draw each class's precision-recall curve and their mean, with AP in the legend.

    The six classes with the most objects are labeled, and the others are gray.

    Args:
        result: The evaluation to draw.
        ax: The axes to draw on.
        threshold: By default 0.5, or the first threshold if 0.5 is not among them.

    Returns:
        `ax`.
    """
    index = result.threshold_index(threshold)
    curves = {name: curve[index] for name, curve in result.curves.items()}
    names = sorted(curves, key=lambda name: -result.per_class[name]["objects"])
    scores = zip(result.classes, result._scores.by_class, strict=True)
    aps = {name: score.ap[0, index] for name, score in scores if name in curves}
    entries = []
    if curves:
        mean = np.mean(list(curves.values()), axis=0)
        (line,) = ax.plot(result.recalls, mean, color="black", linewidth=2.5, zorder=4)
        entries.append((line, f"All classes: {np.mean(list(aps.values())):.3f}"))
    for name, color in zip(names, _COLORS, strict=False):
        (line,) = ax.plot(result.recalls, curves[name], color=color, zorder=3)
        entries.append((line, f"{format_label(name)}: {aps[name]:.3f}"))
    if unlabeled := [curves[name] for name in names[len(_COLORS) :]]:
        lines = ax.plot(result.recalls, np.transpose(unlabeled), color="0.82", linewidth=0.7)
        entries.append((lines[0], f"{len(unlabeled)} more"))
    if entries:
        # A legend drops labels that start with an underscore, so the texts are set afterwards.
        handles = [line for line, _ in entries]
        legend = ax.legend(
            handles, ["-"] * len(handles), title="AP", loc="upper left", bbox_to_anchor=(1, 1)
        )
        for label, (_, text) in zip(legend.get_texts(), entries, strict=True):
            label.set(text=text, parse_math=False, usetex=False)
    ax.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.02))
    ax.set_title(f"Precision and recall at {_format_condition(result, threshold)}")
    return ax


def draw_errors(result: Evaluation, ax: Axes, threshold: float | None = None) -> Axes:
    """Draw a bar for the AP that fixing each error type would gain, labeled with its count.

    Args:
        result: The evaluation to draw.
        ax: The axes to draw on.
        threshold: As for `precision_recall`.

    Returns:
        `ax`.
    """
    errors = result.analyze_errors(threshold)
    gains = [x["ap_gain"] or 0 for x in errors.values()]
    bars = ax.barh([name.capitalize() for name in errors], gains, color=_COLORS[0])
    counts = (x["count"] for x in errors.values())
    labels = [f"{gain:+.3f} ({count:,})" for gain, count in zip(gains, counts, strict=True)]
    ax.bar_label(bars, labels, padding=4)
    ax.set(xlabel="AP gain if fixed (error count)", xlim=(0, 1.35 * max(*gains, 0.001)))
    ax.yaxis.set_inverted(True)
    ax.set_title(f"Errors at {_format_condition(result, threshold)}")
    return ax


def draw_confusion_matrix(
    result: Evaluation,
    ax: Axes,
    threshold: float | None = None,
    min_score: float = DEFAULT_MIN_SCORE,
) -> Axes:
    """Draw the confusion matrix's counts, shaded by their fraction of the row.

    With over 20 classes, those with the most errors are drawn, and the others are summed.

    Args:
        result: The evaluation to draw.
        ax: The axes to draw on.
        threshold: As for `precision_recall`.
        min_score: Detections with a lower score are omitted.

    Returns:
        `ax`.
    """
    matrix = result.compute_confusion_matrix(threshold, min_score)
    totals = (matrix.sum(axis=0) + matrix.sum(axis=1))[:-1]
    error_counts = totals - 2 * matrix.diagonal()[:-1]
    order = np.lexsort((-totals, -error_counts))[: np.count_nonzero(totals)]
    shown, others = np.sort(order[:_MAX_MATRIX_CLASSES]), order[_MAX_MATRIX_CLASSES:]
    labels = [format_label(result.classes[index]) for index in shown]
    labels += [f"({len(others)} more)"] * bool(len(others)) + ["(background)"]
    indices = np.concatenate([shown, others, [len(totals)]])
    starts = np.unique([*range(len(shown) + 1), len(indices) - 1])
    counts = matrix[np.ix_(indices, indices)]
    counts = np.add.reduceat(np.add.reduceat(counts, starts, axis=0), starts, axis=1)

    fractions = counts / counts.sum(axis=1, keepdims=True).clip(1)
    ax.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    size = float(np.clip(160 / len(labels), 7, 13))
    for row, column in np.argwhere(counts):
        count, color = counts[row, column], "white" if fractions[row, column] > 0.5 else "black"
        text = f"{count / 1000:.0f}k" if count >= 10_000 else str(count)
        ax.text(column, row, text, ha="center", va="center", color=color, fontsize=size)
    style = {"parse_math": False, "usetex": False}
    ax.set_yticks(range(len(labels)), labels, **style)
    ax.set_xticks(
        range(len(labels)), labels, rotation=45, ha="right", rotation_mode="anchor", **style
    )
    ax.set(xlabel="Detected as", ylabel="Ground truth")
    ax.set_title(f"Confusion at {_format_condition(result, threshold)}, score ≥ {min_score:g}")
    return ax


def _format_condition(result: Evaluation, threshold: float | None) -> str:
    return format_condition(result, threshold).replace(">=", "≥")
