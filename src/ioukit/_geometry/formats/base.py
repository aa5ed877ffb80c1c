"""The interface of a format, and what each operation requires of one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ioukit._geometry.shape import Shape
from ioukit._graph.program import Program, Record, trace
from ioukit._graph.scalar import Scalar, logical_all

COORDINATES = "coordinates"
POSITION = "absolute positions"
SINGLE_ANGLE_BOXES = "intervals, or boxes with at most one angle"
AXIS_ALIGNED_BOXES = "intervals or axis-aligned boxes"
SINGLE_ANGLE_SHAPES = "shapes with at most one angle"
CORRESPONDING_FIELDS = "coordinates that correspond between two shapes"

REQUIREMENTS: dict[str, tuple[str, ...]] = {
    ".gradient": (COORDINATES,),
    **dict.fromkeys([".pairwise", ".best", ".topk", ".pairs"], (POSITION,)),
    **dict.fromkeys(["nms", "soft_nms", "padded_nms", "cluster_nms", "match_boxes"], (POSITION,)),
    "match_hungarian": (POSITION,),
    "cluster_nms with distance=True": (COORDINATES, POSITION),
    "cluster_nms with weighted=True": (COORDINATES, POSITION, AXIS_ALIGNED_BOXES),
    **dict.fromkeys(["merge_boxes", "fuse_boxes"], (COORDINATES, POSITION, SINGLE_ANGLE_BOXES)),
    "match_hungarian with l1_weight": (POSITION, CORRESPONDING_FIELDS),
    **dict.fromkeys(["assign_task_aligned", "contains_points"], (COORDINATES, POSITION)),
    "evaluate": (COORDINATES, POSITION),
    **dict.fromkeys(["WiseIoULoss", "compare"], (COORDINATES,)),
    "plot.pair": (COORDINATES, SINGLE_ANGLE_SHAPES),
}
"""What each operation requires. A formula also requires the parts of a shape that it reads."""


class BoxLayout(NamedTuple):
    """The fields that hold a box's sides and its angle, for code that reads arrays directly."""

    axis_count: int
    first_size: int
    """The first of `axis_count` fields that hold sizes or, with `has_ends`, end coordinates."""
    has_ends: bool = False
    first_rotated_size: int = 0
    """The first of the two sizes that a quarter turn of the last field exchanges."""
    quarter_turn: float = 0.0
    """90 degrees in the unit of the last field, or 0 if that is not an angle."""

    def is_inverted(self, boxes: Any) -> Any:
        """Return whether each box of an array has a negative side."""
        is_inverted = False
        for axis in range(self.axis_count):  # NumPy reduces a short last axis slowly
            start = boxes[..., axis] if self.has_ends else 0
            is_inverted = is_inverted | (boxes[..., self.first_size + axis] < start)
        return is_inverted


class Format(ABC):
    """An encoding of one kind of shape: its array layout, and the operations that it supports."""

    generality: int
    """A format can represent any format that has equal `dimensions` and no higher value."""
    limitations: Mapping[str, str] = {}
    """The requirements that the format does not meet, each with a hint for the error message."""
    box_layout: BoxLayout | None = None
    validity_rule = ""
    """What finite fields must satisfy, if anything, or the shape counts as NaN."""
    element_ndim = 1
    """The number of trailing axes that store one shape, after `validate_layout`."""
    encoded_shape: tuple[int, ...] = ()
    """The array shape that users get for the fields of `encode_shape`, if it is not flat."""
    is_list = False
    """Whether a shape is a list of records, whose length is known only at run time."""
    keypoint_count = 0
    is_axis_aligned = False
    is_mask = False
    is_run_length = False
    is_relative = False
    """Whether the fields are distances from a reference point that is not stored."""

    def __init__(self, name: str, dimensions: int, field_count: int) -> None:
        self.name = name
        self.dimensions = dimensions
        self.field_count = field_count
        self.element_axes = str(field_count)
        """The trailing axes of one shape, as error messages write them."""
        self.canonical_name = name
        """The format of the same kind of shape in which operators combine fields."""

    @abstractmethod
    def decode_shape(self, fields: Record) -> Shape:
        """Decode one shape from its fields."""

    @abstractmethod
    def encode_shape(self, shape: Shape) -> Record:
        """Encode the smallest shape of this format that encloses `shape`."""

    @property
    def bounds_name(self) -> Any:
        """The corner format of the shapes' axis-aligned bounding boxes."""
        return ("interval", "xyxy", "xyzxyz")[self.dimensions - 1]

    def specialize(self, shapes: Any) -> "Format":
        """Return the format of an unvalidated array. Override it if the field count varies."""
        return self

    def validate_layout(self, x: Any, name: str) -> Any:
        """Return an array of shapes in the layout that programs read. `name` is for errors."""
        return validate_fields(x, name, self.field_count, self.name)

    def restore_layout(self, x: Any) -> Any:
        """Undo `validate_layout`, for an array that is returned to the user."""
        return x

    def convert_points(self, xp: Any, points: Any) -> Any:
        """Return (..., dimensions) points along the axes of the decoded shapes."""
        return points

    def merge_fields(self, fields: Record) -> Record:
        """Return numbers that are finite only if all fields are: for a wide record, fewer."""
        return fields

    def are_equal(self, first: Record, second: Record) -> Scalar:
        return logical_all(x == y for x, y in zip(first, second, strict=True))

    def trace(
        self,
        function: Callable[[list[Record], Record], Sequence[Record]],
        shape_count: int,
        other_field_counts: Sequence[int] = (),
        parameter_count: int = 0,
    ) -> Program:
        """Trace a function whose first `shape_count` inputs are shapes in this format."""
        field_counts = [*[self.field_count] * shape_count, *other_field_counts]
        list_inputs = tuple(range(shape_count)) if self.is_list else ()
        return trace(function, field_counts, parameter_count, list_inputs)

    def check_operation(self, operation: str) -> None:
        """Raise unless the format supports `operation`, a key of `REQUIREMENTS`."""
        for requirement in REQUIREMENTS[operation]:
            if requirement in self.limitations:
                hint = self.limitations[requirement]
                raise self.make_unsupported_error(operation, f"{requirement}. {hint}")

    def supports_operation(self, operation: str) -> bool:
        return self.limitations.keys().isdisjoint(REQUIREMENTS[operation])

    def make_unsupported_error(self, operation: str, requirement: object) -> ValueError:
        return ValueError(
            f"{operation} does not support fmt={self.name!r}: it requires {requirement}"
        )


def validate_fields(x: Any, name: str, width: int, fmt: str) -> Any:
    """Return x if it has shape (..., width). An empty list becomes (0, width)."""
    shape = x.shape
    if shape and shape[-1] == width:
        return x
    if shape == (0,):
        return x.reshape(0, width)
    raise ValueError(f"{name} must have shape (..., {width}) for {fmt!r}; got {tuple(shape)}")
