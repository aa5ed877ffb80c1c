"""The custom operators, which `torch.compile` and `torch.export` keep as single nodes.

Importing this module registers them. Saved programs hold their schemas, so a schema may only gain
arguments with defaults.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ioukit._backends.protocol import ONNX_SUPPORT, OPERATORS

_OPTIONS = (
    "float threshold, str measure, float[] parameters, str fmt, float min_score, SymInt max_keep"
)


def _make_fake_nms_result(boxes: Tensor, *arguments: Any) -> Tensor:
    _check_not_exporting()
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def _make_fake_padded_nms_result(
    boxes: Tensor, scores: Tensor, *options: Any
) -> tuple[Tensor, ...]:
    _check_not_exporting()
    *_, max_keep, _multi_label, _class_agnostic = options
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


def _define_operator(name: str, schema: str, make_fake_result: Callable[..., Any]) -> None:
    qualified_name, function = f"ioukit::{name}", OPERATORS[name]
    operator = torch.library.custom_op(qualified_name, function, mutates_args=(), schema=schema)
    operator.register_fake(make_fake_result)


_define_operator(
    "nms",
    f"(Tensor boxes, Tensor scores, Tensor? groups, {_OPTIONS}) -> Tensor",
    _make_fake_nms_result,
)
_define_operator(
    "padded_nms",
    f"(Tensor boxes, Tensor scores, {_OPTIONS}, bool multi_label, bool class_agnostic) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    _make_fake_padded_nms_result,
)
