"""The Triton kernel of `padded_nms`: one block for each image, so blocks share nothing."""

from typing import Any

import torch
from torch import Tensor

from ioukit._backends.protocol import BatchOptions, Query
from ioukit._backends.torch.triton.source import KernelBuilder, launch_kernel
from ioukit._graph.program import Program, cache_per_program

_WARP_COUNT = 8
_POINTERS = "shapes keys order first_labels indices labels scores counts"
_INTEGERS = (
    "image_stride shape_stride field_stride label_image_stride label_stride "
    "candidate_count label_count max_keep is_agnostic"
)


def suppress_sorted(
    query: Query,
    shapes: Tensor,
    keys: Tensor,
    order: Tensor,
    first_labels: Tensor,
    options: BatchOptions,
    outputs: tuple[Tensor, ...],
) -> None:
    """Write the kept candidates into `outputs`, which are contiguous and already padded.

    `keys` holds each image's negated scores in ascending order, and then NaN. `order` holds their
    candidate indices, as `select_candidates` defines them.
    """
    launch_kernel(
        _build_kernel(query.program, shapes.dtype),
        len(shapes),
        _WARP_COUNT,
        shapes,
        keys.contiguous(),
        order.contiguous(),
        first_labels,
        *outputs,
        *shapes.stride(),
        *first_labels.stride(),
        keys.shape[1],
        keys.shape[1] // shapes.shape[1],
        options.max_keep,
        int(options.class_agnostic),
        query.threshold,
        *query.parameters,
    )


@cache_per_program
def _build_kernel(program: Program, dtype: torch.dtype) -> Any:
    """Test each tile of candidates against the kept shapes and then itself, and append the rest."""
    builder = KernelBuilder(dtype)
    tile_size = 64 if len(program.steps) < 300 else 32  # long programs need more registers
    builder.add_arguments(_POINTERS, _INTEGERS)
    threshold = builder.add_float("threshold")
    parameters = [builder.add_float(f"parameter{i}") for i in range(program.parameter_count)]

    def emit_loads(index: str, mask: str) -> list[str]:
        base = f"image_shapes + {index} * shape_stride"
        return [
            builder.emit_value(f"tl.load({base} + {i} * field_stride, {mask}, 0)")
            for i in range(program.field_counts[0])
        ]

    def emit_suppression(rows: list[str], row_label: str, columns: list[str]) -> str:
        inputs = [[builder.emit_value(f"{x}[:, None]") for x in rows], columns]
        ((value,),) = builder.emit_program(program, inputs, parameters)
        competes = f"({row_label}[:, None] == column_label) | (is_agnostic != 0)"
        return builder.emit_value(f"({value} > {threshold}) & ({competes})")

    builder.emit_line(
        "image = tl.program_id(0).to(tl.int64)",
        "image_shapes = shapes + image * image_stride",
        "output_start = image * max_keep",
        f"lane = tl.arange(0, {tile_size})",
        "start = tl.full([], 0, tl.int64)",
        "count = tl.full([], 0, tl.int64)",
        "while (start < candidate_count) & (count < max_keep):",
    )
    builder.indent += 1
    builder.emit_line(
        "position = image * candidate_count + start + lane",
        "key = tl.load(keys + position, start + lane < candidate_count, float('nan'))",
        "is_candidate = key == key",
        "candidate = tl.load(order + position, is_candidate, 0)",
        "index = candidate // label_count",
        "label_address = first_labels + image * label_image_stride + index * label_stride",
        "label = tl.load(label_address, is_candidate, 0) + candidate % label_count",
    )
    fields = emit_loads("index", "is_candidate")
    is_finite = " & ".join(f"(tl.abs({x}) < float('inf'))" for x in fields)
    # Triton 3.6 fails to compile if these are expanded both inside the inner loop and after it.
    columns = [builder.emit_value(f"{x}[None, :]") for x in fields]
    builder.emit_line(
        "column_label = label[None, :]",
        f"is_alive = is_candidate & {is_finite}",
        "kept_start = tl.full([], 0, tl.int64)",
        "while kept_start < count:",
    )
    builder.indent += 1
    builder.emit_line(
        "is_stored = kept_start + lane < count",
        "kept_index = tl.load(indices + output_start + kept_start + lane, is_stored, 0)",
        "kept_label = tl.load(labels + output_start + kept_start + lane, is_stored, 0)",
    )
    matrix = emit_suppression(emit_loads("kept_index", "is_stored"), "kept_label", columns)
    builder.emit_line(
        f"is_alive &= tl.max(({matrix} & is_stored[:, None]).to(tl.int32), 0) == 0",
        f"kept_start += {tile_size}",
    )
    builder.indent -= 1
    matrix = emit_suppression(fields, "label", columns)
    # Cluster-NMS's iteration, whose fixed point is the greedy result.
    builder.emit_line(
        f"suppresses = {matrix} & (lane[:, None] < lane[None, :])",
        "is_kept = is_alive",
        "change_count = tl.sum(is_alive.to(tl.int32))",
        "while change_count > 0:",
        "    updated = is_alive & (tl.max((suppresses & is_kept[:, None]).to(tl.int32), 0) == 0)",
        "    change_count = tl.sum((updated != is_kept).to(tl.int32))",
        "    is_kept = updated",
        "slot = count + tl.cumsum(is_kept.to(tl.int32), 0) - 1",
        "is_output = is_kept & (slot < max_keep)",
        "tl.store(indices + output_start + slot, index, is_output)",
        "tl.store(labels + output_start + slot, label, is_output)",
        "tl.store(scores + output_start + slot, 0 - key, is_output)",
        "count += tl.sum(is_output.to(tl.int32))",
        f"is_full_tile = tl.sum(is_candidate.to(tl.int32)) == {tile_size}",
        f"start = tl.where(is_full_tile, start + {tile_size}, candidate_count)",
        "tl.debug_barrier()  # the next tile loads what other threads have just stored",
    )
    builder.indent -= 1
    builder.emit_line("tl.store(counts + image, count)")
    return builder.load_kernel()
