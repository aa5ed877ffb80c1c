"""Image sizes and image lists, which some formats do not contain."""

import importlib
import math
import operator
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ioukit._utils.typing import Array
from ioukit.evaluation._data.annotations import Annotations, Id, format_option, format_sample
from ioukit.evaluation._data.names import AMBIGUOUS, PathIndex
from ioukit.evaluation._read import files
from ioukit.evaluation._read.csv_table import CsvTable

Size = tuple[float, float]
SizeLookup = Callable[[str], Size | None]
"""Return the width and height of the image with a name, if known."""

_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)


def read_yaml(path: Path) -> dict[str, Any]:
    text = files.decode_text(files.read_bytes(path), path)
    yaml = _import_optional("yaml", "pyyaml", f"Reading {path}")
    try:
        # The base loader builds only strings, lists and dicts: a class named "no" stays "no".
        content = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path}: expected YAML; {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path}: expected a YAML mapping with `names`")
    return {key: value for key, value in content.items() if value not in ("", "null", "~")}


def _import_optional(module: str, package: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ImportError(f"{purpose} requires {package}: pip install {package}") from None


def read_image_list(images: Any) -> list[Id]:
    """Return ids or names, from a list or from a file such as VOC's ImageSets/Main/val.txt."""
    if isinstance(images, str | os.PathLike):
        images = filter(None, map(str.strip, files.read_lines(Path(images))))
    try:
        keys = [
            files.strip_image_extension(x) if isinstance(x, str) else operator.index(x)
            for x in images
        ]
    except TypeError:
        raise TypeError("images must be a path, or a list of names or integer ids") from None
    if not keys:
        raise ValueError(f"{format_option('images')} must name at least one image; got none")
    return list(dict.fromkeys(keys))


def read_image_sizes(sizes: Any) -> SizeLookup:
    if isinstance(sizes, str) and (match := re.fullmatch(r"(\d+) *[xX,] *(\d+)", sizes)):
        sizes = match.groups()
    if isinstance(sizes, Mapping):
        table = {str(k): _validate_size(v, f"image_sizes[{k!r}]") for k, v in sizes.items()}
        return _build_lookup(table, table.__getitem__)
    if not isinstance(sizes, str | os.PathLike):
        size = _validate_size(sizes, "image_sizes")
        return lambda _: size
    path = Path(sizes)
    if not path.exists():
        raise ValueError(
            f"{format_option('image_sizes')} must be a directory of images, a CSV file or one size "
            f"such as 640x480; {path} does not exist"
        )
    if not path.is_dir():
        table = _read_size_table(path)
        return _build_lookup(table, table.__getitem__)
    return _build_lookup(files.list_images(path), lambda name: read_image_size(path / name))


def _build_lookup(file_names: Iterable[str], get_size: Callable[[str], Size]) -> SizeLookup:
    """Match names as images are matched. Several matching files must agree on the size."""
    groups = defaultdict(list)
    for file_name in file_names:
        groups[files.strip_image_extension(file_name)].append(file_name)
    index, entries = PathIndex(list(groups)), list(groups.values())

    def find_size(name: str) -> Size | None:
        position = index.find(name, prefer_exact=True)
        positions = index.find_by_stem(name) if position == AMBIGUOUS else [position]
        matches = [file_name for i in positions if i >= 0 for file_name in entries[i]]
        if len(sizes := set(map(get_size, matches))) > 1:
            raise ValueError(
                f"{format_option('image_sizes')} has several sizes for the image {name!r}: "
                f"{format_sample(matches)}"
            )
        return next(iter(sizes), None)

    return find_size


def _validate_size(size: Any, location: str) -> Size:
    try:
        width, height = map(float, [size] if isinstance(size, str) else size)
    except (TypeError, ValueError):
        width = height = math.nan
    if not (0 < width < math.inf and 0 < height < math.inf):
        raise ValueError(f"{location}: expected a positive width and height; got {size!r}")
    return width, height


def _read_size_table(path: Path) -> dict[str, Size]:
    table, sizes = CsvTable(path), dict[str, Size]()
    if not table.fields.keys() >= {"image", "width", "height"}:
        raise table.make_column_error("the columns file_name, width and height")
    names, indices = table.get_keys("image")
    sides = (table.get_numbers(field).tolist() for field in ("width", "height"))
    for row, size in enumerate(zip(*sides, strict=True)):
        name, is_valid = names[indices[row]], all(x > 0 and x.is_integer() for x in size)
        if name is not None and (sizes.setdefault(str(name), size) != size or not is_valid):
            raise ValueError(
                f"{table.locate(row)}: expected one positive integer width and height for "
                f"{name!r}; got {size}"
            )
    return sizes


def fill_image_sizes(
    annotations: Annotations, images: Sequence[Id], sizes: Array, get_size: SizeLookup | None
) -> None:
    """Look up the images that have rows, and write them into `sizes`, where NaN is unknown."""
    for index in np.unique(annotations.image_indices):
        if size := get_size and get_size(str(images[index])):
            sizes[index] = size
        elif np.isnan(sizes[index]).any():
            raise ValueError(
                f"{annotations.source} has normalized coordinates, but the size of "
                f"{images[index]!r} is unknown. Give {format_option('image_sizes')}: the "
                "directory of images, a CSV file of file_name,width,height, or one size such "
                "as 640x480"
            )


def read_image_size(path: Path) -> Size:
    """Return the size after EXIF orientation, which is the size that labels refer to."""
    pillow = _import_optional("PIL.Image", "pillow", f"Reading the size of {path}")
    try:
        with pillow.open(path) as image:
            # The PNG plugin's own method would decode the pixels.
            orientation = pillow.Image.getexif(image).get(pillow.ExifTags.Base.Orientation)
            if orientation not in _TRANSPOSING_ORIENTATIONS:
                image.verify()
                return image.width, image.height
            # Pillow's TIFF plugin applies the orientation itself, and its other plugins do not.
            oriented = importlib.import_module("PIL.ImageOps").exif_transpose(image)
            return oriented.width, oriented.height
    except pillow.DecompressionBombError as error:
        raise ValueError(f"{path}: {error} List its size in a CSV file") from None
    except (OSError, SyntaxError) as error:  # a damaged PNG raises either
        raise ValueError(f"{path}: expected an image file that Pillow can read; {error}") from None
