"""Pairwise matrices, from a tracker's to a large assigner's."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

import fastbbox
import numpy as np
import powerboxes
import torch
from torch import Tensor
from torchvision import ops

import ioukit as ik
from benchmarks import inputs
from benchmarks.runner import Case, Options, Peer, Workload, run_cases
from benchmarks.torch_peers import (
    TorchFunction,
    call_forward,
    get_ultralytics_measure,
    make_torch_peers,
)

TITLE = "Matrices"

_SHAPES = ((8, 8), (25, 22), (280, 130), (60, 9000), (9000, 70), (3500, 2900))
_MIN_COMPILED_SIZE = 5000
"""For fewer pairs, a compiled call's overhead exceeds the native peers' total time."""
_MIN_DYNAMIC_SIZE = 500_000
_TORCHVISION_FUNCTIONS = {
    "iou": ops.box_iou,
    "giou": ops.generalized_box_iou,
    "diou": ops.distance_box_iou,
    "ciou": ops.complete_box_iou,
}
_FASTBBOX_FUNCTIONS = {
    "iou": fastbbox.bbox_overlaps,
    "giou": fastbbox.generalized_iou,
    "diou": fastbbox.distance_iou,
    "ciou": fastbbox.complete_iou,
}


@cache
def _get_ultralytics_matrix(measure: str) -> TorchFunction:
    compute_measure = get_ultralytics_measure(measure)
    return lambda a, b: compute_measure(a[:, None], b[None])


def make_torch_matrix_peers(
    measure: str, tensors: Sequence[Tensor], run: Callable[..., Tensor] = call_forward
) -> dict[str, Peer]:
    size = len(tensors[0]) * len(tensors[1])
    options = {"compiled": size >= _MIN_COMPILED_SIZE, "dynamic": size >= _MIN_DYNAMIC_SIZE}
    return {
        **make_torch_peers("torchvision", _TORCHVISION_FUNCTIONS[measure], tensors, run, **options),
        **make_torch_peers(
            "Ultralytics", _get_ultralytics_matrix(measure), tensors, run, **options
        ),
    }


def make_powerboxes_peers(measure: str, a: np.ndarray, b: np.ndarray) -> dict[str, Peer]:
    """Its functions return 1 - measure. Release 0.3.1 computes DIoU and CIoU incorrectly."""
    return {
        name: Peer(
            partial(function, a, b),
            postprocess=lambda distances: 1 - distances,
            has_known_error=measure in ("diou", "ciou"),
        )
        for name, prefix in [("powerboxes", ""), ("powerboxes parallel", "parallel_")]
        if (function := getattr(powerboxes, f"{prefix}{measure}_distance", None))
    }


def make_matrix_workload(measure: str, row_count: int, column_count: int) -> Workload:
    a, b = inputs.make_boxes(row_count, 2), inputs.make_boxes(column_count, 3)
    peers = {
        # Release 0.1.0 omits CIoU's aspect term for disjoint boxes.
        "fastbbox": Peer(
            partial(_FASTBBOX_FUNCTIONS[measure], a, b), has_known_error=measure == "ciou"
        ),
        **make_powerboxes_peers(measure, a, b),
        **make_torch_matrix_peers(measure, [torch.tensor(a), torch.tensor(b)]),
    }
    return Workload(partial(getattr(ik, measure).pairwise, a, b), peers)


def make_batch_workload(batch_size: int, row_count: int, column_count: int) -> Workload:
    tensors = [
        torch.tensor(inputs.make_boxes(batch_size * count, count)).view(batch_size, count, 4)
        for count in (row_count, column_count)
    ]
    peers = make_torch_peers("torchvision", ops.box_iou, tensors)
    return Workload(partial(ik.iou.pairwise, *tensors), peers)


def make_rotated_workload(row_count: int, column_count: int, extent: float) -> Workload:
    a = inputs.make_rotated_boxes(row_count, 0, extent)
    b = inputs.make_rotated_boxes(column_count, 1, extent)
    clockwise = [x * np.array([1.0, 1, 1, 1, -1]) for x in (a, b)]
    peers = {
        "torchvision": Peer(partial(ops.box_iou, torch.tensor(a), torch.tensor(b), fmt="cxcywhr")),
        **make_powerboxes_peers("rotated_iou", *clockwise),
    }
    return Workload(partial(ik.iou.pairwise, a, b, fmt="cxcywh_deg_ccw"), peers)


def generate_cases() -> Iterator[Case]:
    for measure in "iou", "giou", "ciou":
        for shape in _SHAPES:
            yield Case(f"{measure} matrix", shape, make_matrix_workload, measure, *shape)
    shape = 4000, 5, 4
    yield Case("iou matrix, torch batch", shape, make_batch_workload, *shape)
    for shape in (70, 45), (1000, 500):
        work = "rotated iou matrix, few overlapping"
        yield Case(work, shape, make_rotated_workload, *shape, extent=2000)


def run_section(options: Options) -> None:
    run_cases(generate_cases(), options)
