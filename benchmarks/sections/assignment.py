"""Hungarian matching, task-aligned assignment and association, alone and in whole criteria."""

import copy
from collections.abc import Iterator
from functools import partial

import fastbbox
import lap
import numpy as np
import torch
from torch import Tensor
from transformers import RTDetrConfig
from transformers.loss import loss_rt_detr
from ultralytics.cfg import get_cfg
from ultralytics.nn.tasks import DetectionModel
from ultralytics.utils.tal import TaskAlignedAssigner

import ioukit as ik
from benchmarks import profiling
from benchmarks.runner import Case, Options, Peer, Workload, run_cases
from benchmarks.tables import format_duration
from ioukit.compat._detr import LossFunction
from ioukit.compat.ultralytics import set_assigner

TITLE = "Assignment"

_CLASS_COUNT, _STRIDES = 80, (8, 16, 32)
_LAYER_COUNT, _DETR_BATCH_SIZE, _QUERY_COUNT = 6, 12, 300
_YOLO_BATCH_SIZE, _IMAGE_SIZE = 8, 640
_MIN_TRACK_IOU = 0.2


def _make_targets(batch_size: int, max_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Normalized cxcywh boxes, labels and a mask. Counts run evenly from 1 to `max_count`.

    Sides are log-uniform, from 3% of the image to a limit that is lower in crowded images.
    """
    torch.manual_seed(0)
    max_side = min(0.8, 3 / max_count**0.5)
    scales = 0.03 * (max_side / 0.03) ** torch.rand(batch_size, max_count, 1)
    sides = scales * (0.6 + 0.4 * torch.rand(batch_size, max_count, 2))
    centres = sides / 2 + (1 - sides) * torch.rand_like(sides)
    valid = torch.arange(max_count) < torch.linspace(1, max_count, batch_size).round()[:, None]
    return torch.cat([centres, sides], -1), torch.randint(_CLASS_COUNT, valid.shape), valid


def _make_detr_inputs(max_count: int) -> tuple[Tensor, Tensor, tuple[Tensor, ...], list[dict]]:
    padded = _make_targets(_DETR_BATCH_SIZE, max_count)
    shape = _LAYER_COUNT, _DETR_BATCH_SIZE, _QUERY_COUNT
    pred = torch.cat([torch.rand(*shape, 2), 0.02 + 0.4 * torch.rand(*shape, 2)], -1)
    targets = [
        {"boxes": boxes[valid], "class_labels": labels[valid]}
        for boxes, labels, valid in zip(*padded, strict=True)
    ]
    return pred, torch.randn(*shape, _CLASS_COUNT) - 4, padded, targets


def _make_matcher_workload(max_count: int) -> Workload:
    pred, logits, (target, labels, valid), targets = _make_detr_inputs(max_count)
    matcher = loss_rt_detr.RTDetrHungarianMatcher(RTDetrConfig())
    layers = [{"pred_boxes": x, "logits": y} for x, y in zip(pred, logits, strict=True)]

    def match_with_transformers() -> Tensor:
        result = torch.full((_LAYER_COUNT, *valid.shape), -1)
        for rows, layer in zip(result, layers, strict=True):
            for row, (queries, indices) in zip(rows, matcher(layer, targets), strict=True):
                row[indices] = queries
        return result

    options = {"logits": logits, "labels": labels, "valid": valid, "fmt": "cxcywh"}
    call = partial(ik.match_hungarian, pred, target, **options)
    return Workload(call, {"Transformers": Peer(match_with_transformers)})


def _make_detr_criterion_workload(max_count: int) -> Workload:
    pred, logits, _, targets = _make_detr_inputs(max_count)
    pred, logits = (x.transpose(0, 1).contiguous().requires_grad_() for x in (pred, logits))
    config, original = (
        RTDetrConfig(num_labels=_CLASS_COUNT),
        loss_rt_detr.RTDetrForObjectDetectionLoss,
    )

    def compute_loss(loss_function) -> Tensor:
        # The first layer stands in for the encoder's proposals, which makes six in all.
        auxiliary = logits[:, 1:], pred[:, 1:], logits[:, 0], pred[:, 0]
        loss = loss_function(logits[:, -1], targets, "cpu", pred[:, -1], config, *auxiliary)[0]
        torch.autograd.grad(loss, (pred, logits))
        return loss.detach()

    adapted = LossFunction(original, matcher=ik.giou)  # what set_matcher installs
    peers = {"without set_matcher": Peer(partial(compute_loss, original))}
    return Workload(partial(compute_loss, adapted), peers)


def _make_assigner_inputs(image_size: int, max_count: int) -> tuple[Tensor, ...]:
    boxes, labels, valid = _make_targets(_YOLO_BATCH_SIZE, max_count)
    grids = [torch.arange(stride / 2, image_size, stride) for stride in _STRIDES]
    levels = [torch.cartesian_prod(x, x).flip(1) for x in grids]
    strides = torch.cat([torch.full_like(x, s) for x, s in zip(levels, _STRIDES, strict=True)])
    points = torch.cat(levels)
    before, after = strides * (0.5 + 4 * torch.rand(2, _YOLO_BATCH_SIZE, *points.shape))
    scores = torch.randn(_YOLO_BATCH_SIZE, len(points), _CLASS_COUNT).sub_(4).sigmoid_()
    boxes = boxes * image_size
    boxes[..., 2:].clamp_(min=_STRIDES[1])  # Ultralytics enlarges smaller targets
    pred = torch.cat([points - before, points + after], -1)
    return pred, scores, points, ik.convert(boxes, "cxcywh", "xyxy"), labels, valid


def _make_assigner_workload(max_count: int) -> Workload:
    pred, scores, points, target, labels, valid = _make_assigner_inputs(_IMAGE_SIZE, max_count)
    # Ultralytics keeps long thin targets off its fine levels. With the coarsest stride, none is.
    strides = torch.full((len(points),), float(_STRIDES[-1]))
    assigner = TaskAlignedAssigner(topk=10, num_classes=_CLASS_COUNT, alpha=0.5, beta=6.0)
    arguments = scores, pred, points, labels[..., None].float(), target, valid[..., None].float()
    call = partial(
        ik.assign_task_aligned, pred, scores, points, target, labels, valid=valid, eps=1e-9
    )
    peer = Peer(lambda: assigner(*arguments, strides)[2], lambda class_scores: class_scores.sum(-1))
    return Workload(lambda: call()[1], {"Ultralytics": peer})


def _make_yolo_criterion_workload(count: int) -> Workload:
    boxes, labels, valid = _make_targets(_YOLO_BATCH_SIZE, count)
    valid[:] = True
    batch = {
        "batch_idx": valid.nonzero()[:, 0].float(),
        "cls": labels[valid].float(),
        "bboxes": boxes[valid],
    }
    layers = [[-1, 1, "Conv", [8, 3, 2]] for _ in range(5)]
    config = {"nc": _CLASS_COUNT, "backbone": layers, "head": [[[2, 3, 4], 1, "Detect", ["nc"]]]}
    original = DetectionModel(config, verbose=False)
    original.args = get_cfg()
    adapted = copy.deepcopy(original)
    set_assigner(adapted, "ciou")
    features = [torch.empty(1, 1, _IMAGE_SIZE // x, _IMAGE_SIZE // x) for x in _STRIDES]
    shapes = [(_YOLO_BATCH_SIZE, n, sum(map(torch.numel, features))) for n in (64, _CLASS_COUNT)]
    distances, logits = (
        torch.randn(shapes[0]).requires_grad_(),
        (torch.randn(shapes[1]) - 4).requires_grad_(),
    )

    def compute_loss(criterion) -> Tensor:
        losses = criterion({"boxes": distances, "scores": logits, "feats": features}, batch)[0]
        torch.autograd.grad(losses.sum(), (distances, logits))
        return losses.detach().log()  # so that the check covers the small terms too

    peers = {"without set_assigner": Peer(partial(compute_loss, original.init_criterion()))}
    return Workload(partial(compute_loss, adapted.init_criterion()), peers)


def _make_association_workload(count: int) -> Workload:
    """Pedestrians in a 1920 x 1080 frame. About a tenth are missed, and as many are new."""
    rng = np.random.default_rng(0)
    total = count + count // 10
    corners, sides = (
        rng.uniform(0, [1850, 900], (total, 2)),
        rng.uniform(25, 70, (total, 1)) * [1, 2.5],
    )
    boxes = np.hstack([corners, corners + sides])
    tracks = boxes[:count].astype(np.float32)
    detections = rng.permutation(boxes[-count:] + rng.normal(0, 3, (count, 4))).astype(np.float32)

    def match_with_lap() -> np.ndarray:
        costs = 1 - fastbbox.bbox_overlaps(tracks, detections)
        _, columns, rows = lap.lapjv(costs, extend_cost=True, cost_limit=1 - _MIN_TRACK_IOU)
        (matched,) = np.nonzero(columns >= 0)
        result = (
            np.stack([matched, columns[matched]], 1),
            np.nonzero(columns < 0),
            np.nonzero(rows < 0),
        )
        return result[0]

    peers = {"fastbbox with lap": Peer(match_with_lap)}
    return Workload(lambda: ik.match_boxes(tracks, detections, _MIN_TRACK_IOU)[0], peers)


def generate_cases() -> Iterator[Case]:
    for count in 14, 90:
        size = _LAYER_COUNT, _DETR_BATCH_SIZE, _QUERY_COUNT, count
        yield Case("match_hungarian", size, _make_matcher_workload, count)
        yield Case("RT-DETR criterion, with backward", size, _make_detr_criterion_workload, count)
    for count in 12, 140:
        size = _YOLO_BATCH_SIZE, 8400, count
        yield Case("assign_task_aligned", size, _make_assigner_workload, count)
        yield Case("YOLOv8 criterion, with backward", size, _make_yolo_criterion_workload, count)
    for count in 24, 220:
        yield Case("match_boxes", (count, count), _make_association_workload, count)


def run_section(options: Options) -> None:
    run_cases(generate_cases(), options)
    description = "assign_task_aligned, 8 x 21,504 x 2,000"
    if options.pattern.search(description):
        *inputs, valid = _make_assigner_inputs(1024, 2000)
        call = partial(ik.assign_task_aligned, *inputs, valid=torch.ones_like(valid))
        duration = format_duration(min(profiling.time_batch(call, 1) for _ in range(3)))
        peak = profiling.measure_peak_memory(call) / 1e6
        print(f"\n{description}: {duration}, and {peak:.1f} MB beyond its inputs.")
