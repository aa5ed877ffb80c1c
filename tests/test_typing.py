"""The types that mypy and Pyright infer for public calls, with and without torch."""

import json
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import numpy as np
import pytest

import ioukit as ik

pytestmark = pytest.mark.slow

HEADER = """
from typing import Any, assert_type
import numpy as np
from numpy.typing import NDArray
import ioukit as ik
from ioukit.evaluation import Evaluation

@ik.measure(low=0)
def custom(a: ik.parts.Shape, b: ik.parts.Shape) -> ik.parts.Scalar:
    return assert_type(ik.iou(a, b), ik.parts.Scalar)

assert_type(ik.evaluate("instances.json", "results.json"), Evaluation)
assert_type(custom, ik.Measure)
assert_type(ik.inner(ik.diou.using(beta=0.6)), ik.Measure)
ik.iou([0, 0, 1, 1], [0, 0, 1, 1], fmt="xyzw")  # type: ignore
"""
CALLS = """
def check_{name}(boxes: {boxes}, scores: {scores}) -> None:
    assert_type(ik.iou(boxes, boxes), {result})
    assert_type(ik.iou.pairwise(boxes, boxes, fmt="xywh"), {result})
    assert_type(ik.giou.loss(boxes, boxes, weight=scores, normalizer=2), {result})
    assert_type(ik.giou.gradient(boxes, boxes, mode="log"), {result})
    assert_type(ik.iou.best(boxes, boxes), tuple[{result}, {result}])
    assert_type(ik.iou.pairs(boxes, boxes, 0.5), tuple[{result}, {result}, {result}])
    assert_type(ik.nms(boxes, scores, 0.5, measure="diou"), {result})
    assert_type(ik.fuse_boxes([boxes], [scores])[0], {result})
    assert_type(ik.padded_nms(boxes, scores).counts, {result})
    assert_type(ik.convert(boxes, "xyxy", "xywh"), {result})
    assert_type(ik.bounding_box(boxes, "polygon", "xyxy"), {result})
"""
INPUTS = {
    "array": ("NDArray[np.float32]", "NDArray[np.float32]", "NDArray[Any]"),
    "untyped_array": ("NDArray[Any]", "NDArray[Any]", "NDArray[Any]"),
    "list": ("list[list[float]]", "list[float]", "NDArray[Any]"),
}
TORCH_INPUTS = {
    "tensor": ("torch.Tensor", "torch.Tensor", "torch.Tensor"),
    "parameter": ("torch.nn.Parameter", "torch.Tensor", "torch.Tensor"),
}


@pytest.fixture(params=[True, False], ids=["torch", "no_torch"])
def python(request, tmp_path):
    """Write sample.py, and return the interpreter whose packages the checker sees."""
    has_torch = request.param
    inputs = INPUTS | TORCH_INPUTS if has_torch else INPUTS
    calls = [CALLS.format(name=k, boxes=x, scores=y, result=z) for k, (x, y, z) in inputs.items()]
    (tmp_path / "sample.py").write_text("import torch" * has_torch + HEADER + "".join(calls))
    shutil.copytree(Path(ik.__file__).parent, tmp_path / "ioukit")
    if has_torch:
        return sys.executable
    builder = venv.EnvBuilder(symlinks=sys.platform != "win32")
    builder.create(tmp_path / "venv")
    paths = builder.ensure_directories(tmp_path / "venv")
    shutil.copytree(Path(np.__file__).parent, Path(paths.lib_path, "numpy"))
    return paths.env_exe


def run_checker(directory, *arguments):
    command = [sys.executable, "-m", *arguments, "sample.py"]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_mypy(python, tmp_path):
    options = "--strict", "--follow-imports=silent", f"--python-executable={python}"
    assert "no issues found in 1 source file" in run_checker(tmp_path, "mypy", *options)


def test_pyright(python, tmp_path):
    settings = {"reportUnnecessaryTypeIgnoreComment": "error"}
    (tmp_path / "pyrightconfig.json").write_text(json.dumps(settings))
    output = run_checker(tmp_path, "pyright", "--outputjson", "--pythonpath", python)
    assert json.loads(output)["summary"]["filesAnalyzed"] == 1
