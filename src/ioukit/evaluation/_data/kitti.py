"""The class names that KITTI's reader and protocol share."""

from collections.abc import Sequence

import numpy as np

from ioukit._utils.typing import Array
from ioukit.evaluation._data.annotations import Id, Instances

THRESHOLDS = {"Car": 0.7, "Pedestrian": 0.5, "Cyclist": 0.5}
DONT_CARE = "DontCare"
TYPES = (*THRESHOLDS, "Van", "Truck", "Person_sitting", "Tram", "Misc", DONT_CARE)
REGIONS_KEY = "dont_care_regions"
"""In `metadata`: the 2-D boxes of the DontCare rows, by image name."""


def fold_names(names: Sequence[Id]) -> list[str]:
    return [str(name).casefold() for name in names]


def find_dont_care(objects: Instances, classes: Sequence[Id]) -> Array:
    """Return whether each row is a DontCare region. Only rows with KITTI's columns can be."""
    is_region = np.array([name == DONT_CARE.casefold() for name in fold_names(classes)], bool)
    is_region &= "boxes_2d" in objects.extra_columns
    return is_region.take(objects.class_indices)
