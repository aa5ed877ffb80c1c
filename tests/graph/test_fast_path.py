"""The guarded fast path gives the same bits as the full program."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import ioukit as ik
from ioukit._graph.autodiff import get_backward_program
from ioukit._graph.fast_path import MAX_MAGNITUDE, specialize
from ioukit._graph.operations import Op
from ioukit._graph.program import sort_topologically
from ioukit._measure import get_formula, get_parameter_values
from ioukit._measure.programs import get_pair_program
from ioukit.parts import intersection, sqrt, union

FLOAT32 = np.dtype(np.float32)
NUMPY_OPERATIONS = {
    Op.ADD: np.add,
    Op.SUB: np.subtract,
    Op.MUL: np.multiply,
    Op.DIV: np.divide,
    Op.NEG: np.negative,
    Op.ABS: np.abs,
    Op.SQRT: np.sqrt,
    Op.ROUND: np.rint,
    Op.WHERE: np.where,
    Op.UPCAST: np.float64,
    Op.DOWNCAST: np.float32,
    Op.LESS: np.less,
    Op.LESS_EQUAL: np.less_equal,
    Op.EQUAL: np.equal,
    Op.AND: np.logical_and,
    Op.OR: np.logical_or,
    Op.NOT: np.logical_not,
    Op.MANTISSA: lambda x: 2 * np.frexp(x)[0],
    Op.EXPONENT: lambda x: (np.frexp(x)[1] - 1).astype(x.dtype),
    Op.POWER_OF_TWO: np.exp2,
}


@ik.measure
def rooted_overlap(a, b):
    return sqrt(intersection(a, b) / union(a, b)) - abs(a.size - b.size) / (a.size + b.size)


def interpret(roots, leaves):
    values = dict(leaves)
    for node in sort_topologically(roots):
        if node.op == Op.CONSTANT:
            values[node] = (np.float64 if node.is_float64 else np.float32)(node.payload[0])
        elif node.args:
            values[node] = NUMPY_OPERATIONS[node.op](*[values[x] for x in node.args])
    return [values[x] for x in roots]


def make_boundary_boxes(rng, count, dimensions, fmt):
    """Boxes on and around the guards' limits, with ties, zeros and invalid values."""
    scales = 2.0 ** rng.choice([-70, -27, -26, -25, -12, 0, 0, 0, 12, 21, 24, 60], (count, 1))
    scales = np.where(
        rng.random((count, 1)) < 0.3, 2.0 ** rng.integers(-26, 22, (count, 3)), scales
    )
    shape = count, dimensions
    jitter = rng.random((2, *shape)) * (rng.random((count, 1)) < 0.5)
    starts, sizes = (rng.integers(-1, 4, (2, *shape)) + jitter) * scales[:, :dimensions]
    boxes = np.hstack([starts, starts + sizes if fmt in ("xyxy", "xyzxyz") else sizes])
    is_special = rng.random(boxes.shape) < 0.01
    boxes[is_special] = rng.choice([np.nan, np.inf, -0.0, MAX_MAGNITUDE], is_special.sum())
    return boxes.astype(np.float32)


CASES = [
    *[(name, "xyxy") for name in ("iou", "giou", "diou", "ciou", "ios", "eiou", "piou2", "nwd")],
    *[("giou", fmt) for fmt in ("xywh", "cxcywh", "ltrb", "xyzxyz")],
    ("rooted_overlap", "xyxy"),
]


@pytest.mark.parametrize(("name", "fmt"), CASES)
def test_paths_agree_wherever_the_guards_hold(name, fmt):
    measure = rooted_overlap if name == "rooted_overlap" else getattr(ik, name)
    loss = get_pair_program(get_formula(measure).key, fmt, "linear", True)
    program = get_backward_program(loss, (True, True, True), True)
    graph, fast_path = specialize(program, FLOAT32)
    rng, count = np.random.default_rng(0), 50_000
    a, b = (make_boundary_boxes(rng, count, program.field_counts[0] // 2, fmt) for _ in "ab")
    b[::10] = a[::10]
    weight, upstream = rng.choice(np.float32([0, 1, -2, 0.3, 1e-30, 1e7]), (2, count, 1))
    leaves = dict(zip(graph.parameters, np.float32(get_parameter_values(measure)), strict=True))
    for record, values in zip(graph.inputs, [a, b, weight, upstream], strict=True):
        leaves |= dict(zip(record, values.T, strict=True))
    with np.errstate(all="ignore"):
        is_guarded = np.logical_and.reduce(interpret(list(fast_path.guards.values()), leaves))
        assert 0.01 < is_guarded.mean() < 0.9
        for records in zip(graph.outputs, fast_path.outputs, strict=True):
            full, fast = (
                np.broadcast_arrays(is_guarded, *interpret(x, leaves))[1:] for x in records
            )
            np.testing.assert_array_equal(
                np.array(fast)[:, is_guarded], np.array(full)[:, is_guarded]
            )


@settings(max_examples=40)
@given(
    arrays(np.float32, (2, 16, 4), elements=st.floats(0.25, 64, width=32) | st.integers(1, 3)),
    st.sampled_from([np.nan, np.inf, -1e30, 1e9]),
)
def test_a_result_does_not_depend_on_its_neighbors(values, outlier):
    """One outlier in every vector sends the other pairs through the kernels' full path."""
    values[..., 2:] += values[..., :2]
    mixed = np.repeat(values, 2, axis=1)
    mixed[:, 1::2, 2] = outlier
    for method in ik.giou, ik.giou.gradient, ik.ciou, ik.ciou.gradient:
        assert method(*values).tobytes() == method(*mixed)[::2].tobytes()
    for method in ik.giou.pairwise, ik.ciou.pairwise:
        assert method(*values).tobytes() == method(*mixed)[::2, ::2].tobytes()


def test_iou_needs_only_its_textbook_operations():
    _, fast_path = specialize(get_pair_program(get_formula(ik.iou).key, "xyxy"), FLOAT32)
    operations = [node.op for node in sort_topologically(fast_path.outputs[0])]
    assert operations.count(Op.WHERE) == 6  # two minima, two maxima and two clamps
