"""The graph layer, and kernels made from formulas that are not measures."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from ioukit import parts
from ioukit._backends.cpu import launch
from ioukit._backends.torch import interpreter
from ioukit._graph.autodiff import get_backward_program
from ioukit._graph.program import trace
from ioukit._graph.scalar import atan2_nonnegative, log


def run_kernel(function, *arrays):
    program = trace(lambda inputs, _: [[function(*[x[0] for x in inputs])]], [1] * len(arrays))
    return launch.run_program(program, arrays, (), arrays[0].shape, [arrays[0].shape])[0]


def count_ulps(actual, exact):
    return np.max(np.abs(actual - exact) / np.spacing(np.abs(exact).astype(actual.dtype)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_log_is_accurate(dtype):
    x = np.concatenate([np.geomspace(1e-37, 1e37, 20_001), np.linspace(0.5, 2, 30_001)]).astype(
        dtype
    )
    assert count_ulps(run_kernel(log, x), np.log(x.astype(np.longdouble))) <= 4


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_atan2_nonnegative_is_accurate(dtype):
    angles = np.concatenate([np.linspace(0, np.pi / 2, 50_001), np.geomspace(1e-20, 1, 1000)])
    y, x = np.sin(angles).astype(dtype), np.cos(angles).astype(dtype)
    assert (
        count_ulps(run_kernel(atan2_nonnegative, y, x), np.arctan2(y.astype(np.longdouble), x)) <= 4
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["exp", "expm1", "log1p"])
def test_exponentials_are_accurate(dtype, name):
    max_argument, small = np.log(np.finfo(dtype).max) - 1e-3, np.geomspace(1e-30, 0.999, 5000)
    large = (
        np.geomspace(1, 1e38, 5000)
        if name == "log1p"
        else np.linspace(3 - max_argument, max_argument, 40_001)
    )
    x = np.concatenate([-small, small, large]).astype(dtype)
    assert (
        count_ulps(run_kernel(getattr(parts, name), x), getattr(np, name)(x.astype(np.longdouble)))
        <= 4
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_exp_beyond_its_range(dtype):
    x = np.array([-np.inf, -1e30, -800, 0, 710, 1e30, np.inf, np.nan], dtype)
    assert_array_equal(run_kernel(parts.exp, x), [0, 0, 0, 1, np.inf, np.inf, np.inf, np.nan])
    assert_array_equal(run_kernel(parts.expm1, x), [-1, -1, -1, 0, np.inf, np.inf, np.inf, np.nan])


def compute_value_and_derivative(function, x):
    """From a kernel, and checked against torch's own autograd of the same program."""
    program = trace(lambda inputs, _: [[function(inputs[0][0])]], [1])
    fused = get_backward_program(program, (True,), True)
    derivative, value = launch.run_program(fused, [x, np.ones_like(x)], (), x.shape, [x.shape] * 2)
    tensor = torch.tensor(x, requires_grad=True)
    (result,) = interpreter.run(program, [tensor], ())
    assert_allclose(result.detach(), value, atol=1e-14)
    assert_allclose(torch.autograd.grad(result.sum(), tensor)[0], derivative, atol=1e-14)
    return value, derivative


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        *[
            (getattr(parts, name), getattr(torch, name))
            for name in ["sin", "cos", "atan", "tanh", "sigmoid", "exp", "expm1"]
        ],
        (lambda x: parts.asin(x / 9), lambda x: torch.asin(x / 9)),
        (lambda x: parts.acos(x / 9), lambda x: torch.acos(x / 9)),
        (lambda x: parts.atan2(x, x - 1), lambda x: torch.atan2(x, x - 1)),
        (lambda x: parts.log1p(x + 7.5), lambda x: torch.log1p(x + 7.5)),
        (lambda x: (x + 9) ** (x / 3) + x**3 + (x - 9) ** -2 + (x + 9) ** 0.5,) * 2,
    ],
)
def test_elementary_functions_match_torch(function, reference):
    x = torch.arange(-8, 8.1, 0.25, dtype=torch.float64, requires_grad=True)
    value, derivative = compute_value_and_derivative(function, x.detach().numpy())
    assert_allclose(value, reference(x).detach(), atol=1e-14, rtol=1e-13)
    assert_allclose(
        derivative, torch.autograd.grad(reference(x).sum(), x)[0], atol=1e-14, rtol=1e-12
    )


@pytest.mark.parametrize(
    "function", [parts.sqrt, parts.log, lambda x: x**0.3, lambda x: parts.log1p(x - 1)]
)
def test_at_and_past_the_edge_of_a_domain(function):
    value, derivative = compute_value_and_derivative(function, np.array([0, 1e-320, -2]))
    assert np.isfinite(value).all()
    assert len(set(value)) == 1
    assert not derivative.any()


def test_powers_with_an_exponent_known_only_at_run_time():
    x, exponent = np.array([[-2, -2, -2, 0, 0, 0], [2, 3, 0.5, 0, 1, 2]])
    assert_allclose(run_kernel(parts.power, x, exponent), [4, -8, 0, 1, 0, 0])


def test_shared_terms_are_traced_once():
    program = trace(lambda x, _: [[(x[0][0] * 3 + 1) * (x[0][0] * 3 + 1)]], [1])
    assert [op for op, _, _ in program.steps].count("add") == 1


def test_branching_on_a_traced_value_says_what_to_write():
    with pytest.raises(TypeError, match=r"where\(condition, x, y\)"):
        run_kernel(lambda x: x if x > 0 else -x, np.ones(1))


@pytest.mark.parametrize("field_count", [2, 3, 5, 7])
def test_records_of_any_field_count(field_count):
    def multiply(inputs, _):
        products = [x * y for x, y in zip(*inputs, strict=True)]
        return [products] * 3

    a, b = np.random.default_rng(0).integers(0, 9, (2, 21, field_count)).astype(np.float32)
    shapes = [(21, 21), (21, 1), (21,)]
    actual = launch.run_program(
        trace(multiply, [field_count] * 2), [a[:, None], b[::-1]], (), (21, 21), shapes
    )
    full = a[:, None] * b[::-1]
    for x, expected in zip(actual, [full, full.sum(1, keepdims=True), full.sum(0)], strict=True):
        assert np.array_equal(x, expected)
