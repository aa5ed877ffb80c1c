"""The parameters and predictions that `compat.coco` takes. `params` is its `Params`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ioukit._backends import get_backend
from ioukit._measure import Measure
from ioukit._utils.names import make_choice_error
from ioukit._utils.validation import validate_integer
from ioukit.evaluation._data.annotations import Dataset, Instances
from ioukit.evaluation._data.names import match_ids
from ioukit.evaluation._read import arrays
from ioukit.evaluation._score.keypoints import get_keypoint_count
from ioukit.measures._keypoints import COCO_SIGMAS

_FORMATS = {"bbox": "xywh", "segm": "mask", "keypoints": "xywh"}
"""The format of each iou_type's arrays."""


def get_format(iou_type: str) -> str:
    if iou_type not in _FORMATS:
        raise make_choice_error("iou_type", iou_type, _FORMATS)
    return _FORMATS[iou_type]


def normalize_params(params: Any) -> None:
    """Validate `params`, and sort them in place as pycocotools does."""
    params.imgIds = np.unique(params.imgIds).tolist()
    if params.useCats:
        params.catIds = np.unique(params.catIds).tolist()
    params.maxDets = sorted(
        validate_integer(x, "params.maxDets", minimum=1) for x in params.maxDets
    )
    if np.shape(params.areaRng)[1:] != (2,):
        raise ValueError(f"params.areaRng must be a list of [low, high]; got {params.areaRng}")


def apply_sigmas(measure: Measure, params: Any, dataset: Dataset) -> Measure:
    sigmas, count = params.kpt_oks_sigmas, get_keypoint_count(dataset)
    if "sigmas" not in measure.parameters:
        if not np.array_equal(sigmas, COCO_SIGMAS):
            raise ValueError(f"params.kpt_oks_sigmas is set, but {measure.name} has no `sigmas`")
        return measure
    if count and np.shape(sigmas) != (count,):
        raise ValueError(
            f"params.kpt_oks_sigmas must have one number for each of the {count} keypoints; "
            f"got shape {np.shape(sigmas)}"
        )
    return measure.using(sigmas=sigmas)


def select_rows(dataset: Dataset, params: Any) -> Dataset:
    """Keep `imgIds` and `catIds`, and number the classes as in `catIds`."""
    is_selected = match_ids(list(dataset.image_ids), params.imgIds) >= 0
    class_ids = list(dict.fromkeys(params.catIds))
    mapping = np.append(match_ids(dataset.class_ids, class_ids), np.int32(-1))

    def select(instances: Instances) -> Instances:
        classes = mapping.take(instances.class_indices, mode="clip")
        rows = np.flatnonzero((classes >= 0) & is_selected.take(instances.image_indices))
        if not params.useCats:  # ties then go by the order of `catIds`
            rows, classes = rows[classes[rows].argsort(stable=True)], np.zeros_like(classes)
        return replace(instances, class_indices=classes).take(rows)

    objects, detections = select(dataset.ground_truth), select(dataset.detections)
    return Dataset(objects, detections, dataset.images, class_ids if params.useCats else [-1])


def copy_predictions(predictions: Any, iou_type: str) -> list[arrays.ImageArrays]:
    if not isinstance(predictions, Mapping):
        raise TypeError(
            f"predictions must map image ids to dicts; got {type(predictions).__name__}"
        )
    key = "masks" if iou_type == "segm" else "boxes"
    empty: dict[str, Any] = {key: [], "labels": [], "scores": []}
    images = [{**(x or empty), "image_id": image_id} for image_id, x in predictions.items()]
    for image in images:
        masks: Any = image.get("masks")
        if iou_type == "segm" and hasattr(masks, "shape"):
            image["masks"] = masks > 0.5 if get_backend(masks).is_float(masks) else masks
    columns = arrays.KEYPOINT_COLUMNS if iou_type == "keypoints" else {}
    copies = arrays.copy_images(images, "predictions", "detection", get_format(iou_type), columns)
    for image in copies if columns else []:  # the original's results have no `bbox`
        if len(points := image["keypoints"][..., :2]):
            image["boxes"] = np.hstack([points.min(axis=1), np.ptp(points, axis=1)])
    for image in copies if iou_type == "bbox" else []:
        image["boxes"][:, 2:] -= image["boxes"][:, :2]  # in their own dtype, as in the original
    return copies
