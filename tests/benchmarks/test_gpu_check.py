import json
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from benchmarks import gpu_check, kernel_checks
from benchmarks.bench import Bench, require_generated, require_no_setback
from benchmarks.cases import Case, CheckFailed, Part, require
from benchmarks.parts import ABOUT, parts
from benchmarks.results import Results
from benchmarks.workers import Pool, Result
from fxfuse import Remark, Report
from fxfuse.ir.expr import operand
from fxfuse.ir.specs import Operand, Output, RowSpec
from fxfuse.runtime.devices import Interpreter
from tests.benchmarks.test_workers import passes, run_plainly

ROOT = Path(__file__).parents[2]


def records(folder):
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]


@pytest.mark.oldest
def test_the_cpu_mode_runs_every_kind_of_case_and_claims_no_speed(tmp_path):
    command = [sys.executable, ROOT / "benchmarks/gpu_check.py", "--cpu"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr

    results = records(tmp_path / "gpu-check")
    assert {(r["format"], r["status"], r["environment"]["device"]) for r in results} == {
        (1, "passed", "cpu (interpreter)")
    }
    kinds = {case.name.split("/")[0] for part in parts(Bench(gpu=True)) for case in part.cases}
    assert {r["case"].split("/")[0].split("_")[0] for r in results} == {
        *(kind.split("_")[0] for kind in kinds),
        *("row", "matmul", "attention"),
    }
    for result in results:
        if result["case"].startswith(("matmul_", "attention_")):
            assert "vendor library" in result["details"]["errors"]
            assert len(result["details"]["errors"]) > 2
        if result["part"] in ("models", "inductor", "generate"):
            assert result["details"]["launches"].keys() == {"row", "matmul", "attention"}
    assert "_ms" not in json.dumps(results)
    assert "torch.compile" not in done.stdout


def test_the_full_check_has_distinct_cases_that_a_worker_can_receive():
    for part in parts(Bench(gpu=True)):
        assert len({case.name for case in pickle.loads(pickle.dumps(part.cases))}) == len(part.cases) > 0


def test_the_list_names_every_part(capsys):
    assert gpu_check.main(["--list"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(ABOUT)


@pytest.mark.parametrize(
    ("argv", "message"),
    [([], "sees no GPU; --cpu"), (["kernel"], "the parts are kernels, models"), (["--budget", "0"], "not a positive")],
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


def test_the_ratio_is_over_the_faster_rival(tmp_path):
    times = {"eager": 9, "compile": 4, "compile-reduce-overhead": 3, "fxfuse": 5, "fxfuse-reduce-overhead": 2}
    results = Results(tmp_path / "results.jsonl", {})
    results.add("part", Result("measure/bert", "passed", details={"median_ms": times}))
    assert next(results.table(["part"])).endswith("1.50x the faster torch.compile")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda out, launch: out[-1, -1].fill_(torch.nan), "off by inf"),
        (lambda out, launch: out[-1, -1].add_(1.0), "off by"),
        (lambda out, launch: out[0, 0].add_(launch % 2 / 32), "changes from run to run"),
    ],
    ids=["unwritten", "one wrong element", "race"],
)
def test_a_faulty_kernel_fails_its_case(fault, message, monkeypatch):
    count = iter(range(100))

    def launch(self, source, call, tile):
        fault(call.outputs[0].copy_(call.tensors[0] * 2), next(count))

    monkeypatch.setattr(Interpreter, "launch", launch)
    spec = RowSpec((Operand(torch.bfloat16),), (Output(operand(0) * 2.0, torch.bfloat16),))
    with pytest.raises(CheckFailed, match=message):
        kernel_checks.check_kernel(Bench(gpu=False), spec, [kernel_checks.Layout((99, 99), (99, 1), torch.bfloat16)])


def test_a_model_that_ran_no_kernel_or_lost_a_schedule_fails():
    with pytest.raises(CheckFailed, match="no generated row kernel"):
        require_generated([], "auto")
    for kind, reason in [("failed", "did not run"), ("declined", "tile 16x16/1/4 was dropped: it is off")]:
        with pytest.raises(CheckFailed, match=reason):
            require_no_setback(Report([Remark(kind, "mlp", "h.0", "", reason)]))
