"""`ioukit simulate`."""

import json
import subprocess
import sys

import pytest
from matplotlib.image import imread
from typer.testing import CliRunner

from ioukit.cli._app import app
from ioukit.experiments import regression
from tests.support.simulation_totals import TRUE_GRADIENT_TOTALS


@pytest.mark.slow
def test_default_run_with_json_matches_reference_without_torch(tmp_path):
    script = "import sys; sys.modules['torch'] = None; from ioukit.cli import main; main()"
    command = [sys.executable, "-c", script, "simulate", "--json"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True)
    errors = json.loads(process.stdout)["errors"]
    assert not process.stderr
    assert not list(tmp_path.iterdir())
    for name, expected in TRUE_GRADIENT_TOTALS.items():
        assert len(errors[name]) == 200
        assert [errors[name][49] / 1e6, errors[name][199] / 1e6] == pytest.approx(
            expected, abs=0.003
        )


@pytest.fixture
def run_small_simulation(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *options: CliRunner().invoke(app, ["simulate", "--points", "5", *options])


def test_prints_table_and_saves_plot(run_small_simulation, tmp_path):
    result = run_small_simulation()
    assert result.exit_code == 0
    assert all(text in result.stdout for text in ("1,715", "GIoU", "Saved simulation.png"))
    assert "100%" in result.stderr
    assert imread(tmp_path / "simulation.png").std() > 0


def test_options_are_forwarded(run_small_simulation, tmp_path):
    options = "--loss diou --loss GIoU --steps 7 --seed 3 --rule authors --json --out errors.svg"
    errors = json.loads(run_small_simulation(*options.split()).stdout)["errors"]
    assert list(errors) == ["diou", "giou"]
    assert errors["giou"] == list(regression.simulate("giou", 5, steps=7, seed=3, rule="authors"))
    assert [path.name for path in tmp_path.iterdir()] == ["errors.svg"]
    assert "<svg" in (tmp_path / "errors.svg").read_text("utf-8")


def test_failed_write_leaves_no_temporary_file(run_small_simulation, tmp_path):
    (tmp_path / "simulation.png").mkdir()
    result = run_small_simulation()
    assert result.exit_code == 1
    assert "Cannot write" in result.output
    assert [path.name for path in tmp_path.iterdir()] == ["simulation.png"]
