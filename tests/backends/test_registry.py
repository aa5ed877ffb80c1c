"""Back-end selection, and the conversion of inputs to arrays."""

import inspect
from collections import deque

import numpy as np
import pytest
import torch

import ioukit as ik
from ioukit._backends import get_backend
from ioukit._backends.protocol import Backend

BOXES = np.array([[0.0, 0, 2, 2], [1, 1, 3, 3]])


@pytest.mark.parametrize(
    ("protocol", "implementation"),
    [
        (Backend, get_backend([])),
        (Backend, get_backend(torch.ones(1))),
    ],
)
def test_each_implementation_accepts_the_protocols_arguments(protocol, implementation):
    methods = [x for x in inspect.getmembers(protocol, inspect.isfunction) if x[0][0] != "_"]
    assert methods
    for name, method in methods:
        arguments = list(inspect.signature(method).parameters)[1:]
        inspect.signature(getattr(implementation, name)).bind(*arguments)  # raises on a mismatch


def test_to_numpy_detaches_and_upcasts_bfloat16():
    x = torch.tensor([1.5], dtype=torch.bfloat16, requires_grad=True)
    np.testing.assert_array_equal(get_backend(x).to_numpy(x), np.float32([1.5]), strict=True)


MASKED_CALLS = {
    "a": lambda mask: ik.iou(mask(BOXES), BOXES),
    "b": lambda mask: ik.iou.best(BOXES, mask(BOXES))[0],
    "weight": lambda mask: ik.iou.loss(BOXES, BOXES[::-1], weight=mask(np.ones(2))),
    "scores": lambda mask: ik.nms(BOXES, mask(np.ones(2))),
    "groups": lambda mask: ik.soft_nms(BOXES, [1, 2], groups=mask(np.arange(2)))[1],
    "points": lambda mask: ik.convert(BOXES, "ltrb", "xyxy", points=mask(BOXES[:, :2])),
}


@pytest.mark.parametrize("container", [np.ma.asarray, list, tuple, deque])
@pytest.mark.parametrize("name", MASKED_CALLS)
def test_masked_entries_are_refused(name, container):
    call = MASKED_CALLS[name]
    with pytest.raises(ValueError, match=f"^{name} has masked entries"):
        call(lambda x: container(np.ma.masked_equal(x, x.flat[-1])))
    unmasked = call(lambda x: container(np.ma.array(x, mask=False)))
    np.testing.assert_array_equal(unmasked, call(np.asarray))


def test_a_masked_constant_in_nested_lists_is_refused():
    with pytest.raises(ValueError, match="a has masked entries"):
        ik.iou([[BOXES[0], [0, 0, np.ma.masked, 1]]], BOXES)


def test_a_list_of_tensors_that_need_a_gradient_is_named():
    with pytest.raises(TypeError, match="pred must be one array or tensor"):
        ik.iou.loss(list(torch.ones(2, 4, requires_grad=True)), [[0, 0, 1, 1]] * 2)
