"""An invalid argument raises an error that states the expected and the actual value."""

import re

import numpy as np
import pytest
import torch
from torchvision.tv_tensors import BoundingBoxes

import ioukit as ik

ARRAY, TENSOR = np.ones((3, 4)), torch.ones(3, 4)
XYWH = BoundingBoxes(TENSOR, format="XYWH", canvas_size=(9, 9))
ROTATED = BoundingBoxes(torch.ones(3, 5), format="CXCYWHR", canvas_size=(9, 9))
POLYGONS = np.ones((3, 5, 2))

CASES = [
    (
        lambda: ik.iou(ARRAY, np.ones((3, 5))),
        ValueError,
        "b must have shape (..., 4) for 'xyxy'; got (3, 5)",
    ),
    (lambda: ik.iou(1.0, ARRAY), ValueError, "a must have shape (..., 4) for 'xyxy'; got ()"),
    (
        lambda: ik.iou(ARRAY, ARRAY[:2]),
        ValueError,
        "(3, 4) and (2, 4). For all pairs, use .pairwise",
    ),
    (lambda: ik.iou([[0, 0, 1, 1], [0, 0]], ARRAY), ValueError, "a must have rows of one length"),
    (lambda: ik.iou(ARRAY, None), TypeError, "b must hold real numbers"),
    (lambda: ik.iou(ARRAY, [["0", "0", "1", "1"]]), TypeError, "b must hold real numbers"),
    (lambda: ik.iou(ARRAY * 1j, ARRAY), TypeError, "got dtype complex128"),
    (lambda: ik.iou(TENSOR * 1j, TENSOR), TypeError, "got dtype torch.complex64"),
    (lambda: ik.iou(ARRAY, TENSOR), TypeError, "b is a torch.Tensor"),
    (lambda: ik.iou(TENSOR, ARRAY), TypeError, "b must be a torch.Tensor"),
    (lambda: ik.iou(TENSOR, ARRAY.tolist()), TypeError, "got list"),
    (lambda: ik.iou(TENSOR, TENSOR.to("meta")), ValueError, "b must be on cpu"),
    (lambda: ik.iou(ARRAY, ARRAY, fmt="XYWH"), ValueError, "got 'XYWH'. Did you mean 'xywh'?"),
    (lambda: ik.iou(ARRAY, ARRAY, fmt=["xyxy"]), TypeError, "fmt must be one of 'xyxy'"),
    (lambda: ik.iou.pairwise(ARRAY[0], ARRAY), ValueError, "(..., N, 4) and (..., M, 4)"),
    (
        lambda: ik.iou.pairwise([ARRAY, ARRAY], [ARRAY, ARRAY, ARRAY]),
        ValueError,
        "got (2, 3, 4) and (3, 3, 4)",
    ),
    (lambda: ik.iou.pairwise(ARRAY, ARRAY, fmt="ltrb"), ValueError, "share a point"),
    (lambda: ik.iou.loss(ARRAY[:, None], ARRAY), ValueError, "the same number of axes"),
    (lambda: ik.iou.gradient(ARRAY[:, None], ARRAY), ValueError, "the same number of axes"),
    (
        lambda: ik.iou.loss(ARRAY, ARRAY, weight=ARRAY[:, :1]),
        ValueError,
        "(3,) without enlarging it",
    ),
    (lambda: ik.iou.loss(TENSOR, TENSOR, weight=TENSOR), ValueError, "got shape (3, 4)"),
    (
        lambda: ik.iou.loss(TENSOR, TENSOR, weight=ARRAY[:, 0]),
        TypeError,
        "weight must be a torch.Tensor",
    ),
    (lambda: ik.iou.loss(ARRAY, ARRAY, mode="squared"), ValueError, "Did you mean 'square'?"),
    (lambda: ik.iou.loss(ARRAY, ARRAY, reduction=None), TypeError, "reduction must be one of"),
    (
        lambda: ik.iou.loss(ARRAY, ARRAY, reduction="none", normalizer=2),
        ValueError,
        "normalizer divides",
    ),
    (
        lambda: ik.iou.loss(TENSOR, TENSOR, normalizer=TENSOR[0]),
        ValueError,
        "0-d tensor; got shape (4,)",
    ),
    (lambda: ik.iou.loss(TENSOR, TENSOR, normalizer="2"), TypeError, "0-d tensor; got str"),
    (lambda: ik.iou(TENSOR, TENSOR.to_sparse()), TypeError, "b must be a dense tensor"),
    (lambda: ik.iou(TENSOR, XYWH), ValueError, "b holds boxes in format XYWH, but fmt is 'xyxy'"),
    (lambda: ik.iou(ARRAY, ARRAY, fmt="tlbr"), ValueError, "corners, use 'xyxy'"),
    (lambda: ik.ciou.using(gait=0.5), TypeError, "Did you mean 'gate'?"),
    (lambda: ik.ciou.using(gate="0.5"), TypeError, "gate must be a number"),
    (lambda: ik.ciou.using(gate=np.nan), ValueError, "gate must be a number"),
    (lambda: ik.giou.using(gate=0.5), TypeError, "giou has no parameters"),
    (lambda: ik.nn.IoULoss("CIoU"), ValueError, "Did you mean 'ciou'?"),
    (lambda: ik.nn.IoULoss(fmt="xyhw"), ValueError, "fmt must be one of"),
    (lambda: ik.nn.IoULoss(mode="ln"), ValueError, "mode must be one of"),
    (lambda: ik.nn.IoULoss(reduction="avg"), ValueError, "reduction must be one of"),
    (lambda: ik.convert(ARRAY, "xyxy", "cxcy"), ValueError, "to_fmt must be one of"),
    (lambda: ik.convert(ARRAY, "ltrb", "xyxy"), ValueError, "needs points="),
    (lambda: ik.convert(ARRAY, "xywh", "xyxy", points=ARRAY[:, :2]), ValueError, "only to 'ltrb'"),
    (lambda: ik.convert(ARRAY, "ltrb", "xyxy", points=ARRAY), ValueError, "points must have shape"),
    (lambda: ik.iou(ARRAY, ARRAY, fmt="xywhr"), ValueError, "'cxcywh_rad_cw' for Ultralytics"),
    (lambda: ik.iou(ARRAY, ARRAY, fmt="cxcywhr"), ValueError, "'cxcywh_deg_ccw' for Detectron2"),
    (lambda: ik.iou(ARRAY, ARRAY, fmt="xywha"), ValueError, "'cxcywh_deg_cw' for OpenCV"),
    (lambda: ik.iou(ARRAY, ARRAY, fmt="cxcywh_rad_cw"), ValueError, "(..., 5) for 'cxcywh_rad_cw'"),
    (lambda: ik.iou(ROTATED, ROTATED, fmt="cxcywh_rad_cw"), ValueError, "Use 'cxcywh_deg_ccw'"),
    (
        lambda: ik.iou(POLYGONS, np.ones((3, 8)), fmt="polygon"),
        ValueError,
        "b must have shape (..., K, 2)",
    ),
    (
        lambda: ik.iou(POLYGONS[:, :2], POLYGONS, fmt="polygon"),
        ValueError,
        "vertices; got (3, 2, 2)",
    ),
    (lambda: ik.iou(POLYGONS, np.ones((1025, 2)), fmt="polygon"), ValueError, "K from 3 to 1024"),
    (
        lambda: ik.iou([POLYGONS[0], POLYGONS[0, :3]], POLYGONS, fmt="polygon"),
        ValueError,
        "repeat a vertex",
    ),
    (
        lambda: ik.iou(POLYGONS, POLYGONS[:2], fmt="polygon"),
        ValueError,
        "got shapes (3, 5, 2) and (2, 5, 2)",
    ),
    (
        lambda: ik.iou.pairwise(POLYGONS[0], POLYGONS, fmt="polygon"),
        ValueError,
        "(..., N, K, 2) and",
    ),
    (
        lambda: ik.iou.loss(POLYGONS[0], POLYGONS, fmt="polygon"),
        ValueError,
        "pred[..., :, None, :, :]",
    ),
    (
        lambda: ik.ciou(POLYGONS, POLYGONS, fmt="polygon"),
        ValueError,
        "ciou does not support fmt='polygon'",
    ),
    (
        lambda: ik.ciou(POLYGONS, POLYGONS, fmt="interval"),
        ValueError,
        "ciou does not support fmt='interval'",
    ),
    (lambda: ik.nn.IoULoss("ciou", fmt="xyzxyz"), ValueError, "does not support fmt='xyzxyz'"),
    (lambda: ik.nn.IoULoss("ciou", fmt="cxcyczwhd_yaw"), ValueError, "requires an aspect ratio"),
    (
        lambda: ik.convert(POLYGONS, "polygon", "cxcywh_rad_cw"),
        ValueError,
        "cannot hold every shape",
    ),
    (lambda: ik.convert(ROTATED, "cxcywh_deg_ccw", "xyxy"), ValueError, "use ik.bounding_box"),
    (lambda: ik.convert(ARRAY, "xyxy", "xyzxyz"), ValueError, "'xyxy' has 2 and 'xyzxyz' has 3"),
    (
        lambda: ik.bounding_box(ARRAY, "xyxy", "polygon"),
        ValueError,
        "to_fmt must be a box format; got 'polygon'",
    ),
]


@pytest.mark.parametrize(("call", "error_type", "message"), CASES, ids=[case[2] for case in CASES])
def test_invalid_argument_is_named_in_the_error(call, error_type, message):
    with pytest.raises(error_type, match=re.escape(message)):
        call()
