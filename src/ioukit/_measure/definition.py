"""A measure's definition: its function, declarations, parameters and formulas."""

import inspect
import math
import os
import sys
from collections.abc import Callable, Sequence
from functools import reduce
from types import FunctionType
from typing import TypedDict
from weakref import WeakValueDictionary

from ioukit._geometry.memoization import memoize_per_pair
from ioukit._geometry.shape import Shape
from ioukit._graph.scalar import Scalar, as_number
from ioukit._measure.guards import Guard, latest_definition
from ioukit._measure.parameters import Signature, get_signature
from ioukit._measure.programs import Formula, mark_constant
from ioukit._utils.names import make_choice_error
from ioukit._utils.validation import validate_flag, validate_number

# `help` shows only an instance's own docstring, so each measure's docstring ends with this one.
_METHODS_DOCSTRING = """\
Methods:
    measure(a, b): The value of each pair, with broadcasting.
    .pairwise(a, b): The matrix of every a against every b.
    .best(a, b): Each a's highest value, and the index of that b.
    .topk(a, b, k): Each a's k highest values, and their indices.
    .pairs(a, b, above): The pairs whose value exceeds a threshold.
    .loss(pred, target): The regression loss.
    .gradient(pred, target): The loss's gradient, without autograd.
    .debug_pair(a, b): The value of one pair, while print and pdb show numbers.
    .using(**parameters): This measure with parameters set.
    See help(ioukit.Measure) for their arguments."""


class Declarations(TypedDict, total=False):
    low: float | None
    disjoint_max: float | None
    loss_only: bool
    at_most_iou: bool
    limits: str
    inline: Sequence[str]
    lengths: Sequence[str]
    feature_map_units: bool


class Definition:
    """What a measure consists of, apart from its parameter values."""

    name: str
    function: Callable[..., Scalar]
    """The decorated function. For a modified measure, it is that of the innermost measure."""
    declarations: Declarations
    """The declarations of `function`."""
    signature: Signature
    docstring: str
    module: str
    built_in: bool

    def get_formula(self, inline: bool, parameter_count: int) -> Formula:
        """Return the current formula: with `inline`, the variant that inlines defaults."""
        raise NotImplementedError


class FunctionDefinition(Definition):
    """A function of two shapes and named parameters, with its declarations."""

    def __init__(self, function: Callable[..., Scalar], declarations: Declarations) -> None:
        _check_function(function)
        _check_declarations(declarations)
        self.name, self.qualified_name = function.__name__, function.__qualname__
        self.function, self.declarations = function, declarations
        self.docstring = f"{inspect.getdoc(function) or self.name}\n\n{_METHODS_DOCSTRING}"
        self.built_in = str(function.__module__).partition(".")[0] == "ioukit"
        self.module = "ioukit" if self.built_in else function.__module__
        limits, inline = declarations.get("limits", ""), declarations.get("inline", ())
        self.signature = signature = Signature(function, 2, limits, inline)
        for name in get_length_names(declarations):
            if name not in signature.defaults:
                raise ValueError(f"lengths must name parameters of {self.name}; got {name!r}")
        self._variants: dict[tuple[bool, int], Formula | Guard] = {}
        self._key = latest_definition["key"] = os.urandom(8).hex()
        self.identifier = None if self.built_in else self._key
        """Distinguishes a user's definitions that share a name."""
        _DEFINITIONS[self._key] = self

    def get_formula(self, inline: bool, parameter_count: int) -> Formula:
        return _get_variant(self._key, inline, parameter_count)

    def _make_variant(self, inline: bool, parameter_count: int) -> Formula | Guard:
        name, function, signature = self.name, self.function, self.signature

        def call_function(a: Shape, b: Shape, *parameters: Scalar) -> Scalar:
            result: object = function(a, b, **signature.unflatten_values(parameters))
            if not isinstance(result, Scalar | int | float):
                raise TypeError(f"{name} must return one number; got {type(result).__name__}")
            return as_number(result)

        formula = Formula(
            name,
            memoize_per_pair(call_function) if self.built_in else call_function,
            parameter_count,
            self.declarations.get("low"),
            self.declarations.get("disjoint_max"),
            self.declarations.get("loss_only", False),
            self.declarations.get("at_most_iou", False),
            self.built_in,
            signature.get_inlined_defaults(parameter_count) if inline else {},
        )
        return formula if self.built_in else Guard(function, formula)


_DEFINITIONS: WeakValueDictionary[str, FunctionDefinition] = WeakValueDictionary()


@mark_constant
def _get_variant(key: str, inline: bool, parameter_count: int) -> Formula:
    definition = _DEFINITIONS[key]
    variants, index = definition._variants, (inline, parameter_count)
    variant = variants.get(index) or variants.setdefault(index, definition._make_variant(*index))
    return variant if isinstance(variant, Formula) else variant.get_formula()


def get_length_names(declarations: Declarations) -> tuple[str, ...]:
    names = declarations.get("lengths", ())
    return (names,) if isinstance(names, str) else tuple(names)


def find_global(module: str, qualified_name: str) -> object:
    """Return the object with this name in an imported module, or None."""
    path = qualified_name.split(".")
    return reduce(lambda owner, name: getattr(owner, name, None), path, sys.modules.get(module))


def _check_function(function: object) -> None:
    if not isinstance(function, FunctionType):
        raise TypeError(f"measure needs a function of two shapes; got {function!r}")
    signature = get_signature(function)
    try:
        signature.bind_partial("a", "b")
    except TypeError:
        message = f"{function.__name__} must take two shapes first, as in (a, b); got {signature}"
        raise TypeError(message) from None


def _check_declarations(declarations: Declarations) -> None:
    for name, value in declarations.items():
        if name not in Declarations.__annotations__:
            error = make_choice_error("a declaration", name, Declarations.__annotations__)
            raise TypeError(*error.args)
        if name in ("low", "disjoint_max") and value is not None:
            bound = validate_number(value, name, finite=name != "low")
            if name == "low" and not -math.inf < bound < 1:
                raise ValueError(f"low must be finite and below 1; got {value!r}")
        if Declarations.__annotations__[name] is bool:
            validate_flag(value, name)
        if name == "limits" and not isinstance(value, str):
            raise TypeError(f"limits must be a string, such as 'x > 0, y > 0'; got {value!r}")
