"""Trace a formula while its traced values print as their numbers for one pair of shapes."""

from collections.abc import Callable
from typing import Any

from ioukit._graph.errors import debug_evaluator
from ioukit._measure.definition import FunctionDefinition
from ioukit._measure.guards import suspend_guards


def trace_with_numbers(measure: Any, compute_pair: Callable[[FunctionDefinition], Any]) -> Any:
    """Return the measure's value. `compute_pair` runs any definition on the pair."""

    def run_formula(function: Callable[..., Any]) -> Any:
        function.__name__ = measure.name
        return compute_pair(FunctionDefinition(function, {}))

    shape = tuple(run_formula(lambda a, b: a.size + b.size).shape)
    if set(shape) - {1}:
        raise ValueError(f"a and b must be one pair of shapes; got pairs of shape {shape}")
    # Inputs are identified by position, so a node of one trace is a valid result of another.
    token = debug_evaluator.set(lambda node: run_formula(lambda a, b: node).item())
    try:
        with suspend_guards():
            return run_formula(lambda a, b: measure(a, b))
    finally:
        debug_evaluator.reset(token)
