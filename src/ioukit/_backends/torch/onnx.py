"""NMS in operations that `torch.onnx.export` can translate.

These functions run only while it traces. They rely on ONNX's `TopK` and `ArgMax`, which give equal
values to the lower index. A candidate's key is its score, or -inf once it is dropped.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ioukit._backends.protocol import BatchOptions, Query
from ioukit._backends.torch import interpreter
from ioukit._backends.torch.internals import assume, while_loop
from ioukit._backends.torch.search import select_candidates
from ioukit._graph.operations import Op
from ioukit._graph.passes import expand_selected


def suppress_boxes(
    boxes: Tensor,
    scores: Tensor,
    groups: Tensor | None,
    threshold: float,
    min_score: float,
    max_keep: int,
) -> Tensor:
    """The indices that IoU NMS keeps of float32 xyxy boxes, by `NonMaxSuppression`."""
    # One more candidate, which is dropped, spares the runtime from reductions over no elements.
    boxes = torch.cat([boxes, boxes.new_full((1, 4), math.nan)])
    keys = _make_keys(_append_element(scores, 0), _is_finite(boxes), min_score)
    class_keys = keys[None]
    if groups is not None:
        groups = _append_element(groups, 0)
        if groups.is_floating_point():  # NaN equals no label, and an empty box overlaps no box
            boxes = torch.where(groups.isnan()[:, None], 0.0, boxes)
            groups = torch.where(groups.isnan(), 0.0, groups)
        # One class for each label: adding offsets to the coordinates would round them.
        class_keys = torch.where(torch.unique(groups)[:, None] == groups, keys, -math.inf)
    is_selected = _select_boxes(boxes[None], class_keys[None], threshold, max_keep)[0].any(0)
    order = keys.topk(keys.shape[0]).indices
    is_kept = is_selected[order]
    return order[is_kept & (is_kept.long().cumsum(0) <= max_keep)]


def suppress_batch(
    query: Query, shapes: Tensor, scores: Tensor, options: BatchOptions, use_nms_operator: bool
) -> tuple[Tensor, ...]:
    """`Searcher.suppress_batch` as a `Loop`, or as `NonMaxSuppression`."""
    # Filter first, so that the graph reads all the scores only once.
    rows = _find_candidate_rows(scores, options)
    offsets = torch.arange(scores.shape[0], device=scores.device)[:, None] * scores.shape[1]
    shapes, scores = (x.reshape(-1, *x.shape[2:])[offsets + rows] for x in (shapes, scores))
    indices, *outputs = _suppress_rows(query, shapes, scores, options, use_nms_operator)
    indices = torch.where(indices < 0, rows.shape[1], indices)
    return _append_element(rows, -1).gather(1, indices), *outputs


def _find_candidate_rows(scores: Tensor, options: BatchOptions) -> Tensor:
    """Return the rows with a score of at least `min_score`, in order, and others as padding."""
    min_score = _make_constant(options.min_score, scores)
    if options.multi_label:  # a NaN must not hide the other classes of its row
        is_candidate = (scores >= min_score).any(2)
    else:
        is_candidate = scores.amax(2) >= min_score
    count: Any = is_candidate.long().sum(1).max()
    if not torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        count = count.item()
        assume(count >= 2)  # only for tracing, which would specialize lengths of 0 and 1
    return is_candidate.float().topk(count).indices


def _suppress_rows(
    query: Query, shapes: Tensor, scores: Tensor, options: BatchOptions, use_nms_operator: bool
) -> tuple[Tensor, ...]:
    label_count = scores.shape[2] if options.multi_label else 1
    values, first_labels = select_candidates(scores, options.multi_label)
    is_valid = _is_finite(shapes.flatten(2) if query.program.list_inputs else shapes)
    if options.multi_label:
        is_valid = is_valid[..., None].expand_as(scores).flatten(1)
        labels = torch.arange(label_count, device=scores.device).expand_as(scores).flatten(1)
    else:  # ONNX does not define whether a maximum propagates NaN
        is_valid, labels = is_valid & ~scores.abs().sum(2).isnan(), first_labels
    keys = _make_keys(values, is_valid, options.min_score)
    if not use_nms_operator:
        is_kept = _suppress_in_loop(query, shapes, keys, labels, label_count, options)
    elif options.class_agnostic:
        boxes = shapes[:, torch.arange(keys.shape[1], device=keys.device) // label_count]
        is_kept = _select_boxes(boxes, keys[:, None], query.threshold, options.max_keep)[:, 0]
    elif options.multi_label:
        class_keys = keys.reshape(scores.shape).transpose(1, 2)
        is_kept = _select_boxes(shapes, class_keys, query.threshold, options.max_keep)
        is_kept = is_kept.transpose(1, 2).flatten(1)
    else:
        class_keys = keys.new_full((keys.shape[0], scores.shape[2], keys.shape[1]), -math.inf)
        class_keys = class_keys.scatter(1, labels[:, None], keys[:, None])
        is_kept = _select_boxes(shapes, class_keys, query.threshold, options.max_keep)
        is_kept = is_kept.gather(1, labels[:, None])[:, 0]
    keys = _append_element(torch.where(is_kept, keys, -math.inf), -math.inf, options.max_keep)
    keys, candidates = keys.topk(options.max_keep)
    is_kept = keys > -math.inf
    candidates = torch.where(is_kept, candidates, values.shape[1])
    return (
        torch.where(is_kept, candidates // label_count, -1),
        _append_element(labels, -1).gather(1, candidates),
        _append_element(values, 0).gather(1, candidates),
        is_kept.long().sum(1),
    )


def _is_finite(shapes: Tensor) -> Tensor:
    return (shapes.abs() < math.inf).all(-1)


def _append_element(x: Tensor, value: float, count: int = 1) -> Tensor:
    return torch.cat([x, x.new_full((*x.shape[:-1], count), value)], -1)


def _make_keys(scores: Tensor, is_valid: Tensor, min_score: float) -> Tensor:
    """ONNX's own threshold would drop a score equal to `min_score`, so this filters first."""
    keys = torch.maximum(scores, _make_constant(torch.finfo(scores.dtype).min, scores))
    return torch.where(is_valid & (scores >= _make_constant(min_score, scores)), keys, -math.inf)


def _make_constant(value: float, like: Tensor) -> Tensor:
    """The exporter would round a Python number to float32, even beside a float64 tensor."""
    return torch.tensor([value], dtype=like.dtype, device=like.device)


def _select_boxes(boxes: Tensor, keys: Tensor, threshold: float, max_keep: int) -> Tensor:
    """The mask of the (B, C, N) `keys` that `NonMaxSuppression` selects, for (B, N, 4) boxes."""
    # The operator would swap an inverted box's corners. For us it is empty.
    is_empty = ~(boxes[..., 2:] > boxes[..., :2]).all(-1, keepdim=True)
    inputs = (
        torch.where(is_empty, 0.0, boxes),
        keys,
        keys.new_full((1,), max_keep, dtype=torch.int64),
        keys.new_full((1,), min(threshold, 1.0)),
        keys.new_full((1,), -math.inf),
    )
    if torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        mask: Tensor = _TracedSelection.apply(torch.zeros_like(keys), *inputs)
        return mask > 0
    # The result's length needs a symbol of its own. No operation reads this value.
    length: Any = inputs[2].sum().add(is_empty.sum()).item()
    assume(length >= 0)
    selected = torch.onnx.ops.symbolic(
        "NonMaxSuppression", inputs, dtype=torch.int64, shape=(length, 3)
    )
    updates = (selected[:, 0] >= 0).to(keys.dtype)
    mask = torch.onnx.ops.symbolic(
        "ScatterND", (torch.zeros_like(keys), selected, updates), dtype=keys.dtype, shape=keys.shape
    )
    return mask > 0


class _TracedSelection(torch.autograd.Function):
    """The same operators for the TorchScript exporter, which `dynamo=False` selects."""

    @staticmethod
    def forward(ctx: Any, zeros: Tensor, boxes: Tensor, keys: Tensor, *limits: Tensor) -> Tensor:
        """A placeholder with the result's shape, which only the rest of the trace reads."""
        return (keys > -math.inf).to(zeros.dtype)

    @staticmethod
    def symbolic(graph: Any, zeros: Any, *inputs: Any) -> Any:
        selected = graph.op("NonMaxSuppression", *inputs)
        length = graph.op(
            "Gather", graph.op("Shape", selected), graph.op("Constant", value_t=torch.tensor([0]))
        )
        updates = graph.op("ConstantOfShape", length, value_t=torch.ones(1, dtype=torch.float32))
        return graph.op("ScatterND", zeros, selected, updates)


def _suppress_in_loop(
    query: Query,
    shapes: Tensor,
    keys: Tensor,
    labels: Tensor,
    label_count: int,
    options: BatchOptions,
) -> Tensor:
    """The mask of kept `keys`, by a `Loop` whose every iteration keeps one shape of each image."""
    if torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        raise NotImplementedError(
            "this padded_nms call exports as an ONNX Loop, which needs torch.onnx.export(..., "
            "dynamo=True). With dynamo=False, only IoU on float32 axis-aligned 2-D boxes exports"
        )
    # The loop reads only as many candidates as the fullest image has. torch.export specializes
    # lengths of 0 and 1, so there are at least 2.
    count: Any = (keys > -math.inf).long().sum(1).max().clamp(min=2).item()
    assume(count >= 2)
    padded_keys = _append_element(keys, -math.inf, 2)
    selected_keys, candidates = padded_keys.topk(count)
    fields = shapes.flatten(2)
    fields = torch.cat([fields, fields.new_zeros(fields.shape[0], 2, fields.shape[2])], 1)
    element_shape, field_count = tuple(map(int, shapes.shape[2:])), int(fields.shape[2])
    # ONNX Runtime has no float64 `Atan`, so use the kernels' polynomial.
    program = expand_selected(query.program, [Op.ATAN2_NONNEGATIVE], torch.finfo(shapes.dtype).eps)

    def gather_rows(fields: Tensor, indices: Tensor) -> Tensor:
        return fields.gather(1, indices[..., None].expand(-1, -1, field_count))

    def has_candidates(step: Tensor, keys: Tensor, *_: Tensor) -> Tensor:
        return (step < options.max_keep) & (keys.max() > -math.inf)

    def keep_best(step: Tensor, keys: Tensor, is_kept: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        fields, labels, columns, threshold = rest
        best = keys.argmax(1, keepdim=True)
        is_best = (columns == best) & (keys > -math.inf)
        operands = [x.unflatten(2, element_shape) for x in (gather_rows(fields, best), fields)]
        is_dropped = interpreter.run(program, operands, query.parameters)[0] > threshold
        if not options.class_agnostic:
            is_dropped = is_dropped & (labels == labels.gather(1, best))
        return step + 1, torch.where(is_dropped | is_best, -math.inf, keys), is_kept | is_best

    state = candidates.new_zeros(()), selected_keys, torch.zeros_like(candidates, dtype=torch.bool)
    constants = (
        gather_rows(fields, candidates // label_count),
        _append_element(labels, -1, 2).gather(1, candidates),
        torch.arange(count, device=keys.device),
        _make_constant(query.threshold, shapes),
    )
    is_kept = while_loop(has_candidates, keep_best, state, constants)[2]
    return torch.zeros_like(padded_keys).scatter(1, candidates, is_kept.to(keys.dtype))[:, :-2] > 0
