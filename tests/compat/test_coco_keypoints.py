"""`COCOeval` and `CocoEvaluator` on keypoints, against pycocotools."""

import numpy as np
import pytest
import torch

import ioukit as ik
from ioukit.compat.coco import COCOeval, CocoEvaluator
from ioukit.compat.torchmetrics import MeanAveragePrecision
from tests.support.pose_scenes import convert_to_arrays, make_pose_scene, run_evaluator


@pytest.mark.parametrize("sigmas", [None, [0.03, 0.05, 0.2, 0.1, 0.07]])
def test_tables_and_printed_metrics_equal_pycocotools(capsys, sigmas):
    scene = make_pose_scene(keypoint_count=len(sigmas) if sigmas else 17)
    evaluators, outputs = [], []
    for evaluator_type in None, COCOeval:
        evaluators.append(run_evaluator(*scene, sigmas, evaluator_type=evaluator_type))
        outputs.append([x for x in capsys.readouterr().out.splitlines() if "Average" in x])
    expected, actual = evaluators
    assert outputs[0] == outputs[1]
    assert len(outputs[0]) == 10
    for key in "precision", "recall", "scores":
        np.testing.assert_allclose(actual.eval[key], expected.eval[key], rtol=0, atol=1e-9)
    # The sigmas of a measure are the default, and results need no `loadRes`.
    evaluator = COCOeval(*scene, "keypoints", measure=sigmas and ik.oks.using(sigmas=sigmas))
    evaluator.evaluate()
    evaluator.accumulate()
    np.testing.assert_array_equal(evaluator.eval["precision"], actual.eval["precision"])


def test_the_training_loop_evaluator_equals_pycocotools():
    truth, results = make_pose_scene(has_boxes=True)
    predictions = {
        index + 1: {key: torch.tensor(x) for key, x in image.items()}
        for index, image in enumerate(convert_to_arrays(truth, results))
    }
    evaluator = CocoEvaluator(truth, ["keypoints"])
    evaluator.update(predictions)
    evaluator.synchronize_between_processes()
    evaluator.accumulate()
    evaluator.summarize()
    results = [{key: x for key, x in record.items() if key != "bbox"} for record in results]
    assert evaluator.prepare_for_coco_keypoint(predictions) == results
    expected = run_evaluator(truth, results).stats
    np.testing.assert_allclose(evaluator.coco_eval["keypoints"].stats, expected, rtol=0, atol=1e-9)


def test_wrong_sigmas_measures_and_missing_areas_are_reported():
    truth, results = make_pose_scene(keypoint_count=14)
    evaluator = COCOeval(truth, results, "keypoints")
    with pytest.raises(ValueError, match=r"kpt_oks_sigmas must have .* 14 keypoints"):
        evaluator.evaluate()
    evaluator.params.kpt_oks_sigmas = np.full(14, 0.1)
    del truth["annotations"][0]["area"]
    with pytest.warns(UserWarning, match="0.53 times their box's: 1"):
        evaluator.evaluate()
    with pytest.raises(ValueError, match="requires a measure that reads keypoints"):
        COCOeval(truth, results, "keypoints", measure="giou")
    with pytest.raises(ValueError, match="iou_type must be one of 'bbox', 'segm'"):
        MeanAveragePrecision(iou_type="keypoints")
