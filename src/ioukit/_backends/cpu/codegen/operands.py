"""Access to a kernel's arrays, whatever their strides.

The vector loops see only contiguous, whole vectors. Any other block of records passes through a
buffer, so the strides are tested once for each block.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from ioukit._backends.cpu import abi
from ioukit._backends.cpu.codegen.builder import FLOAT_TYPES, INT32, INT64, POINTER, Index, Value
from ioukit._backends.cpu.codegen.tables import Table
from ioukit._backends.cpu.codegen.vectors import Vector, VectorBuilder

BLOCK_SIZE = 256
"""The most records in a block. The buffers of all operands fit in the L1 cache."""


class Operand:
    """An array of shape (batch, rows, columns, fields) in a frame.

    For a list, the last axis holds its records end to end.
    """

    def __init__(self, v: VectorBuilder, frame: Value, index: int, field_count: int) -> None:
        start = abi.get_operand_slot(index)
        self._v = v
        self.field_count = field_count
        self.data = v.load_slot(frame, start + abi.OPERAND_DATA, POINTER)
        self.strides = [v.load_slot(frame, start + abi.OPERAND_STRIDES + i) for i in range(4)]
        self.list_length = v.udiv(
            v.load_slot(frame, start + abi.OPERAND_FIELD_COUNT), INT64(field_count)
        )
        self.record_type = ir.VectorType(v.scalar_type, field_count)
        self.record_bytes = field_count * v.itemsize
        self._has_dense_fields = (
            v.compare(self.strides[abi.FIELDS], "==", v.itemsize)
            if field_count > 1
            else ir.IntType(1)(1)
        )

    def get_address(self, indices: Sequence[Index]) -> Value:
        address = self.data
        for index, stride in zip(indices, self.strides, strict=False):
            address = self._v.offset(address, index, stride)
        return address

    def allocate_records(self, count: int) -> Value:
        buffer = self._v.buffers.allocate(self._v.scalar_type, count * self.field_count)
        return self._v.bitcast(buffer, POINTER)

    def load_record(self, address: Value) -> Vector:
        v, record = self._v, self.record_type(None)
        if self.field_count > abi.MAX_UNROLLED_FIELDS:
            buffer = self.allocate_records(1)
            with v.for_range(self.field_count) as i:
                field = v.load_at(v.offset(address, i, self.strides[abi.FIELDS]), v.scalar_type)
                v.store_at(v.offset(buffer, i, v.itemsize), field)
            return v.load_at(buffer, self.record_type)
        for i in range(self.field_count):
            field = v.load_at(v.offset(address, i, self.strides[abi.FIELDS]), v.scalar_type)
            record = v.insert_element(record, field, INT32(i))
        return record

    def stage_input(
        self, address: Value, count: Index, axis: int, readable_count: Index
    ) -> tuple[Value, Value]:
        """Return the address and stride of `count` records along an axis, ready for vector loads.

        The rest of the last vector holds other records, so that those lanes pass the same guards:
        the next ones if they are among the `readable_count` at `address`, or else the last one.
        """
        v, stride = self._v, self.strides[axis]
        is_dense = v.and_(self._has_dense_fields, v.compare(stride, "==", self.record_bytes))
        padded = v.and_(v.add(count, INT64(v.lanes - 1)), INT64(-v.lanes))
        is_direct = v.and_(is_dense, v.compare(padded, "<=", readable_count))
        is_broadcast, buffer = v.compare(stride, "==", 0), self.allocate_records(BLOCK_SIZE)
        with v.if_then(v.not_(is_direct)):
            padded, last = v.select(is_broadcast, INT64(v.lanes), padded), v.sub(count, INT64(1))
            loads = [lambda source: v.load_at(source, self.record_type), self.load_record]
            with v.if_else(self._has_dense_fields) as branches:
                for branch, load in zip(branches, loads, strict=True):
                    with branch, v.for_range(padded) as i:
                        record = load(v.offset(address, v.minimum(i, last), stride))
                        v.store_at(v.offset(buffer, i, self.record_bytes), record)
        stride = v.select(is_broadcast, INT64(0), INT64(self.record_bytes))
        return v.select(is_direct, address, buffer), stride

    @contextmanager
    def stage_output(self, address: Value, count: Index, is_summed: bool) -> Iterator[Value]:
        """Yield the address for vector stores of `count` records along the columns.

        The output must be contiguous, except that a summed one is float64 and may broadcast.
        """
        v, buffer = self._v, self.allocate_records(BLOCK_SIZE if is_summed else self._v.lanes)
        if is_summed:
            yield buffer
            self._accumulate(address, buffer, count)
            return
        is_partial = v.compare(count, "<", v.lanes)
        yield v.select(is_partial, buffer, address)
        with v.if_then(is_partial), v.for_range(count) as i:
            record = v.load_at(v.offset(buffer, i, self.record_bytes), self.record_type)
            v.store_at(v.offset(address, i, self.record_bytes), record)

    def _accumulate(self, address: Value, buffer: Value, count: Index) -> None:
        v, stride = self._v, self.strides[abi.COLUMNS]

        def add_to(target: Value, values: Vector) -> None:
            v.store_at(target, v.fadd(v.load_at(target, values.type), values))

        def load_float64(index: Index, record_count: int) -> Vector:
            length = record_count * self.field_count
            source = v.offset(buffer, index, self.record_bytes)
            values = v.load_at(source, ir.VectorType(v.scalar_type, length))
            return v.fpext(values, ir.VectorType(FLOAT_TYPES[8], length))

        if self.field_count > abi.MAX_UNROLLED_FIELDS:
            with v.for_range(count) as i, v.for_range(self.field_count) as j:
                source = v.offset(v.offset(buffer, i, self.record_bytes), j, v.itemsize)
                value = v.fpext(v.load_at(source, v.scalar_type), FLOAT_TYPES[8])
                add_to(v.offset(v.offset(address, i, stride), j, 8), value)
            return
        vector_stop = v.and_(count, INT64(-v.lanes))
        with v.if_else(v.compare(stride, "==", 0)) as (if_reduced, otherwise):
            with if_reduced:
                zeros = ir.VectorType(FLOAT_TYPES[8], v.lanes * self.field_count)(None)
                variable = v.make_variable(zeros)
                with v.for_range(vector_stop, step=v.lanes) as i:
                    add_to(variable, load_float64(i, v.lanes))
                sums = v.load(variable)
                while sums.type.count > self.field_count:
                    sums = v.fadd(*v.split_halves(sums))
                add_to(address, sums)
            with otherwise, v.for_range(vector_stop, step=v.lanes) as i:
                add_to(v.offset(address, i, stride), load_float64(i, v.lanes))
        with v.for_range(count, vector_stop) as i:
            add_to(v.offset(address, i, stride), load_float64(i, 1))

    def gather_records(self, addresses: Sequence[Value]) -> list[Vector]:
        """Load one record for each lane. Its fields must be contiguous."""
        return self._v.gather_records(addresses, self.field_count)

    def gather_lists(self, addresses: Sequence[Value], tables: Sequence[Table]) -> None:
        """Copy one list for each lane into a table for each field."""
        v = self._v
        with v.for_range(self.list_length) as item:
            for field, table in enumerate(tables):
                vector = v.get_vector_type()(None)
                for lane, address in enumerate(addresses):
                    value = v.load_at(self._get_list_field(address, item, field), v.scalar_type)
                    vector = v.insert_element(vector, value, INT32(lane))
                table.write(item, vector)

    def read_lists(self, address: Value, count: Index, tables: Sequence[Table]) -> None:
        """Copy up to one vector of lists along the columns into tables."""
        v, stride = self._v, self.strides[abi.COLUMNS]
        with v.if_else(v.compare(stride, "==", 0)) as (if_broadcast, otherwise):
            with if_broadcast, v.for_range(self.list_length) as item:
                for field, table in enumerate(tables):
                    source = self._get_list_field(address, item, field)
                    table.write(item, v.splat(v.load_at(source, v.scalar_type)))
            with otherwise:
                last = v.sub(count, INT64(1))
                addresses = [v.offset(address, v.minimum(i, last), stride) for i in range(v.lanes)]
                self.gather_lists(addresses, tables)

    def write_lists(
        self, address: Value, count: Index, tables: Sequence[Table], is_summed: bool
    ) -> None:
        """Store up to one vector of lists along the columns, or add them to a float64 array."""
        v = self._v
        with v.for_range(count) as lane, v.for_range(self.list_length) as item:
            start = v.offset(address, lane, self.strides[abi.COLUMNS])
            for field, table in enumerate(tables):
                value = table.read_lane(item, lane)
                target = self._get_list_field(start, item, field)
                if is_summed:
                    float64 = FLOAT_TYPES[8]
                    value = v.fadd(v.load_at(target, float64), v.fpext(value, float64))
                v.store_at(target, value)

    def _get_list_field(self, address: Value, item: Index, field: int) -> Any:
        v = self._v
        index = v.add(v.mul(item, INT64(self.field_count)), INT64(field))
        return v.offset(address, index, self.strides[abi.FIELDS])
