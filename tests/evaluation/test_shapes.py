"""Validation of shapes in formats with their own field order."""

import pytest

import ioukit as ik


def test_kitti_sizes_are_the_first_three_fields():
    def evaluate(box):
        records = [{"boxes": [box], "labels": [0], "scores": [1]}]
        return ik.evaluate(records, records, fmt="kitti").summary["AP"]

    assert evaluate([1.5, 2, 4, -7, -1.75, -30, 0.5]) == pytest.approx(1)
    with pytest.raises(ValueError, match="negative size"):
        evaluate([1.5, -2, 4, 7, 1.75, 30, 0.5])
