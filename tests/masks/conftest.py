import numpy as np
import pytest
import torch

import ioukit as ik


class Encoding:
    """One way to pass masks, and the arrays that go with them."""

    def __init__(self, name):
        self.name, self.fmt = name, "rle" if name == "rle" else "mask"
        self.device = {"tensor": "cpu", "device": "cpu", "cuda": "cuda"}.get(name)

    def make_array(self, values):
        return (
            np.asarray(values) if self.device is None else torch.tensor(values, device=self.device)
        )

    def encode(self, bitmaps):
        if self.name == "rle":
            return ik.convert(bitmaps, "mask", "rle")
        return self.make_array(bitmaps.astype(float) if self.name == "float" else bitmaps)

    def to_numpy(self, result):
        if self.device is None:
            assert isinstance(result, np.ndarray | np.generic)
            return result
        assert result.device.type == self.device
        return result.cpu().numpy()


@pytest.fixture(
    params=[
        "array",
        "rle",
        "float",
        "tensor",
        "device",
        pytest.param("cuda", marks=pytest.mark.cuda),
    ]
)
def encoding(request, force_path):
    """Small blocks and chunks, so that small inputs cross their boundaries."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    force_path(small_blocks=True, cpu_tensors="chunks" if request.param == "device" else "kernels")
    return Encoding(request.param)
