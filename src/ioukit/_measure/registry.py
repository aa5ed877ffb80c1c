"""The decorator that creates measures, and the names by which calls and pickles find them."""

import copyreg
from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import Any, Unpack, overload
from weakref import WeakValueDictionary

from ioukit._graph.scalar import Scalar
from ioukit._measure.accessors import is_built_in
from ioukit._measure.core import Measure
from ioukit._measure.definition import Declarations, FunctionDefinition, find_global
from ioukit._utils.names import make_choice_error

_FUNCTION_SUFFIX = ".__func__"
_REGISTERED: dict[str, Measure] = {}
USER_MEASURES: WeakValueDictionary[str, Measure] = WeakValueDictionary()
"""Every user's measure that is still referenced, by its definition's identifier."""


@overload
def measure(
    function: Callable[..., Scalar | float], /, **declarations: Unpack[Declarations]
) -> Measure: ...
@overload
def measure(
    **declarations: Unpack[Declarations],
) -> Callable[[Callable[..., Scalar | float]], Measure]: ...
def measure(function: Any = None, /, **declarations: Unpack[Declarations]) -> Any:
    """Create a Measure from a formula on two shapes, written with `ioukit.parts`.

    Args:
        function: The formula. Its arguments after the two shapes are its parameters.
        **declarations: Optional properties of the formula.

    Keyword Args:
        low (float): The lower bound, which the "square" and "log" modes need.
        disjoint_max (float): The highest value on disjoint shapes, for every parameter value.
        loss_only (bool): Whether it fails to rank pairs, so that NMS and matching must refuse it.
        at_most_iou (bool): Whether it never exceeds IoU, so that searches can skip more pairs.
        limits (str): What `using` accepts, such as "0 <= lower < upper, power > 0".
        inline (Sequence[str]): Parameters whose defaults get a kernel of their own.
        lengths (Sequence[str]): Parameters that are lengths in the units of the coordinates.
        feature_map_units (bool): Whether adapters pass coordinates in feature-map cells.

    Returns:
        The measure, or without `function` a decorator that creates it.

    >>> import ioukit as ik
    >>> @ik.measure(low=0, disjoint_max=0)
    ... def dice(a, b):
    ...     return 2 * ik.parts.intersection(a, b) / (a.size + b.size)
    >>> dice([0, 0, 2, 2], [0, 0, 6, 2])
    np.float64(0.5)
    """
    if function is None:
        return partial(measure, **declarations)
    qualified_name = getattr(function, "__qualname__", "")
    if qualified_name.endswith(_FUNCTION_SUFFIX):  # from a pickle: see `reduce_measure`
        existing = find_global(function.__module__, qualified_name.removesuffix(_FUNCTION_SUFFIX))
        if isinstance(existing, Measure) and existing.__func__ is function:
            return existing
    definition = FunctionDefinition(function, declarations)
    result = Measure(definition)
    if definition.identifier is not None:
        USER_MEASURES[definition.identifier] = result
    # A built-in name is never replaced, or a user's own `iou` would change every default.
    if result.name not in _REGISTERED or not is_built_in(_REGISTERED[result.name]):
        _REGISTERED[result.name] = result
    return result


measure.__module__ = "ioukit"


def get_measure(measure: Measure | str) -> Measure:
    """Return a measure, given the measure itself or its registered name."""
    if isinstance(measure, Measure):
        return measure
    if isinstance(measure, str) and measure in _REGISTERED:
        return _REGISTERED[measure]
    raise make_choice_error("measure", measure, _REGISTERED)


def get_registered_measures() -> dict[str, Measure]:
    """Return the measures by name: the built-in ones, and then the user's."""
    return dict(_REGISTERED)


def reduce_measure(instance: Measure) -> str | tuple[Any, ...]:
    """Pickles hold public names only, so that they stay valid when modules move."""
    definition = instance._definition
    assert isinstance(definition, FunctionDefinition)
    if instance._origin is not None:
        overrides = definition.signature.get_overrides(instance._values)
        return methodcaller("using", **overrides), (instance._origin,)
    if find_global(definition.module, definition.qualified_name) is instance:
        if definition.module != "__main__":
            return definition.qualified_name
        # The measure has taken the function's name. Under this one, pickle stores the
        # function by reference, and cloudpickle by value, which another program can load.
        definition.function.__qualname__ = definition.qualified_name + _FUNCTION_SUFFIX
    return partial(measure, **definition.declarations), (definition.function,)


copyreg.pickle(Measure, reduce_measure)
