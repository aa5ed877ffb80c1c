"""The variants of IoU, against the same formulas in eager torch, ioukit's CIoU and fastbbox."""

import copy
from collections.abc import Callable, Iterator
from functools import partial

import fastbbox
import numpy as np
import torch
from torch import Tensor

import ioukit as ik
from benchmarks import eager_formulas, inputs
from benchmarks.eager_formulas import Terms
from benchmarks.profiling import Call
from benchmarks.runner import Case, Options, Peer, Workload, run_cases
from benchmarks.torch_peers import MAX_GRADIENT_MISMATCH, TorchFunction, call_backward

TITLE = "Variants of IoU"

_ROTATED_FORMAT = "cxcywh_rad_cw"


def _bind_inputs(pairs: tuple[np.ndarray, np.ndarray]) -> Callable[[TorchFunction], Call]:
    """A function from a loss to a call that returns its gradient on `pairs`."""
    pred, target = map(torch.tensor, pairs)
    pred.requires_grad_()
    return lambda loss: partial(call_backward, loss, pred, target)


def _make_axis_aligned_workload(
    loss: TorchFunction, formula: Callable[[Terms], Tensor], count: int
) -> Workload:
    bind = _bind_inputs(inputs.make_pairs(count, "xyxy"))

    def make_peer(get_axes: Callable[[Tensor, Tensor], list]) -> Peer:
        formula_copy = copy.deepcopy(formula)  # Wise-IoU's running mean must not be shared
        return Peer(bind(lambda a, b: formula_copy(Terms(get_axes(a, b))).mean()))

    peers = {
        "eager torch": make_peer(eager_formulas.split_columns),
        "eager torch, stacked": make_peer(eager_formulas.stack_axes),
    }
    return Workload(bind(loss), peers, max_mismatch=MAX_GRADIENT_MISMATCH)


def _make_rotated_workload(measure: ik.Measure, formula: TorchFunction, count: int) -> Workload:
    bind = _bind_inputs(inputs.make_rotated_pairs(count))
    return Workload(
        bind(partial(measure.loss, fmt=_ROTATED_FORMAT)),
        {"eager torch": Peer(bind(lambda a, b: formula(a, b).mean()))},
        max_mismatch=MAX_GRADIENT_MISMATCH,
    )


def _make_ciou_workload(loss: TorchFunction, count: int) -> Workload:
    bind = _bind_inputs(inputs.make_pairs(count, "xyxy"))
    return Workload(bind(loss), {"ik.ciou": Peer(bind(ik.ciou.loss), postprocess=None)})


def _make_matrix_workload(
    measure: ik.Measure, function: Callable[..., np.ndarray], shape: tuple[int, int]
) -> Workload:
    a, b = inputs.make_boxes(shape[0], 2), inputs.make_boxes(shape[1], 3)
    return Workload(partial(measure.pairwise, a, b), {"fastbbox": Peer(partial(function, a, b))})


def generate_cases() -> Iterator[Case]:
    for count in 1000, 100_000:
        axis_aligned = [
            (m.name, m.loss, formula) for m, formula in eager_formulas.AXIS_ALIGNED_LOSSES
        ]
        wise_formula = partial(eager_formulas.compute_wise_iou_loss, torch.ones(()))
        axis_aligned.append(("WiseIoULoss", ik.nn.WiseIoULoss(), wise_formula))
        losses = {}
        for name, loss, formula in axis_aligned:
            losses[name] = loss
            work = f"{name} loss and backward"
            yield Case(work, count, _make_axis_aligned_workload, loss, formula, count)
        for measure, formula in eager_formulas.GAUSSIAN_LOSSES:
            losses[measure.name] = measure.loss
            work = f"{measure.name} loss and backward, rotated"
            yield Case(work, count, _make_rotated_workload, measure, formula, count)
        for name, loss in losses.items():
            work = f"{name} loss and backward, against ciou"
            yield Case(work, count, _make_ciou_workload, loss, count)
    fastbbox_nwd = partial(fastbbox.normalized_wasserstein_distance, tau=12.8)
    for measure, function in (ik.eiou, fastbbox.efficient_iou), (ik.nwd, fastbbox_nwd):
        for shape in (280, 130), (9000, 70), (3500, 2900):
            work = f"{measure.name} matrix"
            yield Case(work, shape, _make_matrix_workload, measure, function, shape)


def run_section(options: Options) -> None:
    run_cases(generate_cases(), options)
