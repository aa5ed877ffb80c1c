"""Run a framework's own code with one global name replaced, for one object only."""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from ioukit.compat._hook import make_unsupported_error


def _references_name(function: Any, name: str) -> bool:
    if not isinstance(function, FunctionType):
        return False
    return name in inspect.unwrap(function).__code__.co_names


def check_attribute_is_used(owner: object, name: str) -> None:
    """Raise unless a method of `owner` refers to `name`, so that replacing it has an effect."""
    methods = (method for cls in type(owner).__mro__ for method in vars(cls).values())
    if not any(_references_name(method, name) for method in methods):
        raise make_unsupported_error(f"{type(owner).__name__} never calls {name}")


def find_calling_method(cls: type, name: str) -> FunctionType:
    """Return the method of `cls`, inherited or not, that refers to the global `name`."""
    attributes: dict[str, FunctionType] = {}
    for base in reversed(cls.__mro__):
        attributes |= vars(base)
    for method in reversed(attributes.values()):  # those of subclasses first
        if _references_name(method, name):
            return method
    raise make_unsupported_error(f"{cls.__name__} does not call {name}")


def rebind_globals(function: Callable[..., Any], **replacements: Any) -> Callable[..., Any]:
    """Return an undecorated copy of `function` that sees `replacements` as global variables.

    Raises unless it refers to at least one of them. The function's module is not modified.
    """
    original = inspect.unwrap(function)
    if not any(_references_name(original, x) and x in original.__globals__ for x in replacements):
        names = " or ".join(replacements)
        raise make_unsupported_error(f"{function.__qualname__} does not call {names}")
    namespace = original.__globals__ | replacements
    result = FunctionType(
        original.__code__, namespace, None, original.__defaults__, original.__closure__
    )
    result.__kwdefaults__ = original.__kwdefaults__
    return result


def override_inherited_method(instance: Any, method_name: str, **replacements: Any) -> None:
    """Apply `rebind_globals` to a method of one instance, even where `super()` calls it.

    `super()` ignores instance attributes, so the instance gets a new class, whose method
    resolution order has the override just before the base class that defines the method. A call
    that never reaches the override raises.
    """
    cls = type(instance)
    owners = [
        base
        for base in cls.__mro__
        if any(_references_name(vars(base).get(method_name), name) for name in replacements)
    ]
    error_reason = f"{cls.__name__}.{method_name} does not call {' or '.join(replacements)}"
    if not owners:
        raise make_unsupported_error(error_reason)
    rebound_method = rebind_globals(vars(owners[0])[method_name], **replacements)
    call_count = 0

    def count_call(*args: Any, **kwargs: Any) -> Any:
        nonlocal call_count
        call_count += 1
        return rebound_method(*args, **kwargs)

    def check_call(self: Any, *args: Any, **kwargs: Any) -> Any:
        previous_count = call_count
        result = getattr(super(subclass, self), method_name)(*args, **kwargs)
        if call_count == previous_count:
            raise make_unsupported_error(error_reason)
        return result

    override = type(owners[0].__name__, (owners[0],), {method_name: count_call})
    bases = (override,) if cls is owners[0] else (cls, override)
    subclass: Any = type(cls.__name__, bases, {method_name: check_call})
    instance.__class__ = subclass
