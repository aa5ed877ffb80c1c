"""The on-disk cache of compiled code. Entries are checksummed, and the total size is bounded.

A cache that cannot be read or written is no error: the code is then compiled in memory.
"""

import hashlib
import os
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path

from ioukit._utils.files import write_atomically

MAX_BYTES = 256 * 2**20
_SUFFIX = ".ioukit"
_PACKAGE_DIRECTORY = Path(__file__).parents[2]


def get_directory() -> Path:
    if directory := os.environ.get("IOUKIT_CACHE_DIR"):
        return Path(directory).absolute()
    import platformdirs

    return platformdirs.user_cache_path("ioukit", appauthor=False, opinion=False)


@cache
def hash_sources(*subpackages: str) -> str:
    """Return a digest of all source files in the subpackages, such as "_backends/cpu".

    It includes the package's version, because a bytecode-only install has no source files.
    """
    digest = hashlib.sha256(import_module("ioukit").__version__.encode())
    for subpackage in subpackages:
        for path in sorted((_PACKAGE_DIRECTORY / subpackage).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _get_path(key: str) -> Path:
    return get_directory() / (hashlib.sha256(key.encode()).hexdigest()[:40] + _SUFFIX)


def _compute_checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def read_entry(key: str) -> bytes | None:
    """Return the content stored under `key`, or None if it is missing or corrupt."""
    with suppress(OSError, RuntimeError):  # RuntimeError: no home directory
        entry = _get_path(key).read_bytes()
        checksum, content = entry[:32], entry[32:]
        if checksum == _compute_checksum(key, content):
            return content
    return None


def write_entry(key: str, content: bytes) -> None:
    with suppress(OSError, RuntimeError):
        path = _get_path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, _compute_checksum(key, content) + content)
        _evict_entries(path.parent)


def _evict_entries(directory: Path) -> None:
    """Delete the least recently used entries until the rest fit in `MAX_BYTES`."""
    entries = [(x.stat(), x.path) for x in os.scandir(directory) if x.name.endswith(_SUFFIX)]
    entries.sort(key=lambda entry: max(entry[0].st_atime, entry[0].st_mtime), reverse=True)
    total_bytes = 0
    for status, path in entries:
        total_bytes += status.st_size
        if total_bytes > MAX_BYTES:
            Path(path).unlink(missing_ok=True)
