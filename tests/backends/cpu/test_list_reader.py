"""The native reader of Python lists gives `np.asarray`'s result, or declines."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from ioukit._backends.cpu.runtime import get_runtime

NUMBERS = st.floats() | st.integers(-(2**65), 2**65) | st.booleans()
ROWS = st.lists(NUMBERS, min_size=2, max_size=3)


@given(st.lists(NUMBERS, min_size=1) | st.lists(ROWS | NUMBERS, min_size=1, max_size=3))
def test_result_equals_asarray(items):
    if (actual := get_runtime().read_list(items)) is not None:
        assert_array_equal(actual, np.asarray(items), strict=True)


@pytest.mark.parametrize("items", [[1, 2], [0.5, 2], [[1, 2], [3, 4]], [[0.5, 2], [3, 4.5]]])
def test_plain_numbers_are_read(items):
    assert_array_equal(get_runtime().read_list(items), np.asarray(items), strict=True)


@pytest.mark.parametrize(
    "items", [[[]], [[1], []], [[1], 2], [1, [2]], [0.5, "1"], [0.5, np.ma.masked], [1, 2**63]]
)
def test_other_lists_are_declined(items):
    assert get_runtime().read_list(items) is None
