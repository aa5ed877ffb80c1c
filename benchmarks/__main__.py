"""Compare ioukit's time and peak memory with the fastest peer's, as Markdown tables."""

import argparse
import importlib
import logging
import os
import re
import sys
import time
import warnings

from benchmarks.machine import describe_machine
from benchmarks.runner import Options
from benchmarks.sections import CORE_SECTIONS, EXTENDED_SECTIONS

_GROUPS = {"core": CORE_SECTIONS, "all": CORE_SECTIONS + EXTENDED_SECTIONS}


def parse_arguments() -> tuple[list[str], Options]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "sections",
        nargs="*",
        metavar="SECTION",
        choices=[*_GROUPS, *_GROUPS["all"]],
        help=f"core (the default: {', '.join(CORE_SECTIONS)}), {', '.join(EXTENDED_SECTIONS)}, "
        "or all",
    )
    add = parser.add_argument
    add("-k", type=re.compile, default="", metavar="REGEX", help="run only the matching rows")
    add("--every-peer", action="store_true", help="print every peer, not only the fastest")
    add("--quick", action="store_true", help="a smoke test, with one timing round")
    add("--no-compile", action="store_true", help="omit the peers that use torch.compile")
    arguments = parser.parse_args()
    names = [x for name in arguments.sections or ["core"] for x in _GROUPS.get(name, [name])]
    options = Options(arguments.k, arguments.every_peer, arguments.quick, arguments.no_compile)
    return list(dict.fromkeys(names)), options


def main() -> None:
    names, options = parse_arguments()
    # Otherwise, importing Ultralytics limits every library to one thread and uses the network.
    os.environ.setdefault("OMP_NUM_THREADS", str(len(os.sched_getaffinity(0))))
    os.environ.setdefault("YOLO_OFFLINE", "true")
    # torch.compile logs every graph break in torchvision.
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", module="torch")

    print(describe_machine())
    if options.quick or options.no_compile:
        print("\nWith --quick or --no-compile, these ratios are not valid comparisons.")
    for name in names:
        start = time.perf_counter()
        section = importlib.import_module(f"benchmarks.sections.{name}")
        print(f"\n## {section.TITLE}\n")
        section.run_section(options)
        print(f"Section {name} took {time.perf_counter() - start:.0f} s.", file=sys.stderr)


if __name__ == "__main__":
    main()
