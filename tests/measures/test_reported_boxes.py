"""Inputs that broke other libraries, from public bug reports, with their exact answers."""

import pytest

from tests.support.reported_cases import Case, check_case
from tests.support.sweeps import sweep_backends

CASES = {
    # https://github.com/pytorch/vision/pull/3385
    "fp16-area-overflow-iou": Case(
        "iou",
        "xyxy",
        "float16",
        [[100, 80, 620, 560], [0, 0, 1920, 1080]],
        [[140, 100, 640, 600], [0, 0, 1920, 1080]],
        [0.791965567, 1.0],
    ),
    # https://github.com/pytorch/vision/pull/5685
    "fp16-area-overflow-giou-loss": Case(
        "giou_loss",
        "xyxy",
        "float16",
        [[20, 30, 420, 390], [0, 0, 40, 40]],
        [[60, 50, 500, 460], [600, 560, 640, 600]],
        [0.415377235, 1.991666667],
    ),
    # https://github.com/ultralytics/yolov5/issues/2376
    "identical-boxes-ciou-nan-fp32": Case(
        "ciou",
        "cxcywh",
        "float32",
        [[1.42969, 0.25635, 3.78125, 7.37109]],
        [[1.42969, 0.25635, 3.78125, 7.37109]],
        [1.0],
    ),
    # https://github.com/ultralytics/yolov5/issues/2376
    "identical-boxes-ciou-nan-fp16": Case(
        "ciou",
        "cxcywh",
        "float16",
        [[1.43, 0.2563, 3.781, 7.37]],
        [[1.43, 0.2563, 3.781, 7.37]],
        [1.0],
    ),
    # https://github.com/ultralytics/yolov5/issues/541
    "perfect-match-ciou-loss-zero-over-zero": Case(
        "ciou_loss",
        "xyxy",
        "float32",
        [[10, 20, 50, 100], [0.25, 0.25, 0.75, 0.5]],
        [[10, 20, 50, 100], [0.25, 0.25, 0.75, 0.5]],
        [0.0, 0.0],
    ),
    # https://github.com/Zzh-tju/DIoU-pytorch-detectron/issues/19
    "zero-height-prediction-ciou-gradient": Case(
        "ciou_loss", "xyxy", "float32", [[200, 599, 300, 599]], [[190, 540, 310, 599]], None
    ),
    # https://github.com/tensorflow/addons/pull/914
    "zero-padding-target-ciou-nan": Case(
        "ciou_loss",
        "xyxy",
        "float32",
        [[4, 3, 7, 5], [5, 6, 10, 7]],
        [[3, 4, 6, 8], [0, 0, 0, 0]],
        None,
    ),
    # https://github.com/roboflow/rf-detr/pull/1180
    "eps-tiny-identical-boxes-iou": Case(
        "iou",
        "xyxy",
        "float32",
        [[0.5, 0.5, 0.5005, 0.5005], [0.25, 0.75, 0.2501, 0.7501]],
        [[0.5, 0.5, 0.5005, 0.5005], [0.25, 0.75, 0.2501, 0.7501]],
        [1.0, 1.0],
    ),
    # https://github.com/roboflow/rf-detr/pull/1180
    "eps-tiny-boxes-giou-loss": Case(
        "giou_loss",
        "xyxy",
        "float32",
        [[0.5, 0.5, 0.5005, 0.5005], [0.3, 0.3, 0.301, 0.301]],
        [[0.5, 0.5, 0.5005, 0.5005], [0.3005, 0.3002, 0.3015, 0.3012]],
        [0.0, 0.861100935],
    ),
    # https://github.com/roboflow/rf-detr/pull/1180
    "eps-fp16-tiny-boxes-giou": Case(
        "giou",
        "xyxy",
        "float16",
        [[0.01, 0.01, 0.011, 0.011]],
        [[0.0102, 0.01, 0.0112, 0.0112]],
        [0.546345444],
    ),
    # https://github.com/roboflow/rf-detr/pull/1180
    "zero-union-iou-nan": Case(
        "iou",
        "xyxy",
        "float32",
        [[0, 0, 0, 0], [3, 4, 3, 9]],
        [[0, 0, 0, 0], [1, 5, 8, 5]],
        [0.0, 0.0],
    ),
    # https://github.com/ultralytics/ultralytics/pull/24658
    "eps-tiny-boxes-ciou-loss": Case(
        "ciou_loss",
        "xyxy",
        "float32",
        [[0.1, 0.1, 0.1004, 0.1008]],
        [[0.1001, 0.1002, 0.1007, 0.1006]],
        [0.776934988],
    ),
    # https://github.com/roboflow/supervision/pull/2485
    "int32-area-overflow-iou": Case(
        "iou", "xyxy", "int32", [[0, 0, 60000, 60000]], [[30000, 0, 90000, 60000]], [0.333333333]
    ),
    # https://github.com/roboflow/supervision/pull/2514
    "int32-area-overflow-giou": Case(
        "giou",
        "xyxy",
        "int32",
        [[0, 0, 50000, 50000]],
        [[10000, 10000, 40000, 55000]],
        [0.416466552],
    ),
    # https://github.com/roboflow/supervision/pull/2514
    "int16-area-overflow-iou": Case(
        "iou", "xyxy", "int16", [[0, 0, 300, 300]], [[100, 50, 400, 350]], [0.384615385]
    ),
    # https://github.com/roboflow/supervision/issues/2540
    "int16-centre-sum-overflow-diou": Case(
        "diou",
        "xyxy",
        "int16",
        [[16000, 100, 16600, 500]],
        [[16200, 200, 16900, 700]],
        [0.182669576],
    ),
    # https://github.com/ultralytics/ultralytics/issues/15782
    "uint8-wrap-iou": Case(
        "iou",
        "xyxy",
        "uint8",
        [[10, 10, 110, 110], [0, 0, 10, 10]],
        [[60, 60, 160, 160], [20, 20, 30, 30]],
        [0.142857143, 0.0],
    ),
    # https://github.com/pytorch/vision/issues/3404
    "inverted-boxes-areas-cancel": Case(
        "iou", "xyxy", "float32", [[10, 40, 20, 20]], [[60, 50, 40, 40]], None
    ),
    # https://github.com/facebookresearch/detr/issues/459
    "negative-size-target-giou-loss": Case(
        "giou_loss",
        "cxcywh",
        "float32",
        [[0.5, 0.5, 0.2, 0.3]],
        [[78125, 97656.25, -156250, -195312.5]],
        None,
    ),
    # https://github.com/keras-team/keras/issues/20780
    "ciou-aspect-constant-squared": Case(
        "ciou",
        "xywh",
        "float32",
        [[0, 0, 10, 40], [5, 5, 30, 10]],
        [[0, 0, 40, 10], [8, 2, 20, 16]],
        [-0.166235476, 0.468289824],
    ),
    # https://github.com/pytorch/vision/pull/6338
    "diou-wrong-centres": Case(
        "diou",
        "xyxy",
        "int64",
        [[0, 0, 100, 100], [0, 0, 50, 50], [0, 0, 25, 25]],
        [[0, 0, 50, 50], [200, 200, 300, 300], [200, 200, 300, 300]],
        [0.1875, -0.5625, -0.626736111],
    ),
    # https://github.com/facebookresearch/maskrcnn-benchmark/issues/1020
    "plus-one-pixel-inflates-iou": Case(
        "iou", "xyxy", "float32", [[0, 0, 10, 10]], [[1, 1, 11, 11]], [0.680672269]
    ),
    # https://github.com/Lightning-AI/torchmetrics/issues/2778
    "iou-empty-input": Case("iou", "xyxy", "float32", [], [], []),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@sweep_backends
def test_reported_boxes(backend, case):
    check_case(backend, case)
