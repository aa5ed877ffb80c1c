"""Run a script in a new Python process."""

import os
import subprocess
import sys
import textwrap

PRELUDE = """
import os, sys, threading
import numpy as np
import ioukit as ik

def run_large_job():
    a, b = np.tile(np.float32([[[0, 0, 2, 2]], [[0, 0, 4, 2]]]), (1, 2000, 1))
    assert (ik.iou.pairwise(a, b) == 0.5).all()

def count_workers():
    return sum(thread.name == "ioukit" for thread in threading.enumerate())
"""
LIMIT_VARIABLES = ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS")


def run_script(script, **variables):
    """Return the script's output. It must succeed."""
    env = {name: value for name, value in os.environ.items() if name not in LIMIT_VARIABLES}
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
    env |= {name: str(value) for name, value in variables.items()}
    process = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()
