"""GIoU and CIoU losses with their backward pass, directly after a parallel torch operation."""

from collections.abc import Iterator
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor
from torchvision import ops

import ioukit as ik
from benchmarks import inputs
from benchmarks.runner import Case, Options, Workload, compute_value_mismatch, run_cases
from benchmarks.torch_peers import (
    MAX_GRADIENT_MISMATCH,
    TorchFunction,
    call_backward,
    get_ultralytics_measure,
    make_parallel_operation,
    make_torch_peers,
)

TITLE = "Losses"

_PAIR_COUNTS = (48, 1300, 20_000, 700_000)
_MIN_DYNAMIC_COUNT = 20_000
_TORCHVISION_LOSSES = {
    "giou": ops.generalized_box_iou_loss,
    "diou": ops.distance_box_iou_loss,
    "ciou": ops.complete_box_iou_loss,
}


@cache
def _get_ultralytics_loss(measure: str, fmt: str) -> TorchFunction:
    compute_measure = get_ultralytics_measure(measure, fmt)

    def compute_loss(pred: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
        losses = 1 - compute_measure(pred, target)
        return (losses if weight is None else losses * weight).mean()

    return compute_loss


def _get_torchvision_loss(measure: str) -> TorchFunction:
    loss = _TORCHVISION_LOSSES[measure]

    def compute_loss(pred: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
        if weight is None:
            return loss(pred, target, "mean")
        is_valid = weight > 0  # its CIoU is NaN for a target of zeros
        return loss(pred[is_valid], target[is_valid], "sum") / len(pred)

    return compute_loss


def _make_workload(measure: str, fmt: str, *arrays: np.ndarray) -> Workload:
    """`arrays` are the predictions, the targets and optionally the weights."""
    tensors = [torch.tensor(x) for x in arrays]
    tensors[0].requires_grad_()
    loss = getattr(ik, measure).loss

    def compute_loss(pred: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
        return loss(pred, target, fmt=fmt, weight=weight)

    peers = make_torch_peers(
        "Ultralytics",
        _get_ultralytics_loss(measure, fmt),
        tensors,
        call_backward,
        dynamic=len(arrays[0]) >= _MIN_DYNAMIC_COUNT,
    )
    if measure in _TORCHVISION_LOSSES and fmt == "xyxy":
        # Its Boolean indexing breaks the graph, so compiled it is slower than Ultralytics'.
        peers |= make_torch_peers(
            "torchvision", _get_torchvision_loss(measure), tensors, call_backward, compiled=False
        )
    return Workload(
        partial(call_backward, compute_loss, *tensors),
        peers,
        max_mismatch=MAX_GRADIENT_MISMATCH,
        setup=make_parallel_operation(),
    )


def make_loss_workload(measure: str, count: int, fmt: str = "xyxy") -> Workload:
    return _make_workload(measure, fmt, *inputs.make_pairs(count, fmt))


def _make_padded_workload(measure: str, count: int) -> Workload:
    """A random half of the targets are zeros, with weight 0."""
    pred, target = inputs.make_pairs(count, "xyxy")
    weight = (np.random.default_rng(2).permutation(count) % 2).astype(np.float32)
    return _make_workload(measure, "xyxy", pred, target * weight[:, None], weight)


def _make_integer_workload(measure: str, count: int) -> Workload:
    """Coordinates are rounded to whole pixels, so some of them tie."""
    pred, target = (x.round() for x in inputs.make_pairs(count, "xyxy"))
    workload = _make_workload(measure, "xyxy", pred, target)
    # Where boxes touch, the loss is not differentiable, and each library has its own subgradient.
    is_smooth = (pred != np.roll(target, 2, axis=1)).all(axis=1)
    workload.compute_mismatch = lambda a, b: compute_value_mismatch(a[is_smooth], b[is_smooth])
    return workload


def _make_compiled_workload(count: int) -> Workload:
    """The peer is our own eager call, so the row shows what `torch.compile` adds."""
    tensors = [torch.tensor(inputs.make_rotated_boxes(count, seed, 50)) for seed in (0, 1)]
    tensors[0].requires_grad_()
    loss = partial(ik.giou.loss, fmt="cxcywh_deg_ccw")
    peers = make_torch_peers("ioukit", loss, tensors, call_backward)
    compiled = peers.pop("ioukit compiled")
    return Workload(compiled.call, peers, setup=make_parallel_operation())


def generate_cases() -> Iterator[Case]:
    variants = {
        "": make_loss_workload,
        ", half padding": _make_padded_workload,
        ", integer pixels": _make_integer_workload,
    }
    for suffix, make_workload in variants.items():
        for measure in "giou", "ciou":
            work = f"{measure} loss and backward{suffix}"
            for count in _PAIR_COUNTS:
                yield Case(work, count, make_workload, measure, count)
    for count in 48, 20_000:
        yield Case(
            "rotated giou loss and backward, compiled", count, _make_compiled_workload, count
        )


def run_section(options: Options) -> None:
    run_cases(generate_cases(), options)
