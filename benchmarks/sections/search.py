"""Very large and rotated NMS, and matching."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import powerboxes
import shapely
import torch
from torchvision import ops

import ioukit as ik
from benchmarks import inputs
from benchmarks.runner import Case, Options, Peer, Workload, run_cases
from benchmarks.sections.nms import THRESHOLD, make_index_workload, make_mosaic_workload

TITLE = "Spatial search"

_MIN_PAIR_IOU = 0.1


def _make_rotated_nms_workload(count: int) -> Workload:
    boxes, scores, _ = inputs.make_detections(count, 30 * count**0.5, (10, 200), rotated=True)
    arguments = boxes.astype(np.float64), scores.astype(np.float64), THRESHOLD, 0.0
    peer_calls = {
        "powerboxes": partial(powerboxes.rotated_nms, *arguments),
        "powerboxes R-tree": partial(powerboxes.rtree_rotated_nms, *arguments),
    }
    call = partial(ik.nms, boxes, scores, THRESHOLD, fmt="cxcywh_deg_cw")
    return make_index_workload(call, peer_calls)


def _make_best_workload(row_count: int, column_count: int) -> Workload:
    a = torch.tensor(inputs.make_boxes(row_count, 0))
    b = torch.tensor(inputs.make_boxes(column_count, 1))
    peers = {"torchvision": Peer(lambda: ops.box_iou(a, b).max(1).values)}
    return Workload(lambda: ik.iou.best(a, b)[0], peers)


def _make_pairs_workload(count: int) -> Workload:
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 60 * count**0.5, (2, count, 2))
    a, b = np.concatenate([corners, corners + rng.uniform(10, 80, corners.shape)], -1)
    a_polygons, b_polygons = shapely.box(*a.T), shapely.box(*b.T)

    def query_strtree() -> np.ndarray:
        """The candidates' IoU is computed in NumPy, which is much faster than in Shapely."""
        i, j = shapely.STRtree(b_polygons).query(a_polygons)
        x, y = a[i], b[j]
        intersection = (np.minimum(x[:, 2:], y[:, 2:]) - np.maximum(x[:, :2], y[:, :2])).prod(1)
        areas = (x[:, 2:] - x[:, :2]).prod(1) + (y[:, 2:] - y[:, :2]).prod(1)
        iou = intersection / (areas - intersection)
        kept = np.flatnonzero(iou > _MIN_PAIR_IOU)
        return iou[kept[np.argsort(i[kept] * count + j[kept])]]

    peers = {"Shapely STRtree": Peer(query_strtree)}
    return Workload(lambda: ik.iou.pairs(a, b, above=_MIN_PAIR_IOU)[2], peers)


def generate_cases() -> Iterator[Case]:
    yield Case("nms, mosaic", 1_000_000, make_mosaic_workload, 1_000_000)
    for count in 3000, 30_000:
        yield Case("rotated nms", count, _make_rotated_nms_workload, count)
    for counts in (100, 100), (3000, 3000), (57_600, 20):
        yield Case("best", counts, _make_best_workload, *counts)
    yield Case("pairs", (1_000_000, 1_000_000), _make_pairs_workload, 1_000_000)


def run_section(options: Options) -> None:
    run_cases(generate_cases(), options)
