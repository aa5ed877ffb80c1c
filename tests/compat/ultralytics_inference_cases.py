"""`set_nms` and `set_metric` on small models. test_ultralytics.py runs this file."""

import pickle

import numpy as np
import pytest
import shapely
import torch
import ultralytics
import yaml
from ultralytics.models.yolo.detect import DetectionPredictor, DetectionValidator
from ultralytics.utils.ops import xywhr2xyxyxyxy

import ioukit as ik
from ioukit.compat.ultralytics import set_metric, set_nms
from tests.support.yolo_models import (
    build_with_fixed_output,
    build_yolo,
    make_config,
    make_run_options,
    predict_boxes,
)


@pytest.mark.parametrize("variant", ["axis-aligned", "segment", "pose"])
def test_iou_nms_matches_the_original_and_ios_differs(variant, tmp_path):
    original, model = (build_with_fixed_output(variant, tmp_path) for _ in range(2))
    torch.nn.Module.load_state_dict(model.model, original.model.state_dict())
    set_nms(model, "iou")
    for options in {}, {"classes": [1]}, {"agnostic_nms": True}, {"max_det": 3}, {"conf": 1.0}:
        actual, expected = (predict_boxes(x, iou=0.4, **options) for x in (model, original))
        torch.testing.assert_close(actual, expected)
    set_nms(model, "ios")  # the predictor already exists
    actual, expected = (
        predict_boxes(x, iou=0.4, conf=0.25, max_det=300) for x in (model, original)
    )
    assert 0 < len(actual[0]) < len(expected[0])


def test_oriented_nms_matches_shapely(tmp_path):
    model = build_with_fixed_output("oriented", tmp_path)
    candidates = predict_boxes(model, iou=1.0)[0]
    probiou_count = len(predict_boxes(model, iou=0.4)[0])
    polygons = shapely.polygons(xywhr2xyxyxyxy(candidates[:, :5]).numpy())
    kept_indices = []
    for index, polygon in enumerate(polygons):
        kept = polygons[[i for i in kept_indices if candidates[i, 6] == candidates[index, 6]]]
        intersections = shapely.area(shapely.intersection(kept, polygon))
        if not np.any(intersections > 0.4 * shapely.area(shapely.union(kept, polygon))):
            kept_indices.append(index)
    set_nms(model, "iou")
    torch.testing.assert_close(predict_boxes(model, iou=0.4)[0], candidates[kept_indices])
    assert len(kept_indices) != probiou_count


def test_val_with_iou_matches_the_original(tmp_path):
    options = make_run_options(tmp_path, "detect", ["0 .3 .3 .3 .3", "1 .35 .3 .3 .3"])
    options["rect"] = False  # no padding
    original, model = (build_with_fixed_output("axis-aligned", tmp_path) for _ in range(2))
    expected = original.val(**options).results_dict
    set_nms(model, "iou")
    set_metric(model, "iou")
    assert expected["metrics/mAP50(B)"] > 0
    assert model.val(**options).results_dict == pytest.approx(expected)
    set_nms(model, "ios")
    assert model.val(**options).results_dict != pytest.approx(expected)


@pytest.mark.parametrize("variant", ["axis-aligned", "oriented"])
def test_metric_matches_by_the_measure_with_the_detection_first(variant, tmp_path, monkeypatch):
    """The detection lies inside the object and has 72% of its area, so 5 of 10 thresholds match."""
    is_oriented = variant == "oriented"
    label = "0 .25 .25 .75 .25 .75 .75 .25 .75" if is_oriented else "0 .5 .5 .5 .5"
    row = [32, 32, 32, 32 * 0.72, 0.9, 0] + [0] * is_oriented
    model = build_with_fixed_output(variant, tmp_path, [row])
    options = make_run_options(tmp_path, model.task, [label] * 2) | {"rect": False}
    for measure, expected in ("iou", 0.5), ("iof", 1), (ik.alpha("iou", power=3), 0):
        set_metric(model, measure)
        assert model.val(**options).box.map == pytest.approx(expected, abs=0.01)

    for name in "plot_val_samples", "plot_predictions", "finalize_metrics", "get_stats":
        monkeypatch.setattr(DetectionValidator, name, lambda *args, **kwargs: {})
    monkeypatch.setattr(DetectionValidator, "print_results", lambda self: None)
    matrices = []
    model.add_callback("on_val_end", lambda validator: matrices.append(validator.confusion_matrix))
    model.val(**options | {"plots": True})  # only `plots` fills the confusion matrix
    assert pickle.loads(pickle.dumps(matrices[0])).matrix[:, 0].tolist() == [0, 0, 2]


@pytest.mark.slow
def test_validation_during_training_uses_both_measures(tmp_path):
    @ik.measure
    def constant_overlap(a, b):
        return 1 + 0 * a.size

    model = build_yolo("oriented", tmp_path)
    set_nms(model, constant_overlap)  # keeps one box for each class
    set_metric(model, constant_overlap)  # which matches
    options = make_run_options(tmp_path, "obb") | {"epochs": 1, "amp": False, "conf": 1e-6}
    model.train(**options)
    assert model.trainer.read_results_csv()["metrics/mAP50-95(B)"][0] > 0.99


@pytest.mark.slow
def test_track_uses_the_measure(tmp_path):
    rows = [[32, 32, 40, 40, 0.95, 0], [32, 32, 12, 12, 0.9, 0]]
    model = build_with_fixed_output("axis-aligned", tmp_path, rows)
    set_nms(model, "ios")
    (result,) = model.track(np.zeros((64, 64, 3), np.uint8), imgsz=64, device="cpu")
    assert result.boxes.conf.tolist() == pytest.approx([0.95])


def test_invalid_arguments_raise(tmp_path):
    model = build_yolo("oriented", tmp_path)
    for setter in set_nms, set_metric:
        with pytest.raises(TypeError, match=r"not its .model; got OBBModel"):
            setter(model.model, "iou")
        with pytest.raises(ValueError, match="only a loss"):
            setter(model, "focal_eiou")
        with pytest.raises(ValueError, match=r"siou .* fmt="):
            setter(model, "siou")
    model.task = "classify"
    with pytest.raises(TypeError, match="got 'classify'"):
        set_nms(model, "iou")


def test_models_without_nms_raise(tmp_path):
    model = build_yolo("axis-aligned end-to-end", tmp_path)
    set_nms(model, "diou")
    with pytest.raises(RuntimeError, match="no NMS runs"):
        predict_boxes(model, nms=False)
    decoder = {"head": [[[2, 3], 1, "RTDETRDecoder", ["nc", 32, 10, 2, 2, 1, 32]]]}
    (tmp_path / "decoder.yaml").write_text(yaml.safe_dump(make_config("axis-aligned") | decoder))
    with pytest.raises(RuntimeError, match="RTDETRPredictor runs no NMS"):
        set_nms(ultralytics.RTDETR(str(tmp_path / "decoder.yaml")), "diou")


def test_predictor_that_bypasses_the_hook_raises(tmp_path):
    class CustomPredictor(DetectionPredictor):
        def postprocess(self, *args):
            return []

    model = build_yolo("axis-aligned", tmp_path)
    set_nms(model, "diou")
    with pytest.raises(RuntimeError, match=r"CustomPredictor.postprocess does not call nms"):
        predict_boxes(model, predictor=CustomPredictor)


@pytest.mark.parametrize("variant", ["segment", "pose"])
def test_metric_reaches_the_base_validator_and_changes_only_boxes(variant, tmp_path):
    label = (
        "0 .2 .2 .8 .2 .8 .8 .2 .8" if variant == "segment" else "0 .5 .5 .6 .6" + " .5 .5 2" * 2
    )
    options = make_run_options(tmp_path, variant, [label] * 2) | {"rect": False}
    with (tmp_path / "data.yaml").open("a") as file:
        file.write("kpt_shape: [2, 3]")
    model = build_with_fixed_output(variant, tmp_path)
    before = model.val(**options).results_dict
    set_metric(model, "iof")
    after = model.val(**options).results_dict
    changed_keys = {key for key in before if after[key] != before[key]} - {"fitness"}
    assert {key[-3:] for key in changed_keys} == {"(B)"}


def test_validator_that_bypasses_the_hook_raises(tmp_path):
    class CustomValidator(DetectionValidator):
        def _process_batch(self, preds, batch):
            return {"tp": np.ones((len(preds["cls"]), self.niou), bool)}

    model = build_with_fixed_output("axis-aligned", tmp_path)
    set_metric(model, "diou")
    with pytest.raises(RuntimeError, match=r"CustomValidator._process_batch does not call box_iou"):
        model.val(validator=CustomValidator, **make_run_options(tmp_path, "detect"))


def test_tiling_raises(tmp_path):
    model = build_yolo("axis-aligned", tmp_path)
    set_nms(model, "diou")
    with pytest.raises(RuntimeError, match="merges tiles"):
        model.predict(np.zeros((64, 64, 3), np.uint8), imgsz=64, device="cpu", tile=True)


def test_matching_against_coco_annotations_raises(tmp_path):
    model = build_yolo("axis-aligned", tmp_path)
    set_metric(model, "giou")
    model.add_callback("on_val_batch_start", lambda x: setattr(x, "coco_labels", {}))
    with pytest.raises(RuntimeError, match="always by IoU"):
        model.val(**make_run_options(tmp_path, "detect"))


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["axis-aligned", "oriented"])
def test_val_agrees_with_evaluate_on_the_saved_boxes(variant, tmp_path):
    rng, is_oriented = np.random.default_rng(0), variant == "oriented"
    objects = rng.uniform([20, 20, 12, 6, 0], [44, 44, 20, 12, 1.5], (12, 5))
    classes = np.arange(12) % 2
    boxes = np.tile(objects, (5, 1)) + rng.normal(0, [1, 1, 1, 1, 0.1], (60, 5))
    scores = np.eye(2)[np.tile(classes, 5)] * rng.uniform(0.1, 1, (60, 1))
    rows = np.hstack([boxes[:, :4], scores, boxes[:, 4 : 4 + is_oriented]])
    fields = ik.convert(objects, "cxcywh_rad_cw", "polygon") if is_oriented else objects[:, :4]
    lines = [" ".join(map(str, [c, *x.ravel() / 64])) for c, x in zip(classes, fields, strict=True)]
    model = build_with_fixed_output(variant, tmp_path, rows)
    set_nms(model, "iou")
    set_metric(model, "iou")
    options = make_run_options(tmp_path, model.task, ["\n".join(lines)])
    metrics = model.val(**options, rect=False, save_txt=True, save_conf=True)
    result = ik.evaluate(
        tmp_path / "labels",
        metrics.save_dir / "labels",
        truth_format="yolo-obb" if is_oriented else "yolo",
        detection_format="yolo-obb" if is_oriented else "yolo",
        image_sizes=(64, 64),
    )
    assert 0.1 < result.summary["AP"] < 0.9
    assert [metrics.box.map, metrics.box.map50] == pytest.approx(
        [result.summary["AP"], result.summary["AP50"]], abs=1e-6
    )
