"""The CPU runtime, for code that always runs on NumPy arrays, such as evaluation.

Importing this module imports Numba.
"""

from ioukit._backends.cpu.numba_internals import jit, jit_inline
from ioukit._backends.cpu.search import rtree
from ioukit._backends.cpu.search.enclosure import find_min_area_boxes, find_min_area_edges
from ioukit._backends.cpu.search.fusion import cluster_boxes
from ioukit._backends.cpu.sorting import argsort_descending
from ioukit._backends.cpu.thread_pool import collect_parallel, get_thread_limit, run_parallel
