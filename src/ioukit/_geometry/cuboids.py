"""The intersection of two freely rotated boxes, by a formula that never sorts or matches vertices.

In the frame where the smaller box is the cube [-1, 1]³, with c the clamp to [-1, 1], the volume is
the integral of c(x) dc(y) dc(z) over the larger box's surface. Clamping y and z maps each edge to a
path of three segments, and so each face to a polygon with 12 vertices. On that polygon, c(x) is a
ramp along one direction s. Green's theorem turns its integral into a sum over the segments.

Every term is continuous, so coplanar faces need no rule. Planes and lines are computed in float64
and rounded at the cube's scale, so the error is relative to the smaller box's volume.
"""

from collections.abc import Iterator
from itertools import pairwise, product, starmap
from typing import NamedTuple

from ioukit._geometry.vectors import Axes, Vector, dot, roll_vector
from ioukit._graph.operations import Op
from ioukit._graph.scalar import (
    EPSILON,
    TINY,
    Scalar,
    apply,
    clamp,
    custom_gradient,
    divide,
    downcast,
    logical_all,
    logical_any,
    maximum,
    minimum,
    sign,
    stop_gradient,
    total,
    upcast,
    where,
    zero_if,
)

type Point = tuple[Scalar, Scalar]
type Corner = tuple[int, ...]
"""For each of the large box's axes, 0 for the low face or 1 for the high one."""

_MAX_RADIUS = 2.0
"""Every point of the square [-1, 1]² is well within this distance of the origin."""
_AXIS_ERROR = 2.0**-48
"""A bound on the rounding error in a component of an axis."""


class Pair(NamedTuple):
    """The large box in the frame of the small one, in float64."""

    small_half_sides: Vector
    large_half_sides: Vector
    axes: Axes
    offset: Vector
    """The large box's centre, along its own axes."""

    def detach(self) -> "Pair":
        vectors = self.small_half_sides, self.large_half_sides, self.offset, *self.axes
        small, large, offset, *axes = (list(map(stop_gradient, x)) for x in vectors)
        return Pair(small, large, axes, offset)

    def get_face_offset(self, axis: int, side: int) -> Scalar:
        half_side = self.large_half_sides[axis]
        return self.offset[axis] + half_side if side else self.offset[axis] - half_side

    def get_normal(self, axis: int) -> Vector:
        """Return n, where the axis's two faces are n · p = offset, with p in the cube's frame."""
        return [x * half for x, half in zip(self.axes[axis], self.small_half_sides, strict=True)]


def compute_covered_fraction(pair: Pair, is_distant: Scalar) -> Scalar:
    """Return the fraction of the small box's volume that is inside the large box.

    `is_distant` is a cheap test that implies 0. Kernels skip the rest of the work where it holds.
    """

    def skip_disjoint(x: Scalar) -> Scalar:
        return zero_if(is_distant, zero_if(is_separated, x))

    coefficients = [
        [pair.get_face_offset(k, 0), pair.get_face_offset(k, 1), *pair.get_normal(k)]
        for k in range(3)
    ]
    pair = pair.detach()
    is_separated, projection = _is_separated(pair), _Projection(pair)
    fraction = 0.125 * total(map(projection.integrate_faces, range(3)))
    fraction = where(_is_contained(pair) | (fraction > 1), 1, fraction)
    # Boxes that only touch have no volume in common, but half of the one-sided gradient.
    is_overlapping = logical_all(gap < 0 for gap in _list_face_gaps(pair))
    fraction = where(is_overlapping & (fraction > 0), fraction, 0)
    gradients = [
        custom_gradient(x, skip_disjoint(derivative))
        for axis in range(3)
        for x, derivative in zip(coefficients[axis], _differentiate_faces(pair, axis), strict=True)
    ]
    return skip_disjoint(fraction) + total(gradients)


def _get_cube_radius(pair: Pair, axis: int) -> Scalar:
    """Return half of the small box's extent along one of the large box's axes."""
    return total(map(abs, pair.get_normal(axis)))


def _is_contained(pair: Pair) -> Scalar:
    return logical_all(
        _get_cube_radius(pair, k) <= pair.large_half_sides[k] - abs(pair.offset[k])
        for k in range(3)
    )


def _list_face_gaps(pair: Pair) -> Iterator[Scalar]:
    """Yield the distance between the boxes' projections on each of the six face normals."""
    small, large, axes, offset = pair
    for k, column in enumerate(zip(*axes, strict=True)):
        yield (abs(offset[k]) - large[k]) - _get_cube_radius(pair, k)
        yield (abs(dot(offset, column)) - dot(large, list(map(abs, column)))) - small[k]


def _is_separated(pair: Pair) -> Scalar:
    """The separating axis test. The integral alone would give rounding errors for 0."""
    small, large, axes, offset = pair
    tests = [gap > 0 for gap in _list_face_gaps(pair)]
    # The cross product of two parallel edges is only rounding error, which the margin exceeds.
    margins = [[abs(x) + _AXIS_ERROR for x in axis] for axis in axes]
    for k, i in product(range(3), repeat=2):
        distance = abs(offset[k - 1] * axes[k - 2][i] - offset[k - 2] * axes[k - 1][i])
        large_radius = large[k - 1] * margins[k - 2][i] + large[k - 2] * margins[k - 1][i]
        small_radius = small[i - 1] * margins[k][i - 2] + small[i - 2] * margins[k][i - 1]
        tests.append(distance > large_radius + small_radius)
    return logical_any(tests)


def _invert(x: Scalar) -> Scalar:
    """Return 1 / x for x >= 0, limited to a finite number."""
    return divide(1, maximum(x, stop_gradient(TINY)))


class _FacePlanes:
    """Two opposite faces, as `x_factor` x = offset + `s_factor` s, for a direction s in (y, z)."""

    def __init__(self, pair: Pair, axis: int) -> None:
        self.scale = _invert(_get_cube_radius(pair, axis))
        self.sign = where(pair.axes[axis][0] < 0, -1, 1)
        scale = self.sign * self.scale
        self.x_factor, y, z = (downcast(x * scale) for x in pair.get_normal(axis))
        self.offsets = [
            downcast(clamp(pair.get_face_offset(axis, side) * scale, -4, 4)) for side in (0, 1)
        ]
        self.is_parallel = y * y + z * z < TINY
        self.s_factor = apply(Op.SQRT, maximum(y * y + z * z, TINY))
        self._inverse = divide(1, self.s_factor)
        self.cos = where(self.is_parallel, 1, -y * self._inverse)
        self.sin = where(self.is_parallel, 0, -z * self._inverse)

    def rotate_point(self, point: Point) -> Point:
        """Map (y, z) to (s, t), where t is perpendicular to s."""
        y, z = point
        return y * self.cos + z * self.sin, z * self.cos - y * self.sin

    def find_ramp(self, side: int, x_factor: Scalar) -> Point:
        """Return the range of s where |x| < 1, within ±`_MAX_RADIUS`."""
        low, high = (
            clamp((x - self.offsets[side]) * self._inverse, -_MAX_RADIUS, _MAX_RADIUS)
            for x in (-x_factor, x_factor)
        )
        return low, high


class _Projection:
    """The large box's surface, projected along x and clamped to the square [-1, 1]²."""

    def __init__(self, pair: Pair) -> None:
        self._pair = pair
        scales = list(map(_invert, pair.small_half_sides))
        self._corners: dict[Corner, Point] = {}
        for corner in product((0, 1), repeat=3):
            offsets = list(map(pair.get_face_offset, range(3), corner))
            y, z = (dot(offsets, [x[i] for x in pair.axes]) * scales[i] for i in (1, 2))
            self._corners[corner] = clamp(downcast(y), -1, 1), clamp(downcast(z), -1, 1)

    def _find_crossings(self, start: Corner, axis: int) -> list[Point]:
        """Return the two inner vertices of the clamped edge that leaves `start` along an axis."""
        pair, end = self._pair, (*start[:axis], 1, *start[axis + 1 :])
        (_, half_y, half_z), axes = pair.small_half_sides, pair.axes
        # The edge lies on the line y dz - z dy = moment.
        dy, dz = axes[axis][1] * half_z, axes[axis][2] * half_y
        first, second = (pair.get_face_offset(k, start[k]) for k in (axis - 2, axis - 1))
        scale = _invert(abs(dy) + abs(dz))
        moment = downcast((second * axes[axis - 2][0] - first * axes[axis - 1][0]) * scale)
        dy, dz = downcast(dy * scale), downcast(dz * scale)
        inverse_dy, inverse_dz = (divide(1, where(abs(x) < TINY, 1, x)) for x in (dy, dz))
        moment = clamp(moment, -_MAX_RADIUS, _MAX_RADIUS)
        (y0, z0), (y1, z1) = ends = self._corners[start], self._corners[end]
        return [
            (
                clamp((z * dy + moment) * inverse_dz, minimum(y0, y1), maximum(y0, y1)),
                clamp((y * dz - moment) * inverse_dy, minimum(z0, z1), maximum(z0, z1)),
            )
            for y, z in ends
        ]

    def list_vertices(self, axis: int, side: int) -> list[Point]:
        """Return a face's 12 vertices, counter-clockwise about the axis's positive direction."""

        def make_corner(first: int, second: int) -> Corner:
            sides = {axis: side, (axis + 1) % 3: first, (axis + 2) % 3: second}
            return sides[0], sides[1], sides[2]

        vertices = []
        corners = [make_corner(*x) for x in ((0, 0), (1, 0), (1, 1), (0, 1), (0, 0))]
        for i in range(4):
            crossings = self._find_crossings(min(corners[i : i + 2]), (axis + 1 + i % 2) % 3)
            vertices += [self._corners[corners[i]], *(crossings if i < 2 else crossings[::-1])]
        return vertices

    def integrate_faces(self, axis: int) -> Scalar:
        """Integrate c(x) dy dz over two opposite faces, oriented outward."""
        planes = _FacePlanes(self._pair, axis)
        low, high = (
            _integrate_ramp(planes, side, list(map(planes.rotate_point, vertices)))
            for side, vertices in enumerate(self.list_vertices(axis, x) for x in (0, 1))
        )
        return high - low


def _integrate_ramp(planes: _FacePlanes, side: int, vertices: list[Point]) -> Scalar:
    """Integrate c(x) over a polygon in (s, t), as the integral of G(s) dt, where G' = c(x).

    G is piecewise quadratic. Its mean over a segment is the trapezoid rule's value, less an error
    term that is a sum of nonnegative products, and so has no cancellation.
    """
    # A ramp narrower than the rounding error of s would lose its contribution to the error term.
    x_factor = maximum(planes.x_factor, 8 * EPSILON)
    low, high = planes.find_ramp(side, x_factor)
    x_low, x_high = (
        clamp(divide(planes.offsets[side] + s * planes.s_factor, x_factor), -1, 1)
        for s in (-_MAX_RADIUS, _MAX_RADIUS)
    )
    x_low, x_high = where(low > -_MAX_RADIUS, -1, x_low), where(high < _MAX_RADIUS, 1, x_high)
    slope = divide(x_high - x_low, maximum(high - low, EPSILON))

    def describe_vertex(s: Scalar, t: Scalar) -> tuple[Scalar, Scalar, Scalar, Scalar]:
        """Return s clamped to the ramp, its distance from the ramp, G(s) and t."""
        clamped = clamp(s, low, high)
        excess, run = abs(s - clamped), clamped - low
        return clamped, excess, run * (x_low + (0.5 * slope) * run) + excess, t

    terms = []
    described = starmap(describe_vertex, [vertices[-1], *vertices])
    for (s0, excess0, g0, t0), (s1, excess1, g1, t1) in pairwise(described):
        inside, outside = abs(s1 - s0), excess0 + excess1
        moment = excess0 * excess1 + inside * (0.5 * outside + (1 / 6) * inside)
        error = divide(inside, (inside + outside) + TINY) * moment * slope
        terms.append(((g0 + g1) - error) * (t1 - t0))
    return 0.5 * total(terms)


def _differentiate_faces(pair: Pair, axis: int) -> Iterator[Scalar]:
    """Yield the fraction's derivatives in two opposite faces' offsets, and then in their normal.

    A face's part inside the cube adds its area times its outward velocity at that part's centroid.
    It is projected along the normal's largest component, where it is least foreshortened.
    """
    x, y, z = map(abs, pair.get_normal(axis))
    along_y, along_z = (y > x) & (y >= z), (z > x) & (z > y)
    rolled = pair._replace(
        small_half_sides=roll_vector(pair.small_half_sides, along_y, along_z),
        axes=[roll_vector(vector, along_y, along_z) for vector in pair.axes],
    )
    planes, projection = _FacePlanes(rolled, axis), _Projection(rolled)
    x_factor = maximum(planes.x_factor, 0.25)  # it is at least 1/3, unless the small box is empty
    moments = []
    for side, offset in enumerate(planes.offsets):
        vertices = list(map(planes.rotate_point, projection.list_vertices(axis, side)))
        low, high = planes.find_ramp(side, x_factor)
        area, s_moment, t_moment = _integrate_strip(vertices, low, high, planes.is_parallel)
        # A face that lies on one of the cube's counts half, like any tie.
        tie_weight = 0.5 * (sign(x_factor - offset) + sign(x_factor + offset))
        weight = divide(where(planes.is_parallel, tie_weight, 1), x_factor) * planes.sign
        weight = weight if side else -weight
        yield upcast(weight * area) * (0.125 * planes.scale)
        first_moments = (
            divide(offset * area + planes.s_factor * s_moment, x_factor),
            s_moment * planes.cos - t_moment * planes.sin,
            s_moment * planes.sin + t_moment * planes.cos,
        )
        moments.append([weight * moment for moment in first_moments])
    sums = roll_vector([low + high for low, high in zip(*moments, strict=True)], along_z, along_y)
    for moment in sums:
        yield upcast(moment) * (-0.125 * planes.scale)


def _integrate_strip(
    vertices: list[Point], low: Scalar, high: Scalar, is_unbounded: Scalar
) -> tuple[Scalar, Scalar, Scalar]:
    """Integrate 1, s and t over the part of a polygon with s from `low` to `high`."""
    low, high = where(is_unbounded, -_MAX_RADIUS, low), where(is_unbounded, _MAX_RADIUS, high)
    areas, s_moments, t_moments = [], [], []
    for (s0, t0), (s1, t1) in pairwise([vertices[-1], *vertices]):
        start, end = clamp(s0, low, high), clamp(s1, low, high)
        before, after = abs(s0 - start), abs(s1 - end)
        rate = divide(t1 - t0, (before + after) + (abs(start - end) + EPSILON * EPSILON))
        t0, t1, width = t0 + before * rate, t1 - after * rate, start - end
        areas.append(width * (t0 + t1))
        s_moments.append(areas[-1] * (start + end) + width * (t0 * start + t1 * end))
        t_moments.append(areas[-1] * (t0 + t1) - width * (t0 * t1))
    return 0.5 * total(areas), (1 / 6) * total(s_moments), (1 / 6) * total(t_moments)
