"""`.best` and `.pairs`, against the whole matrix."""

import tracemalloc

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import ioukit as ik
from ioukit._backends.cpu.search import dispatch as cpu_search
from ioukit._backends.cpu.search import indexing, rtree
from ioukit._geometry.formats import FORMATS
from ioukit._measure import get_formula
from ioukit._measure.query import make_query
from tests.support.scenes import make_degenerate_scenes, make_scene
from tests.support.searches import closeness, on_search_backends
from tests.support.shape_oracle import RAD, SHAPE_FORMATS


@pytest.fixture(params=["rtree", "blocks"])
def _select_search_method(request, force_path):
    force_path(spatial_index=request.param == "rtree", call_plans=False)


def check_against_matrix(measure, a, b, above, fmt="xyxy", to_numpy=np.asarray, atol=0):
    matrix = to_numpy(measure.pairwise(a, b, fmt=fmt))
    rows, columns, values = map(to_numpy, measure.pairs(a, b, above=above, fmt=fmt))
    assert_array_equal([rows, columns], np.nonzero(matrix > above))
    assert_allclose(values, matrix[rows, columns], rtol=0, atol=atol)
    padded = np.hstack([np.full((len(a), 1), -np.inf), np.where(np.isnan(matrix), -np.inf, matrix)])
    maxima, indices = map(to_numpy, measure.best(a, b, fmt=fmt))
    assert_array_equal(indices, padded.argmax(1) - 1)
    assert_allclose(maxima, padded.max(1), rtol=0, atol=atol)
    assert rows.dtype == columns.dtype == indices.dtype == np.int64
    assert values.dtype == maxima.dtype == matrix.dtype


@on_search_backends
@pytest.mark.parametrize("fmt", ["cxcywh", *SHAPE_FORMATS])
def test_every_shape(backend, fmt):
    a, b = make_scene(9, 0, fmt, 60), make_scene(70, 1, fmt, 60)
    a[3], b[0], b[17] = np.nan, np.nan, b[2]
    a, b = (backend.make_array(x, "float32") for x in (a, b))
    check_against_matrix(ik.iou, a, b, 0.1, fmt, backend.to_numpy, atol=1e-6)


@on_search_backends
@pytest.mark.parametrize(("rows", "columns"), [(0, 3), (3, 0), (0, 0), (1, 1)])
def test_few_or_no_shapes(backend, rows, columns):
    check_against_matrix(
        ik.giou,
        backend.make_array(make_scene(rows, 0)),
        backend.make_array(make_scene(columns, 1)),
        -1,
        "xyxy",
        backend.to_numpy,
    )


@pytest.mark.usefixtures("_select_search_method")
@pytest.mark.parametrize("fmt", ["xyxy", RAD, "interval", "xyzxyz", "polygon"])
@pytest.mark.parametrize(
    ("measure", "above"),
    [(ik.iou, 0), (ik.iof, 0.5), (ik.giou, 0.2), (ik.giou, -0.4), (closeness, 0.3)],
    ids=str,
)
def test_each_method_finds_everything(measure, above, fmt):
    check_against_matrix(
        measure, make_scene(400, 2, fmt, 900), make_scene(700, 3, fmt, 900), above, fmt, atol=1e-15
    )


@pytest.mark.usefixtures("_select_search_method")
@pytest.mark.parametrize("name", make_degenerate_scenes(9, 0))
def test_degenerate_scenes(name):
    a, b = (make_degenerate_scenes(count, count)[name].astype("f4") for count in (300, 700))
    for measure, above in (ik.iou, 0), (ik.iou, 0.5), (ik.giou, 0.25):
        check_against_matrix(measure, a, b[::-1], above)


@pytest.mark.usefixtures("_select_search_method")
def test_polygons_with_different_counts():
    check_against_matrix(
        ik.iou, make_scene(99, 0, "polygon")[:, :3], make_scene(80, 0, "polygon"), 0.05, "polygon"
    )


def test_values_have_gradients():
    a, b = (torch.tensor(make_scene(n, n, extent=50), requires_grad=True) for n in (30, 9))
    matrix = ik.giou.pairwise(a, b)
    for actual, expected in [
        (ik.giou.best(a, b)[0], matrix.max(1).values),
        (ik.giou.pairs(a, b, above=0.1)[2], matrix[matrix > 0.1]),
    ]:
        gradients = [
            torch.autograd.grad(x.sum(), (a, b), retain_graph=True) for x in (actual, expected)
        ]
        torch.testing.assert_close(*gradients)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_and_no_candidates():
    a, b = (torch.tensor(make_scene(n, n, extent=50)) for n in (30, 9))
    calls = lambda x: ik.giou.best(x, b)[0], lambda x: ik.giou.pairwise(x, b).amax(1)
    torch.testing.assert_close(*[torch.func.jvp(call, (a,), (a,)) for call in calls])
    ik.giou.best(a.requires_grad_(), b[:0])[0].sum().backward()
    assert not a.grad.any()


def test_the_rtree_is_for_scattered_shapes_only():
    query = make_query(get_formula(ik.iou), (), FORMATS["xyxy"], 0)
    scattered, crowded = (
        make_scene(5000, 0, extent=3000),
        make_degenerate_scenes(5000, 0)["one spot"],
    )
    assert cpu_search._should_use_tree(query, scattered, scattered)
    assert not cpu_search._should_use_tree(query, crowded, crowded)


def compute_leaf_overlap(boxes, fmt):
    """The fraction of pairs of leaves that overlap."""
    query = make_query(get_formula(ik.iou), (), FORMATS[fmt], 0.5)
    (((nodes, _, items), _),) = indexing.index_shapes(
        query, [boxes], [np.arange(len(boxes))], [rtree.NO_GROUPS]
    )
    leaves = nodes[: len(items) // 16].min(2)
    overlaps = (leaves[:, None, ::2] <= -leaves[:, 1::2]).all(2)
    return (overlaps & overlaps.T).mean()


def test_leaves_rarely_overlap_in_skewed_scenes():
    boxes, stack = (
        make_scene(8000, 0, extent=3000),
        np.array([0.0, 0, 0, 1, 1, 1]) + np.arange(8000)[:, None] * [0, 0, 2, 0, 0, 2],
    )
    boxes[[0, 4000, -1]] += 1e13
    assert compute_leaf_overlap(boxes, "xyxy") < 0.1
    assert compute_leaf_overlap(np.zeros((8000, 4)), "xyxy") == 0
    assert compute_leaf_overlap(np.random.default_rng(0).permutation(stack), "xyzxyz") < 0.1


@pytest.mark.usefixtures("_select_search_method")
@pytest.mark.parametrize("measure", [ik.iou, closeness], ids=str)
def test_no_matrix_is_built(measure):
    a, b = (make_degenerate_scenes(6000, seed)["one spot"] for seed in (0, 1))
    measure.best(a[:1500], b[:1500]), measure.pairs(a[:1500], b[:1500], above=0.99)
    tracemalloc.start()
    try:
        measure.best(a, b), measure.pairs(a, b, above=0.9999)
        assert tracemalloc.get_traced_memory()[1] < 6000 * 6000 * 8 / 3
    finally:
        tracemalloc.stop()


def test_bad_arguments():
    boxes = make_scene(3, 0)
    with pytest.raises(ValueError, match=r"b must have shape \(N, 4\).*got \(1, 3, 4\)"):
        ik.iou.pairs(boxes, boxes[None])
    with pytest.raises(ValueError, match="piou2 is only a loss"):
        ik.piou2.pairs(boxes, boxes, above=0.5)
    with pytest.raises(ValueError, match="share a point"):
        ik.iou.best(boxes, boxes, fmt="ltrb")
    with pytest.raises(TypeError, match="above must be a number; got None"):
        ik.iou.pairs(boxes, boxes, above=None)
