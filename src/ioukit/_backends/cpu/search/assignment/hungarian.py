"""Hungarian matching: one row of costs for each valid target, and then the solver."""

from functools import partial
from itertools import pairwise

import numpy as np

from ioukit._backends.cpu import thread_pool
from ioukit._backends.cpu.abi import Loop
from ioukit._backends.cpu.bound_kernel import (
    bind_kernel,
    estimate_element_cost,
    flatten_fields,
    run_kernel,
    set_operand,
)
from ioukit._backends.cpu.numba_internals import jit
from ioukit._backends.cpu.search.assignment.solver import solve_problems
from ioukit._backends.cpu.search.indexing import get_work_budget
from ioukit._backends.protocol import Parameters
from ioukit._graph.program import Program
from ioukit._utils.typing import Array

_PAIRS_PER_TASK = 2**16


def match_targets(
    program: Program,
    parameters: Parameters,
    pred: Array,
    scores: Array,
    target: Array,
    labels: Array,
    valid: Array,
) -> Array:
    pair_cost = max(estimate_element_cost(program, x) for x in (pred, target))
    pred, scores, target = (flatten_fields(x, 2) for x in (pred, scores, target))
    query_count, row_labels = pred.shape[1], labels[valid]
    row_problems, row_targets = np.ascontiguousarray(np.nonzero(valid))
    offsets = np.concatenate([[0], valid.sum(1).cumsum()])
    row_step = get_work_budget() // (query_count * pair_cost) + 1
    matches = np.empty_like(row_labels)

    def match_problems(first: int, last: int) -> None:
        rows = slice(offsets[first], offsets[last])
        costs = np.empty((rows.stop - rows.start, query_count), pred.dtype)
        row_scores = np.empty(query_count, pred.dtype)
        operands = pred[0], target[0, :1], row_scores[:, None], row_scores[:, None]
        kernel = bind_kernel(program, parameters, Loop.ELEMENTWISE, operands)
        descriptors = row_problems[rows], row_targets[rows], row_labels[rows], costs
        for start in range(0, len(costs), row_step):
            block = [x[start : start + row_step] for x in descriptors]
            _compute_costs(kernel, pred, scores, target, row_scores, *block)
        matches[rows] = solve_problems(costs, offsets[first : last + 1] - rows.start)

    task_of_problem = offsets[:-1] * query_count // _PAIRS_PER_TASK
    boundaries = [0, *np.flatnonzero(np.diff(task_of_problem)) + 1, len(valid)]
    thread_pool.run_parallel([partial(match_problems, *x) for x in pairwise(boundaries)])
    result = np.full(valid.shape, -1)
    result[valid] = matches
    return result


@jit
def _compute_costs(
    kernel: Array,
    pred: Array,
    scores: Array,
    target: Array,
    row_scores: Array,
    problems: Array,
    targets: Array,
    labels: Array,
    costs: Array,
) -> None:
    for row in range(len(costs)):
        problem, label = problems[row], np.uint64(labels[row])
        table = scores[problem]
        for query in range(len(row_scores)):
            row_scores[query] = table[query, label]
        set_operand(kernel, 0, pred[problem].ctypes.data)
        set_operand(kernel, 1, target[problem, targets[row]].ctypes.data)
        set_operand(kernel, 3, costs[row].ctypes.data)
        run_kernel(kernel, len(row_scores))
