"""Pair COCO detections with their ground truth, then regress them onto it under each loss.

python examples/regress_coco.py instances.json results.json
"""

import argparse
import json
import math
import sys
from collections import defaultdict
from pathlib import Path

import torch

import ioukit as ik

STEP_COUNT = 300

Groups = dict[tuple[str, str], list[list[float]]]


def read_boxes(path: Path, has_scores: bool) -> Groups:
    """Return the xywh boxes of a COCO file by image and category, without crowds."""
    groups = defaultdict(list)
    location = str(path)
    try:
        content = json.loads(path.read_bytes())
        records = content["annotations"] if isinstance(content, dict) else content
        for number, record in enumerate(records, 1):
            location = f"{path}, record {number}"
            box = record["bbox"]
            if not is_box(box):
                raise ValueError(f"expected bbox [x, y, width, height]; got {box!r}")
            if has_scores and "score" not in record:
                raise ValueError("expected a score. The ground truth file comes first")
            if not int(record.get("iscrowd", 0)):
                groups[str(record["image_id"]), str(record["category_id"])].append(box)
    except KeyError as error:
        sys.exit(f"{location}: expected the COCO key {error}")
    except (OSError, TypeError, ValueError) as error:
        sys.exit(f"{location}: {error}")
    return groups


def is_box(box: object) -> bool:
    if not isinstance(box, list) or len(box) != 4:
        return False
    return all(isinstance(x, int | float) and math.isfinite(x) for x in box) and min(box[2:]) >= 0


def match_detections(detections: Groups, ground_truth: Groups) -> tuple[torch.Tensor, torch.Tensor]:
    """Pair each detection with the best object of its class. GIoU ranks disjoint ones too."""
    predictions, targets = [], []
    for key in detections:
        if key in ground_truth:
            boxes, objects = (torch.tensor(x[key]).float() for x in (detections, ground_truth))
            predictions.append(boxes)
            targets.append(objects[ik.giou.pairwise(boxes, objects, fmt="xywh").argmax(1)])
    if not predictions:
        sys.exit("No detection has the image_id and category_id of any object in the ground truth.")
    return torch.cat(predictions), torch.cat(targets)


def regress_boxes(measure: ik.Measure, start: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """Learn each box's offsets in units of its own size, as a detector's head does."""
    scale = start[:, 2:].clamp(min=1).repeat(1, 2)
    offsets = torch.zeros_like(start, requires_grad=True)
    optimizer = torch.optim.Adam([offsets], lr=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEP_COUNT)
    for _ in range(STEP_COUNT):
        optimizer.zero_grad()
        measure.loss(start + scale * offsets, target, fmt="xywh", reduction="sum").backward()
        optimizer.step()
        schedule.step()
    return start + scale * offsets.detach()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("truth", type=Path, help="a COCO annotation file")
    parser.add_argument("results", type=Path, help="a COCO results file")
    paths = parser.parse_args()

    detections = read_boxes(paths.results, has_scores=True)
    start, target = match_detections(detections, read_boxes(paths.truth, has_scores=False))
    before = ik.iou(start, target, fmt="xywh")
    print(
        f"{len(start)} of {sum(map(len, detections.values()))} detections have an object of their "
        f"class in their image; {int((before == 0).sum())} of those are disjoint from it."
    )
    print("loss  mean IoU before  after")
    for measure in ik.iou, ik.giou, ik.diou, ik.ciou:
        after = ik.iou(regress_boxes(measure, start, target), target, fmt="xywh")
        print(f"{measure.name:<4}  {before.mean():15.3f}  {after.mean():.3f}")


if __name__ == "__main__":
    main()
