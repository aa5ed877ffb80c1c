"""Write a program as Triton source, and load that as a kernel."""

import copy
import hashlib
import linecache
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
import triton

from ioukit._backends.torch.triton import primitives
from ioukit._graph.operations import Op
from ioukit._graph.passes import expand_operations
from ioukit._graph.program import Program, Record, sort_topologically
from ioukit._graph.scalar import Scalar

LOWERINGS = {
    Op.ADD: "{} + {}",
    Op.SUB: "{} - {}",
    Op.MUL: "{} * {}",
    Op.DIV: "divide({}, {})",
    Op.NEG: "-{}",
    Op.ABS: "tl.abs({})",
    Op.SQRT: "sqrt({})",
    Op.ROUND: "round_to_even({})",
    Op.WHERE: "tl.where({}, {}, {})",
    Op.ZERO_IF: "tl.where({}, 0.0, {})",
    Op.UPCAST: "{}.to(tl.float64)",
    Op.DOWNCAST: "{}.to(tl.float32)",
    Op.LESS: "{} < {}",
    Op.LESS_EQUAL: "{} <= {}",
    Op.EQUAL: "{} == {}",
    Op.AND: "{} & {}",
    Op.OR: "{} | {}",
    Op.NOT: "~{}",
    Op.MANTISSA: "get_mantissa({})",
    Op.EXPONENT: "get_exponent({})",
    Op.POWER_OF_TWO: "make_power_of_two({})",
}
"""A template of Triton source for each primitive operation."""


type Names = dict[Scalar, str]
"""The variable that holds each node emitted so far."""
type Lowering = Callable[[Scalar, Names], str | None]


def _needs_function(load_count: int, step_count: int) -> bool:
    """Triton's coalescing pass takes time in proportion to loads times steps squared."""
    return load_count >= 20 and step_count > 1000


def get_numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return np.dtype(np.float64 if dtype == torch.float64 else np.float32)


class Kernel(NamedTuple):
    """A Triton function, whose binary depends only on the device, warp count and dtypes."""

    function: Any
    pointer_indices: list[int]
    binaries: dict[tuple[Any, ...], Any]
    is_reusable: bool = True
    """If not, the binary depends on the arguments too, and Triton selects it for each launch."""


class KernelBuilder:
    """Builds a kernel's source. Every value in it is a 2-D block."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = get_numpy_dtype(dtype)
        self.float_type = f"tl.{self._dtype}"
        self.indent = 1
        self._arguments: dict[str, str] = {}
        self._aligned_pointers: set[str] = set()
        self._lines: list[str] = []
        self._functions: list[str] = []
        self._constant_shape = "[1, 1]"

    def add_pointer(self, name: str, is_aligned: bool = False) -> str:
        """`is_aligned` allows vector accesses. Every launch must then pass a new allocation."""
        self._arguments[name] = ""
        if is_aligned:
            self._aligned_pointers.add(name)
        return name

    def add_integer(self, name: str) -> str:
        self._arguments[name] = ": tl.int64"
        return name

    def add_arguments(self, pointers: str = "", integers: str = "") -> None:
        """Add pointers and then integers, whose names are separated by spaces."""
        self._arguments |= dict.fromkeys(pointers.split(), "")
        self._arguments |= dict.fromkeys(integers.split(), ": tl.int64")

    def add_float(self, name: str, float_type: str | None = None) -> str:
        self._arguments[name] = ": tl.float64"
        return self.emit_value(f"tl.full([1, 1], {name}, {float_type or self.float_type})")

    def emit_line(self, *lines: str) -> None:
        """Emit lines at the current indentation. A string may hold several."""
        self._lines += ["    " * self.indent + x for text in lines for x in text.splitlines()]

    def emit_value(self, expression: str) -> str:
        name = f"v{len(self._lines)}"
        self.emit_line(f"{name} = {expression}")
        return name

    @contextmanager
    def emit_block(self, header: str) -> Iterator[None]:
        """Emit the body of an `if` or a `while`."""
        self.emit_line(f"{header}:")
        self.indent += 1
        yield
        self.indent -= 1

    def emit_record(
        self, address: str, field_stride: str, field_count: int, mask: str = ""
    ) -> list[str]:
        """Load the fields at `address`. Where `mask` is false, they are 0."""
        if field_count != 8:
            base, options = self.emit_value(address), mask and f", {mask}, 0"
            return [
                self.emit_value(f"tl.load({base} + {i} * {field_stride}{options})")
                for i in range(field_count)
            ]
        # A quadrilateral takes one load. Triton's coalescing pass analyzes the whole program for
        # each memory operation, which would quadruple the compile time.
        base = f"({address} + tl.full([1, 1], 0, tl.int32))[:, :, None]"
        offsets = f"tl.arange(0, 8)[None, None, :] * {field_stride}"
        options = mask and f", ({mask})[:, :, None], 0"
        x = self.emit_value(f"tl.load({base} + {offsets}{options})")
        parts = [self.emit_value(f"tl.reshape({x}, [{x}.shape[0], {x}.shape[1], 2, 2, 2])")]
        for _ in range(3):  # each split takes the lowest remaining bit of the field's index
            pairs = [self.emit_value(f"tl.split({part})") for part in parts]
            parts = [self.emit_value(f"{pair}[{bit}]") for bit in (0, 1) for pair in pairs]
        return parts

    def _format_constant(self, value: float, is_float64: bool) -> str:
        float_type = "tl.float64" if is_float64 else self.float_type
        return f"tl.full({self._constant_shape}, float('{value!r}'), {float_type})"

    def emit_program(
        self, program: Program, inputs: Sequence[Sequence[str]], parameters: Sequence[str]
    ) -> list[list[str]]:
        """Emit a program's steps, given the names of its leaves. Returns its outputs' names."""
        graph = expand_operations(program, self._dtype).graph()
        leaves = chain(*graph.inputs, graph.parameters)
        names = dict(zip(leaves, chain(*inputs, parameters), strict=True))
        names = self.emit_nodes(list(chain(*graph.outputs)), names)
        return [[names[x] for x in record] for record in graph.outputs]

    def emit_nodes(self, roots: Record, names: Names, lower: Lowering | None = None) -> Names:
        """Emit the primitive nodes under `roots` that `names` lacks, and return all names.

        `lower` may return an expression to use for a node instead of its entry in `LOWERINGS`.
        """
        nodes = sort_topologically(roots, lambda node: () if node in names else node.args)
        if not lower and _needs_function(sum(x.op == Op.INPUT for x in names), len(nodes)):
            return self._emit_function_call(roots, nodes, names)
        return self._emit_steps(nodes, names, lower)

    def _emit_steps(self, nodes: Record, names: Names, lower: Lowering | None = None) -> Names:
        names = dict(names)
        for node in nodes:
            if node.op == Op.CONSTANT and node not in names:
                names[node] = self.emit_value(self._format_constant(*node.payload))
            elif node not in names:
                default = LOWERINGS[node.op].format(*[names[arg] for arg in node.args])
                names[node] = self.emit_value((lower and lower(node, names)) or default)
        return names

    def _emit_function_call(self, roots: Record, nodes: Record, names: Names) -> Names:
        """Emit nodes as a function of one element, which Triton's block-level passes skip."""
        arguments = {x: f"x{i}" for i, x in enumerate(nodes) if x in names}
        body = copy.copy(self)
        # The interpreter lacks `map_elementwise`, so it runs the function on whole blocks.
        is_interpreted = triton.knobs.runtime.interpret
        body.indent, body._lines = 1, []
        body._constant_shape = self._constant_shape if is_interpreted else "[]"
        body_names = body._emit_steps(nodes, arguments)
        body.emit_line(f"return {', '.join(body_names[x] for x in roots)}")
        function = f"compute_element{len(self._functions)}"
        call = f"{function}({', '.join(arguments.values())})"
        # `map_elementwise` inlines its function, so a wrapper makes the call.
        self._functions += ["@triton.jit(noinline=True)", f"def {call}:", *body._lines]
        self._functions += ["@triton.jit", f"def call_{call}:", f"    return {call}"]
        results = [f"result{len(self._functions)}_{i}" for i in range(len(roots))]
        operands = ", ".join(names[x] for x in arguments)
        expression = f"tl.map_elementwise(call_{function}, {operands})"
        if is_interpreted:
            expression = f"{function}({operands})"
        self.emit_line(f"{', '.join(results)} = {expression}")
        return names | dict(zip(roots, results, strict=True))

    def load_kernel(self) -> Kernel:
        """The kernel. It is specialized on no size, stride or address, so it compiles once."""
        signature = ", ".join(name + annotation for name, annotation in self._arguments.items())
        text = "\n".join([*self._functions, f"def ioukit_kernel({signature}):", *self._lines, ""])
        filename = f"<ioukit {hashlib.sha256(text.encode()).hexdigest()}>"
        # Triton reads a kernel's source through `inspect`.
        linecache.cache[filename] = len(text), None, text.splitlines(keepends=True), filename
        namespace = dict(vars(primitives))
        exec(compile(text, filename, "exec"), namespace)
        names = [name for name in self._arguments if name not in self._aligned_pointers]
        function = triton.jit(
            namespace["ioukit_kernel"],
            do_not_specialize=names,
            do_not_specialize_on_alignment=names,
        )
        annotations = self._arguments.values()
        # On ROCm, an aligned pointer gets 32-bit offsets if its storage is under 2 GiB.
        is_reusable = not (self._aligned_pointers and torch.version.hip)
        return Kernel(function, [i for i, x in enumerate(annotations) if not x], {}, is_reusable)


def launch_kernel(kernel: Kernel, block_count: int, warp_count: int, *arguments: Any) -> None:
    """Queue a kernel on the current stream of its first tensor's device."""
    device = arguments[0].get_device()
    key = device, warp_count, *[arguments[i].dtype for i in kernel.pointer_indices]
    binary = kernel.binaries.get(key)
    if binary is not None and kernel.is_reusable and device == torch.cuda.current_device():
        # Triton's own argument binding takes longer than a small kernel runs. This is the call that
        # it ends with, less the metadata and hooks of its profiler.
        stream = triton.runtime.driver.active.get_current_stream(device)
        handles = stream, binary.function, binary.packed_metadata, None, None, None
        binary.run(block_count, 1, 1, *handles, *arguments)
        return
    with torch.cuda.device_of(arguments[0]):
        # A fused multiply-add would round two equivalent expressions for one area differently.
        kernel.binaries[key] = kernel.function[(block_count,)](
            *arguments, num_warps=warp_count, enable_fp_fusion=False
        )
