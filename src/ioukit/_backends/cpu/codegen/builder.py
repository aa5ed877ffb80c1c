"""Structured control flow and memory access on top of llvmlite's IR builder."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

type Value = Any
"""An LLVM value."""
type Index = Any
"""An LLVM i64 value, or a Python int."""

BYTE, INT32, INT64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
FLOAT_TYPES = {4: ir.FloatType(), 8: ir.DoubleType()}
"""By itemsize."""
POINTER, VOID = BYTE.as_pointer(), ir.VoidType()


def as_index(x: Index) -> Value:
    return INT64(int(x)) if isinstance(x, int) else x


def define_function(module: Any, name: str, result_type: Any, argument_types: Sequence[Any]) -> Any:
    """Add a function to the module, and return its entry block."""
    function = ir.Function(module, ir.FunctionType(result_type, argument_types), name)
    function.attributes.add("nounwind")
    # Keeps short copy loops from becoming memcpy calls. llvmlite's `add` refuses this attribute.
    set.add(function.attributes, '"no-builtins"')
    return function.append_basic_block()


class Builder(ir.IRBuilder):  # type: ignore[misc]
    def allocate(self, llvm_type: Any, count: int = 1) -> Value:
        """Reserve stack memory in the entry block, so that loops reuse it."""
        entry = self.function.entry_basic_block
        builder = ir.IRBuilder(entry)
        builder.position_at_start(entry)
        address = builder.alloca(llvm_type, count)
        self.position_at_end(self.block)
        return address

    def make_variable(self, initial: Index) -> Value:
        initial = as_index(initial)
        address = self.allocate(initial.type)
        self.store(initial, address)
        return address

    def offset(self, address: Value, index: Index, stride: Index = 1) -> Value:
        """Return the byte pointer `address + index * stride`."""
        distance = self.mul(as_index(index), as_index(stride))
        return self.gep(self.bitcast(address, POINTER), [distance])

    def load_at(self, address: Value, llvm_type: Any) -> Value:
        return self.load(self.bitcast(address, llvm_type.as_pointer()), align=1)

    def store_at(self, address: Value, value: Value) -> None:
        self.store(value, self.bitcast(address, value.type.as_pointer()), align=1)

    def load_slot(self, address: Value, slot: Index, llvm_type: Any = INT64) -> Value:
        """Load an item of an array of 64-bit slots."""
        return self.load_at(self.offset(address, slot, 8), llvm_type)

    def store_slot(self, address: Value, slot: Index, value: Index) -> None:
        self.store_at(self.offset(address, slot, 8), as_index(value))

    def compare(self, x: Index, operator: str, y: Index) -> Value:
        return self.icmp_signed(operator, as_index(x), as_index(y))

    def minimum(self, x: Index, y: Index) -> Value:
        return self.select(self.compare(x, "<", y), as_index(x), as_index(y))

    def call_external(self, name: str, result_type: Any, *args: Value) -> Value:
        """Call an intrinsic or an imported function, declaring it on first use."""
        function = self.module.globals.get(name) or ir.Function(
            self.module, ir.FunctionType(result_type, [x.type for x in args]), name
        )
        return self.call(function, args)

    def call_address(self, address: Value, *args: Value) -> None:
        """Call the void function at an integer address."""
        function_type = ir.FunctionType(VOID, [x.type for x in args])
        self.call(self.inttoptr(address, function_type.as_pointer()), args)

    @contextmanager
    def while_below(self, variable: Value, stop: Index) -> Iterator[Value]:
        """Loop while a variable, which the body must update, is below `stop`. Yields its value."""
        header = self.append_basic_block()
        self.branch(header)
        self.position_at_end(header)
        index = self.load(variable)
        with self.if_then(self.compare(index, "<", stop)):
            yield index
            self.branch(header)

    @contextmanager
    def for_range(self, stop: Index, start: Index = 0, step: int = 1) -> Iterator[Value]:
        variable = self.make_variable(start)
        with self.while_below(variable, stop) as index:
            yield index
            self.store(self.add(index, INT64(step), flags=["nsw"]), variable)

    @contextmanager
    def for_blocks(self, stop: Index, size: int) -> Iterator[tuple[Value, Value]]:
        """Loop over range(0, stop, size), yielding each block's start and length."""
        with self.for_range(stop, step=size) as start:
            yield start, self.minimum(self.sub(as_index(stop), start), size)
