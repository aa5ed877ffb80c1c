"""The pickled state of the modules in `ik.nn`."""

import pickle

import pytest
import torch

import ioukit as ik

on_modules = pytest.mark.parametrize(
    "module",
    [ik.nn.IoULoss(ik.inner(ik.giou, 0.8), mode="log"), ik.nn.WiseIoULoss(2).eval()],
    ids=lambda module: type(module).__name__,
)


@on_modules
def test_a_pickle_holds_public_names_and_a_version(module):
    data = pickle.dumps(module)
    assert b"ioukit._" not in data
    assert b"state_version" in data
    loaded, boxes = pickle.loads(data), torch.tensor([[[0.0, 0, 2, 2]], [[1, 0, 4, 2]]])
    assert vars(loaded).keys() == vars(module).keys()
    assert loaded(*boxes) == module(*boxes)


@on_modules
def test_a_newer_state_is_refused(module):
    with pytest.raises(ValueError, match="pickled by a newer ioukit: its state has version 99"):
        type(module)().__setstate__(module.__getstate__() | {"state_version": 99})
