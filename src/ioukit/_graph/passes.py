"""Passes that prepare a program for a kernel. They preserve its values, not its gradients."""

from collections.abc import Callable, Container, Iterable
from functools import partial
from typing import Any

import numpy as np

from ioukit._graph import approximations, scalar
from ioukit._graph.operations import CONDITIONS, Op
from ioukit._graph.program import Program, sort_topologically
from ioukit._graph.scalar import Scalar, where

EXPANSIONS: dict[Op, Callable[..., Scalar]] = {
    Op.MINIMUM: lambda eps, x, y: where(x < y, x, y),
    Op.MAXIMUM: lambda eps, x, y: where(x > y, x, y),
    Op.NEVER_BELOW: lambda eps, x, bound: where(bound > x, bound, x),
    Op.STOP_GRADIENT: lambda eps, x: x,
    Op.EXPECT_POSITIVE: lambda eps, x: x,
    Op.CUSTOM_GRADIENT: lambda eps, x, derivative: scalar.constant(0, x.is_float64),
    Op.PROPAGATE_NAN: lambda eps, x, nan_marker, sources: x + nan_marker,
    Op.EXP: approximations.exp,
    Op.EXPM1: approximations.expm1,
    Op.LOG: approximations.log,
    Op.LOG1P: approximations.log1p,
    Op.SMALL_COS: approximations.small_cos,
    Op.SMALL_SIN: approximations.small_sin,
    Op.ATAN2_NONNEGATIVE: approximations.atan2_nonnegative,
}
"""(machine epsilon, *arguments) -> a composite operation's value in simpler operations."""


def expand_operations(program: Program, dtype: np.dtype[Any], keep: Op | None = None) -> Program:
    """Return the program in primitive operations (and `keep`) and literal constants."""
    limits = {False: np.finfo(dtype), True: np.finfo(np.float64)}
    is_mixed_precision = dtype != np.float64
    composites = EXPANSIONS.keys() - {keep}

    def make_constant(value: float | str, is_float64: bool) -> Scalar:
        number = getattr(limits[is_float64], value) if isinstance(value, str) else value
        return scalar.constant(number, is_float64 and is_mixed_precision)

    def apply(op: Op, *args: Scalar) -> Scalar:
        if op in (Op.UPCAST, Op.DOWNCAST) and not is_mixed_precision:
            return args[0]
        if op in composites:
            return EXPANSIONS[op](float(limits[args[0].is_float64].eps), *args)
        return scalar.apply(op, *args)

    # An expansion may use composite operations itself.
    while True:
        program = program.retrace(partial(program.replay, constant=make_constant, apply=apply))
        if not any(op in composites for op, _, _ in program.steps):
            return program


def expand_selected(program: Program, operations: Container[Op], eps: float) -> Program:
    """Return the program with only `operations` expanded, once."""

    def apply(op: Op, *args: Scalar) -> Scalar:
        return EXPANSIONS[op](eps, *args) if op in operations else scalar.apply(op, *args)

    return program.retrace(partial(program.replay, constant=scalar.constant, apply=apply))


def find_sources(roots: Iterable[Scalar]) -> dict[Scalar, frozenset[int]]:
    """Return the indices of the inputs that each node under the roots depends on."""
    sources: dict[Scalar, frozenset[int]] = {}
    for node in sort_topologically(roots):
        direct = {node.payload[0]} if node.op == Op.INPUT else set()
        sources[node] = frozenset(direct.union(*(sources[arg] for arg in node.args)))
    return sources


def find_per_input_terms(roots: Iterable[Scalar], input_count: int) -> list[list[Scalar]]:
    """For each input, return the last numbers that depend on that input alone.

    This is loop-invariant code motion: a matrix computes them for each element, not each pair.
    """
    roots = list(roots)
    sources = find_sources(roots)

    def is_term(node: Scalar) -> bool:
        return len(sources[node]) == 1 and node.op not in CONDITIONS and not node.outer

    frontier = sort_topologically(roots, lambda node: () if is_term(node) else node.args)
    return [[x for x in frontier if is_term(x) and i in sources[x]] for i in range(input_count)]
