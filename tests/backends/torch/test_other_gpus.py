"""GPUs that Triton cannot compile for, AMD's and Apple's, each imitated on the CPU."""

import sys
import warnings
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import ioukit as ik
from ioukit._backends.torch import device_autograd, execution
from tests.support.shape_oracle import RAD, make_random_shapes

CUDA = torch.device("cuda", 0)
needs_triton = pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux only")


@pytest.fixture
def has_triton(monkeypatch):
    """The check with an empty cache, and with its operands on the CPU."""
    monkeypatch.setattr(torch, "ones", lambda *size, device, ones=torch.ones, **_: ones(*size))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (11, 0))
    monkeypatch.delenv("IOUKIT_DISABLE_TRITON", raising=False)
    device_autograd._probe_triton.cache_clear()
    with warnings.catch_warnings(action="error"):
        yield device_autograd.has_triton
    device_autograd._probe_triton.cache_clear()


def test_missing_triton_selects_torch_operations_silently(has_triton, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert not has_triton(CUDA)
    assert not has_triton(torch.device("mps"))


@needs_triton
@pytest.mark.parametrize(("value", "expected"), [("1", False), ("0", True), ("", True)])
def test_environment_variable_disables_triton(has_triton, monkeypatch, value, expected):
    launch = mock.Mock()
    monkeypatch.setattr("ioukit._backends.torch.triton.launch.launch_kernel", launch)
    monkeypatch.setenv("IOUKIT_DISABLE_TRITON", value)
    assert has_triton(CUDA) == launch.called == expected


@needs_triton
def test_compile_error_selects_torch_operations_with_one_warning(has_triton, monkeypatch):
    launch = mock.Mock(side_effect=RuntimeError("Value 'sm_110a' is not defined"))
    monkeypatch.setattr("ioukit._backends.torch.triton.launch.launch_kernel", launch)
    with pytest.warns(RuntimeWarning, match="(?s)cuda:0.*IOUKIT_DISABLE_TRITON.*sm_110a"):
        assert not has_triton(CUDA)
    assert not has_triton(CUDA)


@needs_triton
@pytest.mark.parametrize(("is_aligned", "expected_count"), [(True, 2), (False, 1)])
def test_rocm_selects_the_binary_for_each_aligned_result(monkeypatch, is_aligned, expected_count):
    from ioukit._backends.torch.triton import source

    monkeypatch.setattr(torch.version, "hip", "7.1")
    monkeypatch.setattr(source.triton.runtime, "driver", mock.Mock())
    x, bind, builder = torch.ones(1), mock.Mock(), source.KernelBuilder(torch.float32)
    monkeypatch.setattr(torch.cuda, "current_device", x.get_device)
    builder.emit_line(f"tl.store({builder.add_pointer('result', is_aligned)}, 0)")
    kernel = builder.load_kernel()._replace(function={(1,): bind})
    for _ in range(2):
        source.launch_kernel(kernel, 1, 4, x)
    assert bind.call_count == expected_count


@needs_triton
@pytest.mark.parametrize(("hip_version", "warp_size"), [(None, 32), ("7.1", 64)])
def test_rotated_soft_nms_has_one_thread_for_each_column(monkeypatch, hip_version, warp_size):
    from ioukit._backends.torch.triton import soft_nms
    from ioukit._measure import get_formula
    from ioukit._measure.programs import get_pair_program

    launch = mock.Mock()
    monkeypatch.setattr(torch.version, "hip", hip_version)
    monkeypatch.setattr(soft_nms, "launch_kernel", launch)
    program = get_pair_program(get_formula(ik.iou).key, RAD)
    soft_nms.decay_scores(program, (), torch.ones(3, 5), torch.ones(3), None, 0.0, 3)
    assert launch.call_args.args[2] * warp_size == 256


class Float32DeviceTensor(torch.Tensor):
    """Reports the meta device, and holds its values on the CPU."""

    def __new__(cls, values):
        assert values.dtype != torch.float64, "this device has no float64"
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, values.stride(), dtype=values.dtype, device="meta"
        )
        tensor.values_on_host = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), options=None):
        return Float32Device().__torch_dispatch__(function, types, arguments, options)


class Float32Device(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        options = dict(options or {})
        is_on_device = any(isinstance(x, Float32DeviceTensor) for x in tree_leaves(arguments))
        if options.get("device"):
            is_on_device, options["device"] = options["device"].type == "meta", "cpu"
        arguments = tree_map_only(Float32DeviceTensor, lambda x: x.values_on_host, arguments)
        result = function(*arguments, **options)
        return tree_map_only(torch.Tensor, Float32DeviceTensor, result) if is_on_device else result


@pytest.mark.parametrize("method", [ik.iou, ik.iou.pairwise, ik.iou.loss])
@pytest.mark.parametrize("fmt", [pytest.param(RAD, marks=pytest.mark.slow), "polygon"])
def test_device_without_float64_keeps_the_precision_of_thin_shapes(monkeypatch, method, fmt):
    monkeypatch.setattr(execution, "has_float64", lambda x: not x.is_meta)
    boxes = make_random_shapes(5, 0, RAD) * [100, 100, 0, 0, 1] + [0, 0, 900, 0.5, 0]
    shifted = boxes.copy()
    shifted[:, :2] += 200 * np.stack([np.cos(boxes[:, 4]), np.sin(boxes[:, 4])], 1)
    a, b = (torch.tensor(ik.convert(x, RAD, fmt)).float() for x in (boxes, shifted))
    compute = partial(method, fmt=fmt)

    expected = compute(reference := a.double().requires_grad_(), b.double())
    expected.sum().backward()
    with Float32Device():
        actual = compute(a.requires_grad_().to("meta"), b.to("meta"))
        assert actual.is_meta
        actual.sum().backward()
        actual = actual.cpu()
    assert_close(actual, expected.float(), atol=1e-6, rtol=0)
    assert_close(a.grad, reference.grad.float(), atol=1e-4, rtol=1e-4)
