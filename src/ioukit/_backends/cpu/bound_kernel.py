"""A program's kernel, bound to operands, which Numba loops call by its address.

A loop such as NMS therefore compiles once, for every measure, format and dtype.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from ioukit._backends.cpu import abi, launch
from ioukit._backends.cpu.codegen.builder import POINTER, Builder
from ioukit._backends.cpu.numba_internals import jit_inline
from ioukit._backends.cpu.runtime import get_kernel, get_runtime
from ioukit._backends.protocol import Parameters
from ioukit._graph.program import Program
from ioukit._utils.typing import Array

OUTPUT_PADDING = 16
"""How many values `evaluate_pairs` may write past the last pair's."""

# A handle is the kernel's address, its frame, and then scratch memory.
_COUNT_SLOT = 1 + abi.COLUMNS
_FIRST_DATA_SLOT = 1 + abi.get_operand_slot(0) + abi.OPERAND_DATA
_OPERAND_SLOTS = abi.OPERAND_SLOTS


def flatten_fields(x: Array, leading_ndim: int) -> Array:
    """Return a C-contiguous array with one axis for each element's fields.

    It is read-only, as views of tensors are, so that Numba compiles one version for all inputs.
    """
    shape = *x.shape[:leading_ndim], prod(x.shape[leading_ndim:])
    view = np.ascontiguousarray(x).reshape(shape)
    view.flags.writeable = False
    return view


def bind_kernel(
    program: Program, parameters: Parameters, loop: abi.Loop, operands: Sequence[Array]
) -> Array:
    """Return a handle for one thread. The caller keeps the C-contiguous `operands` alive.

    For `run_kernel`, they are an elementwise loop's inputs and output, and a length of 1
    broadcasts. For `evaluate_pairs`, they are an indexed loop's two arrays of shapes.
    """
    spec = abi.KernelSpec(loop, operands[0].itemsize)
    views = tuple([x.reshape(1, 1, len(x), prod(x.shape[1:])) for x in operands])
    end = 1 + abi.get_operand_slot(len(views) + bool(program.list_inputs)) + len(parameters)
    table_count, table_bytes = launch.get_scratch_shape(program, views)
    handle = np.empty(end + table_count * table_bytes // 8, np.int64)
    if program.list_inputs:
        views += (handle[end:].view(np.uint8)[None, None, None, :table_bytes],)
    handle[0] = get_kernel(program, spec).address
    handle[1:end] = np.frombuffer(get_runtime().pack_frame(views, parameters), np.int64)
    return handle


def estimate_element_cost(program: Program, shapes: Array) -> int:
    """Return the program steps for one element, given an array of the largest shapes."""
    return len(program.steps) * (int(shapes.shape[-2]) ** 2 if program.list_inputs else 1)


def _emit_call(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Call the handle's kernel on its frame and the other arguments, with arrays as pointers."""
    handle, *arguments = (
        builder.bitcast(context.make_array(x_type)(context, builder, x).data, POINTER)
        if isinstance(x_type, types.Array)
        else x
        for x_type, x in zip(signature.args, args, strict=True)
    )
    b = Builder(builder.block)
    b.call_address(b.load_slot(handle, 0), b.offset(handle, 8), *arguments)
    builder.position_at_end(b.block)
    return context.get_dummy_value()


def _type_evaluate_pairs(
    typing_context: Any, handle: Any, first: Any, second: Any, out: Any, count: Any
) -> Any:
    return types.void(handle, first, second, out, types.int64), _emit_call


evaluate_pairs: Callable[..., None] = intrinsic(_type_evaluate_pairs)
"""(handle, first, second, out, count): set out[k] to the value of a[first[k]] and b[second[k]]."""
_call_kernel: Callable[..., None] = intrinsic(lambda _, handle: (types.void(handle), _emit_call))


@jit_inline
def set_operand(handle: Array, index: int, address: int) -> None:
    """Move operand `index` to other memory with the same layout."""
    handle[_FIRST_DATA_SLOT + _OPERAND_SLOTS * index] = address


@jit_inline
def run_kernel(handle: Array, count: int) -> None:
    """Compute the first `count` elements, where `count` is at least 1."""
    handle[_COUNT_SLOT] = count
    _call_kernel(handle)
