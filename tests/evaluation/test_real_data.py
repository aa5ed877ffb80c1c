"""Real ground truth, in each of its formats."""

import json
from pathlib import Path

import pytest

import ioukit as ik
from tests.support.coco_scenes import (
    SUMMARY_KEYS,
    convert_to_arrays,
)

DATA = Path(__file__).parents[3] / "shared" / "data"
VOC = DATA / "voc100"
pytestmark = pytest.mark.skipif(not VOC.exists(), reason="needs the coco100 and voc100 data")

TRUTH = {
    "coco": ("coco/instances_default.json", {}),
    "coco_v2": ("coco/instances_v2.json", {}),
    "voc": ("voc", {}),
    "yolo": ("yolo/labels", {"truth_format": "yolo", "truth_names": VOC / "truth/yolo/obj.names"}),
}
NAMES_PATH = VOC / "detections/voc.names"
DETECTIONS = {
    "coco_format/coco_dets.json": {},
    "results_for_instances_default.json": {"detection_names": VOC / "truth" / TRUTH["coco"][0]},
    "abs_xywh": {"detection_format": "xywh", "detection_names": NAMES_PATH},
    "abs_xyx2y2": {"fmt": "xyxy", "detection_names": NAMES_PATH},
    "rel_xywh": {"detection_format": "cxcywh-relative", "detection_names": NAMES_PATH},
}


def load_json(path):
    return json.loads(path.read_bytes())


def approximate_reference(reference):
    return pytest.approx({key: reference[key] for key in SUMMARY_KEYS}, abs=1e-9)


@pytest.mark.parametrize("measure", ["iou", "giou"])
@pytest.mark.parametrize("name", ["coco100", "voc100"])
def test_reference_metrics(name, measure):
    reference = load_json(DATA / name / "reference.json")
    paths = [DATA / name / reference[key] for key in ("truth", "detections")]
    expected = reference.get(measure, reference)
    result = ik.evaluate(*paths, measure)
    assert result.summary == approximate_reference(expected)
    per_class = {name: row["AP"] for name, row in result.per_class.items()}
    assert per_class == pytest.approx(expected["per_class_AP"], abs=1e-9)
    metric = ik.AveragePrecision(measure, fmt="xywh")
    metric.update(*convert_to_arrays(*map(load_json, paths)))
    assert metric.compute().summary == approximate_reference(expected)


@pytest.mark.parametrize(
    ("truth", "detections"),
    [(x, y) for x in TRUTH for y in DETECTIONS if (x, y) != ("yolo", "rel_xywh")],
)
def test_pairings_of_formats(truth, detections):
    reference = load_json(VOC / "reference.json")
    expected = reference["other_truth_copies"].get(truth, reference)
    if detections == "rel_xywh":
        expected = reference["other_detection_copies"][detections]
    path, options = TRUTH[truth]
    options = options | DETECTIONS[detections] | {"image_sizes": VOC / "image_sizes.csv"}
    if truth != "yolo":
        del options["image_sizes"]
    result = ik.evaluate(VOC / "truth" / path, VOC / "detections" / detections, **options)
    assert result.summary == approximate_reference(expected)


def test_numbers_from_other_files_require_names():
    results = VOC / "detections/results_for_instances_default.json"
    for truth in "voc", "coco/instances_v2.json":
        with pytest.raises(ValueError, match=r"no image is common.*--detection-names"):
            ik.evaluate(VOC / "truth" / truth, results)
    path, options = TRUTH["yolo"]
    options = options | {"image_sizes": VOC / "image_sizes.csv"}
    with pytest.raises(ValueError, match=r"only numbers.*--detection-names"):
        ik.evaluate(VOC / "truth" / path, VOC / "detections/abs_xywh", fmt="xywh", **options)
