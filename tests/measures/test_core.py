"""Values of the core measures, against reference values, exact arithmetic and torchvision."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torchvision import ops

import ioukit as ik
from tests.support import box_oracle
from tests.support.box_oracle import FORMATS, MEASURE_NAMES, make_random_boxes
from tests.support.reference_values import A, B
from tests.support.sweeps import (
    mark_slow_except,
    sweep_backends,
    sweep_kernels,
    sweep_torch_kernels,
)


@pytest.mark.parametrize(
    ("measure", "expected"),
    [
        (ik.iou, [0.636363636, 0, 0.15]),
        (ik.ios, [0.875, 0, 1]),
        (ik.iof, [0.875, 0, 0.15]),
        (ik.giou, [0.606951872, -0.611111111, 0.15]),
        (ik.diou, [0.630400334, -0.340277778, 0.138764045]),
        (ik.ciou, [0.629998496, -0.347259999, 0.133001521]),
        (ik.ciou.using(gate=0.5), [0.629998496, -0.340277778, 0.138764045]),
    ],
    ids=repr,
)
def test_reference_values(backend, measure, expected):
    assert_allclose(backend.run(measure, A, B), expected, rtol=0, atol=1e-9)


def test_gate_is_closed_at_exactly_its_value(backend):
    a, b = [0, 0, 2, 2], [0, 0, 4, 2]
    assert backend.run(ik.ciou.using(gate=0.5), a, b) == backend.run(ik.diou, a, b)
    assert backend.run(ik.ciou.using(gate=0.49), a, b) < backend.run(ik.diou, a, b)


@pytest.mark.parametrize("fmt", mark_slow_except(FORMATS, "xyxy", "cxcywh"))
@pytest.mark.parametrize("name", MEASURE_NAMES)
@sweep_kernels
def test_float64_is_exact(backend, name, fmt):
    a, b = make_random_boxes(101, 0, fmt), make_random_boxes(101, 1, fmt)
    actual = backend.run(getattr(ik, name), a, b, fmt=fmt)
    assert_allclose(actual, box_oracle.compute_values(name, a, b, fmt), rtol=0, atol=2e-15)


def make_extreme_pairs(fmt, count=500):
    """Sizes from 1e-12 to 1e12, far from the origin, and tiny boxes on the edges of huge ones."""
    rng = np.random.default_rng(2)

    def sample_log_uniform(low, high, columns=2):
        return 10 ** rng.uniform(low, high, (count, columns))

    size = np.clip(sample_log_uniform(-12, 12, 1) * sample_log_uniform(-1, 1), 1e-12, 1e12)
    centre = size * sample_log_uniform(-1, 9) * rng.choice([-1, 0, 1], (count, 2))
    case = rng.integers(0, 4, (count, 1))
    growth = np.choose(
        case,
        [
            sample_log_uniform(-0.3, 0.3),
            sample_log_uniform(-1e-6, 1e-6),
            sample_log_uniform(0, 8),
            sample_log_uniform(-1, 1),
        ],
    )
    other = np.clip(size * growth, 1e-12, 1e12)
    jitter = size * rng.uniform(-0.5, 0.5, (count, 2))
    shift = np.choose(case, [jitter, jitter * 1e-6, other / 2 + jitter, sample_log_uniform(0, 30)])

    def make_boxes(centres, sides):
        start = centres - sides / 2
        halves = {"xywh": (start, sides), "cxcywh": (centres, sides)}.get(fmt)
        box = (
            np.hstack(halves)
            if halves
            else box_oracle.encode_boxes(np.hstack([start, start + sides]), fmt)
        )
        return box.astype(np.float32)

    a, b = make_boxes(centre, size), make_boxes(centre + shift, other)
    return np.vstack([a, b]), np.vstack([b, a])


@pytest.mark.parametrize("fmt", mark_slow_except(FORMATS, "xyxy", "cxcywh"))
@sweep_backends
def test_float32_is_within_1e_6_at_any_size_and_distance(backend, fmt):
    a, b = make_extreme_pairs(fmt)
    exact = [box_oracle.compute_measures(x, y, fmt) for x, y in zip(a, b, strict=True)]
    for name in MEASURE_NAMES:
        actual = backend.run(getattr(ik, name), a, b, "float32", fmt=fmt)
        assert_allclose(actual, [x[name] for x in exact], rtol=0, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("fmt", mark_slow_except(FORMATS, "xyxy", "cxcywh"))
@sweep_torch_kernels
def test_float32_gradients_are_finite_at_any_size_and_distance(torch_backend, fmt):
    a, b = make_extreme_pairs(fmt)
    for name in MEASURE_NAMES:
        gradients = torch_backend.compute_gradients(
            getattr(ik, name).loss, a, b, "float32", fmt=fmt
        )
        assert np.isfinite(gradients).all(), name


@pytest.mark.parametrize(
    ("measure", "reference_implementation"),
    [
        (ik.iou, ops.box_iou),
        (ik.giou, ops.generalized_box_iou),
        (ik.diou, ops.distance_box_iou),
        (ik.ciou, ops.complete_box_iou),
    ],
)
@sweep_backends
def test_pairwise_matches_torchvision(backend, measure, reference_implementation):
    a, b = (
        make_random_boxes(150, 0),
        make_random_boxes(531, 1),
    )  # more than one tile in both directions
    actual = backend.run(measure.pairwise, a, b, "float32")
    assert_allclose(
        actual, reference_implementation(torch.tensor(a), torch.tensor(b)), rtol=0, atol=2e-6
    )


@pytest.mark.parametrize("fmt", mark_slow_except(FORMATS[:3], "xyxy"))
@pytest.mark.parametrize("name", MEASURE_NAMES)
def test_pairwise_equals_element_by_element(name, fmt):
    measure = getattr(ik, name)
    a, b = (x[::20] for x in make_extreme_pairs(fmt))
    expected = measure(np.repeat(a, len(b), 0), np.tile(b, (len(a), 1)), fmt=fmt)
    assert np.array_equal(measure.pairwise(a, b, fmt=fmt).ravel(), expected)


@pytest.mark.parametrize("fmt", mark_slow_except(FORMATS, "xyxy", "cxcywh"))
@sweep_backends
def test_rounding_never_breaks_a_bound(backend, fmt):
    outer = make_random_boxes(2000, 0)
    nested = [box_oracle.encode_boxes(x, fmt) for x in (outer, outer - [0, 0, 0.25, 0])]
    a, b = (np.vstack(both) for both in zip(make_extreme_pairs(fmt, 5000), nested, strict=True))
    iou, giou, diou = (backend.run(m, a, b, "float32", fmt=fmt) for m in (ik.iou, ik.giou, ik.diou))
    assert np.all((giou >= -1) & (giou <= iou) & (iou <= 1) & (diou >= -1))
    assert (
        backend.run(ik.ciou, [0, 0, 1e-6, 1e3], [1e12, 0, 1e3, 1e-6], "float32", fmt="xywh") >= -1.5
    )
