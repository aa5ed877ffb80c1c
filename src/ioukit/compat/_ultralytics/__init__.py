"""The hooks of `ioukit.compat.ultralytics`."""

from typing import Final

AXIS_ALIGNED_FORMAT: Final = "xyxy"
ORIENTED_FORMAT: Final = "cxcywh_rad_cw"
OVERLAP_NAMES: Final = {AXIS_ALIGNED_FORMAT: "bbox_iou", ORIENTED_FORMAT: "probiou"}
"""The function that Ultralytics' losses and assigners call for each format."""
