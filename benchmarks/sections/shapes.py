"""Rotated boxes and polygons."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import shapely
import torch
from ultralytics.utils.metrics import probiou

import ioukit as ik
from benchmarks import inputs
from benchmarks.runner import Case, Options, Peer, Workload, run_cases
from benchmarks.sections.matrices import make_rotated_workload
from benchmarks.torch_peers import call_backward, make_torch_peers

TITLE = "Rotated boxes and polygons"


def _make_polygon_workload(count: int, vertex_count: int) -> Workload:
    if vertex_count == 4:
        a, b = (ik.convert(x, "cxcywh_rad_cw", "polygon") for x in inputs.make_rotated_pairs(count))
    else:
        a, b = (inputs.make_star_polygons(count, vertex_count, seed) for seed in (0, 1))
    a_polygons, b_polygons = shapely.polygons(a), shapely.polygons(b)

    def compute_shapely_iou() -> np.ndarray:
        intersection = shapely.area(shapely.intersection(a_polygons, b_polygons))
        return intersection / (shapely.area(a_polygons) + shapely.area(b_polygons) - intersection)

    return Workload(partial(ik.iou, a, b, fmt="polygon"), {"Shapely": Peer(compute_shapely_iou)})


def _make_rotated_loss_workload(count: int) -> Workload:
    """No peer has an exact rotated loss, so the peer is ProbIoU, a cheaper surrogate."""
    pred, target = map(torch.tensor, inputs.make_rotated_pairs(count))
    pred.requires_grad_()
    peers = make_torch_peers(
        "Ultralytics ProbIoU",
        lambda a, b: (1 - probiou(a, b)).mean(),
        [pred, target],
        call_backward,
        postprocess=None,
    )
    loss = partial(ik.giou.loss, fmt="cxcywh_rad_cw")
    return Workload(partial(call_backward, loss, pred, target), peers)


def generate_cases() -> Iterator[Case]:
    for shape in (70, 45), (1000, 500):
        work = "rotated iou matrix, most overlapping"
        yield Case(work, shape, make_rotated_workload, *shape, extent=60)
    yield Case("quadrilateral iou", 20_000, _make_polygon_workload, 20_000, 4)
    yield Case("64-vertex polygon iou", 2000, _make_polygon_workload, 2000, 64)
    for count in 700, 16_000:
        yield Case("rotated giou loss and backward", count, _make_rotated_loss_workload, count)


def run_section(options: Options) -> None:
    run_cases(generate_cases(), options)
