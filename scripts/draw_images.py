"""Regenerate the images in docs/images."""

import argparse
import io
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Polygon
from matplotlib.ticker import LogLocator
from PIL import Image

import ioukit as ik
from ioukit._utils.files import write_atomically
from ioukit.cli._app import app
from ioukit.evaluation import plot

ROOT = Path(__file__).parent.parent
IMAGE_DIRECTORY = ROOT / "docs" / "images"
COMMANDS = {
    "pair.png": "compare 0,0,4,3 2,1,6,5",
    "distances.png": "distances",
    "scale.png": "scale",
    "correlation.png": "correlation",
    "landscape.png": "landscape",
    "trajectories.png": "trajectories --rule authors",
    "trajectories.gif": "trajectories",
    "simulation.png": "simulate",
    "simulation-authors.png": "simulate --rule authors",
}
DETECTIONS_IMAGE = "detections.jpg"
FIT_IMAGE = "fit-3d.png"
IMAGE_NAMES = [*COMMANDS, "angles.png", "diagnosis.png", "speed.png", FIT_IMAGE, DETECTIONS_IMAGE]
BENCHMARKS_PAGE = ROOT / "docs" / "benchmarks.md"


def read_speed_ratios(page):
    """Each section's ratios to CPU peers, from the Markdown tables of `page`."""
    ratios = {}
    for title, section in re.findall(r"^## ([^\n]+)(.*?)(?=^## |\Z)", page, re.M | re.S):
        for table in re.findall(r"(?:^\|.*\n?)+", section, re.M):
            header, _, *rows = (
                [cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines()
            )
            if {"ioukit", "Ratio"} <= set(header) and "GPU" not in title:
                for row in (dict(zip(header, cells, strict=True)) for cells in rows):
                    if not row.get("Fastest peer", "").startswith("ik."):
                        ratios.setdefault(title, []).append(float(row["Ratio"].removesuffix("x")))
    return ratios


def draw_speed(path):
    ratios = read_speed_ratios(BENCHMARKS_PAGE.read_text("utf-8"))
    figure = Figure(figsize=(8, 1.2 + 0.32 * len(ratios)), layout="constrained")
    ax = figure.subplots()
    for row, values in enumerate(ratios.values()):
        colours = ["#0072B2" if x >= 1 else "#D55E00" for x in values]
        ax.scatter(values, [row] * len(values), c=colours, alpha=0.6, linewidths=0, zorder=2)
    ax.axvline(1, color="black", linewidth=1)
    ax.set(xscale="log", xlabel="Speed-up: the fastest peer's time divided by ioukit's")
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    ax.xaxis.set_major_formatter("{x:g}x")
    ax.set_yticks(range(len(ratios)), ratios)
    ax.set_ylim(len(ratios) - 0.5, -0.5)
    ax.grid(color="0.9")
    ax.set_title("CPU speed, with one dot for each benchmark")
    figure.savefig(path, dpi=110)


def draw_angles(path):
    """One rotated box under the clockwise and the counter-clockwise convention."""
    cx, cy, w, h, angle = box = 5, 4, 6, 3, 30
    centre, blue, red = np.array([cx, cy]), "#0072B2", "#D55E00"
    figure = Figure(figsize=(8, 3.7), layout="constrained")
    figure.suptitle(f"(cx, cy, w, h, angle) = {box}")
    for ax, fmt in zip(figure.subplots(1, 2), ["cxcywh_deg_cw", "cxcywh_deg_ccw"], strict=True):
        corners = ik.convert(box, fmt, "polygon")
        axis_aligned = ik.convert(box[:4], "cxcywh", "polygon")
        ax.add_patch(Polygon(axis_aligned, fill=False, color="0.5", linestyle="--"))
        ax.add_patch(Polygon(corners, facecolor=(blue, 0.12), edgecolor=blue, linewidth=2))

        width_axis, height_axis = (corners[1] - corners[0]) / w, (corners[3] - corners[0]) / h
        width_label = (
            centre - height_axis * (h / 2 + 0.35) + width_axis * np.sign(-width_axis[1]) * w / 4
        )
        for name, position in [("w", width_label), ("h", centre - width_axis * (w / 2 + 0.55))]:
            ax.text(*position, name, color=blue, size=13, ha="center", va="center")

        ax.plot([cx, cx + 4.5], [cy, cy], color="0.3", linewidth=1)
        ax.plot(*np.transpose([centre, centre + 4.5 * width_axis]), color=red, linewidth=1)
        ax.text(cx + 4.6, cy, "+x", va="center")
        angles = np.linspace(0, np.arctan2(width_axis[1], width_axis[0]), 20)
        arc = centre + 4.1 * np.column_stack([np.cos(angles), np.sin(angles)])
        ax.plot(*arc[:-2].T, color=red)
        ax.annotate("", arc[-1], arc[-5], arrowprops={"color": red, "arrowstyle": "-|>"})
        ax.text(*(arc[10] + [0.2, 0]), f"{angle}°", color=red, va="center")
        ax.plot(cx, cy, "o", color="black", markersize=4)
        ax.text(cx - 0.2, cy, "(cx, cy)", ha="right", va="center")
        ax.set(xlim=(0, 10.6), ylim=(8, 0), xlabel="x", ylabel="y", aspect="equal", title=fmt)
    figure.savefig(path, dpi=110)


def draw_diagnosis(path):
    """A simulated detector, whose worse boxes have lower scores and more wrong classes."""
    rng, names = np.random.default_rng(0), np.array(["car", "truck", "person"])
    truth, detections = [], []
    for _ in range(300):
        boxes = rng.uniform([0, 0, 20, 20], [600, 400, 90, 90], (5, 4))
        labels = rng.choice(3, 5, p=[0.5, 0.2, 0.3])
        truth.append({"boxes": boxes, "labels": names[labels]})
        rows = np.append(np.flatnonzero(rng.random(5) < 0.9), rng.integers(5))
        errors = rng.exponential(1, len(rows))
        is_confused = (labels[rows] < 2) & (rng.random(len(rows)) < 0.1 * errors)
        detections.append(
            {
                "boxes": abs(boxes[rows] + 6 * errors[:, None] * rng.normal(size=(len(rows), 4))),
                "labels": names[labels[rows] ^ is_confused],
                "scores": rng.uniform(0.3, 1, len(rows)) / (1 + errors / 2),
            }
        )
    plot.figure(ik.evaluate(truth, detections, fmt="xywh")).savefig(path, dpi=80)


def quantize_png(path):
    """Encode an image as a paletted PNG, which is about a third of the size."""
    image = io.BytesIO()
    Image.open(path).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=1).save(
        image, "png", optimize=True
    )
    return image.getvalue()


def draw_image(name, bccd):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / name
        if name in COMMANDS:
            app([*COMMANDS[name].split(), "--out", str(path)], standalone_mode=False)
        elif name == FIT_IMAGE:
            subprocess.run(
                [sys.executable, "examples/fit_3d.py", "--out", path], cwd=ROOT, check=True
            )
        elif name == DETECTIONS_IMAGE:
            command = [sys.executable, "-m", "examples.detector", bccd, "--picture", path]
            subprocess.run(command, cwd=ROOT, check=True)
        else:
            {"angles": draw_angles, "diagnosis": draw_diagnosis, "speed": draw_speed}[path.stem](
                path
            )
        write_atomically(
            IMAGE_DIRECTORY / name,
            quantize_png(path) if path.suffix == ".png" else path.read_bytes(),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="regenerate only these")
    parser.add_argument(
        "--bccd", type=Path, help=f"the data set's directory, for {DETECTIONS_IMAGE}"
    )
    options = parser.parse_args()
    if unknown := set(options.names) - set(IMAGE_NAMES):
        parser.error(f"the images are {', '.join(IMAGE_NAMES)}; got {', '.join(sorted(unknown))}")
    if DETECTIONS_IMAGE in options.names and not options.bccd:
        parser.error(f"{DETECTIONS_IMAGE} needs --bccd")
    for name in options.names or [x for x in IMAGE_NAMES if x != DETECTIONS_IMAGE or options.bccd]:
        draw_image(name, options.bccd and options.bccd.resolve())


if __name__ == "__main__":
    main()
