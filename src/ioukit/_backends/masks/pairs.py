"""Two batches of masks: their pixel counts, and the pair source that searches read."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from ioukit._backends import numpy as numpy_backend
from ioukit._backends.cpu.masks.bitmaps import pack_masks
from ioukit._backends.masks import dense
from ioukit._backends.pairwise import PairSource
from ioukit._backends.protocol import Backend, Parameters, Query
from ioukit._backends.search import Searcher
from ioukit._graph.program import Program

type Shapes = tuple[tuple[int, ...], tuple[int, ...]]


class MaskPairs(ABC):
    """Counts the pixels of two batches of masks, in the working dtype."""

    def __init__(
        self,
        backend: Backend,
        shapes: Shapes,
        samples: Any,
        masks: tuple[Any, Any],
        names: tuple[str, str],
    ) -> None:
        """Each pair describes both batches. `samples` are arrays with their dtypes and device."""
        sample, _, self.result_dtype = backend.promote_types(*samples)
        self.backend, self.shapes, self._masks, self._names = backend, shapes, masks, names
        self.dtype, self.device = sample.dtype, sample.device

    @abstractmethod
    def compute_areas(self) -> list[Any]:
        """Return each batch's areas. That of an invalid mask is NaN."""

    @abstractmethod
    def count_pixels(self, shape: tuple[int, ...]) -> list[Any]:
        """Return both areas and the intersections of the two batches, broadcast to `shape`."""

    @abstractmethod
    def intersect_all(self, rows: Any, columns: Any, is_detached: bool) -> Any:
        """Return (..., N, M) intersections, for (..., N) and (..., M) flat indices."""

    def list_indices(self) -> list[Any]:
        """Return the flat index of each mask in each batch."""
        xp = self.backend.xp
        return [xp.arange(math.prod(x), device=self.device).reshape(x) for x in self.shapes]

    def compute_matrix(
        self, program: Program, parameters: Parameters, areas: Sequence[Any], intersections: Any
    ) -> Any:
        """Return a mask program's (..., N, M) values, for (..., N) and (..., M) areas."""
        operands = areas[0][..., None], areas[1][..., None, :], intersections
        shape = tuple(intersections.shape)
        return self.backend.compute_elementwise(program, operands, parameters, shape)


class MaskSource(PairSource):
    """An element is a mask's area and its flat index in its batch. There is no spatial query."""

    def __init__(self, pairs: MaskPairs) -> None:
        self.backend, self.result_dtype, self._pairs = pairs.backend, pairs.result_dtype, pairs
        xp, count = self.backend.xp, max(map(math.prod, pairs.shapes))
        if count > (max_count := round(2 / xp.finfo(pairs.dtype).eps)):
            raise ValueError(f"an argument must hold at most {max_count:,} masks; got {count:,}")
        self.a, self.b = (
            xp.stack([areas, self.backend.cast(indices, areas.dtype)], -1)
            for areas, indices in zip(pairs.compute_areas(), pairs.list_indices(), strict=True)
        )

    def prepare_search(self, *arrays: Any) -> tuple[Searcher, Sequence[Any]]:
        """As for coordinates, CPU tensors are searched as NumPy arrays."""
        backend, is_on_host = self.backend, self.backend.is_on_host([self.a, self.b])
        convert = backend.to_numpy if is_on_host else backend.detach

        def compute_block(query: Query, a: Any, b: Any) -> Any:
            a, b = map(backend.wrap_search_result, (a, b))
            return convert(self._compute_block(query, a, b, is_detached=True))

        searcher = Searcher(numpy_backend if is_on_host else backend, compute_block)
        return searcher, [x if x is None else convert(x) for x in arrays]

    def compute_selected(self, query: Query, a: Any, b: Any, indices: Sequence[Any]) -> Any:
        """The whole matrix is far smaller than a copy of both masks of each pair."""
        return self._compute_block(query, a, b, is_detached=False)[tuple(indices)]

    def _compute_block(self, query: Query, a: Any, b: Any, is_detached: bool) -> Any:
        backend, xp = self.backend, self.backend.xp
        # Padding is NaN. It reads the first mask, and its area makes its values NaN.
        rows, columns = (backend.cast(xp.where(x > 0, x, 0)[..., 1], xp.int64) for x in (a, b))
        intersections = self._pairs.intersect_all(rows, columns, is_detached)
        areas = a[..., 0], b[..., 0]
        return self._pairs.compute_matrix(query.program, query.parameters, areas, intersections)


def pair_bitmaps(backend: Backend, a: Any, b: Any, names: tuple[str, str]) -> MaskPairs:
    """Pair (..., H, W) arrays with one image size."""
    shapes, samples = (tuple(a.shape[:-2]), tuple(b.shape[:-2])), (a[..., :0, :0], b[..., :0, :0])
    if backend.is_float(a) or backend.is_float(b) or not backend.is_on_host((a, b)):
        return _DensePairs(backend, shapes, samples, (a, b), names)
    first = pack_masks(backend.to_numpy(a))
    second = first if b is a else pack_masks(backend.to_numpy(b))
    return HostPairs(backend, shapes, samples, (first, second), names)


class HostPairs(MaskPairs):
    """Packed bitmaps or run lengths, which compiled loops intersect pair by pair."""

    def compute_areas(self) -> list[Any]:
        batches = zip(self._masks, self.shapes, strict=True)
        return [self._wrap_counts(x.areas, shape) for x, shape in batches]

    def count_pixels(self, shape: tuple[int, ...]) -> list[Any]:
        rows, columns = map(self.backend.to_numpy, self.list_indices())
        return [*self.compute_areas(), self._intersect_masks(rows, columns)]

    def intersect_all(self, rows: Any, columns: Any, is_detached: bool) -> Any:
        rows, columns = map(self.backend.to_numpy, (rows, columns))
        return self._intersect_masks(rows[..., None], columns[..., None, :])

    def _intersect_masks(self, rows: Any, columns: Any) -> Any:
        shape = np.broadcast(rows, columns).shape
        pairs = np.empty((2, *shape), np.int64)
        pairs[0], pairs[1] = rows, columns
        counts = self._masks[0].intersect(self._masks[1], *pairs.reshape(2, -1))
        return self._wrap_counts(counts, shape)

    def _wrap_counts(self, counts: Any, shape: tuple[int, ...]) -> Any:
        return self.backend.xp.asarray(counts.reshape(shape), dtype=self.dtype, device=self.device)


class _DensePairs(MaskPairs):
    """Probabilities, and any masks on an accelerator or under tracing."""

    def compute_areas(self) -> list[Any]:
        def compute_batch_areas(side: int) -> Any:
            x, shape = self._masks[side], self.shapes[side]
            return self._get_areas(dense.count_pixels(self.backend, x, x, shape, self.dtype), side)

        first = compute_batch_areas(0)
        return [first, first if self._masks[1] is self._masks[0] else compute_batch_areas(1)]

    def count_pixels(self, shape: tuple[int, ...]) -> list[Any]:
        counts = dense.count_pixels(self.backend, *self._masks, shape, self.dtype)
        return [self._get_areas(counts, 0), self._get_areas(counts, 1), counts[..., 2]]

    def _get_areas(self, counts: Any, side: int) -> Any:
        """An invalid pixel makes its area NaN. On a device, a check would synchronize."""
        areas = counts[..., side]
        if self.backend.is_on_host([areas]) and np.isnan(self.backend.to_numpy(areas)).any():
            dense.check_probabilities(self.backend, self._masks[side], self._names[side])
        return areas

    def intersect_all(self, rows: Any, columns: Any, is_detached: bool) -> Any:
        a, b = map(self.backend.detach, self._masks) if is_detached else self._masks
        return dense.intersect_all(self.backend, a, b, rows, columns, self.dtype)
