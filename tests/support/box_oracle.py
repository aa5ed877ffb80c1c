"""The measures in exact rational arithmetic, independent of the library."""

import math
from fractions import Fraction

import numpy as np

MEASURE_NAMES = ["iou", "giou", "diou", "ciou", "ios", "iof"]
FORMATS = ["xyxy", "xywh", "cxcywh", "ltrb"]


def get_exact_corners(box, fmt):
    p, q, r, s = (Fraction(float(x)) for x in box)
    return {
        "xyxy": (p, q, r, s),
        "xywh": (p, q, p + r, q + s),
        "cxcywh": (p - r / 2, q - s / 2, p + r / 2, q + s / 2),
        "ltrb": (-p, -q, r, s),
    }[fmt]


def encode_boxes(xyxy, fmt):
    x1, y1, x2, y2 = np.moveaxis(np.asarray(xyxy, float), -1, 0)
    fields = {
        "xyxy": (x1, y1, x2, y2),
        "xywh": (x1, y1, x2 - x1, y2 - y1),
        "cxcywh": ((x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1),
        "ltrb": (-x1, -y1, x2, y2),
    }
    return np.stack(fields[fmt], -1)


def _divide(x, y):
    return x / y if y else 0


def compute_measures(a, b, fmt="xyxy"):
    """Every measure of two boxes that are not inverted, with CIoU's v and alpha."""
    (al, at, ar, ab), (bl, bt, br, bb) = get_exact_corners(a, fmt), get_exact_corners(b, fmt)
    aw, ah, bw, bh = ar - al, ab - at, br - bl, bb - bt
    intersection = max(min(ar, br) - max(al, bl), 0) * max(min(ab, bb) - max(at, bt), 0)
    union = aw * ah + bw * bh - intersection
    cw, ch = max(ar, br) - min(al, bl), max(ab, bb) - min(at, bt)
    distance = ((al + ar - bl - br) / 2) ** 2 + ((at + ab - bt - bb) / 2) ** 2
    iou = _divide(intersection, union)
    diou = iou - _divide(distance, cw**2 + ch**2)
    angle = math.atan2(bw, bh) - math.atan2(aw, ah) if aw + ah and bw + bh else 0
    v = (2 * angle / math.pi) ** 2
    alpha = _divide(v, float(1 - iou) + v)
    exact = {
        "iou": iou,
        "giou": iou - _divide(cw * ch - union, cw * ch),
        "diou": diou,
        "ciou": diou - alpha * v,
        "ios": _divide(intersection, min(aw * ah, bw * bh)),
        "iof": _divide(intersection, aw * ah),
        "v": v,
        "alpha": alpha,
    }
    return {name: float(value) for name, value in exact.items()}


def compute_values(name, a, b, fmt="xyxy"):
    return np.array([compute_measures(x, y, fmt)[name] for x, y in zip(a, b, strict=True)])


def compute_finite_differences(name, a, b, fmt="xyxy", step=1e-6):
    """Central differences of the measure in a and in b, with CIoU's alpha detached."""
    alpha = compute_measures(a, b, fmt)["alpha"]

    def evaluate(fields):
        results = compute_measures(fields[:4], fields[4:], fmt)
        return results["diou"] - alpha * results["v"] if name == "ciou" else results[name]

    all_fields = np.concatenate([a, b])
    results = [
        (evaluate(all_fields + offset) - evaluate(all_fields - offset)) / (2 * step)
        for offset in np.eye(8) * step
    ]
    return np.reshape(results, (2, 4))


def make_random_boxes(shape, seed, fmt="xyxy"):
    """Boxes of which most pairs overlap, and some are nested or disjoint."""
    rng = np.random.default_rng(seed)
    shape = (*np.atleast_1d(shape), 2)
    centre, half = rng.uniform(-5, 5, shape), rng.uniform(0.3, 6, shape)
    return encode_boxes(np.concatenate([centre - half, centre + half], -1), fmt)
