"""The formats of intervals, and of boxes that have at most one angle."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ioukit._geometry.angle import RADIANS, Angle
from ioukit._geometry.box import Box
from ioukit._geometry.formats.base import AXIS_ALIGNED_BOXES, POSITION, BoxLayout, Format
from ioukit._geometry.interval import Interval
from ioukit._geometry.oriented import OrientedBox3D
from ioukit._geometry.polygon import Polygon
from ioukit._geometry.rotated import RotatedBox, YawBox3D
from ioukit._geometry.shape import Shape
from ioukit._graph.program import Record
from ioukit._graph.scalar import ZERO, Scalar


class _AxisEncoding(NamedTuple):
    """The encoding of one axis of a box as two fields."""

    decode: Callable[[Scalar, Scalar], Interval]
    encode: Callable[[Interval], tuple[Scalar, Scalar]]

    def decode_intervals(self, fields: Record) -> list[Interval]:
        """Decode fields that hold every axis's first value, and then every axis's second."""
        return list(map(self.decode, fields[: len(fields) // 2], fields[len(fields) // 2 :]))

    def encode_intervals(self, intervals: Sequence[Interval]) -> list[Scalar]:
        firsts, seconds = zip(*map(self.encode, intervals), strict=True)
        return [*firsts, *seconds]


ENDS = _AxisEncoding(Interval.from_ends, lambda s: (s.start.rounded(), s.end.rounded()))
START = _AxisEncoding(Interval.from_start, lambda s: (s.start.rounded(), s.length))
CENTRE = _AxisEncoding(Interval.from_centre, lambda s: (s.centre.rounded(), s.length))
DISTANCES = _AxisEncoding(
    lambda before, after: Interval.from_ends(-before, after),
    lambda s: (0 - s.start.rounded(), s.end.rounded()),
)


class _DistanceLayout(BoxLayout):
    def is_inverted(self, boxes: Any) -> Any:
        return (boxes[..., :2] + boxes[..., 2:] < 0).any(-1)


class BoxFormat(Format):
    generality = 0
    is_axis_aligned = True

    def __init__(self, name: str, dimensions: int, encoding: _AxisEncoding) -> None:
        super().__init__(name, dimensions, 2 * dimensions)
        self._encoding = encoding
        self.canonical_name = self.bounds_name
        self.box_layout = BoxLayout(dimensions, dimensions, has_ends=encoding is ENDS)
        if encoding is DISTANCES:
            self.is_relative, self.box_layout = True, _DistanceLayout(dimensions, dimensions)
            self.limitations = {
                POSITION: "These boxes compare only if they share a point. "
                f"Use ik.convert(boxes, {name!r}, 'xyxy', points=...) first"
            }

    def decode_shape(self, fields: Record) -> Box:
        return Box(self._encoding.decode_intervals(fields))

    def encode_shape(self, shape: Shape) -> Record:
        return self._encoding.encode_intervals(shape.bounds[: self.dimensions])


class RotatedFormat(Format):
    """The centre, the sides and an angle."""

    generality = 1

    def __init__(self, name: str, dimensions: int, unit: float, x_toward_y: bool) -> None:
        super().__init__(name, dimensions, 2 * dimensions + 1)
        self._unit = unit
        self._x_toward_y = x_toward_y
        self.canonical_name = "cxcywh_rad_cw" if dimensions == 2 else "cxcyczwhd_yaw"
        self.box_layout = BoxLayout(dimensions, dimensions, False, dimensions, unit / 2)
        self.limitations = {AXIS_ALIGNED_BOXES: "To average rotated boxes, use ik.fuse_boxes"}

    def decode_shape(self, fields: Record) -> Shape:
        angle = Angle(self._apply_direction(fields[-1]), self._unit)
        shape_class = RotatedBox if self.dimensions == 2 else YawBox3D
        return shape_class(CENTRE.decode_intervals(fields[:-1]), angle)

    def encode_shape(self, shape: Shape) -> Record:
        intervals, angle = self._enclose_shape(shape)
        return [*CENTRE.encode_intervals(intervals), angle]

    def _enclose_shape(self, shape: Shape) -> tuple[Sequence[Interval], Scalar]:
        """Return the intervals and the angle field of the smallest box around `shape`."""
        if isinstance(shape, Box):
            return shape.intervals[: self.dimensions], ZERO
        box = shape.find_min_area_box() if isinstance(shape, Polygon) else shape
        box = box.find_min_yaw_box() if isinstance(box, OrientedBox3D) else box
        assert isinstance(box, RotatedBox | YawBox3D)
        angle = self._apply_direction(box.angle.convert_to(self._unit))
        return box.intervals[: self.dimensions], angle

    def _apply_direction(self, angle: Scalar) -> Scalar:
        return angle if self._x_toward_y else 0 - angle


class KittiFormat(RotatedFormat):
    """h, w, l, x, y, z, ry in KITTI's camera frame, where (x, y, z) is the bottom face's centre.

    The camera's y axis points down, so the decoded box has the right-handed axes (x, z, -y).
    """

    def __init__(self, name: str) -> None:
        super().__init__(name, 3, RADIANS, x_toward_y=False)
        self.box_layout = BoxLayout(3, 0, False, 1, RADIANS / 2)

    def decode_shape(self, fields: Record) -> Shape:
        height, width, length, x, y, z, rotation_y = fields
        footprint = Interval.from_centre(x, length), Interval.from_centre(z, width)
        intervals = [*footprint, Interval.from_start(0 - y, height)]
        return YawBox3D(intervals, Angle(0 - rotation_y, RADIANS))

    def encode_shape(self, shape: Shape) -> Record:
        intervals, rotation_y = self._enclose_shape(shape)
        x, z, _, length, width, height = CENTRE.encode_intervals(intervals)
        return [height, width, length, x, 0 - intervals[2].start.rounded(), z, rotation_y]

    def convert_points(self, xp: Any, points: Any) -> Any:
        return xp.stack([points[..., 0], points[..., 2], -points[..., 1]], -1)
