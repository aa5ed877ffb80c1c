"""`merge_boxes` and `fuse_boxes`."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import ioukit as ik
from tests.support.scenes import make_scene
from tests.support.searches import closeness

RADIANS, YAW = "cxcywh_rad_cw", "cxcyczwhd_yaw"
slow = pytest.mark.slow


def make_detections(count, seed, fmt="xyxy"):
    rng = np.random.default_rng(seed)
    return make_scene(count, seed, fmt), rng.uniform(0.05, 1, count), rng.integers(0, 2, count)


def assign_clusters(boxes, scores, groups, threshold=0.5, measure=ik.ios, fmt="xyxy"):
    """The kept indices and each box's cluster, by the definition of greedy merging."""
    suppresses = (measure.pairwise(boxes, boxes, fmt=fmt) > threshold) & (groups[:, None] == groups)
    kept, clusters = [], np.full(len(boxes), -1)
    for i in np.argsort(-scores, kind="stable"):
        clusters[i] = next((k for k, j in enumerate(kept) if suppresses[j, i]), len(kept))
        if clusters[i] == len(kept):
            kept.append(i)
    return kept, clusters


@pytest.mark.parametrize(
    ("fmt", "count"),
    [
        ("xyxy", 60),
        ("xyxy", 1200),
        pytest.param("interval", 60, marks=slow),
        pytest.param("xyzxyz", 60, marks=slow),
    ],
)
def test_merging_encloses_each_cluster(fmt, count):
    boxes, scores, groups = make_detections(count, 0, fmt)
    scores, original = scores.round(2), boxes.copy()
    kept, expected_clusters = assign_clusters(boxes, scores, groups, fmt=fmt)
    merged, merged_scores, clusters = ik.merge_boxes(boxes, scores, groups=groups, fmt=fmt)
    assert 1 < len(kept) < count
    assert_array_equal(clusters, expected_clusters)
    assert_array_equal(merged_scores, scores[kept])
    assert_array_equal(boxes, original)
    for k, box in enumerate(merged):
        starts, ends = np.split(boxes[clusters == k], 2, 1)
        assert_array_equal(box, [*starts.min(0), *ends.max(0)])


def test_merging_in_another_format_keeps_single_boxes_exactly():
    boxes = [[2, 2, 4, 4], [3, 2, 4, 2], [50.1, 0.7, 0.3, 0.1]]
    merged, _, _ = ik.merge_boxes(boxes, [0.9, 0.8, 0.7], fmt="cxcywh")
    assert merged.tolist() == [[2.5, 2, 5, 4], boxes[2]]


def assert_minimum_area(box, corners):
    import shapely

    points = shapely.multipoints(corners.reshape(-1, 2))
    polygon = shapely.Polygon(ik.convert(box, RADIANS, "polygon"))
    assert polygon.buffer(1e-7).covers(points)
    assert polygon.area == pytest.approx(shapely.oriented_envelope(points).area, rel=1e-8)


@slow
@pytest.mark.parametrize("name", ["random", "parallel", "grid", "circle"])
def test_merged_rotated_boxes_have_the_minimum_area(name):
    boxes, scores, groups = make_detections(400, 1, RADIANS)
    rng = np.random.default_rng(0)
    if name == "parallel":
        boxes[:, 4] = 0.3 + np.pi / 2 * rng.integers(0, 4, 400)
    elif name == "grid":  # many corners coincide or are collinear, up to rounding
        boxes = rng.integers([0, 0, 1, 1, 0], [30, 30, 4, 4, 8], (400, 5)) * [1, 1, 2, 2, np.pi / 2]
    elif name == "circle":  # hulls with hundreds of vertices
        boxes[:, :4] = [500, 700, 30, 20]
    merged, _, clusters = ik.merge_boxes(boxes, scores, groups=groups, fmt=RADIANS)
    kept, expected_clusters = assign_clusters(boxes, scores, groups, fmt=RADIANS)
    assert_array_equal(clusters, expected_clusters)
    assert np.abs(merged[:, 4] - boxes[kept, 4]).max() <= np.pi / 4 + 1e-9
    corners = ik.convert(boxes, RADIANS, "polygon")
    for k, box in enumerate(merged):
        assert_minimum_area(box, corners[clusters == k])


@slow
@pytest.mark.parametrize("fmt", [YAW, "kitti"])
def test_merged_3d_boxes_keep_their_heading(fmt):
    along = np.array([np.cos(3), np.sin(3)])
    boxes = np.array([[0, 0, 1, 4, 2, 2, 3], [*along, 1.5, 2, 4, 2, 3 + np.pi / 2]])
    merged, _, _ = ik.merge_boxes(ik.convert(boxes, YAW, fmt), [0.9, 0.8], fmt=fmt)
    assert_allclose(ik.convert(merged, fmt, YAW), [[*along / 2, 1.25, 5, 2, 2.5, 3]])


def test_merging_drops_invalid_detections():
    boxes = [[0, 0, 4, 4], [0, 0, np.nan, 4], [0, 0, 4, 5], [1, 1, 5, 4]]
    merged, scores, clusters = ik.merge_boxes(boxes, [0.5, 0.9, np.nan, -2])
    assert (merged.tolist(), scores.tolist()) == ([[0, 0, 5, 4]], [0.5])
    assert clusters.tolist() == [0, -1, -1, 0]


def fuse_directly(boxes, scores, groups, threshold, measure, fmt, model_count):
    """The definition, which recomputes each mean from all of the members."""
    members, means, labels = [], np.empty((0, boxes.shape[1])), np.empty(0, int)
    for i in np.argsort(-scores, kind="stable"):
        box = boxes[i].copy()
        values = np.where(labels == groups[i], measure(means, box[None], fmt=fmt), -np.inf)
        if values.max(initial=-np.inf) <= threshold:
            members.append([(box, scores[i])])
            means, labels = np.vstack([means, box]), np.append(labels, groups[i])
            continue
        k, width = values.argmax(), len(box) // 2
        while fmt in (RADIANS, YAW) and abs(box[-1] - means[k, -1]) > np.pi / 4:
            box[-1] += np.copysign(np.pi / 2, means[k, -1] - box[-1])
            box[width : width + 2] = box[width + 1], box[width]
        members[k].append((box, scores[i]))
        member_boxes, weights = zip(*members[k], strict=True)
        means[k] = np.average(member_boxes, 0, weights)
    fused = [np.mean([s for _, s in x]) * min(len(x), model_count) / model_count for x in members]
    order = np.argsort(-np.array(fused), kind="stable")
    return means[order], np.array(fused)[order], labels[order]


@pytest.mark.parametrize("use_tree", [False, True])
@pytest.mark.parametrize(
    ("fmt", "measure", "threshold"),
    [
        ("xyxy", ik.iou, 0.05),
        ("xyxy", ik.iou, 0.4),
        pytest.param("xyxy", ik.iof, 0.4, marks=slow),
        pytest.param("xyxy", closeness, 0.01, marks=slow),
        pytest.param("interval", ik.iou, 0.55, marks=slow),
        pytest.param(RADIANS, ik.iou, 0.05, marks=slow),
        pytest.param(YAW, ik.iou, 0.1, marks=slow),
    ],
)
def test_fusion_matches_the_definition(fmt, measure, threshold, use_tree, force_path):
    force_path(spatial_index=use_tree, small_blocks=True)  # the loop must resume many times
    arrays = make_detections(600, 2, fmt)
    boxes, scores, groups = (np.split(x, 3) for x in arrays)
    actual = ik.fuse_boxes(boxes, scores, threshold, groups=groups, measure=measure, fmt=fmt)
    expected = fuse_directly(*arrays, threshold, measure, fmt, 3)
    for actual_output, expected_output in zip(actual, expected, strict=True):
        assert_allclose(actual_output, expected_output, atol=1e-9)


@pytest.mark.parametrize("scale", [1, 4000])
@pytest.mark.parametrize("weights", [None, [2, 1, 0.5]])
def test_fusion_matches_ensemble_boxes(weights, scale):
    import ensemble_boxes

    boxes, scores, groups = (np.split(x, [100, 250]) for x in make_detections(300, 3))
    boxes = [(x + 300) / 1000 for x in boxes]  # it requires normalized coordinates
    expected = ensemble_boxes.weighted_boxes_fusion(boxes, scores, groups, weights)
    actual = ik.fuse_boxes([x * scale for x in boxes], scores, groups=groups, weights=weights)
    # The limit on a fused score, which ensemble-boxes lacks, can change the order.
    actual, expected = (
        [x[result[0][:, 0].argsort()] for x in result] for result in (actual, expected)
    )
    assert_allclose(actual[0] / scale, expected[0], rtol=1e-5)
    assert_array_equal(actual[2], expected[2])
    is_limited = actual[1] < expected[1] * (1 - 1e-5)
    assert_allclose(actual[1][~is_limited], expected[1][~is_limited], rtol=1e-5)
    assert np.isin(actual[1][is_limited], np.concatenate(scores)).all()
    assert is_limited.any() == (weights is not None)


@pytest.mark.parametrize("padding_count", [0, 1200], ids=["scan", "tree"])
def test_a_fused_score_is_at_most_its_best_members(padding_count):
    box, padding = [10, 12, 40, 44], np.arange(padding_count)[:, None] + [100, 100, 101, 101]
    boxes = [[box, box], [[60, 60, 90, 80], box], padding]
    scores = [[0.9, 0.85], [0.4, 0.95], np.full(padding_count, 0.01)]
    # The member with the best own score is visited last. Without the limit, the result is 1.19.
    assert_allclose(ik.fuse_boxes(boxes, scores, weights=[3, 1, 1.2])[1][:2], [0.95, 0.4 / 5.2])


def test_a_model_with_weight_zero_adds_nothing():
    boxes, scores, groups = (np.split(x, 3) for x in make_detections(300, 5))
    actual = ik.fuse_boxes(boxes, scores, groups=groups, weights=[2, 0, 1])
    expected = ik.fuse_boxes(boxes[::2], scores[::2], groups=groups[::2], weights=[2, 1])
    for actual_output, expected_output in zip(actual, expected, strict=True):
        assert_array_equal(actual_output, expected_output)


@pytest.mark.parametrize("weight", [1e-320, 1e308])
def test_only_the_ratio_of_weights_matters(weight):
    scores = ik.fuse_boxes([[BOX], [BOX]], [[0.9], [0.7]], weights=[weight] * 2)[1]
    assert_allclose(scores, [0.8])


def test_half_precision_does_not_round_another_models_integers():
    boxes = [torch.tensor([BOX]).half(), torch.tensor([[3001, 0, 3003, 1]])]
    groups = [torch.tensor([256]).bfloat16(), torch.tensor([257])]
    fused, _, labels = ik.fuse_boxes(boxes, torch.tensor([[0.9], [0.8]]), groups=groups)
    assert (fused[1].tolist(), labels.tolist()) == ([3001, 0, 3003, 1], [256, 257])


def test_merging_threshold_is_strict():
    arguments = [[0, 0, 4, 4], [2, 0, 6, 4]], [0.9, 0.8]
    assert [len(ik.merge_boxes(*arguments, x)[0]) for x in (0.5, 0.5 - 1e-6)] == [2, 1]


def test_merging_rejects_a_percentage_as_threshold():
    with pytest.raises(ValueError, match="at most 1, the maximum of ios; got 50"):
        ik.merge_boxes([BOX], [1], 50)


@slow
@pytest.mark.parametrize(
    ("fmt", "box", "sizes", "quarter_turn"),
    [
        (RADIANS, [5, 6, 8, 2, 1.5], [2, 3], np.pi / 2),
        ("cxcywh_deg_ccw", [5, 6, 8, 2, -89], [2, 3], 90),
        (YAW, [5, 6, 7, 8, 2, 3, 3.1], [3, 4], np.pi / 2),
        ("kitti", [3, 2, 8, -5, -6, 7, 3.1], [1, 2], np.pi / 2),
    ],
)
@settings(max_examples=12)
@given(turn_count=st.integers(-8, 8))
def test_representations_of_one_rectangle_fuse_to_it(fmt, box, sizes, quarter_turn, turn_count):
    other = np.array(box, float)
    other[-1] += turn_count * quarter_turn
    other[sizes] = other[np.roll(sizes, turn_count)]
    fused, scores, _ = ik.fuse_boxes([[box], [other]], [[0.9], [0.7]], fmt=fmt)
    assert_allclose(fused, [box])
    assert_allclose(scores, [0.8])


def test_fusion_drops_empty_and_invalid_boxes():
    boxes = [[0, 0, 0, 0], [4, 4, 0, 0], [0, 0, 4, np.inf], [0, 0, 4, 3], [0, 0, 4, 4]]
    fused, scores, _ = ik.fuse_boxes([boxes, []], [[1, 1, 1, np.nan, 0.5], []])
    assert (fused.tolist(), scores.tolist()) == ([[0, 0, 4, 4]], [0.25])


def test_fusion_of_zero_scores_is_finite():
    fused, scores, _ = ik.fuse_boxes([[[0, 0, 4, 4]], [[0, 0, 4, 5]]], [[0], [0]])
    assert (fused.tolist(), scores.tolist()) == ([[0, 0, 4, 4]], [0])


@pytest.mark.parametrize("use_tree", [False, True])
def test_fusion_ties_go_to_the_lower_index(use_tree, force_path):
    force_path(spatial_index=use_tree)
    boxes = [[4, 0, 8, 1], [0, 0, 4, 1], [9, 0, 10, 1], [2, 0, 6, 1]]
    fused, _, labels = ik.fuse_boxes([boxes], [[0.5] * 4], 0.25, groups=[[1, 1, 0, 1]])
    assert fused.tolist() == [[3, 0, 7, 1], boxes[1], boxes[2]]
    assert labels.tolist() == [1, 1, 0]


@pytest.mark.parametrize("label_count", [1, 3, 49])
def test_fusion_scans_every_cluster_of_a_label(label_count):
    """A node holds 16 clusters, so 49 of them end in a node with one."""
    boxes, labels = np.arange(49.0)[:, None] + [0, 0, 1, 1], np.arange(49) % label_count
    fused, scores, _ = ik.fuse_boxes([boxes] * 2, [[1] * 49, [0.5] * 49], groups=[labels] * 2)
    assert_array_equal(fused, boxes)
    assert_array_equal(scores, 0.75)


def test_fusion_threshold_is_strict():
    arguments = [[[0, 0, 4, 4]], [[0, 0, 4, 2]]], [[0.9], [0.8]]
    assert [len(ik.fuse_boxes(*arguments, threshold)[0]) for threshold in (0.5, 0.49)] == [2, 1]


def test_no_boxes():
    for result in ik.merge_boxes([], []), ik.fuse_boxes([[], []], [[], []], groups=[[], []]):
        assert [x.shape for x in result] == [(0, 4), (0,), (0,)]


@pytest.mark.parametrize(
    "backend", ["numpy", "fused", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True
)
def test_results_keep_the_dtype_and_device(backend):
    boxes = backend.make_array([[0, 0, 4, 4], [0, 0, 4, 5], [0, 0, 4, 4]], "float32")
    scores, groups = (
        backend.make_array([0.75, 0.25, 0.5]),
        backend.make_array([-7, -7, 2**30], "int32"),
    )
    if isinstance(boxes, torch.Tensor):
        boxes.requires_grad_()
    merged = list(map(backend.to_numpy, ik.merge_boxes(boxes, scores, groups=groups)))
    fused = list(map(backend.to_numpy, ik.fuse_boxes([boxes], [scores], groups=[groups])))
    assert [x.dtype for x in merged] == ["float32", "float64", "int64"]
    assert [x.dtype for x in fused] == ["float32", "float64", "int32"]
    assert merged[0].tolist() == [[0, 0, 4, 5], [0, 0, 4, 4]]
    assert fused[0].tolist() == [[0, 0, 4, 4.25], [0, 0, 4, 4]]
    assert fused[2].tolist() == [-7, 2**30]


def test_fusion_leaves_its_inputs_unchanged():
    boxes, scores, _ = make_detections(40, 4)
    ik.fuse_boxes([boxes], [scores], weights=[2])
    assert_array_equal(boxes, make_detections(40, 4)[0])
    assert_array_equal(scores, make_detections(40, 4)[1])


BOX = [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("boxes", "scores", "options", "message"),
    [
        ([], [], {}, "at least one model"),
        ([BOX], [1], {}, r"boxes\[0\] must have shape \(N, 4\)"),
        ([[BOX]], [[1], [1]], {}, "scores must have 1 entries"),
        ([[BOX], [BOX]], [[1], [1, 1]], {}, r"scores\[1\] must have shape \(1,\)"),
        ([[BOX], [BOX, BOX]], [[1], [1, -2]], {}, r"got -2 at scores\[1\]\[1\]"),
        ([[BOX]], [[np.inf]], {}, "negative or infinite"),
        ([[BOX, BOX]], [[np.nan, -2]], {}, r"got -2 at scores\[0\]\[1\]"),
        ([[BOX]], [[1]], {"groups": [[1, 2]]}, r"groups\[0\] must have shape"),
        ([[BOX]], [[1]], {"weights": [1, 2]}, "weights must have 1 entries"),
        ([[BOX]], [[1]], {"weights": [-1]}, r"weights\[0\] must be at least 0"),
        ([[BOX]], [[1]], {"weights": [0]}, "must not all be 0"),
        ([[BOX]], [[1]], {"threshold": 55}, "threshold must be at most 1"),
        ([[BOX]], [[1]], {"fmt": "polygon"}, "fuse_boxes does not support"),
        ([[BOX]], [[1]], {"fmt": "ltrb"}, "fuse_boxes does not support"),
    ],
)
def test_invalid_fusion_arguments_raise(boxes, scores, options, message):
    with pytest.raises(ValueError, match=message):
        ik.fuse_boxes(boxes, scores, **options)
