"""Every measure of one pair of shapes, and the geometric terms that they are computed from."""

from collections.abc import Iterable
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ioukit._backends import numpy as numpy_backend
from ioukit._geometry.formats import Format, get_format
from ioukit._geometry.shape import union
from ioukit._graph.program import Program, Record
from ioukit._measure import (
    Measure,
    get_formula,
    get_measure,
    get_parameter_values,
    get_registered_measures,
    validation,
)
from ioukit._measure.programs import get_pair_program
from ioukit._utils.typing import Array


class MeasureResult(NamedTuple):
    name: str
    value: float | None
    """None for a measure that is only a loss."""
    loss: float

    def format_cells(self) -> tuple[str, str]:
        return "" if self.value is None else f"{self.value:z.4f}", f"{self.loss:z.4f}"


class PairGeometry(NamedTuple):
    """The first three fields are lengths, areas or volumes, according to the format."""

    intersection: float
    union: float
    enclosure: float
    diameter: float
    centre_offset: Array
    """The centre of `a` minus the centre of `b`."""

    @property
    def centre_distance(self) -> float:
        return float(np.linalg.norm(self.centre_offset))


def get_missing_parameters(measure: Measure) -> list[str]:
    """The names of the required parameters that have no value."""
    return [name for name, value in measure.parameters.items() if value is None]


def get_supported_measures(fmt: str) -> list[Measure]:
    """The registered measures that support `fmt`, including those with missing parameters."""
    format_name, supported = get_format(fmt, "compare").name, []
    for measure in get_registered_measures().values():
        try:
            get_pair_program(get_formula(measure).key, format_name)
        except ValueError:
            continue
        supported.append(measure)
    return supported


def get_default_measures(fmt: str) -> list[Measure]:
    """The registered measures that support `fmt` and have no missing parameters."""
    return [x for x in get_supported_measures(fmt) if not get_missing_parameters(x)]


def compute_measures(
    a: ArrayLike, b: ArrayLike, fmt: str = "xyxy", measures: Iterable[Measure | str] | None = None
) -> list[MeasureResult]:
    """Each measure's value and loss for one pair, with `a` as the prediction.

    >>> compute_measures([0, 0, 1, 1], [1, 1, 2, 2], measures=["giou"])
    [MeasureResult(name='giou', value=-0.5, loss=1.5)]
    """
    shape_format = get_format(fmt, "compare", a)
    selected = get_default_measures(fmt) if measures is None else list(map(get_measure, measures))
    if not selected:
        raise ValueError("measures must contain at least one measure; got none")
    programs = tuple(
        tuple(get_pair_program(get_formula(x).key, fmt, mode) for mode in (None, "linear"))
        for x in selected
    )
    parameters = tuple(value for x in selected for value in get_parameter_values(x))
    outputs = _run_on_pair(_fuse_programs(programs, shape_format), a, b, shape_format, parameters)
    return [
        MeasureResult(repr(measure), None if get_formula(measure).loss_only else value, loss)
        for measure, value, loss in zip(selected, outputs[::2], outputs[1::2], strict=True)
    ]


def compute_geometry(a: ArrayLike, b: ArrayLike, fmt: str = "xyxy") -> PairGeometry:
    """The terms that the measures of one pair are computed from.

    >>> compute_geometry([0, 0, 2, 2], [1, 1, 4, 3])[:4]
    (1.0, 9.0, 12.0, 5.0)
    """
    shape_format = get_format(fmt, "compare", a)
    outputs = _run_on_pair(_get_geometry_program(shape_format), a, b, shape_format)
    intersection, union_size, enclosure, squared_diameter, *centre_offset = outputs
    return PairGeometry(
        intersection, union_size, enclosure, squared_diameter**0.5, np.array(centre_offset)
    )


def is_self_intersecting(polygon: Array) -> bool:
    """Whether any two edges of a (K, 2) polygon cross."""
    starts = polygon[:, 0] + 1j * polygon[:, 1]
    edges = np.roll(starts, -1) - starts
    offsets = starts - starts[:, None]
    cross_products = (edges.conj()[:, None] * offsets).imag
    # The side of edge i that vertex j is on: 0 within rounding of its line.
    sides = np.sign(cross_products) * (abs(cross_products) > 1e-9 * abs(edges[:, None] * offsets))
    straddles = sides * np.roll(sides, -1, axis=1) < 0
    return bool((straddles & straddles.T).any())


def is_crossed_quadrilateral(polygon: Array) -> bool:
    """Whether measures replace `polygon` with the simple quadrilateral on the same vertices."""
    vertex_count = (polygon != np.roll(polygon, 1, axis=0)).any(axis=1).sum()
    return bool(vertex_count == 4) and is_self_intersecting(polygon)


def validate_single_shape(value: ArrayLike, name: str, shape_format: Format) -> Array:
    """Return exactly one finite shape as a float64 array."""
    shape: Array = validation.validate_shapes(numpy_backend, value, name, shape_format)
    if shape.ndim != shape_format.element_ndim:
        raise ValueError(
            f"{name} must be one {shape_format.name!r} shape; got an array of shape {shape.shape}"
        )
    if not np.isfinite(shape).all():
        raise ValueError(f"{name} must be finite; got {shape.tolist()}")
    return shape.astype(np.float64)


def _run_on_pair(
    program: Program,
    a: ArrayLike,
    b: ArrayLike,
    shape_format: Format,
    parameters: tuple[float, ...] = (),
) -> list[float]:
    pair = validate_single_shape(a, "a", shape_format), validate_single_shape(b, "b", shape_format)
    return list(map(float, numpy_backend.compute_elementwise(program, pair, parameters, ())))


@lru_cache(maxsize=16)
def _fuse_programs(groups: tuple[tuple[Program, ...], ...], shape_format: Format) -> Program:
    """One program for all outputs, which compiles much faster than one for each.

    The programs of a group share their parameters.
    """

    def compute_outputs(inputs: list[Record], parameters: Record) -> list[Record]:
        outputs, remaining = [], iter(parameters)
        for programs in groups:
            group_parameters = [next(remaining) for _ in range(programs[0].parameter_count)]
            outputs += [program(inputs, group_parameters)[0][0] for program in programs]
        return [outputs]

    return shape_format.trace(
        compute_outputs, 2, (), sum(programs[0].parameter_count for programs in groups)
    )


@cache
def _get_geometry_program(shape_format: Format) -> Program:
    def compute_outputs(inputs: list[Record], _: Record) -> list[Record]:
        a, b = map(shape_format.decode_shape, inputs)
        return [[a.intersection(b), union(a, b), *a.enclosure(b), *a.centre_offset(b)]]

    return shape_format.trace(compute_outputs, 2)
