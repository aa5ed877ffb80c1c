"""The Measure class, and the internal interface through which other layers read a measure."""

from ioukit._measure.accessors import (
    get_formula,
    get_length_parameters,
    get_parameter_values,
    get_plan_cache,
    is_built_in,
    uses_feature_map_units,
)
from ioukit._measure.core import Measure, Mode, Reduction
from ioukit._measure.registry import get_measure, get_registered_measures, measure
from ioukit._measure.serialization import deserialize_measure, serialize_measure
