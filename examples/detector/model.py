"""A frozen backbone, and a head that predicts a box from each cell of its features."""

import math
from typing import NamedTuple

import timm
import torch
from torch import Tensor, nn

import ioukit as ik

BACKBONE = "resnet18.a1_in1k"
STRIDE = 8
CHANNELS = 64
MODES = {"ltrb": "ltrb", "free": "cxcywh"}
"""The format of each mode's boxes, relative to their cell and in units of the stride."""
CENTRE_INITIAL_GAIN = 8
"""Scales the initial weights for free centres, so that many boxes start disjoint from targets."""


@torch.no_grad()
def extract_features(pixels: Tensor) -> Tensor:
    backbone = timm.create_model(BACKBONE, pretrained=True, features_only=True, out_indices=[2])
    mean, deviation = (torch.tensor(backbone.pretrained_cfg[key]) for key in ("mean", "std"))
    backbone.eval()
    batches = (((batch / 255 - mean) / deviation).permute(0, 3, 1, 2) for batch in pixels.split(8))
    return torch.cat([backbone(batch)[0] for batch in batches])


def get_cell_centres(features: Tensor) -> Tensor:
    """(cells, 2) in pixels, in row-major order."""
    rows, columns = (torch.arange(n) + 0.5 for n in features.shape[-2:])
    return torch.cartesian_prod(rows, columns).flip(1) * STRIDE


def encode_boxes(corners: Tensor, points: Tensor, mode: str) -> Tensor:
    """Convert xyxy boxes in pixels to the head's regression targets at `points`."""
    local = (corners - points.tile(2)) / STRIDE
    if mode == "ltrb":
        return ik.convert(local, "xyxy", "ltrb", points=torch.zeros_like(points))
    return ik.convert(local, "xyxy", "cxcywh")


def decode_boxes(boxes: Tensor, points: Tensor, mode: str) -> Tensor:
    if mode == "ltrb":
        return ik.convert(boxes * STRIDE, "ltrb", "xyxy", points=points)
    return ik.convert(boxes * STRIDE, "cxcywh", "xyxy") + points.tile(2)


class Output(NamedTuple):
    """Each is (images, cells, ...)."""

    logits: Tensor
    centreness: Tensor
    boxes: Tensor


class Head(nn.Module):
    def __init__(self, input_channels: int, class_count: int, mode: str) -> None:
        super().__init__()
        self.mode = mode
        self.layers = nn.Sequential(
            nn.Conv2d(input_channels, CHANNELS, 1),
            nn.GroupNorm(8, CHANNELS),
            nn.ReLU(),
            nn.Conv2d(CHANNELS, CHANNELS, 3, padding=2, dilation=2),
            nn.GroupNorm(8, CHANNELS),
            nn.ReLU(),
            nn.Conv2d(CHANNELS, 5 + class_count, 3, padding=1),
        ).to(memory_format=torch.channels_last)
        # Scores start near 0.01, or the background would dominate the initial loss.
        nn.init.constant_(self.layers[-1].bias[5:], -math.log(99))
        if mode == "free":
            self.layers[-1].weight.data[:2] *= CENTRE_INITIAL_GAIN

    def forward(self, features: Tensor) -> Output:
        cells = self.layers(features).flatten(2).mT
        if self.mode == "ltrb":
            boxes = cells[..., :4].exp()
        else:
            # GIoU enlarges a disjoint box. With exp, it can overshoot until the gradient is 0.
            boxes = torch.cat([cells[..., :2], nn.functional.softplus(cells[..., 2:4])], -1)
        return Output(cells[..., 5:], cells[..., 4], boxes)

    @torch.no_grad()
    def detect_objects(self, features: Tensor) -> list[dict[str, Tensor]]:
        """Each image's 100 highest-scoring detections, as xyxy in pixels."""
        points, detections = get_cell_centres(features), []
        for logits, centreness, boxes in zip(*self(features), strict=True):
            probabilities = logits.sigmoid()
            cells, labels = (probabilities > 0.05).nonzero(as_tuple=True)
            scores = (probabilities[cells, labels] * centreness[cells].sigmoid()).sqrt()
            corners = decode_boxes(boxes[cells], points[cells], self.mode)
            size = points[-1] + STRIDE / 2
            corners = corners.clamp(min=0).minimum(size.tile(2))
            kept = ik.nms(corners, scores, 0.5, groups=labels, max_keep=100)
            detections.append(
                {"boxes": corners[kept], "scores": scores[kept], "labels": labels[kept]}
            )
        return detections
