"""The table of results, and the image of detections."""

import io
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from scipy.stats import studentized_range

import ioukit as ik
from ioukit._utils.files import write_atomically

from .comparison import Result
from .data import Dataset

METRICS = ("AP", "AP75", "GIoU-AP")
MIN_DRAWN_SCORE = 0.5
DRAWN_IMAGE_COUNT = 3


def compute_tukey_hsd(values: np.ndarray) -> float:
    """The smallest significant difference between two rows' means: Tukey's HSD at the 5% level.

    It corrects for comparing every pair of rows. The columns are the seeds.
    """
    loss_count, seed_count = values.shape
    error = np.sqrt(values.var(1, ddof=1).mean() / seed_count)
    return studentized_range.ppf(0.95, loss_count, loss_count * (seed_count - 1)) * error


def format_gains(results: dict[str, list[Result]], dataset: Dataset) -> list[str]:
    """Each loss's AP minus the first's on the first seed, with its 95% interval over images."""
    ground_truth = [dataset.ground_truth[image] for image in dataset.splits["test"]]
    baseline, *candidates = (
        ik.evaluate(ground_truth, runs[0]["detections"]) for runs in results.values()
    )
    cells = [""]
    for candidate in candidates:
        comparison = ik.compare_results(baseline, candidate)
        percentages = 100 * np.array([comparison.difference, *comparison.interval])
        cells.append("{:+.1f} ({:+.1f} to {:+.1f})".format(*percentages))
    return cells


def format_table(results: dict[str, list[Result]], dataset: Dataset) -> str:
    """Markdown, with each metric's mean and standard deviation over the seeds, in percent."""
    columns = [["Loss", *results, "Noise"]]
    for metric in METRICS:
        values = 100 * np.array([[x["test"][metric] for x in row] for row in results.values()])
        cells = [f"{row.mean():.1f} ± {row.std(ddof=1):.1f}" for row in values]
        columns.append([metric, *cells, f"{compute_tukey_hsd(values):.1f}"])
    columns.append([f"AP over {next(iter(results))}", *format_gains(results, dataset), ""])
    percentages = [100 * np.mean([x["disjoint"] for x in row], 0) for row in results.values()]
    columns.append(["Disjoint", *(f"{x[0]:.1f}% to {x[-1]:.1f}%" for x in percentages), ""])
    for column in columns:
        width = max(map(len, column))
        column[:] = [cell.ljust(width) for cell in [column[0], "-" * width, *column[1:]]]
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*columns, strict=True))


def draw_detections(dataset: Dataset, result: Result, title: str, path: Path) -> None:
    """The first test images, with their ground truth and one run's detections."""
    _, height, width, _ = dataset.pixels.shape
    count = min(DRAWN_IMAGE_COUNT, len(result["detections"]))
    figure = Figure(figsize=(3.2 * count, 3.2 * height / width + 0.7), layout="constrained")
    axes = figure.subplots(1, count, squeeze=False)[0]
    legend = {}
    images = dataset.splits["test"]
    for ax, image, detections in zip(axes, images, result["detections"], strict=False):
        ax.imshow(dataset.pixels[image].numpy(), extent=(0, width, height, 0))
        ax.set_axis_off()
        for box in dataset.ground_truth[image]["boxes"].tolist():
            legend["ground truth"] = ax.add_patch(
                make_rectangle(box, "black", linestyle=":", linewidth=1)
            )
        for box, score, label in zip(
            detections["boxes"], detections["scores"], detections["labels"], strict=True
        ):
            if score >= MIN_DRAWN_SCORE:
                patch = ax.add_patch(make_rectangle(box, f"C{label % 10}", linewidth=1.5))
                legend[f"{dataset.classes[label]} detected"] = patch
    figure.suptitle(f"{title}: scores of {MIN_DRAWN_SCORE} or more", fontsize=10)
    if legend:
        legend_artist = figure.legend(
            legend.values(), [""] * len(legend), loc="outside lower center", ncols=6, frameon=False
        )
        for text, name in zip(legend_artist.get_texts(), legend, strict=True):
            text.set(text=name, parse_math=False)
    content = io.BytesIO()
    figure.savefig(content, format=path.suffix[1:].lower())
    write_atomically(path, content.getvalue())


def make_rectangle(box: list[float], colour: str, **style: object) -> Rectangle:
    left, top, right, bottom = box
    return Rectangle((left, top), right - left, bottom - top, fill=False, color=colour, **style)
