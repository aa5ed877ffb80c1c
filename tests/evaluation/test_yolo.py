"""Ultralytics' data sets, label rows and prediction files."""

import json

import numpy as np
import pytest
from PIL import Image

import ioukit as ik
from tests.support.annotation_files import (
    CLASS_NAMES,
    DETECTIONS,
    HEIGHT,
    OBJECTS,
    WIDTH,
    write_inputs,
)


def rewrite_rows(directory, transform, has_score):
    """Apply `transform` to the box on every line but the first of the directory."""
    is_first = True
    for path in sorted(directory.iterdir()):
        lines = []
        for label, *fields in map(str.split, path.read_text().splitlines()):
            box = np.array(fields[:4], float)
            numbers = box if is_first else transform(box)
            lines.append(" ".join([label, *map(str, numbers), *fields[4 : 4 + has_score]]))
            is_first = False
        path.write_text("\n".join(lines))


def make_polygon(box):
    offsets = [[-1, -1], [1, -0.5], [1, 1], [0, 1], [-1, 0]]
    return (box[:2] + box[2:] / 2 * offsets).ravel()


def make_pose(box, visibility=(), count=4):
    return [*box, *(x for i in range(count) for x in (*(box[:2] + box[2:] * i / 16), *visibility))]


@pytest.mark.parametrize(
    ("role", "transform", "count_key"),
    [
        ("truth", make_polygon, "polygon_rows"),
        ("detections", make_polygon, "polygon_rows"),
        ("truth", make_pose, "pose_rows"),
        ("truth", lambda box: make_pose(box, [2]), "pose_rows"),
        ("detections", lambda box: make_pose(box, [0.8], count=5), "pose_rows"),
        ("detections", lambda box: make_pose(box, [0.8]), "pose_rows"),
        ("truth", lambda box: [*box, 7], "tracking_rows"),
    ],
)
def test_longer_rows_mixed_with_box_rows(tmp_path, expected, role, transform, count_key):
    arguments = write_inputs(tmp_path, "yolo", "yolo")
    rewrite_rows(arguments[role], transform, role == "detections")
    result = ik.evaluate(**arguments)
    assert (result.summary, result.counts) == (expected, {count_key: 4 if role == "truth" else 5})


@pytest.mark.parametrize("transform", [list, make_polygon])
def test_track_ids_after_the_score(tmp_path, expected, transform):
    arguments = write_inputs(tmp_path, "yolo", "yolo")
    rewrite_rows(arguments["detections"], transform, has_score=True)
    for path in arguments["detections"].iterdir():
        lines = path.read_text().splitlines()
        path.write_text("\n".join(f"{line} {i}" for i, line in enumerate(lines, 1)))
    assert ik.evaluate(**arguments).summary == expected


def test_an_ambiguous_row_requires_its_format(tmp_path):
    (tmp_path / "a.txt").write_text("0 .5 .5 .6 .5 .6 .7 .5 .7")
    options = {"image_sizes": (100, 100), "class_offset": 0}
    with pytest.raises(ValueError, match=r"line 1: .*'yolo-seg', 'yolo-pose'"):
        ik.evaluate(tmp_path, [], truth_format="yolo", **options)
    for file_format, box in ("yolo-seg", [50, 50, 10, 20]), ("yolo-pose", [20, 25, 60, 50]):
        results = [{"image_id": "a", "category_id": 0, "bbox": box, "score": 1}]
        assert (
            ik.evaluate(tmp_path, results, truth_format=file_format, **options).summary["AP"] == 1
        )


def write_dataset(directory, file_format, entries="val: images/val"):
    """Return the paths of a data.yaml, of its predictions.json and of its save_txt output."""
    arguments = write_inputs(directory, file_format, file_format)
    (directory / "labels").mkdir()
    (arguments["truth"].rename(directory / "labels/val") / "d.txt").unlink()
    (directory / "images/val").mkdir(parents=True)
    for name in OBJECTS:
        Image.new("L", (WIDTH, HEIGHT)).save(directory / f"images/val/{name}.png")
    (directory / "val.txt").write_text(
        "".join(f"./images/val/{x}.png\r\n" for x in OBJECTS), "utf-8"
    )
    (directory / "data.yaml").write_text(f"{entries}\nnames: {CLASS_NAMES}", "utf-8-sig")
    records = [
        {"image_id": name, "file_name": f"{name}.png", "category_id": label + 1, "score": score}
        | (
            {"bbox": [x1, y1, x2 - x1, y2 - y1]}
            if file_format == "yolo"
            else {"poly": [x1, y1, x2, y1, x2, y2, x1, y2]}
        )
        for name, rows in DETECTIONS.items()
        for label, x1, y1, x2, y2, score in rows
    ]
    (directory / "predictions.json").write_text(json.dumps(records))
    return directory / "data.yaml", directory / "predictions.json", arguments["detections"]


@pytest.mark.parametrize("file_format", ["yolo", "yolo-obb"])
@pytest.mark.parametrize(
    "entries",
    ["val: images/val", "val: ../images/val", "path: moved\nval: [val.txt]", "valid: images/val"],
)
def test_data_yaml_needs_no_options(tmp_path, expected, file_format, entries):
    config, *outputs = write_dataset(tmp_path, file_format, entries)
    for detections in outputs:
        result = ik.evaluate(config, detections)
        assert (result.summary, result.counts) == (expected, {"images_without_labels": 1})
        assert sorted(result.per_class) == sorted(CLASS_NAMES)


def test_data_yaml_splits_and_repeated_rows(tmp_path, expected):
    config, predictions, _ = write_dataset(tmp_path, "yolo", "test: images/val")
    with pytest.raises(ValueError, match=r"--split.*has: test"):
        ik.evaluate(config, predictions)
    path = tmp_path / "labels/val/c.txt"
    path.write_text(path.read_text() * 2)
    result = ik.evaluate(config, predictions, split="test")
    assert (result.summary, result.counts["objects_repeated"]) == (expected, 1)


def test_predictions_json_against_a_label_directory(tmp_path, expected):
    config, predictions, _ = write_dataset(tmp_path, "yolo")
    inputs = tmp_path / "labels", predictions
    options = {"truth_format": "yolo", "image_sizes": tmp_path / "images"}
    names = {"truth_names": config, "detection_names": config}
    with pytest.raises(ValueError, match="--class-offset -1"):
        ik.evaluate(*inputs, **options, **names)
    for extra in {}, names:
        result = ik.evaluate(*inputs, **options, **extra, detection_format="ultralytics")
        assert result.summary == expected


BOX = "0 0.5 0.5 0.25 0.25\n"
POLYGONS = "0 .25 .25 .75 .25 .75 .75\n0 .25 .25 .25 .75 .75 .75\n"
REJECTED = {"images_rejected": 1, "objects_rejected": 1, "detections_rejected": 1}
MIXED = REJECTED | {"objects_rejected": 3, "polygon_rows": 2}


@pytest.mark.parametrize(
    ("entry", "name", "side", "rows", "object_count", "counts"),
    [
        ("images", "b.heif", 64, BOX, 2, {}),
        ("[images/a.jpg, images/b.png]", "b.png", 64, BOX, 2, {}),
        ("[images, images/b.png]", "b.png", 64, BOX, 2, {"images_repeated": 1}),
        ("images", "b.png", 64, POLYGONS, 3, {"polygon_rows": 2}),
        ("images", "b.png", 64, "0 1.01 .5 .3 .2", 2, {}),
        ("images", "b.gif", 64, BOX, 1, REJECTED),
        ("images", "b.jfif", 64, BOX, 1, REJECTED),
        ("images", "b.png", 9, BOX, 1, REJECTED),
        ("images", "b.png", 64, "0 1.05 .5 .3 .2", 1, REJECTED),
        ("images", "b.png", 64, "0 .5 .5 -.001 .2", 1, REJECTED),
        ("images", "b.png", 64, "0 nan .5 .3 .2", 1, REJECTED),
        ("images", "b.png", 64, BOX + POLYGONS, 1, MIXED),
        ("images", "b.png", 64, "1 .5 .5 .3 .2", 1, REJECTED),
    ],
)
def test_data_yaml_has_the_objects_that_ultralytics_loads(
    tmp_path, entry, name, side, rows, object_count, counts
):
    for directory in "images", "labels":
        (tmp_path / directory).mkdir()
    for file_name, size, text in ("a.jpg", 64, BOX), (name, side, rows):
        Image.new("L", (size, size)).save(tmp_path / "images" / file_name, "PNG")
        (tmp_path / "labels" / f"{file_name[0]}.txt").write_text(text)
    (tmp_path / "data.yaml").write_text(f"val: {entry}\nnames: [cat]")
    results = [
        {"image_id": x, "category_id": 1, "bbox": [24, 24, 16, 16], "score": 1} for x in "ab"
    ]
    result = ik.evaluate(tmp_path / "data.yaml", results)
    assert (result.per_class["cat"]["objects"], result.counts) == (object_count, counts)


@pytest.mark.parametrize("byte_count", [0, 20, 60, None])
def test_an_unreadable_image_is_rejected_unless_all_are(tmp_path, byte_count):
    config, predictions, _ = write_dataset(tmp_path, "yolo", "val: val.txt")

    def damage_image(name):
        path = tmp_path / f"images/val/{name}.png"
        path.unlink() if byte_count is None else path.write_bytes(path.read_bytes()[:byte_count])

    expected = ik.evaluate(config, predictions, images=["café.v1", "c", "d"])
    damage_image("b")
    result = ik.evaluate(config, predictions)
    assert (result.summary, result.counts["images_rejected"]) == (expected.summary, 1)
    assert result.counts["objects_rejected"] == len(OBJECTS["b"])
    assert "b" not in ik.evaluation.read_annotations(config)["image"]
    for name in "café.v1", "c", "d":
        damage_image(name)
    with pytest.raises(ValueError, match=r"\.png: expected an image file"):
        ik.evaluate(config, predictions)


@pytest.mark.parametrize(("keypoint", "image_count"), [("1.2 .5 2", 1), ("1.2 -1 0", 2)])
def test_only_a_visible_keypoint_outside_the_image_rejects_it(tmp_path, keypoint, image_count):
    for name, text in ("a", ".5 .5 2"), ("b", keypoint):
        Image.new("L", (64, 64)).save(tmp_path / f"{name}.png")
        (tmp_path / f"{name}.txt").write_text(f"0 .5 .5 .2 .2 {text}")
    (tmp_path / "data.yaml").write_text("val: .\nnames: [cat]\nkpt_shape: [1, 3]")
    assert ik.evaluate(tmp_path / "data.yaml", []).images == image_count


@pytest.mark.parametrize("file_format", ["yolo", "yolo-obb"])
def test_the_output_says_that_ultralytics_clips_axis_aligned_boxes(tmp_path, file_format):
    config, *outputs = write_dataset(tmp_path, file_format)
    for detections in outputs:
        assert ("clipped" in str(ik.evaluate(config, detections))) == (file_format == "yolo")
