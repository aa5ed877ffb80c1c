"""COCO keypoint files with crowds, unlabelled people and ties, and pycocotools' metrics."""

import contextlib
import copy
import io

import numpy as np

METRIC_NAMES = ["AP", "AP50", "AP75", "APm", "APl", "AR", "AR50", "AR75", "ARm", "ARl"]


def make_pose_scene(seed=0, keypoint_count=17, has_boxes=False, image_count=8):
    """Return a data set and its results. Some images have more than 20 detections of a class."""
    random, objects, results = np.random.default_rng(seed), [], []
    for image_id in np.repeat(np.arange(1, image_count + 1), random.integers(1, 9, image_count)):
        start, sides = random.integers(0, 200, 2), random.integers(20, 220, 2)
        points = (start + sides * random.random((keypoint_count, 2))).round()
        kind = {3: "unlabelled", 6: "crowd", 9: "labelled crowd"}.get(len(objects) % 10, "person")
        flags = random.integers(0, 3, (keypoint_count, 1)) * (kind not in ("unlabelled", "crowd"))
        keys = {"image_id": int(image_id), "category_id": 1 + int(random.random() < 0.2)}
        objects.append(
            keys
            | {"id": len(objects) + 1, "bbox": [*start.tolist(), *sides.tolist()]}
            | {"area": float(sides.prod() * random.uniform(0.3, 0.7))}
            | {"keypoints": np.hstack([points * (flags > 0), flags]).ravel().tolist()}
            | {"num_keypoints": int((flags > 0).sum()), "iscrowd": int("crowd" in kind)}
        )
        for _ in range(random.integers(0, 12)):
            noise = random.normal(size=points.shape) * sides * random.exponential(0.04)
            confidences = random.random((keypoint_count, 1)).round(1)
            keypoints = np.hstack([points + noise, confidences]).ravel().tolist()
            results.append(keys | {"keypoints": keypoints, "score": round(random.random(), 1)})
            if has_boxes:
                results[-1]["bbox"] = [
                    *start.tolist(),
                    *(sides * random.uniform(0.5, 1.5)).tolist(),
                ]
    images = [
        {"id": i + 1, "file_name": f"{i + 1}.png", "width": 640, "height": 480}
        for i in range(image_count)
    ]
    categories = [{"id": 1, "name": "person"}, {"id": 2, "name": "statue"}]
    return {"images": images, "annotations": objects, "categories": categories}, results


def load_coco(truth, results):
    from pycocotools.coco import COCO

    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = {"info": {}} | copy.deepcopy(truth)
        coco.createIndex()
        return coco, coco.loadRes(copy.deepcopy(results))


def run_evaluator(truth, results, sigmas=None, iou_type="keypoints", evaluator_type=None):
    """Run pycocotools' `COCOeval`, or a replacement."""
    from pycocotools.cocoeval import COCOeval

    evaluator = (evaluator_type or COCOeval)(*load_coco(truth, results), iou_type)
    if sigmas is not None:
        evaluator.params.kpt_oks_sigmas = np.array(sigmas)
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    return evaluator


def assert_equals_pycocotools(result, truth, results, sigmas=None):
    assert list(result.summary) == METRIC_NAMES
    actual = [-1 if x is None else x for x in result.summary.values()]
    expected = run_evaluator(truth, results, sigmas).stats
    assert 0.02 < expected[0] < 0.98
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-9)


def convert_to_arrays(truth, records):
    """Return a dict of arrays for each image, with "xywh" boxes."""
    keys = {"boxes": "bbox", "labels": "category_id", "scores": "score"}
    keys |= {key: key for key in ("keypoints", "area", "iscrowd")}
    images = []
    for image in truth["images"]:
        rows = [x for x in records if x["image_id"] == image["id"]]
        arrays = {k: np.array([x[v] for x in rows]) for k, v in keys.items() if v in records[0]}
        shape = len(rows), len(records[0]["keypoints"]) // 3, 3
        images.append(arrays | {"keypoints": arrays["keypoints"].reshape(shape)})
    return images
