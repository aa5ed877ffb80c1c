"""The user's loss or measure, in the box format of a framework."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ioukit._geometry.formats import FormatName
from ioukit._measure import Measure, get_formula, get_measure
from ioukit.compat._hook import Hook
from ioukit.nn import IoULoss, WiseIoULoss

Loss = Measure | str | IoULoss | WiseIoULoss


class PairLoss(Hook):
    """The unreduced loss. It is not a module, so the model's `state_dict` does not change."""

    stored_name = "pair_loss"

    def __init__(self, loss: Loss, fmt: FormatName, *, allow_sync: bool = True) -> None:
        self.module: IoULoss | WiseIoULoss
        if isinstance(loss, IoULoss | WiseIoULoss):
            self.module = copy.copy(loss)  # shallow, to share the running mean with `loss`
            self.module.fmt, self.module.reduction = fmt, "none"
        elif isinstance(loss, Measure | str):
            self.module = IoULoss(loss, fmt=fmt, reduction="none")
        else:
            raise TypeError(
                "loss must be a measure, its name, an ik.nn.IoULoss or an ik.nn.WiseIoULoss; "
                f"got {loss!r}"
            )
        if isinstance(self.module, WiseIoULoss):
            self.module.sync &= allow_sync
        else:
            validate_measure(self.module.measure, fmt)

    @property
    def measure(self) -> Measure | None:
        return None if isinstance(self.module, WiseIoULoss) else self.module.measure

    def __call__(self, pred: Tensor, target: Tensor) -> Tensor:
        self.module.training = _is_training(pred)
        if self.module.training and isinstance(self.module, WiseIoULoss):
            self.module.to(pred.device)
        losses: Tensor = self.module(pred, target)
        return losses

    @contextmanager
    def join_ranks(self) -> Iterator[Callable[[Tensor, Tensor], Tensor]]:
        """Yield this loss for one step in which ranks may call it different numbers of times.

        A synchronized running mean makes one all-reduce in each call. As in torch's `Join`, each
        call first announces itself, and a rank that has finished calls the loss with no boxes until
        no other rank announces one. Every rank must make at least one call.
        """
        module, distributed = self.module, torch.distributed
        is_distributed = distributed.is_available() and distributed.is_initialized()
        if not (is_distributed and isinstance(module, WiseIoULoss) and module.sync):
            yield self
            return
        empty_boxes: Tensor | None = None

        def announce_and_call(pred: Tensor, target: Tensor) -> Tensor:
            nonlocal empty_boxes
            if _is_training(pred):
                empty_boxes = pred[:0]
                _count_active_ranks(True, pred.device)
            return self(pred, target)

        yield announce_and_call
        while empty_boxes is not None and _count_active_ranks(False, empty_boxes.device):
            self(empty_boxes, empty_boxes)


def _is_training(pred: Tensor) -> bool:
    """A running mean is updated in training steps only, and not in validation."""
    return pred.requires_grad and torch.is_grad_enabled()


def _count_active_ranks(is_active: bool, device: torch.device) -> Tensor:
    count = torch.full((), int(is_active), device=device)
    torch.distributed.all_reduce(count)
    return count


def validate_measure(measure: Measure | str, fmt: FormatName) -> Measure:
    """Return the measure. Raises if it does not support `fmt` or lacks a required parameter."""
    return IoULoss(measure, fmt=fmt).measure


def validate_ranking_measure(measure: Measure | str, fmt: FormatName, operation: str) -> Measure:
    """Like `validate_measure`, but also refuses a loss-only measure, naming `operation`."""
    get_formula(get_measure(measure)).check_ranks(operation)
    return validate_measure(measure, fmt)
