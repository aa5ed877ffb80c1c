"""The registry of formats: how each `fmt` encodes a shape as numbers."""

from typing import Any, Literal

from ioukit._geometry.angle import DEGREES, RADIANS
from ioukit._geometry.formats import boxes
from ioukit._geometry.formats.base import Format, validate_fields
from ioukit._geometry.formats.boxes import BoxFormat, KittiFormat, RotatedFormat
from ioukit._geometry.formats.oriented import CornersFormat, MatrixFormat, QuaternionFormat
from ioukit._geometry.formats.poses import POSE, POSE_FORMATS
from ioukit._geometry.formats.regions import MAX_VERTICES, MaskFormat, PolygonFormat
from ioukit._utils.names import make_choice_error

__all__ = ["FORMATS", "MAX_VERTICES", "Format", "get_format", "validate_fields"]

FormatName = Literal[
    "xyxy",
    "xywh",
    "cxcywh",
    "ltrb",
    "cxcywh_rad_cw",
    "cxcywh_rad_ccw",
    "cxcywh_deg_cw",
    "cxcywh_deg_ccw",
    "polygon",
    "interval",
    "xyzxyz",
    "cxcyczwhd",
    "cxcyczwhd_yaw",
    "kitti",
    "cxcyczwhd_wxyz",
    "cxcyczwhd_xyzw",
    "cxcyczwhd_matrix",
    "corners3d",
    "pose",
]
"""The keys of `FORMATS` that have coordinates."""
MaskFormatName = Literal["mask", "rle"]
AnyFormatName = FormatName | MaskFormatName


class _Registry(dict[str, Format]):
    """It lists the names that users pass, and also finds the names of specialized formats."""

    def __missing__(self, name: str) -> Format:
        return POSE_FORMATS[name]


FORMATS = _Registry(
    (fmt.name, fmt)
    for fmt in (
        BoxFormat("xyxy", 2, boxes.ENDS),
        BoxFormat("xywh", 2, boxes.START),
        BoxFormat("cxcywh", 2, boxes.CENTRE),
        BoxFormat("ltrb", 2, boxes.DISTANCES),
        RotatedFormat("cxcywh_rad_cw", 2, RADIANS, x_toward_y=True),
        RotatedFormat("cxcywh_rad_ccw", 2, RADIANS, x_toward_y=False),
        RotatedFormat("cxcywh_deg_cw", 2, DEGREES, x_toward_y=True),
        RotatedFormat("cxcywh_deg_ccw", 2, DEGREES, x_toward_y=False),
        PolygonFormat("polygon"),
        BoxFormat("interval", 1, boxes.ENDS),
        BoxFormat("xyzxyz", 3, boxes.ENDS),
        BoxFormat("cxcyczwhd", 3, boxes.CENTRE),
        RotatedFormat("cxcyczwhd_yaw", 3, RADIANS, x_toward_y=True),
        KittiFormat("kitti"),
        QuaternionFormat("cxcyczwhd_wxyz", "wxyz"),
        QuaternionFormat("cxcyczwhd_xyzw", "xyzw"),
        MatrixFormat("cxcyczwhd_matrix", field_count=15),
        CornersFormat("corners3d"),
        POSE,
        MaskFormat("mask", is_run_length=False),
        MaskFormat("rle", is_run_length=True),
    )
)


# Hints for other libraries' format names, whose closest match here has a different meaning.
_FOREIGN_NAME_HINTS = {
    "tlbr": "For trackers' top-left and bottom-right corners, use 'xyxy'",
    "tlwh": "For the top-left corner and the size, use 'xywh'",
    "yxyx": "Reorder the columns to 'xyxy'",
    "xyxyxyxy": "For four corners, reshape to (..., 4, 2) and use 'polygon'",
    **dict.fromkeys(
        ["xywhr", "cxcywhr", "xywha", "cxcywha", "obb"],
        "That name differs between libraries. Use 'cxcywh_rad_cw' for Ultralytics and MMCV, "
        "'cxcywh_deg_cw' for OpenCV, and 'cxcywh_deg_ccw' for Detectron2 and for torchvision's "
        "'cxcywhr' (its 'xywhr' starts from a corner, so convert that with torchvision first)",
    ),
}


def get_format(
    name: str, operation: str | None = None, shapes: Any = None, argument: str = "fmt"
) -> Format:
    """Look up the format of `shapes`, if it supports `operation`. Errors name `argument`."""
    if not isinstance(name, str) or not (name in FORMATS or name in POSE_FORMATS):
        raise make_choice_error(argument, name, FORMATS, _FOREIGN_NAME_HINTS.get(str(name).lower()))
    fmt = FORMATS[name] if name in FORMATS else POSE_FORMATS[name]
    if fmt.limitations and operation is not None:
        fmt.check_operation(operation)
    return fmt.specialize(shapes)
