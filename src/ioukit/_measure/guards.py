"""Start a new revision of a user's formula when state that it reads has changed, as in a notebook.

Equal expressions are one node. So each call runs the function again on the symbolic shapes of an
earlier trace, and compares the roots. A function that reads only unchanged constants skips that.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from ioukit._graph.scalar import Scalar
from ioukit._measure.constants import Bindings
from ioukit._measure.programs import Formula

type _Arguments = tuple[Any, ...]
"""Two shapes, and then the parameters."""

_called_functions: ContextVar[set[Any] | None] = ContextVar("called_functions", default=None)
"""The users' formulas that the current trace has run, or None outside a trace."""
latest_definition: dict[str, str] = {}
"""Its "key" changes with each new measure, which may replace one that a formula uses by name."""


@contextmanager
def suspend_guards() -> Iterator[set[Any]]:
    """Run users' formulas as plain functions, and collect them. The caller covers their state."""
    token = _called_functions.set(functions := set[Any]())
    try:
        yield functions
    finally:
        _called_functions.reset(token)


class Guard:
    """Holds the current revision of `formula`, which calls the user's `function`."""

    def __init__(self, function: Any, formula: Formula) -> None:
        self._functions = {function}
        """This formula's function, and those of the users' measures that it has called."""
        self._function, self._call_function = function, formula.function
        self._formula = replace(formula, function=self._trace)
        self._traces: dict[object, tuple[_Arguments, Scalar]] = {}
        """The arguments and the root of one trace for each kind of shape."""
        self._bindings = Bindings(())
        self._refused_trace: tuple[_Arguments, Scalar | None] | None = None

    def get_formula(self) -> Formula:
        bindings = self._bindings
        if bindings.are_constant and bindings.are_unchanged():
            return self._formula
        if _called_functions.get() is None:
            self._compare_traces()
            if bindings.are_constant:
                self._update_bindings()
        return self._formula

    def _compare_traces(self) -> None:
        for arguments, expected in list(self._traces.values()):
            if (root := self._try_run(arguments)) is not expected:
                self._formula, self._traces = replace(self._formula), {}
                if root is not None:  # otherwise the next trace raises the formula's own error
                    self._check_repeatable(arguments, root)
                return

    def _trace(self, *arguments: Any) -> Scalar:
        if (functions := _called_functions.get()) is not None:
            functions.add(self._function)
            return self._call_function(*arguments)
        root, kind = self._run(arguments), (type(arguments[0]), len(arguments[0].signed_sides))
        if kind not in self._traces:
            self._check_repeatable(arguments, root)
            self._traces[kind] = arguments, root
            self._update_bindings()
        return root

    def _run(self, arguments: _Arguments) -> Scalar:
        with suspend_guards() as functions:
            root = self._call_function(*arguments)
        self._functions = self._functions | functions
        return root

    def _try_run(self, arguments: _Arguments) -> Scalar | None:
        try:
            return self._run(arguments)
        except Exception:
            return None

    def _check_repeatable(self, arguments: _Arguments, root: Scalar) -> None:
        # A refusal lasts until the state changes, since an exhausted iterator gives equal traces.
        repeated, refused = self._try_run(arguments), self._refused_trace
        if repeated is not root or (refused and self._try_run(refused[0]) is refused[1]):
            self._refused_trace, name = (arguments, repeated), self._formula.name
            raise TypeError(
                f"{name} gave different formulas in two consecutive traces, so it reads state such "
                "as a random number, an iterator or the clock. Make the value a parameter, as in "
                f"`def {name}(a, b, *, value=1.0)`, and set it with .using(value=...)"
            )
        self._refused_trace = None

    def _update_bindings(self) -> None:
        bindings = Bindings(self._functions)
        if len(self._functions) > 1:
            bindings.watch(latest_definition, "key")
        self._bindings = bindings
