"""The work that searches do, counted in calls of their resumable loops."""

import _thread
import signal
import threading
from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ioukit as ik
from ioukit._backends.cpu.search import indexing, kernels
from ioukit._measure import get_formula, get_parameter_values
from ioukit._measure.empty_shapes import is_nonpositive_for_empty_shapes
from ioukit._measure.programs import get_pair_program
from tests.support.scenes import make_scene, make_scores
from tests.support.shape_oracle import RAD

SEARCHES = {
    "nms": lambda boxes, score, measure, fmt: (ik.nms(boxes, score, measure=measure, fmt=fmt),),
    "soft_nms": lambda boxes, score, measure, fmt: ik.soft_nms(
        boxes, score, measure=measure, fmt=fmt
    ),
    "matrix_nms": lambda boxes, score, measure, fmt: ik.soft_nms(
        boxes, score, decay="matrix", groups=np.zeros(len(boxes)), measure=measure, fmt=fmt
    ),
}


@pytest.fixture
def call_counts(monkeypatch, force_path):
    """Force the R-tree, and count the calls of each loop."""
    counts = Counter()
    for name in "advance_greedy_nms", "advance_soft_nms", "advance_join":
        loop = getattr(kernels, name)

        def count_call(*arguments, name=name, loop=loop):
            counts[name] += 1
            return loop(*arguments)

        monkeypatch.setattr(kernels, name, count_call)
    force_path(call_plans=False, spatial_index=True)
    return counts


def count_calls(call_counts, function, *arguments, **options):
    call_counts.clear()
    function(*arguments, **options)
    return call_counts.total()


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize(("measure", "fmt"), [(ik.iou, "polygon"), (ik.nwd, "xyxy")], ids=str)
def test_loops_resume_with_the_same_result(call_counts, force_path, search, measure, fmt):
    arguments = make_scene(150, 0, fmt, 60), make_scores(150, 1), measure, fmt
    expected = SEARCHES[search](*arguments)
    call_counts.clear()
    force_path(small_blocks=True)
    for actual, expected_array in zip(SEARCHES[search](*arguments), expected, strict=True):
        assert_array_equal(actual, expected_array)
    assert call_counts.total() > 15


@pytest.mark.parametrize("search", SEARCHES)
def test_one_querys_candidates_are_split_between_calls(call_counts, force_path, search):
    """With large polygons, a single query could otherwise take minutes."""
    force_path(small_blocks=True)
    boxes, score = np.array([0.0, 0, 1, 1]) + 1e3 * np.arange(1500)[:, None], np.ones(1500)
    pair_count = 1500 * 1499 // 2  # no box is suppressed, and nwd prunes no pair
    step_count = len(get_pair_program(get_formula(ik.nwd).key, "xyxy").steps)
    # The last chunk of a query can exceed what is left of the budget.
    min_call_count = pair_count * step_count // (2 * indexing.get_work_budget())
    assert min_call_count > 1500
    call_count = count_calls(call_counts, SEARCHES[search], boxes, score, ik.nwd, "xyxy")
    assert call_count >= min_call_count


def test_best_is_split_into_tasks_with_the_same_result(force_path):
    a, b = make_scene(30, 0), make_scene(70, 1)
    force_path(small_blocks=True)
    assert_array_equal(ik.nwd.best(a, b)[1], ik.nwd.pairwise(a, b).argmax(1))


def test_an_interrupt_stops_nms_between_calls(call_counts):
    """To finish, this search would take hundreds of calls."""
    boxes, score = make_scene(100_000, 0, extent=100_000), make_scores(100_000, 1)
    ik.nms(boxes[:9], score[:9], measure=ik.nwd)
    call_counts.clear()
    stopped = threading.Event()

    def interrupt_once_started():
        while not stopped.wait(0.01):
            if call_counts:
                return _thread.interrupt_main()

    thread = threading.Thread(target=interrupt_once_started)
    # A shell's background job ignores SIGINT.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    thread.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            ik.nms(boxes, score, measure=ik.nwd)
    finally:
        stopped.set()
        thread.join()
        signal.signal(signal.SIGINT, handler)
    assert call_counts.total() < 100


def make_worst_case(name, count):
    boxes = make_scene(count, 0, extent=30 * count**0.5)
    is_padding = np.arange(count) % 10 > 0
    if name == "zero padding":
        boxes[is_padding] = 0
    elif name == "inverted padding":
        boxes[is_padding] = boxes[is_padding] * [0, 0, 1e-3, 0] + [9, 9, -9, 50]
    elif name == "coincident padding":
        boxes[is_padding] = [0, 0, 1, 1]
    elif name == "distant clusters":
        boxes += np.arange(count)[:, None] % 3 * 1e13
    elif name == "beyond float32":
        boxes *= 1e60
    elif name == "below float32":
        boxes *= 1e-60
    return boxes


@pytest.mark.parametrize(
    ("search", "name"),
    [
        *[(search, name) for search in SEARCHES for name in ("zero padding", "distant clusters")],
        ("nms", "inverted padding"),
        ("nms", "coincident padding"),
        ("soft_nms", "coincident padding"),
        ("nms", "beyond float32"),
        ("nms", "below float32"),
    ],
)
def test_ten_times_the_input_is_at_most_15_times_the_work(call_counts, force_path, search, name):
    force_path(small_blocks=True)
    small, large = (
        count_calls(
            call_counts,
            SEARCHES[search],
            make_worst_case(name, n),
            make_scores(n, 1),
            ik.ios,
            "xyxy",
        )
        for n in (2000, 20_000)
    )
    assert small >= 5
    assert large <= 15 * small


@pytest.mark.parametrize("name", ["zero padding", "distant clusters", "beyond float32"])
def test_pruning_loses_no_pair(call_counts, name):
    boxes, score = make_worst_case(name, 900), make_scores(900, 1)
    matrix, kept = ik.ios.pairwise(boxes, boxes), []
    for i in np.argsort(-score, kind="stable"):
        if not (matrix[kept, i] > 0.5).any():
            kept.append(i)
    assert_array_equal(ik.nms(boxes, score, measure=ik.ios), kept)
    assert_array_equal(ik.ios.pairs(boxes[::2], boxes)[:2], np.nonzero(matrix[::2] > 0))


@ik.measure(disjoint_max=0)
def touches(a, b):
    """1 for boxes that touch, even if they are points."""
    gaps = [
        abs(offset) - (p + q) / 2
        for offset, p, q in zip(ik.parts.centre_offset(a, b), a.sides, b.sides, strict=True)
    ]
    return ik.parts.where((gaps[0] <= 0) & (gaps[1] <= 0), 1, 0)


@ik.measure(disjoint_max=0)
def smoothed_ios(a, b, *, smoothing=0.0):
    overlap = ik.parts.intersection(a, b) + smoothing * touches(a, b)
    return overlap / (ik.parts.minimum(a.size, b.size) + smoothing)


@pytest.mark.parametrize("fmt", ["xyxy", RAD, "xyzxyz", "polygon"])
@pytest.mark.parametrize(
    "measure",
    [
        ik.ios,
        ik.iof,
        ik.focaler(ik.iou, 0.1),
        ik.focaler(ik.diou),
        ik.alpha(ik.giou),
        ik.alpha(ik.diou, 0.7),
    ],
    ids=str,
)
def test_built_in_measures_are_proved_nonpositive_for_empty_shapes(measure, fmt):
    assert is_nonpositive_for_empty_shapes(get_formula(measure), fmt, get_parameter_values(measure))


@pytest.mark.parametrize(
    ("measure", "kept_count"),
    [(touches, 1), (smoothed_ios.using(smoothing=1), 1), (smoothed_ios, 600)],
    ids=str,
)
def test_empty_shapes_are_pruned_only_with_a_proof(call_counts, measure, kept_count):
    assert len(ik.nms(np.zeros((600, 4)), np.ones(600), measure=measure)) == kept_count
