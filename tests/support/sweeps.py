"""Parametrizations of which the default test run takes a part, and `-m slow` the rest."""

import pytest

_CUDA = pytest.param("cuda", marks=pytest.mark.cuda)


def mark_slow(values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def mark_slow_except(values, *quick_values):
    return [x if x in quick_values else pytest.param(x, marks=pytest.mark.slow) for x in values]


_TORCH_BACKENDS = ["fused", *mark_slow(["operations", "interpreted", "chunked"]), _CUDA]
sweep_backends = pytest.mark.parametrize("backend", ["numpy", *_TORCH_BACKENDS], indirect=True)
sweep_torch_backends = pytest.mark.parametrize("torch_backend", _TORCH_BACKENDS, indirect=True)

# For sweeps over measures or formats, where compiling a kernel for each would take most of the
# time: by default they run only as torch operations, which compile nothing.
_KERNEL_BACKENDS = ["operations", *mark_slow(["fused", "interpreted", "chunked"]), _CUDA]
sweep_kernels = pytest.mark.parametrize(
    "backend", [*mark_slow(["numpy"]), *_KERNEL_BACKENDS], indirect=True
)
sweep_torch_kernels = pytest.mark.parametrize("torch_backend", _KERNEL_BACKENDS, indirect=True)
