"""Marks for tests of the Triton kernels."""

import pytest
import torch

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
on_triton = pytest.mark.parametrize(
    "torch_backend", ["real tiles", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True
)
