"""Hugging Face's criteria, alone and in a training step, with and without the adapters."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks import profiling
from benchmarks.runner import Case, Options, Peer, Workload, run_cases
from benchmarks.tables import format_duration, print_header, print_row
from ioukit.compat.transformers import set_loss, set_matcher

TITLE = "Hugging Face detectors"

_FAMILIES = {"RF-DETR": "RfDetr", "D-FINE": "DFine", "DEIMv2": "Deimv2"}
_CLASS_COUNT, _BATCH_SIZE = 80, 8
_STEP_BATCH_SIZE, _STEP_IMAGE_SIZES = 4, {"RF-DETR": 392, "D-FINE": 448, "DEIMv2": 448}
_CRITERION_IMAGE_SIZES = {"RF-DETR": 280, "D-FINE": 128, "DEIMv2": 128}
"""A criterion's time does not depend on the image, which only needs 300 proposals."""


def _build_model(name: str) -> tuple[Any, Any, Any]:
    """Return the model of the default config, its adapted loss function, and its own."""
    torch.manual_seed(0)
    config = getattr(transformers, f"{_FAMILIES[name]}Config")(num_labels=_CLASS_COUNT)
    model = getattr(transformers, f"{_FAMILIES[name]}ForObjectDetection")(config).train()
    original = model.loss_function
    set_loss(model, "giou")
    set_matcher(model, "giou")
    return model, model.loss_function, original


def _make_batch(image_count: int, image_size: int, mean_count: int) -> dict[str, Any]:
    """Counts run evenly from half of `mean_count` to one and a half times it."""
    labels = [
        {
            "boxes": torch.rand(count, 4) * torch.tensor([0.6, 0.6, 0.3, 0.3]) + 0.05,
            "class_labels": torch.randint(_CLASS_COUNT, (count,)),
        }
        for count in (torch.linspace(0.5, 1.5, image_count) * mean_count).round().int().tolist()
    ]
    return {"pixel_values": torch.rand(image_count, 3, image_size, image_size), "labels": labels}


def _record_arguments(model: Any, batch: dict[str, Any]) -> tuple[Any, list[Tensor]]:
    """Return the arguments of the model's loss function, and the predictions among them."""
    calls = []
    model.loss_function = lambda *args, **kwargs: calls.append((args, kwargs)) or (None,) * 3
    with torch.no_grad():
        model(**batch)
    target_ids = set(map(id, tree_leaves(batch["labels"])))

    def make_leaf(x: Tensor) -> Tensor:
        if id(x) in target_ids or not x.is_floating_point():
            return x
        # An untrained model's queries are almost equal, so their costs would tie.
        return (x * (1 - 0.2 * torch.rand_like(x))).requires_grad_()

    arguments = tree_map_only(Tensor, make_leaf, calls[0])
    return arguments, [x for x in tree_leaves(arguments) if getattr(x, "requires_grad", False)]


def _run_criterion(function: Any, arguments: Any, predictions: list[Tensor]) -> Tensor:
    loss = function(*arguments[0], **arguments[1])[0]
    torch.autograd.grad(loss, predictions, allow_unused=True)
    return loss.detach()


def _make_criterion_workload(name: str, mean_count: int) -> Workload:
    model, *functions = _build_model(name)
    batch = _make_batch(_BATCH_SIZE, _CRITERION_IMAGE_SIZES[name], mean_count)
    inputs = _record_arguments(model, batch)
    call, peer_call = (partial(_run_criterion, x, *inputs) for x in functions)
    return Workload(call, {"without adapters": Peer(peer_call)})


def generate_cases() -> Iterator[Case]:
    for name in _FAMILIES:
        for count in 8, 30:
            work = f"{name} criterion, with backward"
            yield Case(work, (_BATCH_SIZE, count), _make_criterion_workload, name, count)


def _print_step_row(work: str, name: str, mean_count: int = 30) -> None:
    """A step takes many seconds on a CPU, so it is timed once."""
    model, *functions = _build_model(name)
    batch = _make_batch(_STEP_BATCH_SIZE, _STEP_IMAGE_SIZES[name], mean_count)
    inputs, cells = _record_arguments(model, batch), []
    for function in functions:
        run_criterion = partial(_run_criterion, function, *inputs)
        criterion_time = min(profiling.time_batch(run_criterion, 1) for _ in range(2))
        model.loss_function = function
        step_time = profiling.time_batch(lambda: model(**batch).loss.backward(), 1)
        cells += format_duration(step_time), f"{criterion_time / step_time:.1%}"
    print_row(work, f"{_STEP_BATCH_SIZE} x {mean_count}", *cells)


def run_section(options: Options) -> None:
    run_cases(generate_cases(), options)
    print()
    print_header("Work", "Size", "Adapted", "Its criterion", "Without adapters", "Its criterion")
    for name in _FAMILIES:
        if options.pattern.search(work := f"{name} training step"):
            _print_step_row(work, name)
