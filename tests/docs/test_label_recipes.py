"""The recipes in labels.md."""

import re
import shlex
from pathlib import Path
from xml.etree import ElementTree

import pytest
import shapely
from PIL import Image
from typer.testing import CliRunner

from ioukit.cli._app import app
from tests.support.annotation_files import format_voc

ROOT = Path(__file__).parents[2]
BCCD = ROOT.parent / "shared" / "data" / "bccd"
PAGE = (ROOT / "docs" / "labels.md").read_text(encoding="utf-8")


def run_recipes():
    namespace = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)), namespace)
    Path("worst_images.png").unlink()
    (command,) = re.findall(r"```sh\nioukit (.*)", PAGE)
    output = CliRunner().invoke(app, shlex.split(command)).output
    assert output == f"{namespace['result']}\nSaved worst_images.png\n"
    return namespace


def test_recipes_on_one_image(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in "Annotations", "JPEGImages":
        Path(name).mkdir()
    rows = [(2, 0, 0, 50, 50), (2, 0, 0, 50, 40), (2, 90, 0, 99, 50)]
    Path("Annotations/a.xml").write_text(format_voc(rows), encoding="utf-8")
    Image.new("RGB", (512, 256)).save("JPEGImages/a.jpg")
    assert run_recipes()["changes"]["object"].tolist() == [1, 2]
    assert capsys.readouterr().out.startswith("a ant ant 0.80\n")


@pytest.mark.slow
@pytest.mark.skipif(not BCCD.exists(), reason="requires the BCCD data set")
def test_recipes_on_bccd(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in "Annotations", "JPEGImages":
        Path(name).symlink_to(BCCD / name)
    expected = []
    for path in sorted(Path("Annotations").iterdir()):
        elements = ElementTree.parse(path).iter("bndbox")
        boxes = [shapely.box(*(float(x.text) for x in element)) for element in elements]
        pairs = ((a, b) for i, a in enumerate(boxes) for b in boxes[i + 1 :])
        expected += [path.stem for a, b in pairs if (a & b).area > 0.7 * (a | b).area]
    assert run_recipes()["result"].summary["precision"] == 1
    assert expected
    assert re.findall(r"^BloodImage_\d+", capsys.readouterr().out, re.MULTILINE) == expected
