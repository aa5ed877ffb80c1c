"""The layouts, units and sizes of COCO's `segmentation` field."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

import ioukit as ik
from ioukit.cli._app import app
from tests.support.annotation_files import write_coco_files


def make_triangles(layout=lambda points: [points.ravel().tolist()]):
    """Return ground truth with two triangles on a 96 x 64 image, and equal results."""
    points = np.array([[4.0, 4], [40, 8], [10, 50]])
    records = [
        {"image_id": 1, "category_id": 1, "score": 0.5, "bbox": [4 + x, 4, 36, 46]}
        | {"segmentation": layout(points + np.array([x, 0]))}
        for x in (0, 50)
    ]
    return {"images": [{"id": 1, "width": 96, "height": 64}], "annotations": records}, records


@pytest.mark.parametrize(
    "layout",
    [
        lambda points: points.ravel().tolist(),
        lambda points: points.tolist(),
        lambda points: [points.tolist()],
        lambda points: [points.tolist(), points[::-1].tolist()],
        lambda points: points[:, None].tolist(),
        lambda points: [[points.ravel().tolist()]],
        lambda points: [[], points.ravel().tolist()],
    ],
)
def test_every_polygon_layout_gives_the_same_mask(tmp_path, layout):
    standard, other = make_triangles(), make_triangles(layout)
    for inputs in (standard[0], other[1]), write_coco_files(tmp_path, other[0], standard[1]):
        result = ik.evaluate(*inputs, iou_type="segm")
        assert (result.matches().overlap.tolist(), result.counts) == ([1, 1], {})


@pytest.mark.parametrize("value", [[1, [2, 3]], [[1, 2], 3], [[1, 2], 0], [[1, 2, [3, 4], 5]]])
def test_mixed_nesting_names_the_record(value):
    truth, results = make_triangles()
    with pytest.raises(ValueError, match=r"record 2: .* numbers or of \[x, y\] points"):
        ik.evaluate(truth, [results[0], results[1] | {"segmentation": value}], iou_type="segm")


def test_an_odd_last_number_is_dropped_and_counted():
    results = make_triangles(lambda points: [[*points.ravel().tolist(), 7]])[1]
    result = ik.evaluate(make_triangles()[0], results, iou_type="segm")
    assert (result.summary["AP"], result.counts) == (1, {"polygons_truncated": 2})


def test_empty_segmentations_are_boxes_only_if_no_detection_has_a_mask():
    truth, results = make_triangles()
    options = {"iou_type": "segm", "thresholds": 0.3}
    empty, missing = ([x | {"segmentation": value} for x in results] for value in ([], None))
    result = ik.evaluate(truth, empty, **options)
    assert (result.summary["AP"], result.counts) == (1, {"detections_as_rectangles": 2})
    assert result.to_dict() == ik.evaluate(truth, missing, **options).to_dict()
    result = ik.evaluate(truth, [empty[0], results[1]], **options)
    assert (result.average_recall, result.counts) == (0.5, {"detections_with_empty_masks": 1})


def test_normalized_polygons_are_refused():
    pixels, normalized = make_triangles(), make_triangles(lambda x: (x / [96, 64]).tolist())
    for inputs in (pixels[0], normalized[1]), (normalized[0], pixels[1]):
        with pytest.raises(ValueError, match=r"record 1: .*every polygon lie from 0 to 1"):
            ik.evaluate(*inputs, iou_type="segm")


def test_run_lengths_must_have_their_image_size_where_they_are_used():
    truth, results = make_triangles(lambda _: ik.convert(np.ones((96, 64), bool), "mask", "rle"))
    assert ik.evaluate(truth, results).summary["AP"] == 1
    message = "record 1: the mask must have height 64 and width 96"
    with pytest.raises(ValueError, match=message):
        ik.evaluate(truth, [x | {"bbox": []} for x in results])
    with pytest.raises(ValueError, match=message):
        ik.evaluate(truth, results, iou_type="segm")


def test_no_crowds_scores_crowds_as_objects(tmp_path):
    truth, results = make_triangles()
    truth["annotations"] = [x | {"iscrowd": 1} for x in results]
    paths = write_coco_files(tmp_path, truth, results)
    arguments = ["eval", *map(str, paths), "--iou-type", "segm"]
    assert "(see --no-crowds): 2" in CliRunner().invoke(app, arguments).stdout
    output = json.loads(CliRunner().invoke(app, [*arguments, "--no-crowds", "--json"]).stdout)
    assert (output["summary"]["AP"], output["counts"]) == (1, {})
