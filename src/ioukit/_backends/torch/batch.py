"""Greedy NMS on a batch of class scores, for tensors."""

import math

import torch
from torch import Tensor

from ioukit._backends import numpy as numpy_backend
from ioukit._backends.protocol import BatchOptions, Query
from ioukit._backends.torch import cpu_autograd, device_autograd, search
from ioukit._backends.torch.internals import view_as_numpy


def suppress_batch(
    query: Query, shapes: Tensor, scores: Tensor, options: BatchOptions
) -> tuple[Tensor, ...]:
    """Implement `Backend.suppress_batch`."""
    if cpu_autograd.can_run([shapes, scores]):
        arrays = view_as_numpy(shapes), view_as_numpy(scores)
        return tuple(map(torch.from_numpy, numpy_backend.suppress_batch(query, *arrays, options)))
    shapes, scores, shape = shapes.detach(), scores.detach(), (len(shapes), options.max_keep)
    indices, labels = (scores.new_full(shape, -1, dtype=torch.int64) for _ in range(2))
    outputs = indices, labels, scores.new_zeros(shape), indices.new_zeros(len(shapes))
    if not (scores.numel() and options.max_keep):
        return outputs
    candidates = select_candidates(scores, options.multi_label)
    has_kernel = device_autograd.can_run([shapes]) and device_autograd.has_triton(shapes.device)
    if has_kernel and not query.program.list_inputs:
        from ioukit._backends.torch.triton import batch

        # NaN sorts last, so the kernel stops at the first one, even if -inf is a valid score.
        keys = torch.where(candidates[0] >= options.min_score, 0 - candidates[0], math.nan)
        keys, order = keys.sort(dim=1, stable=True)
        batch.suppress_sorted(query, shapes, keys, order, candidates[1], options, outputs)
    else:
        _suppress_each_image(query, shapes, *candidates, options, outputs)
    return outputs


def select_candidates(scores: Tensor, multi_label: bool) -> tuple[Tensor, Tensor]:
    """Return (B, N * L) scores and (B, N) first labels, where L is C with `multi_label`, or 1.

    Candidate k is box k // L, and its label is that box's first label plus k % L.
    """
    if multi_label:
        first_labels = scores.new_zeros((), dtype=torch.int64)
        return scores.flatten(1), first_labels.expand(scores.shape[0], scores.shape[1])
    maxima, labels = scores.max(2)
    return maxima, labels


def _suppress_each_image(
    query: Query,
    shapes: Tensor,
    scores: Tensor,
    first_labels: Tensor,
    options: BatchOptions,
    outputs: tuple[Tensor, ...],
) -> None:
    """Unlike the Triton kernel, this synchronizes with the device."""
    label_count = scores.shape[1] // shapes.shape[1]
    indices, kept_labels, kept_scores, counts = outputs
    for i in range(len(shapes)):
        candidates = (scores[i] >= options.min_score).nonzero()[:, 0]
        rows, values = candidates // label_count, scores[i, candidates]
        labels, selected = first_labels[i, rows] + candidates % label_count, shapes[i, rows]
        order = search.sort_by_score(selected, values, -math.inf)
        groups = None if options.class_agnostic else labels
        kept = search.suppress_greedily(query, selected, order, groups, options.max_keep)
        counts[i] = count = len(kept)
        indices[i, :count], kept_labels[i, :count] = rows[kept], labels[kept]
        kept_scores[i, :count] = values[kept]
