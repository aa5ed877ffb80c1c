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
    a_areas: Any
    b_areas: Any
    result_dtype: Any

    @abstractmethod
    def intersect_elements(self) -> Any:
        """Return the intersections of the two batches, broadcast against each other."""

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


def pair_bitmaps(backend: Backend, a: Any, b: Any) -> MaskPairs:
    """Pair (..., H, W) arrays with one image size."""
    sample, _, result_dtype = backend.promote_types(a[..., :0, :0], b[..., :0, :0])
    if backend.is_float(a) or backend.is_float(b) or not backend.is_on_host((a, b)):
        return _DensePairs(backend, a, b, sample.dtype, result_dtype)
    first = pack_masks(backend.to_numpy(a))
    second = first if b is a else pack_masks(backend.to_numpy(b))
    return _HostPairs(backend, (first, second), (a.shape[:-2], b.shape[:-2]), result_dtype)


class _HostPairs(MaskPairs):
    """Binary masks in a form that compiled loops intersect, pair by pair."""

    def __init__(
        self, backend: Backend, masks: tuple[Any, Any], shapes: tuple[Any, Any], result_dtype: Any
    ) -> None:
        self.backend, self.result_dtype, self._masks = backend, result_dtype, masks
        areas = [x.areas.reshape(shape) for x, shape in zip(masks, shapes, strict=True)]
        self._indices = [np.arange(x.size).reshape(x.shape) for x in areas]
        self.a_areas, self.b_areas = map(backend.wrap_search_result, areas)

    def intersect_elements(self) -> Any:
        return self._intersect(*self._indices)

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

    def __init__(self, backend: Backend, a: Any, b: Any, dtype: Any, result_dtype: Any) -> None:
        self.backend, self.result_dtype, self._dtype = backend, result_dtype, dtype
        self.a_areas = dense.sum_pixels(backend, a, dtype)
        self.b_areas = self.a_areas if b is a else dense.sum_pixels(backend, b, dtype)
        self._a = self._clear_nonfinite(a, self.a_areas, b)
        self._b = self._clear_nonfinite(b, self.b_areas, a)

    def _clear_nonfinite(self, masks: Any, areas: Any, other: Any) -> Any:
        """Keep NaN padding out of the other's gradient. Its area still makes its values NaN."""
        if not (self.backend.is_float(masks) and self.backend.needs_gradient([other])):
            return masks
        return self.backend.xp.where(self.backend.xp.isfinite(areas)[..., None, None], masks, 0)

    def intersect_elements(self) -> Any:
        return dense.sum_products(self.backend, self._a, self._b, self._dtype)

    def intersect_all(self, rows: Any, columns: Any) -> Any:
        return dense.sum_products(self.backend, self._a, self._b, self._dtype, (rows, columns))
