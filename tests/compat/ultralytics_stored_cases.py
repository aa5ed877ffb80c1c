"""Adapted models that earlier releases stored. test_ultralytics.py runs this file.

Release 0.3.0's own assigner broke ties unlike Ultralytics. So version 2's expected box losses are
those of that release with Ultralytics' assignment, and are lower by a relative 1e-4.
"""

import pickle

import pytest

from ioukit.compat.ultralytics import set_assigner
from tests.stored.expectations import DIRECTORIES, assert_matches, read_expected
from tests.stored.probes import IMAGES, YOLO_BATCH, probe_ultralytics

pytestmark = pytest.mark.parametrize("directory", DIRECTORIES, ids=lambda path: path.name)


def load_model(directory):
    return pickle.loads((directory / "ultralytics.pickle").read_bytes())


def test_model_loads_and_survives_another_round_trip(directory):
    model = load_model(directory)
    for stored in pickle.loads(pickle.dumps(model)), model:
        assert_matches(probe_ultralytics(stored), read_expected(directory, "ultralytics"))


def test_new_measure_replaces_the_stored_one(directory):
    model, rebuilt = load_model(directory), load_model(directory)
    rebuilt.criterion = None
    for stored in model, rebuilt:
        set_assigner(stored, "kld")
    actual, expected = (x(YOLO_BATCH)[0].tolist() for x in (model, rebuilt))
    assert actual == expected != pytest.approx(read_expected(directory, "ultralytics")[0], rel=1e-3)


def test_stored_assigner_runs_without_its_model(directory):
    model = load_model(directory)
    criterion, stored = model.init_criterion(), model.criterion.assigner
    for name in vars(criterion.assigner).keys() - vars(stored).keys() - {"forward"}:
        setattr(stored, name, getattr(criterion.assigner, name))  # of a later Ultralytics
    criterion.assigner = stored
    actual = criterion(model(IMAGES), YOLO_BATCH)[0].tolist()
    assert_matches(actual, read_expected(directory, "ultralytics")[0])
