"""Error types, the confusion matrix, the worst images and their plots."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

import ioukit as ik
from ioukit.evaluation import Matches, plot
from tests.support.coco_scenes import convert_to_arrays, generate_coco, make_single_image

COCO100 = Path(__file__).parents[3] / "shared" / "data" / "coco100"
HOTCOCO_KEYS = ["Cls", "Loc", "Both", "Dupe", "Bkg", "Miss"]
ERROR_NAMES = ["classification", "localization", "both", "duplicate", "background", "missed"]

# One image with one error of each type.
OBJECTS = [[100 * i, 0, 100 * i + 10, 10] for i in range(5)]
OBJECT_LABELS = ["cat", "cat", "cat", "dog", "cat"]
DETECTIONS = [
    ([0, 0, 10, 9], "dog", "classification"),
    ([100, 0, 110, 4], "cat", "localization"),
    ([200, 0, 210, 3], "dog", "both"),
    ([400, 0, 410, 10], "cat", None),
    ([400, 0, 410, 8], "cat", "duplicate"),
    ([50, 50, 60, 60], "dog", "background"),
    ([300, 0, 310, 10], "dog", None),
]


def evaluate_scene(fmt="xyxy", measure="iou", **options):
    boxes, labels, _ = zip(*DETECTIONS, strict=True)
    objects, boxes = (ik.convert(np.array(x, float), "xyxy", fmt) for x in (OBJECTS, boxes))
    detections = {"boxes": boxes, "labels": labels, "scores": np.arange(9, 2, -1) / 10}
    truth = {"boxes": objects, "labels": OBJECT_LABELS}
    return ik.evaluate([truth], [detections], measure, fmt=fmt, **options)


def check_against_hotcoco(truth, results, threshold):
    import hotcoco

    dataset = hotcoco.COCO(truth)
    evaluator = hotcoco.COCOeval(dataset, dataset.load_res(results), "bbox")
    evaluator.evaluate()
    expected = evaluator.tide_errors(pos_thr=threshold)
    actual = ik.evaluate(truth, results, class_offset=0).analyze_errors(threshold)
    assert list(actual) == ERROR_NAMES
    assert [x["count"] for x in actual.values()] == [expected["counts"][x] for x in HOTCOCO_KEYS]
    gains = [expected["delta_ap"][x] for x in HOTCOCO_KEYS]
    assert [x["ap_gain"] for x in actual.values()] == pytest.approx(gains, abs=1e-9)


@pytest.mark.parametrize("threshold", [0.5, 0.75])
@pytest.mark.parametrize("seed", range(6))
def test_errors_equal_hotcocos(seed, threshold):
    check_against_hotcoco(*generate_coco(seed, 60), threshold)


@pytest.mark.skipif(not COCO100.exists(), reason="needs the coco100 data")
def test_errors_equal_hotcocos_on_real_data():
    names = "instances_val2014_100.json", "instances_val2014_fakebbox100_results.json"
    check_against_hotcoco(*(json.loads((COCO100 / x).read_bytes()) for x in names), 0.5)


def test_gains_by_exact_arithmetic():
    # The cats rank false, true, false, of 4 objects: AP 1/8. The dogs' is 1/4.
    errors = evaluate_scene(protocol="voc12", inclusive=False).analyze_errors()
    assert [x["count"] for x in errors.values()] == [1] * 6
    summed_gains = [(5 / 12 - 1 / 8) + 1 / 12, 1 / 2 - 1 / 8, 1 / 12, 0, 1 / 12, 1 / 6 - 1 / 8]
    assert [2 * x["ap_gain"] for x in errors.values()] == pytest.approx(summed_gains)


@pytest.mark.parametrize(
    ("fmt", "measure"), [("xyxy", "giou"), pytest.param("polygon", "iou", marks=pytest.mark.slow)]
)
def test_matches_name_the_error_and_the_nearest_object(fmt, measure):
    matches = evaluate_scene(fmt, measure).matches()
    assert matches.error.tolist() == [*(x[2] for x in DETECTIONS), None, None, "missed"]
    assert matches.nearest_object.tolist() == [0, 1, 2, -1, 4, *[-1] * 5]
    assert matches.nearest_label.tolist() == ["cat", "cat", "cat", None, "cat", *[None] * 5]
    np.testing.assert_allclose(matches.nearest_overlap, [0.9, 0.4, 0.3, np.nan, 0.8, *[np.nan] * 5])
    assert matches.object.tolist() == [-1, -1, -1, 4, -1, -1, 3, 0, 1, 2]


@pytest.mark.parametrize("spatial_index", [pytest.param(True, marks=pytest.mark.slow), False])
def test_nearest_overlap_is_the_maximum_over_the_image(force_path, spatial_index):
    force_path(spatial_index=spatial_index, small_blocks=True)
    preds, target = convert_to_arrays(*generate_coco(2))
    target = [{"boxes": x["boxes"], "labels": x["labels"]} for x in target]
    matches = ik.evaluate(target, preds, fmt="xywh").matches()
    assert (matches.nearest_object >= 0).sum() > 20
    for row in np.flatnonzero(matches.outcome == "false"):
        image = matches.image[row]
        box = preds[image]["boxes"][matches.detection[row]]
        overlaps = ik.iou(box, target[image]["boxes"].reshape(-1, 4), fmt="xywh")
        assert np.nan_to_num(matches.nearest_overlap[row]) == pytest.approx(overlaps.max(initial=0))
        if overlaps.any():
            assert overlaps[matches.nearest_object[row]] == pytest.approx(overlaps.max())


def test_errors_at_a_negative_threshold():
    inputs = make_single_image(
        [[0, 0, 10, 10]], [[11, 0, 21, 10], [12, 0, 22, 10], [99, 0, 109, 10]]
    )
    matches = ik.evaluate(*inputs, "giou", thresholds=-0.2).matches()
    assert matches.error.tolist() == [None, "duplicate", "background"]


def test_confusion_matrix_and_worst_images():
    result = evaluate_scene()
    assert result.classes == ["cat", "dog"]
    assert result.compute_confusion_matrix().tolist() == [[1, 1, 2], [0, 1, 0], [2, 2, 0]]
    assert result.compute_confusion_matrix(0.95, 0.6).tolist() == [[1, 0, 3], [0, 0, 1], [1, 2, 0]]
    assert result.find_worst_images() == [{"image": 0, "true": 2, "false": 5, "missed": 3}]
    assert result.find_worst_images(min_score=1)[0] == {
        "image": 0,
        "true": 0,
        "false": 0,
        "missed": 5,
    }


def test_a_confused_detection_takes_the_best_undetected_object():
    truth = {"boxes": [[0, 0, 10, 8], [0, 0, 10, 10]], "labels": [0, 1]}
    detections = {"boxes": [[0, 0, 10, 10]] * 3, "labels": [2, 3, 4], "scores": [0.5, 0.9, 0.4]}
    matrix = ik.evaluate([truth], [detections]).compute_confusion_matrix()
    assert np.argwhere(matrix).tolist() == [[0, 2], [1, 3], [5, 4]]


@pytest.mark.parametrize("protocol", ["coco", "voc07"])
def test_counts_agree_with_matches(protocol):
    result = ik.evaluate(*generate_coco(1, 40), protocol=protocol, class_offset=0)
    matches, matrix = result.matches(), result.compute_confusion_matrix(min_score=0)
    for index, (name, row) in enumerate(result.per_class.items()):
        outcomes = matches.outcome[matches.label == name].tolist()
        assert matrix[index, index] == outcomes.count("true")
        assert matrix[index].sum() == row["objects"]
        assert matrix[:, index].sum() == outcomes.count("true") + outcomes.count("false")
    images = result.find_worst_images(None, min_score=0)
    for row in images:
        outcomes = matches.outcome[matches.image == row["image"]].tolist()
        assert all(row[key] == outcomes.count(key) for key in ("true", "false", "missed"))
    error_counts = [row["false"] + row["missed"] for row in images]
    assert error_counts == sorted(error_counts, reverse=True)
    assert sum(error_counts) == np.isin(matches.outcome, ["false", "missed"]).sum()
    assert result.find_worst_images(3, min_score=0) == images[:3]


@pytest.mark.parametrize(("object_count", "detection_count"), [(0, 0), (0, 1), (1, 0)])
def test_empty_inputs(object_count, detection_count):
    result = ik.evaluate(*make_single_image(OBJECTS[:object_count], OBJECTS[:detection_count]))
    errors = result.analyze_errors()
    assert errors["missed"] == {"count": object_count, "ap_gain": 0 if object_count else None}
    assert errors["background"]["count"] == detection_count
    assert result.compute_confusion_matrix().sum() == object_count + detection_count
    assert len(result.matches().error) == object_count + detection_count
    assert "1 images" in str(result)
    assert len(plot.figure(result).axes) == 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x.analyze_errors(0.42), "threshold must be one of 0.5, 0.55"),
        (lambda x: x.compute_confusion_matrix(min_score=np.nan), "min_score must be a number"),
        (lambda x: x.find_worst_images(-1), "count must be at least 0"),
    ],
)
def test_invalid_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(evaluate_scene())


def test_a_threshold_of_another_type_is_named():
    with pytest.raises(TypeError, match=r"threshold must be a number; got '0\.5'"):
        evaluate_scene().analyze_errors("0.5")


def test_matches_with_the_columns_of_release_0_2_load():
    columns = tuple(evaluate_scene().matches()[:7])
    # Pickle rebuilds a named tuple by this call.
    for stored in columns, (*columns, *[np.empty(0)] * 4):  # as 0.3.0 stored them again
        matches = Matches.__new__(Matches, *stored)
        assert matches.outcome is columns[-1]
        assert set(map(len, matches)) == {len(columns[0])}
        assert (set(matches.error), set(matches.nearest_object)) == ({None}, {-1})


def test_pickled_results_are_diagnosed():
    directory = Path(__file__).parents[1] / "stored" / "version_1"
    results, metrics = (
        pickle.loads((directory / f"{name}.pickle").read_bytes()) for name in ("results", "metrics")
    )
    current = pickle.loads(pickle.dumps(evaluate_scene()))
    for result in current, *results.values(), *(x.compute() for x in metrics.values()):
        outcomes = result.matches().outcome.tolist()
        counts = [x["count"] for x in result.analyze_errors().values()]
        assert sum(counts[:5]) == outcomes.count("false")
        assert result.compute_confusion_matrix(min_score=0).trace() == outcomes.count("true")
        if result.images > 1:
            assert ik.compare_results(result, result, resample_count=10)[:2] == (0, (0, 0))
        assert f"{result.summary['AP']:.3f}" in str(result)


def test_the_table_aligns_wide_characters_and_escapes_controls():
    image = {"boxes": OBJECTS[:2], "labels": ["猫猫猫猫", "a\nb"], "scores": [1, 1]}
    lines = str(ik.evaluate([image], [image])).splitlines()
    assert lines[2].startswith(r"a\nb ")
    assert len(lines[0]) == len(lines[2]) == len(lines[3]) + 4


def test_the_plots_show_the_results():
    result = evaluate_scene()
    _, errors, confusion = plot.figure(result).axes
    gains = [x["ap_gain"] for x in result.analyze_errors().values()]
    assert [bar.get_width() for bar in errors.patches] == gains
    cells = {x.get_position()[::-1]: int(x.get_text()) for x in confusion.texts}
    assert cells == {(0, 0): 1, (0, 1): 1, (0, 2): 2, (1, 1): 1, (2, 0): 2, (2, 1): 2}


def test_the_matrix_plot_sums_classes_beyond_twenty_and_shows_names_as_text():
    labels = [rf"$\x{i:02}$" for i in range(30)]
    image = {"boxes": [[20 * i, 0, 20 * i + 9, 9] for i in range(30)], "labels": labels}
    detections = image | {"labels": [*labels[:-1], labels[-2]], "scores": [1] * 30}
    figure = Figure()
    ax = plot.draw_confusion_matrix(ik.evaluate([image], [detections]), figure.subplots())
    figure.draw_without_rendering()
    expected = [*labels[:18], *labels[-2:], "(10 more)", "(background)"]
    assert [x.get_text() for x in ax.get_yticklabels()] == expected
    assert sum(int(x.get_text()) for x in ax.texts) == 30
