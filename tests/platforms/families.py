"""Calls that reach every CPU kernel family. `.ci/platforms` compares their results.

To add a family, write a generator under `@family` that yields results of the public API. Build its
inputs with exactly rounded arithmetic, because NumPy's sine and exponential vary by platform.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import ioukit as ik

FAMILIES = {}
SHORT_FORM = ["elementwise", "matrix", "small_nms", "threads"]
"""The families that `.ci/platforms --short` runs. Emulated compilation is slow."""
ROTATED = "cxcywh_rad_cw"


def family(function):
    FAMILIES[function.__name__.removeprefix("run_")] = function
    return function


def make_uniform(rng, low, high, *shape):
    # `rng.uniform` may fuse its multiplication and addition.
    return (low + (high - low) * rng.random(shape)).astype(np.float32)


def make_boxes(rng, *shape, extent=100):
    corners = make_uniform(rng, 0, extent, *shape, 2)
    return np.concatenate([corners, corners + make_uniform(rng, 4, 45, *shape, 2)], axis=-1)


def make_scores(rng, *shape):
    return make_uniform(rng, 0, 1, *shape)


def make_rotated_boxes(rng, count):
    return make_uniform(rng, np.array([0, 0, 4, 4, -4]), np.array([70, 70, 45, 45, 4]), count, 5)


def make_polygons(rng, count):
    pentagon = np.float32([[0, -3], [3, -1], [2, 3], [-2, 3], [-3, -1]])
    return pentagon * make_uniform(rng, 1, 6, count, 5, 1) + make_uniform(rng, 9, 40, count, 1, 2)


@family
def run_elementwise(rng):
    a, b = make_boxes(rng, 2, 41)
    yield ik.ciou(a, b)
    yield ik.ciou(a, b)  # a repeated call takes the call plan
    yield ik.ciou(a[::-1], np.asfortranarray(b))


@family
def run_matrix(rng):
    a, b = make_boxes(rng, 2, 41)
    a[:4] = [[0, 0, 0, 0], [5, 5, 2, 2], [np.nan, 0, 1, 1], [0, 0, 1e12, 1e12]]
    yield ik.iou.pairwise(a, b)
    yield ik.iou.pairwise(b, b)
    yield ik.iou.pairwise(make_boxes(rng, 3, 10), make_boxes(rng, 3, 13))


@family
def run_small_nms(rng):
    for count in 1, 200, 1024:
        boxes, scores = make_boxes(rng, count), make_scores(rng, count)
        yield ik.nms(boxes, scores, groups=rng.integers(4, size=count))


@family
def run_threads(rng):
    boxes = make_boxes(rng, 2000)
    yield ik.iou.pairwise(boxes, boxes)[::11, ::7]
    with ThreadPoolExecutor(4) as pool:
        yield list(pool.map(lambda i: ik.iou.pairwise(boxes[i : i + 9], boxes), range(16)))


@family
def run_dtypes(rng):
    for dtype in np.float16, np.float64, np.int64:
        a, b = make_boxes(rng, 2, 41).astype(dtype)
        yield ik.giou(a, b), ik.giou.pairwise(a, b)


@family
def run_narrow_matrices(rng):
    yield ik.iou.pairwise(make_boxes(rng, 5000), make_boxes(rng, 3))
    yield ik.iou.pairwise(make_boxes(rng, 4000, 5), make_boxes(rng, 4000, 4))


@family
def run_losses(rng):
    for count in 41, 200_000:
        a, b = make_boxes(rng, 2, count)
        yield ik.ciou.loss(a, b), ik.ciou.gradient(a, b)[:100]


@family
def run_transcendental_functions(rng):
    a, b = make_boxes(rng, 2, 41)
    yield ik.siou(a, b), ik.probiou(a, b), ik.iou.loss(a, b, mode="log", reduction="none")


@family
def run_rotated_boxes(rng):
    a, b = make_rotated_boxes(rng, 41), make_rotated_boxes(rng, 41)
    yield ik.iou.pairwise(a, b, fmt=ROTATED), ik.giou.gradient(a, b, fmt=ROTATED)
    yield ik.nms(a, make_scores(rng, 41), 0.2, fmt=ROTATED)


@family
def run_polygons(rng):
    a, b = make_polygons(rng, 21), make_polygons(rng, 21)
    yield ik.iou.pairwise(a, b, fmt="polygon"), ik.giou.gradient(a, b, fmt="polygon")


@family
def run_oriented_boxes(rng):
    low, high = np.repeat([[-2, 1, -1], [2, 5, 1]], [3, 3, 4], axis=1)
    a, b, fmt = *make_uniform(rng, low, high, 2, 21, 10), "cxcyczwhd_wxyz"
    yield ik.iou.pairwise(a, b, fmt=fmt), ik.diou.gradient(a, b, fmt=fmt)
    yield ik.convert(ik.convert(a, fmt, "corners3d"), "corners3d", fmt)


@family
def run_poses(rng):
    a, b = ik.make_poses(make_uniform(rng, 0, 40, 2, 21, 17, 2))
    yield ik.oks.pairwise(a, b, fmt="pose"), ik.oks.gradient(a, b, fmt="pose")


@family
def run_conversions(rng):
    yield ik.convert(make_boxes(rng, 41), "xyxy", "cxcywh")
    yield ik.convert(make_rotated_boxes(rng, 41), ROTATED, "polygon")
    yield ik.bounding_box(make_polygons(rng, 21), "polygon", ROTATED)


@family
def run_indexed_nms(rng):
    boxes, scores = make_boxes(rng, 5000, extent=700), make_scores(rng, 5000)
    yield ik.nms(boxes, scores)
    yield ik.soft_nms(boxes[:400], scores[:400])
    yield ik.cluster_nms(boxes[:400], scores[:400], weighted=True)


@family
def run_padded_nms(rng):
    yield ik.padded_nms(make_boxes(rng, 2, 1300), make_scores(rng, 2, 1300, 4), max_keep=30)


@family
def run_searches(rng):
    a, b = make_boxes(rng, 2, 2200, extent=900)
    yield ik.iou.best(a, b), ik.iou.pairs(a, b, 0.3), ik.iou.topk(a[:60], b, 4)


@family
def run_matching(rng):
    a, b = make_boxes(rng, 2, 1600, extent=800)
    yield ik.match_boxes(a[:80], b[:90]), ik.match_boxes(a, b)
    pred, target = make_boxes(rng, 2, 40) / 145, make_boxes(rng, 2, 8) / 145
    logits, labels = make_uniform(rng, -3, 3, 2, 40, 6), rng.integers(6, size=(2, 8))
    yield ik.match_hungarian(pred, target, logits=logits, labels=labels)


@family
def run_task_aligned_assignment(rng):
    points = np.float32([(x, y) for y in range(4, 144, 8) for x in range(4, 144, 8)])
    offsets = make_uniform(rng, 3, 22, 2, len(points), 4) * np.float32([-1, -1, 1, 1])
    scores, labels = make_scores(rng, 2, len(points), 6), rng.integers(6, size=(2, 8))
    pred = np.tile(points, 2) + offsets
    yield ik.assign_task_aligned(pred, scores, points, make_boxes(rng, 2, 8), labels)


@family
def run_fusion(rng):
    boxes, scores = make_boxes(rng, 2, 90), make_scores(rng, 2, 90)
    yield ik.fuse_boxes(list(boxes), list(scores)), ik.merge_boxes(boxes[0], scores[0])


@family
def run_masks(rng):
    records = ik.rasterize_polygons(list(make_polygons(rng, 12)), (56, 70))
    masks = ik.convert(records, "rle", "mask")
    yield masks, ik.convert(masks, "mask", "rle"), ik.bounding_box(masks, "mask", "xyxy")
    yield ik.iou.pairwise(masks, masks, fmt="mask"), ik.iou.pairwise(records, records, fmt="rle")


@family
def run_evaluation(rng):
    boxes, labels = make_boxes(rng, 15, 10), rng.integers(3, size=(15, 10))
    pred, scores = boxes + make_uniform(rng, -3, 3, 15, 10, 4), make_scores(rng, 15, 10)
    truth = [{"boxes": boxes[i], "labels": labels[i]} for i in range(15)]
    detections = [{"boxes": pred[i], "labels": labels[i], "scores": scores[i]} for i in range(15)]
    yield ik.evaluate(truth, detections).summary
