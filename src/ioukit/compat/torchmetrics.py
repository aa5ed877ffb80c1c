"""torchmetrics' `MeanAveragePrecision`, computed by ioukit with any measure and shape."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from ioukit._evaluation_options import IouType
from ioukit._geometry.formats import FormatName
from ioukit._measure import Measure, get_measure
from ioukit._utils.names import make_choice_error
from ioukit._utils.validation import validate_integer
from ioukit.compat._coco_summary import summarize_dataset
from ioukit.compat._metric_state import decode_samples, encode_batch, encode_samples
from ioukit.evaluation._data.annotations import NO_AREA, Dataset
from ioukit.evaluation._data.shapes import resolve_fmt
from ioukit.evaluation._match.geometry import check_measure
from ioukit.evaluation._samples import (
    Sample,
    build_dataset,
    copy_batches,
    copy_samples,
    interleave_shards,
    split_samples,
)
from ioukit.evaluation._score.settings import Settings

__all__ = ["MeanAveragePrecision"]

_BACKENDS = ("pycocotools", "faster_coco_eval")


class MeanAveragePrecision(Metric):
    """A replacement for `torchmetrics.detection.MeanAveragePrecision`, with its arguments and keys.

    Args:
        box_format: "xyxy", "xywh" or "cxcywh".
        iou_type: "bbox", "segm", or a tuple of both, which prefixes each key with its type.
        iou_thresholds: By default 0.5 to 0.95 in steps of 0.05.
        rec_thresholds: The recalls at which AP samples precision. By default 101, from 0 to 1.
        max_detection_thresholds: Three limits for each image and class: [1, 10, 100] by default.
        class_metrics: Fill `map_per_class` and `mar_100_per_class`.
        extended_summary: Add `ious`, `precision`, `recall` and `scores`.
        average: "macro" averages over classes, and "micro" treats all classes as one.
        backend: Accepted for compatibility. Neither library is used.
        measure: What to match by. It is called with the detection first.
        fmt: Any ioukit format of the boxes, instead of `box_format`.
        kwargs: The arguments of `torchmetrics.Metric`.

    >>> import torch
    >>> from ioukit.compat.torchmetrics import MeanAveragePrecision
    >>> target = {"boxes": torch.tensor([[0.0, 0, 10, 10]]), "labels": torch.tensor([0])}
    >>> pred = target | {"boxes": torch.tensor([[0.0, 0, 10, 8.2]]), "scores": torch.tensor([0.9])}
    >>> MeanAveragePrecision(measure="giou")([pred], [target])["map"]
    tensor(0.7000)
    """

    is_differentiable = False
    higher_is_better = True
    full_state_update = False
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    warn_on_many_detections = True

    batches: list[Tensor]
    """The images of each update, encoded as bytes, since a metric's state must be tensors."""

    def __init__(
        self,
        box_format: Literal["xyxy", "xywh", "cxcywh"] = "xyxy",
        iou_type: IouType | Sequence[IouType] = "bbox",
        iou_thresholds: list[float] | None = None,
        rec_thresholds: list[float] | None = None,
        max_detection_thresholds: list[int] | None = None,
        class_metrics: bool = False,
        extended_summary: bool = False,
        average: Literal["macro", "micro"] = "macro",
        backend: Literal["pycocotools", "faster_coco_eval"] = "pycocotools",
        *,
        measure: Measure | str = "iou",
        fmt: FormatName | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.iou_type = (iou_type,) if isinstance(iou_type, str) else tuple(iou_type)
        for name, value, choices in (
            *(("iou_type", x, ("bbox", "segm")) for x in self.iou_type or [""]),
            ("box_format", box_format, ("xyxy", "xywh", "cxcywh")),
            ("average", average, ("macro", "micro")),
            ("backend", backend, _BACKENDS),
            ("class_metrics", class_metrics, (False, True)),
            ("extended_summary", extended_summary, (False, True)),
        ):
            if value not in choices:
                raise make_choice_error(name, value, list(map(str, choices)))
        if fmt is not None and box_format not in ("xyxy", fmt):
            raise ValueError(f"give box_format or fmt, not both; got {box_format!r} and {fmt!r}")
        self.box_format, self.measure = resolve_fmt("bbox", fmt or box_format), get_measure(measure)
        # torchmetrics' defaults are rounded to float32, which moves mAP slightly.
        self.iou_thresholds = _fill_default(iou_thresholds, 0.5, 0.95, 10)
        self.rec_thresholds = _fill_default(rec_thresholds, 0, 1, 101)
        limits = [1, 10, 100] if max_detection_thresholds is None else max_detection_thresholds
        if np.shape(limits) != (3,):
            raise ValueError(f"max_detection_thresholds must be three integers; got {limits!r}")
        self.max_detection_thresholds = sorted(
            validate_integer(x, "max_detection_thresholds", minimum=1) for x in limits
        )
        self.class_metrics, self.extended_summary = class_metrics, extended_summary
        self.average = average
        for name in self.iou_type:  # at construction, so that errors precede training
            if name not in ("bbox", "segm"):
                raise make_choice_error("iou_type", name, ("bbox", "segm"))
            check_measure(self._build_settings(name).measure, resolve_fmt(name, self.box_format))
        self.add_state("batches", default=[], dist_reduce_fx=None)

    def update(
        self, preds: Sequence[Mapping[str, Any]], target: Sequence[Mapping[str, Any]]
    ) -> None:
        """Add a batch, as two lists with a dict of tensors, on any device, for each image.

        Args:
            preds: Each has "scores" (N,), integer "labels" (N,), and "boxes" (N, 4) or "masks"
                (N, H, W) or both, according to `iou_type`.
            target: The same without scores. Each may have "iscrowd", "area" and "ignore", as (M,).
        """
        if self.iou_type == ("bbox",) and (batch := copy_batches(preds, target, self.box_format)):
            self.batches.append(encode_batch(batch, self.box_format))
            return
        samples = {
            fmt: copy_samples(_drop_image_ids(preds), _drop_image_ids(target), fmt, {})
            for fmt in self._get_formats().values()
        }
        images = (image for batch in samples.values() for sample in batch for image in sample)
        if any(x["labels"].dtype.kind == "U" for x in images):
            raise TypeError("the labels in preds and target must be integers; got strings")
        self.batches.append(encode_samples(samples))

    def compute(self) -> dict[str, Any]:
        """Evaluate the images added so far, on all ranks.

        Returns:
            torchmetrics' dict of CPU tensors: `map`, `map_50`, `mar_100` and so on, which are -1
            without ground truth, and the observed `classes`.
        """
        samples = self._decode_samples(self.batches)
        datasets = {
            x: _sort_classes(build_dataset(samples[fmt], fmt))
            for x, fmt in self._get_formats().items()
        }
        if len(datasets) > 1:  # as in COCO, an object's size is its mask's
            objects, masks = datasets["bbox"].ground_truth, datasets["segm"].ground_truth.shapes
            assert objects.areas is not None
            assert masks.mask_areas is not None
            areas = np.where(objects.areas == NO_AREA, masks.mask_areas, objects.areas)
            datasets["bbox"] = replace(datasets["bbox"], ground_truth=replace(objects, areas=areas))
        result: dict[str, Any] = {}
        for iou_type, dataset in datasets.items():
            summary = summarize_dataset(
                dataset,
                self._build_settings(iou_type),
                self.max_detection_thresholds,
                merges_classes=self.average == "micro",
                has_class_metrics=self.class_metrics,
                is_extended=self.extended_summary,
                warns_of_limit=self.warn_on_many_detections,
            )
            prefix = f"{iou_type}_" if len(datasets) > 1 else ""
            result |= {prefix + key: value for key, value in summary.items()}
        return result | {"classes": torch.tensor(dataset.classes, dtype=torch.int32)}

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot results of `compute`, as torchmetrics' metrics do.

        Args:
            val: One result or a list of them. By default, the current result.
            ax: The Matplotlib axes to draw on. By default, new ones.

        Returns:
            The figure and the axes.
        """
        return self._plot(val, ax)

    def _sync_dist(
        self, dist_sync_fn: Callable[..., Any] = gather_all_tensors, process_group: Any = None
    ) -> None:
        """Gather once. The base class gathers each batch, and hangs if the ranks' counts differ."""
        group = process_group or self.process_group
        local = encode_samples(self._decode_samples(self.batches))
        if dist_sync_fn is gather_all_tensors:  # this also works for a CPU metric under NCCL
            gathered: list[Any] = [None] * torch.distributed.get_world_size(group)
            torch.distributed.all_gather_object(gathered, local, group)
        else:
            gathered = dist_sync_fn(local.to(self.device), group=group)
        shards = [self._decode_samples([batch]) for batch in gathered]
        samples = {
            fmt: interleave_shards([split_samples(x[fmt]) for x in shards]) for fmt in shards[0]
        }
        self.batches = [encode_samples(samples)]

    def _get_formats(self) -> dict[str, str]:
        return {x: resolve_fmt(x, self.box_format) for x in self.iou_type}

    def _build_settings(self, iou_type: str) -> Settings:
        return Settings.from_arguments(
            self.measure,
            iou_type=iou_type,
            thresholds=self.iou_thresholds,
            max_detections=self.max_detection_thresholds[-1],
            recall_points=self.rec_thresholds,
        )

    def _decode_samples(self, batches: Iterable[Tensor]) -> dict[str, list[Sample]]:
        return decode_samples(batches, self._get_formats().values())


def _sort_classes(dataset: Dataset) -> Dataset:
    """Alignment puts the classes without ground truth last."""
    classes, ranks = np.unique(dataset.classes, return_inverse=True)
    for instances in dataset.ground_truth, dataset.detections:
        instances.class_indices = ranks.astype(np.int32).take(instances.class_indices)
    return replace(dataset, classes=classes.tolist())


def _fill_default(values: list[float] | None, start: float, end: float, count: int) -> list[float]:
    if values is not None:
        return values
    return torch.linspace(start, end, count, dtype=torch.float32, device="cpu").tolist()


def _drop_image_ids(images: Any) -> Any:
    """torchmetrics does not read them, so they may repeat or be anything."""
    if not isinstance(images, Sequence):
        return images
    return [
        {key: x[key] for key in x if key != "image_id"} if isinstance(x, Mapping) else x
        for x in images
    ]
