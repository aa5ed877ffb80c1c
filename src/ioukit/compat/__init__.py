"""ioukit's measures inside other libraries: torchmetrics, torchvision, transformers, Ultralytics.

Import the module that you need. Only `torchmetrics` imports its library before it is given a model.
"""

from importlib import import_module
from typing import Any


def restore_hook(name: str, version: int) -> Any:
    """Create an empty adapter hook, whose state `pickle` then sets.

    The pickle of an adapted model refers to this function instead of private classes, so that it
    loads in later releases. There is no need to call it yourself.

    Args:
        name: The hook's stored name, such as `"torchvision.regression_loss"`.
        version: The version of its stored state.

    Returns:
        The uninitialized hook.

    Raises:
        ValueError: If a newer release of ioukit stored the hook.
    """
    return import_module("ioukit._migrations.adapters").create_hook(name, version)
