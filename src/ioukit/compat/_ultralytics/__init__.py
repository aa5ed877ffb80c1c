"""The hooks of `ioukit.compat.ultralytics`."""

from typing import Final

AXIS_ALIGNED_FORMAT: Final = "xyxy"
ORIENTED_FORMAT: Final = "cxcywh_rad_cw"
