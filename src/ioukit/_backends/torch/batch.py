"""The candidates of a whole batch, for the Triton kernel and the ONNX graph of `padded_nms`."""

import torch
from torch import Tensor


def select_candidates(scores: Tensor, multi_label: bool) -> tuple[Tensor, Tensor]:
    """Return (B, N * L) scores and (B, N) first labels, where L is C with `multi_label`, or 1.

    Candidate k is box k // L, and its label is that box's first label plus k % L.
    """
    if multi_label:
        first_labels = scores.new_zeros((), dtype=torch.int64)
        return scores.flatten(1), first_labels.expand(scores.shape[0], scores.shape[1])
    maxima, labels = scores.max(2)
    return maxima, labels
