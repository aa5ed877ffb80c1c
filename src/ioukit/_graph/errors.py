"""The errors for a formula that uses a traced value as a Python number, an array or a tensor."""

import operator
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NoReturn

debug_evaluator: ContextVar[Callable[[Any], float] | None] = ContextVar("evaluator", default=None)
"""Within `Measure.debug_pair`, returns a traced value's number."""

# NumPy dispatches `np.float64(2) * x` here too.
_OPERATORS = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "power": operator.pow,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
}

# Each function of `ioukit.parts`, and its other names in NumPy and torch.
FUNCTIONS = {
    "acos": ("arccos",),
    "asin": ("arcsin",),
    "atan": ("arctan",),
    "atan2": ("arctan2",),
    "clamp": ("clip", "clamp_"),
    "cos": (),
    "exp": (),
    "expm1": (),
    "log": (),
    "log1p": (),
    "maximum": ("max", "fmax", "clamp_min", "relu"),
    "minimum": ("min", "fmin", "clamp_max"),
    "power": ("pow", "square", "float_power"),
    "ratio": ("div", "reciprocal"),
    "sigmoid": (),
    "sign": ("sgn",),
    "sin": (),
    "sqrt": (),
    "stop_gradient": ("detach",),
    "tanh": (),
    "where": (),
}


def _get_hint(name: str | None = None) -> str:
    if name in ("abs", "absolute", "fabs"):
        return "write abs(x)"
    for function, aliases in FUNCTIONS.items():
        if name == function or name in aliases:
            return f"write ioukit.parts.{function}(...)"
    return f"write it with + - * / **, abs and these from ioukit.parts: {', '.join(FUNCTIONS)}"


class Traced:
    """A value that is known only when the kernel runs."""

    __slots__ = ()

    def __format__(self, spec: str = "") -> str:
        evaluate = debug_evaluator.get()
        return format(evaluate(self), spec) if evaluate else "<traced value: see debug_pair>"

    __repr__ = __format__

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a traced value has no truth value: write where(condition, x, y) instead of `if`, "
            "& and | instead of `and` and `or`, and minimum and maximum instead of min and max"
        )

    def __float__(self, *_: Any) -> NoReturn:
        raise TypeError(
            "a traced value is not a Python number, so math's functions cannot take it: "
            + _get_hint()
        )

    __int__ = __index__ = __round__ = __trunc__ = __float__

    def __mod__(self, _: Any) -> NoReturn:
        raise TypeError(f"a traced value has no // or %: {_get_hint()}")

    __rmod__ = __floordiv__ = __rfloordiv__ = __mod__

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **_: Any) -> Any:
        name = ufunc.__name__
        if name in _OPERATORS and all(getattr(x, "ndim", 0) == 0 for x in inputs):
            return _OPERATORS[name](*[x if isinstance(x, Traced) else float(x) for x in inputs])
        raise TypeError(f"numpy.{name} cannot take a traced value: {_get_hint(name)}")

    def __array_function__(self, function: Any, *_: Any) -> NoReturn:
        name = function.__name__
        raise TypeError(f"numpy.{name} cannot take a traced value: {_get_hint(name)}")

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        name = function.__name__
        raise TypeError(f"torch.{name} cannot take a traced value: {_get_hint(name)}")

    if not TYPE_CHECKING:  # or type checkers would allow any attribute

        def __getattr__(self, name):
            raise AttributeError(f"a traced value has no .{name}: {_get_hint(name)}")
