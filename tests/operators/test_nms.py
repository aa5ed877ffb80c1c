"""Suppression, against torchvision and against loops over the whole matrix."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from torchvision import ops

import ioukit as ik
import ioukit.nn
from ioukit._utils import switch
from tests.support.backends import TorchBackend
from tests.support.scenes import make_degenerate_scenes, make_scene, make_scores
from tests.support.searches import closeness, on_search_backends
from tests.support.shape_oracle import RAD, SHAPE_FORMATS

DATA = Path(__file__).parents[3] / "shared" / "data"


def run_nms(backend, function, boxes, score, *arguments, dtype="float64", groups=None, **options):
    groups = None if groups is None else backend.make_array(groups, "int64")
    boxes, score = backend.make_array(boxes, dtype), backend.make_array(score, dtype)
    # CPU tensors cover the call plans, so NumPy covers the general path.
    is_array = isinstance(boxes, np.ndarray)
    small_blocks = is_array or switch.SWITCH.cpu_tensors == "chunks"
    with switch.force_path(call_plans=not is_array, small_blocks=small_blocks):
        actual = function(boxes, score, *arguments, groups=groups, **options)
    return (
        [backend.to_numpy(x) for x in actual]
        if isinstance(actual, tuple)
        else backend.to_numpy(actual)
    )


def compute_overlaps(boxes, measure=ik.iou, fmt="xyxy", groups=None, between_groups=-np.inf):
    matrix = measure.pairwise(boxes, boxes, fmt=fmt)
    return matrix if groups is None else np.where(groups[:, None] == groups, matrix, between_groups)


def run_reference_nms(matrix, score, threshold):
    kept = []
    for i in np.argsort(-score, kind="stable"):
        if not np.isnan(matrix[i, i] + score[i]) and not (matrix[kept, i] > threshold).any():
            kept.append(i)
    return kept


@pytest.mark.parametrize("count", [1, 17, 300, 5000])
@pytest.mark.parametrize("threshold", [0, 0.3, 0.7])
def test_matches_torchvision(count, threshold):
    boxes = torch.tensor(make_scene(count, count), dtype=torch.float32)
    score, groups = (
        torch.randperm(count, generator=torch.manual_seed(0)) / count,
        torch.arange(count) % 5,
    )
    assert torch.equal(ik.nms(boxes, score, threshold), ops.nms(boxes, score, threshold))
    expected = ops.boxes._batched_nms_vanilla(boxes, score, groups, threshold)
    assert torch.equal(ik.nms(boxes, score, threshold, groups=groups), expected)


@pytest.mark.skipif(not DATA.exists(), reason="needs the annotation data")
@pytest.mark.parametrize(
    "path",
    [
        "coco100/instances_val2014_fakebbox100_results.json",
        "voc100/detections/results_for_instances_default.json",
    ],
)
def test_real_detections(path):
    rows = json.loads((DATA / path).read_text())
    boxes, score = (torch.tensor([row[key] for row in rows]).double() for key in ("bbox", "score"))
    for threshold in 0.13, 0.47:
        expected = ops.nms(ops.box_convert(boxes, "xywh", "xyxy"), score, threshold)
        assert torch.equal(ik.nms(boxes, score, threshold, fmt="xywh"), expected)


@on_search_backends
@pytest.mark.parametrize("fmt", ["cxcywh", *SHAPE_FORMATS])
def test_every_shape(backend, fmt):
    boxes, score, groups = (
        make_scene(100, 0, fmt, 60),
        make_scores(100, 1),
        np.arange(100) % 2 * 10**15 - 7,
    )
    actual = run_nms(backend, ik.nms, boxes, score, 0.3, fmt=fmt, groups=groups)
    assert actual.dtype == np.int64
    assert_array_equal(
        actual, run_reference_nms(compute_overlaps(boxes, ik.iou, fmt, groups), score, 0.3)
    )
    assert 10 < len(actual) < 95


@pytest.mark.parametrize("fmt", ["xyxy", RAD, "xyzxyz", "polygon"])
@pytest.mark.parametrize(
    ("measure", "threshold"),
    [(ik.iou, 0.2), (ik.ios, 0.8), (ik.iof, 0.5), (ik.giou, -0.4), (closeness, 0.3)],
    ids=str,
)
def test_rtree_matches_the_matrix(measure, threshold, fmt):
    boxes, score = make_scene(900, 2, fmt), make_scores(900, 3)
    expected = run_reference_nms(compute_overlaps(boxes, measure, fmt), score, threshold)
    assert_array_equal(ik.nms(boxes, score, threshold, measure=measure, fmt=fmt), expected)


@pytest.mark.parametrize(
    "measure",
    [
        ik.diou.using(beta=0.6),
        ik.wiou,
        ik.nwd,
        ik.inner(ik.iou, ratio=1.5),
        ik.alpha(ik.iou, power=0.3),
    ],
    ids=str,
)
def test_measures_with_other_search_bounds_than_iou(measure):
    boxes, score = make_scene(900, 2), make_scores(900, 3)
    assert_array_equal(
        ik.nms(boxes, score, 0.4, measure=measure),
        run_reference_nms(compute_overlaps(boxes, measure), score, 0.4),
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", make_degenerate_scenes(9, 0))
def test_degenerate_scenes(name, dtype):
    boxes, score = make_degenerate_scenes(800, 4)[name].astype(dtype), make_scores(800, 5)
    score[::50] = np.nan
    for threshold in -1, 0, 0.25, 0.5, 1:
        assert_array_equal(
            ik.nms(boxes, score, threshold),
            run_reference_nms(compute_overlaps(boxes), score, threshold),
        )


@given(
    st.lists(st.tuples(*[st.integers(-3, 6)] * 4, st.floats(allow_nan=False)), max_size=40),
    st.sampled_from([-0.5, 0, 0.2, 1 / 3, 0.5]),
    st.sampled_from([ik.iou, ik.giou, ik.ios]),
)
def test_any_small_scene(rows, threshold, measure):
    rows = np.reshape(rows, (-1, 5))
    boxes, score = rows[:, :4], rows[:, 4]
    expected = run_reference_nms(compute_overlaps(boxes, measure), score, threshold)
    assert_array_equal(ik.nms(boxes, score, threshold, measure=measure), expected)
    for spatial_index in True, False:
        with switch.force_path(spatial_index=spatial_index, small_blocks=True, call_plans=False):
            assert_array_equal(ik.nms(boxes, score, threshold, measure=measure), expected)


SQUARE = [[0, 0, 10, 10]]
# From reports against torchvision (2157, 7165, 1556, 3371, 7659), MMCV (1239) and others.
REPORTED = {
    "tied scores": (
        "float32",
        [
            [0.3764, 0.0905, 0.6533, 0.4487],
            [0.3744, 0.0899, 0.6535, 0.4513],
            [0.3753, 0.0916, 0.6532, 0.4512],
        ],
        [1, 1, 1],
        0.2,
        None,
        [0],
    ),
    "a fifth rounds up": ("float32", [[1, 1, 2, 3], [0, 0, 2, 2]], [3, 2], 0.2, None, [0, 1]),
    "exactly half": (
        "float32",
        [[0, 0, 4, 4], [0, 0, 4, 2], [0, 0, 4, 3]],
        [3, 2, 1],
        0.5,
        None,
        [0, 1],
    ),
    "threshold 0": (
        "float32",
        [[0, 0, 2, 2], [2, 0, 4, 2], [10, 10, 12, 12], [1, 1, 3, 3]],
        [4, 3, 2, 1],
        0,
        None,
        [0, 1, 2],
    ),
    "areas overflow": (
        "float16",
        [[280, 180, 1200, 840], [284, 184, 1196, 848], [276, 176, 1204, 836]],
        [1, 3, 2],
        0.2,
        None,
        [1],
    ),
    "offsets overflow": (
        "float16",
        [[3400, 3400, 3500, 3500], [3404, 3402, 3500, 3498], [3400, 3400, 3500, 3500]],
        [3, 2, 1],
        0.5,
        [18, 18, 0],
        [0, 2],
    ),
    "bfloat16": (
        "bfloat16",
        [[16, 16, 128, 128], [20, 16, 132, 128], [160, 160, 224, 224]],
        [2, 3, 1],
        0.5,
        None,
        [1, 2],
    ),
    "negative coordinates": (
        "float32",
        [[0, 0, 10, 10], [-11, -11, -1, -1]],
        [2, 1],
        0.5,
        [0, 1],
        [0, 1],
    ),
    "offsets too small": (
        "float32",
        [[7780, 7780, 7880, 7880], [4196, 4196, 4296, 4296], [100, 100, 200, 200]],
        [3, 2, 1],
        0.5,
        [0, 0, 1],
        [0, 1, 2],
    ),
    "no boxes": ("float32", [], [], 0.5, [], []),
    "integers": ("int16", [[0, 0, 300, 300], [0, 0, 300, 290]], [1, 2], 0.5, None, [1]),
    "NaN": ("float32", [[0, 0, np.nan, 1], *SQUARE, *SQUARE], [3, np.nan, 1], 0.5, None, [2]),
}


@on_search_backends
@pytest.mark.parametrize("name", REPORTED)
def test_reported_cases(backend, name):
    dtype, boxes, score, threshold, groups, expected = REPORTED[name]
    if dtype == "bfloat16" and not isinstance(backend, TorchBackend):
        pytest.skip("NumPy has no such type")
    assert (
        run_nms(backend, ik.nms, boxes, score, threshold, dtype=dtype, groups=groups).tolist()
        == expected
    )


@on_search_backends
def test_min_score_and_max_keep(backend):
    boxes, score = make_scene(100, 0), make_scores(100, 1)
    expected = [
        i for i in run_reference_nms(compute_overlaps(boxes), score, 0.5) if score[i] >= 0.35
    ]
    assert_array_equal(
        run_nms(backend, ik.nms, boxes, score, dtype="float32", min_score=0.35), expected
    )
    for max_keep in 0, 5:
        assert_array_equal(
            run_nms(backend, ik.nms, boxes, score, max_keep=max_keep), expected[:max_keep]
        )


@pytest.mark.parametrize("field", [20, 3000])
def test_max_keep_among_many(field):
    boxes, score = make_scene(6000, 0, extent=field), make_scores(6000, 1)
    for max_keep in 1, 100, 700:
        assert_array_equal(
            ik.nms(boxes, score, 0.1, max_keep=max_keep), ik.nms(boxes, score, 0.1)[:max_keep]
        )


def test_infinite_scores_and_large_integers():
    for decay in DECAYS:
        kept, decayed = ik.soft_nms(SQUARE * 2, [np.inf] * 2, decay=decay, min_score=None)
        assert kept.tolist() == [0, 1]
        assert not np.isnan(decayed).any()
    boxes = torch.tensor([[0, 0, 2**25 + 1, 1]])
    assert torch.equal(ik.cluster_nms(boxes, torch.ones(1))[2], boxes)


def test_float64_scores_that_differ_in_their_last_bit():
    assert ik.nms(SQUARE * 3, [1, 1 + 2**-52, 1]).tolist() == [1]


def run_reference_soft_nms(matrix, score, factor, min_score):
    score, remaining, kept = score.copy(), list(range(len(score))), []
    while remaining := [i for i in remaining if score[i] >= min_score]:
        kept.append(remaining.pop(np.argmax(score[remaining])))
        score[remaining] *= factor(matrix[kept[-1], remaining])
    return kept, score[kept]


def run_reference_matrix_nms(matrix, score, factor, min_score):
    order = np.argsort(-score, kind="stable")
    x, decayed = np.triu(matrix[np.ix_(order, order)], 1), np.empty_like(score)
    with np.errstate(all="ignore"):
        decayed[order] = score[order] * np.nanmin(factor(x) / factor(x.max(0))[:, None], 0)
    kept = [i for i in np.argsort(-decayed, kind="stable") if decayed[i] >= min_score]
    return kept, decayed[kept]


DECAYS = {
    "gaussian": (run_reference_soft_nms, lambda m: np.exp(-m * m / 0.5)),
    "linear": (run_reference_soft_nms, lambda m: np.where(m > 0.3, 1 - m, 1)),
    "matrix": (run_reference_matrix_nms, lambda m: np.exp(-2 * m * m)),
    "matrix_linear": (run_reference_matrix_nms, lambda m: 1 - m),
}


def check_soft_nms(backend, decay, count, measure, fmt, groups):
    boxes, score = make_scene(count, 6, fmt, count / 2), make_scores(count, 7)
    boxes[1:3] = boxes[0]
    oracle, factor = DECAYS[decay]
    kept, decayed = oracle(
        compute_overlaps(boxes, measure, fmt, groups).clip(0), score, factor, 0.05
    )
    options = {"decay": decay, "measure": measure, "fmt": fmt, "groups": groups, "min_score": 0.05}
    actual = run_nms(backend, ik.soft_nms, boxes, score, **options)
    assert_array_equal(actual[0], kept)
    assert_allclose(actual[1], decayed)
    assert_array_equal(
        run_nms(backend, ik.soft_nms, boxes, score, max_keep=3, **options)[0], kept[:3]
    )


@on_search_backends
@pytest.mark.parametrize("decay", DECAYS)
def test_soft_nms(backend, decay):
    check_soft_nms(backend, decay, 40, ik.diou, "xyxy", np.arange(40) % 2)


@pytest.mark.parametrize("backend", ["numpy"], indirect=True)
@pytest.mark.parametrize("decay", DECAYS)
@pytest.mark.parametrize(
    ("measure", "fmt"), [(ik.iou, RAD), (ik.iou, "xyxy"), (closeness, "xyxy")], ids=str
)
def test_soft_nms_with_the_rtree(backend, decay, measure, fmt):
    check_soft_nms(backend, decay, 1100, measure, fmt, None)


def run_reference_cluster_nms(boxes, score, groups, score_penalty, distance, weighted):
    order = np.argsort(-score, kind="stable")
    boxes, score = boxes[order], score[order]
    x, is_kept = (
        np.triu(compute_overlaps(boxes, groups=groups[order], between_groups=0), 1),
        np.ones(len(score), bool),
    )
    for _ in score:
        y = x * is_kept[:, None]
        is_kept = y.max(0) <= 0.5
    factors = np.exp(-y * y / 0.2)
    if distance:
        penalty = (compute_overlaps(boxes) - compute_overlaps(boxes, ik.diou)).clip(0) ** 0.6
        factors = np.where(y > 0, np.minimum(1, factors + penalty), 1)
    if score_penalty or distance:
        score = score * factors.prod(0)
        is_kept = score > 0.01
    if weighted:
        weights = (np.eye(len(y)) + y * (y > 0.8)) * score
        boxes = weights @ boxes / weights.sum(1, keepdims=True)
    positions = [i for i in np.lexsort([order, -score]) if is_kept[i]]
    return order[positions], score[positions], boxes[positions]


@on_search_backends
@pytest.mark.parametrize(
    "options", ["", "score_penalty", "distance", "weighted", "distance weighted"]
)
def test_cluster_nms(backend, options):
    boxes, score, groups = make_scene(90, 8, extent=80), make_scores(90, 9), np.arange(90) // 60
    boxes[:10] = boxes[10:20] + 0.1
    flags = {name: name in options for name in ("score_penalty", "distance", "weighted")}
    actual = run_nms(backend, ik.cluster_nms, boxes, score, groups=groups, **flags)
    for actual_array, expected in zip(
        actual, run_reference_cluster_nms(boxes, score, groups, **flags), strict=True
    ):
        assert_allclose(actual_array, expected)


@on_search_backends
def test_variants_with_no_boxes_and_unchanged_inputs(backend):
    boxes, score = backend.make_array(SQUARE * 2), backend.make_array([0.5, 0.9])
    for count in 0, 2:
        for decay in DECAYS:
            assert bool(len(ik.soft_nms(boxes[:count], score[:count], decay=decay)[1])) == bool(
                count
            )
        actual = ik.cluster_nms(boxes[:count], score[:count], distance=True, weighted=True)
        assert actual[2].shape == (count // 2, 4)
    assert (boxes.tolist(), score.tolist()) == (SQUARE * 2, [0.5, 0.9])


@on_search_backends
@pytest.mark.parametrize(
    ("function", "options"),
    [
        *[(ik.soft_nms, {"decay": decay}) for decay in DECAYS],
        *[(ik.cluster_nms, {name: True}) for name in ("score_penalty", "distance", "weighted")],
        (ik.cluster_nms, {"score_penalty": True, "min_score": -9}),
    ],
)
def test_negative_scores_are_refused_unless_min_score_drops_them(backend, function, options):
    with pytest.raises(ValueError, match="scores must not be negative; got -2 at index 0"):
        run_nms(backend, function, SQUARE * 2, [-2, 0.5], **{"min_score": None} | options)
    actual = run_nms(backend, function, SQUARE * 2, [-2, 0.5], **options | {"min_score": 0})
    assert actual[0].tolist() == [1]


def test_negative_scores_only_rank_boxes_in_greedy_nms():
    assert ik.nms(SQUARE * 2, [-2, -1]).tolist() == [1]
    assert ik.cluster_nms(SQUARE * 2, [-2, -1])[1].tolist() == [-1]


class NmsModule(torch.nn.Module):
    measure = ik.inner(ik.diou.using(beta=0.6), ratio=1.2)

    def forward(self, boxes, score, groups):
        return boxes[ik.nms(boxes, score, 0.3, groups=groups, measure=self.measure)]


def make_tensors(count):
    return (
        torch.tensor(make_scene(count, 0)),
        torch.tensor(make_scores(count, 1)),
        torch.arange(count) % 3,
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda *x, **options: ik.nms(SQUARE, [1], *x, **options),
        lambda *x, **options: ik.soft_nms(SQUARE, [1], *x, decay="linear", **options),
        lambda *x, **options: ik.cluster_nms(SQUARE, [1], *x, **options),
        lambda *x, **options: ik.padded_nms([SQUARE], [[1]], *x, **options),
        lambda *x, **options: ik.match_boxes(SQUARE, SQUARE, *x, **options),
    ],
)
def test_a_percentage_is_refused_unless_the_measure_is_custom(call):
    with pytest.raises(ValueError, match="at most 1, the maximum of iou; got 45"):
        call(45)
    call(45, measure=closeness)


def test_compile():
    compiled = torch.compile(NmsModule(), fullgraph=True, dynamic=True, backend="aot_eager")
    for count in 30, 70:
        assert torch.equal(compiled(*make_tensors(count)), NmsModule()(*make_tensors(count)))


@pytest.mark.slow
def test_compile_with_changing_thresholds_and_a_match_after():
    def match(boxes, score, threshold):
        return ik.giou.best(boxes, boxes[ik.nms(boxes, score, threshold, min_score=threshold)])

    compiled = torch.compile(match, fullgraph=True, dynamic=True, backend="aot_eager")
    for threshold in 0.3, 0.5, 1.0:
        arguments = *make_tensors(30)[:2], threshold
        torch.testing.assert_close(compiled(*arguments), match(*arguments))


def test_the_operator_takes_the_calls_that_0_2_0_exported():
    assert str(torch.ops.ioukit.nms.default._schema) == (
        "ioukit::nms(Tensor boxes, Tensor scores, Tensor? groups, float threshold, str measure, "
        "float[] parameters, str fmt, float min_score, SymInt max_keep) -> Tensor"
    )
    boxes, score, groups = make_tensors(70)
    actual = torch.ops.ioukit.nms(boxes, score, groups, 0.3, "diou", [0.6], "xyxy", -np.inf, 2**24)
    expected = ik.nms(boxes, score, 0.3, groups=groups, measure=ik.diou.using(beta=0.6))
    assert torch.equal(actual, expected)


@pytest.mark.slow
def test_an_exported_program_runs_in_another_process(tmp_path):
    sizes = [{0: torch.export.Dim("n")}] * 3
    torch.export.save(
        torch.export.export(NmsModule(), make_tensors(30), dynamic_shapes=sizes),
        tmp_path / "nms.pt2",
    )
    torch.save((make_tensors(70), NmsModule()(*make_tensors(70))), tmp_path / "case.pt")
    script = (
        "import torch, ioukit.nn; inputs, expected = torch.load('case.pt');"
        "assert torch.equal(torch.export.load('nms.pt2').module()(*inputs), expected)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scores": [1, 2]}, r"scores must have shape \(1,\).*got \(2,\)"),
        ({"boxes": [SQUARE]}, r"boxes must have shape \(N, 4\)"),
        ({"groups": [None]}, "groups must hold real numbers"),
        ({"scores": torch.ones(1)}, "scores is a torch.Tensor"),
        ({"threshold": np.nan}, "threshold must be a number; got nan"),
        ({"min_score": "0.5"}, "min_score must be a number"),
        ({"max_keep": -1}, "max_keep must be at least 0"),
        ({"measure": "focal_eiou"}, "focal_eiou is only a loss"),
        ({"fmt": "ltrb"}, "share a point"),
    ],
)
@pytest.mark.parametrize("function", [ik.nms, ik.soft_nms, ik.cluster_nms])
def test_bad_arguments(function, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        function(**{"boxes": SQUARE, "scores": [1]} | options)


@pytest.mark.parametrize(
    ("name", "decay"),
    [
        *[("threshold", x) for x in ("gaussian", "matrix", "matrix_linear")],
        *[("sigma", x) for x in ("linear", "matrix_linear")],
    ],
)
def test_soft_nms_refuses_an_option_that_its_decay_does_not_read(name, decay):
    with pytest.raises(ValueError, match=f"{name} applies only to .*; got decay='{decay}'"):
        ik.soft_nms(SQUARE, [1], decay=decay, **{name: 0.5})


@pytest.mark.parametrize("max_keep", [None, 40, 150])
@pytest.mark.parametrize("group_count", [1, 3])
def test_clustered_candidates_give_the_greedy_result(group_count, max_keep):
    rng = np.random.default_rng(0)
    boxes = rng.integers(0, 10, (2100, 1)) * 30 + rng.normal([0, 0, 50, 50], 2.5, (2100, 4))
    score, groups = rng.random(2100), rng.integers(0, group_count, 2100)
    suppresses, expected = (ik.iou.pairwise(boxes, boxes) > 0.75) & (groups[:, None] == groups), []
    for index in np.argsort(-score):
        if not suppresses[expected, index].any():
            expected.append(index)
    assert_array_equal(
        ik.nms(boxes, score, 0.75, groups=groups, max_keep=max_keep), expected[:max_keep]
    )


@pytest.mark.parametrize(
    "name", ["multi_label", "class_agnostic", "score_penalty", "distance", "weighted"]
)
def test_a_string_is_not_read_as_a_true_flag(name):
    is_padded = name in ("multi_label", "class_agnostic")
    call = (ik.padded_nms, [SQUARE], [[1]]) if is_padded else (ik.cluster_nms, SQUARE, [1])
    with pytest.raises(TypeError, match=f"{name} must be True or False; got 'false'"):
        call[0](*call[1:], **{name: "false"})
