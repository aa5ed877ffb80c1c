"""examples/regress_coco.py."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
COCO_DIRECTORY = ROOT.parent / "shared" / "data" / "coco100"

pytestmark = pytest.mark.slow  # each test imports torch in a subprocess


def run_example(*paths):
    command = [sys.executable, ROOT / "examples" / "regress_coco.py", *paths]
    return subprocess.run(command, capture_output=True, text=True)


def parse_mean_ious(process):
    assert process.returncode == 0, process.stderr
    rows = [line.split() for line in process.stdout.splitlines()[2:]]
    return {name: (float(before), float(after)) for name, before, after in rows}


@pytest.mark.skipif(not COCO_DIRECTORY.exists(), reason="needs the coco100 data")
def test_regression_on_coco():
    files = "instances_val2014_100.json", "instances_val2014_fakebbox100_results.json"
    actual = parse_mean_ious(run_example(*[COCO_DIRECTORY / name for name in files]))
    assert list(actual) == ["iou", "giou", "diou", "ciou"]
    assert all(before < 0.9 and after > 0.97 for before, after in actual.values())


def write_boxes(path, *boxes):
    records = [{"image_id": 1, "category_id": 1, "bbox": box, "score": 1} for box in boxes]
    path.write_text(json.dumps(records), encoding="utf-8-sig")
    return path


def test_only_iou_does_not_move_a_disjoint_detection(tmp_path):
    ground_truth = write_boxes(tmp_path / "truth.json", [10, 10, 20, 20])
    actual = parse_mean_ious(
        run_example(ground_truth, write_boxes(tmp_path / "results.json", [40, 35, 15, 25]))
    )
    assert actual.pop("iou") == (0, 0)
    assert all(after > 0.99 for _, after in actual.values())


@pytest.mark.parametrize("box", [[0, 0, 1], [0, 0, "1", None]])
def test_error_names_the_invalid_record(tmp_path, box):
    path = write_boxes(tmp_path / "boxes.json", [0, 0, 1, 1], box)
    process = run_example(path, path)
    assert process.returncode == 1
    assert "boxes.json, record 2: expected bbox" in process.stderr
