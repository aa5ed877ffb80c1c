"""Build the LLVM module of a kernel."""

from typing import Any

from llvmlite import ir

from ioukit._backends.cpu.abi import KernelSpec, Loop
from ioukit._backends.cpu.codegen.builder import INT64, POINTER, VOID, define_function
from ioukit._backends.cpu.codegen.elementwise import emit_elementwise_loop
from ioukit._backends.cpu.codegen.indexed import emit_indexed_loop
from ioukit._backends.cpu.codegen.matrix import emit_matrix_loop
from ioukit._backends.cpu.codegen.nms import emit_nms_loop
from ioukit._backends.cpu.codegen.vectors import VectorBuilder
from ioukit._graph.program import Program

_GENERATORS = {
    Loop.ELEMENTWISE: emit_elementwise_loop,
    Loop.MATRIX: emit_matrix_loop,
    Loop.INDEXED: emit_indexed_loop,
    Loop.NMS: emit_nms_loop,
}


def build_kernel_module(program: Program, spec: KernelSpec, vector_bytes: int) -> Any:
    """Return a module that defines the function `kernel`, whose first argument is a frame."""
    module = ir.Module()
    arguments = [POINTER] * 4 + [INT64] if spec.loop == Loop.INDEXED else [POINTER]
    # Loops over lists compute in float64, and should keep each value in one register.
    lanes = min(vector_bytes // (8 if program.list_inputs else spec.itemsize), spec.max_lanes)
    v = VectorBuilder(define_function(module, "kernel", VOID, arguments), spec.itemsize, lanes)
    _GENERATORS[spec.loop](v, program, spec)
    v.ret_void()
    return module
