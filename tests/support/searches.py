"""What the tests of NMS and of matching share."""

from unittest import mock

import pytest

import ioukit as ik
from ioukit._measure.plans import PlanCache

on_search_backends = pytest.mark.parametrize(
    "backend",
    ["numpy", "fused", "interpreted", "chunked", pytest.param("cuda", marks=pytest.mark.cuda)],
    indirect=True,
)


def disable_call_plans():
    """Return a context in which a small NMS takes the general path, as a large one does."""
    return mock.patch.multiple(PlanCache, find=lambda *_: None, add=lambda *_: None)


@ik.measure
def closeness(a, b):
    """A measure that declares nothing, so that no pair can be pruned."""
    return ik.parts.exp(-0.01 * ik.parts.centre_distance_squared(a, b))
