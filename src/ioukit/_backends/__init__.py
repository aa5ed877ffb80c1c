"""The registry of back ends, which run programs on arrays. `protocol.py` is their interface."""

import sys

import numpy as np

from ioukit._backends import numpy as numpy_backend
from ioukit._backends.protocol import Backend

__all__ = ["Backend", "get_backend"]


def get_backend(x: object) -> Backend:
    """Return the back end for `x`. A framework is used only if the user has imported it."""
    if type(x) is not np.ndarray and isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ())):
        import ioukit._backends.torch.backend as torch_backend

        return torch_backend
    return numpy_backend
