"""The box regression simulation."""

from functools import partial

import numpy as np
import pytest

import ioukit as ik
from ioukit.experiments import regression
from tests.support.simulation_totals import TRUE_GRADIENT_TOTALS
from tests.support.slow_parameters import mark_slow_except


@pytest.mark.parametrize("name", mark_slow_except(TRUE_GRADIENT_TOTALS, "ciou"))
def test_true_gradient_totals_match_reference(name):
    errors = regression.simulate(name, points=500) * 10 / 1e6
    assert errors[[49, 199]] == pytest.approx(TRUE_GRADIENT_TOTALS[name], abs=0.001)


# Millions at steps 50 and 200: read from the paper's plot, and from an independent program.
PUBLISHED_TOTALS = {"iou": (6.03, 5.91), "giou": (3.34, 1.51), "diou": (0.53, 0), "ciou": (0.43, 0)}
AUTHORS_RULE_TOTALS = {
    "iou": (6.002, 5.884),
    "giou": (3.336, 1.507),
    "diou": (0.528, 0.004),
    "ciou": (0.430, 0.004),
}


@pytest.mark.parametrize("name", mark_slow_except(PUBLISHED_TOTALS, "giou"))
def test_authors_rule_totals_match_the_paper(name):
    errors = regression.simulate(name, points=500, rule="authors")[[49, 199]] * 10 / 1e6
    assert errors == pytest.approx(PUBLISHED_TOTALS[name], abs=0.1)
    assert errors == pytest.approx(AUTHORS_RULE_TOTALS[name], abs=0.002)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("giou", (-0.151947, -0.164366, 0.189934, 0.391190)),
        ("ciou", (-0.412016, -0.371448, 0.090170, 0.136308)),
    ],
)
def test_one_step_of_the_authors_rule(name, expected):
    path = regression.trajectory(name, (12, 11.6, 2.2, 1), (10, 10, 1, 1), steps=1, rule="authors")
    assert (path[1] - path[0]) / (0.1 * 2) == pytest.approx(expected, abs=1e-6)


GRADIENTS = {
    "l1": lambda box, target: np.sign(box - target),
    "l2": lambda box, target: 2 * (box - target),
    ik.ciou.using(gate=0.5): partial(ik.ciou.using(gate=0.5).gradient, fmt="cxcywh"),
}


@pytest.mark.parametrize("loss", GRADIENTS, ids=str)
def test_steps_follow_the_gradient_with_step_decay(loss):
    boxes, target = [np.array([0.7, 0.4, 2, 0.6])], np.array([0.0, 0, 1, 1])
    for learning_rate in [0.1] * 8 + [0.01, 0.001]:
        step_size = learning_rate * (2 - ik.iou(boxes[-1], target, fmt="cxcywh"))
        boxes.append(boxes[-1] - step_size * GRADIENTS[loss](boxes[-1], target))
    np.testing.assert_allclose(regression.trajectory(loss, boxes[0], steps=10), boxes, atol=1e-12)


def test_final_error_depends_on_start_as_in_the_paper():
    iou, giou, diou = (regression.run(n, 200, rule="authors") for n in ("iou", "giou", "diou"))
    x, y = abs(iou.centres - 10).T
    radius, slope = np.hypot(x, y), np.minimum(x, y) / np.maximum(x, y)
    is_far = radius > 2.5
    assert iou.final[radius < 0.5].max() < iou.final[is_far].min() / 100
    assert giou.final[is_far & (slope < 0.2)].min() > 5 * giou.final[is_far & (slope > 0.8)].mean()
    assert diou.final.max() / regression.CASES_PER_POINT < 0.01
    assert giou.final.sum() == pytest.approx(giou.totals[-1])


def test_authors_rule_enlarges_giou_boxes_but_not_diou_boxes():
    start = regression.STARTS["diagonal"]
    giou, diou = (regression.trajectory(n, start, rule="authors") for n in ("giou", "diou"))
    assert giou[:, 2:].prod(axis=1).max() > 4 * diou[:, 2:].prod(axis=1).max()
    assert abs(diou[120] - regression.TARGET).sum() < 0.3 < abs(giou[400] - regression.TARGET).sum()


def test_seeded_centres_are_uniform_and_reproducible():
    first, repeated, other = (regression.run("l2", 2000, steps=1, seed=s) for s in (0, 0, 1))
    assert np.array_equal(first.totals, repeated.totals)
    assert first.totals != other.totals
    offsets = first.centres - 10
    assert np.hypot(*offsets.T).max() <= 3
    assert (np.hypot(*offsets.T) < 1.5).mean() == pytest.approx(0.25, abs=0.03)
    assert offsets.mean(axis=0) == pytest.approx([0, 0], abs=0.1)


def test_batch_size_does_not_change_the_result(force_path):
    unbatched, fractions = regression.run("giou", 7, steps=5), []
    force_path(small_blocks=True)
    for actual, expected in zip(
        regression.run("giou", 7, fractions.append, steps=5), unbatched, strict=True
    ):
        np.testing.assert_allclose(actual, expected)
    assert sum(fractions) == pytest.approx(1)
