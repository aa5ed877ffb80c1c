"""Importing Ultralytics changes print options, thread counts and `torch.save`.

Its tests, the files `ultralytics_*_cases.py`, therefore run in a subprocess.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.adapters import OFFLINE_ENVIRONMENT, ROOT


@pytest.mark.parametrize("markers", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_ultralytics_cases(markers, tmp_path):
    paths = sorted(Path(__file__).parent.glob("ultralytics_*_cases.py"))
    options = ["-q", "--noconftest", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'cases'}"]
    process = subprocess.run(
        [sys.executable, "-m", "pytest", *paths, *options, "-m", markers],
        cwd=ROOT,
        env=os.environ | OFFLINE_ENVIRONMENT | {"YOLO_CONFIG_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
