"""The pickled state of an `Evaluation`: built-in types, NumPy arrays and the measure."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from ioukit._backends.masks import CompressedMasks
from ioukit._migrations.states import EVALUATION_VERSION, get_state_version
from ioukit.evaluation._data.annotations import Dataset, Instances
from ioukit.evaluation._data.shapes import Shapes
from ioukit.evaluation._match.greedy import ClassScore
from ioukit.evaluation._score import Scores
from ioukit.evaluation._score.settings import Settings


def encode_result(scores: Scores) -> dict[str, Any]:
    dataset: dict[str, Any] = vars(scores.dataset) | {"counts": dict(scores.dataset.counts)}
    inputs = dataset.pop("ground_truth"), dataset.pop("detections")
    return {
        "version": EVALUATION_VERSION,
        "arguments": scores.settings.to_arguments(),
        "inputs": [x.get_columns() | {"shapes": _encode_shapes(x.shapes)} for x in inputs],
        "dataset": dataset,
        "class_scores": list(map(vars, scores.by_class)),
    }


def decode_result(state: Mapping[str, Any]) -> Scores:
    """Restore the stored metrics. Scoring again could give other values in a later release."""
    if get_state_version(state) < EVALUATION_VERSION:
        from ioukit._migrations.evaluation import upgrade_result

        state = upgrade_result(state)
    objects, detections = (
        Instances(**x | {"shapes": _decode_shapes(x["shapes"])}) for x in state["inputs"]
    )
    dataset = Dataset(objects, detections, **state["dataset"])
    dataset.counts = Counter(dataset.counts)
    by_class = [ClassScore(**fields) for fields in state["class_scores"]]
    return Scores(dataset, Settings.from_arguments(**state["arguments"]), by_class)


def _encode_shapes(shapes: Shapes) -> dict[str, Any]:
    return vars(shapes) | {"masks": shapes.masks and shapes.masks._asdict()}


def _decode_shapes(fields: dict[str, Any]) -> Shapes:
    if masks := fields.get("masks"):
        fields = fields | {"masks": CompressedMasks(**masks)}
    return Shapes(**fields)
