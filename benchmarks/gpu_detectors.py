"""Time the operators of detectors, and whole training steps, on a CUDA device."""

import copy
import os
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

import ioukit as ik
from benchmarks import inputs
from benchmarks.gpu_runner import (
    are_close,
    compare_calls,
    keep_same_boxes,
    measure_peak_bytes,
    move_to_device,
)
from benchmarks.tables import format_ratio, print_row

os.environ.setdefault("YOLO_OFFLINE", "1")
_CLASS_COUNT, _ANCHOR_COUNT, _IMAGE_SIZE = 80, 8400, 640


def _make_normalized_boxes(*shape: int, seed: int = 0) -> Tensor:
    """Return cxcywh boxes inside the unit square."""
    boxes = np.random.default_rng(seed).uniform(
        [0.2, 0.2, 0.06, 0.06], [0.8, 0.8, 0.4, 0.4], (*shape, 4)
    )
    return move_to_device(boxes.astype(np.float32))[0]


def _make_labels(*shape: int) -> Tensor:
    return move_to_device(np.random.default_rng(0).integers(0, _CLASS_COUNT, shape))[0]


def time_padded_nms(image_count: int = 32) -> None:
    boxes, scores, labels = move_to_device(*inputs.make_detections(_ANCHOR_COUNT, 640, (6, 300)))
    # A YOLO head's output, in which about 5% of the anchors reach a score of 0.25.
    output = boxes.new_zeros(image_count, 4 + _CLASS_COUNT, _ANCHOR_COUNT)
    output[:, :4] = ik.convert(boxes, "xyxy", "cxcywh").T
    for index, image in enumerate(output):
        image[4:].scatter_(0, labels[None], scores.roll(index)[None] ** 27)
    views = output[:, :4].mT, output[:, 4:].mT
    call, peer_call = partial(ik.padded_nms, *views, 0.7, min_score=0.25, fmt="cxcywh"), None
    if find_spec("ultralytics"):
        from ultralytics.utils.nms import non_max_suppression

        def peer_call() -> list[Tensor]:  # it may convert its input's boxes in place
            return non_max_suppression(output.clone(), 0.25, 0.7, max_det=300, max_time_img=10)

    def are_equal(actual: Any, expected: list[Tensor]) -> bool:
        rows = zip(actual.scores, actual.counts.tolist(), expected, strict=True)
        return all(keep_same_boxes(x[:count], y[:, 4]) for x, count, y in rows)

    compare_calls(
        "`padded_nms`", f"{image_count} images", call, "Ultralytics", peer_call, are_equal
    )


def time_hungarian_matching(layer_count: int = 6, image_count: int = 16) -> None:
    pred = _make_normalized_boxes(layer_count, image_count, 300)
    logits = torch.randn(*pred.shape[:-1], _CLASS_COUNT, generator=torch.manual_seed(0)).to(pred)
    target, labels = _make_normalized_boxes(image_count, 40, seed=1), _make_labels(image_count, 40)
    # COCO has about 7 objects in an image, with a long tail.
    counts = np.random.default_rng(0).geometric(1 / 7, image_count).clip(1, 40)
    (valid,) = move_to_device(np.arange(40) < counts[:, None])
    options = {"logits": logits, "labels": labels, "valid": valid, "fmt": "cxcywh"}
    call, peer_call = partial(ik.match_hungarian, pred, target, **options), None
    if find_spec("transformers"):
        from transformers import RTDetrConfig
        from transformers.loss.loss_rt_detr import RTDetrHungarianMatcher

        matcher = RTDetrHungarianMatcher(RTDetrConfig())
        targets = [
            {"boxes": target[i, :count], "class_labels": labels[i, :count]}
            for i, count in enumerate(counts)
        ]

        def peer_call() -> list[Any]:
            layers = zip(pred, logits, strict=True)
            return [matcher({"pred_boxes": x, "logits": y}, targets) for x, y in layers]

    def are_equal(actual: Tensor, expected: list[Any]) -> bool:
        images = zip(
            actual.flatten(0, 1).cpu(), [x for layer in expected for x in layer], strict=True
        )
        return all(torch.equal(row[columns], queries) for row, (queries, columns) in images)

    size = f"{layer_count} layers x {image_count} images"
    compare_calls("`match_hungarian`", size, call, "Transformers", peer_call, are_equal)


def time_task_aligned_assignment(image_count: int = 16, target_count: int = 60) -> None:
    grids = [np.mgrid[: _IMAGE_SIZE // x, : _IMAGE_SIZE // x].T * x + x / 2 for x in (8, 16, 32)]
    centres = np.concatenate([x.reshape(-1, 2) for x in grids]).astype(np.float32)
    rng = np.random.default_rng(0)
    points, sides, scores = move_to_device(
        centres,
        rng.uniform(15, 120, (image_count, _ANCHOR_COUNT, 4)).astype(np.float32),
        rng.random((image_count, _ANCHOR_COUNT, _CLASS_COUNT), np.float32),
    )
    pred = torch.cat([points - sides[..., :2], points + sides[..., 2:]], -1)
    target = _make_normalized_boxes(image_count, target_count) * _IMAGE_SIZE
    target, labels = ik.convert(target, "cxcywh", "xyxy"), _make_labels(image_count, target_count)
    valid = torch.ones_like(labels, dtype=torch.bool)
    call = partial(
        ik.assign_task_aligned, pred, scores, points, target, labels, valid=valid, eps=1e-9
    )
    peer_call = None
    if find_spec("ultralytics"):
        from ultralytics.utils.tal import TaskAlignedAssigner

        assigner = TaskAlignedAssigner(10, _CLASS_COUNT, alpha=0.5, beta=6)
        arguments = scores, pred, points, labels[..., None], target, valid[..., None]
        peer_call = partial(assigner, *arguments, points.new_full((_ANCHOR_COUNT,), 32))

    def are_equal(actual: Any, expected: Any) -> bool:
        return are_close(actual[1], expected[2].sum(-1))

    work, size = "`assign_task_aligned`", f"{image_count} images"
    compare_calls(work, size, call, "Ultralytics", peer_call, are_equal)
    if peer_call:
        peak, peer_peak = measure_peak_bytes(call), measure_peak_bytes(peer_call)
        cells = f"{peak / 1e6:.1f} MB", "Ultralytics", f"{peer_peak / 1e6:.1f} MB"
        print_row(f"{work}, peak memory", size, *cells, format_ratio(peer_peak / peak))


def _compare_steps(work: str, images: Tensor, models: list[Any], compute_loss: Any) -> None:
    """Time forward, backward and AdamW for the adapted model and then the original."""

    def run_step(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Tensor:
        torch.manual_seed(0)  # for denoising queries
        loss = compute_loss(model)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    call, peer_call = (
        partial(run_step, x, torch.optim.AdamW(x.parameters(), 1e-5, fused=True)) for x in models
    )
    are_equal = partial(torch.allclose, rtol=1e-2)
    compare_calls(work, f"{len(images)} images", call, "without adapters", peer_call, are_equal)


def _time_detr_step(
    name: str, family: str, image_count: int, image_size: int, target_count: int
) -> None:
    work = f"{name} training step"
    transformers = import_module("transformers") if find_spec("transformers") else None
    if not hasattr(transformers, f"{family}ForObjectDetection"):
        print_row(work, "", "", "Transformers", "not installed, or without this model", "")
        return
    from ioukit.compat import transformers as adapters

    shape = image_count, target_count
    boxes, labels = _make_normalized_boxes(*shape), _make_labels(*shape)
    targets = [{"boxes": x, "class_labels": y} for x, y in zip(boxes, labels, strict=True)]
    images = torch.rand(image_count, 3, image_size, image_size, device=boxes.device)
    config = getattr(transformers, f"{family}Config")(num_labels=_CLASS_COUNT)
    original = getattr(transformers, f"{family}ForObjectDetection")(config).to(boxes.device)
    adapted = copy.deepcopy(original.train())
    adapters.set_loss(adapted, ik.giou)
    adapters.set_matcher(adapted, ik.giou)
    _compare_steps(
        work, images, [adapted, original], lambda model: model(images, labels=targets).loss
    )


def time_rt_detr_step(image_count: int = 8) -> None:
    _time_detr_step("RT-DETR", "RTDetr", image_count, _IMAGE_SIZE, target_count=7)


def time_rf_detr_step(image_count: int = 8) -> None:
    _time_detr_step("RF-DETR", "RfDetr", image_count, image_size=560, target_count=30)


def time_yolo_step(image_count: int = 16) -> None:
    if not find_spec("ultralytics"):
        print_row("YOLO11n training step", "", "", "Ultralytics", "not installed", "")
        return
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.tasks import DetectionModel

    from ioukit.compat import ultralytics as adapters

    boxes = _make_normalized_boxes(image_count * 7)
    batch = {
        "img": torch.rand(image_count, 3, _IMAGE_SIZE, _IMAGE_SIZE, device=boxes.device),
        "batch_idx": torch.arange(image_count).repeat_interleave(7).to(boxes),
        "cls": _make_labels(len(boxes), 1).to(boxes),
        "bboxes": boxes,
    }
    original = DetectionModel("yolo11n.yaml", verbose=False).to(boxes.device).train()
    original.args = get_cfg()
    adapted = copy.deepcopy(original)
    adapters.set_loss(adapted, ik.ciou)
    adapters.set_assigner(adapted, ik.ciou)
    _compare_steps(
        "YOLO11n training step", batch["img"], [adapted, original], lambda x: x(batch)[0].sum()
    )
