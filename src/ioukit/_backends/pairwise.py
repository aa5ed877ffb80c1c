"""All-pairs logic that every back end shares."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ioukit._backends.protocol import Backend, Executor, Parameters, Query
from ioukit._graph.program import Program

if TYPE_CHECKING:
    from ioukit._backends.search import Searcher


def has_matrix_kernel(program: Program, a: Any, b: Any) -> bool:
    ndim = a.ndim if a.ndim == b.ndim and not program.has_lists else 0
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


def compute_block(executor: Executor, query: Query, a: Any, b: Any) -> Any:
    """Return the (..., N, M) values of (..., N) and (..., M) shapes with equal batch axes."""
    program, ndim = query.program, query.program.element_ndims[0]

    def get_shape() -> tuple[int, ...]:
        return *a.shape[:-ndim], b.shape[-ndim - 1]

    return compute_pairwise(executor, program, a, b, query.parameters, a.dtype, get_shape)


class PairSource:
    """The two arrays of elements that a search compares, and the values of their pairs.

    In this class an element is a shape's coordinates, and `Query.get_bounds` may give a spatial
    query. `masks.MaskSource` is the source for masks. A non-finite element matches nothing.
    """

    def __init__(self, backend: Backend, a: Any, b: Any) -> None:
        self.backend = backend
        self.a, self.b, self.result_dtype = backend.promote_types(a, b)

    def prepare_search(self, *arrays: Any) -> tuple["Searcher", Sequence[Any]]:
        """Return a searcher over this source's blocks, and the arrays as it takes them."""
        return self.backend.prepare_search(*arrays)

    def compute_selected(self, query: Query, a: Any, b: Any, indices: Sequence[Any]) -> Any:
        """Return differentiable values of (B, N) and (B, M) elements, at (batch, row, column)."""
        batch, rows, columns = indices
        operands, shape = (a[batch, rows], b[batch, columns]), tuple(columns.shape)
        return self.backend.compute_elementwise(query.program, operands, query.parameters, shape)
