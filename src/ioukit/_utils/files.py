"""Atomic file writes."""

import os
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    """Write a file through a temporary one, so that a failure leaves no partial content."""
    temporary_path = path.with_name(f".ioukit-{os.urandom(8).hex()}")
    try:
        temporary_path.write_bytes(content)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
