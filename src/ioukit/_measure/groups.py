"""The labels in `groups`: numbers or strings."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from ioukit._backends import Backend
from ioukit._backends import numpy as numpy_backend
from ioukit._measure.search_validation import validate_per_box


def encode_strings(
    backend: Backend, entries: Mapping[str, Any], like: Any
) -> tuple[list[Any], list[str] | None]:
    """Return labels, with strings replaced by their indices in a sorted list, and that list.

    Args:
        backend: That of the shapes.
        entries: Arguments by name, whose labels are compared with each other.
        like: Shapes, on the device that the indices go to.
    """
    if not any(map(_starts_with_string, entries.values())):
        return list(entries.values()), None
    columns = []
    for name, entry in entries.items():
        numpy_backend.check_unmasked(entry, name)
        columns.append(entry.tolist() if hasattr(entry, "tolist") else entry)
        is_column = np.iterable(columns[-1]) and not isinstance(columns[-1], str)
        values = columns[-1] if is_column else [None]
        if not all(issubclass(x, str) for x in set(map(type, values))):
            index, value = next(x for x in enumerate(values) if not isinstance(x[1], str))
            raise TypeError(
                f"groups must hold only strings or only numbers; got {value!r} at {name}[{index}]"
            )
    strings = sorted(set(chain.from_iterable(columns)))
    find_index = {string: index for index, string in enumerate(strings)}.__getitem__
    codes = (np.fromiter(map(find_index, x), np.int64, len(x)) for x in columns)
    return [backend.xp.asarray(x, device=like.device) for x in codes], strings


def validate_group_pair(backend: Backend, groups: Any, a: Any, b: Any) -> Sequence[Any]:
    """Return the numeric labels of `a` and of `b`, or nothing if `groups` is None."""
    if groups is None:
        return ()
    if not isinstance(groups, tuple | list) or len(groups) != 2:
        raise TypeError(
            f"groups must be a pair (labels of a, labels of b); got {type(groups).__name__}"
            + (f" of length {len(groups)}" if isinstance(groups, tuple | list) else "")
        )
    first, second = encode_strings(backend, {"groups[0]": groups[0], "groups[1]": groups[1]}, a)[0]
    return (
        validate_per_box(backend, first, "groups[0]", a),
        validate_per_box(backend, second, "groups[1]", b),
    )


def _starts_with_string(labels: Any) -> bool:
    if hasattr(labels, "to_numpy"):  # a column of a DataFrame
        labels = labels.to_numpy()
    if isinstance(labels, np.ndarray):  # an empty array may have such a dtype too
        kind = labels.dtype.kind
        return kind in "UT" or (kind == "O" and all(isinstance(x, str) for x in labels.flat[:1]))
    return isinstance(labels, (list, tuple)) and len(labels) > 0 and isinstance(labels[0], str)
