import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from benchmarks import correctness, gpu_check
from benchmarks.bench import Bench
from benchmarks.cases import Case, Part
from benchmarks.parts import parts
from benchmarks.results import FORMAT, Results
from benchmarks.workers import Pool, Result
from testbed.checks import CheckFailed, require
from tests.benchmarks.test_workers import passes, run_plainly

ROOT = Path(__file__).parents[2]


def records(folder):
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]


@pytest.mark.sweep
@pytest.mark.parametrize("names", [["limits"], []], ids=["one part", "every part"])
def test_the_cpu_mode_runs_from_a_bare_checkout_and_claims_no_speed(names, tmp_path):
    command = [sys.executable, ROOT / "benchmarks/gpu_check.py", "--cpu", "--budget", "3000", *names]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr

    results = records(tmp_path / "gpu-check")
    assert {r["part"] for r in results} == set(names or (part.name for part in parts(Bench(gpu=True))))
    assert {(r["format"], r["status"], r["environment"]["device"]) for r in results} == {
        (FORMAT, "passed", "cpu (interpreter)")
    }
    assert "tests/gpu/test_limits.py::test_many_blocks[row]" in {r["case"] for r in results}
    assert "_ms" not in json.dumps(results)
    assert "(ms)" not in done.stdout


def test_every_gpu_test_is_in_exactly_one_part():
    finders = [case for part in parts(Bench(gpu=True)) for case in part.cases if case.finds_cases]
    assert sorted(case.name for finder in finders for case in finder.run().cases) == sorted(correctness.every_test())


def test_a_case_has_the_properties_of_its_test_and_fails_unless_that_passes(tmp_path):
    path = tmp_path / "test_planted.py"
    path.write_text(
        "import pytest\n"
        "pytestmark = pytest.mark.gpu\n"
        "def test_right(record_property): record_property('error', 0.5)\n"
        "def test_wrong(): assert False, 'off by one'\n"
        "def test_skipped(): pytest.skip()\n"
    )
    assert correctness.run_test(f"{path}::test_right").details == {"error": 0.5}
    for name, reason in {"test_wrong": "off by one", "test_skipped": "skipped", "test_absent": "USAGE_ERROR"}.items():
        with pytest.raises(CheckFailed, match=reason):
            correctness.run_test(f"{path}::{name}")


def test_the_list_names_every_part_or_those_of_a_group(capsys):
    def listed(*names):
        assert gpu_check.main(["--list", *names]) == 0
        return [line.split()[0] for line in capsys.readouterr().out.splitlines()]

    assert listed() == [part.name for part in parts(Bench(gpu=True))]
    assert listed("replay", "models") == ["models.bf16", "replay", "models.fp32", "models.fp16"]


@pytest.mark.parametrize(
    ("argv", "message"),
    [([], "sees no GPU; --cpu"), (["kernel"], "the parts of kernels, models"), (["--budget", "0"], "not a positive")],
)
def test_a_run_that_cannot_start_says_why(argv, message, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        gpu_check.main(argv)
    assert message in capsys.readouterr().err


@pytest.mark.sweep
def test_a_rerun_resumes_unless_the_code_has_changed(tmp_path, capsys):
    def check(second, *, budget=60, source="old"):
        part = Part("part", "", [Case("first", passes), Case("second", second)])
        results = Results(tmp_path / "results.jsonl", {"source": source})
        return gpu_check.check([part], Pool(1, tmp_path / "log", 60, run_plainly), results, budget)

    assert check(passes, budget=0) == gpu_check.INCOMPLETE
    assert check(partial(require, False, "off by one")) == gpu_check.FAILED
    assert "FAILED second: CheckFailed: off by one" in capsys.readouterr().out
    assert check(passes) == 0
    assert check(passes, source="new") == 0
    assert [(r["case"], r["status"]) for r in records(tmp_path)] == [
        *[("first", "not run"), ("second", "not run")],
        *[("first", "passed"), ("second", "failed")],
        ("second", "passed"),
        *[("first", "passed"), ("second", "passed")],
    ]


def test_a_line_that_was_cut_short_costs_no_later_result(tmp_path):
    path = tmp_path / "results.jsonl"
    path.write_text('{"part": "pa')
    Results(path, {}).add("part", Result("case", "passed"))
    assert len(Results(path, {}).of(["part"], "passed")) == 1
