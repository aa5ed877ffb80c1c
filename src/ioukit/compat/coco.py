"""pycocotools' `COCOeval`, and the `CocoEvaluator` of training loops, with any measure."""

import time
import warnings
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, fields, replace
from itertools import product
from types import SimpleNamespace
from typing import Any

import numpy as np

from ioukit._evaluation_options import Options, fill_defaults
from ioukit._measure import Measure, get_measure
from ioukit._utils.typing import Array
from ioukit.compat._coco_arrays import compute_coco_arrays
from ioukit.compat._coco_inputs import (
    apply_sigmas,
    copy_predictions,
    get_format,
    normalize_params,
    select_rows,
)
from ioukit.evaluation._align import align_inputs
from ioukit.evaluation._data.annotations import COUNT_DESCRIPTIONS, NO_AREA, Instances
from ioukit.evaluation._match.geometry import check_measure
from ioukit.evaluation._read import Input, arrays, pair_inputs, read_input
from ioukit.evaluation._read.validation import validate_rows
from ioukit.evaluation._samples import gather_objects
from ioukit.evaluation._score.settings import Settings
from ioukit.measures._keypoints import COCO_SIGMAS

__all__ = ["COCOeval", "CocoEvaluator", "Params"]

_INTERNALS = (
    *("computeIoU", "computeOks", "evaluateImg", "_prepare"),
    *("evalImgs", "ious", "_gts", "_dts", "_paramsEval"),
)


@dataclass(slots=True, eq=False)
class Params:
    """pycocotools' parameters, with its names and defaults. Setting any other name is an error."""

    iouType: str = "segm"
    imgIds: Any = field(default_factory=list)
    catIds: Any = field(default_factory=list)
    iouThrs: Any = field(default_factory=lambda: np.linspace(0.5, 0.95, 10))
    recThrs: Any = field(default_factory=lambda: np.linspace(0, 1, 101))
    maxDets: Any = field(default_factory=lambda: [1, 10, 100])
    areaRng: Any = field(
        default_factory=lambda: [[0, 1e10], [0, 32**2], [32**2, 96**2], [96**2, 1e10]]
    )
    areaRngLbl: Any = field(default_factory=lambda: ["all", "small", "medium", "large"])
    useCats: int = 1
    useSegm: int | None = None
    kpt_oks_sigmas: Any = field(default_factory=lambda: np.array(COCO_SIGMAS))

    def __post_init__(self) -> None:
        if self.iouType == "keypoints":
            self.maxDets = [20]
            del self.areaRng[1], self.areaRngLbl[1]


class COCOeval:
    """A replacement for `pycocotools.cocoeval.COCOeval`, with its `params`, `eval` and `stats`.

    It has no results for single images: using `evalImgs` or `ious`, or overriding a method such as
    `computeIoU`, is an error.

    Args:
        truth: A `COCO`, any other object with COCO JSON in `.dataset`, or that JSON.
        detections: The result of `loadRes`, a list of results, or the path of one.
        iou_type: "bbox", "segm" or "keypoints".
        measure: What to match by: by default `iou`, or for keypoints `oks`. It is called with the
            detection first. Its `sigmas` are the default of `params.kpt_oks_sigmas`.
        cocoGt: pycocotools' name for `truth`.
        cocoDt: Its name for `detections`.
        iouType: Its name for `iou_type`.

    >>> from ioukit.compat.coco import COCOeval
    >>> box = {"image_id": 1, "category_id": 1, "bbox": [0, 0, 10, 10]}
    >>> truth = {"images": [{"id": 1}], "categories": [{"id": 1}], "annotations": [box]}
    >>> COCOeval(truth, [box | {"score": 0.9}], "bbox", measure="giou").params.maxDets
    [1, 10, 100]
    """

    def __init__(
        self,
        truth: Any = None,
        detections: Any = None,
        iou_type: str = "segm",
        *,
        measure: Measure | str | None = None,
        cocoGt: Any = None,
        cocoDt: Any = None,
        iouType: str | None = None,
    ) -> None:
        self.cocoGt = cocoGt if truth is None else truth
        self.cocoDt = cocoDt if detections is None else detections
        self.measure = None if measure is None else get_measure(measure)
        self.params = Params(iouType or iou_type)
        fmt = get_format(self.params.iouType)
        measure = Settings.from_arguments(measure, iou_type=self.params.iouType).measure
        if self.params.iouType == "keypoints":
            self.params.kpt_oks_sigmas = np.array(measure.parameters.get("sigmas", COCO_SIGMAS))
        else:
            check_measure(measure, fmt)
        self.eval: dict[str, Any] = {}
        self.stats: Any = []
        self._evaluated: tuple[Any, dict[str, Array]] | None = None
        if self.cocoGt is not None:
            content = getattr(self.cocoGt, "dataset", self.cocoGt)
            if not isinstance(content, Mapping):
                raise TypeError(
                    "truth must be COCO JSON, or an object such as COCO(path) that has it in "
                    f".dataset; got {type(self.cocoGt).__name__}"
                )
            self.params.imgIds, self.params.catIds = (
                sorted({x["id"] for x in content.get(key, [])}) for key in ("images", "categories")
            )

    def __getattr__(self, name: str) -> Any:
        if name in _INTERNALS:
            raise _make_unsupported_error(name)
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _INTERNALS:
            raise _make_unsupported_error(name)
        super().__setattr__(name, value)

    def evaluate(self) -> None:
        """Match the detections under the current `params`."""
        start = time.perf_counter()
        print("Running per image evaluation...")
        if self.params.useSegm is not None:
            raise ValueError(f"params.useSegm must be None; got {self.params.useSegm}. Set iouType")
        print(f"Evaluate annotation type *{self.params.iouType}*")
        source = self.cocoDt
        if isinstance(content := getattr(source, "dataset", source), Mapping):
            # pycocotools joins on ids alone, so omit the names of images and categories.
            source = SimpleNamespace(dataset={"annotations": content.get("annotations", [])})
        self._score(source)
        print(f"DONE (t={time.perf_counter() - start:0.2f}s).")

    def accumulate(self, p: Any = None) -> None:
        """Fill `eval` with `precision` and `scores` (T, R, K, A, M), and `recall` (T, K, A, M).

        Args:
            p: By default `params`. They must equal those that `evaluate` used.
        """
        start, params = time.perf_counter(), self.params if p is None else p
        if self._evaluated is None:
            raise RuntimeError("accumulate() requires a call to evaluate() first")
        evaluated, tables = self._evaluated
        for name in {x.name for x in fields(Params)} - {"areaRngLbl"}:
            if not np.array_equal(getattr(params, name), getattr(evaluated, name)):
                raise ValueError(f"params.{name} changed after evaluate(). Set it before that call")
        print("Accumulating evaluation results...")
        counts, date = list(tables["precision"].shape), time.strftime("%Y-%m-%d %H:%M:%S")
        self.eval = {"params": params, "counts": counts, "date": date, **tables}
        print(f"DONE (t={time.perf_counter() - start:0.2f}s).")

    def summarize(self) -> None:
        """Print the 12 metrics, or 10 for keypoints, and store them in `stats`."""
        if not self.eval:
            raise RuntimeError("summarize() requires a call to accumulate() first")
        limits, sizes = self.params.maxDets, ("small", "medium", "large")
        if self.params.iouType == "keypoints":
            cases = [*((x, "all") for x in (None, 0.5, 0.75)), (None, "medium"), (None, "large")]
            metrics = product(("Precision", "Recall"), cases)
            self.stats = np.array([self._print_metric(kind, *x, 20) for kind, x in metrics])
            return
        if len(limits) < 3:
            raise ValueError(f"summarize() requires three limits in params.maxDets; got {limits}")
        rows = [
            ("Precision", None, "all", 100),  # as in pycocotools, whatever the limits are
            *(("Precision", threshold, "all", limits[2]) for threshold in (0.5, 0.75)),
            *(("Precision", None, size, limits[2]) for size in sizes),
            *(("Recall", None, "all", limit) for limit in limits[:3]),
            *(("Recall", None, size, limits[2]) for size in sizes),
        ]
        self.stats = np.array([self._print_metric(*row) for row in rows])

    def _print_metric(self, kind: str, threshold: float | None, size: str, limit: int) -> float:
        params, values = self.params, self.eval[kind.lower()]
        span = f"{params.iouThrs[0]:0.2f}:{params.iouThrs[-1]:0.2f}"
        if threshold is not None:
            span, values = f"{threshold:0.2f}", values[np.equal(params.iouThrs, threshold)]
        values = values[..., [a for a, label in enumerate(params.areaRngLbl) if label == size], :]
        values = values[..., np.equal(params.maxDets, limit)]
        mean = float(values[values > -1].mean()) if (values > -1).any() else -1.0
        print(
            f" Average {kind:<10} (A{kind[0]}) @[ IoU={span:<9} | area={size:>6} "
            f"| maxDets={limit:>3} ] = {mean:0.3f}"
        )
        return mean

    def _score(self, source: Any) -> None:
        """`source` is an input of `ik.evaluate`, or detections that were read already."""
        for name in set(_INTERNALS).intersection(dir(self)):
            raise _make_unsupported_error(name)
        params, self.eval, self._evaluated = self.params, {}, None
        normalize_params(params)
        settings = Settings.from_arguments(
            self.measure,
            iou_type=params.iouType,
            thresholds=np.array(params.iouThrs, float),
            recall_points=np.array(params.recThrs, float),
            max_detections=params.maxDets[-1],
        )
        request = Input("truth", self.cocoGt, iou_type=params.iouType)
        truth = read_input(request)
        if not isinstance(source, Instances):
            source = read_input(
                replace(request, role="detection", source=source, ground_truth=truth)
            )
        pair_inputs(truth, source, class_offset=0)
        options = {"class_offset": 0, "match_images_by": "id", "classes": truth.class_ids or None}
        dataset = align_inputs(truth, source, fill_defaults(Options, options))
        dataset = select_rows(dataset, params)
        if params.iouType == "keypoints":
            settings = replace(settings, measure=apply_sigmas(settings.measure, params, dataset))
            if count := int(np.sum(dataset.ground_truth.areas == NO_AREA)):
                message = f"{COUNT_DESCRIPTIONS['objects_with_derived_area']}: {count:,}"
                warnings.warn(message, stacklevel=3)
        if count := len(dataset.detections.shapes.find_invalid_rows()):
            warnings.warn(f"{COUNT_DESCRIPTIONS['detections_invalid']}: {count:,}", stacklevel=3)
        tables = compute_coco_arrays(dataset, settings, params.areaRng, params.maxDets)
        self._evaluated = deepcopy(params), tables


class CocoEvaluator:
    """A replacement for the `CocoEvaluator` of DETR, RT-DETR and torchvision's references.

    Args:
        truth: As for `COCOeval`.
        iou_types: A list of some of "bbox", "segm" and "keypoints".
        measure: As for `COCOeval`.
        coco_gt: The original's name for `truth`.

    Attributes:
        coco_eval: A `COCOeval` for each of `iou_types`.
        img_ids: The images that this process has added.
    """

    def __init__(
        self,
        truth: Any = None,
        iou_types: Sequence[str] = ("bbox",),
        *,
        measure: Measure | str | None = None,
        coco_gt: Any = None,
    ) -> None:
        self.coco_gt = coco_gt if truth is None else truth
        if self.coco_gt is None or isinstance(iou_types, str):
            raise TypeError(
                "CocoEvaluator requires the ground truth and a list of iou_types; "
                f"got {type(self.coco_gt).__name__} and {iou_types!r}"
            )
        self.iou_types, self.measure = list(iou_types), measure
        self.cleanup()

    def cleanup(self) -> None:
        """Remove all predictions, and replace `coco_eval`."""
        self.coco_eval = {
            x: COCOeval(self.coco_gt, None, x, measure=self.measure) for x in self.iou_types
        }
        self.img_ids: list[Any] = []
        self._images: dict[str, list[arrays.ImageArrays]] = {x: [] for x in self.iou_types}
        self._is_synchronized = False

    def update(self, predictions: Mapping[Any, Mapping[str, Any]]) -> None:
        """Add a batch. Of the predictions for one image, the first counts.

        Args:
            predictions: For each image id, "scores" (N,), "labels" (N,), and "xyxy" "boxes" (N, 4)
                or "masks" (N, 1, H, W), which are thresholded at 0.5. "keypoints" (N, K, 3) joins
                "boxes". Tensors may be on any device.
        """
        batch = {x: copy_predictions(predictions, x) for x in self.iou_types}
        for iou_type, images in batch.items():
            self._images[iou_type] += images
        self.img_ids += predictions
        self._is_synchronized = False

    def synchronize_between_processes(self) -> None:
        """Gather and match the predictions of all ranks. Every rank must call this method."""
        shards = gather_objects(self._images)
        for iou_type, evaluator in self.coco_eval.items():
            images: dict[Any, arrays.ImageArrays] = {}
            for image in (x for shard in shards for x in shard[iou_type]):
                images.setdefault(image["image_id"], image)  # a sampler pads with repeats
            detections = arrays.stack_images(
                list(images.values()), "predictions", "detection", get_format(iou_type)
            )
            detections.image_ids = evaluator.params.imgIds = list(images)
            validate_rows(detections)
            if iou_type != "segm":
                detections.areas = detections.shapes.values[:, 2] * detections.shapes.values[:, 3]
            evaluator._score(detections)
        self._is_synchronized = True

    def accumulate(self) -> None:
        """Fill the `eval` of each of `coco_eval`."""
        if not self._is_synchronized:
            raise RuntimeError("accumulate() requires synchronize_between_processes() first")
        for evaluator in self.coco_eval.values():
            evaluator.accumulate()

    def summarize(self) -> None:
        """Print the metrics, and store them in the `stats` of each of `coco_eval`."""
        for iou_type, evaluator in self.coco_eval.items():
            print(f"IoU metric: {iou_type}")
            evaluator.summarize()

    def prepare(
        self, predictions: Mapping[Any, Mapping[str, Any]], iou_type: str
    ) -> list[dict[str, Any]]:
        """Convert predictions to COCO's results.

        Args:
            predictions: As for `update`.
            iou_type: "bbox", "segm" or "keypoints".

        Returns:
            A dict of JSON values for each detection.
        """
        key, column = ("segmentation", "masks") if iou_type == "segm" else ("bbox", "boxes")
        images = copy_predictions(predictions, iou_type)
        if iou_type == "keypoints":
            key = column = "keypoints"
            images = [x | {key: x[key].reshape(len(x[key]), -1)} for x in images if len(x[key])]
        return [
            {"image_id": x["image_id"], "category_id": label, key: shape, "score": score}
            for x in map(arrays.convert_to_lists, images)
            for label, shape, score in zip(x["labels"], x[column], x["scores"], strict=True)
        ]

    def prepare_for_coco_detection(self, predictions: Any) -> list[dict[str, Any]]:
        """Return `prepare(predictions, "bbox")`."""
        return self.prepare(predictions, "bbox")

    def prepare_for_coco_segmentation(self, predictions: Any) -> list[dict[str, Any]]:
        """Return `prepare(predictions, "segm")`."""
        return self.prepare(predictions, "segm")

    def prepare_for_coco_keypoint(self, predictions: Any) -> list[dict[str, Any]]:
        """Return `prepare(predictions, "keypoints")`."""
        return self.prepare(predictions, "keypoints")


def _make_unsupported_error(name: str) -> AttributeError:
    return AttributeError(
        f"ioukit's COCOeval does not support `{name}`: it has no step for single images. For "
        "another overlap, pass measure=. For each match, use ik.evaluate(...).matches(). In a "
        "training loop, use ioukit.compat.coco.CocoEvaluator"
    )
