"""Mask IoU, conversions and mask AP."""

import json
import tempfile
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import hotcoco
import numpy as np
import torch
import ultrafast_pycocotools
from pycocotools import mask as coco_mask

import ioukit as ik
from benchmarks.evaluation import suppress_stdout
from benchmarks.runner import Case, Options, Peer, Workload, run_cases

TITLE = "Masks"

_HEIGHT, _WIDTH = 430, 610
_VERTEX_COUNT = 24
_OBJECTS_PER_IMAGE, _DETECTIONS_PER_IMAGE, _CLASS_COUNT = 7, 20, 80


def _make_outlines(count: int, seed: int, median_radius: float) -> np.ndarray:
    """Concave polygons with log-normal sizes, as (count, K, 2)."""
    rng = np.random.default_rng(seed)
    angles = np.linspace(0, 2 * np.pi, _VERTEX_COUNT, endpoint=False)
    radii = rng.lognormal(np.log(median_radius), 0.7, (count, 1, 1)).clip(3, 250)
    radii = (
        radii
        * rng.lognormal(0, 0.25, (count, 1, 2))
        * rng.uniform(0.7, 1, (count, _VERTEX_COUNT, 1))
    )
    centres = rng.uniform(0, [_WIDTH, _HEIGHT], (count, 1, 2))
    return (centres + radii * np.c_[np.cos(angles), np.sin(angles)]).round(2)


def _rasterize(outlines: np.ndarray) -> list[dict]:
    return ik.rasterize_polygons(outlines.reshape(len(outlines), -1), (_WIDTH, _HEIGHT))


@cache
def _make_bitmaps(count: int) -> np.ndarray:
    # The copy makes every page resident, as a model's output is.
    return ik.convert(_rasterize(_make_outlines(count, count, 70)), "rle", "mask").copy()


def _as_fortran(bitmaps: np.ndarray) -> np.ndarray:
    """pycocotools' layout."""
    return np.asfortranarray(bitmaps.view(np.uint8).transpose(1, 2, 0))


def _make_bitmap_workload(row_count: int, column_count: int, times_layout: bool) -> Workload:
    """With `times_layout`, pycocotools starts from (N, H, W), as models return masks."""
    a, b = _make_bitmaps(row_count), _make_bitmaps(column_count)
    fortran_a, fortran_b, is_crowd = _as_fortran(a), _as_fortran(b), [0] * column_count

    def multiply_matrices() -> torch.Tensor:
        x, y = (torch.from_numpy(masks).flatten(1).float() for masks in (a, b))
        common = x @ y.T
        return common / (x.sum(1)[:, None] + y.sum(1) - common)

    def encode_and_compare() -> np.ndarray:
        x, y = map(_as_fortran, (a, b)) if times_layout else (fortran_a, fortran_b)
        return coco_mask.iou(coco_mask.encode(x), coco_mask.encode(y), is_crowd)

    peers = {"pycocotools": Peer(encode_and_compare), "matrix product": Peer(multiply_matrices)}
    return Workload(partial(ik.iou.pairwise, a, b, fmt="mask"), peers)


def _make_run_length_workload(row_count: int, column_count: int) -> Workload:
    a, b = (coco_mask.encode(_as_fortran(_make_bitmaps(n))) for n in (row_count, column_count))
    peers = {"pycocotools": Peer(partial(coco_mask.iou, a, b, [0] * column_count))}
    return Workload(partial(ik.iou.pairwise, a, b, fmt="rle"), peers)


def _make_dice_workload(shape: tuple[int, ...]) -> Workload:
    pred = torch.rand(shape, generator=torch.Generator().manual_seed(0)).requires_grad_()
    target = (pred.detach().flip(0) > 0.7).float()

    def compute_plain_loss() -> torch.Tensor:
        total = pred.sum((1, 2)) + target.sum((1, 2))
        return (1 - 2 * (pred * target).sum((1, 2)) / total).mean()

    return Workload(
        lambda: torch.autograd.grad(ik.dice.loss(pred, target, fmt="mask"), pred)[0],
        {"torch": Peer(lambda: torch.autograd.grad(compute_plain_loss(), pred)[0])},
    )


def _compare_strings(expected: np.ndarray, actual: np.ndarray) -> float:
    pairs = zip(expected, actual, strict=True)
    return np.mean([x["counts"].encode() != y["counts"] for x, y in pairs])


def _make_encoding_workload(count: int, times_layout: bool) -> Workload:
    masks = _make_bitmaps(count)
    transposed = masks.view(np.uint8).transpose(1, 2, 0) if times_layout else _as_fortran(masks)
    peers = {
        "pycocotools": Peer(lambda: coco_mask.encode(np.asfortranarray(transposed))),
        "hotcoco": Peer(partial(hotcoco.mask.encode, transposed)),
    }
    return Workload(partial(ik.convert, masks, "mask", "rle"), peers, _compare_strings)


def _make_polygon_workload(count: int) -> Workload:
    polygons = _make_outlines(count, 0, 35).reshape(count, -1).tolist()
    peers = {"pycocotools": Peer(partial(coco_mask.frPyObjects, polygons, _HEIGHT, _WIDTH))}
    call = partial(ik.rasterize_polygons, polygons, (_WIDTH, _HEIGHT))
    return Workload(call, peers, _compare_strings)


def write_files(directory: Path, image_count: int) -> tuple[str, str]:
    """Objects are polygons, or run lengths if crowds. Half of the detections are near an object."""
    rng = np.random.default_rng(0)
    weights = 1 / np.arange(1, _CLASS_COUNT + 1) ** 1.2
    draw_labels = partial(rng.choice, np.arange(1, _CLASS_COUNT + 1), p=weights / weights.sum())
    outlines = _make_outlines(image_count * _OBJECTS_PER_IMAGE, 1, 35)
    labels, masks = draw_labels(len(outlines)), _rasterize(outlines)
    boxes = ik.bounding_box(masks, "rle", "xywh").tolist()
    objects = [
        {"id": i + 1, "image_id": i // _OBJECTS_PER_IMAGE + 1, "category_id": int(labels[i])}
        | {"bbox": box, "area": 0.55 * box[2] * box[3], "iscrowd": int(i % 90 == 0)}
        | {"segmentation": masks[i] if i % 90 == 0 else [outlines[i].ravel().tolist()]}
        for i, box in enumerate(boxes)
    ]
    images = np.repeat(np.arange(image_count), _DETECTIONS_PER_IMAGE)
    targets = images * _OBJECTS_PER_IMAGE + rng.integers(_OBJECTS_PER_IMAGE, size=len(images))
    predicted, predicted_labels = _make_outlines(len(images), 2, 35), draw_labels(len(images))
    is_near = rng.random(len(images)) < 0.5
    predicted[is_near] = (outlines[targets] + rng.normal(0, 4, (len(images), 1, 2)))[is_near]
    predicted_labels[is_near] = labels[targets[is_near]]
    columns = (
        images + 1,
        predicted_labels,
        (rng.random(len(images)) * (0.4 + 0.6 * is_near)).round(5),
    )
    results = [
        {"image_id": image, "category_id": label, "segmentation": mask, "score": score}
        for image, label, score, mask in zip(
            *(x.tolist() for x in columns), _rasterize(predicted), strict=True
        )
    ]
    truth = {
        "images": [{"id": i + 1, "height": _HEIGHT, "width": _WIDTH} for i in range(image_count)],
        "categories": [{"id": i + 1, "name": f"class {i}"} for i in range(_CLASS_COUNT)],
        "annotations": objects,
    }
    paths = directory / "truth.json", directory / "results.json"
    for path, content in zip(paths, (truth, results), strict=True):
        path.write_text(json.dumps(content))
    return str(paths[0]), str(paths[1])


def _make_evaluation_workload(directory: Path, image_count: int) -> Workload:
    paths = write_files(directory, image_count)

    def run_peer(module: object, loader_name: str) -> list[float]:
        with suppress_stdout():
            truth = module.COCO(paths[0])
            evaluator = module.COCOeval(truth, getattr(truth, loader_name)(paths[1]), "segm")
            evaluator.run()
        return list(evaluator.stats)

    return Workload(
        lambda: list(ik.evaluate(*paths, iou_type="segm").summary.values()),
        {
            "hotcoco": Peer(partial(run_peer, hotcoco, "load_res")),
            "ultrafast-pycocotools": Peer(partial(run_peer, ultrafast_pycocotools, "loadRes")),
        },
        lambda expected, actual: np.mean(abs(expected - actual) > 1e-9),
    )


def generate_cases(directory: Path) -> Iterator[Case]:
    yield Case("IoU matrix, (N, H, W) bitmaps", (90, 35), _make_bitmap_workload, 90, 35, True)
    yield Case("IoU matrix, each in its layout", (90, 35), _make_bitmap_workload, 90, 35, False)
    yield Case("IoU matrix, run lengths", (90, 35), _make_run_length_workload, 90, 35)
    for shape in (36, 160, 160), (8, 1024, 1024):
        yield Case("Dice loss with backward", shape, _make_dice_workload, shape)
    yield Case("(N, H, W) bitmaps to run lengths", 90, _make_encoding_workload, 90, True)
    yield Case("bitmaps to run lengths, each in its layout", 90, _make_encoding_workload, 90, False)
    yield Case("polygons to run lengths", 1000, _make_polygon_workload, 1000)
    for count in 100, 5000:
        yield Case("files to mask AP, images", count, _make_evaluation_workload, directory, count)


def run_section(options: Options) -> None:
    with tempfile.TemporaryDirectory() as directory:
        run_cases(generate_cases(Path(directory)), options)
