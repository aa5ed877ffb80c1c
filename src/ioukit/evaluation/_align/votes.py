"""Geometric evidence for how two inputs correspond, regardless of their classes."""

from collections.abc import Sequence

import numpy as np

from ioukit._backends.host import argsort_descending
from ioukit._utils.switch import choose_size
from ioukit._utils.typing import Array
from ioukit.evaluation._data.annotations import Instances
from ioukit.evaluation._match.candidates import PairSearch
from ioukit.measures import iou

_MIN_VOTE_COUNT = 3
_SUFFICIENT_VOTE_COUNT = 100
"""A sample of the images decides if it gives this many votes. Otherwise all images vote."""
_SAMPLE_IMAGE_COUNT = 128


def collect_votes(
    objects: Instances, detections: Instances, image_mappings: Sequence[Array | None]
) -> list[tuple[Array, Array]]:
    """Pair each object with its highest-scoring detection at IoU >= 0.5.

    Returns:
        For each mapping from the detections' images to the objects', the rows of those pairs.
    """
    images = np.flatnonzero(np.bincount(detections.image_indices))
    if (step := len(images) // choose_size(_SAMPLE_IMAGE_COUNT, small=2)) > 1:
        is_sampled = np.isin(np.arange(images[-1] + 1), images[::step])
        rows = np.flatnonzero(is_sampled.take(detections.image_indices))
        votes = [_find_votes(objects, detections, rows, x) for x in image_mappings]
        if any(len(object_rows) >= _SUFFICIENT_VOTE_COUNT for object_rows, _ in votes):
            return votes
    return [_find_votes(objects, detections, np.arange(len(detections)), x) for x in image_mappings]


def _find_votes(
    objects: Instances, detections: Instances, rows: Array, image_mapping: Array | None
) -> tuple[Array, Array]:
    assert detections.scores is not None
    rows = rows[argsort_descending(detections.scores[rows])]
    images = detections.image_indices[rows]
    images = images if image_mapping is None else image_mapping[images]
    object_rows = np.flatnonzero(np.isin(objects.image_indices, images))
    # Boxes replace masks, whose sizes may differ under a wrong mapping of images.
    shapes = (
        objects.shapes.drop_masks().take(object_rows),
        detections.shapes.drop_masks().take(rows),
    )
    search, best_ranks = PairSearch(*shapes, iou), np.full(len(object_rows), len(rows))
    for ranks, indices, _ in search.find_in_images(0.5, objects.image_indices[object_rows], images):
        np.minimum.at(best_ranks, indices, ranks)
    has_vote = best_ranks < len(rows)
    return object_rows[has_vote], rows[best_ranks[has_vote]]


def is_decisive(alternative_count: int, current_count: int) -> bool:
    return alternative_count >= max(_MIN_VOTE_COUNT, 2 * current_count)
