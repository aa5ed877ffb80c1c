"""What the tests of NMS and of matching share."""

import pytest

import ioukit as ik

on_search_backends = pytest.mark.parametrize(
    "backend",
    ["numpy", "fused", "interpreted", "chunked", pytest.param("cuda", marks=pytest.mark.cuda)],
    indirect=True,
)


@ik.measure
def closeness(a, b):
    """A measure that declares nothing, so that no pair can be pruned."""
    return ik.parts.exp(-0.01 * ik.parts.centre_distance_squared(a, b))
