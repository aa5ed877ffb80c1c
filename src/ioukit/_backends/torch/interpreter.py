"""Run a program as ordinary torch operations: on any device, and under any tracer or transform."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ioukit._graph.operations import Op
from ioukit._graph.program import Program


def _propagate_nan(x: Tensor, nan_marker: Tensor, sources: Tensor) -> Tensor:
    # In backward, two huge factors turn every nonzero gradient into inf, and inf - inf is NaN.
    huge = torch.finfo(x.dtype).max
    amplified = sources * huge * huge - sources * huge * huge
    return torch.where(nan_marker == 0, x, nan_marker + amplified)


def _attach_gradient(x: Tensor, derivative: Tensor) -> Tensor:
    # Averaging with the detached derivative is the trapezoid rule: second derivatives are exact.
    return (x - x.detach()) * (0.5 * derivative + 0.5 * derivative.detach())


def _pack_items(*items: Tensor) -> Tensor:
    shape = torch.broadcast_shapes((1, 1), *[x.shape for x in items])
    return torch.cat([x.expand(shape) for x in items], -2)


def _broadcast_inner(*lists: Tensor) -> Tensor:
    batch = torch.broadcast_shapes(*[x.shape[:-2] for x in lists])
    return torch.cat([x.expand(*batch, -1, 1) for x in lists], -2).transpose(-1, -2)


LOWERINGS: dict[Op, Callable[..., Tensor]] = {
    Op.ADD: lambda x, y: x + y,
    Op.SUB: lambda x, y: x - y,
    Op.MUL: lambda x, y: x * y,
    Op.DIV: lambda x, y: x / y,
    Op.NEG: lambda x: -x,
    Op.ABS: torch.abs,
    Op.SQRT: torch.sqrt,
    Op.ROUND: lambda x: x.detach().round(),
    Op.WHERE: torch.where,
    Op.ZERO_IF: lambda mask, x: torch.where(mask, torch.zeros_like(x), x),
    Op.LESS: lambda x, y: x < y,
    Op.LESS_EQUAL: lambda x, y: x <= y,
    Op.EQUAL: lambda x, y: x == y,
    Op.AND: lambda x, y: x & y,
    Op.OR: lambda x, y: x | y,
    Op.NOT: lambda x: ~x,
    Op.MINIMUM: torch.minimum,
    Op.MAXIMUM: torch.maximum,
    Op.NEVER_BELOW: lambda x, bound: torch.maximum(x.detach(), bound) + (x - x.detach()),
    Op.STOP_GRADIENT: lambda x: x.detach(),
    Op.EXPECT_POSITIVE: lambda x: x,
    Op.CUSTOM_GRADIENT: _attach_gradient,
    Op.PROPAGATE_NAN: _propagate_nan,
    Op.EXP: torch.exp,
    Op.EXPM1: torch.expm1,
    Op.LOG: torch.log,
    Op.LOG1P: torch.log1p,
    Op.SMALL_COS: torch.cos,
    Op.SMALL_SIN: torch.sin,
    Op.ATAN2_NONNEGATIVE: torch.atan2,
    Op.PACK: _pack_items,
    Op.ITEM: lambda x, index: x.index_select(-2, index.long()[None]),
    Op.MATERIALIZE: lambda x: x,
    Op.BROADCAST_LIKE: lambda x, like: x * torch.ones_like(like),
    Op.BROADCAST_INNER: _broadcast_inner,
    Op.ROLL_LEFT: lambda x: x.roll(-1, -2),
    Op.ROLL_RIGHT: lambda x: x.roll(1, -2),
    Op.REDUCE_SUM: lambda x: x.sum(-2, True),
    Op.REDUCE_MIN: lambda x: x.amin(-2, True),
    Op.REDUCE_MAX: lambda x: x.amax(-2, True),
    Op.INNER_SUM: lambda x: x.sum(-1, True),
    Op.INNER_MIN: lambda x: x.amin(-1, True),
    Op.INNER_MAX: lambda x: x.amax(-1, True),
}
"""Each operation in torch, whose autograd must agree with `DERIVATIVES`.

In a program with lists, every tensor ends with the outer and the inner axis.
"""


def run(program: Program, operands: Sequence[Tensor], parameters: Sequence[float]) -> list[Tensor]:
    """The program's outputs. Each broadcasts over the operands that it depends on."""
    dtype, device = operands[0].dtype, operands[0].device

    def make_constant(value: float | str, is_float64: bool = False) -> Tensor:
        constant_dtype = torch.float64 if is_float64 else dtype
        number = getattr(torch.finfo(constant_dtype), value) if isinstance(value, str) else value
        return torch.full((), number, dtype=constant_dtype, device=device)

    def apply_op(op: Op, *args: Tensor) -> Any:
        if op in (Op.UPCAST, Op.DOWNCAST):
            return args[0].to(torch.float64 if op == Op.UPCAST else dtype)
        return LOWERINGS[op](*args)

    inputs = [_unpack_fields(x, program.element_ndims[i], program) for i, x in enumerate(operands)]
    outputs = program.replay(
        inputs, [make_constant(x) for x in parameters], make_constant, apply_op
    )
    return [
        _pack_fields(x, program.element_ndims[i], program)
        for i, x in enumerate(outputs, len(operands))
    ]


def _unpack_fields(x: Tensor, element_ndim: int, program: Program) -> Sequence[Tensor]:
    fields = x.unbind(-1) if element_ndim else (x,)
    if not program.has_lists:
        return fields
    return [field[..., None] if element_ndim == 2 else field[..., None, None] for field in fields]


def _pack_fields(fields: Sequence[Tensor], element_ndim: int, program: Program) -> Tensor:
    if program.has_lists:
        fields = [x.squeeze(-1) if element_ndim == 2 else x.squeeze(-1).squeeze(-1) for x in fields]
    return _stack_fields(fields) if element_ndim else fields[0]


def _stack_fields(fields: Sequence[Tensor]) -> Tensor:
    # broadcast_tensors would be shorter, but batched gradients cannot pass through it.
    shape = torch.broadcast_shapes(*[field.shape for field in fields])
    return torch.stack([field.expand(shape) for field in fields], -1)
