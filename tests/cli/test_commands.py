"""The comparison and plot commands, run through the entry point."""

import io
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ioukit as ik
from ioukit import _measure
from ioukit._geometry.formats import FORMATS
from ioukit._measure import is_built_in
from ioukit.cli import main
from ioukit.experiments import regression
from tests.support.slow_parameters import mark_slow_except


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Run a command line in an empty directory, and return its exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    # As in a new process, no other test's measures are registered.
    built_in = {name: x for name, x in _measure.registry._REGISTERED.items() if is_built_in(x)}
    monkeypatch.setattr(_measure.registry, "_REGISTERED", built_in)

    def run_command(line):
        monkeypatch.setattr(sys, "argv", ["ioukit", *shlex.split(line)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        code, (out, err) = exit_info.value.code, capsys.readouterr()
        return (1, out, f"{err}{code}\n") if isinstance(code, str) else (code or 0, out, err)

    return run_command


def test_compare_prints_a_table(run_command):
    status, out, _ = run_command("compare 0,0,4,3 2,1,6,5")
    assert status == 0
    assert re.search(r"GIoU\W+-0\.0333\W+1\.0333", out)  # 4/24 - 6/30
    assert re.search(r"Focal-EIoU\W+\d\.\d+\W+\n", out)  # a loss, and no value
    assert '--measure "mpdiou.using(image_size=...)"' in out
    assert not list(Path().iterdir())


@pytest.mark.filterwarnings("ignore:Glyph")
def test_names_outside_the_code_page_are_escaped(run_command, monkeypatch):
    source = "import ioukit as ik\n@ik.measure\ndef 猫(a, b):\n    return ik.iou(a, b)\n"
    Path("cat.py").write_text(source, encoding="utf-8")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    status, _, err = run_command("compare 0,0,4,3 2,1,6,5 --measure cat.py:猫 --plot é图.svg")
    assert (status, err) == (0, "")
    out = sys.stdout.buffer.getvalue().decode("cp1252")
    assert re.search(r"\\u732b\W+0\.1667", out)
    assert "Saved é\\u56fe.svg" in out
    assert Path("é图.svg").is_file()


SHAPES = {
    "xyxy": ([-4, -3, 0, 0], [-2.5, -2, 2, 2]),
    "ltrb": ([-1, 2, 3, 1], [1, 1, 2, 2]),
    "cxcywh_rad_cw": ([-1, 0, 4, 2, -0.5], [-0.5, 1, 3, 3, 1]),
    "polygon": ([[-1, 0], [3, 0], [0, 3]], [[-2, 1], [2, 1], [2, 2], [-2, 2]]),
    "interval": ([-3, 1], [-1, 4]),
    "cxcyczwhd": ([-1, 0, 0, 2, 2, 2], [-0.5, 0, 1, 3, 2, 1]),
}


@pytest.mark.parametrize("fmt", mark_slow_except(SHAPES, "xyxy", "interval"))
def test_compare_accepts_each_format_and_negative_numbers(run_command, fmt):
    a, b = (",".join(map(str, np.ravel(shape))) for shape in SHAPES[fmt])
    status, out, err = run_command(f"compare {a} --fmt {fmt} {b} --json --plot pair.png")
    assert (status, err) == (0, "")
    actual = json.loads(out)
    assert actual["values"]["giou"] == pytest.approx(ik.giou(*SHAPES[fmt], fmt=fmt))
    assert actual["losses"]["iof"] == pytest.approx(1 - ik.iof(*SHAPES[fmt], fmt=fmt))
    assert ("ciou" in actual["values"]) == (FORMATS[fmt].dimensions == 2 and fmt != "polygon")
    assert np.asarray(Image.open("pair.png")).std() > 0


def test_compare_measures_a_crossed_quadrilateral_as_the_simple_one(run_command):
    _, out, _ = run_command(
        "compare 0,0,1,1,1,0,0,1 0,0,1,0,0,1 --fmt polygon --measure iou --json"
    )
    assert json.loads(out)["values"] == {"iou": 0.5}


def test_compare_accepts_pasted_lists_and_parameters(run_command):
    losses = {
        "ciou": 1 - 0.133001521,
        "mpdiou.using(image_size=(10, 10))": 0.96,
        "ciou.using(gate=0.5)": 1 - 0.138764045,
        "alpha(iou, power=3)": 0.996625,
    }
    options = " ".join(f"--measure '{text}'" for text in losses)
    _, out, _ = run_command(f"compare '[0, 0, 8, 5]' '2 1 4 4' {options} --json")
    assert list(json.loads(out)["losses"].values()) == pytest.approx(list(losses.values()))


@pytest.mark.parametrize("command", ["distances", "scale", "correlation", "landscape --loss l2"])
def test_default_output_is_named_after_the_command(run_command, command):
    name = f"{command.split()[0]}.png"
    assert run_command(command) == (0, f"Saved {name}\n", "")
    assert np.asarray(Image.open(name)).std() > 0


@pytest.mark.slow
def test_animation_frames_differ(run_command):
    assert run_command("trajectories --steps 20 --out moving.GIF")[0] == 0
    with Image.open("moving.GIF") as gif:
        first = np.asarray(gif.convert("RGB"))
        gif.seek(gif.n_frames - 1)
        assert gif.n_frames > 15
        assert (np.asarray(gif.convert("RGB")) != first)[100:].any()  # below the step's number


USER_MODULE = """\
import ioukit as ik

@ik.measure
def blend(a, b, *, weight=0.5):
    return weight * ik.giou(a, b) + (1 - weight) * ik.diou(a, b)

@ik.measure
def broken(a, b):
    return missing

def plain(a, b):
    return ik.iou(a, b)

@ik.measure
def giou(a, b):
    return ik.iou(a, b)
"""


@pytest.mark.parametrize("source", ["user_measures", "directory/json.py"])
def test_user_measure_from_module_or_file(run_command, source):
    Path("directory").mkdir()
    Path(source).with_suffix(".py").write_text(USER_MODULE)
    _, out, _ = run_command(
        f"simulate --loss '{source}:blend.using(weight=1)' --points 2 --steps 9 --json"
    )
    (errors,) = json.loads(out)["errors"].values()
    assert errors == pytest.approx(regression.simulate("giou", 2, steps=9))
    _, out, _ = run_command(f"compare 0,0,1,1 1,1,2,2 --measure {source}:blend --json")
    assert json.loads(out)["values"] == {"blend": -0.375}


INVALID_COMMANDS = {
    "compare 0,0,4 2,1,6,5": "A must be 4 numbers for --fmt xyxy; got 3",
    "compare 0,0,4,3 2,l,6,5": "B must be comma-separated numbers",
    "compare 0,,0,4,3 2,1,6,5": "A must be comma-separated numbers",
    "compare 0,0,4,nan 2,1,6,5": "A must be finite",
    "compare 5,5,4,3 2,1,6,5": "A has a negative side when read as --fmt xyxy",
    "compare 0,0,4,3 0,0,-1,2,30 --fmt cxcywh_deg_cw": "A must be 5 numbers",
    "compare 0,0,4,3,0 0,0,-1,2,30 --fmt cxcywh_deg_cw": "B has a negative side",
    "compare -3,1,2,1 1,1,1,1 --fmt ltrb": "A has a negative side",
    "compare 0,0,4,3": "Missing argument",
    "compare 0,0,4,3 2,1,6,5 --fmt xyhw": "Did you mean",
    "compare 0,0,4,3 2,1,6,5 --plto a.png": "--plto",
    "compare 0,0,4,3 2,1,6,5 --fmt polygon": "3 or more vertices",
    "compare 0,0,2,2,3,1,2,0,0,2 0,0,1,0,0,1 --fmt polygon": "A has edges that cross",
    "compare 0,1 0,2 --fmt interval --measure ciou": "fmt='interval'",
    "compare 0,0,4,3 2,1,6,5 --plot nowhere/pair.png": "its directory does not exist",
    "simulate --out plot.txt": "must end in one of .png",
    "simulate --loss gioo": "Did you mean 'giou'?",
    "simulate --loss 'ciou.using(gat=1)'": "Did you mean 'gate'?",
    "simulate --loss 'ciou.using(gate=x)'": "must be a number; got x",
    "simulate --loss 'ciou('": "got 'ciou('",
    "simulate --loss l2 --rule authors": "only the built-in iou, giou, diou, ciou; got l2",
    "simulate --rule author": "Did you mean 'authors'?",
    "simulate --points 0": "points must be at least 1",
    "simulate --points many": "--points",
    "simulate --steps 1000000000": "at most 100000",
    "simulate --seed -1": "seed must be at least 0",
    "simulate --loss no_such_module:m": "No module named 'no_such_module'",
    "simulate --loss absent.py:m": "there is no file",
    "simulate --loss user.py:blnd": "Did you mean 'blend'?",
    "simulate --loss user.py:plain": "decorate it with @ik.measure",
    "simulate --loss user.py:broken": "user.py, line 9: NameError",
    "simulate --loss user.py:blend --loss duplicate.py:blend": "different losses are named blend",
    "simulate --loss user.py:giou --rule authors": "only the built-in",
    "simulate --loss mpdiou": "image_size",
    "simulate --loss 'alpa(iou)'": "Did you mean 'alpha'?",
    "simulate --loss 'alpha(l2)'": "l2 takes no parameters or modifiers",
    "compare 0,0,4,3 2,1,6,5 --measure mpdiou": "image_size",
    "simulate --loss iou,giou": "repeat the option",
    "simulate --loss user.py": "user.py:NAME",
    "simulate --loss alpha": "alpha(ciou)",
    "simulte": "No such command",
    "trajectories --steps 0": "steps must be at least 1",
    "correlation --measure l2": "got 'l2'",
    "correlation --pairs -5": "pairs must be at least 1",
    "landscape --size 1,-1": "size must be a positive width and height",
    f"scale --out {'x' * 300}.png": "Cannot write",
}


@pytest.mark.parametrize("line", INVALID_COMMANDS, ids=lambda line: line[:50])
def test_invalid_command_prints_one_line_error(run_command, line):
    for name in ("user.py", "duplicate.py"):
        Path(name).write_text(USER_MODULE)
    status, out, err = run_command(line)
    assert status != 0
    assert INVALID_COMMANDS[line] in err
    assert (out, err.count("\n")) == ("", 1)
    assert {path.name for path in Path().iterdir()} <= {"user.py", "duplicate.py", "__pycache__"}


def run_without_modules(modules, *arguments, directory):
    script = f"import sys; sys.modules |= dict.fromkeys({modules}); import ioukit.__main__"
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True).stdout


def test_help_imports_no_slow_modules(tmp_path):
    slow_modules = ["torch", "numba", "matplotlib.figure", "PIL", "msgspec"]
    assert "trajectories" in run_without_modules(slow_modules, "--help", directory=tmp_path)


@pytest.mark.slow
def test_plotting_needs_no_torch_shapely_or_display(tmp_path):
    arguments = "compare", "0,0,4,3", "2,1,6,5", "--plot", "pair.pdf"
    run_without_modules(["torch", "shapely", "matplotlib.pyplot"], *arguments, directory=tmp_path)
    assert (tmp_path / "pair.pdf").read_bytes().startswith(b"%PDF")


def test_missing_extra_prints_install_hint():
    script = "import sys; sys.modules['typer'] = None; from ioukit.cli import main; main()"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 1
    assert 'pip install ".[cli]"' in process.stderr
    assert "Traceback" not in process.stderr
