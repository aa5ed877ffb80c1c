"""The callbacks that change NMS and box matching in Ultralytics' predictors and validators."""

from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ioukit._geometry.formats import FormatName
from ioukit._measure import Measure
from ioukit._operators.convert import convert
from ioukit._operators.nms import nms
from ioukit.compat._hook import Hook, make_unsupported_error
from ioukit.compat._overrides import override_inherited_method, rebind_globals
from ioukit.compat._ultralytics import AXIS_ALIGNED_FORMAT, ORIENTED_FORMAT


def _attach_callback(runner: Any, callback: Hook) -> bool:
    """Record `callback` on a predictor or validator. Returns whether it is the first of its type.

    Ultralytics reuses these objects between calls, and each needs its override only once.
    """
    callbacks = vars(runner).setdefault("_ioukit_callbacks", {})
    is_first = type(callback) not in callbacks
    callbacks[type(callback)] = callback
    return is_first


def _get_current_measure(runner: Any, callback_class: type) -> Measure:
    measure: Measure = runner._ioukit_callbacks[callback_class].measure
    return measure


@dataclass(eq=False)
class NMSCallback(Hook):
    """Replaces `non_max_suppression` in the `postprocess` of a predictor or validator."""

    stored_name = "ultralytics.nms"
    measure: Measure

    def __call__(self, runner: Any) -> None:
        if getattr(runner.args, "tile", False):
            raise make_unsupported_error("with tile set, Ultralytics merges tiles by its own NMS")
        if _attach_callback(runner, self):
            module = SimpleNamespace(non_max_suppression=partial(_suppress_batch, runner))
            override_inherited_method(runner, "postprocess", nms=module)


def _suppress_batch(
    runner: Any,
    prediction: Any,
    conf_thres: float,
    iou_thres: float,
    classes: Any = None,
    agnostic: bool = False,
    *,
    max_det: int,
    nc: int = 0,
    multi_label: bool = False,
    rotated: bool = False,
    end2end: bool = False,
    return_idxs: bool = False,
    candidates: list[Tensor] | None = None,
) -> Any:
    """Run NMS on raw output. After `runner`, the parameters are those that Ultralytics passes.

    `prediction` is (B, 4 + C + E, A): a cxcywh box, C class scores and E extra values for each of A
    anchors. Each image gets a result of (K, 6 + E): box, score, class and extra values.
    """
    if isinstance(prediction, list | tuple):
        prediction = prediction[0]
    if end2end:
        raise make_unsupported_error(
            "the model's output is already final, so no NMS runs. Do not pass nms=False, and do "
            "not export with nms=True"
        )
    if candidates is not None:  # a tracker asks for the detections before NMS, in its own format
        import_module("ultralytics.utils.nms").non_max_suppression(
            prediction, conf_thres, iou_thres, classes, max_det=1, nc=nc, candidates=candidates
        )
    measure = _get_current_measure(runner, NMSCallback)
    class_count = nc or prediction.shape[1] - 4
    detections, kept_anchors = [], []
    for output in prediction.transpose(1, 2):
        class_scores = output[:, 4 : 4 + class_count]
        anchors, labels = _select_candidates(class_scores, conf_thres, classes, multi_label)
        rows, scores = output[anchors].float(), class_scores[anchors, labels].float()
        boxes = rows[:, :4] if rotated else convert(rows[:, :4], "cxcywh", AXIS_ALIGNED_FORMAT)
        extras = rows[:, 4 + class_count :]
        kept_indices = nms(
            torch.cat([boxes, extras[:, -1:]], 1) if rotated else boxes,
            scores,
            iou_thres,
            groups=None if agnostic else labels,
            measure=measure,
            fmt=ORIENTED_FORMAT if rotated else AXIS_ALIGNED_FORMAT,
            max_keep=max_det,
        )
        columns = boxes, scores[:, None], labels[:, None].float(), extras
        detections.append(torch.cat([column[kept_indices] for column in columns], 1))
        kept_anchors.append(anchors[kept_indices])
    return (detections, kept_anchors) if return_idxs else detections


def _select_candidates(
    class_scores: Tensor, min_score: float, classes: Any, multi_label: bool
) -> tuple[Tensor, Tensor]:
    """Return the anchor and class indices of the scores, (A, C), that exceed `min_score`."""
    if multi_label:
        anchors, labels = (class_scores > min_score).nonzero(as_tuple=True)
    else:
        anchors = (class_scores.amax(1) > min_score).nonzero()[:, 0]
        labels = class_scores[anchors].argmax(1)
    if classes is None:
        return anchors, labels
    is_selected = torch.isin(labels, torch.as_tensor(classes, device=labels.device))
    return anchors[is_selected], labels[is_selected]


@dataclass(eq=False)
class MetricCallback(Hook):
    """Replaces the overlap by which a validator matches detections to the ground truth."""

    stored_name = "ultralytics.metric"
    measure: Measure

    def __call__(self, validator: Any) -> None:
        if _attach_callback(validator, self):
            override_inherited_method(validator, "_process_batch", **_make_overlaps(validator))
            validator.update_metrics = partial(_update_metrics, validator, validator.update_metrics)


def _make_overlaps(validator: Any) -> dict[str, Any]:
    """Return the replacement for each of Ultralytics' pairwise overlap functions."""

    def compute_overlaps(ground_truth: Tensor, pred: Tensor) -> Any:
        fmt: FormatName = ORIENTED_FORMAT if pred.shape[-1] == 5 else AXIS_ALIGNED_FORMAT
        measure = _get_current_measure(validator, MetricCallback)
        return measure.pairwise(pred.float(), ground_truth.float(), fmt=fmt).T

    return {"box_iou": compute_overlaps, "batch_probiou": compute_overlaps}


def _update_metrics(validator: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
    if getattr(validator, "coco_labels", None) is not None:
        raise make_unsupported_error(
            "Ultralytics matches COCO val2017 against its JSON annotations, always by IoU. "
            "Pass save_json=True without set_metric, and score the file with `ioukit eval`"
        )
    # Temporary, because the confusion matrix is part of the results, which users pickle.
    matrix = validator.confusion_matrix
    process_batch = rebind_globals(type(matrix).process_batch, **_make_overlaps(validator))
    matrix.process_batch = MethodType(process_batch, matrix)
    try:
        return original(*args, **kwargs)
    finally:
        del matrix.process_batch
