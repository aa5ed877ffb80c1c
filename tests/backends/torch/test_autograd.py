"""The fused path behaves like any other torch operation."""

import copy
import pickle
import tracemalloc

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close
from torchvision import ops, tv_tensors

import ioukit as ik
from ioukit._backends.torch import interpreter
from tests.support.box_oracle import make_random_boxes

TARGET = torch.tensor(make_random_boxes(9, 1), dtype=torch.float32)


@pytest.fixture
def pred():
    return torch.tensor(make_random_boxes(9, 0), dtype=torch.float32, requires_grad=True)


@pytest.fixture
def expected(pred):
    return torch.autograd.grad(ops.generalized_box_iou_loss(pred, TARGET, "mean"), pred)[0]


def compute_loss(pred):
    return ik.giou.loss(pred, TARGET)


def test_cpu_tensors_take_the_fused_path(pred, expected, monkeypatch):
    monkeypatch.delattr(interpreter, "run")
    ground_truth = tv_tensors.BoundingBoxes(TARGET, format="XYXY", canvas_size=(9, 9))
    ik.giou.loss(torch.nn.Parameter(pred), ground_truth, normalizer=torch.tensor(9)).backward()
    ik.giou.pairwise(pred, TARGET).diagonal().mean().backward()
    assert_close(pred.grad, -expected)


def test_backward_twice(pred, expected):
    value = compute_loss(pred)
    (3 * value).backward(retain_graph=True)
    assert_close(pred.grad, 3 * expected)
    value.backward()
    assert_close(pred.grad, 4 * expected)
    with pytest.raises(RuntimeError, match="second time"):
        value.backward()


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_results_can_be_changed_in_place(pred, expected, reduction):
    value = ik.giou.loss(pred, TARGET, reduction=reduction)
    value *= 2
    value.mean().backward()
    assert_close(pred.grad, 2 * expected)


def test_changing_an_input_before_backward_is_caught(pred):
    boxes = pred.clone()
    value = compute_loss(boxes)
    boxes += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.backward()


def test_one_tensor_as_both_arguments(pred):
    (reference,) = torch.autograd.grad(ops.box_iou(pred, pred).sum(), pred)
    for create_graph in False, True:
        total = ik.iou.pairwise(pred, pred).sum()
        assert_close(torch.autograd.grad(total, pred, create_graph=create_graph)[0], reference)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_graph_without_grad_mode(pred, mode):
    with mode():
        assert not compute_loss(pred).requires_grad


def test_other_devices_use_torch_operations(pred):
    a = pred.detach().to("meta").requires_grad_()
    assert ik.ciou.pairwise(a, a[:2]).shape == (9, 2)
    assert ik.ciou.gradient(a, a).is_meta
    ik.ciou.loss(a, a, weight=2, normalizer=torch.tensor(3)).backward()
    assert a.grad.shape == (9, 4)


def test_function_transforms(pred, expected):
    assert_close(torch.func.grad(compute_loss)(pred), expected)
    assert_close(torch.vmap(ik.giou)(pred, TARGET), ik.giou(pred, TARGET))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode(pred, expected):
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(compute_loss(forward_ad.make_dual(pred, TARGET))).tangent
    assert_close(tangent, (expected * TARGET).sum())


def test_compile_without_a_graph_break(pred, expected):
    torch.compile(compute_loss, backend="aot_eager", fullgraph=True)(pred).backward()
    assert_close(pred.grad, expected)


@pytest.mark.slow
def test_a_new_normalizer_does_not_recompile(pred):
    def normalized(pred, count):
        return ik.iou.loss(pred, TARGET, normalizer=count)

    compiled = torch.compile(normalized, backend="aot_eager", fullgraph=True)
    for count in range(2, 14):  # past the limit on recompiles
        assert_close(compiled(pred, count + 0.5), normalized(pred, count + 0.5))


def test_export_with_a_symbolic_normalizer(pred):
    class Loss(torch.nn.Module):
        def forward(self, a, b):
            return ik.iou.loss(a, b, normalizer=a.shape[0])

    sizes = [{0: torch.export.Dim("n", min=2)}] * 2
    exported = torch.export.export(Loss(), (pred.detach(), TARGET), dynamic_shapes=sizes).module()
    assert_close(exported(pred[:5], TARGET[:5]), ik.iou.loss(pred[:5], TARGET[:5]))


@pytest.mark.parametrize("method", [ik.giou, ik.giou.pairwise, ik.giou.loss])
def test_an_upstream_gradient_without_storage(pred, method):
    """The backward of sgn, and so the second backward of an L1 loss, sends such zeros."""
    method(pred, TARGET).sgn().sum().backward()
    assert not pred.grad.any()


def test_compiled_modules_keep_their_own_measures(pred):
    for measure in ik.iou, ik.ios:
        module = ik.nn.IoULoss(measure)
        compiled = torch.compile(module, backend="eager", fullgraph=True)
        assert_close(compiled(pred, TARGET), module(pred, TARGET))


def test_measures_and_modules_pickle(pred):
    module = ik.nn.IoULoss(ik.ciou.using(gate=0.9), mode="log")
    for clone in pickle.loads(pickle.dumps(module)), copy.deepcopy(module):
        assert repr(clone) == repr(module)
        assert clone(pred, TARGET) == module(pred, TARGET)
    assert pickle.loads(pickle.dumps(ik.giou)) is ik.giou
    assert b"ioukit._" not in pickle.dumps(module)


def test_a_matrix_allocates_only_its_output():
    a, b = (torch.tensor(make_random_boxes(n, n), requires_grad=True) for n in (2000, 1500))
    ik.ciou.pairwise(a[:2], b[:2]).sum().backward()
    tracemalloc.start()  # NumPy, which allocates for the kernels, reports to it
    try:
        matrix = ik.ciou.pairwise(a, b)
        matrix.sum().backward()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert matrix.nbytes <= peak < matrix.nbytes + 1000 * (len(a) + len(b))
