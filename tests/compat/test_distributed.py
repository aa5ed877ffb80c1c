"""The adapters in two gloo processes on the loopback interface."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.adapters import OFFLINE_ENVIRONMENT, ROOT
from tests.support.coco_loops import load_coco, make_predictions, run_reference_loop

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's loopback interface name"),
]


def start_python(directory, *arguments, **variables):
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "YOLO_CONFIG_DIR": str(directory)}
    environment = os.environ | OFFLINE_ENVIRONMENT | variables
    return subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=environment)


def wait_for_success(processes):
    try:
        assert [process.wait(timeout=400) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()


def run_two_ranks(directory, *arguments):
    """Return what each rank wrote to its JSON file."""
    wait_for_success(
        [
            start_python(directory, *arguments, RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2")
            for rank in "01"
        ]
    )
    return [json.loads((directory / f"{rank}.json").read_text()) for rank in "01"]


def test_wise_iou_survives_a_rank_without_boxes(tmp_path):
    first, second = run_two_ranks(tmp_path, "-m", "tests.compat.wise_iou_rank", tmp_path)
    assert len(first) == 8
    for name in first:
        assert first[name]["all_reduce_count"] == second[name]["all_reduce_count"], name
        assert first[name]["mean"] < 1, name
        if name == "oriented":  # each rank has its own mean
            assert second[name]["mean"] == 1
        else:
            assert first[name]["mean"] == second[name]["mean"], name
        if name != "Detr with LayerDrop":  # only there does the second rank have boxes
            assert first[name]["mean"] == pytest.approx(first[name]["single_process_mean"]), name


def test_coco_evaluator_counts_padded_images_once(tmp_path):
    first, second = run_two_ranks(tmp_path, "-m", "tests.compat.coco_evaluator_rank", tmp_path)
    truth, predictions = make_predictions(seed=2, image_count=11)
    for iou_type in "bbox", "segm":
        expected = run_reference_loop(load_coco(truth), [predictions], iou_type).stats
        assert first[iou_type] == second[iou_type] == pytest.approx(expected, abs=1e-12)


def test_yolo_workers_train_with_a_measure_from_main(tmp_path):
    wait_for_success([start_python(tmp_path, "-m", "tests.compat.yolo_launcher", tmp_path)])
    first, second = run_two_ranks(tmp_path, tmp_path / "worker.py")
    # The measure exceeds 1, so its loss is negative, unlike that of CIoU.
    assert min(first["box_loss"], second["box_loss"]) < 0
    assert max(first["box_loss"], second["box_loss"]) == 0  # the rank without boxes
