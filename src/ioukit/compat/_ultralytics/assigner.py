"""The hooks that give an Ultralytics assigner another measure, and run it on candidates only."""

import copy
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ioukit._geometry.formats import FormatName
from ioukit._measure import Measure
from ioukit._operators.convert import convert
from ioukit._utils.switch import choose_size
from ioukit.compat._hook import Hook, ReboundHook
from ioukit.compat._overrides import ReboundMethod, make_view, record_call
from ioukit.compat._rule_check import (
    RuleCheck,
    describe_arguments,
    make_scene_boxes,
    make_uniform_values,
)
from ioukit.compat._ultralytics import OVERLAP_NAMES

_CPU_BLOCK_PAIRS = 2**19
"""Blocks of this many (target, anchor) pairs keep the dense temporaries in the cache."""
_SCENE_TARGET_COUNT = 12


@dataclass(eq=False)
class AssignerOverlap(Hook):
    """Replaces the overlap function that a `TaskAlignedAssigner` calls."""

    stored_name = "ultralytics.assigner_overlap"
    measure: Measure
    fmt: FormatName

    def __call__(self, ground_truth: Tensor, pred: Tensor) -> Tensor:
        # Clamped, since the values are raised to an even power and become class score targets.
        values: Tensor = self.measure(pred, ground_truth, fmt=self.fmt)
        return values.clamp(0, 1).to(pred.dtype)

    @cached_property
    def check(self) -> RuleCheck:
        """All heads and criteria of a model share it."""
        return RuleCheck("Ultralytics' assigner")


@dataclass(eq=False, repr=False)
class AssignerForward(ReboundHook):
    """Replaces `TaskAlignedAssigner.forward`."""

    stored_name = "ultralytics.assigner_forward"
    assigner: Any
    overlap: AssignerOverlap

    def _bind_code(self) -> tuple[Any, Any]:
        """Return `forward` with the measure, and a subclass that has the sparse rule too."""

        def compute_overlaps(ground_truth: Tensor, pred: Tensor, *_: Any, **__: Any) -> Tensor:
            record_call()
            return self.overlap(ground_truth, pred)[..., None]

        wrappers = {OVERLAP_NAMES[self.overlap.fmt]: lambda _: compute_overlaps}
        # The fourth result marks the foreground.
        method = ReboundMethod(self.assigner, "forward", wrappers, lambda x: not x[3].any())
        return method, type(method.cls.__name__, (method.cls,), {"_forward": _assign_candidates})

    def _run_code(self, *args: Any, **kwargs: Any) -> Any:
        assigner, tal = self.assigner, import_module("ultralytics.utils.tal")
        method, sparse_class = self.bound_code
        cls = method.cls
        # Subclasses have terms of their own, such as mask IoU.
        if type(assigner) in (tal.TaskAlignedAssigner, tal.RotatedTaskAlignedAssigner):
            device = next(x.device for x in (*args, *kwargs.values()) if isinstance(x, Tensor))
            top_counts = getattr(assigner, "topk", None), getattr(assigner, "topk2", None)
            settings = top_counts, device, describe_arguments(args, kwargs)
            run_scene = partial(_run_scene, assigner, args, kwargs)
            check = self.overlap.check
            cls = check.select_copy(settings, run_scene, cls, [sparse_class], device) or cls
        return method.call_as(cls, *args, **kwargs)


def _run_scene(assigner: Any, args: Any, kwargs: Any, cls: Any) -> Any:
    """Assign fixed targets and predictions, with the anchors and other arguments of a real call."""
    real_scores, real_pred, points, real_labels, _, real_mask, *other_args = args
    image_count, anchor_count, class_count = real_scores.shape
    size, indices = points.amax(0).cpu().float(), torch.arange(_SCENE_TARGET_COUNT, device="cpu")
    # The first image has no padding, and the third has no targets.
    counts = torch.tensor([len(indices), 5, 0], device="cpu").repeat(image_count)[:image_count]
    mask = (indices < counts[:, None])[..., None]
    target = make_scene_boxes(image_count, len(indices)) * size.repeat(2)
    values = make_uniform_values(1, image_count, anchor_count, 5)
    sides = (0.02 + 0.4 * values[..., 2:4]) * size
    pred = torch.cat([points.cpu() + (values[..., :2] - 0.5) * sides, sides], -1)
    if real_pred.shape[-1] == 4:
        pred, target = (convert(x, "cxcywh", "xyxy") for x in (pred, target))
    else:
        pred = torch.cat([pred, values[..., 4:]], -1)
        target = torch.cat([target, target[..., 2:3] % 1.5], -1)
    scores = make_uniform_values(2, 1, anchor_count, class_count).to(points.device)
    labels = ((indices % class_count)[:, None] * mask).to(real_labels)
    scene = scores.repeat(image_count, 1, 1), pred.to(real_pred), points, labels
    scene_targets = (target * mask).to(real_pred), mask.to(real_mask)
    view = make_view(copy.copy(assigner), cls)  # a copy, since `forward` sets attributes
    return cls.forward(view, *scene, *scene_targets, *other_args, **kwargs)


def _assign_candidates(
    assigner: Any,
    scores: Tensor,
    pred: Tensor,
    points: Tensor,
    labels: Tensor,
    target: Tensor,
    mask: Tensor,
) -> tuple[Tensor, ...]:
    """Return each anchor's label, box, class scores, foreground flag and target index.

    The assigner selects the candidates and computes their overlaps. The other steps run on lists of
    (target, anchor) pairs, where Ultralytics has several dense arrays.
    """
    (image_count, anchor_count), target_count = pred.shape[:2], target.shape[1]
    labels, boxes = labels.flatten().long().clamp(min=0), target.flatten(0, 1)
    rows = mask.flatten().nonzero()[:, 0]
    block_size = choose_size(_CPU_BLOCK_PAIRS // anchor_count + 1, small=7)
    block_size = block_size if pred.is_cpu else len(rows) + 1
    points, blocks = points.T.contiguous().T, []  # each coordinate is read separately
    for block in rows.split(block_size):
        is_candidate = assigner.select_candidates_in_gts(
            points, boxes[block][None], mask.new_ones((1, len(block), 1), dtype=torch.bool)
        )
        local_rows, anchors = _find_entries(is_candidate[0])
        targets = block.take(local_rows)
        slots = (block // target_count * anchor_count).take(local_rows) + anchors  # (image, anchor)
        overlaps = assigner.iou_calculation(
            boxes.index_select(0, targets), pred.flatten(0, 1).index_select(0, slots)
        )
        own_scores = scores.take(slots * scores.shape[-1] + labels.take(targets))
        alignments = own_scores**assigner.alpha * overlaps**assigner.beta
        shape = len(block), anchor_count
        is_top = _mark_top_k(alignments, local_rows, anchors, shape, assigner.topk)
        blocks.append((targets, slots, overlaps, alignments, is_top))
    targets, slots, overlaps, alignments, is_top = map(torch.cat, zip(*blocks, strict=True))

    # An anchor that several targets selected goes to its candidate with the highest overlap.
    slot_count = image_count * anchor_count
    has_conflict = slots.new_zeros(slot_count).scatter_add_(0, slots, is_top.long()).take(slots) > 1
    is_best = overlaps == _compute_group_maxima(overlaps, slots, slot_count)
    priorities = (len(boxes) - targets) * is_best  # the first of equal overlaps
    is_best = priorities == _compute_group_maxima(priorities, slots, slot_count)
    kept = torch.where(has_conflict, is_best, is_top).nonzero()[:, 0]
    targets, slots, overlaps, alignments = (x[kept] for x in (targets, slots, overlaps, alignments))
    # With an overlap of 0, all targets of the image tie.
    targets -= targets % target_count * (has_conflict[kept] & (overlaps == 0))
    if assigner.topk2 != assigner.topk:
        shape = len(boxes), anchor_count
        is_top = _mark_top_k(alignments, targets, slots % anchor_count, shape, assigner.topk2)
        pairs, kept = (targets, slots, overlaps, alignments), is_top.nonzero()[:, 0]
        targets, slots, overlaps, alignments = (x[kept] for x in pairs)

    max_overlaps, max_alignments = (
        _compute_group_maxima(x, targets, len(boxes)) for x in (overlaps, alignments)
    )
    soft_scores = alignments * max_overlaps / (max_alignments + assigner.eps)
    class_scores = soft_scores.new_zeros(scores.shape)
    class_scores.view(slot_count, -1)[slots, labels[targets]] = soft_scores
    indices = slots.new_full((image_count, anchor_count), -1)
    indices.view(-1)[slots] = targets % target_count
    is_foreground, indices = indices >= 0, indices.clamp(min=0)  # the background has target 0
    anchor_boxes = target.gather(1, indices[..., None].expand(-1, -1, target.shape[-1]))
    anchor_labels = labels.view(image_count, -1).gather(1, indices)
    return anchor_labels, anchor_boxes, class_scores, is_foreground, indices


def _find_entries(mask: Tensor) -> tuple[Tensor, ...]:
    if not mask.is_cpu:
        return mask.nonzero(as_tuple=True)
    # NumPy skips runs of False, which is several times faster.
    indices = np.flatnonzero(mask.numpy())
    rows = indices // mask.shape[1]
    return torch.from_numpy(rows), torch.from_numpy(indices - rows * mask.shape[1])


def _mark_top_k(
    values: Tensor, rows: Tensor, columns: Tensor, shape: tuple[int, int], k: int
) -> Tensor:
    """Return which entries of a sparse matrix are among the `k` highest of their row.

    The other entries are 0 and compete too, so that ties are broken as in Ultralytics.
    """
    matrix, flat_indices = values.new_zeros(shape), rows * shape[1] + columns
    matrix.view(-1).scatter_(0, flat_indices, values)
    is_top = torch.zeros_like(matrix, dtype=torch.bool)
    return is_top.scatter_(1, matrix.topk(k).indices, True).take(flat_indices)


def _compute_group_maxima(values: Tensor, groups: Tensor, group_count: int) -> Tensor:
    """Return the maximum of each non-negative value's group."""
    return values.new_zeros(group_count).scatter_reduce_(0, groups, values, "amax").take(groups)
