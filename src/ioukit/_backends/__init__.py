"""The registry of back ends, which run programs on arrays. `protocol.py` is their interface."""

import sys
from collections.abc import Callable

import numpy as np

from ioukit._backends import numpy as numpy_backend
from ioukit._backends.protocol import Backend

__all__ = ["Backend", "get_backend"]


def _import_torch_backend() -> Backend:
    # torch.compile can trace an import statement, but not importlib.
    import ioukit._backends.torch.backend as backend

    return backend


_BACKENDS: tuple[tuple[str, str, Callable[[], Backend]], ...] = (
    ("torch", "Tensor", _import_torch_backend),
)
"""Each framework's module, the name of its array type, and its back end."""

numpy_backend.foreign_types.extend((module, name) for module, name, _ in _BACKENDS)


def get_backend(x: object) -> Backend:
    """Return the back end for `x`. A framework is used only if the user has imported it."""
    if type(x) is not np.ndarray:
        for module, type_name, import_backend in _BACKENDS:
            if isinstance(x, getattr(sys.modules.get(module), type_name, ())):
                return import_backend()
    return numpy_backend
