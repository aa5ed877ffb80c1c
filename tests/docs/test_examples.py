"""The examples in docstrings, in the docs and in the README."""

import doctest
import importlib
import pkgutil
from pathlib import Path

import pytest
import torch

import ioukit as ik
from tests.support.slow_parameters import mark_slow_except

ROOT = Path(__file__).parents[2]


def run_doctest(text, namespace):
    """Assert that every example in `text` passes, and return their count."""
    test = doctest.DocTestParser().get_doctest(text, namespace, "example", None, 0)
    failed, attempted = doctest.DocTestRunner().run(test)
    assert not failed
    return attempted


@pytest.mark.slow  # compiles a kernel for nearly every measure
def test_docstrings():
    texts = {}
    for info in pkgutil.walk_packages(ik.__path__, "ioukit."):
        if not info.name.endswith("__main__"):
            module = importlib.import_module(info.name)
            docstrings = [test.docstring for test in doctest.DocTestFinder().find(module)]
            docstrings += [x.__doc__ for x in vars(module).values() if isinstance(x, ik.Measure)]
            texts |= dict.fromkeys(docstrings, vars(module) | {"ik": ik, "torch": torch})
    assert sum(run_doctest(text, namespace) for text, namespace in texts.items()) >= 15


PAGES = {
    path.name: path.read_text(encoding="utf-8")
    for path in [*ROOT.glob("docs/*.md"), ROOT / "README.md"]
}
PAGES_WITH_EXAMPLES = sorted(name for name, text in PAGES.items() if ">>>" in text)


@pytest.mark.parametrize(
    "page", mark_slow_except(PAGES_WITH_EXAMPLES, "README.md", "index.md", "tutorial.md")
)
def test_docs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_doctest(PAGES[page].replace("```", ""), {})
