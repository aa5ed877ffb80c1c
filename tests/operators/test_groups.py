"""`groups` as strings, and in `.pairs`."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

import ioukit as ik

RNG = np.random.default_rng(0)
STARTS = RNG.uniform(0, 20, (60, 2))
BOXES, SCORES = np.c_[STARTS, STARTS + RNG.uniform(5, 15, (60, 2))], RNG.uniform(size=60)
NAMES = np.array(["ant", "bee", "zèbre"])
CODES = np.r_[RNG.integers(1, 3, 30), RNG.integers(0, 3, 30)]  # each half has other names
CONTAINERS = [list, np.array, lambda x: np.array(x, object), pd.Series, pd.Categorical, pl.Series]


def assert_equal(actual, expected):
    for x, y in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(x, y)


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
@pytest.mark.parametrize("container", CONTAINERS)
def test_strings_equal_numbers(convert, container):
    boxes, scores, codes = map(convert, (BOXES, SCORES, CODES))
    names = NAMES[CODES].tolist()
    for operation in ik.nms, ik.soft_nms, ik.cluster_nms, ik.merge_boxes:
        actual = operation(boxes, scores, groups=container(names))
        assert_equal(actual, operation(boxes, scores, groups=codes))
    boxes, scores, codes, names = ([x[:30], x[30:]] for x in (boxes, scores, codes, names))
    names = list(map(container, names))
    for operation in ik.match_boxes, ik.iou.pairs:
        assert_equal(operation(*boxes, groups=names), operation(*boxes, groups=codes))
    *expected, labels = ik.fuse_boxes(boxes, scores, groups=codes)
    assert_equal(ik.fuse_boxes(boxes, scores, groups=names), [*expected, NAMES[labels]])


@pytest.mark.parametrize("measure", [ik.iou, ik.giou])
@pytest.mark.parametrize("above", [0.1, -0.3])
def test_pairs_equal_the_masked_matrix(measure, above):
    matrix = measure.pairwise(BOXES[:30], BOXES[30:])
    rows, columns = np.nonzero((matrix > above) & (CODES[:30, None] == CODES[30:]))
    actual = measure.pairs(BOXES[:30], BOXES[30:], above, groups=(CODES[:30], CODES[30:]))
    assert len(rows) > 20
    assert_equal(actual, [rows, columns, matrix[rows, columns]])


def test_pairs_of_masks_and_of_nothing():
    masks = np.ones((2, 3, 3), bool)
    actual = ik.iou.pairs(masks, masks, groups=(["a", "b"], ["b", "c"]), fmt="mask")
    assert_equal(actual, [[1], [0], [1]])
    assert_equal(ik.iou.pairs(BOXES[:1], [], groups=(["a"], [])), [[]] * 3)
    assert len(ik.nms([], [], groups=pd.Series([], dtype=str))) == 0


def test_invalid_labels_are_named():
    with pytest.raises(TypeError, match=r"got None at groups\[1\]"):
        ik.nms(BOXES[:2], SCORES[:2], groups=["a", None])
    with pytest.raises(TypeError, match=r"got 1 at groups\[1\]\[0\]"):
        ik.iou.pairs(BOXES[:1], BOXES[:1], groups=(["1"], [1]))
    with pytest.raises(ValueError, match=r"groups\[0\] must have shape \(2,\)"):
        ik.iou.pairs(BOXES[:2], BOXES[:1], groups=(["a"], ["a"]))
