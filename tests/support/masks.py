"""Random masks, and slow reference implementations for them."""

import itertools

import numpy as np


def make_masks(count, height=37, width=45, seed=0):
    """Ellipses with holes, and also an empty, a full and a noisy mask if `count` allows."""
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[:height, :width]
    cx, cy, rx, ry = rng.uniform([0, 0, 0.05, 0.05], [1, 1, 0.5, 0.5], (count, 4)).T[
        ..., None, None
    ]
    distance = ((x / width - cx) / rx) ** 2 + ((y / height - cy) / ry) ** 2
    masks = (distance < 1) & (distance >= rng.uniform(-0.3, 0.3, (count, 1, 1)))
    if count > 4:
        masks[1], masks[2], masks[3] = False, True, rng.random((height, width)) < 0.5
    return masks


def encode_uncompressed(masks):
    def count_runs(mask):
        pixels = mask.T.ravel().tolist()
        return [0] * any(pixels[:1]) + [len(list(run)) for _, run in itertools.groupby(pixels)]

    return [{"size": list(mask.shape), "counts": count_runs(mask)} for mask in masks]


def compute_reference_matrix(a, b, name="iou"):
    common = (a[..., :, None, :, :] * b[..., None, :, :, :]).sum((-1, -2)).astype(float)
    first, second = a.sum((-1, -2))[..., :, None], b.sum((-1, -2))[..., None, :]
    divisor = {
        "iou": first + second - common,
        "ios": np.minimum(first, second),
        "iof": first + 0 * second,
        "dice": (first + second) / 2,
    }[name]
    return np.divide(common, divisor, out=np.zeros_like(common), where=divisor != 0)


def make_polygons(rng, height, width):
    """One to three parts that may cross themselves, each other and the image's border."""
    parts = []
    for _ in range(rng.integers(1, 4)):
        centre, radius = (
            rng.uniform(0, [width, height]),
            rng.uniform(0.02, 0.6) * max(height, width),
        )
        vertices = centre + rng.uniform(-radius, radius, (rng.integers(3, 9), 2))
        parts.append(vertices.round(rng.integers(3)).ravel().tolist())
    return parts
