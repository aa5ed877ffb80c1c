"""A formula's parameters: their names, defaults and limits, and the flat form that kernels take."""

import inspect
import math
import operator
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Annotated, Any, ForwardRef, TypeAliasType, get_args, get_origin

from ioukit._graph.scalar import Scalar
from ioukit._utils.names import make_choice_error
from ioukit._utils.validation import check_no_gradient, validate_flag, validate_number

type Values = dict[str, Any]
"""For each name a float, a tuple of floats, or None where a required parameter is unset."""

_ANY_LENGTH = -1
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def format_parameters(values: Values) -> str:
    return ", ".join([f"{name}={value!r}" for name, value in values.items()])


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _validate_parameter(name: str, value: Any) -> Any:
    check_no_gradient(value, name)
    # A Scalar is a traced parameter that one formula passes to another.
    return value if isinstance(value, Scalar) else validate_number(value, name)


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature. Annotations may refer to names that only a type checker imports."""
    if sys.version_info < (3, 14):
        return inspect.signature(function)
    from annotationlib import Format

    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def _parse_annotation(annotation: Any, scope: dict[str, Any]) -> tuple[int | None, str]:
    """Return the length of a tuple annotation, or None, and a placeholder for error messages.

    The length of `tuple[Value, ...]` is `_ANY_LENGTH`.
    """
    metadata: list[object] = []
    while True:
        if isinstance(annotation, ForwardRef):
            annotation = annotation.__forward_arg__
        elif isinstance(annotation, str):
            annotation = eval(annotation, scope)
        elif isinstance(annotation, TypeAliasType):
            annotation = annotation.__value__
        elif get_origin(annotation) is Annotated:
            annotation, *metadata = get_args(annotation)
        else:
            break
    length = len(get_args(annotation)) if get_origin(annotation) is tuple else None
    placeholder = "..." if length is None else f"({', '.join(['...'] * length)})"
    if length and get_args(annotation)[-1] is Ellipsis:
        length, placeholder = _ANY_LENGTH, "[...]"
    return length, str(metadata[0]) if metadata else placeholder


class Signature:
    """The parameters of a function: its arguments after the first `skip_count`."""

    def __init__(
        self, function: Callable[..., Any], skip_count: int, limits: str, inline: Sequence[str]
    ) -> None:
        self.function_name = function.__name__
        self.defaults: Values = {}
        self.hints: dict[str, str] = {}
        """For each required parameter, the placeholder that error messages show as its value."""
        self.flags: list[str] = []
        """The parameters whose default is a bool."""
        self._lengths: dict[str, int | None] = {}
        for parameter in list(get_signature(function).parameters.values())[skip_count:]:
            name, default = parameter.name, parameter.default
            if parameter.kind not in (parameter.KEYWORD_ONLY, parameter.POSITIONAL_OR_KEYWORD):
                raise TypeError(
                    f"each parameter of {self.function_name} needs a name; got {parameter}"
                )
            if default is parameter.empty:
                form = _parse_annotation(parameter.annotation, function.__globals__)
                self._lengths[name], self.hints[name] = form
                self.defaults[name] = None
            else:
                self._lengths[name] = len(default) if isinstance(default, tuple | list) else None
                with suppress(NameError):  # the default gives the length too
                    length, _ = _parse_annotation(parameter.annotation, function.__globals__)
                    if length == _ANY_LENGTH and _ANY_LENGTH not in self._lengths.values():
                        self._lengths[name] = length
                self.defaults[name] = self._convert_value(name, default)
            if isinstance(default, bool):
                self.flags.append(name)
        lengths = list(self._lengths.values())
        if lengths.count(_ANY_LENGTH) > 1:
            raise TypeError(f"only one parameter of {self.function_name} may have any length")
        self.has_variable_count = _ANY_LENGTH in lengths
        self.min_count = sum(1 if n is None else abs(n) for n in lengths)
        """The length of the flat form. A parameter of any length counts as one number."""
        self.limits = [text.strip() for text in limits.split(",") if text.strip()]
        self._chains = list(map(self._parse_limit, self.limits))
        self.inline = (inline,) if isinstance(inline, str) else tuple(inline)
        for name in self.inline:
            if not isinstance(self.defaults.get(name), float):
                raise ValueError(
                    f"inline must name parameters with a number as default; got {name!r}"
                )
        self._check_limits(self.defaults)

    def update_values(self, values: Values, changes: Values) -> Values:
        values = dict(values)
        for name, value in changes.items():
            if not values:
                raise TypeError(f"{self.function_name} has no parameters; got {name!r}")
            if name not in values:
                raise TypeError(
                    *make_choice_error(f"a parameter of {self.function_name}", name, values).args
                )
            values[name] = self._convert_value(name, value)
        self._check_limits(values)
        return values

    def get_overrides(self, values: Values) -> Values:
        return {name: x for name, x in values.items() if not self._is_default(name, x)}

    def can_inline(self, values: Values) -> bool:
        return all([self._is_default(name, values[name]) for name in self.inline])  # noqa: C419

    def get_inlined_defaults(self, count: int, start: int = 0) -> dict[int, float]:
        """Return the defaults to trace as constants, by their index in the flat form."""
        indices = self.unflatten_values(range(start, start + count))
        return {indices[name]: self.defaults[name] for name in self.inline}

    def flatten_values(self, values: Values) -> tuple[float, ...] | None:
        """Return the flat form, or None while a required parameter is unset."""
        flat = tuple([x for value in values.values() for x in _as_tuple(value)])
        return None if any([x is None for x in flat]) else flat  # noqa: C419

    def unflatten_values(self, flat: Sequence[Any]) -> Values:
        values, remaining = {}, iter(flat)
        for name, length in self._lengths.items():
            count = 1 + len(flat) - self.min_count if length == _ANY_LENGTH else length
            values[name] = next(remaining) if count is None else tuple(islice(remaining, count))
        return values

    def make_missing_error(self, values: Values) -> ValueError:
        names = [name for name, value in values.items() if value is None]
        example = ", ".join(f"{name}={self.hints[name]}" for name in names)
        return ValueError(
            f"{self.function_name} has no default for {' or '.join(names)}: "
            f"set it with {self.function_name}.using({example})"
        )

    def _is_default(self, name: str, value: Any) -> bool:
        traced = any([isinstance(x, Scalar) for x in _as_tuple(value)])  # noqa: C419
        return not traced and value == self.defaults[name]

    def _convert_value(self, name: str, value: Any) -> Any:
        length = self._lengths[name]
        if length is None:
            number = _validate_parameter(name, value)
            is_flag = name in self.flags and not isinstance(number, Scalar)
            return float(validate_flag(number, name)) if is_flag else number
        check_no_gradient(value, name)
        items = value if isinstance(value, (tuple, list)) else getattr(value, "tolist", str)()
        is_sequence = isinstance(items, (tuple, list))
        if not is_sequence or (not items if length == _ANY_LENGTH else len(items) != length):
            count = "a sequence of 1 or more" if length == _ANY_LENGTH else length
            form = f", {self.hints[name]}" if name in self.hints else ""
            error_type = ValueError if is_sequence else TypeError
            raise error_type(f"{name} must be {count} numbers{form}; got {value!r}")
        return tuple([_validate_parameter(f"each item of {name}", x) for x in items])

    def _parse_limit(self, limit: str) -> tuple[list[str | float], list[str]]:
        """Split a chain of comparisons into its terms and its operators."""
        tokens = [token.strip() for token in re.split("([<>]=?)", limit)]
        try:
            terms = [x if x in self.defaults else float(x) for x in tokens[::2]]
        except ValueError:
            terms = []
        if len(terms) < 2:
            raise ValueError(
                f"limits must compare parameters of {self.function_name} and numbers, "
                f"as in '0 <= x < 1'; got {limit!r}"
            )
        return terms, tokens[1::2]

    def _check_limits(self, values: Values) -> None:
        for limit, (terms, operators) in zip(self.limits, self._chains, strict=True):
            operands = [_as_tuple(values[x] if isinstance(x, str) else x) for x in terms]
            if not all([isinstance(x, float) for operand in operands for x in operand]):  # noqa: C419
                continue  # unset, or traced
            results = [
                abs(x) < math.inf and abs(y) < math.inf and _COMPARISONS[symbol](x, y)
                for i, symbol in enumerate(operators)
                for x in operands[i]
                for y in operands[i + 1]
            ]
            if not all(results):
                actual = format_parameters({x: values[x] for x in terms if isinstance(x, str)})
                raise ValueError(
                    f"{self.function_name} needs finite values with {limit}; got {actual}"
                )
