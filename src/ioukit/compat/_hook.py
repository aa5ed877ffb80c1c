"""The base class of the callables that an adapter attaches to a model."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NoReturn

from ioukit.compat import _STATE_VERSION, restore_hook


class Hook:
    """Pickles as its `stored_name`, the state version and its attributes.

    The attribute names are therefore a stored format. Attach the hook itself, never one of its
    bound methods, which would pickle under the method's private name. Cached properties are
    derived from the installed framework, and are not stored.
    """

    stored_name: ClassVar[str]

    def __reduce__(self) -> tuple[Any, ...]:
        state = {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(type(self), name, None), cached_property)
        }
        # The state is set after construction, since it may refer back to the model.
        return restore_hook, (self.stored_name, _STATE_VERSION), state


@dataclass(eq=False)
class UnsupportedCall(Hook):
    """Replaces a method that would silently discard the adapter."""

    stored_name = "unsupported_call"
    reason: str

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise make_unsupported_error(self.reason)


def make_unsupported_error(reason: str) -> RuntimeError:
    return RuntimeError(f"the adapter cannot take effect: {reason}")
