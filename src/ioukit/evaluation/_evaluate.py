"""`ik.evaluate`: read, align, score."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from ioukit._geometry.formats import FormatName
from ioukit._measure import Measure
from ioukit.evaluation._alignment import AlignmentOptions, align_inputs
from ioukit.evaluation._annotations import Id, IouType, Progress, ignore_progress
from ioukit.evaluation._protocols import ProtocolName, get_default_protocol
from ioukit.evaluation._readers import Input, read_inputs
from ioukit.evaluation._readers.metadata import read_image_list, read_image_sizes
from ioukit.evaluation._result import Evaluation
from ioukit.evaluation._scoring import score_dataset
from ioukit.evaluation._settings import MaxDetections, RecallPoints, Settings, Thresholds

PathLike = str | os.PathLike[str]
Source = PathLike | Mapping[str, Any] | Sequence[Mapping[str, Any]]
ClassNames = PathLike | Iterable[str] | Mapping[Any, str] | None


def evaluate(
    truth: Source,
    detections: Source,
    measure: Measure | str = "iou",
    *,
    iou_type: IouType = "bbox",
    protocol: ProtocolName | None = None,
    thresholds: Thresholds = None,
    max_detections: MaxDetections = "auto",
    inclusive: bool | None = None,
    recall_points: RecallPoints = None,
    use_crowds: bool = True,
    fmt: FormatName | None = None,
    truth_format: str | None = None,
    detection_format: str | None = None,
    truth_names: ClassNames = None,
    detection_names: ClassNames = None,
    image_sizes: PathLike | Mapping[str, Sequence[float]] | Sequence[float] | None = None,
    images: PathLike | Iterable[Id] | None = None,
    split: str | None = None,
    classes: Iterable[Id] | None = None,
    class_offset: int | None = None,
    match_images_by: Literal["id", "name"] | None = None,
    progress: Progress | None = None,
) -> Evaluation:
    """Compute mean average precision (mAP) and recall, matching by any measure.

    Args:
        truth: The ground truth: a file, a directory, a YOLO data.yaml, loaded COCO JSON, or a list
            with a dict of arrays for each image, as `AveragePrecision.update` takes.
        detections: A file, a directory, loaded COCO JSON, or a list of dicts of arrays.
        measure: Called with the detection first. A crowd region always matches by `iof`.
        iou_type: "bbox" measures boxes. "segm" measures masks: each COCO `segmentation`, or the
            "masks" in each dict of arrays.
        protocol: "coco", "lvis", "voc07", "voc12" or "dota". By default "lvis" if the ground truth
            has LVIS's fields, and otherwise "coco".
        thresholds: By default 0.5 to 0.95 in steps of 0.05 for COCO and LVIS, and otherwise 0.5.
            A dict gives each class one threshold.
        max_detections: The limit for each image and class (under LVIS, for each image), or None.
            Under COCO, "auto" is 100, or no limit if an image has over 100 objects of one class.
        inclusive: Count both end pixels of an axis-aligned box, which adds 1 to each side. By
            default only the VOC protocols do.
        recall_points: Where AP samples precision: 11, 40 (KITTI's), 101, "all", or a list of
            recalls. By default, the protocol's.
        use_crowds: If False, crowd regions are ordinary objects, as CVAT's brush masks need.
        fmt: The format of arrays ("xyxy" by default), of plain text, and of a COCO `bbox` that
            does not have four numbers.
        truth_format: The columns of text files: "yolo", "yolo-seg", "yolo-pose", "yolo-obb",
            "dota", or for `class coordinates` a format such as "xywh" or "cxcywh-relative".
            "coco" and "voc" are recognized by their extensions.
        detection_format: The same, or "voc-results", or "ultralytics" for its predictions.json.
        truth_names: The names of numbered classes: a list, a dict, a file with one on each line,
            a YOLO data.yaml, or a COCO file, which names the images too.
        detection_names: The same for the detections.
        image_sizes: For normalized coordinates, if neither input has sizes: a directory of images,
            a CSV file, a dict of (width, height) by name, or one (width, height).
        images: Evaluate only these: a list of names or ids, or a file with one on each line.
        split: Evaluate only this split of a data.yaml ("val" by default) or of a directory.
        classes: Evaluate only these classes, by their names or ids in the ground truth.
        class_offset: Added to each detection's class number. Any value, 0 too, skips the check of
            class numbers against geometry.
        match_images_by: Whether the detections' image ids are the ground truth's ids or file names.
        progress: Called with the name of a stage, the work completed in it and its total.

    Returns:
        The metrics, the matches, and counts of all that was skipped, dropped or repaired.

    >>> truth = [{"boxes": [[0, 0, 10, 10]], "labels": [0]}]
    >>> detections = [{"boxes": [[0, 0, 10, 8]], "labels": [0], "scores": [0.9]}]
    >>> round(ik.evaluate(truth, detections, "giou").summary["AP"], 3)
    0.7
    """
    rules = thresholds, max_detections, inclusive, recall_points, use_crowds
    # Validate before reading any file, although the default protocol depends on the ground truth.
    settings = Settings.from_arguments(measure, "coco" if protocol is None else protocol, *rules)
    options = AlignmentOptions(
        get_image_size=None if image_sizes is None else read_image_sizes(image_sizes),
        images=None if images is None else read_image_list(images),
        split=split,
        classes=classes,
        class_offset=class_offset,
        match_images_by=match_images_by,
    )
    progress = progress or ignore_progress
    inputs = read_inputs(
        Input("truth", truth, truth_format, truth_names, fmt, progress, iou_type),
        Input("detection", detections, detection_format, detection_names, fmt, progress, iou_type),
        split,
    )
    dataset = align_inputs(*inputs, options)
    if protocol is None:
        settings = Settings.from_arguments(measure, get_default_protocol(dataset).name, *rules)
    return Evaluation(dataset, score_dataset(dataset, settings, progress))
