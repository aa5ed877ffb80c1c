"""A matrix of overlaps whose diagonal costs O(N)."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

_DIAGONAL_FUNCTIONS = {torch.diag, torch.diagonal, Tensor.diag, Tensor.diagonal}


class LazyMatrix(Tensor):
    """Any operation but taking the main diagonal computes the full matrix, once."""

    compute_diagonal: Callable[[], Tensor]
    compute_matrix: Callable[[], Tensor]

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _DIAGONAL_FUNCTIONS and len(args) == 1 and not kwargs:
            return args[0].compute_diagonal()
        return func(*_materialize(args), **{k: _materialize(x) for k, x in (kwargs or {}).items()})


def _materialize(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_materialize, value))
    return value.compute_matrix() if isinstance(value, LazyMatrix) else value


def make_lazy_matrix(
    a: Tensor,
    b: Tensor,
    compute_elementwise: Callable[[Tensor, Tensor], Tensor] | None,
    compute_matrix: Callable[[], Tensor],
) -> Tensor:
    """Return the (N, M) values of boxes `a` and `b`. Only a square matrix has a fast diagonal."""
    # The constructor fails under a dispatch mode, such as FlopCounterMode.
    matrix = Tensor._make_subclass(LazyMatrix, torch.empty(0))
    matrix.compute_matrix = compute_matrix = cache(compute_matrix)
    if compute_elementwise is not None and a.ndim == 2 and a.shape == b.shape:
        matrix.compute_diagonal = lambda: compute_elementwise(a, b)
    else:
        matrix.compute_diagonal = lambda: compute_matrix().diagonal()
    return matrix
