"""`Shape.contains`: whether a point is strictly inside a shape."""

from functools import cache

import numpy as np
import pytest
import shapely
from numpy.testing import assert_array_equal

from ioukit._backends import get_backend
from ioukit._geometry.formats import FORMATS
from ioukit._graph.program import trace
from ioukit._graph.scalar import where
from tests.support.shape_oracle import (
    SHAPE_FORMATS,
    make_random_shapes,
    split_footprint_and_heights,
)


@cache
def trace_contains(fmt):
    shape_format = FORMATS[fmt]

    def contain_point(inputs, _):
        return [[where(shape_format.decode_shape(inputs[0]).contains(inputs[1]), 1, 0)]]

    widths = [shape_format.field_count, shape_format.dimensions]
    return trace(contain_point, widths, 0, (0,) if fmt == "polygon" else ())


def run_contains(backend, shapes, points, fmt):
    points = np.squeeze(points, -1) if fmt == "interval" else points
    operands = [backend.make_array(shapes), backend.make_array(points)]
    executor = get_backend(operands[0])
    result = executor.compute_elementwise(trace_contains(fmt), operands, (), (len(points),))
    return backend.to_numpy(result) == 1


@pytest.mark.parametrize("fmt", SHAPE_FORMATS)
def test_random_points_match_shapely(backend, fmt):
    shapes, dimensions = make_random_shapes(200, 0, fmt), FORMATS[fmt].dimensions
    points = np.random.default_rng(1).uniform(-3, 3, (200, dimensions))

    def is_inside(shape, point):
        vertices, (low, high) = split_footprint_and_heights(shape, fmt)
        is_in_footprint = dimensions == 1 or shapely.Polygon(vertices).contains(
            shapely.Point(point[:2])
        )
        return is_in_footprint and (dimensions == 2 or low < point[-1] < high)

    expected = list(map(is_inside, shapes, points))
    assert 10 < sum(expected) < 190
    assert_array_equal(run_contains(backend, shapes, points, fmt), expected)


L_SHAPE = [[0, 0], [4, 0], [4, 2], [4, 2], [2, 2], [2, 4], [0, 4]]


@pytest.mark.parametrize(
    ("fmt", "shape", "expected_region"),
    [
        ("xyxy", [0, 0, 4, 2], shapely.box(0, 0, 4, 2)),
        ("cxcywh", [2, 1, 4, 2], shapely.box(0, 0, 4, 2)),
        ("cxcywh_deg_cw", [2, 1, 2, 4, 90], shapely.box(0, 0, 4, 2)),
        ("polygon", L_SHAPE, shapely.Polygon(L_SHAPE)),
        ("polygon", L_SHAPE[::-1], shapely.Polygon(L_SHAPE)),
        ("polygon", [[0, 0], [4, 0], [0, 2], [4, 2]], shapely.box(0, 0, 4, 2)),
        ("xyxy", [4, 2, 0, 0], shapely.Polygon()),
        ("cxcywh_deg_cw", [2, 1, -2, -4, 90], shapely.Polygon()),
        ("polygon", [[1, 1]] * 3, shapely.Polygon()),
    ],
    ids=str,
)
def test_boundaries_and_empty_shapes_contain_no_point(backend, fmt, shape, expected_region):
    points = np.mgrid[-1:6, -1:6].reshape(2, -1).T
    actual = run_contains(backend, [shape] * len(points), points, fmt)
    assert_array_equal(actual, shapely.contains_xy(expected_region, points))
