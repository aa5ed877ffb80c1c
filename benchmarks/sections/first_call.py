"""The time to a new process's first result, with a cold and a warm kernel cache."""

import tempfile

from benchmarks.runner import Options
from benchmarks.sections.process import run_script
from benchmarks.tables import print_header, print_row

TITLE = "First calls"

# The time includes `import ioukit`, but not the import of NumPy or torch.
_SCRIPT = """
import time, numpy as np
{setup}
start = time.perf_counter()
import ioukit as ik
{call}
print(time.perf_counter() - start)
"""
_CALLS = {
    "iou matrix": ("a = np.ones((3, 4), np.float32)", "ik.iou.pairwise(a, a)"),
    "ciou log loss and backward, cxcywh": (
        "import torch; a, b = torch.ones(2, 3, 4, requires_grad=True)",
        "ik.ciou.loss(a, b, fmt='cxcywh', mode='log').backward()",
    ),
    "nms": ("a = np.ones((350, 4), np.float32)", "ik.nms(a, a[:, 0], 0.5)"),
    "mAP": (
        "images = [{'boxes': [[0, 0, 9, 9]], 'labels': [1], 'scores': [0.5]}]",
        "ik.evaluate(images, images).summary",
    ),
    "rotated iou matrix": (
        "a = np.ones((3, 5), np.float32)",
        "ik.iou.pairwise(a, a, fmt='cxcywh_deg_ccw')",
    ),
    "rotated giou loss and backward": (
        "import torch; a, b = torch.ones(2, 3, 5, requires_grad=True)",
        "ik.giou.loss(a, b, fmt='cxcywh_rad_cw').backward()",
    ),
    "3-D iou, any rotation": (
        "a = np.ones((3, 10), np.float32)",
        "ik.iou(a, a, fmt='cxcyczwhd_wxyz')",
    ),
    "3-D diou loss and backward, any rotation": (
        "import torch; a = torch.ones(3, 10, requires_grad=True)",
        "ik.diou.loss(a, a.detach(), fmt='cxcyczwhd_wxyz').backward()",
    ),
    "64-vertex polygon giou loss and backward": (
        "import torch; a, b = torch.rand(2, 3, 64, 2, requires_grad=True)",
        "ik.giou.loss(a, b, fmt='polygon').backward()",
    ),
}


def run_section(options: Options) -> None:
    print_header("First call", "Cold cache", "Warm cache")
    for work, (setup, call) in _CALLS.items():
        if options.pattern.search(work):
            script = _SCRIPT.format(setup=setup, call=call)
            with tempfile.TemporaryDirectory() as directory:
                times = [float(run_script(script, IOUKIT_CACHE_DIR=directory)) for _ in range(2)]
            print_row(work, *(f"{seconds:.2f} s" for seconds in times))
