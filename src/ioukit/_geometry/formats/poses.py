"""The format of poses, whose field count depends on the number of keypoints."""

from itertools import batched
from typing import Any, NoReturn

from ioukit._geometry.formats import base
from ioukit._geometry.formats.boxes import ENDS
from ioukit._geometry.pose import Keypoint, Pose
from ioukit._geometry.shape import Shape
from ioukit._graph.program import Record
from ioukit._graph.rerolling import reroll_total
from ioukit._graph.scalar import Scalar

MAX_KEYPOINTS = 512
_BOX_HINT = "For the poses' boxes, use ik.bounding_box"
_LIMITATIONS = {
    base.SINGLE_ANGLE_BOXES: _BOX_HINT,
    base.AXIS_ALIGNED_BOXES: _BOX_HINT,
    base.CORRESPONDING_FIELDS: "Pass l1_weight=0",
}


class PoseFormat(base.Format):
    """x1, y1, x2, y2 and the area, and then x, y and the visibility of each keypoint.

    Programs are cached by a format's name, so each keypoint count has its own, such as "pose17".
    Exported programs store it.
    """

    generality = 4
    limitations = _LIMITATIONS

    def __init__(self, name: str, keypoint_count: int) -> None:
        super().__init__(name, 2, 5 + 3 * keypoint_count)
        self.keypoint_count = keypoint_count
        self.element_axes = "5 + 3K"

    def specialize(self, shapes: Any) -> base.Format:
        count = (_find_field_count(shapes) - 5) // 3
        return POSE_FORMATS[f"pose{count}"] if 1 <= count <= MAX_KEYPOINTS else self

    def validate_layout(self, x: Any, name: str) -> Any:
        shape = tuple(x.shape)
        if shape == (0,):
            return x.reshape(0, self.field_count)
        if shape and shape[-1] == self.field_count:
            return x
        if shape and shape[-1] % 3 == 2 and 8 <= shape[-1] <= 5 + 3 * MAX_KEYPOINTS:
            raise ValueError(
                f"{name} must have {self.keypoint_count} keypoints, as the other poses do; "
                f"got {(shape[-1] - 5) // 3}, in shape {shape}"
            )
        raise ValueError(
            f"{name} must have shape (..., 5 + 3K) for 'pose', with K from 1 to {MAX_KEYPOINTS} "
            f"keypoints; got {shape}. To create poses from keypoints, use ik.make_poses"
        )

    def decode_shape(self, fields: Record) -> Pose:
        keypoints = [Keypoint(*values) for values in batched(fields[5:], 3)]
        return Pose(ENDS.decode_intervals(fields[:4]), fields[4], keypoints)

    def encode_shape(self, shape: Shape) -> NoReturn:
        raise ValueError("fmt='pose' requires keypoints: use ik.make_poses")

    def merge_fields(self, fields: Record) -> Record:
        return [*fields[:5], *(reroll_total(fields[start::3]) for start in (5, 6, 7))]

    def are_equal(self, first: Record, second: Record) -> Scalar:
        """Compare the boxes."""
        return super().are_equal(first[:4], second[:4])

    def make_unsupported_error(self, operation: str, requirement: object) -> ValueError:
        return base.Format.make_unsupported_error(POSE, operation, requirement)


def _find_field_count(x: Any) -> int:
    """Return the length of the last axis of an array or nested list, skipping empty lists."""
    if not isinstance(x, (list, tuple)):
        return int(x.shape[-1]) if len(getattr(x, "shape", ())) else 0
    if x and hasattr(x[0], "__len__"):
        return _find_field_count(x[0]) or _find_field_count(x[-1])
    return len(x)


POSE = PoseFormat("pose", keypoint_count=17)
"""The format that users name. `specialize` selects the keypoint count."""
POSE_FORMATS = {f"pose{k}": PoseFormat(f"pose{k}", k) for k in range(1, MAX_KEYPOINTS + 1)}
