"""Values and gradients of measures on 3-D boxes with any rotation."""

from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import pdist
from scipy.spatial.transform import Rotation

import ioukit as ik
from ioukit._geometry.formats import FORMATS
from ioukit._measure import get_formula
from tests.support.cuboid_oracle import (
    ORIENTED,
    XYZW,
    compute_exact_intersection,
    encode_boxes,
    make_oriented_boxes,
    make_pair_families,
)
from tests.support.shape_oracle import make_random_shapes
from tests.support.sweeps import mark_slow, mark_slow_except

slow = pytest.mark.slow
_OTHER_BACKENDS = [
    *mark_slow(["fused", "operations"]),
    pytest.param("cuda", marks=pytest.mark.cuda),
]
# Each kernel of this shape takes seconds to compile, so the default run shares a few. Each launch
# takes as long in Triton's interpreter, which has one test of its own.
on_every_backend = pytest.mark.parametrize("backend", ["numpy", *_OTHER_BACKENDS], indirect=True)
on_torch_backends = pytest.mark.parametrize("torch_backend", _OTHER_BACKENDS, indirect=True)
TOLERANCES = {"float32": 2e-6, "float64": 1e-12}
UNIT_CUBE = [0, 0, 0, 1, 1, 1, 0, 0, 0, 1]


@cache
def get_exact_pairs(count, dtype):
    """Return every family's pairs, rounded to the dtype, with their names and intersections."""
    families = make_pair_families(count)
    a, b = (np.vstack(x).astype(dtype).astype(float) for x in zip(*families.values(), strict=True))
    return (
        a,
        b,
        np.repeat(list(families), count),
        np.array(list(map(compute_exact_intersection, a, b))),
    )


def assert_exact(backend, count, dtype, name):
    a, b, names, intersections = get_exact_pairs(count, dtype)
    volumes = a[:, 3:6].prod(1), b[:, 3:6].prod(1)
    divisors = {"iou": sum(volumes) - intersections, "ios": np.minimum(*volumes), "iof": volumes[0]}
    for pair in (a, b), (b, a):
        actual = backend.run(getattr(ik, name), *pair, dtype, fmt=XYZW)
        assert not set(names[~(abs(actual - intersections / divisors[name]) <= TOLERANCES[dtype])])
        divisors["iof"] = volumes[1]


@pytest.mark.parametrize("dtype", mark_slow_except(TOLERANCES, "float32"))
@on_every_backend
def test_iou_matches_exact_clipping(backend, dtype):
    assert_exact(backend, 3, dtype, "iou")


@slow
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("name", ["iou", "ios", "iof"])
@pytest.mark.parametrize("backend", ["numpy"], indirect=True)
def test_many_overlap_ratios_match_exact_clipping(backend, dtype, name):
    assert_exact(backend, 20, dtype, name)


@on_every_backend
def test_equal_boxes_score_one_and_disjoint_ones_zero(backend):
    a = make_oriented_boxes(200, 0) * [1, 1, 1, 1, 1e-3, 1, 1, 1, 1, 1]
    assert_array_equal(backend.run(ik.iou, a, a * ([1] * 6 + [-2] * 4), "float32", fmt=XYZW), 1)
    # The first pair touches. Only the cross product of two edges separates the second.
    a = [UNIT_CUBE, [0, 0, 0, 9, 1, 1, 0.41421, 0, 0, 1]]
    b = [[1, 0.5, 0, *UNIT_CUBE[3:]], [0, 0, 1.42, 1, 9, 1, 0, 0.41421, 0, 1]]
    assert not backend.run(ik.iou, a, b, "float32", fmt=XYZW).any()


@on_every_backend
def test_yaw_alone_gives_the_iou_of_the_yaw_format(backend):
    a, b = (make_random_shapes(200, seed, "cxcyczwhd_yaw") for seed in (0, 1))
    rotations = (Rotation.from_rotvec(x[:, 6:] * [0, 0, 1]).as_quat() for x in (a, b))
    oriented = [np.hstack([x[:, :6], q]) for x, q in zip((a, b), rotations, strict=True)]
    expected = ik.iou(a, b, fmt="cxcyczwhd_yaw")
    assert_allclose(backend.run(ik.iou, *oriented, fmt=XYZW), expected, atol=1e-14)


def compute_penalized_measures(a, b):
    """GIoU, DIoU and MGIoU, from the 16 corners."""
    corners = encode_boxes(np.array([a, b]), "corners3d")
    normals = np.hstack(Rotation.from_quat([a[6:], b[6:]]).as_matrix())
    projections = corners @ normals
    lengths, enclosing = np.ptp(projections, axis=1), np.ptp(projections, axis=(0, 1))
    intersection = compute_exact_intersection(a, b)
    union = a[3:6].prod() + b[3:6].prod() - intersection
    distance = np.linalg.norm(a[:3] - b[:3]) / pdist(corners.reshape(16, 3)).max()
    return {
        "giou": intersection / union - 1 + union / enclosing.reshape(2, 3).prod(1).min(),
        "diou": intersection / union - distance**2,
        "mgiou": np.mean(lengths.sum(0) / enclosing - 1),
    }


@pytest.mark.parametrize("name", mark_slow_except(["giou", "diou", "mgiou"], "mgiou"))
@on_every_backend
def test_penalties_match_their_definitions(backend, name):
    a, b = make_oriented_boxes(8, 0, 2.5), make_oriented_boxes(8, 1, 2.5)
    expected = [compute_penalized_measures(*pair)[name] for pair in zip(a, b, strict=True)]
    assert_allclose(backend.run(getattr(ik, name), a, b, fmt=XYZW), expected, atol=1e-13)
    assert_array_equal(backend.run(getattr(ik, name), a, a, fmt=XYZW), 1)


@slow
@pytest.mark.parametrize("fmt", ORIENTED[1:])
@on_every_backend
def test_every_format_gives_the_same_matrix(backend, fmt):
    a, b = make_oriented_boxes(5, 0, 2), make_oriented_boxes(7, 1, 2)
    actual = backend.run(ik.iou.pairwise, encode_boxes(a, fmt), encode_boxes(b, fmt), fmt=fmt)
    assert_allclose(actual, ik.iou(a[:, None], b, fmt=XYZW), atol=1e-13)


@slow
def test_modifiers_and_formulas_apply():
    @ik.measure
    def overlap_of_scaled_boxes(a, b):
        return ik.parts.intersection(a.scaled(0.7), b.scaled(0.7)) * a.sides[1] + a.centre[2]

    a, b = make_oriented_boxes(6, 0), make_oriented_boxes(6, 1)
    scaled = [x * ([1] * 3 + [0.7] * 3 + [1] * 4) for x in (a, b)]
    expected = np.array(list(map(compute_exact_intersection, *scaled))) * a[:, 4] + a[:, 2]
    assert_allclose(overlap_of_scaled_boxes(a, b, fmt=XYZW), expected)
    assert_allclose(ik.inner("iou", ratio=0.7)(a, b, fmt=XYZW), ik.iou(*scaled, fmt=XYZW))
    assert_allclose(
        ik.focaler("iou", lower=0, upper=0.95)(a, b, fmt=XYZW), ik.iou(a, b, fmt=XYZW) / 0.95
    )


def compute_central_differences(measure, a, b, fmt, step=1e-7):
    """Return the gradient of each pair's measure with respect to `a`."""
    steps = step * np.eye(a[0].size).reshape(-1, 1, *a.shape[1:])
    differences = measure(a + steps, b, fmt=fmt) - measure(a - steps, b, fmt=fmt)
    return differences.T.reshape(a.shape) / (2 * step)


@pytest.mark.parametrize(
    "family", ["random", "nearly identical plates", "a needle through a plate"]
)
@on_every_backend
def test_iou_gradient_matches_central_differences(backend, family):
    a, b = make_pair_families(20)[family]
    expected = compute_central_differences(ik.iou, a, b, XYZW, 1e-8)
    actual = backend.run(ik.iou.gradient, a, b, fmt=XYZW)
    assert_allclose(-actual, expected, atol=1e-6 * abs(expected).max())


@on_every_backend
def test_coincident_faces_count_half_each(backend):
    """A central difference is the mean of the two one-sided derivatives."""
    a = np.array([[0, 0, 0, 4, 2, 2, 0, 0, 0, 1]] * 3, float)
    b = np.array(
        [
            [1, 0, 0, 5, 2, 1, 0, 0, 0, 1],
            [1, 0.5, 0.5, 1, 1, 1, 0, 0, 0, 1],
            [0, 0, 2, 3, 3, 2, 0, 0, 0, 1],
        ]
    )
    for pair in (a, b), (b, a):
        expected = compute_central_differences(ik.iou, *pair, XYZW)
        actual = backend.run(ik.iou.gradient, *pair, fmt=XYZW)
        assert_allclose(-actual[:, :6], expected[:, :6], atol=1e-6)


@on_every_backend
def test_gradients_are_bounded_at_ties(backend):
    """Moving or growing a box by d changes IoU by at most 2 d over the side, along each axis."""
    a, b = map(np.vstack, zip(*make_pair_families(20).values(), strict=True))
    gradients = backend.run(ik.iou.gradient, a, b, fmt=XYZW)
    assert np.isfinite(gradients).all()
    assert np.all(abs(gradients[:, :6]).max(1) <= 2.001 * (1 / a[:, 3:6]).sum(1))
    assert not backend.run(ik.iou.gradient, a, a, fmt=XYZW).any()


@slow
@pytest.mark.parametrize("backend", ["interpreted", "chunked"], indirect=True)
def test_device_paths_match_the_cpu(backend):
    a, b = map(np.vstack, zip(*make_pair_families(2).values(), strict=True))
    for method in ik.iou.pairwise, ik.iou.gradient:
        assert_allclose(backend.run(method, a, b, fmt=XYZW), method(a, b, fmt=XYZW), atol=1e-9)


@pytest.mark.parametrize(
    ("fmt", "name"),
    [(ORIENTED[0], "giou"), (XYZW, "mgiou"), (ORIENTED[2], "diou"), (ORIENTED[3], "iou")],
)
@on_torch_backends
def test_autograd_matches_central_differences(torch_backend, fmt, name):
    a, b = (encode_boxes(make_oriented_boxes(6, seed, 2), fmt) for seed in (0, 1))
    a, measure = a + np.random.default_rng(0).normal(0, 0.01, a.shape), getattr(ik, name)

    def measure_converted(*boxes, fmt):  # shares the kernels of the other tests
        return measure(*(ik.convert(x, fmt, XYZW) for x in boxes), fmt=XYZW)

    expected = [compute_central_differences(measure_converted, *x, fmt) for x in ((a, b), (b, a))]
    options = {"fmt": fmt, "reduction": "sum"}
    actual = torch_backend.compute_gradients(measure.loss, a, b, "float32", **options)
    assert_allclose(np.negative(actual), expected, atol=3e-6)


@slow
def test_corner_gradients_have_the_shape_of_the_corners():
    a, b = (encode_boxes(make_oriented_boxes(6, seed), "corners3d") for seed in (0, 1))
    expected = compute_central_differences(ik.mgiou, a, b, "corners3d")
    for _ in range(2):  # the second call may take a plan
        assert_allclose(-ik.mgiou.gradient(a, b, fmt="corners3d"), expected, atol=1e-7)


@pytest.mark.parametrize(("fmt", "name"), [(ORIENTED[0], "giou"), (ORIENTED[2], "diou")])
@on_torch_backends
def test_degenerate_boxes_stay_finite_and_in_range(torch_backend, fmt, name):
    """Points, lines, plates, and inverted, underflowing and very distant boxes."""
    a = np.random.default_rng(0).choice([-1, 0, 0, 1e-21, 2], (50, FORMATS[fmt].field_count))
    a[-4:, 0], measure = [1e38, -1e38, 1e20, 1e10], getattr(ik, name)
    a[20:, 3:6] = np.where(a[20:, 3:6] > 0, a[20:, 3:6], 1)
    pairs = np.repeat(a, len(a), axis=0), np.tile(a, (len(a), 1))
    actual = torch_backend.run(measure, *pairs, "float32", fmt=fmt)
    assert get_formula(measure).low <= actual.min() <= actual.max() <= 1
    gradients = torch_backend.compute_gradients(
        measure.loss, *pairs, "float32", fmt=fmt, reduction="sum"
    )
    assert all(np.isfinite(x).all() for x in gradients)


@on_every_backend
def test_empty_boxes_overlap_nothing_and_non_finite_ones_give_nan(backend):
    a = np.array([UNIT_CUBE] * 6, float)
    a[0, 3], a[1, 3:5], a[2], a[3, 9], a[4, 0], a[5, 9] = 0, -1, 0, np.nan, np.inf, 0
    expected = [0, 0, 0, np.nan, np.nan, 1]  # a quaternion of 0 is the identity
    assert_array_equal(backend.run(ik.iou, a, [UNIT_CUBE], "float32", fmt=XYZW), expected)
    assert_array_equal(backend.run(ik.iou, a, a, "float32", fmt=XYZW), expected)


@on_every_backend
def test_a_flat_or_inverted_prediction_grows(backend):
    a = np.array([[0, 0, 0, side, 0.5, 0.5, 0, 0, 0, 1] for side in (0, -0.5)])
    # At size 0, the intersection adds 1/4 to the penalty's 1/3.
    actual = backend.run(ik.iou.gradient, a, [UNIT_CUBE], fmt=XYZW)
    assert_allclose(actual[:, 3], [-1 / 4 - 1 / 3, -3 / 3.5**2])


@on_torch_backends
def test_weight_zero_hides_any_padding(torch_backend):
    a, b = (encode_boxes(make_oriented_boxes(4, seed), "corners3d") for seed in (0, 1))
    options = {"fmt": "corners3d", "weight": [1, 0, 0, 2]}
    expected = torch_backend.compute_gradients(ik.mgiou.loss, a, b, "float32", **options)
    a[1], b[2] = np.nan, b[2, [0, 2, 1, 3, 4, 5, 6, 7]]
    actual = torch_backend.compute_gradients(ik.mgiou.loss, a, b, "float32", **options)
    assert_array_equal(actual, expected)
    assert not np.array(actual)[:, 1:3].any()
