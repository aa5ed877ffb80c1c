"""The searches, written once over blocks of a matrix and the array namespace."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from ioukit._backends.protocol import Backend, BatchOptions, PairBatch, Query
from ioukit._utils.switch import choose_size

_MAX_DECAY_PAIRS = 2**18
"""Soft-NMS may discard the rest of a block, so its blocks are small on every device."""


class Searcher:
    """Searches that never build the whole matrix. A back end's subclass adds accelerators.

    `shapes`, `a` and `b` are a pair source's elements, with one leading axis and the working
    dtype. Indices are int64.
    """

    max_block_pairs = 2**20
    nms_block_size = 256
    """How many shapes NMS resolves among themselves before it tests the rest against them."""

    match_targets: Callable[..., Any]
    """In a back end's subclass only. See `cpu/search/assignment/hungarian.py`."""
    assign_anchors: Callable[..., tuple[Any, Any]]
    """In a back end's subclass only. See `cpu/search/assignment/task_aligned.py`."""

    def __init__(self, backend: Backend, compute_block: Callable[[Query, Any, Any], Any]) -> None:
        """`compute_block` gives the (..., N, M) values of (..., N) and (..., M) elements."""
        self.backend, self.xp, self.compute_block = backend, backend.xp, compute_block

    def sort_by_score(self, shapes: Any, scores: Any, min_score: float) -> Any:
        """Stable descending argsort, without non-finite shapes and scores below `min_score`."""
        order = self.xp.argsort(0 - scores, stable=True)
        is_finite = self.xp.isfinite(shapes).all(tuple(range(1, shapes.ndim)))
        return order[(is_finite & (scores >= min_score))[order]]

    def run_nms(
        self, query: Query, shapes: Any, scores: Any, groups: Any, min_score: float, max_count: int
    ) -> Any:
        """Return the indices that greedy NMS keeps, by descending score."""
        order = self.sort_by_score(shapes, scores, min_score)
        return self.suppress_greedily(query, shapes, order, groups, max_count)

    def suppress_greedily(
        self, query: Query, shapes: Any, order: Any, groups: Any, max_count: int
    ) -> Any:
        """Return the first `max_count` indices in `order` that no earlier kept shape suppresses."""
        xp, kept, block_size = self.xp, order[:0], choose_size(self.nms_block_size, small=16)
        while len(order) and len(kept) < max_count:
            block, order = order[:block_size], order[block_size:]
            suppresses = self._test_pairs(query, shapes, groups, block, block)
            is_kept = self.suppress_block(self.backend.to_numpy(suppresses))
            block = block[xp.asarray(is_kept, device=block.device)]
            kept = xp.concat([kept, block])
            if len(order) and len(kept) < max_count:
                order = self.drop_suppressed(query, shapes, groups, block, order)
        return kept[:max_count]

    def drop_suppressed(self, query: Query, shapes: Any, groups: Any, kept: Any, order: Any) -> Any:
        """Return the indices in `order` that no shape in `kept` suppresses."""
        test_pairs = partial(self._test_pairs, query, shapes, groups, kept)
        chunks = [order[x] for x in self.split_rows(len(order), len(kept))]
        return self.xp.concat([x[~test_pairs(x).any(0)] for x in chunks])

    def _test_pairs(self, query: Query, shapes: Any, groups: Any, rows: Any, columns: Any) -> Any:
        b = shapes.take(columns, 0) if self.xp is np else shapes[columns]  # `take` is faster
        passes = self.compute_block(query, shapes[rows], b) > query.threshold
        return passes if groups is None else passes & (groups[rows, None] == groups[columns])

    def suppress_block(self, suppresses: Any) -> Any:
        """Return the mask that greedy NMS keeps, given whether each shape suppresses each other."""
        is_kept = np.ones(len(suppresses), bool)
        for i, row in enumerate(~suppresses):
            if is_kept[i]:
                is_kept[i + 1 :] &= row[i + 1 :]
        return is_kept

    def suppress_batch(
        self, query: Query, shapes: Any, scores: Any, options: BatchOptions
    ) -> tuple[Any, ...]:
        """Return `padded_nms`'s indices, labels, scores and counts, from (B, N, C) `scores`."""
        outputs = indices, labels, kept_scores, counts = self.allocate_outputs(scores, options)

        def suppress_image(i: int) -> None:
            rows, classes = self.select_candidates(scores[i], options)
            values, groups = scores[i][rows, classes], None if options.class_agnostic else classes
            kept = self.run_nms(query, shapes[i][rows], values, groups, -math.inf, options.max_keep)
            counts[i] = count = len(kept)
            indices[i, :count], labels[i, :count] = rows[kept], classes[kept]
            kept_scores[i, :count] = values[kept]

        tasks = [partial(suppress_image, i) for i in range(len(shapes))]
        self.run_images(tasks, query, shapes, scores, options)
        return outputs

    def allocate_outputs(self, scores: Any, options: BatchOptions) -> tuple[Any, ...]:
        """Return the results of `suppress_batch` for no detections."""
        xp, shape, device = self.xp, (len(scores), options.max_keep), scores.device
        indices, labels = (xp.full(shape, -1, dtype=xp.int64, device=device) for _ in range(2))
        counts = xp.zeros(len(scores), dtype=xp.int64, device=device)
        return indices, labels, xp.zeros(shape, dtype=scores.dtype, device=device), counts

    def select_candidates(self, scores: Any, options: BatchOptions) -> tuple[Any, Any]:
        """Return the row and the class of each candidate in (N, C) `scores`, in row-major order."""
        if options.multi_label:
            return self._find_nonzero(scores >= options.min_score)
        maxima, classes = self.find_best_classes(scores)
        (rows,) = self.xp.where(maxima >= options.min_score)
        return rows, self.backend.cast(classes[rows], self.xp.int64)

    def find_best_classes(self, scores: Any) -> tuple[Any, Any]:
        """Return each row's maximum, which is NaN if any of its scores is, and its first column."""
        return self.xp.amax(scores, 1), scores.argmax(1)

    def run_images(self, tasks: Sequence[Callable[[], None]], *arguments: Any) -> None:
        """Run a task for each image. `arguments` are those of `suppress_batch`."""
        for task in tasks:
            task()

    def decay_scores(
        self,
        query: Query,
        shapes: Any,
        scores: Any,
        order: Any,
        groups: Any,
        min_score: float,
        max_count: int,
    ) -> tuple[Any, Any]:
        """Return Soft-NMS's indices and scores. The query's program gives a pair's decay factor.

        Each selection depends on the previous one, so the host selects, from blocks of factors.
        """
        to_numpy, to_device = self.backend.to_numpy, partial(self.xp.asarray, device=order.device)
        order = order[self.xp.argsort(order)]  # argmax then gives equal scores to the lower index
        shapes, scores = shapes[order], to_numpy(scores[order])
        groups = None if groups is None else to_numpy(groups[order])
        is_pending = np.ones(len(order), bool)
        factors: dict[int, Any] = {}
        kept: list[int] = []
        while len(kept) < min(max_count, len(order)):
            pending_scores = np.where(is_pending, scores, -np.inf)
            index = int(pending_scores.argmax())
            if pending_scores[index] < min_score:
                break
            if index not in factors:  # compute the rows that are likely to be selected next
                row_count = choose_size(_MAX_DECAY_PAIRS, small=300) // len(order) + 1
                rows = np.argsort(-pending_scores, stable=True)[:row_count]
                block = to_numpy(self.compute_block(query, shapes[to_device(rows)], shapes))
                factors = dict(zip(rows.tolist(), block.astype(scores.dtype), strict=True))
            kept.append(index)
            is_pending[index] = False
            decays = is_pending if groups is None else is_pending & (groups == groups[index])
            np.multiply(scores, factors[index], out=scores, where=decays)
        return order[kept], to_device(scores[kept])

    def find_pairs(
        self, query: Query, a: Any, b: Any, groups: Sequence[Any] = ()
    ) -> Iterator[PairBatch]:
        """Yield the pairs above the threshold. With a's and b's `groups`, those with one label."""
        for part in self.split_rows(len(a), len(b)):
            block = self.compute_block(query, a[part], b)
            passes = block > query.threshold
            if groups:
                passes &= groups[0][part, None] == groups[1]
            rows, columns = self._find_nonzero(passes)
            yield PairBatch(rows + part.start, columns, block[rows, columns])

    def list_pairs(self, query: Query, a: Any, b: Any, groups: Sequence[Any] = ()) -> list[Any]:
        """Return the rows, columns and values of all of `find_pairs`, in no particular order."""
        batches = list(self.find_pairs(query, a, b, groups))
        if len(batches) == 1:
            return list(batches[0])
        no_values = a[:0].reshape(0)
        no_indices = self.xp.zeros_like(no_values, dtype=self.xp.int64)
        return [
            self.xp.concat(x)
            for x in zip((no_indices, no_indices, no_values), *batches, strict=True)
        ]

    def find_top_k(self, query: Query, a: Any, b: Any, k: int) -> tuple[Any, Any]:
        """Apply `select_top_k` to the matrices of (B, N) and (B, M) elements."""
        pair_cost = 1 if k == 1 else 8  # sorting needs many bytes for each pair
        parts = self.split_rows(a.shape[1], a.shape[0] * b.shape[1] * pair_cost)
        results = [select_top_k(self.xp, self.compute_block(query, a[:, x], b), k) for x in parts]
        values, indices = (self.xp.concat([x[i] for x in results], 1) for i in (0, 1))
        return values, indices

    def split_rows(self, row_count: int, column_count: int) -> list[slice]:
        """Return the rows of each block of a matrix. There is always at least one block."""
        step = choose_size(self.max_block_pairs, small=300) // (column_count + 1) + 1
        return [slice(start, start + step) for start in range(0, max(row_count, 1), step)]

    def _find_nonzero(self, matrix: Any) -> tuple[Any, Any]:
        """NumPy is several times as fast on one axis as on two."""
        (indices,) = self.xp.where(matrix.reshape(-1))
        rows = indices // matrix.shape[1]
        return rows, indices - rows * matrix.shape[1]


def select_top_k(xp: Any, block: Any, k: int) -> tuple[Any, Any]:
    """Return the k highest values in each row of a (B, N, M) block, and their columns.

    NaN is skipped, and equal values give the lower column. The padding is -inf and -1.
    """
    padding = xp.full((*block.shape[:2], k), -math.inf, dtype=block.dtype, device=block.device)
    values = xp.concat([xp.where(block == block, block, -math.inf), padding], -1)
    # torch's `topk` does not define the order of equal values.
    order = values.argmax(-1)[..., None] if k == 1 else xp.argsort(0 - values, stable=True)[..., :k]
    values = np.take_along_axis(values, order, -1) if xp is np else values.gather(-1, order)
    return values, xp.where(values > -math.inf, order, -1)
