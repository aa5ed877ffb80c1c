"""Memory for a kernel's arrays: on the stack up to a limit, and beyond it in a heap workspace."""

from typing import Any

from llvmlite import ir

from ioukit._backends.cpu.codegen.builder import FLOAT_TYPES, INT64, POINTER, VOID, Builder, Value

_MAX_STACK_BYTES = 32 * 1024
"""A thread's stack may have only 128 KiB, which the callers and spilled registers use too."""
_ALIGNMENT = 64


class BufferAllocator:
    """Allocates the arrays of a function whose last argument is the address of its workspace."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._stack_bytes = 0
        self.workspace_bytes = 0

    def allocate(self, item_type: Any, count: int) -> Value:
        """Return a pointer to `count` uninitialized integers or floats, aligned for any vector."""
        b = self._builder
        itemsizes = {llvm_type: itemsize for itemsize, llvm_type in FLOAT_TYPES.items()}
        byte_count = count * (itemsizes.get(item_type) or item_type.width // 8)
        byte_count += -byte_count % _ALIGNMENT
        if self._stack_bytes + byte_count <= _MAX_STACK_BYTES:
            self._stack_bytes += byte_count
            address = b.allocate(item_type, count)
            address.align = _ALIGNMENT
            return address
        address = b.offset(b.function.args[-1], self.workspace_bytes)
        self.workspace_bytes += byte_count
        return b.bitcast(address, item_type.as_pointer())


def emit_call_with_workspace(b: Builder, function: Any, byte_count: int) -> None:
    """Call `function` with the current function's arguments and a workspace of `byte_count`.

    The module keeps one workspace between calls, so only the first and concurrent calls allocate.
    """
    if not byte_count:
        b.call(function, [*b.function.args, POINTER(None)])
        return
    spare = ir.GlobalVariable(b.module, INT64, "spare_workspace")
    spare.linkage, spare.initializer = "internal", INT64(0)
    variable = b.make_variable(b.atomic_rmw("xchg", spare, INT64(0), "acquire"))
    with b.if_then(b.compare(b.load(variable), "==", 0), likely=False):
        memory = b.call_external("malloc", POINTER, INT64(byte_count + _ALIGNMENT))
        b.store(b.ptrtoint(memory, INT64), variable)
        with b.if_then(b.compare(b.load(variable), "==", 0)):  # a kernel cannot raise MemoryError
            b.call_external("abort", VOID)
    address = b.load(variable)
    aligned = b.and_(b.add(address, INT64(_ALIGNMENT - 1)), INT64(-_ALIGNMENT))
    b.call(function, [*b.function.args, b.inttoptr(aligned, POINTER)])
    previous = b.atomic_rmw("xchg", spare, address, "acq_rel")
    with b.if_then(b.compare(previous, "!=", 0), likely=False):
        b.call_external("free", VOID, b.inttoptr(previous, POINTER))
