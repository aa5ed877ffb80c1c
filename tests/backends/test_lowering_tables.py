"""The back ends' lowering tables cover the same operations."""

import pytest

from ioukit._backends.cpu.codegen import lowering as cpu_lowering
from ioukit._graph.operations import Op


def test_triton_lowers_each_cpu_primitive():
    triton_source = pytest.importorskip("ioukit._backends.torch.triton.source")
    assert cpu_lowering.LOWERINGS.keys() - triton_source.LOWERINGS.keys() <= {Op.BROADCAST_LIKE}
