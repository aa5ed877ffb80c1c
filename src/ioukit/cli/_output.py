"""Command output: image files, terminal-safe text and one-line errors."""

import io
import math
import os
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from ioukit._utils.files import write_atomically
from ioukit._utils.names import escape_controls

if TYPE_CHECKING:  # Matplotlib is slow to import, and --help does not need it
    from matplotlib.figure import Figure


STATIC_IMAGE_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")


def escape_unprintable(value: object) -> str:
    """Escape control characters, and characters that the encoding of stdout lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    return escape_controls(value).encode(encoding, "backslashreplace").decode(encoding)


def exit_with_error(message: str) -> NoReturn:
    print(escape_unprintable(" ".join(message.splitlines())), file=sys.stderr)
    sys.exit(1)


def report_errors[**P](command: Callable[P, None]) -> Callable[P, None]:
    """Print a ValueError, which the library raises for invalid input, without a traceback."""

    @wraps(command)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            command(*args, **kwargs)
        except ValueError as error:
            exit_with_error(f"Error: {error}")

    return wrapper


def validate_output_path(path: Path, suffixes: tuple[str, ...] = STATIC_IMAGE_SUFFIXES) -> None:
    """Exit if `path` is not a valid image path, before any computation starts."""
    if path.suffix.lower() not in suffixes:
        _exit_with_write_error(path, f"the file name must end in one of {', '.join(suffixes)}")
    if not os.path.isdir(path.parent):  # noqa: PTH112 (Path.is_dir raises for some bad paths)
        _exit_with_write_error(path, "its directory does not exist")


def save_figure(figure: "Figure | bytes", path: Path, quiet: bool = False) -> None:
    """Write a figure, or an encoded image, atomically."""
    if not isinstance(figure, bytes):
        buffer = io.BytesIO()
        figure.savefig(buffer, format=path.suffix[1:].lower(), dpi=110)
        figure = buffer.getvalue()
    try:
        write_atomically(path, figure)
    except OSError as error:
        _exit_with_write_error(path, str(error.strerror))
    if not quiet:
        print(f"Saved {escape_unprintable(path)}")


def to_json_number(x: float | None) -> float | None:
    """None for NaN and infinity, which JSON cannot represent."""
    return x if x is not None and math.isfinite(x) else None


def _exit_with_write_error(path: Path, reason: str) -> NoReturn:
    exit_with_error(f"Cannot write {path.absolute()}: {reason}")
