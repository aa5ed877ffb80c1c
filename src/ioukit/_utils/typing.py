"""Type aliases that every layer shares.

A public function that accepts tensors and arrays has two overloads, in this order:

    @overload
    def convert(boxes: TensorLike, ...) -> Tensor: ...
    @overload
    def convert(boxes: ArrayLike, ...) -> Array: ...

`Tensor` is for return types only. Where torch is not installed it is `Any`, and as a parameter
type it would match every call. `TensorLike` is structural, so it matches tensors alone.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

__all__ = [
    "Array",
    "ArrayLike",
    "RunLengthsLike",
    "ShapesLike",
    "Tensor",
    "TensorLabels",
    "TensorLike",
]

type Array = np.ndarray[tuple[Any, ...], np.dtype[Any]]
"""The same type as `numpy.typing.NDArray[Any]`."""

type RunLengthsLike = Mapping[str, Any] | Sequence[Mapping[str, Any]]
"""One or more masks in the format "rle"."""
type ShapesLike = ArrayLike | RunLengthsLike


class TensorLike(Protocol):
    """A `torch.Tensor`, described without importing torch."""

    @property
    def requires_grad(self) -> bool: ...

    def data_ptr(self) -> int: ...


type TensorLabels = TensorLike | Sequence[str] | Array
"""The `groups` of tensors: a tensor, or strings."""

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from torch import Tensor
else:
    # Python 3.12 evaluates annotations, which must not import torch or numpy.typing.
    type ArrayLike = np.typing.ArrayLike

    class Tensor(TensorLike, Protocol):
        """The run-time placeholder for `torch.Tensor` in annotations."""
