import gc
import importlib
import os

import pytest
import torch
from hypothesis import settings

from ioukit._backends.torch import cpu_autograd, device_autograd, device_plans, internals
from ioukit._measure.plans import PlanCache
from tests.support.backends import NumpyBackend, TorchBackend

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=150)
settings.load_profile("seeded")

# The compilers allocate heavily, and each full collection traverses all of torch.
gc.set_threshold(200_000)

# Triton reads this when it is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

TORCH_BACKENDS = [
    "fused",
    "operations",
    "interpreted",
    "chunked",
    pytest.param("cuda", marks=pytest.mark.cuda),
]


def pytest_configure(config):
    # Triton's interpreter computes with NumPy, which warns on overflow and NaN in any lane.
    config.addinivalue_line("filterwarnings", "ignore::RuntimeWarning:triton.runtime.interpreter")


@pytest.fixture(scope="session", autouse=True)
def _isolate_kernel_cache(tmp_path_factory):
    """An explicit IOUKIT_CACHE_DIR is kept, so that repeated runs skip compilation."""
    directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share it
        directory = directory.parent
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(
            "IOUKIT_CACHE_DIR", os.environ.get("IOUKIT_CACHE_DIR", str(directory / "kernels"))
        )
        yield


def _choose_large_tile(program, is_flat, has_sums):
    from ioukit._backends.torch.triton.loop import Tile

    return Tile(1, 1024, 4) if is_flat else Tile(128, 128, 4)


def _use_device_plans(monkeypatch):
    """Plan CPU tensors as CUDA's are, under cache keys that no other test has."""
    find, add, test_key = PlanCache.find, PlanCache.add, object()
    monkeypatch.setattr(cpu_autograd, "make_plan", device_plans.make_plan)
    monkeypatch.setattr(PlanCache, "find", lambda self, key, x: find(self, (test_key, key), x))
    monkeypatch.setattr(PlanCache, "add", lambda self, key, *xs: add(self, (test_key, key), *xs))


def _select_backend(name, monkeypatch):
    if name == "numpy":
        return NumpyBackend()
    if name == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    on_triton = name in ("interpreted", "real tiles")
    if on_triton or name in ("operations", "chunked"):
        monkeypatch.setattr(cpu_autograd, "can_run", lambda tensors: False)
    if on_triton or name == "chunked":  # CPU tensors stand in for an accelerator's
        monkeypatch.setattr(device_autograd, "can_run", internals.is_eager)
    if on_triton:
        if torch.cuda.is_available():
            pytest.skip("the cuda backend runs the same kernels")
        pytest.importorskip("triton")
        monkeypatch.setattr(device_autograd, "has_triton", lambda device: True)
        _use_device_plans(monkeypatch)
        importlib.import_module("ioukit._backends.torch.triton.launch")._plan_launch.cache_clear()
    if name == "interpreted":  # its time is proportional to the block count
        monkeypatch.setattr("ioukit._backends.torch.triton.launch.choose_tile", _choose_large_tile)
        monkeypatch.setattr(
            "ioukit._backends.torch.triton.launch.choose_matrix_tile",
            lambda program: _choose_large_tile(program, False, False),
        )
        # It takes seconds for each launch of a longer program. test_triton.py runs one.
        monkeypatch.setattr("ioukit._backends.torch.unroll.MAX_STEP_COUNT", 3200)
    return TorchBackend("cuda" if name == "cuda" else "cpu")


@pytest.fixture(params=["numpy", *TORCH_BACKENDS])
def backend(request, monkeypatch):
    """Each back end and execution mode."""
    return _select_backend(request.param, monkeypatch)


@pytest.fixture(params=TORCH_BACKENDS)
def torch_backend(request, monkeypatch):
    return _select_backend(request.param, monkeypatch)
