"""Call plans: a kernel behind one native call, which checks its inputs and allocates its outputs.

A plan is specific to dtypes and ranks, but not to lengths or strides. It returns None for inputs
that do not match, and for jobs large enough for threads; the general path handles those.
"""

import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ioukit._backends.cpu import abi, launch
from ioukit._backends.cpu.abi import BATCH, COLUMNS, FIELDS, ROWS, KernelSpec, Loop
from ioukit._backends.cpu.runtime import get_kernel, get_runtime
from ioukit._backends.protocol import Parameters, Plan, PlanKind
from ioukit._graph.program import Program, cache_per_program

type NativePlan = Callable[..., Any]
"""(parameters, *inputs) -> one array, a tuple of them, or None. Inputs may be DLPack capsules."""

_DLPACK_KINDS = {"i": 0, "f": 2}
_MAX_NMS_WORK = 3e8
"""Pairs times program steps. Above it, the spatial index is faster."""
_NO_GROUPS = np.zeros((), np.int64)


class _Argument(NamedTuple):
    dtype: str
    axes: tuple[int, ...]
    """The kernel's axis for each leading array axis."""
    field_count: int = 1


def _bind_native_plan(
    program: Program,
    spec: KernelSpec,
    inputs: Sequence[_Argument],
    outputs: Sequence[_Argument],
    max_elements: int,
) -> NativePlan:
    slots = [get_kernel(program, spec).address, len(inputs), len(outputs), max_elements]
    for name, axes, field_count in [*inputs, *outputs]:
        dtype = np.dtype(name)  # a singleton, so its address stays valid
        dlpack_dtype = _DLPACK_KINDS[dtype.kind] | 8 * dtype.itemsize << 8 | 1 << 16
        axes += (FIELDS,) * (field_count > 1)
        slots += [id(dtype), dlpack_dtype, dtype.itemsize, field_count, len(axes)]
        slots += [*axes, 0, 0, 0, 0][:4]
    return get_runtime().bind_plan(struct.pack(f"{len(slots)}q", *slots))


@cache_per_program
def plan_elementwise(
    program: Program, itemsize: int, input_ranks: tuple[int, ...], summed: tuple[bool, ...]
) -> NativePlan:
    """Plan a program without lists, on inputs with 0 or 1 leading axes. Sums are 0-d float64."""
    dtype, field_counts = f"f{itemsize}", iter(program.field_counts)
    inputs = [_Argument(dtype, (COLUMNS,) * rank, next(field_counts)) for rank in input_ranks]
    outputs = [
        _Argument("f8", ()) if is_summed else _Argument(dtype, (COLUMNS,) * max(input_ranks), count)
        for is_summed, count in zip(summed, field_counts, strict=True)
    ]
    spec = KernelSpec(Loop.ELEMENTWISE, itemsize, summed)
    return _bind_native_plan(
        program, spec, inputs, outputs, launch.get_max_serial_elements(program, spec)
    )


@cache_per_program
def plan_matrix(program: Program, itemsize: int, is_batched: bool) -> NativePlan:
    """Plan (N, fields) against (M, fields), or with `is_batched` a batch of each."""
    dtype, batch, spec = f"f{itemsize}", (BATCH,) * is_batched, KernelSpec(Loop.MATRIX, itemsize)
    inputs = [_Argument(dtype, (*batch, x), program.field_counts[0]) for x in (ROWS, COLUMNS)]
    outputs = [_Argument(dtype, (*batch, ROWS, COLUMNS))]
    max_elements = launch.get_max_serial_elements(program, spec)
    if is_batched:  # the general path has a faster loop for many short rows
        max_elements = min(max_elements, launch.MIN_NARROW_ROWS * (abi.ROW_OVERHEAD + 8))
    return _bind_native_plan(program, spec, inputs, outputs, max_elements)


def _get_max_nms_count(program: Program) -> int:
    return min(int((_MAX_NMS_WORK / len(program.steps)) ** 0.5), abi.MAX_NMS_COUNT)


@cache_per_program
def plan_nms(program: Program, itemsize: int, has_groups: bool) -> NativePlan:
    """Plan `(shapes, scores, groups) -> (indices, count)`, where the first `count` are kept.

    `groups` is int64, and 0-d without `has_groups`. The threshold, `min_score` and `max_keep`
    follow the program's parameters.
    """
    dtype = f"f{itemsize}"
    inputs = [
        _Argument(dtype, (COLUMNS,), program.field_counts[0]),
        _Argument(dtype, (COLUMNS,)),
        _Argument("i8", (COLUMNS,) * has_groups),
    ]
    outputs = [_Argument("i8", (COLUMNS,)), _Argument("i8", ())]
    max_elements = _get_max_nms_count(program) + abi.ROW_OVERHEAD
    return _bind_native_plan(program, KernelSpec(Loop.NMS, itemsize), inputs, outputs, max_elements)


def is_supported(kind: PlanKind, program: Program, operands: Sequence[Any]) -> bool:
    """Return whether valid operands, of any framework, have the ranks and sizes for a plan."""
    shape = operands[0].shape
    if program.list_inputs or (program.has_lists and kind in ("matrix", "nms")):
        return False
    if kind in ("matrix", "best"):
        return bool(2 <= len(shape) == operands[1].ndim <= 3)
    if kind == "nms":
        return bool(shape[0] <= _get_max_nms_count(program))
    return len(shape) == 2


def make_plan(
    kind: PlanKind, program: Program, operands: Sequence[Any], parameters: Parameters
) -> Plan | None:
    """Implement `Backend.make_plan` for NumPy arrays."""
    if not is_supported(kind, program, operands):
        return None
    itemsize, scalar_type = operands[0].itemsize, operands[0].dtype.type
    if kind in ("matrix", "best"):
        compute_matrix = partial(plan_matrix(program, itemsize, operands[0].ndim == 3), parameters)
        if kind == "matrix":
            return compute_matrix
        from ioukit._backends.cpu import best_plan  # imports Numba

        return partial(best_plan.find_best_in_matrix, compute_matrix)
    if kind == "nms":
        native, no_groups = plan_nms(program, itemsize, len(operands) == 3), (_NO_GROUPS,)

        def suppress(limits: Parameters, boxes: Any, scores: Any, *groups: Any) -> Any:
            result = native(parameters + limits, boxes, scores, *(groups or no_groups))
            return result and result[0][: result[1]]

        return suppress
    native = plan_elementwise(program, itemsize, (1,) * len(operands), (kind == "sum",))

    def compute_sum(divisor: float, *arrays: Any) -> Any:
        total = native(parameters, *arrays)
        return None if total is None else scalar_type(float(total) / divisor if divisor else 0)

    return compute_sum if kind == "sum" else partial(native, parameters)
