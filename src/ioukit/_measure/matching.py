"""`Measure.best`, `Measure.topk` and `Measure.pairs`."""

import math
from typing import Any

from ioukit._backends.pairwise import PairSource
from ioukit._backends.protocol import Parameters
from ioukit._geometry.formats import Format
from ioukit._measure.batches import flatten_batch, get_batch_shape, validate_padding_mask
from ioukit._measure.groups import validate_group_pair
from ioukit._measure.plans import PlanCache
from ioukit._measure.programs import Formula, get_pair_program
from ioukit._measure.query import make_query
from ioukit._measure.search_validation import prepare_source
from ioukit._utils.validation import validate_integer, validate_number


def find_best(
    formula: Formula,
    parameters: Parameters,
    a: Any,
    b: Any,
    fmt: Format,
    valid: Any,
    plans: PlanCache,
) -> tuple[Any, Any]:
    formula.check_ranks(".best")
    source = prepare_source(a, b, ("a", "b"), fmt, "..., N")
    if not fmt.is_mask:
        program = get_pair_program(formula.key, fmt.name)
        plans.add(("best", fmt.name), "best", program, (source.a, source.b), parameters)
    values, indices = _select_top_k(formula, parameters, source, fmt, 1, valid)
    return values[..., 0], indices[..., 0]


def find_top_k(
    formula: Formula, parameters: Parameters, a: Any, b: Any, fmt: Format, k: int, valid: Any
) -> tuple[Any, Any]:
    formula.check_ranks(".topk")
    k, source = validate_integer(k, "k", minimum=0), prepare_source(a, b, ("a", "b"), fmt, "..., N")
    return _select_top_k(formula, parameters, source, fmt, k, valid)


def _select_top_k(
    formula: Formula, parameters: Parameters, source: PairSource, fmt: Format, k: int, valid: Any
) -> tuple[Any, Any]:
    """Return values and indices as (..., N, k)."""
    backend, xp, a, b = source.backend, source.backend.xp, source.a, source.b
    item_ndim = fmt.element_ndim + 1
    arrays = {"a": (a, item_ndim), "b": (b, item_ndim)}
    if valid is not None:
        valid = validate_padding_mask(backend, valid, b, "b", fmt)
        arrays["valid"] = valid, 1
    batch_shape = get_batch_shape(**arrays)
    if valid is not None:  # searches skip NaN
        b = xp.where(valid[(..., *(None,) * fmt.element_ndim)], b, math.nan)
    a, b = (flatten_batch(xp, x, batch_shape, item_ndim) for x in (a, b))
    threshold = math.inf if formula.disjoint_max is None else formula.disjoint_max
    query = make_query(formula, parameters, fmt, threshold)
    searcher, (first, second) = source.prepare_search(a, b)
    values, indices = map(backend.wrap_search_result, searcher.find_top_k(query, first, second, k))
    if _needs_autodiff(source):
        # Index -1 selects an appended NaN element.
        b = xp.concat([b, b.new_full((b.shape[0], 1, *b.shape[2:]), math.nan)], 1)
        batch, rows = (xp.arange(length, device=a.device) for length in a.shape[:2])
        selection = batch[:, None, None], rows[:, None], indices
        values = xp.where(indices >= 0, source.compute_selected(query, a, b, selection), -math.inf)
    shape = (*batch_shape, *indices.shape[1:])
    return backend.cast(values, source.result_dtype).reshape(shape), indices.reshape(shape)


def find_pairs(
    formula: Formula, parameters: Parameters, a: Any, b: Any, fmt: Format, above: float, groups: Any
) -> tuple[Any, Any, Any]:
    formula.check_ranks(".pairs")
    source = prepare_source(a, b, ("a", "b"), fmt, "N")
    query = make_query(formula, parameters, fmt, validate_number(above, "above"))
    groups = validate_group_pair(source.backend, groups, source.a, source.b)
    searcher, (first, second, *groups) = source.prepare_search(source.a, source.b, *groups)
    pairs = searcher.list_pairs(query, first, second, groups)
    order = searcher.xp.argsort(pairs[0] * len(source.b) + pairs[1])
    rows, columns, values = (source.backend.wrap_search_result(x[order]) for x in pairs)
    if _needs_autodiff(source):
        values = source.compute_selected(query, source.a[None], source.b[None], (0, rows, columns))
    return rows, columns, source.backend.cast(values, source.result_dtype)


def _needs_autodiff(source: PairSource) -> bool:
    """Searches are not differentiable, so their callers evaluate the selected pairs again."""
    arrays = source.a, source.b
    return source.backend.is_traced(arrays) or source.backend.needs_gradient(arrays)
