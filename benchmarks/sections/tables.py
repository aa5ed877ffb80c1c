"""Reading CSV files."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.runner import Case, Options, Peer, Workload, run_cases
from ioukit.evaluation import read_annotations

TITLE = "Tables"

_CORNERS = ["xmin", "ymin", "xmax", "ymax"]


def _make_frame(row_count: int, decimals: int | None) -> pd.DataFrame:
    """TensorFlow's columns, with seven boxes for each image, and 1% of the rows without one."""
    rng = np.random.default_rng(0)
    starts = rng.uniform(0, 400, (row_count, 2))
    boxes = np.c_[starts, starts + rng.uniform(5, 80, starts.shape)]
    frame = pd.DataFrame(boxes if decimals is None else boxes.round(decimals), columns=_CORNERS)
    frame.insert(0, "class", np.char.add("class ", rng.integers(80, size=row_count).astype(str)))
    frame = frame.convert_dtypes().mask(pd.Series(rng.uniform(size=row_count) < 0.01), axis=0)
    names = [f"{row // 7:012}.jpg" for row in range(row_count)]
    return frame.assign(filename=names, width=640, height=480)


def _make_workload(path: Path, row_count: int, decimals: int | None, has_score: bool) -> Workload:
    frame = _make_frame(row_count, decimals)
    if has_score:
        frame["score"] = frame["xmin"] / 400
    frame.to_csv(path, index=False)
    columns = [frame.columns.get_loc(name) for name in _CORNERS]

    def select_boxes(values: np.ndarray) -> np.ndarray:
        boxes = values[:, columns].astype(float)
        return boxes[~np.isnan(boxes[:, 0])]

    peer = Peer(partial(pd.read_csv, path), select_boxes)
    return Workload(lambda: read_annotations(path)["boxes"], {"pandas.read_csv": peer})


def generate_cases(path: Path) -> Iterator[Case]:
    for count in 50_000, 500_000:
        yield Case("CSV of integers", count, _make_workload, path, count, 0, has_score=False)
        yield Case("CSV of 17 digits", count, _make_workload, path, count, None, has_score=False)
        yield Case("CSV with scores", count, _make_workload, path, count, 2, has_score=True)


def run_section(options: Options) -> None:
    with tempfile.TemporaryDirectory() as directory:
        run_cases(generate_cases(Path(directory) / "boxes.csv"), options)
