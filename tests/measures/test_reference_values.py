"""Reference values and gradients of the variants, the surrogates and the modifiers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ioukit as ik
from tests.support.reference_values import NINE_DIGITS, A, B
from tests.support.sweeps import mark_slow

# test_all_measures.py checks that the other back ends agree with these.
main_backends = pytest.mark.parametrize(
    "backend",
    [*mark_slow(["numpy"]), "operations", pytest.param("cuda", marks=pytest.mark.cuda)],
    indirect=True,
)


def distance_to_loss(distance):
    return 1 - 1 / (1 + np.log1p(distance))


LOSSES = [
    (ik.eiou, [0.435559874, 1.61805556, 1.58373596]),
    (ik.focal_eiou, [0.34745658, 0, 0.613378298]),
    (ik.siou, [0.371113726, 1.33040825, 0.910042478]),
    (ik.alpha(ik.iou), [0.742299023, 1, 0.996625]),
    (ik.alpha(ik.giou), [0.742324466, 1.22822359, 0.996625]),
    (ik.alpha(ik.diou), [0.742299235, 1.03940041, 0.996626419]),
    (ik.alpha(ik.ciou, power=3), [0.742299235, 1.03940075, 0.99662661]),
    (ik.wiou, [0.365811316, 1.40533791, 0.859604418]),
    (ik.mpdiou.using(image_size=(10, 10)), [0.368323864, 1.27, 0.96]),
    (ik.inner(ik.ciou, ratio=0.7), [0.416459777, 1.34726, 0.866998479]),
    (ik.focaler(ik.iou), [0.330143541, 1, 0.842105263]),
    (ik.shape_iou.using(scale=1), [0.370747525, 1.37059824, 0.928303403]),
    (ik.piou, [0.37621286, 1.64728704, 1.41840938]),
    (ik.piou2, [0.340065839, 1.85872423, 1.68817693]),
    (ik.gwd, distance_to_loss([0.46875, 27, 11])),
    (ik.gwd.using(use_sqrt=True, tau=2), 1 - 1 / (2 + np.sqrt([0.46875, 27, 11]))),
    (ik.kld, distance_to_loss(2 * np.array([0.10109494, 5.29870391, 6.9917689]))),
]
VALUES = [
    (ik.nwd, [0.947916813, 0.666343878, 0.771737115]),
    (ik.probiou, [0.794880298, 0.00224821777, 0.380781905]),
]


@pytest.mark.parametrize(("measure", "expected"), LOSSES, ids=[repr(m) for m, _ in LOSSES])
@main_backends
def test_losses_equal_the_reference_values(backend, measure, expected):
    assert_allclose(backend.run(measure.loss, A, B, reduction="none"), expected, **NINE_DIGITS)


@pytest.mark.parametrize(("measure", "expected"), VALUES, ids=[repr(m) for m, _ in VALUES])
@main_backends
def test_measures_equal_the_reference_values(backend, measure, expected):
    assert_allclose(backend.run(measure, A, B), expected, **NINE_DIGITS)


@main_backends
def test_reverse_divergence(backend):
    divergence = np.array([0.136665476, 36.9582405, 1.13961998])
    authors_form = ik.kld.using(reverse=True, factor=1)
    assert_allclose(
        1 - backend.run(authors_form, A, B), distance_to_loss(divergence), **NINE_DIGITS
    )
    expected = distance_to_loss(2 * divergence)
    assert_allclose(backend.run(ik.kld.loss, B, A, reduction="none"), expected, **NINE_DIGITS)


@main_backends
def test_rotated_pair(backend):
    a, b = [3, 2.5, 4, 3, 0.3], [3.375, 2.25, 3.75, 4, -0.5]
    actual = [backend.run(m, a, b, fmt="cxcywh_rad_cw") for m in (ik.probiou, ik.gwd, ik.kld)]
    expected = [
        0.800334195,
        1 - distance_to_loss(0.404281164),
        1 - distance_to_loss(2 * 0.0866348418),
    ]
    assert_allclose(actual, expected, **NINE_DIGITS)


@pytest.mark.parametrize(
    ("measure", "expected"),
    [
        (ik.ciou, [-0.125777364, 0.200915316, -0.192273556, -0.186236416]),
        (ik.wiou, [-0.12042179, 0.196675703, -0.186932938, -0.191305996]),
    ],
    ids=["ciou", "wiou"],
)
def test_gradients_with_detached_terms(torch_backend, measure, expected):
    assert_allclose(
        torch_backend.compute_gradients(measure.loss, A[0], B[0])[0], expected, **NINE_DIGITS
    )
    assert_allclose(torch_backend.run(measure.gradient, A[0], B[0]), expected, **NINE_DIGITS)
