"""Traced 3-D vectors, and rotations as three orthonormal axes."""

from collections.abc import Sequence
from functools import reduce

from ioukit._graph.scalar import (
    ONE,
    ZERO,
    Scalar,
    Value,
    divide,
    maximum,
    ratio,
    sqrt,
    stop_gradient,
    total,
    upcast,
    where,
)

type Vector = Sequence[Scalar]
type Axes = Sequence[Vector]
"""A right-handed frame: the columns of a rotation matrix, in float64."""

IDENTITY: Axes = [[upcast(ONE if i == j else ZERO) for i in range(3)] for j in range(3)]
_MIN_SINE_SQUARED = 1e-12
"""Two directions at a smaller angle count as parallel."""


def dot(x: Vector, y: Vector) -> Scalar:
    return total(p * q for p, q in zip(x, y, strict=True))


def cross(x: Vector, y: Vector) -> Vector:
    return [x[i - 2] * y[i - 1] - x[i - 1] * y[i - 2] for i in range(3)]


def select_vector(condition: Scalar, then: Sequence[Value], otherwise: Sequence[Value]) -> Vector:
    return [where(condition, x, y) for x, y in zip(then, otherwise, strict=True)]


def roll_vector(x: Vector, by_one: Scalar, by_two: Scalar) -> Vector:
    """Return the cyclic permutation of x that starts at x[1] or x[2] if a condition holds."""
    return [where(by_one, x[i - 2], where(by_two, x[i - 1], x[i])) for i in range(3)]


def rescale_vector(x: Vector) -> Vector:
    """Divide by the largest magnitude, so that squares neither overflow nor underflow."""
    largest = stop_gradient(reduce(maximum, [abs(upcast(item)) for item in x]))
    return [ratio(item, largest) for item in x]


def normalize_vector(x: Vector) -> Vector:
    """Return the unit vector along x, or the first coordinate axis if x is 0."""
    x = rescale_vector(x)
    x = [where(dot(x, x) == 0, 1, x[0]), *x[1:]]
    scale = divide(1, sqrt(dot(x, x)))
    return [item * scale for item in x]


def orthonormalize_axes(first: Vector, second: Vector) -> Axes:
    """Gram-Schmidt. If `second` is 0 or along `first`, a perpendicular direction replaces it."""
    x_axis = x, y, z = normalize_vector(first)
    normal = cross(x_axis, rescale_vector(second))
    fallback = select_vector(abs(y) < 0.5, [-z, 0, x], [0, z, -y])
    normal = select_vector(dot(normal, normal) < _MIN_SINE_SQUARED, fallback, normal)
    y_axis = normalize_vector(cross(normal, x_axis))
    return [x_axis, y_axis, cross(x_axis, y_axis)]


def convert_quaternion_to_axes(quaternion: Vector) -> Axes:
    """The quaternion is (w, x, y, z), of any norm. 0 is the identity."""
    w, x, y, z = quaternion = list(map(upcast, quaternion))
    scale = ratio(2, dot(quaternion, quaternion))
    return [
        [1 - scale * (y * y + z * z), scale * (x * y + w * z), scale * (x * z - w * y)],
        [scale * (x * y - w * z), 1 - scale * (x * x + z * z), scale * (y * z + w * x)],
        [scale * (x * z + w * y), scale * (y * z - w * x), 1 - scale * (x * x + y * y)],
    ]


def convert_axes_to_quaternion(axes: Axes) -> Vector:
    """Return the unit (w, x, y, z) with w >= 0, by Shepperd's method."""
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = axes
    # The rows of 4 q qᵀ. The one with the largest diagonal entry is the best conditioned.
    rows = [
        [1 + xx + yy + zz, yz - zy, zx - xz, xy - yx],
        [yz - zy, 1 + xx - yy - zz, xy + yx, zx + xz],
        [zx - xz, xy + yx, 1 - xx + yy - zz, yz + zy],
        [xy - yx, zx + xz, yz + zy, 1 - xx - yy + zz],
    ]
    best: Vector = rows[0]
    largest = best[0]
    for i, row in enumerate(rows[1:], 1):
        best, largest = select_vector(row[i] > largest, row, best), maximum(row[i], largest)
    return normalize_vector(select_vector(best[0] < 0, [0 - x for x in best], best))
