"""The callbacks that change NMS and box matching in Ultralytics' predictors and validators."""

import inspect
import math
from dataclasses import dataclass
from functools import partial
from types import MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ioukit._geometry.formats import FormatName
from ioukit._measure import Measure
from ioukit._operators.nms import nms
from ioukit.compat._hook import Hook, make_unsupported_error
from ioukit.compat._overrides import ReboundMethod, rebind_globals, record_call, refers_to_global
from ioukit.compat._ultralytics import AXIS_ALIGNED_FORMAT, ORIENTED_FORMAT


def _set_measure(runner: Any, name: str, measure: Measure) -> bool:
    """Return whether the attribute is new. Ultralytics reuses a predictor between calls."""
    is_new = not hasattr(runner, name)
    setattr(runner, name, measure)
    return is_new


@dataclass(eq=False)
class NMSCallback(Hook):
    """Replaces `non_max_suppression` in the `postprocess` of a predictor or validator."""

    stored_name = "ultralytics.nms"
    measure: Measure

    def __call__(self, runner: Any) -> None:
        if getattr(runner.args, "tile", False):
            raise make_unsupported_error("with tile set, Ultralytics merges tiles by its own NMS")
        if _set_measure(runner, "ioukit_nms_measure", self.measure):
            wrappers = {"nms": partial(_wrap_module, runner)}
            runner.postprocess = ReboundMethod(runner, "postprocess", wrappers)


def _wrap_module(runner: Any, module: Any) -> SimpleNamespace:
    """Return a substitute for `ultralytics.utils.nms`."""
    function = module.non_max_suppression
    signature = inspect.signature(function)
    if missing := {"iou_thres", "agnostic", "max_det", "rotated"} - set(signature.parameters):
        raise make_unsupported_error(f"non_max_suppression has no parameter {min(missing)}")
    if refers_to_global(function, "nms_boxes"):  # it would take quadratic time to suppress nothing
        function = rebind_globals(function, {"nms_boxes": lambda _: _keep_all_boxes})
    suppress = partial(_suppress_batch, runner, function, signature)
    return SimpleNamespace(**vars(module) | {"non_max_suppression": suppress})


def _keep_all_boxes(boxes: Tensor, scores: Tensor, *_: Any, **__: Any) -> Tensor:
    return torch.arange(len(scores), device=scores.device)


def _suppress_batch(
    runner: Any, function: Any, signature: inspect.Signature, /, *args: Any, **kwargs: Any
) -> Any:
    """Let Ultralytics select the candidates, with a threshold of 1, and then run NMS on them.

    Each image has rows of a box, a score, a class and extra values. An angle is the last of those.
    """
    record_call()
    call = signature.bind(*args, **kwargs)
    call.apply_defaults()
    options = dict(call.arguments)
    if options.get("end2end"):
        raise make_unsupported_error(
            "the model's output is already final, so no NMS runs. Do not pass nms=False, and do "
            "not export with nms=True"
        )
    # An argument that the function lacks is not passed.
    call.arguments.update(iou_thres=1.0, max_det=2**30, max_time_img=math.inf)
    result = function(*call.args, **call.kwargs)
    outputs = result if isinstance(result, tuple) else (result,)  # with the anchor indices
    kept_indices = [
        nms(
            rows[:, [0, 1, 2, 3, -1]] if options["rotated"] else rows[:, :4],
            rows[:, 4],
            options["iou_thres"],
            groups=None if options["agnostic"] else rows[:, 5].long(),
            measure=runner.ioukit_nms_measure,
            fmt=ORIENTED_FORMAT if options["rotated"] else AXIS_ALIGNED_FORMAT,
            max_keep=options["max_det"],
        )
        for rows in outputs[0]
    ]
    kept = tuple([x[i] for x, i in zip(output, kept_indices, strict=True)] for output in outputs)
    return kept if isinstance(result, tuple) else kept[0]


@dataclass(eq=False)
class MetricCallback(Hook):
    """Replaces the overlap by which a validator matches detections to the ground truth."""

    stored_name = "ultralytics.metric"
    measure: Measure

    def __call__(self, validator: Any) -> None:
        if _set_measure(validator, "ioukit_metric_measure", self.measure):
            validator._process_batch = ReboundMethod(
                validator, "_process_batch", _make_wrappers(validator), lambda x: not x["tp"].any()
            )
            validator.update_metrics = partial(_update_metrics, validator, validator.update_metrics)


def _make_wrappers(validator: Any) -> dict[str, Any]:
    """Return the wrappers that replace Ultralytics' pairwise overlap functions."""

    def compute_overlaps(ground_truth: Tensor, pred: Tensor, *_: Any, **__: Any) -> Any:
        record_call()
        fmt: FormatName = ORIENTED_FORMAT if pred.shape[-1] == 5 else AXIS_ALIGNED_FORMAT
        measure = validator.ioukit_metric_measure
        return measure.pairwise(pred.float(), ground_truth.float(), fmt=fmt).T

    return dict.fromkeys(["box_iou", "batch_probiou"], lambda _: compute_overlaps)


def _update_metrics(validator: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
    if getattr(validator, "coco_labels", None) is not None:
        raise make_unsupported_error(
            "Ultralytics matches COCO val2017 against its JSON annotations, always by IoU. "
            "Pass save_json=True without set_metric, and score the file with `ioukit eval`"
        )
    # Temporary, because the confusion matrix is part of the results, which users pickle.
    matrix = validator.confusion_matrix
    process_batch = rebind_globals(type(matrix).process_batch, _make_wrappers(validator))
    matrix.process_batch = MethodType(process_batch, matrix)
    try:
        return original(*args, **kwargs)
    finally:
        del matrix.process_batch
