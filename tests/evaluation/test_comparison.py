"""`ik.compare_results`."""

import pickle

import numpy as np
import pytest

import ioukit as ik
from ioukit.evaluation._diagnose.bootstrap import build_rankings, compute_weighted_map
from tests.support.coco_scenes import convert_to_arrays, generate_coco


def generate_arrays(seed, image_count=12):
    """With distinct scores: the order of ties depends on the order of the resampled images."""
    preds, target = convert_to_arrays(*generate_coco(seed, image_count))
    rng = np.random.default_rng(seed)
    return [x | {"scores": rng.random(len(x["scores"]))} for x in preds], target


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"protocol": "voc12", "thresholds": [0.3, 0.5]},
        {"protocol": "voc07"},
        {"recall_points": 40, "thresholds": {1: 0.3, 5: 0.5, 9: 0.7}, "max_detections": 2},
    ],
)
def test_weighted_counts_equal_an_evaluation_of_the_resampled_images(options):
    preds, target = generate_arrays(2)
    result = ik.evaluate(target, preds, fmt="xywh", **options)
    rng = np.random.default_rng(0)
    weights = np.column_stack([*rng.poisson(1, (6, 12)), np.ones(12), np.eye(12)]).astype(np.int32)
    rankings = build_rankings(result._scores, np.arange(12))
    actual = compute_weighted_map(rankings, weights, result.recall_points)
    for column, value in zip(weights.T, actual, strict=True):
        resampled = ([x[i] for i in np.repeat(range(12), column)] for x in (target, preds))
        expected = ik.evaluate(*resampled, fmt="xywh", **options).summary["AP"]
        assert value == pytest.approx(np.nan if expected is None else expected, nan_ok=True)


def test_unit_weights_reproduce_lvis_ap_with_its_exempt_detections():
    truth, results = generate_coco(1, 40)
    for image in truth["images"]:
        image |= {"neg_category_ids": [1], "not_exhaustive_category_ids": [5]}
    for category in truth["categories"]:
        category["frequency"] = "f"
    result = ik.evaluate(truth, results, class_offset=0)
    assert result.counts["detections_unverified"] > 0
    rankings = build_rankings(result._scores, np.arange(40))
    actual = compute_weighted_map(rankings, np.ones((40, 1), np.int32), result.recall_points)
    assert actual.item() == pytest.approx(result.summary["AP"])


def simulate_comparison(rng, image_count, **options):
    """Two detectors that share each image's difficulty. The candidate localizes better."""
    objects = np.array([[50.0 * i, 0, 50 * i + 20, 20] for i in range(4)])
    truth = [{"boxes": objects, "labels": np.array([0, 0, 1, 1])}] * image_count
    difficulty = rng.uniform(0.5, 2, (image_count, 1, 1))
    results = []
    for noise in 2, 1.7:
        boxes = objects + noise * difficulty * rng.normal(size=(image_count, 4, 4))
        scores = rng.random((image_count, 4))
        detections = [
            truth[0] | {"boxes": x, "scores": y} for x, y in zip(boxes, scores, strict=True)
        ]
        results.append(ik.evaluate(truth, detections, thresholds=[0.5, 0.7]))
    return ik.compare_results(*results, **options)


@pytest.mark.slow
def test_the_interval_covers_the_true_difference():
    rng = np.random.default_rng(0)
    population_difference = simulate_comparison(rng, 30_000, resample_count=2).difference
    intervals = np.array([simulate_comparison(rng, 60, seed=i).interval for i in range(300)])
    is_covered = (intervals[:, 0] <= population_difference) & (
        population_difference <= intervals[:, 1]
    )
    assert 0.92 <= is_covered.mean() <= 0.98


def test_the_comparison_is_paired_seeded_and_antisymmetric():
    preds, target = generate_arrays(2, 30)
    changed = [x | {"boxes": x["boxes"] + 2} for x in preds]
    baseline, candidate = (ik.evaluate(target, x, fmt="xywh") for x in (preds, changed))
    comparison = ik.compare_results(baseline, candidate)
    assert comparison.difference == candidate.summary["AP"] - baseline.summary["AP"]
    low, high = comparison.interval
    assert low < comparison.difference < high
    assert ik.compare_results(candidate, baseline).interval == pytest.approx((-high, -low))
    assert ik.compare_results(baseline, candidate) == pickle.loads(pickle.dumps(comparison))
    assert ik.compare_results(baseline, candidate, seed=1) != comparison
    assert ik.compare_results(baseline, baseline).interval == (0, 0)


def test_a_class_that_only_one_detector_predicts_changes_nothing():
    preds, target = generate_arrays(2)
    changed = [x | {"labels": np.where(x["labels"] == 12, 0, x["labels"])} for x in preds]
    baseline, candidate = (ik.evaluate(target, x, fmt="xywh") for x in (preds, changed))
    assert baseline.classes != candidate.classes
    assert ik.compare_results(baseline, candidate).interval == pytest.approx((0, 0))


IMAGE = {"boxes": [[0, 0, 10, 10], [20, 0, 30, 10]], "labels": [0, 1], "scores": [1, 1]}


@pytest.mark.parametrize(
    ("truth", "options", "message"),
    [
        ([IMAGE] * 3, {}, "same images; got 2 and 3. In only one of them: 2"),
        ([IMAGE, IMAGE | {"labels": [0, 2]}], {}, "objects in only one of them: 2"),
        ([IMAGE, IMAGE | {"labels": [0, 0]}], {}, "differs in the images 1"),
        ([IMAGE | {"boxes": [[0, 0, 9, 9]] * 2}, IMAGE], {}, "differs in the images 0"),
        ([IMAGE] * 2, {"measure": "giou"}, "same measure"),
        ([IMAGE] * 2, {"thresholds": 0.5}, "same thresholds"),
        ([IMAGE] * 2, {"recall_points": 40}, "same recall_points"),
        ([IMAGE] * 2, {"max_detections": None}, "same max_detections; got 100 and None"),
    ],
)
def test_different_evaluations_are_refused(truth, options, message):
    baseline = ik.evaluate([IMAGE] * 2, [IMAGE] * 2)
    with pytest.raises(ValueError, match=message):
        ik.compare_results(baseline, ik.evaluate(truth, [IMAGE] * len(truth), **options))


def test_images_without_label_files_may_have_detections_in_one_result_only(tmp_path):
    def evaluate_files(directory, names, has_empty_labels):
        for role in "labels", "detections":
            (directory / role).mkdir(parents=True)
        for name in "abcxy" if has_empty_labels else "abc":
            (directory / "labels" / f"{name}.txt").write_text("0 .5 .5 .2 .2" * (name in "abc"))
        for name in names:
            row = f"0 .5 .5 .2 .2 {ord(name) / 200}"
            (directory / "detections" / f"{name}.txt").write_text(row)
        options = {"truth_format": "yolo", "detection_format": "yolo", "image_sizes": "640x480"}
        return ik.evaluate(directory / "labels", directory / "detections", **options)

    actual, expected = (
        ik.compare_results(
            *(evaluate_files(tmp_path / f"{x}{flag}", x, flag) for x in ("ax", "abcy"))
        )
        for flag in (False, True)
    )
    assert actual == expected
    assert actual.difference > 0


def test_one_image_gives_no_interval():
    result = ik.evaluate([IMAGE], [IMAGE])
    with pytest.raises(ValueError, match=r"at least 2 images.*got 1"):
        ik.compare_results(result, result)


def test_invalid_arguments():
    result = ik.evaluate([{"boxes": [], "labels": []}], [IMAGE])
    with pytest.raises(ValueError, match="no ground truth"):
        ik.compare_results(result, result)
    with pytest.raises(ValueError, match="resample_count must be at least 2"):
        ik.compare_results(result, result, resample_count=0)
    with pytest.raises(TypeError, match=r"candidate must be a result of ik\.evaluate; got dict"):
        ik.compare_results(result, result.summary)
