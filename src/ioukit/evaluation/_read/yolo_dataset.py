"""An Ultralytics data.yaml: the images, labels, class names and image sizes of one split."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import compress, islice
from pathlib import Path

import numpy as np

from ioukit._utils.names import make_choice_error
from ioukit._utils.typing import Array
from ioukit.evaluation._data.annotations import Annotations, format_option
from ioukit.evaluation._read import files, metadata, yolo
from ioukit.evaluation._read.classes import apply_class_names
from ioukit.evaluation._read.coco import is_coco
from ioukit.evaluation._read.files import FileList, Input

_SPLIT_KEYS = ("train", "val", "valid", "validation", "test", "minival")
_VALIDATION_KEYS = ("val", "valid", "validation")
_SAMPLE_ROW_COUNT = 1000
# Ultralytics' loader skips an image that fails any of these limits.
_IMAGE_SUFFIX = re.compile(r"\.(avif|bmp|dng|hei[cf]|jp2|jpe?g|mpo|png|tiff?|webp)", re.IGNORECASE)
_MIN_IMAGE_SIDE = 10
_MIN_COORDINATE, _MAX_COORDINATE = -0.01, 1.01


class YoloDataset:
    def __init__(self, request: Input) -> None:
        assert request.path is not None
        if request.file_format not in (None, *yolo.YOLO_FORMATS):
            raise make_choice_error("truth_format", request.file_format, yolo.YOLO_FORMATS)
        self._request, self._path = request, request.path
        self._config = metadata.read_yaml(self._path)
        self._format = request.file_format or "yolo"
        if self._format == "yolo" and "kpt_shape" in self._config:
            self._format = "yolo-pose"
        self._images = self._list_images(request.split or "val")

    def infer_detection_format(self, request: Input) -> str | None:
        """Return the format of Ultralytics' predictions.json or save_txt output, or None."""
        if is_coco(request):
            return None if isinstance(request.source, Mapping) else "ultralytics"
        if request.path is None or request.file_list.find_label_suffixes() != [".txt"]:
            return None
        if self._format != "yolo" or request.iou_type == "segm":
            return self._resolve_format(is_oriented=False)
        paths = [path for path, _ in request.file_list.select_suffix(".txt").files]
        lengths = (len(line.split()) for path in paths for line in files.read_lines(path))
        is_oriented = set(islice(filter(None, lengths), _SAMPLE_ROW_COUNT)) == {10}
        return "yolo-obb" if is_oriented else "yolo"

    def read_labels(self, is_oriented: bool = False) -> Annotations:
        labels = self._find_label_files()
        labeled = np.flatnonzero([path is not None for path in labels]).astype(np.int32)
        names = list(self._images)
        file_list = FileList(self._path, [(x, names[i]) for i, x in enumerate(labels) if x])
        label_rows = yolo.YoloRows(self._request, file_list, self._resolve_format(is_oriented))
        numbers, sizes = label_rows.table.get_numbers(), self._read_sizes()
        annotations = replace(
            label_rows.build_annotations(self._config),
            image_names=names,
            image_sizes=sizes,
            lists_all_images=True,
            is_directory=False,
            is_single_split=True,
        )
        annotations.metadata["image_directory"] = str(self._image_directory)
        annotations.image_indices = labeled.take(annotations.image_indices)
        is_rejected = sizes.min(axis=1) < _MIN_IMAGE_SIDE
        is_valid = self._find_valid_rows(annotations, *numbers)
        class_count, class_ids = self._count_classes(), list(map(int, annotations.classes))
        is_valid &= np.less(class_ids, class_count)[annotations.class_indices]
        is_rejected[annotations.image_indices[~is_valid]] = True
        if is_rejected.all():
            location = self._path if is_valid.all() else annotations.locate(int(is_valid.argmin()))
            raise ValueError(
                f"{location}: Ultralytics rejects every image. Expected normalized coordinates, "
                "from 0 to 1, class numbers that have a name, counted from 0, files that do not "
                "mix boxes and polygons, and images of a type that it reads, with sides of "
                f"{_MIN_IMAGE_SIDE} pixels or more"
            )
        is_kept = ~is_rejected[annotations.image_indices]
        rows = _find_distinct_rows(annotations, *numbers)
        annotations = annotations.take(rows[is_kept[rows]])
        annotations.class_ids = [x for x in class_ids if x < class_count]  # they ascend
        annotations.counts["objects_rejected"] = int((~is_kept).sum())
        annotations.counts["objects_repeated"] = int(is_kept.sum()) - len(annotations)
        annotations.rejected_images = frozenset(compress(names, is_rejected))
        annotations.counts["images_without_labels"] = int((~np.delete(is_rejected, labeled)).sum())
        annotations.counts["images_repeated"] = self._repeated_count
        class_names = self._request.class_names
        if class_names is None and "names" in self._config:
            class_names = self._path
        return apply_class_names(annotations, class_names, "truth")

    def _resolve_format(self, is_oriented: bool) -> str:
        """Ultralytics reads any longer row as a polygon, unless the data set declares keypoints."""
        return self._format if self._format != "yolo" else "yolo-obb" if is_oriented else "yolo-seg"

    def _count_classes(self) -> float:
        """Return the file's number of classes, or infinity if the user names them."""
        names, count = self._config.get("names"), str(self._config.get("nc"))
        if self._request.class_names is not None:
            return np.inf
        if isinstance(names, dict):
            return max((int(key) + 1 for key in names if key.isdecimal()), default=np.inf)
        if isinstance(names, list):
            return len(names)
        return int(count) if count.isdecimal() else np.inf

    def _find_valid_rows(self, annotations: Annotations, numbers: Array, lengths: Array) -> Array:
        """Return whether Ultralytics' loader accepts each row, given the rows' own numbers."""
        boxes, images = annotations.shapes, annotations.image_indices
        if boxes.offsets is not None:
            boxes = boxes.compute_bounding_boxes().convert("cxcywh")
        values = boxes.values
        is_valid: Array = (values >= _MIN_COORDINATE).all(axis=1)
        is_valid[boxes.find_invalid_rows()] = False
        if self._format != "yolo-pose":  # a file must not mix boxes and polygons
            is_valid &= (lengths != 4) | ~np.isin(images, images[lengths > 5])
        elif len(set(lengths)) == 1 and lengths[0] > 4:  # the upper limit is for keypoints alone
            values = numbers.reshape(len(lengths), -1)[:, 4:]
            if self._config.get("kpt_shape", "3")[-1] == "3" and values.shape[1] % 3 == 0:
                points = values.reshape(len(lengths), -1, 3)
                values = (points[..., :2] * (points[..., 2:] != 0)).reshape(len(lengths), -1)
        is_valid &= ((values >= _MIN_COORDINATE) & (values <= _MAX_COORDINATE)).all(axis=1)
        return is_valid

    def _list_images(self, split: str) -> dict[str, Path]:
        """Return each image by its path from their common directory, without the extension."""
        keys = (split, *_VALIDATION_KEYS) if split in _VALIDATION_KEYS else (split,)
        entries = next((self._config[key] for key in keys if self._config.get(key)), None)
        entries = [entries] if isinstance(entries, str) else entries
        if not isinstance(entries, list) or not all(isinstance(x, str) for x in entries):
            splits = ", ".join(key for key in _SPLIT_KEYS if self._config.get(key)) or "none"
            raise ValueError(
                f"{self._path}: expected `{split}`, as a path or a list of paths. Select a split "
                f"with {format_option('split')}; the file has: {splits}"
            )
        paths = [path for entry in entries for path in _list_entry(self._resolve_entry(entry))]
        if not paths:
            raise ValueError(f"{self._path}: expected images in the split {split!r}; got none")
        self._image_directory = root = Path(os.path.commonpath([path.parent for path in paths]))
        images: dict[str, Path] = {}
        self._repeated_count = len(paths) - len(set(paths))
        for path in sorted(paths, key=lambda x: not _IMAGE_SUFFIX.fullmatch(x.suffix)):
            name = files.strip_image_extension("/".join(path.parts[len(root.parts) :]))
            first = images.setdefault(name, path)
            if first != path and _IMAGE_SUFFIX.fullmatch(path.suffix):
                raise ValueError(f"{first} and {path} have the same label file. Remove one")
        return images

    def _resolve_entry(self, entry: str) -> Path:
        directory, root = self._path.parent, Path(str(self._config.get("path") or "")).expanduser()
        entry = entry.replace("\\", "/")
        # Ultralytics also looks in the working directory, and in a `datasets` directory.
        roots = [directory / root, *([root, "datasets" / root] if root.parts else []), directory]
        # Roboflow writes ../valid/images for a directory beside the file.
        candidates = [x / y for x in roots for y in (entry, entry.removeprefix("../"))]
        for candidate in candidates:
            if candidate.exists():
                return _make_absolute(candidate)
        raise ValueError(
            f"{self._path}: {candidates[0]} does not exist. Set `path` to the data set's directory"
        )

    def _find_label_files(self) -> list[Path | None]:
        """Replace the last `images` in each path by `labels`, and the extension by .txt."""
        listings: dict[Path, dict[str, Path]] = {}
        labels = []
        for image in self._images.values():
            if (listing := listings.get(image.parent)) is None:
                head, separator, tail = f"{image.parent.as_posix()}/".rpartition("/images/")
                directory = Path(f"{head}/labels/{tail}") if separator else image.parent
                paths = sorted(directory.iterdir()) if directory.is_dir() else []
                paths = [path for path in paths if path.suffix.lower() == ".txt"]
                # An exact name takes precedence over one that differs in letter case.
                listing = {x.stem.casefold(): x for x in paths} | {f"/{x.stem}": x for x in paths}
                listings[image.parent] = listing
            labels.append(listing.get(f"/{image.stem}") or listing.get(image.stem.casefold()))
        if not any(labels):
            raise ValueError(
                f"{self._path}: expected label files for images such as {image}, at the same "
                "path with `labels` for `images` and the extension .txt; got none"
            )
        return labels

    def _read_sizes(self) -> Array:
        """Return 0 for a file that Ultralytics cannot read."""
        sizes, errors = np.zeros((len(self._images), 2)), []
        for index, path in enumerate(self._images.values()):
            try:
                if _IMAGE_SUFFIX.fullmatch(path.suffix):
                    sizes[index] = metadata.read_image_size(path)
            except (OSError, ValueError) as error:
                errors.append(error)
            self._request.progress("Reading image sizes", index + 1, len(sizes))
        if errors and not sizes.any():
            raise errors[0]
        return sizes


def _make_absolute(path: Path) -> Path:
    return Path(os.path.normpath(path.absolute()))  # resolving links could remove `images`


def _list_entry(path: Path) -> list[Path]:
    """Return the images in a directory, those that a text file lists, or one image."""
    if files.IMAGE_EXTENSION.search(path.name) and path.is_file():
        return [path]
    if path.is_dir():
        return [path / name for name in files.list_images(path)]
    lines = [line.strip().replace("\\", "/") for line in files.read_lines(path) if line.strip()]
    roots = [path.parent if x[:2] == "./" or (path.parent / x).exists() else Path() for x in lines]
    return [_make_absolute(root / line) for root, line in zip(roots, lines, strict=True)]


def _find_distinct_rows(annotations: Annotations, numbers: Array, lengths: Array) -> Array:
    """Ultralytics' loader keeps one of several identical rows. Equal bounds are not enough."""
    content, ends = numbers.astype(np.float32).tobytes(), 4 * lengths.cumsum()
    columns = annotations.image_indices, annotations.class_indices, ends - 4 * lengths, ends
    first_rows: dict[tuple[int, int, bytes], int] = {}
    for row, (image, label, start, end) in enumerate(np.column_stack(columns).tolist()):
        first_rows.setdefault((image, label, content[start:end]), row)
    return np.array(list(first_rows.values()), np.int64)
