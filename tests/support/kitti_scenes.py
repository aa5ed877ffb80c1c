"""Generated KITTI frames, a plain implementation of the kit's rules, and MMDetection3D's port."""

import importlib.metadata
import math
import random
import sys
from types import ModuleType, SimpleNamespace

import numpy as np
import shapely

THRESHOLDS = {"Car": 0.7, "Pedestrian": 0.5, "Cyclist": 0.5}
LEVELS = {"easy": (40, 0, 0.15), "moderate": (25, 1, 0.3), "hard": (25, 2, 0.5)}
_SIZES = {"Car": (1.5, 1.6, 4), "Van": (2.2, 1.9, 5), "Truck": (3.2, 2.6, 10)}
_SIZES |= dict.fromkeys(["Pedestrian", "Person_sitting", "Cyclist"], (1.7, 0.7, 1.1))
_NAMES = ["Car"] * 5 + ["Pedestrian"] * 3 + ["Cyclist"] * 2 + ["Van", "Person_sitting", "Truck"]
_DETECTED_AS = {"Van": "Car", "Person_sitting": "Pedestrian"}
_NO_BOX = [-1, -1, -1, -1000, -1000, -1000, -10]


def generate_frames(seed, frame_count):
    """Return the label rows and the result rows of each frame.

    Whole pixels and rounded scores give ties, and values that fall exactly on the limits.
    """
    rng = random.Random(seed)

    def make_object():
        name, x, y = rng.choice(_NAMES), rng.randrange(1100), rng.randrange(100, 200)
        height = rng.choice([24, 25, 26, 27, 40, 41, 42, 50, 60, 80, 120])
        return [
            name,
            rng.choice([0, 0, 0, 0, 0, 0.15, 0.3, 0.5, 0.6]),
            rng.choice([0, 0, 0, 0, 0, 1, 2, 3]),
            round(rng.uniform(-3, 3), 2),
            *(x, y, x + rng.choice([10, 20, 60]), y + height),
            *_SIZES[name],
            *(round(rng.uniform(*x), 2) for x in ((-20, 20), (1, 2), (5, 60), (-3, 3))),
        ]

    def perturb_row(row, scale):
        box_2d = [x + round(rng.uniform(-3, 3) * scale) for x in row[4:8]]
        box = [round(x + rng.uniform(-0.15, 0.15) * scale, 2) for x in row[8:15]]
        return [*row[:3], round(row[3] + rng.uniform(-1, 1), 2), *box_2d, *box]

    def make_detection(row, max_score):
        name = rng.choice(_NAMES) if rng.random() < 0.15 else _DETECTED_AS.get(row[0], row[0])
        name = name.lower() if rng.random() < 0.1 else name
        score = round(rng.uniform(max_score - 0.6, max_score), 2)
        return [name, -1, -1, *perturb_row(row, rng.choice([0.3, 0.6, 1.2]))[3:], score]

    def make_edge_cases(row):
        exact, low = make_detection(row, 1), make_detection(row, 1)
        exact[4:8] = *row[4:6], row[4] + (row[6] - row[4]) * rng.choice([5, 7]) // 10, row[7]
        low[4:8] = *row[4:7], row[5] + (39 if row[7] - row[5] > 39 else 24)
        other_class, tie = [rng.choice(_NAMES), *low[1:]], [*make_detection(row, 1)[:15], low[15]]
        return rng.choice([[exact], [other_class], [low, tie], [tie, [*tie[:3], 0, *tie[4:]]]])

    labels, results = [], []
    for _ in range(frame_count):
        objects = [make_object() for _ in range(rng.randrange(1, 9))]
        objects += [perturb_row(x, 0.7) for x in objects if rng.random() < 0.2]
        rng.shuffle(objects)
        detections = [
            make_detection(x, 1) for x in objects for _ in range(rng.choice([0, 1, 1, 2]))
        ]
        detections += [x for row in objects if rng.random() < 0.3 for x in make_edge_cases(row)]
        for _ in range(rng.randrange(5)):
            detections.append(make_detection(make_object(), 0.7))
            x1, y1, x2, y2 = detections[-1][4:8]
            if rng.random() < 0.5:
                region = [x1 + rng.choice([-9, 3, 5, 6]), y1 - 9, x2 + 9, y2 + 9]
                objects.append(["DontCare", -1, -1, -10, *region, *_NO_BOX])
        rng.shuffle(detections)
        labels.append(objects)
        results.append(detections)
    return labels, results


def write_frames(directory, labels, results):
    for name, frames in ("label_2", labels), ("results", results):
        (directory / name).mkdir()
        for index, rows in enumerate(frames):
            text = "".join(" ".join(map(str, row)) + "\n" for row in rows)
            (directory / name / f"{index:06}.txt").write_text(text)
    return directory / "label_2", directory / "results"


def convert_to_arrays(frames):
    def convert_frame(rows):
        table = np.array([[*row[1:], 0][:15] for row in rows], float).reshape(-1, 15)
        columns = {"truncation": 0, "occlusion": 1, "alpha": 2, "scores": 14}
        columns |= {"boxes_2d": slice(3, 7), "boxes": slice(7, 14)}
        return {"labels": [x[0] for x in rows]} | {k: table[:, x] for k, x in columns.items()}

    return list(map(convert_frame, frames))


def make_footprint(x, z, length, width, rotation_y):
    cos, sin = math.cos(rotation_y), math.sin(rotation_y)
    corners = [(a * length / 2, b * width / 2) for a, b in ((1, 1), (1, -1), (-1, -1), (-1, 1))]
    return shapely.Polygon([(x + u * cos + v * sin, z - u * sin + v * cos) for u, v in corners])


def _compute_overlap(a, b, iou_type):
    if iou_type in ("2d", "iof"):
        sides = [min(a[6 + i], b[6 + i]) - max(a[4 + i], b[4 + i]) for i in (0, 1)]
        intersection = max(sides[0], 0) * max(sides[1], 0)
        sizes = [(x[6] - x[4]) * (x[7] - x[5]) for x in (a, b)]
    elif math.dist(a[11:14], b[11:14]) > 12:
        return 0
    else:
        first, second = (make_footprint(*(x[i] for i in (11, 13, 10, 9, 14))) for x in (a, b))
        intersection, sizes = (first & second).area, [first.area, second.area]
    if iou_type == "3d":
        intersection *= max(min(a[12], b[12]) - max(a[12] - a[8], b[12] - b[8]), 0)
        sizes = [sizes[0] * a[8], sizes[1] * b[8]]
    return intersection / (sizes[0] if iou_type == "iof" else sum(sizes) - intersection)


def compute_plain_curves(labels, results, iou_type, name, threshold):
    """Return precision and orientation similarity as (levels, 2, 41), by loops over rows."""
    frames = []
    for objects, detections in zip(labels, results, strict=True):
        regions = [x for x in objects if x[0] == "DontCare" and iou_type == "2d"]
        objects = [x for x in objects if name in (x[0], _DETECTED_AS.get(x[0]))]
        overlaps = [[_compute_overlap(d, x, iou_type) for d in detections] for x in objects]
        options = [{i: x for i, x in enumerate(row) if x > threshold} for row in overlaps]
        covered = [
            any(_compute_overlap(d, x, "iof") > threshold for x in regions) for d in detections
        ]
        frames.append((list(zip(objects, options, strict=True)), detections, covered))
    return np.array([_compute_level(frames, name, *limits) for limits in LEVELS.values()])


def _compute_level(frames, name, min_height, max_occlusion, max_truncation):
    def is_counted(x):
        is_visible = x[2] <= max_occlusion and x[1] <= max_truncation
        return x[0] == name and is_visible and x[7] - x[5] > min_height

    def match_frames(min_score):
        true_pairs, false_count = [], 0
        for objects, detections, covered in frames:
            unused = [i for i, x in enumerate(detections) if x[15] >= (min_score or 0)]
            low = {i for i in unused if detections[i][7] - detections[i][5] < min_height}
            candidates = {i for i in unused if detections[i][0].lower() == name.lower()} - low
            for row, overlaps in objects:
                choices = [i for i in unused if i in overlaps and i in candidates | low]
                if min_score is None:
                    ranks = [detections[i][15] for i in choices]
                else:
                    ranks = [overlaps[i] if i in candidates else -1 for i in choices]
                if choices:
                    unused.remove(choice := choices[ranks.index(max(ranks))])
                    if choice in candidates and is_counted(row):
                        true_pairs.append((row, detections[choice]))
            false_count += sum(i in candidates and not covered[i] for i in unused)
        return true_pairs, false_count

    count = sum(is_counted(row) for objects, _, _ in frames for row, _ in objects)
    scores = sorted((detection[15] for _, detection in match_frames(None)[0]), reverse=True)
    curves, recall, index = np.zeros((2, 41)), 0, 0
    for i, score in enumerate(scores, 1):
        if i < len(scores) and (i + 1) / count - recall < recall - i / count:
            continue
        pairs, false_count = match_frames(score)
        similarity = sum((1 + math.cos(a[3] - b[3])) / 2 for a, b in pairs)
        curves[:, index] = np.array([len(pairs), similarity]) / (len(pairs) + false_count)
        recall, index = recall + 1 / 40, index + 1
    return [[curve[i:].max() for i in range(41)] for curve in curves]


def load_port(compute_footprint_overlaps):
    """Return the port's `eval` module, with a replacement for its CUDA function.

    The package is not imported, so mmdet3d needs none of its dependencies.
    """
    distribution = importlib.metadata.distribution("mmdet3d")
    package = sys.modules["kitti_port"] = ModuleType("kitti_port")
    package.__path__ = [str(distribution.locate_file("mmdet3d/evaluation/functional/kitti_utils"))]
    replacement = SimpleNamespace(rotate_iou_gpu_eval=compute_footprint_overlaps)
    sys.modules["kitti_port.rotate_iou"] = replacement
    return importlib.import_module("kitti_port.eval")


def convert_for_port(frames):
    return [
        {
            "name": np.array(x["labels"], str),
            "truncated": x["truncation"],
            "occluded": x["occlusion"],
            "alpha": x["alpha"],
            "bbox": x["boxes_2d"],
            "dimensions": x["boxes"][:, [2, 0, 1]],
            "location": x["boxes"][:, 3:6],
            "rotation_y": x["boxes"][:, 6],
            "score": x["scores"],
        }
        for x in convert_to_arrays(frames)
    ]


def run_port(port, labels, results):
    """Return AP as ([40, 11] recall points, classes, [2d, aos, bev, 3d], levels)."""
    thresholds = np.tile(list(THRESHOLDS.values()), (1, 3, 1))
    tables = port.do_eval(labels, results, [0, 1, 2], thresholds, ["bbox", "bev", "3d", "aos"])
    return np.array(tables)[[[4, 7, 5, 6], [0, 3, 1, 2]], ..., 0].swapaxes(1, 2) / 100


def get_table(result):
    """Return a result's table in the layout of `run_port`."""
    table = result.to_dict()["table"]
    return np.array([[list(x.values()) for x in table[name].values()] for name in THRESHOLDS])
