"""Inputs and parametrizations that the tests of assignment share."""

import numpy as np
import pytest

from tests.support.scenes import make_scene


def parametrize_backends(*quick_names):
    """Run a test on every back end. Those not in `quick_names` are slow, except CUDA."""
    names = ["numpy", "fused", "chunked", "interpreted"]
    parameters = [
        pytest.param(x, marks=() if x in quick_names else pytest.mark.slow) for x in names
    ]
    parameters.append(pytest.param("cuda", marks=pytest.mark.cuda))
    return pytest.mark.parametrize("backend", parameters, indirect=True)


def make_shapes(batch_shape, seed, fmt="xyxy", extent=60):
    """Return float32 shapes with leading axes `batch_shape`, many of which overlap."""
    shapes = make_scene(int(np.prod(batch_shape)), seed, fmt, extent).astype(np.float32)
    shapes = np.random.default_rng(seed).permutation(shapes)
    return shapes.reshape(*batch_shape, *shapes.shape[1:])


def run_on_backend(backend, function, *arguments, **options):
    """Call `function` with each NumPy array moved to the back end, and return NumPy arrays."""

    def convert_argument(x):
        if type(x) is tuple:
            return tuple(map(convert_argument, x))
        return backend.make_array(x, x.dtype.name) if isinstance(x, np.ndarray) else x

    options = {name: convert_argument(x) for name, x in options.items()}
    result = function(*map(convert_argument, arguments), **options)
    return (
        tuple(map(backend.to_numpy, result))
        if isinstance(result, tuple)
        else backend.to_numpy(result)
    )
