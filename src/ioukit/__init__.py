"""Exact, differentiable and fast overlap of boxes, for NumPy and PyTorch."""

import importlib
from typing import TYPE_CHECKING

from ioukit import parts
from ioukit._measure import Measure, measure
from ioukit._migrations import install_importer
from ioukit._operators.assignment import (
    assign_task_aligned,
    contains_points,
    match_boxes,
    match_hungarian,
)
from ioukit._operators.convert import bounding_box, convert
from ioukit._operators.fusion import fuse_boxes, merge_boxes
from ioukit._operators.masks import rasterize_polygons
from ioukit._operators.nms import PaddedDetections, cluster_nms, nms, padded_nms, soft_nms
from ioukit._operators.poses import make_poses
from ioukit.measures import (
    alpha,
    ciou,
    dice,
    diou,
    eiou,
    focal_eiou,
    focaler,
    gcd,
    giou,
    gwd,
    hmiou,
    inner,
    iof,
    ios,
    iou,
    kld,
    mgiou,
    mpdiou,
    nwd,
    oks,
    piou,
    piou2,
    probiou,
    safit,
    shape_iou,
    siou,
    wiou,
)

install_importer()

__version__ = "0.3.0"
__all__ = [
    "Measure",
    "PaddedDetections",
    "alpha",
    "assign_task_aligned",
    "bounding_box",
    "ciou",
    "cluster_nms",
    "contains_points",
    "convert",
    "dice",
    "diou",
    "eiou",
    "focal_eiou",
    "focaler",
    "fuse_boxes",
    "gcd",
    "giou",
    "gwd",
    "hmiou",
    "inner",
    "iof",
    "ios",
    "iou",
    "kld",
    "make_poses",
    "match_boxes",
    "match_hungarian",
    "measure",
    "merge_boxes",
    "mgiou",
    "mpdiou",
    "nms",
    "nwd",
    "oks",
    "padded_nms",
    "parts",
    "piou",
    "piou2",
    "probiou",
    "rasterize_polygons",
    "safit",
    "shape_iou",
    "siou",
    "soft_nms",
    "wiou",
]

if TYPE_CHECKING:
    from ioukit import nn as nn
    from ioukit import plot as plot
    from ioukit.evaluation import AveragePrecision as AveragePrecision
    from ioukit.evaluation import compare_results as compare_results
    from ioukit.evaluation import evaluate as evaluate
else:
    # Imported on first use: these need extras, or add to the start-up time.
    _LAZY_MODULES = {"nn": "torch", "plot": "matplotlib"}
    _LAZY_ATTRIBUTES = dict.fromkeys(
        ["AveragePrecision", "compare_results", "evaluate"], "evaluation"
    )

    def __getattr__(name):
        if name in _LAZY_MODULES:
            return importlib.import_module(f"ioukit.{name}")
        if name in _LAZY_ATTRIBUTES:
            return getattr(importlib.import_module(f"ioukit.{_LAZY_ATTRIBUTES[name]}"), name)
        raise AttributeError(f"module 'ioukit' has no attribute {name!r}")

    def __dir__():
        # help() and inspect.getmembers() load every listed name, so omit those that would fail.
        from importlib.util import find_spec

        modules = [name for name, package in _LAZY_MODULES.items() if find_spec(package)]
        return sorted({*globals(), *modules, *_LAZY_ATTRIBUTES})
