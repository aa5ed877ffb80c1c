"""Matching the classes and the images of the two inputs."""

import numpy as np
import pytest

import ioukit as ik
from tests.support.coco_scenes import (
    approximate_summary,
    convert_to_arrays,
    generate_coco,
    run_pycocotools,
)

COCO_IDS = sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})


def make_perfect_inputs(class_ids, listed_ids=None):
    """One object on each image, with ids from 0 and file names from 1."""
    records = [
        {"image_id": i, "category_id": class_id, "bbox": [20 * i, 0, 9, 9], "score": 0.9}
        for i, class_id in enumerate(class_ids)
    ]
    return {
        "images": [{"id": i, "file_name": f"{i + 1}.jpg"} for i in range(len(records))],
        "categories": [
            {"id": x, "name": f"class {x}"} for x in listed_ids or sorted(set(class_ids))
        ],
        "annotations": records,
    }, records


def shift_ids(records, key, offset):
    return [x | {key: x[key] + offset} for x in records]


@pytest.mark.parametrize("is_sampled", [True, False])
@pytest.mark.parametrize("offset", [1, -1])
def test_shifted_classes_are_an_error_until_declared(force_path, offset, is_sampled):
    force_path(small_blocks=is_sampled)
    truth, results = make_perfect_inputs([1, 2, 3, 1, 2], listed_ids=[0, 1, 2, 3])
    shifted = shift_ids(results, "category_id", -offset)
    with pytest.raises(ValueError, match=f"5 would with --class-offset {offset} "):
        ik.evaluate(truth, shifted)
    assert ik.evaluate(truth, shifted, class_offset=offset).summary["AP"] == 1
    assert ik.evaluate(truth, shifted, class_offset=0).summary["AP"] == 0


@pytest.mark.parametrize(("shifted_count", "total"), [(2, 2), (3, 5), (5, 8)])
def test_weak_evidence_is_no_error(shifted_count, total):
    truth, results = make_perfect_inputs([1] * total, listed_ids=[1, 2])
    results = shift_ids(results[:shifted_count], "category_id", 1) + results[shifted_count:]
    assert ik.evaluate(truth, results).average_recall == pytest.approx(1 - shifted_count / total)


def test_a_numbering_that_drops_listed_detections_is_no_candidate():
    truth, results = make_perfect_inputs([1] * 5 + [2] * 2)
    results = [x | {"category_id": 2} for x in results[:6]] + [results[6] | {"category_id": 1}]
    assert ik.evaluate(truth, results).average_recall == 0.25


def test_arrays_are_never_checked():
    truth, results = make_perfect_inputs([1, 2, 3, 1, 2])
    for record in truth["annotations"]:
        record |= {"area": 81, "iscrowd": 0}
    preds, target = convert_to_arrays(truth, shift_ids(results, "category_id", 1))
    assert ik.evaluate(target, preds, fmt="xywh").summary["AP"] == 0


def test_80_classes_against_91_ids():
    truth, results = make_perfect_inputs([1, 44, 62, 67, 90], listed_ids=COCO_IDS)
    results = [x | {"category_id": COCO_IDS.index(x["category_id"])} for x in results]
    with pytest.raises(ValueError, match=r"80 classes.*--detection-names"):
        ik.evaluate(truth, results)
    names = [f"class {x}" for x in COCO_IDS]
    assert ik.evaluate(truth, results, detection_names=names).summary["AP"] == 1


@pytest.mark.parametrize(
    ("class_ids", "listed_ids", "offset"),
    [
        ([0, 1, 2], None, 1),
        ([1, 2, 3], None, 0),
        ([1, 2, 3], [0, 1, 2, 3], 0),
        ([1, 90], COCO_IDS, 0),
    ],
)
def test_ultralytics_numbering_against_coco_ground_truth(class_ids, listed_ids, offset):
    truth, results = make_perfect_inputs(class_ids, listed_ids)
    results = shift_ids(results, "category_id", offset)
    assert ik.evaluate(truth, results, detection_format="ultralytics").summary["AP"] == 1


def test_skipping_every_detection_is_an_error():
    truth, results = make_perfect_inputs([1, 2])
    with pytest.raises(ValueError, match="no class is common"):
        ik.evaluate(truth, shift_ids(results, "category_id", 10))


@pytest.mark.parametrize("classes", [[5, 9], ["class 5", "9"], np.array([9, 5])])
def test_a_subset_of_classes(classes):
    truth, results = generate_coco(1)
    result = ik.evaluate(truth, results, classes=classes)
    assert result.summary == approximate_summary(run_pycocotools(truth, results, catIds=[5, 9]))
    skipped_count = sum(x["category_id"] in (1, 12) for x in results)
    assert result.counts["detections_not_selected"] == skipped_count
    assert (result.matches().outcome == "skipped").sum() == skipped_count


def test_two_classes_with_one_name_stay_two():
    truth, results = make_perfect_inputs([1, 5])
    truth["categories"] = [{"id": x, "name": "crane"} for x in (5, 1)]
    swapped = [x | {"category_id": 6 - x["category_id"]} for x in results]
    for records, expected_ap in (results, 1), (swapped, 0):
        result = ik.evaluate(truth, truth | {"annotations": records})
        assert result.summary["AP"] == expected_ap
        assert list(result.per_class) == ["crane (5)", "crane (1)"]
    with pytest.raises(ValueError, match="Give each class its own name"):
        ik.evaluate(truth, [x | {"category_id": "crane"} for x in results])


@pytest.mark.parametrize("names", [["cone"], ["barrel", "cone"]])
def test_an_unused_category_0_with_the_name_of_a_class(names):
    """Roboflow names category 0 after the annotation group."""
    truth, results = make_perfect_inputs(list(range(1, len(names) + 1)))
    truth["categories"] = [{"id": i, "name": x} for i, x in enumerate(["cone", *names])]
    indexed = shift_ids(results, "category_id", -1)
    named = [x | {"category_id": names[x["category_id"]]} for x in indexed]
    assert ik.evaluate(truth, indexed, detection_names=names).summary["AP"] == 1
    assert ik.evaluate(truth, named).summary["AP"] == 1
    categories = [{"id": i, "name": x} for i, x in enumerate(names)]
    assert (
        ik.evaluate(truth | {"categories": categories, "annotations": indexed}, truth).summary["AP"]
        == 1
    )


def test_ids_tell_equal_names_apart_only_in_one_numbering():
    truth, results = make_perfect_inputs([0, 1, 2])
    truth["categories"] = [{"id": i, "name": x} for i, x in enumerate(["car", "car", "bus"])]
    with pytest.raises(ValueError, match="Give each class its own name"):
        ik.evaluate(truth, results[:2], detection_names=["car", "bus"])
    result = ik.evaluate(truth, results[::2], detection_names={0: "car", 2: "bus"})
    assert result.average_recall == pytest.approx(2 / 3)


def test_image_ids_that_are_file_stems():
    truth, results = make_perfect_inputs([1] * 10)
    by_stem = shift_ids(results, "image_id", 1)
    assert ik.evaluate(truth, by_stem).summary["AP"] == 1
    assert ik.evaluate(truth, results[1:]).average_recall == pytest.approx(0.9)
    with pytest.raises(ValueError, match="Use --match-images-by name"):
        ik.evaluate(truth, by_stem[:9])
    for key, recall in ("name", 0.9), ("id", 0):
        result = ik.evaluate(truth, by_stem[:9], match_images_by=key)
        assert result.average_recall == pytest.approx(recall)


def evaluate_trees(directory, label_paths, detection_paths, **options):
    """Write one box in each file. A path's index, or the index after a colon, selects the box."""
    for root, paths, score in ("labels", label_paths, ""), ("detections", detection_paths, "0.9"):
        for index, entry in enumerate(paths):
            name, _, box_index = entry.partition(":")
            (path := directory / root / f"{name}.txt").parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"0 {0.1 + 0.2 * int(box_index or index)} 0.5 0.1 0.1 {score}")
    options |= {"truth_format": "yolo", "detection_format": "yolo", "image_sizes": "640x480"}
    return ik.evaluate(directory / "labels", directory / "detections", **options)


@pytest.mark.parametrize(
    ("labels", "detections", "options"),
    [
        (["a", "night/b"], ["a", "b"], {}),
        (["a", "night/a"], ["a", "night/a"], {}),
        (["day/a", "night/a"], ["run/day/a", "run/night/a"], {}),
        (["IMG_2"], ["img_2"], {}),
        (["val/a", "train/b"], ["a"], {"split": "val"}),
        (["valid/a", "train/a"], ["a"], {"split": "val"}),
        (["val/a", "train/a"], ["val/a", "train/a"], {"split": "val"}),
        (["val/a", "train/a"], ["a"], {"images": ["val/a.jpg"]}),
        (["a"], ["val/a", "train/b"], {"split": "val"}),
        (["val/a", "train/b"], ["a", "b"], {}),
        (["val2017/a", "train2017/b"], ["a"], {"split": "val"}),
        (["val2017/a", "val2014/b"], ["a"], {"split": "val2017"}),
        (["day/a", "night/b"], ["run/a", "run/b"], {}),
    ],
)
def test_directory_trees(tmp_path, labels, detections, options):
    assert evaluate_trees(tmp_path, labels, detections, **options).summary["AP"] == 1


@pytest.mark.parametrize(
    ("labels", "detections", "message"),
    [
        (["day/a", "night/a"], ["a"], "several images have that name"),
        (["a", "night/a"], ["a"], "several images have that name"),
        (["a"], ["day/a", "night/a"], "several images have that name"),
        (["val/a", "train/b"], ["a"], "--split val"),
        (["a"], ["val/a", "train/b"], "--split val"),
        (["val2017/a", "train2017/b"], ["a"], "--split val2017"),
        (["Validation/a", "Training/b"], ["a"], "--split Validation"),
    ],
)
def test_ambiguous_directory_trees(tmp_path, labels, detections, message):
    with pytest.raises(ValueError, match=message):
        evaluate_trees(tmp_path, labels, detections)


def test_an_unlabeled_directory_is_not_matched_by_its_stems(tmp_path):
    result = evaluate_trees(tmp_path, ["day/a", "day/b"], ["day/a", "night/b"])
    assert result.matches().outcome.tolist() == ["true", "false", "missed"]


def test_an_unlabeled_image_is_not_its_namesake_in_another_directory(tmp_path):
    result = evaluate_trees(tmp_path, ["day/a", "night/b"], ["night/a", "night/b"])
    assert result.matches().outcome.tolist() == ["false", "true", "missed"]
    assert result.counts == {"images_without_labels": 1}
