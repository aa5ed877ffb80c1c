"""Optimal one-to-one matching above a threshold, as trackers associate detections."""

import math
from typing import Any

import numpy as np

from ioukit._backends.pairwise import PairSource
from ioukit._geometry.formats import AnyFormatName, Format
from ioukit._measure import Measure, get_formula, get_parameter_values
from ioukit._measure.groups import validate_group_pair
from ioukit._measure.query import make_query
from ioukit._measure.search_validation import prepare_source
from ioukit._operators.assignment.validation import validate_measure
from ioukit._operators.nms.detections import validate_threshold
from ioukit._utils.switch import choose_spatial_index
from ioukit._utils.typing import Array, ArrayLike, Result, Shapes, ShapesLike

_MAX_MATRIX_SIZE, _MAX_POLYGON_MATRIX_SIZE = 2**18, 2**8
"""Larger problems list their pairs above the threshold, which can use the spatial index."""


def match_boxes(
    a: Shapes[Result],
    b: ShapesLike,
    threshold: float = 0.3,
    *,
    groups: tuple[ArrayLike, ArrayLike] | None = None,
    measure: Measure | str | None = None,
    fmt: AnyFormatName = "xyxy",
) -> tuple[Result, Result, Result]:
    """Match two sets of boxes one to one, such as tracks and detections.

    Only pairs with `measure(a, b)` strictly above `threshold` can match, and the result maximizes
    the sum of `measure - threshold`. A NaN box is never matched.

    Args:
        a: (N, 4), or N shapes in another format, such as (N, H, W) for "mask".
        b: (M, 4).
        threshold: The highest value of `measure` that does not match.
        groups: The labels of `a`, (N,), and of `b`, (M,). Only boxes with equal labels can match.
        measure: A measure or its name. The default is IoU, or OKS for poses.
        fmt: The format of `a` and `b`.

    Returns:
        The matches, (K, 2) indices in `a` and `b` sorted by the first; the unmatched indices in
        `a`, (N - K,); and those in `b`, (M - K,). All are int64.

    Examples:
        >>> ik.match_boxes([[0, 0, 4, 4], [9, 9, 12, 12]], [[5, 5, 6, 6], [0, 0, 4, 3]])
        (array([[0, 1]]), array([1]), array([0]))
    """
    measure, shape_format = validate_measure("match_boxes", (a, b), measure, fmt)
    threshold = validate_threshold(threshold, measure, finite=True)
    source = prepare_source(a, b, ("a", "b"), shape_format, "N")
    backend, a, b = source.backend, source.a, source.b
    labels = validate_group_pair(backend, groups, a, b)
    matching: Any = _solve_matching(source, threshold, labels, measure, shape_format)
    if type(a) is np.ndarray:
        return matching
    first, second, third = (backend.xp.asarray(x, device=a.device) for x in matching)
    return first, second, third


def _solve_matching(
    source: PairSource, threshold: float, groups: Any, measure: Measure, fmt: Format
) -> tuple[Array, Array, Array]:
    """Compute the values where the shapes are, and solve on the host."""
    import ioukit._operators.assignment.sparse_solver as solver  # imports Numba, which is slow

    backend, a, b = source.backend, source.a, source.b
    max_size = _MAX_POLYGON_MATRIX_SIZE if fmt.is_list else _MAX_MATRIX_SIZE
    if not (fmt.is_mask or choose_spatial_index(len(a) * len(b) > max_size)):
        values = measure.pairwise(backend.detach(a), backend.detach(b), fmt=fmt.name)  # type: ignore[arg-type]
        if groups:
            values = backend.xp.where(groups[0][:, None] == groups[1], values, -math.inf)
        return solver.match_matrix(backend.to_numpy(values), threshold)
    query = make_query(get_formula(measure), get_parameter_values(measure), fmt, threshold)
    searcher, (a, b, *groups) = source.prepare_search(a, b, *groups)
    rows, columns, values = map(searcher.backend.to_numpy, searcher.list_pairs(query, a, b, groups))
    return solver.match_pairs(rows, columns, values, (len(a), len(b)), threshold)
