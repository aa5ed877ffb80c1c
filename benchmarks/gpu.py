"""Time the CUDA kernels beside their fastest peers: `python -m benchmarks.gpu [SECTION ...]`.

It needs torch and torchvision. A row whose peer is missing has only ioukit's time.
"""

import argparse
import logging
import math
import sys
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchvision import ops

import ioukit as ik
from benchmarks import gpu_detectors, gpu_instructions, inputs
from benchmarks.gpu_runner import compare_calls, keep_same_boxes, move_to_device
from benchmarks.tables import print_header, print_row


def compute_plain_measure(name: str, a: Tensor, b: Tensor) -> Tensor:
    """IoU, GIoU or CIoU in plain torch, with no edge cases and no graph break."""
    (ax0, ay0, ax1, ay1), (bx0, by0, bx1, by1) = a.unbind(-1), b.unbind(-1)
    aw, ah, bw, bh = ax1 - ax0, ay1 - ay0, bx1 - bx0, by1 - by0
    intersection = (ax1.minimum(bx1) - ax0.maximum(bx0)).clamp(min=0)
    intersection = intersection * (ay1.minimum(by1) - ay0.maximum(by0)).clamp(min=0)
    union = aw * ah + bw * bh - intersection
    iou = intersection / union
    if name == "iou":
        return iou
    width, height = ax1.maximum(bx1) - ax0.minimum(bx0), ay1.maximum(by1) - ay0.minimum(by0)
    if name == "giou":
        return iou - 1 + union / (width * height)
    distance = ((ax0 + ax1 - bx0 - bx1) ** 2 + (ay0 + ay1 - by0 - by1) ** 2) / 4
    v = 4 / math.pi**2 * ((bw / bh).atan() - (aw / ah).atan()) ** 2
    return iou - distance / (width**2 + height**2) - (v / (1 - iou + v)).detach() * v


def _compile_for_one_size(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=False)


def _compute_gradient(loss: Callable[..., Tensor], pred: Tensor, target: Tensor) -> Tensor:
    return torch.autograd.grad(loss(pred, target), pred)[0]


def time_losses(name: str) -> None:
    def compute_plain_loss(pred: Tensor, target: Tensor) -> Tensor:
        return (1 - compute_plain_measure(name, pred, target)).mean()

    for count in 64, 16_000, 4_000_000:
        pred, target = move_to_device(*inputs.make_pairs(count, "xyxy"))
        call, peer_call = (
            partial(_compute_gradient, loss, pred.requires_grad_(), target)
            for loss in (getattr(ik, name).loss, _compile_for_one_size(compute_plain_loss))
        )
        compare_calls(f"{name} loss and backward", f"{count:,}", call, "compiled torch", peer_call)


def time_matrices(name: str) -> None:
    def compute_plain_matrix(a: Tensor, b: Tensor) -> Tensor:
        return compute_plain_measure(name, a.unsqueeze(-2), b.unsqueeze(-3))

    for shape in (300, 100), (8400, 100), (16, 60, 8400):
        *batch, row_count, column_count = shape
        a, b = move_to_device(
            *[
                inputs.make_boxes(math.prod(batch) * count, seed).reshape(*batch, count, 4)
                for seed, count in enumerate((row_count, column_count))
            ]
        )
        call = partial(getattr(ik, name).pairwise, a, b)
        peer_call = partial(_compile_for_one_size(compute_plain_matrix), a, b)
        size = " x ".join(f"{length:,}" for length in shape)
        compare_calls(f"{name} matrix", size, call, "compiled torch", peer_call)


def time_large_matrices(count: int = 20_000) -> None:
    a, b = move_to_device(inputs.make_boxes(count, 0), inputs.make_boxes(count, 1))
    fill, size = partial(a.new_full, (count, count), 0.5), f"{count:,} x {count:,}"
    for measure in ik.iou, ik.giou, ik.ciou:
        call = partial(measure.pairwise, a, b)
        if not torch.equal(call()[-500:].cpu(), measure.pairwise(a[-500:].cpu(), b.cpu())):
            raise AssertionError(f"{measure.name}: the CPU gives other results")
        compare_calls(f"{measure.name} matrix", size, call, "filling the output", fill, None)


def _run_on_host(function: Callable[..., Any], *tensors: Tensor) -> list[Tensor]:
    return [x.to(tensors[0].device) for x in function(*[x.cpu() for x in tensors])]


def _have_same_indices(actual: Any, expected: Any) -> bool:
    return torch.equal(actual[0], expected[0])


def time_nms() -> None:
    for count in 300, 3000, 30_000, 100_000:
        boxes, scores, labels = move_to_device(*inputs.make_detections(count, 30 * count**0.5))
        call, peer_call = partial(ik.nms, boxes, scores, 0.5), partial(ops.nms, boxes, scores, 0.5)
        size = f"{count:,}"
        compare_calls("NMS, 1 class", size, call, "torchvision", peer_call, keep_same_boxes)
        call = partial(call, groups=labels)
        peer_call = partial(ops.batched_nms, boxes, scores, labels, 0.5)
        compare_calls("NMS, 80 classes", size, call, "torchvision", peer_call, keep_same_boxes)


def time_searches() -> None:
    def compare_with_host(work: str, function: Callable[..., Any], *tensors: Tensor) -> None:
        calls = partial(function, *tensors), partial(_run_on_host, function, *tensors)
        size = f"{len(tensors[0]):,}"
        compare_calls(work, size, calls[0], "ioukit on the CPU", calls[1], _have_same_indices)

    for count in 300, 3000:
        boxes, scores, _ = move_to_device(*inputs.make_detections(count, 30 * count**0.5))
        compare_with_host("Gaussian Soft-NMS", ik.soft_nms, boxes, scores)
    for count in 20_000, 300_000:
        (boxes,) = move_to_device(inputs.make_detections(count, 100 * count**0.5, (6, 60))[0])
        compare_with_host("`.pairs`, sparse", ik.iou.pairs, boxes, boxes + 1)
    compare_with_host("`.best`", ik.iou.best, boxes[:20_000], boxes[-20_000:])


def time_rotated_shapes() -> None:
    for row_count, column_count in (1000, 500), (8000, 4000):
        a, b = move_to_device(
            inputs.make_rotated_boxes(row_count, 0, 60),
            inputs.make_rotated_boxes(column_count, 1, 60),
        )
        call, size = (
            partial(ik.iou.pairwise, a, b, fmt="cxcywh_deg_ccw"),
            f"{len(a):,} x {len(b):,}",
        )
        peer_call = partial(ops.box_iou, a, b, fmt="cxcywhr")
        try:
            peer_call()
        except (ValueError, RuntimeError, TypeError):  # older releases have no rotated IoU
            peer_call = None
        compare_calls("rotated iou matrix", size, call, "torchvision 0.29", peer_call)
    a, b = move_to_device(*[inputs.make_star_polygons(1000, 4, seed) for seed in (0, 1)])
    call = partial(ik.iou.pairwise, a, b, fmt="polygon")
    peer_call = lambda: ik.iou.pairwise(a.cpu(), b.cpu(), fmt="polygon").to(a.device)  # noqa: E731
    compare_calls("quadrilateral iou matrix", "1,000 x 1,000", call, "ioukit on the CPU", peer_call)


SECTIONS: dict[str, Callable[[], None]] = {
    "large-matrices": time_large_matrices,
    "giou-loss": partial(time_losses, "giou"),
    "ciou-loss": partial(time_losses, "ciou"),
    "iou-matrix": partial(time_matrices, "iou"),
    "giou-matrix": partial(time_matrices, "giou"),
    "nms": time_nms,
    "padded-nms": gpu_detectors.time_padded_nms,
    "hungarian": gpu_detectors.time_hungarian_matching,
    "task-aligned": gpu_detectors.time_task_aligned_assignment,
    "rotated": time_rotated_shapes,
    "searches": time_searches,
    "rt-detr-step": gpu_detectors.time_rt_detr_step,
    "rf-detr-step": gpu_detectors.time_rf_detr_step,
    "yolo-step": gpu_detectors.time_yolo_step,
}


def run_sections(names: list[str]) -> bool:
    """Return whether all succeeded. A failure is printed, and does not stop the others."""
    print_header("Work", "Size", "ioukit", "Peer", "Peer's time", "Ratio")
    has_failed = False
    for name in names:
        try:
            SECTIONS[name]()
        except Exception as error:
            traceback.print_exc()
            print_row(name, "", f"failed: {type(error).__name__}", "", "", "")
            has_failed = True
    return not has_failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}")
    parser.add_argument("--list", action="store_true", help="print the sections' names")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"unknown sections: {', '.join(sorted(unknown))}")
    if arguments.list:
        print(*SECTIONS, sep="\n")
        return
    if not arguments.sections:
        gpu_instructions.main()
    if not torch.cuda.is_available():
        sys.exit("The timings need a CUDA device.")
    logging.disable(logging.WARNING)
    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    sys.exit(0 if run_sections(arguments.sections or list(SECTIONS)) else 1)


if __name__ == "__main__":
    main()
