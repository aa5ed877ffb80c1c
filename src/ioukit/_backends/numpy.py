"""The back end for NumPy arrays and lists. `Backend` documents each function."""

import numbers
import sys
from collections import deque
from collections.abc import Sequence
from functools import cache, partial
from itertools import chain
from typing import Any

import numpy as np

from ioukit._backends.cpu import execution, plans
from ioukit._backends.cpu.runtime import get_runtime
from ioukit._backends.pairwise import compute_block, compute_pairwise, has_matrix_kernel
from ioukit._backends.protocol import OPERATORS, Parameters, ScatterReduction
from ioukit._backends.search import Searcher
from ioukit._graph.program import Program
from ioukit._utils.typing import Array

xp: Any = np
compute_elementwise = execution.compute_elementwise
compute_field_sums = execution.compute_field_sums
compute_matrix = execution.compute_matrix
compute_row_sums = execution.compute_row_sums
compute_sum = execution.compute_sum
make_plan = plans.make_plan

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_NUMBER_TYPES = frozenset([int, float])
_CONTAINER_TYPES = (list, tuple, deque)
_PLAIN_CONTAINER_TYPES = frozenset(_CONTAINER_TYPES)
_MAX_NDIM = 64
_MIN_NATIVE_LIST_LENGTH = 8
_REDUCTIONS = {"amax": np.maximum, "amin": np.minimum, "prod": np.multiply, "sum": np.add}


def as_array(x: Any, name: str, like: Any = None) -> Array:
    array: Array = x if type(x) is np.ndarray else _convert_to_array(x, name)
    if array.dtype.kind not in "fiub":
        raise TypeError(f"{name} must hold real numbers; got dtype {array.dtype}")
    return array


def _convert_to_array(x: Any, name: str) -> Array:
    is_long_list = type(x) is list and len(x) >= _MIN_NATIVE_LIST_LENGTH
    if is_long_list and (array := get_runtime().read_list(x)) is not None:
        return array
    if isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ())):
        raise TypeError(
            f"{name} is a torch.Tensor, but the first argument is not: "
            "pass only tensors, or only NumPy arrays and lists"
        )
    check_unmasked(x, name)
    try:
        return np.asarray(x)
    except ValueError as error:
        raise ValueError(
            f"{name} must have rows of one length (to pad polygons, repeat a vertex): {error}"
        ) from None
    except (RuntimeError, TypeError) as error:  # such as for a list of tensors that need a gradient
        raise TypeError(
            f"{name} must be one array or tensor, or a list of numbers; stack its items: {error}"
        ) from None


def check_unmasked(x: Any, name: str) -> None:
    """Raise if `x`, or an array nested in it, has masked entries: `np.asarray` drops masks."""
    if "numpy.ma" not in sys.modules:  # then no masked array exists
        return
    level = x if type(x) is list else [x]
    for _ in range(_MAX_NDIM):
        if _NUMBER_TYPES.issuperset(map(type, level)):
            return
        if not _PLAIN_CONTAINER_TYPES.issuperset(map(type, level)):
            if any(isinstance(item, np.ma.MaskedArray) and np.ma.is_masked(item) for item in level):
                raise ValueError(
                    f"{name} has masked entries, and masked arrays are not supported. "
                    "Remove those entries, or replace them with .filled(value)"
                )
            level = [item for item in level if isinstance(item, _CONTAINER_TYPES)]
        level = list(chain.from_iterable(level))


def write_pairwise(
    program: Program, a: Array, b: Array, parameters: Parameters, out: Array
) -> Array:
    """Compute every a against every b into a validated `out`, which may overlap the inputs."""
    is_aliased = np.may_share_memory(out, a) or np.may_share_memory(out, b)
    if has_matrix_kernel(program, a, b) and out.flags.c_contiguous and not is_aliased:
        compute_matrix(program, a, b, parameters, out=np.asarray(out))
    else:
        out[...] = compute_pairwise(
            execution, program, a, b, parameters, a.dtype, lambda: out.shape
        )
    return out


def promote_types(a: Array, b: Array) -> tuple[Array, Array, np.dtype[Any]]:
    dtype = a.dtype
    if dtype is b.dtype and (dtype is _FLOAT32 or dtype is _FLOAT64):
        return a, b, dtype
    fits_float32 = all(is_float(x) and x.itemsize <= 4 for x in (a, b))
    dtype = _FLOAT32 if fits_float32 else _FLOAT64
    return cast(a, dtype), cast(b, dtype), dtype


def cast(x: Array, dtype: np.dtype[Any]) -> Array:
    return x if x.dtype is dtype else x.astype(dtype, copy=False)


def detach(x: Array) -> Array:
    return x


def to_numpy(x: Any) -> Array:
    return np.asarray(x)


def make_scalar(value: float, like: Array) -> Array:
    return np.array(value, like.dtype)


def is_number(x: Any) -> bool:
    return isinstance(x, numbers.Real)


def is_float(x: Array) -> bool:
    return x.dtype.kind == "f"


def is_on_host(arrays: Sequence[Array]) -> bool:
    return True


def is_traced(arrays: Sequence[Array]) -> bool:
    return False


def needs_gradient(arrays: Sequence[Array]) -> bool:
    return False


def prepare_search(*arrays: Any) -> tuple[Searcher, Sequence[Any]]:
    return _get_searcher(), arrays


@cache
def _get_searcher() -> Searcher:
    from ioukit._backends.cpu.search.dispatch import HostSearcher  # imports Numba, which is slow

    return HostSearcher(sys.modules[__name__], partial(compute_block, execution))


def wrap_search_result(x: Array) -> Array:
    return x


def scatter_reduce(
    reduction: ScatterReduction, target: Array, indices: Array, values: Array
) -> None:
    _REDUCTIONS[reduction].at(target, indices, values.astype(target.dtype, copy=False))


def get_onnx_exporter() -> None:
    return None


def call_operator(name: str, *arguments: Any) -> Any:
    return OPERATORS[name](*arguments)
