"""Detect a loss that was written as a measure: minimizing 1 minus it would repel the target."""

from collections.abc import Sequence

import numpy as np

from ioukit._backends import numpy as numpy_backend
from ioukit._measure.programs import Formula, get_pair_program, mark_constant

_PROBE_FORMATS = {1: "interval", 2: "xyxy", 3: "xyzxyz"}
"""By dimension count. Axis-aligned boxes have the parts of the other shapes, and compile fast."""
_RELATIVE_SHIFTS = {"equal": 0, "disjoint": 2, "shifted": 0.25}
_TOLERANCE = 1e-9


def check_direction(formula: Formula, parameters: Sequence[float], dimensions: int) -> None:
    """Raise if the formula scores equal shapes below separate ones."""
    # Under torch.compile, `float.hex` specializes a symbolic float to a constant.
    hex_values = tuple([float.hex(x) for x in parameters])
    if scores := _describe_reversed_scores(formula.key, hex_values, dimensions):
        raise ValueError(
            f"{formula.name} scores {scores}, so its loss would move predictions away from their "
            "targets. The loss is 1 minus the measure: if the formula is a loss, return 1 minus "
            f"it. For a deliberate repulsion term, write 1 - {formula.name}(a, b)"
        )


@mark_constant
def _describe_reversed_scores(key: str, hex_values: tuple[str, ...], dimensions: int) -> str:
    """Return an empty string if equal shapes score highest."""
    try:
        program = get_pair_program(key, _PROBE_FORMATS[dimensions])
    except (AttributeError, ValueError):  # the formula requires another shape
        return ""
    sides = np.array([8.0, 6.0, 4.0])[:dimensions]
    pred = np.concatenate([sides, 2 * sides])
    targets = pred + np.outer(list(_RELATIVE_SHIFTS.values()), np.tile(sides, 2))
    parameters = tuple(map(float.fromhex, hex_values))
    values = numpy_backend.compute_elementwise(program, (pred, targets), parameters, (3,))
    for relation, value in zip(_RELATIVE_SHIFTS, values, strict=True):
        if value > values[0] + _TOLERANCE:
            return f"equal shapes {values[0]:.3g} and {relation} shapes {value:.3g}"
    return ""
