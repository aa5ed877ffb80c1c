"""Top-k selection, Hungarian matching and task-aligned assignment for tensors on their device.

Only `match_targets` can synchronize, where it has no Triton solver.
"""

import math
from collections.abc import Iterator
from types import ModuleType

import torch
from torch import Tensor

from ioukit._backends.protocol import AlignmentRule, Parameters
from ioukit._backends.search import select_top_k
from ioukit._backends.torch import device_autograd, execution
from ioukit._backends.torch.job import PairGrid
from ioukit._graph.program import Program
from ioukit._utils.switch import choose_size

MAX_BLOCK_PAIRS = 2**21
"""The pairs in one block, where no Triton kernel applies. Sorting needs many bytes for each."""
MAX_KERNEL_K = 256
MAX_SOLVER_SIZE = 2**14
"""The Triton solver keeps its vectors in one block's registers."""
_ALIGNMENT, _OVERLAP = 0, 1


def match_targets(
    program: Program,
    parameters: Parameters,
    pred: Tensor,
    scores: Tensor,
    target: Tensor,
    labels: Tensor,
    valid: Tensor,
) -> Tensor:
    shape = pred.shape[0], target.shape[1], pred.shape[1]
    operands = pred[:, None], target[:, :, None], scores[:, None]
    grid = PairGrid(program, parameters, shape, operands, labels[..., None], valid)
    kernels = _import_kernels(pred)
    if kernels and not program.has_lists:
        costs = kernels.compute_rows(grid)
    else:
        costs = torch.cat(list(_compute_blocks(grid)), 1)
    solve = kernels.solve_problems if kernels and max(shape[1:]) <= MAX_SOLVER_SIZE else None
    matches: Tensor = (solve or torch.compiler.disable(_solve_on_host))(costs, valid)
    return matches


def _solve_on_host(costs: Tensor, valid: Tensor) -> Tensor:
    from ioukit._backends.cpu.search.assignment.solver import solve_problems

    mask, rows = valid.cpu(), costs[valid].cpu().contiguous()
    offsets = torch.nn.functional.pad(mask.sum(1).cumsum(0), (1, 0))
    result = torch.full(mask.shape, -1, device="cpu")
    result[mask] = torch.from_numpy(solve_problems(rows.numpy(), offsets.numpy()))
    return result.to(valid.device)


def assign_anchors(
    rule: AlignmentRule,
    pred: Tensor,
    scores: Tensor,
    points: Tensor,
    target: Tensor,
    labels: Tensor,
    valid: Tensor,
) -> tuple[Tensor, Tensor]:
    (batch_size, anchor_count), target_count = pred.shape[:2], target.shape[1]
    program, parameters = rule.program, rule.parameters
    operands = pred[:, None], target[:, :, None], points[None, None]
    shape = batch_size, target_count, anchor_count
    grid = PairGrid(program, parameters, shape, (*operands, scores[:, None]), labels[..., None])
    _, selected_anchors = _select_top_k(grid._replace(row_mask=valid, field=_ALIGNMENT), rule.top_k)
    # Slot 0 receives each selection of index -1.
    slots = selected_anchors.flatten(1) + 1
    selecting_targets = torch.arange(target_count, device=pred.device)
    selecting_targets = selecting_targets[:, None].expand_as(selected_anchors).flatten(1)
    unselected = slots.new_full((batch_size, anchor_count + 1), -1)
    first, last = (
        unselected.scatter_reduce(1, slots, selecting_targets, reduction, include_self=False)[:, 1:]
        for reduction in ("amin", "amax")
    )
    has_conflict = first != last
    transposed = PairGrid(
        program,
        parameters,
        (batch_size, anchor_count, target_count),
        [x.transpose(1, 2) for x in grid.operands],
        labels[:, None],
        has_conflict,
        valid,
        _OVERLAP,
    )
    indices = torch.where(has_conflict, _select_top_k(transposed, 1)[1][..., 0], first)

    is_assigned, target_indices = indices >= 0, indices.clamp(min=0)
    selected = torch.arange(batch_size, device=pred.device)[:, None], target_indices
    own_scores = scores.gather(2, labels[selected][..., None])[..., 0]
    points = points if program.element_ndims[2] else points[:, 0]
    pairs = pred, target[selected], points, own_scores
    metrics = execution.compute_elementwise(program, pairs, parameters, (batch_size, anchor_count))
    alignments, overlaps = metrics.where(is_assigned[..., None], 0).unbind(-1)

    def reduce_by_target(x: Tensor) -> Tensor:
        """Return the maximum of a non-negative `x` over the anchors of each anchor's target."""
        maxima = x.new_zeros((batch_size, target_count)).scatter_reduce(
            1, target_indices, x, "amax"
        )
        return maxima.gather(1, target_indices)

    max_alignments = reduce_by_target(alignments)
    soft_scores = alignments / (max_alignments + rule.epsilon) * reduce_by_target(overlaps)
    return indices, soft_scores.where(is_assigned & (alignments > 0), 0)


def _import_kernels(x: Tensor) -> ModuleType | None:
    if not (device_autograd.can_run([x]) and device_autograd.has_triton(x.device)):
        return None
    from ioukit._backends.torch.triton import assignment

    return assignment


def run_top_k_kernel(grid: PairGrid, k: int) -> tuple[Tensor, Tensor] | None:
    """Return what `select_top_k` gives for the grid, or None if no Triton kernel applies."""
    kernels = _import_kernels(grid.operands[0])
    if not kernels or grid.program.has_lists or 0 in grid.shape or not 0 < k <= MAX_KERNEL_K:
        return None
    result: tuple[Tensor, Tensor] = kernels.select_top_k(grid, k)
    return result


def _select_top_k(grid: PairGrid, k: int) -> tuple[Tensor, Tensor]:
    if result := run_top_k_kernel(grid, k):
        return result
    parts = []
    for block in _compute_blocks(grid):
        if grid.column_mask is not None:
            block = block.where(grid.column_mask[:, None], math.nan)
        parts.append(select_top_k(torch, block, k))
    values, indices = (torch.cat([part[i] for part in parts], 1) for i in (0, 1))
    if grid.row_mask is not None:
        values = values.where(grid.row_mask[..., None], -math.inf)
    return values, indices.where(values > -math.inf, -1)


def _compute_blocks(grid: PairGrid) -> Iterator[Tensor]:
    """Yield the values of consecutive rows, as (batch, rows, columns), ignoring the masks."""
    program, (batch_size, row_count, column_count) = grid.program, grid.shape
    # A compiler plans its own memory, and its sizes may be symbolic.
    is_whole = torch.compiler.is_compiling()
    max_pairs = choose_size(MAX_BLOCK_PAIRS, small=50_000)
    step = row_count if is_whole else max_pairs // (batch_size * column_count) + 1
    for start in [0] if is_whole else range(0, row_count, step):
        arrays = [*grid.operands] if grid.labels is None else [*grid.operands, grid.labels]
        arrays = [x if x.shape[1] == 1 else x[:, start : start + step] for x in arrays]
        shape = batch_size, min(step, row_count - start), column_count
        if grid.labels is not None:
            labels, table = arrays.pop(), arrays.pop()
            arrays.append(table.expand(*shape, -1).gather(-1, labels.expand(shape)[..., None]))
        operands = [x if program.element_ndims[i] else x[..., 0] for i, x in enumerate(arrays)]
        values = execution.compute_elementwise(program, operands, grid.parameters, shape)
        yield values[..., grid.field] if program.element_ndims[-1] else values.expand(shape)
