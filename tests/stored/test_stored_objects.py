"""Objects stored by earlier releases load, and compute what those releases computed."""

import importlib
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ioukit as ik
from tests.stored import probes
from tests.stored.expectations import DIRECTORIES, assert_matches, read_expected

ROOT = Path(__file__).parents[2]
PICKLES = sorted(x for x in Path(__file__).parent.glob("*/*.pickle") if x.stem != "ultralytics")


@pytest.fixture(params=DIRECTORIES, ids=lambda path: path.name)
def directory(request):
    return request.param


@pytest.mark.parametrize("path", PICKLES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_pickle_loads_and_survives_another_round_trip(path):
    loaded = pickle.loads(path.read_bytes())
    for stored in pickle.loads(pickle.dumps(loaded)), loaded:
        assert_matches(probes.PROBES[path.stem](stored), read_expected(path.parent, path.stem))


def test_exported_program_loads(directory):
    importlib.import_module("ioukit.nn")  # registers the custom operators
    program = torch.export.load(directory / "program.pt2")
    assert_matches(probes.probe_program(program), read_expected(directory, "program"))


@pytest.mark.slow
def test_model_with_removed_modules_loads_before_ioukit_is_imported(tmp_path):
    """tests/compat/ultralytics_stored_cases.py loads the models of all versions."""
    directory = DIRECTORIES[0]
    script = (
        "import json, pickle, sys; model = pickle.load(sys.stdin.buffer)\n"
        "from tests.stored import probes; print(json.dumps(probes.probe_ultralytics(model)))"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script],
        input=(directory / "ultralytics.pickle").read_bytes(),
        cwd=ROOT,
        env=os.environ | {"YOLO_OFFLINE": "true", "YOLO_CONFIG_DIR": str(tmp_path)},
    )
    assert_matches(json.loads(output.splitlines()[-1]), read_expected(directory, "ultralytics"))


def test_module_state_dict_loads(directory):
    module = ik.nn.WiseIoULoss(version=3, momentum=0.1).eval()
    module.load_state_dict(torch.load(directory / "wise_state.pt"))
    expected = read_expected(directory, "modules")["wise"]
    assert_matches(probes.probe_modules({"wise": module})["wise"], expected)


def test_metric_state_dict_loads(directory):
    metric = ik.AveragePrecision()
    metric.load_state_dict(json.loads((directory / "metric_state.json").read_text()))
    assert_matches(metric.compute().summary, read_expected(directory, "metrics")["default"])
