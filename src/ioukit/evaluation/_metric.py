"""`ik.AveragePrecision`."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self, Unpack

import numpy as np

from ioukit._evaluation_options import ScoringOptions, expand_options
from ioukit._geometry.formats import FormatName
from ioukit._measure import Measure
from ioukit._migrations.states import EVALUATION_VERSION, get_max_detections
from ioukit.evaluation._data.annotations import Id
from ioukit.evaluation._data.shapes import resolve_fmt
from ioukit.evaluation._match.geometry import check_measure
from ioukit.evaluation._read import arrays
from ioukit.evaluation._result import Evaluation
from ioukit.evaluation._samples import (
    Sample,
    build_dataset,
    copy_samples,
    gather_objects,
    interleave_shards,
)
from ioukit.evaluation._score import score_dataset
from ioukit.evaluation._score.protocols import LVIS
from ioukit.evaluation._score.settings import Settings, check_same_settings


class AveragePrecision:
    """Accumulate detections and ground truth batch by batch, and compute mAP.

    max_detections="auto" is resolved by `compute`, over all images. "lvis" needs `ik.evaluate`.

    Args:
        measure: Called with the detection first. By default `iou`, or for keypoints `oks`.
        fmt: The format of all boxes: by default "xyxy", or "kitti" under KITTI's protocol.
        **options: Those of `ik.evaluate` that set how to match and score.

    >>> metric = ik.AveragePrecision("giou")
    >>> target = [{"boxes": [[0, 0, 10, 10]], "labels": [0]}]
    >>> metric.update([{"boxes": [[0, 0, 10, 8]], "labels": [0], "scores": [0.9]}], target)
    >>> metric.compute().summary["AP50"]
    1.0
    """

    def __init__(
        self,
        measure: Measure | str | None = None,
        *,
        fmt: FormatName | None = None,
        **options: Unpack[ScoringOptions],
    ) -> None:
        settings = Settings.from_arguments(measure, **options)
        if settings.protocol.name == LVIS.name:
            raise ValueError(
                "protocol='lvis' requires the fields of an LVIS annotation file. Use ik.evaluate"
            )
        fmt = settings.protocol.default_fmt if fmt is None else fmt
        self._settings, self._fmt = settings, resolve_fmt(settings.options["iou_type"], fmt)
        if settings.options["iou_type"] != "keypoints":  # their count is unknown until `update`
            check_measure(settings.measure, self._fmt)  # so that errors precede training
        self.reset()

    def reset(self) -> None:
        """Remove all images."""
        self._samples: list[Sample] = []
        self._image_ids: set[Id] = set()
        self._max_detections = self._settings.max_detections

    def update(
        self, preds: Sequence[Mapping[str, Any]], target: Sequence[Mapping[str, Any]]
    ) -> None:
        """Add a batch, as two lists with a dict of arrays or tensors for each image.

        With iou_type="segm", "masks" replaces "boxes": binary (N, H, W), or a list of N COCO
        run-length dicts. The metric keeps only their run lengths. With iou_type="keypoints", each
        dict also has "keypoints": (N, K, 3) as x, y and visibility, or (N, K, 2).

        Args:
            preds: Each has "boxes" (N, 4), "scores" (N,) and "labels" (N,). An inverted or
                non-finite box is a false positive. Other formats have other last axes.
            target: Each has "boxes" (M, 4) and "labels" (M,). It may have "iscrowd", "area",
                "difficult" and "ignore", each (M,), and one "image_id".
        """
        if not self._settings.options["use_scores"]:
            with suppress(TypeError, KeyError):  # the reader reports invalid dicts
                preds = [{**x, "scores": np.ones(len(x["labels"]))} for x in preds]
        samples = copy_samples(preds, target, self._fmt, self._settings.protocol.extra_columns)
        if self._settings.options["iou_type"] == "keypoints":
            for count in {x["keypoints"].shape[1] for pair in samples for x in pair} - {0}:
                check_measure(self._settings.measure, f"pose{count}")
        batch_ids: set[Id] = set()
        for index, (detections, objects) in enumerate(samples):
            if len(detections["boxes"]):
                self._settings.protocol.check_columns("detection", detections)
            if len(objects["boxes"]):
                self._settings.protocol.check_columns("truth", objects)
            if (image_id := objects.get("image_id")) is None:
                continue
            if image_id in self._image_ids or image_id in batch_ids:
                raise ValueError(
                    f"target[{index}] has the image_id {image_id!r}, which was added before. "
                    "Give each image its own id. Call reset() between epochs"
                )
            batch_ids.add(image_id)
        self._add_samples(samples)

    def merge(self, *others: "AveragePrecision") -> Self:
        """Add the images of other metrics after these. A repeated `image_id` counts once.

        Args:
            others: Metrics with the same settings. They are not changed.

        Returns:
            This metric.
        """
        for other in others:
            if not isinstance(other, AveragePrecision):
                raise TypeError(f"merge takes AveragePrecision objects; got {type(other).__name__}")
            check_same_settings(self._describe(), other._describe(), "merged metrics")
        self._add_samples([sample for other in others for sample in other._samples])
        return self

    def compute(self, *, gather: bool = True, group: Any = None) -> Evaluation:
        """Evaluate the images added so far, and keep them.

        Args:
            gather: Under `torch.distributed`, include the images of all ranks. Every rank must
                then call this method.
            group: The process group to gather from. By default, all ranks.

        Returns:
            The same result as `ik.evaluate` gives for these images.
        """
        samples = self._samples
        if gather:
            states = gather_objects((self._describe(), samples), group)
            for description, _ in states:
                check_same_settings(self._describe(), description, "the metrics of all ranks")
            samples = interleave_shards([shard for _, shard in states])
        distinct = _deduplicate(samples)
        dataset = build_dataset(distinct, self._fmt)
        dataset.counts["images_repeated"] = len(samples) - len(distinct)
        settings = replace(self._settings, max_detections=self._max_detections)
        return Evaluation(score_dataset(dataset, settings))

    def state_dict(self) -> dict[str, Any]:
        """Return the images added so far, as built-in types that JSON and `torch.load` accept."""
        return {
            "version": EVALUATION_VERSION,
            "fmt": self._fmt,
            "max_detections": self._max_detections,
            "preds": [arrays.convert_to_lists(x) for x, _ in self._samples],
            "target": [arrays.convert_to_lists(x) for _, x in self._samples],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the images with stored ones.

        A metric with max_detections="auto" takes the stored limit until `reset`, so that it
        reproduces the stored metric's result.

        Args:
            state: The result of `state_dict`.
        """
        limit = get_max_detections(state)
        if (state["fmt"] == "mask") != (self._fmt == "mask"):
            expected, actual = ("segm", "bbox") if self._fmt == "mask" else ("bbox", "segm")
            raise ValueError(f"the state must have iou_type={expected!r}; got {actual!r}")
        if state["fmt"] != self._fmt:
            raise ValueError(f"the state must have fmt={self._fmt!r}; got {state['fmt']!r}")
        columns = self._settings.protocol.extra_columns
        samples = copy_samples(state["preds"], state["target"], self._fmt, columns)
        _deduplicate(samples)  # raises before any image is removed
        self.reset()
        self._add_samples(samples)
        if self._max_detections == "auto":
            self._max_detections = limit

    def __getstate__(self) -> dict[str, Any]:
        return {
            "version": EVALUATION_VERSION,
            "arguments": self._settings.to_arguments()
            | ({} if self._fmt == "mask" else {"fmt": self._fmt}),
            "max_detections": self._max_detections,
            "images": self._samples,
        }

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        limit = get_max_detections(state)
        AveragePrecision.__init__(self, **state["arguments"])
        self._add_samples(state["images"])
        self._max_detections = limit

    def _add_samples(self, samples: list[Sample]) -> None:
        """Repeats stay until `compute`, which counts them. A conflict is raised now."""
        image_ids = {objects["image_id"] for _, objects in samples if "image_id" in objects}
        is_new = self._image_ids.isdisjoint(image_ids)
        _deduplicate([*(self._samples[:1] if is_new else self._samples), *samples])
        self._samples.extend(samples)
        self._image_ids |= image_ids

    def _describe(self) -> dict[str, Any]:
        return self._settings.describe() | {
            "max_detections": self._max_detections,
            "fmt": self._fmt,
        }


# Pickles refer to the public module.
AveragePrecision.__module__ = "ioukit.evaluation"
expand_options(AveragePrecision, AveragePrecision.__init__, ScoringOptions)


def _deduplicate(samples: Iterable[Sample]) -> list[Sample]:
    """Keep one sample for each image id: a sampler pads its shards with repeats."""
    distinct: dict[Id, Sample] = {}
    has_ids = set()
    for index, sample in enumerate(samples):
        has_ids.add("image_id" in sample[1])
        if len(has_ids) > 1:
            raise ValueError("either every target or none must have an image_id; got some of each")
        key = sample[1].get("image_id", index)
        if (first := distinct.setdefault(key, sample)) is sample:
            continue
        if arrays.convert_to_lists(first[1]) != arrays.convert_to_lists(sample[1]):
            raise ValueError(
                f"the image_id {key!r} is used for two images with different ground truth"
            )
        # Two forward passes may differ. The choice must not depend on the order of merging.
        distinct[key] = max(first, sample, key=_make_sort_key)
    return list(distinct.values())


def _make_sort_key(sample: Sample) -> tuple[int, str]:
    return len(sample[0]["boxes"]), repr(arrays.convert_to_lists(sample[0]))
