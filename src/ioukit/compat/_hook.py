"""The base class of the callables that an adapter attaches to a model."""

from contextvars import copy_context
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NoReturn

import torch

from ioukit.compat import restore_hook

HOOK_CLASSES: dict[tuple[str, int], type] = {}
"""The class for each stored name and state version."""


class Hook:
    """Pickles as its `stored_name`, the state version and its attributes.

    Those names are therefore a stored format. Attach the hook itself, never one of its
    bound methods, which would pickle under the method's private name. Cached properties are
    derived from the installed framework, and are not stored.
    """

    stored_name: ClassVar[str] = ""
    state_version: ClassVar[int] = 2

    def __init_subclass__(cls) -> None:
        if cls.stored_name:
            HOOK_CLASSES.setdefault((cls.stored_name, cls.state_version), cls)

    def __reduce__(self) -> tuple[Any, ...]:
        state = {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(type(self), name, None), cached_property)
        }
        # The state is set after construction, since it may refer back to the model.
        return restore_hook, (self.stored_name, self.state_version), state


class ReboundHook(Hook):
    """Runs a copy of a framework's code, which `_bind_code` makes with `rebind_globals`.

    A context variable that `_run_code` sets lasts for that call only.
    """

    def __post_init__(self) -> None:
        self._bind_code()  # raises now, instead of at the first training step

    @cached_property
    def bound_code(self) -> Any:
        return self._bind_code()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # torch.compile would confuse a rebound function with its original.
        return torch.compiler.disable(self._run_in_context)(*args, **kwargs)

    def _run_in_context(self, *args: Any, **kwargs: Any) -> Any:
        return copy_context().run(self._run_code, *args, **kwargs)

    def _bind_code(self) -> Any:
        raise NotImplementedError

    def _run_code(self, *args: Any, **kwargs: Any) -> Any:
        return self.bound_code(*args, **kwargs)


@dataclass(eq=False)
class UnsupportedCall(Hook):
    """Replaces a method that would silently discard the adapter."""

    stored_name = "unsupported_call"
    reason: str

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise make_unsupported_error(self.reason)


def make_unsupported_error(reason: str) -> RuntimeError:
    return RuntimeError(f"the adapter cannot take effect: {reason}")
