"""Type aliases that every layer shares.

A public function that accepts tensors and arrays takes `Shapes[Result]` first. A tensor binds
`Result` to `torch.Tensor`. Any other argument leaves it at its default, `Array`.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np

type Array = np.ndarray[tuple[Any, ...], np.dtype[Any]]
"""The same type as `numpy.typing.NDArray[Any]`."""
type RunLengthsLike = Mapping[str, Any] | Sequence[Mapping[str, Any]]
"""One or more masks in the format "rle"."""
type ShapesLike = ArrayLike | RunLengthsLike
type Shapes[T] = _TensorLike[T] | Array | Sequence[Any] | Mapping[str, Any] | _DataFrameLike
"""Not `ArrayLike`, which a tensor matches too."""


class _TensorLike[T](Protocol):
    """A `torch.Tensor`. Where torch is not installed, that type would match every argument."""

    def detach(self) -> T: ...


class _DataFrameLike(Protocol):
    def to_numpy(self) -> Any: ...


if TYPE_CHECKING:
    import typing_extensions
    from numpy.typing import ArrayLike as ArrayLike

    Result = typing_extensions.TypeVar("Result", default=Array)
else:
    # Python 3.12 has no type defaults, and evaluates annotations. numpy.typing is slow to import.
    Result = TypeVar("Result")
    type ArrayLike = np.typing.ArrayLike
