"""Validation and ordering that every kind of NMS shares."""

import math
from collections.abc import Iterator, Sequence
from operator import length_hint
from typing import Any, NamedTuple, cast

from ioukit._backends import get_backend
from ioukit._backends.pairwise import PairSource
from ioukit._backends.protocol import PairBatch, Query
from ioukit._backends.search import Searcher
from ioukit._geometry.formats import Format, FormatName, get_format
from ioukit._geometry.formats.poses import POSE
from ioukit._measure import (
    Measure,
    deserialize_measure,
    get_formula,
    get_parameter_values,
    is_built_in,
    serialize_measure,
)
from ioukit._measure.groups import encode_strings
from ioukit._measure.query import make_query
from ioukit._measure.search_validation import prepare_source, validate_per_box
from ioukit._measure.validation import validate_shapes
from ioukit._operators.convert import bounding_box
from ioukit._utils.validation import validate_integer, validate_number
from ioukit.measures import iou
from ioukit.measures._keypoints import select_measure

MAX_BOXES = 2**24
"""Above this, float32 could not represent every group's index."""


class Detections(NamedTuple):
    """Validated arrays. The shapes are `source.a`. They and `scores` each have a working dtype."""

    source: PairSource
    scores: Any
    groups: Any
    result_score_dtype: Any

    def prepare_search(self) -> tuple[Searcher, Sequence[Any]]:
        """Return the searcher, and the shapes, scores and groups as it takes them."""
        if len(self.scores) > MAX_BOXES:
            raise ValueError(f"boxes must hold at most {MAX_BOXES:,}; got {len(self.scores):,}")
        return self.source.prepare_search(self.source.a, self.scores, self.groups)


class Options(NamedTuple):
    """Validated options. A `min_score` of None is -inf, and a `max_keep` of None `MAX_BOXES`."""

    measure: Measure
    fmt: Format
    threshold: float
    min_score: float
    max_keep: int

    def make_query(self, threshold: float) -> Query:
        formula, parameters = get_formula(self.measure), get_parameter_values(self.measure)
        return make_query(formula, parameters, self.fmt, threshold)

    def serialize(self) -> tuple[Any, ...]:
        """Return the options as the custom operators take them, and saved graphs hold them."""
        measure = serialize_measure(self.measure), list(get_parameter_values(self.measure))
        return self.threshold, *measure, self.fmt.name, self.min_score, self.max_keep


def deserialize_options(
    threshold: float, description: str, parameters: Sequence[float], fmt: str, *limits: Any
) -> Options:
    measure = deserialize_measure(description, parameters)
    return Options(measure, get_format(fmt), threshold, *limits)


def validate_options(
    operation: str,
    shapes: Any,
    measure: Measure | str | None,
    fmt: str,
    threshold: Any,
    min_score: Any = None,
    max_keep: Any = None,
) -> Options:
    shape_format = get_format(fmt, operation, shapes)
    measure = select_measure(measure, shape_format, iou)
    get_formula(measure).check_ranks(operation)
    if shape_format is POSE and length_hint(shapes, 1) == 0:
        measure = iou  # an empty list has no keypoint count for the sigmas to match
    if max_keep is not None:
        max_keep = min(validate_integer(max_keep, "max_keep", minimum=0), MAX_BOXES)
    return Options(
        measure,
        shape_format,
        validate_threshold(threshold, measure),
        -math.inf if min_score is None else validate_number(min_score, "min_score"),
        MAX_BOXES if max_keep is None else max_keep,
    )


def validate_threshold(threshold: Any, measure: Measure, finite: bool = False) -> float:
    """Refuse a percentage, which no pair would exceed. A custom measure may have any range."""
    value = validate_number(threshold, "threshold", finite=finite)
    if value > 1 and is_built_in(measure):
        raise ValueError(
            f"threshold must be at most 1, the maximum of {measure.name}; got {threshold!r}"
        )
    return value


def mask_invalid_shapes(boxes: Any, fmt: Format) -> Any:
    """Replace the shapes that break the format's `validity_rule` by NaN, which NMS never keeps."""
    if not fmt.validity_rule:
        return boxes
    backend = get_backend(boxes)
    boxes = backend.detach(validate_shapes(backend, boxes, "boxes", fmt))
    bounds = bounding_box(boxes, cast("FormatName", fmt.name), fmt.bounds_name)
    return backend.xp.where(backend.xp.isnan(bounds[..., :1]), math.nan, boxes)


def validate_detections(boxes: Any, scores: Any, groups: Any, fmt: Format) -> Detections:
    boxes = mask_invalid_shapes(boxes, fmt)
    source = prepare_source(boxes, boxes, ("boxes", "boxes"), fmt, "N", scores)
    backend = source.backend
    scores = validate_per_box(backend, scores, "scores", source.a)
    if groups is not None:
        (groups,), _ = encode_strings(backend, {"groups": groups}, source.a)
        groups = validate_per_box(backend, groups, "groups", source.a)
        if backend.is_float(groups):  # class numbers often come as a column of the detections
            groups = backend.promote_types(groups, groups)[0]
        else:
            groups = backend.cast(groups, backend.xp.int64)
    scores, _, score_dtype = backend.promote_types(scores, scores)
    return Detections(source, scores, groups, score_dtype)


def check_nonnegative_scores(scores: Any, order: Any, operation: str) -> None:
    """Multiplying a negative score by a decay factor would raise it."""
    if len(order) and scores[order[-1]] < 0:
        raise ValueError(
            f"{operation} multiplies by scores, so scores must not be negative; got "
            f"{float(scores[order[-1]]):g} at index {int(order[-1])}. Convert logits with a "
            "sigmoid, or pass min_score=0 to drop negative scores"
        )


def find_lower_scoring_overlaps(
    searcher: Searcher, query: Query, boxes: Any, groups: Any, rows: Any
) -> Iterator[PairBatch]:
    """The pairs of a box in `rows` and a later one, for `boxes` in descending score order."""
    pair_groups = () if groups is None else (groups[rows], groups)
    for positions, columns, values in searcher.find_pairs(query, boxes[rows], boxes, pair_groups):
        is_later = columns > rows[positions]
        yield PairBatch(rows[positions[is_later]], columns[is_later], values[is_later])


def sort_by_updated_score(searcher: Searcher, order: Any, scores: Any, min_score: float) -> Any:
    """Positions in `order` by descending `scores`. Equal scores give the lower input index."""
    by_index = searcher.xp.argsort(order)
    return by_index[searcher.sort_by_score(scores[by_index, None], scores[by_index], min_score)]


def enumerate_positions(searcher: Searcher, items: Any) -> Any:
    return searcher.xp.arange(len(items), device=items.device)
