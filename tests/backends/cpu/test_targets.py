"""Kernels on other instruction sets."""

import platform

import llvmlite.binding as llvm
import pytest

import ioukit as ik
from ioukit._backends.cpu import loader
from ioukit._backends.cpu.abi import KernelSpec, Loop
from ioukit._backends.cpu.codegen.entry_points import build_entry_module
from ioukit._backends.cpu.codegen.kernel import build_kernel_module
from ioukit._measure import get_formula
from ioukit._measure.programs import get_pair_program
from tests.support.processes import run_script

ELF_MACHINE_AARCH64 = 183


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="names x86 processors")
@pytest.mark.parametrize("processor", [pytest.param("x86-64", marks=pytest.mark.slow), "haswell"])
def test_narrower_vectors_give_the_same_values(processor):
    script = """
        a, b = np.random.default_rng(0).uniform(1, 9, (2, 37, 4)).astype(np.float32)
        for method in ik.ciou.pairwise, ik.ciou.gradient:
            print(method(a, b, fmt="cxcywh").tobytes().hex())
        print(ik.nms(a, b[:, 0].round(), 0.2, fmt="cxcywh"))
    """
    actual = run_script(script, NUMBA_CPU_NAME=processor, NUMBA_CPU_FEATURES="")
    assert actual == run_script(script)


@pytest.mark.parametrize("loop", [*Loop, "entry points"])
def test_code_compiles_for_aarch64(loop):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = loader.Target("aarch64-unknown-linux-gnu", "generic", "+neon")
    program = get_pair_program(get_formula(ik.giou).key, "xyxy")
    if loop == "entry points":
        module = build_entry_module()
    else:
        module = build_kernel_module(program, KernelSpec(loop, 4), target.vector_bytes)
    assert loader.compile_module(module, target)[18] == ELF_MACHINE_AARCH64
