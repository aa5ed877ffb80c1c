"""OKS: values, gradients, edge cases and parameters."""

import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from pycocotools.cocoeval import Params

import ioukit as ik
from ioukit import parts
from ioukit._measure import (
    deserialize_measure,
    get_formula,
    get_parameter_values,
    serialize_measure,
)
from ioukit._measure.programs import get_pair_program
from ioukit.measures._keypoints import coco
from tests.support.poses import (
    compute_oks,
    compute_pycocotools_matrix,
    make_random_poses,
    make_sigmas,
)
from tests.support.sweeps import mark_slow, sweep_backends, sweep_torch_backends

COCO_SIGMAS = Params("keypoints").kpt_oks_sigmas
PRED, TARGET = make_random_poses(11), make_random_poses(11, seed=1)
# Up to 32 keypoints are straight-line code, and more are a loop.
each_count = pytest.mark.parametrize("count", [133, *mark_slow([1, 17])])


def test_matrix_equals_pycocotools():
    expected = compute_pycocotools_matrix(PRED, TARGET, COCO_SIGMAS)
    assert expected.min() < 0.1 < 0.8 < expected.max()
    assert_allclose(ik.oks.pairwise(PRED, TARGET, fmt="pose"), expected, atol=1e-14)


@pytest.mark.parametrize("count", mark_slow([17, 33]))
def test_coco_rule_for_unlabelled_targets_equals_pycocotools(count):
    pred, target, sigmas = (
        make_random_poses(9, count),
        make_random_poses(5, count, 1),
        make_sigmas(count),
    )
    target[:3, 5:], target[:3, :4] = 0, [[40, 30, 55, 50], [0, 0, 90, 90], [20, 20, 20, 20]]
    actual = coco(ik.oks.using(sigmas=sigmas)).pairwise(pred, target, fmt="pose")
    assert_allclose(actual, compute_pycocotools_matrix(pred, target, sigmas), atol=1e-14)


@each_count
@sweep_backends
def test_values_equal_the_formula(backend, count):
    a, b, sigmas = make_random_poses(11, count), make_random_poses(11, count, 1), make_sigmas(count)
    measure = ik.oks.using(sigmas=sigmas)
    expected = compute_oks(a[:, None], b, sigmas)
    assert_allclose(backend.run(measure, a, b, fmt="pose"), expected.diagonal(), atol=1e-14)
    assert_allclose(backend.run(measure.pairwise, a, b, fmt="pose"), expected, atol=1e-14)


@each_count
@sweep_torch_backends
def test_gradients_equal_finite_differences(torch_backend, count):
    sigmas = make_sigmas(count)
    a, b = make_random_poses(11, count)[:, None], make_random_poses(3, count, 1)[None]
    measure = ik.oks.using(sigmas=sigmas, use_mean_area=True)
    da, db = (1e-6 * np.random.default_rng(0).normal(size=x.shape) for x in (a, b))
    db[..., 7::3] = 0
    gradients = torch_backend.compute_gradients(measure.loss, a, b, fmt="pose", reduction="sum")
    change = compute_oks(a - da, b - db, sigmas, True) - compute_oks(a + da, b + db, sigmas, True)
    assert_allclose(2 * ((gradients[0] * da).sum() + (gradients[1] * db).sum()), change.sum(), 1e-6)
    assert not gradients[0][..., :4].any()


@pytest.mark.slow
def test_the_largest_keypoint_count_in_float32_with_strided_fields():
    a, b, sigmas = make_random_poses(9, 512), make_random_poses(9, 512, 1), make_sigmas(512)
    actual = ik.oks.using(sigmas=sigmas)(np.asfortranarray(a, "f4"), np.float32(b), fmt="pose")
    assert_allclose(actual, compute_oks(a, b, sigmas), atol=2e-6)


@pytest.mark.parametrize("count", [2, *mark_slow([40])])
@sweep_torch_backends
def test_edge_cases(torch_backend, count):
    target = make_random_poses(7, count)
    pred, weight = target.copy(), np.ones(7)
    pred[1:, 5] += 1
    pred[:, :4], pred[:, 7::3] = 0, 0  # neither is read
    target[1, 7::3] = 0
    target[2:4, 4], target[2:4, 7::3] = [0, -5], 1
    pred[4, 5] = 1e30
    pred[5, -1], target[6], weight[6] = np.nan, np.nan, 0
    loss = ik.oks.using(sigmas=make_sigmas(count)).loss
    options = {"dtype": "float32", "fmt": "pose", "weight": weight, "reduction": "none"}
    distant = 1 / (target[4, 7::3] > 0).sum()
    expected = [0, 1, 1 / count, 1 / count, distant, np.nan, 0]
    assert_allclose(torch_backend.run(loss, pred, target, **options), expected, atol=1e-6)
    gradients = np.array(torch_backend.compute_gradients(loss, pred, target, **options))
    assert_array_equal(gradients[:, [0, 1, 2, 3, 4, 6]], 0)
    assert np.isnan(gradients[:, 5]).all()


@pytest.mark.parametrize("empty", [[], np.array([])])
def test_an_empty_list_suits_any_keypoint_count(empty):
    measure, poses = ik.oks.using(sigmas=make_sigmas(133)), make_random_poses(2, 133)
    assert measure.pairwise(empty, poses, fmt="pose").shape == (0, 2)
    assert measure.best(empty, poses, fmt="pose")[0].shape == (0,)
    assert ik.match_boxes(empty, poses, measure=measure, fmt="pose")[2].tolist() == [0, 1]
    assert ik.nms(empty, [], measure=measure, fmt="pose").tolist() == []


def test_box_measures_use_the_box():
    pred = PRED.copy()
    pred[0, :4], pred[1, :4] = TARGET[0, :4], [5, 1, 1, 3]
    gradient = ik.inner(ik.giou, 0.7).gradient
    actual = gradient(pred, TARGET, fmt="pose")
    assert_array_equal(actual[:, :4], gradient(pred[:, :4], TARGET[:, :4]))
    assert not actual[:, 4:].any()
    assert_array_equal(ik.bounding_box(PRED, "pose", "xyxy"), PRED[:, :4])


def test_new_sigmas_need_no_new_kernel_and_many_keypoints_add_few_steps():
    first, second = (get_formula(ik.oks.using(sigmas=[x] * 133)) for x in (0.1, 0.2))
    assert first is second
    steps = get_pair_program(first.key, "pose133").steps
    assert len([op for op, _, _ in steps if op not in ("input", "parameter")]) < 200


def test_sigmas_of_any_length_are_saved():
    measure = ik.inner(ik.oks.using(sigmas=[0.1, 0.2, 0.3], use_mean_area=True), ratio=0.5)
    described = deserialize_measure(serialize_measure(measure), get_parameter_values(measure))
    assert repr(described) == repr(pickle.loads(pickle.dumps(measure))) == repr(measure)


def test_a_custom_measure_reads_keypoints():
    def count_correct(a, b, *, radii: tuple[float, ...], scale=1.0):
        pairs = zip(parts.get_keypoints(a), parts.get_keypoints(b), radii, strict=True)
        terms = [abs(p.x - q.x) < radius for p, q, radius in pairs]
        terms[0] = parts.get_object_area(b) <= 0  # terms need not share a structure
        return scale * parts.sum_keypoints(terms)

    a, b, radii = make_random_poses(5, 40), make_random_poses(5, 40, 1), np.arange(40) / 4
    measure = ik.measure(count_correct).using(radii=radii)
    assert_array_equal(measure(a, b, fmt="pose"), (abs(a - b)[:, 5::3] < radii).sum(1))
    with pytest.raises(ValueError, match="away from their targets"):
        measure.using(scale=-1).loss(a, b, fmt="pose")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ik.oks(x, x, fmt="pose"), r"17 sigmas.*3 keypoints: pass ik.oks.using\(sigmas="),
        (lambda x: ik.oks.using(sigmas=[1, 1])(x, x, fmt="pose"), "with 3 positive numbers"),
        (lambda x: ik.oks.using(sigmas=[1, 0]), "sigmas > 0"),
        (lambda x: ik.oks.using(sigmas=[]), "sequence of 1 or more numbers"),
        (lambda x: ik.oks(PRED[:2], x, fmt="pose"), "b must have 17 keypoints.*got 3"),
        (lambda x: ik.oks(x[:, 5:], x, fmt="pose"), r"a must have shape \(..., 5 \+ 3K\)"),
        (lambda x: ik.oks(x[:, :4], x[:, :4]), "fmt='xyxy': it requires keypoints.*make_poses"),
        (lambda x: ik.convert(x[:, :4], "xyxy", "pose"), "make_poses"),
        (lambda x: ik.merge_boxes(x, [1, 1], fmt="pose"), "does not support fmt='pose'"),
    ],
)
def test_invalid_input_names_the_remedy(call, message):
    with pytest.raises(ValueError, match=message):
        call(make_random_poses(2, 3))


@pytest.mark.slow
@pytest.mark.parametrize("count", [3, 40])
def test_loss_in_a_compiled_function(count):
    poses = [torch.tensor(make_random_poses(4, count, seed)) for seed in range(2)]
    keypoints = poses[0][:, 5:].reshape(4, count, 3).requires_grad_()
    criterion = ik.nn.IoULoss(ik.oks.using(sigmas=make_sigmas(count)), fmt="pose")

    def compute_loss(keypoints):
        return criterion(ik.make_poses(keypoints), poses[1])

    compiled = torch.compile(compute_loss, backend="eager", fullgraph=True, dynamic=True)
    losses = compiled(keypoints), compute_loss(keypoints)
    torch.testing.assert_close(*[(x, torch.autograd.grad(x, keypoints)) for x in losses])
