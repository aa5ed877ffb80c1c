"""The adapters on every detector that Transformers' table of losses serves."""

import inspect
import pickle
import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.loss.loss_utils import LOSS_MAPPING

import ioukit as ik
from ioukit.compat.transformers import set_loss, set_matcher
from tests.support.adapters import (
    assert_pickle_is_public,
    compute_relative_errors,
    copy_and_adapt,
    make_copies,
    record_warnings,
)
from tests.support.detr_models import LABELS, build_detr, run_forward
from tests.support.slow_parameters import mark_slow_except

# A key such as "ForObjectDetection" serves DETR, and each model without an entry of its own.
MODEL_NAMES = [
    re.sub("^For", "DetrFor", key).removesuffix("ForObjectDetection")
    for key, function in LOSS_MAPPING.items()
    if "pred_boxes" in inspect.signature(function).parameters
] + ["TableTransformer", "Yolos"]
parametrize_models = pytest.mark.parametrize(
    "name", mark_slow_except(MODEL_NAMES, "DFine", "RfDetr")
)


def adapt_model(model, loss="giou", measure="giou"):
    return copy_and_adapt(copy_and_adapt(model, set_loss, loss), set_matcher, measure)


def compute_total_loss(model):
    return run_forward(model).loss


def sum_overlap_terms(model):
    return sum(value for key, value in run_forward(model).loss_dict.items() if "giou" in key)


@parametrize_models
def test_giou_matches_the_original(name):
    original = build_detr(name)
    model = adapt_model(original)
    assert record_warnings(lambda: run_forward(model))[1] == []
    assert max(compute_relative_errors(model, original, compute_total_loss)) < 1e-5
    assert max(compute_relative_errors(model, original, sum_overlap_terms)) < 1e-5
    assert list(model.state_dict()) == list(original.state_dict())


@parametrize_models
def test_each_adapter_changes_only_its_part(name):
    original = build_detr(name)
    before = run_forward(original).loss_dict
    after = run_forward(copy_and_adapt(original, set_loss, "eiou")).loss_dict
    assert list(after) == list(before)
    changed_keys = [key for key in before if not torch.isclose(after[key], before[key])]
    assert changed_keys == [key for key in before if key.startswith("loss_giou")]
    # Other matches change some L1 term, and the loss stays GIoU.
    measure = ik.measure(lambda a, b: 99 * ik.piou(a, b) + 5 * a.size)
    actual = run_forward(copy_and_adapt(original, set_matcher, measure)).loss_dict
    assert not all(torch.isclose(actual[x], before[x]) for x in before if "loss_bbox" in x)
    torch.testing.assert_close(
        actual, run_forward(adapt_model(original, "giou", measure)).loss_dict
    )


@pytest.mark.parametrize("name", mark_slow_except(["DFine", "Deimv2", "RfDetr"], "RfDetr"))
def test_batch_without_targets_and_copies(name):
    original, labels = build_detr(name), [LABELS[1]] * 3
    model = adapt_model(original)
    assert (
        max(compute_relative_errors(model, original, lambda m: run_forward(m, labels).loss)) < 1e-5
    )
    model = adapt_model(original, "eiou", "diou")
    expected = compute_total_loss(model)
    assert_pickle_is_public(model.loss_function)
    original.loss_function = pickle.loads(pickle.dumps(model.loss_function))
    # RF-DETR's backbone holds local functions, so Transformers cannot pickle it.
    for model_copy in original, *([] if name == "RfDetr" else make_copies(model)):
        torch.testing.assert_close(compute_total_loss(model_copy), expected)


class ShapeRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.shapes.add(tuple(result.shape[:2]))
        return result


@pytest.mark.parametrize("setter", [set_loss, set_matcher])
@pytest.mark.parametrize(
    ("name", "pair_count"), [pytest.param("DFine", 7, marks=pytest.mark.slow), ("RfDetr", 21)]
)
def test_no_matrix_of_matched_pairs_is_built(setter, name, pair_count):
    original = build_detr(name)
    for model in original, copy_and_adapt(original, setter, "giou"):
        run_forward(model)  # checks the rules
        with ShapeRecorder() as recorder:
            run_forward(model)
        assert ((pair_count, pair_count) in recorder.shapes) == (model is original)
