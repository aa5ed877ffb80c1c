"""The option `--skip-missing`, for environments that deliberately lack part of the `dev` extra."""

from fnmatch import fnmatchcase

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--skip-missing",
        action="append",
        default=[],
        metavar="PATTERN",
        help="Skip the tests that import an absent package that matches PATTERN. Repeatable.",
    )


def _skip_if_missing(report, node, call):
    error = call.excinfo.value if call and call.excinfo else None
    if isinstance(error, pytest.Collector.CollectError):
        error = error.__cause__
    if isinstance(error, ModuleNotFoundError):
        package = error.name or getattr(error.__cause__, "name", None) or "ioukit"
        is_own = package.partition(".")[0] in ("ioukit", "tests")
        patterns = node.config.getoption("--skip-missing")
        if not is_own and any(fnmatchcase(package, pattern) for pattern in patterns):
            report.outcome, report.longrepr = "skipped", (str(node.path), 0, f"needs {package}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    return _skip_if_missing(report, collector, getattr(report, "call", None))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    return _skip_if_missing((yield), item, call)
