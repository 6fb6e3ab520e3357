"""Runs the tests in tests/gpu as cases of the GPU check."""

from __future__ import annotations

from functools import cache, partial
from pathlib import Path
from typing import Any

from benchmarks.cases import Case, Outcome
from testbed.checks import CheckFailed, require

_ROOT = Path(__file__).resolve().parents[1]


class _Session:
    """A pytest plugin, which keeps what one run collects and reports."""

    def __init__(self, target: str, *arguments: str) -> None:
        import pytest  # which the timings do not need

        self.items: list[Any] = []
        self.reports: list[Any] = []
        common = ["-q", "-m", "gpu", "--tb=short", "-p", "no:cacheprovider"]
        status = pytest.main([str(_ROOT / target), *common, *arguments], plugins=[self])
        for report in self.reports:
            if not report.passed:
                lines = report.longreprtext.splitlines()
                reason = " ".join(line[1:].strip() for line in lines if line.startswith("E "))
                raise CheckFailed(reason or report.outcome) from AssertionError(report.longreprtext)
        require(status == 0, f"pytest ended with {status!r}; see workers.log")

    def pytest_collection_finish(self, session: Any) -> None:
        self.items = session.items

    def pytest_runtest_logreport(self, report: Any) -> None:
        self.reports.append(report)

    pytest_collectreport = pytest_runtest_logreport


@cache
def every_test() -> list[str]:
    """Those of the sweep come last."""
    items = _Session("tests/gpu", "--collect-only", "-qq").items
    return [item.nodeid for item in sorted(items, key=lambda item: bool(item.get_closest_marker("sweep")))]


def find_tests(*patterns: str) -> Outcome:
    """A case for each test whose id contains one of the `patterns`."""
    names = [name for name in every_test() if any(pattern in name for pattern in patterns)]
    require(names, f"no test matches {patterns}")
    return Outcome({"tests": len(names)}, tuple(Case(name, partial(run_test, name)) for name in names))


def run_test(name: str) -> Outcome:
    """The details are the properties that the test records."""
    return Outcome(dict(_Session(name).reports[-1].user_properties))
