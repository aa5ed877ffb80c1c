"""`Measure.best`, `Measure.topk` and `Measure.pairs`."""

import math
from functools import partial
from typing import Any

from ioukit._backends import Backend
from ioukit._backends.pairwise import append_nan_shape
from ioukit._backends.protocol import Query
from ioukit._geometry.formats import Format
from ioukit._measure import masks
from ioukit._measure.batches import flatten_batch, get_batch_shape, get_shape_count, validate_mask
from ioukit._measure.calls import prepare_pair
from ioukit._measure.programs import Formula
from ioukit._measure.query import make_query
from ioukit._measure.search_validation import check_unbatched
from ioukit._utils.validation import validate_integer, validate_number

_MIN_SEARCH_SIZE = 2**16
"""From this many pairs in each batch item, `.best` on the CPU searches one item at a time."""


def find_best(
    formula: Formula, parameters: tuple[float, ...], a: Any, b: Any, fmt: Format, valid: Any = None
) -> tuple[Any, Any]:
    values, indices = _select_matches(formula, parameters, a, b, fmt, None, valid)
    return values[..., 0], indices[..., 0]


def find_top_k(
    formula: Formula, parameters: tuple[float, ...], a: Any, b: Any, fmt: Format, k: int, valid: Any
) -> tuple[Any, Any]:
    k = validate_integer(k, "k", minimum=0)
    return _select_matches(formula, parameters, a, b, fmt, k, valid)


def _select_matches(
    formula: Formula,
    parameters: tuple[float, ...],
    a: Any,
    b: Any,
    fmt: Format,
    k: int | None,
    valid: Any,
) -> tuple[Any, Any]:
    """Return values and indices as (..., N, k). `k` is None for `.best`, which selects one."""
    if fmt.is_mask:
        formula.check_ranks(".best" if k is None else ".topk")
        return masks.find_top_k(formula, parameters, a, b, fmt, 1 if k is None else k, valid)
    backend, a, b, dtype = _validate_inputs(formula, a, b, fmt, ".best" if k is None else ".topk")
    xp, item_ndim, row_count = backend.xp, fmt.element_ndim + 1, get_shape_count(a, "a", fmt)
    column_count, arrays = get_shape_count(b, "b", fmt), {"a": (a, item_ndim), "b": (b, item_ndim)}
    if valid is not None:
        valid = validate_mask(backend, valid, b, "b", fmt)
        arrays["valid"] = valid, 1
    batch_shape = get_batch_shape(**arrays)
    if valid is not None:  # searches skip NaN
        b = xp.where(valid[(..., *(None,) * fmt.element_ndim)], b, math.nan)
    a, b = (flatten_batch(xp, x, batch_shape, item_ndim) for x in (a, b))
    threshold = math.inf if formula.disjoint_max is None else formula.disjoint_max
    query = make_query(formula, parameters, fmt, threshold)
    searcher, (first, second) = backend.prepare_search(a, b)
    is_large = backend.is_on_host((a, b)) and row_count * column_count >= _MIN_SEARCH_SIZE
    if k is None and not batch_shape:
        results = [x[None, :, None] for x in searcher.find_best(query, first[0], second[0])]
    elif k is None and is_large and len(a):
        items = map(partial(searcher.find_best, query), first, second)
        results = [searcher.xp.stack(x)[..., None] for x in zip(*items, strict=True)]
    else:
        results = list(searcher.find_top_k(query, first, second, 1 if k is None else k))
    values, indices = map(backend.wrap_search_result, results)
    if _needs_autodiff(backend, a, b):
        # Index -1 selects the NaN shape after the last batch item.
        starts = xp.arange(a.shape[0], device=a.device)[:, None, None] * column_count
        shapes = append_nan_shape(xp, b.flatten(0, 1))[xp.where(indices >= 0, starts + indices, -1)]
        operands = a[:, :, None], shapes
        values = backend.compute_elementwise(
            query.program, operands, parameters, tuple(indices.shape)
        )
        values = xp.where(indices >= 0, values, -math.inf)
    shape = (*batch_shape, *indices.shape[1:])
    return backend.cast(values, dtype).reshape(shape), indices.reshape(shape)


def find_pairs(
    formula: Formula, parameters: tuple[float, ...], a: Any, b: Any, fmt: Format, above: float
) -> tuple[Any, Any, Any]:
    if fmt.is_mask:
        formula.check_ranks(".pairs")
        pairs = masks.prepare_masks(a, b, fmt)
        rows, columns, values = masks.find_pairs(formula, parameters, pairs, fmt, above)
        return rows, columns, pairs.backend.cast(values, pairs.result_dtype)
    backend, a, b, dtype = _validate_inputs(formula, a, b, fmt, ".pairs")
    check_unbatched(a, "a", fmt)
    check_unbatched(b, "b", fmt)
    query = make_query(formula, parameters, fmt, validate_number(above, "above"))
    searcher, arrays = backend.prepare_search(a, b)
    xp, no_values = searcher.xp, arrays[0][:0].reshape(0)
    no_indices = xp.zeros_like(no_values, dtype=xp.int64)
    batches = [(no_indices, no_indices, no_values), *searcher.find_pairs(query, *arrays)]
    merged = [xp.concatenate(x) for x in zip(*batches, strict=True)]
    order = xp.argsort(merged[0] * len(b) + merged[1])
    rows, columns, values = (backend.wrap_search_result(x[order]) for x in merged)
    if _needs_autodiff(backend, a, b):
        values = _recompute_values(backend, query, a[rows], b[columns])
    return rows, columns, backend.cast(values, dtype)


def _validate_inputs(
    formula: Formula, a: Any, b: Any, fmt: Format, operation: str
) -> tuple[Backend, Any, Any, Any]:
    formula.check_ranks(operation)
    return prepare_pair(a, b, "a", "b", fmt)


def _needs_autodiff(backend: Backend, a: Any, b: Any) -> bool:
    return backend.is_traced((a, b)) or backend.needs_gradient((a, b))


def _recompute_values(backend: Backend, query: Query, a: Any, b: Any) -> Any:
    """Searches are not differentiable, so evaluate the selected pairs again."""
    return backend.compute_elementwise(query.program, (a, b), query.parameters, (a.shape[0],))
