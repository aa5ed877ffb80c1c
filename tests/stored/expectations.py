"""What each release computed from its stored objects."""

import json
from pathlib import Path

import pytest

DIRECTORIES = sorted(Path(__file__).parent.glob("version_*"))


def read_expected(directory, name):
    return json.loads((directory / "expected.json").read_text())[name]


def assert_matches(actual, expected):
    """Later releases may add keys to a dict."""
    if isinstance(expected, dict):
        for key in expected:
            assert_matches(actual[key], expected[key])
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_matches(*pair)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-5)
    else:
        assert actual == expected
