"""The back ends' lowering tables cover the same operations."""

from ioukit._backends.cpu.codegen import lowering as cpu_lowering
from ioukit._graph.operations import Op
from tests.support.dependencies import import_triton


def test_triton_lowers_each_cpu_primitive():
    import_triton()
    from ioukit._backends.torch.triton import source as triton_source

    assert cpu_lowering.LOWERINGS.keys() - triton_source.LOWERINGS.keys() <= {Op.BROADCAST_LIKE}
