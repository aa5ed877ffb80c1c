"""Areas, bounds and overlaps: all that scoring needs to know about shapes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ioukit._backends import numpy as numpy_backend
from ioukit._geometry.box import Box
from ioukit._geometry.formats import FORMATS
from ioukit._geometry.formats.poses import PoseFormat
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


class Geometry(ABC):
    objects: Extents
    detections: Extents

    @abstractmethod
    def compute_overlaps(
        self, measure: Measure, detection_rows: Array, object_rows: Array
    ) -> Array:
        """Return the measure of each pair of rows, as (pairs,)."""


def build_geometry(
    objects: Shapes, detections: Shapes, measure: Measure, inclusive: bool = False
) -> Geometry:
    if objects.masks is not None and detections.masks is not None:
        check_measure(measure, "mask")
        return _MaskGeometry(objects, detections)
    formats = objects.fmt, detections.fmt
    if len({FORMATS[fmt].dimensions for fmt in formats}) > 1:
        raise ValueError(
            "truth and detections must have the same number of dimensions; "
            f"got the formats {objects.fmt!r} and {detections.fmt!r}"
        )
    fmt = max(formats, key=lambda name: FORMATS[name].generality)
    check_measure(measure, fmt)
    if FORMATS[fmt].is_axis_aligned and FORMATS[fmt].dimensions == 2:
        return _AxisAlignedGeometry(objects, detections, inclusive)
    return _GeneralGeometry(objects, detections, fmt)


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


class _AxisAlignedGeometry(Geometry):
    """Boxes rounded as in pycocotools: the right edge is x + w, and the area is w * h.

    Real overlaps fall exactly on thresholds, where any other rounding changes the matches.
    """

    def __init__(self, objects: Shapes, detections: Shapes, inclusive: bool) -> None:
        def decode_boxes(shapes: Shapes) -> Extents:
            table = numpy_backend.compute_elementwise(
                _trace_decoding(shapes.fmt), [shapes.values], (float(inclusive),), (len(shapes),)
            )
            return _make_extents(table[:, 4].copy(), table, shapes.find_invalid_rows())

        self.objects, self.detections = decode_boxes(objects), decode_boxes(detections)

    def compute_overlaps(
        self, measure: Measure, detection_rows: Array, object_rows: Array
    ) -> Array:
        operands = (
            self.detections.bounds.take(detection_rows, axis=0),
            self.objects.bounds.take(object_rows, axis=0),
        )
        return _run_program(_trace_overlap(get_formula(measure).key), measure, operands)


class _GeneralGeometry(Geometry):
    """Any other shapes, converted to the more general of the two formats."""

    def __init__(self, objects: Shapes, detections: Shapes, fmt: str) -> None:
        self._fmt: Any = fmt
        self._object_shapes, self._detection_shapes = objects.convert(fmt), detections.convert(fmt)
        self.objects = self._compute_extents(self._object_shapes, objects.find_invalid_rows())
        self.detections = self._compute_extents(
            self._detection_shapes, detections.find_invalid_rows()
        )

    def _compute_extents(self, shapes: Shapes, invalid_rows: Array) -> Extents:
        dimensions = FORMATS[shapes.fmt].dimensions
        corners = shapes.compute_bounding_boxes().values
        # An interval serves as both axes, and a 3-D box has its footprint.
        axes = np.array([0, min(1, dimensions - 1)])
        bounds = corners.take([*axes, *(axes + dimensions)], axis=1)
        if dimensions != 2:
            return _make_extents(None, bounds, invalid_rows)
        areas, program = np.empty(len(shapes)), _trace_area(shapes.fmt)
        for rows in _split_batches((shapes, np.arange(len(shapes)))):
            operands = [shapes.take_padded(rows)]
            areas[rows] = numpy_backend.compute_elementwise(program, operands, (), rows.shape)
        return _make_extents(areas, bounds, invalid_rows)

    def compute_overlaps(
        self, measure: Measure, detection_rows: Array, object_rows: Array
    ) -> Array:
        operands = (self._detection_shapes, detection_rows), (self._object_shapes, object_rows)
        overlaps = np.empty(len(object_rows))
        for batch in _split_batches(*operands):
            detections, objects = (shapes.take_padded(rows[batch]) for shapes, rows in operands)
            overlaps[batch] = measure(detections, objects, fmt=self._fmt)
        return overlaps


class _MaskGeometry(Geometry):
    """Run lengths, which stay compressed except while their pair is measured."""

    def __init__(self, objects: Shapes, detections: Shapes) -> None:
        def get_extents(shapes: Shapes) -> Extents:
            bounds = shapes.values.copy()
            bounds[:, 2:] += bounds[:, :2]
            return Extents(shapes.mask_areas, bounds, np.empty(0, np.int64))

        assert objects.masks is not None
        assert detections.masks is not None
        self._object_masks, self._detection_masks = objects.masks, detections.masks
        self.objects, self.detections = get_extents(objects), get_extents(detections)

    def compute_overlaps(
        self, measure: Measure, detection_rows: Array, object_rows: Array
    ) -> Array:
        rows = detection_rows.astype(np.int64), object_rows.astype(np.int64)
        assert self.detections.areas is not None
        assert self.objects.areas is not None
        operands = (
            self.detections.areas.take(detection_rows),
            self.objects.areas.take(object_rows),
            self._detection_masks.intersect(self._object_masks, *rows),
        )
        return _run_program(get_pair_program(get_formula(measure).key, "mask"), measure, operands)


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
        if isinstance(fmt := FORMATS[operands[0][0].fmt], PoseFormat):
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
