"""Count the matrix kernels' sm_90 instructions. This needs Triton, but no device."""

import re
import subprocess
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import ioukit as ik
from benchmarks.tables import print_header, print_row
from ioukit._backends.torch.triton import launch, matrix
from ioukit._backends.torch.triton.source import Kernel
from ioukit._measure import get_formula
from ioukit._measure.programs import get_pair_program

_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(.*?) *;", re.MULTILINE)


def disassemble_kernel(kernel: Kernel, warp_count: int) -> dict[int, str]:
    """Return the SASS of a kernel on float32 tensors, by address."""
    parameters = kernel.function.params
    signature = {x.name: x.annotation_type or "*fp32" for x in parameters}
    alignments = {
        (x.num,): [["tt.divisibility", 16]] for x in parameters if not x.do_not_specialize
    }
    binary = triton.compile(
        ASTSource(kernel.function, signature, attrs=alignments),
        GPUTarget("cuda", 90, 32),
        {"num_warps": warp_count, "enable_fp_fusion": False},
    )
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-sass", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {int(address, 16): text for address, text in _INSTRUCTION.findall(listing)}


def find_store_loops(instructions: dict[int, str]) -> list[range]:
    """Return the addresses of each loop that stores results."""
    loops = [
        range(int(branch[1], 16), address + 1)
        for address, text in instructions.items()
        if (branch := re.search(r"\bBRA\b.*0x(\w+)$", text))
    ]
    return [x for x in loops if any("STG" in instructions[i] for i in x if i in instructions)]


def main() -> None:
    print_header("Matrix", "SASS instructions per pair", "With setup", "On the full path", "Store")
    for name in "iou", "giou", "ciou":
        program = get_pair_program(get_formula(getattr(ik, name)).key, "xyxy")
        tile = launch.choose_matrix_tile(program)
        kernel = matrix.build_kernel(program, torch.float32, tile, True)
        instructions = disassemble_kernel(kernel, tile.warp_count)
        loops = find_store_loops(instructions)
        fast, full = ([text for i, text in instructions.items() if i in x] for x in loops)
        setup_count = sum(i < loops[0].start for i in instructions) / matrix.MAX_TILES_PER_BLOCK
        pair_count = tile.row_count * tile.column_count / (32 * tile.warp_count)
        counts = len(fast), len(fast) + setup_count, len(full)
        stores = {word for text in fast for word in text.split() if word.startswith("STG")}
        print_row(name, *[f"{count / pair_count:.1f}" for count in counts], *stores)


if __name__ == "__main__":
    main()
