"""Decode long lists of JSON records in batches.

Batches keep the objects in the CPU cache, bound memory, and let Ctrl-C and progress through.
"""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from ioukit._utils.switch import choose_size
from ioukit.evaluation._read.files import decode_text, read_bytes

Batch = tuple[list[Any], int, int]
"""Records, the work completed so far, and the total work."""

_BATCH_BYTES = 1 << 17
_BATCH_RECORDS = 2048


def decode_batches(file: BinaryIO, record_type: Any, *, strict: bool = False) -> Iterator[Batch]:
    """Decode the rest of `file` as a JSON list, or raise `msgspec.MsgspecError`.

    A batch ends at "}," before a "{". If that is inside a record, the batch is not valid JSON.
    """
    decoder = msgspec.json.Decoder(list[record_type], strict=strict)
    start, size = file.tell(), file.seek(0, os.SEEK_END)
    file.seek(start)
    pending: list[bytes] = []
    while chunk := file.read(choose_size(_BATCH_BYTES, small=150)):
        if (comma := _find_last_separator(chunk)) < 0:
            pending.append(chunk)
            continue
        yield decoder.decode(b"".join([*pending, chunk[:comma], b"]"])), file.tell(), size
        pending = [b"[", chunk[comma + 1 :]]
    yield decoder.decode(b"".join(pending)), size, size


def _find_last_separator(chunk: bytes) -> int:
    end = len(chunk)
    while (end := chunk.rfind(b"},", 0, end)) >= 0:
        if chunk[end + 2 : end + 66].lstrip().startswith(b"{"):
            return end + 1
    return -1


def load_json(path: Path) -> Any:
    """Parse with the standard library, which accepts NaN and reports line numbers."""
    text = decode_text(read_bytes(path), path)
    try:
        # A Python callback lets the interpreter handle Ctrl-C.
        return json.loads(text, object_hook=lambda record: record)
    except json.JSONDecodeError as error:
        excerpt = error.doc[max(0, error.pos - 60) : error.pos + 10]
        raise ValueError(
            f"{path}, line {error.lineno}: not valid JSON near {excerpt!r}: {error.msg}"
        ) from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: expected JSON; {error}") from None


def convert_batches(records: Sequence[Any], record_type: Any, prefix: str) -> Iterator[Batch]:
    """Validate loaded records. An error starts with `prefix` and the record's number from 1."""
    for start in range(0, len(records), _BATCH_RECORDS):
        batch = records[start : start + _BATCH_RECORDS]
        try:
            converted = convert_value(batch, list[record_type], prefix)
        except ValueError:
            numbered = enumerate(batch, start + 1)
            converted = [convert_value(x, record_type, f"{prefix} {i}") for i, x in numbered]
        yield converted, start + len(batch), len(records)


def convert_value(value: Any, value_type: Any, location: str) -> Any:
    """Validate a loaded value, which may hold arrays and tensors."""

    def convert_array(array: Any) -> Any:
        if not hasattr(array, "tolist"):
            raise TypeError(
                f"{location}: expected JSON values or arrays; got {type(array).__name__}"
            )
        return array.tolist()

    try:
        builtins = msgspec.to_builtins(value, builtin_types=[bytes], enc_hook=convert_array)
        return msgspec.convert(builtins, value_type, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"{location}: {error}") from None
