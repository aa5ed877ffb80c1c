"""A measure's methods on masks, which supply areas and intersections to its formula.

The back ends' mask package is imported on first use, because it imports Numba.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ioukit._backends import Backend, get_backend
from ioukit._geometry.formats import Format
from ioukit._graph.program import Program
from ioukit._measure import validation
from ioukit._measure.batches import get_batch_shape, validate_mask
from ioukit._measure.calls import compute_reduced_loss
from ioukit._measure.programs import Formula, get_pair_program
from ioukit._utils.validation import validate_number

if TYPE_CHECKING:
    from ioukit._backends.masks import CompressedMasks, Locator, MaskPairs

MAX_BLOCK_PAIRS = 1 << 20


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


def prepare_masks(a: Any, b: Any, fmt: Format, names: tuple[str, str] = ("a", "b")) -> "MaskPairs":
    """Validate two arguments, which may be one object, and compute their areas."""
    pairs = _pair_masks(a, b, fmt, names)
    pairs.compute_areas()
    return pairs


def _pair_masks(a: Any, b: Any, fmt: Format, names: tuple[str, str]) -> "MaskPairs":
    from ioukit._backends.masks import pair_bitmaps, pair_run_lengths

    if fmt.name == "rle":
        first = validate_records(a, names[0])
        second = first if b is a else validate_records(b, names[1])
        first.check_size(first)
        second.check_size(first if len(first.masks.sizes) else second)
        decoded = first.masks.decode(first.locate)
        other = decoded if b is a else second.masks.decode(second.locate)
        return pair_run_lengths(decoded, other, first.shape, second.shape)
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
    program, pairs = get_pair_program(formula.key, fmt.name), _pair_masks(a, b, fmt, ("a", "b"))
    shape = _get_paired_shape(pairs, "a and b", ". For all pairs, use .pairwise(a, b)")
    result = pairs.backend.compute_elementwise(
        program, pairs.count_pixels(shape), parameters, shape
    )
    return pairs.backend.cast(result, pairs.result_dtype)


def compute_pairwise(
    formula: Formula, parameters: tuple[float, ...], a: Any, b: Any, fmt: Format, out: Any = None
) -> Any:
    program, pairs = get_pair_program(formula.key, fmt.name), prepare_masks(a, b, fmt)
    shape = _get_matrix_shape(pairs)
    if out is not None:
        validation.check_output(out, pairs.a_areas, shape, pairs.result_dtype)
    result = pairs.backend.cast(pairs.compute_matrix(program, parameters), pairs.result_dtype)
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
    pairs = _pair_masks(pred, target, fmt, ("pred", "target"))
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


def find_top_k(
    formula: Formula,
    parameters: tuple[float, ...],
    a: Any,
    b: Any,
    fmt: Format,
    k: int,
    valid: Any = None,
) -> tuple[Any, Any]:
    """Return each a's k highest values and their indices, as (..., N, k)."""
    program, pairs = get_pair_program(formula.key, fmt.name), prepare_masks(a, b, fmt)
    backend, xp, device = pairs.backend, pairs.backend.xp, pairs.a_areas.device
    _get_matrix_shape(pairs)
    if valid is not None:
        valid = validate_mask(backend, valid, pairs.b_areas[..., None], "b", fmt)
        get_batch_shape(a=(pairs.a_areas, 1), b=(pairs.b_areas, 1), valid=(valid, 1))
    selected_values, selected_indices = [], []
    for _, block in _iterate_blocks(pairs, program, parameters):
        is_candidate = block == block if valid is None else (block == block) & valid[..., None, :]
        values = xp.where(is_candidate, block, -math.inf)
        shape = tuple(values.shape[:-1])
        padding = xp.full((*shape, k), -math.inf, dtype=values.dtype, device=device)
        values = xp.concat([values, padding], axis=-1)
        order = (
            values.argmax(-1)[..., None] if k == 1 else xp.argsort(-values, stable=True)[..., :k]
        )
        row_starts = xp.arange(math.prod(shape), device=device) * values.shape[-1]
        values = values.reshape(-1)[order + row_starts.reshape(*shape, 1)]
        selected_values.append(backend.cast(values, pairs.result_dtype))
        selected_indices.append(xp.where(values > -math.inf, order, -1))
    return xp.concat(selected_values, axis=-2), xp.concat(selected_indices, axis=-2)


def find_pairs(
    formula: Formula, parameters: tuple[float, ...], pairs: "MaskPairs", fmt: Format, above: float
) -> tuple[Any, Any, Any]:
    """Return the sorted rows and columns above a threshold, and values in the working dtype."""
    program, xp = get_pair_program(formula.key, fmt.name), pairs.backend.xp
    above, batches = validate_number(above, "above"), []
    check_unbatched(pairs.a_areas, "a", fmt)
    check_unbatched(pairs.b_areas, "b", fmt)
    for start, block in _iterate_blocks(pairs, program, parameters):
        rows, columns = xp.where(block > above)
        batches.append((rows + start, columns, block[rows, columns]))
    rows, columns, values = (xp.concat(x) for x in zip(*batches, strict=True))
    return rows, columns, values


def check_unbatched(areas: Any, name: str, fmt: Format) -> None:
    if areas.ndim != 1:
        expected = "be a list of dicts" if fmt.name == "rle" else "have shape (N, H, W)"
        raise ValueError(
            f"{name} must {expected} for {fmt.name!r}; got the batch shape {tuple(areas.shape)}"
        )


def _iterate_blocks(
    pairs: "MaskPairs", program: Program, parameters: tuple[float, ...]
) -> Iterator[tuple[int, Any]]:
    """Yield each block's first row and its values. There is always at least one block."""
    *batch_shape, row_count, column_count = _get_matrix_shape(pairs)
    step = MAX_BLOCK_PAIRS // (math.prod(batch_shape) * column_count + 1) + 1
    for start in range(0, max(row_count, 1), step):
        yield start, pairs.compute_matrix(program, parameters, slice(start, start + step))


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
