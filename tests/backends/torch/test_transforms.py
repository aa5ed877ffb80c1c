"""PyTorch's transforms, per_pair on a box and a rotated box, against plain eager calls."""

import copy
import pickle
import shutil

import numpy as np
import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import ioukit as ik
from tests.support.box_oracle import make_random_boxes
from tests.support.dependencies import import_onnxruntime
from tests.support.shape_oracle import RAD, make_random_shapes

pytestmark = pytest.mark.parametrize("fmt", ["cxcywh", RAD])
on_eager_backends = pytest.mark.parametrize(
    "torch_backend",
    ["fused", "interpreted", pytest.param("cuda", marks=pytest.mark.cuda)],
    indirect=True,
)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    return request.param


def make_pair(fmt, device, n=7, m=None, dtype=torch.float32):
    make = make_random_shapes if fmt == RAD else make_random_boxes
    a, b = (
        torch.tensor(make(count, seed, fmt), dtype=dtype, device=device)
        for seed, count in enumerate([n, m or n])
    )
    return a.requires_grad_(), b


def compute_with_gradient(function, a, b):
    value = function(a, b)
    return value, torch.autograd.grad(value.sum(), a)[0]


class Matcher(torch.nn.Module):
    def __init__(self, fmt):
        super().__init__()
        self.criterion = ik.nn.IoULoss("ciou", fmt=fmt)

    def forward(self, a, b):
        fmt = self.criterion.fmt
        return ik.giou.pairwise(a, b, fmt=fmt), self.criterion(a, b[:1])


@pytest.mark.slow
def test_compile_once_for_all_sizes(fmt, device):
    torch.compiler.reset()
    criterion = ik.nn.IoULoss("giou", fmt=fmt)
    has_compiler = device == "cuda" or shutil.which("g++")
    backend = "inductor" if has_compiler else "aot_eager"
    compiled = torch.compile(criterion, fullgraph=True, dynamic=True, backend=backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for n in 7, 19:
            a, b = make_pair(fmt, device, n)
            assert_close(
                compute_with_gradient(compiled, a, b), compute_with_gradient(criterion, a, b)
            )


@pytest.mark.slow
def test_export_and_onnx_with_dynamic_sizes(fmt):
    module, (a, b) = Matcher(fmt).eval(), make_pair(fmt, "cpu", 7, 3)
    sizes = {0: Dim("n")}, {0: Dim("m", min=2)}
    program = torch.export.export(module, (a.detach(), b), dynamic_shapes=sizes)
    a, b = (x.detach() for x in make_pair(fmt, "cpu", 12, 9))
    a[0], a[1, 2], a[2, 2], a[3, 0] = b[0], 0, -1, np.nan
    assert_close(program.module()(a, b), module(a, b), equal_nan=True)

    onnxruntime = import_onnxruntime()
    model = torch.onnx.export(program, optimize=True, verbose=False).model_proto
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for first in a, a[4:], a[:3] * torch.tensor([1e-6] * 4 + [1] * (fmt == RAD)):
        actual = session.run(None, {"a": first.numpy(), "b": b.numpy()})
        assert_close(tuple(map(torch.tensor, actual)), module(first, b), equal_nan=True)


def test_function_transforms(fmt, device):
    a, b = make_pair(fmt, device)
    criterion = ik.nn.IoULoss("giou", fmt=fmt, reduction="sum")
    per_pair = ik.giou.gradient(a, b, fmt=fmt)
    assert_close(torch.func.grad(criterion)(a, b), per_pair)
    assert_close(torch.vmap(torch.func.grad(criterion))(a, b), per_pair)
    assert_close(torch.func.jacrev(lambda x: ik.giou(x, b, fmt=fmt))(a).sum(0), -per_pair)
    rows = torch.vmap(lambda x: ik.giou.pairwise(x[None], b, fmt=fmt)[0])(a)
    assert_close(rows, ik.giou.pairwise(a, b, fmt=fmt))


@on_eager_backends
def test_second_derivatives(torch_backend, fmt):
    a, b = make_pair(fmt, torch_backend.device, 4, dtype=torch.float64)
    direction = torch.tensor(np.random.default_rng(0).normal(size=a.shape), device=a.device)
    loss = ik.giou.loss(a, b, fmt=fmt, reduction="sum")
    (first,) = torch.autograd.grad(loss, a, create_graph=True)
    (second,) = torch.autograd.grad(first, a, direction)
    forward, backward = (ik.giou.gradient(a + h * direction, b, fmt=fmt) for h in (1e-6, -1e-6))
    assert_close(second, (forward - backward) / 2e-6)


@on_eager_backends
def test_backward_twice_checkpoints_and_inference(torch_backend, fmt):
    a, b = make_pair(fmt, torch_backend.device)
    criterion = ik.nn.IoULoss("giou", fmt=fmt)
    value, expected = compute_with_gradient(criterion, a, b)
    loss = criterion(a, b)
    loss *= 1
    for _ in range(2):
        loss.backward(retain_graph=True)
    for reentrant in False, True:
        checkpoint(criterion, a, b, use_reentrant=reentrant).backward()
    assert_close(a.grad, 4 * expected)
    with torch.inference_mode():
        assert_close(criterion(a.clone(), b), value)


def test_the_meta_device(fmt):
    a, b = make_pair(fmt, "meta", 7, 3)
    matrix, loss = Matcher(fmt)(a, b)
    (matrix.sum() + loss).backward()
    assert (matrix.shape, a.grad.shape, a.grad.is_meta) == ((7, 3), a.shape, True)


@on_eager_backends
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_mixed_precision_step_on_300_pixel_boxes(torch_backend, fmt, dtype):
    """Their areas overflow float16."""
    device, width = torch_backend.device, 4 + (fmt == RAD)
    target = torch.tensor([[400, 400, 300, 300, 0.3]], device=device)[:, :width]
    head = torch.nn.Linear(1, width, device=device)
    head.weight.data.zero_()
    head.bias.data = torch.tensor([380, 430, 320, 280, 0.1], device=device)[:width]
    optimizer = torch.optim.SGD([head.bias], lr=torch.tensor(1.0))
    scaler = torch.amp.GradScaler(device, init_scale=1024)
    before = head.bias.detach().clone()
    with torch.autocast(device, dtype):
        pred = head(torch.ones(1, 1, device=device))
        loss = ik.ciou.loss(pred, target, fmt=fmt)
    assert (pred.dtype, loss.dtype) == (dtype, torch.float32)
    assert_close(loss, ik.ciou.loss(pred.float(), target, fmt=fmt))
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 1024
    expected = ik.ciou.gradient(pred.float(), target, fmt=fmt)[0]
    assert_close(before - head.bias.detach(), expected, rtol=0.01, atol=3e-5)


def test_copies(fmt):
    module, (a, b) = Matcher(fmt), make_pair(fmt, "cpu")
    for clone in pickle.loads(pickle.dumps(module)), copy.deepcopy(module):
        assert_close(clone(a, b), module(a, b))
