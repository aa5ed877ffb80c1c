"""Every reader gives the metrics of the same boxes in memory, or an error with its location."""

import json
import os
import sys
import unicodedata

import numpy as np
import pytest
from PIL import Image

import ioukit as ik
from ioukit.evaluation._read import files, json_records
from tests.support.annotation_files import (
    CLASS_NAMES,
    DETECTIONS,
    FILE_FORMATS,
    HEIGHT,
    OBJECTS,
    WIDTH,
    make_arrays,
    make_coco,
    write_input,
    write_inputs,
)
from tests.support.coco_scenes import generate_coco


@pytest.mark.parametrize("second", FILE_FORMATS)
@pytest.mark.parametrize("first", FILE_FORMATS)
def test_any_two_formats(tmp_path, expected, first, second):
    assert ik.evaluate(**write_inputs(tmp_path, first, second)).summary == expected


@pytest.mark.parametrize("file_format", FILE_FORMATS)
def test_bom_crlf_and_letter_case(tmp_path, expected, file_format):
    arguments = write_inputs(tmp_path, file_format, file_format)
    for path in [*tmp_path.glob("*.json"), *tmp_path.glob("*/*")]:
        text = "\n" + path.read_text("utf-8").replace("0.001", "1e-3").replace("\n", " \n\n")
        text = text.replace(" ", "\t ") if path.suffix == ".txt" else text
        path.write_text(text, "utf-8-sig", newline="\r\n")
        stem = unicodedata.normalize("NFD", path.stem) if "truth" in path.parts else path.stem
        moved = path.rename(path.with_name(stem + path.suffix.upper()))
        arguments = {key: moved if x == path else x for key, x in arguments.items()}
    for directory in filter(os.path.isdir, tmp_path.iterdir()):
        (directory / "classes.txt").write_text("b\na\n")
        for name in ".DS_Store", "._b.txt", "._b.xml", "b.jpg":
            (directory / name).write_bytes(b"\0\xff")
    if file_format not in ("coco", "dota"):
        (arguments["detections"] / ("c.xml" if file_format == "voc" else "c.txt")).touch()
    assert ik.evaluate(**arguments).summary == expected


@pytest.mark.parametrize(
    ("file_format", "row", "message"),
    [
        ("yolo", "0 .5 .5 .1 .1", "save_conf=True"),
        ("yolo", "0 .5 .5 .1 .1 .9 .7", "integer track id"),
        ("yolo-obb", "0 .5 .5 .1 .1 .9", "the format is 'yolo'"),
        ("yolo", "0 50 50 10 10 .9", "normalized coordinates"),
        ("yolo", "0 .5 .5 .1 .1 nan", "a score from 0 to 1"),
        ("yolo", "0 0,5 .5 .1 .1 .9", "got '0,5'"),
        ("yolo", "ant .5 .5 .1 .1 .9", "a class number"),
        ("yolo", "3 .5 .5 .1 .1 .9", "the class 3 has no name"),
        ("xyxy", "ant nan 5 5 9 9", "not NaN"),
        ("xyxy", "ant .9 1 5 5 9 9", "got 7 columns"),
        ("xyxy", "ant O.9 5 5 9 9", "got 6 columns"),
        ("xyxy", "0.9 1 5 5 9 9", "a class name or number"),
        ("xyxy", "ant,.9,5,5,9,9", "separated by spaces"),
        ("polygon", "ant .9 0 0 1 1 2", "vertices"),
    ],
)
def test_a_bad_line_is_named(tmp_path, file_format, row, message):
    arguments = write_inputs(tmp_path, "coco", file_format)
    (arguments["detections"] / "c.txt").write_text(f"\n{row}\n")
    with pytest.raises(ValueError, match=rf"c\.txt, line 2: .*{message}"):
        ik.evaluate(**arguments)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("<xmin>300", "<xmin>NaN", "object 2: expected finite"),
        ("<xmin>300", "<xmin>401", "object 2: .*negative size"),
        ("<xmin>300</xmin>", "", "object 2: expected a number for <xmin>; got nothing"),
        ("<name>ant</name>", "", "object 2: expected a <name>"),
        ("ant</name>", "ant</name><difficult>maybe</difficult>", "object 2: expected 0 or 1"),
        ("ant</name>", "a&t</name>", "expected XML.*line 10"),
        ("annotation>", "annotations>", "got <annotations>"),
    ],
)
def test_bad_xml_is_named(tmp_path, old, new, message):
    arguments = write_inputs(tmp_path, "voc", "coco")
    path = arguments["truth"] / "b.xml"
    path.write_text(path.read_text("utf-8").replace(old, new), "utf-8")
    with pytest.raises(ValueError, match=rf"b\.xml.*{message}"):
        ik.evaluate(**arguments)


@pytest.mark.parametrize("as_list", [True, False])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bbox": [1, 1, 2]}, "4 numbers for `bbox`"),
        ({"score": float("nan")}, "not NaN"),
        ({"score": None}, "got `null`.*score"),
        ({"image_id": 99}, "99"),
        ({"image_id": 1.5}, "image_id"),
    ],
)
def test_a_bad_record_is_named(tmp_path, force_path, change, message, as_list):
    force_path(small_blocks=True)
    detections = make_coco(DETECTIONS)
    detections["annotations"][4] |= change
    path = tmp_path / "results.json"
    path.write_text(json.dumps(detections["annotations"] if as_list else detections))
    with pytest.raises(ValueError, match=rf"results\.json, .*record 5: .*{message}"):
        ik.evaluate(make_coco(OBJECTS), path)


@pytest.mark.parametrize("change", [{"area": "large"}, {"iscrowd": [1]}])
def test_a_bad_object_is_named(tmp_path, change):
    truth = make_coco(OBJECTS)
    truth["annotations"][2] |= change
    (tmp_path / "truth.json").write_text(json.dumps(truth))
    with pytest.raises(ValueError, match=f"annotations record 3: .*{next(iter(change))}"):
        ik.evaluate(tmp_path / "truth.json", [])


@pytest.mark.parametrize("padding", [0, 40, 75, 333])
def test_batches_of_json_end_only_between_records(tmp_path, force_path, expected, padding):
    force_path(small_blocks=True)
    extra_fields = {"note": '"}, {' + " " * padding, "parts": [{"a": 1}, {"b": float("nan")}]}
    text = json.dumps(
        [extra_fields | x | {"more": extra_fields} for x in make_coco(DETECTIONS)["annotations"]],
        indent=0,
    )
    path = tmp_path / "results.json"
    path.write_text(text)
    assert ik.evaluate(make_coco(OBJECTS), path).summary == expected
    for malformed in text[:-1], text + "[]":
        path.write_text(malformed)
        with pytest.raises(ValueError, match=f"line {text.count(chr(10)) + 1}: not valid JSON"):
            ik.evaluate(make_coco(OBJECTS), path)


def test_ids_that_floats_cannot_tell_apart(expected):
    truth, detections = make_coco(OBJECTS), make_coco(DETECTIONS)["annotations"]
    for record in *truth["annotations"], *detections:
        record["image_id"] += 2**60
    for image in truth["images"]:
        image["id"] += 2**60
    assert ik.evaluate(truth, detections).summary == expected


def test_results_that_name_their_images_and_classes(tmp_path, expected):
    truth, _ = write_input(tmp_path, "voc", OBJECTS)
    stems, detections = sorted(OBJECTS), make_coco(DETECTIONS)["annotations"]
    named = [x | {"category_id": CLASS_NAMES[x["category_id"] - 1]} for x in detections]
    by_id = [x | {"image_id": stems[x["image_id"] - 1]} for x in named]
    by_file = [x | {"file_name": f"{stems[x['image_id'] - 1]}.png"} for x in named]
    for results in by_id, by_file:
        assert ik.evaluate(truth, results).summary == expected
        assert ik.evaluate(make_coco(OBJECTS, 0), results).summary == expected


@pytest.mark.parametrize(
    ("first", "second", "missing"),
    [
        ("yolo", "coco", "truth_format"),
        ("yolo", "coco", "truth_names"),
        ("coco", "xyxy", "detection_format"),
        ("coco", "yolo", "detection_names"),
        ("yolo", "cxcywh-relative", "detection_names"),
        ("yolo", "yolo", "image_sizes"),
    ],
)
def test_a_missing_option_is_named(tmp_path, first, second, missing):
    arguments = write_inputs(tmp_path, first, second)
    with pytest.raises(ValueError, match=f"{missing}= .--{missing.replace('_', '-')}"):
        ik.evaluate(**arguments | {missing: None})


def test_incompatible_inputs(tmp_path):
    arguments = write_inputs(tmp_path, "coco", "cxcywh-relative")
    with pytest.raises(ValueError, match=r"no class is common.*--detection-names"):
        ik.evaluate(**arguments | {"detection_names": ["x", "y", "z"]})
    with pytest.raises(ValueError, match="'cxcywh-relative'"):
        ik.evaluate(**arguments | {"detection_format": "cxcywh"})
    with pytest.raises(ValueError, match=r"found no \.txt file"):
        ik.evaluate(**arguments | {"detections": arguments["truth"]})
    with pytest.raises(ValueError, match="The ground truth comes first"):
        ik.evaluate(make_coco(DETECTIONS)["annotations"], make_coco(OBJECTS))
    with pytest.raises(ValueError, match="missing required field `score`"):
        ik.evaluate(make_coco(DETECTIONS), make_coco(OBJECTS))
    for inputs in (
        (make_coco(OBJECTS), make_arrays(DETECTIONS)),
        (make_arrays(OBJECTS), make_coco(DETECTIONS)),
    ):
        with pytest.raises(ValueError, match="needs an image_id"):
            ik.evaluate(*inputs)
    (arguments["detections"] / "d.txt").rename(arguments["detections"] / "e.txt")
    with pytest.raises(ValueError, match=r"e\.txt, line 1: the image 'e' is not in"):
        ik.evaluate(**arguments)


def test_images_of_one_name_in_two_directories(expected):
    truth, detections = make_coco(OBJECTS), make_coco(DETECTIONS, 0)
    for image in *truth["images"], *detections["images"]:
        image["file_name"] = image["file_name"].replace(".JPG", "/0.jpg")
    assert ik.evaluate(truth, detections).summary == expected
    detections["images"][-1]["file_name"] = "0.jpg"
    with pytest.raises(ValueError, match="several images have that name"):
        ik.evaluate(truth, detections)


def test_one_missing_name_does_not_make_the_rest_join_by_id(expected):
    truth = make_coco(OBJECTS)
    truth["images"].append({"id": 0})
    truth["categories"].append({"id": 0})
    assert ik.evaluate(truth, make_coco(DETECTIONS, 0)).summary == expected


def test_yolo_needs_no_names_against_yolo_nor_a_file_for_an_empty_image(tmp_path, expected):
    arguments = write_inputs(tmp_path, "yolo", "yolo") | {
        "truth_names": None,
        "detection_names": None,
    }
    (arguments["truth"] / "d.txt").unlink()
    assert ik.evaluate(**arguments).summary == expected
    assert ik.evaluate(**arguments, images=list(OBJECTS)).summary == expected


def test_names_and_sizes_from_files(tmp_path, expected):
    arguments = write_inputs(tmp_path, "yolo", "xyxy")
    (arguments["truth"] / "names.txt").write_text("\r\n\r\n".join(CLASS_NAMES), "utf-8-sig")
    (tmp_path / "data.yaml").write_text(
        f"names:\n  2: ant\n  0: zèbre\n  1: {CLASS_NAMES[1]}", "utf-8"
    )
    rows = "".join(f"{HEIGHT};{name}.jpg;{WIDTH}\r\n\r\n" for name in OBJECTS)
    (tmp_path / "sizes.csv").write_text(f"Height; file name;width\r\n{rows}", "utf-8-sig")
    exif = Image.Exif()
    exif[0x0112] = 6
    for name in OBJECTS:
        Image.new("L", (HEIGHT, WIDTH)).save(tmp_path / f"{name}.jpg", exif=exif)
    options = {"truth_names": arguments["truth"] / "names.txt", "image_sizes": tmp_path}
    assert ik.evaluate(**arguments | options).summary == expected
    (arguments["truth"] / "names.txt").unlink()
    options = {"truth_names": tmp_path / "data.yaml", "image_sizes": tmp_path / "sizes.csv"}
    assert ik.evaluate(**arguments | options).summary == expected
    for row in "b,1.280,720", "b,,720", "c,9,9":
        (tmp_path / "sizes.csv").write_text(f"file_name,width,height\nc,8,8\n{row}", "utf-8")
        with pytest.raises(ValueError, match="line 3: expected one positive integer width"):
            ik.evaluate(**arguments | options)


@pytest.mark.parametrize("file_format", ["coco", "voc"])
def test_a_list_of_images(tmp_path, file_format):
    arguments = write_inputs(tmp_path, file_format, "xyxy")
    (tmp_path / "val.txt").write_text("images/d.jpg\n\nb\n")
    result = ik.evaluate(**arguments, images=tmp_path / "val.txt")
    inputs = make_arrays(OBJECTS), make_arrays(DETECTIONS)
    assert result.summary == pytest.approx(ik.evaluate(*[x[1::2] for x in inputs]).summary)
    assert result.summary == pytest.approx(ik.evaluate(*inputs, images=[1, 3]).summary)
    assert result.matches().object.tolist() == ([2, 3, -1] if file_format == "coco" else [0, 1, -1])
    with pytest.raises(ValueError, match="got 'e'"):
        ik.evaluate(**arguments, images=["b", "e"])


@pytest.mark.parametrize(
    ("file_format", "name", "old", "new"),
    [
        ("voc", "c.xml", "</name>\n", "</name><difficult>1</difficult>"),
        ("dota", "c.txt", "ant 0", "ant 1"),
        ("xyxy", "c.txt", "50 50", "50 50 difficult"),
    ],
)
def test_difficult_objects(tmp_path, expected, file_format, name, old, new):
    arguments = write_inputs(tmp_path, file_format, "coco")
    path = arguments["truth"] / name
    path.write_text(path.read_text("utf-8").replace(old, new), "utf-8")
    assert ik.evaluate(**arguments).summary == expected
    assert ik.evaluate(**arguments, protocol="voc07").per_class["ant"]["objects"] == 1


@pytest.mark.skipif(sys.platform == "win32", reason="needs sparse files")
def test_input_over_the_limit_is_refused_unread(tmp_path):
    (tmp_path / "detections").mkdir()
    for name in "detections.json", "detections/b.txt":
        with (tmp_path / name).open("wb") as sparse:
            sparse.truncate(files.MAX_INPUT_BYTES + 1)
        with pytest.raises(ValueError, match="exceeds the limit of 16 GiB"):
            ik.evaluate(make_coco(OBJECTS), tmp_path / name.removesuffix("/b.txt"), fmt="xywh")


@pytest.mark.parametrize("extension", ["jpg", "png", "tiff", "webp"])
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_exif_orientation(tmp_path, expected, extension, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    size = (HEIGHT, WIDTH) if orientation == 6 else (WIDTH, HEIGHT)
    for name in OBJECTS:
        Image.new("L", size).save(tmp_path / f"{name}.{extension}", exif=exif)
    arguments = write_inputs(tmp_path, "yolo", "xyxy") | {"image_sizes": tmp_path}
    assert ik.evaluate(**arguments).summary == expected


@pytest.mark.parametrize("prefix", ["comp4_det_test", "comp3-41_det_val", "Task2"])
@pytest.mark.parametrize("truth_format", ["voc", "dota"])
def test_results_with_one_file_for_each_class(tmp_path, expected, prefix, truth_format):
    truth, options = write_input(tmp_path, truth_format, OBJECTS)
    (directory := tmp_path / "results").mkdir()
    for image, rows in DETECTIONS.items():
        for label, *box, score in rows:
            path = directory / f"{prefix}_{CLASS_NAMES[label].replace(' ', '_')}.txt"
            with path.open("a", encoding="utf-8") as file:
                print(image, score, *box, file=file)
    for name in "voc-results", "dota":
        assert ik.evaluate(truth, directory, detection_format=name, **options).summary == expected


def test_task_2_results_meet_the_bounding_boxes_of_oriented_objects(tmp_path):
    (tmp_path / "a.txt").write_text("5 0 10 5 5 10 0 5 ship 0")
    (results := tmp_path / "Task2_ship.txt").write_text("a 0.9 0 0 10 10")
    result = ik.evaluate(tmp_path / "a.txt", results, truth_format="dota", detection_format="dota")
    assert (result.summary["AP"], result.counts) == (1, {"objects_as_bounding_boxes": 1})


def test_rotated_voc_boxes_beside_axis_aligned_ones(tmp_path):
    arguments = write_inputs(tmp_path, "voc", "coco")
    path = arguments["truth"] / "b.xml"
    box = "<bndbox><ymax>220</ymax><xmin>300</xmin><ymin>100</ymin><xmax>400</xmax></bndbox>"
    rotated = f"<cx>350</cx><cy>160</cy><w>120</w><h>100</h><angle>{np.pi / 2}</angle>"
    path.write_text(
        path.read_text("utf-8").replace(box, f"<robndbox>{rotated}</robndbox>"), "utf-8"
    )
    assert ik.evaluate(**arguments).matches().overlap[4] == pytest.approx(0.8)


def test_xml_in_another_encoding(tmp_path):
    (tmp_path / "a.xml").write_bytes('<?xml version="1.0" encoding="GBK"?><a>木</a>'.encode("gbk"))
    with pytest.raises(ValueError, match=r"a\.xml.*UTF-8"):
        ik.evaluate(tmp_path, [])


def test_a_crossed_quadrilateral_is_measured_as_the_simple_one(tmp_path):
    (tmp_path / "a.txt").write_text("0 0 10 0 0 10 10 10 ship 0")
    (results := tmp_path / "Task1_ship.txt").write_text("a 0.9 0 0 10 0 10 10 0 10")
    result = ik.evaluate(tmp_path / "a.txt", results, truth_format="dota", detection_format="dota")
    assert (result.summary["AP"], result.counts) == (1, {"quadrilaterals_crossed": 1})


def test_one_class_name_in_two_unicode_forms(tmp_path, expected):
    arguments = write_inputs(tmp_path, "voc", "coco")
    path = arguments["truth"] / "b.xml"
    path.write_text(unicodedata.normalize("NFD", path.read_text("utf-8")), "utf-8")
    assert ik.evaluate(**arguments).summary == expected


@pytest.mark.parametrize("id_offset", [0, -1, -5, 2**24 - 2, 2**31, 2**60])
@pytest.mark.parametrize("small_blocks", [True, False])
def test_a_file_of_standard_results_equals_its_loaded_records(
    tmp_path, force_path, small_blocks, id_offset
):
    force_path(small_blocks=small_blocks)
    truth, results = generate_coco(3)
    results = [
        {key: x[key] for key in ("score", "bbox", "category_id", "image_id")} for x in results
    ]
    for record in *truth["annotations"], *results:
        record["image_id"] += id_offset
    for image in truth["images"]:
        image["id"] += id_offset
    path = tmp_path / "results.json"
    path.write_text(json.dumps(results, separators=(",", ":")))
    assert ik.evaluate(truth, path).summary == ik.evaluate(truth, results).summary


@pytest.mark.parametrize("key", ["image_id", "category_id"])
@pytest.mark.parametrize("value", [1.5, True, None])
def test_an_id_that_is_no_integer_is_named(tmp_path, key, value):
    results = make_coco(DETECTIONS)["annotations"]
    results[2][key] = value
    (tmp_path / "results.json").write_text(json.dumps(results))
    with pytest.raises(ValueError, match=f"record 3: .*{key}"):
        ik.evaluate(make_coco(OBJECTS), tmp_path / "results.json")


def test_a_large_data_set_is_read_in_batches(tmp_path, monkeypatch, force_path, expected):
    force_path(small_blocks=True)
    monkeypatch.delattr(json_records, "load_json")  # the fallback would hide a failure
    assert ik.evaluate(**write_inputs(tmp_path, "coco", "coco")).summary == expected


def test_the_first_result_with_an_unknown_image_is_named(tmp_path):
    truth, _ = generate_coco(3)
    fields = {"category_id": truth["categories"][0]["id"], "score": 0.5, "bbox": [0, 0, 1, 1]}
    image_ids = [truth["images"][0]["id"], 9009, 9007, 9009]
    path = tmp_path / "results.json"
    path.write_text(json.dumps([{"image_id": x, **fields} for x in image_ids]))
    with pytest.raises(ValueError, match="record 2: the image 9009 "):
        ik.evaluate(truth, path)
