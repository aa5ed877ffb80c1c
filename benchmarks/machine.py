"""Describe the hardware and library versions that a benchmark runs on."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

from llvmlite import binding

# LLVM's feature names, widest vectors first.
_INSTRUCTION_SETS = {"avx512f": "AVX-512", "avx2": "AVX2", "sve": "SVE", "neon": "NEON"}
_DISTRIBUTIONS = ("NumPy", "Numba", "torch", "torchvision")


def describe_machine() -> str:
    """The processor, instruction set, core count and library versions, as one paragraph."""
    models = re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    features = binding.get_host_cpu_features()
    instruction_set = next(
        (name for feature, name in _INSTRUCTION_SETS.items() if features.get(feature)),
        platform.machine(),
    )
    versions = ", ".join(f"{name} {version(name)}" for name in _DISTRIBUTIONS)
    return (
        f"{len(os.sched_getaffinity(0))} cores of {models[0] if models else platform.machine()} "
        f"({binding.get_host_cpu_name()}, {instruction_set}), "
        f"with Python {platform.python_version()}, {versions}."
    )
