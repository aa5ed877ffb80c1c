"""The options of `ik.evaluate`, `AveragePrecision` and `ioukit eval`, each declared once.

This module is outside `evaluation/`, so that the command's --help does not import Numba.
"""

import inspect
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, get_type_hints

from ioukit._geometry.formats import FormatName
from ioukit._utils.typing import Array
from ioukit._utils.validation import validate_flag

PathLike = str | os.PathLike[str]
IouType = Literal["bbox", "segm", "keypoints", "3d", "bev", "2d"]
ProtocolName = Literal["coco", "lvis", "voc07", "voc12", "dota", "kitti"]
Thresholds = float | Sequence[float] | Array | Mapping[Any, float] | None
RecallPoints = int | Sequence[float] | Array | Literal["all"] | None
MaxDetections = int | Literal["auto"] | None
AreaRanges = Mapping[str, Sequence[float]] | None
ClassNames = PathLike | Iterable[str] | Mapping[Any, str] | None
ImageSizes = PathLike | Mapping[str, Sequence[float]] | Sequence[float] | None


class Option(NamedTuple):
    metavar: str = ""
    """The value's name in --help. A Boolean has none: `use_x` is --x and --no-x."""
    parse: Callable[[str], Any] = str
    default: Any = None


def _parse_named[T](text: str, parse_value: Callable[[str], T], expected: str) -> dict[str, T]:
    items = [item.rsplit("=", 1) for item in text.split(",")]
    with suppress(ValueError):
        if len(mapping := {name.strip(): parse_value(x) for name, x in items}) == len(items):
            return mapping
    raise ValueError(f"{expected}, with each name once; got {text!r}")


def _parse_thresholds(text: str) -> list[float] | dict[str, float]:
    with suppress(ValueError):
        return list(map(float, text.split(",")))
    return _parse_named(text, float, "--thresholds must be like 0.5,0.75 or car=0.7,person=0.5")


def _parse_recall_points(text: str) -> Any:
    return int(text) if text.isdecimal() else text.lower()


def _parse_max_detections(text: str) -> Any:
    if text.lower() in ("auto", "none"):
        return "auto" if text.lower() == "auto" else None
    if not text.isdecimal() or not int(text):
        raise ValueError(f"--max-detections must be a positive integer, auto or none; got {text!r}")
    return int(text)


def _parse_area_ranges(text: str) -> dict[str, list[float]]:
    expected = "--area-ranges must be like tiny=0:256,huge=65536:inf"
    return _parse_named(text, lambda bounds: list(map(float, bounds.split(":"))), expected)


def _parse_list(text: str) -> list[str]:
    return [x.strip() for x in text.split(",")]


class ScoringOptions(TypedDict, total=False):
    """How to match and score. A result stores them, and only equal ones can be combined.

    Attributes:
        iou_type: "bbox" measures boxes. "segm" measures masks: each COCO `segmentation`, or the
            "masks" in each dict of arrays. "keypoints" measures poses, under COCO's protocol.
            KITTI's protocol measures "3d" (its default), "bev" (the bird's-eye view) or "2d".
        protocol: "coco", "lvis", "voc07", "voc12", "dota" or "kitti". By default "lvis" or "kitti"
            for their own ground truth, and otherwise "coco".
        thresholds: By default 0.5 to 0.95 in steps of 0.05 for COCO and LVIS, and otherwise 0.5.
            KITTI's Car has 0.7. A list (0.5,0.75), or a dict with one for each class
            (car=0.7,person=0.5).
        max_detections: The limit for each image and class (under LVIS, for each image), or None.
            Under COCO, "auto" is 100, or no limit if an image has over 100 objects of one class.
            For keypoints, it is always 20.
        inclusive: Count both end pixels of an axis-aligned box, which adds 1 to each side. By
            default only the VOC protocols do.
        recall_points: Where AP samples precision: 11, 40 (KITTI's), 101, "all", or in Python a
            list of recalls. By default, the protocol's.
        use_crowds: Whether crowd regions are ignored. Otherwise they are ordinary objects, as
            CVAT's brush masks need.
        use_scores: Whether detections are ranked by their scores. Otherwise they need none, as many
            pairs as possible are matched, and the metrics are precision, recall and F1.
        class_agnostic: Score all objects and detections as one class, named "all".
        area_ranges: A dict of further ranges of area, with both ends included
            (tiny=0:256,huge=65536:inf). Each adds the metrics AP_name and AR_name.
    """

    iou_type: Annotated[IouType, Option("TYPE", default="bbox")]
    protocol: Annotated[ProtocolName | None, Option("NAME")]
    thresholds: Annotated[Thresholds, Option("LIST", _parse_thresholds)]
    max_detections: Annotated[MaxDetections, Option("N", _parse_max_detections, "auto")]
    inclusive: Annotated[bool | None, Option()]
    recall_points: Annotated[RecallPoints, Option("N", _parse_recall_points)]
    use_crowds: Annotated[bool, Option(default=True)]
    use_scores: Annotated[bool, Option(default=True)]
    class_agnostic: Annotated[bool, Option(default=False)]
    area_ranges: Annotated[AreaRanges, Option("LIST", _parse_area_ranges)]


class Options(ScoringOptions, total=False):
    """Also how to read and align the inputs.

    Attributes:
        fmt: The format of arrays ("xyxy" by default), of plain text, and of a COCO `bbox` that
            does not have four numbers.
        truth_format: The columns of text files: "yolo", "yolo-seg", "yolo-pose", "yolo-obb",
            "dota", or for `class coordinates` a format such as "xywh" or "cxcywh-relative".
            "coco" and "voc" are recognized by their extensions.
        detection_format: The same, or "voc-results", or "ultralytics" for its predictions.json.
        truth_names: The names of numbered classes: a file with one on each line, a YOLO data.yaml,
            a COCO file, which names the images too, or in Python a list or a dict.
        detection_names: The same for the detections.
        image_sizes: For normalized coordinates, if neither input has sizes: a directory of images,
            a CSV file of file_name,width,height, one size such as "640x480", or in Python one
            (width, height) or a dict of them by name.
        images: Evaluate only these: a file with a name or id on each line, or in Python a list.
        split: Evaluate only this split of a data.yaml ("val" by default) or of a directory.
        classes: Evaluate only this list of the ground truth's names or ids (person,car).
        class_offset: Added to each detection's class number. Any value, 0 too, skips the check of
            class numbers against geometry.
        match_images_by: "id" or "name": whether the detections' image ids are the ground truth's
            ids or file names.
    """

    fmt: Annotated[FormatName | None, Option("FORMAT")]
    truth_format: Annotated[str | None, Option("FORMAT")]
    detection_format: Annotated[str | None, Option("FORMAT")]
    truth_names: Annotated[ClassNames, Option("FILE")]
    detection_names: Annotated[ClassNames, Option("FILE")]
    image_sizes: Annotated[ImageSizes, Option("SIZES")]
    images: Annotated[PathLike | Iterable[int | str] | None, Option("FILE")]
    split: Annotated[str | None, Option("NAME")]
    classes: Annotated[Iterable[int | str] | None, Option("LIST", _parse_list)]
    class_offset: Annotated[int | None, Option("N", int)]
    match_images_by: Annotated[Literal["id", "name"] | None, Option("KEY")]


@cache
def list_options(group: type) -> dict[str, Option]:
    hints = get_type_hints(group, include_extras=True)
    return {name: hint.__metadata__[0] for name, hint in hints.items()}


def describe_option(name: str) -> str:
    """Return the text under "Attributes", or nothing under `python -OO`."""
    text = "\n".join(inspect.getdoc(group) or "" for group in (ScoringOptions, Options))
    match = re.search(rf"^    {name}: (.*(\n        .*)*)", text, re.MULTILINE)
    return " ".join(match[1].split()) if match else ""


def fill_defaults(group: type, arguments: Mapping[str, Any]) -> Any:
    """Return every option of a group, with the Booleans validated."""
    options = list_options(group)
    values = {name: option.default for name, option in options.items()}
    for name, value in arguments.items():
        if name not in options:
            raise TypeError(f"got an unexpected keyword argument {name!r}")
        is_flag = not options[name].metavar and value is not values[name]
        values[name] = validate_flag(value, name) if is_flag else value
    return values


def expand_options(documented: Any, function: Any, group: type) -> None:
    """Replace `**options` in a signature and a docstring, for `help` and `inspect`."""
    signature, hints = inspect.signature(function), get_type_hints(group)
    parameters = [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=x.default, annotation=hints[name]
        )
        for name, x in list_options(group).items()
    ]
    *explicit, _ = signature.parameters.values()
    function.__signature__ = signature.replace(parameters=[*explicit, *parameters])
    lines = "".join(f"    {name}: {describe_option(name)}\n" for name in hints)
    documented.__doc__ = re.sub(r"    \*\*options:.*\n", lines, inspect.getdoc(documented) or "")
