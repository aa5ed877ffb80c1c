"""Call plans for CUDA tensors: a repeated call checks its operands, and launches."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from torch import Tensor

from ioukit._backends.protocol import Parameters, Plan, PlanKind
from ioukit._backends.torch import device_autograd
from ioukit._backends.torch.cpu_autograd import needs_gradient
from ioukit._backends.torch.job import Job
from ioukit._graph.program import Program

MAX_NMS_COUNT = 8192
"""Above this, dropping low scores first can save more than its synchronization costs."""


def make_plan(
    kind: PlanKind, program: Program, operands: Sequence[Tensor], parameters: Parameters
) -> Plan | None:
    """Implement `Backend.make_plan` for tensors that Triton kernels can read."""
    if program.has_lists or not device_autograd.has_triton_kernels(operands):
        return None
    ndim = operands[0].ndim
    if not (ndim == 2 or (ndim > 2 and kind == "elementwise") or (ndim, kind) == (3, "matrix")):
        return None
    plans = _Plans(program, parameters, operands)
    by_kind: dict[PlanKind, Plan] = {
        "elementwise": plans.compute_elementwise,
        "matrix": plans.compute_matrix,
        "sum": plans.compute_sum,
        "nms": plans.suppress_greedily,
    }
    return by_kind.get(kind)


class _Plans:
    def __init__(
        self, program: Program, parameters: Parameters, operands: Sequence[Tensor]
    ) -> None:
        from ioukit._backends.torch.triton import launch, nms

        self._launch, self._nms = launch, nms
        self._program, self._parameters = program, parameters
        self._dtypes, self._width = [x.dtype for x in operands], program.field_counts[0]
        self._plan_matrix = lru_cache(maxsize=256)(self._plan_matrix_launch)

    def _accepts_tensors(self, tensors: Sequence[Any]) -> bool:
        """Subclasses take the general path, as they may declare a box format."""
        first = tensors[0]
        for x, dtype in zip(tensors, self._dtypes, strict=True):
            if type(x) is not Tensor or x.dtype is not dtype or x.device != first.device:
                return False
        return device_autograd.has_triton_kernels(tensors)

    def _make_job(self, tensors: Sequence[Tensor]) -> Job | None:
        if not self._accepts_tensors(tensors):
            return None
        shape = tensors[0].shape
        job = Job(self._program, self._parameters, shape[:-1])
        is_valid = shape[-1] == self._width and all(x.shape == shape for x in tensors[1:2])
        return job if is_valid and all(x.shape == job.shape for x in tensors[2:]) else None

    def compute_elementwise(self, *tensors: Tensor) -> Tensor | None:
        job = self._make_job(tensors)
        return job and device_autograd.run_job(job, tensors)

    def compute_sum(self, divisor: float, *tensors: Tensor) -> Tensor | None:
        job = self._make_job(tensors)
        return job and device_autograd.compute_sum(job, tensors, divisor)

    def compute_matrix(self, *tensors: Tensor) -> Tensor | None:
        if not self._accepts_tensors(tensors) or needs_gradient(tensors):
            return None
        a, b = tensors
        launch = self._plan_matrix(a.shape, a.stride(), b.shape, b.stride())
        result: Tensor | None = launch and launch.run(tensors, self._parameters)[0]
        return result

    def _plan_matrix_launch(
        self, a_shape: Any, a_strides: Any, b_shape: Any, b_strides: Any
    ) -> Any:
        if len(a_shape) != len(b_shape) or a_shape[:-2] != b_shape[:-2] or 0 in a_shape + b_shape:
            return None
        if not a_shape[-1] == b_shape[-1] == self._width:
            return None
        layouts = (
            ((*a_shape[:-1], 1, self._width), (*a_strides[:-1], 0, a_strides[-1])),
            ((*b_shape[:-2], 1, *b_shape[-2:]), (*b_strides[:-2], 0, *b_strides[-2:])),
        )
        job = Job(self._program, (), (*a_shape[:-1], b_shape[-2]), len(a_shape) == 2)
        return self._launch.plan_job(job, self._dtypes[0], layouts, ("elementwise",))

    def suppress_greedily(self, limits: tuple[float, float, int], *tensors: Tensor) -> Any:
        if not self._accepts_tensors(tensors):
            return None
        (threshold, min_score, max_count), (shapes, scores, *groups) = limits, tensors
        count, width = shapes.shape
        if width != self._width or not 0 < count <= MAX_NMS_COUNT:
            return None
        if any(x.shape != (count,) for x in tensors[1:]):
            return None
        sorted_scores, order = scores.contiguous().sort(descending=True, stable=True)
        arguments = shapes, order, groups[0] if groups else None, max_count
        return self._nms.suppress_greedily(
            self._program, (*self._parameters, threshold), *arguments, sorted_scores, min_score
        )
