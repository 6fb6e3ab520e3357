import json
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from benchmarks import gpu_check
from benchmarks.bench import Bench
from benchmarks.cases import Case, Part, require
from benchmarks.parts import parts
from benchmarks.results import FORMAT, Results
from benchmarks.workers import Pool, Result
from tests.benchmarks.test_workers import passes, run_plainly

ROOT = Path(__file__).parents[2]


def records(folder):
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    "names",
    [["models.bf16"], pytest.param([], marks=pytest.mark.sweep)],
    ids=["one part", "every part"],
)
def test_the_cpu_mode_runs_from_a_bare_checkout_and_claims_no_speed(names, tmp_path):
    command = [sys.executable, ROOT / "benchmarks/gpu_check.py", "--cpu", *names]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr

    results = records(tmp_path / "gpu-check")
    assert {r["part"] for r in results} == set(names or (part.name for part in parts(Bench(gpu=True))))
    assert {(r["format"], r["status"], r["environment"]["device"]) for r in results} == {
        (FORMAT, "passed", "cpu (interpreter)")
    }
    assert "_ms" not in json.dumps(results)
    assert "(ms)" not in done.stdout


def test_every_part_has_distinct_cases_that_a_worker_can_receive_and_a_sample_of_each_kind():
    for full, sample in zip(parts(Bench(gpu=True)), parts(Bench(gpu=False)), strict=True):
        assert full.name == sample.name
        assert len({case.name for case in pickle.loads(pickle.dumps(full.cases))}) == len(full.cases)
        assert 0 < len(sample.cases) <= len(full.cases)
    full, sample = ({c.run.func for part in parts(Bench(gpu)) for c in part.cases} for gpu in (True, False))
    assert full == sample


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


def test_a_warm_up_is_due_until_the_timing_that_needs_its_files_has_passed(tmp_path):
    def check(timing):
        chosen = [Part("a", "", [Case("warm", passes, prepares="timed")]), Part("b", "", [Case("timed", timing)])]
        gpu_check.check(chosen, Pool(1, tmp_path / "log", 60, run_plainly), Results(tmp_path / "results.jsonl", {}), 60)

    for timing in (partial(require, False, "slow"), passes, passes):
        check(timing)
    assert [r["case"] for r in records(tmp_path)] == ["warm", "timed", "warm", "timed"]
