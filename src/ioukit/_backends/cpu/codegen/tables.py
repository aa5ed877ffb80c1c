"""Memory for a kernel's intermediate values."""

from collections.abc import Sequence
from typing import Any

from ioukit._backends.cpu.abi import SCRATCH_ITEM_BYTES
from ioukit._backends.cpu.codegen.builder import INT64, Index, Value
from ioukit._backends.cpu.codegen.vectors import Vector, VectorBuilder
from ioukit._graph.program import Record
from ioukit._graph.scalar import Scalar


class Tile:
    """Memory for `length` values of each node, as a structure of arrays."""

    def __init__(self, v: VectorBuilder, nodes: Record, length: int) -> None:
        self._v = v
        self.nodes = nodes
        self._arrays = {
            node: v.buffers.allocate(v.get_vector_type(node.is_float64).element, length)
            for node in nodes
        }

    def write(self, start: Index, vectors: Sequence[Vector]) -> None:
        for array, vector in zip(self._arrays.values(), vectors, strict=True):
            self._v.store_at(self._v.gep(array, [start]), vector)

    def read(self, start: Index) -> dict[Scalar, Vector]:
        v = self._v
        return {
            node: v.load_at(v.gep(array, [start]), v.get_vector_type(node.is_float64))
            for node, array in self._arrays.items()
        }

    def read_broadcast(self, index: Index) -> dict[Scalar, Vector]:
        """Return one value of each node, in every lane."""
        v = self._v
        return {x: v.splat(v.load(v.gep(array, [index]))) for x, array in self._arrays.items()}


class Table:
    """One vector for each item of a list."""

    def __init__(self, v: VectorBuilder, vectors: Value, read_step: int = 1) -> None:
        self._v = v
        self._vectors = vectors
        self._read_step = read_step

    def read(self, item: Index) -> Vector:
        v = self._v
        return v.load(v.gep(self._vectors, [v.mul(item, INT64(self._read_step))]))

    def write(self, item: Index, vector: Vector) -> None:
        self._v.store(vector, self._v.gep(self._vectors, [item]))

    def read_lane(self, item: Index, lane: Index) -> Value:
        v, vector = self._v, self._v.gep(self._vectors, [item])
        return v.load(v.gep(v.bitcast(vector, vector.type.pointee.element.as_pointer()), [lane]))


class Scratch:
    """Allocates tables from the scratch operand, as a list's length is known only at run time."""

    def __init__(
        self, v: VectorBuilder, data: Value, table_bytes: Index, list_lengths: Sequence[Index]
    ) -> None:
        self._v = v
        self.list_lengths = list_lengths
        padding = v.and_(v.neg(v.ptrtoint(data, INT64)), INT64(SCRATCH_ITEM_BYTES - 1))
        self._start: Any = v.offset(data, padding)
        self._table_bytes = table_bytes
        self._indices: dict[Scalar, int] = {}

    def get_table(self, node: Scalar) -> Table:
        v, index = self._v, self._indices.setdefault(node, len(self._indices))
        address = v.offset(self._start, index, self._table_bytes)
        return Table(v, v.bitcast(address, v.get_vector_type(node.is_float64).as_pointer()))
