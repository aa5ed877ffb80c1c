"""Generate the tables of operation by shape by device in docs/formats.md, by running each pair.

Run `python -m tests.support.support_tables` to rewrite them.
"""

import os
import re
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np

import ioukit as ik
from ioukit import parts
from ioukit._geometry.formats import FORMATS
from ioukit._utils.switch import force_path
from tests.support.cuboid_oracle import XYZW, make_oriented_boxes
from tests.support.shape_oracle import make_random_shapes, make_star_polygons

PAGE = Path(__file__).parents[2] / "docs" / "formats.md"
UNSUPPORTED = "no"
_BITMAPS = np.tri(3, 4, dtype=bool)[:, None] & np.ones((4, 1), bool)

COLUMNS = {
    "Box": ("xyxy", make_random_shapes(3, 0, "cxcywh")[:, :4].cumsum(1)),
    "`ltrb`": ("ltrb", np.ones((3, 4))),
    "Rotated box": ("cxcywh_rad_cw", make_random_shapes(3, 0, "cxcywh_rad_cw")),
    "Polygon, K ≤ 4": ("polygon", make_star_polygons(3, 4, 0)),
    "Polygon, K > 4": ("polygon", make_star_polygons(3, 5, 0)),
    "`mask`": ("mask", _BITMAPS),
    "`rle`": ("rle", ik.convert(_BITMAPS, "mask", "rle")),
    "Interval": ("interval", make_random_shapes(3, 0, "interval")),
    "3-D box": ("xyzxyz", make_random_shapes(3, 0, "xyzxyz")),
    "With yaw": ("cxcyczwhd_yaw", make_random_shapes(3, 0, "cxcyczwhd_yaw")),
    "Any rotation": (XYZW, make_oriented_boxes(3, 0)),
    "Pose": ("pose", ik.make_poses(make_star_polygons(3, 17, 0))),
}
"""Each column's format, and three shapes in it."""


def _make_batch(x):
    return [x] if isinstance(x, list) else x[None]


def _make_points(scores, fmt):
    return scores[:, None][:, [0] * FORMATS[fmt].dimensions]


def _match_hungarian(x, scores, fmt, l1_weight):
    return ik.match_hungarian(x, x, measure="iou", l1_weight=l1_weight, fmt=fmt)


def _assign_task_aligned(x, scores, fmt):
    arguments = x, scores[:, None], _make_points(scores, fmt), x, 0 * scores
    return ik.assign_task_aligned(*arguments, measure="iou", fmt=fmt)


def _evaluate(x, scores, fmt):
    if FORMATS[fmt].is_mask:
        truth, options = {"masks": x}, {"iou_type": "segm"}
    elif fmt == "pose":
        truth = {"boxes": x[:, :4], "keypoints": x[:, 5:].reshape(len(x), -1, 3)}
        options = {"iou_type": "keypoints"}
    else:
        truth, options = {"boxes": x}, {"fmt": fmt}
    truth["labels"] = 0 * scores
    metric = ik.AveragePrecision(**options)
    metric.update([truth | {"scores": scores}], [truth])
    return metric.compute()


OPERATIONS = {
    "A measure": lambda x, scores, fmt: ik.iou(x, x, fmt=fmt),
    "`.loss`": lambda x, scores, fmt: ik.iou.loss(x, x, fmt=fmt),
    "`.gradient`": lambda x, scores, fmt: ik.iou.gradient(x, x, fmt=fmt),
    "`.pairwise`": lambda x, scores, fmt: ik.iou.pairwise(x, x, fmt=fmt),
    "`.best`": lambda x, scores, fmt: ik.iou.best(x, x, fmt=fmt),
    "`.topk`": lambda x, scores, fmt: ik.iou.topk(x, x, 2, fmt=fmt),
    "`.pairs`": lambda x, scores, fmt: ik.iou.pairs(x, x, fmt=fmt),
    "`nms`": ik.nms,
    "`soft_nms`": ik.soft_nms,
    "`padded_nms`": lambda x, scores, fmt: ik.padded_nms(_make_batch(x), scores[None], fmt=fmt),
    "`cluster_nms`": ik.cluster_nms,
    "`cluster_nms(distance=True)`": partial(ik.cluster_nms, distance=True),
    "`cluster_nms(weighted=True)`": partial(ik.cluster_nms, weighted=True),
    "`merge_boxes`": ik.merge_boxes,
    "`fuse_boxes`": lambda x, scores, fmt: ik.fuse_boxes([x], [scores], fmt=fmt),
    "`match_boxes`": lambda x, scores, fmt: ik.match_boxes(x, x, fmt=fmt),
    "`match_hungarian(l1_weight=0)`": partial(_match_hungarian, l1_weight=0),
    "`match_hungarian(l1_weight=1)`": partial(_match_hungarian, l1_weight=1),
    "`assign_task_aligned`": _assign_task_aligned,
    "`contains_points`": lambda x, scores, fmt: ik.contains_points(
        x, _make_points(scores, fmt), fmt=fmt
    ),
    "Evaluation": _evaluate,
}

PARTS = {
    "`.size`, `intersection`, `union`": lambda a, b: (a.size, parts.union(a, b)),
    "`enclosure`": parts.enclosure,
    "`centre_offset`, `centre_distance_squared`": parts.centre_distance_squared,
    "`.scaled`": lambda a, b: a.scaled(2),
    "`.sides`": lambda a, b: a.sides,
    "`.centre`": lambda a, b: a.centre,
    "`.aspect`": lambda a, b: a.aspect,
    "`.width`, `.height`": lambda a, b: (a.width, a.height),
    "`enclosure_sides`": parts.enclosure_sides,
    "`edge_offsets`": parts.edge_offsets,
    "`get_keypoints`, `get_object_area`": lambda a, b: parts.get_keypoints(a),
}


def is_supported(operation, fmt, shapes):
    """Run an operation on NumPy arrays. The only error that it may raise names the format."""
    try:
        operation(shapes, np.array([0.9, 0.8, 0.7]), fmt=fmt)
    except ValueError as error:
        if not re.match(f"[.a-z].* does not support fmt='{fmt}': it requires ", str(error)):
            raise
        return False
    return True


class _ExecutorReachedError(Exception):
    pass


def find_gpu_executor(operation, fmt, shapes):
    """Run an operation on imitated CUDA tensors, until it reaches Triton or torch operations."""
    import torch

    def stop_at(target, name):
        return patch(target, side_effect=_ExecutorReachedError(name))

    shapes = shapes if isinstance(shapes, list) else torch.tensor(shapes)
    with (
        force_path(cpu_tensors="triton"),
        stop_at("triton.runtime.KernelInterface.__getitem__", "Triton"),
        stop_at("ioukit._backends.torch.interpreter.run", "torch"),
    ):
        try:
            operation(shapes, torch.tensor([0.9, 0.8, 0.7]).double(), fmt=fmt)
        except _ExecutorReachedError as executor:
            return str(executor)
    return "CPU"


def _has_part(read_part, fmt):
    def trace_part(inputs, _):
        read_part(*map(FORMATS[fmt].decode_shape, inputs))
        return inputs

    try:
        FORMATS[fmt].trace(trace_part, 2)
    except parts.NoMeaningError:
        return False
    return True


def _format_table(title, rows):
    """Format a Markdown table, in which rows with equal cells are merged."""
    names_by_cells = {}
    for name, *cells in rows:
        names_by_cells.setdefault(tuple(cells), []).append(name)
    lines = [[title, *COLUMNS], ["---"] * (1 + len(COLUMNS))]
    lines += [[", ".join(names), *cells] for cells, names in names_by_cells.items()]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def render_operation_table():
    def describe_pair(*pair):
        return find_gpu_executor(*pair) if is_supported(*pair) else UNSUPPORTED

    rows = [
        [name, *(describe_pair(operation, *column) for column in COLUMNS.values())]
        for name, operation in OPERATIONS.items()
    ]
    return _format_table("Operation", rows)


def render_part_table():
    rows = [
        [name, *("yes" if _has_part(part, fmt) else UNSUPPORTED for fmt, _ in COLUMNS.values())]
        for name, part in PARTS.items()
    ]
    return _format_table("Part", rows)


def find_table(title):
    """Return the page's table whose first heading is `title`."""
    return re.search(rf"^\| {title} \|.*\n(\|.*\n)*", PAGE.read_text(encoding="utf-8"), re.M)[0]


if __name__ == "__main__":
    os.environ["TRITON_INTERPRET"] = "1"
    text = PAGE.read_text(encoding="utf-8")
    text = text.replace(find_table("Operation"), render_operation_table())
    PAGE.write_text(text.replace(find_table("Part"), render_part_table()), encoding="utf-8")
