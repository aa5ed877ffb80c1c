"""The stored format of the adapters' hooks."""

import pickle

import pytest

from ioukit import compat
from ioukit.compat import ultralytics
from tests.support.adapters import ROOT, assert_pickle_is_public

# Changing a name or an attribute breaks stored models: increment the state version instead.
STORED_ATTRIBUTES = {
    "pair_loss": [],
    "unsupported_call": ["reason"],
    "torchvision.fcos_loss": ["head", "loss", "weight"],
    "torchvision.regression_loss": ["coder", "loss", "weight"],
    "torchvision.roi_heads_forward": ["heads", "loss", "weight"],
    "transformers.loss_function": ["original", "loss", "matcher"],
    "ultralytics.assigner_forward": ["assigner", "overlap"],
    "ultralytics.assigner_overlap": ["measure", "fmt"],
    "ultralytics.box_loss": ["module", "loss"],
    "ultralytics.criterion_update": ["model"],
    "ultralytics.init_criterion": ["model", "loss", "assigner"],
    "ultralytics.metric": ["measure"],
    "ultralytics.nms": ["measure"],
    "ultralytics.trainer": ["loss", "assigner"],
}


@pytest.mark.parametrize("name", STORED_ATTRIBUTES)
def test_stored_format_is_unchanged(name):
    hook = compat.restore_hook(name, 2)
    assert hook.__reduce__()[1] == (name, 2)
    assert list(getattr(hook, "__dataclass_fields__", [])) == STORED_ATTRIBUTES[name]


@pytest.mark.parametrize(("name", "version"), [("pair_loss", 3), ("unknown", 1)])
def test_hook_from_a_newer_release_raises(name, version):
    with pytest.raises(ValueError, match="Upgrade ioukit"):
        compat.restore_hook(name, version)


@pytest.mark.parametrize("name", ["retinanet", "transformers_hook"])
def test_old_pickle_is_stored_again_with_public_names(name):
    path = ROOT / "tests" / "stored" / "version_1" / f"{name}.pickle"
    assert_pickle_is_public(pickle.loads(path.read_bytes()))


def test_unknown_module_attribute_raises():
    with pytest.raises(AttributeError, match="no attribute 'set_matcher'"):
        _ = ultralytics.set_matcher
