"""One small scene, written in every annotation format."""

import json

import numpy as np

# Sizes are powers of two, so that normalized coordinates are exact.
WIDTH, HEIGHT = 512, 256
CLASS_NAMES = ["zèbre", "traffic light", "ant"]
OBJECTS = {
    "café.v1": [(0, 8, 8, 108, 108), (1, 200, 20, 240, 70)],
    "b": [(0, 50, 50, 70, 70), (2, 300, 100, 400, 220)],
    "c": [(2, 10, 10, 50, 50)],
    "d": [],
}
DETECTIONS = {
    "café.v1": [(0, 12, 8, 108, 118, 0.5), (1, 200, 28, 240, 70, 0.001), (2, 1, 1, 9, 9, 0.7)],
    "b": [(0, 50, 50, 70, 73, 0.9), (2, 320, 100, 400, 220, 0.6)],
    "d": [(0, 0, 0, 60, 60, 0.8)],
}


def make_arrays(rows_by_image):
    tables = [
        np.reshape(rows_by_image.get(name, []), (-1, 5 + (rows_by_image is DETECTIONS)))
        for name in OBJECTS
    ]
    return [{"labels": x[:, 0], "boxes": x[:, 1:5], "scores": x[:, -1]} for x in tables]


def make_coco(rows_by_image, first=1):
    names = sorted(OBJECTS, reverse=first == 0)
    records = [
        {"image_id": names.index(image) + first, "category_id": label + first}
        | {"bbox": [x1, y1, x2 - x1, y2 - y1]}
        | ({"score": score[0]} if score else {})
        for image, rows in rows_by_image.items()
        for label, x1, y1, x2, y2, *score in rows
    ]
    images = [
        {"id": i, "file_name": f"val\\{name}.JPG", "width": WIDTH, "height": HEIGHT}
        for i, name in enumerate(names, first)
    ]
    categories = [{"id": i, "name": name} for i, name in enumerate(CLASS_NAMES, first)]
    return {"images": images, "annotations": records, "categories": categories}


def format_voc(rows):
    objects = "".join(
        f"<object>\n<name>{CLASS_NAMES[label]}</name>\n"
        + "".join(f"<score>{x}</score>" for x in score)
        + "<part><name>hand</name><bndbox><xmin>0</xmin></bndbox></part>\n"
        f"<bndbox><ymax>{y2}</ymax><xmin>{x1}</xmin><ymin>{y1}</ymin><xmax>{x2}</xmax></bndbox>\n"
        "</object>\n"
        for label, x1, y1, x2, y2, *score in rows
    )
    size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
    return f'<?xml version="1.0"?>\n<annotation>\n{size}\n{objects}</annotation>\n'


def format_line(file_format, image, label, x1, y1, x2, y2, *score):
    corners = np.array([[x1, y1], [x2, y1], [x2, y2], [x1, y2]])
    normalized = corners / [WIDTH, HEIGHT]
    box = [*normalized.mean(axis=0), *(normalized[2] - normalized[0])]
    class_name = CLASS_NAMES[label].replace(" ", "-")
    fields = {
        "yolo": [label, *box, *score],
        "yolo-obb": [label, *normalized.ravel(), *score],
        "dota": [image, *score, *corners.ravel()] if score else [*corners.ravel(), class_name, 0],
        "xyxy": [CLASS_NAMES[label], *score, x1, y1, x2, y2],
        "cxcywh-relative": [label, *score, *box],
        "polygon": [class_name, *score, *corners.ravel(), *corners[: label % 2].ravel()],
    }
    return " ".join(map(str, fields[file_format])) + "\n"


def write_input(directory, file_format, rows_by_image):
    """Return the path of one input's files, and the options that they require."""
    role = "truth" if rows_by_image is OBJECTS else "detection"
    path = directory / role
    if file_format == "coco":
        path = path.with_suffix(".json")
        content = json.dumps(
            make_coco(rows_by_image, int(rows_by_image is OBJECTS)), indent=1, ensure_ascii=False
        )
        path.write_text(content, "utf-8")
        return path, {}
    texts = {}
    for image, rows in rows_by_image.items():
        if file_format == "voc":
            texts[f"{image}.xml"] = format_voc(rows)
        elif file_format == "dota" and rows_by_image is DETECTIONS:
            for row in rows:
                name = f"Task1_{CLASS_NAMES[row[0]].replace(' ', '-')}.txt"
                texts[name] = texts.get(name, "") + format_line(file_format, image, *row)
        else:
            header = "imagesource:GoogleEarth\ngsd:0.1\n" * (file_format == "dota")
            texts[f"{image}.txt"] = header + "".join(
                format_line(file_format, image, *row) for row in rows
            )
    path.mkdir()
    for name, text in texts.items():
        (path / name).write_text(text, "utf-8")
    options = {} if file_format == "voc" else {f"{role}_format": file_format}
    if file_format in ("yolo", "yolo-obb", "cxcywh-relative"):
        options |= {f"{role}_names": CLASS_NAMES, "image_sizes": (WIDTH, HEIGHT)}
    return path, options


def write_coco_files(directory, truth, results):
    paths = directory / "truth.json", directory / "results.json"
    for path, content in zip(paths, (truth, results), strict=True):
        path.write_text(json.dumps(content))
    return paths


def write_inputs(directory, first, second):
    (truth, truth_options), (detections, detection_options) = (
        write_input(directory, first, OBJECTS),
        write_input(directory, second, DETECTIONS),
    )
    return {"truth": truth, "detections": detections, **truth_options, **detection_options}


FILE_FORMATS = ["coco", "voc", "yolo", "yolo-obb", "dota", "xyxy", "cxcywh-relative", "polygon"]
