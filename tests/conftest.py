import gc
import os
from contextlib import ExitStack

import pytest
from hypothesis import settings

from ioukit._utils import switch
from tests.support.backends import NumpyBackend, TorchBackend, has_cuda
from tests.support.dependencies import import_triton

pytest_plugins = ["tests.support.skip_missing"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=150)
settings.load_profile("seeded")

# The compilers allocate heavily, and each full collection traverses all of torch.
gc.set_threshold(200_000)

# Triton reads this when it is imported.
if not has_cuda():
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


@pytest.fixture
def force_path():
    """Return a function that sets fields of the internal switch until the test ends."""
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(switch.force_path(**settings))


def _select_backend(name, force_path):
    if name == "numpy":
        return NumpyBackend()
    if name == "cuda" and not has_cuda():
        pytest.skip("needs a CUDA device")
    backend = TorchBackend("cuda" if name == "cuda" else "cpu")
    if name in ("interpreted", "real tiles"):
        if has_cuda():
            pytest.skip("the cuda backend runs the same kernels")
        import_triton()
        force_path(cpu_tensors="triton", large_tiles=name == "interpreted")
    elif name in ("operations", "chunked"):
        force_path(cpu_tensors="chunks" if name == "chunked" else name)
    return backend


@pytest.fixture(params=["numpy", *TORCH_BACKENDS])
def backend(request, force_path):
    """Each back end and execution mode."""
    return _select_backend(request.param, force_path)


@pytest.fixture(params=TORCH_BACKENDS)
def torch_backend(request, force_path):
    return _select_backend(request.param, force_path)
