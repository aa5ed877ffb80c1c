"""Greedy NMS for few shapes, in one loop nest with no spatial index."""

import math
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from ioukit._backends.cpu.abi import COLUMNS, MAX_NMS_COUNT, KernelSpec
from ioukit._backends.cpu.codegen.builder import INT32, INT64, Index, Value
from ioukit._backends.cpu.codegen.context import KernelContext
from ioukit._backends.cpu.codegen.matrix import PairPath, make_pair_paths
from ioukit._backends.cpu.codegen.vectors import VectorBuilder
from ioukit._graph.program import Program


class _Candidates(NamedTuple):
    """Arrays in order of descending score, padded to a whole vector."""

    length: Value
    indices: Value
    records: Value
    groups: Value


def emit_nms_loop(v: VectorBuilder, program: Program, spec: KernelSpec) -> None:
    """The operands are shapes, scores, int64 groups, and the outputs: kept indices and their count.

    After the program's parameters come the threshold, `min_score` and `max_keep`.
    """
    context = KernelContext(v, program, [program.field_counts[0], 1, 1, 1, 1])
    threshold, min_score, max_keep = (
        context.load_parameter(program.parameter_count + i) for i in range(3)
    )
    threshold, min_score = (v.fptrunc(x, v.scalar_type) for x in (threshold, min_score))
    candidates = _sort_candidates(context, *_filter_candidates(context, min_score))
    shapes, is_done = context.operands[0], v.make_variable(ir.IntType(1)(0))
    for path in make_pair_paths(context, [MAX_NMS_COUNT] * 2):
        with v.if_then(v.not_(v.load(is_done))):
            v.store(ir.IntType(1)(1), is_done)
            with v.for_range(candidates.length, step=v.lanes) as i:
                address = v.offset(candidates.records, i, shapes.record_bytes)
                fields = v.load_records(address, shapes.field_count)
                for side in range(2):
                    path.fill_tile(side, i, fields, is_done)
            with v.if_then(v.load(is_done)):
                _suppress_candidates(
                    context, path, candidates, threshold, v.fptosi(max_keep, INT64)
                )


def _filter_candidates(context: KernelContext, min_score: Value) -> tuple[Value, Value, Value]:
    """Return the count, indices and scores of the finite shapes that reach `min_score`."""
    v, (shapes, scores, *_) = context.v, context.operands
    indices = v.buffers.allocate(INT64, MAX_NMS_COUNT)
    keys = v.buffers.allocate(v.scalar_type, MAX_NMS_COUNT + v.lanes)
    count = v.make_variable(0)
    largest = shapes.record_type([float(np.finfo(f"f{v.itemsize}").max)] * shapes.field_count)
    with v.for_range(context.lengths[COLUMNS]) as i:
        record = v.call_intrinsic("fabs", shapes.load_record(shapes.get_address([0, 0, i])))
        finite_bits = v.bitcast(v.fcmp_ordered("<=", record, largest), ir.IntType(len(record.type)))
        score, slot = v.load_at(scores.get_address([0, 0, i]), v.scalar_type), v.load(count)
        v.store_slot(indices, slot, i)
        v.store(score, v.gep(keys, [slot]))
        is_valid = v.and_(
            v.icmp_signed("==", finite_bits, finite_bits.type(-1)),
            v.fcmp_ordered(">=", score, min_score),
        )
        v.store(v.add(slot, v.zext(is_valid, INT64)), count)
    v.store_at(v.gep(keys, [v.load(count)]), v.make_constant(math.nan))
    return v.load(count), indices, keys


def _sort_candidates(
    context: KernelContext, count: Index, indices: Value, keys: Value
) -> _Candidates:
    """Sort by counting the better scores. It is quadratic, but vectorized and free of branches."""
    v, (shapes, _, groups, *_) = context.v, context.operands
    result = _Candidates(
        count,
        v.buffers.allocate(INT64, MAX_NMS_COUNT),
        shapes.allocate_records(MAX_NMS_COUNT + v.lanes),
        v.buffers.allocate(INT64, MAX_NMS_COUNT),
    )
    rank_type = ir.VectorType(ir.IntType(8 * v.itemsize), v.lanes)
    with v.for_blocks(count, v.lanes) as (start, lane_count):
        block = v.load_at(v.gep(keys, [start]), v.get_vector_type())
        ranks = v.make_variable(rank_type(None))

        def count_better(first: Index, stop: Index, operator: str) -> None:
            with v.for_range(stop, first, v.lanes) as j:
                # Separate sums keep the dependency chains short.
                terms = [
                    v.sext(v.fcmp_ordered(operator, v.splat(v.load(key)), block), rank_type)
                    for key in (v.gep(keys, [v.add(j, INT64(k))]) for k in range(v.lanes))
                ]
                while len(terms) > 1:
                    terms = list(map(v.add, terms[::2], terms[1::2]))
                v.store(v.sub(v.load(ranks), terms[0]), ranks)

        # Equal scores rank by index: earlier blocks win ties, and so do earlier lanes.
        count_better(0, start, ">=")
        count_better(start, count, ">")
        with v.for_range(lane_count) as lane:
            key = v.splat(v.extract_element(block, lane))
            ties = v.and_(v.fcmp_ordered("==", block, key), v.mask_first_lanes(lane))
            tie_count = v.ctpop(v.zext(v.pack_bits(ties), INT64))
            rank = v.add(v.zext(v.extract_element(v.load(ranks), lane), INT64), tie_count)
            index = v.load_slot(indices, v.add(start, lane))
            record = shapes.load_record(shapes.get_address([0, 0, index]))
            v.store_slot(result.indices, rank, index)
            v.store_at(v.offset(result.records, rank, shapes.record_bytes), record)
            v.store_slot(result.groups, rank, v.load_at(groups.get_address([0, 0, index]), INT64))
    first_record = v.load_at(result.records, shapes.record_type)
    with v.for_range(v.add(count, INT64(v.lanes)), count) as i:
        v.store_at(v.offset(result.records, i, shapes.record_bytes), first_record)
    return result


def _suppress_candidates(
    context: KernelContext,
    path: PairPath,
    candidates: _Candidates,
    threshold: Value,
    max_keep: Index,
) -> None:
    v, (*_, kept, kept_count) = context.v, context.operands
    # Bit k of `alive[i]` is set while candidate i + k is undecided, for each vector start i.
    alive, count = v.buffers.allocate(INT32, MAX_NMS_COUNT), v.make_variable(0)
    with v.for_blocks(candidates.length, v.lanes) as (start, lane_count):
        bits = v.zext(v.pack_bits(v.mask_first_lanes(lane_count)), INT32)
        v.store(bits, v.gep(alive, [start]))
    cursor, group_type = v.make_variable(0), ir.VectorType(INT64, v.lanes)
    with v.while_below(
        cursor, v.select(v.compare(max_keep, ">", 0), candidates.length, INT64(0))
    ) as start:
        bits = v.load(v.gep(alive, [start]))
        with v.if_else(v.icmp_signed("==", bits, INT32(0))) as (if_empty, otherwise):
            with if_empty:
                v.store(v.add(start, INT64(v.lanes)), cursor)
            with otherwise:
                row = v.add(start, v.zext(v.cttz(bits, ir.IntType(1)(1)), INT64))
                v.store(v.and_(bits, v.sub(bits, INT32(1))), v.gep(alive, [start]))
                v.store_slot(kept.data, v.load(count), v.load_slot(candidates.indices, row))
                v.store(v.add(v.load(count), INT64(1)), count)
                row_terms = path.tiles[0].read_broadcast(row)
                group = v.splat(v.load_slot(candidates.groups, row))
                with v.for_range(candidates.length, start, v.lanes) as column:
                    values = path.emit_values(row_terms, column)
                    exceeds = v.fcmp_ordered(">", values, v.splat(threshold))
                    with v.if_then(v.any_lane(exceeds), likely=False):
                        groups = v.load_slot(candidates.groups, column, group_type)
                        suppressed = v.and_(exceeds, v.icmp_signed("==", groups, group))
                        survivors = v.not_(v.zext(v.pack_bits(suppressed), INT32))
                        address = v.gep(alive, [column])
                        v.store(v.and_(v.load(address), survivors), address)
                is_full = v.compare(v.load(count), "==", max_keep)
                v.store(v.select(is_full, candidates.length, start), cursor)
    v.store_at(kept_count.data, v.load(count))
