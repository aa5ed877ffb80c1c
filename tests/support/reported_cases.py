"""Inputs from public bug reports against other libraries, and the check that each must pass."""

from typing import NamedTuple

import numpy as np
from numpy.testing import assert_allclose

import ioukit as ik
from tests.support.backends import TorchBackend


class Case(NamedTuple):
    op: str
    fmt: str
    dtype: str
    a: list
    b: list
    expected: list | None
    """None requires only finite values."""


def check_case(backend, case):
    name, _, loss = case.op.partition("_")
    method = getattr(ik, name).loss if loss else getattr(ik, name)
    options = {"fmt": case.fmt, "reduction": "none"} if loss else {"fmt": case.fmt}
    actual = backend.run(method, case.a, case.b, case.dtype, **options)
    assert actual.shape == (len(case.a),)
    assert np.isfinite(actual).all()
    if case.expected is not None:
        assert_allclose(actual, case.expected, rtol=0, atol=1e-6)
    if isinstance(backend, TorchBackend) and "float" in case.dtype:
        assert np.isfinite(
            backend.compute_gradients(method, case.a, case.b, case.dtype, **options)
        ).all()
