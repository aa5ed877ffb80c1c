"""Long programs under `torch.compile`, against eager calls."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

import ioukit as ik
from tests.support.shape_oracle import RAD, make_random_shapes

CALLS = {
    "loss": partial(ik.giou.loss, fmt=RAD),
    "broadcast loss": lambda a, b: ik.giou.loss(a, b[:1], fmt=RAD, weight=b[:, 2], normalizer=3),
    "elementwise": partial(ik.giou, fmt=RAD),
    "matrix": partial(ik.iou.pairwise, fmt=RAD),
    "parameter": partial(ik.diou.using(beta=0.6), fmt=RAD),
    "polygons": lambda *xs: ik.iou.loss(
        *[ik.convert(x, RAD, "polygon") for x in xs], fmt="polygon"
    ),
}


@pytest.fixture(autouse=True)
def _reset_compiler():
    torch.compiler.reset()


def make_inputs(count=7, device="cpu"):
    shapes = (make_random_shapes(count, seed, RAD) for seed in (0, 1))
    return [torch.tensor(x, device=device, requires_grad=True) for x in shapes]


def compute_with_gradients(function, a, b, upstream=0.3):
    value = function(a, b)
    return value, torch.autograd.grad(value.sum() * upstream, (a, b))


def list_operators(graph):
    return [str(node.target) for node in graph.nodes if node.op == "call_function"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "torch_backend",
    ["fused", "chunked", pytest.param("cuda", marks=pytest.mark.cuda)],
    indirect=True,
)
@pytest.mark.parametrize("name", CALLS)
def test_values_and_gradients_equal_the_eager_ones(name, torch_backend):
    call = CALLS[name]
    compiled = torch.compile(lambda a, b: call(a, b), fullgraph=True, backend="aot_eager")
    inputs = make_inputs(device=torch_backend.device)
    assert_close(compute_with_gradients(compiled, *inputs), compute_with_gradients(call, *inputs))


def test_a_long_program_is_one_node_with_second_derivatives():
    operators = []

    def record_graph(module, _):
        operators.extend(list_operators(module.graph))
        return module

    def compute_second_derivative(loss, a, b):
        (gradient,) = torch.autograd.grad(loss(a, b), a, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), a)

    loss, inputs = CALLS["loss"], make_inputs()
    compiled = torch.compile(lambda a, b: loss(a, b), fullgraph=True, backend=record_graph)
    assert_close(compute_with_gradients(compiled, *inputs), compute_with_gradients(loss, *inputs))
    assert operators.count("ioukit.run_program") == 1
    assert len(operators) < 30
    assert_close(*[compute_second_derivative(x, *inputs) for x in (compiled, loss)])


@pytest.mark.slow
def test_empty_inputs_nan_and_no_grad():
    loss, (a, b) = CALLS["loss"], make_inputs()
    compiled = torch.compile(lambda a, b: loss(a, b), fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        assert_close(compiled(a, b), loss(a, b))
        a[0, 0] = torch.nan
    for arguments in (a, b, 0.0), (a, b, 2.0), make_inputs(0):
        results = [compute_with_gradients(x, *arguments) for x in (compiled, loss)]
        assert_close(*results, equal_nan=True)


@pytest.mark.slow
def test_function_transforms_and_strict_export_take_torch_operations():
    class Bounds(torch.nn.Module):
        def forward(self, polygons):
            return ik.bounding_box(polygons, "polygon", "xyxy").sum()

    polygons = ik.convert(make_inputs()[0].detach(), RAD, "polygon")
    compute_gradient = torch.func.grad(Bounds())
    compiled = torch.compile(compute_gradient, fullgraph=True, backend="eager")
    assert_close(compiled(polygons), compute_gradient(polygons))
    program = torch.export.export(Bounds(), (polygons,), strict=True)
    assert not any("ioukit" in name for name in list_operators(program.graph))
