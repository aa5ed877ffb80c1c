"""Formulas, and the programs that add edge cases and loss modes to them."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Concatenate
from weakref import WeakValueDictionary

from ioukit._geometry.formats import FORMATS
from ioukit._geometry.shape import NoMeaningError, Shape
from ioukit._graph.autodiff import differentiate
from ioukit._graph.lists import reduce_all, reduce_sum
from ioukit._graph.operations import CONDITIONS
from ioukit._graph.program import Program, Record, sort_topologically, trace
from ioukit._graph.scalar import (
    ONE,
    ZERO,
    Scalar,
    Value,
    as_number,
    downcast,
    is_finite,
    log,
    logical_all,
    maximum,
    propagate_nan,
    ratio,
    stop_gradient,
    total,
    where,
)
from ioukit._utils.names import make_choice_error

MODES = ("linear", "square", "log")
_LOG_FLOOR = 1e-6


_serial_numbers = itertools.count()


class Lineage:
    """The revisions of one formula. A change to captured state starts a new revision.

    A measure owns its lineage, and a lineage owns only its latest revision. The registries are
    weak, so formulas and their programs are freed once they are superseded or unused.
    """

    latest: "Formula"

    def __init__(self) -> None:
        self.key = str(next(_serial_numbers))
        self.modified: dict[tuple[str, bool], Lineage] = {}
        """The lineages that modifiers derive from this one, by modifier name and inlining."""
        _LINEAGES[self.key] = self


@dataclass(eq=False, slots=True, weakref_slot=True)
class Formula:
    """A function of two shapes and a flat list of parameters, with what it declares."""

    name: str
    function: Callable[..., Scalar]
    parameter_count: int
    """How many numbers kernels take."""
    low: float | None
    disjoint_max: float | None
    loss_only: bool = False
    at_most_iou: bool = False
    built_in: bool = False
    inlined: Mapping[int, float] = field(default_factory=dict)
    """The parameters, by position, that this variant traces as constants, whatever is passed."""
    lineage: Lineage = field(default_factory=Lineage)
    key: str = field(init=False)
    """Identifies this revision in this process, where `torch.compile` passes only constants."""
    derived: dict[Any, Any] = field(init=False, default_factory=dict)
    """The results that `cache_per_formula` stores."""

    def __post_init__(self) -> None:
        self.key = f"{self.name}:{next(_serial_numbers)}:{self.lineage.key}"
        self.lineage.latest = FORMULAS[self.key] = self

    def bind_parameters(self, parameters: Sequence[Value]) -> Record:
        return [as_number(self.inlined.get(i, x)) for i, x in enumerate(parameters)]

    def compute_value(self, a: Shape, b: Shape, parameters: Sequence[Value]) -> Scalar:
        return self.function(a, b, *self.bind_parameters(parameters))

    def check_mode(self, mode: str) -> None:
        if not isinstance(mode, str) or mode not in MODES:
            raise make_choice_error("mode", mode, MODES)
        if mode != "linear" and self.low is None:
            raise ValueError(f"mode={mode!r} needs a lower bound, and {self.name} declares none")

    def check_ranks(self, use: str) -> None:
        if self.loss_only:
            raise ValueError(f"{self.name} is only a loss: it does not rank pairs, as {use} needs")


FORMULAS: WeakValueDictionary[str, Formula] = WeakValueDictionary()
_LINEAGES: WeakValueDictionary[str, Lineage] = WeakValueDictionary()


def get_formula_by_key(key: str) -> Formula:
    """Return the formula with this key, or its latest revision if that one has been freed."""
    try:
        return FORMULAS[key]
    except KeyError:
        lineage = _LINEAGES.get(key.rpartition(":")[2])
    if lineage is None:
        raise KeyError(f"no formula has the key {key!r}: its measure has been freed")
    return lineage.latest


def mark_constant[Function: Callable[..., Any]](function: Function) -> Function:
    """Make `torch.compile` call a function of constants at compile time, and not trace it.

    This is `torch.compiler.assume_constant_result`, without the import of torch.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


def cache_per_formula[**P, Result](
    build: Callable[Concatenate[str, P], Result],
) -> Callable[Concatenate[str, P], Result]:
    """Cache a function whose first argument is a formula key, and free results with the formula.

    `torch.compile` treats the result as a constant, so the arguments must be constants too.
    """

    def get_result(key: str, /, *args: P.args, **kwargs: P.kwargs) -> Result:
        formula = get_formula_by_key(key)
        cache_key = (build, args, *kwargs.items()) if kwargs else (build, args)
        result: Result | None = formula.derived.get(cache_key)
        if result is None:
            result = formula.derived.setdefault(cache_key, build(formula.key, *args, **kwargs))
        return result

    return mark_constant(get_result)


def _compute_loss(value: Scalar, mode: str, low: float | None) -> Scalar:
    if mode == "linear":
        return 1 - value
    if low is not None and low < 0:
        value = ratio(value - low, ONE - low)  # both terms round equally, so 1 maps to 1
    return 1 - value * value if mode == "square" else -log(maximum(value, _LOG_FLOOR))


def _compute_inversion_penalty(pred: Shape, target: Shape) -> Scalar:
    """Return a term whose gradient restores an inverted prediction to a positive size."""
    if not pred.signed_sides:
        return ZERO
    # Not a maximum: the full gradient must act at size 0, or the box would not grow.
    inverted = total(where(side <= 0, -side, 0) for side in pred.signed_sides)
    return ratio(inverted, inverted + total(target.sides))


def reads_inputs(value: Scalar, inputs: Record) -> bool:
    """Return whether `value` is computed from any of `inputs`, other than through a condition."""
    nodes = sort_topologically([value], lambda x: () if x.op in CONDITIONS else x.args)
    return not set(nodes).isdisjoint(inputs)


@cache_per_formula
def get_pair_program(
    key: str, fmt_name: str, mode: str | None = None, weighted: bool = False
) -> Program:
    """Return the program of a pair's measure, or of its loss if `mode` is set.

    Its inputs are a, b and, if `weighted`, a weight. For masks, a and b are replaced by three
    numbers: their areas and their intersection.
    """
    formula, fmt = get_formula_by_key(key), FORMATS[fmt_name]

    def compute_outputs(inputs: list[Record], parameters: Record) -> list[Record]:
        first, second, *weights = inputs
        if fmt.is_mask:
            intersection, *weights = weights
            first, second = [*first, *intersection], [*second, *intersection]
        ignored = weights[0][0] == 0 if weighted else None

        def mask_invalid(fields: Record) -> tuple[Record, Scalar]:
            """Replace non-finite and ignored shapes by zeros, and return a NaN marker too."""
            is_valid = reduce_all(logical_all(map(is_finite, fmt.merge_fields(fields))))
            nan_marker = where(is_valid, 0, math.nan)
            if ignored is not None:
                is_valid, nan_marker = is_valid & ~ignored, where(ignored, 0, nan_marker)
            return [where(is_valid, x, 0) for x in fields], nan_marker

        (a_fields, a_marker), (b_fields, b_marker) = mask_invalid(first), mask_invalid(second)
        a, b = fmt.decode_shape(a_fields), fmt.decode_shape(b_fields)
        try:
            value = formula.compute_value(a, b, parameters)
        except NoMeaningError as requirement:
            raise fmt.make_unsupported_error(formula.name, requirement) from None
        has_box, is_comparable = True, not fmt.is_mask  # masks with equal fields may differ
        if fmt.keypoint_count:
            # The edge cases of boxes apply only as far as the formula reads the boxes.
            has_box = reads_inputs(value, first[:4])
            is_comparable = not reads_inputs(value, [*first[4:], *second[4:]])
        if mode is not None:
            penalty = _compute_inversion_penalty(a, b) if has_box else ZERO
            value = _compute_loss(value, mode, formula.low) + penalty
        value = downcast(value)
        if is_comparable:
            is_equal = fmt.are_equal(a_fields, b_fields) & (a.size > 0)
            value = where(is_equal, stop_gradient(value), value)
        sources = map(reduce_sum, [*fmt.merge_fields(first), *fmt.merge_fields(second)])
        nan_marker = a.mark_invalid(a_marker) + b.mark_invalid(b_marker)
        value = propagate_nan(value, nan_marker, sources)
        return [[value if ignored is None else where(ignored, 0, weights[0][0] * value)]]

    if fmt.is_mask:
        return trace(compute_outputs, [1] * (3 + weighted), formula.parameter_count)
    return fmt.trace(compute_outputs, 2, [1] * weighted, formula.parameter_count)


@cache_per_formula
def get_gradient_program(key: str, fmt_name: str, mode: str) -> Program:
    """Return the program of a pair's loss gradient with respect to its first shape."""
    loss = get_pair_program(key, fmt_name, mode, False)

    def compute_outputs(inputs: list[Record], parameters: Record) -> list[Record]:
        return [differentiate(loss(inputs, parameters)[0], [ONE], inputs[0])]

    return loss.retrace(compute_outputs)
