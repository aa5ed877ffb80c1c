"""Rotated boxes, in 2-D and 3-D, and polygons."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import shapely
import torch
from manifold3d import Manifold
from scipy.spatial.transform import Rotation
from ultralytics.utils.metrics import probiou

import ioukit as ik
from benchmarks import inputs
from benchmarks.runner import Case, Options, Peer, Workload, run_cases
from benchmarks.sections.matrices import make_rotated_workload
from benchmarks.torch_peers import call_backward, make_torch_peers

TITLE = "Rotated boxes and polygons"
_XYZW, _YAW = "cxcyczwhd_xyzw", "cxcyczwhd_yaw"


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


def _make_overlapping_3d_pairs(count: int) -> list[np.ndarray]:
    return [inputs.make_oriented_boxes(count, seed, (1, 1, 1)) for seed in (0, 1)]


def _make_3d_workload(count: int) -> Workload:
    """The peer's meshes are built beforehand."""
    a, b = _make_overlapping_3d_pairs(count)
    boxes = np.vstack([a, b]).astype(float)
    matrices = Rotation.from_quat(boxes[:, 6:]).as_matrix() * boxes[:, None, 3:6]
    transforms, cube = np.dstack([matrices, boxes[:, :3]]), Manifold.cube((1, 1, 1), True)
    volumes = boxes[:, 3:6].prod(1).reshape(2, -1).sum(0)
    meshes = list(map(cube.transform, transforms))

    def compute_manifold_iou() -> np.ndarray:
        intersections = np.array([(meshes[i] ^ meshes[count + i]).volume() for i in range(count)])
        return intersections / (volumes - intersections)

    return Workload(partial(ik.iou, a, b, fmt=_XYZW), {"manifold3d": Peer(compute_manifold_iou)})


def _make_3d_loss_workload(count: int) -> Workload:
    """No peer has this gradient, so the comparison is with the forward call."""
    pred, target = map(torch.tensor, _make_overlapping_3d_pairs(count))
    peers = {"ik.iou, forward": Peer(partial(ik.iou, pred.clone(), target, fmt=_XYZW), None)}
    loss = partial(ik.iou.loss, fmt=_XYZW)
    return Workload(partial(call_backward, loss, pred.requires_grad_(), target), peers)


def _make_sparse_3d_workload(count: int) -> Workload:
    """Boxes on a square of 100 m. The comparison is with the same centres and sides."""
    a, b = (inputs.make_oriented_boxes(count, seed, (100, 100, 2)) for seed in (0, 1))
    yaw_boxes = [x[:, :7].copy() for x in (a, b)]
    peers = {"ik.iou, yaw only": Peer(partial(ik.iou.pairwise, *yaw_boxes, fmt=_YAW), None)}
    return Workload(partial(ik.iou.pairwise, a, b, fmt=_XYZW), peers)


def generate_cases() -> Iterator[Case]:
    for shape in (70, 45), (1000, 500):
        work = "rotated iou matrix, most overlapping"
        yield Case(work, shape, make_rotated_workload, *shape, extent=60)
    yield Case("quadrilateral iou", 20_000, _make_polygon_workload, 20_000, 4)
    yield Case("64-vertex polygon iou", 2000, _make_polygon_workload, 2000, 64)
    for count in 700, 16_000:
        yield Case("rotated giou loss and backward", count, _make_rotated_loss_workload, count)
    yield Case("3-D iou, any rotation", 2000, _make_3d_workload, 2000)
    yield Case("3-D iou loss and backward", 16_000, _make_3d_loss_workload, 16_000)
    yield Case("3-D iou matrix, sparse", (2000, 2000), _make_sparse_3d_workload, 2000)


def run_section(options: Options) -> None:
    run_cases(generate_cases(), options)
