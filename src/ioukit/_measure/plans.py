"""The cache that lets a repeated call skip validation and dispatch."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from numpy import ndarray

from ioukit._backends import get_backend
from ioukit._backends.protocol import Parameters, Plan, PlanKind
from ioukit._graph.program import Program
from ioukit._utils.switch import SWITCH

_MAX_PROMOTED_PAIRS = 32_768
"""Above this, a plan's extra pass to narrow the result costs more than the general path."""


class PlanCache:
    """Call plans, by the call's options and its first array's dtype, rank and device.

    A plan checks its own arguments, and returns None unless they are valid and match it. The caller
    then takes the general path, which raises the errors.
    """

    __slots__ = ("_get_version", "_plans", "_version")

    def __init__(self, get_version: Callable[[], object] | None = None) -> None:
        """The plans are dropped whenever `get_version` returns another object."""
        self._get_version = get_version
        self._version: object = None
        self._plans: dict[Hashable, Plan] = {}

    def find(self, options: Hashable, x: Any) -> Plan | None:
        # A compiler would guard on the dict, and recompile whenever it grew.
        if type(x) is not ndarray and get_backend(x).is_traced(()):
            return None
        if self._get_version and (version := self._get_version()) is not self._version:
            self._plans, self._version = {}, version
        try:
            return self._plans.get((options, x.dtype, x.ndim, x.device, SWITCH.revision))
        except (AttributeError, TypeError):  # not an array, or an unhashable option
            return None

    def run(self, options: Hashable, operands: Sequence[Any], *leading_arguments: Any) -> Any:
        """Return the call's result, or None if it needs the general path.

        The shortest calls use `find` directly, because this frame adds a fifth to their time.
        """
        plan = self.find(options, operands[0])
        return plan and plan(*leading_arguments, *operands)

    def _store(self, options: Hashable, x: Any, plan: Plan) -> None:
        self._plans[options, x.dtype, x.ndim, x.device, SWITCH.revision] = plan

    def add(
        self,
        options: Hashable,
        kind: PlanKind,
        program: Program,
        operands: Sequence[Any],
        parameters: Parameters,
    ) -> Plan | None:
        """Return the plan for validated operands, creating it if the back end supports them."""
        if not SWITCH.call_plans:
            return None
        x, plan = operands[0], self.find(options, operands[0])
        if plan is None and (plan := get_backend(x).make_plan(kind, program, operands, parameters)):
            self._store(options, x, plan)
        return plan

    def add_for_pair(
        self,
        options: Hashable,
        kind: PlanKind,
        program: Program,
        arguments: Sequence[Any],
        operands: Sequence[Any],
        parameters: Parameters,
    ) -> None:
        """Like `add`, but also plan for two `arguments` that were promoted to give `operands`."""
        plan, (x, y) = self.add(options, kind, program, operands, parameters), arguments
        if not (plan and type(x) is type(y) is type(operands[0]) and x.ndim == 2):
            return
        # With equal dtypes, only one that is never a working dtype is promoted, so the key is free.
        if x.dtype == y.dtype != operands[0].dtype:
            self._store(options, x, _make_promoting_plan(plan, kind, x))


def _make_promoting_plan(plan: Plan, kind: PlanKind, example: Any) -> Plan:
    backend, array_type, dtype = get_backend(example), type(example), example.dtype

    def run_promoted(a: Any, b: Any) -> Any:
        if not (type(a) is type(b) is array_type and b.dtype == dtype and b.ndim == 2):
            return None
        if a.shape[0] * (b.shape[0] if kind == "matrix" else 1) > _MAX_PROMOTED_PAIRS:
            return None
        a, b, result_dtype = backend.promote_types(a, b)
        result = plan(a, b)
        return None if result is None else backend.cast(result, result_dtype)

    return run_promoted
