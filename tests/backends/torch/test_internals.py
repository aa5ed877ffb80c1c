"""Contract tests for torch's private API. A failure means that a torch release changed it."""

import ast
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

import ioukit as ik
from ioukit._backends.torch.internals import FullPrecisionModule, is_eager, view_as_numpy
from ioukit._graph.program import cache_trace


def test_plain_tensors_and_parameters_are_eager():
    assert is_eager([torch.ones(2), torch.nn.Parameter(torch.ones(2))])
    with torch.inference_mode():
        assert is_eager([torch.ones(2)])


@pytest.mark.parametrize(
    "make_tensor",
    [
        lambda: torch.ones(2, dtype=torch.complex64).conj().imag,
        lambda: torch._efficientzerotensor(2),
        lambda: TwoTensor(torch.ones(2), torch.ones(2)),
        lambda: torch.ones(2).to_sparse(),
    ],
    ids=["negated view", "zero tensor", "dispatch subclass", "no storage"],
)
def test_tensors_that_are_not_plain_memory_are_not_eager(make_tensor):
    assert not is_eager([torch.ones(2), make_tensor()])


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "transform",
    [
        lambda function, x: torch.compile(function, backend="eager", fullgraph=True)(x),
        pytest.param(
            lambda function, x: torch.jit.trace(function, x, check_trace=False),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="needs jit.trace"),
        ),
        lambda function, x: torch.vmap(function)(x),
        lambda function, x: torch.func.grad(function)(x),
    ],
    ids=["compile", "jit.trace", "vmap", "grad"],
)
def test_nothing_is_eager_under_a_transform(transform):
    captured, results = torch.ones(2), []

    def record(x):
        results.append(is_eager([captured]))
        return x.sum()

    transform(record, torch.ones(2))
    assert results == [False]


@pytest.mark.parametrize(
    "make_mode", [forward_ad.dual_level, lambda: FlopCounterMode(display=False)]
)
def test_nothing_is_eager_under_a_mode(make_mode):
    x = torch.ones(2)
    with make_mode():
        assert not is_eager([x])
    assert is_eager([x])


def test_a_view_shares_memory_and_leaves_the_tensor_resizable():
    x = torch.arange(6.0).reshape(2, 3)
    view = view_as_numpy(x.T)
    x[0, 1] = 9
    np.testing.assert_array_equal(view, [[0, 3], [9, 4], [2, 5]])
    del view
    assert x.resize_(100).shape == (100,)
    assert view_as_numpy(torch.ones(2, requires_grad=True)).tolist() == [1, 1]


def test_module_conversions_go_through_apply():
    module = FullPrecisionModule()
    module.register_buffer("value", torch.tensor(0.1234567))
    parent = torch.nn.Sequential(module)
    parent.half().to(torch.bfloat16)
    assert torch.equal(module.value, torch.tensor(0.1234567))
    parent.double().to("meta")
    assert (module.value.dtype, module.value.is_meta) == (torch.float64, True)


def test_compile_calls_a_marked_function_instead_of_tracing_it():
    @cache_trace
    def get_line_count(name):
        return len(Path(__file__).with_name(name).read_text().splitlines())  # cannot be traced

    def add_line_count(x):
        return x + get_line_count("test_internals.py")

    compiled = torch.compile(add_line_count, backend="eager", fullgraph=True)
    assert compiled(torch.zeros(())) == add_line_count(0)


def test_no_other_module_uses_torchs_private_namespaces():
    modules = {
        path.name
        for path in Path(ik.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Attribute)
        and node.attr.startswith("_")
        and not node.attr.startswith("__")
        and ast.unparse(node).startswith(("torch.", "forward_ad."))
    }
    assert modules == {"internals.py"}
