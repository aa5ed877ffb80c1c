"""Find and read annotation files."""

import codecs
import os
import re
import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from io import BufferedReader
from pathlib import Path
from typing import Any

from ioukit.evaluation._data.annotations import (
    Annotations,
    Progress,
    Role,
    format_sample,
    ignore_progress,
)

MAX_INPUT_BYTES = 16 << 30
"""For a file or a directory. 300 results for each of 80,000 images take about 3 GB."""

IMAGE_EXTENSION = re.compile(
    r"\.(jpe?g|jp2|jfif|png|bmp|tiff?|webp|gif|p[bgpf]m|hei[cf]|avif|dng|mpo|dcm)$", re.IGNORECASE
)
_LINE_BREAK = re.compile(r"\r\n?|\n")
# Labeling tools write these beside the labels.
_METADATA_FILE = re.compile(
    r"((predefined_)?classes|labels|readme(\.\w+)?)\.txt", re.IGNORECASE | re.ASCII
)


@dataclass(frozen=True)
class Input:
    """One of `ik.evaluate`'s two inputs, with its options."""

    role: Role
    source: Any
    file_format: str | None = None
    class_names: Any = None
    fmt: str | None = None
    progress: Progress = ignore_progress
    iou_type: str = "bbox"
    extra_columns: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The protocol's columns, each with the shape of one row."""
    ground_truth: Annotations | None = None
    """For detections: the other input, whose image sizes their polygons need."""
    use_scores: bool = True
    omits_scores: bool = False
    """The detections are in the ground truth's format."""
    split: str | None = None
    cache: dict[Any, Any] = field(default_factory=dict, compare=False)
    """What a reader keeps for reading the same source in the other role."""

    @property
    def has_scores(self) -> bool:
        return self.role == "detection" and not self.omits_scores

    @property
    def row_kind(self) -> str:
        """The prefix of this input's keys in `counts`."""
        return "detections" if self.role == "detection" else "objects"

    @property
    def path(self) -> Path | None:
        return Path(self.source) if isinstance(self.source, str | os.PathLike) else None

    @cached_property
    def name(self) -> str:
        """The input's name in error messages."""
        return str(self.path or ("detections" if self.role == "detection" else "truth"))

    @cached_property
    def file_list(self) -> "FileList":
        return list_files(Path(self.source), self.class_names)

    @property
    def is_yaml(self) -> bool:
        return self.has_suffix(".yaml", ".yml")

    def has_suffix(self, *suffixes: str) -> bool:
        path = self.path
        return path is not None and path.suffix.lower() in suffixes and not path.is_dir()


@dataclass(frozen=True)
class FileList:
    root: Path
    """The directory, or the single file, that the user named."""
    files: list[tuple[Path, str]]
    """Each file's path, and its relative path without the extension."""
    skipped_count: int = 0

    def find_label_suffixes(self) -> list[str]:
        """Return the suffixes of label files at the lowest depth that has any."""
        entries = {(name.count("/"), path.suffix.lower()) for path, name in self.files}
        labels = sorted(entry for entry in entries if entry[1] in (".txt", ".xml"))
        return [suffix for depth, suffix in labels if depth == labels[0][0]]

    def select_suffix(self, suffix: str) -> "FileList":
        """Keep the files of one type. Only an empty directory may have none."""
        paths: dict[str, Path] = {}
        others = []
        for path, name in self.files:
            if path.suffix.lower() != suffix:
                others.append(path.name)
                continue
            if (first := paths.setdefault(strip_image_extension(name), path)) is not path:
                raise ValueError(f"{first} and {path} are for the same image. Remove one")
        if self.files and not paths:
            raise ValueError(
                f"{self.root} must be a .json file, or a directory of .xml or .txt files; found no "
                f"{suffix} file, only {format_sample([path.name for path, _ in self.files])}"
            )
        _check_size(self.root, sum(path.stat().st_size for path in paths.values()))
        skipped_count = self.skipped_count + sum(not IMAGE_EXTENSION.search(x) for x in others)
        return FileList(self.root, [(path, name) for name, path in paths.items()], skipped_count)


def strip_image_extension(file_name: str) -> str:
    """Other dots are part of the name. Backslashes become slashes."""
    return IMAGE_EXTENSION.sub("", file_name.replace("\\", "/"))


def list_images(directory: Path) -> list[str]:
    """Return the relative paths of the image files under a directory."""
    names = (prefix + name for _, prefix, name in _walk_directory(directory))
    return list(filter(IMAGE_EXTENSION.search, names))


def _walk_directory(
    directory: Path, prefix: str = "", ancestors: frozenset[Path] = frozenset()
) -> Iterator[tuple[Path, str, str]]:
    """Yield each file that is not hidden, with its relative directory and name. Follow links."""
    if (resolved := directory.resolve()) in ancestors:
        return
    for entry in sorted(os.scandir(directory), key=lambda x: os.path.normcase(x.name)):
        if entry.name.startswith(".") or entry.name == "__MACOSX":
            continue
        path = directory / entry.name
        if path.is_dir() if entry.is_symlink() else entry.is_dir():
            yield from _walk_directory(path, f"{prefix}{entry.name}/", ancestors | {resolved})
        else:
            yield path, prefix, entry.name


def list_files(root: Path, class_names: Any = None) -> FileList:
    """List a directory recursively, without metadata files such as `class_names`."""
    if not stat.S_ISDIR(root.stat().st_mode):
        return FileList(root, [(root, root.stem)])
    names_path = Path(class_names) if isinstance(class_names, str | os.PathLike) else None
    entries, skipped_count = [], 0
    for path, prefix, name in _walk_directory(root):
        is_names = names_path and name == names_path.name and path.samefile(names_path)
        if is_names or _METADATA_FILE.fullmatch(name):
            skipped_count += 1
        else:
            entries.append((path, prefix + (name.rpartition(".")[0] or name)))
    return FileList(root, entries, skipped_count)


def open_input(path: Path) -> BufferedReader:
    """Open a file for binary reading, positioned after any UTF-8 byte order mark."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(f"{path} must be a regular file")
    _check_size(path, status.st_size)
    file = path.open("rb")
    if file.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8:
        file.seek(0)
    return file


def read_bytes(path: Path) -> bytes:
    with open_input(path) as file:
        return file.read()


def read_lines(path: Path) -> list[str]:
    return _LINE_BREAK.split(decode_text(read_bytes(path), path))


def decode_text(content: bytes, path: Path) -> str:
    try:
        return content.decode()
    except UnicodeDecodeError as error:
        line_number = len(content[: error.start + 1].splitlines())
        raise ValueError(
            f"{path}, line {line_number}: expected UTF-8 text. Save the file as UTF-8"
        ) from None


def _check_size(path: Path, size: int) -> None:
    if size > MAX_INPUT_BYTES:
        raise ValueError(
            f"{path} holds {size / 2**30:.1f} GiB, which exceeds the limit of "
            f"{MAX_INPUT_BYTES / 2**30:g} GiB"
        )
