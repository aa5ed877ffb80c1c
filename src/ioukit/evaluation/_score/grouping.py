"""The options that regroup objects: `class_agnostic` and `area_ranges`."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ioukit._evaluation_options import AreaRanges, ScoringOptions
from ioukit.evaluation._data.annotations import Dataset, format_option
from ioukit.evaluation._match.greedy import ClassScore
from ioukit.evaluation._score.base import Protocol

_MAX_AREA_RANGE_COUNT = 100


def validate_area_ranges(ranges: Any) -> AreaRanges:
    if ranges is None:
        return None
    expected = "area_ranges must map names to (low, high), such as {'tiny': (0, 256)}"
    if not isinstance(ranges, Mapping):
        raise TypeError(f"{expected}; got {ranges!r}")
    if len(ranges) > _MAX_AREA_RANGE_COUNT:
        raise ValueError(
            f"area_ranges must have at most {_MAX_AREA_RANGE_COUNT} ranges; got {len(ranges)}"
        )
    for name, bounds in ranges.items():
        is_pair = isinstance(bounds, Sequence | np.ndarray) and np.iterable(bounds)
        is_pair = is_pair and [isinstance(x, numbers.Real) for x in bounds] == [1, 1]
        if not (isinstance(name, str) and name and is_pair and 0 <= bounds[0] <= bounds[1]):
            raise ValueError(f"{expected}, with 0 <= low <= high; got {name!r}: {bounds!r}")
    return {name: (float(low), float(high)) for name, (low, high) in ranges.items()} or None


def add_area_ranges(protocol: Protocol, ranges: AreaRanges) -> Protocol:
    """Return a protocol that also has the metrics AP_name and AR_name of each range."""
    if not ranges:
        return protocol
    own = dict(protocol.area_ranges)
    if not protocol.uses_areas:  # its own sizes get empty ranges, so their metrics stay None
        own = dict.fromkeys(own, (math.inf, -math.inf)) | {"": (-math.inf, math.inf)}
    own |= {f"_{name}": (low, high) for name, (low, high) in ranges.items()}
    return replace(protocol, area_ranges=own, uses_areas=True)


def check_area_ranges_scored(scores: list[ClassScore], options: ScoringOptions) -> None:
    """Raise if the matcher has not split the objects by area."""
    if (ranges := options["area_ranges"]) and any(len(x.ap) <= len(ranges) for x in scores):
        raise ValueError(
            f"{format_option('area_ranges')} requires two-dimensional shapes, and a protocol that "
            f"computes AP by area; got {dict(ranges)} for an evaluation without such metrics"
        )


def merge_classes(dataset: Dataset, protocol: Protocol) -> None:
    """Give all rows one class, in place. Skipped detections stay skipped."""
    if protocol.has_class_rules:
        raise ValueError(
            f"{format_option('class_agnostic')} does not apply to protocol={protocol.name!r}, "
            "which has rules for each class. Give protocol='coco'"
        )
    objects, detections = dataset.ground_truth, dataset.detections
    objects.class_indices = np.zeros_like(objects.class_indices)
    detections.class_indices = (detections.class_indices == len(dataset.classes)).astype(np.int32)
    dataset.classes, dataset.class_ids = ["all"], ()
