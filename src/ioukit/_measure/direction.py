"""Detect a loss that was written as a measure: minimizing 1 minus it would repel the target."""

from collections.abc import Sequence

import numpy as np

from ioukit._backends import numpy as numpy_backend
from ioukit._geometry.formats import Format, get_format
from ioukit._measure.programs import Formula, get_pair_program, mark_constant

_RELATIVE_SHIFTS = {"equal": 0, "disjoint": 2, "shifted": 0.25}
_TOLERANCE = 1e-9


def check_direction(formula: Formula, parameters: Sequence[float], fmt: Format) -> None:
    """Raise if the formula scores equal shapes below separate ones."""
    # Under torch.compile, `float.hex` specializes a symbolic float to a constant.
    hex_values = tuple([float.hex(x) for x in parameters])
    if scores := _describe_reversed_scores(formula.key, hex_values, fmt.name):
        raise ValueError(
            f"{formula.name} scores {scores}, so its loss would move predictions away from their "
            "targets. The loss is 1 minus the measure: if the formula is a loss, return 1 minus "
            f"it. For a deliberate repulsion term, write 1 - {formula.name}(a, b)"
        )


@mark_constant
def _describe_reversed_scores(key: str, hex_values: tuple[str, ...], format_name: str) -> str:
    """Return an empty string if equal shapes score highest."""
    fmt = get_format(format_name)
    # Axis-aligned boxes have the parts of all shapes but poses, and compile fast.
    probe_name = fmt.name if fmt.keypoint_count else fmt.bounds_name
    try:
        program = get_pair_program(key, probe_name)
    except (AttributeError, ValueError):  # the formula requires another shape
        return ""
    sides = np.array([8.0, 6.0, 4.0])[: fmt.dimensions]
    starts = sides + np.outer(list(_RELATIVE_SHIFTS.values()), sides)
    targets = np.hstack([starts, starts + sides])
    if fmt.keypoint_count:
        keypoints = np.tile(np.c_[starts + sides / 2, np.ones(3)], fmt.keypoint_count)
        targets = np.c_[targets, np.full(3, sides.prod()), keypoints]
    parameters = tuple(map(float.fromhex, hex_values))
    values = numpy_backend.compute_elementwise(program, (targets[0], targets), parameters, (3,))
    for relation, value in zip(_RELATIVE_SHIFTS, values, strict=True):
        if value > values[0] + _TOLERANCE:
            return f"equal shapes {values[0]:.3g} and {relation} shapes {value:.3g}"
    return ""
