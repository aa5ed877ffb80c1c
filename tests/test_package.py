"""The top-level namespace: lazy attributes, error messages and help."""

import doctest
import pydoc
import subprocess
import sys
from importlib.util import find_spec

import pytest

import ioukit as ik


def test_dir_lists_lazy_attributes():
    assert {"evaluate", "AveragePrecision", "plot", *ik.__all__} <= set(dir(ik))
    assert ("nn" in dir(ik)) == (find_spec("torch") is not None)


def test_import_and_dir_load_no_optional_module():
    script = "import sys, ioukit; dir(ioukit); print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert not {"torch", "matplotlib", "ioukit.evaluation"} & set(output.split())


def test_unknown_name_raises_attribute_error():
    with pytest.raises(AttributeError, match=r"has no attribute 'box_iou'$"):
        _ = ik.box_iou


@pytest.mark.parametrize("measure", [ik.giou, ik.inner(ik.giou)], ids=repr)
def test_help_shows_the_formula_and_every_method(measure):
    text = pydoc.render_doc(measure, renderer=pydoc.plaintext)
    assert "GIoU = IoU" in text
    methods = [name for name, x in vars(ik.Measure).items() if callable(x) and name[0] != "_"]
    assert "pairwise" in methods
    assert [name for name in methods if f".{name}(" not in text] == []


@pytest.mark.parametrize("function", [ik.measure, ik.alpha, ik.inner, ik.focaler])
def test_examples_of_functions_whose_module_is_the_package(function, monkeypatch):
    monkeypatch.setattr(ik._measure.registry, "_REGISTERED", ik._measure.get_registered_measures())
    test = doctest.DocTestParser().get_doctest(function.__doc__, {"ik": ik}, "example", None, 0)
    results = doctest.DocTestRunner().run(test)
    assert results.attempted
    assert not results.failed
