"""The measures and operations on axis-aligned boxes that the core sections omit."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import ioukit as ik
from benchmarks import inputs
from benchmarks.runner import Case, Options, Workload, run_cases
from benchmarks.sections.losses import make_loss_workload
from benchmarks.sections.matrices import make_matrix_workload, make_torch_matrix_peers
from benchmarks.torch_peers import (
    MAX_GRADIENT_MISMATCH,
    TorchFunction,
    get_ultralytics_measure,
    make_torch_peers,
)

TITLE = "Other operations"


def _make_matrix_backward_workload(measure: str, row_count: int, column_count: int) -> Workload:
    a = torch.tensor(inputs.make_boxes(row_count, 2), requires_grad=True)
    b = torch.tensor(inputs.make_boxes(column_count, 3), requires_grad=True)
    upstream = torch.rand(row_count, column_count, generator=torch.Generator().manual_seed(0))

    def compute_gradients(function: TorchFunction, *tensors: Tensor) -> Tensor:
        return torch.cat(torch.autograd.grad(function(*tensors), tensors, upstream))

    return Workload(
        partial(compute_gradients, getattr(ik, measure).pairwise, a, b),
        make_torch_matrix_peers(measure, [a, b], compute_gradients),
        max_mismatch=MAX_GRADIENT_MISMATCH,
    )


def _make_elementwise_workload(measure: str, count: int) -> Workload:
    tensors = [torch.tensor(x) for x in inputs.make_pairs(count, "xyxy")]
    peers = make_torch_peers("Ultralytics", get_ultralytics_measure(measure), tensors)
    return Workload(partial(getattr(ik, measure), *tensors), peers)


def generate_cases() -> Iterator[Case]:
    for measure, fmt in ("iou", "xyxy"), ("diou", "xyxy"), ("ciou", "cxcywh"):
        work = f"{measure} loss and backward, {fmt}"
        for count in 1300, 700_000:
            yield Case(work, count, make_loss_workload, measure, count, fmt)
    for shape in (25, 22), (280, 130), (3500, 2900):
        yield Case("diou matrix", shape, make_matrix_workload, "diou", *shape)
    for shape in (280, 130), (3500, 2900):
        work = "giou matrix and backward"
        yield Case(work, shape, _make_matrix_backward_workload, "giou", *shape)
    for count in 1000, 1_000_000:
        yield Case("ciou elementwise", count, _make_elementwise_workload, "ciou", count)


def run_section(options: Options) -> None:
    run_cases(generate_cases(), options)
