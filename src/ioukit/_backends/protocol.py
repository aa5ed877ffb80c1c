"""The interface of a back end, which is a module with these functions.

A back end takes programs and arrays. It knows no measure, formula or format.
"""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from ioukit._graph.program import Program
from ioukit._utils.typing import Array

if TYPE_CHECKING:
    from ioukit._backends.search import Searcher

type Parameters = tuple[float, ...]
type ScatterReduction = Literal["amax", "amin", "prod", "sum"]
type PlanKind = Literal["elementwise", "matrix", "best", "sum", "nms"]
type Plan = Callable[..., Any]
"""A whole call, resolved for some dtypes and ranks. It returns None for arguments that differ.

It takes the operands. A "sum" first takes the divisor, and "nms" (threshold, min_score, max_keep).
A "best" returns the maximum of each row of the matrix, and its column.
"""

OPERATORS: dict[str, Callable[..., Any]] = {}
"""The eager implementation of each name that `Backend.call_operator` takes.

The layer that defines an operator adds it here, so that no back end imports that layer.
"""

ONNX_SUPPORT = (
    "ik.padded_nms exports with any measure and any shape but masks. ik.nms exports with IoU on "
    "float32 axis-aligned 2-D boxes and a threshold of at least 0"
)
"""The end of each error about a call that ONNX cannot represent."""


class SearchBounds(NamedTuple):
    """A program from one shape to intervals, each as its start and its negated end.

    A pair can pass the threshold only if all of its intervals overlap.
    """

    program: Program
    parameters: Parameters
    axis_count: int
    """How many leading intervals are spatial."""


class Query(NamedTuple):
    """A search for the pairs on which `program` is strictly above `threshold`."""

    program: Program
    parameters: Parameters
    threshold: float
    get_bounds: Callable[[], SearchBounds] | None
    """None if disjoint shapes can pass. It is lazy, because only a spatial index needs it."""
    disjoint_pairs_tie: bool
    """Whether all disjoint pairs have the program's minimum value."""


class PairBatch(NamedTuple):
    """Pairs, in no particular order."""

    rows: Any
    columns: Any
    values: Any


MAX_COST = 1e280
"""Solvers treat a cost of greater magnitude as non-finite, so that their sums cannot overflow."""


class AlignmentRule(NamedTuple):
    """What a task-aligned assignment computes."""

    program: Program
    """(pred, target, point, score) -> [alignment, overlap], or -inf for no candidate."""
    parameters: Parameters
    get_bounds: Callable[[], SearchBounds]
    """Intervals that enclose a target."""
    top_k: int
    epsilon: float


class BatchOptions(NamedTuple):
    """The options of `padded_nms` that its `Query` does not hold."""

    min_score: float
    max_keep: int
    multi_label: bool
    class_agnostic: bool


class Executor(Protocol):
    """Runs programs. Operands have the working dtype, and their elements broadcast to `shape`."""

    def compute_elementwise(
        self,
        program: Program,
        operands: Sequence[Any],
        parameters: Parameters,
        shape: tuple[int, ...],
    ) -> Any:
        """The program's output for each element."""

    def compute_sum(
        self,
        program: Program,
        operands: Sequence[Any],
        parameters: Parameters,
        shape: tuple[int, ...],
        divisor: Any,
    ) -> Any:
        """The sum of the outputs divided by a number or 0-d array, where x / 0 is 0."""

    def compute_row_sums(
        self, program: Program, operands: Sequence[Any], shape: tuple[int, ...]
    ) -> Any:
        """The sums of a program's output fields over the last axis, as (..., 1, fields)."""

    def compute_matrix(
        self, program: Program, a: Any, b: Any, parameters: Parameters, result_dtype: Any
    ) -> Any:
        """(N, width) against (M, width), or (B, N, width) against (B, M, width)."""


class Backend(Executor, Protocol):
    """Everything that depends on the array framework."""

    xp: Any
    """The framework's array namespace."""

    def as_array(self, x: Any, name: str, like: Any = None) -> Any:
        """`x` as a real array that can be combined with `like`. Errors name it `name`."""

    def promote_types(self, a: Any, b: Any) -> tuple[Any, Any, Any]:
        """Both arrays in the working dtype, and the dtype of results."""

    def cast(self, x: Any, dtype: Any) -> Any: ...

    def detach(self, x: Any) -> Any: ...

    def to_numpy(self, x: Any) -> Array:
        """The values in host memory, which may be shared with `x`."""

    def make_scalar(self, value: float, like: Any) -> Any:
        """A 0-d array with the dtype and device of `like`."""

    def is_number(self, x: Any) -> bool: ...

    def is_float(self, x: Any) -> bool: ...

    def is_on_host(self, arrays: Sequence[Any]) -> bool:
        """Whether Python can read the values without a device synchronization or a graph break."""

    def is_traced(self, arrays: Sequence[Any]) -> bool:
        """Whether a compiler or a function transform must observe each operation."""

    def needs_gradient(self, arrays: Sequence[Any]) -> bool: ...

    def make_plan(
        self, kind: PlanKind, program: Program, operands: Sequence[Any], parameters: Parameters
    ) -> Plan | None:
        """A plan for calls like the one with these valid operands, or None if there is none."""

    def prepare_search(self, *arrays: Any) -> tuple["Searcher", Sequence[Any]]:
        """The searcher for these arrays, and the arrays as it takes them. None stays None."""

    def wrap_search_result(self, x: Any) -> Any:
        """A searcher's array as this framework's."""

    def scatter_reduce(
        self, reduction: ScatterReduction, target: Any, indices: Any, values: Any
    ) -> None:
        """Reduce `values` into `target[indices]`, in place."""

    def get_onnx_exporter(self) -> ModuleType | None:
        """Return `torch/onnx.py` while an ONNX graph is being traced, and otherwise None."""

    def call_operator(self, name: str, *arguments: Any) -> Any:
        """Call an entry of `OPERATORS`, as one node of the graph under tracing."""
