"""Each library's largest error in IoU, against exact arithmetic: python -m benchmarks.accuracy."""

import os
from collections.abc import Callable, Mapping

os.environ.setdefault("YOLO_OFFLINE", "true")

import fastbbox
import numpy as np
import powerboxes
import torch
from torchvision import ops
from ultralytics.utils.metrics import bbox_iou

import ioukit as ik
from benchmarks import inputs
from benchmarks.tables import print_header, print_row
from tests.support import box_oracle, shape_oracle

PAIR_COUNT = 500
Library = Callable[[np.ndarray, np.ndarray], np.ndarray]


def _to_tensors(*arrays: np.ndarray) -> list[torch.Tensor]:
    return [torch.tensor(x) for x in arrays]


def _to_xyxy(x: np.ndarray) -> np.ndarray:
    return ops.box_convert(torch.tensor(x), "cxcywh", "xyxy").float().numpy()


def _to_clockwise(x: np.ndarray) -> np.ndarray:
    return x * np.array([1.0, 1, 1, 1, -1])


AXIS_ALIGNED_LIBRARIES: dict[str, Library] = {
    "ioukit": lambda a, b: ik.iou(a, b, fmt="cxcywh"),
    "torchvision": lambda a, b: ops.box_iou(*_to_tensors(a, b), fmt="cxcywh").diagonal(),
    "Ultralytics": lambda a, b: bbox_iou(*_to_tensors(a, b))[:, 0],
    "powerboxes": lambda a, b: 1 - powerboxes.iou_distance(_to_xyxy(a), _to_xyxy(b)).diagonal(),
    "fastbbox": lambda a, b: fastbbox.bbox_overlaps(_to_xyxy(a), _to_xyxy(b)).diagonal(),
}
ROTATED_LIBRARIES: dict[str, Library] = {
    "ioukit": lambda a, b: ik.iou(a, b, fmt="cxcywh_deg_ccw"),
    "torchvision": lambda a, b: ops.box_iou(*_to_tensors(a, b), fmt="cxcywhr").diagonal(),
    "powerboxes": lambda a, b: (
        1 - powerboxes.rotated_iou_distance(_to_clockwise(a), _to_clockwise(b)).diagonal()
    ),
}


def _print_errors(
    name: str, libraries: Mapping[str, Library], a: np.ndarray, b: np.ndarray, exact: np.ndarray
) -> None:
    errors = {
        x: np.abs(np.asarray(call(a, b), float) - exact).max() for x, call in libraries.items()
    }
    print_row(
        name,
        *[
            f"{errors[x]:.0e}".replace("0e+00", "0").replace("nan", "NaN") if x in errors else ""
            for x in AXIS_ALIGNED_LIBRARIES
        ],
    )


def main() -> None:
    print_header("Pairs", *AXIS_ALIGNED_LIBRARIES)
    pair = np.array(inputs.make_pairs(PAIR_COUNT, "cxcywh"))
    axis_aligned_pairs = {
        "pixels": pair,
        "sides near 1e-4": pair * np.float32(1e-6),
        "1e7 from the origin": pair + np.float32([1e7, 1e7, 0, 0]),
        "float16": pair.astype(np.float16),
    }
    for name, (a, b) in axis_aligned_pairs.items():
        _print_errors(
            f"Axis-aligned, {name}",
            AXIS_ALIGNED_LIBRARIES,
            a,
            b,
            box_oracle.compute_values("iou", a, b, "cxcywh"),
        )
    degenerate_pairs = shape_oracle.make_degenerate_rotated_pairs(PAIR_COUNT)
    for name in "random", "identical", "near-identical", "edge-sharing", "thin":
        a, b = (
            ik.convert(x, shape_oracle.RAD, "cxcywh_deg_ccw").astype(np.float32)
            for x in degenerate_pairs[name]
        )
        _print_errors(
            f"Rotated, {name}",
            ROTATED_LIBRARIES,
            a,
            b,
            shape_oracle.compute_values(a, b, "cxcywh_deg_ccw")["iou"],
        )


if __name__ == "__main__":
    main()
