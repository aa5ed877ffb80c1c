"""Conversion from `cxcywh` to `xyxy`, and minimum-area boxes of polygons."""

import math
from collections.abc import Iterator
from functools import partial

import cv2
import numpy as np
import powerboxes
import torch
from torchvision import ops

import ioukit as ik
from benchmarks import inputs
from benchmarks.runner import Case, Options, Peer, Workload, run_cases
from benchmarks.torch_peers import make_torch_peers

TITLE = "Format conversion"


def _make_workload(count: int, compiled: bool) -> Workload:
    boxes, _ = inputs.make_pairs(count, "cxcywh")
    box_convert = partial(ops.box_convert, in_fmt="cxcywh", out_fmt="xyxy")
    peers = {
        "powerboxes": Peer(partial(powerboxes.box_convert, boxes, "cxcywh", "xyxy")),
        **make_torch_peers("torchvision", box_convert, [torch.tensor(boxes)], compiled=compiled),
    }
    return Workload(partial(ik.convert, boxes, "cxcywh", "xyxy"), peers)


def _make_min_area_workload(count: int, vertex_count: int) -> Workload:
    polygons = inputs.make_star_polygons(count, vertex_count, 0).astype(np.float32)
    peer = Peer(lambda: [math.prod(cv2.minAreaRect(x)[1]) for x in polygons])

    def compute_areas() -> np.ndarray:
        boxes = ik.bounding_box(polygons, "polygon", "cxcywh_deg_cw")
        return boxes[:, 2] * boxes[:, 3]

    return Workload(compute_areas, {"OpenCV": peer})


def generate_cases() -> Iterator[Case]:
    # For 700 boxes, a compiled call's overhead exceeds powerboxes' total time.
    yield Case("convert", 700, _make_workload, 700, compiled=False)
    yield Case("convert", 1_000_000, _make_workload, 1_000_000, compiled=True)
    for size in (1000, 12), (200, 700):
        yield Case("minimum-area boxes", size, _make_min_area_workload, *size)


def run_section(options: Options) -> None:
    run_cases(generate_cases(), options)
