"""The searcher for tensors that stay on their device, which adds Triton kernels."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ioukit._backends import numpy as numpy_backend
from ioukit._backends.protocol import BatchOptions, PairBatch, Query
from ioukit._backends.search import Searcher
from ioukit._backends.torch import assignment, device_autograd
from ioukit._backends.torch.job import PairGrid
from ioukit._backends.torch.unroll import unroll_operands
from ioukit._graph.program import Program
from ioukit._utils.switch import choose_size

_MIN_HOST_WORK_PER_SHAPE = 3_000_000
"""Pairs times program steps, for each shape, above which the host's R-tree can beat the matrix."""
_MAX_HOST_CANDIDATE_FRACTION = 1e-3


class DeviceSearcher(Searcher):
    max_block_pairs = 2**24
    nms_block_size = 1024

    assign_anchors = staticmethod(assignment.assign_anchors)
    match_targets = staticmethod(assignment.match_targets)

    def suppress_greedily(
        self, query: Query, shapes: Tensor, order: Tensor, groups: Any, max_count: int
    ) -> Any:
        if not (len(order) and (inputs := _get_kernel_inputs(query, shapes))):
            return super().suppress_greedily(query, shapes, order, groups, max_count)
        from ioukit._backends.torch.triton import nms

        (program, (shapes, _)), parameters = inputs, (*query.parameters, query.threshold)
        return nms.suppress_greedily(program, parameters, shapes, order, groups, max_count)

    def suppress_batch(
        self, query: Query, shapes: Tensor, scores: Tensor, options: BatchOptions
    ) -> tuple[Tensor, ...]:
        has_kernel = not query.program.has_lists and device_autograd.has_triton_kernels([shapes])
        if not (has_kernel and scores.numel() and options.max_keep):
            return super().suppress_batch(query, shapes, scores, options)
        from ioukit._backends.torch.triton import batch

        outputs = self.allocate_outputs(scores, options)
        values, first_labels = select_candidates(scores, options.multi_label)
        # NaN sorts last, so the kernel stops at the first one, even if -inf is a valid score.
        keys = torch.where(values >= options.min_score, 0 - values, math.nan)
        keys, order = keys.sort(dim=1, stable=True)
        batch.suppress_sorted(query, shapes, keys, order, first_labels, options, outputs)
        return outputs

    def decay_scores(
        self,
        query: Query,
        shapes: Tensor,
        scores: Tensor,
        order: Tensor,
        groups: Any,
        min_score: float,
        max_count: int,
    ) -> tuple[Tensor, Tensor]:
        if not (len(order) and (inputs := _get_kernel_inputs(query, shapes))):
            return super().decay_scores(query, shapes, scores, order, groups, min_score, max_count)
        from ioukit._backends.torch.triton import soft_nms

        (program, (shapes, _)), order = inputs, order.sort().values
        groups, positions = (
            (None, slice(None)) if groups is None else groups[order].sort(stable=True)
        )
        shapes, scores = shapes[order[positions]], scores[order]
        scores[positions] = soft_nms.decay_scores(
            program, query.parameters, shapes, scores[positions], groups, min_score, max_count
        )
        # Each group's selections are by descending score and then index, and so is their merge.
        scores, positions = scores.sort(descending=True, stable=True)
        count = min(int((scores >= min_score).sum()), max_count)
        return order[positions[:count]], scores[:count]

    def find_pairs(
        self, query: Query, a: Tensor, b: Tensor, groups: Sequence[Any] = ()
    ) -> Iterator[PairBatch]:
        if not _is_large_and_sparse(query, a, b):
            return super().find_pairs(query, a, b, groups)
        arrays = [x.numpy(force=True) for x in (a, b, *groups)]
        searcher, (host_a, host_b, *host_groups) = numpy_backend.prepare_search(*arrays)
        batches = searcher.find_pairs(query, host_a, host_b, host_groups)
        return (PairBatch(*[torch.tensor(x, device=a.device) for x in batch]) for batch in batches)

    def find_top_k(self, query: Query, a: Tensor, b: Tensor, k: int) -> tuple[Tensor, Tensor]:
        shape, operands = (a.shape[0], a.shape[1], b.shape[1]), (a[:, :, None], b[:, None])
        grid = PairGrid(query.program, query.parameters, shape, operands)
        return assignment.run_top_k_kernel(grid, k) or super().find_top_k(query, a, b, k)

    def split_rows(self, row_count: int, column_count: int) -> list[slice]:
        if torch.compiler.is_compiling():  # it plans its own memory, and sizes may be symbolic
            return [slice(0, None)]
        return super().split_rows(row_count, column_count)


def _is_large_and_sparse(query: Query, a: Tensor, b: Tensor) -> bool:
    """Whether to search on the host, whose spatial index prunes nearly all pairs."""
    step_count = len(query.program.steps) * (100 if query.program.list_inputs else 1)
    min_work = choose_size(_MIN_HOST_WORK_PER_SHAPE, small=10_000) * (len(a) + len(b))
    is_large = len(a) * len(b) * step_count > min_work
    if query.get_bounds is None or not is_large or not device_autograd.can_run([a, b]):
        return False
    from ioukit._backends.cpu.search import indexing, rtree

    # The offset keeps the samples of a self-join disjoint.
    tensors: list[Any] = [a, b[min(len(b) - 1, 1) :]]
    samples = [cast(Tensor, rtree.sample_rows(x)).numpy(force=True) for x in tensors]
    fraction = indexing.estimate_candidate_fraction(query.get_bounds(), *samples)
    return fraction < _MAX_HOST_CANDIDATE_FRACTION


def _get_kernel_inputs(query: Query, shapes: Tensor) -> tuple[Program, Sequence[Tensor]] | None:
    """The program and its two operands as Triton kernels take them, or None if none applies."""
    has_kernels = device_autograd.has_triton_kernels([shapes])
    return unroll_operands(query.program, (shapes, shapes)) if has_kernels else None


def select_candidates(scores: Tensor, multi_label: bool) -> tuple[Tensor, Tensor]:
    """Return (B, N * L) scores and (B, N) first labels, where L is C with `multi_label`, or 1.

    Candidate k is box k // L, and its label is that box's first label plus k % L.
    """
    if multi_label:
        first_labels = scores.new_zeros((), dtype=torch.int64)
        return scores.flatten(1), first_labels.expand(scores.shape[0], scores.shape[1])
    maxima, labels = scores.max(2)
    return maxima, labels
