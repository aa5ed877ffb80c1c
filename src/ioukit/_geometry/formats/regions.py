"""The formats of polygons and masks."""

from typing import Any, NoReturn

from ioukit._geometry.box import Box
from ioukit._geometry.formats import base
from ioukit._geometry.mask import Mask
from ioukit._geometry.polygon import Polygon
from ioukit._geometry.quadrilateral import uncross_quadrilateral
from ioukit._geometry.rotated import RotatedBox
from ioukit._geometry.shape import Shape
from ioukit._graph.program import Record
from ioukit._graph.scalar import Scalar

MAX_VERTICES = 1024
"""The time for a pair of polygons is quadratic in their vertex counts."""


class PolygonFormat(base.Format):
    generality = 2
    element_ndim = 2
    encoded_shape = 4, 2
    is_list = True

    def __init__(self, name: str) -> None:
        super().__init__(name, 2, 2)
        self.element_axes = "K, 2"
        hint = "For minimum-area boxes, use ik.bounding_box(polygons, 'polygon', 'cxcywh_rad_cw')"
        self.limitations = {
            base.SINGLE_ANGLE_BOXES: hint,
            base.AXIS_ALIGNED_BOXES: "For the boxes around polygons, use ik.bounding_box",
            base.CORRESPONDING_FIELDS: "Pass l1_weight=0",
        }

    def validate_layout(self, x: Any, name: str) -> Any:
        shape = tuple(x.shape)
        if shape == (0,):
            return x.reshape(0, 3, 2)
        if len(shape) < 2 or shape[-1] != 2 or not 3 <= shape[-2] <= MAX_VERTICES:
            raise ValueError(
                f"{name} must have shape (..., K, 2) for 'polygon', with K from 3 to "
                f"{MAX_VERTICES} vertices; got {shape}"
            )
        return x

    def decode_shape(self, fields: Record) -> Shape:
        return Polygon(*uncross_quadrilateral(*fields))

    def encode_shape(self, shape: Shape) -> Record:
        """Encode a box's four corners as one record."""
        assert isinstance(shape, Box | RotatedBox)
        return [coordinate for corner in shape.corners for coordinate in corner]

    def are_equal(self, first: Record, second: Record) -> Scalar:
        # The lists may differ in length, so compare the regions.
        a, b = self.decode_shape(first), self.decode_shape(second)
        return (a.intersection(b) == a.size) & (a.size == b.size)


class MaskFormat(base.Format):
    """In a program, a mask's fields are its area and its intersection with the other mask."""

    generality = 3
    is_mask = True

    def __init__(self, name: str, is_run_length: bool) -> None:
        super().__init__(name, 2, 2)
        self.is_run_length, self.element_axes = is_run_length, "H, W"
        self.limitations = {
            base.COORDINATES: "For the boxes around masks, use ik.bounding_box",
            base.CORRESPONDING_FIELDS: "Pass l1_weight=0",
        }

    def decode_shape(self, fields: Record) -> Shape:
        return Mask(*fields)

    def encode_shape(self, shape: Shape) -> NoReturn:
        raise TypeError(f"fmt={self.name!r} stores pixels, which no program computes")
