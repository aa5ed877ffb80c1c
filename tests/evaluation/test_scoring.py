"""The metrics, against pycocotools, reference loops and worked examples."""

import copy
import pickle
from fractions import Fraction

import numpy as np
import pytest
import shapely

import ioukit as ik
from ioukit.evaluation._data.shapes import Shapes
from ioukit.evaluation._match.candidates import PairSearch
from ioukit.parts import intersection, ratio
from tests.support.coco_scenes import (
    SUMMARY_KEYS,
    approximate_summary,
    convert_to_arrays,
    generate_coco,
    make_single_image,
    run_pycocotools,
)


@pytest.mark.parametrize("seed", range(12))
def test_equals_pycocotools(seed):
    truth, results = generate_coco(seed)
    reference, actual = run_pycocotools(truth, results), ik.evaluate(truth, results)
    assert list(actual.summary) == SUMMARY_KEYS
    assert actual.summary == approximate_summary(reference)
    for k, label in enumerate([1, 5, 9]):
        curve = reference.eval["precision"][:, :, k, 0, 2]
        np.testing.assert_allclose(actual.curves[f"class {label}"], curve, atol=1e-12)
        assert actual.per_class[f"class {label}"]["AP"] == pytest.approx(curve.mean())
    assert actual.per_class["class 12"]["AP"] is None


def test_overlaps_are_rounded_as_in_pycocotools():
    """Every pair has an IoU of exactly 0.5 or 0.75, so rounding alone decides."""
    rng = np.random.default_rng(0)
    truth, results = {"images": [], "categories": [{"id": 1}], "annotations": []}, []
    for i in range(1, 200):
        x, y, w, h = (rng.integers(100, 9000, 4) / 100).tolist()
        record = {"id": i, "image_id": i, "category_id": 1, "iscrowd": 0, "area": 1}
        truth["images"].append({"id": i})
        truth["annotations"].append(record | {"bbox": [x, y, 4 * w, h]})
        results.append(record | {"bbox": [x, y, (2 + i % 2) * w, h], "score": 1})
    assert ik.evaluate(truth, results).summary == approximate_summary(
        run_pycocotools(truth, results)
    )


def test_scores_of_any_sign_and_closeness():
    truth, results = generate_coco(6)
    scores = [-2, -1e-300, -0.0, 0.0, 5e-324, 1 - 2e-16, 1 - 1e-16, 1, np.inf]
    results = [x | {"score": scores[int(8 * x["score"])]} for x in results]
    assert ik.evaluate(truth, results).summary == approximate_summary(
        run_pycocotools(truth, results)
    )


@pytest.mark.parametrize("max_count", [4, 40])
def test_small_batches_and_threads_change_nothing(max_count, force_path):
    force_path(small_blocks=True)
    truth, results = generate_coco(1, max_count=max_count)
    assert ik.evaluate(truth, results).summary == approximate_summary(
        run_pycocotools(truth, results)
    )


@pytest.mark.parametrize("name", ["giou", "diou", "iof"])
def test_other_measures_at_any_thresholds(name):
    truth, results = generate_coco(2)
    thresholds = np.array([0.75, -0.3, 0.5, 0.1, 1])
    reference = run_pycocotools(
        truth, results, lambda a, b: getattr(ik, name)(a, b, fmt="xywh"), iouThrs=thresholds
    )
    assert ik.evaluate(truth, results, name, thresholds=thresholds).summary == approximate_summary(
        reference
    )


def test_a_users_measure_gets_the_detection_first_and_its_parameters():
    @ik.measure
    def object_coverage(a, b, *, bonus=0.0):
        return ratio(intersection(a, b), b.size) + bonus

    inputs = make_single_image([[0, 0, 10, 10]], [[0, 0, 4, 10]])
    assert ik.evaluate(*inputs, object_coverage, thresholds=0.5).summary["AP"] == 0
    assert ik.evaluate(*inputs, object_coverage.using(bonus=0.2), thresholds=0.5).summary["AP"] == 1


@pytest.mark.parametrize(
    "measure", [ik.ciou, ik.siou, ik.probiou, ik.inner(ik.giou, 0.7)], ids=repr
)
def test_overlaps_equal_the_measure(measure):
    objects, detections = [[0.1, 0.2, 10.3, 7.7]], [[1.4, 0.9, 9.1, 9.3]]
    matches = ik.evaluate(
        *make_single_image(objects, detections), measure, thresholds=0.1
    ).matches()
    assert matches.overlap == pytest.approx(measure(detections, objects), abs=1e-12)
    assert (
        ik.evaluate(*make_single_image(detections, detections), measure, thresholds=1).summary["AP"]
        == 1
    )


@pytest.mark.parametrize("limit", [3, 150, None])
def test_max_detections(limit):
    truth, results = generate_coco(2, images=6, max_count=900)
    reference = run_pycocotools(truth, results, maxDets=[1, 2, limit or 10**6]).eval["precision"][
        ..., 0, 2
    ]
    actual = ik.evaluate(truth, results, max_detections=limit).summary
    assert actual["AP"] == pytest.approx(reference[reference >= 0].mean(), abs=1e-9)
    assert actual["AP"] != ik.evaluate(truth, results).summary["AP"]


@pytest.mark.parametrize("encode", [int, "id-{}".format])
def test_perfect_results_with_ids_from_0_or_strings(encode):
    records = [
        {"id": i, "image_id": encode(i), "category_id": encode(0), "bbox": [i, 0, 9, 9], "score": 1}
        for i in range(2)
    ]
    images = [{"id": encode(i)} for i in range(2)]
    truth = {"images": images, "categories": [{"id": encode(0)}], "annotations": records}
    summary = ik.evaluate(truth, records, max_detections=1000).summary
    assert summary == {key: None if key[2:] in ("m", "l") else 1 for key in SUMMARY_KEYS}


def test_empty_inputs():
    box = [[0, 0, 5, 5]]
    assert ik.evaluate(*make_single_image(box, [])).summary["AP"] == 0
    assert ik.evaluate(generate_coco(0)[0], []).summary["AP"] == 0
    for inputs in (
        make_single_image([], box),
        make_single_image([], []),
        make_single_image(box, box, iscrowd=[1]),
    ):
        result = ik.evaluate(*inputs)
        assert set(result.summary.values()) == set(result.best_f1().values()) == {None}
        assert "missed" not in result.matches().outcome


def test_a_crowd_matches_by_iof():
    objects, detections = [[0, 0, 100, 100], [200, 0, 210, 10]], [[1, 1, 5, 5], [200, 0, 210, 10]]
    for protocol in "coco", "voc12":
        result = ik.evaluate(
            *make_single_image(objects, detections, iscrowd=[1, 0]), "giou", protocol=protocol
        )
        assert result.summary["AP"] == 1


def compute_voc_ap(preds, target, label, uses_11_points):
    """The VOC kit's rules, in exact arithmetic."""

    def compute_overlap(a, b):
        w, h = (min(a[k] + a[k + 2], b[k] + b[k + 2]) - max(a[k], b[k]) + 1 for k in (0, 1))
        intersection_area = int(max(w, 0) * max(h, 0))
        return Fraction(
            intersection_area,
            int((a[2] + 1) * (a[3] + 1) + (b[2] + 1) * (b[3] + 1)) - intersection_area,
        )

    detections = [
        (score, image, box)
        for image, x in enumerate(preds)
        for score, box, selected in zip(x["scores"], x["boxes"], x["labels"], strict=True)
        if selected == label
    ]
    total = sum(((x["labels"] == label) & (x["difficult"] == 0)).sum() for x in target)
    matched, points = set(), []
    for _, image, box in sorted(detections, key=lambda x: -x[0]):
        selected = np.flatnonzero(target[image]["labels"] == label)
        values = [compute_overlap(box, target[image]["boxes"][j]) for j in selected]
        if values and max(values) >= Fraction(1, 2):
            best = selected[values.index(max(values))]
            if target[image]["difficult"][best]:
                continue
            matched.add((image, best))
        points.append((len(matched) / total, len(matched) / (len(points) + 1)))
    recalls = (
        [0, 0.1, 0.2, 3 * 0.1, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1]
        if uses_11_points
        else np.arange(1, total + 1) / total
    )
    return np.mean([max([p for r, p in points if r >= x], default=0) for x in recalls])


@pytest.mark.parametrize("protocol", ["voc07", "voc12"])
@pytest.mark.parametrize("seed", range(3))
def test_voc_protocols(protocol, seed):
    preds, target = convert_to_arrays(*generate_coco(seed, step=[1, 5, 16][seed]))
    for image in target:
        image["difficult"] = image.pop("iscrowd")
    result = ik.evaluate(target, preds, protocol=protocol, fmt="xywh")
    expected = [compute_voc_ap(preds, target, label, protocol == "voc07") for label in (1, 5, 9)]
    assert [result.per_class[label]["AP"] for label in (1, 5, 9)] == pytest.approx(expected)
    assert result.summary["AP50"] == result.summary["AP"] == pytest.approx(np.mean(expected))
    assert result.summary["AP75"] is result.summary["APs"] is None


def test_only_voc_adds_a_pixel_and_ignores_difficult_objects():
    inputs = make_single_image([[0, 0, 3, 3], [9, 9, 20, 20]], [[0, 0, 3, 1]], difficult=[0, 1])
    assert ik.evaluate(*inputs, protocol="voc12").summary["AP"] == 1
    assert ik.evaluate(*inputs, protocol="voc12", inclusive=False).summary["AP"] == 0
    assert ik.evaluate(*inputs).per_class[0]["objects"] == 2
    with pytest.raises(ValueError, match="inclusive"):
        ik.evaluate(*make_single_image([[0, 0, 0.3, 0.3]], []), protocol="voc07")


def test_rotated_boxes_and_polygons_against_shapely():
    truth, results = generate_coco(8, images=8)
    rng = np.random.default_rng(0)
    truth["annotations"] = [x for x in truth["annotations"] if not x["iscrowd"]]
    angles = {tuple(x["bbox"]): rng.normal(30, 8) for x in truth["annotations"] + results}

    def make_polygon(box):
        x, y, w, h = box
        axis_aligned = shapely.box(x - w / 2, y - h / 2, x + w / 2, y + h / 2)
        return shapely.affinity.rotate(axis_aligned, angles[tuple(box)])

    def compute_iou(a, b):
        return (make_polygon(a) & make_polygon(b)).area / (make_polygon(a) | make_polygon(b)).area

    expected = approximate_summary(run_pycocotools(truth, results, compute_iou))
    for fmt, encode in {
        "cxcywh_deg_cw": lambda box: [*box, angles[tuple(box)]],
        "polygon": lambda box: np.ravel(make_polygon(box).exterior.coords[:4]),
    }.items():
        objects, detections = (
            [x | {"bbox": encode(x["bbox"])} for x in items]
            for items in (truth["annotations"], results)
        )
        assert (
            ik.evaluate(truth | {"annotations": objects}, detections, fmt=fmt).summary == expected
        )


def test_other_shapes():
    square, triangle = [[0, 0], [4, 0], [4, 4], [0, 4]], [[0, 0], [4, 0], [4, 4]]
    assert (
        ik.evaluate(*make_single_image([square], [triangle]), fmt="polygon").summary["APs"] == 0.1
    )
    truth, detections = make_single_image([[0, 0, 4, 4]], [triangle])
    assert ik.evaluate(truth, detections, detection_format="polygon").summary["AP"] == 0.1
    summary = ik.evaluate(*make_single_image([[0, 10]], [[0, 5]]), fmt="interval").summary
    assert (summary["AP"], summary["APs"]) == (0.1, None)


def test_matches_equal_those_of_pycocotools():
    truth, results = generate_coco(3)
    matches = ik.evaluate(truth, results).matches(0.75)
    missed = set()
    for image in run_pycocotools(truth, results).evalImgs:
        if image and image["aRng"] == [0, 1e10]:
            columns = image["dtIds"], image["dtMatches"][5], image["dtIgnore"][5]
            for number, object_id, ignored in zip(*columns, strict=True):
                outcome = "ignored" if ignored else "true" if object_id else "false"
                row = [column[number - 1] for column in matches]
                assert row[:2] == [str(image["image_id"]), f"class {image['category_id']}"]
                assert row[2:5] == [number - 1, object_id - 1, results[number - 1]["score"]]
                assert (row[5] >= 0.75, row[6]) == (bool(object_id), outcome)
            unmatched = (image["gtMatches"][5] == 0) & (image["gtIgnore"] == 0)
            missed |= set(np.array(image["gtIds"])[unmatched] - 1)
    assert set(matches.object[matches.outcome == "missed"]) == missed != set()


def test_best_f1_is_what_filtering_by_score_gives():
    truth, results = generate_coco(4)

    def compute_f1(score):
        kept = [x for x in results if x["score"] >= score and x["category_id"] != 12]
        outcomes = list(ik.evaluate(truth, kept).matches().outcome)
        true, false, missed = map(outcomes.count, ["true", "false", "missed"])
        return 2 * true / (2 * true + false + missed)

    f1_by_score = {score: compute_f1(score) for score in {x["score"] for x in results}}
    best = ik.evaluate(truth, results).best_f1()
    assert best["f1"] == pytest.approx(max(f1_by_score.values())) == f1_by_score[best["score"]]
    assert best["f1"] == pytest.approx(2 / (1 / best["precision"] + 1 / best["recall"]))


def test_inputs_are_unchanged_and_results_pickle():
    inputs = generate_coco(0)
    before, stages = copy.deepcopy(inputs), {}
    result = ik.evaluate(*inputs, progress=lambda stage, *work: stages.update({stage: work}))
    assert inputs == before
    assert pickle.loads(pickle.dumps(result)).to_dict() == result.to_dict()
    assert list(stages) == ["Reading truth", "Reading detections", "Matching"]
    assert all(completed == total for completed, total in stages.values())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"measure": "gIoU"}, "Did you mean 'giou'"),
        ({"measure": "focal_eiou"}, "only a loss"),
        ({"protocol": "voc"}, "'voc07' is 11-point"),
        ({"thresholds": [50]}, "at most 1"),
        ({"thresholds": [np.nan]}, "finite"),
        ({"thresholds": []}, "1 to 1000 values"),
        ({"thresholds": "0.5"}, "list of numbers"),
        ({"max_detections": 0}, "positive integer"),
        ({"max_detections": [1, 10, 100]}, "positive integer"),
        ({"fmt": "ltrb"}, "ltrb"),
        ({"thresholds": np.ma.masked_equal([0.5, 0.7], 0.7)}, "masked entries"),
        ({"protocol": "lvis"}, "neg_category_ids"),
        ({"class_offset": 0.5}, "must be an integer"),
        ({"match_images_by": "stem"}, "'id', 'name'"),
        ({"classes": "class 1"}, "must be a list"),
        ({"classes": ["cat"]}, "got 'cat'"),
        ({"split": "val"}, "no image"),
        ({"fmt": "xyxy"}, "describes only arrays"),
        ({"truth_format": "yolo_obb"}, "Did you mean 'yolo-obb'"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ik.evaluate(*generate_coco(0, images=3), **arguments)


@pytest.mark.parametrize("measure", ["iou", "giou"])
@pytest.mark.parametrize("seed", range(3))
def test_tree_search_equals_linear_scan(force_path, seed, measure):
    inputs = generate_coco(seed, max_count=60)
    expected = ik.evaluate(*inputs, measure).to_dict()
    force_path(spatial_index=True, small_blocks=True)
    assert ik.evaluate(*inputs, measure).to_dict() == expected


def test_dense_image_with_an_outlier():
    corners = np.random.default_rng(0).permutation(np.indices((60, 60)).reshape(2, -1).T * 10.0)
    boxes = np.vstack([np.hstack([corners, corners + 9]), [-1e9, -1e9, 1e9, 1e9]])
    result = ik.evaluate(*make_single_image(boxes, boxes[::-1]))
    assert result.matches().object.tolist() == list(range(len(boxes)))[::-1]


def test_a_large_polygon_does_not_pad_the_others(monkeypatch):
    angles = np.linspace(0, 2 * np.pi, 1000, endpoint=False)
    circle = 50 * np.column_stack([np.cos(angles), np.sin(angles)])
    squares = np.array([[0, 0], [8, 0], [8, 8], [0, 8]]) + 10.0 * np.arange(500)[:, None, None]
    images = [
        {"boxes": x, "labels": [0] * len(x), "scores": np.ones(len(x))} for x in ([circle], squares)
    ]
    vertex_counts, take_padded = [], Shapes.take_padded

    def record_size(shapes, rows):
        vertex_counts.append((polygons := take_padded(shapes, rows)).size // 2)
        return polygons

    monkeypatch.setattr(Shapes, "take_padded", record_size)
    assert ik.evaluate(images, images, fmt="polygon").summary["AP"] == 1
    assert max(vertex_counts) == 4 * len(squares)


@pytest.mark.parametrize("measure", ["iou", "giou", "nwd"])
@pytest.mark.parametrize("box", [[9, 0, 0, 9], [9, 9, 0, 0], [0, 0, np.inf, 9], [np.nan, 0, 9, 9]])
def test_an_invalid_detection_is_a_false_positive(box, measure):
    inputs = make_single_image([[0, 0, 9, 9]], [box, [0, 0, 9, 9]])
    result = ik.evaluate(*inputs, measure, thresholds=[-1, 0.5])
    assert (result.summary["AP"], result.counts) == (0.5, {"detections_invalid": 1})
    assert result.matches().outcome.tolist() == ["false", "true"]


def test_pickles_hold_public_names_only():
    result = ik.evaluate(*generate_coco(0))
    content = pickle.dumps([result, result.matches()])
    assert b"evaluation._" not in content
    with pytest.raises(ValueError, match="Upgrade ioukit"):
        result.__setstate__(result.__getstate__() | {"version": 4})


def test_native_calls_are_bounded_so_that_interrupts_are_handled(monkeypatch):
    pair_counts, compute_overlaps = [], PairSearch.compute_overlaps

    def record_size(search, rows, *arguments):
        pair_counts.append(len(rows))
        return compute_overlaps(search, rows, *arguments)

    monkeypatch.setattr(PairSearch, "compute_overlaps", record_size)
    boxes = np.tile([0, 0, 9, 9], (500, 1))
    ik.evaluate(*make_single_image(boxes, boxes), "giou", thresholds=-0.5)
    assert sum(pair_counts) == 500**2
    assert max(pair_counts) < 2**15 + 500
