"""The option `--skip-missing`, for environments that deliberately lack part of the `dev` extra."""

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--skip-missing",
        action="store_true",
        help="Skip the tests that import a third-party package that is not installed.",
    )


def _skip_if_missing(report, node, call):
    error = call.excinfo.value if call and call.excinfo else None
    while error and error.__cause__:
        error = error.__cause__
    package = error.name if isinstance(error, ModuleNotFoundError) else None
    # A dotted name means that the package is installed, and lacks a module.
    if package and "." not in package and node.config.getoption("--skip-missing"):
        report.outcome, report.longrepr = "skipped", (str(node.path), 0, f"needs {package}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    return _skip_if_missing(report, collector, getattr(report, "call", None))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    return _skip_if_missing((yield), item, call)
