"""The custom operators, which `torch.compile` and `torch.export` keep as single nodes.

Importing this module registers them. Saved programs hold their schemas, so a schema may only gain
arguments with defaults.
"""

import torch
from torch import Tensor

from ioukit._backends.protocol import ONNX_SUPPORT, OPERATORS


@torch.library.custom_op("ioukit::nms", mutates_args=())
def _run_nms(
    boxes: Tensor,
    scores: Tensor,
    groups: Tensor | None,
    threshold: float,
    measure: str,
    parameters: list[float],
    fmt: str,
    min_score: float,
    max_keep: int,
) -> Tensor:
    kept: Tensor = OPERATORS["nms"](
        boxes, scores, groups, threshold, measure, parameters, fmt, min_score, max_keep
    )
    return kept


@_run_nms.register_fake
def _make_fake_nms_result(boxes: Tensor, *arguments: object) -> Tensor:
    _check_not_exporting()
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


@torch.library.custom_op("ioukit::padded_nms", mutates_args=())
def _run_padded_nms(
    boxes: Tensor,
    scores: Tensor,
    threshold: float,
    measure: str,
    parameters: list[float],
    fmt: str,
    min_score: float,
    max_keep: int,
    multi_label: bool,
    class_agnostic: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    options = min_score, max_keep, multi_label, class_agnostic
    outputs: tuple[Tensor, Tensor, Tensor, Tensor] = OPERATORS["padded_nms"](
        boxes, scores, threshold, measure, parameters, fmt, *options
    )
    return outputs


@_run_padded_nms.register_fake
def _make_fake_padded_nms_result(
    boxes: Tensor,
    scores: Tensor,
    threshold: float,
    measure: str,
    parameters: list[float],
    fmt: str,
    min_score: float,
    max_keep: int,
    *flags: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    _check_not_exporting()
    indices = boxes.new_empty((boxes.shape[0], max_keep), dtype=torch.int64)
    counts = indices.new_empty(boxes.shape[0])
    return indices, torch.empty_like(indices), scores.new_empty(indices.shape), counts


def _check_not_exporting() -> None:
    """`torch.onnx.export` reaches these operators only in a graph that was traced without it."""
    if torch.onnx.is_in_onnx_export():
        raise NotImplementedError(
            "an ExportedProgram holds NMS as a custom operator, which has no ONNX form: pass the "
            f"nn.Module itself to torch.onnx.export. {ONNX_SUPPORT}"
        )
