"""Tests specific to accelerators. The parity tests also run on these code paths."""

import inspect
import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import ioukit as ik
from ioukit._backends.torch import chunks, device_autograd, device_plans, interpreter
from ioukit._backends.torch.job import Job
from ioukit._measure import get_formula
from ioukit._measure.programs import get_pair_program
from tests.support.backends import TorchBackend
from tests.support.box_oracle import make_random_boxes
from tests.support.dependencies import import_triton
from tests.support.shape_oracle import RAD, make_random_shapes, make_star_polygons
from tests.support.triton_marks import needs_cuda, on_triton


@pytest.mark.parametrize(
    "group",
    [
        "sizes",
        *[
            pytest.param(group, marks=pytest.mark.slow)
            for group in (
                "shapes",
                "options",
                "searches",
                "suppression",
                "quadrilaterals",
                "oriented_boxes",
                "assignment",
                "padded_nms",
                "measures",
                "poses",
            )
        ],
    ],
)
def test_kernels_compile_for_sm_90(group, tmp_path):
    import_triton()
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.support.compile_for_gpu", group]
    process = subprocess.run(command, cwd=Path(__file__).parents[3], env=env, capture_output=True)
    assert process.returncode == 0, process.stderr.decode()
    kernels = json.loads(process.stdout)
    assert len(kernels) >= 2
    for kernel in kernels:
        assert kernel["bytes"]
        assert ".target sm_90" in kernel["ptx"]
        # Each would make a result differ from the CPU's, or from run to run.
        assert not re.search(r"\b(div\.full|(?!rcp)\w+\.approx|atom|red)\.", kernel["ptx"])
        # Only the refinement of a reciprocal may fuse a multiplication with an addition.
        assert kernel["ptx"].count("fma.rn") == 4 * kernel["ptx"].count("rcp.approx")


@on_triton
@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((1100,), (1100,)),
        ((600,), (1,)),
        ((1,), (1,)),
        ((35, 1), (1, 70)),
        ((1, 70), (35, 70)),
        ((2, 17, 1), (2, 1, 33)),
        ((2, 1, 3, 1), (1, 2, 1, 3)),
    ],
    ids=str,
)
def test_tiles_and_their_sums(torch_backend, a_shape, b_shape, monkeypatch):
    a, b = make_random_boxes(a_shape, 0), make_random_boxes(b_shape, 1)
    upstream = np.random.default_rng(0).normal(size=np.broadcast_shapes(a_shape, b_shape))
    monkeypatch.delattr(interpreter, "run")
    assert_allclose(torch_backend.run(ik.iou, a, b), ik.iou(a, b), rtol=0, atol=0)
    assert_allclose(torch_backend.run(ik.iou.loss, a, b), ik.iou.loss(a, b))
    actual = torch_backend.compute_gradients(ik.iou, a, b, upstream=upstream)
    for gradient, (x, y) in zip(actual, [(a, b), (b, a)], strict=True):
        per_pair = torch.tensor(-ik.iou.gradient(x, y) * upstream[..., None])
        assert_allclose(gradient, per_pair.sum_to_size(x.shape), atol=1e-12)


@on_triton
@pytest.mark.parametrize(("rows", "columns"), [(35, 70), (1, 70), (35, 1), (1, 1)])
def test_strided_matrices_match_the_cpu_kernel_bitwise(torch_backend, rows, columns):
    a, b = (make_random_boxes(2 * n, n).astype("f4") for n in (rows, columns))
    first, second = (
        torch_backend.make_array(a.T, "float32").T[::2],
        torch_backend.make_array(b, "float32")[1::2],
    )
    actual = torch_backend.to_numpy(ik.ciou.pairwise(first, second))
    assert np.array_equal(actual, ik.ciou.pairwise(a[::2], b[1::2]))


class LargestTensor(TorchDispatchMode):
    max_numel = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.max_numel = max(self.max_numel, result.numel())
        return result


def test_polygons_are_chunked(force_path):
    force_path(small_blocks=True)
    a, b = make_star_polygons(11, 6, 0), make_star_polygons(17, 9, 1)
    job = Job(get_pair_program(get_formula(ik.giou).key, "polygon"), (), (11, 17))
    operands = [torch.tensor(x, requires_grad=True) for x in (a[:, None], b)]
    with LargestTensor() as largest:
        actual = device_autograd.run_job(job, operands)
    assert 1000 < largest.max_numel <= 5000
    assert_allclose(actual.detach(), ik.giou.pairwise(a, b, fmt="polygon"), atol=1e-12)
    actual.sum().backward()
    expected = TorchBackend("cpu").compute_gradients(ik.giou.pairwise, a, b, fmt="polygon")
    for x, gradient in zip(operands, expected, strict=True):
        assert_allclose(x.grad.squeeze(), gradient, atol=1e-12)


@on_triton
def test_kernels_launch_inside_the_guard_of_their_tensors_device(torch_backend, monkeypatch):
    """This covers the device selection where there is no second GPU to observe it on."""
    from ioukit._backends.torch.triton.source import Kernel, launch_kernel

    tensor, events = torch_backend.make_array([1.0]), []

    @contextmanager
    def record_guard(x):
        assert x is tensor
        events.append("enter")
        yield
        events.append("exit")

    monkeypatch.setattr(torch.cuda, "device_of", record_guard)
    function = {(1,): lambda *arguments, **options: events.append("launch")}
    launch_kernel(Kernel(function, [0], {}), 1, 4, tensor)
    assert events == ["enter", "launch", "exit"]


def test_triton_still_launches_binaries_with_these_arguments():
    triton = import_triton()
    assert re.search(
        r"kernel\.run\(grid_0, grid_1, grid_2, stream, kernel\.function, kernel\.packed_metadata,"
        r"\s+launch_metadata,\s+\S+enter_hook,\s+\S+exit_hook,\s+\*bound_args\.values\(\)\)",
        inspect.getsource(triton.JITFunction.run),
    )


def test_a_repeated_launch_calls_the_binary_for_its_dtypes_and_device(monkeypatch):
    triton = import_triton()
    from ioukit._backends.torch.triton.source import Kernel, launch_kernel

    binary, x = mock.Mock(), torch.ones(1)
    bind = mock.Mock(return_value=binary)
    kernel = Kernel({(3,): bind}, [0], {})
    driver = mock.Mock(**{"active.get_current_stream.return_value": 77})
    monkeypatch.setattr(triton.runtime, "driver", driver)
    monkeypatch.setattr(torch.cuda, "current_device", x.get_device)
    for argument in x, x, x.double():
        launch_kernel(kernel, 3, 4, argument, 5)
    handles = 77, binary.function, binary.packed_metadata, None, None, None
    binary.run.assert_called_once_with(3, 1, 1, *handles, x, 5)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    launch_kernel(kernel, 3, 4, x, 5)
    assert (bind.call_count, binary.run.call_count) == (3, 1)


@on_triton
@pytest.mark.parametrize("scale", [1, 0, -2.5])
def test_a_reduced_loss_stores_its_gradients(torch_backend, scale, monkeypatch):
    from ioukit._backends.torch.triton import launch

    a, b, weight = make_random_boxes(600, 0), make_random_boxes(600, 1), np.arange(600) % 3
    a[:2] = np.nan  # the first has weight 0
    operands = [torch_backend.make_array(x).requires_grad_() for x in (a, b, weight, 7.0)]
    monkeypatch.setattr(launch, "run_job", mock.Mock(wraps=launch.run_job))
    loss = ik.iou.loss(*operands[:2], weight=operands[2], normalizer=operands[3])
    stored = torch.autograd.grad(loss * scale, operands[:2], retain_graph=True)
    assert launch.run_job.call_count == 1
    recomputed = torch.autograd.grad(loss * scale, operands[:2])
    assert launch.run_job.call_count == 2
    assert_close(stored, recomputed, equal_nan=True, rtol=1e-9, atol=1e-15)
    expected = ik.iou.gradient(a, b) * weight[:, None] * scale / 7
    assert_allclose(torch_backend.to_numpy(stored[0])[2:], expected[2:], atol=1e-15)
    assert not stored[0][0].any()


def make_plan(kind, *operands):
    program = get_pair_program(get_formula(ik.iou).key, "xyxy")
    return device_plans.make_plan(kind, program, operands, ())


@on_triton
def test_plans_compute_matching_calls_and_refuse_others(torch_backend):
    a, b = (
        torch_backend.make_array(make_random_boxes(count, count), "float32") for count in (3, 5)
    )
    host_a, host_b, scores = torch_backend.to_numpy(a), torch_backend.to_numpy(b), b[:, 0]
    matrix, batched = make_plan("matrix", a, b), make_plan("matrix", a[None], b[None])
    elementwise, total = make_plan("elementwise", a, a), make_plan("sum", a, a)
    suppress, limits = make_plan("nms", b, scores), (0.1, -np.inf, 9)
    for actual, expected in [
        (matrix(b[::2], a), ik.iou.pairwise(host_b[::2], host_a)),
        (batched(a.expand(2, 3, 4), b.expand(2, 5, 4))[1], ik.iou.pairwise(host_a, host_b)),
        (elementwise(a, b[:3]), ik.iou(host_a, host_b[:3])),
        (total(2, b, b), 2.5),
        (suppress(limits, b, scores), ik.nms(host_b, host_b[:, 0], 0.1)),
    ]:
        assert np.array_equal(torch_backend.to_numpy(actual), expected)
    for other in b.double(), b[:, :3], b[None], b[:0], b.to("meta"), host_b, b.as_subclass(Boxes):
        assert matrix(a, other) is elementwise(b, other) is total(1, b, other) is None
    assert matrix(a, b.clone().requires_grad_()) is batched(a[None], b.expand(2, 5, 4)) is None
    assert suppress(limits, b, scores[1:]) is suppress(limits, b[:0], scores[:0]) is None


@on_triton
def test_a_repeated_conversion_runs_its_plan_with_one_operand(torch_backend):
    boxes = make_random_boxes((2, 3), 0)
    expected = ik.convert(boxes, "xyxy", "cxcywh")
    for _ in range(2):
        actual = ik.convert(torch_backend.make_array(boxes), "xyxy", "cxcywh")
        assert np.array_equal(torch_backend.to_numpy(actual), expected)


class Boxes(torch.Tensor):
    pass


@on_triton
@pytest.mark.slow
@pytest.mark.parametrize(("measure", "vertex_counts"), [(ik.giou, (4, 4)), (ik.iou, (3, 4))])
def test_quadrilaterals_run_as_kernels(torch_backend, measure, vertex_counts, monkeypatch):
    a, b = (make_star_polygons(9, count, seed) for seed, count in enumerate(vertex_counts))
    b[0, 0], b[1] = np.nan, b[1, [0, 2, 1, 3]]  # invalid, and with crossing edges
    monkeypatch.delattr(chunks, "run_job")
    monkeypatch.delattr(interpreter, "run")
    actual = torch_backend.run(measure, a, b, fmt="polygon")
    assert_allclose(actual, measure(a, b, fmt="polygon"), rtol=0, atol=0)
    actual, _ = torch_backend.compute_gradients(measure.loss, a, b, fmt="polygon", reduction="sum")
    assert_allclose(actual, measure.gradient(a, b, fmt="polygon"), atol=1e-15)


def make_gpu_shapes(count, seed, fmt, device="cuda"):
    shapes = (
        make_random_boxes(count, seed) if fmt == "xyxy" else make_random_shapes(count, seed, fmt)
    )
    return torch.tensor(shapes, dtype=torch.float32, device=device)


def run_step(a, b, fmt):
    a = a.detach().requires_grad_()
    weight = torch.ones(len(a), device=a.device)
    loss = ik.giou.loss(a, b, fmt=fmt, weight=weight, normalizer=weight.sum())
    loss = loss + ik.diou.loss(a, b, fmt=fmt) + ik.iou.pairwise(a, b[:300], fmt=fmt).mean()
    return loss.detach(), torch.autograd.grad(loss, a)[0]


@pytest.mark.cuda
@needs_cuda
class TestOnADevice:
    @pytest.mark.parametrize("fmt", ["xyxy", RAD, "polygon"])
    def test_a_step_never_synchronizes_and_is_deterministic(self, fmt):
        a, b = make_gpu_shapes(3000, 0, fmt), make_gpu_shapes(3000, 1, fmt)
        first = run_step(a, b, fmt)
        torch.cuda.set_sync_debug_mode("error")
        try:
            second = run_step(a, b, fmt)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert_close(first, second, rtol=0, atol=0)

    @pytest.mark.parametrize("fmt", ["xyxy", RAD])
    def test_a_step_can_be_captured(self, fmt):
        a, b, replayed = (make_gpu_shapes(3000, seed, fmt) for seed in range(3))
        expected, graph = run_step(replayed, b, fmt), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):  # on a side stream, so the kernels must follow it
            actual = run_step(a, b, fmt)
        a.copy_(replayed)
        graph.replay()
        assert_close(actual, expected, rtol=0, atol=0)

    def test_a_device_other_than_the_current_one(self):
        if torch.cuda.device_count() < 2:
            pytest.skip("needs two CUDA devices")
        device = torch.device("cuda", (torch.cuda.current_device() + 1) % torch.cuda.device_count())
        a, b = make_gpu_shapes(99, 0, "xyxy", device), make_gpu_shapes(99, 1, "xyxy", device)
        assert device_autograd.has_triton(device)
        assert_close([x.cpu() for x in run_step(a, b, "xyxy")], run_step(a.cpu(), b.cpu(), "xyxy"))

    def test_more_than_2_to_the_31_results(self):
        if torch.cuda.mem_get_info()[0] < 12e9:
            pytest.skip("needs 12 GB")
        a, b = make_gpu_shapes(50_000, 0, "xyxy"), make_gpu_shapes(45_000, 1, "xyxy")
        assert torch.equal(ik.iou.pairwise(a, b)[-3:], ik.iou.pairwise(a[-3:], b))
