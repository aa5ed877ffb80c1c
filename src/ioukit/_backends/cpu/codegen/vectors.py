"""SIMD arithmetic, and conversion between records in memory and one vector for each field."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir

from ioukit._backends.cpu.abi import MAX_UNROLLED_FIELDS
from ioukit._backends.cpu.codegen.buffers import BufferAllocator
from ioukit._backends.cpu.codegen.builder import (
    FLOAT_TYPES,
    INT32,
    INT64,
    VOID,
    Builder,
    Index,
    Value,
)

type Vector = Any
"""An LLVM vector value."""


class VectorBuilder(Builder):
    """Emits code for `lanes` elements at once.

    It sets no fast-math flag: formulas rely on NaN, and on the order of roundings.
    """

    def __init__(self, block: Any, itemsize: int, lanes: int) -> None:
        super().__init__(block)
        self.buffers = BufferAllocator(self)
        self.lanes = lanes
        self.itemsize = itemsize
        self.field_locations: dict[Vector, tuple[Value, int]] = {}
        """The buffer and the index of each result of `load_fields`."""
        self.scalar_type = FLOAT_TYPES[itemsize]

    def get_vector_type(self, is_float64: bool = False) -> Any:
        return ir.VectorType(FLOAT_TYPES[8] if is_float64 else self.scalar_type, self.lanes)

    def make_constant(self, value: float, is_float64: bool = False) -> Vector:
        return self.get_vector_type(is_float64)([value] * self.lanes)

    def splat(self, scalar: Value) -> Vector:
        single = self.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, INT32(0))
        return self.shuffle(single, [0] * self.lanes)

    def shuffle(self, vector: Vector, indices: Sequence[int], second: Vector = None) -> Vector:
        """Select elements of the concatenation of `vector` and `second`."""
        mask = ir.VectorType(INT32, len(indices))([INT32(i) for i in indices])
        return self.shuffle_vector(vector, vector if second is None else second, mask)

    def concatenate(self, vectors: Sequence[Vector]) -> Vector:
        length = len(vectors) * vectors[0].type.count
        while len(vectors) > 1:
            indices = range(2 * vectors[0].type.count)
            pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
            vectors = [self.shuffle(x, indices, y) for x, y in pairs]
        return self.shuffle(vectors[0], range(length))

    def split_halves(self, vector: Vector) -> tuple[Vector, Vector]:
        half = vector.type.count // 2
        return self.shuffle(vector, range(half)), self.shuffle(vector, range(half, 2 * half))

    def pack_bits(self, mask: Vector) -> Value:
        """Return an integer with one bit for each lane."""
        return self.bitcast(mask, ir.IntType(self.lanes))

    def any_lane(self, mask: Vector) -> Value:
        bits = self.pack_bits(mask)
        return self.icmp_unsigned("!=", bits, bits.type(0))

    def all_lanes(self, mask: Vector) -> Value:
        return self.not_(self.any_lane(self.not_(mask)))

    def mask_first_lanes(self, count: Index) -> Vector:
        lane_indices = ir.VectorType(INT32, self.lanes)(list(range(self.lanes)))
        return self.icmp_signed("<", lane_indices, self.splat(self.trunc(count, INT32)))

    def call_intrinsic(self, name: str, x: Vector) -> Vector:
        return self.call_external(f"llvm.{name}.{_get_suffix(x)}", x.type, x)

    def store_first_lanes(self, address: Value, vector: Vector, count: Index) -> None:
        pointer = self.bitcast(address, vector.type.as_pointer())
        if self.lanes * self.itemsize == 64:
            name = f"llvm.masked.store.{_get_suffix(vector)}.p0"
            self.call_external(name, VOID, vector, pointer, INT32(1), self.mask_first_lanes(count))
            return
        # AVX2's masked store is microcoded on AMD processors.
        items = self.bitcast(self.make_variable(vector), vector.type.element.as_pointer())
        targets = self.bitcast(address, items.type)
        with self.for_range(count) as i:
            self.store(self.load(self.gep(items, [i])), self.gep(targets, [i]), align=1)

    def extract_mantissa(self, x: Vector) -> Vector:
        """Return m in [1, 2), for a positive normal x = m 2^e."""
        finfo, bits = self._view_bits(x)
        fraction = self.and_(bits, bits.type([(1 << finfo.nmant) - 1] * self.lanes))
        one = bits.type([(finfo.maxexp - 1) << finfo.nmant] * self.lanes)
        return self.bitcast(self.or_(fraction, one), x.type)

    def extract_exponent(self, x: Vector) -> Vector:
        """Return e, for a positive normal x = m 2^e."""
        finfo, bits = self._view_bits(x)
        biased = self.lshr(bits, bits.type([finfo.nmant] * self.lanes))
        if finfo.bits > 32:  # only AVX-512 converts 64-bit integers in one instruction
            biased = self.trunc(biased, ir.VectorType(INT32, self.lanes))
        return self.fsub(self.sitofp(biased, x.type), x.type([finfo.maxexp - 1] * self.lanes))

    def make_power_of_two(self, n: Vector) -> Vector:
        """Return 2^n, for an integral n in the range of normal exponents."""
        # Adding 2^nmant leaves the biased exponent in the low bits, with no conversion to integer.
        finfo, _ = self._view_bits(n)
        shift = n.type([2.0**finfo.nmant + finfo.maxexp - 1] * self.lanes)
        _, bits = self._view_bits(self.fadd(n, shift))
        return self.bitcast(self.shl(bits, bits.type([finfo.nmant] * self.lanes)), n.type)

    def _view_bits(self, x: Vector) -> tuple[Any, Vector]:
        finfo = np.finfo(np.float64 if x.type.element == FLOAT_TYPES[8] else np.float32)
        return finfo, self.bitcast(x, ir.VectorType(ir.IntType(finfo.bits), self.lanes))

    def deinterleave(self, records: Vector) -> list[Vector]:
        field_count = records.type.count // self.lanes
        starts = range(field_count)
        return [self.shuffle(records, range(i, records.type.count, field_count)) for i in starts]

    def load_records(self, address: Value, field_count: int) -> list[Vector]:
        """Load `lanes` contiguous records as one vector for each field."""
        if field_count > MAX_UNROLLED_FIELDS:
            return self.gather_records(self._get_rows(address, field_count), field_count)
        if not self._has_lane_transpose(field_count):
            records_type = ir.VectorType(self.scalar_type, self.lanes * field_count)
            return self.deinterleave(self.load_at(address, records_type))
        record_type = ir.VectorType(self.scalar_type, 4)
        addresses = [self.offset(address, i, 16) for i in range(self.lanes)]
        return self.split_records([self.load_at(x, record_type) for x in addresses])

    def split_records(self, records: Sequence[Vector]) -> list[Vector]:
        """Convert one record for each lane to one vector for each field."""
        if not self._has_lane_transpose(records[0].type.count):
            return self.deinterleave(self.concatenate(records))
        return self._transpose([self.concatenate(records[i::4]) for i in range(4)])

    def gather_records(self, addresses: Sequence[Value], field_count: int) -> list[Vector]:
        """Load one record for each lane, as one vector for each field."""
        if field_count <= MAX_UNROLLED_FIELDS:
            record_type = ir.VectorType(self.scalar_type, field_count)
            return self.split_records([self.load_at(x, record_type) for x in addresses])
        buffer = self.allocate_vectors(field_count)
        with self._for_field_blocks(field_count) as start:
            sources = [self.offset(x, start, self.itemsize) for x in addresses]
            self._transpose_block(sources, self._get_rows(self.gep(buffer, [start]), self.lanes))
        return self.load_fields(buffer, field_count)

    def allocate_vectors(self, count: int, is_float64: bool = False) -> Value:
        vector_type = self.get_vector_type(is_float64)
        memory = self.buffers.allocate(vector_type.element, count * self.lanes)
        return self.bitcast(memory, vector_type.as_pointer())

    def load_fields(self, buffer: Value, count: int) -> list[Vector]:
        """Load each vector of a buffer that does not change while they are in use."""
        fields = [self.load(self.gep(buffer, [INT64(i)])) for i in range(count)]
        self.field_locations |= {x: (buffer, i) for i, x in enumerate(fields)}
        return fields

    def _store_wide_records(self, address: Value, fields: Sequence[Vector]) -> None:
        buffer = self.allocate_vectors(len(fields))
        for i, field in enumerate(fields):
            self.store(field, self.gep(buffer, [INT64(i)]))
        with self._for_field_blocks(len(fields)) as start:
            targets = self._get_rows(self.offset(address, start, self.itemsize), len(fields))
            self._transpose_block(self._get_rows(self.gep(buffer, [start]), self.lanes), targets)

    @contextmanager
    def _for_field_blocks(self, field_count: int) -> Iterator[Value]:
        """Yield the start of each block of `lanes` fields. The last overlaps its predecessor."""
        with self.for_range(field_count, step=self.lanes) as start:
            yield self.minimum(start, field_count - self.lanes)

    def _get_rows(self, address: Value, row_length: int) -> list[Value]:
        return [self.offset(address, i * row_length * self.itemsize) for i in range(self.lanes)]

    def _transpose_block(self, sources: Sequence[Value], targets: Sequence[Value]) -> None:
        rows = self.concatenate([self.load_at(x, self.get_vector_type()) for x in sources])
        for target, column in zip(targets, self.deinterleave(rows), strict=True):
            self.store_at(target, column)

    def store_records(self, address: Value, fields: Sequence[Vector]) -> None:
        if len(fields) > MAX_UNROLLED_FIELDS:
            self._store_wide_records(address, fields)
            return
        if not self._has_lane_transpose(len(fields)):
            starts = range(0, len(fields) * self.lanes, self.lanes)
            indices = [start + lane for lane in range(self.lanes) for start in starts]
            self.store_at(address, self.shuffle(self.concatenate(fields), indices))
            return
        for i, record in enumerate(self.join_fields(fields)):
            self.store_at(self.offset(address, i, 16), record)

    def join_fields(self, fields: Sequence[Vector]) -> list[Vector]:
        """Convert one vector for each field to one record for each lane."""
        lanes = range(self.lanes)
        if not self._has_lane_transpose(len(fields)):
            items = self.concatenate(fields)
            return [self.shuffle(items, range(i, items.type.count, self.lanes)) for i in lanes]
        rows = self._transpose(fields)
        return [self.shuffle(rows[i % 4], range(i - i % 4, i - i % 4 + 4)) for i in lanes]

    def _has_lane_transpose(self, field_count: int) -> bool:
        """Without AVX-512, shuffles across 128-bit lanes are slow."""
        return field_count == self.itemsize == 4 and self.lanes <= 8

    def _transpose(self, rows: Sequence[Vector]) -> list[Vector]:
        """Transpose the 4 x 4 block in each 128-bit lane, in eight shuffles."""

        def interleave(x: Vector, y: Vector, pattern: Sequence[int]) -> Vector:
            offsets = [i if i < 4 else i - 4 + self.lanes for i in pattern]
            return self.shuffle(x, [i + j for i in range(0, self.lanes, 4) for j in offsets], y)

        return [
            interleave(interleave(*rows[:2], items), interleave(*rows[2:], items), pairs)  # type: ignore[call-arg]
            for items in ((0, 4, 1, 5), (2, 6, 3, 7))
            for pairs in ((0, 1, 4, 5), (2, 3, 6, 7))
        ]


def _get_suffix(vector: Vector) -> str:
    """Return a vector's type as the names of LLVM intrinsics encode it."""
    return f"v{vector.type.count}{vector.type.element.intrinsic_name}"
