"""A traced function, as a list of steps that any back end can replay."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, wraps
from itertools import count
from operator import attrgetter
from typing import Any, NamedTuple, cast
from weakref import WeakValueDictionary

from ioukit._graph import scalar
from ioukit._graph.operations import Op
from ioukit._graph.scalar import Scalar

Record = Sequence[Scalar]
"""The fields of one element of an array, such as a box's four."""
Step = tuple[Op, tuple[int, ...], Any]
"""An operation, the steps that are its arguments, and a leaf's payload."""


class Graph(NamedTuple):
    """A program as nodes, for back ends that choose their own order."""

    inputs: Sequence[Record]
    parameters: Record
    outputs: Sequence[Record]


@dataclass(eq=False, slots=True, weakref_slot=True)
class Program:
    """A function from input records and run-time parameters to output records.

    In an array, a record with one field is a plain number and any other is the last axis. A list of
    records, such as a polygon's vertices, takes the last two axes and may have any length.
    Programs never change and compare by identity, which makes them cheap cache keys.
    `torch.compile` needs the slots, and the steps as plain tuples.
    """

    input_field_counts: tuple[int, ...]
    parameter_count: int
    steps: tuple[Step, ...]
    outputs: tuple[tuple[int, ...], ...]
    list_inputs: tuple[int, ...]
    lists: tuple[int | None, ...]
    """For each input and then each output that is a list, the input whose length it has."""
    field_counts: tuple[int, ...] = field(init=False)
    """The field counts of the inputs and then of the outputs."""
    element_ndims: tuple[int, ...] = field(init=False)
    """How many of an array's last axes hold one element, likewise."""
    has_lists: bool = field(init=False)
    """Whether it has list inputs or packed lists, so that kernels need inner loops."""
    derived: dict[Any, Any] = field(init=False, default_factory=dict)
    """What `cache_per_program` stores."""
    last_uses: tuple[tuple[int, ...], ...] = field(init=False)
    """For each step, the earlier steps whose last use it is."""
    has_upcast: bool = field(init=False)
    """Whether some steps are in float64, whatever the inputs' dtype."""
    step_count: int = field(init=False)
    """With `len(steps)`, `torch.compile` would guard on every step."""
    handle: str = field(init=False)
    """Names the program in this process, for `get_program`."""

    def __post_init__(self) -> None:
        self.field_counts = self.input_field_counts + tuple(map(len, self.outputs))
        self.element_ndims = tuple(
            int(field_count > 1) if source is None else 2
            for field_count, source in zip(self.field_counts, self.lists, strict=True)
        )
        # The layout keeps torch.compile from reusing another process's graph with other shapes.
        self.handle = f"{next(_serial_numbers)} {self.field_counts} {self.lists}"
        _programs[self.handle] = self
        self.step_count = len(self.steps)
        self.has_upcast = any(op == Op.UPCAST for op, _, _ in self.steps)
        self.has_lists = bool(self.list_inputs) or any(op == Op.PACK for op, _, _ in self.steps)
        last = {arg: i for i, (_, args, _) in enumerate(self.steps) for arg in args}
        last |= {step: -1 for record in self.outputs for step in record}
        self.last_uses = tuple(
            tuple(arg for arg in args if last[arg] == i)
            for i, (_, args, _) in enumerate(self.steps)
        )

    def replay[T](
        self,
        inputs: Sequence[Sequence[T]],
        parameters: Sequence[T],
        constant: Callable[[Any, bool], T],
        apply: Callable[..., T],
    ) -> list[list[T]]:
        """Return the outputs, computed by `apply(op, *args)` on values of any type."""
        values: list[Any] = []
        for (op, args, payload), dead_steps in zip(self.steps, self.last_uses, strict=True):
            if op == Op.INPUT:
                values.append(inputs[payload[0]][payload[1]])
            elif op == Op.PARAMETER:
                values.append(parameters[payload])
            elif op == Op.CONSTANT:
                values.append(constant(*payload))
            else:
                values.append(apply(op, *[values[i] for i in args]))
                for i in dead_steps:  # frees a tensor's memory
                    values[i] = None
        return [[values[i] for i in record] for record in self.outputs]

    def __call__(self, inputs: Sequence[Record], parameters: Record) -> list[list[Scalar]]:
        """Use this program as part of another trace."""
        return self.replay(inputs, parameters, scalar.constant, scalar.apply)

    def retrace(self, function: Callable[[list[Record], Record], Sequence[Record]]) -> Program:
        """Trace another function of the same inputs and parameters."""
        return trace(function, self.input_field_counts, self.parameter_count, self.list_inputs)

    def graph(self) -> Graph:
        inputs, parameters = _make_leaves(
            self.input_field_counts, self.parameter_count, self.list_inputs
        )
        return Graph(inputs, parameters, self(inputs, parameters))

    def format_listing(self) -> str:
        """Return the whole program as text, which identifies it in the kernel cache."""
        steps = [f"{op} {args or payload}" for op, args, payload in self.steps]
        signature = self.input_field_counts, self.parameter_count, self.lists, self.outputs
        return "\n".join([str(signature), *steps])


_programs: WeakValueDictionary[str, Program] = WeakValueDictionary()
_serial_numbers = count()


def get_program(handle: str) -> Program:
    return _programs[handle]


def cache_per_program[Function: Callable[..., Any]](function: Function) -> Function:
    """Cache a function's results on its first argument, a program, and free them with it."""

    @wraps(function)
    def lookup(program: Program, *args: Any) -> Any:
        try:
            return program.derived[function, args]
        except KeyError:
            pass
        return program.derived.setdefault((function, args), function(program, *args))

    return cast(Function, lookup)


def cache_trace[**P](build: Callable[P, Program]) -> Callable[P, Program]:
    """Cache a function that traces, and have `torch.compile` call it rather than step into it.

    Its arguments must be plain values such as strings, since torch 2.11 passes no others.
    """
    cached: Callable[..., Program] = cache(build)

    def lookup(*args: P.args, **kwargs: P.kwargs) -> Program:
        return cached(*args, **kwargs)

    # What torch.compiler.assume_constant_result does, without importing torch.
    vars(lookup)["_dynamo_marked_constant"] = True
    return lookup


def sort_topologically(
    roots: Iterable[Scalar], get_dependencies: Callable[[Scalar], Record] = attrgetter("args")
) -> list[Scalar]:
    """Return the roots and their transitive dependencies, each after its own dependencies."""
    visited: dict[Scalar, None] = {}
    stack = list(roots)[::-1]
    while stack:
        pending = [arg for arg in get_dependencies(stack[-1]) if arg not in visited]
        if pending:
            stack.extend(reversed(pending))
        else:
            visited[stack.pop()] = None
    return list(visited)


def _make_leaves(
    input_field_counts: Sequence[int], parameter_count: int, list_inputs: tuple[int, ...]
) -> tuple[list[Record], Record]:
    inputs: list[Record] = [
        [
            Scalar(Op.INPUT, (), (i, j), outer=(i,) if i in list_inputs else ())
            for j in range(field_count)
        ]
        for i, field_count in enumerate(input_field_counts)
    ]
    return inputs, [Scalar(Op.PARAMETER, payload=i) for i in range(parameter_count)]


def trace(
    function: Callable[[list[Record], Record], Sequence[Record]],
    input_field_counts: Sequence[int],
    parameter_count: int = 0,
    list_inputs: tuple[int, ...] = (),
) -> Program:
    """Record what `function(inputs, parameters)` computes. Its results have the working dtype."""
    inputs, parameters = _make_leaves(input_field_counts, parameter_count, list_inputs)
    outputs = [list(map(scalar.downcast, record)) for record in function(inputs, parameters)]
    nodes = sort_topologically(node for record in outputs for node in record)
    index = {node: i for i, node in enumerate(nodes)}
    return Program(
        tuple(input_field_counts),
        parameter_count,
        # Plain strings: torch.compile fails to guard an enum member inside a constant result.
        tuple((cast(Op, str(n.op)), tuple(index[arg] for arg in n.args), n.payload) for n in nodes),
        tuple(tuple(index[node] for node in record) for record in outputs),
        list_inputs,
        tuple(record[0].outer[0] if record[0].outer else None for record in [*inputs, *outputs]),
    )
