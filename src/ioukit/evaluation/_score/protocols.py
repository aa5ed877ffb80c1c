"""The registry of protocols, with those of COCO, LVIS, Pascal VOC and DOTA."""

from typing import Any

import numpy as np

from ioukit._backends.host import argsort_descending
from ioukit._utils.names import make_choice_error
from ioukit._utils.typing import Array
from ioukit.evaluation._data.annotations import Dataset
from ioukit.evaluation._data.names import find_indices
from ioukit.evaluation._match.greedy import CURVE_RECALLS, ClassScore, MatchTask
from ioukit.evaluation._match.kernels import group_rows
from ioukit.evaluation._score.base import Metrics, Protocol, ThresholdLookup
from ioukit.evaluation._score.kitti import KITTI, KITTI_RECALLS

# Real overlaps and recalls fall exactly on these values, so each is the reference
# implementation's to the last bit. MATLAB's 0:0.1:1 has 0.6 and 0.7 exactly, and 3 * 0.1.
_COCO_THRESHOLDS = tuple(np.linspace(0.5, 0.95, 10).tolist())
_VOC_KIT_RECALLS = (0, 0.1, 0.2, 3 * 0.1, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1)
_DOTA_KIT_RECALLS = tuple(np.linspace(0, 1, 11).tolist())
RECALL_POINTS_BY_COUNT = {
    11: _VOC_KIT_RECALLS,
    40: KITTI_RECALLS,
    101: tuple(CURVE_RECALLS.tolist()),
}


class CocoProtocol(Protocol):
    def resolve_max_detections(self, dataset: Dataset) -> int | None:
        """Remove the limit where it would keep a perfect detector from full recall."""
        objects = dataset.ground_truth
        pairs = dataset.encode_pairs(objects.image_indices, objects.class_indices)
        if objects.is_crowd is not None:
            pairs = pairs[~objects.is_crowd]
        max_count = np.unique_counts(pairs).counts.max(initial=0)
        return None if max_count > (self.max_detections or 0) else self.max_detections


class LvisProtocol(Protocol):
    """Federated evaluation: each class is scored only on the images where it was verified."""

    def is_default_for(self, dataset: Dataset) -> bool:
        return "negative_classes" in dataset.metadata

    def match(self, task: MatchTask) -> list[ClassScore]:
        if not self.is_default_for(dataset := task.dataset):
            raise ValueError(
                "protocol='lvis' requires a COCO file whose images have `neg_category_ids` and "
                "`not_exhaustive_category_ids`; the ground truth has neither"
            )
        objects, detections = dataset.ground_truth, dataset.detections
        # The limit applies to each image over all classes, before any other rule.
        order = argsort_descending(dataset.scores).astype(np.int32)
        order, starts = group_rows(detections.image_indices, order, len(dataset.images))
        ranks = np.empty(len(order), np.int64)
        ranks[order] = np.arange(len(order)) - starts[detections.image_indices[order]]
        is_kept = ranks < (task.max_detections or len(order))

        pairs = dataset.encode_pairs(detections.image_indices, detections.class_indices)
        positive_pairs = dataset.encode_pairs(objects.image_indices, objects.class_indices)
        negative_pairs = _encode_table(dataset, "negative_classes")
        is_verified = np.isin(pairs, np.append(positive_pairs, negative_pairs))
        is_non_exhaustive = np.isin(pairs, _encode_table(dataset, "non_exhaustive_classes"))
        detections.is_ignored_if_unmatched = is_kept & (~is_verified | is_non_exhaustive)
        is_listed = detections.class_indices < len(dataset.classes)
        dataset.counts.update(
            detections_over_limit=int((is_listed & ~is_kept).sum()),
            detections_unverified=int((is_listed & is_kept & ~is_verified).sum()),
        )
        rows = np.flatnonzero(is_kept & is_verified).astype(np.int32)
        return super().match(task._replace(max_detections=None, detection_rows=rows))

    def compute_summary(
        self, dataset: Dataset, scores: list[ClassScore], find_threshold: ThresholdLookup
    ) -> Metrics:
        metrics = self.compute_metrics(scores, find_threshold)
        frequencies = list(map(dataset.metadata["frequencies"].get, dataset.class_ids))
        for group in "rcf":
            members = [scores[i] for i, frequency in enumerate(frequencies) if frequency == group]
            metrics[f"AP{group}"] = self.compute_metrics(members, find_threshold)["AP"]
        return metrics


def _encode_table(dataset: Dataset, name: str) -> Array:
    """Return the (image, class) pairs of a table that lists class ids by image id."""
    rows = [dataset.metadata[name][image_id] or [] for image_id in dataset.image_ids]
    image_indices = np.repeat(np.arange(len(rows)), list(map(len, rows)))
    class_indices = find_indices((x for row in rows for x in row), dataset.class_ids)
    return np.asarray(dataset.encode_pairs(image_indices, class_indices)[class_indices >= 0])


_COCO_RULES: dict[str, Any] = {
    "thresholds": _COCO_THRESHOLDS,
    "recall_points": RECALL_POINTS_BY_COUNT[101],
    "uses_areas": True,
    "prefers_unmatched": True,
}
COCO = CocoProtocol(
    name="coco", max_detections=100, iou_types=("bbox", "segm", "keypoints"), **_COCO_RULES
)
LVIS = LvisProtocol(name="lvis", has_class_rules=True, max_detections=300, **_COCO_RULES)
VOC07 = Protocol(
    name="voc07", recall_points=_VOC_KIT_RECALLS, ignores_difficult=True, is_inclusive=True
)
VOC12 = Protocol(name="voc12", recall_points="all", ignores_difficult=True, is_inclusive=True)
DOTA = Protocol(
    name="dota", recall_points=_DOTA_KIT_RECALLS, ignores_difficult=True, is_strict=True
)
PROTOCOLS: dict[str, Protocol] = {x.name: x for x in (COCO, LVIS, VOC07, VOC12, DOTA, KITTI)}


def get_protocol(name: str) -> Protocol:
    if isinstance(name, str) and name in PROTOCOLS:
        return PROTOCOLS[name]
    hint = "'voc07' is 11-point AP, and 'voc12' is all-point AP" if name == "voc" else None
    raise make_choice_error("protocol", name, PROTOCOLS, hint)


def get_default_protocol(iou_type: str, dataset: Dataset | None = None) -> Protocol:
    """Return the protocol that a data set selects, or else the first that has `iou_type`."""
    by_dataset = [x for x in PROTOCOLS.values() if dataset and x.is_default_for(dataset)]
    by_type = [x for x in PROTOCOLS.values() if iou_type in x.iou_types]
    return [*by_dataset, *by_type, COCO][0]
