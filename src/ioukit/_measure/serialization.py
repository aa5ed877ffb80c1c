"""A description of a measure that another process can load, as exported programs store it.

    {"version": 2, "name": "diou", "parameters": {"beta": 0.6},
     "modifiers": [{"name": "inner", "parameters": {"ratio": 1.2}}]}

A user's measure also has an "id". It selects the exact definition in the process that wrote the
description, even after the name is redefined. Any other process resolves the name.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from ioukit._measure.core import USER_MEASURES, Measure, get_registered_measures, is_built_in
from ioukit._measure.definition import FunctionDefinition
from ioukit._measure.modifiers import MODIFIERS, ModifiedMeasure
from ioukit._measure.parameters import Signature, Values
from ioukit._measure.programs import mark_constant
from ioukit._utils.names import make_choice_error

_VERSION = 2
_VERSION_1_VALUE_COUNTS = {"kld": 3}
"""The built-in measures that have gained trailing parameters since, and their former counts."""

type _Items = tuple[tuple[str, str | tuple[str, ...]], ...]
"""Parameter names and values in hexadecimal notation."""


def serialize_measure(measure: Measure, *, include_parameters: bool = True) -> str:
    """Return a measure's description as JSON. `torch.compile` can trace this call.

    Args:
        measure: A built-in, modified or user's measure.
        include_parameters: If false, values are omitted, and `deserialize_measure` takes them.
    """
    modifiers: tuple[tuple[str, _Items], ...] = ()
    while isinstance(measure, ModifiedMeasure):
        modifiers = ((measure._modifier.name, _get_items(measure, include_parameters)), *modifiers)
        measure = measure._base
    definition = measure._definition
    assert isinstance(definition, FunctionDefinition)
    items = _get_items(measure, include_parameters)
    return _encode_description(definition.name, definition.identifier, items, modifiers)


def deserialize_measure(text: str, parameter_values: Sequence[float] | None = None) -> Measure:
    """Return the measure that a description specifies.

    Args:
        text: A result of `serialize_measure`, or a registered name.
        parameter_values: The result of `get_parameter_values`. It overrides the values in `text`.
    """
    import json  # not at start-up

    description: dict[str, Any] = json.loads(text) if text.startswith("{") else {"name": text}
    if (version := description.get("version", 1)) not in (1, _VERSION):
        raise ValueError(
            f"a measure's description must have version 1 or {_VERSION}; got {version!r}. "
            "Upgrade ioukit"
        )
    measure = _find_measure(description["name"], description.get("id"))
    count = _VERSION_1_VALUE_COUNTS.get(measure.name) if version == 1 else None
    if count and parameter_values is not None and is_built_in(measure):
        added_defaults = measure._parameters[count:]
        parameter_values = [*parameter_values[:count], *added_defaults, *parameter_values[count:]]
    remaining = None if parameter_values is None else iter(parameter_values)
    if values := _read_values(description, measure._definition.signature, remaining):
        measure = measure.using(**values)
    for entry in description.get("modifiers", ()):
        if entry["name"] not in MODIFIERS:
            raise make_choice_error("a modifier", entry["name"], MODIFIERS)
        modifier = MODIFIERS[entry["name"]]
        measure = modifier.public(measure, **_read_values(entry, modifier.signature, remaining))
    if remaining is not None and next(remaining, None) is not None:
        raise ValueError(f"too many parameter values for {measure.name}; got {parameter_values}")
    return measure


def _get_items(measure: Measure, include_parameters: bool) -> _Items:
    items = measure._values.items() if include_parameters else ()
    # Under torch.compile, `float.hex` specializes a symbolic float to a constant.
    return tuple(
        [
            (
                name,
                tuple([float.hex(x) for x in value])
                if isinstance(value, tuple)
                else float.hex(value),
            )
            for name, value in items
            if value is not None
        ]
    )


def _parse_items(items: _Items) -> Values:
    return {
        name: float.fromhex(x) if isinstance(x, str) else list(map(float.fromhex, x))
        for name, x in items
    }


@mark_constant
def _encode_description(
    name: str, identifier: str | None, items: _Items, modifiers: tuple[tuple[str, _Items], ...]
) -> str:
    import json  # not at start-up

    description = {
        "version": _VERSION,
        "name": name,
        "id": identifier,
        "parameters": _parse_items(items),
        "modifiers": [{"name": key, "parameters": _parse_items(x)} for key, x in modifiers],
    }
    return json.dumps({key: value for key, value in description.items() if value})


def _find_measure(name: str, identifier: str | None) -> Measure:
    if identifier is not None and (measure := USER_MEASURES.get(identifier)) is not None:
        return measure
    measure = get_registered_measures().get(name)
    if measure is None:
        raise ValueError(
            f"measure {name!r} is not defined in this process: "
            "import the module that defines it with @ioukit.measure before loading"
        )
    if identifier is not None and is_built_in(measure):
        raise ValueError(
            f"measure {name!r} was defined by a user, but that name is built in: "
            "rename the function so that another process can load it"
        )
    return measure


def _read_values(
    entry: dict[str, Any], signature: Signature, remaining: Iterator[float] | None
) -> Values:
    if remaining is None:
        return dict(entry.get("parameters", {}))
    count = len(signature.flat_names)
    values = list(islice(remaining, count))
    if len(values) != count:
        raise ValueError(f"{entry['name']} takes {count} parameter values; got {len(values)}")
    return signature.unflatten_values(values)
