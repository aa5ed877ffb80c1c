"""Object keypoint similarity, and COCO's rule for a target with no labelled keypoint."""

from ioukit._geometry.formats import Format
from ioukit._geometry.pose import Keypoint, Pose, as_pose, get_keypoints, get_object_area
from ioukit._graph.scalar import Scalar, Value, as_number, capped, clamp, is_zero, ratio, where
from ioukit._measure import Measure, get_measure, measure
from ioukit._measure.modifiers import Modifier, TracedMeasure
from ioukit.parts import Shape, exp, sum_keypoints

COCO_SIGMAS = (
    *(0.026, 0.025, 0.025, 0.035, 0.035),  # nose, eyes, ears
    *(0.079, 0.079, 0.072, 0.072, 0.062, 0.062),  # shoulders, elbows, wrists
    *(0.107, 0.107, 0.087, 0.087, 0.089, 0.089),  # hips, knees, ankles
)


@measure(low=0, limits="sigmas > 0", inline=["use_mean_area"])
def oks(
    a: Shape, b: Shape, *, sigmas: tuple[Value, ...] = COCO_SIGMAS, use_mean_area: Value = False
) -> Scalar:
    """Object keypoint similarity, IoU's counterpart for [poses](poses.md).

        OKS = mean over the target's labelled keypoints of exp(-d² / (8 sigma² area))

    Here d is the distance between two corresponding keypoints. OKS is 0 if the target has no
    labelled keypoint. With area 0, a term is 1 where d is 0, and otherwise 0.

    Source: agrees with pycocotools.

    Args:
        sigmas: Each keypoint's tolerance, relative to the square root of the area. The default is
            for COCO's 17 keypoints.
        use_mean_area: Whether the mean of both areas replaces the target's, as in MMPose's NMS.

    >>> pred, target = ik.make_poses([[[4, 3]], [[0, 0]]], areas=[100, 100])
    >>> ik.oks.using(sigmas=[0.25])(pred, target, fmt="pose").round(4)
    np.float64(0.6065)
    """
    pred, target = get_keypoints(a), get_keypoints(b)
    if len(sigmas) != len(target):
        raise ValueError(
            f"oks has {len(sigmas)} sigmas, but the poses have {len(target)} keypoints: "
            f"pass ik.oks.using(sigmas=...) with {len(target)} positive numbers"
        )
    mean_area = 0.5 * get_object_area(a) + 0.5 * get_object_area(b)
    area = where(as_number(use_mean_area) > 0, mean_area, get_object_area(b))
    has_area, scale = ~is_zero(area), -ratio(1, area)
    terms = []
    for p, q, sigma in zip(pred, target, sigmas, strict=True):
        distance = capped(((p.x - q.x) ** 2 + (p.y - q.y) ** 2) * ratio(0.125, sigma * sigma))
        is_counted = (q.visibility > 0) & (has_area | (distance == 0))
        terms.append(where(is_counted, exp(distance * scale), 0))
    return ratio(sum_keypoints(terms), sum_keypoints(q.visibility > 0 for q in target))


def select_measure(measure: Measure | str | None, fmt: Format, default: Measure) -> Measure:
    """Return a call's measure. If it is omitted, that is OKS for poses and otherwise `default`."""
    if measure is None:
        return oks if fmt.keypoint_count else default
    return get_measure(measure)


def coco(measure: Measure | str) -> Measure:
    """Return a measure of poses with the rule of COCO's evaluation for unlabelled targets.

    If a target has no labelled keypoint, all count as labelled. Each is the point closest to the
    prediction's in the rectangle that extends the target's box by its own size on every side.
    The result is internal, and does not pickle.
    """
    return _COCO(measure)


def _apply_coco(base: TracedMeasure, a: Shape, b: Shape) -> Scalar:
    target = as_pose(b)
    is_labelled = sum_keypoints(q.visibility > 0 for q in target.keypoints) > 0
    x_limits, y_limits = (
        (axis.start.rounded() - axis.length, axis.end.rounded() + axis.length)
        for axis in target.axes
    )
    keypoints = [
        Keypoint(
            where(is_labelled, q.x, clamp(p.x, *x_limits)),
            where(is_labelled, q.y, clamp(p.y, *y_limits)),
            where(is_labelled, q.visibility, 1),
        )
        for p, q in zip(get_keypoints(a), target.keypoints, strict=True)
    ]
    return base(a, Pose(target.intervals, target.object_area, keypoints))


_COCO = Modifier(coco, _apply_coco, lambda base: (base.low, None), "")
