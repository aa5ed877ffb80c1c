"""Mask AP from YOLO polygons."""

import contextlib
import io
import json

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import ioukit as ik
from ioukit.evaluation import read_annotations

SIZES = {"a": (200, 120), "b": (90, 160), "c": (64, 64)}


def make_polygon(rng):
    angles = np.sort(rng.uniform(0, 2 * np.pi, rng.integers(4, 12)))
    radii = rng.uniform(0.1, 0.25, (len(angles), 1))
    return rng.uniform(0.3, 0.7, 2) + radii * np.c_[np.cos(angles), np.sin(angles)]


@pytest.fixture
def scene(tmp_path):
    """Write a data set and both kinds of predictions, and return pycocotools' metrics."""
    rng, images, objects, results = np.random.default_rng(0), [], [], []
    for name in "images/val", "labels/val", "predicted":
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "data.yaml").write_text("val: images/val\nnames: [x, y]", encoding="utf-8")
    for name, (width, height) in SIZES.items():
        Image.new("RGB", (width, height)).save(tmp_path / f"images/val/{name}.png")
        images.append({"id": name, "width": width, "height": height})
        lines = {"labels/val": [], "predicted": []}
        for label in 0, 1, 1, 0:
            polygon, score = make_polygon(rng), rng.uniform()
            shifted = polygon + rng.normal(0, 0.012, polygon.shape)
            for key, points, extra in ("labels/val", polygon, []), ("predicted", shifted, [score]):
                lines[key].append(" ".join(map(str, [label, *points.ravel().tolist(), *extra])))
                pixels = (points * [width, height]).ravel().tolist()
                (rle,) = coco_mask.frPyObjects([pixels], height, width)
                rle["counts"] = rle["counts"].decode()
                record = {"image_id": name, "category_id": label + 1, "segmentation": rle}
                if extra:
                    results.append(record | {"score": score})
                else:
                    area = float(coco_mask.area(rle))
                    objects.append(record | {"id": len(objects) + 1, "area": area, "iscrowd": 0})
        for key, rows in lines.items():
            (tmp_path / key / f"{name}.txt").write_text("\r\n".join(rows), encoding="utf-8-sig")
    (tmp_path / "predictions.json").write_text(json.dumps(results), encoding="utf-8")
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = {
            "images": images,
            "annotations": objects,
            "categories": [{"id": 1}, {"id": 2}],
        }
        coco.createIndex()
        evaluator = COCOeval(coco, coco.loadRes(results), "segm")
        evaluator.evaluate(), evaluator.accumulate(), evaluator.summarize()
    assert 0.2 < evaluator.stats[0] < 0.9
    return pytest.approx([None if x < 0 else x for x in evaluator.stats], abs=1e-9)


@pytest.mark.parametrize("detections", ["predictions.json", "predicted"])
def test_data_yaml_equals_pycocotools(tmp_path, scene, detections):
    table = read_annotations(tmp_path / "data.yaml")
    assert table["masks"][0]["size"] == [120, 200]
    for truth in tmp_path / "data.yaml", table:
        result = ik.evaluate(truth, tmp_path / detections, iou_type="segm")
        assert (list(result.summary.values()), result.counts) == (scene, {})


def test_directories_equal_pycocotools(tmp_path, scene):
    inputs = tmp_path / "labels/val", tmp_path / "predicted"
    options = {"iou_type": "segm", "truth_format": "yolo-seg", "detection_format": "yolo"}
    assert list(ik.evaluate(*inputs, image_sizes=SIZES, **options).summary.values()) == scene
    with pytest.raises(ValueError, match="Give image_sizes"):
        ik.evaluate(*inputs, **options)


def test_boxes_among_polygons_are_filled_and_counted(tmp_path, scene):
    inputs = tmp_path / "data.yaml", tmp_path / "predicted"
    (tmp_path / "labels/val/c.txt").write_text("0 0.5 0.5 0.5 0.25", encoding="utf-8")
    (tmp_path / "predicted/c.txt").write_text(
        "0 .25 .375 .75 .375 .75 .5 .25 .5 1", encoding="utf-8"
    )
    result = ik.evaluate(*inputs, iou_type="segm")
    assert result.counts == {"objects_as_rectangles": 1}
    assert result.matches().overlap[result.matches().image == "c"].tolist() == [0.5]
    for path in inputs[1].iterdir():
        path.unlink()
    assert ik.evaluate(*inputs, iou_type="segm", detection_format="yolo").summary["AP"] == 0
    assert ik.evaluate(*inputs, iou_type="segm").summary["AP"] == 0
    (tmp_path / "predicted/c.txt").write_text("0 0.5 0.5 0.5 0.25 0.9", encoding="utf-8")
    with pytest.raises(ValueError, match=r"c\.txt, line 1: expected polygons .* got only boxes"):
        ik.evaluate(*inputs, iou_type="segm")


def test_two_data_sets_are_compared_without_scores(tmp_path, scene):
    for other in "data.yaml", "labels/val":
        inputs = tmp_path / "data.yaml", tmp_path / other
        assert ik.evaluate(*inputs, iou_type="segm", use_scores=False).summary["F1"] == 1
        with pytest.raises(ValueError, match="use_scores=False"):
            ik.evaluate(*inputs)
