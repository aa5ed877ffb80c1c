"""Read a directory of images with Pascal VOC labels, and split it."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from ioukit.evaluation._data.annotations import format_sample
from ioukit.evaluation._read import Input, read_input
from ioukit.evaluation._read.files import (
    IMAGE_EXTENSION,
    list_files,
    read_lines,
    strip_image_extension,
)

SPLITS = ("train", "val", "test")


@dataclass
class Dataset:
    names: list[str]
    classes: list[str]
    pixels: torch.Tensor
    """(images, height, width, 3) bytes, all resized to one size."""
    ground_truth: list[dict[str, torch.Tensor]]
    """Each image's "boxes", as xyxy in its resized pixels, and "labels"."""
    splits: dict[str, list[int]]
    split_description: str


def load_dataset(directory: Path, size: tuple[int, int]) -> Dataset:
    label_directory = find_subdirectory(directory, "annotations", "labels")
    if ".xml" not in list_files(label_directory).find_label_suffixes():
        raise ValueError(
            f"{label_directory}: expected Pascal VOC .xml files; got none. Pass a directory that "
            "contains JPEGImages and Annotations, or images and labels, or images beside their "
            "XML files"
        )
    voc = read_input(Input("truth", label_directory, "voc"))
    names, corners = list(voc.images), voc.shapes.compute_bounding_boxes().values
    splits, split_description = split_images(directory, names)
    for name, images in splits.items():
        if not np.isin(voc.image_indices, images).any():
            raise ValueError(
                f"{directory}: expected objects in the {name} split ({split_description}); got "
                f"none in its {len(images)} images"
            )
    pixels, ground_truth = np.empty((len(names), size[1], size[0], 3), np.uint8), []
    for i, path in enumerate(
        find_image_paths(find_subdirectory(directory, "jpegimages", "images"), names)
    ):
        image = read_image(path, voc.image_sizes[i])
        pixels[i] = image.resize(size, Image.Resampling.BILINEAR)
        rows = voc.image_indices == i
        # Scaling an axis changes neither IoU nor GIoU, so AP can be computed at this size.
        boxes = corners[rows] * np.tile(np.divide(size, image.size), 2)
        ground_truth.append(
            {
                "boxes": torch.tensor(boxes).float(),
                "labels": torch.tensor(voc.class_indices[rows]).long(),
            }
        )
    return Dataset(
        names, list(voc.classes), torch.from_numpy(pixels), ground_truth, splits, split_description
    )


def find_subdirectory(directory: Path, *names: str) -> Path:
    """The first of `names` that exists, ignoring case, or else `directory` itself."""
    entries = {entry.name.lower(): entry for entry in directory.iterdir() if entry.is_dir()}
    return next((entries[name] for name in names if name in entries), directory)


def find_image_paths(directory: Path, names: list[str]) -> list[Path]:
    files_by_name = defaultdict(list)
    for path in sorted(directory.iterdir()):
        if IMAGE_EXTENSION.search(path.name):
            files_by_name[strip_image_extension(path.name)].append(path.name)
    for name in names:
        if len(files_by_name[name]) != 1:
            raise ValueError(
                f"{directory}: expected one image for {name}.xml; got "
                f"{format_sample(files_by_name[name])}"
            )
    return [directory / files_by_name[name][0] for name in names]


def read_image(path: Path, labelled_size: np.ndarray) -> Image.Image:
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path}: expected an image; {error}") from None
    if image.mode.startswith(("I", "F")):  # converting would clip them to white
        raise ValueError(f"{path}: expected 8 bits for each channel; got the mode {image.mode}")
    if (labelled_size > 0).all() and tuple(labelled_size) != image.size:
        raise ValueError(
            f"{path}: expected the <size> in its labels, {labelled_size[0]:g} x "
            f"{labelled_size[1]:g}; got {image.width} x {image.height}"
        )
    return image.convert("RGB")


def split_images(directory: Path, names: list[str]) -> tuple[dict[str, list[int]], str]:
    """Each split's image indices, and a description of how they were selected."""
    list_paths = {name: directory / "ImageSets" / "Main" / f"{name}.txt" for name in SPLITS}
    if not all(path.exists() for path in list_paths.values()):
        order = np.random.default_rng(0).permutation(len(names))
        parts = np.split(order, [len(names) * 3 // 5, len(names) * 4 // 5])
        splits = {name: sorted(part.tolist()) for name, part in zip(SPLITS, parts, strict=True)}
        return splits, "at random, as ImageSets/Main lacks train.txt, val.txt or test.txt"
    index = {name: i for i, name in enumerate(names)}
    split_by_image: dict[int, str] = {}
    for name, path in list_paths.items():
        for line_number, line in enumerate(read_lines(path), 1):
            if not (image := strip_image_extension(line.strip())):
                continue
            location = f"{path}, line {line_number}"
            if image not in index:
                raise ValueError(f"{location}: expected an image that has labels; got {image!r}")
            if (first_split := split_by_image.setdefault(index[image], name)) != name:
                raise ValueError(
                    f"{location}: {image!r} is in {first_split}.txt too. Keep it in one split"
                )
    splits = {
        name: sorted(i for i in split_by_image if split_by_image[i] == name) for name in SPLITS
    }
    return splits, "as listed in ImageSets/Main"
