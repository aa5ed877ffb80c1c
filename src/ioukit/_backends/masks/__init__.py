"""Pixel counts and run lengths of masks, on any back end. Importing this package imports Numba."""

from ioukit._backends.cpu.masks.polygons import rasterize
from ioukit._backends.cpu.masks.run_lengths import CompressedMasks, Locator
from ioukit._backends.masks.dense import compute_boxes, encode_bitmaps
from ioukit._backends.masks.pairs import HostPairs, MaskPairs, MaskSource, pair_bitmaps
from ioukit._backends.masks.records import (
    RunLengths,
    build_compressed,
    check_same_size,
    join_counts,
    list_records,
    parse_records,
    validate_sizes,
)
