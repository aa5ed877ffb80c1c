"""Lists whose length is known only at run time, such as a polygon's vertices.

A field of a list input stands for all items at once, and so does arithmetic on it: it runs along
the `outer` axis. `broadcast_inner` lays lists along a second, `inner` axis, which forms all pairs
of items. It is not differentiable: detach the value, and attach a `custom_gradient`.
"""

from ioukit._graph.operations import Op
from ioukit._graph.scalar import Scalar, apply, where


def materialize(x: Scalar) -> Scalar:
    """Make kernels store the list in memory, so that its items allow random access."""
    return x if x.op in (Op.MATERIALIZE, Op.INPUT) else apply(Op.MATERIALIZE, x)


def get_item(x: Scalar, index: int) -> Scalar:
    """Return one item of a packed list. It is not differentiable."""
    return apply(Op.ITEM, materialize(x), index) if x.outer else x


def roll_left(x: Scalar) -> Scalar:
    """Return each item's cyclic successor."""
    return apply(Op.ROLL_LEFT, materialize(x)) if x.outer else x


def roll_right(x: Scalar) -> Scalar:
    """Return each item's cyclic predecessor."""
    return apply(Op.ROLL_RIGHT, materialize(x)) if x.outer else x


def broadcast_inner(*lists: Scalar) -> Scalar:
    """Concatenate lists along the inner axis."""
    return apply(Op.BROADCAST_INNER, *map(materialize, lists))


def broadcast_like(x: Scalar, like: Scalar) -> Scalar:
    """Repeat x for each item of `like`, if that is a list."""
    return apply(Op.BROADCAST_LIKE, x, like) if like.outer and not x.outer else x


def _reduce(x: Scalar, outer_op: Op, inner_op: Op) -> Scalar:
    """Reduce over the inner axis if x has one, and otherwise over the outer axis."""
    if x.inner:
        return apply(inner_op, x)
    return apply(outer_op, x) if x.outer else x


def reduce_sum(x: Scalar) -> Scalar:
    return _reduce(x, Op.REDUCE_SUM, Op.INNER_SUM)


def reduce_min(x: Scalar) -> Scalar:
    return _reduce(x, Op.REDUCE_MIN, Op.INNER_MIN)


def reduce_max(x: Scalar) -> Scalar:
    return _reduce(x, Op.REDUCE_MAX, Op.INNER_MAX)


def reduce_all(condition: Scalar) -> Scalar:
    return reduce_sum(where(condition, 0, 1)) == 0 if condition.outer else condition
