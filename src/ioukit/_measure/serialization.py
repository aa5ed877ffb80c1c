"""A description of a measure that another process can load, as exported programs store it.

    {"version": 2, "name": "diou", "modifiers": [{"name": "inner"}]}

The parameter values are stored beside it, as one flat list.

A user's measure also has an "id". It selects the exact definition in the process that wrote the
description, even after the name is redefined. Any other process resolves the name.
"""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from ioukit._measure.accessors import is_built_in
from ioukit._measure.core import Measure
from ioukit._measure.definition import FunctionDefinition
from ioukit._measure.modifiers import MODIFIERS, ModifiedMeasure, Modifier
from ioukit._measure.programs import mark_constant
from ioukit._measure.registry import USER_MEASURES, get_registered_measures
from ioukit._migrations.measures import upgrade_parameter_values
from ioukit._utils.names import make_choice_error

_VERSION = 2


def serialize_measure(measure: Measure) -> str:
    """Return a measure's description as JSON. `torch.compile` can trace this call."""
    modifiers: tuple[str, ...] = ()
    while isinstance(measure, ModifiedMeasure):
        modifiers, measure = (measure._modifier.name, *modifiers), measure._base
    definition = measure._definition
    assert isinstance(definition, FunctionDefinition)
    return _encode_description(definition.name, definition.identifier, modifiers)


def deserialize_measure(text: str, parameter_values: Sequence[float]) -> Measure:
    """Return the measure for a description or a registered name, and `get_parameter_values`."""
    import json  # not at start-up

    description: dict[str, Any] = json.loads(text) if text.startswith("{") else {"name": text}
    if (version := description.get("version", 1)) not in (1, _VERSION):
        raise ValueError(
            f"a measure's description must have version 1 or {_VERSION}; got {version!r}. "
            "Upgrade ioukit"
        )
    measure = _find_measure(description["name"], description.get("id"))
    values = list(parameter_values)
    if version == 1 and is_built_in(measure):
        values = upgrade_parameter_values(measure.name, values)
    modifiers = [_find_modifier(entry["name"]) for entry in description.get("modifiers", ())]
    modifier_count = sum(len(modifier.signature.defaults) for modifier in modifiers)
    signature, count = measure._definition.signature, len(values) - modifier_count
    if count < signature.min_count or (
        count > signature.min_count and not signature.has_variable_count
    ):
        expected = signature.min_count + modifier_count
        raise ValueError(f"{measure.name} takes {expected} parameter values; got {len(values)}")
    if count:
        measure = measure.using(**signature.unflatten_values(values[:count]))
    remaining = iter(values[count:])
    for modifier in modifiers:
        measure = modifier.public(measure, *islice(remaining, len(modifier.signature.defaults)))
    return measure


@mark_constant
def _encode_description(name: str, identifier: str | None, modifiers: tuple[str, ...]) -> str:
    import json  # not at start-up

    entries = [{"name": modifier} for modifier in modifiers]
    description = {"version": _VERSION, "name": name, "id": identifier, "modifiers": entries}
    return json.dumps({key: value for key, value in description.items() if value})


def _find_modifier(name: str) -> Modifier:
    if name not in MODIFIERS:
        raise make_choice_error("a modifier", name, MODIFIERS)
    return MODIFIERS[name]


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
