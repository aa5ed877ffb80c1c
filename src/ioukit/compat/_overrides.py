"""Run a framework's own code with some global names replaced, for one object only."""

import inspect
import sys
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from types import CellType, CodeType, FunctionType
from typing import Any

from ioukit.compat._hook import make_unsupported_error

type Wrappers = Mapping[str, Callable[[Any], Any]]
"""For each global name, a function from its value to its replacement."""
type ClassAdapter = Callable[[type], dict[str, Any]]
"""Returns further attributes for the copy of a class."""

_FOREIGN_PACKAGES = sys.stdlib_module_names | {"ioukit", "numpy", "scipy", "torch"}
_WAS_CALLED = ContextVar[bool]("was_called")


def _iterate_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_names(constant)


def _get_globals(function: FunctionType) -> dict[str, Any]:
    namespace = function.__globals__
    return {x: namespace[x] for x in _iterate_names(function.__code__) if x in namespace}


def _get_cells(function: FunctionType) -> dict[int, Any]:
    """Return the closure's values by index. A decorator holds the decorated function there."""
    values = {}
    for index, cell in enumerate(function.__closure__ or ()):
        if function.__code__.co_freevars[index] != "__class__":
            with suppress(ValueError):  # the cell is empty
                values[index] = cell.cell_contents
    return values


def _get_methods(cls: type) -> dict[str, Any]:
    return {
        name: x.__func__ if isinstance(x, staticmethod | classmethod) else x
        for name, x in vars(cls).items()
    }


def _find_callers(root: Any, names: Container[str], follows_classes: bool) -> set[Any]:
    """Return the functions and classes, from `root` on, that lead to one of the global `names`."""
    referrers: dict[Any, list[Any]] = {root: []}
    pending, direct_callers = [root], []
    kinds = (FunctionType, type) if follows_classes else FunctionType
    while pending:
        node = pending.pop()
        if isinstance(node, type):
            bases, values = list(node.__bases__), list(_get_methods(node).values())
        else:
            variables = _get_globals(node)
            bases, values = [], [x for name, x in variables.items() if name not in names]
            if len(values) < len(variables):
                direct_callers.append(node)
            values += _get_cells(node).values()
        for value in bases + [x for x in values if isinstance(x, kinds)]:
            if str(value.__module__).partition(".")[0] not in _FOREIGN_PACKAGES:
                if value not in referrers:
                    pending.append(value)
                referrers.setdefault(value, []).append(node)
    callers = set()
    while direct_callers:
        if (node := direct_callers.pop()) not in callers:
            callers.add(node)
            direct_callers += referrers[node]
    return callers


def refers_to_global(root: Any, name: str) -> bool:
    """Return whether a function or class leads to the global `name`, also through classes."""
    return isinstance(root, FunctionType | type) and bool(_find_callers(root, [name], True))


def rebind_globals(root: Any, wrappers: Wrappers, adapt_class: ClassAdapter | None = None) -> Any:
    """Return a copy of a function or class that sees the globals in `wrappers` replaced.

    Every function on the way to such a name is copied too, and no module is modified. A class is
    copied as a subclass. Classes that the code refers to are followed only with `adapt_class`.
    Raises if the code leads to none of the names.
    """
    callers = _find_callers(root, wrappers, adapt_class is not None)
    if not callers:
        raise make_unsupported_error(f"{root.__qualname__} does not call {' or '.join(wrappers)}")
    copies: dict[Any, Any] = {}

    def is_caller(value: Any) -> bool:
        return isinstance(value, FunctionType | type) and value in callers

    def copy_function(function: FunctionType) -> None:
        namespace, closure = dict(function.__globals__), list(function.__closure__ or ())
        cells = {i: x for i, x in _get_cells(function).items() if is_caller(x)}
        closure = [CellType() if i in cells else x for i, x in enumerate(closure)]
        copies[function] = result = FunctionType(
            function.__code__, namespace, None, function.__defaults__, tuple(closure)
        )
        result.__kwdefaults__ = function.__kwdefaults__
        for index, value in cells.items():
            closure[index].cell_contents = get_copy(value)
        for name, value in _get_globals(function).items():
            namespace[name] = wrappers[name](value) if name in wrappers else get_copy(value)

    def copy_class(cls: type) -> None:
        # In this order, `super()` in a method of `cls` reaches the copy of its base class.
        bases = cls, *(get_copy(x) for x in cls.__bases__ if is_caller(x))
        result = copies.setdefault(cls, type(cls.__name__, bases, {}))
        for name, method in _get_methods(cls).items():
            if is_caller(method):
                member, copied = vars(cls)[name], get_copy(method)
                setattr(result, name, copied if member is method else type(member)(copied))
        for name, value in adapt_class(result).items() if adapt_class else ():
            setattr(result, name, value)

    def get_copy(value: Any) -> Any:
        if not is_caller(value):
            return value
        if value not in copies:
            copy_class(value) if isinstance(value, type) else copy_function(value)
        return copies[value]

    return get_copy(root)


def make_view(instance: Any, cls: type) -> Any:
    """Return an instance of `cls` that shares its attributes with `instance`.

    The copy of a class cannot be pickled, so `instance` keeps its own.
    """
    view: Any = object.__new__(cls)
    object.__setattr__(view, "__dict__", vars(instance))
    return view


def check_attribute_is_used(owner: object, name: str) -> None:
    """Raise unless a method of `owner` refers to `name`, so that replacing it has an effect."""
    members = (x for cls in type(owner).__mro__ for x in vars(cls).values())
    methods = (inspect.unwrap(x) for x in members if isinstance(x, FunctionType))
    if not any(name in _iterate_names(x.__code__) for x in methods if hasattr(x, "__code__")):
        raise make_unsupported_error(f"{type(owner).__name__} never calls {name}")


class ReboundMethod:
    """A method of `instance` under `rebind_globals`, also where it calls `super()`.

    A subclass may bypass the replacements. So they call `record_call`, and a call that reaches none
    raises, unless `is_empty` is true of its result.
    """

    def __init__(
        self,
        instance: Any,
        name: str,
        wrappers: Wrappers,
        is_empty: Callable[[Any], bool] = lambda result: False,
    ) -> None:
        self._instance, self._name, self._is_empty = instance, name, is_empty
        self._reason = f"{type(instance).__name__}.{name} does not call {' or '.join(wrappers)}"
        self.cls = rebind_globals(type(instance), wrappers)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call_as(self.cls, *args, **kwargs)

    def call_as(self, cls: type, /, *args: Any, **kwargs: Any) -> Any:
        """`cls` is `self.cls` or a subclass."""
        _WAS_CALLED.set(False)
        result = getattr(cls, self._name)(make_view(self._instance, cls), *args, **kwargs)
        if not (_WAS_CALLED.get() or self._is_empty(result)):
            raise make_unsupported_error(self._reason)
        return result


def record_call() -> None:
    _WAS_CALLED.set(True)
