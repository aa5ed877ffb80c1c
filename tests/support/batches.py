"""Batches of raw detector output, and a direct implementation of `padded_nms`."""

import numpy as np

import ioukit as ik
from tests.support.scenes import make_scene


def make_batch(image_count, box_count, seed, fmt="xyxy", class_count=3):
    """float32 shapes, and class scores that are multiples of 1/32, so that many of them tie."""
    shapes = np.stack([make_scene(box_count, seed + i, fmt) for i in range(image_count)])
    scores = np.random.default_rng(seed).integers(0, 33, (image_count, box_count, class_count))
    return shapes.astype(np.float32), scores.astype(np.float32) / 32


def add_degenerate_values(boxes, scores):
    """Copies of a batch of xyxy boxes, with each value that needs a rule of its own."""
    boxes, scores = boxes.copy(), scores.copy()
    boxes[:, 0, 1], boxes[:, 1, 2] = np.nan, np.inf
    boxes[:, 2], boxes[:, 3] = boxes[:, 4, [2, 3, 0, 1]], boxes[:, 4, [2, 1, 0, 3]]
    boxes[:, 5:7], scores[:, :7] = 0, [1, 0.25, 0.5]
    scores[:, 7, 1], scores[:, 8], scores[:, 9, 2] = np.nan, -np.inf, np.inf
    return boxes, scores


def suppress_directly(
    shapes,
    scores,
    threshold=0.5,
    *,
    max_keep=300,
    min_score=-np.inf,
    multi_label=False,
    class_agnostic=False,
    measure=ik.iou,
    fmt="xyxy",
):
    """The definition, on the full matrix of each image."""
    indices, labels = np.full((2, len(shapes), max_keep), -1)
    kept_scores, counts = np.zeros(indices.shape, scores.dtype), np.zeros(len(shapes), int)
    for image, (image_shapes, values) in enumerate(zip(shapes, scores, strict=True)):
        suppresses = measure.pairwise(image_shapes, image_shapes, fmt=fmt) > threshold
        candidates = [
            (-values[i, label], i, label)
            for i in range(len(values))
            for label in (range(values.shape[1]) if multi_label else [values[i].argmax()])
            if values[i, label] >= min_score and np.isfinite(image_shapes[i]).all()
        ]
        kept = []
        for _, i, label in sorted(candidates):
            if not any(suppresses[j, i] and (class_agnostic or c == label) for j, c in kept):
                kept.append((i, label))
        for slot, (i, label) in enumerate(kept[:max_keep]):
            indices[image, slot], labels[image, slot] = i, label
            kept_scores[image, slot], counts[image] = values[i, label], slot + 1
    return indices, labels, kept_scores, counts


def assert_outputs_equal(actual, expected):
    for actual_output, expected_output in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(actual_output, expected_output, strict=True)
