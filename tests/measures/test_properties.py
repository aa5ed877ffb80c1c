"""Properties that hold for any shapes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ioukit as ik
from tests.support import box_oracle, shape_oracle
from tests.support.shape_oracle import make_star_polygons

coordinates = st.floats(-(2.0**20), 2.0**20, width=32)
sides = st.floats(2.0**-20, 2.0**20, width=32) | st.just(0.0)
boxes = st.tuples(coordinates, coordinates, sides, sides).map(np.float32)
small = st.integers(0, 12)
grid_boxes = st.tuples(small, small, small, small).map(np.float32)
any_boxes = boxes | grid_boxes
formats = st.sampled_from(["xywh", "cxcywh"])
SYMMETRIC = ik.iou, ik.giou, ik.diou, ik.ciou, ik.ios


@given(any_boxes, any_boxes, formats)
def test_values_are_exact(a, b, fmt):
    exact = box_oracle.compute_measures(a, b, fmt)
    for name in box_oracle.MEASURE_NAMES:
        assert abs(getattr(ik, name)(a, b, fmt=fmt) - exact[name]) <= 1e-6


@given(any_boxes, any_boxes, formats)
def test_bounds_and_order(a, b, fmt):
    iou, giou, diou, ciou, ios, iof = (m(a, b, fmt=fmt) for m in (*SYMMETRIC, ik.iof))
    assert 0 <= iou <= 1
    assert 0 <= iof <= ios <= 1
    assert -1 <= giou <= iou
    assert -1.5 <= ciou <= diou <= iou


@given(any_boxes, any_boxes, formats)
def test_measures_are_symmetric(a, b, fmt):
    for measure in SYMMETRIC:
        assert measure(a, b, fmt=fmt) == measure(b, a, fmt=fmt)


@given(grid_boxes, grid_boxes, formats, st.integers(-(10**7), 10**7), st.integers(-35, 35))
def test_translation_and_scale_invariance(a, b, fmt, shift, power):
    transformed = [(x + np.float32([shift, -shift, 0, 0])) * np.float32(2.0**power) for x in (a, b)]
    for measure in SYMMETRIC:
        assert measure(*transformed, fmt=fmt) == measure(a, b, fmt=fmt)


near = st.floats(-8, 8, width=32) | small.map(float)
lengths = st.floats(0.125, 16, width=32) | small.map(lambda n: n + 1.0)
degrees = st.floats(-360, 360, width=32) | small.map(lambda n: 45.0 * n)
rotated = st.tuples(near, near, lengths, lengths, degrees).map(np.array)
polygons = st.builds(
    lambda *x: make_star_polygons(1, *x)[0], st.integers(3, 12), st.integers(0, 10**6)
)
yaw_boxes = st.tuples(near, near, near, lengths, lengths, lengths, near).map(np.array)
DEG = "cxcywh_deg_cw"
planar_pairs = st.tuples(rotated, rotated, st.just(DEG)) | st.tuples(
    polygons, polygons, st.just("polygon")
)
shape_pairs = planar_pairs | st.tuples(yaw_boxes, yaw_boxes, st.just("cxcyczwhd_yaw"))
HULL_MEASURES = ik.iou, ik.giou, ik.diou


@given(shape_pairs)
def test_any_shapes_are_exact_symmetric_and_ordered(pair):
    *inputs, fmt = pair
    a, b = map(np.float32, inputs)
    exact = shape_oracle.compute_measures(a, b, fmt)
    for measure in HULL_MEASURES:
        assert abs(measure(a, b, fmt=fmt) - exact[measure.name]) <= 1e-6
        assert abs(measure(a, b, fmt=fmt) - measure(b, a, fmt=fmt)) <= 1e-6
    assert -1 <= ik.giou(a, b, fmt=fmt) <= ik.iou(a, b, fmt=fmt) <= 1


@given(planar_pairs, near, near, st.floats(1e-9, 1e9), degrees)
@pytest.mark.slow
def test_similarity_invariance(pair, dx, dy, scale, angle):
    a, b, fmt = pair

    def transform_points(xy):
        points = (xy @ [1, 1j] + complex(dx, dy)) * scale * np.exp(1j * np.radians(angle))
        return np.stack([points.real, points.imag], -1)

    def transform_shape(x):
        if fmt == "polygon":
            return transform_points(x)
        return [*transform_points(x[:2]), *x[2:4] * scale, x[4] + angle]

    for measure in HULL_MEASURES:
        assert (
            abs(measure(transform_shape(a), transform_shape(b), fmt=fmt) - measure(a, b, fmt=fmt))
            <= 1e-9
        )


@given(st.lists(rotated, min_size=3, max_size=8), st.sampled_from([ik.iou, ik.giou]), st.booleans())
@pytest.mark.slow
def test_the_triangle_inequality(boxes, measure, is_axis_aligned):
    boxes = np.array(boxes)
    inputs, fmt = (boxes[:, :4], "cxcywh") if is_axis_aligned else (boxes, DEG)
    distance = 1 - measure.pairwise(inputs, inputs, fmt=fmt)
    assert (distance[:, None] <= distance[:, :, None] + distance[None] + 1e-12).all()
