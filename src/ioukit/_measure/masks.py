"""A measure's methods on masks, which supply areas and intersections to its formula.

The back ends' mask package is imported on first use, because it imports Numba.
"""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ioukit._backends import Backend, get_backend
from ioukit._geometry.formats import Format
from ioukit._measure import validation
from ioukit._measure.calls import compute_reduced_loss
from ioukit._measure.programs import Formula, get_pair_program

if TYPE_CHECKING:
    from ioukit._backends.masks import CompressedMasks, Locator, MaskPairs


class Records(NamedTuple):
    """An argument in the format "rle"."""

    masks: "CompressedMasks"
    shape: tuple[int, ...]
    locate: "Locator"

    def check_size(self, reference: "Records") -> None:
        """Raise unless each mask has the size of the first one in `reference`."""
        from ioukit._backends.masks import check_same_size

        if len(expected := reference.masks.sizes[:1]):
            check_same_size(self.masks.sizes, expected, self.locate, lambda _: reference.locate(0))


def validate_records(x: Any, name: str) -> Records:
    from ioukit._backends.masks import parse_records

    if isinstance(x, Mapping):
        return Records(parse_records([x], lambda _: name), (), lambda _: name)
    is_object_array = isinstance(x, np.ndarray) and x.dtype == object and x.ndim == 1
    if not is_object_array and (not isinstance(x, Sequence) or isinstance(x, str | bytes)):
        raise TypeError(
            f"{name} must be a COCO run-length dict or a list of them for 'rle'; got "
            f"{type(x).__name__}. For bitmaps, use 'mask'"
        )

    def locate(index: int) -> str:
        return f"{name}[{index}]"

    return Records(parse_records(x, locate), (len(x),), locate)


def validate_bitmaps(backend: Backend, x: Any, name: str, like: Any = None) -> Any:
    """Return x as (..., H, W). An empty list becomes (0, H, W), with the size of `like` or 0."""
    if isinstance(x[0] if isinstance(x, list | tuple) and x else x, Mapping):
        raise TypeError(f"{name} must hold bitmaps for 'mask'; got a dict. Use 'rle'")
    if isinstance(x, list | tuple) and x and getattr(x[0], "ndim", 0) >= 2:
        for index, mask in enumerate(x):
            if (shape := tuple(np.shape(mask))) != tuple(x[0].shape):
                raise ValueError(
                    f"{name}[{index}] must have shape {tuple(x[0].shape)}, like {name}[0]; "
                    f"got {shape}"
                )
    x = backend.as_array(x, name, like)
    if tuple(x.shape) == (0,):
        return x.reshape(0, *((0, 0) if like is None else like.shape[-2:])) != 0
    if x.ndim < 2:
        raise ValueError(f"{name} must have shape (..., H, W) for 'mask'; got {tuple(x.shape)}")
    return x


def _validate_record_batch(x: Any, name: str) -> Records:
    """Also accept B lists of N records."""
    from ioukit._backends.masks import parse_records

    if not (isinstance(x, list | tuple) and x and all(isinstance(y, list | tuple) for y in x)):
        return validate_records(x, name)
    if len(counts := set(map(len, x))) > 1:
        raise ValueError(f"{name} must hold lists of one length; got the lengths {sorted(counts)}")

    def locate(index: int) -> str:
        return f"{name}[{index // len(x[0])}][{index % len(x[0])}]"

    return Records(parse_records(list(chain.from_iterable(x)), locate), (len(x), len(x[0])), locate)


def pair_masks(
    a: Any, b: Any, names: tuple[str, str], fmt: Format, like: Any = None
) -> "MaskPairs":
    """Validate two arguments, which may be one object.

    Run lengths have no back end or device, so their counts get those of `like`.
    """
    from ioukit._backends.masks import HostPairs, pair_bitmaps

    if fmt.is_run_length:
        first = _validate_record_batch(a, names[0])
        second = first if b is a else _validate_record_batch(b, names[1])
        first.check_size(first)
        second.check_size(first if len(first.masks.sizes) else second)
        decoded = first.masks.decode(first.locate)
        masks = decoded, decoded if b is a else second.masks.decode(second.locate)
        backend = get_backend(like)
        sample = backend.xp.zeros(0, dtype=backend.xp.bool, device=getattr(like, "device", None))
        return HostPairs(backend, (first.shape, second.shape), (sample, sample), masks, names)
    backend, is_same = get_backend(a), b is a
    a = validate_bitmaps(backend, a, names[0])
    b = a if is_same else validate_bitmaps(backend, b, names[1], a)
    if tuple(a.shape) == (0, 0, 0):
        a = a.reshape(0, *b.shape[-2:])
    if a.shape[-2:] != b.shape[-2:]:
        raise ValueError(
            f"{names[0]} and {names[1]} must have the same height and width, as their last two "
            f"axes; got shapes {tuple(a.shape)} and {tuple(b.shape)}"
        )
    return pair_bitmaps(backend, a, b, names)


def compute_elements(
    formula: Formula, parameters: tuple[float, ...], a: Any, b: Any, fmt: Format
) -> Any:
    program, pairs = get_pair_program(formula.key, fmt.name), pair_masks(a, b, ("a", "b"), fmt)
    shape = _get_paired_shape(pairs, "a and b", ". For all pairs, use .pairwise(a, b)")
    result = pairs.backend.compute_elementwise(
        program, pairs.count_pixels(shape), parameters, shape
    )
    return pairs.backend.cast(result, pairs.result_dtype)


def compute_pairwise(
    formula: Formula, parameters: tuple[float, ...], a: Any, b: Any, fmt: Format, out: Any = None
) -> Any:
    program, pairs = get_pair_program(formula.key, fmt.name), pair_masks(a, b, ("a", "b"), fmt)
    shape, areas = _get_matrix_shape(pairs), pairs.compute_areas()
    if out is not None:
        validation.check_output(out, areas[0], shape, pairs.result_dtype)
    rows, columns = pairs.list_indices()
    intersections = pairs.intersect_all(rows, columns, is_detached=False)
    result = pairs.compute_matrix(program, parameters, areas, intersections)
    result = pairs.backend.cast(result, pairs.result_dtype)
    if out is None:
        return result
    out[...] = result
    return out


def compute_loss(
    formula: Formula,
    parameters: tuple[float, ...],
    pred: Any,
    target: Any,
    fmt: Format,
    mode: str,
    weight: Any,
    reduction: str,
    normalizer: Any,
) -> Any:
    program = get_pair_program(formula.key, fmt.name, mode, weight is not None)
    pairs = pair_masks(pred, target, ("pred", "target"), fmt)
    if len(pairs.shapes[0]) != len(pairs.shapes[1]):
        raise ValueError(
            f"pred and target must have the same number of axes; got {_describe_shapes(pairs)}"
        )
    shape = _get_paired_shape(pairs, "pred and target")
    backend, operands = pairs.backend, pairs.count_pixels(shape)
    if weight is not None:
        operands.append(validation.validate_weight(backend, weight, operands[0], shape))
    loss = compute_reduced_loss(
        backend, program, operands, parameters, shape, reduction, normalizer
    )
    return backend.cast(loss, pairs.result_dtype)


def _describe_shapes(pairs: "MaskPairs") -> str:
    return f"the batch shapes {pairs.shapes[0]} and {pairs.shapes[1]}"


def _get_paired_shape(pairs: "MaskPairs", names: str, hint: str = "") -> tuple[int, ...]:
    shape = validation.broadcast_shapes(*pairs.shapes)
    if shape is None:
        raise ValueError(f"{names} must broadcast; got {_describe_shapes(pairs)}{hint}")
    return shape


def _get_matrix_shape(pairs: "MaskPairs") -> tuple[int, ...]:
    first, second = pairs.shapes
    batch_shape = validation.broadcast_shapes(first[:-1], second[:-1])
    if batch_shape is None or not first or not second:
        raise ValueError(
            "a and b must hold (..., N) and (..., M) masks, with leading axes that broadcast; "
            f"got {_describe_shapes(pairs)}"
        )
    return *batch_shape, first[-1], second[-1]
