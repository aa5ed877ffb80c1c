"""Input that is not scored, or an option that has no effect, is counted, noted or refused."""

import pickle

import pytest

import ioukit as ik
from tests.support.annotation_files import write_coco_files, write_inputs

RECORD = {"image_id": 1, "category_id": 1, "bbox": [0, 0, 10, 10], "score": 0.5}
IMAGE = {"boxes": [[0, 0, 10, 10]], "labels": [1], "scores": [0.5]}


@pytest.mark.parametrize(
    ("fields", "expected_keys"),
    [
        ({"iscrowd": 1, "ignore": 1}, ["objects_crowd"]),
        ({"ignore": 1}, ["objects_with_unused_ignore"]),
        ({"attributes": {"rotation": 30.0}}, ["objects_with_unused_rotation"]),
        ({"segmentation": [[0, 0, 9, 0, 9, 9]]}, ["detections_with_unscored_masks"]),
        (
            {"keypoints": [1, 1, 2]},
            ["objects_with_unscored_keypoints", "detections_with_unscored_keypoints"],
        ),
        ({"keypoints": [], "segmentation": [[]], "attributes": {"rotation": 0.0}}, []),
        ({"keypoints": None, "segmentation": None, "ignore": 0}, []),
    ],
)
def test_unused_coco_fields_are_counted_in_any_record(tmp_path, fields, expected_keys):
    records = [RECORD, RECORD | fields]
    loaded = {"annotations": records}, records
    for inputs in loaded, write_coco_files(tmp_path, *loaded):
        assert list(ik.evaluate(*inputs).counts) == expected_keys


@pytest.mark.parametrize(
    ("key", "protocol", "expected"),
    [
        ("ignore", "coco", {"objects_ignored": 1}),
        ("difficult", "voc12", {"objects_ignored": 1}),
        ("difficult", "coco", {}),
        ("keypoints", "coco", {"objects_with_unscored_keypoints": 1}),
    ],
)
def test_unscored_array_columns_are_counted(key, protocol, expected):
    assert ik.evaluate([IMAGE | {key: [1]}], [IMAGE], protocol=protocol).counts == expected


def test_use_crowds_survives_pickling():
    metric = ik.AveragePrecision(use_crowds=False)
    metric.update([IMAGE, IMAGE], [IMAGE | {"iscrowd": [1]}] * 2)
    result = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(metric)).compute()))
    assert result.matches().outcome.tolist() == ["true", "true"]
    with pytest.raises(ValueError, match="same use_crowds"):
        metric.merge(ik.AveragePrecision())


@pytest.mark.parametrize(
    ("detections", "is_disjoint"),
    [
        (IMAGE | {"boxes": [[20, 0, 30, 10]]}, True),
        (IMAGE | {"boxes": [[9, 0, 30, 10]], "labels": [2]}, False),
        ({"boxes": [], "labels": [], "scores": []}, False),
    ],
)
def test_inputs_that_never_overlap_get_a_note(detections, is_disjoint):
    result = pickle.loads(pickle.dumps(ik.evaluate([IMAGE], [detections])))
    assert ("No detection overlaps" in str(result)) == is_disjoint
    assert len(result.to_dict()["notes"]) == is_disjoint


def test_unused_files_images_and_sizes_are_reported(tmp_path):
    arguments = write_inputs(tmp_path, "yolo", "yolo")
    for name in "e.json", "b.jpg":
        (arguments["truth"] / name).touch()
    counts = ik.evaluate(**arguments, images=["b", "c", "typo"]).counts
    assert (counts["files_skipped"], counts["images_not_found"]) == (1, 1)
    assert "--image-sizes was not used" in str(ik.evaluate([IMAGE], [IMAGE], image_sizes=(9, 9)))


def test_voc_rotation_attributes_are_counted(tmp_path):
    arguments = write_inputs(tmp_path, "voc", "voc")
    path = arguments["truth"] / "c.xml"
    attribute = "<attribute><name>rotation</name><value>30.0</value></attribute>"
    path.write_text(
        path.read_text("utf-8").replace("</obj", f"<attributes>{attribute}</attributes></obj"),
        "utf-8",
    )
    assert ik.evaluate(**arguments).counts == {"objects_with_unused_rotation": 1}


def test_options_without_effect_are_refused(tmp_path):
    arguments = write_inputs(tmp_path, "voc", "coco")
    with pytest.raises(ValueError, match="describes only arrays"):
        ik.evaluate(**arguments, fmt="xyxy")
    with pytest.raises(ValueError, match="has names already"):
        ik.evaluate(**arguments, truth_names=arguments["detections"])
    with pytest.raises(ValueError, match=r"detections is COCO JSON.*got 'xyxy'"):
        ik.evaluate({"annotations": [RECORD]}, [RECORD], detection_format="xyxy")
    intervals = [IMAGE | {"boxes": [[0, 10]]}]
    with pytest.raises(ValueError, match="applies only to axis-aligned 2-D boxes; got interval"):
        ik.evaluate(intervals, intervals, fmt="interval", inclusive=True)
    with pytest.raises(TypeError, match="inclusive must be True or False; got 'no'"):
        ik.evaluate([IMAGE], [IMAGE], inclusive="no")
    with pytest.raises(ValueError, match="positive width and height; got '64'"):
        ik.evaluate([IMAGE], [IMAGE], image_sizes={"a": "64"})
    with pytest.raises(ValueError, match=r"preds\[0\] must have the image_id 2 .* got 1"):
        ik.AveragePrecision().update([IMAGE | {"image_id": 1}], [IMAGE | {"image_id": 2}])
