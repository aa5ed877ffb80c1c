"""Build the LLVM module of a kernel."""

from typing import Any

from llvmlite import ir

from ioukit._backends.cpu.abi import KernelSpec, Loop
from ioukit._backends.cpu.codegen.buffers import emit_call_with_workspace
from ioukit._backends.cpu.codegen.builder import INT64, POINTER, VOID, Builder, define_function
from ioukit._backends.cpu.codegen.elementwise import emit_elementwise_loop
from ioukit._backends.cpu.codegen.indexed import emit_indexed_loop
from ioukit._backends.cpu.codegen.matrix import emit_matrix_loop
from ioukit._backends.cpu.codegen.narrow_matrix import emit_narrow_matrix_loop
from ioukit._backends.cpu.codegen.nms import emit_nms_loop
from ioukit._backends.cpu.codegen.vectors import VectorBuilder
from ioukit._graph.program import Program

_GENERATORS = {
    Loop.ELEMENTWISE: emit_elementwise_loop,
    Loop.MATRIX: emit_matrix_loop,
    Loop.NARROW_MATRIX: emit_narrow_matrix_loop,
    Loop.INDEXED: emit_indexed_loop,
    Loop.NMS: emit_nms_loop,
}


def build_kernel_module(program: Program, spec: KernelSpec, vector_bytes: int) -> Any:
    """Return a module that defines the function `kernel`, whose first argument is a frame."""
    module = ir.Module()
    arguments = [POINTER] * 4 + [INT64] if spec.loop == Loop.INDEXED else [POINTER]
    # Loops over lists compute in float64, and should keep each value in one register.
    lanes = vector_bytes // (8 if program.list_inputs else spec.itemsize)
    entry_block = define_function(module, "run_loop", VOID, [*arguments, POINTER])
    v = VectorBuilder(entry_block, spec.itemsize, lanes)
    v.function.linkage = "internal"
    v.function.attributes.add("noinline")  # or LLVM would optimize the loop twice
    v.function.args[-1].add_attribute("noalias")
    _GENERATORS[spec.loop](v, program, spec)
    v.ret_void()
    b = Builder(define_function(module, "kernel", VOID, arguments))
    emit_call_with_workspace(b, v.function, v.buffers.workspace_bytes)
    b.ret_void()
    return module
