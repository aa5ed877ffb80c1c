"""Two batches of masks, from which programs get their three operands."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from ioukit._backends import numpy as numpy_backend
from ioukit._backends.cpu.masks.bitmaps import pack_masks
from ioukit._backends.cpu.masks.run_lengths import IntervalMasks
from ioukit._backends.masks import dense
from ioukit._backends.protocol import Backend, Parameters
from ioukit._graph.program import Program
from ioukit._utils.typing import Array

_ALL = slice(None)


class MaskPairs(ABC):
    """Areas have their batch's shape. Areas and intersections have the working dtype."""

    backend: Backend
    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    """The two batch shapes."""
    a_areas: Any
    b_areas: Any
    result_dtype: Any

    @abstractmethod
    def compute_areas(self) -> None:
        """Set `a_areas` and `b_areas`, which matrices need."""

    @abstractmethod
    def count_pixels(self, shape: tuple[int, ...]) -> list[Any]:
        """Return both areas and the intersections of the two batches, broadcast to `shape`."""

    @abstractmethod
    def intersect_all(self, rows: Any, columns: Any) -> Any:
        """Return (..., rows, columns) intersections, for slices or indices of the last axes."""

    def compute_matrix(
        self, program: Program, parameters: Parameters, rows: Any = _ALL, columns: Any = _ALL
    ) -> Any:
        """Return a mask program's (..., rows, columns) values, in the working dtype."""
        intersections = self.intersect_all(rows, columns)
        areas = self.a_areas[..., rows][..., None], self.b_areas[..., columns][..., None, :]
        shape = tuple(intersections.shape)
        return self.backend.compute_elementwise(program, (*areas, intersections), parameters, shape)


def pair_run_lengths(
    a: IntervalMasks, b: IntervalMasks, a_shape: tuple[int, ...], b_shape: tuple[int, ...]
) -> MaskPairs:
    return _HostPairs(numpy_backend, (a, b), (a_shape, b_shape), np.dtype(np.float64))


def pair_bitmaps(backend: Backend, a: Any, b: Any, names: tuple[str, str]) -> MaskPairs:
    """Pair (..., H, W) arrays with one image size."""
    sample, _, result_dtype = backend.promote_types(a[..., :0, :0], b[..., :0, :0])
    if backend.is_float(a) or backend.is_float(b) or not backend.is_on_host((a, b)):
        return _DensePairs(backend, a, b, names, sample.dtype, result_dtype)
    first = pack_masks(backend.to_numpy(a))
    second = first if b is a else pack_masks(backend.to_numpy(b))
    return _HostPairs(
        backend, (first, second), (tuple(a.shape[:-2]), tuple(b.shape[:-2])), result_dtype
    )


class _HostPairs(MaskPairs):
    """Binary masks in a form that compiled loops intersect, pair by pair."""

    def __init__(
        self, backend: Backend, masks: tuple[Any, Any], shapes: tuple[Any, Any], result_dtype: Any
    ) -> None:
        self.backend, self.result_dtype, self._masks = backend, result_dtype, masks
        self.shapes = shapes
        areas = [x.areas.reshape(shape) for x, shape in zip(masks, shapes, strict=True)]
        self._indices = [np.arange(x.size).reshape(x.shape) for x in areas]
        self.a_areas, self.b_areas = map(backend.wrap_search_result, areas)

    def compute_areas(self) -> None:
        """Packing and decoding have counted them."""

    def count_pixels(self, shape: tuple[int, ...]) -> list[Any]:
        return [self.a_areas, self.b_areas, self._intersect(*self._indices)]

    def intersect_all(self, rows: Any, columns: Any) -> Any:
        a, b = self._indices
        return self._intersect(a[..., rows][..., None], b[..., columns][..., None, :])

    def _intersect(self, rows: Array, columns: Array) -> Any:
        shape = np.broadcast(rows, columns).shape
        pairs = np.empty((2, *shape), np.int64)
        pairs[0], pairs[1] = rows, columns
        counts = self._masks[0].intersect(self._masks[1], *pairs.reshape(2, -1))
        return self.backend.wrap_search_result(counts.reshape(shape))


class _DensePairs(MaskPairs):
    """Probabilities, and any masks on an accelerator or under tracing."""

    def __init__(
        self,
        backend: Backend,
        a: Any,
        b: Any,
        names: tuple[str, str],
        dtype: Any,
        result_dtype: Any,
    ) -> None:
        self.backend, self.result_dtype, self._dtype = backend, result_dtype, dtype
        self.shapes = tuple(a.shape[:-2]), tuple(b.shape[:-2])
        self._a, self._b, self._names = a, b, names

    def compute_areas(self) -> None:
        def compute_batch_areas(x: Any, name: str) -> Any:
            counts = dense.count_pixels(self.backend, x, x, tuple(x.shape[:-2]), self._dtype)
            return self._check_areas(counts[..., 0], x, name)

        a, b = self._a, self._b
        self.a_areas = compute_batch_areas(a, self._names[0])
        self.b_areas = self.a_areas if b is a else compute_batch_areas(b, self._names[1])

    def count_pixels(self, shape: tuple[int, ...]) -> list[Any]:
        counts = dense.count_pixels(self.backend, self._a, self._b, shape, self._dtype)
        return [
            self._check_areas(counts[..., 0], self._a, self._names[0]),
            self._check_areas(counts[..., 1], self._b, self._names[1]),
            counts[..., 2],
        ]

    def _check_areas(self, areas: Any, masks: Any, name: str) -> Any:
        """An invalid pixel makes its area NaN. On a device, a check would synchronize."""
        if self.backend.is_on_host([areas]) and np.isnan(self.backend.to_numpy(areas)).any():
            dense.check_probabilities(self.backend, masks, name)
        return areas

    def intersect_all(self, rows: Any, columns: Any) -> Any:
        return dense.intersect_all(self.backend, self._a, self._b, rows, columns, self._dtype)
