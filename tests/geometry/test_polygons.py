"""GIoU of concave polygons, and quadrilaterals whose edges cross."""

import itertools

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import ioukit as ik
from tests.support.shape_oracle import RAD, as_polygons, make_random_shapes, make_star_polygons
from tests.support.sweeps import mark_slow

L_SHAPE = np.array([[0, 0], [2, 0], [2, 1], [1, 1], [1, 2], [0, 2]])
PADDINGS = [[0, 1, 2, 3], [0, 1, 2, 3, 0], [0, 1, 2, 3, 3, 3], [0, 0, 1, 1, 2, 2, 2, 3, 3, 0]]


def compute_iou_and_penalty(a, b):
    a, b = shapely.polygons(a), shapely.polygons(b)
    hull_union = shapely.union(shapely.convex_hull(a), shapely.convex_hull(b))
    penalty = 1 - shapely.area(hull_union) / shapely.area(shapely.convex_hull(hull_union))
    return shapely.area(a & b) / shapely.area(a | b), penalty


def compute_giou(a, b):
    return np.subtract(*compute_iou_and_penalty(a, b))


def make_mixed_pairs():
    """Return concave and convex polygons in all combinations, overlapping and disjoint."""
    a, b = make_star_polygons(48, 7, 0), make_star_polygons(48, 6, 1)
    convex = as_polygons(make_random_shapes(24, 2, RAD))
    a[::2], b[:24] = convex[:, [0, 1, 2, 3, 3, 3, 3]], convex[::-1, [0, 0, 1, 2, 3, 0]]
    b[::3] += 9
    return a, b


def test_concave_giou_matches_shapely(backend):
    a, b = make_mixed_pairs()
    assert_allclose(backend.run(ik.giou, a, b, fmt="polygon"), compute_giou(a, b), atol=1e-12)


@pytest.mark.parametrize("backend", ["numpy", "operations"], indirect=True)
def test_alpha_giou_has_the_same_penalty(backend):
    a, b = make_mixed_pairs()
    iou, penalty = compute_iou_and_penalty(a, b)
    actual = backend.run(ik.alpha(ik.giou), a, b, fmt="polygon")
    assert_allclose(actual, iou**3 - penalty**3, atol=1e-12)


def test_concave_giou_gradients_match_finite_differences(torch_backend):
    a, b = make_mixed_pairs()
    gradients = torch_backend.compute_gradients(ik.giou, a, b, fmt="polygon")
    assert all(gradient.any(axis=(1, 2)).all() for gradient in gradients)
    for frequency in 1e3, 2e3, 3e3:
        # A function of the coordinates, so that the copies of a vertex move together.
        da, db = (1e-6 * np.sin(frequency * x) for x in (a, b))
        expected = (compute_giou(a + da, b + db) - compute_giou(a - da, b - db)) / 2
        actual = (gradients[0] * da).sum(axis=(1, 2)) + (gradients[1] * db).sum(axis=(1, 2))
        assert_allclose(actual, expected, rtol=0, atol=1e-13)


@given(st.integers(0, 10**6), st.integers(3, 9))
def test_giou_declarations_hold_for_any_vertices(seed, vertex_count):
    """Vertices on a small grid give crossing, collinear, repeated and empty polygons."""
    rng = np.random.default_rng(seed)
    a, b = rng.integers(0, 5, (2, 50, vertex_count, 2)).astype(float)
    b += rng.integers(0, 6, (50, 1, 2))
    giou, iou = ik.giou(a, b, fmt="polygon"), ik.iou(a, b, fmt="polygon")
    assert np.all((giou >= -1) & (giou <= iou) & (iou <= 1))
    assert_allclose(ik.giou(b, a, fmt="polygon"), giou, atol=1e-12)
    has_area = ik.iou(a, a, fmt="polygon") > 0
    assert_array_equal(ik.giou(a, a, fmt="polygon")[has_area], 1)


@pytest.mark.parametrize(
    "measure",
    [
        ik.iou,
        ik.giou,
        ik.diou,
        ik.alpha(ik.giou),
        *mark_slow([ik.ios, ik.iof, ik.dice, ik.wiou, ik.alpha(ik.giou, power=0.1)]),
        *mark_slow([ik.inner(ik.giou, ratio=0.7), ik.focaler(ik.giou)]),
    ],
    ids=repr,
)
@pytest.mark.parametrize("backend", ["numpy", "operations"], indirect=True)
def test_every_polygon_scores_one_with_itself(backend, measure):
    pentagram = [[np.cos(angle), np.sin(angle)] for angle in 0.8 * np.pi * np.arange(5)]
    for polygons in (
        make_star_polygons(50, 9, 0),
        make_star_polygons(2, 100, 1) + 1e4,
        L_SHAPE,
        pentagram,
    ):
        assert_array_equal(backend.run(measure, polygons, polygons, fmt="polygon"), 1)
    crossed = [[0, 0], [3, 0], [0, 2], [3, 2]]
    assert backend.run(measure, crossed, crossed, fmt="polygon") == 1


def test_vertex_order_and_padding_keep_a_score_of_one(backend):
    a = make_star_polygons(50, 7, 0)
    b = a[:, [3, 2, 2, 2, 1, 0, 6, 5, 4, 3]]
    assert_array_equal(backend.run(ik.giou, a, b, "float32", fmt="polygon"), 1)


def test_giou_nms_drops_exact_copies():
    polygons = np.array([L_SHAPE, L_SHAPE, L_SHAPE + 5, L_SHAPE + 5], float)
    kept = ik.nms(polygons, [4.0, 3, 2, 1], 0.99, fmt="polygon", measure=ik.giou)
    assert kept.tolist() == [0, 2]


def make_convex_quadrilaterals():
    """Return rotated boxes with perturbed corners, and an axis-aligned box, which has ties."""
    boxes = as_polygons(make_random_shapes(3, 0, RAD))
    boxes += np.random.default_rng(0).uniform(-0.05, 0.05, boxes.shape)
    return np.array([*boxes, [[0, 0], [4, 0], [4, 3], [0, 3]]])


@pytest.mark.parametrize("padding", PADDINGS, ids=len)
def test_every_corner_order_is_the_same_quadrilateral(backend, padding):
    orders = np.array(list(itertools.permutations(range(4))))[:, padding]
    simple, other = make_convex_quadrilaterals(), make_star_polygons(4, 5, 0)[:, None] / 2
    for measure in ik.iou, ik.giou, ik.diou:
        expected = backend.run(measure, simple[:, None], other, fmt="polygon")
        actual = backend.run(measure, simple[:, orders], other, fmt="polygon")
        assert_allclose(actual, np.broadcast_to(expected, actual.shape), atol=1e-13)
    assert_array_equal(backend.run(ik.iou, simple[:, orders], simple[:, None], fmt="polygon"), 1)


@pytest.mark.parametrize("padding", PADDINGS, ids=len)
def test_each_crossed_corner_gets_its_own_gradient(torch_backend, padding):
    simple, other = make_convex_quadrilaterals()[:3], make_star_polygons(3, 5, 0) / 2
    for measure, order in itertools.product([ik.giou, ik.diou], [[0, 1, 3, 2], [0, 2, 1, 3]]):
        indices = np.array(order)[padding]
        expected = torch_backend.compute_gradients(measure, simple, other, fmt="polygon")
        actual = torch_backend.compute_gradients(measure, simple[:, indices], other, fmt="polygon")
        summed = np.einsum("nkd,kv->nvd", actual[0], np.eye(4)[indices])
        assert_allclose(summed, expected[0], atol=1e-13)
        assert_allclose(actual[1], expected[1], atol=1e-13)


def test_quadrilaterals_on_a_grid_match_shapely(backend):
    """Only a proper crossing reorders corners: not a reflex corner, a repeat or a contact."""
    vertices = np.random.default_rng(0).integers(0, 4, (1000, 4, 2)).astype(float)
    edges = shapely.linestrings(np.stack([vertices, np.roll(vertices, -1, 1)], 2))
    is_crossed = shapely.crosses(edges[:, :2], edges[:, 2:]).any(axis=1)
    assert 50 < is_crossed.sum() < 500
    polygons = shapely.polygons(vertices)
    expected = shapely.area(np.where(is_crossed, shapely.convex_hull(polygons), polygons))
    enclosing = [[-1, -1], [9, -1], [9, 9], [-1, 9]]
    assert_allclose(100 * backend.run(ik.iou, vertices, enclosing, fmt="polygon"), expected)


def test_a_larger_crossed_polygon_keeps_the_signed_area(backend):
    """The two loops have areas 1 and 4, and opposite windings."""
    pentagon = [[-1, -1], [2, 2], [2, 0], [2, -2], [-1, 1]]
    boxes = ik.convert([[-5, -5, 5, 5], [0, -5, 1, 5], [-5, -5, 0, 5]], "xyxy", "polygon")
    assert_allclose(backend.run(ik.iof, boxes, pentagon, fmt="polygon"), [3 / 100, 1 / 10, 0])
