"""The descriptions of launches on a device."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from torch import Tensor

from ioukit._backends.protocol import Parameters
from ioukit._graph.program import Program

type Output = Literal["elementwise", "sum"] | int
"""One value per element, their sum, or their sums to the shape of the input with this index."""


class Job(NamedTuple):
    program: Program
    parameters: tuple[float, ...]
    shape: tuple[int, ...]
    """The shape that the inputs' elements broadcast to."""
    is_matrix: bool = False
    """There are two axes. The first input varies along the rows, the second along the columns."""

    def get_output_shape(
        self, index: int, output: Output, input_shapes: Sequence[tuple[int, ...]]
    ) -> tuple[int, ...]:
        """`index` counts the inputs and then the outputs."""
        if isinstance(output, int):
            return tuple(input_shapes[output])
        source, shape = self.program.lists[index], self.shape if output == "elementwise" else ()
        if source is not None:
            shape += (input_shapes[source][-2],)
        return (
            (*shape, self.program.field_counts[index])
            if self.program.element_ndims[index]
            else shape
        )


class PairGrid(NamedTuple):
    """A program over (batch, rows, columns), whose values are computed on demand."""

    program: Program
    parameters: Parameters
    shape: tuple[int, int, int]
    operands: Sequence[Tensor]
    """Each has three leading axes that broadcast to `shape`, and at least one for its fields."""
    labels: Tensor | None = None
    """Broadcasts to `shape`. It selects the one field of the last operand that the program gets."""
    row_mask: Tensor | None = None
    """(batch, rows). Kernels skip the other rows."""
    column_mask: Tensor | None = None
    """(batch, columns)."""
    field: int = 0
    """The field of the program's output that is the value."""
