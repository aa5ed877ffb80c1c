"""Keep a few cases of a parametrized test in the default run."""

import pytest


def mark_slow_except(values, *quick_values):
    """`values` as pytest parameters, of which all but `quick_values` are marked slow."""
    assert set(quick_values) <= set(values)
    return [pytest.param(x, marks=() if x in quick_values else pytest.mark.slow) for x in values]
