"""Gradients for rotated boxes, polygons, intervals and 3-D boxes."""

from functools import cache

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import ioukit as ik
from tests.support import shape_oracle
from tests.support.shape_oracle import RAD, SHAPE_FORMATS, as_polygons, make_random_shapes
from tests.support.sweeps import (
    mark_slow,
    mark_slow_except,
    sweep_kernels,
    sweep_torch_backends,
    sweep_torch_kernels,
)


def make_pairs(fmt, count=4):
    return make_random_shapes(count, 0, fmt), make_random_shapes(count, 1, fmt)


AXIS_ALIGNED = [x * [1, 1, 1, 1, 0] for x in make_pairs(RAD)]
L_SHAPE = np.array([[0, 0], [4.1, 0], [4.1, 2.2], [2.3, 2.2], [2.3, 3.9], [0, 3.9]])
CASES = {
    **{fmt: (*make_pairs(fmt), fmt) for fmt in [*SHAPE_FORMATS, "cxcywh_deg_ccw", "cxcyczwhd"]},
    "axis-aligned boxes": (*AXIS_ALIGNED, RAD),
    "right angles": (AXIS_ALIGNED[0], AXIS_ALIGNED[1] + [0, 0, 0, 0, 90], "cxcywh_deg_cw"),
    "nearly axis-aligned": (AXIS_ALIGNED[0], AXIS_ALIGNED[1] + [0, 0, 0, 0, 1e-5], RAD),
    "shared edges": (
        [[0, 0, 4, 2, 0], [0, 0, 4, 2, 0]],
        [[1, 0, 5, 2, 0], [0, 0.5, 3, 1, 0]],
        RAD,
    ),
    "vertical edges": (
        [L_SHAPE, L_SHAPE[::-1]],
        [L_SHAPE * 1.2 + [1, -0.7], 2 - L_SHAPE * 0.9],
        "polygon",
    ),
}


@cache
def get_expected_gradients(case):
    a, b, fmt = CASES[case]
    return [
        shape_oracle.compute_finite_differences(x, y, fmt)
        for x, y in zip(np.array(a, float), np.array(b, float), strict=True)
    ]


@pytest.mark.parametrize("case", mark_slow_except(CASES, RAD, "right angles", "shared edges"))
@sweep_kernels
def test_gradient_matches_finite_differences(backend, case):
    a, b, fmt = CASES[case]
    for name in shape_oracle.get_measure_names(fmt):
        expected = [-x[name][: len(a[0])] for x in get_expected_gradients(case)]
        actual = backend.run(getattr(ik, name).gradient, a, b, fmt=fmt)
        assert_allclose(actual, expected, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("case", mark_slow_except(CASES, "cxcyczwhd_yaw", "vertical edges"))
@sweep_torch_kernels
def test_autograd_matches_finite_differences(torch_backend, case):
    a, b, fmt = CASES[case]
    for name in "giou", shape_oracle.get_measure_names(fmt)[-1], "diou":
        actual = np.concatenate(
            torch_backend.compute_gradients(getattr(ik, name), a, b, fmt=fmt), 1
        )
        assert_allclose(
            actual, [x[name] for x in get_expected_gradients(case)], atol=1e-6, err_msg=name
        )


@pytest.mark.parametrize("fmt", mark_slow_except(SHAPE_FORMATS, "interval"))
@sweep_torch_kernels
def test_float32_loss_and_matrix_gradients(torch_backend, fmt):
    a, b = (x.astype("float32") for x in make_pairs(fmt, 19))
    a_gradients = ik.giou.gradient(a[:, None].astype(float), b[None], fmt=fmt)
    b_gradients = ik.giou.gradient(b[None].astype(float), a[:, None], fmt=fmt)
    actual = torch_backend.compute_gradients(ik.giou.pairwise, a, b, "float32", fmt=fmt)
    assert_allclose(actual[0], -a_gradients.sum(1), atol=2e-5)
    assert_allclose(actual[1], -b_gradients.sum(0), atol=2e-5)
    actual = torch_backend.compute_gradients(
        ik.giou.loss, a, b, "float32", fmt=fmt, weight=np.full(19, 19)
    )
    assert_allclose(actual[0], a_gradients[range(19), range(19)], atol=2e-6)


@sweep_kernels
def test_copies_of_a_vertex_share_its_gradient(backend):
    a, b = make_pairs("polygon", 20)
    copies = [0, 0, 1, 2, 2, 2, 3, 4, 0]
    for measure in ik.giou, ik.diou:
        padded = backend.run(measure.gradient, a[:, copies], b, fmt="polygon")
        summed = np.einsum("nkd,kv->nvd", padded, np.eye(5)[copies])
        assert_allclose(summed, backend.run(measure.gradient, a, b, fmt="polygon"), atol=1e-12)


@sweep_torch_backends
def test_boxes_and_their_polygons_have_one_gradient(torch_backend):
    def through_polygons(a, b):
        return ik.giou(ik.convert(a, RAD, "polygon"), ik.convert(b, RAD, "polygon"), fmt="polygon")

    a, b = make_pairs(RAD, 500)
    expected = torch_backend.compute_gradients(through_polygons, a, b)
    assert_allclose(torch_backend.compute_gradients(ik.giou, a, b, fmt=RAD), expected, atol=1e-9)


@pytest.mark.parametrize("fmt", [RAD, "polygon"])
@sweep_torch_kernels
def test_second_derivatives(torch_backend, fmt):
    inputs = [torch_backend.make_array(x).requires_grad_() for x in make_pairs(fmt)]
    for measure in ik.giou, ik.diou:
        assert torch.autograd.gradgradcheck(
            lambda a, b, measure=measure: measure(a, b, fmt=fmt), inputs, fast_mode=True
        )


@pytest.mark.parametrize("fmt", [RAD, *mark_slow(["polygon"])])
@sweep_torch_kernels
def test_gradients_are_finite_on_degenerate_pairs(torch_backend, fmt):
    pair_sets = shape_oracle.make_degenerate_rotated_pairs(
        20
    ) | shape_oracle.make_extreme_rotated_pairs(20)
    a, b = map(np.concatenate, zip(*pair_sets.values(), strict=True))
    if fmt == "polygon":
        a, b = as_polygons(a), as_polygons(b)
    for name in shape_oracle.get_measure_names(fmt):
        actual = torch_backend.compute_gradients(getattr(ik, name).loss, a, b, "float32", fmt=fmt)
        assert np.isfinite(actual).all(), name


@pytest.mark.slow
@pytest.mark.parametrize("measure", [ik.giou, ik.diou], ids=repr)
def test_descent_brings_disjoint_boxes_onto_their_targets(measure):
    rng = np.random.default_rng(0)
    target = torch.tensor(
        np.column_stack([np.tile([0, 0, 4, 1.5], (200, 1)), rng.uniform(-3, 3, 200)])
    )
    centre = rng.uniform(6, 9, 200) * np.exp(1j * rng.uniform(0, 7, 200))
    start = [centre.real, centre.imag, *rng.uniform(1, 3, (2, 200)), rng.uniform(-3, 3, 200)]
    pred = torch.tensor(np.column_stack(start), requires_grad=True)
    assert not ik.iou(pred, target, fmt=RAD).any()
    optimizer = torch.optim.Adam([pred], 0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000)
    for _ in range(1000):
        optimizer.zero_grad()
        measure.loss(pred, target, fmt=RAD).backward()
        optimizer.step()
        schedule.step()
    assert ik.iou(pred, target, fmt=RAD).min() > 0.99
    # A rotation by 90 degrees with the sides exchanged is the same rectangle.
    assert torch.sin(2 * (pred - target)[:, 4]).abs().max() < 0.01
