"""Validation of scalar arguments."""

import math

import numpy as np
import pytest
import torch

from ioukit._utils.validation import validate_integer, validate_number


@pytest.mark.parametrize("value", [2, np.int8(2), np.array(2), torch.tensor(2)], ids=repr)
def test_scalars_become_python_numbers(value):
    assert repr(validate_number(value, "x", minimum=2, maximum=2, above=1, finite=True)) == "2.0"
    assert repr(validate_integer(value, "x", minimum=2, maximum=2)) == "2"


@pytest.mark.parametrize(
    ("validate", "value", "bounds", "error_type", "message"),
    [
        (validate_number, "1", {}, TypeError, "a number; got '1'"),
        (validate_number, np.ones(1), {}, TypeError, "a number; got array"),
        (validate_number, math.nan, {}, ValueError, "a number; got nan"),
        (validate_number, math.inf, {"finite": True}, ValueError, "finite; got inf"),
        (validate_number, 0, {"above": 0}, ValueError, "greater than 0; got 0"),
        (validate_number, -1, {"minimum": 0}, ValueError, "at least 0; got -1"),
        (validate_integer, 2, {"maximum": 1}, ValueError, "at most 1; got 2"),
        (validate_integer, 1.0, {}, TypeError, "an integer; got 1.0"),
    ],
)
def test_invalid_value(validate, value, bounds, error_type, message):
    with pytest.raises(error_type, match=f"x must be {message}"):
        validate(value, "x", **bounds)


def test_symbolic_numbers():
    def scale(x, factor):
        count = validate_integer(x.shape[0], "count", minimum=0)
        return x * validate_number(factor, "factor", minimum=0, finite=True) * count

    compiled = torch.compile(scale, backend="eager", fullgraph=True, dynamic=True)
    assert compiled(torch.ones(2), 0.5).tolist() == [1, 1]
    assert compiled(torch.ones(3), 2.0).tolist() == [6, 6, 6]
