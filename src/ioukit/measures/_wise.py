"""Wise-IoU v2 and v3. They compare a pair with a running mean, which `nn.WiseIoULoss` keeps."""

from ioukit._measure import Measure
from ioukit._measure.definition import FunctionDefinition
from ioukit.measures._core import iou
from ioukit.measures._variants import wiou
from ioukit.parts import Scalar, Shape, bounded_ratio, exp, log, ratio, sqrt, stop_gradient


def _compute_outlier_degree(a: Shape, b: Shape, mean: Scalar) -> Scalar:
    """Return the paper's beta: the IoU loss over its running mean."""
    return stop_gradient(bounded_ratio(1 - iou(a, b), mean))


def wiou_v2(a: Shape, b: Shape, *, mean: Scalar) -> Scalar:
    return 1 - sqrt(_compute_outlier_degree(a, b, mean)) * (1 - wiou(a, b))


def wiou_v3(a: Shape, b: Shape, *, mean: Scalar, alpha: Scalar, delta: Scalar) -> Scalar:
    beta = _compute_outlier_degree(a, b, mean)
    return 1 - beta * ratio(1, delta) * exp((delta - beta) * log(alpha)) * (1 - wiou(a, b))


VERSIONS: dict[int, Measure] = {
    1: wiou,
    2: Measure(FunctionDefinition(wiou_v2, {"loss_only": True})),
    3: Measure(FunctionDefinition(wiou_v3, {"loss_only": True, "limits": "alpha > 1, delta > 0"})),
}
"""Versions 2 and 3 are not registered by name, since they require the module's running mean."""
