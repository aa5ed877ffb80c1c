"""The ground truth and the detections, as columns with one row for each shape."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self

import numpy as np

from ioukit._utils.typing import Array
from ioukit.evaluation._data.shapes import Shapes

Id = int | str
Role = Literal["truth", "detection"]
"""Also the prefix of an input's options, as in `truth_format`."""
Progress = Callable[[str, int, int], object]
"""Called with the name of a stage, the work completed in it and its total."""

NO_AREA = -np.inf
"""Marks an object without a declared area. COCO files can declare NaN."""

NO_SCORES_HINT = "To evaluate without scores, give use_scores=False (--no-scores)"

COUNT_DESCRIPTIONS = {
    "files_skipped": "Files skipped as not being labels",
    "images_repeated": "Repeated images, counted once",
    "images_not_selected": "Images outside the selection, skipped",
    "images_not_found": "Selected images that neither input has, skipped",
    "images_rejected": "Images that Ultralytics rejects for their type, size or labels, skipped",
    "images_without_labels": "Images without a label file, taken to have no objects",
    "images_matched_ignoring_case": "Images matched by ignoring letter case",
    "classes_repeated": "Repeated category ids, counted once",
    "polygon_rows": "Polygon rows, read as their bounding boxes",
    "pose_rows": "Pose rows, read without their keypoints",
    "tracking_rows": "Tracking rows, read without their track ids",
    "polygons_truncated": "Polygons of an odd length, read without their last number",
    "quadrilaterals_crossed": "Quadrilaterals with crossed edges, measured as simple ones",
    "dont_care_rows": "DontCare rows, not scored",
    "objects_with_unused_scores": "Objects read without their scores",
    "detections_without_scores": "Detections without a score, given the score 1",
    "objects_repeated": "Repeated label rows, dropped",
    "objects_of_unlisted_images": "Objects of unlisted images, skipped",
    "objects_of_unlisted_classes": "Objects of unlisted classes, skipped",
    "objects_not_selected": "Objects outside the selected images or classes, skipped",
    "objects_rejected": "Objects of rejected images, skipped",
    "objects_crowd": "Crowd objects, not scored (see --no-crowds)",
    "objects_ignored": "Objects marked as ignored or difficult, not scored",
    "objects_with_unused_ignore": "Objects scored despite `ignore`, as in pycocotools",
    "objects_with_unused_rotation": "Objects read without their CVAT `rotation` attribute",
    "objects_with_unused_angle": "Objects read without their angle (see --fmt)",
    "objects_with_unscored_keypoints": "Objects scored without their keypoints",
    "objects_without_keypoints": "Objects without a labelled keypoint, not scored",
    "objects_with_derived_area": "Objects without an area, given 0.53 times their box's",
    "objects_as_bounding_boxes": "Oriented objects, read as their bounding boxes",
    "objects_as_rectangles": "Objects without a polygon, read as their filled boxes",
    "objects_invalid": "Inverted or non-finite objects, which match nothing",
    "objects_with_invalid_area": "Objects with a negative or infinite area, ignored",
    "detections_of_unlisted_classes": "Detections of unlisted classes, skipped",
    "detections_not_selected": "Detections outside the selected images or classes, skipped",
    "detections_rejected": "Detections on rejected images, skipped",
    "objects_with_empty_masks": "Objects with an empty mask, which match nothing",
    "detections_with_empty_masks": "Detections with an empty mask, which match nothing",
    "detections_with_unscored_keypoints": "Detections scored without their keypoints",
    "detections_as_keypoint_bounds": "Detections without a box, given their keypoints' bounds",
    "detections_with_unscored_masks": (
        "Detections scored as boxes, although both inputs have masks (see --iou-type segm)"
    ),
    "detections_with_unused_angle": "Detections read without their angle (see --fmt)",
    "detections_as_rectangles": "Detections without a mask, read as their filled boxes",
    "detections_invalid": "Inverted or non-finite detections, which match nothing",
    "detections_unverified": "Detections of classes not verified in their image, ignored",
    "detections_too_low": "Detections with a 2-D height under 25, neither true nor false",
    "detections_over_limit": "Detections beyond max_detections, dropped",
}
"""The keys of `Evaluation.counts`."""


def ignore_progress(stage: str, completed: int, total: int) -> None:
    pass


def format_option(name: str) -> str:
    """Return an option's name in both Python and command-line syntax."""
    return f"{name}= (--{name.replace('_', '-')})"


def format_sample(items: Sequence[object]) -> str:
    """Return the first three items, for an error message."""
    return ", ".join(map(repr, items[:3])) + (", ..." if len(items) > 3 else "") or "none"


def check_unmasked(values: Any, name: str) -> None:
    """Converting a masked array, or a list of them, would expose the masked values."""
    for item in values if isinstance(values, (list, tuple)) else [values]:
        if isinstance(item, np.ma.MaskedArray) and np.ma.is_masked(item):
            raise ValueError(f"{name} has masked entries. Remove them, or fill them with .filled()")


def take_flags(flags: Array | None, rows: Array) -> Array:
    return np.zeros(len(rows), bool) if flags is None else flags.take(rows)


@dataclass(frozen=True)
class SourceFormat:
    """What validation and alignment need to know about the format of an input."""

    class_namespace: str
    """Class numbers are comparable only between inputs that have the same namespace."""
    is_array: bool = False
    """Arrays are taken as declared: no check compares them with other interpretations."""
    allows_invalid_objects: bool = False
    """Inverted or non-finite ground truth is scored, not refused."""
    score_column: Literal["second", "last"] | None = None
    """The position of the score, in formats whose columns the user declares."""
    has_bounding_boxes: bool = False
    """The detections predict the bounding boxes of oriented objects."""


@dataclass
class Instances:
    """Objects or detections. Each array has shape (N,)."""

    image_indices: Array
    class_indices: Array
    shapes: Shapes
    scores: Array | None = None
    areas: Array | None = None
    """The declared areas, or NO_AREA."""
    is_crowd: Array | None = None
    is_difficult: Array | None = None
    positions: Array | None = None
    """Each row's index within its own file or image, where that is not the row's index."""
    is_ignored: Array | None = None
    """The object is neither a true positive nor a miss, under every protocol."""
    is_ignored_if_unmatched: Array | None = None
    """The detection is never a false positive."""
    extra_columns: dict[str, Array] = field(default_factory=dict)
    """Columns of shape (N, ...) that only one format or protocol uses."""

    def __len__(self) -> int:
        return len(self.class_indices)

    def get_columns(self) -> dict[str, Any]:
        return {column.name: getattr(self, column.name) for column in fields(Instances)}

    def take(self, rows: Array) -> Self:
        columns = self.get_columns()
        extra_columns = {name: x[rows] for name, x in columns.pop("extra_columns").items()}
        columns = {name: x.take(rows) for name, x in columns.items() if x is not None}
        columns.setdefault("positions", rows)
        return replace(self, **columns, extra_columns=extra_columns)


@dataclass(kw_only=True)
class Annotations(Instances):
    """One input as it was read, with its own lists of images and classes."""

    source: str
    """The input's name in error messages."""
    source_format: SourceFormat
    locate: Callable[[int], str]
    """Return the file and the line or record of a row."""
    is_normalized: bool = False
    has_masks: bool = False
    """The input has masks, whether or not they were read."""
    image_ids: Sequence[Id] | None = None
    image_names: Sequence[str] | None = None
    """Relative paths, without the extension."""
    image_sizes: Array | None = None
    """(images, 2): the width and height, or NaN."""
    lists_all_images: bool = True
    rejected_images: frozenset[str] = frozenset()
    """The names of listed images to skip, together with the detections on them."""
    is_directory: bool = False
    is_single_split: bool = False
    """The reader has applied the `split` option."""
    class_ids: Sequence[Id] | None = None
    class_names: Sequence[str] | None = None
    class_table: dict[str, str] | None = None
    """For detections that have names: the name of each of `classes` as text, and of unused ids."""
    lists_all_classes: bool = False
    metadata: dict[str, Any] = field(default_factory=dict)
    """Fields that only a protocol reads, as built-in types, by the ids in the file."""
    counts: Counter[str] = field(default_factory=Counter)
    notes: tuple[str, ...] = ()

    @property
    def images(self) -> Sequence[Id]:
        return self.image_names or self.image_ids or []

    @property
    def classes(self) -> Sequence[Id]:
        return self.class_names or self.class_ids or []

    def copy(self) -> Self:
        """Return a copy whose dicts may be changed. It shares the arrays."""
        names = "counts", "extra_columns", "metadata"
        return replace(self, **{name: getattr(self, name).copy() for name in names})

    def take(self, rows: Array) -> Self:
        locate = self.locate
        return replace(super().take(rows), locate=lambda row: locate(rows[row])).copy()

    def take_images(self, indices: Array) -> Self:
        """Keep the images at some ascending indices."""
        subset = self.take(np.flatnonzero(np.isin(self.image_indices, indices)))
        subset.image_indices = np.searchsorted(indices, subset.image_indices).astype(np.int32)
        if self.image_ids is not None:
            subset.image_ids = [self.image_ids[i] for i in indices]
        if self.image_names is not None:
            subset.image_names = [self.image_names[i] for i in indices]
        if self.image_sizes is not None:
            subset.image_sizes = self.image_sizes[indices]
        return subset

    def convert_to_pixels(self) -> Self:
        """Multiply each row's normalized coordinates by the size of its image."""
        assert self.image_sizes is not None
        sizes, columns = self.image_sizes[self.image_indices], dict(self.extra_columns)
        if "keypoints" in columns:
            columns["keypoints"] = columns["keypoints"] * np.c_[sizes, np.ones(len(sizes))][:, None]
        shapes = self.shapes.scale(sizes)
        return replace(self, shapes=shapes, extra_columns=columns, is_normalized=False)

    def locate_class(self, index: int) -> str:
        return self._locate_first(self.class_indices == index)

    def locate_image(self, index: int) -> str:
        return self._locate_first(self.image_indices == index)

    def _locate_first(self, mask: Array) -> str:
        return self.locate(int(mask.argmax())) if mask.any() else self.source


def convert_to_detections(annotations: Annotations) -> Annotations:
    """Give every row the score 1, and drop the columns that only objects have."""
    columns = Instances(
        annotations.image_indices,
        annotations.class_indices,
        annotations.shapes,
        np.ones(len(annotations)),
        annotations.areas if annotations.scores is not None else None,
        positions=annotations.positions,
        extra_columns=annotations.extra_columns,
    )
    detections = replace(annotations, **columns.get_columns())
    if (ids := detections.class_ids) is not None and (names := detections.class_names) is not None:
        detections.class_table = dict(zip(map(str, ids), names, strict=True))
        detections.class_names = None
    return detections


@dataclass
class Dataset:
    """Both inputs in pixels, with indices into the same lists of images and classes."""

    ground_truth: Instances
    detections: Instances
    """A skipped detection has the class index len(classes)."""
    images: list[Id]
    """In the order that breaks ties between scores."""
    classes: list[Id]
    counts: Counter[str] = field(default_factory=Counter)
    notes: tuple[str, ...] = ()
    image_ids: Sequence[Id] = ()
    class_ids: Sequence[Id] = ()
    """The ground truth's own ids of the first images and classes, if it has any."""
    metadata: dict[str, Any] = field(default_factory=dict)
    before_selection: "Dataset | None" = None
    """Until a protocol has prepared it: the data set with the classes that `classes` omits."""
    image_sizes: Array | None = None
    """(images, 2): the width and height, or NaN."""

    @property
    def scores(self) -> Array:
        assert self.detections.scores is not None
        return self.detections.scores

    def encode_pairs(self, image_indices: Array, class_indices: Array) -> Array:
        codes: Array = image_indices.astype(np.int64) * (len(self.classes) + 1) + class_indices
        return codes
