"""iou_type="keypoints", against pycocotools."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from pycocotools import mask as coco_mask
from typer.testing import CliRunner

import ioukit as ik
from ioukit.cli._app import app
from ioukit.parts import get_keypoints, sum_keypoints
from tests.support.pose_scenes import (
    assert_equals_pycocotools,
    convert_to_arrays,
    make_pose_scene,
    run_evaluator,
)

DATA = Path(__file__).parents[3] / "shared" / "data" / "keypoints"
CROWDPOSE_SIGMAS = np.array([79, 79, 72, 72, 62, 62, 107, 107, 87, 87, 89, 89, 79, 79]) / 1000
IMAGE = {"boxes": [[0, 0, 90, 90]], "labels": [0], "scores": [0.9]}
IMAGE["keypoints"] = np.arange(10.0, 44).reshape(1, 17, 2)


def evaluate_keypoints(*arguments, **options):
    return ik.evaluate(*arguments, iou_type="keypoints", **options)


def write_json(directory, truth, results):
    paths = directory / "truth.json", directory / "results.json"
    for path, content in zip(paths, (truth, results), strict=True):
        path.write_text(json.dumps(content))
    return paths


def derive_areas(truth):
    objects = [x | {"area": 0.53 * x["bbox"][2] * x["bbox"][3]} for x in truth["annotations"]]
    return truth | {"annotations": objects}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("has_boxes", [False, True])
def test_files_and_loaded_json_equal_pycocotools(tmp_path, force_path, seed, has_boxes):
    force_path(small_blocks=seed == 0)
    truth, results = make_pose_scene(seed, has_boxes=has_boxes)
    result = evaluate_keypoints(*write_json(tmp_path, truth, results))
    assert_equals_pycocotools(result, truth, results)
    assert evaluate_keypoints(truth, results).summary == result.summary
    expected = {"objects_crowd", "objects_without_keypoints", "detections_over_limit"}
    assert set(result.counts) == expected
    assert result.max_detections == 20


def test_the_num_keypoints_field_overrides_the_visibility_flags():
    truth, results = make_pose_scene()
    for index, record in enumerate(truth["annotations"]):
        record["num_keypoints"] = index % 3
    assert_equals_pycocotools(evaluate_keypoints(truth, results), truth, results)


def test_an_object_with_no_keypoint_list_is_unlabelled():
    truth, results = make_pose_scene()
    expected = evaluate_keypoints(truth, results)
    for record in truth["annotations"]:
        if not record.pop("num_keypoints"):
            del record["keypoints"]
    assert evaluate_keypoints(truth, results).to_dict() == expected.to_dict()


def test_a_result_without_a_box_has_the_size_of_its_mask():
    truth, results = make_pose_scene()
    for index, record in enumerate(results):
        mask = np.zeros((480, 640), np.uint8, order="F")
        mask[: 20 + index % 150, :80] = 1
        record["segmentation"] = coco_mask.encode(mask)
    assert_equals_pycocotools(evaluate_keypoints(truth, results), truth, results)


def test_results_without_boxes_are_scored_as_the_bounds_of_their_keypoints(tmp_path):
    truth, results = make_pose_scene(keypoint_count=8)
    expected = run_evaluator(truth, results, iou_type="bbox").stats
    for inputs in (truth, results), write_json(tmp_path, truth, results):
        result = ik.evaluate(*inputs)
        actual = [-1 if x is None else x for x in result.summary.values()]
        assert actual == pytest.approx(expected, abs=1e-9)
        assert result.counts["detections_as_keypoint_bounds"] == len(results)
        assert result.counts["detections_with_unscored_keypoints"] == len(results)


@pytest.mark.parametrize("names", [None, ["left_shoulder", "right_shoulder"]])
def test_crowdpose_has_its_own_sigmas_and_a_derived_area(names):
    truth, results = make_pose_scene(keypoint_count=14)
    truth["categories"][0]["keypoints"] = names
    for record in truth["annotations"]:
        del record["area"]
    result = evaluate_keypoints(truth, results)
    assert_equals_pycocotools(result, derive_areas(truth), results, CROWDPOSE_SIGMAS)
    assert "OKS sigmas: CrowdPose's" in str(result)
    assert f"0.53 times their box's: {len(truth['annotations'])}" in str(result)
    result = evaluate_keypoints(truth, results, ik.oks.using(sigmas=[0.05] * 14))
    assert_equals_pycocotools(result, derive_areas(truth), results, [0.05] * 14)
    assert not result.notes
    truth["categories"][0]["keypoints"] = ["right_shoulder", "right_elbow"]
    with pytest.raises(ValueError, match=r"using\(sigmas=...\) with 14 positive numbers"):
        evaluate_keypoints(truth, results)


@pytest.mark.skipif(not DATA.exists(), reason="needs the public samples")
@pytest.mark.parametrize(("name", "sigmas"), [("coco", None), ("crowdpose", CROWDPOSE_SIGMAS)])
def test_public_samples_equal_pycocotools(name, sigmas):
    paths = [DATA / f"example_{name}_{suffix}.json" for suffix in ("val", "preds")]
    truth, results = (json.loads(path.read_text()) for path in paths)
    truth = truth if sigmas is None else derive_areas(truth)
    assert_equals_pycocotools(evaluate_keypoints(*paths), truth, results, sigmas)


def test_arrays_and_the_metric_equal_pycocotools():
    truth, results = make_pose_scene(has_boxes=True)
    target, preds = (convert_to_arrays(truth, x) for x in (truth["annotations"], results))
    for image in target:
        image["keypoints"][image["keypoints"][..., 2] == 0, :2] = np.nan
    preds = [{key: torch.tensor(x) for key, x in image.items()} for image in preds]
    result = evaluate_keypoints(target, preds, fmt="xywh")
    assert_equals_pycocotools(result, truth, results)
    metric, restored = (ik.AveragePrecision(iou_type="keypoints", fmt="xywh") for _ in range(2))
    assert metric.compute().summary["AP"] is None
    metric.update(preds[:3], target[:3])
    metric.update(preds[3:], target[3:])
    metric.update(*[[{"boxes": [], "labels": [], "scores": []}]] * 2)
    restored.load_state_dict(json.loads(json.dumps(metric.state_dict())))
    for x in metric, restored, pickle.loads(pickle.dumps(metric)):
        assert x.compute().summary == result.summary
    assert pickle.loads(pickle.dumps(result)).analyze_errors() == result.analyze_errors()
    counts = ik.evaluate(target, preds, fmt="xywh").counts
    assert counts["detections_with_unscored_keypoints"] == len(results)


def test_the_limit_stays_20_for_more_than_20_objects():
    image = {key: np.repeat(x, 21, axis=0) for key, x in IMAGE.items()}
    result = evaluate_keypoints([image], [image])
    assert (result.summary["AR"], result.counts["detections_over_limit"]) == (20 / 21, 1)
    assert evaluate_keypoints([image], [image], max_detections=None).summary["AR"] == 1


def test_no_detections_and_no_scores():
    truth, _ = make_pose_scene()
    assert evaluate_keypoints(truth, []).summary["AP"] == 0
    assert evaluate_keypoints([IMAGE], [IMAGE], use_scores=False).summary["F1"] == 1


def test_diagnosis_and_comparison_use_oks():
    shifted = IMAGE | {"keypoints": IMAGE["keypoints"] + 10}  # the boxes are equal
    poses = (ik.make_poses(x["keypoints"], boxes=x["boxes"]) for x in (shifted, IMAGE))
    baseline, candidate = (evaluate_keypoints([IMAGE] * 4, [x] * 4) for x in (shifted, IMAGE))
    assert baseline.analyze_errors()["localization"] == {"count": 4, "ap_gain": 1}
    assert baseline.matches().nearest_overlap[:1] == pytest.approx(ik.oks(*poses, fmt="pose"))
    assert baseline.compute_confusion_matrix().tolist() == [[0, 4], [4, 0]]
    assert ik.compare_results(baseline, candidate)[:2] == (1, (1, 1))
    with pytest.raises(ValueError, match="must have the same ground truth"):
        ik.compare_results(baseline, evaluate_keypoints([shifted] * 4, [IMAGE] * 4))


def test_a_measure_of_the_user_matches_poses():
    @ik.measure(low=0)
    def same_columns(a, b):
        pairs = zip(get_keypoints(a), get_keypoints(b), strict=True)
        return sum_keypoints(p.x == q.x for p, q in pairs) / 17

    shifted = IMAGE | {"keypoints": IMAGE["keypoints"] + [0, 50]}
    assert evaluate_keypoints([IMAGE], [shifted], same_columns).summary["AP"] == 1
    assert evaluate_keypoints([IMAGE], [shifted]).summary["AP"] == 0


def write_yolo_dataset(directory, width, config):
    """Write a scene without crowds as a pose data set, predictions.json and save_txt output."""
    truth, results = make_pose_scene(keypoint_count=5, has_boxes=True)
    truth = derive_areas(
        truth | {"annotations": [x | {"iscrowd": 0} for x in truth["annotations"]]}
    )
    for name in "images", "labels", "text":
        (directory / name).mkdir()
    for image in truth["images"]:
        Image.new("L", (640, 480)).save(directory / "images" / image["file_name"])
    for name, records in ("labels", truth["annotations"]), ("text", results):
        for x in records:
            box = ik.convert(np.array(x["bbox"], float), "xywh", "cxcywh") / [640, 480, 640, 480]
            keypoints = (np.reshape(x["keypoints"], (5, 3)) / [640, 480, 1])[:, :width]
            row = [
                x["category_id"] - 1,
                *box,
                *keypoints.ravel(),
                *[x.get("score")] * ("score" in x),
            ]
            with (directory / name / f"{x['image_id']}.txt").open("a") as file:
                print(*row, file=file)
    predictions = [
        x | {"keypoints": np.reshape(x["keypoints"], (5, 3))[:, :width].ravel().tolist()}
        for x in results
    ]
    (directory / "predictions.json").write_text(json.dumps(predictions))
    config = {"val": "images", "names": ["person", "statue"], "kpt_shape": [5, width]} | config
    (directory / "data.yaml").write_text(yaml.safe_dump(config))
    return truth, results


@pytest.mark.parametrize(("width", "sigmas"), [(3, None), (2, None), (3, [0.05, 0.1] * 2 + [0.07])])
def test_yolo_pose_files_equal_pycocotools(tmp_path, width, sigmas):
    truth, results = write_yolo_dataset(tmp_path, width, {"kpt_oks_sigmas": sigmas})
    for name in "predictions.json", "text":
        result = evaluate_keypoints(tmp_path / "data.yaml", tmp_path / name)
        assert_equals_pycocotools(result, truth, results, sigmas or [0.2] * 5)
        assert ("kpt_oks_sigmas" if sigmas else "1/5, as in Ultralytics") in result.notes[0]
        assert "pose_rows" not in result.counts
    formats = {"truth_format": "yolo-pose", "detection_format": "yolo-pose"}
    result = evaluate_keypoints(
        tmp_path / "labels", tmp_path / "text", image_sizes="640x480", **formats
    )
    assert_equals_pycocotools(result, truth, results, [0.2] * 5)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"kpt_shape": [6, 3]}, r"1.txt, line 1: expected 18 numbers .* `kpt_shape` .* got 15"),
        ({"kpt_shape": [5, 4]}, r"data.yaml, `kpt_shape`: Expected `int` <= 3"),
        ({"kpt_oks_sigmas": [0.1] * 4}, r"data.yaml, `kpt_oks_sigmas`: .* length >= 5"),
        ({"kpt_oks_sigmas": [0] * 5}, r"data.yaml, `kpt_oks_sigmas`: Expected `float` > 0"),
    ],
)
def test_an_invalid_data_yaml_is_an_error(tmp_path, config, message):
    write_yolo_dataset(tmp_path, 3, config)
    with pytest.raises(ValueError, match=message):
        evaluate_keypoints(tmp_path / "data.yaml", tmp_path / "text")


def test_yolo_labels_with_an_ambiguous_keypoint_count_are_an_error(tmp_path):
    (tmp_path / "a.txt").write_text("0 .5 .5 .2 .2 .45 .45 .5 .55 .55 .5\n")
    with pytest.raises(ValueError, match=r"a.txt, line 1: .* could be 2 or 3 keypoints"):
        evaluate_keypoints(tmp_path, [], truth_format="yolo-pose")


def test_the_command_prints_the_ten_metrics(tmp_path):
    truth, results = make_pose_scene()
    paths = write_json(tmp_path, truth, results)
    arguments = ["eval", *map(str, paths), "--iou-type", "keypoints", "--errors"]
    output = CliRunner().invoke(app, [*arguments, "--json"]).stdout
    assert json.loads(output)["summary"] == evaluate_keypoints(truth, results).summary
    output = CliRunner().invoke(app, arguments).stdout
    assert "COCO protocol, matched by OKS at 0.5 to 0.95" in output
    assert "\nAR     AR50   AR75   ARm    ARl\n" in output


@pytest.mark.parametrize("indent", [None, 2, "\t"])
def test_keypoints_in_a_file_are_parsed_as_python_parses_them(tmp_path, indent):
    truth, results = make_pose_scene()
    results[0]["keypoints"][:5] = [1e-7, -3, 1e22, 0.00012345678901234567, -0.0]
    paths = write_json(tmp_path, truth, results)
    paths[1].write_text(json.dumps(results, indent=indent), newline="\r\n")
    poses = evaluate_keypoints(*paths)._dataset.detections.shapes.values
    assert poses[:, 5:].tolist() == [x["keypoints"] for x in results]


@pytest.mark.parametrize("value", [5, "1,2]", [[1, 2, 3]] * 17, [1, None, 3] * 17, {"x": [1]}])
def test_keypoints_that_are_not_a_list_of_numbers_name_their_record(tmp_path, value):
    truth, results = make_pose_scene()
    results[3]["keypoints"] = value
    with pytest.raises(ValueError, match=r"results.json, record 4, `keypoints`: Expected"):
        evaluate_keypoints(*write_json(tmp_path, truth, results))


@pytest.mark.parametrize("length", [0, 34, 42, 50])
@pytest.mark.parametrize("index", [0, 5])
def test_a_keypoint_list_of_another_length_names_its_record(tmp_path, index, length):
    for side, name in enumerate(["truth.json, annotations", "results.json,"]):
        truth, results = make_pose_scene()
        (truth["annotations"], results)[side][index] |= {
            "keypoints": [1] * length,
            "num_keypoints": 3,
        }
        message = f"{name} record {index + 1}: expected 51 numbers for 17 .* got {length} numbers"
        with pytest.raises(ValueError, match=message):
            evaluate_keypoints(*write_json(tmp_path, truth, results))


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"keypoints": None}, {}, r"detections\[1\]\['keypoints'\] must have shape \(1, K, 3\)"),
        ({"keypoints": np.ones((1, 51))}, {}, r"got \(1, 51\)"),
        ({"keypoints": np.ones((2, 17, 3))}, {}, r"got \(2, 17, 3\)"),
        ({"keypoints": np.ones((1, 14, 3))}, {}, r"detections\[1\] must have 17 keypoints"),
        ({}, {"measure": "iou"}, "requires a measure that reads keypoints"),
        ({}, {"protocol": "voc07"}, "iou_type must be"),
        ({}, {"fmt": "pose"}, "fmt describes boxes"),
        ({}, {"fmt": "polygon"}, "with keypoints, fmt must be"),
    ],
)
def test_invalid_arrays_and_options_are_errors(change, options, message):
    with pytest.raises(ValueError, match=message):
        evaluate_keypoints([IMAGE] * 2, [IMAGE, IMAGE | change], **options)


def test_inputs_that_do_not_correspond_are_errors():
    fewer = IMAGE | {"keypoints": IMAGE["keypoints"][:, :14]}
    with pytest.raises(ValueError, match="must have 17 keypoints, as the ground truth has; got 14"):
        evaluate_keypoints([IMAGE], [fewer])
    with pytest.raises(ValueError, match="the poses have 14 keypoints"):
        ik.AveragePrecision(iou_type="keypoints").update([fewer], [fewer])
    with pytest.raises(ValueError, match="keypoints of the detections lie from 0 to 1"):
        evaluate_keypoints([IMAGE], [IMAGE | {"keypoints": IMAGE["keypoints"] / 100}])
    with pytest.raises(ValueError, match=r"truth\[0\], row 0: expected finite labelled keypoints"):
        evaluate_keypoints([IMAGE | {"keypoints": IMAGE["keypoints"] * np.nan}], [IMAGE])
    truth, results = make_pose_scene(has_boxes=True)
    with pytest.raises(ValueError, match="detections has none"):
        evaluate_keypoints(truth, [x | {"keypoints": None} for x in results])
