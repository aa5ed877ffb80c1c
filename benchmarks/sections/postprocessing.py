"""Batched NMS from a detector's raw output, greedy merging, and weighted boxes fusion."""

import io
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import ensemble_boxes
import numpy as np
import onnxruntime
import torch
from sahi.postprocess import backends, combine
from torchvision import ops
from ultralytics.utils.nms import non_max_suppression

import ioukit as ik
from benchmarks import inputs, profiling
from benchmarks.profiling import Call
from benchmarks.runner import Case, Options, Peer, Workload, compute_index_mismatch, run_cases
from benchmarks.tables import format_duration, format_ratio, print_header, print_row

TITLE = "Post-processing"

_IMAGE_COUNT, _ANCHOR_COUNT, _CLASS_COUNT = 8, 8400, 80
_MIN_SCORE, _NMS_THRESHOLD, _MERGE_THRESHOLD = 0.25, 0.7, 0.5
_MODEL_COUNT = 3


def _make_raw_output(candidate_count: int, rotated: bool) -> torch.Tensor:
    """(B, 4 + C, A) as YOLO gives it, with one more channel for a rotated box's angle."""
    rng = np.random.default_rng(0)
    shape = _IMAGE_COUNT, 4 + _CLASS_COUNT + rotated, _ANCHOR_COUNT
    output = rng.random(shape, np.float32) * np.float32(0.01)
    for image, channels in enumerate(output):
        count = candidate_count + image - _IMAGE_COUNT // 2  # the count is the seed
        boxes, scores, classes = inputs.make_detections(count, 640, (10, 300), rotated=True)
        anchors = rng.choice(_ANCHOR_COUNT, count, replace=False)
        channels[:4, anchors] = boxes[:, :4].T
        channels[4 + classes, anchors] = 0.3 + 0.7 * scores
        if rotated:
            channels[-1, anchors] = np.deg2rad(boxes[:, 4])
    return torch.from_numpy(output)


def _make_clustered_output(candidate_count: int, object_count: int) -> torch.Tensor:
    """As from a trained detector, whose candidates crowd around each object and share its class."""
    rng, output = np.random.default_rng(1), _make_raw_output(20, False).numpy()
    for channels in output:
        objects = np.c_[
            rng.uniform(0, 640, (object_count, 2)), rng.uniform(30, 250, (object_count, 2))
        ]
        sources = rng.integers(object_count, size=candidate_count)
        noise = rng.normal(0, 0.04, (candidate_count, 4)) * np.tile(objects[sources, 2:], 2)
        anchors = rng.choice(_ANCHOR_COUNT, candidate_count, replace=False)
        channels[:4, anchors] = (objects[sources] + noise).T
        classes = rng.integers(_CLASS_COUNT, size=object_count)[sources]
        channels[4 + classes, anchors] = rng.uniform(0.3, 1, candidate_count)
    return torch.from_numpy(output)


def _make_batch_workload(
    candidate_count: int, rotated: bool = False, object_count: int | None = None
) -> Workload:
    if object_count:
        output = _make_clustered_output(candidate_count, object_count)
    else:
        output = _make_raw_output(candidate_count, rotated)
    fmt = "cxcywh_rad_cw" if rotated else "cxcywh"

    def run_ioukit() -> torch.Tensor:
        boxes = torch.cat([output[:, :4], output[:, -1:]], 1) if rotated else output[:, :4]
        scores = output[:, 4 : 4 + _CLASS_COUNT]
        return ik.padded_nms(boxes.mT, scores.mT, _NMS_THRESHOLD, min_score=_MIN_SCORE, fmt=fmt)[0]

    def run_ultralytics() -> torch.Tensor:
        _, indices = non_max_suppression(
            output,
            _MIN_SCORE,
            _NMS_THRESHOLD,
            max_det=300,
            nc=_CLASS_COUNT,
            rotated=rotated,
            return_idxs=True,
        )
        return torch.nn.utils.rnn.pad_sequence(indices, batch_first=True, padding_value=-1)

    def compute_mismatch(*results: np.ndarray) -> float:
        offsets = _ANCHOR_COUNT * np.arange(_IMAGE_COUNT)[:, None]
        return compute_index_mismatch(*[(x + offsets)[x >= 0] for x in results])

    if rotated:  # an approximate overlap and an approximate NMS, so the results differ
        return Workload(run_ioukit, {"Ultralytics, ProbIoU": Peer(run_ultralytics, None)})
    # Its class offsets round the coordinates.
    return Workload(run_ioukit, {"Ultralytics": Peer(run_ultralytics)}, compute_mismatch, 5e-3)


def _export_call(function: Callable[..., torch.Tensor], inputs: dict[str, torch.Tensor]) -> Call:
    module, stream = torch.nn.Module(), io.BytesIO()
    module.forward = function
    with warnings.catch_warnings(action="ignore"):  # the exporter that torchvision's NMS supports
        torch.onnx.export(module, (*inputs.values(),), stream, dynamo=False, input_names=[*inputs])
    options = onnxruntime.SessionOptions()
    # An idle session's threads would spin, and slow the other's.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(stream.getvalue(), options)
    arrays = {name: x.contiguous().numpy() for name, x in inputs.items()}
    return lambda: session.run(None, arrays)[0]


def _make_onnx_workload(candidate_count: int) -> Workload:
    output = _make_raw_output(candidate_count, False)[:1].mT
    tensors = {"boxes": ik.convert(output[..., :4], "cxcywh", "xyxy"), "scores": output[..., 4:]}

    def run_ioukit(boxes: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return ik.padded_nms(boxes, scores, _NMS_THRESHOLD, min_score=_MIN_SCORE).indices[0]

    def run_torchvision(boxes: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        values, labels = scores[0].max(1)
        rows = (values >= _MIN_SCORE).nonzero()[:, 0]
        kept = ops.batched_nms(boxes[0, rows], values[rows], labels[rows], _NMS_THRESHOLD)
        return rows[kept[:300]]

    return Workload(
        _export_call(run_ioukit, tensors),
        {"torchvision": Peer(_export_call(run_torchvision, tensors))},
        lambda expected, actual: compute_index_mismatch(expected[expected >= 0], actual),
        5e-3,
    )


def _make_ensemble(box_count: int, class_count: int) -> list[list[np.ndarray]]:
    """Each model's normalized boxes, scores and labels, at a constant density."""
    count = _MODEL_COUNT * box_count
    boxes, scores, classes = inputs.make_detections(count, 30 * count**0.5, (10, 200))
    boxes = (boxes - boxes.min()) / np.ptp(boxes)
    return [np.split(x, _MODEL_COUNT) for x in (boxes, scores, classes % class_count)]


def _make_fusion_call(box_count: int, class_count: int) -> Call:
    boxes, scores, labels = _make_ensemble(box_count, class_count)
    return lambda: ik.fuse_boxes(boxes, scores, groups=labels)[0]


def _make_fusion_workload(box_count: int, class_count: int) -> Workload:
    arguments = _make_ensemble(box_count, class_count)
    peer = Peer(lambda: ensemble_boxes.weighted_boxes_fusion(*arguments)[0])

    def compute_mismatch(expected: np.ndarray, actual: np.ndarray) -> float:
        """Nearly equal scores may sort either way, so this compares sets of boxes."""
        differences = np.abs(expected[:, None] - actual).max(2).min(1)
        return 1 if expected.shape != actual.shape else np.mean(differences > 1e-5)

    call = _make_fusion_call(box_count, class_count)
    return Workload(call, {"ensemble-boxes": peer}, compute_mismatch)


def _make_tile_detections(count: int) -> tuple[np.ndarray, np.ndarray]:
    return inputs.make_detections(count, 60 * count**0.5, (6, 200))[:2]


def _make_merge_call(count: int) -> Call:
    boxes, scores = _make_tile_detections(count)
    return lambda: ik.merge_boxes(boxes, scores, _MERGE_THRESHOLD)[2]


def _make_merge_workload(count: int) -> Workload:
    boxes, scores = _make_tile_detections(count)
    predictions = np.column_stack([boxes, scores, np.zeros_like(scores)])

    def run_sahi(backend: str) -> dict[int, list[int]]:
        """This only finds the clusters. SAHI encloses them later, in Python."""
        if backends.get_postprocess_backend() != backend:
            backends.set_postprocess_backend(backend)
        return combine.greedy_nmm(predictions, "IOS", _MERGE_THRESHOLD)

    def convert_clusters(result: np.ndarray) -> np.ndarray:
        clusters = np.full(count, -1)
        for index, (kept, members) in enumerate(result.item().items()):
            clusters[[kept, *members]] = index
        return clusters

    peers = {
        f"SAHI, {backend}": Peer(partial(run_sahi, backend), convert_clusters)
        for backend in ("numba", "numpy", "torchvision")
    }
    return Workload(_make_merge_call(count), peers, lambda x, y: np.mean(x != y))


def generate_cases() -> Iterator[Case]:
    size = _IMAGE_COUNT, _ANCHOR_COUNT, _CLASS_COUNT
    yield Case("padded_nms, 170 candidates", size, _make_batch_workload, 170)
    yield Case("padded_nms, 2,600 candidates", size, _make_batch_workload, 2600)
    yield Case("padded_nms, 2,600 on 25 objects", size, _make_batch_workload, 2600, False, 25)
    for count in 170, 2600:
        yield Case(f"ONNX padded_nms, {count:,} candidates", size[1:], _make_onnx_workload, count)
    yield Case("rotated padded_nms, 2,600 candidates", size, _make_batch_workload, 2600, True)
    yield Case("fuse_boxes, 10 classes", (_MODEL_COUNT, 150), _make_fusion_workload, 150, 10)
    yield Case("fuse_boxes, 1 class", (_MODEL_COUNT, 150), _make_fusion_workload, 150, 1)
    yield Case("merge_boxes", 20_000, _make_merge_workload, 20_000)


def _print_growth(options: Options) -> None:
    """Print how much longer ten times the boxes take, at one density."""
    print_header("Work", "Boxes", "Time", "Ten times the boxes", "Growth")
    factories = {
        "padded_nms": _make_unlimited_nms_call,
        "merge_boxes": _make_merge_call,
        "fuse_boxes, 10 classes": lambda count: _make_fusion_call(count // _MODEL_COUNT, 10),
        "fuse_boxes, 1 class": lambda count: _make_fusion_call(count // _MODEL_COUNT, 1),
    }
    for work, make_call in factories.items():
        for count in (3000, 30_000) if options.pattern.search(f"{work} growth") else ():
            calls = {"small": make_call(count), "large": make_call(10 * count)}
            small, large = profiling.time_calls(calls, round_count=options.round_count).values()
            durations = map(format_duration, (small, large))
            print_row(work, f"{count:,}", *durations, format_ratio(large / small))


def _make_unlimited_nms_call(count: int) -> Call:
    boxes, scores = _make_tile_detections(count)
    return partial(ik.padded_nms, boxes[None], scores[None], max_keep=count)


def run_section(options: Options) -> None:
    run_cases(generate_cases(), options)
    print()
    _print_growth(options)
