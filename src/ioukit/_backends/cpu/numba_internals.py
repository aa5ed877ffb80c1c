"""Numba for the plain loops around kernels. Every use of Numba's private API is in this file."""

import pickle
import sys
from collections.abc import Callable
from typing import Any, cast

import numba
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.registry import CPUDispatcher
from numba.core.runtime import rtsys
from numba.cpython.unsafe.numbers import trailing_zeros

from ioukit._backends.cpu import cache, loader

__all__ = ["jit", "jit_inline", "trailing_zeros"]


def jit[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile on first use. The code releases the GIL, and is cached on disk."""
    dispatcher = _make_dispatcher(function, nogil=True)
    dispatcher._cache = _ChecksummedCache(function)
    return cast(Function, dispatcher)


def jit_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """For a function that allocates nothing, and that only compiled loops call.

    It is inlined, without reference counting, which would cost more than its body.
    """
    options = {"_nrt": False, "forceinline": True, "no_cpython_wrapper": True}
    return cast(Function, _make_dispatcher(function, **options))


def _make_dispatcher(function: Callable[..., Any], **options: bool) -> Any:
    # Not `njit`: under NUMBA_DISABLE_JIT, Python would have to call intrinsics.
    defaults = {"nopython": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    return _ForkSafeDispatcher(function, targetoptions=defaults | options)


class _ForkSafeDispatcher(CPUDispatcher):  # type: ignore[misc]
    def compile(self, signature: Any) -> Any:
        with loader.COMPILE_LOCK:
            return super().compile(signature)


class _ChecksummedCache(NullCache):  # type: ignore[misc]
    """Numba's own cache loads corrupt files, and misses an edit to a callee's source file."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def load_overload(self, signature: Any, context: Any) -> Any:
        content = cache.read_entry(self._get_key(signature, context.codegen()))
        if content is None:
            return None
        # Numba would call context.refresh(), which imports SciPy and every lowering table.
        # Compiled code needs only the runtime's symbols, as long as it hashes no string.
        rtsys.initialize(context)
        return CompileResult._rebuild(context, *pickle.loads(content))

    def save_overload(self, signature: Any, result: Any) -> None:
        # Only object mode needs the callees' environments, and loading them imports SciPy.
        *state, _environments = result._reduce()
        cache.write_entry(self._get_key(signature, result.codegen), serialize.dumps((*state, ())))

    def _get_key(self, signature: Any, codegen: Any) -> str:
        module, name = self._function.__module__, self._function.__qualname__
        sources = cache.hash_sources("_backends/cpu", "_utils", *module.split(".")[1:2])
        versions = numba.__version__, sys.version, codegen.magic_tuple()
        return f"{module}.{name}{signature} {sources} {versions}"
