"""`compat.coco`, against pycocotools."""

import copy
import json
import pickle
import re

import numpy as np
import pytest
import torch
from pycocotools import cocoeval

import ioukit as ik
from ioukit.compat.coco import COCOeval, CocoEvaluator
from tests.support.coco_loops import load_coco, make_predictions, run_reference_loop
from tests.support.coco_scenes import generate_coco, run_pycocotools

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")


def run_steps(evaluator, **parameters):
    for name, value in parameters.items():
        setattr(evaluator.params, name, copy.deepcopy(value))
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    return evaluator


def assert_same_results(actual, expected):
    assert actual.eval.keys() == expected.eval.keys()
    assert actual.eval["counts"] == expected.eval["counts"]
    for key in "precision", "recall", "scores":
        np.testing.assert_array_equal(actual.eval[key], expected.eval[key], strict=True)
    np.testing.assert_allclose(actual.stats, expected.stats, rtol=0, atol=1e-12, strict=True)


def read_output(capsys):
    return re.sub(r"t=[\d.]+s", "", capsys.readouterr().out)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"imgIds": [*range(700, 0, -1), 5], "catIds": [9, 1, 77]},
        {"iouThrs": np.array([0.75, 0.1, 1]), "recThrs": np.linspace(0, 1, 11)},
        {"maxDets": [3, 1, 2]},
        {"maxDets": [100, 300, 1000, 2]},
        {"areaRng": [[50, 9000], [0, 900]], "areaRngLbl": ["all", "large"]},
        {"useCats": 0},
        {"useCats": 0, "catIds": [9, 1], "maxDets": [1, 2, 100]},
    ],
    ids=lambda parameters: "-".join(parameters),
)
def test_cocoeval_equals_pycocotools(seed, parameters, capsys):
    truth, results = generate_coco(seed)
    inputs = (dataset := load_coco(truth)), dataset.loadRes(results), "bbox"
    read_output(capsys)
    actual, output = run_steps(COCOeval(*inputs), **parameters), read_output(capsys)
    assert_same_results(actual, run_steps(cocoeval.COCOeval(*inputs), **parameters))
    assert output == read_output(capsys)


@pytest.mark.parametrize("iou_type", ["bbox", "segm"])
@pytest.mark.parametrize("has_boxes", [False, True])
def test_areas_are_those_that_loadres_chose(iou_type, has_boxes):
    truth, predictions = make_predictions(seed=1, image_count=8)
    evaluator = CocoEvaluator(truth)
    results = evaluator.prepare_for_coco_segmentation(predictions)
    if has_boxes:
        boxes = evaluator.prepare_for_coco_detection(predictions)
        results = [box | mask for box, mask in zip(boxes, results, strict=True)]
    dataset = load_coco(truth)
    detections = dataset.loadRes(json.loads(json.dumps(results)))
    actual = run_steps(COCOeval(cocoGt=dataset, cocoDt=detections, iouType=iou_type))
    summary = ik.evaluate(dataset, detections, iou_type=iou_type).summary
    expected = run_steps(cocoeval.COCOeval(dataset, detections, iou_type))
    assert_same_results(actual, expected)
    assert [-1 if x is None else x for x in summary.values()] == pytest.approx(expected.stats)


def test_cocoeval_matches_by_the_measure_and_leaves_its_inputs():
    inputs = generate_coco(2)
    actual = run_steps(COCOeval(*inputs, "bbox", measure="giou"))
    assert inputs == generate_coco(2)
    expected = run_pycocotools(*inputs, lambda a, b: ik.giou(a, b, fmt="xywh"))
    assert_same_results(pickle.loads(pickle.dumps(actual)), expected)
    assert actual.stats[0] < run_pycocotools(*inputs).stats[0]


def test_inverted_detections_are_as_in_pycocotools_with_a_warning():
    truth, results = generate_coco(2)
    results[0] |= {"bbox": [5, 5, -2, 3], "score": 1, "category_id": 1}
    expected = run_pycocotools(truth, results)
    with pytest.warns(UserWarning, match="Inverted"):
        assert_same_results(run_steps(COCOeval(truth, expected.cocoDt, "bbox")), expected)


@pytest.mark.parametrize("name", ["evalImgs", "ious", "computeIoU", "evaluateImg", "_prepare"])
def test_steps_for_single_images_are_refused(name):
    inputs, message = (*generate_coco(0), "bbox"), f"does not support `{name}`"
    with pytest.raises(AttributeError, match=message):
        getattr(COCOeval(*inputs), name)
    with pytest.raises(AttributeError, match=message):
        setattr(COCOeval(*inputs), name, [])
    with pytest.raises(AttributeError, match=message):
        type("Subclass", (COCOeval,), {name: print})(*inputs).evaluate()


def test_unusable_parameters_are_refused():
    evaluator = COCOeval(*generate_coco(0), "bbox")
    with pytest.raises(AttributeError, match="maxDet"):
        evaluator.params.maxDet = 5
    with pytest.raises(RuntimeError, match="evaluate"):
        evaluator.accumulate()
    evaluator.evaluate()
    evaluator.params.catIds.pop()
    with pytest.raises(ValueError, match="catIds changed after evaluate"):
        evaluator.accumulate()
    with pytest.raises(ValueError, match="three limits"):
        run_steps(evaluator, maxDets=[100])
    with pytest.raises(ValueError, match="useSegm"):
        run_steps(evaluator, useSegm=1)
    with pytest.raises(ValueError, match="iou_type"):
        COCOeval(iouType="box")


def run_epoch(evaluator, batches):
    for batch in batches:
        evaluator.update(batch)
    evaluator.synchronize_between_processes()
    evaluator.accumulate()
    evaluator.summarize()
    return evaluator.coco_eval


def test_evaluator_equals_the_loop_over_pycocotools(capsys):
    truth, predictions = make_predictions(seed=2, image_count=12)
    ids, dataset = list(predictions), load_coco(truth)
    predictions[ids[0]] = {}
    batches = [{i: predictions[i] for i in ids[start : start + 3]} for start in (0, 3, 6)]
    batches.append({ids[4]: predictions[ids[0]]})  # a repeat, with other predictions
    originals = copy.deepcopy(batches)
    evaluator = CocoEvaluator(dataset, ["bbox", "segm"])
    evaluator.update({ids[-1]: predictions[ids[-1]]})
    evaluator.cleanup()
    actual = run_epoch(evaluator, batches)
    assert "IoU metric: segm\n Average Precision" in capsys.readouterr().out
    torch.testing.assert_close(batches, originals)
    for iou_type in actual:
        assert_same_results(actual[iou_type], run_reference_loop(dataset, batches, iou_type))
        assert actual[iou_type].stats[0] > 0


def test_evaluator_follows_params_and_the_measure():
    truth, predictions = make_predictions(seed=2, image_count=12)
    evaluator = CocoEvaluator(coco_gt=truth, iou_types=["bbox"], measure="diou")
    evaluator.coco_eval["bbox"].params.useCats = 0
    results = evaluator.prepare(predictions, "bbox")
    expected = run_steps(COCOeval(truth, results, "bbox", measure="diou"), useCats=0)
    assert_same_results(run_epoch(evaluator, [predictions])["bbox"], expected)
    evaluator.update({})
    with pytest.raises(RuntimeError, match="synchronize_between_processes"):
        evaluator.accumulate()


@pytest.mark.parametrize("iou_type", ["bbox", "segm"])
def test_an_epoch_without_detections_scores_zero(iou_type):
    truth, predictions = make_predictions(seed=2, image_count=4)
    empty = {i: {key: x[:0] for key, x in image.items()} for i, image in predictions.items()}
    assert run_epoch(CocoEvaluator(truth, [iou_type]), [empty])[iou_type].stats[0] == 0
    assert run_epoch(CocoEvaluator(truth, [iou_type]), [])[iou_type].stats[0] == -1
    assert run_steps(COCOeval(truth, [], iou_type)).stats[0] == 0
