"""The two passes of KITTI's kit, in which objects choose detections in file order."""

from typing import NamedTuple

import numpy as np

from ioukit._backends.host import jit
from ioukit._utils.typing import Array

RECALL_STEP_COUNT = 40


class Pairs(NamedTuple):
    """One class's pairs above an overlap threshold, as rows of the data set."""

    detections: Array
    objects: Array
    overlaps: Array

    def take(self, indices: Array) -> "Pairs":
        return Pairs(*(column[indices] for column in self))

    def sort_descending(self, keys: Array) -> "Pairs":
        """Order each object's pairs by preference. The first detection wins a tie."""
        return self.take(np.lexsort((self.detections, -keys, self.objects)))


def find_score_thresholds(
    pairs: Pairs, scores: Array, is_candidate: Array, is_counted: Array
) -> Array:
    """The first pass, on pairs sorted by score: return the scores nearest to each recall step."""
    no_weights = np.empty((len(pairs.objects), 0))
    _, is_taken = _assign_pairs(*pairs[:2], scores, np.array([-np.inf]), no_weights)
    is_true = is_taken & is_counted[pairs.objects] & is_candidate[pairs.detections]
    true_scores = -np.sort(-scores[pairs.detections[is_true]])
    return np.asarray(_sample_scores(true_scores, int(is_counted.sum())))


def compute_curves(
    pairs: Pairs,
    scores: Array,
    min_scores: Array,
    is_counted: Array,
    is_false_if_unmatched: Array,
    similarities: Array,
) -> tuple[Array, Pairs]:
    """The second pass, on the candidates' pairs sorted by overlap.

    The kit's objects take a neutral detection only if no candidate is left, which changes
    neither the true nor the false positives. So `pairs` omits neutral detections.

    Returns:
        Interpolated precision and orientation similarity as (2, 41), and the matches of all scores.
    """
    is_true = is_counted[pairs.objects]
    weights = np.c_[is_true, is_true * similarities, is_false_if_unmatched[pairs.detections]]
    sums, is_taken = _assign_pairs(*pairs[:2], scores, np.append(min_scores, -np.inf), weights)
    true_counts, similarity_sums, matched_counts = sums[:-1].T
    false_counts = np.sort(-scores[is_false_if_unmatched]).searchsorted(-min_scores, "right")
    totals = np.maximum(true_counts + false_counts - matched_counts, 1)
    curves = np.zeros((2, RECALL_STEP_COUNT + 1))
    curves[:, : len(min_scores)] = true_counts / totals, similarity_sums / totals
    return np.maximum.accumulate(curves[:, ::-1], axis=1)[:, ::-1], pairs.take(is_taken)


@jit
def _assign_pairs(
    detections: Array, objects: Array, scores: Array, min_scores: Array, weights: Array
) -> tuple[Array, Array]:
    """For each of `min_scores`, each object takes its first pair with an unused detection.

    Returns:
        The sum of the taken pairs' `weights` for each, and which pairs the last one took.
    """
    sums = np.zeros((len(min_scores), weights.shape[1]))
    is_taken, last_use = np.zeros(len(objects), np.bool_), np.zeros(len(scores), np.int64)
    for k in range(len(min_scores)):
        matched_object = -1
        for pair in range(len(objects)):
            i, j = detections[pair], objects[pair]
            is_taken[pair] = j != matched_object and last_use[i] <= k and scores[i] >= min_scores[k]
            if is_taken[pair]:
                matched_object, last_use[i] = j, k + 1
                for column in range(weights.shape[1]):
                    sums[k, column] += weights[pair, column]
    return sums, is_taken


@jit
def _sample_scores(scores: Array, object_count: int) -> Array:
    """Keep each descending score unless the next one's recall is nearer to the current step."""
    samples, count = np.empty(len(scores)), 0
    step = 0.0  # accumulated as in the kit, since its rounding decides ties
    for i in range(len(scores)):
        recall, next_recall = (i + 1) / object_count, (i + 2) / object_count
        if i == len(scores) - 1 or next_recall - step >= step - recall:
            samples[count] = scores[i]
            count += 1
            step += 1 / RECALL_STEP_COUNT
    return samples[:count]
