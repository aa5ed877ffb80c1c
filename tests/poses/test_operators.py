"""Searches, NMS and assignment on poses, which use OKS unless a measure is passed."""

from functools import partial

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import linear_sum_assignment

import ioukit as ik
from tests.support.poses import compute_oks, make_random_poses, make_sigmas


class Scene:
    def __init__(self, backend, keypoint_count):
        self.measure, self.options = ik.oks, {"fmt": "pose"}
        if keypoint_count != 17:
            self.measure = self.options["measure"] = ik.oks.using(
                sigmas=make_sigmas(keypoint_count)
            )
        a, b = make_random_poses(24, keypoint_count), make_random_poses(7, keypoint_count, 1)
        sigmas = self.measure.parameters["sigmas"]
        self.matrix, self.self_matrix = (compute_oks(a[:, None], x, sigmas) for x in (b, a))
        self.a, self.b = backend.make_array(a), backend.make_array(b)
        self.scores = backend.make_array(np.linspace(0.9, 0.1, 24))


@pytest.fixture
def scene(backend, request):
    return Scene(backend, request.param)


# 17 keypoints are straight-line code. 40 are a loop, or on a GPU torch operations.
sweep_scenes = pytest.mark.parametrize(
    ("backend", "scene"),
    [
        ("numpy", 17),
        ("fused", 17),
        pytest.param("operations", 17, marks=pytest.mark.slow),
        pytest.param("interpreted", 3, marks=pytest.mark.slow),  # its time grows with the count
        *(pytest.param(x, 40, marks=pytest.mark.slow) for x in ("numpy", "chunked")),
        *(pytest.param("cuda", count, marks=pytest.mark.cuda) for count in (17, 40)),
    ],
    indirect=True,
)


def suppress_greedily(matrix, threshold):
    kept = []
    for index in range(len(matrix)):
        if not (matrix[kept, index] > threshold).any():
            kept.append(index)
    assert 3 < len(kept) < len(matrix)
    return kept


@sweep_scenes
def test_searches_equal_the_matrix(backend, scene):
    arguments, to_numpy = (scene.a, scene.b), backend.to_numpy
    values, indices = map(to_numpy, scene.measure.best(*arguments, fmt="pose"))
    assert_allclose(values, scene.matrix.max(1))
    assert_array_equal(indices, scene.matrix.argmax(1))
    _, indices = scene.measure.topk(*arguments, 2, fmt="pose")
    assert_array_equal(to_numpy(indices), np.argsort(-scene.matrix)[:, :2])
    *pairs, _ = map(to_numpy, scene.measure.pairs(*arguments, 0.5, fmt="pose"))
    assert_array_equal(pairs, np.nonzero(scene.matrix > 0.5))


@sweep_scenes
def test_nms_equals_a_greedy_loop(backend, scene):
    expected, options = suppress_greedily(scene.self_matrix, 0.6), scene.options
    assert backend.to_numpy(ik.nms(scene.a, scene.scores, 0.6, **options)).tolist() == expected
    padded = ik.padded_nms(scene.a[None], scene.scores[None], 0.6, max_keep=24, **options)
    indices = backend.to_numpy(padded.indices)[0]
    assert indices[indices >= 0].tolist() == expected


@sweep_scenes
def test_soft_nms_equals_a_greedy_loop(backend, scene):
    remaining, expected = dict(enumerate(backend.to_numpy(scene.scores))), {}
    while remaining:
        best = max(remaining, key=remaining.get)
        expected[best] = remaining.pop(best)
        decay = np.exp(-(scene.self_matrix[best] ** 2) / 0.5)
        remaining = {index: score * decay[index] for index, score in remaining.items()}
    result = ik.soft_nms(scene.a, scene.scores, min_score=0, **scene.options)
    indices, scores = map(backend.to_numpy, result)
    assert indices.tolist() == list(expected)
    assert_allclose(scores, list(expected.values()))


@sweep_scenes
def test_matching_equals_scipy(backend, scene):
    expected = linear_sum_assignment(-scene.matrix.T)[1]
    actual = ik.match_hungarian(scene.a, scene.b, l1_weight=0, **scene.options)
    assert_array_equal(backend.to_numpy(actual), expected)
    assert (scene.matrix[expected, range(7)] > 0).all()
    rows, columns = backend.to_numpy(ik.match_boxes(scene.a, scene.b, 0, **scene.options)[0]).T
    assert_array_equal(rows[np.argsort(columns)], expected)


@sweep_scenes
def test_task_aligned_assignment_selects_the_highest_oks(backend, scene):
    centre = backend.to_numpy(scene.b)[0, :4].reshape(2, 2).mean(axis=0)
    points, scores = map(backend.make_array, (np.tile(centre, (24, 1)), np.ones((24, 1))))
    labels = backend.make_array([0], "int64")
    result = ik.assign_task_aligned(
        scene.a, scores, points, scene.b[:1], labels, topk=3, **scene.options
    )
    assigned = np.flatnonzero(backend.to_numpy(result[0]) == 0)
    assert set(assigned) == set(np.argsort(-scene.matrix[:, 0])[:3])


def test_a_box_measure_suppresses_by_the_boxes():
    poses, scores = make_random_poses(24), np.linspace(0.9, 0.1, 24)
    actual = ik.nms(poses, scores, 0.8, measure="iou", fmt="pose")
    assert_array_equal(actual, ik.nms(poses[:, :4], scores, 0.8))


def test_l1_cost_is_refused():
    poses = make_random_poses(2)
    with pytest.raises(ValueError, match=r"fmt='pose'.*l1_weight=0"):
        ik.match_hungarian(poses, poses, fmt="pose")


@pytest.mark.slow
def test_nms_exports_with_its_sigmas():
    measure = ik.oks.using(sigmas=make_sigmas(5), use_mean_area=True)
    suppress = partial(ik.nms, threshold=0.6, measure=measure, fmt="pose")

    class Model(torch.nn.Module):
        def forward(self, poses, scores):
            return suppress(poses, scores)

    inputs = torch.tensor(make_random_poses(24, 5)), torch.linspace(0.9, 0.1, 24).double()
    assert_array_equal(torch.export.export(Model(), inputs).module()(*inputs), suppress(*inputs))
