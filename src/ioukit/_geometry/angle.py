"""Angles in radians or degrees, measured from +x toward +y."""

import math
from typing import NamedTuple

import numpy as np

from ioukit._graph.approximations import SMALL_ANGLE
from ioukit._graph.operations import Op
from ioukit._graph.scalar import Scalar, apply, constant, custom_gradient, upcast, where

RADIANS, DEGREES = math.pi, 180.0
"""Each unit is identified by the value of a straight angle in it."""


def _split_right_angle() -> tuple[float, float, float]:
    """Split π/2 for Cody-Waite reduction: integer multiples of the first two parts are exact."""
    high = float(np.float32(math.pi / 2))
    middle = float(np.float32(math.pi / 2 - high))
    return high, middle, (math.pi / 2 - high - middle) + math.cos(math.pi / 2)


_RIGHT_ANGLE_PARTS = {RADIANS: _split_right_angle(), DEGREES: (90.0,)}


class Angle(NamedTuple):
    value: Scalar
    unit: float

    def convert_to(self, unit: float) -> Scalar:
        return self.value if unit == self.unit else upcast(self.value) * (unit / self.unit)

    def attach_gradient(self) -> Scalar:
        """Return 0, with the gradient of the angle in radians."""
        return custom_gradient(self.value, constant(RADIANS / self.unit))

    def compute_cos_sin(self) -> tuple[Scalar, Scalar]:
        """Return the cosine and sine in float64. Range reduction makes right angles exact."""
        remainder = upcast(self.value)
        right_angle_count = apply(Op.ROUND, remainder * (2 / self.unit))
        for part in _RIGHT_ANGLE_PARTS[self.unit]:
            remainder = remainder - right_angle_count * part
        remainder = remainder * (RADIANS / self.unit)
        # The remainder is larger only if the angle is too large to have any precision left.
        remainder = where(abs(remainder) < SMALL_ANGLE, remainder, 0)
        cos, sin = apply(Op.SMALL_COS, remainder), apply(Op.SMALL_SIN, remainder)
        quadrant = right_angle_count - 4 * apply(Op.ROUND, 0.25 * right_angle_count)  # from -2 to 2
        is_odd, even_sign = abs(quadrant) == 1, 1 - abs(quadrant)
        return (
            where(is_odd, -quadrant * sin, even_sign * cos),
            where(is_odd, quadrant * cos, even_sign * sin),
        )
