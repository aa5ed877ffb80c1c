"""The DIoU paper's simulation (arXiv:1911.08287): anchors regress onto targets of area 1."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ioukit._backends import numpy as numpy_backend
from ioukit._geometry.formats import get_format
from ioukit._utils.switch import choose_size
from ioukit._utils.typing import Array
from ioukit._utils.validation import validate_integer
from ioukit.experiments._comparison import validate_single_shape
from ioukit.experiments._descent import Rule, get_descent_step, get_learning_rates
from ioukit.experiments._losses import LossLike, get_loss

__all__ = ["STARTS", "Rule", "Simulation", "run", "simulate", "trajectory"]

DEFAULT_POINT_COUNT, MAX_POINT_COUNT = 5000, 1_000_000
DEFAULT_STEP_COUNT, MAX_STEP_COUNT = 200, 100_000
DEFAULT_TRAJECTORY_STEP_COUNT = 400

CENTRE = 10.0
RADIUS = 3.0
_ASPECT_RATIOS = (1 / 4, 1 / 3, 1 / 2, 1, 2, 3, 4)
_AREAS = (0.5, 0.67, 0.75, 1, 1.33, 1.5, 2)
CASES_PER_POINT = len(_AREAS) * len(_ASPECT_RATIOS) ** 2

_POINTS_PER_BATCH = 5000
"""Bounds memory, and keeps a batch's boxes in the CPU cache between steps."""

TARGET = (0, 0, 1, 1)
STARTS = {"diagonal": (3, 4, 1.2, 0.8), "horizontal": (-3, 0, 2, 2), "vertical": (0, 3, 2, 1)}
"""Initial `cxcywh` boxes, estimated from the paper's figures, which give no coordinates."""


class Simulation(NamedTuple):
    """The result of `run`. An error is the L1 distance to the target in (cx, cy, w, h)."""

    totals: Array
    """(steps,): the error after each step, summed over all cases."""
    centres: Array
    """(points, 2): the anchors' initial centres."""
    final: Array
    """(points,): the error after the last step, summed over each centre's cases."""


def run(
    loss: LossLike,
    points: int = DEFAULT_POINT_COUNT,
    progress: Callable[[float], None] = lambda fraction: None,
    *,
    steps: int = DEFAULT_STEP_COUNT,
    seed: int | None = None,
    rule: Rule = "gradient",
) -> Simulation:
    """Regress 49 anchors from each of `points` centres onto each of 7 targets.

    Each step is `box -= learning_rate * (2 - IoU) * gradient`.

    Args:
        loss: A measure, its name, "l1" or "l2".
        points: The number of initial centres, up to 1,000,000.
        progress: Called with the fraction of the work done since its last call.
        steps: The number of descent steps, up to 100,000.
        seed: Samples the centres at random. Without it, they lie on a sunflower spiral.
        rule: "authors" replaces the gradient with the update of the paper's program.

    Returns:
        The total error after each step, and the final error for each centre.

    Examples:
        >>> result = run("diou", points=10, steps=50, rule="authors")
        >>> result.totals.shape, result.centres.shape, result.final.shape
        ((50,), (10, 2), (10,))
    """
    step = get_descent_step(loss, rule)
    validate_settings(points, steps, seed)
    error_program = get_loss("l1").value_program
    learning_rates, centres = get_learning_rates(steps), _make_centres(points, seed)
    sizes = np.array([_get_size(area, ratio) for area in _AREAS for ratio in _ASPECT_RATIOS])
    totals, final = np.zeros(steps), np.zeros(points)
    batch_size = choose_size(_POINTS_PER_BATCH, small=3)
    for start in range(0, points, batch_size):
        batch = slice(start, start + batch_size)
        point_count = len(centres[batch])
        anchors = np.hstack(
            [np.repeat(centres[batch], len(sizes), axis=0), np.tile(sizes, (point_count, 1))]
        )
        for aspect_ratio in _ASPECT_RATIOS:
            boxes, target = anchors, np.array([CENTRE, CENTRE, *_get_size(1, aspect_ratio)])
            for index, learning_rate in enumerate(learning_rates):
                boxes = step(boxes, target, learning_rate)
                totals[index] += numpy_backend.compute_sum(
                    error_program, (boxes, target), (), (len(boxes),), 1
                )
            final[batch] += abs(boxes - target).reshape(point_count, -1).sum(axis=1)
            progress(point_count / points / len(_ASPECT_RATIOS))
    return Simulation(totals, centres, final)


def simulate(
    measure: LossLike,
    points: int = DEFAULT_POINT_COUNT,
    progress: Callable[[float], None] = lambda fraction: None,
    *,
    steps: int = DEFAULT_STEP_COUNT,
    seed: int | None = None,
    rule: Rule = "gradient",
) -> Array:
    """Run the simulation, and return only its `totals`. The other arguments are those of `run`.

    Args:
        measure: A measure, its name, "l1" or "l2".

    Returns:
        (steps,): the error after each step, summed over all cases.

    Examples:
        >>> errors = simulate("diou", points=10)
        >>> errors.shape, bool(errors[-1] < errors[0] / 10)
        ((200,), True)
    """
    return run(measure, points, progress, steps=steps, seed=seed, rule=rule).totals


def trajectory(
    loss: LossLike,
    start: ArrayLike,
    target: ArrayLike = TARGET,
    *,
    steps: int = DEFAULT_TRAJECTORY_STEP_COUNT,
    rule: Rule = "gradient",
) -> Array:
    """Regress one box onto a target, with the simulation's step.

    Args:
        loss: A measure, its name, "l1" or "l2".
        start: (4,): the initial box, as `cxcywh`.
        target: (4,): the target, as `cxcywh`.
        steps: The number of descent steps, up to 100,000.
        rule: As for `run`.

    Returns:
        (steps + 1, 4): the box initially and after each step.

    Examples:
        >>> trajectory("ciou", STARTS["vertical"])[[0, -1]].round(1) + 0
        array([[0., 3., 2., 1.],
               [0., 0., 1., 1.]])
    """
    step = get_descent_step(loss, rule)
    validate_integer(steps, "steps", minimum=1, maximum=MAX_STEP_COUNT)
    shape_format = get_format("cxcywh")
    boxes = [validate_single_shape(start, "start", shape_format)]
    target_box = validate_single_shape(target, "target", shape_format)
    for learning_rate in get_learning_rates(steps):
        boxes.append(step(boxes[-1], target_box, learning_rate))
    return np.array(boxes)


def validate_settings(points: int, steps: int, seed: int | None) -> None:
    validate_integer(points, "points", minimum=1, maximum=MAX_POINT_COUNT)
    validate_integer(steps, "steps", minimum=1, maximum=MAX_STEP_COUNT)
    if seed is not None:
        validate_integer(seed, "seed", minimum=0)


def _get_size(area: float, aspect_ratio: float) -> tuple[float, float]:
    return math.sqrt(area * aspect_ratio), math.sqrt(area / aspect_ratio)


def _make_centres(count: int, seed: int | None) -> Array:
    """Points distributed uniformly over the disc: at random, or on a sunflower spiral."""
    if seed is None:
        index = np.arange(count)
        area_fraction, angle = (index + 0.5) / count, index * math.pi * (3 - math.sqrt(5))
    else:
        area_fraction, angle = np.random.default_rng(seed).uniform(0, [1, math.tau], (count, 2)).T
    radius = RADIUS * np.sqrt(area_fraction)
    return np.column_stack([CENTRE + radius * np.cos(angle), CENTRE + radius * np.sin(angle)])
