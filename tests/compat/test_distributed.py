"""The adapters in two gloo processes on the loopback interface."""

import json
import sys

import pytest

from tests.support.coco_loops import load_coco, make_predictions, run_reference_loop
from tests.support.ranks import start_python, wait_for_success

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's loopback interface name"),
]


def read_results(directory):
    return [json.loads((directory / f"{rank}.json").read_text()) for rank in "01"]


def test_wise_iou_survives_a_rank_without_boxes(tmp_path):
    wait_for_success([start_python(tmp_path, "-m", "tests.compat.wise_iou_rank", tmp_path)])
    first, second = read_results(tmp_path)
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
    wait_for_success([start_python(tmp_path, "-m", "tests.compat.coco_evaluator_rank", tmp_path)])
    first, second = read_results(tmp_path)
    truth, predictions = make_predictions(seed=2, image_count=11)
    for iou_type in "bbox", "segm":
        expected = run_reference_loop(load_coco(truth), [predictions], iou_type).stats
        assert first[iou_type] == second[iou_type] == pytest.approx(expected, abs=1e-12)


def test_yolo_workers_train_with_a_measure_from_main(tmp_path):
    wait_for_success([start_python(tmp_path, "-m", "tests.compat.yolo_launcher", tmp_path)])
    script = tmp_path / "worker.py"
    wait_for_success(
        [start_python(tmp_path, script, RANK=x, LOCAL_RANK=x, WORLD_SIZE="2") for x in "01"]
    )
    first, second = read_results(tmp_path)
    # The measure exceeds 1, so its loss is negative, unlike that of CIoU.
    assert min(first["box_loss"], second["box_loss"]) < 0
    assert max(first["box_loss"], second["box_loss"]) == 0  # the rank without boxes
