"""The matrix kernel's fast path, which must give the CPU kernels' bits."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import ioukit as ik
from tests.support.box_oracle import make_random_boxes
from tests.support.dependencies import import_triton
from tests.support.triton_marks import needs_cuda, on_triton

triton = import_triton()

TINY_OVERLAP = np.float32([[-1, -1, 1e-20, 1e-20], [0, 0, 3, 3]])
"""Ordinary boxes whose intersection is subnormal."""
UNUSUAL_BOXES = {
    "empty": [0, 0, 0, 0],
    "inverted": [9, 9, 1, 1],
    "nan": [0, np.nan, 1, 1],
    "huge": [0, 0, 1e30, 1e30],
    "tiny overlap": TINY_OVERLAP[0],
}


def assert_same_bits(actual, expected):
    assert_array_equal(actual, expected)
    assert_array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[expected == 0]))


@on_triton
@pytest.mark.parametrize("name", UNUSUAL_BOXES)
@pytest.mark.parametrize("measure", [ik.giou, pytest.param(ik.ciou, marks=pytest.mark.slow)])
def test_a_pair_does_not_depend_on_its_tile(torch_backend, measure, name):
    a = np.float32([TINY_OVERLAP[1], *make_random_boxes(2, 0)])
    b = np.float32([*a, *make_random_boxes(9, 1), UNUSUAL_BOXES[name]])
    actual = torch_backend.run(measure.pairwise, a, b, "float32")
    assert_same_bits(actual, measure.pairwise(a, b))
    assert_same_bits(actual[:, :-1], torch_backend.run(measure.pairwise, a, b[:-1], "float32"))
    assert (actual.diagonal() == 1).all()


@pytest.mark.parametrize("torch_backend", ["real tiles"], indirect=True)
def test_unchecked_division_is_used_only_within_its_range(torch_backend, monkeypatch):
    from ioukit._backends.torch.triton import primitives

    measure = ik.measure(lambda a, b: ik.iou(a, b))  # so that no other test gets its kernel
    monkeypatch.setattr(primitives, "divide_unchecked", lambda x, y: x * 0 + 7)
    a, b = TINY_OVERLAP[1:], np.float32([[1, 1, 2, 2], [5, 5, 6, 6]])
    assert (torch_backend.run(measure.pairwise, a, b, "float32") == 7).all()
    for box in UNUSUAL_BOXES.values():
        unusual = np.float32([*b, box])
        for x, y in (a, unusual), (np.float32([box]), np.float32([*a, *b])):
            actual = torch_backend.run(measure.pairwise, x, y, "float32")
            assert_same_bits(actual, ik.iou.pairwise(x, y))


@on_triton
@pytest.mark.parametrize("column_count", [260, 259])
def test_blocks_of_several_rows_in_a_batch(torch_backend, column_count, force_path):
    force_path(small_blocks=True)
    a, b = (make_random_boxes((2, n), n).astype("f4") for n in (5, column_count))
    a[1, 4] = 0
    assert_same_bits(torch_backend.run(ik.iou.pairwise, a, b, "float32"), ik.iou.pairwise(a, b))


@pytest.mark.cuda
@needs_cuda
@pytest.mark.parametrize("measure", [ik.iou, ik.giou, ik.ciou])
@pytest.mark.parametrize(
    ("fmt", "column_count"), [("xyxy", 4000), ("xyxy", 3999), ("cxcywh", 4000)]
)
def test_large_matrices_match_the_cpu_at_every_scale(measure, fmt, column_count):
    boxes = ik.convert(make_random_boxes(6000, 0), "xyxy", fmt)
    for scale in 1e-12, 1e-7, 1e-3, 1, 1e5:
        a = (boxes * scale).astype("f4")
        tensor = torch.tensor(a, device="cuda")
        actual = measure.pairwise(tensor, tensor[:column_count], fmt=fmt).cpu().numpy()
        assert np.array_equal(actual, measure.pairwise(a, a[:column_count], fmt=fmt))


@pytest.mark.slow
def test_instructions_are_counted_without_a_device(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    command = [sys.executable, "-m", "benchmarks.gpu_instructions"]
    table = subprocess.check_output(command, cwd=Path(__file__).parents[3], text=True)
    rows = [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]
    assert [row[0] for row in rows] == ["iou", "giou", "ciou"]
    for _, fast, _, full, store in rows:
        assert float(fast) < float(full)
        assert store == "STG.E.128"
