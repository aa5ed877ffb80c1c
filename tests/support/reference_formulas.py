"""Every measure as its paper writes it, in plain floats and matrices, independent of the library.

A formula takes a Pair `p`, and a Pair `detached` from which it reads its stop-gradient terms.
"""

import math

import numpy as np

import ioukit as ik
from ioukit._measure import get_registered_measures, is_built_in
from tests.support import box_oracle

IMAGE_SIZE = (20, 15)


class Pair:
    """Two axis-aligned boxes as corners."""

    def __init__(self, a, b):
        self.a, self.b = np.asarray(a, float), np.asarray(b, float)
        vars(self).update(box_oracle.compute_measures(a, b))
        self.sides, self.target = self.a[2:] - self.a[:2], self.b[2:] - self.b[:2]
        self.offset = (self.a[:2] + self.a[2:] - self.b[:2] - self.b[2:]) / 2
        self.enclosing_sides = np.maximum(self.a[2:], self.b[2:]) - np.minimum(
            self.a[:2], self.b[:2]
        )
        self.overlap = np.maximum(self.sides + self.target - self.enclosing_sides, 0)
        self.d2, self.c2 = self.offset @ self.offset, self.enclosing_sides @ self.enclosing_sides
        self.gaps = abs(self.sides - self.target) / np.maximum(self.sides, self.target)
        self.edges = np.mean(abs(self.a - self.b) / np.tile(self.target, 2))
        self.covariances = np.diag(self.sides**2 / 4), np.diag(self.target**2 / 4)

    def scaled(self, k):
        margins = [(k - 1) / 2 * np.r_[-sides, sides] for sides in (self.sides, self.target)]
        return Pair(self.a + margins[0], self.b + margins[1])


class RotatedPair:
    """Two rotated boxes in radians, with what the Gaussian measures need."""

    def __init__(self, a, b):
        self.offset = np.subtract(a[:2], b[:2], dtype=float)
        self.covariances = [self._covariance(*map(float, box[2:])) for box in (a, b)]

    @staticmethod
    def _covariance(w, h, angle):
        rotation = np.array(
            [[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]]
        )
        return rotation @ np.diag([w * w, h * h]) @ rotation.T / 4


def eiou(p, detached):
    return p.diou - np.sum(((p.sides - p.target) / p.enclosing_sides) ** 2)


def siou(p, detached, theta):
    sine = min(abs(p.offset)) / math.sqrt(p.d2)
    g = 2 - (1 - 2 * math.sin(math.asin(sine) - math.pi / 4) ** 2)
    distance = np.sum(1 - np.exp(-g * (p.offset / p.enclosing_sides) ** 2))
    return p.iou - (distance + np.sum((1 - np.exp(-p.gaps)) ** theta)) / 2


def shape_iou(p, detached, scale):
    weights = (2 * p.target**scale / np.sum(p.target**scale))[::-1]
    return p.iou - weights @ p.offset**2 / p.c2 - np.sum((1 - np.exp(-weights * p.gaps)) ** 4) / 2


def piou(p, detached):
    return p.iou - 1 + math.exp(-(p.edges**2))


def piou2(p, detached, focus):
    z = focus * math.exp(-p.edges)
    return 1 - 3 * z * math.exp(-z * z) * (1 - piou(p, detached))


def wiou(p, detached):
    return 1 - math.exp(p.d2 / detached.c2) * (1 - p.iou)


def ciou(p, detached, gate=-1):
    return p.diou - (detached.iou > gate) * detached.alpha * p.v


def wasserstein_squared(p):
    s, t = p.covariances
    coupling = np.trace(s @ t) + 2 * math.sqrt(np.linalg.det(s) * np.linalg.det(t))
    return p.offset @ p.offset + np.trace(s + t) - 2 * math.sqrt(coupling)


def gwd(p, detached, tau, use_sqrt):
    return 1 / (tau + (math.sqrt if use_sqrt else math.log1p)(wasserstein_squared(p)))


def nwd(p, detached, constant):
    return math.exp(-math.sqrt(wasserstein_squared(p)) / constant)


def safit(p, detached, constant):
    weight = 1 / (1 + math.exp(1 - math.sqrt(p.target.prod()) / constant))
    return weight * p.iou + (1 - weight) * nwd(p, detached, constant)


def gcd(p, detached):
    squares = p.offset**2 + (p.sides - p.target) ** 2 / 4
    return math.exp(-math.sqrt(np.mean([np.sum(squares / x**2) for x in (p.sides, p.target)])))


def mgiou(p, detached):
    union = p.sides + p.target - p.overlap
    return np.mean(p.overlap / union - (p.enclosing_sides - union) / p.enclosing_sides)


def kld(p, detached, tau, factor, reverse, use_sqrt):
    s, t = p.covariances[::-1] if reverse else p.covariances
    inverse = np.linalg.inv(t)
    twice = p.offset @ inverse @ p.offset + np.trace(inverse @ s) - 2
    divergence = (twice + math.log(np.linalg.det(t) / np.linalg.det(s))) / 2
    return 1 / (tau + (math.sqrt if use_sqrt else math.log1p)(factor * divergence))


def probiou(p, detached, floor):
    s, t = (x / 3 + floor * np.eye(2) for x in p.covariances)
    mean = (s + t) / 2
    determinant_ratio = np.linalg.det(mean) / math.sqrt(np.linalg.det(s) * np.linalg.det(t))
    distance = p.offset @ np.linalg.inv(mean) @ p.offset / 8 + math.log(determinant_ratio) / 2
    return 1 - math.sqrt(-math.expm1(-distance))


def alpha_ciou(p, detached, gate, power):
    return p.iou**power - (p.d2 / p.c2) ** power - (detached.alpha * p.v) ** power


FORMULAS = {
    "iou": lambda p, detached: p.iou,
    "ios": lambda p, detached: p.ios,
    "iof": lambda p, detached: p.iof,
    "giou": lambda p, detached: p.giou,
    "diou": lambda p, detached, beta: p.iou - (p.d2 / p.c2) ** beta,
    "ciou": ciou,
    "eiou": eiou,
    "focal_eiou": lambda p, detached, gamma: 1 - detached.iou**gamma * (1 - eiou(p, detached)),
    "siou": siou,
    "wiou": wiou,
    "mpdiou": lambda p, detached, image_size: (
        p.iou - np.sum((p.a - p.b) ** 2) / np.sum(np.square(image_size))
    ),
    "shape_iou": shape_iou,
    "piou": piou,
    "piou2": piou2,
    "dice": lambda p, detached: 2 * p.iou / (1 + p.iou),
    "hmiou": lambda p, detached: p.iou * p.overlap[1] / (p.sides[1] + p.target[1] - p.overlap[1]),
    "mgiou": mgiou,
    "nwd": nwd,
    "safit": safit,
    "gcd": gcd,
    "gwd": gwd,
    "kld": kld,
    "probiou": probiou,
    "alpha_giou": lambda p, detached, power: p.iou**power - max(p.iou - p.giou, 0) ** power,
    "alpha_ciou": alpha_ciou,
    "inner_ciou": lambda p, detached, gate, ratio: (
        ciou(p, detached, gate) - p.iou + p.scaled(ratio).iou
    ),
    "focaler_giou": lambda p, detached, lower, upper: (
        p.giou - p.iou + np.clip((p.iou - lower) / (upper - lower), 0, 1)
    ),
}


def get_built_in_measures():
    """Return the built-in measures of boxes, with their required parameters set."""
    measures = [m for m in get_registered_measures().values() if is_built_in(m) and m is not ik.oks]
    return [m.using(image_size=IMAGE_SIZE) if "image_size" in m.parameters else m for m in measures]


# With the variants that take an exponent at run time, and the modifiers.
MEASURES = [
    *get_built_in_measures(),
    ik.diou.using(beta=0.6),
    ik.focal_eiou.using(gamma=0.3),
    ik.siou.using(theta=2.5),
    ik.shape_iou.using(scale=0.7),
    ik.probiou.using(floor=0.01),
    ik.gwd.using(use_sqrt=True),
    ik.kld.using(reverse=True, factor=1),
    ik.kld.using(use_sqrt=True),
    ik.alpha(ik.giou),
    ik.alpha(ik.ciou, power=0.7),
    ik.inner(ik.ciou, ratio=1.3),
    ik.focaler(ik.giou, lower=0.05, upper=0.4),
]


def compute_values(measure, a, b, pair_class=Pair):
    formula = FORMULAS[measure.name]
    pairs = map(pair_class, a, b)
    return np.array([formula(p, p, **measure.parameters) for p in pairs])


def compute_finite_differences(formula, a, b, pair_class=Pair, step=1e-6, **parameters):
    """Central differences in each a and each b, as (2, N, width)."""

    def differentiate_pair(both):
        detached = pair_class(*np.split(both, 2))
        return [
            formula(pair_class(*np.split(both + perturbation, 2)), detached, **parameters)
            - formula(pair_class(*np.split(both - perturbation, 2)), detached, **parameters)
            for perturbation in np.eye(len(both)) * step
        ]

    return np.array(
        np.split(np.array([differentiate_pair(x) for x in np.hstack([a, b])]) / (2 * step), 2, 1)
    )
