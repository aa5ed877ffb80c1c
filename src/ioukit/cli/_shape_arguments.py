"""Parse shapes from command-line arguments."""

import math
import re
from typing import Any

import numpy as np

from ioukit._geometry.formats import Format
from ioukit._operators.convert import bounding_box
from ioukit._utils.typing import Array
from ioukit.experiments._comparison import (
    is_crossed_quadrilateral,
    is_self_intersecting,
    validate_single_shape,
)

_MAX_MAGNITUDE = 1e50
"""Above this, squared volumes overflow float64."""


def parse_numbers(text: str, name: str) -> Array:
    """Parse numbers separated by commas or spaces. Brackets, as in a pasted list, are ignored."""
    tokens = re.split(r"\s*[,;]\s*|\s+", re.sub(r"[][()]", " ", text).strip())
    try:
        numbers = [float(token) for token in tokens]
    except ValueError:
        raise ValueError(f"{name} must be comma-separated numbers; got {text!r}") from None
    if not all(math.fabs(x) <= _MAX_MAGNITUDE for x in numbers):
        raise ValueError(f"{name} must be finite numbers within ±{_MAX_MAGNITUDE:g}; got {text!r}")
    return np.array(numbers)


def parse_shape(text: str, name: str, shape_format: Format) -> Array:
    """Parse one shape. Inverted boxes and self-intersecting polygons are probably typos."""
    numbers = parse_numbers(text, name)
    received = f"got {len(numbers)} in {text!r}"
    if shape_format.is_list:
        if len(numbers) % 2 or len(numbers) < 6:
            raise ValueError(f"{name} must be x,y for each of 3 or more vertices; {received}")
        polygon = validate_single_shape(numbers.reshape(-1, 2), name, shape_format)
        if is_self_intersecting(polygon) and not is_crossed_quadrilateral(polygon):
            raise ValueError(
                f"{name} has edges that cross, so list its vertices in order: {text!r}"
            )
        return polygon
    if len(numbers) != shape_format.field_count:
        raise ValueError(
            f"{name} must be {shape_format.field_count} numbers for --fmt {shape_format.name}; "
            f"{received}"
        )
    if shape_format.box_layout and shape_format.box_layout.is_inverted(numbers):
        raise ValueError(
            f"{name} has a negative side when read as --fmt {shape_format.name}: {text!r}"
        )
    fmt: Any = shape_format.name
    if shape_format.validity_rule and np.isnan(bounding_box(numbers, fmt, "xyzxyz")[0]):
        raise ValueError(f"{name} must be {shape_format.validity_rule}; got {text!r}")
    return numbers
