"""SIMD intrinsics on R-tree nodes, a float32 array of shape (nodes, columns, lanes)."""

import math
from collections.abc import Callable
from typing import Any

from numba import types
from numba.extending import intrinsic

from ioukit._backends.cpu.codegen.builder import INT64
from ioukit._backends.cpu.codegen.vectors import VectorBuilder

NODE_CAPACITY = 16


def _locate_node(context: Any, v: VectorBuilder, array_type: Any, nodes: Any, node: Any) -> Any:
    """Return a node's address, and its number of values."""
    array = context.make_array(array_type)(context, v, nodes)
    value_count = v.mul(v.extract_value(array.shape, 1), INT64(NODE_CAPACITY))
    return v.gep(array.data, [v.mul(node, value_count)]), value_count


def _type_find_overlapping_lanes(
    typing_context: Any, nodes: Any, node: Any, query_nodes: Any, slot: Any
) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        v, capacity = VectorBuilder(builder.block, 4, NODE_CAPACITY), INT64(NODE_CAPACITY)
        bounds, value_count = _locate_node(context, v, nodes, args[0], args[1])
        query, _ = _locate_node(context, v, query_nodes, args[2], v.udiv(args[3], capacity))
        query = v.gep(query, [v.urem(args[3], capacity)])
        # A start plus the other range's negated end is the gap between them, with an exact sign.
        max_gap = v.make_variable(v.make_constant(-math.inf))
        with v.for_range(value_count, step=2 * NODE_CAPACITY) as start:
            offsets = start, v.add(start, capacity)
            for node_offset, query_offset in offsets, offsets[::-1]:
                lanes = v.load_at(v.gep(bounds, [node_offset]), v.get_vector_type())
                gap = v.fadd(lanes, v.splat(v.load(v.gep(query, [query_offset]))))
                previous = v.load(max_gap)
                v.store(v.select(v.fcmp_ordered(">", gap, previous), gap, previous), max_gap)
        overlaps = v.fcmp_ordered("<=", v.load(max_gap), v.make_constant(0))
        bits = v.zext(v.pack_bits(overlaps), INT64)
        builder.position_at_end(v.block)
        return bits

    return types.int64(nodes, types.int64, query_nodes, types.int64), emit


def _type_reduce_min_lanes(typing_context: Any, nodes: Any, node: Any, column: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        v = VectorBuilder(builder.block, 4, NODE_CAPACITY)
        start, _ = _locate_node(context, v, nodes, args[0], args[1])
        lanes = v.load_at(v.gep(start, [v.mul(args[2], INT64(NODE_CAPACITY))]), v.get_vector_type())
        while lanes.type.count > 1:
            low, high = v.split_halves(lanes)
            lanes = v.select(v.fcmp_ordered("<", low, high), low, high)
        result = v.extract_element(lanes, INT64(0))
        builder.position_at_end(v.block)
        return result

    return types.float32(nodes, types.int64, types.int64), emit


find_overlapping_lanes: Callable[..., int] = intrinsic(_type_find_overlapping_lanes)
"""(nodes, node, query_nodes, slot): a bit for each lane whose ranges all overlap the slot's."""
reduce_min_lanes: Callable[..., float] = intrinsic(_type_reduce_min_lanes)
"""(nodes, node, column): the minimum over the lanes."""
