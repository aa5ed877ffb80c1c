"""Errors drawn on images."""

import json
import pickle

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import PathCollection
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from PIL import Image
from typer.testing import CliRunner

import ioukit as ik
from ioukit.cli._app import app
from ioukit.evaluation import plot

NAME = r"$\nonsense{$ _a"
OBJECTS = np.array([[10, 10, 30, 30], [50, 10, 70, 30], [10, 40, 30, 55]], float)
DETECTIONS = np.array([[10, 10, 30, 30], [50, 40, 70, 55], [10, 40, 30, 55]], float)


def evaluate_scene(fmt="xyxy", **options):
    inputs = [{"image_id": "a", "labels": [NAME] * 3, "scores": [0.9, 0.8, 0.1]} for _ in range(2)]
    for image, boxes in zip(inputs, (OBJECTS, DETECTIONS), strict=True):
        if fmt == "mask":
            image["masks"] = np.zeros((3, 60, 80), bool)
            for mask, (x1, y1, x2, y2) in zip(image["masks"], boxes.astype(int), strict=True):
                mask[y1:y2, x1:x2] = True
        else:
            image["boxes"] = ik.convert(boxes, "xyxy", fmt)
    options |= {"iou_type": "segm"} if fmt == "mask" else {"fmt": fmt}
    return ik.evaluate(inputs[:1], inputs[1:], **options)


def draw_axes(result, image="a", **options):
    ax = plot.draw_image(result, image, Figure().subplots(), **options)
    FigureCanvasAgg(ax.figure).draw()
    return ax


def get_bounds(ax):
    """Return the bounds of the outlines that have each color of the legend."""
    legend = ax.get_legend()
    return {
        text.get_text(): [
            path.get_extents().extents.round(6).tolist()
            for lines in ax.collections
            if np.allclose(lines.get_edgecolor(), to_rgba(handle.get_color()))
            for path in lines.get_paths()
        ]
        for text, handle in zip(legend.get_texts(), legend.legend_handles, strict=True)
    }


@pytest.mark.parametrize("fmt", ["xyxy", "cxcywh_deg_cw", "polygon", "mask"])
def test_each_outcome_has_its_outlines(fmt):
    ax = draw_axes(evaluate_scene(fmt))
    assert get_bounds(ax) == {
        "true": OBJECTS[:1].tolist(),
        "false": DETECTIONS[1:2].tolist(),
        "missed": OBJECTS[1:].tolist(),
    }
    assert [x.get_text() for x in ax.texts] == [f"{NAME} 0.90", f"{NAME} 0.80", NAME, NAME]
    assert ax.get_title() == "a\n1 true, 1 false, 2 missed (no image file)"
    assert ax.yaxis_inverted()


def test_poses_have_their_labeled_keypoints():
    keypoints = np.c_[np.linspace(10, 30, 17), np.linspace(10, 30, 17), np.arange(17) > 2]
    truth = [{"image_id": "a", "boxes": OBJECTS[:1], "labels": [0], "keypoints": [keypoints]}]
    detections = [truth[0] | {"keypoints": [keypoints[:, :2] + 30], "scores": [1]}]
    ax = draw_axes(ik.evaluate(truth, detections, iou_type="keypoints"))
    false, missed = (x.get_offsets() for x in ax.collections if isinstance(x, PathCollection))
    assert false.tolist() == (keypoints[:, :2] + 30).tolist()
    assert missed.tolist() == keypoints[3:, :2].tolist()


def test_low_scores_are_drawn_on_request_or_without_scores():
    result = evaluate_scene(use_scores=False)
    for ax in draw_axes(evaluate_scene(), min_score=0), draw_axes(result, min_score=2):
        assert "2 true, 1 false, 1 missed" in ax.get_title()


def test_image_files_are_found_and_oriented(tmp_path):
    (tmp_path / "val").mkdir()
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (60, 80)).save(tmp_path / "val/A.JPG", exif=exif)
    ax = draw_axes(evaluate_scene(), "a.jpg", image_directory=tmp_path)
    assert (ax.images[0].get_array().shape, ax.get_xlim()) == ((60, 80, 3), (0, 80))
    (tmp_path / "val/A.JPG").write_bytes(b"")
    with pytest.raises(ValueError, match=r"A\.JPG: expected an image"):
        draw_axes(evaluate_scene(), image_directory=tmp_path)
    with pytest.raises(ValueError, match="must be a directory"):
        draw_axes(evaluate_scene(), image_directory=tmp_path / "absent")
    with pytest.raises(ValueError, match=r"one evaluated image \('a'\); got 'b'"):
        draw_axes(evaluate_scene(), "b")


def test_command_finds_the_images_of_a_data_yaml(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "images", "labels":
        (tmp_path / name).mkdir()
    Image.new("RGB", (80, 60), (0, 200, 0)).save("images/a.png")
    record = {"image_id": "a", "category_id": 1, "score": 1, "bbox": [0, 0, 9, 9]}
    texts = {"data.yaml": "val: images\nnames: [x]", "labels/a.txt": "0 .5 .5 .2 .2"}
    for name, text in (texts | {"results.json": json.dumps([record])}).items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    arguments = ["eval", "data.yaml", "results.json", "--draw-worst"]
    assert "Saved worst_images.png" in CliRunner().invoke(app, [*arguments, "3"]).output
    with Image.open("worst_images.png") as sheet:
        assert (np.asarray(sheet) == (0, 200, 0, 255)).all(axis=2).mean() > 0.4
    assert "from 1 to 100; got 0" in CliRunner().invoke(app, [*arguments, "0"]).output

    result = pickle.loads(pickle.dumps(ik.evaluate("data.yaml", "results.json")))
    (tmp_path / "images/a.png").unlink()
    ax = draw_axes(result)
    assert (len(ax.images), ax.get_xlim(), ax.get_ylim()) == (0, (0, 80), (60, 0))


def test_sheet_without_errors_says_so():
    images = [{"boxes": OBJECTS, "labels": [0] * 3}]
    sheet = plot.draw_worst_images(ik.evaluate(images, images, use_scores=False))
    assert [x.get_text() for x in sheet.texts] == ["No image has an error"]
