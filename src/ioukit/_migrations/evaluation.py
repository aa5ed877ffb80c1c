"""Results pickled by releases 0.2.0 and 0.3.0, and the names that the former refer to."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from ioukit.evaluation import Evaluation as Evaluation
from ioukit.evaluation import Matches as Matches
from ioukit.evaluation._data.shapes import Shapes

# They only carry their attributes to `Evaluation.__setstate__`.
Annotations = ClassScore = Joined = Settings = SimpleNamespace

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


def upgrade_result(state: Mapping[str, Any]) -> dict[str, Any]:
    if "version" not in state:
        state = _upgrade_version_1(state)
    objects, detections = state["inputs"]
    frequencies = dict(enumerate(state["class_frequencies"] or []))
    dataset = {name: state[name] for name in ("images", "classes", "counts")}
    return {
        "arguments": state["arguments"]
        | {"iou_type": "segm" if objects["shapes"]["masks"] else "bbox"},
        "inputs": [objects, detections | {"is_ignored_if_unmatched": state["is_exempt"]}],
        "dataset": dataset
        | {"class_ids": list(frequencies), "metadata": {"frequencies": frequencies}},
        "class_scores": state["class_scores"],
    }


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
