"""The pickled state of an `Evaluation`: built-in types, NumPy arrays and the measure."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from ioukit._backends.masks import CompressedMasks
from ioukit.evaluation._annotations import Dataset, Instances
from ioukit.evaluation._scoring import ClassScore, Scores
from ioukit.evaluation._settings import Settings
from ioukit.evaluation._shapes import Shapes

STATE_VERSION = 3
"""Release 0.2.0's states have no version, and count as version 1."""

_VERSION_1_COLUMNS = {
    "image": "image_indices",
    "label": "class_indices",
    "scores": "scores",
    "area": "areas",
    "crowd": "is_crowd",
    "difficult": "is_difficult",
    "position": "positions",
}
_VERSION_1_SCORES = {
    "objects": "object_rows",
    "counted": "is_counted",
    "detections": "detection_rows",
    "candidates": "candidate_indices",
    "partners": "matched_objects",
    "ap": "ap",
    "recall": "recall",
    "capped_recall": "limited_recall",
    "curve": "curve",
}


def get_state_version(state: Mapping[str, Any]) -> int:
    version: int = state.get("version", 1)
    if version > STATE_VERSION:
        raise ValueError(
            f"the stored state has version {version}, and this release of ioukit reads versions "
            f"up to {STATE_VERSION}. Upgrade ioukit"
        )
    return version


def encode_result(dataset: Dataset, scores: Scores) -> dict[str, Any]:
    inputs = dataset.ground_truth, dataset.detections
    return {
        "version": STATE_VERSION,
        "arguments": scores.settings.to_arguments(),
        "inputs": [x.get_columns() | {"shapes": _encode_shapes(x.shapes)} for x in inputs],
        "images": dataset.images,
        "classes": dataset.classes,
        "class_frequencies": dataset.class_frequencies,
        "class_scores": list(map(vars, scores.by_class)),
        "is_exempt": scores.is_exempt,
        "counts": dict(scores.counts),
        "notes": scores.notes,
    }


def decode_result(state: Mapping[str, Any]) -> tuple[Dataset, Scores]:
    """Restore the stored metrics. Scoring again could give other values in a later release."""
    if get_state_version(state) == 1:
        state = _upgrade_version_1(state)
    ground_truth, detections = (
        Instances(**(columns | {"shapes": _decode_shapes(columns["shapes"])}))
        for columns in state["inputs"]
    )
    dataset = Dataset(ground_truth, detections, state["images"], state["classes"])
    dataset.class_frequencies = state["class_frequencies"]
    return dataset, Scores(
        Settings.from_arguments(**state["arguments"]),
        [ClassScore(**fields) for fields in state["class_scores"]],
        state["is_exempt"],
        Counter(state["counts"]),
        state.get("notes", ()),
    )


def _encode_shapes(shapes: Shapes) -> dict[str, Any]:
    return vars(shapes) | {"masks": shapes.masks and shapes.masks._asdict()}


def _decode_shapes(fields: dict[str, Any]) -> Shapes:
    if masks := fields.get("masks"):
        fields = fields | {"masks": CompressedMasks(**masks)}
    return Shapes(**fields)


def _upgrade_version_1(state: Mapping[str, Any]) -> dict[str, Any]:
    def rename_fields(stored: object, names: dict[str, str]) -> dict[str, Any]:
        return {new: getattr(stored, old) for old, new in names.items()}

    joined, scores = state["_joined"], state["_scores"].values()
    over_limit_count = len(joined.detections.label) - sum(len(x.detections) for x in scores)
    return {
        "arguments": vars(state["_settings"]),
        "inputs": [
            rename_fields(x, _VERSION_1_COLUMNS)
            | {"shapes": vars(Shapes.from_arrays(x.fmt, [x.coordinates]))}
            for x in (joined.truth, joined.detections)
        ],
        "images": joined.images,
        "classes": joined.classes,
        "class_frequencies": None,
        "class_scores": [rename_fields(x, _VERSION_1_SCORES) for x in scores],
        "is_exempt": None,
        "counts": {"detections_over_limit": over_limit_count},
    }
