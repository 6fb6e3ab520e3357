"""Nothing here imports torch, so that a worker starts at once."""

import contextlib
import os
import time
from functools import partial

import pytest

from benchmarks.cases import Case, Outcome
from benchmarks.workers import Pool
from testbed.checks import require


def run_plainly(case):
    return case.run()


def passes(seconds=0.0):
    start = time.time()
    time.sleep(seconds)
    return Outcome({"pid": os.getpid(), "start": start, "end": time.time()})


def finds(*names):
    return Outcome(cases=tuple(Case(name, passes) for name in names))


@pytest.fixture
def run(tmp_path):
    def run(cases, *, size=1, timeout=60, budget=120, passed=()):
        with contextlib.closing(Pool(size, tmp_path / "log", timeout, run_plainly)) as pool:
            return list(pool.run(cases, budget, passed))

    return run


@pytest.mark.parametrize(
    ("fault", "timeout", "reason"),
    [
        (partial(require, False, "off by one"), 60, "CheckFailed: off by one"),
        (partial(os._exit, 7), 60, "the worker died with exit code 7"),
        pytest.param(partial(time.sleep, 600), 30, "no answer after 30 s", marks=pytest.mark.sweep),
    ],
    ids=["fails", "crashes", "hangs"],
)
def test_a_bad_case_is_recorded_and_the_next_runs_in_a_new_process(run, fault, timeout, reason):
    before, bad, after = run([Case("before", passes), Case("bad", fault), Case("after", passes)], timeout=timeout)
    assert (before.status, bad.status, bad.reason, after.status) == ("passed", "failed", reason, "passed")
    assert before.details["pid"] != after.details["pid"]


def test_cases_beyond_the_budget_are_not_run(run):
    results = run([Case("slow", partial(passes, 600)), Case("next", passes)], budget=1)
    assert [(result.case, result.status) for result in results] == [("slow", "not run"), ("next", "not run")]


def test_found_cases_run_once_and_a_resumed_run_skips_those_that_passed(run):
    cases = [Case(name, partial(finds, "old", "new"), finds_cases=True) for name in ("a", "b")] + [Case("c", passes)]
    assert [result.case for result in run(cases, passed=["a", "old", "c"])] == ["a", "b", "new"]


@pytest.mark.sweep
def test_a_case_that_runs_alone_overlaps_no_other(run):
    cases = [Case(name, partial(passes, 0.3), alone=name == "timed") for name in ("a", "b", "timed", "c")]
    spans = {result.case: result.details for result in run(cases, size=3)}
    assert spans["a"]["pid"] != spans["b"]["pid"]
    assert max(spans["a"]["end"], spans["b"]["end"]) <= spans["timed"]["start"]
    assert spans["timed"]["end"] <= spans["c"]["start"]
