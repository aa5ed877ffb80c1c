"""Keypoints, as `extra_columns["keypoints"]` of shape (N, K, 3) beside the boxes.

A reader that knows the sigmas of OKS sets `metadata["sigmas"]` to their source and their values.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Annotated, Any

import msgspec
import numpy as np

from ioukit._backends import get_backend
from ioukit._backends.masks import Locator
from ioukit._geometry.formats.poses import MAX_KEYPOINTS
from ioukit._operators.poses import make_poses
from ioukit._utils.typing import Array
from ioukit.evaluation._data.annotations import NO_AREA, Annotations, check_unmasked, format_option
from ioukit.evaluation._data.shapes import Shapes
from ioukit.evaluation._read import json_records
from ioukit.evaluation._read.coco_metadata import DatasetMetadata, parse_size
from ioukit.evaluation._read.files import Input
from ioukit.evaluation._read.text_kernels import parse_decimals
from ioukit.measures._keypoints import COCO_SIGMAS

_CROWDPOSE_SIGMAS = (*COCO_SIGMAS[5:], 0.079, 0.079)
_NO_BOX = (math.nan,) * 4
_KeypointShape = tuple[Annotated[int, msgspec.Meta(ge=1)], Annotated[int, msgspec.Meta(ge=2, le=3)]]


def make_missing_error(request: Input) -> ValueError:
    return ValueError(
        f"{format_option('iou_type')} 'keypoints' reads COCO's `keypoints`, YOLO pose rows or "
        f"arrays with 'keypoints'; {request.name} has none"
    )


def stack_keypoints(
    numbers: Array,
    lengths: Array,
    request: Input,
    locate: Locator,
    widths: Sequence[int] = (3,),
    keypoint_count: int | None = None,
    is_optional: Array | bool = False,
) -> Array:
    """Return (N, K, 3) from concatenated rows, where row i has lengths[i] numbers.

    Args:
        widths: How many numbers a keypoint may have. 2 omits the visibility.
        keypoint_count: By default the ground truth's, or else that of most rows.
        is_optional: The rows that may be empty. They have no labelled keypoint.
    """
    if not lengths.any():
        raise make_missing_error(request)
    length, source = int(np.bincount(lengths[lengths > 0]).argmax()), "most rows have"
    if keypoint_count is not None:
        source = "`kpt_shape` declares"
    elif (truth := request.ground_truth) is not None and len(truth):
        keypoint_count, source = truth.extra_columns["keypoints"].shape[1], "the ground truth has"
    fitting = [x for x in widths if length == x * (keypoint_count or length // x)]
    if len(fitting) > 1 and request.has_scores and numbers[2::3].max() > 2:
        fitting = [2]  # every third number is not a confidence
    width = max(fitting or widths)
    count = keypoint_count or length // width
    is_absent = (lengths == 0) & is_optional
    is_invalid = ((lengths != width * count) | (count > MAX_KEYPOINTS)) & ~is_absent
    if is_invalid.any():
        row, fields = int(is_invalid.argmax()), "x, y, visibility" if width == 3 else "x, y"
        expected = f"{fields} for each of 1 to {MAX_KEYPOINTS} keypoints"
        if keypoint_count or (fitting and count <= MAX_KEYPOINTS):
            expected = f"{width * count} numbers for {count} keypoints ({fields}), as {source}"
        raise ValueError(f"{locate(row)}: expected {expected}; got {lengths[row]} numbers")
    if len(fitting) > 1 and not request.has_scores and not np.isin(numbers[2::3], (0, 1, 2)).all():
        raise ValueError(
            f"{locate(0)}: {length} numbers without visibility flags of 0, 1 or 2 could be "
            f"{length // 3} or {length // 2} keypoints. Give a data.yaml with `kpt_shape`"
        )
    keypoints = numbers.reshape(-1, count, width)
    if width == 2:  # as in Ultralytics, (0, 0) or a negative coordinate is not labelled
        is_labelled = ~(keypoints < 0).any(axis=2) & keypoints.any(axis=2)
        keypoints = np.dstack([keypoints, is_labelled | (request.role == "detection")])
    if not is_absent.any():
        return keypoints
    padded = np.zeros((len(lengths), count, 3))
    padded[~is_absent] = keypoints
    return padded


def copy_keypoints(values: Any, row_count: int, name: str) -> Array:
    """Return the "keypoints" in the dict `name` as (N, K, 3), where K is 0 if N is."""
    name, shape = f"{name}['keypoints']", None
    if values is not None:
        check_unmasked(values, name)
        backend = get_backend(values)
        keypoints = np.array(backend.to_numpy(backend.as_array(values, name)), float)
        shape = keypoints.shape
    if not row_count and not (shape and shape[0]):
        return np.empty((0, 0, 3))
    is_valid = shape and shape[2:] in ((2,), (3,)) and 1 <= shape[1] <= MAX_KEYPOINTS
    if not is_valid or len(keypoints) != row_count:
        raise ValueError(
            f"{name} must have shape ({row_count}, K, 3) or ({row_count}, K, 2), like 'boxes', "
            f"with K from 1 to {MAX_KEYPOINTS}; got {shape}"
        )
    if keypoints.shape[2] == 2:
        return np.dstack([keypoints, np.ones(keypoints.shape[:2])])
    return np.where(np.isnan(keypoints) & ~(keypoints[..., 2:] > 0), 0, keypoints)


def concatenate_keypoints(images: Sequence[Mapping[str, Any]], name: str) -> Array:
    parts = {i: x["keypoints"] for i, x in enumerate(images) if len(x["boxes"])}
    first = min(parts)
    for index, keypoints in parts.items():
        if keypoints.shape[1] != parts[first].shape[1]:
            raise ValueError(
                f"{name}[{index}] must have {parts[first].shape[1]} keypoints for each box, as "
                f"{name}[{first}] has; got {keypoints.shape[1]}"
            )
    return np.concatenate(list(parts.values()))


def add_yolo_keypoints(
    annotations: Annotations,
    numbers: Array,
    lengths: Array,
    request: Input,
    config: Mapping[str, Any],
) -> None:
    """Add the keypoints, and the sigmas that Ultralytics uses, given a data.yaml's `config`."""
    count, widths = None, [3, 2]
    if "kpt_shape" in config:
        count, *widths = _convert_field(config, "kpt_shape", _KeypointShape, request)
    keypoints = stack_keypoints(numbers, lengths, request, annotations.locate, widths, count)
    annotations.extra_columns["keypoints"], count = keypoints, keypoints.shape[1]
    if config.get("kpt_oks_sigmas"):
        sigma_type = Annotated[float, msgspec.Meta(gt=0)]
        length = msgspec.Meta(min_length=count, max_length=count)
        sigmas_type = Annotated[tuple[sigma_type, ...], length]
        sigmas = _convert_field(config, "kpt_oks_sigmas", sigmas_type, request)
        annotations.metadata["sigmas"] = f"`kpt_oks_sigmas` of {request.name}", sigmas
    elif count != len(COCO_SIGMAS):
        annotations.metadata["sigmas"] = f"1/{count}, as in Ultralytics", (1 / count,) * count


def _convert_field(config: Mapping[str, Any], key: str, value_type: Any, request: Input) -> Any:
    values = config[key]
    with suppress(TypeError, ValueError):  # YAML has numbers such as .26, which JSON does not
        values = [float(x) for x in values] if isinstance(values, list) else values
    return json_records.convert_value(values, value_type, f"{request.name}, `{key}`")


class KeypointColumn:
    """Accumulates COCO's `keypoints`, whose bounds stand for a missing `bbox`."""

    def __init__(self, request: Input, locate: Locator) -> None:
        self._request, self._locate = request, locate
        self._numbers = bytearray()
        self._lengths: list[int] = []
        self._declared_counts: list[float] = []

    def add_records(self, records: list[Any]) -> None:
        """Also give NaN to each record that has no `bbox`."""
        values = [x.keypoints for x in records]
        numbers, lengths = _parse_plain_lists(values) or self._convert_lists(values)
        self._numbers += numbers.data
        self._lengths += lengths
        if not self._request.has_scores:
            self._declared_counts += [parse_size(x.num_keypoints) for x in records]
        for record in records:
            record.bbox = record.bbox or _NO_BOX

    def apply(
        self, annotations: Annotations, metadata: DatasetMetadata | None, widths: Sequence[int]
    ) -> None:
        request, declared_counts = self._request, np.array(self._declared_counts, float)
        if request.iou_type != "keypoints":
            request = Input(request.role, request.source)  # the ground truth has no keypoints
        is_truth, lengths = len(declared_counts) > 0, np.array(self._lengths)
        arguments = np.frombuffer(self._numbers), lengths, request, self._locate, widths
        keypoints = stack_keypoints(*arguments, is_optional=is_truth and ~(declared_counts > 0))
        boxes = annotations.shapes.values.copy()
        if annotations.shapes.fmt == "xywh" and (has_no_box := np.isnan(boxes[:, 0])).any():
            if is_truth:
                corners = make_poses(keypoints)[:, :4]
            else:  # as in pycocotools, whatever their confidence
                x, y = keypoints[..., 0], keypoints[..., 1]
                corners = np.stack([x.min(1), y.min(1), x.max(1), y.max(1)], axis=1)
            corners[:, 2:] -= corners[:, :2]
            annotations.shapes = Shapes("xywh", np.where(has_no_box[:, None], corners, boxes))
            if request.iou_type != "keypoints":
                annotations.counts["detections_as_keypoint_bounds"] = int(has_no_box.sum())
        if request.iou_type != "keypoints":
            return
        annotations.extra_columns["keypoints"] = keypoints
        if is_truth:
            annotations.is_ignored = declared_counts == 0
            annotations.extra_columns["num_keypoints"] = declared_counts
            if keypoints.shape[1] == len(_CROWDPOSE_SIGMAS) and _is_crowdpose(
                annotations, metadata
            ):
                annotations.metadata["sigmas"] = "CrowdPose's", _CROWDPOSE_SIGMAS

    def _convert_lists(self, values: list[Any]) -> tuple[Array, list[int]]:
        rows = []
        for row, value in enumerate(values, len(self._lengths)):
            loaded = msgspec.json.decode(value) if isinstance(value, msgspec.Raw) else value
            try:
                rows.append(msgspec.convert(loaded or [], list[float], strict=False))
            except msgspec.ValidationError as error:
                raise ValueError(f"{self._locate(row)}, `keypoints`: {error}") from None
        return np.fromiter(chain.from_iterable(rows), float), list(map(len, rows))


def _parse_plain_lists(values: list[Any]) -> tuple[Array, list[int]] | None:
    """Return the numbers and lengths of unparsed JSON lists, without a Python float for each."""
    if set(map(type, values)) != {msgspec.Raw}:
        return None
    text = b"".join(values)
    text = text.translate(None, b" \t\r\n") if b"\n" in text else text
    data = np.frombuffer(text, np.uint8)
    ends = np.flatnonzero((data == ord(",")) | (data == ord("]")))
    bounds = np.append(0, np.flatnonzero(data[ends] == ord("]")) + 1)
    if len(bounds) != len(values) + 1 or b'"' in text:
        return None
    starts = np.append(0, ends[:-1] + 1)
    starts[bounds[:-1]] += 1  # the opening bracket
    numbers = parse_decimals(data, starts, ends, ord("."))
    others = np.flatnonzero(~np.isfinite(numbers))  # such as 1e-05
    try:
        numbers[others] = [float(text[starts[i] : ends[i]]) for i in others]
    except ValueError:
        return None
    return numbers, np.diff(bounds).tolist()


def _is_crowdpose(annotations: Annotations, metadata: DatasetMetadata | None) -> bool:
    """AI Challenger also has 14 keypoints and no `area`, but starts at the right shoulder."""
    categories = (metadata and metadata.categories) or []
    if names := [x.keypoints for x in categories if x.keypoints and isinstance(x.keypoints, list)]:
        return all(x[:2] == ["left_shoulder", "right_shoulder"] for x in names)
    return bool(np.all(annotations.areas == NO_AREA))
