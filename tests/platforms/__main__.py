"""Run the kernel families, and save their results or compare them with saved ones."""

import argparse
import faulthandler
import sys
import sysconfig
import time

import numpy as np

from tests.platforms.families import FAMILIES, SHORT_FORM


def flatten_results(result):
    if isinstance(result, dict):
        result = list(result.values())
    if isinstance(result, list | tuple):
        return [array for item in result for array in flatten_results(item)]
    return [np.asarray(np.nan if result is None else result)]


def compute_results(names):
    results = {}
    for name in names:
        start = time.perf_counter()
        arrays = flatten_results(list(FAMILIES[name](np.random.default_rng(0))))
        results |= {f"{name}[{i}]": array for i, array in enumerate(arrays)}
        print(f"  {name}: {time.perf_counter() - start:.1f} s", flush=True)
    return results


def find_differences(actual, expected):
    """Return the names of the arrays that differ in dtype, shape or value. NaN equals NaN."""

    def is_equal(a, b):
        return a.dtype == b.dtype and np.array_equal(a, b, equal_nan=a.dtype.kind == "f")

    shared = actual.keys() & expected.keys()
    equal = {name for name in shared if is_equal(actual[name], expected[name])}
    return sorted((actual.keys() | expected.keys()) - equal)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["save", "compare"])
    parser.add_argument("path", help="the .npz file of expected results")
    parser.add_argument("--short", action="store_true", help=f"run only {', '.join(SHORT_FORM)}")
    arguments = parser.parse_args()
    faulthandler.enable()
    print(sysconfig.get_platform(), flush=True)
    results = compute_results(SHORT_FORM if arguments.short else FAMILIES)
    if arguments.action == "save":
        np.savez(arguments.path, **results)
    elif differences := find_differences(results, dict(np.load(arguments.path))):
        sys.exit(f"These results differ from {arguments.path}: {', '.join(differences)}")
    else:
        print(f"All {len(results)} results are equal.")


if __name__ == "__main__":
    main()
