"""Points in shapes."""

from math import prod
from typing import Any

from ioukit._backends import get_backend
from ioukit._geometry.formats import FORMATS, Format, FormatName, get_format
from ioukit._graph.lists import reduce_all
from ioukit._graph.program import Program, Record, cache_trace
from ioukit._graph.scalar import Scalar, is_finite, logical_all, where
from ioukit._measure.batches import get_batch_shape, get_shape_count
from ioukit._measure.validation import validate_shapes
from ioukit._operators.assignment.validation import validate_points
from ioukit._utils.switch import choose_size
from ioukit._utils.typing import ArrayLike, Result, Shapes

_HOST_BLOCK_SIZE, _DEVICE_BLOCK_SIZE = 2**20, 2**24


def contains_points(
    shapes: Shapes[Result], points: ArrayLike, *, fmt: FormatName = "xyxy"
) -> Result:
    """Test whether each point is strictly inside each shape.

    A point on the boundary is outside. An empty or non-finite shape contains no point.

    Args:
        shapes: (..., N, 4), or N shapes in another format.
        points: (..., P, 2), with 1 coordinate for intervals and 3 for 3-D boxes. The batch axes
            broadcast with those of `shapes`.
        fmt: The format of `shapes`.

    Returns:
        A Boolean array, (..., N, P).

    Examples:
        >>> ik.contains_points([[0, 0, 4, 4]], [[1, 1], [4, 2], [5, 5]])
        array([[ True, False, False]])
    """
    shape_format, backend = get_format(fmt, "contains_points", shapes), get_backend(shapes)
    shapes = validate_shapes(backend, shapes, "shapes", shape_format)
    points = validate_points(backend, points, shapes, shape_format)
    shapes, points, _ = backend.promote_types(backend.detach(shapes), backend.detach(points))
    shape_count, point_count = get_shape_count(shapes, "shapes", shape_format), points.shape[-2]
    batch_shape = get_batch_shape(
        shapes=(shapes, shape_format.element_ndim + 1), points=(points, 2)
    )
    program = _get_containment_program(shape_format.name)
    fields = (slice(None),) * shape_format.element_ndim
    points = shape_format.convert_points(backend.xp, points)
    points = points[..., None, :, :] if shape_format.dimensions > 1 else points[..., None, :, 0]

    def compute_rows(rows: slice, row_count: int) -> Any:
        operands = shapes[(..., rows, None, *fields)], points
        shape = *batch_shape, row_count, point_count
        return backend.compute_elementwise(program, operands, (), shape) > 0

    block_size = _HOST_BLOCK_SIZE if backend.is_on_host([shapes]) else _DEVICE_BLOCK_SIZE
    step = choose_size(block_size, small=100) // (prod(batch_shape) * point_count + 1) + 1
    if backend.is_traced([shapes, points]) or step >= shape_count:
        return compute_rows(slice(None), shape_count)
    xp = backend.xp
    result = xp.empty((*batch_shape, shape_count, point_count), dtype=xp.bool, device=shapes.device)
    for start in range(0, shape_count, step):
        rows = slice(start, start + step)
        result[..., rows, :] = compute_rows(rows, min(step, shape_count - start))
    return result


def is_point_inside(fmt: Format, fields: Record, point: Record) -> Scalar:
    """Trace whether a finite point is strictly inside a finite shape, given in `fmt`."""
    is_valid = reduce_all(logical_all(map(is_finite, fields))) & logical_all(map(is_finite, point))
    return is_valid & fmt.decode_shape(fields).contains(point)


@cache_trace
def _get_containment_program(format_name: str) -> Program:
    fmt = FORMATS[format_name]
    return fmt.trace(
        lambda inputs, _: [[where(is_point_inside(fmt, *inputs), 1, 0)]], 1, [fmt.dimensions]
    )
