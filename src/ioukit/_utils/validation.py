"""Validation of scalar arguments."""

import math
import numbers
import sys
from typing import Any


def validate_number(
    value: Any,
    name: str,
    *,
    minimum: float | None = None,
    above: float | None = None,
    maximum: float | None = None,
    finite: bool = False,
) -> float:
    """Return a real number, or a 0-d array or tensor, as a float. NaN is always an error.

    Under `torch.compile`, `value` may be symbolic. It is compared only with the bounds that are
    passed, since each comparison adds a guard.

    Args:
        value: The argument to validate.
        name: The argument's name, for error messages.
        minimum: The inclusive lower bound.
        above: The exclusive lower bound.
        maximum: The inclusive upper bound.
        finite: Whether an infinity is an error.
    """
    if not isinstance(value, float | int):
        value = _unwrap_scalar(value)
        if not isinstance(value, numbers.Real):
            raise TypeError(f"{name} must be a number; got {value!r}")
    if value != value:
        raise ValueError(f"{name} must be a number; got nan")
    if finite and not -math.inf < value < math.inf:
        raise ValueError(f"{name} must be finite; got {value!r}")
    if above is not None and value <= above:
        raise ValueError(f"{name} must be greater than {above}; got {value!r}")
    _check_range(value, name, minimum, maximum)
    return float(value)


def validate_integer(
    value: Any, name: str, *, minimum: int | None = None, maximum: int | None = None
) -> int:
    """Return an integer, or a 0-d integer array or tensor, as an int. The bounds are inclusive."""
    if not isinstance(value, int):
        value = _unwrap_scalar(value)
        if not isinstance(value, numbers.Integral):
            raise TypeError(f"{name} must be an integer; got {value!r}")
    _check_range(value, name, minimum, maximum)
    return int(value)


def validate_flag(value: Any, name: str) -> bool:
    """Return True, False, 1 or 0 as a bool. Other values, such as "false", are errors."""
    if isinstance(value, bool):
        return value
    value = _unwrap_scalar(value)
    if not isinstance(value, numbers.Real) or value not in (0, 1):
        error_type = ValueError if isinstance(value, numbers.Real) else TypeError
        raise error_type(f"{name} must be True or False; got {value!r}")
    return bool(value)


def check_no_gradient(value: Any, name: str) -> None:
    """Raise for a tensor that is differentiated, in reverse or forward mode."""
    if not hasattr(value, "requires_grad"):
        return
    forward_ad = sys.modules["torch"].autograd.forward_ad
    if value.requires_grad or forward_ad.unpack_dual(value).tangent is not None:
        raise ValueError(
            f"{name} requires a gradient, but it is read once as a constant, so it cannot be "
            "learned. To use its current value, pass it detached, again after each update"
        )


def _unwrap_scalar(value: Any) -> Any:
    return value.item() if getattr(value, "shape", None) == () else value


def _check_range(value: Any, name: str, minimum: float | None, maximum: float | None) -> None:
    if minimum is not None and value < minimum:
        raise ValueError(f"{name} must be at least {minimum}; got {value!r}")
    if maximum is not None and value > maximum:
        raise ValueError(f"{name} must be at most {maximum}; got {value!r}")
