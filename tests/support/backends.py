"""One interface over NumPy and torch, so that a test runs on every back end."""

from importlib import import_module
from importlib.util import find_spec

import numpy as np


def has_cuda():
    return find_spec("torch") is not None and import_module("torch").cuda.is_available()


class NumpyBackend:
    def make_array(self, values, dtype="float64"):
        return np.array(values, dtype)

    def to_numpy(self, result):
        assert isinstance(result, np.ndarray | np.floating)
        return np.asarray(result)

    def run(self, method, a, b, dtype="float64", **options):
        if "weight" in options:
            options["weight"] = self.make_array(options["weight"], dtype)
        return self.to_numpy(
            method(self.make_array(a, dtype), self.make_array(b, dtype), **options)
        )


class TorchBackend(NumpyBackend):
    def __init__(self, device):
        self._torch = import_module("torch")  # the NumPy tests also run without torch
        self.device = device

    def make_array(self, values, dtype="float64"):
        tensor = self._torch.tensor(np.array(values), device=self.device)
        return tensor.to(getattr(self._torch, dtype))

    def to_numpy(self, result):
        assert result.device.type == self.device
        return result.detach().cpu().numpy()

    def compute_gradients(self, method, a, b, dtype="float64", upstream=1.0, **options):
        """Autograd's gradients of sum(upstream * method(a, b)) in a and b."""
        a, b = (self.make_array(x, dtype).requires_grad_() for x in (a, b))
        if "weight" in options:
            options["weight"] = self.make_array(options["weight"], dtype)
        result = method(a, b, **options)
        result.backward(self.make_array(upstream).to(result.dtype).expand_as(result))
        assert a.grad.dtype == b.grad.dtype == a.dtype
        return self.to_numpy(a.grad.double()), self.to_numpy(b.grad.double())
