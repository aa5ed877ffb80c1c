"""Conversion between formats, and bounding boxes."""

from typing import Any, Literal, overload

from ioukit._backends import get_backend
from ioukit._geometry.box import Box
from ioukit._geometry.formats import (
    AnyFormatName,
    Format,
    FormatName,
    MaskFormatName,
    get_format,
    validate_fields,
)
from ioukit._geometry.interval import Interval
from ioukit._geometry.polygon import Polygon
from ioukit._graph.program import Program, Record, cache_trace
from ioukit._graph.scalar import upcast
from ioukit._measure import validation
from ioukit._measure.plans import PlanCache
from ioukit._operators.masks import compute_mask_boxes, convert_masks
from ioukit._utils.typing import Array, Result, RunLengthsLike, Shapes, ShapesLike

_PLANS = PlanCache()
_MIN_CALIPER_VERTICES = 64
"""For shorter polygons, the program's own quadratic search for a minimum-area box is faster."""


@overload
def convert(
    boxes: Shapes[Result], from_fmt: FormatName, to_fmt: FormatName, *, points: Any = None
) -> Result: ...
@overload
def convert(boxes: RunLengthsLike, from_fmt: Literal["rle"], to_fmt: Literal["mask"]) -> Array: ...
@overload
def convert(boxes: ShapesLike, from_fmt: MaskFormatName, to_fmt: MaskFormatName) -> Any: ...
def convert(
    boxes: Any, from_fmt: AnyFormatName, to_fmt: AnyFormatName, *, points: Any = None
) -> Any:
    """Convert shapes to another format without loss. It is differentiable under torch.

    Args:
        boxes: Shapes in `from_fmt`, as (..., fields), (..., K, 2) for polygons or (..., 8, 3)
            for "corners3d". Binary masks are (H, W) or (N, H, W), and run lengths are a dict or a
            list of N.
        from_fmt: The format of `boxes`.
        to_fmt: The format of the result. It must be able to represent every shape of `from_fmt`.
        points: The (..., 2) points that "ltrb" distances are measured from. They broadcast against
            `boxes`, and are required if exactly one of the formats is "ltrb".

    Returns:
        A new array or tensor of shape (..., fields). Boxes become polygons of shape (..., 4, 2).
        Masks become dicts with a compressed string, and run lengths a Boolean NumPy array.

    >>> ik.convert([10, 20, 4, 6], "xywh", "xyxy")
    array([10., 20., 14., 26.])
    >>> ik.convert([1, 2, 3, 4], "ltrb", "xyxy", points=[10, 10])
    array([ 9.,  8., 13., 14.])
    >>> ik.convert([0, 0, 4, 2, 90], "cxcywh_deg_cw", "polygon").tolist()
    [[1.0, -2.0], [1.0, 2.0], [-1.0, 2.0], [-1.0, -2.0]]
    """
    plan = _PLANS.find((from_fmt, to_fmt), boxes) if points is None else None
    if plan and (result := plan(boxes)) is not None:
        return result
    source, target = _get_formats(boxes, from_fmt, to_fmt, points)
    _check_dimensions(source, target)
    if target.is_mask:
        if not source.is_mask:
            raise ValueError(
                f"to_fmt={to_fmt!r} requires from_fmt 'mask' or 'rle'; got {from_fmt!r}. "
                "For polygons, use ik.rasterize_polygons"
            )
        return convert_masks(boxes, source, target)
    if source.generality > target.generality:
        raise ValueError(
            f"to_fmt={to_fmt!r} cannot hold every shape that from_fmt={from_fmt!r} can. "
            "For the smallest box around each shape, use ik.bounding_box"
        )
    return _run_conversion(boxes, "boxes", source, target, points)


def bounding_box(
    shapes: Shapes[Result], from_fmt: AnyFormatName, to_fmt: FormatName, *, points: Any = None
) -> Result:
    """Compute the smallest box of a format around each shape. It is differentiable under torch.

    Args:
        shapes: Shapes in `from_fmt`, as (..., fields), or (..., K, 2) for polygons.
        from_fmt: The format of `shapes`. A binary "mask" or "rle" gives the axis-aligned box around
            its pixels, with exclusive ends. An empty mask gives zeros.
        to_fmt: A box format. A rotated one gives a polygon's minimum-area box, with its angle
            between -45 and 45 degrees. A 2-D one gives a 3-D box's bird's-eye view.
        points: The (..., 2) points that "ltrb" distances are measured from, as for `convert`.

    Returns:
        A new array or tensor of shape (..., fields).

    >>> ik.bounding_box([0, 0, 4, 2, 90], "cxcywh_deg_cw", "xyxy")
    array([-1., -2.,  1.,  2.])
    >>> ik.bounding_box([[0, 0], [4, 3], [1, 7], [-3, 4]], "polygon", "cxcywh_deg_cw").round(2)
    array([ 0.5 ,  3.5 ,  5.  ,  5.  , 36.87])
    >>> ik.bounding_box([1, 2, 3, 4, 5, 6, 0.5], "cxcyczwhd_yaw", "cxcywh_rad_cw")
    array([1. , 2. , 4. , 5. , 0.5])
    """
    source, target = _get_formats(shapes, from_fmt, to_fmt, points)
    if target.is_list or target.is_mask:
        raise ValueError(f"to_fmt must be a box format; got {to_fmt!r}")
    if source.is_mask:
        if not target.is_axis_aligned or target.dimensions != 2:
            raise ValueError(f"to_fmt must be an axis-aligned 2-D format for masks; got {to_fmt!r}")
        shapes, source = compute_mask_boxes(shapes, source), get_format("xyxy")
    if (source.dimensions, target.dimensions) != (3, 2):
        _check_dimensions(source, target)
    return _run_conversion(shapes, "shapes", source, target, points)


def _check_dimensions(source: Format, target: Format) -> None:
    if source.dimensions != target.dimensions:
        is_footprint = (source.dimensions, target.dimensions) == (3, 2)
        hint = ". For the bird's-eye view, use ik.bounding_box" if is_footprint else ""
        raise ValueError(
            f"from_fmt and to_fmt must have the same number of dimensions; {source.name!r} has "
            f"{source.dimensions} and {target.name!r} has {target.dimensions}{hint}"
        )


def _get_formats(shapes: Any, from_fmt: str, to_fmt: str, points: Any) -> tuple[Format, Format]:
    source = get_format(from_fmt, shapes=shapes, argument="from_fmt")
    target = get_format(to_fmt, shapes=shapes, argument="to_fmt")
    if points is not None and not (source.is_relative or target.is_relative):
        raise ValueError(f"points apply only to 'ltrb'; got {source.name!r} to {target.name!r}")
    return source, target


def _run_conversion(shapes: Any, name: str, source: Format, target: Format, points: Any) -> Any:
    backend = get_backend(shapes)
    shapes = validation.validate_shapes(backend, shapes, name, source)
    if points is None:
        if source.is_relative != target.is_relative:
            raise ValueError(
                f"converting {source.name!r} to {target.name!r} needs points=, "
                "the (..., 2) points that the distances are measured from"
            )
        shapes, _, dtype = backend.promote_types(shapes, shapes)
        operands, shape = [shapes], tuple(shapes.shape)[: -source.element_ndim]
    else:
        points = validate_fields(backend.as_array(points, "points", shapes), "points", 2, "ltrb")
        shapes, points, dtype = backend.promote_types(shapes, points)
        operands = [shapes, points]
        shape = validation.get_paired_shape(
            shapes, points, f"{name} and points", source.element_ndim, 1
        )
    is_long = source.is_list and shapes.shape[-2] >= _MIN_CALIPER_VERTICES
    if is_long and not (target.is_list or target.is_axis_aligned) and backend.is_on_host([shapes]):
        from ioukit._backends.host import find_min_area_edges  # imports Numba

        edges = find_min_area_edges(backend.to_numpy(shapes).reshape(-1, *shapes.shape[-2:]))
        operands.append(shapes.reshape(-1, 2)[edges.ravel()].reshape(*shape, 4))
        program = _get_fitting_program(source.name, target.name)
    else:
        program = _get_conversion_program(source.name, target.name, points is not None)
    is_same_kind = source.canonical_name == target.canonical_name
    is_reshaped = target.encoded_shape and not source.is_list
    if is_same_kind and points is None and not is_reshaped:
        _PLANS.add((source.name, target.name), "elementwise", program, operands, ())
    result = backend.compute_elementwise(program, operands, (), shape)
    if is_reshaped:
        result = result.reshape(*shape, *target.encoded_shape)
    return backend.cast(result, dtype)


@cache_trace
def _get_conversion_program(from_fmt: str, to_fmt: str, has_points: bool) -> Program:
    source, target = get_format(from_fmt), get_format(to_fmt)

    def convert_fields(inputs: list[Record], _: Record) -> list[Record]:
        if source is target:
            return inputs[:1]
        shape = source.decode_shape(inputs[0])
        if source.is_relative != target.is_relative:
            shifts = [x if source.is_relative else -x for x in inputs[1]]
            shape = Box(list(map(Interval.shifted, shape.bounds[:2], shifts)))
        return [list(map(shape.mark_invalid, target.encode_shape(shape)))]

    return source.trace(convert_fields, 1, [2] * has_points)


@cache_trace
def _get_fitting_program(from_fmt: str, to_fmt: str) -> Program:
    """The box around a polygon that is parallel to a segment, (x1, y1, x2, y2)."""

    def fit_box(inputs: list[Record], _: Record) -> list[Record]:
        x1, y1, x2, y2 = map(upcast, inputs[1])
        return [get_format(to_fmt).encode_shape(Polygon(*inputs[0]).fit_box((x1, y1), (x2, y2)))]

    return get_format(from_fmt).trace(fit_box, 1, [4])
