"""Greedy NMS of axis-aligned boxes."""

from collections.abc import Iterator
from functools import partial

import cv2
import lsnms
import numpy as np
import powerboxes
import torch
from torchvision import ops

import ioukit as ik
from benchmarks import inputs
from benchmarks.profiling import Call
from benchmarks.runner import Case, Options, Peer, Workload, compute_index_mismatch, run_cases

TITLE = "NMS"

THRESHOLD = 0.5
_MAX_QUADRATIC_COUNT = 30_000


def make_index_workload(call: Call, peer_calls: dict[str, Call]) -> Workload:
    """A workload whose results are the indices of the kept boxes."""
    peers = {name: Peer(peer_call) for name, peer_call in peer_calls.items()}
    return Workload(call, peers, compute_index_mismatch, max_mismatch=1e-4)


def _make_workload(
    count: int, extent: float = 1300, max_side: float = 700, per_class: bool = False
) -> Workload:
    boxes, scores, classes = inputs.make_detections(count, extent, (6, max_side))
    boxes -= boxes.min()  # lsnms rejects negative coordinates
    boxes64, scores64 = boxes.astype(np.float64), scores.astype(np.float64)
    groups = classes if per_class else None
    # powerboxes has no classes, so each class's boxes are offset beforehand.
    offset_boxes = boxes64 + classes[:, None] * (boxes64.max() + 1) if per_class else boxes
    peer_calls = {
        "lsnms": partial(lsnms.nms, boxes64, scores64, THRESHOLD, class_ids=groups),
        "powerboxes R-tree": partial(powerboxes.rtree_nms, offset_boxes, scores64, THRESHOLD, 0.0),
    }
    if count <= _MAX_QUADRATIC_COUNT:
        tensors = map(torch.tensor, (boxes, scores, classes) if per_class else (boxes, scores))
        torchvision_nms = ops.batched_nms if per_class else ops.nms
        peer_calls["torchvision"] = partial(torchvision_nms, *tensors, THRESHOLD)
        peer_calls["powerboxes"] = partial(powerboxes.nms, offset_boxes, scores64, THRESHOLD, 0.0)
    return make_index_workload(partial(ik.nms, boxes, scores, THRESHOLD, groups=groups), peer_calls)


def _make_list_workload(count: int) -> Workload:
    boxes, scores, _ = inputs.make_detections(count, 640, (10, 300))
    boxes, scores = ik.convert(boxes, "xyxy", "xywh").tolist(), scores.tolist()
    peer_calls = {"OpenCV": partial(cv2.dnn.NMSBoxes, boxes, scores, 0, THRESHOLD)}
    return make_index_workload(partial(ik.nms, boxes, scores, THRESHOLD, fmt="xywh"), peer_calls)


def make_mosaic_workload(count: int) -> Workload:
    """Small boxes at a constant density, as from the tiles of a large image."""
    return _make_workload(count, extent=60 * count**0.5, max_side=200)


def generate_cases() -> Iterator[Case]:
    for count in 350, 1000, 3000, 30_000:
        yield Case("nms", count, _make_workload, count)
    for count in 350, 3000, 30_000:
        yield Case("nms, 80 classes", count, _make_workload, count, per_class=True)
    yield Case("nms, Python lists", 130, _make_list_workload, 130)
    yield Case("nms, mosaic", 100_000, make_mosaic_workload, 100_000)


def run_section(options: Options) -> None:
    run_cases(generate_cases(), options)
