"""Run peers written in torch, eagerly and under `torch.compile`."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from ultralytics.utils.metrics import bbox_iou

from benchmarks.runner import Peer

TorchFunction = Callable[..., Tensor]

MAX_GRADIENT_MISMATCH = 1e-3
_GRAIN_SIZE = 32_768
"""The fewest elements for which torch uses another thread."""


def call_forward(function: TorchFunction, *tensors: Tensor) -> Tensor:
    return function(*tensors)


def call_backward(loss: TorchFunction, pred: Tensor, *tensors: Tensor) -> Tensor:
    """Run a loss and its backward pass, and return the gradient with respect to `pred`."""
    loss(pred, *tensors).backward()
    gradient, pred.grad = pred.grad, None
    return gradient


def make_torch_peers(
    name: str,
    function: TorchFunction,
    tensors: Sequence[Tensor],
    run: Callable[..., Tensor] = call_forward,
    *,
    compiled: bool = True,
    dynamic: bool = False,
    **peer_options: Any,
) -> dict[str, Peer]:
    """Peers that call `run(function, *tensors)`, with `function` eager and compiled.

    Args:
        compiled: False where compiling cannot make this the fastest peer.
        dynamic: Share one graph between all lengths of the first axis. That saves compile time,
            but adds overhead to each call, so use it only for large inputs.
    """
    peers = {name: Peer(partial(run, function, *tensors), **peer_options)}
    if compiled:
        if dynamic:
            for tensor in tensors:
                torch._dynamo.mark_dynamic(tensor, 0)
        key = None if dynamic else tuple((x.shape, x.stride(), x.dtype) for x in tensors)
        call = partial(run, _compile_function(function, key), *tensors)
        peers[f"{name} compiled"] = Peer(call, is_compiled=True, **peer_options)
    return peers


@cache
def _compile_function(function: TorchFunction, key: Hashable) -> TorchFunction:
    def call(*tensors: Tensor) -> Tensor:
        return function(*tensors)

    # Dynamo caches graphs by code object. With a copy for each key, small inputs never get a
    # dynamic graph, and the recompile limit is never reached.
    call.__code__ = call.__code__.replace()
    return torch.compile(call, dynamic=False)


@cache
def get_ultralytics_measure(measure: str, fmt: str = "xyxy") -> TorchFunction:
    flags = {} if measure == "iou" else {f"{measure[0].upper()}IoU": True}
    return lambda a, b: bbox_iou(a, b, xywh=fmt == "cxcywh", **flags).squeeze(-1)


def make_parallel_operation() -> Callable[[], Tensor]:
    """A torch call that uses every thread and leaves them spinning, as a training step does."""
    return torch.ones(_GRAIN_SIZE * torch.get_num_threads()).neg_
