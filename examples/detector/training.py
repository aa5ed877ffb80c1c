"""Train the head once, and evaluate it."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, one_hot, pad
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import sigmoid_focal_loss

import ioukit as ik

from .data import Dataset
from .model import MODES, STRIDE, Head, Output, decode_boxes, encode_boxes, get_cell_centres

ASSIGNERS = ("centre", "task-aligned")
BATCH_SIZE = 4
LEARNING_RATE = 0.01
CENTRE_RADIUS = 1.5
"""A cell is a candidate if it is inside an object, and within this many cells of its centre."""
"""The number of test images whose detections are kept for drawing."""


def compute_l2_loss(pred: Tensor, target: Tensor, *, fmt: str, weight: Tensor, normalizer: Tensor):
    return (weight * (pred - target).square().sum(-1)).sum() / normalizer


LOSSES = {
    "L2": compute_l2_loss,
    "-ln IoU": partial(ik.iou.loss, mode="log"),
    "GIoU": ik.giou.loss,
    "DIoU": ik.diou.loss,
    "CIoU": ik.ciou.loss,
    "EIoU": ik.eiou.loss,
    "SIoU": ik.siou.loss,
}


class Run(NamedTuple):
    mode: str
    loss: str
    weight: float
    seed: int
    assigner: str = ASSIGNERS[0]


class Targets(NamedTuple):
    """What each cell should predict."""

    labels: Tensor
    """-1 for the background, where the other two are undefined."""
    centreness: Tensor
    boxes: Tensor


def assign_targets(boxes: Tensor, labels: Tensor, points: Tensor, mode: str) -> Targets:
    """Assign each cell of one image to the smallest object for which it is a candidate."""
    # Object 0 is the background. It is inverted, so it contains no cell and needs no special case.
    boxes = torch.cat([torch.tensor([[1.0, 1, 0, 0]]), boxes])
    labels = torch.cat([torch.tensor([-1]), labels])
    before, after = points[:, None] - boxes[:, :2], boxes[:, 2:] - points[:, None]
    min_distances, max_distances = before.minimum(after), before.maximum(after)
    is_candidate = (
        (min_distances > 0) & (max_distances - min_distances <= 2 * CENTRE_RADIUS * STRIDE)
    ).all(-1)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(-1)
    object_indices = areas.where(is_candidate, math.inf).argmin(1)
    centreness = (
        (min_distances / max_distances)[torch.arange(len(points)), object_indices].prod(-1).sqrt()
    )
    return Targets(
        labels[object_indices], centreness, encode_boxes(boxes[object_indices], points, mode)
    )


@torch.no_grad()
def assign_by_alignment(
    output: Output, ground_truth: list[dict[str, Tensor]], points: Tensor, mode: str
) -> Targets:
    """Assign a batch's cells by their predictions. The soft scores replace centreness."""
    # Each image gets one row of padding, which the background's index of -1 selects.
    boxes = pad_sequence([pad(x["boxes"], (0, 0, 0, 1)) for x in ground_truth], batch_first=True)
    labels = [pad(x["labels"], (0, 1), value=-1) for x in ground_truth]
    labels = pad_sequence(labels, batch_first=True, padding_value=-1)
    pred, scores = decode_boxes(output.boxes, points, mode), output.logits.sigmoid()
    indices, soft_scores = ik.assign_task_aligned(
        pred, scores, points, boxes, labels, valid=labels >= 0
    )
    selected = torch.arange(len(indices))[:, None], indices
    return Targets(labels[selected], soft_scores, encode_boxes(boxes[selected], points, mode))


def train_head(
    run: Run, dataset: Dataset, features: Tensor, epoch_count: int
) -> tuple[Head, list[float]]:
    """The head, and for each epoch the fraction of boxes disjoint from their targets."""
    images, points = torch.tensor(dataset.splits["train"]), get_cell_centres(features)
    assigned = [
        assign_targets(**dataset.ground_truth[i], points=points, mode=run.mode) for i in images
    ]
    targets = Targets(*map(torch.stack, zip(*assigned, strict=True)))
    if (targets.labels < 0).all():
        raise ValueError(
            "no training object contains a cell's centre. Check that the labels are in pixels and "
            "inside their images, or pass a larger --size"
        )

    torch.manual_seed(run.seed)  # every loss starts from the same head, and sees the same batches
    head = Head(features.shape[1], len(dataset.classes), run.mode)
    optimiser = torch.optim.AdamW(head.parameters(), weight_decay=0.05)
    step_count = epoch_count * math.ceil(len(images) / BATCH_SIZE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, LEARNING_RATE, total_steps=step_count)
    fmt, disjoint = MODES[run.mode], []
    for _ in range(epoch_count):
        overlaps = []
        for batch in torch.randperm(len(images)).split(BATCH_SIZE):
            output = head(features[images[batch]])
            if run.assigner == "task-aligned":
                ground_truth = [dataset.ground_truth[i] for i in images[batch]]
                batch_targets = assign_by_alignment(output, ground_truth, points, run.mode)
            else:
                batch_targets = Targets(*(column[batch] for column in targets))
            labels, centreness, boxes = batch_targets
            positive = labels >= 0
            pred, target, centreness = output.boxes[positive], boxes[positive], centreness[positive]

            box_loss = LOSSES[run.loss](
                pred, target, fmt=fmt, weight=centreness, normalizer=centreness.sum().clamp(min=1)
            )
            classes = one_hot(labels + 1, len(dataset.classes) + 1)[..., 1:].float()
            score_loss = sigmoid_focal_loss(output.logits, classes, reduction="sum")
            score_loss += binary_cross_entropy_with_logits(
                output.centreness[positive], centreness, reduction="sum"
            )
            optimiser.zero_grad()
            (run.weight * box_loss + score_loss / max(len(pred), 1)).backward()
            torch.nn.utils.clip_grad_norm_(head.parameters(), 10)
            optimiser.step()
            schedule.step()
            overlaps.append(ik.iou(pred.detach(), target, fmt=fmt))
        disjoint.append((torch.cat(overlaps) == 0).float().mean().item())
    return head.eval(), disjoint


def compute_metrics(
    detections: list[dict[str, Tensor]], ground_truth: list[dict[str, Tensor]]
) -> dict[str, float]:
    summaries = {}
    for measure in "iou", "giou":
        metric = ik.AveragePrecision(measure)
        metric.update(detections, ground_truth)
        summaries[measure] = metric.compute().summary
    by_iou, by_giou = summaries.values()
    return {"AP": by_iou["AP"], "AP75": by_iou["AP75"], "GIoU-AP": by_giou["AP"]}


def train_and_evaluate(
    run: Run, dataset: Dataset, features: Tensor, epoch_count: int
) -> dict[str, Any]:
    """Train one run, and return its metrics as JSON-serializable values."""
    head, disjoint = train_head(run, dataset, features, epoch_count)
    result: dict[str, Any] = {"disjoint": disjoint}
    for split in "val", "test":
        images = dataset.splits[split]
        batches = torch.tensor(images).split(BATCH_SIZE)
        detections = [image for batch in batches for image in head.detect_objects(features[batch])]
        result[split] = compute_metrics(detections, [dataset.ground_truth[i] for i in images])
    result["detections"] = [{key: x.tolist() for key, x in image.items()} for image in detections]
    return result
