"""KITTI's whole table: ioukit from files, and MMDetection3D's port from arrays."""

import sys
import tempfile
from pathlib import Path

import numpy as np

import ioukit as ik
from benchmarks import profiling
from benchmarks.runner import Options
from benchmarks.tables import format_duration, format_ratio, print_header, print_row
from tests.support import kitti_scenes

TITLE = "KITTI"

_FRAME_COUNTS = (100, 3769)  # 3,769 is the usual validation split


def _compute_footprint_overlaps(a: np.ndarray, b: np.ndarray, criterion: int = -1) -> np.ndarray:
    """Replace the port's CUDA kernel with the fastest on the CPU. Criterion 2 is the area."""
    overlaps = ik.iou.pairwise(a, b, fmt="cxcywh_rad_ccw")
    if criterion != 2:
        return overlaps
    return overlaps / (1 + overlaps) * np.add.outer(a[:, 2] * a[:, 3], b[:, 2] * b[:, 3])


def _compare_tables(work: str, frame_count: int, directory: Path, options: Options) -> None:
    port = kitti_scenes.load_port(_compute_footprint_overlaps)
    frames = kitti_scenes.generate_frames(frame_count, frame_count)
    paths = kitti_scenes.write_frames(directory, *frames)
    annotations = list(map(kitti_scenes.convert_for_port, frames))
    del frames  # the garbage collector would scan them during the timings
    calls = [
        lambda: kitti_scenes.get_table(ik.evaluate(*paths, protocol="kitti")),
        lambda: kitti_scenes.run_port(port, *annotations)[0],
    ]
    if not (difference := abs(calls[0]() - calls[1]()).max()) <= 1e-9:
        sys.exit(f"{work}: MMDetection3D differs from ioukit by {difference}")
    rounds = range(1 if options.quick else 3)
    seconds, peer_seconds = np.min(
        [[profiling.time_batch(x, 1) for x in calls] for _ in rounds], axis=0
    )
    ratio = format_ratio(peer_seconds / seconds)
    print_row(work, format_duration(seconds), "MMDetection3D", format_duration(peer_seconds), ratio)


def run_section(options: Options) -> None:
    print_header("Work", "ioukit", "Fastest peer", "Peer", "Ratio")
    for frame_count in _FRAME_COUNTS:
        if options.pattern.search(work := f"2-D, AOS, BEV and 3-D, {frame_count:,} frames"):
            with tempfile.TemporaryDirectory() as directory:
                _compare_tables(work, frame_count, Path(directory), options)
