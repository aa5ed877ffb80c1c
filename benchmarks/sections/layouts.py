"""Other dtypes, memory layouts, formats and interfaces, at sizes that nothing was tuned for."""

from collections.abc import Iterator
from functools import partial

import fastbbox
import torch
from torch import Tensor
from torchvision import ops
from ultralytics.utils.metrics import bbox_iou

import ioukit as ik
from benchmarks import inputs
from benchmarks.runner import Case, Options, Peer, Workload, run_cases
from benchmarks.sections.matrices import make_batch_workload, make_powerboxes_peers
from benchmarks.sections.nms import make_index_workload
from benchmarks.torch_peers import MAX_GRADIENT_MISMATCH, TorchFunction, make_torch_peers

TITLE = "Other types and layouts"


def _make_numpy_workload(dtype: str, shape: tuple[int, int]) -> Workload:
    a, b = (
        inputs.make_boxes(shape[0], 5).astype(dtype),
        inputs.make_boxes(shape[1], 6).astype(dtype),
    )
    if dtype == "float16":  # no peer accepts it, so the peer's time includes the cast
        peers = {"fastbbox": Peer(lambda: fastbbox.bbox_overlaps(a.astype("f4"), b.astype("f4")))}
    else:
        peers = make_powerboxes_peers("iou", a, b)
    return Workload(partial(ik.iou.pairwise, a, b), peers)


def _compute_upcast_iou(a: Tensor, b: Tensor) -> Tensor:
    return ops.box_iou(a.float(), b.float())


def _make_torch_workload(dtype: str, shape: tuple[int, int]) -> Workload:
    tensors = [torch.tensor(inputs.make_boxes(n, n)).to(getattr(torch, dtype)) for n in shape]
    # In float16, torchvision's rounding error exceeds the tolerance unless it upcasts first.
    function = _compute_upcast_iou if dtype == "float16" else ops.box_iou
    peers = make_torch_peers("torchvision", function, tensors)
    return Workload(partial(ik.iou.pairwise, *tensors), peers)


def _make_format_workload(fmt: str, shape: tuple[int, int]) -> Workload:
    tensors = [torch.tensor(ik.convert(inputs.make_boxes(n, n), "xyxy", fmt)) for n in shape]
    peers = make_torch_peers("torchvision", partial(ops.box_iou, fmt=fmt), tensors)
    return Workload(partial(ik.iou.pairwise, *tensors, fmt=fmt), peers)


def _compute_textbook_iou(a: Tensor, b: Tensor) -> Tensor:
    (a_min, a_max), (b_min, b_max) = a[:, None].chunk(2, -1), b.chunk(2, -1)
    intersection = (torch.minimum(a_max, b_max) - torch.maximum(a_min, b_min)).clamp(0).prod(-1)
    return intersection / ((a_max - a_min).prod(-1) + (b_max - b_min).prod(-1) - intersection)


def _make_dimension_workload(fmt: str, shape: tuple[int, int]) -> Workload:
    """No peer supports intervals or 3-D boxes, so the peer is the textbook formula."""
    axis_count = 1 if fmt == "interval" else 3
    starts = [torch.rand(n, axis_count, generator=torch.manual_seed(n)) for n in shape]
    tensors = [torch.cat([x, x + 0.1 + x.flip(0)], 1) for x in starts]
    peers = make_torch_peers("plain torch", _compute_textbook_iou, tensors)
    return Workload(partial(ik.iou.pairwise, *tensors, fmt=fmt), peers)


def _compute_ultralytics_loss(pred: Tensor, target: Tensor) -> Tensor:
    return (1 - bbox_iou(pred.to(target.dtype), target, xywh=False, CIoU=True)).sum()


def _compute_gradient(loss: TorchFunction, pred: Tensor, target: Tensor) -> Tensor:
    return torch.autograd.grad(loss(pred, target), pred)[0].float()


def _make_module_workload(layout: str, count: int) -> Workload:
    pred, target = map(torch.tensor, inputs.make_pairs(count, "xyxy"))
    if layout == "float64":
        pred, target = pred.double(), target.double()
    elif layout == "float16":
        pred = pred.half()
    elif layout == "channels first":
        pred = pred.T.contiguous().T
    elif layout == "4 of 6 columns":
        pred, target = (torch.cat([x, x[:, :2]], 1)[:, :4] for x in (pred, target))
    tensors = pred.requires_grad_(), target
    return Workload(
        partial(_compute_gradient, ik.nn.IoULoss("ciou", reduction="sum"), *tensors),
        make_torch_peers("Ultralytics", _compute_ultralytics_loss, tensors, _compute_gradient),
        max_mismatch=MAX_GRADIENT_MISMATCH,
    )


def _make_nms_workload(count: int) -> Workload:
    scores = torch.randperm(count, generator=torch.manual_seed(0)) / count
    arguments = torch.tensor(inputs.make_boxes(count, 7)), scores, 0.6
    peer_calls = {"torchvision": partial(ops.nms, *arguments)}
    return make_index_workload(partial(ik.nms, *arguments), peer_calls)


def generate_cases() -> Iterator[Case]:
    for shape in (210, 37), (2300, 1700):
        for dtype in "float64", "float16", "int32":
            yield Case(f"iou matrix, NumPy {dtype}", shape, _make_numpy_workload, dtype, shape)
        for dtype in "float32", "float64", "float16", "int64":
            yield Case(f"iou matrix, torch {dtype}", shape, _make_torch_workload, dtype, shape)
        for fmt in "xywh", "cxcywh":
            yield Case(f"iou matrix, torch {fmt}", shape, _make_format_workload, fmt, shape)
        for fmt in "interval", "xyzxyz":
            yield Case(f"iou matrix, torch {fmt}", shape, _make_dimension_workload, fmt, shape)
    for shape in (16, 100, 7), (5000, 6, 3), (1, 200_000, 2):
        yield Case("iou matrix, torch batch", shape, make_batch_workload, *shape)
    for count in 230, 310_000:
        for layout in "float64", "float16", "channels first", "4 of 6 columns":
            work = f"IoULoss and backward, {layout}"
            yield Case(work, count, _make_module_workload, layout, count)
    for count in 120, 7000:
        yield Case("nms, torch, scattered boxes", count, _make_nms_workload, count)


def run_section(options: Options) -> None:
    run_cases(generate_cases(), options)
