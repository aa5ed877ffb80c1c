"""Small Ultralytics models and data. Import it in a subprocess only: see test_ultralytics.py."""

import copy
import os
from functools import cache

import torch
import ultralytics
import ultralytics.data.utils
import yaml
from PIL import Image
from ultralytics.cfg import get_cfg
from ultralytics.nn import tasks

assert os.environ.get("YOLO_OFFLINE"), "run tests/compat/test_ultralytics.py"
ultralytics.data.utils.check_font = lambda name: None  # older releases download a font

# The task, the model class, the head class and its arguments.
ARCHITECTURES = {
    "axis-aligned": ("detect", tasks.DetectionModel, "Detect", []),
    "oriented": ("obb", tasks.OBBModel, "OBB", [1]),
    "segment": ("segment", tasks.SegmentationModel, "Segment", [8, 8]),
    "pose": ("pose", tasks.PoseModel, "Pose", [[2, 3]]),
    "pose26": ("pose", tasks.PoseModel, "Pose26", [[2, 3]]),
}


def make_config(variant):
    """`variant` is an architecture, optionally followed by " end-to-end". Strides are 8 and 16."""
    *_, head, arguments = ARCHITECTURES[variant.split()[0]]
    is_end_to_end = variant.endswith("end-to-end")
    return {
        "nc": 2,
        "kpt_shape": [2, 3],
        "end2end": is_end_to_end,
        "reg_max": 1 if is_end_to_end else 8,
        "backbone": [[-1, 1, "Conv", [16, 3, 2]] for _ in range(4)],
        "head": [[[2, 3], 1, head, ["nc", *arguments]]],
    }


@cache
def _build_cached(variant):
    torch.manual_seed(0)
    model = ARCHITECTURES[variant.split()[0]][1](make_config(variant), verbose=False)
    model.args = get_cfg()
    return model.train()


def build_task_model(variant):
    return copy.deepcopy(_build_cached(variant))


def build_yolo(variant, directory):
    path = directory / "tiny.yaml"
    path.write_text(yaml.safe_dump(make_config(variant)))
    return ultralytics.YOLO(path, task=ARCHITECTURES[variant.split()[0]][0])


def build_with_fixed_output(variant, directory, rows=None):
    """Return a YOLO whose head outputs `rows` for each image, or else seeded random anchors.

    A row is a cxcywh box, two class scores and the head's extra values.
    """

    def replace_output(module, inputs, output):
        raw = output if isinstance(output, torch.Tensor) else output[0]
        raw = raw if isinstance(raw, torch.Tensor) else raw[0]
        if rows is None:
            raw.copy_(torch.rand(raw.shape, generator=torch.Generator().manual_seed(0)))
            raw[:, :4] = raw[:, :4] * 20 + 12
        else:
            raw.zero_()
            raw[:, :, : len(rows)] = torch.tensor(rows).T

    model = build_yolo(variant, directory)
    model.model.kpt_shape = [2, 3]  # older releases set it only in training
    model.model.model[-1].register_forward_hook(replace_output)
    return model


def predict_boxes(model, **options):
    results = model.predict(
        torch.zeros(2, 3, 64, 64), imgsz=64, device="cpu", verbose=False, **options
    )
    return [(x.boxes if x.obb is None else x.obb).data for x in results]


def compute_loss_terms(model, box_count=5):
    generator = torch.Generator().manual_seed(0)
    field_count = 5 if isinstance(model, tasks.OBBModel) else 4
    batch = {
        "img": torch.rand(3, 3, 64, 64, generator=generator),
        "batch_idx": torch.tensor([0.0, 0, 0, 2, 2])[:box_count],
        "cls": torch.arange(box_count)[:, None] % 2.0,
        "bboxes": torch.rand(box_count, field_count, generator=generator) * 0.5 + 0.25,
        "keypoints": torch.rand(box_count, 2, 3, generator=generator),
        "masks": torch.randint(3, (3, 16, 16), generator=generator).float(),
    }
    return model(batch)[0]


def make_run_options(directory, task, labels=None):
    """Write a dataset of two images, and return the options of `train` or `val` that use it."""
    default_label = "0 .2 .3 .7 .2 .8 .7 .3 .8" if task == "obb" else "0 .5 .5 .6 .4"
    for name in "images", "labels":
        (directory / name).mkdir(exist_ok=True)
    for index, label in enumerate(labels or [default_label] * 2):
        image = Image.effect_mandelbrot((64, 64), (-2, -1, index, 1), 9)
        image.save(directory / "images" / f"{index}.png")
        (directory / "labels" / f"{index}.txt").write_text(label)
    data = {"path": str(directory), "train": "images", "val": "images", "names": ["a", "b"]}
    (directory / "data.yaml").write_text(yaml.safe_dump(data))
    paths = {"data": str(directory / "data.yaml"), "project": str(directory)}
    return paths | {"imgsz": 64, "batch": 2, "plots": False, "device": "cpu"}
