"""The geometry that formulas use. Each shape class implements `Shape` in its own module."""

from ioukit._geometry.shape import (
    Enclosure,
    NoMeaningError,
    RelativeFrame,
    Shape,
    centre_distance_squared,
    centre_offset,
    edge_offsets,
    enclosure,
    enclosure_sides,
    intersection,
    union,
)

__all__ = [
    "Enclosure",
    "NoMeaningError",
    "RelativeFrame",
    "Shape",
    "centre_distance_squared",
    "centre_offset",
    "edge_offsets",
    "enclosure",
    "enclosure_sides",
    "intersection",
    "union",
]
