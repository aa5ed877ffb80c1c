"""Lower graph nodes to LLVM IR: straight-line code, skipped branches and loops over lists."""

import math
from collections.abc import Callable
from typing import Any

from ioukit._backends.cpu.codegen.builder import INT64, Index
from ioukit._backends.cpu.codegen.tables import Scratch, Table
from ioukit._backends.cpu.codegen.vectors import Vector, VectorBuilder
from ioukit._graph.operations import INNER_REDUCTIONS, REDUCTIONS, Op
from ioukit._graph.program import Record, sort_topologically
from ioukit._graph.scalar import Scalar

type Values = dict[Scalar, Any]
"""The nodes emitted so far: a vector for a number, and a Table for a list."""

LOWERINGS: dict[Op, Callable[..., Vector]] = {
    Op.ADD: VectorBuilder.fadd,
    Op.SUB: VectorBuilder.fsub,
    Op.MUL: VectorBuilder.fmul,
    Op.DIV: VectorBuilder.fdiv,
    Op.NEG: VectorBuilder.fneg,
    Op.ABS: lambda v, x: v.call_intrinsic("fabs", x),
    Op.SQRT: lambda v, x: v.call_intrinsic("sqrt", x),
    Op.ROUND: lambda v, x: v.call_intrinsic("rint", x),
    Op.WHERE: VectorBuilder.select,
    Op.UPCAST: lambda v, x: v.fpext(x, v.get_vector_type(True)),
    Op.DOWNCAST: lambda v, x: v.fptrunc(x, v.get_vector_type()),
    Op.LESS: lambda v, x, y: v.fcmp_ordered("<", x, y),
    Op.LESS_EQUAL: lambda v, x, y: v.fcmp_ordered("<=", x, y),
    Op.EQUAL: lambda v, x, y: v.fcmp_ordered("==", x, y),
    Op.AND: VectorBuilder.and_,
    Op.OR: VectorBuilder.or_,
    Op.NOT: VectorBuilder.not_,
    Op.MANTISSA: VectorBuilder.extract_mantissa,
    Op.EXPONENT: VectorBuilder.extract_exponent,
    Op.POWER_OF_TWO: VectorBuilder.make_power_of_two,
    Op.BROADCAST_LIKE: lambda v, x, like: x,
}
_ALL_REDUCTIONS = REDUCTIONS | INNER_REDUCTIONS
_LOOP_OPERATIONS = {Op.MATERIALIZE, *_ALL_REDUCTIONS}
_IDENTITIES = {Op.ADD: 0.0, Op.MINIMUM: math.inf, Op.MAXIMUM: -math.inf}


def emit_nodes(
    v: VectorBuilder, roots: Record, values: Values, scratch: Scratch | None = None
) -> list[Any]:
    """Emit the roots, given the values of the leaves. A list root must be materialized."""
    return _Emitter(v, dict(values), scratch).emit(roots)


class _Emitter:
    def __init__(self, v: VectorBuilder, values: Values, scratch: Scratch | None) -> None:
        self._v = v
        self._values = values
        self._scratch = scratch

    def emit(self, roots: Record) -> list[Any]:
        values = self._values

        def get_dependencies(node: Scalar) -> Record:
            return () if node in values else node.args[:1] if node.op == Op.ZERO_IF else node.args

        nodes = sort_topologically(roots, get_dependencies)
        for node in nodes:
            if node in values:
                continue
            if node.op == Op.ZERO_IF:
                pending = [x for x in nodes if x.op == Op.ZERO_IF and x not in values]
                self._emit_branch([x for x in pending if x.args[0] is node.args[0]])
            elif node.op == Op.PACK:
                values[node] = self._emit_pack(node)
            elif node.op == Op.ITEM:
                values[node] = values[node.args[0]].read(INT64(int(node.args[1].payload[0])))
            elif node.op in _LOOP_OPERATIONS:
                self._emit_loop([other for other in nodes if self._can_fuse(other, node)])
            elif not (node.outer or node.inner):
                values[node] = self._emit_primitive(node, values)
        return [values[root] for root in roots]

    def _emit_pack(self, node: Scalar) -> Table:
        """Evenly spaced fields of a wide record are in memory already. Copy any other items."""
        v, items = self._v, [self._values[x] for x in node.args]
        locations = [v.field_locations.get(x) for x in items]
        if locations[0] and locations[1]:
            (fields, start), step = locations[0], locations[1][1] - locations[0][1]
            if locations == [(fields, start + step * i) for i in range(len(items))]:
                return Table(v, v.gep(fields, [INT64(start)]), step)
        table = self._get_table(node)
        for i, item in enumerate(items):
            table.write(INT64(i), item)
        return table

    def _get_table(self, node: Scalar) -> Table:
        if self._scratch and node.outer[0] >= 0:
            return self._scratch.get_table(node)
        return Table(self._v, self._v.allocate_vectors(-node.outer[0], node.is_float64))

    def _get_length(self, source: int) -> Index:
        if self._scratch and source >= 0:
            return self._scratch.list_lengths[source]
        return INT64(-source)

    def _emit_primitive(self, node: Scalar, values: Values) -> Vector:
        if node.op == Op.CONSTANT:
            return self._v.make_constant(*node.payload)
        return LOWERINGS[node.op](self._v, *[values[arg] for arg in node.args])

    def _emit_branch(self, nodes: Record) -> None:
        """Emit `zero_if` nodes that share a condition in one branch, taken if any lane needs it."""
        v, scratch, is_skipped = self._v, self._scratch, self._values[nodes[0].args[0]]
        targets = {
            x: scratch.get_table(x)
            if scratch and x.outer
            else v.allocate(v.get_vector_type(x.is_float64))
            for x in nodes
        }

        def store_result(node: Scalar, value: Any) -> None:
            zero = v.make_constant(0, node.is_float64)
            if scratch and node.outer:
                with v.for_range(scratch.list_lengths[node.outer[0]]) as i:
                    item = zero if value is None else v.select(is_skipped, zero, value.read(i))
                    targets[node].write(i, item)
            else:
                v.store(zero if value is None else v.select(is_skipped, zero, value), targets[node])

        with v.if_else(v.all_lanes(is_skipped)) as (if_skipped, otherwise):
            with if_skipped:
                for node in nodes:
                    store_result(node, None)
            with otherwise:
                results = emit_nodes(v, [x.args[1] for x in nodes], self._values, scratch)
                for node, value in zip(nodes, results, strict=True):
                    store_result(node, value)
        self._values |= {x: y if x.outer else v.load(y) for x, y in targets.items()}

    def _can_fuse(self, node: Scalar, first: Scalar) -> bool:
        """Return whether a node loops over the same axes as `first`, and is ready to run."""
        if node.op not in _LOOP_OPERATIONS or node in self._values:
            return False
        (item,), (first_item,) = node.args, first.args
        if (item.outer, item.inner) != (first_item.outer, first_item.inner):
            return False
        pending = [x for x in self._find_dependencies([item]) if x not in self._values]
        return not any(x.op in _LOOP_OPERATIONS or x.op in (Op.ZERO_IF, Op.PACK) for x in pending)

    def _find_dependencies(self, roots: Record) -> list[Scalar]:
        return sort_topologically(roots, lambda node: () if node in self._values else node.args)

    def _emit_loop(self, nodes: Record) -> None:
        """Emit one loop nest for reductions and materializations over the same axes."""
        v, items = self._v, [node.args[0] for node in nodes]
        (outer,), inner = items[0].outer, items[0].inner
        length = self._get_length(outer)
        tables = {node: self._get_table(node) for node in nodes if node.outer}
        accumulators = self._make_accumulators([node for node in nodes if node.op in REDUCTIONS])
        with v.for_range(length) as i:
            if inner:
                row_accumulators = self._make_accumulators(nodes)
                for part, source in enumerate(inner):
                    with v.for_range(self._get_length(source)) as j:
                        values = self._emit_items(items, i, length, part, j)
                        self._accumulate(row_accumulators, values)
                for node, table in tables.items():
                    table.write(i, v.load(row_accumulators[node]))
            else:
                values = self._emit_items(items, i, length)
                self._accumulate(accumulators, values)
                for node, table in tables.items():
                    table.write(i, values[node.args[0]])
        self._values |= tables | {node: v.load(x) for node, x in accumulators.items()}

    def _make_accumulators(self, reductions: Record) -> Values:
        v = self._v
        return {
            x: v.make_variable(v.make_constant(_IDENTITIES[_ALL_REDUCTIONS[x.op]], x.is_float64))
            for x in reductions
        }

    def _accumulate(self, accumulators: Values, values: Values) -> None:
        v = self._v
        for node, address in accumulators.items():
            op, current, item = _ALL_REDUCTIONS[node.op], v.load(address), values[node.args[0]]
            if op == Op.ADD:
                v.store(v.fadd(current, item), address)
            else:
                is_better = v.fcmp_ordered("<" if op == Op.MINIMUM else ">", item, current)
                v.store(v.select(is_better, item, current), address)

    def _emit_items(
        self, roots: Record, i: Index, length: Index, part: int = 0, j: Index = None
    ) -> Values:
        """Emit one iteration, at outer index i and inner index j. LLVM hoists the invariants."""
        v, emitted, values = self._v, self._values, {}
        for node in self._find_dependencies(roots):
            if node in emitted:
                value = emitted[node]
                values[node] = value.read(i) if isinstance(value, Table) else value
            elif node.op == Op.BROADCAST_INNER:
                values[node] = emitted[node.args[part]].read(j)
            elif node.op == Op.ROLL_LEFT:
                successor = v.add(i, INT64(1))
                successor = v.select(v.compare(successor, "<", length), successor, INT64(0))
                values[node] = emitted[node.args[0]].read(successor)
            elif node.op == Op.ROLL_RIGHT:
                predecessor = v.sub(v.select(v.compare(i, "==", 0), length, i), INT64(1))
                values[node] = emitted[node.args[0]].read(predecessor)
            else:
                values[node] = self._emit_primitive(node, values)
        return values
