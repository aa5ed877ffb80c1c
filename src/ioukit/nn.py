"""Losses as torch modules."""

from typing import TYPE_CHECKING, Any

try:
    import torch
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("ioukit.nn needs PyTorch: pip install torch") from error

from ioukit._backends.numpy import compute_field_sums
from ioukit._backends.torch import operators  # noqa: F401 (exported programs need them)
from ioukit._backends.torch.internals import FullPrecisionModule, view_as_numpy
from ioukit._geometry.formats import AnyFormatName, FormatName, get_format
from ioukit._geometry.formats.poses import POSE
from ioukit._graph.program import Program, Record, cache_trace, trace
from ioukit._graph.scalar import where
from ioukit._measure import Measure, Mode, Reduction, get_formula, get_parameter_values
from ioukit._measure.calls import compute_reduced_loss, prepare_loss_operands
from ioukit._measure.programs import get_pair_program
from ioukit._measure.validation import check_reduction
from ioukit._utils.validation import check_no_gradient, validate_flag, validate_number
from ioukit.measures import _wise, iou
from ioukit.measures._keypoints import select_measure

__all__ = ["IoULoss", "WiseIoULoss"]

_STATE_VERSION = 1
_DEFAULT_ALPHA, _DEFAULT_DELTA = 1.9, 3.0


class _LossModule(torch.nn.Module):
    """A loss whose pickled state is its public attributes, torch's own, and a version."""

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {**state, "state_version": _STATE_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        version = state.pop("state_version", 1)  # 0.2.0 wrote version 1 without this key
        if version > _STATE_VERSION:
            raise ValueError(
                f"this {type(self).__name__} was pickled by a newer ioukit: its state has version "
                f"{version}, and this release reads up to {_STATE_VERSION}"
            )
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    if TYPE_CHECKING:  # torch types a module's result as Any

        def __call__(
            self,
            pred: torch.Tensor,
            target: torch.Tensor,
            weight: torch.Tensor | float | None = None,
            normalizer: torch.Tensor | float | None = None,
        ) -> torch.Tensor: ...


class IoULoss(_LossModule):
    """`Measure.loss` as a module, with its options fixed. It has no parameters or buffers.

    Args:
        measure: A measure, such as `ik.giou`, or its name. The default is IoU, or OKS for poses.
        fmt: The format of the predictions and the targets.
        mode: "linear" is 1 - m, "square" is 1 - m² and "log" is -ln m. See `Measure.loss`.
        reduction: "mean", "sum" or "none".

    Examples:
        >>> criterion = ik.nn.IoULoss("giou", fmt="xywh")
        >>> criterion(torch.tensor([[0.0, 0, 1, 1]]), torch.tensor([[1.0, 1, 1, 1]]))
        tensor(1.5000)
    """

    def __init__(
        self,
        measure: Measure | str | None = None,
        *,
        fmt: AnyFormatName = "xyxy",
        mode: Mode = "linear",
        reduction: Reduction = "mean",
    ) -> None:
        super().__init__()
        self.measure = select_measure(measure, get_format(fmt), iou)
        self.measure._check_loss(get_format(fmt), mode)
        check_reduction(reduction)
        self.fmt = fmt
        # Validate the format and the parameters at construction, so that errors precede training.
        if get_format(fmt) is not POSE:  # whose keypoint count is not yet known
            get_pair_program(get_formula(self.measure).key, self.fmt)
        get_parameter_values(self.measure)
        self.mode = mode
        self.reduction = reduction

    def forward(
        self,
        pred: torch.Tensor,
        target: torch.Tensor,
        weight: torch.Tensor | float | None = None,
        normalizer: torch.Tensor | float | None = None,
    ) -> torch.Tensor:
        """Compute the loss.

        Args:
            pred: (..., 4) predicted boxes, or shapes in `fmt`.
            target: (..., 4), with as many axes as `pred`. The two broadcast.
            weight: A number or (...) tensor that multiplies each pair's loss. Weight 0 gives loss
                and gradient 0, even for NaN.
            normalizer: A number or 0-d tensor that divides the sum, in place of the pair count.

        Returns:
            A 0-d tensor, or (...) with `reduction="none"`.
        """
        loss: torch.Tensor = self.measure.loss(
            pred,
            target,
            fmt=self.fmt,
            mode=self.mode,
            weight=weight,
            reduction=self.reduction,
            normalizer=normalizer,
        )
        return loss

    def extra_repr(self) -> str:
        return f"{self.measure}, fmt={self.fmt!r}, mode={self.mode!r}, reduction={self.reduction!r}"


class WiseIoULoss(_LossModule, FullPrecisionModule):
    """Wise-IoU v1 to v3, which weigh each pair by how it compares with a running mean.

        v1 = exp(d² / sg(c²)) (1 - IoU)
        v2 = sqrt(beta) v1,  beta = sg(1 - IoU) / running_mean
        v3 = beta / (delta alpha^(beta - delta)) v1

    It is called as `IoULoss` is. The buffer `running_mean` starts at 1. In training mode, each
    call first moves it toward the batch's mean of 1 - IoU, by the fraction `momentum`. Pairs with
    NaN or with weight 0 do not count, and a batch with no others changes nothing. The buffer stays
    float32 under `.half()` and `.bfloat16()`.

    Under `torch.distributed` the batch is that of all ranks, so every rank must make each training
    call, even with no boxes. `sync=False` gives each rank its own mean.

    Source: arXiv:2301.10051. All three versions agree with the authors' code to 5e-8.

    Other implementations: `alpha` and `delta` default to the paper's. Its momentum is
    1 - 0.05^(1 / n), for the n batches until AP levels off. The authors' later code has the
    momentum used here, with `alpha=1.7` and `delta=2.7`.

    Args:
        version: 1, 2 or 3.
        fmt: The format of the predictions and the targets.
        reduction: "mean", "sum" or "none".
        momentum: The weight of each batch in `running_mean`, from 0 to 1.
        alpha: The base of version 3's gain, above 1.
        delta: The value of beta at which version 3's gain is 1.
        sync: Whether all ranks share `running_mean` under `torch.distributed`.

    Examples:
        >>> criterion = ik.nn.WiseIoULoss(version=3)
        >>> criterion(torch.tensor([[0.0, 0, 2, 2]]), torch.tensor([[0.0, 0, 4, 2]]))
        tensor(0.4374)
        >>> criterion.running_mean
        tensor(0.9950)
    """

    running_mean: torch.Tensor

    def __init__(
        self,
        version: int = 3,
        *,
        fmt: FormatName = "xyxy",
        reduction: Reduction = "mean",
        momentum: float = 0.01,
        alpha: float = _DEFAULT_ALPHA,
        delta: float = _DEFAULT_DELTA,
        sync: bool = True,
    ) -> None:
        super().__init__()
        if version not in list(_wise.VERSIONS):
            raise ValueError(f"version must be 1, 2 or 3; got {version!r}")
        check_reduction(reduction)
        self.version = int(version)
        get_format(fmt, "WiseIoULoss")
        self.fmt = fmt
        self.reduction = reduction
        self.momentum, self.alpha, self.delta, self.sync = momentum, alpha, delta, sync
        if version != 3 and (self.alpha, self.delta) != (_DEFAULT_ALPHA, _DEFAULT_DELTA):
            raise ValueError(
                f"alpha and delta apply only to version 3; got version={version}, "
                f"alpha={alpha!r} and delta={delta!r}"
            )
        self.register_buffer("running_mean", torch.ones((), dtype=torch.float32))

    def __setattr__(self, name: str, value: Any) -> None:
        """Validate options, which a schedule may also assign during training."""
        if name in ("alpha", "delta"):
            value = _wise.VERSIONS[3].using(**{name: value}).parameters[name]
        elif name == "momentum":
            check_no_gradient(value, name)
            value = validate_number(value, name, minimum=0, maximum=1)
        elif name == "sync":
            value = validate_flag(value, name)
        super().__setattr__(name, value)

    def forward(
        self,
        pred: torch.Tensor,
        target: torch.Tensor,
        weight: torch.Tensor | float | None = None,
        normalizer: torch.Tensor | float | None = None,
    ) -> torch.Tensor:
        """Update `running_mean` in training mode, and compute the loss as `IoULoss` does."""
        if not isinstance(pred, torch.Tensor):
            raise TypeError(f"pred must be a torch.Tensor; got {type(pred).__name__}")
        check_reduction(self.reduction, normalizer)
        fmt = get_format(self.fmt, shapes=pred)
        backend, operands, shape, dtype = prepare_loss_operands(pred, target, weight, fmt)
        weighted, options = weight is not None, (self.alpha, self.delta)
        buffer, is_distributed = self.running_mean, self.training and self._is_distributed()
        if not is_distributed and backend.is_on_host([*operands, buffer]):
            # In Python's floats: on a small batch, a few 0-d operations cost as much as the loss.
            if self.training:
                statistics = _get_statistics_program(fmt.name, weighted)
                views = list(map(view_as_numpy, operands))
                total, count = compute_field_sums(statistics, views, shape).tolist()
                buffer.fill_(self._compute_updated_mean(buffer.item(), total, count))
            program = _get_loss_program(self.version, fmt.name, weighted)
            parameters = (buffer.item(), *options)[: program.parameter_count]
        else:
            # Never the buffer itself, which the next call changes before this one's backward.
            mean = buffer.to(pred.device, copy=not self.training)
            if self.training:
                statistics = _get_statistics_program(fmt.name, weighted)
                detached = [x.detach() for x in operands]
                terms = backend.compute_elementwise(statistics, detached, (), shape)
                sums = terms.reshape(-1, 2).sum(0, dtype=mean.dtype)
                if is_distributed:
                    torch.distributed.all_reduce(sums)
                mean = self._compute_updated_mean(mean, *sums.unbind())
                buffer.copy_(mean)
            operands.append(backend.cast(mean, operands[0].dtype))
            program = _get_device_loss_program(self.version, fmt.name, weighted)
            parameters = options
        loss = compute_reduced_loss(
            backend, program, operands, parameters, shape, self.reduction, normalizer
        )
        result: torch.Tensor = backend.cast(loss, dtype)
        return result

    def _is_distributed(self) -> bool:
        return self.sync and torch.distributed.is_available() and torch.distributed.is_initialized()

    def _compute_updated_mean(self, mean: Any, total: Any, count: Any) -> Any:
        """For floats or tensors. If `count` is 0, so is `total`, and the mean is unchanged."""
        return mean + self.momentum * (total - count * mean) / (count + (count == 0))

    def extra_repr(self) -> str:
        names = "version", "fmt", "reduction", "momentum", "alpha", "delta", "sync"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)


@cache_trace
def _get_statistics_program(fmt: str, weighted: bool) -> Program:
    """(1 - IoU, 1) for a pair that counts toward the mean, and (0, 0) for any other."""
    overlap = get_pair_program(get_formula(iou).key, fmt)

    def compute_statistics(inputs: list[Record], _: Record) -> list[Record]:
        ((value,),) = overlap(inputs[:2], ())
        is_counted = (value >= 0) & (inputs[2][0] != 0) if weighted else value >= 0
        return [[where(is_counted, 1 - value, 0), where(is_counted, 1, 0)]]

    return trace(
        compute_statistics, overlap.input_field_counts + (1,) * weighted, 0, overlap.list_inputs
    )


@cache_trace
def _get_loss_program(version: int, fmt: str, weighted: bool) -> Program:
    """The loss, whose parameters are a prefix of (mean, alpha, delta)."""
    return get_pair_program(get_formula(_wise.VERSIONS[version]).key, fmt, "linear", weighted)


@cache_trace
def _get_device_loss_program(version: int, fmt: str, weighted: bool) -> Program:
    """The mean is a last input, not a parameter, so that it never has to leave its device."""
    loss = _get_loss_program(version, fmt, weighted)

    def compute_loss(inputs: list[Record], parameters: Record) -> list[Record]:
        *operands, (mean,) = inputs
        return list(loss(operands, [mean, *parameters][: loss.parameter_count]))

    return trace(compute_loss, (*loss.input_field_counts, 1), 2, loss.list_inputs)
