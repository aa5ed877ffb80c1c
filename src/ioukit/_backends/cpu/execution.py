"""`Executor` for NumPy arrays."""

from collections.abc import Sequence
from typing import Any

from ioukit._backends.cpu import launch
from ioukit._backends.protocol import Parameters
from ioukit._graph.program import Program
from ioukit._utils.typing import Array

compute_matrix = launch.compute_matrix
compute_row_sums = launch.compute_row_sums


def compute_elementwise(
    program: Program, operands: Sequence[Array], parameters: Parameters, shape: tuple[int, ...]
) -> Any:
    (result,) = launch.run_program(program, operands, parameters, shape, [shape])
    return result if result.ndim else result[()]


def compute_sum(
    program: Program,
    operands: Sequence[Array],
    parameters: Parameters,
    shape: tuple[int, ...],
    divisor: Any,
) -> Any:
    (result,) = launch.run_program(program, operands, parameters, shape, [()])
    return operands[0].dtype.type(float(result) / float(divisor) if divisor else 0)


def compute_field_sums(
    program: Program, operands: Sequence[Array], shape: tuple[int, ...]
) -> Array:
    """Return the float64 sum of each output field."""
    return launch.run_program(program, operands, (), shape, [()])[0]
