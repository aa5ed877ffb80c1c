"""Random poses, and OKS in plain NumPy and from pycocotools."""

from types import SimpleNamespace

import numpy as np

import ioukit as ik


def make_sigmas(keypoint_count):
    return np.linspace(0.03, 0.1, keypoint_count)


def make_random_poses(count, keypoint_count=17, seed=0):
    """Noisy copies of three skeletons, so that OKS spans its range. Some are unlabelled."""
    skeletons = np.random.default_rng(0).uniform(0, 100, (3, keypoint_count, 2))
    random = np.random.default_rng(seed + 1)
    noise = random.normal(size=(count, keypoint_count, 2)) * random.uniform(0, 8, (count, 1, 1))
    visibility = random.integers(0, 3, (count, keypoint_count, 1))
    visibility[:, 0] = 2
    keypoints = np.concatenate([skeletons[np.arange(count) % 3] + noise, visibility], -1)
    return ik.make_poses(keypoints, areas=random.uniform(2000, 6000, count))


def compute_oks(a, b, sigmas, use_mean_area=False):
    """The OKS of each pair, with broadcasting, for targets that have labelled keypoints."""
    area = (a[..., 4:5] + b[..., 4:5]) / 2 if use_mean_area else b[..., 4:5]
    distances = (a[..., 5::3] - b[..., 5::3]) ** 2 + (a[..., 6::3] - b[..., 6::3]) ** 2
    is_labelled = b[..., 7::3] > 0
    terms = np.exp(-distances / (8 * np.square(sigmas) * area))
    return (terms * is_labelled).sum(-1) / is_labelled.sum(-1)


def compute_pycocotools_matrix(pred, target, sigmas):
    from pycocotools.cocoeval import COCOeval

    truth = [
        {"keypoints": x[5:], "bbox": [*x[:2], *(x[2:4] - x[:2])], "area": x[4]} for x in target
    ]
    evaluator = SimpleNamespace(
        params=SimpleNamespace(maxDets=[len(pred)], kpt_oks_sigmas=np.array(sigmas)),
        _gts={(0, 0): truth},
        _dts={(0, 0): [{"keypoints": x[5:], "score": 1} for x in pred]},
    )
    return COCOeval.computeOks(evaluator, 0, 0)
