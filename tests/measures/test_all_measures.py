"""One suite for every measure: values, gradients and edge cases, on every back end.

The tests share one float32 program for each measure, since compiling takes most of their time.
"""

import itertools
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ioukit as ik
from ioukit._measure import get_formula
from tests.support import reference_formulas as reference
from tests.support.box_oracle import make_random_boxes
from tests.support.shape_oracle import RAD, make_random_shapes, split_footprint_and_heights
from tests.support.sweeps import (
    mark_slow,
    mark_slow_except,
    sweep_backends,
    sweep_torch_backends,
    sweep_torch_kernels,
)

sweep_measures = pytest.mark.parametrize(
    "measure", mark_slow_except(reference.MEASURES, ik.giou), ids=repr
)
SURROGATES = [
    *(ik.gwd, ik.kld, ik.probiou, ik.nwd),
    *(ik.probiou.using(floor=0.01), ik.gwd.using(use_sqrt=True)),
    *(ik.kld.using(reverse=True, factor=1), ik.kld.using(use_sqrt=True)),
]


def sweep(measures, quick_count, *other_backends):
    """By default, the CPU kernels of the first measures, and one measure as torch operations."""
    cases = [
        pytest.param(
            name,
            measure,
            id=f"{name}-{measure!r}",
            marks=[pytest.mark.cuda] * (name == "cuda") + [pytest.mark.slow] * (index >= count),
        )
        for name, count in [
            *[("fused", quick_count), ("operations", 1), ("cuda", len(measures))],
            *[(name, 0) for name in other_backends],
        ]
        for index, measure in enumerate(measures)
    ]
    return pytest.mark.parametrize(("torch_backend", "measure"), cases, indirect=["torch_backend"])


# Values and gradients are checked on every back end. Triton's interpreter is too slow for the rest.
OTHER_BACKENDS = "interpreted", "chunked"
each_measure = sweep(reference.MEASURES, len(reference.MEASURES))
each_surrogate = sweep(SURROGATES, 2)


def round_to_float32(boxes):
    return np.float32(boxes).astype(float)


A, B = round_to_float32(make_random_boxes(24, 0)), round_to_float32(make_random_boxes(24, 1))
ANGLES = round_to_float32(np.random.default_rng(2).uniform(-7, 7, (2, 24, 1)))
ROTATED_A, ROTATED_B = (
    np.hstack([round_to_float32(make_random_boxes(24, i, "cxcywh")), ANGLES[i]]) for i in range(2)
)
DEGENERATE = np.array(list(itertools.product([-1, 0, 1e-21, 2], repeat=4)))


def run_loss_and_gradients(backend, measure, a, b, weight=1.0, **options):
    """Each pair's loss and, as (2, N, width), its gradients, from the one kernel of a summed loss.

    A pair's loss is the sum's derivative in its weight.
    """
    arrays = a, b, np.broadcast_to(weight, len(a))
    a, b, weight = (backend.make_array(x, "float32").requires_grad_() for x in arrays)
    total = measure.loss(a, b, weight=weight, reduction="sum", **options)
    total.backward()
    losses, *gradients = (backend.to_numpy(x.grad.double()) for x in (weight, a, b))
    assert_allclose(total.item(), weight.grad.sum().item(), rtol=1e-5)
    return losses, np.array(gradients)


def make_all_pairs(boxes):
    return np.repeat(boxes, len(boxes), 0), np.tile(boxes, (len(boxes), 1))


@cache
def get_expected(measure, pair_class=reference.Pair):
    a, b = (A, B) if pair_class is reference.Pair else (ROTATED_A, ROTATED_B)
    gradients = reference.compute_finite_differences(
        reference.FORMULAS[measure.name], a, b, pair_class, **measure.parameters
    )
    return 1 - reference.compute_values(measure, a, b, pair_class), -gradients


def test_the_boxes_include_disjoint_nested_and_crossing_pairs():
    fractions = ik.ios(A, B)
    assert (fractions == 0).any()
    assert (fractions == 1).any()
    assert ((fractions > 0) & (fractions < 1)).any()


@sweep(reference.MEASURES, len(reference.MEASURES), *OTHER_BACKENDS)
def test_values_and_finite_differences(torch_backend, measure):
    losses, gradients = run_loss_and_gradients(torch_backend, measure, A, B)
    assert_allclose(losses, get_expected(measure)[0], atol=1e-6)
    assert_allclose(gradients, get_expected(measure)[1], atol=1e-6, rtol=1e-5)


@sweep_measures
def test_numpy_matrix_in_float64(measure):
    actual = measure.pairwise(A, B)
    assert_allclose(1 - actual.diagonal(), get_expected(measure)[0], atol=1e-13)
    assert_allclose(actual[0], reference.compute_values(measure, A[[0] * len(B)], B), atol=1e-13)
    formula, disjoint = get_formula(measure), ik.iou.pairwise(A, B) == 0
    assert formula.low is None or actual.min() >= formula.low
    assert formula.disjoint_max is None or actual[disjoint].max() <= formula.disjoint_max
    assert not formula.at_most_iou or (actual <= ik.iou.pairwise(A, B) + 1e-15).all()


@each_measure
def test_equal_boxes_have_zero_loss(torch_backend, measure):
    boxes = A * np.geomspace(1e-11, 1e11, len(A))[:, None]
    losses, gradients = run_loss_and_gradients(torch_backend, measure, boxes, boxes)
    assert not losses.any()
    assert not gradients.any()


@each_measure
def test_degenerate_boxes_stay_finite(torch_backend, measure):
    """Points, lines, and inverted, concentric, touching and underflowing boxes."""
    a, b = (x[::7] for x in make_all_pairs(DEGENERATE))
    losses, gradients = run_loss_and_gradients(
        torch_backend, measure, np.r_[a, DEGENERATE], np.r_[b, DEGENERATE]
    )
    assert np.isfinite(losses).all()
    assert np.isfinite(gradients).all()


@each_measure
@pytest.mark.filterwarnings("ignore:overflow encountered in cast")  # of the sum of the losses
def test_extreme_sizes_and_distances_stay_finite_and_in_range(torch_backend, measure):
    sides = list(itertools.product([1e-12, 1, 1e12], repeat=2))
    boxes = np.array([[x, -x, w, h] for x in (0, 3, 1e15, 1e30) for w, h in sides])
    boxes[:, 2:] += boxes[:, :2]
    losses, gradients = run_loss_and_gradients(torch_backend, measure, *make_all_pairs(boxes))
    assert np.isfinite(losses).all()
    assert np.isfinite(gradients).all()
    assert losses.min() >= 0
    assert get_formula(measure).low is None or losses.max() <= 1 - get_formula(measure).low + 1e-6


@each_measure
def test_precision_holds_at_any_scale(torch_backend, measure):
    for scale in 2.0**-36, 2.0**36:
        a, b = np.float32(A * scale), np.float32(B * scale)
        actual, _ = run_loss_and_gradients(torch_backend, measure, a, b)
        assert_allclose(actual, 1 - reference.compute_values(measure, a, b), atol=1e-6, rtol=1e-6)


@each_measure
def test_inverted_predictions_collapse_and_are_penalised(torch_backend, measure):
    # The first two have one aspect ratio, of which CIoU reads the absolute sides.
    pred, target = [[5, 1, 1, 1], [3, 1, 3, 1]], [[0, 0, 8, 0]] * 2
    if "ciou" not in measure.name:
        target = [[0, 0, 4, 4]] * 2
    (inverted, collapsed), _ = run_loss_and_gradients(torch_backend, measure, pred, target)
    assert_allclose(inverted, collapsed + 4 / 12, atol=1e-6)


@each_measure
def test_nan_propagates_to_its_own_pair_unless_its_weight_is_0(torch_backend, measure):
    a, b, weight = A.copy(), B.copy(), np.ones(len(A))
    a[0, 1], b[1, 2], a[2], b[3, 2:], weight[2:4] = np.nan, np.inf, np.nan, 3e38, 0
    losses, gradients = run_loss_and_gradients(torch_backend, measure, a, b, weight)
    assert np.isnan(losses[:2]).all()
    assert np.isnan(gradients[:, :2]).all()
    assert not losses[2:4].any()
    assert not gradients[:, 2:4].any()
    assert_allclose(losses[4:], get_expected(measure)[0][4:], atol=1e-6)
    assert np.isfinite(gradients[:, 4:]).all()


@sweep_measures
@sweep_backends
def test_empty_arrays_give_empty_results(backend, measure):
    assert backend.run(measure.pairwise, np.zeros((0, 4)), B).shape == (0, len(B))
    assert backend.run(measure.loss, np.zeros((0, 4)), np.zeros((0, 4))) == 0


@sweep(SURROGATES, 2, *OTHER_BACKENDS)
def test_rotated_values_and_finite_differences(torch_backend, measure):
    losses, gradients = run_loss_and_gradients(
        torch_backend, measure, ROTATED_A, ROTATED_B, fmt=RAD
    )
    assert_allclose(losses, get_expected(measure, reference.RotatedPair)[0], atol=1e-6)
    assert_allclose(
        gradients, get_expected(measure, reference.RotatedPair)[1], atol=1e-6, rtol=1e-5
    )


@each_surrogate
def test_rotated_edge_cases(torch_backend, measure):
    equal = run_loss_and_gradients(torch_backend, measure, ROTATED_A, ROTATED_A, fmt=RAD)
    assert not equal[0].any()
    assert not equal[1].any()
    sides = [-1, 0, 1e-21, 1e-12, 2, 1e12]
    boxes = np.array(list(itertools.product([0, 1e30], [0], sides, sides, [0, 0.5])))
    losses, gradients = run_loss_and_gradients(
        torch_backend, measure, *(x[::5] for x in make_all_pairs(boxes)), fmt=RAD
    )
    assert np.isfinite(gradients).all()
    assert 0 <= losses.min() <= losses.max() <= 2


@each_surrogate
def test_near_identical_thin_boxes_do_not_cancel(torch_backend, measure):
    a = round_to_float32(ROTATED_A * [100, 100, 30, 0.3, 1])
    b = round_to_float32(
        a + np.random.default_rng(3).normal(size=a.shape) * [1e-2, 1e-2, 1e-1, 1e-3, 1e-4]
    )
    actual, _ = run_loss_and_gradients(torch_backend, measure, a, b, fmt=RAD)
    assert_allclose(
        actual, 1 - reference.compute_values(measure, a, b, reference.RotatedPair), atol=2e-6
    )


@each_surrogate
def test_two_representations_of_one_rectangle_agree(torch_backend, measure):
    a = np.float32(ROTATED_A)
    b = np.float32(ROTATED_A[:, [0, 1, 3, 2, 4]] + [0, 0, 0, 0, np.pi / 2])
    assert run_loss_and_gradients(torch_backend, measure, a, b, fmt=RAD)[0].max() < 1e-5


@pytest.mark.parametrize(
    "measure", mark_slow_except([ik.kld, ik.probiou, ik.gcd], ik.kld), ids=repr
)
def test_an_empty_box_scores_zero(measure):
    empty = [[1, 1, 1, 1], [1, 0, 1, 2], [2, 0, 0, 2]]
    assert not measure.pairwise([*empty, [0, 0, 2, 2]], empty).any()
    assert not measure.pairwise(empty, [[0, 0, 2, 2]]).any()


@pytest.mark.parametrize(
    "measure", [ik.piou, *mark_slow([ik.siou, ik.inner(ik.iou, ratio=0.7)])], ids=repr
)
def test_small_boxes_far_from_the_origin(measure):
    a, b = (
        np.round(make_random_boxes(24, i, "cxcywh")) + np.array([0, 0, 0.3, 0.3]) for i in range(2)
    )
    far = np.array([2**23, -(2**23), 0, 0])
    actual = measure(np.float32(a + far), np.float32(b + far), fmt="cxcywh")
    corners = (ik.convert(round_to_float32(x), "cxcywh", "xyxy") for x in (a, b))
    assert_allclose(actual, measure.pairwise(*corners).diagonal(), atol=1e-6)


@sweep_torch_backends
@pytest.mark.slow
def test_inner_scales_polygons_about_their_centroids(torch_backend):
    import shapely
    from shapely.affinity import scale

    def compute_expected(a, b):
        p, q = (
            [scale(x, 0.7, 0.7, origin="centroid") for x in shapely.polygons(side)]
            for side in (a, b)
        )
        return 1 - shapely.area(shapely.intersection(p, q)) / shapely.area(shapely.union(p, q))

    random = np.random.default_rng(0)
    angles = (np.arange(6) + random.uniform(0, 0.9, (2, 8, 6))) * np.pi / 3
    a, b = random.uniform(1, 3, (2, 8, 6, 1)) * np.stack([np.cos(angles), np.sin(angles)], -1) + 9
    loss, options = ik.inner(ik.iou, ratio=0.7).loss, {"fmt": "polygon", "reduction": "none"}
    assert_allclose(torch_backend.run(loss, a, b, **options), compute_expected(a, b), atol=1e-12)
    da, db = 1e-6 * random.normal(size=(2, *a.shape))
    a_gradient, b_gradient = torch_backend.compute_gradients(loss, a, b, **options)
    change = compute_expected(a + da, b + db) - compute_expected(a - da, b - db)
    assert_allclose(2 * (a_gradient * da + b_gradient * db).sum(axis=(1, 2)), change, atol=1e-13)
    line = 1e6 + np.arange(8 * 6).reshape(8, 6, 1) * [1.0, 3.0]
    assert_array_equal(torch_backend.run(loss, line, line, **options), 1)


def compute_mgiou(a, b, fmt):
    """Project the corners of both boxes on each edge direction, and in 3-D twice on z."""
    (a_corners, a_heights), (b_corners, b_heights) = (
        split_footprint_and_heights(a, fmt),
        split_footprint_and_heights(b, fmt),
    )
    corners = np.array([a_corners, b_corners], float)
    projections = [corners @ axis for axis in np.diff(corners[:, :3], axis=1).reshape(4, 2)]
    projections += [np.array([a_heights, b_heights], float)] * (0 if fmt == RAD else 2)
    values = []
    for x in projections:
        intersection = max(x.max(1).min() - x.min(1).max(), 0)
        union = np.ptp(x, axis=1).sum() - intersection
        values.append(intersection / union - (np.ptp(x) - union) / np.ptp(x))
    return np.mean(values)


@pytest.mark.parametrize("fmt", [RAD, "cxcyczwhd_yaw"])
@sweep_torch_kernels
def test_mgiou_of_rotated_boxes(torch_backend, fmt):
    def compute_expected(a, b):
        return np.array([compute_mgiou(x, y, fmt) for x, y in zip(a, b, strict=True)])

    a, b = (make_random_shapes(20, seed, fmt) for seed in (0, 1))
    assert_allclose(torch_backend.run(ik.mgiou, a, b, fmt=fmt), compute_expected(a, b), atol=1e-13)
    assert_array_equal(torch_backend.run(ik.mgiou, a, a, fmt=fmt), 1)
    da, db = 1e-6 * np.random.default_rng(2).normal(size=(2, *a.shape))
    a_gradient, b_gradient = torch_backend.compute_gradients(ik.mgiou, a, b, fmt=fmt)
    difference = compute_expected(a + da, b + db) - compute_expected(a - da, b - db)
    assert_allclose(2 * (a_gradient * da + b_gradient * db).sum(axis=1), difference, atol=1e-13)


@pytest.mark.slow
def test_safit_of_rotated_boxes_interpolates_iou_and_nwd():
    arguments = {"a": ROTATED_A, "b": ROTATED_B, "fmt": RAD}
    weight = 1 / (1 + np.exp(1 - np.sqrt(ROTATED_B[:, 2] * ROTATED_B[:, 3]) / 4))
    expected = weight * ik.iou(**arguments) + (1 - weight) * ik.nwd.using(constant=4)(**arguments)
    assert_allclose(ik.safit.using(constant=4)(**arguments), expected)


@pytest.mark.slow
def test_values_on_intervals_polygons_and_3d_boxes():
    a, b = [0, 0, 0, 2, 2, 2], [1, 0, 0, 5, 2, 2]
    assert_allclose(ik.piou(a, b, fmt="xyzxyz"), 0.2 - 1 + np.exp(-((1 / 6) ** 2)))
    assert_allclose(ik.gwd(a, b, fmt="xyzxyz"), 1 / (1 + np.log1p(4 + 1)))
    assert_allclose(ik.nwd([0, 2], [1, 5], fmt="interval"), np.exp(-np.sqrt(5) / 12.8))
    triangle = np.array([[0, 0], [3, 0], [0, 3]])
    assert_allclose(ik.wiou.loss(triangle, triangle + 3, fmt="polygon"), np.exp(18 / 45))


@pytest.mark.parametrize(
    ("measure", "fmt"),
    [
        (ik.eiou, "xyzxyz"),
        (ik.siou, RAD),
        (ik.shape_iou, "interval"),
        (ik.mpdiou.using(image_size=(4, 4)), "xyzxyz"),
        (ik.piou, RAD),
        (ik.kld, "cxcyczwhd_yaw"),
        (ik.nwd, "polygon"),
        (ik.hmiou, RAD),
        (ik.hmiou, "xyzxyz"),
        (ik.gcd, RAD),
        (ik.safit, "interval"),
        (ik.mgiou, "polygon"),
        (ik.inner(ik.ciou), "polygon"),
    ],
    ids=str,
)
def test_an_unsupported_shape_is_rejected(measure, fmt):
    with pytest.raises(ValueError, match=f"{measure.name} .* fmt='{fmt}'"):
        ik.nn.IoULoss(measure, fmt=fmt)


@pytest.mark.parametrize("mode", ["square", "log"])
def test_an_inexact_low_leaves_equal_boxes_no_loss(mode):
    assert_array_equal(ik.wiou.loss(np.float32(A), np.float32(A), mode=mode), 0)
