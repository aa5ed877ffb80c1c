"""The recipe for Hugging Face's `Trainer` in docs/adapters.md, on a few generated images."""

import pickle
import re

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from transformers import EvalPrediction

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
    assert "eval_mAP" in namespace["trainer"].state.log_history[-1]

    batch = namespace["collate_examples"](namespace["read_split"]("val"))
    labels = [{key: x.numpy() for key, x in item.items()} for item in batch["labels"]]
    ideal_outputs = np.tile([9.0, 0, 0], (4, 1, 1)), np.stack([x["boxes"] for x in labels])
    evaluation = EvalPrediction([ideal_outputs], [labels])
    assert namespace["compute_metrics"](evaluation) == pytest.approx({"mAP": 1, "mAP50": 1})

    model = namespace["model"].cpu()
    reloaded, expected = pickle.loads(pickle.dumps(model)), model(**batch).loss
    torch.testing.assert_close(reloaded(**batch).loss, expected)
    del reloaded._loss_function
    assert not torch.isclose(reloaded(**batch).loss, expected)
