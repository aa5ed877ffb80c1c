"""The common misstatements that docs/choosing-a-loss.md lists, in its order."""

import math
import re
from pathlib import Path

import numpy as np
import pytest

import ioukit as ik
from ioukit.experiments._samples import make_random_pairs

BOXES, TARGETS = (ik.convert(x, "cxcywh", "xyxy") for x in make_random_pairs(2000))
DISJOINT = ik.iou(BOXES, TARGETS) == 0


def test_clamping_giou_removes_the_gradient_of_disjoint_pairs():
    boxes, targets = BOXES[DISJOINT], TARGETS[DISJOINT]
    assert len(boxes) > 100
    # Below the clamp, and still below it after any small move, so the clamped value is flat.
    for perturbation in 1e-6 * np.vstack([np.eye(4), -np.eye(4)]):
        assert (np.maximum(ik.giou(boxes + perturbation, targets), 1e-7) == 1e-7).all()
    assert ik.giou.gradient(boxes, targets).any(axis=1).all()


def test_the_giou_penalty_is_divided_by_the_enclosure():
    # Areas 2 and 12, in an enclosure of 36.
    assert ik.giou([0, 0, 2, 1], [3, 2, 6, 6]) == pytest.approx(-(36 - 14) / 36)


@pytest.mark.parametrize("measure", [ik.giou, ik.diou], ids=str)
def test_far_apart_the_losses_tend_to_two(measure):
    losses = [measure.loss([0, 0, 1, 1], [d, d, d + 1, d + 1]) for d in (2, 10, 1e3, 1e7)]
    assert losses == sorted(losses)
    assert losses[-1] == pytest.approx(2, abs=1e-6)


@pytest.mark.parametrize("mode", ["square", "log"])
def test_log_and_square_need_a_signed_measure_rescaled(mode):
    boxes, target = [[d, d, d + 1, d + 1] for d in (0, 0.5, 2, 100)], [[0, 0, 1, 1]]
    values = ik.giou(boxes, target)
    assert values[-1] < 0  # so it has no logarithm
    assert 1 - values[-1] ** 2 < 0.001  # nearly as good as a perfect box
    assert (np.diff(ik.giou.loss(boxes, target, mode=mode, reduction="none")) > 0).all()


def test_ciou_needs_no_epsilon_on_identical_boxes():
    boxes = BOXES.astype(np.float32)
    assert (ik.iou(boxes, boxes) == 1).all()  # and v is 0, so alpha is 0 / 0
    assert (ik.ciou(boxes, boxes) == 1).all()
    assert not ik.ciou.gradient(boxes, boxes).any()


def test_ciou_has_no_giou_term():
    angles = [np.arctan((x[:, 2] - x[:, 0]) / (x[:, 3] - x[:, 1])) for x in (BOXES, TARGETS)]
    v = 4 / math.pi**2 * (angles[0] - angles[1]) ** 2
    aspect_term = v * v / (1 - ik.iou(BOXES, TARGETS) + v)
    expected = ik.diou(BOXES, TARGETS) - aspect_term
    np.testing.assert_allclose(ik.ciou(BOXES, TARGETS), expected, atol=1e-12)


def test_the_metric_is_one_minus_giou():
    boxes = np.vstack([BOXES[:150], [[0, 0, 3, 1], [0, 0, 6, 1], [3, 0, 6, 1]]])
    distance = 1 - ik.giou.pairwise(boxes, boxes)
    assert not distance.diagonal().any()  # GIoU itself is 1 there
    np.testing.assert_allclose(distance, distance.T, atol=1e-12)
    assert (distance[:, None, :] <= distance[:, :, None] + distance + 1e-12).all()


@pytest.mark.parametrize("measure", [ik.diou, ik.ciou], ids=str)
def test_diou_and_ciou_give_no_metric(measure):
    a, b, d = [0, 0, 3, 1], [0, 0, 6, 1], [3, 0, 6, 1]
    assert measure.loss(a, d) == pytest.approx(46 / 37)
    assert measure.loss(a, b) + measure.loss(b, d) == pytest.approx(1.122, abs=0.001)


def test_hull_and_box_giou_differ():
    a, b = [0, 0, 1, 1], [1, 1, 2, 2]
    assert ik.giou(a, b) == -1 / 2
    assert ik.giou(*ik.convert([a, b], "xyxy", "polygon"), fmt="polygon") == pytest.approx(-1 / 3)


def test_the_page_cites_exactly_these():
    page = (Path(__file__).parents[2] / "docs" / "choosing-a-loss.md").read_text("utf-8")
    assert re.findall(r"`(test_\w+)`", page) == [x for x in globals() if x.startswith("test_")][:-1]
