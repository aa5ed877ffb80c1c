"""The description of one launch on a device."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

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
