"""Read detections that need not have scores."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ioukit.evaluation._data.annotations import Annotations, convert_to_detections
from ioukit.evaluation._read.coco import is_coco
from ioukit.evaluation._read.files import Input
from ioukit.evaluation._read.tables import is_table


def read_unscored(request: Input, read: Callable[[Input], Annotations]) -> Annotations:
    """Return detections with equal scores. Text may have the columns of either input."""
    if is_coco(request) and not is_table(request):
        return convert_to_detections(read(request))
    try:
        return convert_to_detections(read(replace(request, omits_scores=True)))
    except ValueError as error:
        if request.path is None or is_table(request):
            raise
        label_error = error
    try:
        return convert_to_detections(read(request))
    except ValueError as error:
        is_same = str(error) == str(label_error) or request.has_suffix(".yaml", ".yml")
        raise ValueError(
            f"{label_error}" + f". Read with scores: {error}" * (not is_same)
        ) from None


def fill_scores(images: Any) -> Any:
    """Give equal scores to dicts of arrays. Invalid ones are left for the reader to report."""
    with suppress(TypeError, KeyError):
        return [{**image, "scores": np.ones(len(image["labels"]))} for image in images]
    return images
