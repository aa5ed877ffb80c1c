"""Every use of torch's private API. tests/backends/torch/test_internals.py pins its behaviour."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from ioukit._utils.typing import Array


def is_eager(tensors: Sequence[Tensor]) -> bool:
    """Whether the tensors are plain memory, and no tracer or transform observes operations."""
    if (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or forward_ad._current_level >= 0
    ):
        return False
    for x in tensors:
        is_plain = type(x) is Tensor or type(x).__torch_dispatch__ is Tensor.__torch_dispatch__
        if not (is_plain and torch._C._has_storage(x)):
            return False
        if x.is_neg() or x._is_zerotensor():  # their values are not the ones in memory
            return False
    return True


def is_plainly_compiled(tensors: Sequence[Tensor]) -> bool:
    """Whether `torch.compile` is tracing plain tensors, with no export or function transform."""
    return (
        torch.compiler.is_dynamo_compiling()
        and not torch.compiler.is_exporting()
        and not torch._C._are_functorch_transforms_active()
        and forward_ad._current_level < 0
        and all([type(x) in (Tensor, torch.nn.Parameter) for x in tensors])  # noqa: C419
    )


to_dlpack: Callable[[Tensor], Any] = torch._C._to_dlpack
"""Returns a DLPack capsule, also for a tensor that requires a gradient."""


def while_loop(
    condition: Callable[..., Tensor],
    body: Callable[..., tuple[Tensor, ...]],
    state: tuple[Tensor, ...],
    constants: tuple[Tensor, ...],
) -> tuple[Tensor, ...]:
    """`torch.while_loop` without Dynamo's slow tracing. The functions take state and constants."""
    return tuple(torch.ops.higher_order.while_loop(condition, body, state, constants))


def assume(condition: bool) -> None:
    """Tell `torch.export` a fact about a size that depends on data."""
    torch._check(condition)


def get_raw_apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """Return `function.apply` without its Python wrapper, which only functorch needs."""
    apply: Callable[..., Tensor] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply


def get_extension_path() -> str:
    """Return the shared library that links torch's native dependencies."""
    return str(torch._C.__file__)


class _DLPackExporter:
    """Skips the checks of `Tensor.__dlpack__`, which refuses tensors that require a gradient."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __dlpack__(self, **_: Any) -> Any:
        return to_dlpack(self.tensor)


def view_as_numpy(x: Tensor) -> Array:
    """A view of an eager CPU tensor. `Tensor.numpy` would make its storage non-resizable."""
    return np.from_dlpack(_DLPackExporter(x))


class FullPrecisionModule(torch.nn.Module):
    """A module whose own float buffers stay float32 under `.half()` and `.bfloat16()`."""

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        originals = dict(self.named_buffers(recurse=False))
        super()._apply(fn, *args, **kwargs)  # type: ignore[no-untyped-call]
        for name, original in originals.items():
            converted = getattr(self, name)
            if converted.is_floating_point() and converted.itemsize < 4:
                setattr(self, name, original.to(converted.device, torch.float32))
        return self
