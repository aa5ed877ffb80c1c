"""Batches that are copied as whole columns, against the same images as lists."""

import numpy as np
import pytest
import torch
from torchvision.tv_tensors import BoundingBoxes

import ioukit as ik
from ioukit.compat.torchmetrics import MeanAveragePrecision
from ioukit.evaluation._samples import copy_batches
from tests.support.coco_scenes import convert_to_arrays, generate_coco


def convert_values(images, convert):
    return [{key: convert(x) for key, x in image.items()} for image in images]


def make_images():
    image = {"boxes": np.float32([[0, 0, 4, 4]]), "labels": np.array([1]), "scores": np.ones(1)}
    return [[dict(image), dict(image)] for _ in range(2)]


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
@pytest.mark.parametrize("batch_size", [1, 7])
def test_columns_give_the_result_of_lists(convert, batch_size):
    inputs = convert_to_arrays(*generate_coco(1))
    preds, target = (convert_values(x, convert) for x in inputs)
    assert copy_batches(preds, target, "xywh")
    lists = [convert_values(x, np.ndarray.tolist) for x in inputs]
    metrics = ik.AveragePrecision(fmt="xywh"), MeanAveragePrecision("xywh", class_metrics=True)
    expected = ik.AveragePrecision(fmt="xywh"), MeanAveragePrecision("xywh", class_metrics=True)
    for metric, reference in zip(metrics, expected, strict=True):
        reference.update(*lists)
        for index, start in enumerate(range(0, len(preds), batch_size)):
            source = lists if index % 5 == 2 else (preds, target)  # both kinds in one state
            metric.update(*(x[start : start + batch_size] for x in source))
    for image in preds + target:
        image["boxes"] *= 0  # the metrics hold copies
    assert metrics[0].state_dict() == expected[0].state_dict()
    assert metrics[0].compute().summary == expected[0].compute().summary
    torch.testing.assert_close(metrics[1].compute(), expected[1].compute(), rtol=0, atol=0)


@pytest.mark.parametrize("metric_type", [ik.AveragePrecision, MeanAveragePrecision])
@pytest.mark.parametrize(
    ("side", "key", "value", "message"),
    [
        (0, "scores", [np.nan], "not NaN"),
        (0, "scores", [0.5, 0.5], "must have shape"),
        (0, "labels", [1.5], "must hold integers"),
        (1, "boxes", [[3, 0, 2, 4]], "without a negative size"),
        (1, "boxes", [[0, 0, 2, np.inf]], "finite"),
        (1, "boxes", [[0, 0, 2]], "4"),
        (1, "area", [-1.0], "finite area"),
    ],
)
def test_update_locates_an_invalid_row(metric_type, side, key, value, message):
    inputs = make_images()
    inputs[side][0].setdefault(key, np.ones(1))
    dtype = np.float32 if key == "boxes" else float
    inputs[side][0][key] = inputs[side][0][key].astype(dtype)
    inputs[side][1][key] = np.array(value, dtype)
    with pytest.raises((TypeError, ValueError), match=rf"\[1\].*{message}"):
        metric_type().update(*inputs)


def test_torchvision_boxes_must_have_the_declared_format():
    preds, target = (convert_values(x, torch.tensor) for x in make_images())
    for image in target:
        image["boxes"] = BoundingBoxes(image["boxes"], format="XYWH", canvas_size=(9, 9))
    assert copy_batches(preds, target, "xywh")
    assert MeanAveragePrecision("xywh")(preds, target)["map"] == 1
    with pytest.raises(ValueError, match="holds boxes in format XYWH"):
        MeanAveragePrecision().update(preds, target)


def test_mixed_dtypes_are_not_rounded():
    preds, target = (convert_values(x, torch.tensor) for x in make_images())
    target[1]["boxes"] = torch.tensor([[0, 0, 4, 2**24 + 1]])
    metric = ik.AveragePrecision()
    metric.update(preds, target)
    assert metric.state_dict()["target"][1]["boxes"] == [[0, 0, 4, 2**24 + 1]]
