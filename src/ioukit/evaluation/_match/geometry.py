"""Areas, bounds and overlaps: all that scoring needs to know about shapes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ioukit._backends import numpy as numpy_backend
from ioukit._geometry.box import Box
from ioukit._geometry.formats import FORMATS
from ioukit._geometry.interval import Interval
from ioukit._graph.program import Program, Record, cache_trace, trace
from ioukit._graph.scalar import Scalar
from ioukit._measure import Measure, get_formula, get_parameter_values
from ioukit._measure.programs import cache_per_formula, get_formula_by_key, get_pair_program
from ioukit._utils.typing import Array
from ioukit.evaluation._data.shapes import Shapes

EMPTY_BOUNDS = (np.inf, np.inf, -np.inf, -np.inf)
# Vertex pairs in one native call. It bounds memory and the latency of Ctrl-C.
_MAX_BATCH_COST = 1 << 20
# Poses are wide, so their batches are sized to stay in the CPU cache.
_MAX_POSE_FIELDS = 1 << 16


class Extents(NamedTuple):
    """The size and position of each shape of one input."""

    areas: Array | None
    """(N,), finite and not negative. None for shapes that are not two-dimensional."""
    bounds: Array
    """(N, 4 or more): x1, y1, x2, y2. Shapes whose bounds are disjoint do not intersect."""
    invalid_rows: Array
    """The inverted or non-finite shapes, which match nothing."""


class Geometry(NamedTuple):
    objects: Extents
    detections: Extents
    compute_overlaps: Callable[[Measure, Array, Array], Array]
    """Return a measure for each pair of a detection's row and an object's row."""


def build_geometry(
    objects: Shapes, detections: Shapes, measure: Measure, inclusive: bool = False
) -> Geometry:
    if objects.masks is not None and detections.masks is not None:
        check_measure(measure, "mask")
        return _build_for_masks(objects, detections)
    formats = objects.fmt, detections.fmt
    if len({FORMATS[fmt].dimensions for fmt in formats}) > 1:
        raise ValueError(
            "truth and detections must have the same number of dimensions; "
            f"got the formats {objects.fmt!r} and {detections.fmt!r}"
        )
    fmt = max(formats, key=lambda name: FORMATS[name].generality)
    check_measure(measure, fmt)
    if FORMATS[fmt].is_axis_aligned and FORMATS[fmt].dimensions == 2:
        return _build_for_boxes(objects, detections, inclusive)
    return _build_for_shapes(objects, detections, fmt)


def check_measure(measure: Measure, fmt: Any) -> None:
    """Raise if the measure does not support a format, even when there are no pairs."""
    if FORMATS[fmt].is_mask:
        get_parameter_values(measure)
        get_pair_program(get_formula(measure).key, fmt)
    else:
        measure(np.empty(0), np.empty(0), fmt=fmt)


def _make_extents(areas: Array | None, bounds: Array, invalid_rows: Array) -> Extents:
    if areas is not None:
        invalid_areas = np.nan_to_num(areas[invalid_rows], posinf=0)
        areas[invalid_rows] = invalid_areas.clip(min=0)
    bounds[invalid_rows, :4] = EMPTY_BOUNDS
    return Extents(areas, bounds, invalid_rows)


def _build_for_boxes(objects: Shapes, detections: Shapes, inclusive: bool) -> Geometry:
    """Boxes rounded as in pycocotools: the right edge is x + w, and the area is w * h.

    Real overlaps fall exactly on thresholds, where any other rounding changes the matches.
    """

    def decode_boxes(shapes: Shapes) -> Extents:
        table = numpy_backend.compute_elementwise(
            _trace_decoding(shapes.fmt), [shapes.values], (float(inclusive),), (len(shapes),)
        )
        return _make_extents(table[:, 4].copy(), table, shapes.find_invalid_rows())

    def compute_overlaps(measure: Measure, rows: Array, object_rows: Array) -> Array:
        operands = extents[1].bounds.take(rows, axis=0), extents[0].bounds.take(object_rows, axis=0)
        return _run_program(_trace_overlap(get_formula(measure).key), measure, operands)

    extents = decode_boxes(objects), decode_boxes(detections)
    return Geometry(*extents, compute_overlaps)


def _build_for_shapes(objects: Shapes, detections: Shapes, fmt: Any) -> Geometry:
    """Any other shapes, converted to the more general of the two formats."""
    converted, dimensions = (objects.convert(fmt), detections.convert(fmt)), FORMATS[fmt].dimensions

    def compute_extents(shapes: Shapes, original: Shapes) -> Extents:
        # An interval serves as both axes, and a 3-D box has its footprint.
        axes = np.array([0, min(1, dimensions - 1)])
        bounds = shapes.compute_bounding_boxes().values.take([*axes, *(axes + dimensions)], axis=1)
        if dimensions != 2:
            return _make_extents(None, bounds, original.find_invalid_rows())
        areas, program = np.empty(len(shapes)), _trace_area(fmt)
        for rows in _split_batches((shapes, np.arange(len(shapes)))):
            operands = [shapes.take_padded(rows)]
            areas[rows] = numpy_backend.compute_elementwise(program, operands, (), rows.shape)
        return _make_extents(areas, bounds, original.find_invalid_rows())

    def compute_overlaps(measure: Measure, rows: Array, object_rows: Array) -> Array:
        operands = (converted[1], rows), (converted[0], object_rows)
        overlaps = np.empty(len(rows))
        for batch in _split_batches(*operands):
            a, b = (shapes.take_padded(indices[batch]) for shapes, indices in operands)
            overlaps[batch] = measure(a, b, fmt=fmt)
        return overlaps

    extents = compute_extents(converted[0], objects), compute_extents(converted[1], detections)
    return Geometry(*extents, compute_overlaps)


def _build_for_masks(objects: Any, detections: Any) -> Geometry:
    """Run lengths, which stay compressed except while their pair is measured."""

    def get_extents(shapes: Shapes) -> Extents:
        bounds = shapes.values.copy()
        bounds[:, 2:] += bounds[:, :2]
        return Extents(shapes.mask_areas, bounds, np.empty(0, np.int64))

    def compute_overlaps(measure: Measure, rows: Array, object_rows: Array) -> Array:
        pairs = rows.astype(np.int64), object_rows.astype(np.int64)
        areas = detections.mask_areas.take(rows), objects.mask_areas.take(object_rows)
        operands = *areas, detections.masks.intersect(objects.masks, *pairs)
        return _run_program(get_pair_program(get_formula(measure).key, "mask"), measure, operands)

    return Geometry(get_extents(objects), get_extents(detections), compute_overlaps)


def _run_program(program: Program, measure: Measure, operands: Sequence[Array]) -> Array:
    parameters, shape = get_parameter_values(measure), operands[0].shape[:1]
    return np.asarray(numpy_backend.compute_elementwise(program, operands, parameters, shape))


def _split_batches(*operands: tuple[Shapes, Array]) -> Iterator[Array]:
    """Yield indices into the rows, grouped so that padding at most doubles a vertex count."""
    exponents = np.full((len(operands), len(operands[0][1])), 2)
    for exponent, (shapes, rows) in zip(exponents, operands, strict=True):
        if shapes.offsets is not None:
            exponent[:] = np.ceil(np.log2(shapes.count_vertices(rows)))
    buckets = exponents[0] * 64 + exponents[-1]
    for bucket in np.unique(buckets).tolist():
        indices = np.flatnonzero(buckets == bucket)
        batch_size = max(1, _MAX_BATCH_COST >> sum(divmod(bucket, 64)))
        if (fmt := FORMATS[operands[0][0].fmt]).keypoint_count:
            batch_size = _MAX_POSE_FIELDS // fmt.field_count
        yield from np.split(indices, range(batch_size, len(indices), batch_size))


class _BoxWithArea(Box):
    def __init__(self, intervals: Sequence[Interval], area: Scalar | None = None) -> None:
        super().__init__(intervals)
        self._area = area

    @property
    def size(self) -> Scalar:
        return super().size if self._area is None else self._area


@cache_trace
def _trace_decoding(fmt: str) -> Program:
    """Map a box, and the pixel that inclusive corners add, to x1, y1, x2, y2 and the area."""

    def decode(inputs: list[Record], parameters: Record) -> list[Record]:
        intervals, (extra,) = FORMATS[fmt].decode_shape(inputs[0]).bounds, parameters
        starts = [side.start.rounded() for side in intervals]
        ends = [
            (side.end.rounded() if fmt == "xyxy" else start + side.length) + extra
            for start, side in zip(starts, intervals, strict=True)
        ]
        return [[*starts, *ends, (intervals[0].length + extra) * (intervals[1].length + extra)]]

    return trace(decode, [4], 1)


@cache_per_formula
def _trace_overlap(key: str) -> Program:
    formula = get_formula_by_key(key)

    def compute_overlap(inputs: list[Record], parameters: Record) -> list[Record]:
        a, b = (
            _BoxWithArea([Interval.from_ends(left, right), Interval.from_ends(top, bottom)], area)
            for left, top, right, bottom, area in inputs
        )
        return [[formula.compute_value(a, b, parameters)]]

    return trace(compute_overlap, [5, 5], formula.parameter_count)


@cache_trace
def _trace_area(fmt: str) -> Program:
    shape_format = FORMATS[fmt]
    return shape_format.trace(lambda inputs, _: [[shape_format.decode_shape(inputs[0]).size]], 1)
