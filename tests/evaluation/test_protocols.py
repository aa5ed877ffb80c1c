"""The rules that differ between protocols, and the files that pycocotools accepts."""

import json

import numpy as np
import pytest

import ioukit as ik
from tests.support.coco_scenes import (
    approximate_summary,
    generate_coco,
    make_single_image,
    run_pycocotools,
)


def make_row(count):
    return np.array([0, 0, 8, 8]) + np.outer(10 * np.arange(count), [1, 0, 1, 0])


def test_auto_removes_the_limit_only_above_100_objects():
    inputs = make_single_image(make_row(1000), make_row(1000))
    result = ik.evaluate(*inputs)
    assert (result.summary["AP"], result.max_detections) == (1, None)
    assert result.summary["AR100"] == pytest.approx(0.1)
    limited = ik.evaluate(*inputs, max_detections=100)
    assert limited.summary["AP"] == pytest.approx(11 / 101)
    assert limited.counts == {"detections_over_limit": 900}
    with_crowd = make_single_image(make_row(101), make_row(101), iscrowd=[1] + [0] * 100)
    assert ik.evaluate(*with_crowd).max_detections == 100


@pytest.mark.parametrize(("count", "voc07", "dota"), [(5, 6, 6), (6, 7, 6), (7, 8, 7)])
def test_recall_points_are_those_of_each_kit(count, voc07, dota):
    inputs = make_single_image(make_row(10), make_row(count))
    assert ik.evaluate(*inputs, protocol="voc07").summary["AP"] == pytest.approx(voc07 / 11)
    assert ik.evaluate(*inputs, protocol="dota").summary["AP"] == pytest.approx(dota / 11)


@pytest.mark.parametrize(("height", "expected_ap"), [(5, 0), (5.01, 1)])
def test_dota_is_strict_adds_no_pixel_and_ignores_difficult_objects(height, expected_ap):
    objects = [[0, 0, 10, 10], [50, 50, 60, 60]]
    inputs = make_single_image(objects, [[0, 0, 10, height]], difficult=[0, 1])
    assert ik.evaluate(*inputs, protocol="dota").summary["AP"] == expected_ap


@pytest.mark.parametrize("seed", range(3))
def test_lvis_equals_pycocotools_on_the_detections_that_count(seed):
    truth, results = generate_coco(seed, images=30, max_count=30)
    rng = np.random.default_rng(seed)
    truth["annotations"] = [x for x in truth["annotations"] if not x["iscrowd"]]
    verified = {(x["image_id"], x["category_id"]) for x in truth["annotations"]}
    for image in truth["images"]:
        image["neg_category_ids"] = [x for x in (1, 5, 9) if rng.random() < 0.3]
        verified |= {(image["id"], x) for x in image["neg_category_ids"]}
    for category, frequency in zip(truth["categories"], "rcff", strict=True):
        category["frequency"] = frequency
    kept = []
    for image in truth["images"]:
        ranked = sorted(
            (x for x in results if x["image_id"] == image["id"]), key=lambda x: -x["score"]
        )
        kept += [x for x in ranked[:12] if (x["image_id"], x["category_id"]) in verified]
    reference = run_pycocotools(truth, kept)
    summary = ik.evaluate(truth, results, max_detections=12).summary
    for key, index in {"APc": 0, "APf": 1, "APr": 2}.items():
        assert summary.pop(key) == pytest.approx(
            reference.eval["precision"][:, :, index, 0, 2].mean()
        )
    assert summary == approximate_summary(reference)


def test_lvis_ignores_unmatched_detections_of_non_exhaustive_classes():
    image = {"id": 1, "neg_category_ids": [], "not_exhaustive_category_ids": [1]}
    records = [{"image_id": 1, "category_id": 1, "bbox": [x, 0, 9, 9], "score": x} for x in (50, 0)]
    truth = {"images": [image], "categories": [{"id": 1}], "annotations": records[1:]}
    result = ik.evaluate(truth, records)
    assert (result.protocol, result.max_detections, result.summary["AP"]) == ("lvis", 300, 1)
    assert (result.matches().outcome.tolist(), result.best_f1()["f1"]) == (["ignored", "true"], 1)
    assert ik.evaluate(truth, records, protocol="coco").summary["AP"] == 0.5


@pytest.mark.parametrize(
    ("section", "change", "count_key"),
    [
        ("annotations", {"category_id": 77}, "objects_of_unlisted_classes"),
        ("annotations", {"image_id": 5000}, "objects_of_unlisted_images"),
        ("annotations", {"bbox": [np.inf, np.inf, -np.inf, -np.inf], "area": 0}, "objects_invalid"),
        ("annotations", {"bbox": [10, 90, 34, -29], "area": -986}, "objects_with_invalid_area"),
        ("annotations", {"iscrowd": 0.0, "category_id": 1.0}, None),
        ("annotations", {"iscrowd": True}, None),
        ("annotations", {"area": np.nan}, None),
        ("images", {}, "images_repeated"),
        ("images", {"id": 5000, "file_name": 7, "width": ""}, None),
        ("categories", {}, "classes_repeated"),
        ("results", {"category_id": 77}, "detections_of_unlisted_classes"),
    ],
)
def test_files_that_pycocotools_scores(tmp_path, section, change, count_key):
    truth, results = generate_coco(2)
    records = results if section == "results" else truth[section]
    records.append(records[0] | ({"id": 9999} if section == "annotations" else {}) | change)
    (path := tmp_path / "truth.json").write_text(json.dumps(truth))
    for source in path, truth:
        result = ik.evaluate(source, results)
        assert result.summary == approximate_summary(run_pycocotools(truth, results))
        assert (
            result.counts.get(count_key) == 1
            if count_key
            else list(result.counts) == ["objects_crowd"]
        )
