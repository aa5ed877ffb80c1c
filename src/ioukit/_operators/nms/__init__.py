"""Non-maximum suppression: greedy, padded, soft and by clusters."""

from ioukit._operators.nms.cluster import cluster_nms
from ioukit._operators.nms.greedy import nms
from ioukit._operators.nms.padded import PaddedDetections, padded_nms
from ioukit._operators.nms.soft import soft_nms

__all__ = ["PaddedDetections", "cluster_nms", "nms", "padded_nms", "soft_nms"]
