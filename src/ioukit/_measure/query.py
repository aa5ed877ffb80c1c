"""Build a search's `Query`: what the formula and the threshold prove about which pairs can pass."""

import math
from functools import partial

from ioukit._backends.protocol import Query, SearchBounds
from ioukit._geometry.formats import FORMATS, Format
from ioukit._graph.program import Program, Record, cache_trace
from ioukit._graph.scalar import EPSILON, Scalar, is_finite, where
from ioukit._measure.empty_shapes import is_nonpositive_for_empty_shapes
from ioukit._measure.programs import Formula, get_pair_program

_MARGIN = 1e-3
"""Far above any measure's rounding error. It costs only a few more candidates."""


def make_query(
    formula: Formula, parameters: tuple[float, ...], fmt: Format, threshold: float
) -> Query:
    """The query for the pairs whose measure is strictly above `threshold`."""
    requires_overlap = formula.disjoint_max is not None and threshold >= formula.disjoint_max
    return Query(
        get_pair_program(formula.key, fmt.name),
        parameters,
        threshold,
        partial(_make_bounds, formula, parameters, fmt, threshold) if requires_overlap else None,
        formula.low == formula.disjoint_max,
    )


def _make_bounds(
    formula: Formula, parameters: tuple[float, ...], fmt: Format, threshold: float
) -> SearchBounds:
    """The intervals that two shapes must share to pass.

    If IoU is above t, the smaller size is over t times the larger. For axis-aligned boxes each
    axis's own IoU is above t too, so they still touch when scaled by (1 - t) / (1 + t).
    """
    max_pruned_size = -1.0
    if threshold >= 1 and formula.at_most_iou:
        max_pruned_size = math.inf
    elif threshold >= 0 and (
        formula.at_most_iou or is_nonpositive_for_empty_shapes(formula, fmt.name, parameters)
    ):
        max_pruned_size = 0.0
    min_iou = max(min(threshold, 1) - _MARGIN, 0.0) if formula.at_most_iou else 0.0
    scale = (1 - min_iou) / (1 + min_iou) if fmt.is_axis_aligned else 1
    return SearchBounds(
        _get_bounds_program(fmt.name, min_iou > 0),
        (0.5 * scale * (1 + _MARGIN), min_iou, max_pruned_size),
        fmt.dimensions,
    )


@cache_trace
def _get_bounds_program(format_name: str, with_size: bool) -> Program:
    fmt = FORMATS[format_name]

    def compute_bounds(inputs: list[Record], parameters: Record) -> list[Record]:
        shape, (half_scale, min_iou, max_pruned_size) = fmt.decode_shape(inputs[0]), parameters
        bounds: list[Scalar] = []
        for interval in shape.bounds:
            centre, length = interval.centre.rounded(), abs(interval.length)
            radius = half_scale * length + (4 * EPSILON) * (abs(centre) + length)
            # A length that overflows overlaps everything.
            bounds += [where(is_finite(radius), x - radius, -math.inf) for x in (centre, -centre)]
        if with_size:
            bounds += [min_iou * shape.size, -shape.size]
        return [[where(shape.size <= max_pruned_size, math.inf, x) for x in bounds]]

    return fmt.trace(compute_bounds, 1, parameter_count=3)
