"""Poses: an axis-aligned box, the object's area, and keypoints."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from ioukit._geometry.box import Box
from ioukit._geometry.interval import Interval
from ioukit._geometry.shape import NoMeaningError, Shape
from ioukit._graph.scalar import Scalar, Value, maximum


class Keypoint(NamedTuple):
    x: Scalar
    y: Scalar
    visibility: Scalar
    """Above 0 for a labelled keypoint."""


class Pose(Box):
    """Everything that a box has refers to the pose's box."""

    def __init__(
        self, intervals: Sequence[Interval], object_area: Scalar, keypoints: Sequence[Keypoint]
    ) -> None:
        super().__init__(intervals)
        self.object_area = object_area
        self.keypoints = tuple(keypoints)

    def scaled(self, factor: Value) -> Self:
        x, y = self.centre
        return type(self)(
            [interval.scaled(factor) for interval in self.intervals],
            self.object_area * factor * factor,
            [
                point._replace(x=x + factor * (point.x - x), y=y + factor * (point.y - y))
                for point in self.keypoints
            ],
        )


def as_pose(shape: Shape) -> Pose:
    if not isinstance(shape, Pose):
        raise NoMeaningError("keypoints. Pass the result of ik.make_poses, with fmt='pose'")
    return shape


def get_keypoints(shape: Shape) -> list[Keypoint]:
    """Return a pose's keypoints. Each has `.x`, `.y` and `.visibility`."""
    return list(as_pose(shape).keypoints)


def get_object_area(shape: Shape) -> Scalar:
    """Return the area of a pose's object, or 0 if that is negative. `.size` is its box's area."""
    return maximum(as_pose(shape).object_area, 0)
