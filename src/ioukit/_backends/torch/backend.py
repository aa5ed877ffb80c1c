"""The back end for torch tensors. `Backend` documents each function."""

import numbers
import sys
from collections.abc import Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ioukit._backends import numpy as numpy_backend
from ioukit._backends.pairwise import compute_block
from ioukit._backends.protocol import Parameters, Plan, PlanKind, ScatterReduction
from ioukit._backends.search import Searcher
from ioukit._backends.torch import cpu_autograd, device_autograd, device_plans, execution, onnx
from ioukit._backends.torch.internals import is_eager, view_as_numpy
from ioukit._backends.torch.search import DeviceSearcher
from ioukit._graph.program import Program
from ioukit._utils.typing import Array

xp: Any = torch
compute_elementwise = execution.compute_elementwise
compute_matrix = execution.compute_matrix
compute_row_sums = execution.compute_row_sums
compute_sum = execution.compute_sum
make_scalar = execution.make_scalar
needs_gradient = cpu_autograd.needs_gradient

SEARCHER = DeviceSearcher(sys.modules[__name__], partial(compute_block, execution))


def as_array(x: Any, name: str, like: Any = None) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(
            f"{name} must be a torch.Tensor, as the first argument is; got {type(x).__name__}"
        )
    if x.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor; got layout {x.layout}")
    if x.dtype.is_complex:
        raise TypeError(f"{name} must hold real numbers; got dtype {x.dtype}")
    if like is not None and x.device != like.device:
        # torch accepts a 0-d CPU tensor as a scalar on any device. A copy would synchronize.
        if x.ndim == 0 and x.is_cpu:
            return x * torch.ones((), dtype=x.dtype, device=like.device)
        raise ValueError(f"{name} must be on {like.device}, as the boxes are; got {x.device}")
    return x


def promote_types(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, torch.dtype]:
    dtype = a.dtype
    if dtype == b.dtype and dtype in (torch.float32, torch.float64):
        return a, b, dtype
    float_dtypes = [x.dtype for x in (a, b) if is_float(x)]
    working_dtype = result_dtype = torch.float64 if torch.float64 in float_dtypes else torch.float32
    if not float_dtypes:
        result_dtype = torch.get_default_dtype()
    if len(float_dtypes) < 2 and execution.has_float64(a):
        working_dtype = torch.float64
    return a.to(working_dtype), b.to(working_dtype), result_dtype


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)


def detach(x: Tensor) -> Tensor:
    return x.detach()


def to_numpy(x: Tensor) -> Array:
    # NumPy has no bfloat16 or float8.
    return (x.float() if is_float(x) and x.itemsize < 4 else x).numpy(force=True)


def is_number(x: Any) -> bool:
    return isinstance(x, (numbers.Real, torch.SymInt, torch.SymFloat))


def is_float(x: Tensor) -> bool:
    return x.dtype.is_floating_point


def is_on_host(arrays: Sequence[Tensor]) -> bool:
    return all([x.is_cpu for x in arrays]) and cpu_autograd.can_run(arrays)  # noqa: C419


def is_traced(arrays: Sequence[Tensor]) -> bool:
    return not is_eager(arrays)


def make_plan(
    kind: PlanKind, program: Program, operands: Sequence[Tensor], parameters: Parameters
) -> Plan | None:
    planner = device_plans if device_autograd.can_run(operands) else cpu_autograd
    plan: Plan | None = planner.make_plan(kind, program, operands, parameters)
    return plan


def prepare_search(*arrays: Any) -> tuple[Searcher, Sequence[Any]]:
    if cpu_autograd.can_run([x for x in arrays if x is not None]):
        return numpy_backend.prepare_search(*[x if x is None else view_as_numpy(x) for x in arrays])
    return SEARCHER, [x if x is None else x.detach() for x in arrays]


def wrap_search_result(x: Any) -> Tensor:
    return x if isinstance(x, Tensor) else torch.from_numpy(x)


def scatter_reduce(
    reduction: ScatterReduction, target: Tensor, indices: Tensor, values: Tensor
) -> None:
    indices = indices.view(-1, *[1] * (values.ndim - 1)).expand_as(values)
    target.scatter_reduce_(0, indices, values.to(target.dtype), reduction)


def get_onnx_exporter() -> ModuleType | None:
    # The first use of `torch.onnx` imports it, which eager calls must not pay for.
    return onnx if not is_eager(()) and torch.onnx.is_in_onnx_export() else None


def call_operator(name: str, *arguments: Any) -> Any:
    import ioukit._backends.torch.operators  # noqa: F401 (registration is slow, so it is lazy)

    return getattr(torch.ops.ioukit, name)(*arguments)
