"""Reuse what was traced for a pair of shapes, so that a formula is fast to trace again."""

from collections.abc import Callable
from functools import wraps
from typing import Any, cast

from ioukit._geometry.box import Box
from ioukit._geometry.shape import NoMeaningError, Shape


def memoize_per_pair[Function: Callable[..., Any]](function: Function) -> Function:
    """Store the results of a pure function of two shapes and traced numbers on the first shape."""

    @wraps(function)
    def get_result(a: Shape, b: Shape, *arguments: object) -> Any:
        if not isinstance(a, Shape) or not isinstance(b, Shape):
            raise TypeError(f"a and b must be shapes; got {type(a).__name__}, {type(b).__name__}")
        results, key = vars(a).setdefault("results", {}), (function, b, *arguments)
        if key not in results:
            if _count_axes(a) != _count_axes(b):
                raise NoMeaningError("axis-aligned shapes with as many axes as make_box was given")
            results[key] = function(a, b, *arguments)
        result = results[key]
        return result.copy() if type(result) is list else result

    return cast(Function, get_result)


def _count_axes(shape: Shape) -> int:
    return len(shape.intervals) if isinstance(shape, Box) else 0
