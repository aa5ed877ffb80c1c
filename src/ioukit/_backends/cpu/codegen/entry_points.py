"""The native functions between Python and the kernels. `runtime.py` documents and loads them.

They use CPython's stable ABI, NumPy's C API, and the structure layouts of NumPy and DLPack.
"""

from typing import Any

from llvmlite import ir

from ioukit._backends.cpu import abi
from ioukit._backends.cpu.abi import ArgumentSlot, PlanSlot, TaskSlot
from ioukit._backends.cpu.codegen.builder import (
    BYTE,
    FLOAT_TYPES,
    INT32,
    INT64,
    POINTER,
    VOID,
    Builder,
    Index,
    Value,
    as_index,
    define_function,
)

_HEADER_SLOTS = object.__basicsize__ // 8
_TYPE_SLOT = _HEADER_SLOTS - 1
_ARRAY_DATA, _ARRAY_NDIM, _ARRAY_SHAPE, _ARRAY_STRIDES, _, _ARRAY_DTYPE = range(
    _HEADER_SLOTS, _HEADER_SLOTS + 6
)
_DTYPE_CODES = _HEADER_SLOTS + 1
"""The slot of a dtype's kind, type and byte order characters."""
_DLPACK_DATA, _DLPACK_DEVICE, _DLPACK_NDIM, _DLPACK_SHAPE, _DLPACK_STRIDES, _DLPACK_OFFSET = range(
    6
)
_DLPACK_CPU = 1
_MIN_ELEMENTS_WITHOUT_GIL = 4096
_NULL = POINTER(None)


class _EntryBuilder(Builder):
    def get_symbol(self, name: str) -> Value:
        return self.module.globals.get(name) or ir.GlobalVariable(self.module, BYTE, name)

    def has_type(self, instance: Value, type_name: str) -> Value:
        actual = self.load_slot(instance, _TYPE_SLOT, POINTER)
        return self.icmp_unsigned("==", actual, self.get_symbol(type_name))

    def load_int32(self, address: Value, slot: int, half: int = 0) -> Value:
        return self.sext(self.load_at(self.offset(address, 8 * slot + 4 * half), INT32), INT64)

    def get_tuple_item(self, items: Value, index: Index) -> Value:
        return self.call_external("PyTuple_GetItem", POINTER, items, index)

    def get_operand(self, frame: Value, index: Value) -> Value:
        return self.offset(
            self.offset(frame, abi.get_operand_slot(0), 8), index, 8 * abi.OPERAND_SLOTS
        )

    def return_none_unless(self, condition: Value, owned: Value | None = None) -> None:
        with self.if_then(self.not_(condition), likely=False):
            if owned is not None:
                self.call_external("Py_DecRef", VOID, owned)
            none = self.get_symbol("None")
            self.call_external("Py_IncRef", VOID, none)
            self.ret(none)

    def return_error_if_null(self, result: Value, owned: Value = _NULL) -> None:
        with self.if_then(self.icmp_unsigned("==", result, _NULL), likely=False):
            self.call_external("Py_DecRef", VOID, owned)
            self.ret(_NULL)

    def create_array(self, dtype: Value, ndim: Value, shape: Value, owned: Value = _NULL) -> Value:
        self.call_external("Py_IncRef", VOID, dtype)
        header = self.get_symbol("PyArray_Type"), dtype, self.trunc(ndim, INT32), shape
        defaults = _NULL, _NULL, INT32(0), _NULL
        array = self.call_external("PyArray_NewFromDescr", POINTER, *header, *defaults)
        self.return_error_if_null(array, owned)
        return array

    def count_frame_slots(self, operand_count: Value, parameters: Value) -> Value:
        operand_slots = self.mul(operand_count, INT64(abi.OPERAND_SLOTS))
        parameter_count = self.call_external("PyTuple_Size", INT64, parameters)
        return self.add(self.add(operand_slots, parameter_count), INT64(abi.get_operand_slot(0)))

    def store_parameters(self, frame: Value, operand_count: Value, parameters: Value) -> None:
        target = self.get_operand(frame, operand_count)
        with self.for_range(self.call_external("PyTuple_Size", INT64, parameters)) as i:
            item = self.get_tuple_item(parameters, i)
            self.store_slot(target, i, self.call_external("PyFloat_AsDouble", FLOAT_TYPES[8], item))


def build_entry_module() -> Any:
    module = ir.Module()
    fastcall = POINTER, [POINTER, POINTER, INT64]
    _emit_pack_frame(_EntryBuilder(define_function(module, "pack_frame", *fastcall)))
    _emit_call_plan(_EntryBuilder(define_function(module, "call_plan", *fastcall)))
    _emit_read_list(_EntryBuilder(define_function(module, "read_list", *fastcall)))
    _emit_run_tasks(Builder(define_function(module, "run_tasks", VOID, [POINTER])))
    return module


def _emit_run_tasks(b: Builder) -> None:
    (tasks,) = b.function.args
    kernel, count, frame_slots = (
        b.load_slot(tasks, x) for x in (TaskSlot.KERNEL, TaskSlot.COUNT, TaskSlot.FRAME_SLOTS)
    )
    counter = b.bitcast(b.offset(tasks, TaskSlot.NEXT, 8), INT64.as_pointer())
    claimed = b.make_variable(b.atomic_rmw("add", counter, INT64(1), "monotonic"))
    with b.while_below(claimed, count) as i:
        frames = b.offset(tasks, TaskSlot.FRAMES, 8)
        b.call_address(kernel, b.offset(frames, b.mul(i, frame_slots), 8))
        b.store(b.atomic_rmw("add", counter, INT64(1), "monotonic"), claimed)
    b.ret_void()


def _emit_read_list(b: _EntryBuilder) -> None:
    def get_item(items: Value, index: Index) -> Value:
        return b.call_external("PyList_GetItem", POINTER, items, as_index(index))

    items = b.load_slot(b.function.args[1], 0, POINTER)
    is_nested, shape = b.has_type(get_item(items, 0), "PyList_Type"), b.allocate(INT64, 2)
    length = b.call_external("PyList_Size", INT64, items)
    first_row = b.select(is_nested, get_item(items, 0), items)
    width = b.call_external("PyList_Size", INT64, first_row)
    b.return_none_unless(b.compare(width, ">", 0))
    b.store_slot(shape, 0, length)
    b.store_slot(shape, 1, width)
    is_float = b.has_type(get_item(first_row, 0), "PyFloat_Type")
    dtype = b.select(is_float, b.get_symbol("float64"), b.get_symbol("int64"))
    array = b.create_array(dtype, b.select(is_nested, INT64(2), INT64(1)), shape)
    data, overflow = b.load_slot(array, _ARRAY_DATA, POINTER), b.allocate(INT32)
    with b.for_range(b.select(is_nested, length, INT64(1))) as i:
        row = b.select(is_nested, get_item(items, i), items)
        b.return_none_unless(b.has_type(row, "PyList_Type"), array)
        row_width = b.call_external("PyList_Size", INT64, row)
        b.return_none_unless(b.compare(row_width, "==", width), array)
        with b.for_range(width) as j:
            item, slot = get_item(row, j), b.add(b.mul(i, width), j)
            with b.if_else(b.has_type(item, "PyFloat_Type")) as (if_float, otherwise):
                with if_float:
                    b.return_none_unless(is_float, array)
                    value = b.call_external("PyFloat_AsDouble", FLOAT_TYPES[8], item)
                    b.store_slot(data, slot, value)
                with otherwise:
                    b.return_none_unless(b.has_type(item, "PyLong_Type"), array)
                    value = b.call_external("PyLong_AsLongLongAndOverflow", INT64, item, overflow)
                    b.return_none_unless(b.icmp_signed("==", b.load(overflow), INT32(0)), array)
                    bits = b.bitcast(b.sitofp(value, FLOAT_TYPES[8]), INT64)
                    b.store_slot(data, slot, b.select(is_float, bits, value))
    b.ret(array)


def _emit_pack_frame(b: _EntryBuilder) -> None:
    arrays, parameters = (b.load_slot(b.function.args[1], i, POINTER) for i in range(2))
    count = b.call_external("PyTuple_Size", INT64, arrays)
    byte_count = b.mul(b.count_frame_slots(count, parameters), INT64(8))
    result = b.call_external("PyBytes_FromStringAndSize", POINTER, _NULL, byte_count)
    b.return_error_if_null(result)
    frame = b.call_external("PyBytes_AsString", POINTER, result)
    for axis in range(abi.FIELDS):
        b.store_slot(frame, axis, 1)
    with b.for_range(count) as i:
        array, operand = b.get_tuple_item(arrays, i), b.get_operand(frame, i)
        shape, strides = (b.load_slot(array, x, POINTER) for x in (_ARRAY_SHAPE, _ARRAY_STRIDES))
        b.store_slot(operand, abi.OPERAND_DATA, b.load_slot(array, _ARRAY_DATA))
        b.store_slot(operand, abi.OPERAND_FIELD_COUNT, b.load_slot(shape, abi.FIELDS))
        for axis in range(4):
            length = b.load_slot(shape, axis)
            is_broadcast = b.compare(length, "==", 1)
            stride = b.select(is_broadcast, INT64(0), b.load_slot(strides, axis))
            b.store_slot(operand, abi.OPERAND_STRIDES + axis, stride)
            if axis != abi.FIELDS:
                b.store_slot(frame, axis, b.select(is_broadcast, b.load_slot(frame, axis), length))
    b.store_parameters(frame, count, parameters)
    b.ret(result)


def _emit_call_plan(b: _EntryBuilder) -> None:
    plan_bytes, arguments, argument_count = b.function.args
    plan = b.call_external("PyBytes_AsString", POINTER, plan_bytes)
    input_count = b.load_slot(plan, PlanSlot.INPUT_COUNT)
    output_count = b.load_slot(plan, PlanSlot.OUTPUT_COUNT)
    b.return_none_unless(b.compare(argument_count, "==", b.add(input_count, INT64(1))))
    parameters, operand_count = b.load_slot(arguments, 0, POINTER), b.add(input_count, output_count)
    frame = b.alloca(INT64, b.count_frame_slots(operand_count, parameters))
    b.store_parameters(frame, operand_count, parameters)
    lengths = b.allocate(INT64, 4)  # -1 until an input sets it

    def prepare_operand(index: Value) -> tuple[Value, Value]:
        """Return an argument's block in the plan, and its operand with all strides 0."""
        spec = b.offset(b.offset(plan, PlanSlot.ARGUMENTS, 8), index, 8 * abi.ARGUMENT_SLOTS)
        operand = b.get_operand(frame, index)
        for slot in range(abi.OPERAND_SLOTS):
            b.store_slot(operand, slot, 0)
        b.store_slot(lengths, abi.FIELDS, b.load_slot(spec, ArgumentSlot.FIELD_COUNT))
        return spec, operand

    for axis in range(abi.FIELDS):
        b.store_slot(lengths, axis, -1)
    with b.for_range(input_count) as i:
        argument = b.load_slot(arguments, b.add(i, INT64(1)), POINTER)
        _bind_input(b, argument, *prepare_operand(i), lengths)
    element_count = FLOAT_TYPES[8](1)  # an integer product could overflow
    for axis in range(abi.FIELDS):
        length = b.load_slot(lengths, axis)
        length = b.select(b.compare(length, "<", 0), INT64(1), length)
        b.store_slot(frame, axis, length)
        length = b.add(length, INT64(abi.ROW_OVERHEAD * (axis == abi.COLUMNS)))
        element_count = b.fmul(element_count, b.sitofp(length, FLOAT_TYPES[8]))
    limit = b.sitofp(b.load_slot(plan, PlanSlot.MAX_ELEMENTS), FLOAT_TYPES[8])
    b.return_none_unless(b.fcmp_ordered("<=", element_count, limit))

    is_single, result = b.compare(output_count, "==", 1), b.make_variable(_NULL)
    with b.if_then(b.not_(is_single)):
        b.store(b.call_external("PyTuple_New", POINTER, output_count), result)
        b.return_error_if_null(b.load(result))
    with b.for_range(output_count) as i:
        array = _allocate_output(
            b, *prepare_operand(b.add(input_count, i)), lengths, b.load(result)
        )
        with b.if_else(is_single) as (if_single, otherwise):
            with if_single:
                b.store(array, result)
            with otherwise:
                b.call_external("PyTuple_SetItem", INT32, b.load(result), i, array)

    kernel, frame = b.load_slot(plan, PlanSlot.KERNEL), b.bitcast(frame, POINTER)
    is_short = b.fcmp_ordered("<", element_count, FLOAT_TYPES[8](_MIN_ELEMENTS_WITHOUT_GIL))
    with b.if_else(is_short) as (if_short, otherwise):
        with if_short:
            b.call_address(kernel, frame)
        with otherwise:
            thread_state = b.call_external("PyEval_SaveThread", POINTER)
            b.call_address(kernel, frame)
            b.call_external("PyEval_RestoreThread", VOID, thread_state)
    b.ret(b.load(result))


def _bind_input(
    b: _EntryBuilder, argument: Value, spec: Value, operand: Value, lengths: Value
) -> None:
    """Fill an operand from an array or a DLPack capsule, or return None if it does not match."""
    with b.if_else(b.has_type(argument, "PyArray_Type"), likely=True) as (if_array, otherwise):
        with if_array:
            dtypes = [
                b.load_slot(*x, POINTER)
                for x in [(argument, _ARRAY_DTYPE), (spec, ArgumentSlot.DTYPE)]
            ]
            actual, expected = (b.load_slot(x, _DTYPE_CODES, ir.IntType(24)) for x in dtypes)
            b.return_none_unless(b.icmp_unsigned("==", actual, expected))
            b.store_slot(operand, abi.OPERAND_DATA, b.load_slot(argument, _ARRAY_DATA))
            shape, strides = (
                b.load_slot(argument, x, POINTER) for x in (_ARRAY_SHAPE, _ARRAY_STRIDES)
            )
            ndim = b.load_int32(argument, _ARRAY_NDIM)
            _bind_axes(b, spec, operand, lengths, ndim, shape, strides, INT64(1))
        with otherwise:
            name = b.get_symbol("dlpack_capsule_name")
            is_tensor = b.call_external("PyCapsule_IsValid", INT32, argument, name)
            b.return_none_unless(b.icmp_signed("!=", is_tensor, INT32(0)))
            tensor = b.call_external("PyCapsule_GetPointer", POINTER, argument, name)
            dtype = b.load_int32(tensor, _DLPACK_NDIM, half=1)
            shape, strides = (
                b.load_slot(tensor, x, POINTER) for x in (_DLPACK_SHAPE, _DLPACK_STRIDES)
            )
            ndim = b.load_int32(tensor, _DLPACK_NDIM)
            b.return_none_unless(b.compare(b.load_int32(tensor, _DLPACK_DEVICE), "==", _DLPACK_CPU))
            b.return_none_unless(
                b.compare(dtype, "==", b.load_slot(spec, ArgumentSlot.DLPACK_DTYPE))
            )
            b.return_none_unless(
                b.or_(b.icmp_unsigned("!=", strides, _NULL), b.compare(ndim, "==", 0))
            )
            data = b.add(b.load_slot(tensor, _DLPACK_DATA), b.load_slot(tensor, _DLPACK_OFFSET))
            b.store_slot(operand, abi.OPERAND_DATA, data)
            itemsize = b.load_slot(spec, ArgumentSlot.ITEMSIZE)
            _bind_axes(b, spec, operand, lengths, ndim, shape, strides, itemsize)


def _bind_axes(
    b: _EntryBuilder,
    spec: Value,
    operand: Value,
    lengths: Value,
    ndim: Value,
    shape: Value,
    strides: Value,
    stride_unit: Value,
) -> None:
    b.return_none_unless(b.compare(ndim, "==", b.load_slot(spec, ArgumentSlot.NDIM)))
    with b.for_range(ndim) as i:
        axis, length = _get_axis(b, spec, i), b.load_slot(shape, i)
        expected = b.load_slot(lengths, axis)
        b.return_none_unless(b.or_(b.compare(expected, "<", 0), b.compare(expected, "==", length)))
        b.store_slot(lengths, axis, length)
        _store_stride(b, operand, axis, b.mul(b.load_slot(strides, i), stride_unit))


def _get_axis(b: Builder, spec: Value, index: Value) -> Value:
    return b.load_slot(spec, b.add(index, INT64(int(ArgumentSlot.AXES))))


def _store_stride(b: Builder, operand: Value, axis: Value, stride: Value) -> None:
    b.store_slot(operand, b.add(axis, INT64(abi.OPERAND_STRIDES)), stride)


def _allocate_output(
    b: _EntryBuilder, spec: Value, operand: Value, lengths: Value, owned: Value
) -> Value:
    """Return a new array, bound to the operand. A 0-d array starts at 0, for sums."""
    ndim, shape = b.load_slot(spec, ArgumentSlot.NDIM), b.allocate(INT64, 4)
    with b.for_range(ndim) as i:
        b.store_slot(shape, i, b.load_slot(lengths, _get_axis(b, spec, i)))
    array = b.create_array(b.load_slot(spec, ArgumentSlot.DTYPE, POINTER), ndim, shape, owned)
    data, strides = (b.load_slot(array, x, POINTER) for x in (_ARRAY_DATA, _ARRAY_STRIDES))
    b.store_slot(operand, abi.OPERAND_DATA, data)
    with b.for_range(ndim) as i:
        _store_stride(b, operand, _get_axis(b, spec, i), b.load_slot(strides, i))
    with (
        b.if_then(b.compare(ndim, "==", 0)),
        b.for_range(b.load_slot(spec, ArgumentSlot.ITEMSIZE)) as i,
    ):
        b.store(BYTE(0), b.offset(data, i))
    return array
