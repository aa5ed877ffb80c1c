"""Two rotated rectangles, by formulas that are continuous and never sort or match vertices.

The frame is the smaller rectangle's, so that rounding errors are small relative to its area.
"""

from itertools import product
from typing import NamedTuple

from ioukit._graph.operations import Op
from ioukit._graph.scalar import (
    Scalar,
    apply,
    clamp,
    custom_gradient,
    downcast,
    is_zero,
    logical_any,
    maximum,
    sign,
    stop_gradient,
    total,
    where,
)

Range = tuple[Scalar, Scalar]


class Pair(NamedTuple):
    """The small rectangle has axes x and y; the large one has the rotated axes u and v."""

    half_x: Scalar
    half_y: Scalar
    half_u: Scalar
    half_v: Scalar
    angle: Scalar
    """0, with the gradient of the angle between the rectangles."""
    cos: Scalar
    sin: Scalar
    # The large one's centre along each of the four axes, in float64.
    x: Scalar
    y: Scalar
    u: Scalar
    v: Scalar


def get_absolute_cos_sin(cos: Scalar, sin: Scalar) -> tuple[Scalar, Scalar]:
    """Return |cos| and |sin|. They are exact for parallel sides, as equal rectangles require."""
    return where(sin == 0, 1, abs(cos)), where(cos == 0, 1, abs(sin))


def compute_hull_excess(pair: Pair) -> Scalar:
    """Return the convex hull's area minus the large rectangle's.

    Each of the eight edges adds a triangle. The edge is its base, and its height is how much
    further the small rectangle extends than the large one along the edge's normal.
    """
    half_x, half_y, half_u, half_v = pair[:4]
    cos, sin = get_absolute_cos_sin(pair.cos, pair.sin)

    def sum_heights(excess: Scalar, offset: Scalar) -> Scalar:
        return maximum(excess + downcast(offset), 0) + maximum(excess - downcast(offset), 0)

    return (
        half_y * sum_heights(half_x - (half_u * cos + half_v * sin), pair.x)
        + half_x * sum_heights(half_y - (half_u * sin + half_v * cos), pair.y)
        + half_v * sum_heights((half_x * cos + half_y * sin) - half_u, pair.u)
        + half_u * sum_heights((half_x * sin + half_y * cos) - half_v, pair.v)
    )


def compute_diameter_squared(pair: Pair) -> Scalar:
    """Return the largest squared distance between two corners, of one rectangle or both."""
    half_x, half_y, half_u, half_v, _, cos, sin = pair[:7]

    def get_squared_norm(x: Scalar, y: Scalar) -> Scalar:
        return x * x + y * y

    distances = [
        get_squared_norm(
            abs(downcast(pair.u) + (x * cos + y * sin)) + half_u,
            abs(downcast(pair.v) + (y * cos - x * sin)) + half_v,
        )
        for x, y in product((half_x, -half_x), (half_y, -half_y))
    ]
    between = maximum(maximum(distances[0], distances[3]), maximum(distances[1], distances[2]))
    return maximum(
        between, 4 * maximum(get_squared_norm(half_x, half_y), get_squared_norm(half_u, half_v))
    )


def compute_intersection_area(pair: Pair, max_area: Scalar) -> Scalar:
    """Return the intersection's area. `max_area` is the area of the small rectangle."""
    canonical = _CanonicalPair(pair)
    area = where(canonical.is_separated(), 0, clamp(canonical.integrate_area(), 0, max_area))
    return stop_gradient(area) + canonical.attach_gradient()


class _CanonicalPair:
    """A pair reflected so that its angle is in [0, π/4], which fixes each edge's direction."""

    def __init__(self, pair: Pair) -> None:
        cos, sin = (where(x < 0, -x, x) for x in (pair.cos, pair.sin))
        is_steep = sin > cos
        reflection = where(
            (pair.cos < 0) & ~(pair.sin < 0) | (pair.sin < 0) & ~(pair.cos < 0), -1, 1
        )
        reflection = where(is_steep, -reflection, reflection)
        cos, sin = where(is_steep, sin, cos), where(is_steep, cos, sin)
        self.angle = reflection * pair.angle
        self.is_parallel = is_zero(sin * sin)
        self.cos, self.sin = where(self.is_parallel, 1, cos), where(self.is_parallel, 0, sin)
        self.sec = apply(Op.DIV, 1, self.cos)
        self.csc = where(self.is_parallel, 0, apply(Op.DIV, 1, where(self.is_parallel, 1, sin)))
        self.half_x = where(is_steep, pair.half_y, pair.half_x)
        self.half_y = where(is_steep, pair.half_x, pair.half_y)
        # Downcast last, so that a huge rectangle's edge is accurate at the scale of a tiny one.
        self.u = downcast(pair.u - pair.half_u), downcast(pair.u + pair.half_u)
        low, high = downcast(pair.v - pair.half_v), downcast(pair.v + pair.half_v)
        self.v = where(reflection < 0, -high, low), where(reflection < 0, -low, high)

    def _get_corner_y(self, i: int, j: int) -> Scalar:
        return self.u[i] * self.sin + self.v[j] * self.cos

    def is_separated(self) -> Scalar:
        """The separating axis test. The integral alone would give rounding errors for 0."""
        (u0, u1), (v0, v1), cos, sin = self.u, self.v, self.cos, self.sin
        ranges = [
            (u0, u1, self.half_x * cos + self.half_y * sin),
            (v0, v1, self.half_x * sin + self.half_y * cos),
            (u0 * cos - v1 * sin, u1 * cos - v0 * sin, self.half_x),
            (self._get_corner_y(0, 0), self._get_corner_y(1, 1), self.half_y),
        ]
        return logical_any((low >= half) | (high <= -half) for low, high, half in ranges)

    def integrate_area(self) -> Scalar:
        """Integrate clamp(x) d clamp(y) around the large rectangle, by Green's theorem."""
        half_x, half_y, cos, sin = self.half_x, self.half_y, self.cos, self.sin

        def clamp_y(i: int, j: int) -> Scalar:
            return clamp(self._get_corner_y(i, j), -half_y, half_y)

        def integrate_edge(
            line: Scalar, normal: Range, inverse: Range, bottom: Scalar, top: Scalar
        ) -> Scalar:
            # clamp(x) is a ramp, whose integral equals that of a step at the ramp's midpoint.
            x0, x1 = ((line - normal[1] * end) * inverse[0] for end in (bottom, top))
            margin = normal[0] * half_x
            y0, y1 = (clamp(x * inverse[1], bottom, top) for x in (line - margin, line + margin))
            step = 0.5 * (y0 + y1)
            below, above = clamp(x0, -half_x, half_x), clamp(x1, -half_x, half_x)
            return below * (step - bottom) + above * (top - step)

        along_v = [
            integrate_edge(
                self.u[i], (cos, sin), (self.sec, self.csc), clamp_y(i, 0), clamp_y(i, 1)
            )
            for i in (0, 1)
        ]
        along_u = [
            integrate_edge(
                self.v[j], (-sin, cos), (-self.csc, self.sec), clamp_y(0, j), clamp_y(1, j)
            )
            for j in (0, 1)
        ]
        return (along_v[1] - along_v[0]) + (along_u[0] - along_u[1])

    def attach_gradient(self) -> Scalar:
        """Return 0, with the gradient: each edge's outward displacement inside the other box."""
        cos, sin, u, v = self.cos, self.sin, self.u, self.v
        x, y = (-self.half_x, self.half_x), (-self.half_y, self.half_y)

        def subtract_offset(bounds: Range, offset: Scalar) -> Range:
            return bounds[0] - offset, bounds[1] - offset

        def negate_range(bounds: Range) -> Range:
            return -bounds[1], -bounds[0]

        gradients, moments = [], []
        for i in 0, 1:
            on_u, _ = self._clip_edge(
                v, subtract_offset(y, u[i] * sin), negate_range(subtract_offset(x, u[i] * cos))
            )
            on_v, _ = self._clip_edge(
                u, subtract_offset(x, -(v[i] * sin)), subtract_offset(y, v[i] * cos)
            )
            on_x, mid_y = self._clip_edge(
                y, subtract_offset(v, -(x[i] * sin)), subtract_offset(u, x[i] * cos)
            )
            on_y, mid_x = self._clip_edge(
                x, subtract_offset(u, y[i] * sin), negate_range(subtract_offset(v, y[i] * cos))
            )
            edges = (u[i], on_u), (v[i], on_v), (x[i], on_x), (y[i], on_y)
            gradients += [custom_gradient(line, length if i else -length) for line, length in edges]
            moments.append(on_x * mid_y - on_y * mid_x)
        return total(gradients) + custom_gradient(self.angle, moments[1] - moments[0])

    def _clip_edge(self, edge: Range, by_cos: Range, by_sin: Range) -> tuple[Scalar, Scalar]:
        """Return length and midpoint of {t in `edge`: t cos in `by_cos`, t sin in `by_sin`}."""
        start, end = (clamp(bound * self.sec, *edge) for bound in by_cos)
        start, end = (
            where(self.is_parallel, unclipped, clamp(bound * self.csc, start, end))
            for unclipped, bound in zip((start, end), by_sin, strict=True)
        )
        # An edge that lies on one of the other's counts half, like any tie.
        tie_weight = where(self.is_parallel, 0.5 * (sign(by_sin[1]) - sign(by_sin[0])), 1)
        return tie_weight * (end - start), 0.5 * (start + end)
