"""Files in another format than the declared one are refused, and unusual ones are still read."""

import numpy as np
import pytest

import ioukit as ik

CORNERS = [[40 + i, 50, 90, 90 - i] for i in range(30)]
BOXES = ik.convert(CORNERS, "xyxy", "xywh").tolist()
NORMALIZED_BOXES = (ik.convert(CORNERS, "xyxy", "cxcywh") / 100).tolist()
TRUTH = {
    "images": [{"id": 1, "file_name": "a.jpg", "width": 100, "height": 100}],
    "annotations": [{"image_id": 1, "category_id": 1, "bbox": box} for box in BOXES],
    "categories": [{"id": 1, "name": "7"}],
}


def make_results(boxes, image=1):
    return [{"image_id": image, "category_id": 1, "bbox": box, "score": 0.9} for box in boxes]


@pytest.mark.parametrize(
    ("rows", "file_format", "message"),
    [
        ([[0.9, *x] for x in NORMALIZED_BOXES], "yolo", "as 'cxcywh-relative'"),
        ([[*x, 0.9] for x in NORMALIZED_BOXES], "cxcywh-relative", "as 'yolo'"),
        ([[*x, 0.9] for x in BOXES], "xywh", "Move the score"),
        ([[0.9, *x] for x in CORNERS], "xywh", "as 'xyxy'"),
        ([[0.9, *x] for x in BOXES], "xyxy", "as 'xywh'"),
    ],
)
def test_text_in_another_order(tmp_path, rows, file_format, message):
    np.savetxt(tmp_path / "a.txt", [[0, *row] for row in rows])
    with pytest.raises(ValueError, match=message):
        ik.evaluate(TRUTH, tmp_path, detection_format=file_format, detection_names=["7"])


@pytest.mark.parametrize(
    ("boxes", "message"), [(CORNERS, "none as .xyxy."), (NORMALIZED_BOXES, "in pixels")]
)
def test_coco_results_in_another_format(boxes, message):
    with pytest.raises(ValueError, match=message):
        ik.evaluate(TRUTH, make_results(boxes))


def test_digits_as_names_and_file_names_as_ids(tmp_path):
    np.savetxt(tmp_path / "a.txt", [[7, 0.9, *box] for box in BOXES])
    assert ik.evaluate(TRUTH, tmp_path, fmt="xywh").summary["AP"] == 1
    assert ik.evaluate(TRUTH, make_results(BOXES, "a.jpg")).summary["AP"] == 1


def test_float32_thresholds_mean_their_decimals():
    truth = [{"boxes": [[0, 0, 10, 10]], "labels": [0]}]
    detections = [{"boxes": [[0, 0, 10, 6]], "labels": [0], "scores": [1]}]
    assert ik.evaluate(truth, detections, thresholds=np.float32([0.6])).summary["AP"] == 1


def test_swapped_image_sizes_are_not_taken_for_corners():
    boxes = [[100 + i, 50, 450, 300] for i in range(30)]
    truth = TRUTH | {
        "images": [{"id": 1, "width": 480, "height": 640}],
        "annotations": make_results(boxes),
    }
    assert ik.evaluate(truth, make_results(boxes)).summary["AP"] == 1
