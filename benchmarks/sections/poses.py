"""Object keypoint similarity: matrices, the loss and NMS."""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock, patch

import numpy as np
import torch
from ultralytics.utils.metrics import kpt_iou

import ioukit as ik
from benchmarks.runner import Case, Options, Peer, Workload, compute_index_mismatch, run_cases
from benchmarks.torch_peers import call_backward, make_torch_peers

TITLE = "Poses"
_SIGMAS = ik.oks.parameters["sigmas"]


def _make_keypoints(count: int, person_count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Noisy detections of the same people, as (count, 17, 3), and their areas."""
    people = np.random.default_rng(0)
    sizes = people.uniform(40, 200, (person_count, 1, 1))
    offsets = people.uniform(0, 600, (person_count, 1, 2))
    skeletons = offsets + sizes * people.uniform(0, 1, (person_count, 17, 2))
    random, indices = np.random.default_rng(seed + 1), np.arange(count) % person_count
    points = skeletons[indices] + 0.01 * sizes[indices] * random.normal(size=(count, 17, 2))
    keypoints = np.concatenate([points, random.uniform(size=(count, 17, 1)) < 0.8], -1)
    return np.float32(keypoints), np.float32(0.53 * sizes[indices, 0, 0] ** 2)


def _make_tensors(count: int, person_count: int, seed: int) -> list[torch.Tensor]:
    keypoints, areas = map(torch.tensor, _make_keypoints(count, person_count, seed))
    return [keypoints, areas, ik.make_poses(keypoints, areas=areas)]


def _make_matrix_workload(pred_count: int, target_count: int) -> Workload:
    pred, _, pred_poses = _make_tensors(pred_count, target_count, 0)
    target, areas, target_poses = _make_tensors(target_count, target_count, 1)
    peers = make_torch_peers(
        "Ultralytics",
        partial(kpt_iou, sigma=list(_SIGMAS)),
        [target, pred, areas],
        compiled=False,
        postprocess=np.transpose,
    )
    return Workload(partial(ik.oks.pairwise, pred_poses, target_poses, fmt="pose"), peers)


def _make_loss_workload(count: int, from_keypoints: bool) -> Workload:
    """With `from_keypoints`, ioukit's time includes `make_poses` on the predictions."""
    pred, _, pred_poses = _make_tensors(count, count, 0)
    target, areas, target_poses = _make_tensors(count, count, 1)
    variances = 8 * torch.tensor(_SIGMAS) ** 2

    def compute_torch_loss(a: torch.Tensor, b: torch.Tensor, areas: torch.Tensor) -> torch.Tensor:
        distances, is_labelled = (a[..., :2] - b[..., :2]).square().sum(-1), b[..., 2] > 0
        terms = torch.exp(-distances / (variances * areas[:, None])) * is_labelled
        return (1 - terms.sum(-1) / is_labelled.sum(-1).clamp(min=1)).mean()

    def compute_loss(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return ik.oks.loss(ik.make_poses(a) if from_keypoints else a, b, fmt="pose")

    def pad_gradient(x: np.ndarray) -> np.ndarray:
        return x if from_keypoints else np.pad(x.reshape(count, -1), [(0, 0), (5, 0)])

    tensors = [pred.requires_grad_(), target, areas]
    peers = make_torch_peers(
        "torch", compute_torch_loss, tensors, call_backward, postprocess=pad_gradient
    )
    leaf = pred if from_keypoints else pred_poses.requires_grad_()
    return Workload(partial(call_backward, compute_loss, leaf, target_poses), peers)


def _load_mmpose_nms() -> Callable[..., Any]:
    """Load the one module: importing the package needs MMCV, which the function does not use."""
    package = importlib.util.find_spec("mmpose")
    path = Path(package.origin).parent / "evaluation" / "functional" / "nms.py"
    spec = importlib.util.spec_from_file_location("mmpose_nms", path)
    module = importlib.util.module_from_spec(spec)
    with patch.dict(sys.modules, {"mmpose.structures.bbox": MagicMock()}):
        spec.loader.exec_module(module)
    return module.oks_nms


def _make_nms_workload(count: int, person_count: int) -> Workload:
    keypoints, areas = _make_keypoints(count, person_count, 0)
    keypoints[..., 2] = 1  # by default, MMPose ignores visibility
    scores = np.random.default_rng(0).uniform(size=count).astype(np.float32)
    records = [
        {"keypoints": x, "area": area, "score": score}
        for x, area, score in zip(keypoints, areas, scores, strict=True)
    ]
    poses, measure = ik.make_poses(keypoints, areas=areas), ik.oks.using(use_mean_area=True)
    return Workload(
        partial(ik.nms, poses, scores, 0.9, measure=measure, fmt="pose"),
        {"MMPose": Peer(partial(_load_mmpose_nms(), records, 0.9))},
        compute_index_mismatch,
    )


def generate_cases() -> Iterator[Case]:
    for shape in (20, 10), (300, 50):
        yield Case("oks matrix", shape, _make_matrix_workload, *shape)
    for count in 100, 10_000:
        yield Case("oks loss and backward", count, _make_loss_workload, count, False)
        yield Case("make_poses, oks loss and backward", count, _make_loss_workload, count, True)
    yield Case("oks nms", 300, _make_nms_workload, 300, 30)


def run_section(options: Options) -> None:
    run_cases(generate_cases(), options)
