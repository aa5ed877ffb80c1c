"""Name the labeling tool whose own file was given, where a reader would report a wrong cause."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from ioukit.evaluation._read.files import Input, open_input

_PREFIX_BYTES = 1 << 16
_SAMPLE_FILE_COUNT = 5
_SIGNATURES = {
    "CVAT XML": (r"<annotations>", r"<(version|meta|image|track)\b"),
    "LabelMe JSON": (r"""['"]shapes['"]\s*:""", r"""['"](imagePath|shape_type)['"]\s*:"""),
    "Label Studio JSON": (r"""['"](from_name|original_width|lead_time|file_upload)['"]\s*:""",),
    "Ultralytics NDJSON": (r'\A\s*\{[^\r\n]*"type"\s*:\s*"dataset"', r'"type"\s*:\s*"image"'),
}
"""Patterns that all occur near the start of such a file."""


def check_foreign_format(request: Input) -> None:
    """Raise if an input that no reader accepted is recognizably another tool's."""
    texts = []
    if request.path is not None:
        with suppress(OSError, ValueError):
            paths = [path for path, _ in request.file_list.files]
            paths = [x for x in paths if x.suffix.lower() in (".json", ".xml", ".ndjson", ".jsonl")]
            for path in paths[:_SAMPLE_FILE_COUNT]:
                with open_input(path) as file:
                    texts.append(file.read(_PREFIX_BYTES).decode(errors="replace"))
    elif isinstance(source := request.source, Sequence):
        texts.append(repr(source[:1]))
    elif isinstance(source, Mapping) and "annotations" not in source:
        texts.append(repr(source))
    for name, patterns in _SIGNATURES.items():
        if any(all(re.search(pattern, text) for pattern in patterns) for text in texts):
            raise ValueError(
                f"{request.name} is {name}, which is not read. Export it as COCO or YOLO"
            ) from None
