"""A protocol or a reader needs only a registry entry, and an option only its declaration."""

import inspect
import pickle

import numpy as np
import pytest
from typer.main import get_command

import ioukit as ik
from ioukit._evaluation_options import Options, ScoringOptions, list_options
from ioukit.cli._app import app
from ioukit.evaluation._read import READERS, Reader, arrays
from ioukit.evaluation._score.base import Protocol
from ioukit.evaluation._score.protocols import PROTOCOLS

IMAGE = {"boxes": [[0, 0, 9, 9], [20, 0, 29, 9]], "labels": [0, 0], "scores": [0.9, 0.8]}


class VisibleProtocol(Protocol):
    def prepare_dataset(self, dataset, options):
        objects = dataset.ground_truth
        objects.is_ignored = objects.extra_columns["occlusion"].max(axis=1) > 0.5

    def compute_metrics(self, scores, find_threshold):
        return {"AR": super().compute_metrics(scores, find_threshold)["AR1"]}


def test_a_protocol_owns_its_columns_and_keys(monkeypatch):
    columns = {"occlusion": (2,)}
    protocol = VisibleProtocol(
        name="visible", recall_points="all", extra_columns=columns, table_keys=("AR",)
    )
    monkeypatch.setitem(PROTOCOLS, "visible", protocol)
    empty = {"boxes": [], "labels": [], "scores": [], "occlusion": np.empty((0, 2))}
    preds, target = [IMAGE, empty], [IMAGE | {"occlusion": [[0, 0], [0, 1]]}, empty]
    metric, restored = (ik.AveragePrecision(protocol="visible") for _ in range(2))
    metric.update(preds, target)
    restored.load_state_dict(metric.state_dict())
    result = pickle.loads(pickle.dumps(ik.evaluate(target, preds, protocol="visible")))
    assert result.summary == restored.compute().summary == {"AR": 1}
    assert str(result).split()[:4] == ["Class", "Objects", "Detections", "AR"]
    with pytest.raises(ValueError, match=r"'occlusion'\] must have shape \(2, 2\)"):
        metric.update([IMAGE], [IMAGE | {"occlusion": [0, 0]}])


def test_a_reader_recognizes_its_own_objects(monkeypatch):
    def read_iterator(request):
        images = arrays.copy_images(list(request.source), request.name, request.role, "xyxy", {})
        return arrays.stack_images(images, request.name, request.role, "xyxy")

    reader = Reader(read_iterator, lambda request: hasattr(request.source, "__next__"))
    monkeypatch.setitem(READERS, "iterator", reader)
    assert ik.evaluate(iter([IMAGE]), [IMAGE]).summary["AP"] == 1


@pytest.mark.parametrize(
    ("function", "group"), [(ik.evaluate, Options), (ik.AveragePrecision, ScoringOptions)]
)
def test_every_option_is_in_the_signature_the_docstring_and_the_command(function, group):
    help_texts = {x.name: getattr(x, "help", "") for x in get_command(app).commands["eval"].params}
    for name, option in list_options(group).items():
        assert inspect.signature(function).parameters[name].default == option.default
        assert help_texts[name]
        assert f"{name}: {help_texts[name]}" in function.__doc__
    with pytest.raises(TypeError, match="unexpected keyword argument 'threshold'"):
        function(*[[IMAGE]] * 2 * (group is Options), threshold=0.5)
