"""Measures derived from other measures. The result is one formula, and so one kernel."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from ioukit._geometry.shape import Shape
from ioukit._graph.program import Record
from ioukit._graph.scalar import Scalar
from ioukit._measure.core import Measure
from ioukit._measure.definition import Definition
from ioukit._measure.parameters import Signature, Values, format_parameters
from ioukit._measure.programs import Formula, Lineage, cache_per_formula, get_formula_by_key
from ioukit._measure.registry import get_measure
from ioukit._utils.names import make_choice_error

Bounds = tuple[float | None, float | None]
"""`low` and `disjoint_max`."""


class TracedMeasure(NamedTuple):
    """A formula with its traced parameters, which a modifier's rule calls on two shapes."""

    formula: Formula
    parameters: Record

    def __call__(self, a: Shape, b: Shape) -> Scalar:
        return self.formula.compute_value(a, b, self.parameters)


class Modifier:
    """A transformation of measures, such as Inner-IoU.

    Args:
        public: The function that users call, `public(measure, **parameters)`.
        rule: The function that is traced, `rule(base, a, b, **parameters)`.
        get_bounds: Returns the result's bounds, given the base formula.
        limits: As for `measure`.
        inline: As for `measure`.
    """

    def __init__(
        self,
        public: Callable[..., Measure],
        rule: Callable[..., Scalar],
        get_bounds: Callable[[Formula], Bounds],
        limits: str,
        inline: Sequence[str] = (),
    ) -> None:
        public.__module__ = "ioukit"  # the module that pickles refer to
        self.public = public
        self.name = public.__name__
        self.rule = rule
        self.get_bounds = get_bounds
        self.signature = Signature(public, 1, limits, inline)
        MODIFIERS[self.name] = self

    def __call__(self, base: Measure | str, **values: Any) -> Measure:
        measure = get_measure(base)
        values = self.signature.update_values(self.signature.defaults, values)
        return ModifiedMeasure(self, measure, values)


MODIFIERS: dict[str, Modifier] = {}


@cache_per_formula
def _get_modified_formula(base_key: str, modifier_name: str, inline: bool) -> Formula:
    base = get_formula_by_key(base_key)
    modifier = MODIFIERS[modifier_name]
    signature, base_count = modifier.signature, base.parameter_count

    def apply_rule(a: Shape, b: Shape, *parameters: Scalar) -> Scalar:
        values = signature.unflatten_values(parameters[base_count:])
        return modifier.rule(TracedMeasure(base, parameters[:base_count]), a, b, **values)

    return Formula(
        f"{modifier_name}_{base.name}",
        apply_rule,
        base_count + signature.min_count,
        *modifier.get_bounds(base),
        base.loss_only,
        inlined=signature.get_inlined_defaults(signature.min_count, base_count) if inline else {},
        lineage=base.lineage.modified.setdefault((modifier_name, inline), Lineage()),
    )


class _ModifiedDefinition(Definition):
    def __init__(self, modifier: Modifier, base: Measure) -> None:
        self._modifier_name, self._base = modifier.name, base
        self.name = f"{modifier.name}_{base.name}"
        self.signature = modifier.signature
        definition = base._definition
        self.function, self.declarations = definition.function, definition.declarations
        self.docstring = f"`{modifier.name}` applied to: {definition.docstring}"
        self.module, self.built_in = definition.module, definition.built_in

    def get_formula(self, inline: bool, parameter_count: int) -> Formula:
        return _get_modified_formula(self._base._formula.key, self._modifier_name, inline)


class ModifiedMeasure(Measure):
    """Its parameters are the base's and then the modifier's, which shadow equal names."""

    _base: Measure

    def __init__(self, modifier: Modifier, base: Measure, values: Values) -> None:
        super().__init__(_ModifiedDefinition(modifier, base), values)
        self._modifier = modifier
        self._base = base
        base_values = base._flat_values
        self._flat_values = None if base_values is None else (*base_values, *values.values())

    @property
    def parameters(self) -> Values:
        return {**self._base.parameters, **self._values}

    def _make_missing_error(self) -> ValueError:
        return self._base._make_missing_error()

    def using(self, **parameters: Any) -> Measure:
        for name in parameters:
            if name not in self.parameters:
                error = make_choice_error(f"a parameter of {self.name}", name, self.parameters)
                raise TypeError(*error.args)
        values = {name: parameters.get(name, value) for name, value in self._values.items()}
        base_values = {name: value for name, value in parameters.items() if name not in values}
        base = self._base.using(**base_values) if base_values else self._base
        return self._modifier(base, **values)

    def __repr__(self) -> str:
        return f"{self._modifier.name}({self._base!r}, {format_parameters(self._values)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(self._modifier.public, **self._values), (self._base,)
