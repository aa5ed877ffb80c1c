"""`Searcher` for tensors that stay on their device: Triton kernels, or blocks of the matrix."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ioukit._backends import numpy as numpy_backend
from ioukit._backends.pairwise import append_nan_shape, compute_pairwise
from ioukit._backends.protocol import PairBatch, Query, ScatterReduction
from ioukit._backends.torch import assignment, device_autograd, execution
from ioukit._backends.torch.unroll import unroll_operands
from ioukit._graph.program import Program

xp: Any = torch
assign_anchors = assignment.assign_anchors
find_top_k = assignment.find_top_k
match_targets = assignment.match_targets

MAX_BLOCK_PAIRS = 2**24
NMS_BLOCK_SIZE = 1024
"""How many shapes NMS resolves among themselves before it tests the rest against them."""
MIN_HOST_WORK_PER_SHAPE = 3_000_000
"""Pairs times program steps, for each shape, above which the host's R-tree can beat the matrix."""
_MAX_HOST_CANDIDATE_FRACTION = 1e-3


def sort_by_score(shapes: Tensor, scores: Tensor, min_score: float) -> Tensor:
    order = scores.argsort(descending=True, stable=True)
    return order[(shapes.isfinite().flatten(1).all(1) & (scores >= min_score))[order]]


def suppress_greedily(
    query: Query, shapes: Tensor, order: Tensor, groups: Any, max_count: int
) -> Tensor:
    if len(order) and (inputs := _get_kernel_inputs(query, shapes, shapes)):
        from ioukit._backends.torch.triton import nms

        (program, (shapes, _)), parameters = inputs, (*query.parameters, query.threshold)
        return nms.suppress_greedily(program, parameters, shapes, order, groups, max_count)

    def compute_mask(rows: Tensor, columns: Tensor) -> Tensor:
        mask = _compute_block(query, shapes[rows], shapes[columns]) > query.threshold
        return mask if groups is None else mask & (groups[rows, None] == groups[columns])

    kept = [order[:0]]
    while len(order) and sum(map(len, kept)) < max_count:
        block, order = order[:NMS_BLOCK_SIZE], order[NMS_BLOCK_SIZE:]
        kept.append(block[_suppress_block(compute_mask(block, block))])
        chunks = order.split(MAX_BLOCK_PAIRS // len(kept[-1]) + 1)
        order = order[~torch.cat([compute_mask(kept[-1], chunk).any(0) for chunk in chunks])]
    return torch.cat(kept)[:max_count]


def _suppress_block(suppresses: Tensor) -> Tensor:
    """The mask that greedy NMS keeps, given whether each shape would suppress each other."""
    if device_autograd.has_triton_kernels([suppresses]):
        from ioukit._backends.torch.triton import search

        return search.suppress_block(suppresses, NMS_BLOCK_SIZE)
    # Cluster-NMS's iteration, whose fixed point is the greedy result.
    suppresses, kept = suppresses.triu(1), suppresses.new_ones(len(suppresses))
    while not torch.equal(kept, updated := ~(suppresses & kept[:, None]).any(0)):
        kept = updated
    return kept


def decay_scores(
    query: Query,
    shapes: Tensor,
    scores: Tensor,
    order: Tensor,
    groups: Any,
    min_score: float,
    max_count: int,
) -> tuple[Tensor, Tensor]:
    order = order.sort().values  # argmax then gives equal scores to the lower index
    shapes, scores = shapes[order], scores[order]
    groups = None if groups is None else groups[order]
    if len(order) and (inputs := _get_kernel_inputs(query, shapes, shapes)):
        from ioukit._backends.torch.triton import soft_nms

        groups, positions = (None, slice(None)) if groups is None else groups.sort(stable=True)
        (program, (shapes, _)), limits = inputs, (min_score, max_count)
        scores[positions] = soft_nms.decay_scores(
            program, query.parameters, shapes[positions], scores[positions], groups, *limits
        )
        # Each group's selections are by descending score and then index, and so is their merge.
        scores, positions = scores.sort(descending=True, stable=True)
        count = min(int((scores >= min_score).sum()), max_count)
        return order[positions[:count]], scores[:count]
    kept_indices, kept_scores = [order[:0]], [scores[:0]]
    for step in range(min(max_count, len(order))):
        index = scores.argmax(0, keepdim=True)
        kept_indices.append(index)
        kept_scores.append(scores[index])
        if step % 32 == 31 and kept_scores[-1] < min_score:  # rarely, because it synchronizes
            break
        factors = _compute_block(query, shapes[index], shapes)[0].to(scores.dtype)
        if groups is not None:
            factors = factors.where(groups == groups[index], 1)
        scores = (scores * factors).where(scores >= min_score, -math.inf)
        scores = scores.index_fill(0, index, -math.inf)
    scores = torch.cat(kept_scores)
    is_valid = scores >= min_score
    return order[torch.cat(kept_indices)[is_valid]], scores[is_valid]


def find_pairs(
    query: Query, a: Tensor, b: Tensor, groups: Sequence[Any] = ()
) -> Iterator[PairBatch]:
    if _is_large_and_sparse(query, a, b):
        arrays = [x.numpy(force=True) for x in (a, b, *groups)]
        searcher, (host_a, host_b, *host_groups) = numpy_backend.prepare_search(*arrays)
        for batch in searcher.find_pairs(query, host_a, host_b, host_groups):
            yield PairBatch(*[torch.tensor(x, device=a.device) for x in batch])
        return
    row_count = MAX_BLOCK_PAIRS // (len(b) + 1) + 1
    for start in range(0, len(a), row_count):
        matrix = _compute_block(query, a[start : start + row_count], b)
        mask = matrix > query.threshold
        if groups:
            mask &= groups[0][start : start + row_count, None] == groups[1]
        rows, columns = mask.nonzero().unbind(1)
        yield PairBatch(rows + start, columns, matrix[rows, columns])


def _is_large_and_sparse(query: Query, a: Tensor, b: Tensor) -> bool:
    """Whether to search on the host, whose spatial index prunes nearly all pairs."""
    step_count = len(query.program.steps) * (100 if query.program.list_inputs else 1)
    is_large = len(a) * len(b) * step_count > MIN_HOST_WORK_PER_SHAPE * (len(a) + len(b))
    if query.get_bounds is None or not is_large or not device_autograd.can_run([a, b]):
        return False
    from ioukit._backends.cpu.search import indexing, rtree

    # The offset keeps the samples of a self-join disjoint.
    tensors: list[Any] = [a, b[min(len(b) - 1, 1) :]]
    samples = [cast(Tensor, rtree.sample_rows(x)).numpy(force=True) for x in tensors]
    fraction = indexing.estimate_candidate_fraction(query.get_bounds(), *samples)
    return fraction < _MAX_HOST_CANDIDATE_FRACTION


def find_best(query: Query, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    # The kernel is parallel over rows only, so few rows against many columns would underuse it.
    if (inputs := _get_kernel_inputs(query, a, b)) and len(a) >= min(len(b), 4096) > 0:
        from ioukit._backends.torch.triton import search

        return search.find_best(inputs[0], inputs[1][0], inputs[1][1], query.parameters)
    b = append_nan_shape(torch, b)
    # A compiler fuses the matrix away, and its sizes may be symbolic.
    chunks = [a] if torch.compiler.is_compiling() else a.split(MAX_BLOCK_PAIRS // b.shape[0] + 1)
    blocks = (_compute_block(query, chunk, b) for chunk in chunks)
    maxima = [x.where(x == x, -math.inf).max(1) for x in blocks]
    values, indices = (torch.cat([x[i] for x in maxima]) for i in (0, 1))
    return values, indices.where(values > -math.inf, -1)


def scatter_reduce(
    reduction: ScatterReduction, target: Tensor, indices: Tensor, values: Tensor
) -> None:
    indices = indices.view(-1, *[1] * (values.ndim - 1)).expand_as(values)
    target.scatter_reduce_(0, indices, values.to(target.dtype), reduction)


def _get_kernel_inputs(
    query: Query, a: Tensor, b: Tensor
) -> tuple[Program, Sequence[Tensor]] | None:
    """The program and shapes as Triton kernels take them, or None if no kernel applies."""
    has_kernels = device_autograd.has_triton_kernels([a, b])
    return unroll_operands(query.program, (a, b)) if has_kernels else None


def _compute_block(query: Query, a: Tensor, b: Tensor) -> Tensor:
    block: Tensor = compute_pairwise(execution, query.program, a, b, query.parameters, a.dtype)
    return block
