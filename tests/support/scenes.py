"""Clustered shapes for NMS and matching, and worst cases for a spatial index."""

import numpy as np

import ioukit as ik
from tests.support.shape_oracle import RAD


def make_scene(count, seed, fmt="xyxy", extent=300):
    """Clusters of shapes, with sides from 3 to 150."""
    rng = np.random.default_rng(seed)
    axes = 1 if fmt == "interval" else 3 if "z" in fmt else 2
    objects = rng.integers(0, count // 4 + 1, count)
    sides = 3 * 50 ** rng.uniform(size=(count + 1, 1)) * rng.uniform(0.6, 1.6, (count + 1, axes))
    centres = rng.uniform(0, extent, (count + 1, axes))[objects]
    sides = sides[objects] * rng.uniform(0.7, 1.4, (count, axes))
    centres += sides * rng.normal(0, 0.15, (count, axes))
    rotated = np.hstack([centres, sides, (objects + rng.normal(0, 0.2, count))[:, None]])
    if fmt == "polygon":
        return ik.convert(rotated, RAD, fmt)
    if fmt in (RAD, "cxcyczwhd_yaw"):
        return rotated
    return (
        rotated[:, :-1]
        if fmt == "cxcywh"
        else np.hstack([centres - sides / 2, centres + sides / 2])
    )


def make_degenerate_scenes(count, seed):
    """xyxy boxes by name."""
    boxes, rng = make_scene(count, seed), np.random.default_rng(seed)
    corners = rng.integers(0, 24, (count, 2))
    invalid = boxes.copy()
    invalid[::7, 0], invalid[1::7, 2] = np.nan, np.inf
    invalid[2::7], invalid[3::7, 2] = boxes[2::7, [2, 1, 0, 3]], boxes[3::7, 0]
    return {
        "one huge box": np.vstack([boxes[1:], [-1e9, -1e9, 1e9, 1e9]]),
        "a far outlier": np.vstack([[1e12, 1e12, 2e12, 2e12], boxes[1:]]),
        "one spot": np.array([0, 0, 50, 50]) + rng.uniform(0, 12, (count, 4)),
        "far from the origin": boxes + 3e7,
        "tiny": boxes * 1e-11,
        "exact ties": np.hstack([corners, corners + rng.integers(1, 6, (count, 2))]).astype(float),
        "NaN, empty and inverted": invalid,
    }


def make_scores(count, seed):
    """With many ties."""
    return np.random.default_rng(seed).integers(1, count + 1, count) / count
