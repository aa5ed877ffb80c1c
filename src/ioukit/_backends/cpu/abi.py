"""The data layouts that Python and generated code share. Every slot has 64 bits."""

from enum import IntEnum, StrEnum, auto
from typing import NamedTuple

BATCH, ROWS, COLUMNS, FIELDS = range(4)
"""The axes of a kernel's operands. It loops over the first three."""

# A frame is a kernel's argument: the three loop lengths, each operand, and the float64 parameters.
OPERAND_DATA, OPERAND_STRIDES, OPERAND_FIELD_COUNT, OPERAND_SLOTS = 0, 1, 5, 6
"""An operand's slots: its address, four strides in bytes (0 to broadcast), and its last length."""

SCRATCH_ITEM_BYTES = 64
"""The bytes for one item of a list. A program with lists has a last, scratch operand: the first
of its contiguous tables.
"""
MAX_NARROW_COLUMNS = 12
"""The most columns for which one matrix in each lane is faster than one column in each lane."""
MAX_UNROLLED_FIELDS = 16
"""Wider records, such as poses, are moved in loops: LLVM is slow to compile very long vectors."""
MAX_NMS_COUNT = 1024
"""The capacity of the NMS loop's buffers, in shapes."""


def get_operand_slot(index: int) -> int:
    """Return the first slot of an operand. The parameters start after the last operand."""
    return FIELDS + OPERAND_SLOTS * index


class Loop(StrEnum):
    ELEMENTWISE = auto()
    MATRIX = auto()
    NARROW_MATRIX = auto()
    INDEXED = auto()
    NMS = auto()


class KernelSpec(NamedTuple):
    """All that determines a kernel, apart from its program."""

    loop: Loop
    itemsize: int
    """Of the working dtype."""
    summed: tuple[bool, ...] = (False,)
    """For each output, whether it is a float64 array that the kernel adds to."""
    result_itemsize: int | None = None
    """Of a matrix, if that is below `itemsize`."""


class TaskSlot(IntEnum):
    """A task list, which its frames follow. Threads claim a task by incrementing `NEXT`."""

    KERNEL = 0
    NEXT = auto()
    COUNT = auto()
    FRAME_SLOTS = auto()
    FRAMES = auto()


class PlanSlot(IntEnum):
    """A call plan, which an `ArgumentSlot` block for each input and output follows."""

    KERNEL = 0
    INPUT_COUNT = auto()
    OUTPUT_COUNT = auto()
    MAX_ELEMENTS = auto()
    ARGUMENTS = auto()


class ArgumentSlot(IntEnum):
    DTYPE = 0
    """The address of the NumPy dtype."""
    DLPACK_DTYPE = auto()
    ITEMSIZE = auto()
    FIELD_COUNT = auto()
    NDIM = auto()
    AXES = auto()
    """The kernel's axis for each of up to four array axes."""


ARGUMENT_SLOTS = ArgumentSlot.AXES + 4
ROW_OVERHEAD = 16
"""A row costs about this many elements more than its length."""
