"""The internal interface through which other layers read a measure."""

from ioukit._measure.core import Measure
from ioukit._measure.definition import get_length_names
from ioukit._measure.parameters import Values
from ioukit._measure.plans import PlanCache
from ioukit._measure.programs import Formula


def get_formula(measure: Measure) -> Formula:
    """Return the measure's current formula."""
    return measure._formula


def get_parameter_values(measure: Measure) -> tuple[float, ...]:
    """Return the parameters as kernels take them. Raises if a required one is unset."""
    return measure._parameters


def get_plan_cache(measure: Measure) -> PlanCache:
    """Return the measure's call plans, which operators built on it may add to."""
    return measure._plans


def get_length_parameters(measure: Measure) -> Values:
    """Return the parameters that are lengths in coordinate units. An unset one is None."""
    while (base := measure._base) is not None:
        measure = base
    values = measure.parameters
    return {name: values[name] for name in get_length_names(measure._definition.declarations)}


def uses_feature_map_units(measure: Measure) -> bool:
    """Return whether the measure expects coordinates in feature-map cells, not pixels."""
    return measure._definition.declarations.get("feature_map_units", False)


def is_built_in(measure: Measure) -> bool:
    """Return whether the measure, under any modifiers, is one of ioukit's."""
    return measure._definition.built_in
