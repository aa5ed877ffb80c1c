"""The versions of stored states, and the upgrades that need no other part of the library."""

from collections.abc import Mapping
from functools import wraps
from typing import Any

import numpy as np

EVALUATION_VERSION = 3
"""Of results and metrics. Release 0.2.0's states have no version, and count as version 1."""


def get_state_version(state: Mapping[str, Any], latest: int = EVALUATION_VERSION) -> int:
    version: int = state.get("version", 1)
    if version > latest:
        raise ValueError(
            f"the stored state has version {version}, and this release of ioukit reads versions "
            f"up to {latest}. Upgrade ioukit"
        )
    return version


def get_max_detections(state: Mapping[str, Any]) -> Any:
    """Return a stored metric's limit. Version 1's `state_dict` has none."""
    if get_state_version(state) > 1:
        return state["max_detections"]
    return state["arguments"]["max_detections"] if "arguments" in state else 100


def remove_stored_overlap(assigner: Any) -> None:
    """Remove a hook of state version 1 from an Ultralytics assigner. It would hide a new one."""
    if hasattr(vars(assigner).get("iou_calculation"), "stored_name"):
        del assigner.iou_calculation


def pad_match_columns(matches_type: Any) -> None:
    """Give the four columns that release 0.2.0's `Matches` lack the length of the others."""
    construct = matches_type.__new__

    @wraps(construct)
    def construct_padded(cls: type, *args: Any, **kwargs: Any) -> Any:
        matches = construct(cls, *args, **kwargs)
        if np.size(matches.error):
            return matches
        padding = (np.full(np.shape(matches.image), x) for x in (None, -1, None, np.nan))
        return construct(cls, *matches[:7], *padding)

    matches_type.__new__ = staticmethod(construct_padded)
