"""Helpers for the adapters' tests. A `compute_loss` maps a model to a scalar loss."""

import copy
import inspect
import io
import pickle
import re
import textwrap
import warnings
from pathlib import Path

import torch

import ioukit as ik

ROOT = Path(__file__).parents[2]
OFFLINE_ENVIRONMENT = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "OMP_NUM_THREADS": "1"}


def compute_loss_and_gradient(model, compute_loss):
    model.zero_grad()
    torch.manual_seed(1)  # denoising queries are random
    loss = compute_loss(model)
    loss.backward()
    gradients = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    return loss.detach(), torch.cat(gradients)


def compute_relative_errors(model, reference_model, compute_loss):
    """Return the relative errors of the loss and of the gradient."""
    actual, expected = (
        compute_loss_and_gradient(x, compute_loss) for x in (model, reference_model)
    )
    return [float((a - b).norm() / b.norm()) for a, b in zip(actual, expected, strict=True)]


def copy_and_adapt(model, setter, argument):
    model = copy.deepcopy(model)
    setter(model, argument)
    return model


def edit_source(monkeypatch, owner, name, *edits):
    """Edit a framework's function as a release might. Each edit is a pair of old and new text."""
    function = inspect.unwrap(getattr(owner, name))
    source, definitions = textwrap.dedent(inspect.getsource(function)), {}
    for old, new in edits:
        assert old in source
        source = source.replace(old, new)
    exec(source, function.__globals__, definitions)
    monkeypatch.setattr(owner, name, definitions[name])


def record_warnings(function):
    """Return the result of a second call, and the fallback warnings of both."""
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always")
        function()
        result = function()
    return result, [str(x.message) for x in records if "slower code" in str(x.message)]


def make_copies(model):
    return copy.deepcopy(model), pickle.loads(pickle.dumps(model))


def assert_pickle_is_public(value):
    """Every ioukit global in the pickle is public, and the hooks load through `restore_hook`."""
    paths = set()

    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            paths.add(f"{module}.{name}")
            return super().find_class(module, name)

    RecordingUnpickler(io.BytesIO(pickle.dumps(value))).load()
    assert {x for x in paths if x.startswith("ioukit.compat")} == {"ioukit.compat.restore_hook"}
    assert [x for x in paths if x.startswith("ioukit") and "._" in x] == []


def minimize_term(model, compute_loss, steps=6, rate=1e-3):
    """Minimize one loss term with Adam, and return its value at each step."""
    optimizer, losses = torch.optim.Adam(model.parameters(), rate), []
    for _ in range(steps):
        losses.append(float(compute_loss_and_gradient(model, compute_loss)[0]))
        optimizer.step()
    return losses


def make_boxes(*shape, seed=0):
    values = torch.rand(*shape, 4, generator=torch.Generator().manual_seed(seed)) * 30
    return torch.cat([values[..., :2], values[..., :2] + values[..., 2:] + 2], -1)


def check_migration_table(heading, namespace, check_dtype=True):
    """Run both cells of each row under a heading of docs/migrating.md. Returns the row count."""
    page = (ROOT / "docs" / "migrating.md").read_text(encoding="utf-8")
    section = page.split(f"## {heading}\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `([^`]+)` \| `([^`]+)` \|$", section, re.MULTILINE)
    for reference_code, ioukit_code in rows:
        a, b, scores = make_boxes(20), make_boxes(20, seed=1), torch.linspace(0.1, 3, 20)
        if "cxcywh_" in ioukit_code:
            a, b = (torch.cat([x, scores[:, None]], 1) for x in (a, b.flip(0)))
        if "bbox_ioa" in reference_code:  # it does not accept tensors
            a, b = a.numpy(), b.numpy()
        inputs = {"ik": ik, "a": a, "b": b, "scores": scores, "labels": torch.arange(20) % 2}
        actual, expected = (eval(x, inputs | namespace) for x in (ioukit_code, reference_code))
        torch.testing.assert_close(
            actual, expected, atol=1e-5, rtol=0, check_dtype=check_dtype, msg=reference_code
        )
    return len(rows)
