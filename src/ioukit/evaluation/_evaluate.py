"""`ik.evaluate`: read, align, score."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, Unpack

from ioukit._evaluation_options import (
    Options,
    PathLike,
    ScoringOptions,
    expand_options,
    fill_defaults,
    list_options,
)
from ioukit._measure import Measure
from ioukit.evaluation._align import align_inputs, validate_options
from ioukit.evaluation._data.annotations import Progress, ignore_progress
from ioukit.evaluation._read import read_inputs
from ioukit.evaluation._read.metadata import read_image_list, read_image_sizes
from ioukit.evaluation._result import Evaluation
from ioukit.evaluation._score import score_dataset
from ioukit.evaluation._score.keypoints import apply_reader_sigmas
from ioukit.evaluation._score.protocols import get_default_protocol
from ioukit.evaluation._score.settings import Settings


class CocoObject(Protocol):
    """Such as pycocotools' `COCO`."""

    @property
    def dataset(self) -> Any: ...


class DataFrame(Protocol):
    """Such as pandas' or Polars'."""

    @property
    def columns(self) -> Any: ...


Source = PathLike | CocoObject | DataFrame | Mapping[str, Any] | Sequence[Mapping[str, Any]]


def evaluate(
    truth: Source,
    detections: Source,
    measure: Measure | str | None = None,
    *,
    progress: Progress | None = None,
    **options: Unpack[Options],
) -> Evaluation:
    """Compute mean average precision (mAP) and recall, matching by any measure.

    Args:
        truth: The ground truth: a file, a directory, a YOLO data.yaml, loaded COCO JSON, an object
            with COCO JSON in `.dataset`, a DataFrame or a dict of columns with one row for each
            box, or a list with a dict of arrays for each image, as `AveragePrecision.update` takes.
        detections: Any of those, with scores unless use_scores=False.
        measure: Called with the detection first. By default `iou`, or for keypoints `oks`. Except
            for keypoints, a crowd region always matches by `iof`.
        progress: Called with the name of a stage, the work completed in it and its total.
        **options: See the pages on evaluation and on annotation files.

    Returns:
        The metrics, the matches, and counts of all that was skipped, dropped or repaired.

    >>> truth = [{"boxes": [[0, 0, 10, 10]], "labels": [0]}]
    >>> detections = [{"boxes": [[0, 0, 10, 8]], "labels": [0], "scores": [0.9]}]
    >>> round(ik.evaluate(truth, detections, "giou").summary["AP"], 3)
    0.7
    """
    options, progress = fill_defaults(Options, options), progress or ignore_progress
    # Validate before reading any file, although the default protocol depends on the ground truth.
    rules = {name: x for name, x in options.items() if name in list_options(ScoringOptions)}
    settings = Settings.from_arguments(measure, **rules)
    validate_options(options)
    if options["fmt"] is None:
        options["fmt"] = settings.protocol.default_fmt
    sizes, images = options["image_sizes"], options["images"]
    get_image_size = None if sizes is None else read_image_sizes(sizes)
    options["images"] = None if images is None else read_image_list(images)
    inputs = read_inputs(truth, detections, options, settings.protocol.extra_columns, progress)
    dataset = align_inputs(*inputs, options, get_image_size)
    rules["protocol"] = options["protocol"] or get_default_protocol(rules["iou_type"], dataset).name
    if rules["iou_type"] == "keypoints":
        measure = apply_reader_sigmas(measure, dataset)
    return Evaluation(score_dataset(dataset, Settings.from_arguments(measure, **rules), progress))


expand_options(evaluate, evaluate, Options)
