"""Any loss, assigner, NMS and metric for Ultralytics' axis-aligned and oriented YOLO models."""

import copy
import re
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ioukit._geometry.formats import FormatName
from ioukit._measure import Measure
from ioukit.compat._hook import Hook, UnsupportedCall, make_unsupported_error
from ioukit.compat._pair_loss import Loss, PairLoss, validate_ranking_measure
from ioukit.compat._ultralytics import AXIS_ALIGNED_FORMAT, ORIENTED_FORMAT
from ioukit.compat._ultralytics.assigner import AssignerOverlap
from ioukit.compat._ultralytics.criterion import (
    TUNING_ERROR,
    CriterionFactory,
    TrainerCallback,
    adapt_criterion,
    get_head_criteria,
)
from ioukit.compat._ultralytics.inference import MetricCallback, NMSCallback

if not TYPE_CHECKING:
    from ioukit._migrations.adapters import get_removed_object as __getattr__  # noqa: F401

__all__ = ["set_assigner", "set_loss", "set_metric", "set_nms"]

# Earlier releases skip the box loss on a rank with no boxes, and those before 8.4.140 do not pass
# callbacks to multi-GPU workers.
_MIN_VERSION = (8, 4, 154)


def set_loss(model: Any, loss: Loss) -> None:
    """Replace the CIoU loss of one model, or its ProbIoU loss for oriented boxes.

    The loss keeps the weight `box` and the name `box_loss`. The assigner is unchanged.

    Args:
        model: A `YOLO`, for its `train`, or a task model such as a `DetectionModel`, for your own
            training loop. It is modified in place.
        loss: A measure, its name, an `ik.nn.IoULoss` or an `ik.nn.WiseIoULoss`. It gets predictions
            and targets in pixels, each (N, 4), or (N, 5) for oriented boxes. ProbIoU gets them in
            cells of the feature map, the unit of Ultralytics' `floor`.

    Raises:
        TypeError: If `model` is not an Ultralytics detector.
        RuntimeError: If the loss cannot take effect, as with Ultralytics before 8.4.154.
    """
    fmt = _get_training_format(model)
    # The oriented criterion skips its box loss on a rank with no boxes, so an all-reduce in the
    # loss would block the other ranks.
    _install_training_hooks(model, loss=PairLoss(loss, fmt, allow_sync=fmt == AXIS_ALIGNED_FORMAT))


def set_assigner(model: Any, measure: Measure | str) -> None:
    """Replace the overlap in one model's task-aligned assigner, and speed up its other steps.

    With `"ciou"`, or `"probiou"` for oriented boxes, the assignment is Ultralytics' own. An
    assigner with terms or rules of its own, such as mask IoU, gets only the overlap replaced.

    Args:
        model: A `YOLO` or a task model, as for `set_loss`. It is modified in place.
        measure: A measure that ranks pairs, or its name. It gets the predictions and then the
            ground truth, in pixels. Its values are clamped to [0, 1].

    Raises:
        TypeError: If `model` is not an Ultralytics detector.
        ValueError: If `measure` is only a loss, or does not support the model's boxes.
        RuntimeError: If the measure cannot take effect, as in a model that assigns by keypoints.
    """
    fmt = _get_training_format(model)
    measure = validate_ranking_measure(measure, fmt, "an assigner")
    _install_training_hooks(model, assigner=AssignerOverlap(measure, fmt))


def set_nms(model: Any, measure: Measure | str) -> None:
    """Make `predict`, `track` and `val` of one model run greedy NMS with `measure`.

    Ultralytics' arguments `conf`, `iou`, `classes`, `agnostic_nms` and `max_det` still apply.

    Args:
        model: A `YOLO` for detection, oriented boxes, segmentation or pose. It is modified in
            place.
        measure: A measure that ranks pairs, or its name. It gets boxes in pixels of the network's
            input. For oriented boxes, `"iou"` is the exact overlap, instead of ProbIoU.

    Raises:
        TypeError: If `model` is not a `YOLO` for one of those tasks.
        ValueError: If `measure` is only a loss, or does not support the model's boxes.
        RuntimeError: If the model runs no NMS. For `nms=False` and `tile=True`, the call that gets
            them raises.
    """
    measure = validate_ranking_measure(measure, _get_inference_format(model), "NMS")
    predictor_class = model.task_map[model.task]["predictor"]
    detect = import_module("ultralytics.models.yolo.detect")
    if not issubclass(predictor_class, detect.DetectionPredictor):
        raise make_unsupported_error(f"{predictor_class.__name__} runs no NMS")
    _add_callback(model, NMSCallback(measure), "on_predict_start", "on_val_start")


def set_metric(model: Any, measure: Measure | str) -> None:
    """Make `val` of one model match detections to the ground truth by `measure`.

    This changes the box mAP, precision, recall and confusion matrix, also during `train`. Mask and
    keypoint metrics are unchanged.

    Args:
        model: A `YOLO`, as for `set_nms`. It is modified in place.
        measure: A measure that ranks pairs, or its name. It gets the detections (N, 4) and then the
            ground truth (M, 4), or 5 values each for oriented boxes, in pixels of the network's
            input.

    Raises:
        TypeError: If `model` is not a `YOLO` whose task has boxes.
        ValueError: If `measure` is only a loss, or does not support the model's boxes.
    """
    measure = validate_ranking_measure(measure, _get_inference_format(model), "a metric")
    _add_callback(model, MetricCallback(measure), "on_val_start")


def _check_version() -> None:
    version = import_module("ultralytics").__version__
    if tuple(map(int, re.findall(r"\d+", version))) < _MIN_VERSION:
        expected = ".".join(map(str, _MIN_VERSION))
        raise make_unsupported_error(f"it requires Ultralytics {expected} or later; got {version}")


def _is_yolo(model: Any) -> bool:
    return isinstance(model, import_module("ultralytics.engine.model").Model)


def _get_inference_format(model: Any) -> FormatName:
    _check_version()
    if not _is_yolo(model):
        raise TypeError(
            f"model must be an Ultralytics YOLO, not its .model; got {type(model).__name__}"
        )
    if model.task not in ("detect", "obb", "segment", "pose"):
        raise TypeError(f"model.task must be detect, obb, segment or pose; got {model.task!r}")
    return ORIENTED_FORMAT if model.task == "obb" else AXIS_ALIGNED_FORMAT


def _get_task_model(model: Any) -> Any:
    """Return `model`, or the task model inside it if it is a `YOLO`."""
    tasks = import_module("ultralytics.nn.tasks")
    task_model = model.model if _is_yolo(model) else model
    if not isinstance(task_model, tasks.DetectionModel):
        raise TypeError(
            "model must be an Ultralytics YOLO with a PyTorch detector, or the detector itself; "
            f"got {type(task_model).__name__}"
        )
    if isinstance(task_model, tasks.YOLOEModel):
        raise make_unsupported_error("YOLOE builds its criterion without init_criterion")
    if isinstance(task_model, tasks.RTDETRDetectionModel):
        raise make_unsupported_error("Ultralytics' RT-DETR has no task-aligned box loss")
    # `args` is a dict only in a model from a YOLO or a checkpoint, and criteria cannot read a dict.
    if task_model is model and isinstance(getattr(model, "args", None), dict):
        raise make_unsupported_error(
            "YOLO.train builds a new model, so pass the YOLO and not its .model. For your own "
            "training loop, first set model.args = ultralytics.cfg.get_cfg()"
        )
    return task_model


def _build_default_criterion(task_model: Any) -> Any:
    """Build a criterion for validation only. A model has no settings until it trains."""
    model_copy = copy.copy(task_model)
    model_copy.args = import_module("ultralytics.cfg").get_cfg()
    return type(task_model).init_criterion(model_copy)


def _get_training_format(model: Any) -> FormatName:
    _check_version()
    head = get_head_criteria(_build_default_criterion(_get_task_model(model)))[0]
    rotated_loss_class = import_module("ultralytics.utils.loss").RotatedBboxLoss
    return (
        ORIENTED_FORMAT if isinstance(head.bbox_loss, rotated_loss_class) else AXIS_ALIGNED_FORMAT
    )


def _install_training_hooks(model: Any, **hooks: Any) -> None:
    """`hooks` are keyword arguments of `adapt_criterion`."""
    task_model = _get_task_model(model)
    factory = vars(task_model).get("init_criterion", CriterionFactory(task_model))
    if not isinstance(factory, CriterionFactory):
        raise make_unsupported_error(f"init_criterion is already replaced, by {factory!r}")
    adapt_criterion(_build_default_criterion(task_model), **hooks)  # raises before any change
    if getattr(task_model, "criterion", None) is not None:
        adapt_criterion(task_model.criterion, **hooks)  # in place, to keep its loss schedule
    task_model.init_criterion = replace(factory, model=task_model, **hooks)
    if task_model is not model:
        _add_callback(model, TrainerCallback(**hooks), "on_train_epoch_start")


def _add_callback(model: Any, callback: Hook, *events: str) -> None:
    """Callbacks run in order, so the last one of each type takes effect."""
    for event in events:
        model.add_callback(event, callback)
    model.tune = UnsupportedCall(TUNING_ERROR)
