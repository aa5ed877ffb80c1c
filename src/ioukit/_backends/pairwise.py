"""All-pairs logic that every back end shares."""

import math
from collections.abc import Callable
from typing import Any

from ioukit._backends.protocol import Executor, Parameters
from ioukit._graph.program import Program


def has_matrix_kernel(program: Program, a: Any, b: Any) -> bool:
    ndim = a.ndim if a.ndim == b.ndim and not program.list_inputs else 0
    return bool(ndim == 2 or (ndim == 3 and a.shape[0] == b.shape[0]))


def compute_pairwise(
    executor: Executor,
    program: Program,
    a: Any,
    b: Any,
    parameters: Parameters,
    result_dtype: Any,
    get_shape: Callable[[], tuple[int, ...]] | None = None,
) -> Any:
    """Every a against every b, by the matrix kernel where it applies and else by broadcasting.

    `get_shape` validates batch axes and returns the result's shape; without it there are none.
    The result has `result_dtype` or the working dtype.
    """
    if has_matrix_kernel(program, a, b):
        return executor.compute_matrix(program, a, b, parameters, result_dtype)
    shape = (a.shape[0], b.shape[0]) if get_shape is None else get_shape()
    fields = (slice(None),) * program.element_ndims[0]
    operands = a[(..., None, *fields)], b[(..., None, slice(None), *fields)]
    return executor.compute_elementwise(program, operands, parameters, shape)


def append_nan_shape(xp: Any, shapes: Any) -> Any:
    """Append a shape of NaN, so that the array is never empty and index -1 matches nothing."""
    sentinel = xp.full((1, *shapes.shape[1:]), math.nan, dtype=shapes.dtype, device=shapes.device)
    return xp.concat([shapes, sentinel])
