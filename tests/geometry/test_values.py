"""Values for rotated boxes, polygons, intervals and 3-D boxes."""

from functools import cache

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torchvision import ops, tv_tensors

import ioukit as ik
from tests.support import shape_oracle
from tests.support.shape_oracle import (
    RAD,
    ROTATED,
    SHAPE_FORMATS,
    make_random_shapes,
    make_star_polygons,
)
from tests.support.sweeps import (
    mark_slow,
    mark_slow_except,
    sweep_backends,
    sweep_kernels,
)

DEGENERATE = {
    RAD: shape_oracle.make_degenerate_rotated_pairs(60),
    "polygon": shape_oracle.make_degenerate_polygon_pairs(40),
}
EXTREME = shape_oracle.make_extreme_rotated_pairs(40)
TOLERANCE = {"float32": 1e-6, "float64": 1e-9}


def check_values(backend, a, b, fmt, dtype, expected):
    for name, values in expected.items():
        actual = backend.run(getattr(ik, name), a, b, dtype, fmt=fmt)
        assert actual.dtype == dtype
        assert_allclose(actual, values, rtol=0, atol=TOLERANCE[dtype], err_msg=name)
        assert (actual <= 1).all()
        assert name not in ("iou", "ios", "iof") or (actual >= 0).all()


@cache
def make_degenerate_case(fmt, case, dtype, measure_footprints):
    a, b = (x.astype(dtype) for x in DEGENERATE[fmt][case])
    return a, b, fmt, dtype, shape_oracle.compute_values(a, b, fmt, measure_footprints)


each_degenerate_case = pytest.mark.parametrize(
    ("fmt", "case"), [(f, k) for f in DEGENERATE for k in DEGENERATE[f]]
)


@each_degenerate_case
@sweep_backends
def test_against_shapely(backend, fmt, case):
    check_values(
        backend, *make_degenerate_case(fmt, case, "float32", shape_oracle.measure_with_shapely)
    )


@each_degenerate_case
@sweep_backends
@pytest.mark.slow
def test_against_exact_clipping(backend, fmt, case):
    check_values(backend, *make_degenerate_case(fmt, case, "float64", shape_oracle.measure_exactly))


@pytest.mark.parametrize("case", EXTREME)
@sweep_backends
def test_extreme_proportions(backend, case):
    a, b = (x.astype("float32") for x in EXTREME[case])
    check_values(backend, a, b, RAD, "float32", shape_oracle.compute_values(a, b, RAD))


def test_a_tiny_polygon_in_a_huge_one(backend):
    a = (make_star_polygons(30, 6, 0) * 1e-12).astype("float32")
    b = np.float32([[[-1, -2], [3, -1], [2, 2], [0, 1], [-2, 3]]]) * 1e11
    assert_array_equal(backend.run(ik.ios, a, b, "float32", fmt="polygon"), 1)


def test_a_tiny_polygon_and_a_distant_point(backend):
    a, b = make_star_polygons(30, 6, 0) * 1e-12, np.full((3, 2), 1e11)
    assert_allclose(backend.run(ik.giou, a, b, "float32", fmt="polygon"), -1)


@pytest.mark.parametrize("fmt", [*mark_slow([*ROTATED[1:], "cxcyczwhd"]), *SHAPE_FORMATS[2:]])
@pytest.mark.parametrize("scale", [1e-12, 1, 1e11])
@sweep_kernels
def test_other_formats(backend, fmt, scale):
    a, b = (make_random_shapes(40, seed, fmt) for seed in (0, 1))
    b[::4, 0] += 1000 * ("xyz" not in fmt and fmt != "interval")  # volumes that overflow float32
    a, b = (x * np.where(np.arange(x.shape[1]) < x.shape[1] // 2 * 2, scale, 1) for x in (a, b))
    a, b = a.astype("float32"), b.astype("float32")
    check_values(backend, a, b, fmt, "float32", shape_oracle.compute_values(a, b, fmt))


@pytest.mark.parametrize(
    ("first", "second"),
    [(64, 5), *(pytest.param(*x, marks=pytest.mark.slow) for x in [(64, 64), (3, 300)])],
)
@sweep_kernels
def test_many_vertices(backend, first, second):
    a, b = make_star_polygons(3, first, 0), make_star_polygons(3, second, 1)
    check_values(
        backend,
        a,
        b,
        "polygon",
        "float64",
        shape_oracle.compute_values(a, b, "polygon", shape_oracle.measure_with_shapely),
    )


def test_maximum_vertex_count():
    angles = np.linspace(0, 2 * np.pi, 1024, endpoint=False)
    disc = np.column_stack([np.cos(angles), np.sin(angles)])
    lens = 2 * np.pi / 3 - np.sqrt(3) / 2
    union, hull = 2 * np.pi - lens, np.pi + 2
    expected = lens / union - 1 + union / hull
    assert ik.giou(disc, disc + np.array([1, 0]), fmt="polygon") == pytest.approx(
        expected, abs=1e-5
    )


@pytest.mark.parametrize("fmt", [RAD, "polygon"])
@sweep_kernels
def test_disjoint_shapes_give_exactly_zero(backend, fmt):
    a, b = make_random_shapes(300, 0, fmt), make_random_shapes(300, 1, fmt)
    b[..., :2] += 3
    disjoint = shape_oracle.compute_values(a, b, fmt, shape_oracle.measure_with_shapely)["iou"] == 0
    assert 50 < disjoint.sum() < 250
    assert_array_equal(backend.run(ik.iou, a, b, fmt=fmt) == 0, disjoint)
    assert not backend.run(ik.iou.gradient, a, b, fmt=fmt)[disjoint].any()


@pytest.mark.parametrize("fmt", mark_slow_except(SHAPE_FORMATS, RAD))
@pytest.mark.parametrize("measure", [ik.iou, ik.giou], ids=repr)
@sweep_backends
def test_pairwise_and_batches(backend, fmt, measure):
    a, b = make_random_shapes(38, 0, fmt), make_random_shapes(21, 1, fmt)
    b[5:] += 20  # whole vectors of distant pairs, which kernels skip
    expected = np.stack([backend.run(measure, x, b, "float32", fmt=fmt) for x in a])
    assert_allclose(backend.run(measure.pairwise, a, b, "float32", fmt=fmt), expected, atol=1e-6)
    batched = backend.run(measure.pairwise, a.reshape(2, 19, *a.shape[1:]), b, "float32", fmt=fmt)
    assert_allclose(batched, expected.reshape(2, 19, 21), atol=1e-6)


@pytest.mark.parametrize("fmt", [RAD, "polygon"])
def test_multithreaded_matrix_equals_its_rows(fmt):
    a, b = make_random_shapes(700, 0, fmt), make_random_shapes(600, 1, fmt)
    assert_array_equal(ik.iou.pairwise(a, b, fmt=fmt), [ik.iou(x, b, fmt=fmt) for x in a])


def test_polygons_in_any_memory_layout():
    a, b = make_star_polygons(20, 12, 0), make_star_polygons(20, 5, 1)
    expected = ik.giou(a[::-2, ::2].copy(), b[:10], fmt="polygon")
    assert_array_equal(ik.giou(a[::-2, ::2], np.asfortranarray(b)[:10], fmt="polygon"), expected)


def test_hull_reference_values(backend):
    """Two unit squares that touch at a corner, and the pairs in the GIoU tests."""
    a = [[0, 0, 1, 1], [1, 1, 5, 4], [0, 0, 2, 1], [0, 0, 8, 5]]
    b = [[1, 1, 2, 2], [1.5, 0.25, 5.25, 4.25], [3, 2, 6, 6], [2, 1, 4, 4]]
    for fmt in RAD, "polygon":
        actual = backend.run(ik.giou, *(ik.convert(x, "xyxy", fmt) for x in (a, b)), fmt=fmt)
        assert_allclose(actual, [-1 / 3, 0.621438263, -0.428571429, 0.15], atol=1e-9)


def test_torchvision_agrees_on_its_own_convention():
    a, b = (
        tv_tensors.BoundingBoxes(
            make_random_shapes(30, seed, ROTATED[3]), format="CXCYWHR", canvas_size=(9, 9)
        )
        for seed in (0, 1)
    )
    if not hasattr(torch.ops.torchvision, "box_iou_rotated"):
        pytest.skip("this torchvision has no rotated IoU")
    expected = ops.box_iou(a, b, fmt="cxcywhr")
    assert_allclose(ik.iou.pairwise(a, b, fmt="cxcywh_deg_ccw"), expected, atol=1e-5)
