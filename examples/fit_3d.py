"""Fit freely rotated 3-D boxes to their targets from random starts, under each loss.

Prints how often each loss converges, and plots one start's trajectories.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

import ioukit as ik
from ioukit.plot import colour

FORMAT = "cxcyczwhd_wxyz"
LOSSES = {"IoU": ik.iou, "GIoU": ik.giou, "DIoU": ik.diou, "MGIoU": ik.mgiou}
MIN_IOU = 0.95
# A path through the corners of "corners3d" that covers all 12 edges.
OUTLINE = [0, 1, 2, 3, 0, 4, 5, 1, 5, 6, 2, 6, 7, 3, 7, 4]


def make_boxes(count, max_offset, rng):
    centres, sides = rng.uniform(-max_offset, max_offset, (count, 3)), rng.uniform(1, 4, (count, 3))
    quaternions = rng.normal(size=(count, 4))
    quaternions /= np.linalg.norm(quaternions, axis=1, keepdims=True)
    return torch.tensor(np.hstack([centres, sides, quaternions]), dtype=torch.float32)


def fit_boxes(measure, start, target, step_count):
    """Return the boxes after each step of Adam, as (step_count + 1, N, 10)."""
    centres, sides, quaternions = (x.clone().requires_grad_() for x in start.split([3, 3, 4], 1))
    groups = [{"params": [centres, quaternions], "lr": 0.1}, {"params": [sides], "lr": 0.02}]
    optimizer = torch.optim.Adam(groups)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
    trajectory = [start]
    for _ in range(step_count):
        optimizer.zero_grad()
        boxes = torch.cat([centres, sides, quaternions], 1)
        measure.loss(boxes, target, fmt=FORMAT, reduction="sum").backward()
        optimizer.step()
        schedule.step()
        trajectory.append(torch.cat([centres, sides, quaternions], 1).detach())
    return torch.stack(trajectory)


def draw_fits(trajectories, overlaps, target, index, path):
    """Draw one start's boxes under each loss, and the share of all starts that have converged."""
    figure = Figure(figsize=(10, 6), layout="constrained")
    top, bottom = figure.subfigures(2, 1, height_ratios=[1.15, 1])
    panels = top.subplots(1, len(trajectories), subplot_kw={"projection": "3d"})
    iou_ax, share_ax = bottom.subplots(1, 2)
    boxes = torch.stack([x[:, index] for x in trajectories.values()])
    corners = ik.convert(boxes, FORMAT, "corners3d").numpy()
    target_corners = ik.convert(target[index], FORMAT, "corners3d").numpy()
    points = np.vstack([corners.reshape(-1, 3), target_corners])
    low, high = points.min(0), points.max(0)
    for ax, name, sequence in zip(panels, trajectories, corners, strict=True):
        style = {"color": colour(LOSSES[name]), "label": f"{name} loss"}
        style["linestyle"] = "--" if name == "MGIoU" else "-"
        ax.plot(*target_corners[OUTLINE].T, color="0.75", linewidth=4, label="Target")
        ax.plot(*sequence[0, OUTLINE].T, ":", color="0.45", label="Start")
        ax.plot(*sequence.mean(1).T, color=style["color"], linewidth=0.8)
        ax.plot(*sequence[-1, OUTLINE].T, color=style["color"], linewidth=1.3)
        ax.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]), zlim=(low[2], high[2]))
        ax.set(xticks=[], yticks=[], zticks=[], title=style["label"], box_aspect=high - low)
        iou_ax.plot(overlaps[name][:, index], **style)
        share_ax.plot(100 * (overlaps[name] >= MIN_IOU).float().mean(1), **style)
    panels[0].legend(loc="lower left", frameon=False, bbox_to_anchor=(0, -0.1), ncols=2)
    iou_ax.set(xlabel="Step", ylabel="IoU", title="The start above")
    share_ax.set(xlabel="Step", ylabel=f"% with IoU ≥ {MIN_IOU}", title=f"All {len(target)} starts")
    share_ax.legend(frameon=False)
    figure.savefig(path, dpi=100)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--starts", type=int, default=300)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--out", type=Path, default=Path("fit-3d.png"))
    options, rng = parser.parse_args(arguments), np.random.default_rng(0)
    start, target = make_boxes(options.starts, 6, rng), make_boxes(options.starts, 0, rng)
    trajectories = {name: fit_boxes(x, start, target, options.steps) for name, x in LOSSES.items()}
    overlaps = {name: ik.iou(x, target, fmt=FORMAT) for name, x in trajectories.items()}
    is_disjoint = overlaps["IoU"][0] == 0
    print(f"Disjoint at the start: {is_disjoint.float().mean():.0%}")
    for name, values in overlaps.items():
        print(f"{name} loss: {(values[-1] >= MIN_IOU).float().mean():.0%} reach IoU {MIN_IOU}")
    draw_fits(trajectories, overlaps, target, int(is_disjoint.int().argmax()), options.out)


if __name__ == "__main__":
    main()
