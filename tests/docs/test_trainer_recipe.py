"""The recipe for Hugging Face's `Trainer` in docs/adapters.md, on a few generated images."""

import pickle
import re

import pytest
import torch
from PIL import Image, ImageDraw

from tests.support.adapters import ROOT


def write_data_set(root):
    for name in "Annotations", "JPEGImages", "ImageSets/Main":
        (root / name).mkdir(parents=True)
    for index in range(4):
        box, image = [60 * index + 20, 100, 60 * index + 300, 400], Image.new("RGB", (640, 480))
        ImageDraw.Draw(image).rectangle(box, "red")
        image.save(root / "JPEGImages" / f"{index}.jpg")
        corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>".format(*box)
        item = f"<object><name>RBC</name><bndbox>{corners}</bndbox></object>"
        (root / "Annotations" / f"{index}.xml").write_text(f"<annotation>{item}</annotation>")
    for split in "train", "val":
        (root / "ImageSets" / "Main" / f"{split}.txt").write_text("0\n1\n2\n3\n")


@pytest.mark.slow
def test_recipe_trains_and_its_model_reloads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_data_set(tmp_path / "BCCD")
    page = (ROOT / "docs" / "adapters.md").read_text(encoding="utf-8")
    (recipe,) = (x for x in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "Trainer(" in x)
    torch.manual_seed(0)
    exec(recipe, namespace := {})
    metrics = namespace["trainer"].state.log_history[-1]
    assert 0 < metrics["eval_mAP"] <= metrics["eval_mAP50"] <= 1

    model = namespace["model"].cpu()
    batch = namespace["collate_examples"](namespace["read_split"]("val"))
    loss_function, expected = pickle.dumps(model.loss_function), model(**batch).loss
    del model._loss_function
    assert not torch.isclose(model(**batch).loss, expected)
    model.loss_function = pickle.loads(loss_function)
    torch.testing.assert_close(model(**batch).loss, expected)
