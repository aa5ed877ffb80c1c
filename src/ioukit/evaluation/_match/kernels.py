"""The compiled loops that rank the detections of a batch of classes and match them greedily."""

from typing import NamedTuple

import numpy as np

from ioukit._backends.host import jit
from ioukit._utils.typing import Array


class MatchRules(NamedTuple):
    """For C classes, A area ranges, T thresholds, M objects and D detections.

    Objects and detections are sorted by class, and each class's detections by descending score.
    """

    thresholds: Array
    """(C, T)"""
    prefers_unmatched: bool
    is_crowd: Array
    """(M,)"""
    is_ignored: Array
    """(A, M)"""
    is_false_if_unmatched: Array
    """(A, D): the detection is a false positive unless it has a match."""
    false_counts: Array
    """(A, D + 1): the cumulative sum of `is_false_if_unmatched`, from 0."""
    ranks: Array
    """(D,): the detection's rank by score within its image."""
    classes: Array
    """(D,)"""
    precision_starts: Array
    """(C + 1,): each class's offset along the last axis of `MatchState.precision`."""


class MatchState(NamedTuple):
    """What `match_pairs` carries from one batch of pairs to the next."""

    is_matched: Array
    """(M, A, T)"""
    true_counts: Array
    """(C, A, T): the true positives."""
    matched_counts: Array
    """(C, A, T): those of `false_counts` that have a match, or that are of an earlier class."""
    precision: Array
    """(A, T, k): the precision at each true positive, class after class."""
    true_counts_by_rank: Array
    """(C, rank, T): the true positives in the first area range, for the lowest ranks."""


@jit
def group_rows(keys: Array, rows: Array, key_count: int) -> tuple[Array, Array]:
    """Counting sort. Return the rows in stable order of their keys, and each key's offset."""
    starts = np.zeros(key_count + 2, np.int64)
    for row in rows:
        starts[keys[row] + 2] += 1
    for key in range(key_count):
        starts[key + 2] += starts[key + 1]
    ordered = np.empty(len(rows), np.int32)
    for row in rows:
        ordered[starts[keys[row] + 1]] = row
        starts[keys[row] + 1] += 1
    return ordered, starts[:-1]


@jit
def rank_in_images(
    images: Array, order: Array, object_images: Array, limit: int
) -> tuple[Array, Array, Array]:
    """Keep the first `limit` detections of each image and class, in `order`.

    `images` and `object_images` are ascending keys of both. Returns the kept indices, their
    ranks, and the range of objects in each one's image.
    """
    groups = np.empty(len(images), np.int32)
    group_ranges = np.empty((len(images), 2), np.int32)
    start = stop = 0
    for i in range(len(images)):
        if i and images[i] == images[i - 1]:
            groups[i] = groups[i - 1]
            continue
        start = stop
        while start < len(object_images) and object_images[start] < images[i]:
            start += 1
        stop = start
        while stop < len(object_images) and object_images[stop] == images[i]:
            stop += 1
        groups[i], group_ranges[i, 0], group_ranges[i, 1] = i, start, stop
    group_counts = np.zeros(len(images), np.int32)
    kept, ranks = np.empty(len(images), np.int32), np.empty(len(images), np.int32)
    ranges = np.empty((len(images), 2), np.int32)
    count = 0
    for i in order:
        group = groups[i]
        if group_counts[group] < limit:
            kept[count], ranks[count] = i, group_counts[group]
            ranges[count, 0], ranges[count, 1] = group_ranges[group, 0], group_ranges[group, 1]
            group_counts[group] += 1
            count += 1
    return kept[:count], ranks[:count], ranges[:count]


@jit
def match_pairs(
    detections: Array, objects: Array, overlaps: Array, rules: MatchRules, state: MatchState
) -> tuple[Array, Array]:
    """Match a batch of candidate pairs, which are sorted by detection.

    Returns:
        The distinct detections, and as (detections, T) each one's object in the first area range,
        or -1.
    """
    prefers_unmatched, is_crowd, is_ignored, is_false_if_unmatched, false_counts = rules[1:6]
    thresholds, classes, precision_starts = rules.thresholds, rules.classes, rules.precision_starts
    ranks = rules.ranks
    is_matched, true_counts, matched_counts, precision, true_counts_by_rank = state
    distinct_count = 0
    for pair in range(len(detections)):
        distinct_count += pair == 0 or detections[pair] != detections[pair - 1]
    matched_objects = np.empty((distinct_count, thresholds.shape[1]), np.int32)
    distinct, stop = np.empty(distinct_count, np.int32), 0
    for n in range(distinct_count):
        start, i, max_overlap = stop, detections[stop], -np.inf
        distinct[n], c = i, classes[i]
        while stop < len(detections) and detections[stop] == i:
            max_overlap = max(max_overlap, overlaps[stop])
            stop += 1
        for t in range(thresholds.shape[1]):
            threshold, matched_objects[n, t] = thresholds[c, t], -1
            if max_overlap < threshold:
                continue
            for a in range(len(is_ignored)):
                best = fallback = -1
                best_overlap = fallback_overlap = threshold
                for pair in range(start, stop):
                    j, overlap = objects[pair], overlaps[pair]
                    if is_crowd[j] or (is_ignored[a, j] and prefers_unmatched):
                        if overlap >= fallback_overlap and not is_matched[j, a, t]:
                            fallback, fallback_overlap = j, overlap
                    elif prefers_unmatched:  # ties go to the last object, as in pycocotools
                        if overlap >= best_overlap and not is_matched[j, a, t]:
                            best, best_overlap = j, overlap
                    elif overlap > best_overlap or (overlap == threshold and best < 0):
                        best, best_overlap = j, overlap  # and to the first in the VOC kit
                j = fallback if best < 0 or is_matched[best, a, t] else best
                if j < 0:
                    continue
                if a == 0:
                    matched_objects[n, t] = j
                    if ranks[i] < true_counts_by_rank.shape[1]:
                        true_counts_by_rank[c, ranks[i], t] += not is_ignored[a, j]
                is_reusable = is_crowd[j] or (is_ignored[a, j] and not prefers_unmatched)
                is_matched[j, a, t] = not is_reusable
                matched_counts[c, a, t] += is_false_if_unmatched[a, i]
                if not is_ignored[a, j]:
                    true_counts[c, a, t] += 1
                    true_count = true_counts[c, a, t]
                    false_count = false_counts[a, i + 1] - matched_counts[c, a, t]
                    k = precision_starts[c] + true_count - 1
                    precision[a, t, k] = true_count / (true_count + false_count)
    return distinct, matched_objects


@jit
def interpolate_precision(
    precision: Array, starts: Array, true_counts: Array, object_counts: Array, recalls: Array
) -> tuple[Array, Array]:
    """Raise each precision in place to the maximum at higher recalls, and integrate it.

    `precision`, its `starts` and `true_counts` are as in matching, and `object_counts` is (C, A).

    Returns:
        AP as (C, A, T), from the samples at `recalls`, or from all points if there are none; and
        the first area range's samples as (C, T, recalls). Both are NaN without objects.
    """
    class_count, range_count, threshold_count = true_counts.shape
    ap = np.empty(true_counts.shape)
    samples = np.empty((class_count, threshold_count, len(recalls)))
    for c, a, t in np.ndindex(class_count, range_count, threshold_count):
        curve, object_count = precision[a, t, starts[c] :], object_counts[c, a]
        true_count, total = true_counts[c, a, t], 0.0
        for k in range(true_count - 1, 0, -1):
            curve[k - 1] = max(curve[k - 1], curve[k])
        k = 0
        for r in range(len(recalls)):
            while k < true_count and (k + 1) / object_count < recalls[r]:
                k += 1
            sample = curve[k] if k < true_count else 0.0
            total += sample
            if a == 0:
                samples[c, t, r] = sample if object_count else np.nan
        for k in range(0 if len(recalls) else true_count):
            total += curve[k]
        ap[c, a, t] = total / (len(recalls) or object_count) if object_count else np.nan
    return ap, samples
