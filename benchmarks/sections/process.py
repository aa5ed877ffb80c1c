"""A whole process that computes one matrix with a warm kernel cache, against `import numpy`."""

import os
import subprocess
import sys
from functools import partial

from benchmarks import profiling
from benchmarks.runner import Options
from benchmarks.tables import format_duration, format_ratio, print_header, print_row

TITLE = "A whole process"

_SCRIPTS = {
    "numpy": "import numpy",
    "ioukit": "import numpy as np, ioukit as ik; "
    "a = np.ones((25, 4), np.float32); ik.iou.pairwise(a, a[:22])",
}


def run_script(script: str, **variables: str) -> bytes:
    """Run `script` in a new interpreter with extra environment variables, and return its output."""
    environment = os.environ | variables
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has cached bytecode
    return subprocess.check_output([sys.executable, "-c", script], env=environment)


def run_section(options: Options) -> None:
    print_header("Work", "ioukit", "`import numpy`", "Multiple")
    work = "Start Python, import ioukit and compute a 25 x 22 matrix"
    if options.pattern.search(work):
        calls = {name: partial(run_script, script) for name, script in _SCRIPTS.items()}
        baseline, total = profiling.time_calls(calls, round_count=options.round_count).values()
        print_row(work, *map(format_duration, (total, baseline)), format_ratio(total / baseline))
