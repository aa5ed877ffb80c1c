"""Rotated boxes, polygons and 3-D boxes that broke other libraries, with their exact answers."""

import pytest

from tests.support.reported_cases import Case, check_case
from tests.support.sweeps import sweep_backends

CASES = {
    # https://github.com/opencv/opencv/issues/18520
    "zero-size-rotated-box": Case(
        "iou", "cxcywh_rad_cw", "float32", [[2, 2, 0, 0, 0]], [[50, 50, 4, 4, 0]], None
    ),
    # https://github.com/Project-MONAI/MONAI/issues/8369
    "int-3d-iou-truncated-to-zero": Case(
        "iou",
        "xyzxyz",
        "int64",
        [[1, 1, 1, 2, 2, 2], [0, 0, 0, 4, 4, 4]],
        [[1, 1, 1, 2, 2, 2], [1, 1, 1, 5, 5, 5]],
        [1.0, 0.267326733],
    ),
    # https://github.com/open-mmlab/OpenPCDet/issues/1065
    "negative-side-rotated-box": Case(
        "iou", "cxcywh_rad_cw", "float32", [[0, 0, -4, 2, 0.3]], [[0.5, 0, 4, 2, 0.1]], None
    ),
    # https://github.com/facebookresearch/detectron2/issues/2154
    "rotated-near-identical-small-angle": Case(
        "iou",
        "cxcywh_rad_cw",
        "float32",
        [[296.66202, 458.73883, 23.51573, 47.677002, -0.001535046]],
        [[296.66202, 458.73883, 23.51573, 47.67702, -0.0015350345]],
        [0.999999588],
    ),
    # https://github.com/facebookresearch/detectron2/issues/1207
    "rotated-side-by-side-angle-sign": Case(
        "iou",
        "cxcywh_rad_cw",
        "float32",
        [[160, 153, 230, 23, 0.6457718]],
        [[190, 127, 80, 21, 0.80285144]],
        [0.0],
    ),
    # https://github.com/facebookresearch/detectron2/issues/4961
    "rotated-angle-direction-confusion": Case(
        "iou",
        "cxcywh_rad_cw",
        "float32",
        [
            [1010.5, 860.0001, 12.206555, 48.826225, -0.9600704],
            [1010.5, 860.0001, 12.206555, 48.826225, 0.9600704],
        ],
        [
            [1022, 870.49994, 10.816651, 43.26661, -0.9827937],
            [1022, 870.49994, 10.816651, 43.26661, 0.9827937],
        ],
        [0.368758648, 0.0],
    ),
    # https://github.com/open-mmlab/mmcv/issues/2621
    "rotated-identical-gives-one-third": Case(
        "iou",
        "cxcywh_rad_cw",
        "float32",
        [[0, 0, 180.64223, 136.36337, 0.95596486]],
        [[0, 0, 180.64223, 136.36337, 0.95596486]],
        [1.0],
    ),
    # https://github.com/open-mmlab/mmcv/issues/2952
    "rotated-hairline-box-out-of-range": Case(
        "iou",
        "cxcywh_rad_cw",
        "float32",
        [
            [135.07, 406.72, 7.9445e-07, 1971.1, 1.7708],
            [135.07, 406.72, 7.9445e-07, 19711000000, 1.7708],
        ],
        [
            [151.008, 436.2173, 302.0159, 313.7347, 3.1184],
            [151.008, 436.2173, 302.0159, 313.7347, 3.1184],
        ],
        [2.59664477e-09, 2.22837135e-09],
    ),
    # https://github.com/lilanxiao/Rotated_IoU/issues/8
    "rotated-touching-edge": Case(
        "iou", "cxcywh_rad_cw", "float32", [[0, 0, 2, 2, 0]], [[0, 2, 2, 2, 0]], [0.0]
    ),
    # https://github.com/lilanxiao/Rotated_IoU/issues/39
    "rotated-nested-shared-corner": Case(
        "iou", "cxcywh_rad_cw", "float32", [[4, 5, 8, 10, 0]], [[3, 4, 6, 8, 0]], [0.6]
    ),
    # https://github.com/open-mmlab/OpenPCDet/issues/972
    "rotated-identical-near-half-turn": Case(
        "iou",
        "cxcywh_rad_cw",
        "float32",
        [[-49.3915, 17.5002, 6.41644, 2.78625, -3.13511]],
        [[-49.3915, 17.5002, 6.41644, 2.78625, -3.13511]],
        [1.0],
    ),
    # https://github.com/mjq11302010044/RRPN/issues/44
    "rotated-small-boxes-above-one": Case(
        "iou",
        "cxcywh_rad_cw",
        "float32",
        [[46.83, 44.03, 3.9, 1.63, 0]],
        [[46.83, 44.03, 1.63, 3.9, 1.45]],
        [0.854833717],
    ),
    # https://github.com/opencv/opencv/issues/23546
    "rotated-collinear-edge-loses-vertex": Case(
        "iou",
        "cxcywh_rad_cw",
        "float32",
        [[824.6421, 280.28738, 565, 140, -3.103284]],
        [[567.33105, 270.42526, 275, 50, 1.6091051]],
        [0.0815375655],
    ),
    # https://github.com/opencv/opencv/issues/19824
    "rotated-map-coordinates-fp64": Case(
        "iou",
        "cxcywh_rad_cw",
        "float64",
        [[246805.033, 4002326.94, 26.40587, 6.20026, -1.0838766926248098]],
        [[246805.122, 4002326.59, 27.4821, 8.5361, -0.9832767872044825]],
        [0.695325813],
    ),
    # https://github.com/pytorch/vision/pull/9175
    "rotated-fp16-overflow": Case(
        "iou",
        "cxcywh_rad_cw",
        "float16",
        [[600, 400, 500, 300, 0.5]],
        [[640, 420, 480, 320, 0.625]],
        [0.763638453],
    ),
    # https://github.com/XinzeLee/PolygonObjectDetection/issues/4
    "polygon-opposite-winding": Case(
        "iou",
        "polygon",
        "float32",
        [
            [
                [306.88382, 1386.5116],
                [1008.65216, 1229.8776],
                [1242.4816, 2030.9269],
                [548.1825, 2043.9397],
            ]
        ],
        [
            [
                [301.47177, 1393.0005],
                [551.86237, 2047.0006],
                [1275.9951, 2047.0006],
                [1007.57446, 1223.0001],
            ]
        ],
        [0.957827507],
    ),
    # https://github.com/lilanxiao/Rotated_IoU/issues/13
    "polygon-identical-parallelogram": Case(
        "iou",
        "polygon",
        "float32",
        [
            [[0, 0], [100, 0], [200, 100], [100, 100]],
            [[0, 0], [100, 0], [200, 100], [100, 100]],
            [[0, 0], [100, 0], [200, 100], [100, 100]],
        ],
        [
            [[0, 0], [100, 0], [200, 100], [100, 100]],
            [[100, 100], [200, 100], [100, 0], [0, 0]],
            [[200, 100], [100, 100], [0, 0], [100, 0]],
        ],
        [1.0, 1.0, 1.0],
    ),
    # https://github.com/opencv/opencv/issues/14367
    "polygon-vertex-touches-edge": Case(
        "iou",
        "polygon",
        "int32",
        [[[0, 0], [740, 0], [740, 540], [0, 540]]],
        [[[0, 210], [-30, 210], [-37, 170], [-7, 172]]],
        [0.0],
    ),
    # https://github.com/opencv/opencv/issues/10044
    "polygon-disjoint-returns-input": Case(
        "iou",
        "polygon",
        "int32",
        [
            [
                [290, 126],
                [284, 132],
                [281, 133],
                [256, 124],
                [249, 116],
                [234, 91],
                [232, 86],
                [232, 79],
                [251, 69],
                [257, 68],
                [297, 85],
                [299, 87],
            ]
        ],
        [
            [
                [192, 236],
                [190, 245],
                [177, 260],
                [154, 271],
                [142, 270],
                [135, 263],
                [131, 254],
                [132, 240],
                [172, 213],
                [176, 216],
            ]
        ],
        [0.0],
    ),
    # https://github.com/roboflow/supervision/pull/2492
    "polygon-huge-origin-cancellation": Case(
        "iou",
        "polygon",
        "float64",
        [
            [
                [100000000, 100000000],
                [100000100, 100000000],
                [100000100, 100000050],
                [100000000, 100000050],
            ],
            [
                [10000000000, 10000000000],
                [10000000100, 10000000000],
                [10000000100, 10000000050],
                [10000000000, 10000000050],
            ],
            [
                [10000000000, 10000000000],
                [10000000100, 10000000000],
                [10000000100, 10000000050],
                [10000000000, 10000000050],
            ],
        ],
        [
            [
                [100000000, 100000000],
                [100000100, 100000000],
                [100000100, 100000050],
                [100000000, 100000050],
            ],
            [
                [10000000000, 10000000000],
                [10000000100, 10000000000],
                [10000000100, 10000000050],
                [10000000000, 10000000050],
            ],
            [
                [10000000025, 10000000000],
                [10000000125, 10000000000],
                [10000000125, 10000000050],
                [10000000025, 10000000050],
            ],
        ],
        [1.0, 1.0, 0.6],
    ),
    # https://github.com/facebookresearch/pytorch3d/issues/1082
    "box3d-near-parallel-above-one": Case(
        "iou",
        "cxcyczwhd_yaw",
        "float32",
        [[22.0726, -3.6013, -0.21245, 4.5793095, 2.4742053, 2.0633, -0.0020527125]],
        [[22.125, -3.615, -0.2, 4.61082, 2.515311, 2.1, -0.0029279]],
        [0.944907238],
    ),
    # https://github.com/facebookresearch/pytorch3d/issues/1551
    "box3d-city-coordinates-identical": Case(
        "iou",
        "cxcyczwhd_yaw",
        "float32",
        [[-24931.645, 40326.113, -254.14874, 0.829177, 1.4535131, 0.7807, 0.10851299]],
        [[-24931.645, 40326.113, -254.14874, 0.829177, 1.4535131, 0.7807, 0.10851299]],
        [1.0],
    ),
    # https://github.com/lilanxiao/Rotated_IoU/issues/27
    "box3d-quarter-turn-same-cube": Case(
        "iou",
        "cxcyczwhd_yaw",
        "float32",
        [[0, 0, 0, 2, 2, 2, 0.7853982]],
        [[0, 0, 0, 2, 2, 2, -0.7853982]],
        [0.999999956],
    ),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@sweep_backends
def test_reported_shapes(backend, case):
    check_case(backend, case)
