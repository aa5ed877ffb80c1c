"""The built-in measures and modifiers."""

from ioukit.measures._core import ciou, dice, diou, giou, iof, ios, iou
from ioukit.measures._gaussian import gcd, gwd, kld, nwd, probiou, safit
from ioukit.measures._keypoints import oks
from ioukit.measures._modifiers import alpha, focaler, inner
from ioukit.measures._variants import (
    eiou,
    focal_eiou,
    hmiou,
    mgiou,
    mpdiou,
    piou,
    piou2,
    shape_iou,
    siou,
    wiou,
)

__all__ = [
    "alpha",
    "ciou",
    "dice",
    "diou",
    "eiou",
    "focal_eiou",
    "focaler",
    "gcd",
    "giou",
    "gwd",
    "hmiou",
    "inner",
    "iof",
    "ios",
    "iou",
    "kld",
    "mgiou",
    "mpdiou",
    "nwd",
    "oks",
    "piou",
    "piou2",
    "probiou",
    "safit",
    "shape_iou",
    "siou",
    "wiou",
]
