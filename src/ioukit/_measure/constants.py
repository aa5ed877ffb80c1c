"""Prove that formulas read only constants, so that a call need not trace them again.

The proof is conservative: a formula that fails it is only slower to call.
"""

import dis
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import call, is_
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType, NoneType
from typing import Any

import numpy as np

_IMMUTABLE_TYPES = (NoneType, bool, int, float, str, range, np.ufunc)
_PURE_BUILTINS = (
    *(abs, all, any, bool, enumerate, float, int, isinstance, len, list, map, max, min),
    *(pow, range, reversed, round, sorted, sum, tuple, zip),
)
_STATEFUL_OPERATIONS = ("IMPORT_NAME", "LOAD_NAME", "STORE_GLOBAL")
_UNBOUND = object()


class Bindings:
    """The variables that functions and their helpers load, and the objects bound to them."""

    def __init__(self, functions: Iterable[FunctionType]) -> None:
        self._readers: dict[tuple[int, str], Callable[[], object]] = {}
        self._values: dict[tuple[int, str], object] = {}
        self._helpers: set[FunctionType] = set()
        try:
            self.are_constant = all(map(self._reads_only_constants, functions))
        except ValueError:  # a closure's variable is not yet assigned
            self.are_constant = False

    def are_unchanged(self) -> bool:
        return all(map(is_, map(call, self._readers.values()), self._values.values()))

    def watch(self, owner: Any, name: str, default: object = _UNBOUND) -> Any:
        """Return a dict's item or another object's attribute, and compare it on later calls."""
        key, get_value = (id(owner), name), dict.get if type(owner) is dict else getattr
        self._readers[key] = partial(get_value, owner, name, default)
        return self._values.setdefault(key, self._readers[key]())

    def _is_constant(self, value: Any) -> bool:
        if type(value) is tuple:
            return all(map(self._is_constant, value))
        if not isinstance(value, BuiltinFunctionType | FunctionType | type):
            is_measure = hasattr(type(value), "_formula")
            return is_measure or type(value) in _IMMUTABLE_TYPES or isinstance(value, np.number)
        package = str(value.__module__).partition(".")[0]
        if package in ("ioukit", "math") or value in _PURE_BUILTINS or value in self._helpers:
            return True
        if not isinstance(value, FunctionType) or vars(value):
            return False
        self._helpers.add(value)
        keywords = self.watch(value, "__kwdefaults__") or {}
        defaults = self.watch(value, "__defaults__"), *[self.watch(keywords, x) for x in keywords]
        return self._is_constant(defaults) and self._reads_only_constants(value)

    def _reads_only_constants(self, function: Any) -> bool:
        code = self.watch(function, "__code__")
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        value: object = None  # what the previous instruction loaded
        for opname, name in _get_instructions(code):
            is_variable = opname == "LOAD_ATTR" and (
                isinstance(value, ModuleType) or name in getattr(value, "__dict__", ())
            )
            if is_variable:  # such as np.pi
                value = self.watch(value, name)
            elif not self._is_constant(value) or opname in _STATEFUL_OPERATIONS:
                return False
            elif opname == "LOAD_GLOBAL":
                builtin = function.__builtins__.get(name, _UNBOUND)
                value = self.watch(function.__globals__, name, builtin)
            elif opname.endswith("_DEREF") and name in cells:
                value = self.watch(cells[name], "cell_contents")
                if opname != "LOAD_DEREF":
                    return False
            else:
                value = _UNBOUND if opname == "LOAD_ATTR" and name.startswith("__") else None
        return True


def _get_instructions(code: CodeType) -> Iterator[tuple[str, Any]]:
    """Yield the operation and the argument of each instruction, in nested functions too."""
    for instruction in dis.get_instructions(code):
        if instruction.opname != "EXTENDED_ARG":
            yield instruction.opname, instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _get_instructions(constant)
