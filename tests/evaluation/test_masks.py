"""Mask AP, against pycocotools."""

import contextlib
import copy
import io
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from typer.testing import CliRunner

import ioukit as ik
from ioukit.cli._app import app
from tests.support.annotation_files import write_coco_files
from tests.support.coco_scenes import approximate_summary
from tests.support.masks import encode_uncompressed, make_masks, make_polygons

REAL_DATA = Path(__file__).parents[3] / "shared/data/coco100"


def decode_polygons(polygons, size):
    return ik.convert(coco_mask.merge(coco_mask.frPyObjects(polygons, *size)), "rle", "mask")


def generate_scene(seed):
    """Polygons with several parts, run lengths with holes, empty masks and crowds."""
    rng, images, objects, results = np.random.default_rng(seed), [], [], []
    for image in range(1, 9):
        size = rng.integers(120, 200, 2).tolist()
        images.append({"id": image, "height": size[0], "width": size[1]})
        for mask in make_masks(image - 1, *size, seed=seed * 10 + image):
            is_crowd, polygons = rng.random() < 0.2, make_polygons(rng, *size)
            if is_crowd:
                segmentation = encode_uncompressed([mask])[0]
            elif rng.random() < 0.5:
                segmentation, mask = polygons, decode_polygons(polygons, size)
            else:
                segmentation = ik.convert(mask, "mask", "rle")
            record = {"image_id": image, "category_id": int(rng.integers(1, 3))}
            objects.append(
                record
                | {"id": len(objects) + 1, "iscrowd": int(is_crowd), "area": int(mask.sum())}
                | {
                    "segmentation": segmentation,
                    "bbox": ik.bounding_box(mask, "mask", "xywh").tolist(),
                }
            )
            for _ in range(rng.integers(4)):
                shifted = np.roll(mask, rng.integers(-5, 6, 2), (0, 1))
                fields = {"segmentation": ik.convert(shifted, "mask", "rle")}
                results.append(record | fields | {"score": round(rng.random(), 1)})
    return {"images": images, "annotations": objects, "categories": [{"id": 1}, {"id": 2}]}, results


def compute_expected(truth, results, iou_type="segm"):
    with contextlib.redirect_stdout(io.StringIO()):
        dataset = COCO()
        dataset.dataset = copy.deepcopy(truth) | {"info": {}}
        dataset.createIndex()
        evaluator = COCOeval(dataset, dataset.loadRes(copy.deepcopy(results)), iou_type)
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    return approximate_summary(evaluator)


def add_boxes(results):
    return [
        x | {"bbox": ik.bounding_box(x["segmentation"], "rle", "xywh").tolist()} for x in results
    ]


def convert_to_arrays(truth, results):
    preds, target = [], []
    for image in truth["images"]:
        size = image["height"], image["width"]
        for items, records, keys in (
            (preds, results, {"scores": "score"}),
            (target, truth["annotations"], {"iscrowd": "iscrowd"}),
        ):
            selected = [x for x in records if x["image_id"] == image["id"]]
            masks = [
                decode_polygons(x, size) if isinstance(x, list) else ik.convert(x, "rle", "mask")
                for x in (x["segmentation"] for x in selected)
            ]
            keys |= {"labels": "category_id"}
            columns = {key: torch.tensor([x[name] for x in selected]) for key, name in keys.items()}
            items.append(columns | {"masks": torch.tensor(np.reshape(masks, (-1, *size)))})
    return preds, target


@pytest.mark.parametrize("iou_type", ["segm", "bbox"])
@pytest.mark.parametrize("has_boxes", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_metrics_equal_pycocotools(tmp_path, seed, has_boxes, iou_type):
    truth, results = generate_scene(seed)
    results = add_boxes(results) if has_boxes else results
    expected = compute_expected(truth, results, iou_type)
    result = ik.evaluate(*write_coco_files(tmp_path, truth, results), iou_type=iou_type)
    assert 0.05 < result.summary["AP"] < 0.95
    assert result.summary == expected
    assert ("detections_with_unscored_masks" in result.counts) == (iou_type == "bbox")
    for x in results:  # as pycocotools.mask.encode returns them
        x["segmentation"]["counts"] = x["segmentation"]["counts"].encode()
    assert ik.evaluate(truth, results, iou_type=iou_type).summary == expected


def test_results_may_be_polygons_or_only_boxes():
    truth, results = generate_scene(0)
    results = add_boxes(results)
    boxes = [{key: x[key] for key in x if key != "segmentation"} for x in results]
    result = ik.evaluate(truth, boxes, iou_type="segm")
    assert result.summary == compute_expected(truth, boxes)
    assert result.counts["detections_as_rectangles"] == len(boxes)
    copies = [x | {"score": 1 / x["id"]} for x in truth["annotations"]]
    assert ik.evaluate(truth, copies, iou_type="segm").summary == compute_expected(truth, copies)


def test_results_without_a_bbox_score_as_the_boxes_of_their_masks():
    objects = [
        (1, 1, [64, 48, 128, 96]),
        (1, 2, [320, 240, 160, 120]),
        (2, 1, [96, 120, 64, 72]),
        (2, 3, [400, 96, 32, 24]),
        (3, 2, [192, 192, 192, 144]),
        (3, 1, [448, 312, 96, 96]),
    ]
    detections = [
        (1, 1, 0.93, [67, 51, 127, 94]),
        (1, 2, 0.88, [331, 247, 158, 121]),
        (2, 1, 0.71, [103, 125, 63, 70]),
        (2, 3, 0.66, [401, 97, 31, 25]),
        (3, 2, 0.81, [199, 183, 189, 150]),
        (3, 1, 0.77, [20, 300, 70, 60]),
        (3, 1, 0.52, [452, 309, 97, 101]),
    ]
    truth = {"annotations": [{"image_id": i, "category_id": c, "bbox": x} for i, c, x in objects]}
    results = []
    for image, label, score, (x, y, width, height) in detections:
        mask = np.zeros((480, 640), bool)
        mask[y : y + height, x : x + width] = True
        fields = {"score": score, "segmentation": ik.convert(mask, "mask", "rle")}
        results.append({"image_id": image, "category_id": label} | fields)
    result = ik.evaluate(truth, results)
    expected = {"AP": 0.683745874587, "AP50": 0.944719471947, "AR100": 0.744444444444}
    assert {key: result.summary[key] for key in expected} == pytest.approx(expected, abs=1e-9)
    assert not result.counts


def test_lvis_ignores_unverified_classes():
    truth, results = generate_scene(1)
    for image in truth["images"]:
        image |= {"neg_category_ids": [], "not_exhaustive_category_ids": []}
    truth["categories"] = [{"id": 1, "frequency": "r"}, {"id": 2, "frequency": "f"}]
    empty_image = np.ones((truth["images"][0]["height"], truth["images"][0]["width"]), bool)
    extra = {"image_id": 1, "category_id": 1, "score": 2}
    extra["segmentation"] = ik.convert(empty_image, "mask", "rle")
    result = ik.evaluate(truth, [*results, extra], iou_type="segm")
    assert (result.protocol, result.counts["detections_unverified"]) == ("lvis", 1)
    expected = compute_expected(truth, results).expected
    assert result.summary["AP"] == pytest.approx(expected["AP"])
    assert result.summary["APr"] == pytest.approx(result.per_class[1]["AP"])


@pytest.mark.skipif(not REAL_DATA.exists(), reason="needs the COCO sample")
def test_real_annotations_give_the_reference_metrics():
    reference = json.loads((REAL_DATA / "reference_masks.json").read_text())
    paths = REAL_DATA / reference["truth"], REAL_DATA / reference["detections"]
    summary = ik.evaluate(*paths, iou_type="segm").summary
    assert summary == pytest.approx({key: reference[key] for key in summary}, abs=1e-9, rel=0)


def test_the_metric_keeps_run_lengths_and_restores_them():
    truth, results = generate_scene(2)
    preds, target = convert_to_arrays(truth, results)
    expected = compute_expected(truth, results)
    assert ik.evaluate(target, preds, iou_type="segm").summary == expected
    metric, other = ik.AveragePrecision(iou_type="segm"), ik.AveragePrecision(iou_type="segm")
    metric.update([x | {"masks": x["masks"][:, None]} for x in preds[:5]], target[:5])
    other.update(
        [x | {"masks": ik.convert(x["masks"], "mask", "rle")} for x in preds[5:]], target[5:]
    )
    stored = pickle.dumps(metric.merge(other))
    assert len(stored) < sum(x["masks"].numel() for x in preds + target) / 4
    other.load_state_dict(json.loads(json.dumps(metric.state_dict())))
    for restored in metric, other, pickle.loads(stored):
        assert restored.compute().summary == expected
    with pytest.raises(ValueError, match="iou_type='bbox'; got 'segm'"):
        ik.AveragePrecision().load_state_dict(metric.state_dict())
    with pytest.raises(ValueError, match="same iou_type"):
        ik.AveragePrecision().merge(metric)


def test_a_pickled_result_keeps_its_masks():
    mask = np.tri(4, dtype=bool)[None]
    truth, detections = {"masks": mask, "labels": [0]}, {"masks": mask | mask.mT, "labels": [0]}
    result = ik.evaluate([truth], [detections | {"scores": [1]}], "dice", iou_type="segm")
    stored = pickle.dumps(result)
    assert b"_backends" not in stored
    assert pickle.loads(stored).matches().overlap.tolist() == [20 / 26]


def test_update_refuses_masks_of_another_size():
    target = {"masks": np.ones((1, 4, 6), bool), "labels": [0]}
    pred = {"masks": np.ones((1, 2, 3), bool), "labels": [0], "scores": [1]}
    with pytest.raises(ValueError, match=r"preds\[0\], row 0: .*height 4 .* like target\[0\]"):
        ik.AveragePrecision(iou_type="segm").update([pred], [target])


def test_no_detections_score_zero():
    assert ik.evaluate(generate_scene(0)[0], [], iou_type="segm").summary["AP"] == 0


@pytest.mark.parametrize(
    ("segmentation", "message"),
    [
        (
            {"size": [2, 2], "counts": "4"},
            r"must have height \d+ and width \d+, like its image \d; got height 2",
        ),
        ({"size": [2, 2], "counts": "5"}, "must add up to 2 x 2"),
        ({"size": [2, 2], "counts": [1, 2]}, "must add up to 2 x 2"),
        ({"size": [2, 2], "counts": "4!"}, "compressed COCO string"),
        ({"size": [2, 2]}, "missing required field `counts`"),
        ([[0, 0, 1, 1, 1e99, 0]], "coordinates must be"),
        (None, "expected polygons or run lengths"),
    ],
)
def test_invalid_masks_name_the_record(tmp_path, segmentation, message):
    truth, results = generate_scene(0)
    results[6]["segmentation"] = segmentation
    with pytest.raises(ValueError, match=f"results.json, record 7: .*{message}"):
        ik.evaluate(*write_coco_files(tmp_path, truth, results), iou_type="segm")


def test_inputs_without_masks_are_refused(tmp_path):
    truth, results = generate_scene(0)
    with pytest.raises(ValueError, match="giou does not support fmt='mask'"):
        ik.AveragePrecision("giou", iou_type="segm")
    with pytest.raises(ValueError, match="iou_type"):
        ik.evaluate(truth, results, iou_type="mask")
    with pytest.raises(ValueError, match="give iou_type='segm'"):
        ik.AveragePrecision(fmt="mask")
    with pytest.raises(ValueError, match="reads masks from COCO JSON"):
        ik.evaluate(tmp_path, results, iou_type="segm")
    with pytest.raises(ValueError, match=r"preds\[0\] must be a dict with 'masks'"):
        ik.AveragePrecision(iou_type="segm").update([{"boxes": [], "labels": []}], [])
    with pytest.raises(ValueError, match="`width` and `height` of the image"):
        ik.evaluate(truth | {"images": [{"id": i} for i in range(9)]}, results, iou_type="segm")
    truth["annotations"] = [x | {"segmentation": []} for x in truth["annotations"]]
    with pytest.raises(ValueError, match="every `segmentation` is empty"):
        ik.evaluate(truth, results, iou_type="segm")


def test_the_command_scores_masks_or_says_that_it_did_not(tmp_path):
    truth, results = generate_scene(0)
    arguments = ["eval", *map(str, write_coco_files(tmp_path, truth, results))]
    output = CliRunner().invoke(app, [*arguments, "--iou-type", "segm", "--json"]).stdout
    assert json.loads(output)["summary"] == compute_expected(truth, results)
    assert (
        "both inputs have masks (see --iou-type segm)" in CliRunner().invoke(app, arguments).stdout
    )


@pytest.mark.parametrize("iou_type", ["bbox", "segm"])
def test_the_metric_counts_unscored_masks(iou_type):
    target = {"masks": np.ones((2, 8, 8), bool), "boxes": [[0, 0, 8, 8]] * 2, "labels": [0, 1]}
    metric, restored = (ik.AveragePrecision(iou_type=iou_type) for _ in range(2))
    metric.update([target | {"scores": [1, 1]}], [target])
    restored.load_state_dict(json.loads(json.dumps(metric.state_dict())))
    expected = {"detections_with_unscored_masks": 2} if iou_type == "bbox" else {}
    for x in metric, restored, pickle.loads(pickle.dumps(metric)):
        assert x.compute().counts == expected
    metric = ik.AveragePrecision()
    metric.update([target | {"scores": [1, 1], "masks": None}], [target])
    assert not metric.compute().counts


def test_the_result_names_its_iou_type_and_diagnoses_by_masks():
    mask = np.tri(8, dtype=bool)[None]
    truth = [{"masks": mask, "boxes": [[0, 0, 8, 8]], "labels": [0]}]
    detections = [truth[0] | {"masks": mask.mT, "scores": [1]}]
    by_boxes, by_masks = (ik.evaluate(truth, detections, iou_type=x) for x in ("bbox", "segm"))
    assert (by_boxes.summary["AP"], by_masks.summary["AP"]) == (1, 0)
    assert by_boxes.counts == {"detections_with_unscored_masks": 1}
    assert by_masks.to_dict()["iou_type"] == "segm"
    assert "by mask IoU" in str(by_masks)
    assert by_masks.analyze_errors()["localization"]["count"] == 1
    with pytest.raises(ValueError, match="iou_type"):
        ik.compare_results(by_boxes, by_masks)
