"""Pascal VOC XML: one file for each image."""

from functools import partial
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from ioukit._utils.typing import Array
from ioukit.evaluation._data.annotations import Annotations, SourceFormat
from ioukit.evaluation._data.shapes import Shapes
from ioukit.evaluation._read.coco_metadata import parse_size
from ioukit.evaluation._read.files import Input, read_bytes
from ioukit.evaluation._read.rows import Row, RowError, RowTable, parse_number

VOC = SourceFormat("voc")
_BOX_FIELDS = {
    "bndbox": ("xmin", "ymin", "xmax", "ymax"),
    "robndbox": ("cx", "cy", "w", "h", "angle"),  # roLabelImg: clockwise radians
}
_FLAGS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}


def read_voc(request: Input) -> Annotations:
    """An image has its XML file's name, as in the VOC kit: <filename> is stale after a rename."""
    table, sizes = RowTable(request, request.file_list.select_suffix(".xml"), "object"), []
    rotated_count = 0
    for path in table.iterate_files():
        root = _parse_file(path, allow_empty=request.has_scores)
        sizes.append([parse_size(root.findtext(f"size/{tag}")) for tag in ("width", "height")])
        objects = root.findall("object")
        if len(objects) < sum(1 for _ in root.iter("object")):
            raise ValueError(f"{path}: expected every <object> directly inside <annotation>")
        angles = root.findall("object/attributes/attribute[name='rotation']/value")
        rotated_count += sum(abs(parse_size(x.text)) > 0 for x in angles)
        for number, element in enumerate(objects, 1):
            table.add_row(number, partial(_parse_object, request.has_scores), element)
    annotations = table.build_annotations(VOC, _build_shapes(*table.get_numbers()))
    annotations.counts["objects_with_unused_rotation"] = rotated_count
    annotations.image_sizes = np.array(sizes).reshape(-1, 2)
    return annotations


def _build_shapes(numbers: Array, lengths: Array) -> Shapes:
    is_rotated = lengths == 5
    boxes = Shapes("xyxy", numbers[~is_rotated.repeat(lengths)].reshape(-1, 4))
    if not is_rotated.any():
        return boxes
    values = np.empty((len(lengths), 5))
    values[is_rotated] = numbers[is_rotated.repeat(lengths)].reshape(-1, 5)
    values[~is_rotated] = boxes.convert("cxcywh_rad_cw").values
    return Shapes("cxcywh_rad_cw", values)


def _parse_file(path: Path, allow_empty: bool) -> Element:
    content = read_bytes(path).lstrip()
    if not content and allow_empty:
        return Element("annotation")
    try:
        root = ElementTree.fromstring(content)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise ValueError(f"{path}: expected XML in UTF-8; {error}") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        raise ValueError(f"{path}: expected Pascal VOC's <annotation>; got <{root.tag}>")
    return root


def _parse_object(has_score: bool, element: Element) -> Row:
    name = element.findtext("name", "").strip()
    if not name:
        raise RowError("expected a <name>; got nothing")
    # Direct children only: the parts of a person have boxes too.
    boxes = element.findall("robndbox") or element.findall("bndbox")
    if len(boxes) != 1:
        raise RowError(f"expected one <bndbox> or <robndbox>; got {len(boxes)}")
    numbers = [parse_number(boxes[0].findtext(x), f"<{x}>") for x in _BOX_FIELDS[boxes[0].tag]]
    score = 0.0
    if has_score:
        text = element.findtext("score", element.findtext("confidence"))
        score = parse_number(text, "a detection's <score> or <confidence>")
    flag = element.findtext("difficult", "").strip()
    if flag.lower() not in _FLAGS:
        raise RowError(f"expected 0 or 1 for <difficult>; got {flag[:40]!r}")
    return Row(name, numbers, score, _FLAGS[flag.lower()])
