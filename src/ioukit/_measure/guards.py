"""Trace a user's formula again when state that it captures has changed, as in a notebook.

A trace records the code that runs (`recording.py`). A snapshot then covers the state that this
code can read (`snapshot.py`), and each call compares it. State that a snapshot cannot cover is
refused at trace time.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

from ioukit._graph.scalar import Scalar
from ioukit._measure.programs import Formula, mark_constant
from ioukit._measure.recording import Recording, UnguardableStateError
from ioukit._measure.snapshot import Snapshot


class _Guard:
    """Starts a new revision of a formula whenever its snapshot is out of date."""

    def __init__(self, function: object, formula: Formula) -> None:
        self._function = function
        self._call_function = formula.function
        self._start_revision(replace(formula, function=self._trace))

    def get_formula(self) -> Formula:
        if not self._snapshot.is_current():
            self._start_revision(replace(self._formula))
        return self._formula

    def _start_revision(self, formula: Formula) -> None:
        self._formula = formula
        self._recording = Recording()
        self._consumed_object: str | None = None
        self._snapshot = Snapshot()  # nothing can be stale before the first trace

    def _trace(self, *arguments: Any) -> Scalar:
        was_current = self._snapshot.is_current()
        try:
            if self._consumed_object:  # once exhausted, it would give repeatable traces
                raise UnguardableStateError(self._consumed_object)
            value = self._recording.run(self._call_function, *arguments)
            # Taken afterwards, so that the formula's own side effects do not count as changes.
            snapshot = Snapshot.take(self._function, self._recording)
            if description := next(iter(snapshot.skipped_objects), None):
                is_repeatable = self._is_repeatable(value, arguments)
                snapshot = Snapshot.take(self._function, self._recording)
                if not is_repeatable:
                    self._snapshot, self._consumed_object = snapshot, description
                    raise UnguardableStateError(description)
        except UnguardableStateError as error:
            self._recording.refused_calls.clear()
            name = self._formula.name
            raise TypeError(
                f"{name} {error}. A formula is traced once, and a change to this state cannot be "
                f"detected. Make the value a parameter, as in `def {name}(a, b, *, value=1.0)`, "
                "and set it with .using(value=...)"
            ) from None
        if was_current:
            self._snapshot = snapshot
        return value

    def _is_repeatable(self, value: Scalar, arguments: Sequence[Any]) -> bool:
        """Trace again, to detect an iterator or a generator that a computed key reaches."""
        try:
            repeated = self._recording.run(self._call_function, *arguments)
        except Exception:
            return False
        if isinstance(value, Scalar):
            return repeated is value  # equal expressions are one node
        return repr(repeated) == repr(value)


_GUARDS: WeakValueDictionary[str, _Guard] = WeakValueDictionary()
"""By lineage key. Each revision owns its guard, through its `function`."""


def add_guard(function: object, formula: Formula) -> None:
    """Guard the state that `function`, which `formula` calls, captures."""
    _GUARDS[formula.lineage.key] = _Guard(function, formula)


@mark_constant
def get_guarded_formula(lineage_key: str) -> Formula:
    """Return a guarded formula's current revision."""
    return _GUARDS[lineage_key].get_formula()
