"""The hooks that run an Ultralytics assigner as `ik.assign_task_aligned`."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ioukit._geometry.formats import FormatName
from ioukit._measure import Measure
from ioukit._operators.assignment import contains_points
from ioukit._operators.assignment.task_aligned import AlignmentOptions, assign_in_regions
from ioukit.compat._hook import Hook
from ioukit.compat._ultralytics import AXIS_ALIGNED_FORMAT

_INCLUSIVE_SCALE = 1 + 2**-21
"""An oriented box contains the anchors on its boundary, so its sides grow by a few ulps."""


@dataclass(eq=False)
class AssignerOverlap(Hook):
    """Replaces `TaskAlignedAssigner.iou_calculation`."""

    stored_name = "ultralytics.assigner_overlap"
    measure: Measure
    fmt: FormatName

    def __call__(self, ground_truth: Tensor, pred: Tensor) -> Tensor:
        # Clamped, since the values are raised to an even power and become class score targets.
        values: Tensor = self.measure(pred, ground_truth, fmt=self.fmt)
        return values.clamp(0, 1).to(pred.dtype)


@dataclass(eq=False, repr=False)
class AssignerForward(Hook):
    """Replaces `TaskAlignedAssigner.forward`, and takes its measure from `iou_calculation`."""

    stored_name = "ultralytics.assigner_forward"
    assigner: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        assigner = self.assigner
        if (
            kwargs
            or not isinstance(assigner.iou_calculation, AssignerOverlap)
            or assigner.topk2 not in (1, assigner.topk)
            or args[-1].shape[1] == 0  # no targets
        ):
            return type(assigner).forward(assigner, *args, **kwargs)
        # The kernels are faster than a compiled graph, and need no recompilation for each size.
        return torch.compiler.disable(self._assign_anchors)(*args)

    def _assign_anchors(
        self,
        scores: Tensor,
        pred: Tensor,
        points: Tensor,
        labels: Tensor,
        target: Tensor,
        mask: Tensor,
    ) -> tuple[Tensor, ...]:
        """Return each anchor's label, box, class scores, foreground flag and target index."""
        assigner, labels, valid = self.assigner, labels[..., 0].long(), mask[..., 0].bool()
        measure, fmt = assigner.iou_calculation.measure, assigner.iou_calculation.fmt
        options = AlignmentOptions(
            assigner.topk,
            assigner.alpha,
            assigner.beta,
            assigner.eps,
            max_overlap=1.0,
            keeps_best_only=assigner.topk2 != assigner.topk,
            # Ultralytics' top-k runs over all anchors, so a candidate with alignment 0 ties with
            # every anchor outside the box, and is almost never taken.
            alignment_threshold=0.0,
        )
        regions = _enlarge_small_boxes(target, assigner.stride_val, fmt)
        indices, soft_scores = assign_in_regions(
            pred, scores, points, target, labels, valid, measure, fmt, options, regions
        )
        owners = indices.clamp(min=0)  # the background refers to target 0
        anchor_labels = labels.clamp(min=0).gather(1, owners)
        boxes = target.gather(1, owners[..., None].expand(-1, -1, target.shape[-1]))
        class_scores = soft_scores.new_zeros(scores.shape)
        if scores.is_cpu:
            class_scores.scatter_(2, anchor_labels[..., None], soft_scores[..., None])
        else:  # in deterministic mode, which Ultralytics enables, scattering a tensor sorts
            class_scores.scatter_(2, anchor_labels[..., None], 1).mul_(soft_scores[..., None])
        return anchor_labels, boxes, class_scores, indices >= 0, owners


def _enlarge_small_boxes(boxes: Tensor, min_side: float, fmt: FormatName) -> Tensor:
    """Return the regions whose anchors are candidates, which have sides of at least `min_side`."""
    if fmt != AXIS_ALIGNED_FORMAT:
        sides = boxes[..., 2:4].float().clamp(min=min_side) * _INCLUSIVE_SCALE
        return torch.cat([boxes[..., :2], sides, boxes[..., 4:]], -1)
    starts, ends = boxes.chunk(2, -1)
    centres, half_sides = (starts + ends) / 2, (ends - starts).clamp(min=min_side) / 2
    return torch.cat([centres - half_sides, centres + half_sides], -1)


def is_reproducible(assigner: Any, fmt: FormatName) -> bool:
    """Return whether `AssignerForward` computes what this assigner does.

    Subclasses add terms of their own, and releases differ in which boxes they enlarge.
    """
    tal = import_module("ultralytics.utils.tal")
    is_plain = type(assigner) in (tal.TaskAlignedAssigner, tal.RotatedTaskAlignedAssigner)
    if not (is_plain and hasattr(assigner, "stride_val") and hasattr(assigner, "topk2")):
        return False
    min_side = float(assigner.stride_val)
    sides = min_side * torch.tensor([[[0.2, 0.7], [0.7, 1.5], [1.5, 0.2]]])
    zeros = torch.zeros_like(sides)
    fields = (
        [-sides / 2, sides / 2] if fmt == AXIS_ALIGNED_FORMAT else [zeros, sides, zeros[..., :1]]
    )
    boxes = torch.cat(fields, -1)
    points = min_side * torch.cartesian_prod(*[torch.linspace(-0.91, 0.89, 13)] * 2)
    expected = assigner.select_candidates_in_gts(points, boxes.clone(), torch.ones(1, 3, 1))
    actual = contains_points(_enlarge_small_boxes(boxes, min_side, fmt), points, fmt=fmt)
    return torch.equal(actual, expected.bool())
