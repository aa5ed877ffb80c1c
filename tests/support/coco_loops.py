"""A detector's outputs for generated COCO data, and a validation loop over pycocotools."""

import contextlib
import copy
import io

import numpy as np
import torch
from pycocotools import mask as mask_api
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.support.coco_scenes import generate_coco


def load_coco(content):
    dataset = COCO()
    dataset.dataset = copy.deepcopy(content)
    with contextlib.redirect_stdout(io.StringIO()):
        dataset.createIndex()
    return dataset


def make_predictions(seed, image_count):
    """Return ground truth with triangular masks, and Mask R-CNN's outputs by image id."""
    truth, results = generate_coco(seed, image_count)
    for record in truth["annotations"] + results:
        x, y, w, h = record["bbox"]
        record["segmentation"] = [[x, y, x + w, y, x, y + h]]
    dataset, predictions = load_coco(truth), {}
    for image in truth["images"]:
        records = [x for x in results if x["image_id"] == image["id"]]
        boxes = torch.tensor([x["bbox"] for x in records], dtype=torch.float32).reshape(-1, 4)
        masks = np.array([dataset.annToMask(x) for x in records], np.float32)
        predictions[image["id"]] = {
            "boxes": torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], dim=1),
            "labels": torch.tensor([x["category_id"] for x in records], dtype=torch.int64),
            "scores": torch.tensor([x["score"] for x in records]),
            "masks": 0.5 + 0.2 * torch.from_numpy(masks).reshape(-1, 1, 250, 200),
        }
    return truth, predictions


def convert_to_results(image_id, image, iou_type):
    if iou_type == "bbox":
        starts, ends = image["boxes"].chunk(2, dim=1)
        key, shapes = "bbox", torch.cat([starts, ends - starts], dim=1).tolist()
    else:
        bitmaps = (image["masks"][:, 0] > 0.5).permute(1, 2, 0).numpy()
        key, shapes = "segmentation", mask_api.encode(np.asfortranarray(bitmaps, np.uint8))
    rows = zip(image["labels"].tolist(), image["scores"].tolist(), shapes, strict=True)
    return [{"image_id": image_id, "category_id": a, "score": b, key: c} for a, b, c in rows]


def run_reference_loop(dataset, batches, iou_type):
    """Score the images in the batches, each by its first prediction."""
    images = dict(item for batch in reversed(batches) for item in batch.items())
    results = [
        record
        for image_id, image in images.items()
        for record in (convert_to_results(image_id, image, iou_type) if image else [])
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        evaluator = COCOeval(dataset, dataset.loadRes(results), iou_type)
        evaluator.params.imgIds = list(images)
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    return evaluator
