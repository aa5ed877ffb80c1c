"""The `cxcywh` boxes for the figures of the UnitBox and GIoU papers."""

import numpy as np

from ioukit._utils.names import make_choice_error
from ioukit._utils.typing import Array
from ioukit._utils.validation import validate_integer

DEFAULT_PAIR_COUNT, MAX_PAIR_COUNT = 10_000, 1_000_000
DISTANCE = 2.5

_NORM_ORDERS = {"l1": 1, "l2": 2}
_TARGET = (0, 0, 4, 2)
_DIRECTIONS = ((0, 0, 1, 0), (1, 0, 0, 1), (1, 1, 0, 0), (0, 1, 0, 0))


def make_random_pairs(count: int = DEFAULT_PAIR_COUNT, seed: int = 0) -> tuple[Array, Array]:
    """Boxes and targets, each (count, 4), from nearly equal to far apart."""
    count = validate_integer(count, "pairs", minimum=1, maximum=MAX_PAIR_COUNT)
    rng = np.random.default_rng(validate_integer(seed, "seed", minimum=0))
    sizes = np.exp(rng.normal(0, 0.5, (count, 2)))
    deviation = np.exp(rng.uniform(np.log(0.03), np.log(3), (count, 1)))
    offsets, size_noise = rng.normal(0, deviation, (2, count, 2))
    boxes = np.hstack([offsets, sizes * np.exp(np.tanh(size_noise))])
    return boxes, np.hstack([np.zeros((count, 2)), sizes])


def make_equidistant_boxes(norm: str) -> tuple[Array, Array]:
    """Four boxes at `DISTANCE` from one target in the "l1" or "l2" norm, and that target.

    >>> boxes, target = make_equidistant_boxes("l1")
    >>> abs(boxes - target).sum(axis=1)
    array([2.5, 2.5, 2.5, 2.5])
    """
    if norm not in _NORM_ORDERS:
        raise make_choice_error("norm", norm, _NORM_ORDERS)
    lengths = np.linalg.norm(_DIRECTIONS, _NORM_ORDERS[norm], axis=1, keepdims=True)
    target = np.array(_TARGET, np.float64)
    return target + DISTANCE * np.array(_DIRECTIONS) / lengths, target


def make_scaled_pairs(scales: Array) -> tuple[Array, Array]:
    """One overlapping pair, scaled so that the square target's side is each of `scales`."""
    return np.outer(scales, (0.4, 0.4, 1.2, 0.8)), np.outer(scales, (0, 0, 1, 1))
