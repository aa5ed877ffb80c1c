"""The operations of the graph.

`derivatives.py` has their gradient rules, `passes.py` expands the composite ones, and each back end
has its own lowering table.
"""

from enum import StrEnum, auto


class Op(StrEnum):
    # Leaves
    INPUT = auto()
    PARAMETER = auto()
    CONSTANT = auto()
    # Primitives, which every back end lowers
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    NEG = auto()
    ABS = auto()
    SQRT = auto()
    ROUND = auto()
    WHERE = auto()
    ZERO_IF = auto()
    UPCAST = auto()
    DOWNCAST = auto()
    LESS = auto()
    LESS_EQUAL = auto()
    EQUAL = auto()
    AND = auto()
    OR = auto()
    NOT = auto()
    # Composites, which kernels expand into primitives
    MINIMUM = auto()
    MAXIMUM = auto()
    NEVER_BELOW = auto()
    STOP_GRADIENT = auto()
    EXPECT_POSITIVE = auto()
    CUSTOM_GRADIENT = auto()
    PROPAGATE_NAN = auto()
    EXP = auto()
    EXPM1 = auto()
    LOG = auto()
    LOG1P = auto()
    SMALL_COS = auto()
    SMALL_SIN = auto()
    ATAN2_NONNEGATIVE = auto()
    # Primitives that appear only in expansions
    MANTISSA = auto()
    EXPONENT = auto()
    POWER_OF_TWO = auto()
    # Operations on lists, which kernels turn into loops
    PACK = auto()
    ITEM = auto()
    MATERIALIZE = auto()
    BROADCAST_LIKE = auto()
    BROADCAST_INNER = auto()
    ROLL_LEFT = auto()
    ROLL_RIGHT = auto()
    REDUCE_SUM = auto()
    REDUCE_MIN = auto()
    REDUCE_MAX = auto()
    INNER_SUM = auto()
    INNER_MIN = auto()
    INNER_MAX = auto()


CONDITIONS = frozenset({Op.LESS, Op.LESS_EQUAL, Op.EQUAL, Op.AND, Op.OR, Op.NOT})
"""The operations with a Boolean result."""
REDUCTIONS = {Op.REDUCE_SUM: Op.ADD, Op.REDUCE_MIN: Op.MINIMUM, Op.REDUCE_MAX: Op.MAXIMUM}
"""Each reduction over a list's outer axis, and its binary operation."""
INNER_REDUCTIONS = {Op.INNER_SUM: Op.ADD, Op.INNER_MIN: Op.MINIMUM, Op.INNER_MAX: Op.MAXIMUM}
"""Each reduction over the inner axis, and its binary operation."""
