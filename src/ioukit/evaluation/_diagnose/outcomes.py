"""What became of each detection and object at one threshold."""

from functools import cached_property

import numpy as np

from ioukit._utils.typing import Array
from ioukit.evaluation._match.candidates import Batches, PairSearch
from ioukit.evaluation._score import Scores

OUTCOME_NAMES = ("capped", "false", "ignored", "true", "missed", "skipped")
CAPPED, FALSE, IGNORED, TRUE, MISSED, SKIPPED = range(len(OUTCOME_NAMES))


class Outcomes:
    """The matches at one threshold, for D detections and M objects.

    Attributes:
        codes: (D,): each detection's index into `OUTCOME_NAMES`.
        object_rows: (D,): its object, or -1.
        is_counted: (M,): the object is not ignored, as a crowd is.
        is_missed: (M,): it is counted, and has no match.
        thresholds: The threshold of each class.
    """

    def __init__(self, scores: Scores, threshold_index: int) -> None:
        self.scores = scores
        self.dataset = dataset = scores.dataset
        self.thresholds = scores.settings.build_threshold_table(dataset)[:, threshold_index]
        class_indices = dataset.detections.class_indices
        self.codes = np.full(len(class_indices), CAPPED, np.int8)
        for score in scores.by_class:
            self.codes[score.detection_rows] = FALSE
        if (flags := dataset.detections.is_ignored_if_unmatched) is not None:
            self.codes[flags] = IGNORED
        self.codes[class_indices == len(dataset.classes)] = SKIPPED
        self.object_rows = np.full(len(class_indices), -1)
        self.is_counted = np.zeros(len(dataset.ground_truth), bool)
        for score in scores.by_class:
            rows, indices = score.get_matches(threshold_index)
            self.codes[rows] = np.where(score.is_counted[indices], TRUE, IGNORED)
            self.object_rows[rows] = score.object_rows[indices]
            self.is_counted[score.object_rows] = score.is_counted
        self.is_missed = self.is_counted.copy()
        self.is_missed[self.object_rows[self.codes == TRUE]] = False

    @cached_property
    def search(self) -> PairSearch:
        return self.scores.settings.build_search(self.dataset)

    def find_pairs(self, detection_rows: Array, object_rows: Array, min_overlap: float) -> Batches:
        """Yield the rows of the pairs in one image, of any classes, that reach `min_overlap`.

        One detection's pairs are in one batch, by class and then with ignored objects last.
        """
        objects, detections = self.dataset.ground_truth, self.dataset.detections
        keys = ~self.is_counted[object_rows], objects.class_indices[object_rows]
        rows = detection_rows, object_rows[np.lexsort(keys)]
        images = objects.image_indices, detections.image_indices
        return self.search.find_in_images(min_overlap, *images, rows)

    def select_confident(self, code: int, min_score: float) -> Array:
        """Return the rows of the detections with one outcome and a score of `min_score` or more."""
        return np.flatnonzero((self.codes == code) & (self.dataset.scores >= min_score))

    def split_outcomes(self, min_score: float) -> tuple[Array, Array, Array]:
        """Return the rows of the true and false detections, and of the objects that they miss."""
        true_rows, is_undetected = self.select_confident(TRUE, min_score), self.is_counted.copy()
        is_undetected[self.object_rows[true_rows]] = False
        return true_rows, self.select_confident(FALSE, min_score), np.flatnonzero(is_undetected)
