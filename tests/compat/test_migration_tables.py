"""The tables of docs/migrating.md for libraries that have no adapter."""

import contextlib
import io

import numpy as np
import pytest
import torch

from tests.support.adapters import check_migration_table, make_boxes

A, B = make_boxes(20).double().numpy(), make_boxes(20, seed=1).double().numpy()
SCORES, LABELS = np.linspace(0.05, 0.95, 20), np.arange(20) % 2
SHIFTED_A = A + np.linspace(0, 3, 20)[::-1, None]


def test_pycocotools_table():
    from pycocotools import coco, cocoeval, mask

    def make_records(boxes):
        return [
            {"image_id": 1, "category_id": int(label), "bbox": box.tolist(), "score": score}
            for box, label, score in zip(boxes, LABELS, SCORES, strict=True)
        ]

    annotations = [
        x | {"id": index + 1, "area": x["bbox"][2] * x["bbox"][3], "iscrowd": 0}
        for index, x in enumerate(make_records(A))
    ]
    categories = [{"id": 0, "name": "a"}, {"id": 1, "name": "b"}]
    dataset = {"images": [{"id": 1}], "categories": categories, "annotations": annotations}
    with contextlib.redirect_stdout(io.StringIO()):
        ground_truth = coco.COCO()
        ground_truth.dataset = dataset
        ground_truth.createIndex()
        detections = ground_truth.loadRes(make_records(SHIFTED_A))
        coco_eval = cocoeval.COCOeval(ground_truth, detections, "bbox")
        coco_eval.evaluate()
        coco_eval.accumulate()
        coco_eval.summarize()
    assert 0.1 < coco_eval.stats[0] < 0.9
    namespace = {"mask": mask, "coco_eval": coco_eval, "a": A, "b": B}
    namespace |= {"ground_truth": dataset, "detections": make_records(SHIFTED_A)}
    assert check_migration_table("pycocotools", namespace) == 5


@pytest.mark.slow
def test_torchmetrics_table():
    from torchmetrics import detection
    from torchmetrics.functional import detection as functional

    # With 7 objects a class, no recall between 0 and 1 equals a level that float32 rounds.
    pred, boxes, labels, scores = (torch.tensor(x[:14]) for x in (SHIFTED_A, A, LABELS, SCORES))
    namespace = {
        "preds": [{"boxes": pred, "scores": scores, "labels": labels}],
        "target": [{"boxes": boxes, "labels": labels}],
    }
    assert (
        check_migration_table("torchmetrics", vars(detection) | vars(functional) | namespace) == 6
    )


@pytest.mark.slow
def test_supervision_table():
    import supervision as sv

    rotation = np.array([[0.8, 0.6], [-0.6, 0.8]])
    p, q = (x[:, [[0, 1], [2, 1], [2, 3], [0, 3]]] for x in (A, B))
    namespace = {"sv": sv, "np": np, "a": A, "b": B, "scores": SCORES, "labels": LABELS}
    namespace |= {"p": p @ rotation + 50, "q": q + 50}
    namespace |= {"detections": sv.Detections(A, confidence=SCORES, class_id=LABELS)}
    assert check_migration_table("supervision", namespace, check_dtype=False) == 6
