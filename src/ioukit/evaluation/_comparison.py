"""`ik.compare_results`."""

from functools import partial
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from ioukit._backends.host import collect_parallel
from ioukit._utils.typing import Array
from ioukit._utils.validation import validate_integer
from ioukit.evaluation._data.annotations import Id, format_sample
from ioukit.evaluation._diagnose.bootstrap import build_rankings, compute_weighted_map
from ioukit.evaluation._diagnose.outcomes import Outcomes
from ioukit.evaluation._result import Evaluation
from ioukit.evaluation._score.settings import check_same_settings

_MAX_RESAMPLE_COUNT = 1_000_000
# Resamples in one native call. It bounds memory and the latency of Ctrl-C.
_BATCH_SIZE = 64


class Comparison(NamedTuple):
    """The result of `ik.compare_results`. AP ranges from 0 to 1."""

    difference: float
    """The candidate's AP minus the baseline's."""
    interval: tuple[float, float]
    """The 95% confidence interval of `difference`."""
    baseline_ap: float
    candidate_ap: float

    def __str__(self) -> str:
        low, high = self.interval
        return (
            f"AP {self.candidate_ap:.4f} against the baseline's {self.baseline_ap:.4f}: "
            f"{self.difference:+.4f}, 95% interval {low:+.4f} to {high:+.4f}"
        )


# Pickles refer to the public module.
Comparison.__module__ = "ioukit.evaluation"


def compare_results(
    baseline: Evaluation, candidate: Evaluation, *, resample_count: int = 1000, seed: int = 0
) -> Comparison:
    """Compute the difference in mAP, with a paired bootstrap confidence interval over images.

    The interval covers the choice of test images, not the randomness of training.

    Args:
        baseline: A result of `ik.evaluate` or `AveragePrecision.compute`.
        candidate: Another, with the same images, ground truth and settings.
        resample_count: How many times to draw the images with replacement.
        seed: Seeds the draws.

    Returns:
        The `difference`, candidate minus baseline, and its 95% percentile `interval`.

    >>> truth = [{"boxes": [[0, 0, 10, 10]], "labels": [0]}] * 20
    >>> loose, tight = ({"boxes": [[0, 0, 10, y]], "labels": [0], "scores": [1]} for y in (6, 10))
    >>> baseline = ik.evaluate(truth, [loose] * 20)
    >>> candidate = ik.evaluate(truth, [tight] * 10 + [loose] * 10)
    >>> comparison = ik.compare_results(baseline, candidate)
    >>> round(comparison.difference, 2), comparison.interval[0] > 0
    (0.35, True)
    """
    for name, result in ("baseline", baseline), ("candidate", candidate):
        if not isinstance(result, Evaluation):
            raise TypeError(f"{name} must be a result of ik.evaluate; got {type(result).__name__}")
        result._check_scores("compare_results")
        if result.protocol == "kitti":
            raise ValueError(
                "compare_results does not support protocol='kitti', whose AP the bootstrap does "
                "not reproduce. Evaluate both with protocol='coco' and recall_points=40"
            )
    resample_count = validate_integer(
        resample_count, "resample_count", minimum=2, maximum=_MAX_RESAMPLE_COUNT
    )
    generator = np.random.default_rng(validate_integer(seed, "seed", minimum=0))
    expected, actual = (x._settings.describe() for x in (baseline, candidate))
    check_same_settings(expected, actual, "baseline and candidate")
    images, candidate_indices = _pair_images(baseline, candidate)
    image_count = len(images)
    inputs = (baseline, np.arange(baseline.images)), (candidate, candidate_indices)
    _check_ground_truth(images, *inputs)
    baseline_ap, candidate_ap = baseline.summary["AP"], candidate.summary["AP"]
    if baseline_ap is None or candidate_ap is None:
        raise ValueError("baseline and candidate have no ground truth, so AP is undefined")
    if image_count < 2:  # all resamples would be equal, so the interval would have no width
        raise ValueError(
            "baseline and candidate must have at least 2 images, since the interval resamples "
            f"images; got {image_count}"
        )

    rankings = [build_rankings(x._scores, indices) for x, indices in inputs]
    recall_points = baseline._settings.recall_points
    differences = np.empty(resample_count)
    completed = 0
    while completed < resample_count:
        weights = _draw_weights(generator, image_count)
        tasks = [partial(compute_weighted_map, x, weights, recall_points) for x in rankings]
        before, after = collect_parallel(tasks)
        # A resample without objects has no AP, and is drawn again.
        batch = (after - before)[~np.isnan(before)][: resample_count - completed]
        differences[completed : completed + len(batch)] = batch
        completed += len(batch)
    tail = _compute_tail_probability(image_count)
    low, high = np.quantile(differences, [tail, 1 - tail]).tolist()
    return Comparison(candidate_ap - baseline_ap, (low, high), baseline_ap, candidate_ap)


def _compute_tail_probability(image_count: int) -> float:
    """Return 2.5%, lowered to offset the bootstrap's narrowness on small samples.

    Resampling n items scales variance by (n - 1) / n, and ignores the error in that variance.
    So take the normal tail at Student's t quantile times sqrt(n / (n - 1)).
    """
    degrees = image_count - 1
    z = NormalDist().inv_cdf(0.975)
    t = z + (z**3 + z) / (4 * degrees)  # to first order in 1 / degrees
    return NormalDist().cdf(-t * (image_count / degrees) ** 0.5)


def _draw_weights(generator: np.random.Generator, image_count: int) -> Array:
    """Return how often each resample draws each image, as (images, resamples)."""
    draws = generator.integers(image_count, size=(_BATCH_SIZE, image_count))
    counts = np.bincount(
        (draws * _BATCH_SIZE + np.arange(_BATCH_SIZE)[:, None]).ravel(), minlength=draws.size
    )
    return counts.reshape(image_count, _BATCH_SIZE).astype(np.int32)


def _pair_images(baseline: Evaluation, candidate: Evaluation) -> tuple[list[Id], Array]:
    """Return the images of both, the baseline's first, and the index of each of the candidate's.

    An image without a label file is in a result only if it has detections, so the other result
    may lack it.
    """
    expected, actual = baseline._dataset.images, candidate._dataset.images
    if expected == actual:
        return expected, np.arange(len(expected))
    images = list(dict.fromkeys([*expected, *actual]))
    for result, other_images in (baseline, actual), (candidate, expected):
        has_repeats = len(set(other_images)) != len(other_images)
        unpaired_count = len(images) - len(other_images)
        if has_repeats or unpaired_count > result.counts.get("images_without_labels", 0):
            unpaired = sorted(set(expected) ^ set(actual), key=str)
            raise ValueError(
                f"baseline and candidate must have the same images; got {len(expected)} and "
                f"{len(actual)}. In only one of them: {format_sample(unpaired)}"
            )
    indices = {image: index for index, image in enumerate(images)}
    return images, np.array([indices[image] for image in actual], np.int64)


def _check_ground_truth(images: list[Id], *inputs: tuple[Evaluation, Array]) -> None:
    """Compare each image's objects, allowing for the rounding of other file formats."""
    names = [list(result.curves) for result, _ in inputs]
    if unpaired := sorted(set(names[0]) ^ set(names[1]), key=str):
        raise ValueError(
            "baseline and candidate must have the same ground truth. Classes with objects in only "
            f"one of them: {format_sample(unpaired)}"
        )
    class_numbers = {name: number for number, name in enumerate(names[0])}
    checksums = []
    for result, image_indices in inputs:
        outcomes, dataset = Outcomes(result._scores, 0), result._dataset
        rows = np.flatnonzero(outcomes.is_counted)
        numbers = np.array([class_numbers.get(name, -1) for name in dataset.classes], np.int64)
        bounds = outcomes.search.geometry.objects.bounds[rows, :4]
        columns = np.ones(len(rows)), numbers[dataset.ground_truth.class_indices[rows]]
        if result.iou_type == "keypoints":
            poses = dataset.ground_truth.shapes.values[rows]
            means = [np.where(poses[:, 7::3] > 0, poses[:, i::3], 0).mean(axis=1) for i in (5, 6)]
            bounds = np.column_stack([bounds, *means])
        table = np.column_stack([*columns, np.where(np.isfinite(bounds), abs(bounds), 0)])
        sums = np.zeros((len(images), table.shape[1]))
        np.add.at(sums, image_indices[dataset.ground_truth.image_indices[rows]], table)
        checksums.append(sums)
    expected, actual = checksums
    tolerances = 1e-3 * expected[:, 2:].max(axis=1, keepdims=True) * (np.arange(sums.shape[1]) > 1)
    if len(differing := np.flatnonzero((abs(expected - actual) > tolerances).any(axis=1))):
        raise ValueError(
            "baseline and candidate must have the same ground truth; it differs in the images "
            f"{format_sample([images[index] for index in differing[:4]])}"
        )
