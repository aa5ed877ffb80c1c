"""Error messages for invalid choices, and display names of measures."""

import difflib
import re
from collections.abc import Iterable


def make_choice_error(
    argument: str, value: object, choices: Iterable[str], hint: str | None = None
) -> Exception:
    """Return an error that lists the choices, followed by `hint` or else the closest choice."""
    names = list(choices)
    expected = f"{argument} must be one of {', '.join(map(repr, names))}; got {value!r}"
    if not isinstance(value, str):
        return TypeError(expected)
    if hint:
        return ValueError(f"{expected}. {hint}")
    closest = difflib.get_close_matches(value.lower(), names, n=1, cutoff=0.5)
    return ValueError(f"{expected}. Did you mean {closest[0]!r}?" if closest else expected)


def escape_controls(value: object) -> str:
    """Return `value` as text in which unprintable characters are escape sequences."""
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in str(value))


_DISPLAY_NAMES = {
    "ios": "IoS",
    "iof": "IoF",
    "shape_iou": "Shape-IoU",
    "piou2": "PIoU v2",
    "probiou": "ProbIoU",
    "oks": "OKS",
    "nwd": "NWD",
    "gwd": "GWD",
    "kld": "KLD",
    "gcd": "GCD",
    "safit": "SAFit",
    "dice": "Dice",
}
_PREFIXES = {"alpha": "Alpha", "inner": "Inner", "focal": "Focal", "focaler": "Focaler"}


def get_display_name(measure: str) -> str:
    """Return a measure's name as papers print it, such as "Inner-CIoU" for "inner_ciou"."""
    prefix, _, base_name = measure.partition("_")
    if prefix in _PREFIXES and base_name:
        return f"{_PREFIXES[prefix]}-{get_display_name(base_name)}"
    if re.fullmatch("[a-z]{0,3}iou", measure):
        return f"{measure[:-3].upper()}IoU"
    return _DISPLAY_NAMES.get(measure, measure)
