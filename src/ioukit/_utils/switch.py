"""The internal switch with which tests force an execution path. No public call sets it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any, Literal


@dataclass(slots=True)
class Switch:
    small_blocks: bool = False
    """Blocks, batches and work budgets are so small that a small input has several."""
    small_tasks: bool = False
    """The same for the tasks of a CPU kernel's launch."""
    spatial_index: bool | None = None
    """Whether searches that can use a spatial index do. None selects by estimated cost."""
    call_plans: bool = True
    cpu_tensors: Literal["kernels", "operations", "chunks", "triton"] = "kernels"
    """How CPU tensors run: by default, as under a tracer, or as on a device, without or with
    Triton."""
    large_tiles: bool = False
    """For Triton's interpreter, whose time is proportional to blocks times program steps."""
    revision: int = 0
    """Identifies the settings, for the keys of caches that depend on them."""


SWITCH = Switch()
_revisions = count(1)


@contextmanager
def force_path(**settings: Any) -> Iterator[None]:
    """Set fields of `SWITCH` for the whole process, and restore them on exit."""
    settings["revision"] = next(_revisions)
    previous = {name: getattr(SWITCH, name) for name in settings}
    try:
        for name, value in settings.items():
            setattr(SWITCH, name, value)
        yield
    finally:
        for name, value in previous.items():
            setattr(SWITCH, name, value)


def choose_size(default: int, small: int) -> int:
    """Return `default`, or `small` under `small_blocks`."""
    return small if SWITCH.small_blocks else default


def choose_spatial_index(is_cheaper: bool) -> bool:
    """Return `is_cheaper`, unless `spatial_index` is set."""
    return is_cheaper if SWITCH.spatial_index is None else SWITCH.spatial_index
