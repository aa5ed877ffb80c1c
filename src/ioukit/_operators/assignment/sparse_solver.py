"""Maximum-weight bipartite matching of the pairs above a threshold, from their values alone.

It runs shortest augmenting paths on the graph of those pairs, where a row may also stay unmatched
at cost 0. A search visits only its row's connected component. Importing this module imports Numba.
"""

import numpy as np

from ioukit._backends.host import jit, jit_inline
from ioukit._backends.protocol import MAX_COST
from ioukit._utils.switch import choose_size
from ioukit._utils.typing import Array

type Matching = tuple[Array, Array, Array]
"""The (K, 2) matches, the unmatched rows and the unmatched columns."""

_EDGE_BUDGET = 2**24
"""Python handles signals only between calls, so the solver returns after this many steps."""


def match_matrix(values: Array, threshold: float) -> Matching:
    """Match the rows and columns of a float32 or float64 matrix."""
    graph = _compress_matrix(np.ascontiguousarray(values), threshold)
    return _solve_graph(*graph, values.shape[1])


def match_pairs(
    rows: Array, columns: Array, values: Array, shape: tuple[int, int], threshold: float
) -> Matching:
    """Match listed pairs, in any order, whose values are above `threshold` in their dtype."""
    order = np.argsort(rows * shape[1] + columns)
    offsets = np.concatenate([[0], np.bincount(rows, minlength=shape[0]).cumsum()])
    with np.errstate(over="ignore"):
        costs = float(values.dtype.type(threshold)) - values[order].astype(np.float64)
    return _solve_graph(offsets, columns[order], costs.clip(min=-MAX_COST), shape[1])


def _solve_graph(offsets: Array, columns: Array, costs: Array, column_count: int) -> Matching:
    """The arguments are a matrix of negative costs in compressed sparse row form."""
    row_count = len(offsets) - 1
    floats, integers = np.empty((3, column_count)), np.empty((5, column_count), np.int64)
    budget = choose_size(_EDGE_BUDGET, small=50)
    row = _advance_solver(offsets, columns, costs, floats, integers, 0, budget)
    while row < row_count:
        row = _advance_solver(offsets, columns, costs, floats, integers, row, budget)
    return _split_matches(integers[0], row_count)


@jit
def _compress_matrix(values: Array, threshold: float) -> tuple[Array, Array, Array]:
    limit, offsets = values.dtype.type(threshold), np.empty(len(values) + 1, np.int64)
    offsets[0] = 0
    for i in range(len(values)):
        count = 0
        for j in range(values.shape[1]):
            count += values[i, j] > limit
        offsets[i + 1] = offsets[i] + count
    columns, costs = np.empty(offsets[-1], np.int64), np.empty(offsets[-1])
    for i in range(len(values)):
        j = 0
        for edge in range(offsets[i], offsets[i + 1]):
            while not values[i, np.uint64(j)] > limit:
                j += 1
            columns[edge] = j
            costs[edge] = max(np.float64(limit) - values[i, j], -MAX_COST)
            j += 1
    return offsets, columns, costs


@jit_inline
def _find_nearest(
    visited: Array, start: int, stop: int, distances: Array, matched_rows: Array
) -> int:
    """Return the position of the nearest column. Of equal distances, a free column is first."""
    nearest = start
    for position in range(start + 1, stop):
        column, other = visited[position], visited[nearest]
        if distances[column] < distances[other] or (
            distances[column] == distances[other]
            and matched_rows[column] < 0 <= matched_rows[other]
        ):
            nearest = position
    return nearest


@jit
def _advance_solver(
    offsets: Array,
    columns: Array,
    costs: Array,
    floats: Array,
    integers: Array,
    new_row: int,
    budget: int,
) -> int:
    """Add rows from `new_row` until `budget` is spent, and return the next row.

    `integers[0]` is each column's row, or -1. A matched row's dual variable is implicit: the cost
    of its edge minus its column's dual.
    """
    duals, distances, matched_costs = floats[0], floats[1], floats[2]
    matched_rows, predecessors, edges = integers[0], integers[1], integers[2]
    visited, is_scanned = integers[3], integers[4]
    for j in range(len(matched_rows) if new_row == 0 else 0):
        duals[j], distances[j], matched_rows[j], is_scanned[j] = 0, np.inf, -1, False
    while new_row < len(offsets) - 1 and budget > 0:
        # Dijkstra's algorithm. `visited` holds the scanned columns, and then the frontier.
        scanned_count = visited_count = 0
        row, column, base = new_row, -1, 0.0
        # The shortest path so far that ends by leaving a row unmatched, and that row's column.
        shortest, released_column = 0.0, -1
        while row >= 0:
            if base < shortest:
                shortest, released_column = base, column
            for edge in range(offsets[row], offsets[row + 1]):
                j = columns[edge]
                distance = base + costs[edge] - duals[j]
                if distance < min(distances[j], shortest) and not is_scanned[j]:
                    if distances[j] == np.inf:
                        visited[visited_count] = j
                        visited_count += 1
                    distances[j], predecessors[j], edges[j] = distance, column, edge
            budget -= 1 + offsets[row + 1] - offsets[row] + visited_count - scanned_count
            nearest = _find_nearest(visited, scanned_count, visited_count, distances, matched_rows)
            if scanned_count == visited_count or distances[visited[nearest]] >= shortest:
                column = released_column
                break
            column = visited[nearest]
            visited[nearest], visited[scanned_count] = visited[scanned_count], column
            scanned_count += 1
            is_scanned[column], row = True, matched_rows[column]
            if row < 0:
                shortest = distances[column]
            else:
                base = distances[column] - (matched_costs[column] - duals[column])
        for position in range(visited_count):
            j = visited[position]
            if position < scanned_count:
                duals[j] += distances[j] - shortest
            distances[j], is_scanned[j] = np.inf, False
        while column >= 0:
            previous = predecessors[column]
            matched_rows[column] = matched_rows[previous] if previous >= 0 else new_row
            matched_costs[column] = costs[edges[column]]
            column = previous
        new_row += 1
    return new_row


@jit
def _split_matches(matched_rows: Array, row_count: int) -> Matching:
    column_of_row, match_count = np.empty(row_count, np.int64), 0
    for row in range(row_count):
        column_of_row[row] = -1
    for column in range(len(matched_rows)):
        if matched_rows[column] >= 0:
            column_of_row[matched_rows[column]] = column
            match_count += 1
    matches = np.empty((match_count, 2), np.int64)
    rows = np.empty(row_count - match_count, np.int64)
    columns = np.empty(len(matched_rows) - match_count, np.int64)
    count = 0
    for row in range(row_count):
        if column_of_row[row] >= 0:
            matches[count, 0], matches[count, 1] = row, column_of_row[row]
            count += 1
        else:
            rows[row - count] = row
    count = 0
    for column in range(len(matched_rows)):
        if matched_rows[column] < 0:
            columns[count] = column
            count += 1
    return matches, rows, columns
