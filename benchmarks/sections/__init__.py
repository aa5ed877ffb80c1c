"""One module for each table. Each has `TITLE` and `run_section(options)`.

To add a row, yield another `Case` from a module's `generate_cases`. To add a section, write a
module and list it here.
"""

CORE_SECTIONS = ("losses", "matrices", "convert", "nms", "process")
EXTENDED_SECTIONS = (
    "operations",
    "shapes",
    "variants",
    "search",
    "assignment",
    "detectors",
    "postprocessing",
    "diagnosis",
    "epochs",
    "tables",
    "kitti",
    "masks",
    "poses",
    "keypoint_ap",
    "layouts",
    "first_call",
)
