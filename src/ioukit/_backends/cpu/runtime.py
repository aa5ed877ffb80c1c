"""Load kernels and the native entry points, and expose them as Python callables."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ioukit._backends.cpu import loader
from ioukit._backends.cpu.abi import KernelSpec
from ioukit._graph.program import Program, cache_per_program
from ioukit._utils.typing import Array

_PYTHON_SYMBOLS = (
    "Py_DecRef Py_IncRef PyBytes_AsString PyBytes_FromStringAndSize PyCapsule_GetPointer "
    "PyCapsule_IsValid PyEval_RestoreThread PyEval_SaveThread PyFloat_AsDouble PyList_GetItem "
    "PyList_Size PyLong_AsLongLongAndOverflow PyTuple_GetItem PyTuple_New "
    "PyTuple_SetItem PyTuple_Size"
)
_NEW_FROM_DESCR_INDEX = 94
"""In NumPy's C API table."""
_METH_FASTCALL = 0x80
_DLPACK_CAPSULE_NAME = ctypes.create_string_buffer(b"dltensor")
_NativeFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
"""A call releases the GIL."""


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class Kernel(NamedTuple):
    address: int
    call: Callable[[bytes], None]
    """Runs the kernel on a frame. It checks nothing."""


class Runtime(NamedTuple):
    pack_frame: Callable[[tuple[Array, ...], tuple[float, ...]], bytes]
    """Returns the frame for 4-D arrays that broadcast together. It does not keep them alive."""
    bind_plan: Callable[[bytes], Callable[..., Any]]
    """Returns the function `(parameters, *inputs) -> outputs or None` of an encoded call plan."""
    read_list: Callable[[list[Any]], Array | None]
    """`np.asarray` for a non-empty list of numbers, or of lists of them. It may return None."""
    run_tasks: Any
    """A ctypes function that runs tasks from a task list until all are claimed."""


@cache_per_program
def get_kernel(program: Program, spec: KernelSpec) -> Kernel:
    def build_module() -> object:
        from ioukit._backends.cpu.codegen.kernel import build_kernel_module

        return build_kernel_module(program, spec, loader.get_host_target().vector_bytes)

    (address,) = loader.load_library(
        f"{spec}\n{program.format_listing()}", build_module, ["kernel"]
    )
    return Kernel(address, _NativeFunction(address))


def _get_python_function(name: str, *types: Any) -> Any:
    return ctypes.PYFUNCTYPE(*types)((name, ctypes.pythonapi))


def _get_imports() -> dict[str, int]:
    pointer, python_object = ctypes.c_void_p, ctypes.py_object
    get_pointer = _get_python_function("PyCapsule_GetPointer", pointer, python_object, pointer)
    table = get_pointer(np._core._multiarray_umath._ARRAY_API, None)  # type: ignore[attr-defined]
    functions = {
        x: ctypes.cast(ctypes.pythonapi[x], pointer).value for x in _PYTHON_SYMBOLS.split()
    }
    return functions | {  # type: ignore[return-value]
        "PyArray_NewFromDescr": ctypes.cast(table, ctypes.POINTER(pointer))[_NEW_FROM_DESCR_INDEX],
        "PyArray_Type": id(np.ndarray),
        "PyFloat_Type": id(float),
        "PyList_Type": id(list),
        "PyLong_Type": id(int),
        "float64": id(np.dtype(np.float64)),
        "int64": id(np.dtype(np.int64)),
        "None": id(None),
        "dlpack_capsule_name": ctypes.addressof(_DLPACK_CAPSULE_NAME),
    }


def _build_entry_module() -> object:
    from ioukit._backends.cpu.codegen.entry_points import build_entry_module

    return build_entry_module()


@cache
def get_runtime() -> Runtime:
    pack_frame, call_plan, read_list, run_tasks = loader.load_library(
        f"entry points, for object headers of {object.__basicsize__} bytes",
        _build_entry_module,
        ["pack_frame", "call_plan", "read_list", "run_tasks"],
        _get_imports(),
    )
    pointer, python_object = ctypes.c_void_p, ctypes.py_object
    new_function = _get_python_function(
        "PyCFunction_NewEx", python_object, pointer, python_object, pointer
    )

    def define_method(address: int) -> Callable[[object], Any]:
        definition = _MethodDefinition(b"native_entry", address, _METH_FASTCALL, None)
        # Functions point to their definition until the interpreter exits, so it is never freed.
        _get_python_function("Py_IncRef", None, python_object)(definition)
        return lambda owner: new_function(ctypes.addressof(definition), owner, None)

    return Runtime(
        define_method(pack_frame)(None),
        define_method(call_plan),
        define_method(read_list)(None),
        _NativeFunction(run_tasks),
    )
