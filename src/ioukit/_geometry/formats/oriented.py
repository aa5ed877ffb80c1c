"""The formats of 3-D boxes with any rotation."""

from functools import reduce
from typing import Any

from ioukit._geometry import vectors
from ioukit._geometry.formats import base
from ioukit._geometry.oriented import CORNER_SIDES, OrientedBox3D
from ioukit._geometry.shape import Shape
from ioukit._geometry.vectors import Axes, Vector, dot, roll_vector
from ioukit._graph.program import Record
from ioukit._graph.scalar import Scalar, maximum, sqrt, total, upcast, where

_MAX_CORNER_ERROR = 0.05
"""The distance from a corner to that of the fitted box, as a fraction of the box's diagonal."""
_MIN_EDGE_RATIO = 0.01
"""An edge that is shorter than this, relative to another, does not determine a direction."""


class _OrientedFormat(base.Format):
    generality = 2
    box_layout: base.BoxLayout | None = base.BoxLayout(3, 3)

    def __init__(self, name: str, field_count: int) -> None:
        super().__init__(name, 3, field_count)
        self.canonical_name = "cxcyczwhd_matrix"
        hint = f"For boxes with yaw only, use ik.bounding_box(boxes, {name!r}, 'cxcyczwhd_yaw')"
        self.limitations = {
            base.SINGLE_ANGLE_BOXES: hint,
            base.SINGLE_ANGLE_SHAPES: hint,
            base.AXIS_ALIGNED_BOXES: "For the axis-aligned boxes around them, use ik.bounding_box",
            base.CORRESPONDING_FIELDS: "One box has many representations. Pass l1_weight=0",
        }


class QuaternionFormat(_OrientedFormat):
    """The centre, the sides and a quaternion."""

    def __init__(self, name: str, order: str) -> None:
        super().__init__(name, 10)
        self._order = order

    def decode_shape(self, fields: Record) -> Shape:
        quaternion = [fields[6 + self._order.index(x)] for x in "wxyz"]
        box = OrientedBox3D(fields[:3], fields[3:6], vectors.convert_quaternion_to_axes(quaternion))
        box.quaternion = quaternion
        return box

    def encode_shape(self, shape: Shape) -> Record:
        box = OrientedBox3D.from_shape(shape)
        quaternion = box.quaternion or vectors.convert_axes_to_quaternion(box.frame)
        return [*box.centre, *box.signed_sides, *(quaternion["wxyz".index(x)] for x in self._order)]


class MatrixFormat(_OrientedFormat):
    """The centre, the sides and a row-major matrix whose columns are the box's axes."""

    def decode_shape(self, fields: Record) -> Shape:
        frame = vectors.orthonormalize_axes(fields[6::3], fields[7::3])
        return OrientedBox3D(fields[:3], fields[3:6], frame)

    def encode_shape(self, shape: Shape) -> Record:
        box = OrientedBox3D.from_shape(shape)
        return [*box.centre, *box.signed_sides, *(axis[i] for i in range(3) for axis in box.frame)]


class CornersFormat(_OrientedFormat):
    """Eight corners. Programs read them as one record of 24 fields."""

    box_layout = None
    encoded_shape = 8, 3
    validity_rule = (
        "corners that form a box, to within 5% of its diagonal, in the order "
        "000, 100, 110, 010, 001, 101, 111, 011 along the box's own axes"
    )

    def __init__(self, name: str) -> None:
        super().__init__(name, 24)
        self.element_axes = "8, 3"

    def validate_layout(self, x: Any, name: str) -> Any:
        shape = tuple(x.shape)
        if shape[-2:] == self.encoded_shape:
            return x.reshape(*shape[:-2], self.field_count)
        if shape[-1:] != (self.field_count,) and shape != (0,):
            raise ValueError(f"{name} must have shape (..., 8, 3) for {self.name!r}; got {shape}")
        return super().validate_layout(x, name)

    def restore_layout(self, x: Any) -> Any:
        return x.reshape(*x.shape[:-1], *self.encoded_shape)

    def decode_shape(self, fields: Record) -> Shape:
        # Offsets from one corner are exact, however far the box is from the origin.
        columns = [[upcast(x) - fields[i] for x in fields[i::3]] for i in range(3)]
        middle = [0.125 * total(column) for column in columns]
        edges = [[_average_edges(column, axis) for column in columns] for axis in range(3)]
        sides = [sqrt(dot(edge, edge)) for edge in edges]
        frame = _fit_frame(edges, sides)
        box = OrientedBox3D([x + y for x, y in zip(fields[:3], middle, strict=True)], sides, frame)
        # A mirror image has an edge that points against its axis.
        signed_sides = [
            where(dot(x, axis) < 0, -side, side)
            for x, axis, side in zip(edges, frame, sides, strict=True)
        ]
        errors = []
        for corner, ends in zip(zip(*columns, strict=True), CORNER_SIDES, strict=True):
            local = [(0.5 if end else -0.5) * x for x, end in zip(signed_sides, ends, strict=True)]
            error = [
                (x - centre) - dot(row, local)
                for x, centre, row in zip(corner, middle, zip(*frame, strict=True), strict=True)
            ]
            errors.append(dot(error, error))
        box.is_invalid = reduce(maximum, errors) > _MAX_CORNER_ERROR**2 * dot(sides, sides)
        return box

    def encode_shape(self, shape: Shape) -> Record:
        return [x for corner in OrientedBox3D.from_shape(shape).corners for x in corner]


def _average_edges(coordinates: Vector, axis: int) -> Scalar:
    """Return one coordinate of the mean of the four edges along one of the box's axes."""
    by_sides = dict(zip(CORNER_SIDES, coordinates, strict=True))
    return 0.25 * total(
        by_sides[*sides[:axis], 1, *sides[axis + 1 :]] - start
        for sides, start in by_sides.items()
        if not sides[axis]
    )


def _fit_frame(edges: Axes, sides: Vector) -> Axes:
    """Orthonormalize the first two edges, or longer ones if the box is nearly flat along those."""

    def roll_axes(axes: Axes, by_one: Scalar, by_two: Scalar) -> Axes:
        rows = [roll_vector(row, by_one, by_two) for row in zip(*axes, strict=True)]
        return list(zip(*rows, strict=True))

    is_thin = sides[0] < _MIN_EDGE_RATIO * maximum(sides[1], sides[2])
    by_one, by_two = is_thin & (sides[1] >= sides[2]), is_thin & (sides[1] < sides[2])
    first, second, third = roll_axes(edges, by_one, by_two)
    sides = roll_vector(sides, by_one, by_two)
    is_flat = sides[1] < _MIN_EDGE_RATIO * sides[2]
    substitute = vectors.cross(third, vectors.rescale_vector(first))
    second = vectors.select_vector(is_flat, substitute, second)
    return roll_axes(vectors.orthonormalize_axes(first, second), by_two, by_one)
