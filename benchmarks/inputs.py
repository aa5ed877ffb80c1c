"""Seeded inputs, in float32. This module needs no peer."""

import numpy as np

import ioukit as ik


def make_boxes(count: int, seed: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 600, (count, 2))
    return np.hstack([corners, corners + rng.uniform(6, 300, (count, 2))]).astype(np.float32)


def make_pairs(count: int, fmt: str) -> tuple[np.ndarray, np.ndarray]:
    """Predictions and targets that partly overlap, with side ratios from 0.5 to 1.5."""
    target = ik.convert(make_boxes(count, 0), "xyxy", "cxcywh")
    noise = np.random.default_rng(1).uniform(-1, 1, (count, 4)) * [1, 1, 0.5, 0.5]
    pred = (target + noise * np.tile(target[:, 2:], 2)).astype(np.float32)
    return tuple(ik.convert(x, "cxcywh", fmt) for x in (pred, target))


def make_rotated_boxes(count: int, seed: int, extent: float) -> np.ndarray:
    """Boxes with angles in degrees, and centres in a square of side `extent`."""
    low, high = [0, 0, 20, 20, -90], [extent, extent, 120, 120, 90]
    return np.random.default_rng(seed).uniform(low, high, (count, 5)).astype(np.float32)


def make_rotated_pairs(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Predictions near their targets, with angles in radians."""
    target = make_rotated_boxes(count, 0, 1000) * [1, 1, 1, 1, np.pi / 180]
    noise = np.random.default_rng(1).uniform(-1, 1, target.shape) * [30, 30, 10, 10, 0.5]
    return (target + noise).astype(np.float32), target.astype(np.float32)


def make_oriented_boxes(count: int, seed: int, extent: tuple[float, ...]) -> np.ndarray:
    """3-D boxes with xyzw quaternions, and centres in a box with the sides `extent`."""
    rng = np.random.default_rng(seed)
    centres, sides = rng.uniform(0, extent, (count, 3)), rng.uniform(1, 4, (count, 3))
    return np.hstack([centres, sides, rng.normal(size=(count, 4))]).astype(np.float32)


def make_star_polygons(count: int, vertex_count: int, seed: int) -> np.ndarray:
    """Concave polygons, most of which overlap."""
    rng = np.random.default_rng(seed)
    points = rng.uniform(40, 50, (count, vertex_count))
    points = points * np.exp(2j * np.pi * np.arange(vertex_count) / vertex_count)
    centres = rng.uniform(0, 60, (count, 1, 2))
    return (np.stack([points.real, points.imag], -1) + centres).astype(np.float32)


def make_detections(
    count: int, extent: float, side_range: tuple[float, float] = (6, 700), rotated: bool = False
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Boxes, distinct scores and 80 classes. Each object has about ten detections."""
    rng = np.random.default_rng(count)
    object_indices = rng.integers(0, count // 10, count)
    scale = np.exp(rng.uniform(*np.log(side_range), (count, 1))) * rng.uniform(0.7, 1.4, (count, 2))
    size = (scale[object_indices] * rng.uniform(0.8, 1.25, (count, 2))).clip(*side_range)
    centre = rng.uniform(0, extent, (count, 2))[object_indices] + size * rng.normal(
        0, 0.1, (count, 2)
    )
    degrees = rng.uniform(-90, 90, (count, 1))[object_indices] + rng.normal(0, 5, (count, 1))
    fields = [centre, size, degrees] if rotated else [centre - size / 2, centre + size / 2]
    scores = (rng.permutation(count) + 1) / count
    return np.hstack(fields).astype(np.float32), scores.astype(np.float32), object_indices % 80
