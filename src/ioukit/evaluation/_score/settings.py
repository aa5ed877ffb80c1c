"""The validated arguments of an evaluation."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from ioukit._evaluation_options import (
    AreaRanges,
    MaxDetections,
    RecallPoints,
    ScoringOptions,
    Thresholds,
    fill_defaults,
)
from ioukit._measure import Measure, get_formula, get_measure
from ioukit._utils.names import make_choice_error
from ioukit._utils.typing import Array
from ioukit.evaluation._data.annotations import (
    Dataset,
    check_unmasked,
    format_option,
    format_sample,
    take_flags,
)
from ioukit.evaluation._match.candidates import PairSearch
from ioukit.evaluation._score.base import Protocol
from ioukit.evaluation._score.keypoints import COCO_KEYPOINTS
from ioukit.evaluation._score.protocols import (
    RECALL_POINTS_BY_COUNT,
    get_default_protocol,
    get_protocol,
)
from ioukit.measures import iou
from ioukit.measures._keypoints import coco, oks

MAX_THRESHOLD_COUNT = 1000
_MAX_RECALL_POINT_COUNT = 10_001
_MAX_AREA_RANGE_COUNT = 100


@dataclass(frozen=True)
class Settings:
    """The options, and before them those whose defaults are the protocol's, resolved."""

    measure: Measure
    protocol: Protocol
    thresholds: tuple[float, ...] | dict[str, float]
    """The same T values for every class, or one value for each class."""
    max_detections: MaxDetections
    inclusive: bool
    recall_points: tuple[float, ...] | Literal["all"]
    options: ScoringOptions

    @staticmethod
    def from_arguments(measure: Measure | str | None = None, **arguments: Any) -> "Settings":
        options = fill_defaults(ScoringOptions, arguments)
        has_keypoints = options["iou_type"] == "keypoints"
        measure = (oks if has_keypoints else iou) if measure is None else get_measure(measure)
        get_formula(measure).check_ranks("evaluation")
        name = options["protocol"]
        protocol = get_default_protocol(options["iou_type"]) if name is None else get_protocol(name)
        if options["iou_type"] == "bbox":
            options["iou_type"] = protocol.iou_types[0]
        if options["iou_type"] not in protocol.iou_types:
            raise make_choice_error("iou_type", options["iou_type"], protocol.iou_types)
        protocol = COCO_KEYPOINTS if has_keypoints else protocol
        if not options["use_scores"]:
            _apply_unscored_defaults(options, protocol)
        limit = _validate_max_detections(options["max_detections"])
        thresholds = options["thresholds"]
        options["area_ranges"] = _validate_area_ranges(options["area_ranges"])
        settings = Settings(
            measure,
            _add_area_ranges(protocol, options["area_ranges"]),
            protocol.thresholds if thresholds is None else _validate_thresholds(thresholds),
            None if limit == "auto" and protocol.max_detections is None else limit,
            protocol.is_inclusive if options["inclusive"] is None else options["inclusive"],
            _validate_recall_points(options["recall_points"], protocol),
            options,
        )
        protocol.validate_arguments(settings.to_arguments())
        return settings

    def to_arguments(self) -> dict[str, Any]:
        resolved = {name: x for name, x in vars(self).items() if name != "options"}
        return {**self.options, **resolved, "protocol": self.protocol.name}

    def describe(self) -> dict[str, Any]:
        """Return the arguments as values that can be compared between processes."""
        return self.to_arguments() | {"measure": repr(self.measure)}

    def build_search(self, dataset: Dataset) -> PairSearch:
        objects, detections = dataset.ground_truth, dataset.detections
        if self.options["iou_type"] == "keypoints":  # a crowd matches by the same measure
            measure = coco(self.measure) if len(objects) or len(detections) else iou
            return PairSearch(objects.shapes, detections.shapes, measure)
        return PairSearch(
            objects.shapes, detections.shapes, self.measure, self.inclusive, objects.is_crowd
        )

    def find_threshold(self, threshold: float) -> int | None:
        """Return the index at which every class has `threshold`, or None."""
        values = self.thresholds
        columns = [values.values()] if isinstance(values, dict) else [[x] for x in values]
        is_equal = [all(abs(x - threshold) < 1e-7 for x in column) for column in columns]
        return is_equal.index(True) if any(is_equal) else None

    def build_threshold_table(self, dataset: Dataset) -> Array:
        """Return the overlaps that a match must reach, as (classes, T)."""
        if isinstance(self.thresholds, dict):
            table = _look_up_thresholds(self.thresholds, dataset)[:, None]
        else:
            table = np.tile(self.thresholds, (len(dataset.classes), 1))
        # The overlap of identical shapes may round to just under 1.
        table = np.minimum(table, 1 - 1e-10)
        return np.nextafter(table, np.inf) if self.protocol.is_strict else table


def check_same_settings(
    expected: Mapping[str, Any], actual: Mapping[str, Any], subject: str
) -> None:
    for name, value in expected.items():
        if actual[name] != value:
            a, b = (format_sample(x) if isinstance(x, tuple) else x for x in (value, actual[name]))
            raise ValueError(f"{subject} must have the same {name}; got {a} and {b}")


def _apply_unscored_defaults(options: Any, protocol: Protocol) -> None:
    """Refuse the options that rank detections, and set the defaults in place."""
    points, limit = options["recall_points"], options["max_detections"]
    is_given = {
        "max_detections": limit is not None and limit != "auto",
        "recall_points": not (points is None or np.array_equal(points, protocol.recall_points)),
        "area_ranges": bool(options["area_ranges"]),
    }
    if name := next((name for name, x in is_given.items() if x), None):
        raise ValueError(
            f"{format_option(name)} of {options[name]!r} requires scores, so it does not apply "
            "with use_scores=False (--no-scores)"
        )
    options["max_detections"] = None
    if options["thresholds"] is None:
        options["thresholds"] = 0.5


def _look_up_thresholds(thresholds: dict[str, float], dataset: Dataset) -> Array:
    objects, folded = dataset.ground_truth, {x.casefold(): y for x, y in thresholds.items()}
    names = list(map(str, dataset.classes))
    is_scored = ~take_flags(objects.is_ignored, np.arange(len(objects)))
    annotated = (names[index] for index in np.unique(objects.class_indices[is_scored]))
    if missing := [name for name in annotated if name.casefold() not in folded]:
        raise ValueError(
            "thresholds must have every class with ground truth; "
            f"got {format_sample([*thresholds])}, without {format_sample(missing)}"
        )
    return np.array([thresholds.get(name, folded.get(name.casefold(), 1.0)) for name in names])


def _validate_thresholds(thresholds: Thresholds) -> tuple[float, ...] | dict[str, float]:
    if not isinstance(thresholds, Mapping):
        return _validate_fractions(thresholds, "thresholds")
    if not thresholds or any(np.ndim(x) for x in thresholds.values()):
        raise ValueError(f"thresholds must map each class to one number; got {thresholds!r}")
    return {
        str(name): _validate_fractions(value, f"thresholds[{name!r}]")[0]
        for name, value in thresholds.items()
    }


def _validate_recall_points(
    points: RecallPoints, protocol: Protocol
) -> tuple[float, ...] | Literal["all"]:
    if points is None:
        return protocol.recall_points
    if isinstance(points, str) and points == "all":
        return "all"
    if isinstance(points, numbers.Integral) and int(points) in RECALL_POINTS_BY_COUNT:
        is_default = protocol.recall_points != "all" and len(protocol.recall_points) == points
        return protocol.recall_points if is_default else RECALL_POINTS_BY_COUNT[int(points)]
    if np.isscalar(points):
        raise ValueError(
            f"recall_points must be 11, 40, 101, 'all' or a list of recalls; got {points!r}"
        )
    recalls = _validate_fractions(points, "recall_points", _MAX_RECALL_POINT_COUNT)
    if recalls[0] < 0 or list(recalls) != sorted(recalls):
        raise ValueError(f"recall_points must ascend from 0 or more; got {format_sample(recalls)}")
    return recalls


def _validate_fractions(
    value: Any, name: str, max_count: int = MAX_THRESHOLD_COUNT
) -> tuple[float, ...]:
    check_unmasked(value, name)
    values = np.atleast_1d(np.asarray(value))
    if values.dtype.kind not in "fiu" or values.ndim != 1:
        raise TypeError(f"{name} must be a number or a list of numbers; got {value!r}")
    if not 1 <= len(values) <= max_count:
        raise ValueError(f"{name} must hold 1 to {max_count} values; got {len(values)}")
    if not (np.isfinite(values) & (values <= 1)).all():
        raise ValueError(f"{name} must be finite and at most 1, such as 0.5; got {value!r}")
    if values.dtype.kind == "f" and values.itemsize < 8:
        # float32's 0.6 is above 0.6, so an overlap of exactly 0.6 would not reach it.
        values = values.astype(float).round(np.finfo(values.dtype).precision)
    return tuple(map(float, values))


def _validate_max_detections(value: Any) -> MaxDetections:
    if value is None or (isinstance(value, str) and value == "auto"):
        return None if value is None else "auto"
    message = f"max_detections must be a positive integer, 'auto' or None; got {value!r}"
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(message)
    if int(value) < 1:
        raise ValueError(message)
    return int(value)


def _validate_area_ranges(ranges: Any) -> AreaRanges:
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


def _add_area_ranges(protocol: Protocol, ranges: AreaRanges) -> Protocol:
    """Return a protocol that also has the metrics AP_name and AR_name of each range."""
    if not ranges:
        return protocol
    own = dict(protocol.area_ranges)
    if not protocol.uses_areas:  # its own sizes get empty ranges, so their metrics stay None
        own = dict.fromkeys(own, (math.inf, -math.inf)) | {"": (-math.inf, math.inf)}
    own |= {f"_{name}": (low, high) for name, (low, high) in ranges.items()}
    return replace(protocol, area_ranges=own, uses_areas=True)
