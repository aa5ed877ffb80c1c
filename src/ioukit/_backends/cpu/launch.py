"""Run programs on NumPy arrays of any layout and size: allocate, select a kernel, split the job."""

from collections.abc import Sequence
from math import prod
from operator import mul
from typing import Any

import numpy as np

from ioukit._backends.cpu import abi, thread_pool
from ioukit._backends.cpu.abi import BATCH, COLUMNS, KernelSpec, Loop, TaskSlot
from ioukit._backends.cpu.layout import get_loop_lengths, make_kernel_views, slice_axis
from ioukit._backends.cpu.runtime import Kernel, get_kernel, get_runtime
from ioukit._graph.operations import INNER_REDUCTIONS, Op
from ioukit._graph.program import Program, cache_per_program
from ioukit._utils.switch import SWITCH
from ioukit._utils.typing import Array

type Parameters = tuple[float, ...]

# Work is elements times program steps.
_TASK_WORK = 8_000_000
"""About 30 µs, which amortizes waking a thread."""
_MAX_CALL_WORK = 20_000_000_000
"""Larger jobs return to Python between parts, so that Ctrl-C interrupts them."""
_MAX_TASKS = 64
_MAX_LANES = 16
MIN_NARROW_ROWS = 4096
_MAX_PRIVATE_SUMS = 2**24
_MAX_SCRATCH_BYTES = 2**22
_MATRIX_OVERHEAD = 64
"""Each matrix of a batch costs about this many elements more than its rows."""
_WIDE_FIELD_STEPS = 16
"""Each field of a pose costs about this much more, for transposing it and for exponentials."""
_MATRIX_DISCOUNT = 4
"""A matrix computes most steps for each element, not for each pair."""
_MATRIX_LOOPS = Loop.MATRIX, Loop.NARROW_MATRIX


def _get_element_work(program: Program, spec: KernelSpec) -> float:
    wide_field_count = sum(x for x in program.field_counts if x > abi.MAX_UNROLLED_FIELDS)
    step_count = len(program.steps) + _WIDE_FIELD_STEPS * wide_field_count
    return step_count / (_MATRIX_DISCOUNT if spec.loop in _MATRIX_LOOPS else 1)


def get_max_serial_elements(program: Program, spec: KernelSpec) -> int:
    """Return the size up to which a job is a single task."""
    return int(2 * _TASK_WORK / _get_element_work(program, spec))


def run_program(
    program: Program,
    inputs: Sequence[Array],
    parameters: Parameters,
    shape: tuple[int, ...],
    output_shapes: Sequence[tuple[int, ...]],
    runner: thread_pool.NativeRunner = thread_pool.run_on_pool,
) -> list[Array]:
    """Return the program's outputs, for inputs of one dtype whose elements broadcast to `shape`.

    An output with fewer elements than `shape` is summed over the rest, and is float64.
    """
    dtype, count, input_count = inputs[0].dtype, prod(shape), len(inputs)
    field_counts: Sequence[int] = program.field_counts
    repeats = 1
    if program.list_inputs:  # kernels take a list as one long record
        lengths = [1 if i is None else inputs[i].shape[-2] for i in program.lists]
        field_counts = list(map(mul, lengths, program.field_counts))
        inputs = [
            x.reshape(*x.shape[:-2], field_counts[i]) if i in program.list_inputs else x
            for i, x in enumerate(inputs)
        ]
        repeats = max(lengths) * sum(lengths[i] for i in program.list_inputs) // 2
    outputs: list[Array] = []
    summed: tuple[bool, ...] = ()
    for i, leading in enumerate(output_shapes, input_count):
        output_shape = leading if field_counts[i] == 1 else (*leading, field_counts[i])
        is_summed = prod(leading) != count or not (leading or shape == ())
        outputs.append(np.zeros(output_shape) if is_summed else np.empty(output_shape, dtype))
        summed += (is_summed,)
    for views in make_kernel_views([*inputs, *outputs], field_counts, shape) if count else ():
        is_matrix = len(shape) > 1 and summed == (False,) and _is_matrix(program, views)
        spec = KernelSpec(Loop.MATRIX if is_matrix else Loop.ELEMENTWISE, dtype.itemsize, summed)
        _run_kernel(program, spec, views, parameters, count, repeats, runner)
    if not program.list_inputs:
        return outputs
    return [
        x
        if program.lists[i] is None
        else x.reshape(*x.shape[:-1], lengths[i], program.field_counts[i])
        for i, x in enumerate(outputs, input_count)
    ]


def compute_matrix(
    program: Program,
    a: Array,
    b: Array,
    parameters: Parameters,
    result_dtype: Any = None,
    out: Array | None = None,
    runner: thread_pool.NativeRunner = thread_pool.run_on_pool,
) -> Array:
    """Run the program on (N, fields) against (M, fields), or on a batch of each.

    `result_dtype` may be narrower than that of the inputs. `out` must be C-contiguous.
    """
    column_count = b.shape[-2]
    if out is None:
        out = np.empty((*a.shape[:-1], column_count), result_dtype or a.dtype)
    if not out.size:
        return out
    row_count = out.size // column_count
    result_itemsize = out.itemsize if out.itemsize != a.itemsize else None
    if _is_narrow(a, b, row_count):
        spec = KernelSpec(Loop.NARROW_MATRIX, a.itemsize, (False,), result_itemsize)
        for views in _make_narrow_views(a, b, out):
            _run_kernel(program, spec, views, parameters, 2 * views[2].size, 1, runner)
        return out
    if a.ndim == 2:
        views = a[None, :, None], b[None, None], out[None, ..., None]
    else:
        views = a[:, :, None], b[:, None], out[..., None]
    spec = KernelSpec(Loop.MATRIX, a.itemsize, (False,), result_itemsize)
    element_count = out.size + row_count * abi.ROW_OVERHEAD + len(views[2]) * _MATRIX_OVERHEAD
    _run_kernel(program, spec, views, parameters, element_count, 1, runner)
    return out


def _is_narrow(a: Array, b: Array, row_count: int) -> bool:
    """Return whether there are enough short rows to justify compiling the narrow loop."""
    has_dense_fields = a.strides[-1] == b.strides[-1] == a.itemsize
    fills_lanes = len(a) >= _MAX_LANES or a.shape[-2] >= MIN_NARROW_ROWS
    is_narrow = b.shape[-2] <= abi.MAX_NARROW_COLUMNS and row_count >= MIN_NARROW_ROWS
    return is_narrow and fills_lanes and has_dense_fields


def _make_narrow_views(a: Array, b: Array, out: Array) -> list[tuple[Array, ...]]:
    """View a tall matrix as a batch of single rows, which fills the lanes."""
    if a.ndim == 2:
        return [(a[:, None, None], b[None, None], out[:, None, :, None])]
    if len(a) >= _MAX_LANES:
        return [(a[:, :, None], b[:, None], out[..., None])]
    return [_make_narrow_views(*matrix)[0] for matrix in zip(a, b, out, strict=True)]


def compute_row_sums(
    program: Program,
    operands: Sequence[Array],
    shape: tuple[int, ...],
    runner: thread_pool.NativeRunner = thread_pool.run_on_pool,
) -> Array:
    """Implement `Executor.compute_row_sums`."""
    shapes = [(*shape[:-1], 1)] * program.field_counts[-1]
    sums = run_program(_split_output(program), operands, (), shape, shapes, runner)
    return np.stack(sums, -1, dtype=operands[0].dtype)


@cache_per_program
def _split_output(program: Program) -> Program:
    """Make each field an output, so that the kernel does not interleave them."""
    return program.retrace(lambda inputs, _: [[x] for x in program(inputs, [])[0]])


def _is_matrix(program: Program, views: Sequence[Array]) -> bool:
    """Return whether one input varies along the rows only, and the other along the columns."""
    is_pair = len(views) == 3 and not program.has_lists and program.field_counts[2] == 1
    return is_pair and views[0].shape[2] == views[1].shape[1] == 1 < views[0].shape[1]


@cache_per_program
def _count_tables(program: Program) -> int:
    """Include one spare table, for alignment."""
    steps = [
        op for op, _, _ in program.steps if op in (Op.MATERIALIZE, Op.ZERO_IF, *INNER_REDUCTIONS)
    ]
    return sum(program.field_counts) + len(steps) + 1


def get_scratch_shape(program: Program, views: Sequence[Array]) -> tuple[int, int]:
    """Return the number of tables that a program needs for its lists, and the bytes in each."""
    lengths = [views[i].shape[-1] // program.field_counts[i] for i in program.list_inputs]
    return _count_tables(program), max(lengths, default=0) * abi.SCRATCH_ITEM_BYTES


def _allocate_scratch(program: Program, views: Sequence[Array], task_count: int = 1) -> Array:
    return np.empty((task_count, 1, 1, *get_scratch_shape(program, views)), np.uint8)[..., :1, :]


def _run_kernel(
    program: Program,
    spec: KernelSpec,
    views: tuple[Array, ...],
    parameters: Parameters,
    element_count: float,
    repeats: int,
    runner: thread_pool.NativeRunner,
) -> None:
    """`repeats` is about how often a step runs for one element."""
    kernel = get_kernel(program, spec)
    work = element_count * repeats * _get_element_work(program, spec)
    task_work, max_call_work = (50, 200_000) if SWITCH.small_tasks else (_TASK_WORK, _MAX_CALL_WORK)
    if work <= 2 * task_work:
        if program.list_inputs:
            views += (_allocate_scratch(program, views)[0],)
        kernel.call(get_runtime().pack_frame(views, parameters))
        return
    lengths = get_loop_lengths(views)
    # Sums need the least private memory along the longest axis. Otherwise prefer outer axes,
    # which give each task its own pages.
    task_count = min(2 ** int(work / task_work).bit_length() // 2, _MAX_TASKS)
    min_length = max(lengths) if any(spec.summed) else min(task_count, max(lengths))
    axis = next(axis for axis, length in enumerate(lengths) if length >= min_length)
    if work <= max_call_work or lengths[axis] == 1:
        _run_tasks(program, kernel, views, parameters, spec, axis, task_count, runner)
        return
    for start, stop in (0, lengths[axis] // 2), (lengths[axis] // 2, lengths[axis]):
        part = tuple(slice_axis(x, axis, start, stop) for x in views)
        part_count = element_count * (stop - start) / lengths[axis]
        _run_kernel(program, spec, part, parameters, part_count, repeats, runner)


def _run_tasks(
    program: Program,
    kernel: Kernel,
    views: tuple[Array, ...],
    parameters: Parameters,
    spec: KernelSpec,
    axis: int,
    task_count: int,
    runner: thread_pool.NativeRunner,
) -> None:
    """Split one axis into tasks. The split ignores the thread count, so sums are reproducible."""
    shared_sums = [
        i
        for i, is_summed in enumerate(spec.summed, len(views) - len(spec.summed))
        if is_summed and views[i].shape[axis] == 1
    ]
    sum_count = sum(views[i].size for i in shared_sums)
    task_count = min(task_count, _MAX_PRIVATE_SUMS // (sum_count + 1) + 2)
    if program.list_inputs:
        task_count = min(
            task_count, _MAX_SCRATCH_BYTES // prod(get_scratch_shape(program, views)) + 4
        )
    lane_axis = BATCH if spec.loop == Loop.NARROW_MATRIX else COLUMNS
    length, alignment = get_loop_lengths(views)[axis], _MAX_LANES if axis == lane_axis else 1
    task_length = -(-length // (task_count * alignment)) * alignment
    task_count = -(-length // task_length)
    # Operands that have a copy for each task, along a new first axis.
    private = {i: _allocate_private_sums(task_count, views[i]) for i in shared_sums}
    if program.list_inputs:
        private[len(views)] = _allocate_scratch(program, views, task_count)
    operands = dict(enumerate(views)) | {i: x[0] for i, x in private.items()}
    frame = np.frombuffer(get_runtime().pack_frame(tuple(operands.values()), parameters), np.int64)
    step = [0] * len(frame)
    for i, x in operands.items():
        stride = x.strides[axis] * task_length if x.shape[axis] > 1 else 0
        step[abi.get_operand_slot(i)] = private[i].strides[0] if i in private else stride
    tasks = np.empty(TaskSlot.FRAMES + task_count * len(frame), np.int64)
    tasks[: TaskSlot.FRAMES] = kernel.address, 0, task_count, len(frame)
    frames = tasks[TaskSlot.FRAMES :].reshape(task_count, -1)
    np.add(np.multiply.outer(np.arange(task_count), step), frame, out=frames)
    frames[:, axis] = task_length
    frames[-1, axis] = length - task_length * (task_count - 1)
    runner(get_runtime().run_tasks, tasks, task_count, operands)
    for i in shared_sums:
        with np.errstate(all="ignore"):
            np.add(views[i], private[i].sum(axis=0), out=views[i])


def _allocate_private_sums(task_count: int, output: Array) -> Array:
    """Pad each task's accumulators by 128 bytes to avoid false sharing."""
    padded = np.zeros((task_count, output.size + 16))
    return padded[:, : output.size].reshape(task_count, *output.shape)
