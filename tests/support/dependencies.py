"""The only dependencies whose absence skips a test, and only where they have no build."""

import importlib
import sys
from importlib.util import find_spec

import pytest


def _import_module(name, has_build):
    if not has_build and find_spec(name) is None:
        pytest.skip(f"{name} has no build for this platform", allow_module_level=True)
    return importlib.import_module(name)


def import_onnxruntime():
    return _import_module("onnxruntime", has_build=sys.version_info < (3, 15))


def import_triton():
    return _import_module("triton", has_build=sys.platform == "linux")
