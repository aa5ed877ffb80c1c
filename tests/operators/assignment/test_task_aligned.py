"""`ik.assign_task_aligned`, against the rule written with dense matrices."""

import tracemalloc
from collections import namedtuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ioukit as ik
from tests.support.assignment import make_shapes, parametrize_backends, run_on_backend

Options = namedtuple("Options", "topk alpha beta eps")


def assign_densely(pred, scores, points, target, labels, valid, measure, fmt, options):
    """Return one image's indices and soft scores, and its number of conflicts."""
    u = measure.pairwise(pred, target, fmt=fmt).T.astype(float).clip(0)
    t = scores[:, np.where(valid, labels, 0)].T.astype(float) ** options.alpha * u**options.beta
    is_candidate = ik.contains_points(target, points, fmt=fmt) & valid[:, None] & ~np.isnan(t)
    is_taken = np.zeros_like(is_candidate)
    for i, row in enumerate(is_candidate):
        is_taken[i, sorted(np.flatnonzero(row), key=lambda j: -t[i, j])[: options.topk]] = True
    counts = is_taken.sum(0)
    indices = np.where(counts > 1, np.where(is_candidate, u, -1).argmax(0), is_taken.argmax(0))
    indices[counts == 0] = -1
    soft_scores = np.zeros(len(points))
    for i in set(indices) - {-1}:
        anchors = np.flatnonzero(indices == i)
        if (max_alignment := t[i, anchors].max()) > 0:
            scale = u[i, anchors].max() / (max_alignment + options.eps)
            soft_scores[anchors] = t[i, anchors] * scale
    return indices, soft_scores, (counts > 1).sum()


def make_batch(anchor_count, target_counts, fmt="xyxy"):
    rng, shape = np.random.default_rng(0), (len(target_counts), max(target_counts))
    target = make_shapes(shape, 3, fmt, extent=20)
    pred = np.stack([x[rng.integers(0, shape[1], anchor_count)] for x in target])
    pred = (pred * rng.uniform(0.8, 1.2, pred.shape)).astype(np.float32)
    dimensions = {"interval": 1, "xyzxyz": 3}.get(fmt, 2)
    points = rng.uniform(-5, 25, (anchor_count, dimensions)).astype(np.float32)
    points = points[points[:, -1].argsort()]
    scores = rng.uniform(size=(shape[0], anchor_count, 3)).astype(np.float32)
    valid = rng.permuted(np.arange(shape[1]) < np.array(target_counts)[:, None], axis=1)
    labels = np.where(valid, rng.integers(0, 3, shape), -7)
    pred[:, 3], scores[:, 5], points[6], target[0, ~valid[0]] = np.nan, np.nan, np.nan, np.nan
    return pred, scores, points, target, labels, valid


def check_batch(backend, batch, options, measure=ik.ciou, fmt="xyxy"):
    keywords = dict(options._asdict(), valid=batch[5], measure=measure, fmt=fmt)
    actual = run_on_backend(backend, ik.assign_task_aligned, *batch[:5], **keywords)
    pred, scores, points, *targets = batch
    images = [
        assign_densely(*image[:2], points, *image[2:], measure, fmt, options)
        for image in zip(pred, scores, *targets, strict=True)
    ]
    indices, soft_scores, conflict_counts = map(np.array, zip(*images, strict=True))
    assert conflict_counts.any()
    assert_array_equal(actual[0], indices, strict=True)
    assert_allclose(actual[1], soft_scores, rtol=1e-4, atol=1e-12)
    assert actual[1].dtype == pred.dtype


@parametrize_backends("numpy", "fused", "chunked")
def test_padded_batch_with_conflicts_and_nan(backend):
    options = Options(4, 0.5, 6, 1e-3)
    check_batch(backend, make_batch(14, [3, 0, 4]), options)


@pytest.mark.parametrize(
    "backend", ["numpy", "chunked", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True
)
def test_large_batch_is_split_into_blocks(backend, force_path):
    force_path(small_blocks=True)
    check_batch(backend, make_batch(1500, [40, 17]), Options(10, 0.5, 6, 0))


@pytest.mark.slow
@pytest.mark.parametrize(
    "backend", ["numpy", "chunked", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True
)
@pytest.mark.parametrize("fmt", ["cxcywh_rad_cw", "polygon", "interval", "xyzxyz"])
def test_each_format_and_exponent_equals_the_definition(backend, fmt):
    check_batch(backend, make_batch(90, [6, 9], fmt), Options(13, 0.7, 3, 0), ik.iou, fmt)


@parametrize_backends("numpy", "chunked")
def test_ties_boundaries_and_zero_alignment(backend):
    target = np.array([[0, 0, 4, 4], [0, 0, 4, 4], [8, 8, 9, 9]], np.float32)
    points = np.array([[0, 2], [1, 1], [2, 2], [3, 3], [8.5, 8.5]], np.float32)
    inputs = target[[0] * 5], np.full((5, 1), 0.25, np.float32), points, target, np.zeros(3, int)
    indices, scores = run_on_backend(backend, ik.assign_task_aligned, *inputs, topk=2)
    assert indices.tolist() == [-1, 0, 0, -1, 2]
    assert scores.tolist() == [0, 1, 1, 0, 0]


@parametrize_backends("numpy", "fused", "chunked")
def test_no_targets_give_only_background(backend):
    pred, scores, points, target, labels, _ = make_batch(8, [2, 2])
    inputs = pred, scores, points, target[:, :0], labels[:, :0]
    indices, soft_scores = run_on_backend(backend, ik.assign_task_aligned, *inputs)
    assert_array_equal(indices, np.full((2, 8), -1), strict=True)
    assert_array_equal(soft_scores, np.zeros((2, 8), np.float32), strict=True)


WITH_A_LOGIT = [[0.0, 0, 4, 4]] * 3, [[0.5], [-2], [0.5]], [[1.0, 1]] * 3, [[0.0, 0, 4, 4]]


def test_a_negative_score_is_an_error_on_the_host():
    with pytest.raises(ValueError, match=r"must be probabilities; got -2\. Apply a sigmoid"):
        ik.assign_task_aligned(*WITH_A_LOGIT, [0])


@pytest.mark.parametrize(
    "backend",
    ["chunked", "interpreted", pytest.param("cuda", marks=pytest.mark.cuda)],
    indirect=True,
)
def test_a_negative_score_gives_nan_on_a_device(backend):
    labels = backend.make_array([0], "int64")
    _, soft_scores = ik.assign_task_aligned(*map(backend.make_array, WITH_A_LOGIT), labels, topk=2)
    assert np.isnan(backend.to_numpy(soft_scores)).tolist() == [False, True, False]


def test_no_array_has_an_entry_for_each_pair():
    *inputs, valid = make_batch(3000, [1000])
    ik.assign_task_aligned(*make_batch(8, [2])[:5])  # compiles
    tracemalloc.start()
    ik.assign_task_aligned(*inputs, valid=valid)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 3000 * 1000 / 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"points": np.zeros((7, 2))}, r"points must have shape \(8, 2\)"),
        ({"points": np.zeros((8, 3))}, r"points must have shape \(..., P, 2\)"),
        ({"scores": np.zeros((1, 3, 8))}, r"scores must have shape \(..., 8, C\)"),
        ({"labels": [[0, 3]]}, "scores has 3 classes; got 3"),
        ({"topk": 0}, "topk must be at least 1"),
        ({"beta": -1}, "beta must be at least 0"),
        ({"fmt": "ltrb"}, "assign_task_aligned does not support"),
    ],
)
def test_invalid_arguments_raise(options, message):
    names = "pred", "scores", "points", "target", "labels", "valid"
    with pytest.raises(ValueError, match=message):
        ik.assign_task_aligned(**dict(zip(names, make_batch(8, [2]), strict=True)) | options)
