"""An image with its true, false and missed shapes."""

import math
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from contourpy import contour_generator
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL import Image, ImageOps

from ioukit._evaluation_options import PathLike
from ioukit._geometry.formats import FORMATS
from ioukit._utils.typing import Array
from ioukit._utils.validation import validate_integer, validate_number
from ioukit.evaluation._align.images import match_ids_to_names
from ioukit.evaluation._data.annotations import Id, Instances, format_option, format_sample
from ioukit.evaluation._data.names import AMBIGUOUS
from ioukit.evaluation._data.shapes import Shapes
from ioukit.evaluation._diagnose.confusion import DEFAULT_MIN_SCORE
from ioukit.evaluation._diagnose.outcomes import IGNORED
from ioukit.evaluation._read import files
from ioukit.evaluation._result import Evaluation

MAX_SHEET_IMAGES = 100
_MAX_LABEL_LENGTH = 20
_MAX_TITLE_LENGTH = 44
_MAX_LABELS = 40
_MAX_IMAGE_SIDE = 1600
# COCO's limbs, as paths through its 17 keypoints.
_COCO_SKELETON = (3, 1, 0, 2, 4), (9, 7, 5, 6, 8, 10), (15, 13, 11, 12, 14, 16), (5, 11), (6, 12)
_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


class _Style(NamedTuple):
    color: str
    dashes: Any


# Okabe-Ito colors. The dashes tell the outcomes apart in grayscale too.
_STYLES = {
    "ignored": _Style("#BBBBBB", (0, (4, 1, 1, 1))),
    "true": _Style("#56B4E9", "solid"),
    "false": _Style("#D55E00", (0, (4, 1.5))),
    "missed": _Style("#F0E442", (0, (1, 1))),
}


def draw_image(
    result: Evaluation,
    image: Id,
    ax: Axes | None = None,
    *,
    image_directory: PathLike | None = None,
    min_score: float = DEFAULT_MIN_SCORE,
    threshold: float | None = None,
) -> Axes:
    """Draw an image with its true and false detections, and its missed and ignored objects.

    Args:
        result: The evaluation to draw.
        image: A name or id, as `find_worst_images` gives it.
        ax: The axes to draw on. By default, those of a new pyplot figure.
        image_directory: Searched recursively for the image. By default, that of the data.yaml.
            Without the file, the canvas is blank.
        min_score: Detections with a lower score are omitted, unless use_scores was False.
        threshold: By default 0.5, or the first threshold if 0.5 is not among them.

    Returns:
        The axes.
    """
    painter = _Painter(result, [image], image_directory, min_score, threshold)
    if ax is None:
        from matplotlib import pyplot  # selects a back end, which the command does not need

        ax = pyplot.subplots(layout="constrained")[1]
    handles = painter.draw_panel(0, ax)
    ax.legend(
        handles=handles, loc="upper center", bbox_to_anchor=(0.5, -0.02), ncols=4, frameon=False
    )
    return ax


def draw_worst_images(
    result: Evaluation,
    count: int = 6,
    *,
    image_directory: PathLike | None = None,
    min_score: float = DEFAULT_MIN_SCORE,
    threshold: float | None = None,
) -> Figure:
    """Create the sheet that `ioukit eval --draw-worst` saves.

    Args:
        result: The evaluation to draw.
        count: The maximum number of images, up to 100.
        image_directory: As for `draw_image`.
        min_score: As for `draw_image`.
        threshold: As for `draw_image`.

    Returns:
        A figure with the images of `find_worst_images`, worst first.
    """
    count = validate_integer(count, "count", minimum=1, maximum=MAX_SHEET_IMAGES)
    rows = result.find_worst_images(count, threshold=threshold, min_score=min_score)
    painter = _Painter(result, [x["image"] for x in rows], image_directory, min_score, threshold)
    column_count = math.ceil(math.sqrt(len(rows) or 1))
    row_count = math.ceil(len(rows) / column_count) or 1
    sheet = Figure(figsize=(5 * column_count, 4.4 * row_count + 0.4), layout="constrained")
    handles: dict[object, Line2D] = {}
    for index in range(len(rows)):
        ax = sheet.add_subplot(row_count, column_count, index + 1)
        handles |= {x.get_label(): x for x in painter.draw_panel(index, ax)}
    if handles:
        sheet.legend(handles=handles.values(), loc="outside lower center", ncols=4, frameon=False)
    else:
        sheet.text(0.5, 0.5, "No image has an error", ha="center")
    return sheet


def format_label(name: object, max_length: int = _MAX_LABEL_LENGTH) -> str:
    text = "".join(x if x.isprintable() else " " for x in str(name))
    if len(text) <= max_length:
        return text
    # Long names often differ only at their end.
    return f"{text[: max_length - 7]}…{text[-6:]}"


class _Painter:
    """Finds the matches and the files once, for several images."""

    def __init__(
        self,
        result: Evaluation,
        images: list[Id],
        directory: PathLike | None,
        min_score: float,
        threshold: float | None,
    ) -> None:
        self._dataset, self._use_scores = result._dataset, result.use_scores
        objects, detections = self._dataset.ground_truth, self._dataset.detections
        if FORMATS[objects.shapes.fmt].dimensions != 2:
            raise ValueError(f"only 2-D shapes can be drawn; got the format {objects.shapes.fmt!r}")
        self._indices = list(map(self._find_image, images))
        self._paths = self._find_files(directory)
        outcomes = result._find_outcomes(threshold)
        min_score = validate_number(min_score, "min_score")
        true_rows, false_rows, missed_rows = outcomes.split_outcomes(min_score)
        self._layers = [
            ("ignored", objects, np.flatnonzero(~outcomes.is_counted)),
            ("ignored", detections, outcomes.select_confident(IGNORED, min_score)),
            ("true", detections, true_rows),
            ("false", detections, false_rows),
            ("missed", objects, missed_rows),
        ]

    def draw_panel(self, position: int, ax: Axes) -> list[Line2D]:
        """Draw one of the images, and return the legend's handles."""
        index, counts = self._indices[position], dict.fromkeys(_STYLES, 0)
        layers = [(name, x, rows[x.image_indices[rows] == index]) for name, x, rows in self._layers]
        shape_count = sum(len(rows) for _, _, rows in layers)
        size = self._draw_background(ax, index, self._paths[position])
        for name, instances, rows in layers:
            counts[name] += len(rows)
            # Where labels would hide the image, only the errors get them.
            label_count = len(rows) if name in ("false", "missed") else shape_count
            self._draw_shapes(ax, instances, rows, _STYLES[name], label_count <= _MAX_LABELS, size)
        ax.autoscale_view()
        summary = ", ".join(f"{counts[name]} {name}" for name in ("true", "false", "missed"))
        summary += " (no image file)" * (self._paths[position] is None)
        name = format_label(self._dataset.images[index], _MAX_TITLE_LENGTH)
        ax.set_title(f"{name}\n{summary}", fontsize=10, pad=12, **_TEXT)
        return [
            Line2D([], [], color=color, linestyle=dashes, linewidth=2, label=name, gapcolor="black")
            for name, (color, dashes) in _STYLES.items()
            if counts[name] or name != "ignored"
        ]

    def _find_image(self, image: Id) -> int:
        image = image.item() if isinstance(image, np.generic) else image
        for keys in self._dataset.images, self._dataset.image_ids:
            if image in keys:
                return keys.index(image)
        if (index := int(match_ids_to_names([str(image)], self._dataset.images)[0])) < 0:
            raise ValueError(
                "image must be the name or id of one evaluated image "
                f"({format_sample(self._dataset.images)}); got {image!r}"
            )
        return index

    def _find_files(self, directory: PathLike | None) -> list[Path | None]:
        if directory is not None and not Path(directory).is_dir():
            option = format_option("image_directory")
            raise ValueError(f"{option} must be a directory; got {str(directory)!r}")
        directory = directory or self._dataset.metadata.get("image_directory")
        if directory is None or not Path(directory).is_dir():
            return [None] * len(self._indices)
        file_names = files.list_images(Path(directory))
        names = [self._dataset.images[index] for index in self._indices]
        indices = match_ids_to_names(names, file_names).tolist()
        if AMBIGUOUS in indices:
            raise ValueError(
                f"{directory} has several files for the image {names[indices.index(AMBIGUOUS)]!r}. "
                f"Give one with only the evaluated images as {format_option('image_directory')}"
            )
        return [Path(directory, file_names[index]) if index >= 0 else None for index in indices]

    def _draw_background(self, ax: Axes, index: int, path: Path | None) -> Any:
        """Return the width and height, or None if the shapes determine them."""
        sizes = self._dataset.image_sizes
        size = None if sizes is None or np.isnan(sizes[index]).any() else sizes[index]
        if path is not None:
            pixels, file_size = _read_image(path)
            # The file may be a resized copy of the image that was labeled.
            size = file_size if size is None else size
            ax.imshow(pixels, extent=(0, size[0], size[1], 0), cmap="gray")
        if size is None:
            ax.update_datalim([(0, 0)])
            ax.yaxis.set_inverted(True)
        else:
            ax.set(xlim=(0, size[0]), ylim=(size[1], 0))
        ax.set(aspect="equal", facecolor="0.93", xticks=[], yticks=[])
        return size

    def _draw_shapes(
        self,
        ax: Axes,
        instances: Instances,
        rows: Array,
        style: _Style,
        has_labels: bool,
        size: Any,
    ) -> None:
        shapes, lines = instances.shapes.take(rows), []
        for row, outlines in zip(rows, _list_outlines(shapes), strict=True):
            outlines = [x for x in outlines if np.isfinite(x).all()]
            lines += outlines
            if has_labels and outlines:
                text = format_label(self._dataset.classes[instances.class_indices[row]])
                if instances.scores is not None and self._use_scores:
                    text += f" {instances.scores[row]:.2f}"
                # Above a detection and below an object, so that a close pair shows both.
                sign, side = (-1, "top") if instances.scores is None else (1, "bottom")
                points = np.concatenate(outlines)
                point = points[np.lexsort((points[:, 0], sign * points[:, 1]))[0]]
                x, y = point if size is None else point.clip(0, size)
                box = {"facecolor": style.color, "linewidth": 0, "pad": 1}
                ax.text(x, y, text, size=7, va=side, bbox=box, in_layout=False, **_TEXT)
        if FORMATS[shapes.fmt].keypoint_count and len(rows):
            lines += _draw_keypoints(ax, shapes, style, instances.scores is None)
        # The dark line keeps each color visible on any image.
        ax.add_collection(LineCollection(lines, colors="black", linewidths=2.6, alpha=0.7))
        ax.add_collection(
            LineCollection(lines, colors=style.color, linestyles=[style.dashes], lw=1.6)
        )


def _list_outlines(shapes: Shapes) -> Iterator[list[Array]]:
    """Yield each shape's closed lines."""
    if shapes.masks is not None:
        for row, (x, y, width, height) in enumerate(shapes.values.astype(int)):
            mask = shapes.masks.take(np.array([row]))
            pixels = mask.decode().render(*mask.sizes[0])[0, y : y + height, x : x + width]
            contours: Any = contour_generator(z=np.pad(pixels, 1), line_type="Separate").lines(0.5)
            yield [line + np.array([x, y]) - 0.5 for line in contours]
        return
    if FORMATS[shapes.fmt].keypoint_count:
        shapes = Shapes("xyxy", shapes.values[:, :4].copy())
    polygons = shapes.convert("polygon")
    assert polygons.offsets is not None
    for start, stop in pairwise(polygons.offsets):
        yield [polygons.values[[*range(start, stop), start]]]


def _draw_keypoints(ax: Axes, poses: Shapes, style: _Style, are_objects: bool) -> list[Array]:
    """Draw the points, and return the limbs. An object has only its labeled keypoints."""
    keypoints = poses.values[:, 5:].reshape(len(poses), -1, 3)
    is_drawn = keypoints[..., 2] > 0
    is_drawn |= ~is_drawn.any(axis=1, keepdims=True) & (not are_objects)
    points = np.where(is_drawn[..., None], keypoints[..., :2], np.nan)
    x, y = points[is_drawn].T
    ax.scatter(x, y, s=12, color=style.color, edgecolors="black", lw=0.5, zorder=2.5)
    paths = _COCO_SKELETON if points.shape[1] == 17 else ()
    return [pose[list(path)] for pose in points for path in paths]


def _read_image(path: Path) -> tuple[Array, Any]:
    """Return the pixels, reduced for display, and the full size after EXIF orientation."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
            # Converting 16-bit or floating-point gray to RGB would clip it.
            image = image.convert("F" if image.mode[0] in "IF" else "RGB")
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path}: expected an image file that Pillow can read; {error}") from None
    size = image.size
    image.thumbnail((_MAX_IMAGE_SIDE, _MAX_IMAGE_SIDE))
    return np.asarray(image), size
